"""`check` passes an exact agent, and says where and why another is not."""

import pytest

import runner
from tests.support.harness import TOYS, bind

TOY = ("check", "--gin", TOYS / "toy.gin", "--steps", 100, "--json")


def failure(cli, *flags):
    found = cli(*TOY, *flags, expect=1).json
    assert not found["passed"]
    return found


def leaky(name):
    return bind("import leaky_agents", f"Run.agent=@{name}")


def test_an_exact_agent_passes_and_leaves_nothing(cli):
    found = cli("check", "--gin", TOYS / "toy.gin", "--json").json
    assert found["passed"] and "stopped at step 301" in found["message"] and "warm-up" not in found["message"]
    assert not any(cli.cwd.iterdir())


def test_the_shortest_check_takes_a_step_after_the_resume(cli):
    message = cli(*TOY, "--steps", 4, *bind("Environment.count=4")).json["message"]
    assert "stopped at step 4 " in message and "up to 8." in message


def test_a_counter_left_out_of_the_state_is_named(cli):
    found = failure(cli, *leaky("Forgetful"))
    assert (found["step"], found["differs"][0]) == (56, "the action")
    assert "self.calls was 51 at the stop, and is missing after set_state" in found["message"]


def test_an_agent_may_draw_from_a_global_generator(cli):
    assert cli(*TOY, *leaky("Global")).json["passed"]


def test_what_an_environment_leaves_out_of_its_state_is_named(cli):
    flags = bind("Environment.reseed_after_steps=None", "Toy.learning_rate=0")
    assert cli(*TOY, *flags, "--env", "own_envs:Saving-v0").json["passed"]
    message = failure(cli, *flags, "--env", "own_envs:Forgetting-v0")["message"]
    assert "Forgetting.day was 5 at the stop, and is 0 after set_state" in message


def test_the_first_piece_of_state_that_differs_is_named(cli):
    found = failure(cli, *leaky("Clocked"))
    assert (found["step"], found["differs"]) == (20, ["agent.time"])
    assert found["message"].startswith("Two runs with the same seed"), "The resume is not to blame."


def test_a_leaf_that_a_resume_loses_is_named(cli):
    found = failure(cli, *leaky("Dropping"))
    assert (found["step"], found["differs"]) == (51, ["the keys of the state"])
    assert "len(self.notes) was 1 at the stop, and is 0 after set_state" in found["message"]


def test_an_environment_that_ignores_its_seed_is_named(cli):
    assert "the environment" in failure(cli, "--env", "toy_envs:Unseeded-v0")["differs"]


def test_bad_input(cli):
    assert "--gin FILE" in cli("check", expect=2).err
    assert "Toy has no parameter" in cli(*TOY, *bind("Toy.rate=1"), expect=2).err


@pytest.mark.thorough
def test_from_pytest(monkeypatch):
    monkeypatch.syspath_prepend(TOYS)
    with pytest.raises(runner.RunnerError, match=r"self\.calls was"):
        runner.check(TOYS / "toy.gin", gin_bindings=["import leaky_agents", "Run.agent=@Forgetful"], steps=100)
