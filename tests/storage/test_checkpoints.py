"""State trees, finding a checkpoint, and earlier formats."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import runner.envs.journal
from runner import Blob, UsageError, compiled
from runner.interface.packing import pack
from runner.interface.restoring import assign
from runner.interface.state import FOUND, snapshot
from runner.storage.checkpoint import Checkpoint, write_checkpoint
from runner.storage.finding import locate
from runner.storage.record import Record
from runner.storage.saved_run import SavedRun
from runner.storage.store import Store
from runner.system.errors import RunnerError
from tests.support.harness import PROJECT, TOYS, contents, latest, metrics

FORMAT_1 = PROJECT / "tests" / "fixtures" / "format1"
# Of the run in fixtures/format3, as version 0.4 trained it without a stop.
FORMAT_3_DIGEST = "f2d346d05dc47071b575158978556bb329273ee76ff512184663914a51a2e000"


def test_every_kind_of_leaf_survives(tmp_path):
    rngs = [np.random.default_rng(1), np.random.Generator(np.random.MT19937(2))]
    rngs[0].integers(5, dtype=np.int32)  # Leaves half of a 64-bit word in the generator.
    state = {
        "plain": [None, True, 2**100, 0.1, float("-inf"), "é", {}, []],
        "arrays": [np.arange(6, dtype=np.int8).reshape(2, 3).T, np.zeros((0, 2)), np.array(True), np.float16(2)],
        "rngs": rngs,
        "blob": Blob({"x": np.arange(3)}),
    }
    write_checkpoint(tmp_path, Record(0, "", "", {}, [], [], [], {}), {"w": np.ones(2)}, state, None)
    back = Checkpoint.open(tmp_path).read_state()
    assert back["plain"] == state["plain"]
    for got, given in zip(back["arrays"], state["arrays"], strict=True):
        assert (type(got), got.dtype) == (type(given), given.dtype) and np.array_equal(got, given)
    for got, given in zip(back["rngs"], rngs, strict=True):
        assert got.integers(2**30, size=3, dtype=np.int32).tolist() == given.integers(2**30, size=3).tolist()
    assert Blob(back["blob"].arrays).digest == state["blob"].digest
    assert safetensors.numpy.load_file(tmp_path / "policy.safetensors")["w"].tolist() == [1, 1]


@pytest.mark.parametrize("xla", [False, True])
def test_a_snapshot_is_not_altered_by_later_training(xla):
    live = {"weight": tf.Variable([1.0, 2.0]), "array": np.ones(2), "rng": np.random.default_rng(0)}
    before, taken = pack(live).digest(), snapshot(live)

    def descend():
        tf.raw_ops.ResourceApplyGradientDescent(var=live["weight"].handle, alpha=1.0, delta=[1.0, 1.0])

    compiled(descend, xla=xla)()
    live["array"] += 1
    live["rng"].random()
    assert live["weight"].numpy().tolist() == [0, 1]
    assert pack(taken).digest() == before


def test_what_cannot_be_saved_or_restored_is_named():
    with pytest.raises(RunnerError, match=r"agent\.seen: its type is set"):
        pack({"agent": {"seen": {1}}})
    variables = {"a": tf.Variable([0.0]), "b": tf.Variable([0.0])}
    one = np.ones(1, np.float32)
    for arrays, name in (({"a": one}, "b"), ({"a": one, "b": one, "c": one}, "c"), ({"a": one, "b": one[:0]}, "b")):
        with pytest.raises(RunnerError, match=f"Cannot restore {name}"):
            assign(variables, arrays)
    assert variables["a"].numpy() == 0


def test_a_score_that_is_nan_is_never_the_best(tmp_path):
    store, kept = Store(SavedRun(tmp_path), 1, lambda: None, None), []
    for step, score in enumerate((float("nan"), 1.0, float("nan"), 2.0, 0.0)):
        store.commit_if_best(Record(step, "", "", {}, [], [], [], {"score": score}), {"w": np.ones(1)})
        kept.append([entry.step for entry in SavedRun(tmp_path).entries("best")])
    assert kept == [[], [1], [1], [3], [3]]


def test_any_path_into_a_run_finds_its_checkpoint(run):
    older, newest = run / "checkpoints" / "step-0000000200", run / "checkpoints" / "step-0000000300"
    assert {locate(path).path for path in (older, *older.iterdir())} == {older}
    assert {locate(path).path for path in (run, run / "checkpoints", run / "metrics.jsonl")} == {newest}
    assert {locate(path, 200).path for path in (run, newest / "state.json")} == {older}
    with pytest.raises(UsageError, match="It has: 100, 200, 300"):
        locate(run, 250)


def test_a_path_without_a_checkpoint_says_what_lies_nearby(cli, run):
    message = cli("inspect", ".", expect=2).err
    assert "looked for manifest.json and checkpoints/step-*" in message and "Runs nearby: run" in message
    assert "Did you mean run?" in cli("fork", "rum", "--base_dir", "new", expect=2).err
    assert not (cli.cwd / "new").exists()


def test_inspect_and_verify_need_no_tensorflow(cli, run):
    (cli.cwd / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported.')")
    shown = cli("inspect", latest(run).path / "policy.safetensors", "--json", cold=True).json
    assert (shown["format"], shown["step"], shown["path"]) == (5, 300, str(latest(run).path))
    assert shown["fingerprint"]["config.Toy.learning_rate"] == 0.05 and "Run.agent = @Toy" in shown["config"]
    assert shown["digest"] in cli("inspect", run, cold=True).out and shown["history"][0]["event"] == "start"
    assert cli("verify", run, cold=True).out.count("intact") == 3
    assert "no differences" in cli("diff", run, run, cold=True).out


def test_format_1_opens_and_trains_on(cli):
    run = shutil.copytree(FORMAT_1, cli.cwd / "run")
    cli("verify", run)
    old = metrics(run)
    assert "Resuming" in cli("--base_dir", run, "--steps", 200).err
    assert metrics(run)[: len(old)] == old and metrics(run, "train")[-1]["loss"] > 0
    assert latest(run).record.step == 200 and "new_episodes_in_envs" not in latest(run).record.history[-1]


def many_envs():
    runner.envs.journal._QUICK_STEPS = 1


def test_format_3_ends_on_its_own_digest_with_bundles_and_shortcuts(cli):
    shutil.copytree(FORMAT_1.with_name("format3"), cli.cwd, dirs_exist_ok=True)
    flags, run = ("--gin", "hoarder.gin", "--base_dir", "run", "--mirror", "mirror"), cli.cwd / "run"
    assert latest(run).manifest.format == 3
    cli(*flags, "--steps", 360, inject=many_envs)
    assert [name[:12] for name in latest(run).manifest.files if name.startswith("blob-")] == ["blob-bundle-"]
    assert all(FOUND in journal for journal in latest(run).read_state()["envs"])
    shutil.rmtree(run)
    assert cli(*flags, "--json", inject=many_envs).json["digest"] == FORMAT_3_DIGEST
    assert [event["witness"]["outcome"] for event in latest(run).record.history[1:]] == ["verified"] * 2


@pytest.mark.parametrize(
    "command", [("inspect", "run"), ("--base_dir", "run"), ("--gin", TOYS / "toy.gin", "--base_dir", "run")]
)
def test_a_newer_format_is_refused_by_name(cli, run, command):
    (latest(run).path / "manifest.json").write_text(json.dumps({"format": 6, "anything": "else"}))
    before = contents(run)
    assert "checkpoint format 6" in cli(*command, expect=3).err
    assert contents(run) == before
