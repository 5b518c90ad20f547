"""PQN's targets against the paper's recursion, on made-up time steps, and its runs through the command line."""

import itertools

import gin
import numpy as np
import pytest
import tensorflow as tf

from agents import PQN, device_plan
from runner import ContinuousActions, EnvSpec, UsageError
from tests.agents.test_acktr import DISCRETE, NESTED, VECTOR, play, script, uncompiled
from tests.support.harness import bind, metrics, rewound_twin_test, thorough
from tests.support.own_loops import proofs
from tests.support.small_runs import SMALL_PQN

SPEC = EnvSpec(VECTOR, DISCRETE, 3)


@pytest.fixture
def build(clean_gin, monkeypatch):
    gin.parse_config("QNetwork.hidden = (6,)")
    monkeypatch.setattr(device_plan, "compiled", uncompiled)
    return lambda spec=SPEC, **settings: PQN(spec, 0, **{"rollout_steps": 6, "minibatches": 3} | settings)


def best_value(agent, step, stream):
    (row,) = np.flatnonzero(step.stream == stream)
    return agent.policy.network(tf.constant(step.observation))[row, :, 0].numpy()[step.mask[row]].max()


@pytest.mark.parametrize("q_lambda", [0, 0.65, 1])
def test_its_targets_are_q_lambda_returns(build, monkeypatch, q_lambda):
    agent, jobs = build(q_lambda=q_lambda, gamma=0.9, reward_clip=2, reward_scale=0.5, pipelined=False), []
    monkeypatch.setattr(agent, "_train", lambda *job: jobs.append(job))
    opening, steps = script(SPEC, 6, ending=0.3)
    assert all(any(getattr(closing, kind).any() for closing, _ in steps) for kind in ("terminated", "truncated"))
    play(agent, opening, steps)

    ((rows, minibatches, _),), expected = jobs, np.zeros((6, 3))
    for time, stream in itertools.product(reversed(range(6)), range(3)):
        closing, following = steps[time]
        after = closing if stream in closing.stream else following
        (row,) = np.flatnonzero(after.stream == stream)
        later = 0 if after.terminated[row] else best_value(agent, after, stream)
        if after is following and time < 5:
            later = (1 - q_lambda) * later + q_lambda * expected[time + 1, stream]
        expected[time, stream] = 0.5 * np.clip(after.reward[row], -2, 2) + 0.9 * later
    np.testing.assert_allclose(rows["target"], expected.ravel(), rtol=1e-4, atol=1e-5)
    assert np.sort(minibatches.reshape(agent.epochs, -1)).tolist() == [list(range(18))] * agent.epochs


def test_beside_a_rollout_it_makes_the_same_update_one_rollout_later(build):
    opening, steps = script(SPEC, 12)
    at_once, later = build(pipelined=False), build(pipelined=True)
    assert play(at_once, opening, steps[:6])[0]["loss"] == play(later, opening, steps)[0]["loss"]
    for name, weight in at_once.policy.variables.items():
        np.testing.assert_array_equal(later.policy.variables[name], weight)


def test_the_background_is_the_first_rollouts_median_and_has_no_features(build):
    gin.parse_config("Torso.convolutions = ((3, 3, 2),)")
    spec = EnvSpec(NESTED, DISCRETE, 3)
    agent, (opening, steps) = build(spec, subtract_background=True, pipelined=False), script(spec, 12)
    assert len(play(agent, opening, steps)) == 1
    torso, shown = agent.policy.network.torso, [opening, *(following for _, following in steps[:5])]
    background = torso.backgrounds["observation.view"].numpy().astype(np.uint8)
    np.testing.assert_array_equal(
        background, np.sort(np.concatenate([each.observation["view"] for each in shown]), 0)[8]
    )
    opening.observation["view"][0] = background
    of_images = torso(tf.nest.map_structure(tf.constant, opening.observation)).numpy()[:, -12:]
    assert not of_images[0].any() and of_images[1].any()


@pytest.mark.parametrize("other_pixels", [1, 30])
def test_a_fork_keeps_its_background_unless_it_shows_another_game(build, other_pixels):
    gin.parse_config("Torso.convolutions = ((3, 3, 2),)")
    spec = EnvSpec(NESTED, DISCRETE, 3)
    first, fork = (build(spec, subtract_background=True) for _ in range(2))
    play(first, *script(spec, 6))
    median, background = (each.policy.network.torso.backgrounds["observation.view"] for each in (first, fork))
    forked = median.numpy()
    forked.flat[:other_pixels] += 1
    background.assign(forked)
    fork.adopt_policy()
    play(fork, *script(spec, 6))
    np.testing.assert_array_equal(background, forked if other_pixels == 1 else median)


def test_settings_that_cannot_work_are_named(build):
    with pytest.raises(UsageError, match="Use ACKTR for continuous actions"):
        build(EnvSpec(VECTOR, ContinuousActions((-1,), (1,)), 3))
    with pytest.raises(UsageError, match="minibatches may be at most the 18 steps"):
        build(minibatches=19)


ON_ATARI = ["--gin", "configs/pqn.gin", *bind("Torso.convolutions=((3,8,4),(3,3,2))", "PQN.minibatches=1")]


@pytest.mark.parametrize("flags", [["--gin", "configs/classic/pqn.gin"], thorough(ON_ATARI)])
def test_resumed_run_equals_its_twin(cli, flags):
    flags = [*SMALL_PQN, *flags, *bind("Environment.max_episode_steps=13")]
    stopped = rewound_twin_test(cli, flags, stop=108, steps=200)  # In mid-rollout, beside an update.
    assert proofs(stopped) == ["verified"] and metrics(stopped, "train")[-1]["loss"] > 0
