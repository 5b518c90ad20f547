"""The verdict on a run whose world has changed."""

import shutil

import numpy as np
import pytest

from tests.support import faults
from tests.support.harness import PROJECT, TOYS, assert_twins, bind, contents, latest, metrics, refused
from tests.support.small_runs import on

TOY = ("--gin", TOYS / "toy.gin", "--base_dir", "run")
WALK = (*TOY, "--env", "toy_envs:Walk-v0")


def edit(cli, name, old, new):
    """Edits a copy of a toy module, which is imported in place of the original."""
    path = cli.cwd / name
    if not path.exists():
        shutil.copy(TOYS / name, path)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    shutil.rmtree(cli.cwd / "__pycache__", ignore_errors=True)


def test_a_changed_action_set(cli):
    flags = ("--gin", "configs/dqn.gin", "--env", "Breakout", "--base_dir", "run", *bind("Evaluation.every=None"))
    cli(*flags, "--steps", 50, inject=faults.old_breakout)
    classes, message = refused(cli, *flags)
    assert message.splitlines()[1].split(None, 1) == [
        "env.actions",
        "saved 6 (NOOP FIRE RIGHT LEFT RIGHTFIRE LEFTFIRE), here 4 (NOOP FIRE RIGHT LEFT)",
    ]
    assert (classes["env.actions"], classes["packages.ale-py"]) == ("fatal", "numerics")
    assert "pip install ale-py==0.10.1" in message and "--weights_only" in message
    assert "cannot take effect" in refused(cli, *flags, "--accept", "*")[1]
    # No version of the emulator would undo a mistyped game.
    message = refused(cli, *flags, "--env", "Pong")[1]
    assert "with the saved config" in message and "pip install" not in message


@pytest.mark.parametrize("config", ["dqn", "c51"])
def test_a_run_of_an_earlier_shipped_config_is_told_how_to_go_on(cli, config):
    earlier = {"dqn": "include 'configs/dqn_rmsprop.gin'", "c51": (PROJECT / "configs/c51.gin").read_text()}[config]
    (cli.cwd / "configs").mkdir()
    (cli.cwd / f"configs/{config}.gin").write_text(earlier.replace("QNetwork.initializer = 'wide_fan_in'", ""))
    flags = ("--gin", f"configs/{config}.gin", "--env", "CartPole-v1", *bind("Evaluation.every=None"))
    cli(*flags, "--steps", 20)
    shutil.rmtree(cli.cwd / "configs")
    (run,) = cli.cwd.glob("runs/*")
    before = contents(run)
    way_out = cli(*flags, "--steps", 40, expect=3).err.partition("saved config:  python -m runner ")[2]
    assert contents(run) == before
    cli(*way_out.partition("\n")[0].split(), "--steps", 40)
    assert latest(run).record.step == 40 and "wide_fan_in" not in latest(run).record.config


def test_the_same_number_of_actions_with_other_meanings(cli):
    cli(*WALK, "--steps", 50)
    classes, message = refused(cli, *WALK, env={"TOY_ACTIONS": "DOWN STAY UP"})
    assert classes == {"env.actions": "fatal"}
    assert "saved 3 (LEFT STAY RIGHT), here 3 (DOWN STAY UP)" in message


def test_changed_dynamics_but_not_rounding(cli):
    cli(*WALK, "--steps", 50)
    assert refused(cli, *WALK, env={"TOY_STRIDE": "0.101"})[0] == {"env.probe": "meaning"}
    assert cli("diff", "run", "--allow_imports", "--json", env={"TOY_STRIDE": "0.10000001"}).json["differences"] == []
    assert "new episode" in cli(*WALK, "--accept", "env.probe", env={"TOY_STRIDE": "0.101"}).err


def test_an_edited_environment(cli):
    cli(*WALK, "--steps", 50)
    edit(cli, "toy_envs.py", "abs(self.position) > 1,", "abs(self.position) > 1 or self.position == 7,")
    assert refused(cli, *WALK)[0] == {"source.toy_envs": "meaning"}


def test_an_edited_loss_is_refused_and_an_edited_comment_is_not(cli, run, twin):
    edit(cli, "toy_loss.py", "0.5 *", "0.25 *")
    assert refused(cli, *TOY)[0] == {"source.toy_loss": "meaning"}
    edit(cli, "toy_loss.py", "0.25 * (target - predicted)", "(.5*(target-predicted))")
    edit(cli, "toy_loss.py", "# Halved", '"""A docstring."""\n\n    # Cut in two')
    cli(*TOY)
    assert_twins(twin, run)


def test_an_edit_of_our_agents_is_refused_and_an_upgrade_is_not(cli, run):
    for package in ("runner", "agents"):
        shutil.copytree(TOYS.parent.parent / package, cli.cwd / package)
    edit(cli, "runner/experience/buffer.py", "_MAX_REDRAWS = 10_000", "_MAX_REDRAWS = 20_000")
    edit(cli, "runner/interface/agent.py", "after // period > before", "after // period != before")
    edit(cli, "runner/storage/lock.py", "_HEARTBEAT_SECONDS = ", "_HEARTBEAT_SECONDS = 1 * ")
    edited = {"source.runner.experience.buffer": "meaning", "source.runner.interface.agent": "meaning"}
    assert refused(cli, *TOY, cold=True)[0] == edited
    edit(cli, "runner/__init__.py", '__version__ = "', '__version__ = "1')
    assert "packages.rl-runner" in cli(*TOY, cold=True).err


def test_a_changed_default_is_seen_and_a_new_parameter_is_no_difference(cli, run):
    edit(cli, "toy_agent.py", "learning_rate=0.05", "learning_rate=0.5, novelty=1")
    classes, message = refused(cli, *TOY)
    assert classes == {"config.Toy.learning_rate": "meaning", "source.toy_agent": "meaning"}
    assert "saved 0.05, here 0.5" in message and "with the saved config" not in message
    assert "config.Toy.novelty" in refused(cli, *TOY, *bind("Toy.novelty=2"))[0]


def test_all_differences_come_at_once_with_the_cause_first(cli, run):
    classes, message = refused(cli, *TOY, "--env", "Acrobot-v1", "--seed", 2, *bind("Toy.horizon=5"))
    assert list(classes)[:5] == ["env.id", "env.actions", "env.observation", "seed", "config.Toy.horizon"]
    assert "saved inf, here 5" in message and classes["state.policy.weights"] == "fatal"


def test_harmless_changes_resume(cli, run, twin):
    cli(*TOY, "--strict", "--checkpoint_every", "1h", *bind("Toy.chatty=True", "Checkpoints.keep=1"))
    assert_twins(twin, run)


def test_an_accepted_value_takes_effect_and_is_recorded(cli, run):
    change = bind("Toy.learning_rate=0")
    assert "--accept config.Toy.learning_rate" in refused(cli, *TOY, *change)[1]
    before = latest(run).read_policy()["weights"]
    cli(*TOY, *change, "--accept", "Toy.learning_rate", "--steps", 400)
    cli("--base_dir", "run", "--allow_imports", "--steps", 500)
    assert np.array_equal(latest(run).read_policy()["weights"], before)
    accepting = latest(run).record.history[1]
    assert (accepting["step"], accepting["accepted"]) == (300, ["config.Toy.learning_rate"])
    assert "saved 0, here 0.05" in refused(cli, *TOY)[1]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (("--seed", 1, "--accept", "seed"), "old seed"),
        ((*bind("Toy.initial_scale=1"), "--accept", "Toy.initial_scale"), "initial value of policy.weights"),
        ((*bind("Environment.count=2"), "--accept", "Environment.count"), "state.envs"),
    ],
)
def test_a_value_that_cannot_take_effect_is_refused(cli, run, change, why):
    message = refused(cli, *TOY, *change)[1]
    assert why in message and "fork" in message


def test_accepting_a_parameter_whose_default_is_no_literal(cli):
    edit(cli, "toy_agent.py", "        self.steps = 0", "        self.steps, self.floor = 0, -horizon")
    cli(*TOY, "--steps", 10)
    assert "Accepted" in cli(*TOY, "--steps", 20, *bind("Toy.horizon=5"), "--accept", "Toy.horizon").err


def test_a_best_score_from_another_task_is_set_aside(cli):
    flags = (*TOY, *bind("Evaluation.every=20"))
    cli(*flags, "--steps", 20)
    cli(*flags, "--steps", 40, *bind("Environment.max_episode_steps=3"), "--accept", "*")
    assert cli("inspect", "run", "--step", "best", "--json").json["step"] == 40
    assert (cli.cwd / "run" / "checkpoints" / "superseded-best-0000000020").is_dir()


def test_a_best_policy_from_a_future_that_rounds_differently_is_set_aside(cli):
    cli(*TOY, *bind("Evaluation.every=150"), "--steps", 150)
    run = cli.cwd / "run"
    shutil.rmtree(latest(run).path)  # As after a kill before that save.
    faults.rewrite_manifest(latest(run).path, lambda body: body["record"]["fingerprint"].update(cpu="Another"))
    assert "superseded-*: best-0000000150" in cli(*TOY, "--steps", 110).err


def test_a_probe_that_is_only_sometimes_repeatable_refuses_nothing(cli, run):
    unrepeatable = {"env.probe": "not repeatable"}
    faults.rewrite_manifest(latest(run).path, lambda body: body["record"]["fingerprint"].update(unrepeatable))
    assert "saved not repeatable, here repeatable" in cli(*TOY).err


def test_changed_arguments_of_a_registration(cli):
    registration = "import gymnasium\ngymnasium.register('Mine-v0', 'gymnasium.envs.classic_control:AcrobotEnv', %s)"
    (cli.cwd / "mine.py").write_text(registration % "kwargs={}")
    cli(*TOY, "--env", "mine:Mine-v0", "--steps", 10)
    (cli.cwd / "mine.py").write_text(registration % "kwargs={'render_mode': None}")
    assert set(refused(cli, *TOY, "--env", "mine:Mine-v0")[0]) == {"source.mine", "env.registered_kwargs"}


def test_a_misspelt_accept(cli, run):
    assert "Did you mean env.probe?" in cli(*TOY, "--accept", "env.prob", expect=2).err


def test_a_run_from_a_gpu_resumes_on_a_cpu_with_a_notice(cli, run, twin):
    faults.rewrite_manifest(latest(run).path, lambda body: body["record"]["fingerprint"].update(device="gpu (H100)"))
    assert refused(cli, *TOY, "--strict")[0] == {"device": "numerics"}
    notice = cli(*TOY, "--device", "cpu").err
    assert "From step 300 the bits may differ" in notice and "saved gpu (H100), here cpu" in notice
    assert latest(run).record.history[-1]["bits_may_differ_from_step"] == 300
    assert metrics(run) == metrics(twin)


def test_dry_runs_and_diff_share_the_verdict_and_write_nothing(cli, run):
    before = contents(cli.cwd)
    assert cli(*TOY, "--dry_run", "--json", "--fresh").json["verdict"] == "start"
    assert cli(*TOY, "--dry_run", "--json", "--base_dir", "new").json["verdict"] == "start"
    assert cli(*TOY, "--dry_run", "--json").json["verdict"] == "resume"
    assert cli("diff", run, "--allow_imports", "--json").json == {"verdict": "resume", "differences": []}
    dry = cli(*TOY, "--dry_run", "--json", "--seed", 1, "--steps", 300, expect=3).json
    assert dry["differences"] == [{"key": "seed", "saved": 0, "current": 1, "class": "meaning"}]
    assert contents(cli.cwd) == before
    cli(*TOY, "--seed", 1, "--steps", 300, "--base_dir", "other")
    assert cli("diff", run, "other", "--json", expect=3).json["differences"] == dry["differences"]


@pytest.mark.parametrize("command", [("--base_dir", "run"), ("diff", "run"), ("fork", "run", "--base_dir", "new")])
def test_a_saved_config_imports_nothing_without_consent(cli, run, command):
    (cli.cwd / "toy_agent.py").write_text("open('imported', 'w')")
    message = cli(*command, expect=2).err
    assert "imports toy_agent" in message and "--allow_imports" in message
    assert not (cli.cwd / "imported").exists()


UNSTEADY = (*on("Unsteady"), "--base_dir", "run")


def test_an_exception_in_the_replay_leaves_the_run_for_an_exact_next_try(cli):
    cli(*on("Unsteady"), "--base_dir", "straight", "--steps", 100)
    cli(*UNSTEADY, "--steps", 75)
    before = contents(cli.cwd / "run")
    assert "licence server" in cli(*UNSTEADY, "--steps", 100, env={"TOY_HICCUP": "1"}, expect=1).err
    assert contents(cli.cwd / "run") == before
    cli(*UNSTEADY, "--steps", 100, "--strict")
    assert_twins(cli.cwd / "straight", cli.cwd / "run")
    assert cli("status", "run", "--json").json[0]["inexact_from"] is None


def test_a_replay_with_other_results_is_refused_until_it_is_accepted(cli):
    cli(*UNSTEADY, "--steps", 75)
    changed = {"env": {"TOY_SHIFT": "1"}}
    for dry_run in ([], ["--dry_run"]):
        classes, message = refused(cli, *UNSTEADY, "--steps", 100, *dry_run, **changed)
        assert classes == {"env.replay": "meaning"} and "add --accept env.replay" in message
    assert "new episode" in cli(*UNSTEADY, "--steps", 100, "--accept", "env.replay", **changed).err
    cli(*UNSTEADY, "--steps", 120, "--strict", **changed)
    assert "inexact from step 75" in cli("status", "run").out
    assert "changed how its environment behaves at step 75" in cli("report", "run", "--score", "train").out


def test_a_replay_that_another_processor_rounds_otherwise_goes_on(cli):
    cli(*UNSTEADY, "--steps", 75)
    faults.rewrite_manifest(
        latest(cli.cwd / "run").path, lambda body: body["record"]["fingerprint"].update(cpu="Other")
    )
    assert "new episode" in cli(*UNSTEADY, "--steps", 100, env={"TOY_SHIFT": "1e-6"}).err


def test_an_environment_that_never_repeated_goes_on_unless_strict_and_is_flagged(cli):
    flags = (*on("Noisy"), "--base_dir", "run")
    cli(*flags, "--steps", 75)
    assert refused(cli, *flags, "--steps", 100, "--strict")[0] == {"env.replay": "numerics"}
    cli(*flags, "--steps", 100)
    assert cli("status", "run", "--json").json[0]["inexact_from"] == 75
    assert "from step 75, for a change in env.replay" in cli("report", "run", "--score", "train").out


def test_a_refused_command_leaves_a_finished_run_finished(cli, run):
    refused(cli, *TOY, "--seed", 1)
    assert cli("status", "run", "--json").json[0]["state"] == "finished"


TABLE = """
import os, types, gymnasium, numpy, own_envs, pandas
table = pandas.DataFrame(numpy.arange(12_000.0).reshape(1000, 12)).assign(name="a", day=pandas.Timestamp(0))
table.loc[700, {"number": 5, "text": "name"}[os.environ.get("TOY_EDIT", "number")]] *= 1 + ("TOY_EDIT" in os.environ)
data = [types.SimpleNamespace(table=table), table[0].to_numpy()]
gymnasium.register("Mine-v0", lambda **_: own_envs.Days(), kwargs={"data": data})
"""


def test_a_table_counts_by_its_content_and_not_by_how_it_prints(cli):
    (cli.cwd / "mine.py").write_text(TABLE)
    flags = (*TOY, "--env", "mine:Mine-v0")
    cli(*flags, "--steps", 10, env={"COLUMNS": "80"})
    cli(*flags, "--steps", 20, "--strict", env={"COLUMNS": "200"})
    for edited in ("number", "text"):
        assert refused(cli, *flags, env={"TOY_EDIT": edited})[0] == {"env.registered_kwargs": "meaning"}

    as_before = {"packages.rl-runner": "0.1.0", "env.registered_kwargs": {"data": ["0 1 2 ...", [0.0] * 1000]}}
    faults.rewrite_manifest(latest(cli.cwd / "run").path, lambda body: body["record"]["fingerprint"].update(as_before))
    cli(*flags, "--steps", 30)
