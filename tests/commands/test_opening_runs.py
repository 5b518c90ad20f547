"""`make_env`, `read_replay`, and exports that load without their environment."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import runner
from runner.envs.group import EnvGroup
from runner.envs.lookup import find_family
from runner.envs.settings import Environment
from runner.experience.episodes import ReplayEpisodes
from runner.interface.packing import as_saved
from runner.interface.specs import ArraySpec, DiscreteActions, EnvSpec
from tests.support.harness import PROJECT, TOYS, bind, latest, metrics
from tests.support.small_runs import RANDOM

TOY = ("--gin", TOYS / "toy.gin", "--base_dir", "run")
NORMALIZED = "Environment.wrappers=[@gymnasium.wrappers.NormalizeObservation]"


@pytest.fixture(autouse=True)
def _a_users_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(TOYS)


def test_the_environment_is_wrapped_stacked_and_frozen_as_for_its_policy(cli):
    cli(
        *TOY,
        "--steps",
        100,
        *bind(NORMALIZED, "Environment.frame_stack=3", "Evaluation.kwargs={'sutton_barto_reward': 1}"),
    )
    env, policy = runner.make_env("run", allow_imports=True), runner.load_policy("run", allow_imports=True)
    plain = gymnasium.make("CartPole-v1")
    statistics = latest("run").read_saved_policy().statistics
    mean, variance = (statistics[f"NormalizeObservation.obs_rms.{name}"] for name in ("mean", "var"))
    observation, frames = env.reset(seed=3)[0], [mean, mean, plain.reset(seed=3)[0]]
    for _ in range(5):
        assert observation in env.observation_space
        np.testing.assert_allclose(observation, ((frames[-3:] - mean) / np.sqrt(variance + 1e-8)).ravel(), atol=1e-5)
        action = policy(observation).action
        observation, reward, *_ = env.step(action)
        frames.append(plain.step(action)[0])
    held_out = runner.make_env("run", evaluation=True, allow_imports=True)
    held_out.reset(seed=3)
    assert (reward, held_out.step(0)[1]) == (1, 0)


def test_the_environment_keeps_the_runs_bindings_and_leaves_the_callers(cli, clean_gin):
    cli(*TOY, "--steps", 20, "--env", "AsksGin-v0", *bind("import study_envs", "bonus.size=7"))
    with pytest.raises(runner.UsageError, match="allow_imports"):
        runner.make_env("run")
    env = runner.make_env("run", allow_imports=True)
    env.reset(seed=0)
    assert (env.step(0)[1], sys.modules["study_envs"].bonus()) == (7, 0)


def test_atari_is_played_by_the_runs_protocol_and_its_replay_holds_what_was_seen(cli, clean_gin):
    bindings = bind("Torso.convolutions=((2,8,8),)", "QNetwork.hidden=()", "Environment.max_episode_steps=40")
    cli(*RANDOM, "--env", "Breakout", "--base_dir", "run", "--steps", 100, *bindings)
    env = runner.make_env("run", render_mode="rgb_array")
    group = EnvGroup(find_family(Environment("Breakout", max_episode_steps=40)), 1, 5)
    group.start()
    observation, _ = env.reset(seed=5)
    for step in range(1, 41):
        assert (observation == group.waiting().observation[0]).all()
        observation, _, _, truncated, info = env.step(1)
        closing, _ = group.step([1])
        assert truncated == (step == 40) and observation in env.observation_space
    assert (observation == closing.observation[0]).all() and info["lives"] > 0
    assert (env.reset()[0] == group.waiting().observation[0]).all() and env.render().shape == (210, 160, 3)
    env.close(), group.close()

    episodes = runner.read_replay("run")
    assert [(len(each.action), each.is_whole) for each in episodes] == [(40, True), (40, True), (20, False)]
    assert episodes[0].observation.shape == (41, 84, 84, 1) and episodes[0].observation[1:].std(axis=0).any()


def test_the_replay_gives_the_logged_episodes(cli):
    cli(*TOY, *bind("Environment.count=3"))
    episodes = runner.read_replay("run")
    assert sum(len(each.observation) for each in episodes) in range(394, 401)
    logged = [line["length"] for line in metrics("run", "episode")]
    whole = [each for each in episodes if each.is_whole]
    assert len(whole) > 5 and all(len(each.action) == each.reward.sum() in logged for each in whole)
    physics = gymnasium.make("CartPole-v1").unwrapped
    for episode in episodes[::3]:
        physics.reset()
        for before, action, after in zip(episode.observation, episode.action, episode.observation[1:], strict=False):
            physics.state = before
            np.testing.assert_allclose(physics.step(int(action))[0], after, atol=1e-5)
    cli("prune", "run")
    with pytest.raises(runner.UsageError, match="holds the policy alone"):
        runner.read_replay("run")


def test_dictionaries_and_an_agents_own_columns_come_back():
    observation = {"a": {"b": ArraySpec((2,), "float32")}, "c": ArraySpec((), "int32", 5)}
    spec = EnvSpec(observation, DiscreteActions(tuple(map(str, range(600)))))
    replay = runner.Replay(spec, capacity=50, fields={"picture": ArraySpec((30, 30), "uint8")})
    for index in range(3):
        seen = {"a": {"b": np.full((1, 2), index)}, "c": np.array([index])}
        flags = (np.array([each]) for each in (index == 0, index == 2, False))
        step = runner.TimeStep(np.array([0]), np.array([index]), np.ones(1), seen, np.ones((1, 600), bool), *flags)
        replay.add(step, picture=np.full((1, 30, 30), index, np.uint8))
    named = {name: ArraySpec.parse(str(leaf)) for name, leaf in runner.nest.leaves(observation, "observation").items()}
    (episode,) = ReplayEpisodes(as_saved(replay.get_state()), named)
    assert episode.observation["a"]["b"][:, 0].tolist() == episode.observation["c"].tolist() == [0, 1, 2]
    assert (
        episode.mask.shape == (3, 600) and episode.mask.all() and episode.fields["picture"][:, -1].tolist() == [0, 1, 2]
    )


@pytest.mark.thorough
def test_an_export_loads_without_the_environments_module(cli):
    (cli.cwd / "world.py").write_text(
        "import gin, gymnasium, numpy as np\n"
        "@gin.configurable\n"
        "class World(gymnasium.Env):\n"
        "    observation_space = gymnasium.spaces.Dict(\n"
        "        view=gymnasium.spaces.Box(0, 1, (2, 5, 5)),\n"
        "        cell=gymnasium.spaces.MultiDiscrete([3, 4], start=[5, 6]))\n"
        "    action_space = gymnasium.spaces.MultiDiscrete([2, 3], start=[1, -1])\n"
        "    def __init__(self, size=1): self.observation_space.seed(0)\n"
        "    def reset(self, *, seed=None, options=None): return self.observation_space.sample(), {}\n"
        "    def step(self, action): return self.observation_space.sample(), 0.0, True, False, {}\n"
        "def Same(env, scale): return env\n"
        "gymnasium.register('World-v0', World)\n"
    )
    bindings = bind("import world", "World.size=2", "Environment.wrappers=[@Same]", "Same.scale=1", "Torso.hidden=(5,)")
    cli(
        *RANDOM,
        "--env",
        "World-v0",
        "--base_dir",
        "run",
        "--steps",
        5,
        *bindings,
        *bind("Torso.convolutions=((2,3,1),)"),
    )
    cli("export", "run", "--out", "policy", "--episodes", 0, "--allow_imports")
    code = (
        "import numpy as np, runner, sys\n"
        "policy = runner.load_policy(sys.argv[1], allow_imports=sys.argv[1] == 'run')\n"
        "action, _, notes = policy({'view': np.linspace(0, 1, 50).reshape(2, 5, 5), 'cell': [7, 6]})\n"
        "print(policy.spec, action, notes['q_values'].tolist())\n"
    )
    sys.path.insert(0, str(cli.cwd))
    policy = runner.load_policy("run", allow_imports=True)
    action, _, notes = policy({"view": np.linspace(0, 1, 50).reshape(2, 5, 5), "cell": [7, 6]})
    (cli.cwd / "world.py").unlink()
    alone = subprocess.run(
        [sys.executable, "-c", code, cli.cwd / "policy"], cwd=PROJECT, capture_output=True, text=True
    )
    assert alone.stdout == f"{policy.spec} {action} {notes['q_values'].tolist()}\n", alone.stderr
    assert "other conditions" not in alone.stderr
    with pytest.raises(runner.RefusedError, match=r"state\.policy"):
        runner.load_policy("policy", gin_bindings={"Torso.hidden": (6,)})
