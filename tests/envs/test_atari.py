"""Atari's protocols against their sources, and the games that go through Gymnasium."""

import contextlib
from unittest import mock

import gymnasium
import numpy as np
import pytest

from runner import UsageError
from runner.envs.lookup import find_family
from runner.envs.settings import Environment
from tests.support.env_groups import group, play
from tests.support.harness import bind, metrics, twin_test
from tests.support.small_runs import RANDOM

THROUGH_GYMNASIUM = {"kwargs": {"difficulty": 0}}
both_ways = pytest.mark.parametrize("way", [{}, THROUGH_GYMNASIUM], ids=["vector", "gymnasium"])


def frames_played(envs):
    simulator = envs.simulators[0]
    return simulator.layers.base.ale.getEpisodeFrameNumber()


@pytest.mark.parametrize("game", ["Breakout", "Berzerk"])  # Berzerk's reset plays frames of its own.
def test_the_vector_plays_from_one_to_noop_max_noops(clean_gin, monkeypatch, game):
    clean_gin.parse_config("Atari.noop_max = 3")
    envs, plain = group(game), gymnasium.make(f"ALE/{game}-v5")
    emulator, frames, counts = envs.simulators[0]._env, [], set()
    reset = emulator.reset
    monkeypatch.setattr(emulator, "reset", lambda seed: frames.append(result := reset(seed=seed)) or result)
    own = plain.reset()[1]["episode_frame_number"]
    for _ in range(30):
        envs.cut(0)
        counts.add(frames[-1][1]["episode_frame_number"][0] - own)
    assert counts == {1, 2, 3}


def test_gymnasium_plays_from_one_to_noop_max_noops(clean_gin):
    clean_gin.parse_config("Atari.noop_max = 3")
    envs = group("Breakout", **THROUGH_GYMNASIUM)
    assert {envs.cut(0) or frames_played(envs) for _ in range(30)} == {1, 2, 3}


@pytest.mark.parametrize(("revision", "expected"), [(3, "NOOP"), (2, "FIRE")])
def test_a_game_without_the_action_gets_true_noops(clean_gin, revision, expected):
    clean_gin.parse_config("Atari.noop_max = 3")
    envs = group("Backgammon", revision=revision, kwargs={"obs_type": "ram"})
    game = envs.simulators[0].layers.base
    game.ale = console = mock.Mock(wraps=game.ale)
    envs.cut(0)
    envs.step([0])
    pressed = [call.args[0].name for call in console.act.call_args_list]
    assert set(pressed[:-4]) == {expected} and pressed[-4:] == ["FIRE"] * 4


@both_ways
@pytest.mark.parametrize("game", ["Breakout", "BankHeist"])
def test_lives_and_fire_are_those_of_baselines(clean_gin, way, game):
    clean_gin.parse_config("Atari.terminal_on_life_loss = True\nAtari.fire_on_reset = True")
    envs = group(f"{game}NoFrameskip-v4", **way)
    plain = gymnasium.make(f"ALE/{game}-v5", repeat_action_probability=0)
    lives, terminals = plain.reset(seed=0)[1]["lives"], 0
    score = sum(plain.step(action)[1] for action in (1, 2))
    for closing, waiting, episodes in play(envs, 5000, np.random.default_rng(0)):
        _, reward, is_over, _, info = plain.step((closing or waiting).action[0])
        is_lost, lives, score = 0 < info["lives"] < lives, info["lives"], score + reward
        assert (bool(closing), bool(episodes)) == (is_lost or is_over, is_over)
        terminals += bool(closing)
        if is_over:
            break
        if is_lost:
            score += sum(plain.step(action)[1] for action in (0, 1, 2))
    assert (terminals, episodes[0].score) == (5 if game == "Breakout" else 4, score)


@both_ways
def test_a_truncated_episode_ends_on_its_true_last_screen(way):
    cut, whole = (group("PongNoFrameskip-v4", max_episode_steps=limit, **way) for limit in (30, 99))
    for _ in range(30):
        (closing, _), _ = cut.step([2]), whole.step([2])
    assert closing.truncated[0] and np.array_equal(closing.observation, whole.waiting().observation)


def test_both_ways_give_the_same_screens_but_for_rounding():
    fast, slow = (group("SpaceInvadersNoFrameskip-v4", **way) for way in ({}, THROUGH_GYMNASIUM))
    assert fast.spec == slow.spec
    for (_, one, _), (_, other, _) in zip(
        *(play(each, 100, np.random.default_rng(0)) for each in (fast, slow)), strict=True
    ):
        assert one.reward == other.reward and np.abs(one.observation.astype(int) - other.observation).max() <= 1


@pytest.mark.parametrize(
    ("env_id", "options", "skips"),
    [("Pong-v0", {}, {2, 3, 4}), ("Pong-v4", {}, {2, 3, 4}), ("Pong", {"kwargs": {"frameskip": 5}}, {5})],
)
def test_the_frame_skip_is_that_of_the_id(env_id, options, skips):
    envs = group(env_id, **options)
    assert set(np.diff([frames_played(envs) for _ in play(envs, 40, np.random.default_rng(0))])) == skips
    assert ("frame skip 2 to 4" in find_family(Environment(env_id, **options)).protocol) == (len(skips) > 1)


@pytest.mark.parametrize("env_id", ["ALE/Breakout-ram-v5", "Breakout-ramNoFrameskip-v0"])
def test_ram_modes_and_difficulties(env_id):
    envs = group(env_id, kwargs={"mode": 4, "difficulty": 1})
    plain = gymnasium.make("ALE/Breakout-v5", obs_type="ram", mode=4, difficulty=1)
    plain.reset(seed=envs.get_state()[0]["seed"])
    for _, waiting, _ in play(envs, 60, np.random.default_rng(0)):
        assert np.array_equal(waiting.observation[0], plain.step(waiting.action[0])[0])


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [({"mode": 3}, "Invalid game mode"), ({"colour": 1}, "does not take"), ({"frameskip": (4, 2)}, "frameskip must")],
)
def test_arguments_that_the_game_does_not_take(kwargs, expected):
    with pytest.raises(UsageError, match=expected):
        group("Breakout", kwargs=kwargs)


def test_wrappers_come_on_top_of_the_protocol():
    class Clipped(gymnasium.wrappers.ClipReward):
        def __init__(self, env):
            super().__init__(env, max_reward=1)

    stack = (Clipped, gymnasium.wrappers.FlattenObservation)
    with contextlib.closing(group("SpaceInvaders", wrappers=stack, frame_stack=1)) as envs:
        assert envs.spec.observation.shape == (84 * 84,) and envs.restore_points.reseed_after_steps == 2000
        (episode,) = next(each for _, _, each in play(envs, 5000, np.random.default_rng(0)) if each).values()
    assert episode.score >= 5 * episode.shaped > 0


@pytest.mark.thorough
def test_a_game_with_wrappers_resumes_exactly(cli):
    flags = [*RANDOM, "--env", "Breakout-v0", *bind("Environment.reseed_after_steps=100", "Replay.capacity=500")]
    flags += bind("Atari.noop_max=30", "Atari.fire_on_reset=True", "Atari.terminal_on_life_loss=True")
    flags += bind("Environment.wrappers=[@gymnasium.wrappers.NormalizeReward]", "Environment.kwargs={'mode': 4}")
    flags += bind("Evaluation.max_episode_steps=30")
    _, stopped = twin_test(cli, flags, stops=(333,), steps=600)
    assert len(metrics(stopped, "episode")) > 1
    assert (
        "shows the observation" not in cli("eval", stopped, "--allow_imports", "--episodes", 1, "--video", "a.gif").err
    )
