import contextlib
import sys
from functools import partial

import ale_py
import gymnasium
import numpy as np
import pytest

from runner import UsageError
from runner.envs.lookup import find_family
from runner.envs.settings import Environment
from runner.envs.stock import ShrinkImages
from runner.interface.packing import pack
from tests.support import faults
from tests.support.env_groups import finished, group, play
from tests.support.harness import TOYS, latest, metrics


@pytest.mark.parametrize(
    ("spelling", "game", "sticky"),
    [
        ("Pong", "Pong", True),
        ("space_invaders", "SpaceInvaders", True),
        ("Breakout-v0", "Breakout", True),
        ("BreakoutNoFrameskip-v4", "Breakout", False),
        ("BreakoutDeterministic-v4", "Breakout", False),
        ("ALE/MsPacman-v5", "MsPacman", True),
        ("ale_py:ALE/Qbert-v5", "Qbert", True),
    ],
)
def test_atari_ids(spelling, game, sticky):
    facts = find_family(Environment(spelling)).facts
    assert (facts["id"], facts["sticky_actions"]) == (game, sticky)


@pytest.mark.parametrize(
    ("wrong", "nearest"),
    [
        ("Brakeout", "Breakout"),
        ("PnogNoFrameskip-v4", "PongNoFrameskip-v4"),
        ("cartpole-v1", "CartPole-v1"),
        ("LunarLander-v2", "LunarLander-v3"),
        ("Pong-v9", "Pong-v5"),
    ],
)
def test_unknown_ids_get_the_nearest(wrong, nearest):
    with pytest.raises(UsageError, match=nearest):
        find_family(Environment(wrong))


@pytest.mark.parametrize(("limit", "terminated"), [(5, False), (None, True)])
def test_an_episode_closes_on_its_true_last_observation(limit, terminated):
    envs = group("CartPole-v1", max_episode_steps=limit)
    plain = gymnasium.make("CartPole-v1", max_episode_steps=limit)
    plain.reset(seed=envs.get_state()[0]["seed"])
    closing, length = None, 0
    while closing is None:
        closing, episodes = envs.step(np.array([1]))
        observation, length = plain.step(1)[0], length + 1
    assert (closing.terminated[0], closing.truncated[0], closing.action[0]) == (terminated, not terminated, 1)
    assert np.array_equal(closing.observation[0], observation)
    assert episodes.by_copy() == {0: (length, length, length, {})}
    assert envs.waiting().first[0] and np.array_equal(envs.waiting().observation[0], plain.reset()[0])


def test_atari_stacks_frames_and_truncates_at_its_limit():
    envs = group("Pong", max_episode_steps=20)
    frames = [np.zeros((84, 84), np.uint8)] * 3 + [envs.waiting().observation[0, ..., -1]]
    assert np.array_equal(envs.waiting().observation[0], np.stack(frames, axis=-1)) and frames[-1].any()
    for closing, waiting, _ in play(envs, 20, np.random.default_rng(0)):
        stack = (closing or waiting).observation[0]
        frames.append(stack[..., -1])
        assert np.array_equal(stack, np.stack(frames[-4:], axis=-1))
    assert closing.truncated[0] and not closing.terminated[0]
    assert waiting.first[0] and not waiting.observation[0, ..., :3].any()


@pytest.mark.parametrize("seed", range(3))
def test_actions_stick_as_in_the_plain_emulator(seed):
    envs, plain = group("Breakout", seed=seed), ale_py.ALEInterface()
    plain.setInt("random_seed", envs.get_state()[0]["seed"])
    plain.setFloat("repeat_action_probability", 0.25)
    plain.loadROM(str(ale_py.roms.get_rom_path("breakout")))
    plain.reset_game()
    for closing, waiting, episodes in play(envs, 5000, np.random.default_rng(0)):
        row = closing or waiting
        reward = sum(plain.act(plain.getMinimalActionSet()[row.action[0]]) for _ in range(4))
        assert (row.reward[0], bool(episodes)) == (reward, plain.game_over())
        if episodes:
            break
    assert plain.game_over()


def test_a_lost_life_ends_learning_but_not_the_game(clean_gin):
    clean_gin.parse_config("Atari.terminal_on_life_loss = True")
    lives, score = 0, 0
    for step, (closing, waiting, episodes) in enumerate(play(group("SpaceInvaders"), 5000, np.random.default_rng(0))):
        lives += closing is not None and closing.terminated[0]
        score += (closing or waiting).reward[0]
        if episodes:
            assert episodes[0][:3] == (score, step + 1, score) and episodes[0].info["lives"] == 0
            break
    assert lives == 3 and score > 20


def test_environments_and_neighbouring_seeds_share_no_stream():
    starts = [row.tobytes() for seed in range(4) for row in group("CartPole-v1", 4, seed).waiting().observation]
    assert len(set(starts)) == 16


# BipedalWalker keeps hidden state across resets, and Qbert defeats the emulator's own snapshots.
@pytest.mark.parametrize("env_id", ["BipedalWalker-v3", "Pendulum-v1", "Taxi", "ALE/Qbert-v5", "Seaquest-v4"])
def test_journals_put_environments_back_in_mid_episode(env_id, clean_gin):
    clean_gin.parse_config("Atari.noop_max = 30\nAtari.fire_on_reset = True")
    original, restored = (group(env_id, 2, seed, 100, max_episode_steps=70) for seed in (0, 0))
    list(play(original, 390, np.random.default_rng(0)))
    journals = original.get_state()
    assert all(journal["anchors"] > 1 and 0 < len(journal["actions"]) < 170 for journal in journals)

    assert restored.restore(journals, lambda _: None) == []

    futures = [
        [[closing and vars(closing), vars(waiting), list(episodes.values())] for closing, waiting, episodes in steps]
        for steps in (play(envs, 120, np.random.default_rng(1)) for envs in (original, restored))
    ]
    assert pack({"rows": futures[0]}).digest() == pack({"rows": futures[1]}).digest()


@pytest.mark.parametrize("env_id", [f"toy_old_gym:{kind}-v0" for kind in ("Classic", "Late", "Bare")])
def test_environments_for_the_old_gym(env_id, monkeypatch):
    monkeypatch.syspath_prepend(TOYS)
    envs = group(env_id, 2)
    ends = [(step, closing) for step in range(1, 9) if (closing := envs.step(np.array([0, 1]))[0])]
    seen = [(step, *map(list, (closing.stream, closing.terminated, closing.truncated))) for step, closing in ends]
    assert seen == [(3, [1], [True], [False]), (6, [1], [True], [False]), (8, [0], [False], [True])]
    restored = group(env_id, 2, seed=1)
    assert restored.restore(envs.get_state(), lambda _: None) == []
    assert np.array_equal(restored.waiting().observation, envs.waiting().observation)
    envs.close()


def test_the_return_lies_beneath_wrappers_of_the_old_gym(monkeypatch):
    monkeypatch.syspath_prepend(TOYS)
    envs = group("toy_old_gym:Halved-v0")
    assert finished(envs, [1], 3) == [(3, 3, 1.5, {})]


def test_images_are_shrunk_alike_wherever_their_channels_are(clean_gin):
    def shrunk(image):
        space = gymnasium.spaces.Box(0, 255, image.shape, np.uint8)
        wrapper = ShrinkImages(gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), None, space))
        assert wrapper.observation(image) in wrapper.observation_space
        return wrapper.observation(image)

    image = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)
    assert np.array_equal(shrunk(image), image.reshape(4, 2, 6, 2, 3).sum(axis=(1, 3)) // 4)
    assert np.array_equal(shrunk(image.transpose(2, 0, 1)), shrunk(image).transpose(2, 0, 1))


def test_doom_names_its_actions_and_truncates_at_its_time_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kwargs = {"episode_timeout": 24, "frame_skip": 4, "screen_resolution": "RES_160X120"}
    with contextlib.closing(group("VizdoomBasic-v1", kwargs=kwargs, wrappers=(ShrinkImages,))) as envs:
        assert envs.spec.actions.meanings == ("NOOP", "ATTACK", "MOVE_RIGHT", "MOVE_LEFT")
        assert envs.waiting().observation["screen"].shape == (1, 60, 80, 3)
        closing = next(closing for _ in range(20) if (closing := envs.step(np.array([0]))[0]))
        assert closing.truncated[0] and not closing.terminated[0] and closing.observation["screen"].any()


@pytest.mark.parametrize(
    ("env_id", "module", "requirement"),
    [
        ("Hopper-v5", "mujoco", "'gymnasium[mujoco]'"),
        ("VizdoomBasic-v1", "vizdoom", "'vizdoom>=1.3'"),
        ("toy_old_gym:Late-v0", "gym", "gym"),
    ],
)
def test_a_missing_extra_is_answered_with_its_command(cli, env_id, module, requirement):
    result = cli("--gin", TOYS / "toy.gin", "--env", env_id, inject=partial(faults.uninstall, module), expect=2)
    assert f"{sys.executable} -m pip install {requirement}" in result.err


def test_a_replay_that_breaks_the_rules_starts_a_new_episode(monkeypatch):
    monkeypatch.syspath_prepend(TOYS)
    original, restored = group("toy_envs:Cards-v0"), group("toy_envs:Cards-v0")
    for _ in range(40):
        original.step(original.waiting().mask.argmax(axis=1))
    assert restored.restore(original.get_state(), lambda _: None, may_differ=True) == [0]
    assert restored.waiting().first[0]


def test_discrete_observations_cannot_be_stacked():
    with pytest.raises(UsageError, match="cannot stack"):
        group("FrozenLake-v1", frame_stack=4)


def test_an_environment_that_cannot_be_replayed_starts_a_new_episode(cli):
    flags = ("--gin", TOYS / "toy.gin", "--env", "toy_envs:Unseeded-v0", "--base_dir", "run")
    cli(*flags, "--steps", 95)
    result = cli(*flags, "--steps", 200)
    assert "cannot be replayed" in result.err and "new episode" in result.err
    assert latest(cli.cwd / "run").record.history[-1]["new_episodes_in_envs"] == [0]
    following = next(line for line in metrics(cli.cwd / "run", "episode") if line["step"] > 95)
    assert following["length"] == following["step"] - 95
