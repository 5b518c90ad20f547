"""A saved policy decides as the live one did, wherever it keeps what it reads."""

import subprocess
import sys

import pytest

from tests.support import own_code
from tests.support.harness import bind, metrics, thorough
from tests.support.own_code import MINE

EVALUATED = bind("Evaluation.every=100", "Evaluation.episodes=1")
PAYS_FOR_1 = {"step": "reward = action"}


def counting(place, **lines):
    """The policy takes the action that pays, once the agent has counted a step in this place."""
    counted = place.replace("self.agent.", "self.") if "agent" in place else place.replace("self.", "self.policy.")
    return lines | {"learn": f"{counted} += 1", "decide": f"action = action + ({place} > 0)"}


PLAIN = {
    "an attribute": counting("self.n", build="self.policy.n = 0"),
    "the agent": counting("self.agent.n", build="self.policy.agent, self.n, self.pile = self, 0, []")
    | {"act": "self.pile.append(np.random.rand(1000))"},
    "a global": counting("stats['n']", top="stats = {'n': 0}"),
}
_CACHE = "@functools.cache\ndef hidden():\n    return [0]"
HIDDEN = counting("hidden()[0]", top=_CACHE)
HANDED_OVER = "def get_state(self): return {'n': hidden()[0]}\ndef set_state(self, state): hidden()[0] = state['n']"


def train(cli, *parts, **lines):
    own_code.write(cli, PAYS_FOR_1, *parts, **lines)
    cli(*MINE, "--steps", 100, *EVALUATED)
    assert metrics(cli.cwd / "run", "eval")[-1]["return"] == 50


@pytest.mark.parametrize("place", ["the agent", thorough("an attribute"), thorough("a global")])
def test_what_it_reads_beside_its_variables_goes_with_it(cli, place):
    train(cli, PLAIN[place])
    exported = cli("export", "run", "--step", "best", "--out", "policy", "--allow_imports", "--json").json
    assert exported["scores"]["mean"] == 50 and exported["bytes"] < 100_000
    code = "import runner; assert runner.load_policy('policy', allow_imports=True)([0.0]).action == 1"
    subprocess.run([sys.executable, "-c", code], cwd=cli.cwd, check=True)


def test_what_only_get_state_reaches_plays_from_a_whole_checkpoint_and_is_named_otherwise(cli):
    train(cli, HIDDEN, in_class=HANDED_OVER)
    assert cli("eval", "run", "--allow_imports", "--json").json["mean"] == 50
    assert "does not decide as it did" in cli("eval", "run", "--step", "best", "--allow_imports", expect=3).err
    assert "get_state gives as n," in cli("export", "run", "--out", "policy", "--allow_imports", expect=3).err
    assert not (cli.cwd / "policy").exists()


def test_what_an_observation_wrapper_has_learned_goes_with_it(cli):
    counted = """\
@gin.configurable
class Aged(gymnasium.ObservationWrapper):
    def __init__(self, env, old=60):
        super().__init__(env)
        self.old, self.seen = old, types.SimpleNamespace(count=0)

    def observation(self, observation):
        self.seen.count += 1
        return np.float32([self.seen.count > self.old])"""
    own_code.write(cli, PAYS_FOR_1, top=f"import types\n{counted}", decide="action = observation[:, 0].astype(int)")
    cli(*MINE, "--steps", 100, *EVALUATED, *bind("Environment.wrappers=[@Aged]"))
    assert metrics(cli.cwd / "run", "eval")[-1]["return"] == 50
    for old, expected in ((60, 50), (1000, 0)):
        assert cli("eval", "run", "--allow_imports", "--json", *bind(f"Aged.old={old}")).json["mean"] == expected
