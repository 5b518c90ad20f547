"""The legal actions may come in `info`, from a method, or in the observation."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from runner import UsageError
from tests.support.env_groups import group


class Picks(gymnasium.Env):
    """Each of four items may be taken once."""

    observation_space, action_space = spaces.MultiBinary(4), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.left = np.ones(4, np.int8)
        return self.shown(), {}

    def step(self, action):
        self.left[action] = 0
        return self.shown(), 0.0, not self.left.any(), False, {}

    def shown(self):
        return self.left


class ByMethod(Picks):
    def action_masks(self):
        assert self.left.any(), "The episode is over."
        return self.left.tolist()


class InObservation(Picks):
    observation_space = spaces.Dict(items=Picks.observation_space, action_mask=Picks.observation_space)

    def shown(self):
        return {"items": self.left, "action_mask": self.left}


class Masker(gymnasium.Wrapper):
    def action_masks(self):
        return self.unwrapped.left


class Halved(gymnasium.ActionWrapper):
    action_space = spaces.Discrete(2)

    def action(self, action):
        return 2 * action


@pytest.fixture
def masks(monkeypatch):
    """The masks after taking the items 0, 1 and so on."""

    def play(kind, *wrappers, steps=4, **options):
        monkeypatch.setitem(gymnasium.registry, "Mine-v0", gymnasium.envs.registration.EnvSpec("Mine-v0", kind))
        envs, seen = group("Mine-v0", wrappers=wrappers, **options), []
        for action in range(steps):
            envs.step([action])
            seen.append("".join(map(str, envs.waiting().mask[0].astype(int))))
        return seen

    return play


@pytest.mark.parametrize(
    "layers",
    [
        (ByMethod,),
        (type("ByProperty", (Picks,), {"action_masks": property(ByMethod.action_masks)}),),
        (ByMethod, wrappers.FlattenObservation),
        (Picks, Masker, wrappers.FlattenObservation),
        (InObservation,),
        (InObservation, wrappers.FlattenObservation),
        (InObservation, partial(wrappers.FilterObservation, filter_keys=["items"])),
        (InObservation, partial(wrappers.FrameStackObservation, stack_size=2)),
    ],
)
def test_a_mask_is_found_in_any_layer(masks, layers):
    assert masks(*layers) == ["0111", "0011", "0001", "1111"]


def test_a_mask_for_other_actions_is_not_used(masks):
    assert masks(ByMethod, Halved, steps=1) == ["11"]


def test_a_bad_mask_is_named_by_its_form(masks):
    with pytest.raises(UsageError, match=r"action_masks\(\) of shape \(3,\)"):
        masks(type("Short", (Picks,), {"action_masks": lambda self: [1, 1, 1]}))


def test_an_older_run_goes_on_as_it_began_and_says_so(masks, capfd):
    assert masks(ByMethod, steps=1, revision=2) == ["1111"]
    assert "goes on ignoring the mask in action_masks()" in capfd.readouterr().err
