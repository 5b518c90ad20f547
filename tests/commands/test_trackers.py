"""With the real clients: Weights & Biases offline, MLflow on a local store, and Optuna."""

import collections
import concurrent.futures
import io
import json
import os
import signal
import struct
import subprocess
import sys

import pytest

from runner import RunInfo
from runner.callbacks import trackers
from tests.support.clusters import wait_for
from tests.support.harness import (
    PATIENCE_SECONDS,
    PROJECT,
    TOYS,
    assert_twins,
    bind,
    latest,
    logged_step,
    metrics,
    needing,
)
from tests.support.mock_server import mock_server

QUIET = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
TOY = ("--gin", TOYS / "toy.gin", *bind("Evaluation.every=500", "Checkpoints.every=2000"))


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


def curves_of(run):
    curves = collections.defaultdict(list)
    for line in metrics(run):
        for name in line.keys() - {"step", "kind", "final"}:
            curves[f"{line['kind']}/{name}"].append((line["step"], line[name]))
    return curves


def killed_stopped_and_moved(cli, flags, env, has_sent):
    """Returns the finished run, after comparing it with one that had no tracker and never stopped."""
    first, moved, endless = cli.cwd / "first", cli.cwd / "moved", ("--steps", 10**9)
    process = cli.start(*TOY, *flags, "--base_dir", first, *endless, env=env)
    process.until(lambda: logged_step(first) > 2100 and has_sent(first), pause=0.2).kill()
    process = cli.start(*TOY, *flags, "--base_dir", first, *endless, env=env)
    process.until(lambda: "Evaluation at" in process.err).send(signal.SIGTERM)
    process.wait(75)
    first.rename(moved)
    steps = ("--steps", logged_step(moved) + 4000)
    cli(*TOY, *flags, "--base_dir", moved, *steps, env=env)
    cli(*TOY, "--base_dir", "plain", *steps)
    assert_twins(moved, cli.cwd / "plain")
    return moved


def wandb_records(file):
    """Its files are logs in LevelDB's format, with a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, parts = file.read_bytes(), 7, b""
    while place < len(data):
        if (left := -place % 2**15) < 7:
            place += left
        _, size, kind = struct.unpack_from("<IHB", data, place)
        parts, place = parts + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


@needing("wandb")
def test_wandb_gets_one_run_with_one_curve(cli):
    flags = bind("Run.callbacks=[@WandB]", "WandB.project='study'")
    env = QUIET | {name: str(cli.cwd / "home") for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")}
    run = killed_stopped_and_moved(cli, flags, env, lambda run: any(run.glob("wandb/*/*.wandb")))
    (file,) = run.glob("wandb/*/*.wandb")
    records = list(wandb_records(file))
    about = next(record.run for record in records if record.HasField("run"))
    assert (about.run_id, about.project, about.run_group) == (latest(run).record.run, "study", "toy")
    curves, expected = collections.defaultdict(list), curves_of(run)
    for history in (record.history for record in records if record.HasField("history")):
        values = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in history.item}
        for name in values.keys() & expected.keys():
            curves[name].append((values["_step"], values[name]))
    assert curves == expected


def run_info(folder, name):
    return RunInfo(folder, folder / "metrics.jsonl", name, "toy", 0, {})


@needing("wandb")
def test_a_run_that_was_deleted_in_wandb_is_sent_again(tmp_path, monkeypatch):
    import wandb

    from runner.callbacks.wandb_client import Client

    def answer(request):
        query = json.loads(request.body) if request.path == "/graphql" else {"query": ""}
        if "upsertBucket" not in query["query"]:
            return 200, {"data": {"viewer": {"entity": "me"}, "createRunFiles": {"files": []}}}
        asked.append(name := query["variables"]["name"])
        if name in ("a", "a-2"):
            return 410, {"errors": [{"message": f"run {name} was previously created and deleted; try a new run id"}]}
        bucket = {"name": name, "project": {"name": "study", "entity": {"name": "me"}}}
        return 200, {"data": {"upsertBucket": {"bucket": bucket}}}

    asked = []
    with mock_server(answer) as server:
        variables = {"MODE": "online", "BASE_URL": server.address, "API_KEY": "0" * 40}
        variables |= dict.fromkeys(("X_DISABLE_STATS", "X_DISABLE_MACHINE_INFO"), "true")
        for name, value in (variables | dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        for _ in range(2):
            client = Client(run_info(tmp_path, "a"), "study", None, ())
            assert client.next_step == 0
            client.close("finished")
        wandb.teardown()
    assert asked[:2] == ["a", "a-2"] and set(asked[2:]) == {"a-3"}


@needing("mlflow")
def test_neither_a_kill_nor_a_crowd_ruins_a_new_mlflow_database(tmp_path, monkeypatch):
    import mlflow

    from runner.callbacks.mlflow_client import Client

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    connect = "from runner.callbacks.mlflow_client import Client; Client(None, None)"
    with subprocess.Popen([sys.executable, "-c", connect], cwd=PROJECT) as killed:
        wait_for(lambda: any(tmp_path.rglob("*.db")), pause=0.01)
        killed.kill()
    assert not (tmp_path / "store.db").exists()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: Client(run_info(tmp_path, name), None), "abc"))
    store = mlflow.MlflowClient()
    assert len(store.search_runs([store.get_experiment_by_name("rl-runner").experiment_id])) == 3


@needing("mlflow")
def test_mlflow_gets_one_run_with_one_curve(cli):
    import mlflow

    address = f"sqlite:///{cli.cwd}/store.db"
    store = mlflow.MlflowClient(address)
    experiment = store.create_experiment("study")

    def has_sent(_):
        return any(each.data.metrics for each in store.search_runs([experiment]))

    flags = bind("Run.callbacks=[@MLflow]", "MLflow.experiment='study'")
    run = killed_stopped_and_moved(cli, flags, QUIET | {"MLFLOW_TRACKING_URI": address}, has_sent)
    (tracked,) = store.search_runs([experiment])
    assert (tracked.info.status, tracked.data.params["Toy.learning_rate"]) == ("FINISHED", "0.05")
    for name, curve in curves_of(run).items():
        assert sorted((each.step, each.value) for each in store.get_metric_history(tracked.info.run_id, name)) == curve


@needing("mlflow")
def test_a_store_that_fails_costs_no_training_and_gets_the_log_later(cli, twin):
    import mlflow

    flags = ("--gin", TOYS / "toy.gin", "--base_dir", "run", *bind("Run.callbacks=[@MLflow]"))
    said = cli(*flags, env=QUIET | {"MLFLOW_TRACKING_URI": "nonsense://me:hunter2@127.0.0.1"}).err
    assert "does not have the whole log" in said and "nonsense://" in said and "hunter2" not in said
    assert_twins(cli.cwd / "run", twin)
    cli(*flags, env=QUIET | {"MLFLOW_TRACKING_URI": f"sqlite:///{cli.cwd}/store.db"})
    store = mlflow.MlflowClient(f"sqlite:///{cli.cwd}/store.db")
    (tracked,) = store.search_runs([store.get_experiment_by_name("rl-runner").experiment_id])
    assert tracked.data.metrics["step"] == logged_step(twin)


def hide_wandb():
    sys.modules["wandb"] = None


def test_a_missing_client_is_named_before_training(cli):
    assert "pip install 'wandb>=" in cli(*TOY, *bind("Run.callbacks=[@WandB]"), inject=hide_wandb, expect=2).err


@needing("optuna")
def test_the_tuning_example_prunes_and_resumes_the_trial_in_flight(tmp_path):
    import optuna

    # The example's parameters, on an agent that starts at once. The last two trials are sure to score lowest.
    (tmp_path / "quick.py").write_text(
        "import gin, os, toy_agent\n"
        "gin.constant('LIMIT', 3 if os.path.exists('runs/tuning/trial-2') else 500)\n"
        "@gin.configurable\n"
        "def Adam(learning_rate): return learning_rate\n"
        "@gin.configurable\n"
        "class DQN(toy_agent.Toy):\n"
        "    def __init__(self, spec, seed, n_step, double):\n"
        "        super().__init__(spec, seed, 0.1 * (Adam() < 0.005) * n_step)\n"
    )
    (tmp_path / "quick.gin").write_text(
        "import quick\nRun.agent = @DQN\nEnvironment.id = 'CartPole-v1'\nEvaluation.max_episode_steps = %LIMIT\n"
    )
    command = [sys.executable, PROJECT / "examples/tune.py", "--gin=quick.gin", "--trials=5", "--steps=5000"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (PROJECT, TOYS, tmp_path)))}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True) as process:
        evaluations = (line for line in process.stderr if line.startswith("Evaluation at step 2,000"))
        next(evaluations), next(evaluations), process.kill()
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=PATIENCE_SECONDS)

    folder = tmp_path / "runs" / "tuning"
    trials = optuna.load_study(study_name="tuning", storage=f"sqlite:///{folder}/study.db").trials
    assert len(trials) == 5 and {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    for trial in trials:
        run = folder / f"trial-{trial.number}"
        starts = [event["event"] for event in latest(run).record.history]
        assert starts == (["start", "resume"] if trial.number == 1 else ["start"])
        assert trial.intermediate_values == {line["step"]: line["return"] for line in metrics(run, "eval")}
        assert (latest(run).record.step < 5000) == (trial.state.name == "PRUNED")


@pytest.mark.parametrize("first_step", [0, 1, 500, 998, 5000])
def test_a_tracker_reads_only_the_steps_that_it_lacks(first_step):
    lines = (json.dumps({"step": step, "kind": kind, "x": 1}) for step in range(1000) for kind in ("train", "eval"))
    log = trackers._Log(io.BytesIO("\n".join([*lines, '{"step": 10']).encode()), first_step)
    points = list(log.new_points())
    assert [(each.step, len(each.values)) for each in points] == [(step, 2) for step in range(first_step, 999)]


@needing("mlflow")
def test_mlflow_keeps_names_apart_that_it_does_not_allow():
    from runner.callbacks.mlflow_client import _metric_name

    assert _metric_name("train/x>0") != _metric_name("train/x<0") and _metric_name("train/loss") == "train/loss"
