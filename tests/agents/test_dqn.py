"""When DQN explores, learns and copies its weights."""

import numpy as np
import pytest

from agents import DQN
from runner import ArraySpec, DiscreteActions, EnvSpec, TimeStep
from runner.interface.packing import pack, unpack
from tests.support.harness import bind

ACTIONS = 4
BIAS = "action.output.bias"


@pytest.fixture
def build(clean_gin):
    clean_gin.parse_config("QNetwork.hidden = ()\nReplay.capacity = 20_000")
    return lambda envs, **settings: DQN(
        EnvSpec(ArraySpec((1,), "float32"), DiscreteActions(tuple("abcd")), envs), 0, **settings
    )


def same_view(envs, actions=None):
    """Every stream sees the same, and any action pays. Without actions, the episodes begin."""
    first, never = np.full(envs, actions is None), np.zeros(envs, bool)
    return TimeStep(
        stream=np.arange(envs),
        action=np.zeros(envs, np.int32) if actions is None else actions,
        reward=np.float32(~first),
        observation=np.ones((envs, 1), np.float32),
        mask=np.ones((envs, ACTIONS), bool),
        first=first,
        terminated=never,
        truncated=never,
    )


def test_random_play_gives_way_to_greedy_play_in_a_line(build):
    envs = 4000
    agent = build(envs, warmup_steps=2 * envs, epsilon_decay_steps=4 * envs, epsilon_end=0.2)
    step = same_view(envs)
    best = agent.policy.network(step.observation[:1]).numpy().argmax()

    for epsilon in (1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2):
        shares = np.bincount(agent.act(step), minlength=ACTIONS) / envs
        assert shares == pytest.approx(epsilon / ACTIONS + (1 - epsilon) * (np.arange(ACTIONS) == best), abs=0.025)


@pytest.mark.parametrize("envs", [1, 2])
def test_updates_lag_and_target_keep_their_periods(build, envs):
    agent = build(envs, warmup_steps=20, update_every=4, updates_per_round=2, target_update_every=32)
    step = same_view(envs)
    agent.observe(step)
    online_after = {0: agent.policy.variables[BIAS].numpy()}

    for steps in range(envs, 101, envs):
        step = same_view(envs, agent.act(step))
        agent.observe(step)
        agent.learn()

        learner = unpack(pack(agent.get_state()))["learner"]
        rounds = max(0, steps - 20) // 8
        online_after[rounds] = np.array(learner["online"][BIAS])
        # The rounds that start at steps 36, 68 and 100 are the first after a multiple of 32.
        rounds_in_target = 9 if steps == 100 else 5 if steps >= 68 else 1 if steps >= 36 else 0
        assert learner["optimizer"]["updates"] == 2 * rounds
        assert np.array_equal(agent.policy.variables[BIAS], online_after[max(0, rounds - 1)])
        assert np.array_equal(learner["target"][BIAS], online_after[rounds_in_target])

    assert len({bias.tobytes() for bias in online_after.values()}) == 11


@pytest.mark.parametrize(("v_max", "is_said"), [(1, True), (100, False)])
def test_a_support_that_the_returns_outgrow_is_pointed_out_once(cli, v_max, is_said):
    small = bind("Torso.hidden=()", "QNetwork.hidden=(8,)", "C51.warmup_steps=50", "C51.updates_per_round=2")
    support = bind(f"Categorical.v_max={v_max}", "Categorical.v_min=0", "Evaluation.every=None")
    message = cli("--gin", "configs/classic/c51.gin", *small, *support, "--steps", 900).err
    assert message.count("fall outside the support") == is_said


@pytest.mark.parametrize("envs", [1, 8])
def test_without_the_pipeline_nothing_lags(build, envs):
    agent = build(envs, warmup_steps=16, update_every=4, target_update_every=32, pipelined=False, prioritized=True)
    step = same_view(envs)
    agent.observe(step)
    target = agent.policy.variables[BIAS].numpy()

    for steps in range(envs, 101, envs):
        step = same_view(envs, agent.act(step))
        agent.observe(step)
        is_logged = "loss" in agent.learn()

        state = unpack(pack(agent.get_state()))
        online, updates = state["learner"]["online"][BIAS], max(0, steps - 16) // 4
        assert state["learner"]["optimizer"]["updates"] == updates and state["round"]["result"] is None
        assert is_logged == (steps > 16 and steps % 4 == 0)
        assert (len(set(state["replay"]["sampler"]["priorities"])) > 1) == (updates > 0)
        assert np.array_equal(agent.policy.variables[BIAS], online)
        if envs == 1:
            target = online if steps % 32 == 0 else target
            assert np.array_equal(state["learner"]["target"][BIAS], target)
