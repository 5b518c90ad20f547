"""Many of Gymnasium's own environments resume from a recent state, and end in the same state."""

import functools

import numpy as np
import pytest
from gymnasium import wrappers

from runner.envs.action_log import saved_steps
from runner.interface.packing import as_saved, digest_of
from runner.interface.state import FOUND
from tests.support.env_groups import group, play

STEPS = 230


@pytest.fixture(autouse=True)
def _as_if_many(monkeypatch):
    monkeypatch.setattr("runner.envs.journal._QUICK_STEPS", 1)
    monkeypatch.setattr("runner.envs.action_log._CHUNK_BYTES", 250)


def played(envs, steps):
    return [
        (digest_of(vars(waiting)), [each[:3] for each in ended.values()])
        for _, waiting, ended in play(envs, steps, np.random.default_rng(0))
    ]


def replayed_steps(make, change=lambda journal: None, reseed=False):
    """Of a resume, which must go on as the group that it was saved from."""
    envs, restored, counts = make(), make(), []
    played(envs, 40)
    envs.cut(0, reseed=reseed)
    played(envs, STEPS - 40)
    envs.cut(1)
    saved = as_saved({"envs": envs.get_state()})["envs"]
    change(saved[0])
    assert restored.restore(saved, counts.append) == []
    assert digest_of(vars(restored.waiting())) == digest_of(vars(envs.waiting()))
    assert played(restored, 70) == played(envs, 70)
    assert digest_of(restored.get_state()) == digest_of(envs.get_state())
    return sum(counts), sum(map(saved_steps, saved))


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("CartPole-v1", {"frame_stack": 2}),
        ("CartPole-v1", {"max_episode_steps": 5}),
        ("Acrobot-v1", {"wrappers": (wrappers.TimeAwareObservation,)}),
        ("MountainCar-v0", {"max_episode_steps": 150}),
        ("MountainCarContinuous-v0", {}),
        ("Pendulum-v1", {"wrappers": (wrappers.NormalizeObservation, wrappers.NormalizeReward)}),
        ("FrozenLake-v1", {"max_episode_steps": 10, "wrappers": (wrappers.RecordEpisodeStatistics,)}),
    ],
)
def test_only_the_last_steps_are_replayed(env_id, options):
    replayed, announced = replayed_steps(lambda: group(env_id, 2, **options))
    assert replayed == announced <= (2 * (STEPS - 200) if env_id == "FrozenLake-v1" else 0)


@pytest.mark.parametrize(
    "change", [lambda journal: journal.pop(FOUND), lambda journal: journal[FOUND].update(checksum=1)]
)
def test_without_a_shortcut_that_works_all_is_replayed(change):
    assert replayed_steps(lambda: group("CartPole-v1", 2), change)[0] >= STEPS


def test_a_function_of_the_users_rules_shortcuts_out():
    noisy = functools.partial(wrappers.TransformReward, func=lambda reward: reward + (np.random.random() < 0.001))
    assert replayed_steps(lambda: group("CartPole-v1", 2, wrappers=(noisy,)))[0] == 2 * STEPS


def test_a_forks_new_seed_is_replayed_where_a_restore_point_will_show_it():
    make = functools.partial(group, "CartPole-v1", 2)
    assert replayed_steps(make, reseed=True)[0] == 0
    assert replayed_steps(lambda: make(wrappers=(wrappers.NormalizeReward,)), reseed=True)[0] == STEPS
