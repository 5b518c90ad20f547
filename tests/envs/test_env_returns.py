"""What an environment returns is checked against its spaces and Gymnasium's interface."""

from functools import partial

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces, wrappers

from runner import UsageError
from tests.support.env_groups import group

VECTOR, PIXELS = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (2, 2, 3), np.uint8)
COUNTS = spaces.Box(0, 9, (2,), np.int64)
ZEROS = np.zeros(3, np.float32)
MASK = "action_mask"


class Scripted(gymnasium.Env):
    """Its third step returns `third`."""

    def __init__(self, third, space=VECTOR, actions=None):
        self.observation_space, self.action_space = space, actions or spaces.Discrete(2)
        self.third, self.steps = third, 0

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.third if self.steps == 3 else (self.observation_space.sample(), 0, False, False, {})


@pytest.fixture
def play(monkeypatch):
    def play(kind, *arguments, wrappers=()):
        spec = gymnasium.envs.registration.EnvSpec("Mine-v0", lambda: kind(*arguments), max_episode_steps=9)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        envs = group(spec.id, wrappers=wrappers)
        for _ in range(3):
            closing, _ = envs.step(np.zeros((1, *envs.spec.actions.shape)))
        return closing or envs.waiting()

    return play


def showing(observation):
    return observation, 0.0, False, False, {}


@pytest.mark.parametrize(
    ("space", "observation", "expected"),
    [
        (VECTOR, np.zeros(4), "observation of shape (4,), but its observation_space declares (3,)"),
        (VECTOR, np.zeros((1, 3)), "shape (1, 3)"),
        (VECTOR, 0.0, "shape ()"),
        (VECTOR, [0, np.nan, 0], "observation[1] = nan"),
        (VECTOR, np.array([0, 0, -np.inf], np.float32), "observation[2] = -inf"),
        (VECTOR, [1e39, 0, 0], "observation[0] = 1e+39"),
        (VECTOR, None, "observation = None, which is not a number"),
        (VECTOR, [0, None, 0], "not a number"),
        (VECTOR, [0, [1, 2], 0], "not a number"),
        (VECTOR, np.ones(3) * 1j, "not a number"),
        (VECTOR, ["1", "2", "3"], "not a number"),
        (spaces.Box(0, 1, (9, 9)), np.diag([0] * 8 + [np.inf]), "observation[8, 8] = inf"),
        (spaces.Box(0, 1, (9, 9)), np.diag([0] * 8 + [np.nan]).astype(np.float16), "observation[8, 8] = nan"),
        (PIXELS, np.zeros((3, 2, 2), np.uint8), "shape (3, 2, 2)"),
        (PIXELS, np.full((2, 2, 3), 0.5), "observation[0, 0, 0] = 0.5 (float64)"),
        (PIXELS, np.full((2, 2, 3), 256), "= 256 (int64). Its observation_space declares a Box of uint8"),
        (PIXELS, np.full((2, 2, 3), -1, np.int8), "= -1"),
        (COUNTS, [5, 2**24 + 1], "observation[1] = 16777217 (int64). The agent gets float32, which would round"),
        (COUNTS, [-(2**62) - 1, 0], "observation[0] = -4611686018427387905"),
        (spaces.Discrete(3, start=5), 8, "observation = 8 (int64). Its observation_space declares a Discrete"),
        (spaces.Discrete(3, start=5), 4, "from 5 to 7"),
        (spaces.Discrete(3), 1.5, "observation = 1.5"),
        (spaces.Discrete(3), np.nan, "observation = nan"),
        (spaces.MultiDiscrete([5, 2]), [4, 2], "observation[1] = 2"),
        (spaces.MultiBinary(2), [1, 2], "observation[1] = 2"),
        (spaces.Dict(a=VECTOR, b=VECTOR), {"a": ZEROS}, "lacks the part 'b'"),
        (spaces.Dict(a=VECTOR), ZEROS, "lacks the part 'a'"),
        (spaces.Dict(a=spaces.Tuple([VECTOR])), {"a": ([0, 0, np.nan],)}, "observation.a.0[2] = nan"),
        (spaces.Tuple([VECTOR]), (ZEROS, ZEROS), "2 values, but its observation_space declares 1"),
    ],
)
def test_an_observation_that_does_not_fit(play, space, observation, expected):
    with pytest.raises(UsageError) as caught:
        play(Scripted, showing(observation), space)
    assert caught.value.message.startswith("Mine-v0 (environment 0), at step 3 of training: step returned observation")
    assert expected in caught.value.message


@pytest.mark.parametrize(
    ("third", "expected"),
    [
        ((ZEROS, np.nan, False, False, {}), "reward = nan"),
        ((ZEROS, np.float32("inf"), False, False, {}), "reward = inf"),
        ((ZEROS, 1e300, False, False, {}), "reward = 1e+300"),
        ((ZEROS, None, False, False, {}), "reward = None"),
        ((ZEROS, [1, 2], False, False, {}), "a reward of shape (2,)"),
        ((ZEROS, 0, 0.5, False, {}), "terminated = 0.5"),
        ((ZEROS, 0, False, [True, False], {}), "truncated = [True, False]"),
        ((ZEROS, 0, False, {}), "Scripted.step returned 4 values. Return (observation, reward, terminated, truncated"),
        (None, "Scripted.step returned None"),
        ((ZEROS, 0, False, False, None), "returned None as its info"),
        ((ZEROS, 0, False, False, {MASK: [0, 0]}), "[0 0], which leaves no legal action"),
        ((ZEROS, 0, False, False, {MASK: [1, 1, 1]}), "shape (3,). It needs 2 entries"),
        ((ZEROS, 0, False, False, {MASK: [0, -np.inf]}), "[1] = -inf"),
    ],
)
def test_a_malformed_step(play, third, expected):
    with pytest.raises(UsageError) as caught:
        play(Scripted, third)
    assert "at step 3" in caught.value.message and expected in caught.value.message


def test_each_choice_needs_a_legal_option(play):
    third = (ZEROS, 0, False, False, {MASK: ([1, 1], [0, 0, 0])})
    with pytest.raises(UsageError, match="no legal action"):
        play(Scripted, third, VECTOR, spaces.MultiDiscrete([2, 3]))


@pytest.mark.parametrize(
    ("reset", "expected"),
    [
        (lambda self, seed=None, options=None: ZEROS, r"Ported.reset returned an array of shape \(3,\)"),
        (lambda self, seed=None, options=None: (ZEROS, None), "None as its info"),
        (lambda self, seed=None, options=None: (ZEROS[:2], {}), "reset returned observation of shape"),
        (lambda self, seed=None: (ZEROS, {}), "'options'. Define it as"),
        (lambda self: (ZEROS, {}), r"takes no seed, as in the old gym, but returned \(observation, info\)"),
    ],
)
def test_a_malformed_reset(play, reset, expected):
    with pytest.raises(UsageError, match=f"at step 0 .*{expected}"):
        play(type("Ported", (Scripted,), {"reset": reset}), None)


@pytest.mark.parametrize(
    ("third", "space", "wrapper", "expected"),
    [
        ((ZEROS, -np.inf, False, False, {}), VECTOR, partial(wrappers.ClipReward, min_reward=-1), "reward = -inf"),
        ((ZEROS, None, False, False, {}), VECTOR, wrappers.NormalizeReward, "reward = None"),
        (showing(np.zeros(1)), VECTOR, wrappers.NormalizeObservation, "observation of shape"),
        (showing(-1), spaces.Discrete(5), wrappers.FlattenObservation, "observation = -1"),
    ],
)
def test_gymnasiums_wrappers_disguise_nothing(play, third, space, wrapper, expected):
    with pytest.raises(UsageError, match=f"at step 3 .*Scripted.step returned {expected}"):
        play(Scripted, third, space, wrappers=(wrapper,))


def test_a_wrapper_may_repair_what_the_environment_returns(play):
    repair = partial(wrappers.TransformObservation, func=np.nan_to_num, observation_space=None)
    assert not play(Scripted, showing(ZEROS * np.nan), wrappers=(repair, wrappers.FlattenObservation)).observation.any()


def test_a_wrapper_beneath_another_is_named(play):
    class Old(gymnasium.Wrapper):
        def step(self, action):
            return self.env.step(action)[:4]

    with pytest.raises(UsageError, match=r"Old\.step returned 4 values"):
        play(Scripted, None, wrappers=(Old, gymnasium.wrappers.FlattenObservation))


@pytest.mark.parametrize(
    ("space", "observation", "expected"),
    [
        (VECTOR, [1.01, -7, 3e38], [1.01, -7, 3e38]),
        (VECTOR, [3e38, 3e38, 3e38], [3e38, 3e38, 3e38]),
        (VECTOR, pd.Series([1, True, 0.5], dtype=object), [1, 1, 0.5]),
        (COUNTS, [2**24, 2**40], [2**24, 2**40]),
        (spaces.Box(0, 1, (1,)), 0.5, [0.5]),
        (spaces.Box(0, 1, (), np.float64), 0.5, [0.5]),
        (spaces.Box(0, 1, (2,), bool), [True, False], [1, 0]),
        (spaces.Box(0, 255, (2,), np.uint8), [255.0, 0.0], [255, 0]),
        (spaces.Discrete(3, start=-1), np.int8(-1), 0),
        (spaces.MultiDiscrete([2, 2], start=[1, 5]), (2, 5), [1, 0]),
    ],
)
def test_ordinary_observations_pass(play, space, observation, expected):
    (seen,) = play(Scripted, showing(observation), space).observation
    assert np.array_equal(seen, np.array(expected, seen.dtype))


def test_ordinary_rewards_flags_and_masks_pass(play):
    row = play(Scripted, [ZEROS, np.ones(1), np.array([True]), 0, {MASK: np.zeros(2, np.int8)}])
    assert (row.reward[0], row.terminated[0], row.truncated[0], row.mask.any()) == (1, True, False, False)


def test_a_wrapper_may_turn_several_objectives_into_one_reward(play):
    summed = (lambda env: gymnasium.wrappers.TransformReward(env, np.sum),)
    assert play(Scripted, (ZEROS, np.array([1, 2]), True, False, {}), wrappers=summed).reward[0] == 3


@pytest.mark.parametrize(
    "wrapper", [partial(wrappers.DtypeObservation, dtype="float32"), wrappers.NormalizeObservation]
)
def test_a_wrapper_may_round_or_scale_a_large_whole_number(play, wrapper):
    assert play(Scripted, showing(np.array([0, 2**24 + 1])), COUNTS, wrappers=(wrapper,)).observation[0, 1] > 1


def test_more_categories_than_int32_holds_are_refused(play):
    with pytest.raises(UsageError, match="do not fit int32"):
        play(Scripted, None, spaces.Discrete(2**40))
