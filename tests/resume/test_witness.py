"""A resume plays the steps after its save again, and is called verified only if they gave the same bits."""

import json
import shutil
import signal

import numpy as np
import pytest

from runner.fingerprint.witness import Witness, first_mismatch
from runner.storage.layout import WITNESSES
from tests.support import faults, own_code
from tests.support.harness import (
    PROJECT,
    TOYS,
    assert_twins,
    bind,
    latest,
    logged_step,
    metrics,
    needing,
    refused,
    thorough,
)
from tests.support.own_code import MINE, assert_resumes_exactly, outcomes, write
from tests.support.small_runs import small

pytestmark = pytest.mark.in_full
TOY = ("--gin", TOYS / "toy.gin", "--base_dir", "run")


def test_the_history_and_status_say_what_was_verified(cli, twin):
    run = cli.cwd / "run"
    cli(*TOY, "--steps", 300)
    assert "was verified: the next 1,000 steps, with 100 updates" in cli(*TOY).err
    assert_twins(run, twin)
    noted = latest(run).record.history[-1]["witness"]
    assert noted.items() >= {"outcome": "verified", "steps": 1000, "updates": 100}.items() and noted["episodes"]
    assert "last resume verified" in cli("status", "run").out and "verified over 1,000" in cli("inspect", "run").out


@pytest.mark.parametrize("part", own_code.HIDDEN_PLACES)
def test_hidden_state_is_refused_with_the_first_step_and_thing_that_differ(cli, part):
    write(cli, own_code.HIDDEN_PLACES[part])
    cli(*MINE, "--steps", 100)
    # Also if the run is to end before that step, and in a dry run.
    for flags in ([], ["--steps", 110], ["--dry_run"]):
        classes, message = refused(cli, *MINE, *flags, *bind("Evaluation.every=20", "Evaluation.episodes=1"))
        assert classes == {"witness": "meaning"} and f"step 151 differs first in {part}" in message
    assert "verified" not in cli(*MINE, "--accept", "witness").err
    assert outcomes(cli.cwd / "run") == ["differs"] and "inexact from step 100" in cli("status", "run").out


def test_the_attribute_that_may_be_to_blame_is_named(cli):
    act = "self.pipe = self.pipe or os.popen('seq 9999')\nnudge = int(self.pipe.readline()) > 150"
    write(cli, build="self.pipe = None", act=act)
    cli(*MINE, "--steps", 100)
    assert "Not restored: pipe" in refused(cli, *MINE)[1]


def test_a_logged_speed_is_no_difference_but_a_logged_count_is(cli):
    # As if the first start had been slow: the witness has 5 whole minutes, and any new process none.
    build = "self.began = time.time() - 300 * (not os.path.exists('run'))"
    write(cli, build=build, learn="logged |= {'time_now': time.time(), 'time_taken': (time.time() - self.began) // 60}")
    assert_resumes_exactly(cli, stops=(130, 170))
    write(cli, top=own_code.HIDDEN_PLACES["the update"]["top"], learn="logged['count'] = count('')")
    cli(*MINE, "--fresh", "--steps", 100)
    assert "the logged count was 101.0, and is 1.0" in refused(cli, *MINE)[1]


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), faults.flip_bit, faults.truncate])
def test_without_a_witness_it_goes_on_and_claims_nothing(cli, run, twin, harm):
    (run / WITNESSES).write_bytes((run / WITNESSES).read_bytes().splitlines(keepends=True)[-1])
    harm(run / WITNESSES)
    result = cli(*TOY, "--strict")
    assert "has no witness" in result.err and "verified" not in result.err + cli("status", "run").out
    assert_twins(run, twin)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_that_is_signalled_leaves_a_witness(cli, number):
    process = cli.start(*TOY, "--steps", 10**6, *bind("Toy.learning_rate=0.001"))
    process.until(lambda: logged_step(cli.cwd / "run") > 350).send(number)
    process.wait(None)
    saved = latest(cli.cwd / "run").record.step
    assert number == signal.SIGKILL or logged_step(cli.cwd / "run") <= saved, "Steps on the way out were logged."
    assert "was verified" in cli("--base_dir", "run", "--allow_imports", "--steps", saved + 1).err


@pytest.mark.parametrize("beyond", ["raise IndexError", thorough("time.sleep(999)")])
def test_what_happens_beyond_the_last_step_only_ends_the_witness(cli, beyond):
    write(cli, step=f"if self.t > 420: {beyond}")
    assert_resumes_exactly(cli)
    assert len(json.loads((cli.cwd / "run" / WITNESSES).read_text().splitlines()[-1])[2]["rows"]) == 20


def test_a_callback_still_ends_the_run_at_its_line_inside_the_stretch(cli):
    write(cli, top="@gin.configurable\ndef enough(line):\n    return line['step'] >= 200")
    assert_resumes_exactly(cli, *bind("Run.callbacks=[@enough]"))
    assert latest(cli.cwd / "run").record.step == 200


def test_a_goal_that_the_agent_reads_is_refused_only_if_it_changes_the_bits(cli):
    build = "self.goal = gin.query_parameter('Run.steps')"
    write(cli, build=build)
    assert_resumes_exactly(cli)
    write(cli, build=build, learn="self.policy.variables['w'] += 1 / self.goal")
    cli(*MINE, "--fresh", "--steps", 100)
    assert "has read config.Run.steps" in refused(cli, *MINE)[1]


def test_an_environment_that_is_not_repeatable_is_named_at_the_start_and_goes_on(cli):
    write(
        cli,
        in_env_class=own_code.HOOKS,
        build_env="self.prize = random.SystemRandom().random()",
        step="reward = self.prize",
    )
    assert "not repeatable" in (message := cli(*MINE, "--steps", 100).err) and "World.prize" in message
    assert refused(cli, *MINE, "--strict")[0] == {"witness": "numerics"}
    assert "verified" not in cli(*MINE).err and "inexact from step 100" in cli("status", "run").out


def test_the_refusal_of_an_edit_says_whether_the_bits_are_the_same(cli):
    write(cli)
    cli(*MINE, "--steps", 100)
    write(cli, act="nudge = 1")
    assert "the witness gives other bits: step 101 differs first in the actions" in refused(cli, *MINE)[1]
    write(cli, top="def plot(): return 1")
    assert "still gave the same bits" in refused(cli, *MINE)[1]
    assert "verified" not in cli(*MINE, "--accept", "source.mine").err and outcomes(cli.cwd / "run") == ["same so far"]


@pytest.mark.parametrize(("factor", "status"), [("1.000001", 0), ("1.5", 3)])
def test_on_another_machine_rounding_goes_on_and_another_result_does_not(cli, factor, status):
    write(cli, learn="self.policy.variables['w'] += float(os.environ.get('FACTOR', 1))")
    cli(*MINE, "--steps", 100)
    result = cli(*MINE, env={"FACTOR": factor}, inject=faults.another_node, expect=status)
    assert (
        "more than the other rounding" if status else "But for rounding"
    ) in result.err and "verified" not in result.err
    if not status:
        assert latest(cli.cwd / "run").record.history[-1]["bits_may_differ_from_step"] == 100


def test_a_difference_long_after_rounding_began_is_taken_for_its_consequence():
    def witness(*losses):
        same = {"actions": [0, None], "observations": [0, 0.0], "rewards": [0, 0.0]}
        return Witness(0, 1, [same | {"logged": {"loss": loss}} for loss in losses])

    def judged(*losses):
        found = first_mismatch(witness(1, 1, 1, 1, 1), witness(*losses), (), may_round=True)
        return found.step, found.is_rounding

    assert judged(1.0001, 1, 1, 1, 2) == (1, True)
    assert judged(1.0001, 2, 1, 1, 1) == (2, False)
    assert judged(1, 1, 1, 1, 2) == (5, False)


@pytest.mark.thorough
def test_real_rounding_goes_on(cli):
    flags = (*small("dqn", 1), "--base_dir", "run", *bind("Evaluation.every=None"))
    cli(*flags, "--steps", 100, cold=True)
    cli(*flags, "--steps", 110, *bind("Numerics.onednn=False"), cold=True)
    assert outcomes(cli.cwd / "run") == ["rounded"]


NEGATED = """
_observe = DQN.observe
DQN.observe = lambda self, step: _observe(self, dataclasses.replace(step, reward=-step.reward))
"""


@pytest.mark.parametrize("warmup", [10**6, thorough(40)])
def test_a_version_number_waives_nothing(cli, warmup):
    flags = (
        *small("classic/dqn", 1),
        "--base_dir",
        "run",
        *bind(f"DQN.warmup_steps={warmup}", "Evaluation.every=None"),
    )
    cli(*flags, "--steps", 100)
    for package in ("runner", "agents", "configs"):
        shutil.copytree(PROJECT / package, cli.cwd / package)
    for file, text in (("runner/__init__.py", "__version__ += '.1'\n"), ("agents/dqn/agent.py", NEGATED)):
        with (cli.cwd / file).open("a") as opened:
            opened.write(text)
    message = cli(*flags, "--steps", 110, cold=True, expect=3).err
    assert "differs first in the update" in message and "source.agents.dqn.agent" in message


def test_the_witness_travels_with_the_mirror(cli, twin):
    cli(*TOY, "--mirror", "mirror", "--steps", 300)
    shutil.rmtree(cli.cwd / "run")
    assert "was verified: the next 1,000 steps" in cli(*TOY, "--mirror", "mirror").err
    assert metrics(cli.cwd / "run") == metrics(twin)


SAVES = """
if self.rng.random() < 0.1:
    print(1, file=self.log)
    with open('appended.txt', 'a') as file: print(1, file=file)
    np.save('new.npy', self.policy.variables['w'])
    os.replace('new.npy', 'latest.npy')
    np.save(f"{len(open('appended.txt').read())}.npy", np.load('latest.npy'))
logged['lines'] = len(open('appended.txt').read()) if os.path.exists('appended.txt') else 0
"""


def test_steps_on_the_way_out_leave_the_users_files_as_they_were(cli, tmp_path_factory):
    def files(*stops):
        cli.cwd = tmp_path_factory.mktemp("project")
        write(cli, top="LOG = open('kept_open.txt', 'a')", in_class="log = LOG", learn=SAVES)
        for steps in stops:
            cli(*MINE, "--steps", steps, "--strict")
        return {path.name: path.read_bytes() for path in cli.cwd.glob("*.*")}

    straight = files(400)
    assert files(130, 400) == straight and straight["kept_open.txt"] == straight["appended.txt"]
    assert np.load(cli.cwd / "latest.npy") <= latest(cli.cwd / "run").read_policy()["w"]


@needing("torch")
def test_they_leave_a_model_that_pytorch_has_saved(cli):
    import torch

    write(cli, top="import torch", build="self.n = 0", learn="self.n += 1\ntorch.save(self.n, 'latest.pt')")
    cli(*MINE)
    assert torch.load(cli.cwd / "latest.pt") == 400
