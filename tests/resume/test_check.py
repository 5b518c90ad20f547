"""`check` passes an exact agent, and says where and why another is not."""

import pytest

import runner
from tests.support import own_code
from tests.support.harness import TOYS, bind
from tests.support.own_code import write

TOY = ("check", "--gin", TOYS / "toy.gin", "--steps", 100, "--json")
MINE = ("check", "--gin", "mine.gin", "--json")


def test_an_exact_agent_passes_and_leaves_nothing(cli):
    found = cli("check", "--gin", TOYS / "toy.gin", "--json").json
    assert found["passed"] and "stopped at step 301" in found["message"] and "could not" not in found["message"]
    assert not any(cli.cwd.iterdir())


def test_the_shortest_check_takes_a_step_after_the_resume_and_says_what_it_missed(cli):
    message = cli(*TOY, "--steps", 4, *bind("Environment.count=4")).json["message"]
    assert "stopped at step 4 " in message and "the same 4 steps" in message
    assert "could not cover an update or an episode's end" in message


def test_it_waits_for_an_episodes_end(cli):
    write(cli, own_code.HIDDEN_PLACES["the actions"] | {"act": "nudge = step.first[0] and count('') > 1"})
    found = cli(*MINE, "--env", "Acrobot-v1", expect=1).json
    assert found["message"].startswith("An unbroken run and one resumed at step 501 differ")
    assert (found["passed"], found["step"], found["differs"]) == (False, 1001, ["the actions"])


def test_what_cannot_be_saved_is_named(cli):
    write(cli, own_code.UNSAVABLE_PLACES["loop"])
    assert cli(*MINE, expect=1).json["differs"] == ["unsaved.loop"]


def test_the_seed_is_blamed_before_the_resume(cli):
    found = cli(*TOY, "--env", "toy_envs:Unseeded-v0", expect=1).json
    assert found["message"].startswith("Two runs with the same seed") and found["step"] == 1


def test_a_get_state_that_changes_something_is_named(cli):
    write(cli, in_class="def get_state(self): return {'draw': self.rng.random()}")
    assert "Calling get_state changes agent.draw" in cli(*MINE, expect=1).json["message"]


def test_bad_input(cli):
    assert "--gin FILE" in cli("check", expect=2).err
    assert "Toy has no parameter" in cli(*TOY, *bind("Toy.rate=1"), expect=2).err


@pytest.mark.thorough
def test_from_pytest(cli, monkeypatch):
    write(cli, own_code.UNSAVABLE_PLACES["loop"])
    monkeypatch.syspath_prepend(cli.cwd)
    with pytest.raises(runner.RunnerError, match=r"unsaved\.loop"):
        runner.check(cli.cwd / "mine.gin", steps=100)
