"""Sweeps on this machine."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest

from runner.commands.cluster import jobs, sweep
from runner.commands.cluster.grid import _variants, name_suffix
from runner.config import binding
from runner.config.reading import read_config
from runner.envs import atari
from runner.system.errors import UsageError
from tests.support.clusters import HELD, TOY, events, hold, is_held, release, states, warm_variables, writer_pid
from tests.support.harness import PROJECT, TOYS, assert_twins, bind, contents, latest, use_one_core

SWEEP = ("sweep", "--base_dir", "root", "--json")


@pytest.fixture(scope="module")
def warm():
    with warm_variables() as variables:
        yield variables


def actions(result):
    return {os.path.basename(each["path"]): each["action"] for each in result.json}


def test_the_same_command_resumes_adds_and_extends(cli, warm, twin):
    root, names = cli.cwd / "root", [f"toy-toy_cluster-held-v0-seed{seed}" for seed in range(3)]
    command = (*SWEEP, *TOY, "--env", HELD, "--jobs", 2)
    hold(cli.cwd, names[0])
    env = warm | {"CUDA_VISIBLE_DEVICES": "5,7"}
    first = cli.start(*command, "--seed", "0,1", "--steps", 300, env=env, inject=use_one_core)
    first.until(lambda: is_held(root / names[0]) and f"{names[1]}: finished" in first.err)
    writer = writer_pid(root / names[0])

    meanwhile = cli(*command, "--seed", 0, "--steps", 350, env=warm)
    assert [(each["action"], each["state"], each["steps"]) for each in meanwhile.json] == [("leave", "running", 350)]
    assert read_config([str(jobs.Job(root / names[0], []).config)]).bindings["Run.steps"].value == 350
    assert writer_pid(root / names[0]) == writer
    first.send(signal.SIGTERM)
    assert [(each["state"], each["why"]) for each in first.wait(75).json] == [
        ("stopped", "by SIGTERM"),
        ("finished", ""),
    ]
    assert [(cli.cwd / f"gpus-{name}").read_text() for name in names[:2]] == ["5", "7"]
    assert latest(root / names[1]).record.fingerprint["cores"] == 1 or sys.platform == "darwin"

    release(cli.cwd, names[0])
    again = cli(*command, "--seed", "0-2", env=warm)
    assert list(actions(again).values()) == ["resume", "extend", "start"]
    assert states(root) == dict.fromkeys(names, "finished")
    assert [events(root / name) for name in names] == [["start", "resume"], ["start", "resume"], ["start"]]
    assert_twins(twin, root / names[0])


def forbid_imports():
    binding.import_modules = lambda *_: sys.exit("It imports what the config does.")


def test_a_finished_sweep_imports_no_agent_and_still_sees_each_change(cli, warm):
    included, run = cli.cwd / "included.gin", cli.cwd / "root" / "toy-cartpole-v1-seed0"

    def sweep(*flags, **options):
        return list(actions(cli(*SWEEP, *TOY, "--steps", 20, *flags, env=warm, **options)).values())

    assert sweep() == ["start"]
    assert sweep(inject=forbid_imports) == ["skip"]
    assert sweep("--steps", 30) == ["extend"]
    assert sweep() == sweep(inject=forbid_imports) == ["skip"]

    for text, action in (("Run.log_every = 9", "skip"), ("Toy.learning_rate = 0.1", "start")):
        included.write_text(text)
        assert sweep(*bind("include 'included.gin'")) == [action]

    cli(*TOY, "--base_dir", run, "--steps", 40, *bind("Toy.learning_rate=0.1"), "--accept", "Toy.learning_rate")
    assert sweep(expect=3) == ["check"]


def test_failing_runs_are_named_and_hold_up_no_other(cli, warm, twin):
    root = cli.cwd / "root"
    shutil.copytree(twin, root / "toy-cartpole-v1-seed1")  # Finished, but with another seed than its name says.
    envs = "toy_cluster:Doomed-v0,toy_cluster:Killed-v0,CartPole-v1,CartPol-v1,toy_envs:Walk-v0"

    summary = cli("sweep", "--base_dir", root, *TOY, "--env", envs, "--seed", 1, "--steps", 200, env=warm, expect=1).out

    for line in (
        "doomed-v0-seed1 crashed: RuntimeError: The simulator fell over.",
        "killed-v0-seed1 crashed: killed",
        "cartpole-v1-seed1 was refused: seed: saved 0, here 1",
        "cartpol-v1-seed1 was refused: There is no environment CartPol-v1. Did you mean CartPole-v1?",
    ):
        assert line in summary
    assert "Traceback" in (root / ".sweep" / "logs" / "toy-toy_cluster-doomed-v0-seed1.log").read_text()
    assert list(states(root).values()) == ["refused", "finished", "crashed", "crashed", "finished"]

    cli(*SWEEP, *TOY, "--env", "toy_envs:Walk-v0", "--seed", 1, "--steps", 200, env=warm)
    assert "toy-cartpol-v1-seed1" not in states(root)


def test_edits_reach_no_run_until_refreeze(cli, warm, twin):
    """The working folder is a checkout, with a user's modules and their data beside it."""
    for package in ("runner", "agents"):
        shutil.copytree(PROJECT / package, cli.cwd / package)
    for name in ("toy.gin", "toy_agent.py", "toy_loss.py"):
        shutil.copy(TOYS / name, cli.cwd)
    with (cli.cwd / "toy_loss.py").open("a") as module:
        module.write("\nimport pathlib\nprint(pathlib.Path(__file__).with_name('motto.txt').read_text())\n")
    (cli.cwd / "motto.txt").write_text("Data beside the code.")
    (cli.cwd / "mine.gin").write_text("include 'toy.gin'")
    command, run = (*SWEEP, "--gin", "mine.gin"), cli.cwd / "root" / "mine-cartpole-v1-seed0"
    warm = warm | {"PYTHONPATH": ""}
    cli(*command, "--steps", 200, env=warm)

    originals = {path: path.read_text() for path in (cli.cwd / "toy_loss.py", cli.cwd / "runner/training/loop.py")}
    for path in originals:
        path.write_text("raise SystemExit('In the middle of an edit.')")
    with (cli.cwd / "toy.gin").open("a") as config:
        config.write("Toy.learning_rate = 0.01\n")
    assert "toy_loss.py, config mine" in cli(*command, env=warm).err
    assert_twins(twin, run)
    # The stand-in only imitates Python's search path.
    variables = jobs.variables_for(cli.cwd / "root" / ".sweep" / "code-1")
    real = [sys.executable, "-c", "import runner.system.text, toy_loss; print(runner.__file__)"]
    output = subprocess.check_output(real, cwd=cli.cwd, env=os.environ | variables, text=True)
    assert output.startswith("Data beside the code.") and "code-1" in output

    for path, text in originals.items():
        path.write_text(text)
    cli(*command, "--refreeze", "--steps", 620, "--accept", "Toy.learning_rate", env=warm)
    assert latest(run).record.fingerprint["config.Toy.learning_rate"] == 0.01


def test_a_sweep_of_another_version_is_planned_by_its_frozen_runner(cli, warm):
    command = (*SWEEP, "--gin", TOYS / "toy.gin")
    cli(*command, "--steps", 20, env=warm)
    frozen = cli.cwd / "root" / ".sweep" / "code-1"
    with (frozen / "runner" / "__init__.py").open("a") as module:
        module.write("__version__ = '0.0.1'\ndef only_then(): pass\n")
    with (frozen / "toy_loss.py").open("a") as module:
        module.write("from runner import only_then\n")
    result = cli(*command, "--steps", 40, "--accept", "source.*", env=warm, cold=True)
    assert "frozen version 0.0.1" in result.err
    record = latest(cli.cwd / "root" / "toy-cartpole-v1-seed0").record
    assert (record.step, record.fingerprint["packages.rl-runner"]) == (40, "0.0.1")


def test_a_sweep_from_a_wheel(cli, warm):
    source, installed = cli.cwd / "source", cli.cwd / "installed"
    for name in ("runner", "agents", "configs", "scripts"):
        shutil.copytree(PROJECT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(cli.cwd.glob("*.whl"))).extractall(installed)
    shutil.rmtree(source)
    script = (installed / "runner" / "commands" / "cluster" / "slurm.sbatch").read_text()
    assert script == (PROJECT / "scripts" / "slurm.sbatch").read_text()

    (installed / "agents" / "mark.txt").touch()
    command = [warm["RUNNER_PYTHON"], "-m", "runner", *SWEEP, "--gin", "configs/classic/dqn.gin", "--steps", "10"]
    subprocess.run(command, cwd=cli.cwd, env=os.environ | warm | {"PYTHONPATH": str(installed)}, check=True)
    assert states(cli.cwd / "root") == {"classic-dqn-cartpole-v1-seed0": "finished"}
    assert (cli.cwd / "root" / ".sweep" / "code-1" / "agents" / "mark.txt").exists()


def test_names_depend_on_the_run_alone(cli):
    (cli.cwd / "ablations.gin").write_text("Run.log_every = 9\n[plain]\n[small]  # Less.\nReplay.capacity = 100\n")

    def names(*flags):
        return set(actions(cli(*SWEEP, *TOY, "--dry_run", *flags)))

    # 0.05 is the default in the code, and 400 the value in the config.
    rates, capacities = ("--grid", "Toy.learning_rate=5e-2,0.1"), ("--grid", "Replay.capacity=4e2,(200)")
    stem = "toy-cartpole-v1-seed0"
    both = {stem, f"{stem}-Toy.learning_rate=0.1", f"{stem}-Replay.capacity=200"}
    both.add(f"{stem}-Replay.capacity=200-Toy.learning_rate=0.1")
    assert names(*rates, *capacities) == both
    assert names(*capacities, "--seed", 0, *bind("toy_agent.Toy.learning_rate=1e-1"), "--env", "CartPole-v1") < both
    assert names("--variants", "ablations.gin") == {stem, f"{stem}-small"}
    assert os.listdir(cli.cwd) == ["ablations.gin"]


def test_values_stay_text_and_the_estimate_is_near(cli, warm):
    note = """$(touch x) "a", 'b' `touch y` ../é"""
    grid = f"Environment.kwargs={ {'note': note} }"
    command = (*SWEEP, *TOY, "--env", HELD, "--grid", grid, "--base_dir", "a $root")
    (plan,) = cli(*command, "--dry_run").json

    cli(*command, env=warm)

    run = cli.cwd / plan["path"]
    assert latest(run).record.fingerprint["config.Environment.kwargs"] == {"note": note}
    assert run.parent == cli.cwd / "a $root" and not list(cli.cwd.glob("[xy]"))
    used = sum({path.stat().st_ino: path.stat().st_size for path in run.rglob("*") if path.is_file()}.values())
    assert used / 2 < plan["bytes"] < used * 2


def test_values_that_look_alike_get_names_of_their_own():
    values = ["a b", "a;b", "a_b", "1", 1, [1, 2], "1,2", "True", True, "x" * 300, "x" * 301]
    suffixes = {name_suffix({"A.b": value}) for value in values}
    assert len(suffixes) == len(values) and max(map(len, suffixes)) < 120


def test_a_pruned_run_is_skipped_but_not_extended(cli, twin):
    run = shutil.copytree(twin, cli.cwd / "root" / "toy-cartpole-v1-seed0")
    cli("prune", "root")
    before = contents(run)
    assert actions(cli(*SWEEP, *TOY)) == {run.name: "skip"}
    assert "pruned" in cli(*SWEEP, *TOY, "--steps", 700, expect=3).json[0]["why"]
    assert contents(run) == before


def test_bad_input_writes_nothing(cli, run):
    before = contents(cli.cwd)
    for flags, expected in [
        (("--grid", "Toy.learning_rat=1,2"), "Did you mean learning_rate?"),
        (("--grid", "Run.log_every=1,2"), "cannot influence training"),
        (("--env", "CartPol-v1"), "Did you mean CartPole-v1?"),
        (("--seed", "4-1"), "not a range"),
        (("--time", "10"), "Add --slurm"),
        (("--slurm",), "there is no sbatch"),
        (("--base_dir", "run"), "is a single run"),
    ]:
        assert expected in cli(*SWEEP, *TOY, *flags, env={"PATH": str(cli.cwd)}, expect=2).err
    assert contents(cli.cwd) == before


def test_the_named_sets_are_games():
    small, large = set(sweep._environments("atari100k")), set(sweep._environments("Atari57"))
    assert (len(small), len(large)) == (26, 57) and small < large < atari.games().keys()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A.b = 1", "names no variant"),
        ("[a]\n[../b]", "line 2: name a variant"),
        ("[a]\n[A]", "line 2: there is a variant A already"),
        ("A.b = 1\n[a]\nA.b = 2\n[b]\nA.b = 2 * 3", "line 5"),
    ],
)
def test_bad_variants(tmp_path, text, expected):
    (tmp_path / "variants").write_text(text)
    with pytest.raises(UsageError, match=expected):
        _variants(str(tmp_path / "variants"))


def test_a_bad_interval_is_refused_before_any_job(cli):
    assert "'5min' is not a duration" in cli(*SWEEP, *TOY, "--checkpoint_every", "5min", expect=2).err
    assert not (cli.cwd / "root").exists()
