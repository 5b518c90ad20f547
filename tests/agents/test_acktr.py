"""The agent in this process, on made-up time steps. Nothing is compiled here; the twin tests cover that."""

import dataclasses
import itertools
import types

import gin
import numpy as np
import pytest
import tensorflow as tf

from agents import ACKTR, device_plan
from agents.acktr import learner as learner_module
from agents.acktr.distributions import Gaussian, Softmax
from agents.kfac import optimizer as optimizer_module
from runner.interface.agent import TimeStep
from runner.interface.packing import pack, unpack
from runner.interface.restoring import assign
from runner.interface.specs import ArraySpec, ContinuousActions, DiscreteActions, EnvSpec
from runner.interface.state import snapshot
from runner.system import nest
from runner.system.errors import DivergedError, UsageError

VECTOR = ArraySpec((3,), "float32")
NESTED = {"view": ArraySpec((6, 6, 2), "uint8"), "body": {"pose": VECTOR, "tool": ArraySpec((), "int32", 4)}}
DISCRETE, CONTINUOUS = DiscreteActions(("a", "b", "c")), ContinuousActions((-1, -1), (1, 1))
MEMORIES = (None, "lstm", "layer_norm_lstm")
SEED = tf.constant([3, 4])


def uncompiled(function, xla=True):
    def call(*arguments):
        results = function(*tf.nest.map_structure(tf.constant, arguments))
        return None if results is None else tf.nest.map_structure(lambda tensor: tensor.numpy(), results)

    return call


@pytest.fixture(autouse=True)
def _small_and_eager(clean_gin, monkeypatch):
    gin.parse_config("ActorCritic.hidden = (6,)\nActorCritic.memory_size = 4\nTorso.convolutions = ((3, 3, 2),)")
    for module in (device_plan, learner_module, optimizer_module):
        monkeypatch.setattr(module, "compiled", uncompiled)


def build(*bindings, observation=VECTOR, actions=DISCRETE, envs=3, memory=None, **settings):
    gin.parse_config([*bindings, f"ActorCritic.memory = {memory!r}"])
    return ACKTR(EnvSpec(observation, actions, envs), 0, **{"rollout_steps": 4, "reward_clip": None} | settings)


def rows(spec, rng, streams, **flags):
    count = len(streams)

    def draw(leaf):
        if leaf.dtype == "float32":
            return rng.normal(1, 2, (count, *leaf.shape)).astype(np.float32)
        return rng.integers(leaf.categories or 256, size=(count, *leaf.shape)).astype(leaf.dtype)

    flags = {name: np.broadcast_to(flags.get(name, False), count) for name in ("first", "terminated", "truncated")}
    return TimeStep(
        stream=np.array(streams, int),
        action=np.zeros((count, *spec.actions.shape), spec.actions.dtype),
        reward=np.where(flags["first"], 0, rng.normal(0, 3, count)).astype(np.float32),
        observation=nest.map_leaves(draw, spec.observation),
        mask=np.arange(*spec.mask.shape) != rng.integers(4, size=(count, 1)),
        **flags,
    )


def script(spec, steps, ending=0.2):
    """The first rows, and for each step its closing and its waiting rows. None depends on the actions."""
    rng, streams = np.random.default_rng(1), np.arange(spec.envs)
    opening, rest = rows(spec, rng, streams, first=True), []
    for _ in range(steps):
        ends = rng.random(spec.envs) < ending
        cut = rng.random(ends.sum()) < 0.5
        rest.append(
            (rows(spec, rng, streams[ends], terminated=~cut, truncated=cut), rows(spec, rng, streams, first=ends))
        )
    return opening, rest


def play(agent, waiting, steps):
    """Returns what each update logged."""
    reports = []
    for closing, following in steps:
        action = agent.act(waiting)
        assert not waiting.mask.size or waiting.mask[waiting.stream, action].all()
        if len(closing):
            agent.observe(closing)
        agent.observe(waiting := following)
        reports.append(agent.learn())
    return [report for report in reports if report]


def spy_on_updates(agent, monkeypatch):
    """Collects each update's sequences and targets, and leaves the weights as they are."""
    seen = []

    def update(sequences, targets, *_):
        seen.append(tf.nest.map_structure(np.copy, (sequences, targets)))
        return {"loss": 0.0}

    monkeypatch.setattr(agent._learner, "update", update)
    return seen


def whole_state(agent):
    return pack(snapshot({"policy": agent.policy.variables, "agent": agent.get_state()}))


def episodes_of(agent, stream, opening, steps):
    """Each step's (value, reward, value of the next row, whether it ends), from the policy alone."""

    def look(step, carry):
        at = step.stream == stream
        decision = agent.policy(step.observation[at], step.mask[at], carry, SEED)
        return float(decision.diagnostics["value"][0]), decision.carry, float(step.reward[at][0])

    value, carry, _ = look(opening, agent.policy.initial_carry(1))
    for closing, following in steps:
        if stream in closing.stream:
            last_value, _, reward = look(closing, carry)
            yield value, reward, last_value * closing.truncated[closing.stream == stream][0], True
            value, carry, _ = look(following, agent.policy.initial_carry(1))
        else:
            next_value, carry, reward = look(following, carry)
            yield value, reward, next_value, False
            value = next_value


def lambda_return(steps, gamma, weight):
    (_, reward, next_value, ends), *later = steps
    if ends or not later:
        return reward + gamma * next_value
    return reward + gamma * ((1 - weight) * next_value + weight * lambda_return(later, gamma, weight))


@pytest.mark.parametrize(("memory", "gae_lambda"), [(None, 1.0), ("lstm", 0.7), ("layer_norm_lstm", 1.0)])
def test_returns_stop_at_terminals_and_bootstrap_at_truncations(monkeypatch, memory, gae_lambda):
    agent = build("ActorCritic.activation = 'tanh'", memory=memory, gamma=0.9, gae_lambda=gae_lambda)
    seen = spy_on_updates(agent, monkeypatch)
    opening, steps = script(agent.spec, 12, ending=0.3)
    for kind in ("terminated", "truncated"):
        assert any(getattr(closing, kind).any() for closing, _ in steps[3::4]), "None at a rollout's last step."
    play(agent, opening, steps)

    assert len(seen) == 3
    for stream in range(3):
        history = list(episodes_of(agent, stream, opening, steps))
        for index, (sequences, targets) in enumerate(seen):
            part = history[4 * index : 4 * index + 4]
            returns = np.array([lambda_return(part[time:], 0.9, gae_lambda) for time in range(4)])
            values = np.array([step[0] for step in part])
            np.testing.assert_allclose(targets.value[:, stream], returns, atol=1e-4)
            np.testing.assert_allclose(targets.advantage[:, stream], returns - values, atol=1e-4)
            # Learning replays the carries that acting had, within episodes and across rollouts.
            replayed = agent._learner._forward(sequences).value.numpy().reshape(4, 3)
            np.testing.assert_allclose(replayed[:, stream], values, atol=1e-4)


def test_a_first_row_without_a_closing_row_truncates(monkeypatch):
    agent = build(envs=1, rollout_steps=2, gamma=0.5, memory="lstm")
    seen = spy_on_updates(agent, monkeypatch)
    opening, steps = script(agent.spec, 2, ending=0)
    play(agent, opening, steps[:1])
    restarted = rows(agent.spec, np.random.default_rng(5), [0], first=True)
    agent.observe(restarted)
    play(agent, restarted, steps[1:])

    _, reward, next_value, _ = next(episodes_of(agent, 0, opening, steps))
    assert next_value != 0
    assert seen[0][1].value[0, 0] == pytest.approx(reward + 0.5 * next_value, abs=1e-5)
    assert seen[0][0].first.tolist() == [[True], [True]]


def test_rewards_are_clipped_and_then_scaled_by_their_discounted_sums(monkeypatch):
    agent = build(gamma=0.8, gae_lambda=0.0, reward_clip=2.0, normalize_rewards=True)
    for name in ("value.kernel", "value.bias"):
        agent.policy.variables[name].assign(0 * agent.policy.variables[name])
    seen = spy_on_updates(agent, monkeypatch)
    opening, steps = script(agent.spec, 8)
    play(agent, opening, steps)

    rewards, sums = np.zeros((2, 8, 3))
    for stream in range(3):
        total = 0
        for time, (_, reward, _, ends) in enumerate(episodes_of(agent, stream, opening, steps)):
            rewards[time, stream] = np.clip(reward, -2, 2)
            sums[time, stream] = total = 0.8 * total + rewards[time, stream]
            total *= not ends
    np.testing.assert_allclose(seen[0][1].value, rewards[:4] / sums[:4].std(), rtol=1e-5)
    np.testing.assert_allclose(seen[1][1].value, rewards[4:] / sums.std(), rtol=1e-5)


def test_advantages_are_standardized_and_returns_are_not(monkeypatch):
    targets = []
    for standardized in (False, True):
        agent = build(normalize_advantages=standardized)
        seen = spy_on_updates(agent, monkeypatch)
        play(agent, *script(agent.spec, 4))
        targets.append(seen[0][1])
    plain = targets[0].advantage
    np.testing.assert_allclose(targets[1].advantage, (plain - plain.mean()) / plain.std(), atol=1e-6)
    np.testing.assert_array_equal(targets[1].value, targets[0].value)


def test_observation_statistics_belong_to_the_policy():
    agent = build(observation=NESTED, normalize_observations=True)
    opening, steps = script(agent.spec, 8)
    play(agent, opening, steps)

    poses = np.concatenate([step.observation["body"]["pose"] for step in (opening, *(row for _, row in steps[:-1]))])
    saved = {name: variable for name, variable in agent.policy.variables.items() if name.startswith("normalizer")}
    assert set(saved) == {f"normalizer.observation.body.pose.{name}" for name in ("count", "mean", "variance")}
    np.testing.assert_allclose(saved["normalizer.observation.body.pose.mean"], poses.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(saved["normalizer.observation.body.pose.variance"], poses.var(axis=0), rtol=1e-5)

    plain = build(observation=NESTED)
    assign(plain.policy.variables, {name: agent.policy.variables[name].numpy() for name in plain.policy.variables})
    standard = nest.map_leaves(np.copy, opening.observation)
    standard["body"]["pose"] = (standard["body"]["pose"] - poses.mean(axis=0)) / poses.std(axis=0)
    np.testing.assert_allclose(
        agent.policy(opening.observation, opening.mask, {}, SEED).diagnostics["value"],
        plain.policy(standard, opening.mask, {}, SEED).diagnostics["value"],
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("observation", "memory", "actions"), list(itertools.product((VECTOR, NESTED), MEMORIES, (DISCRETE, CONTINUOUS)))
)
def test_every_kind_trains_every_weight_and_goes_on_from_its_state(observation, memory, actions):
    shared = observation is NESTED or actions is CONTINUOUS

    def new():
        bindings = ("KFAC.invert_every = 4", "KFAC.statistics_rows = 4", f"ActorCritic.shared = {shared}")
        settings = {"normalize_observations": True, "normalize_rewards": True, "rollout_steps": 2}
        return build(*bindings, observation=observation, memory=memory, actions=actions, **settings)

    agent, resumed = new(), new()
    opening, steps = script(agent.spec, 6)
    play(agent, opening, steps[:5])
    saved = unpack(whole_state(agent))
    for name, initial in resumed.policy.variables.items():
        assert not np.array_equal(initial, saved["policy"][name]), name

    assign(resumed.policy.variables, saved["policy"])
    resumed.set_state(saved["agent"])
    assert play(resumed, steps[4][1], steps[5:]) == play(agent, steps[4][1], steps[5:])
    assert whole_state(resumed).digest() == whole_state(agent).digest()


def output_factor(agent, name):
    return agent.get_state()["optimizer"][f"factors.{name}.outputs.average"].numpy()


@pytest.mark.parametrize("actions", [DISCRETE, CONTINUOUS])
def test_the_fisher_is_sampled_from_the_model_and_not_from_the_data(monkeypatch, actions):
    agent = build("KFAC.statistics_rows = 20000", actions=actions, envs=20_000, rollout_steps=1, value_std=0.25)
    if actions is DISCRETE:
        agent.policy.variables["action.bias"].assign([1, 0, -1])
    else:
        agent.policy.variables["log_std"].assign(np.log([0.5, 2]))
    opening, [(_, following)] = script(agent.spec, 1, ending=0)
    diagnostics = agent.policy(opening.observation, opening.mask, {}, SEED).diagnostics
    agent.act(opening)
    agent._rollout.action[:] = opening.mask.argmax(axis=1) if actions is DISCRETE else 7
    agent.observe(dataclasses.replace(following, reward=following.reward + 100))
    agent.learn()

    if actions is DISCRETE:
        p = diagnostics["action_probabilities"].numpy()
        np.testing.assert_allclose(
            output_factor(agent, "action.kernel"), np.diag(p.mean(0)) - p.T @ p / len(p), atol=0.01
        )
    else:
        np.testing.assert_allclose(output_factor(agent, "action.kernel"), np.diag([4, 0.25]), rtol=0.05, atol=0.03)
    assert output_factor(agent, "value.kernel")[0, 0] == pytest.approx(16, rel=0.05)


def one_step(*bindings, stale=False, **settings):
    """The KL divergence of a first update, as logged and as worked out from the policy alone."""
    bindings = ("KFAC.momentum = 0", "KFAC.statistics_rows = 10000", "KFAC.learning_rate = 100", *bindings)
    agent = build(*bindings, envs=300, rollout_steps=2, entropy_weight=0.0, **{"value_weight": 0.0} | settings)
    opening, steps = script(agent.spec, 2, ending=0)
    if stale:
        optimizer = agent._learner.optimizer
        optimizer.variables["batches"].assign(2)  # No decomposition is due at the third.
        for factor in itertools.chain(*optimizer.factors.values()):
            factor.values.assign(0.01 * factor.values)

    def distributions():
        carry, both = agent.policy.initial_carry(300), []
        for step in (opening, steps[0][1]):
            _, carry, diagnostics = agent.policy(step.observation, step.mask, carry, SEED)
            both.append(diagnostics)
        return {name: np.concatenate([each[name] for each in both]).astype(np.float64) for name in both[0]}

    old = distributions()
    (report,) = play(agent, opening, steps)
    new = distributions()
    if "action_probabilities" in old:
        p, q = (np.maximum(each["action_probabilities"], 1e-30) for each in (old, new))
        terms = p * np.log(p / q)
    else:
        squares = old["action_std"] ** 2 + (old["action_mean"] - new["action_mean"]) ** 2
        terms = np.log(new["action_std"] / old["action_std"]) + squares / (2 * new["action_std"] ** 2) - 0.5
    kl = types.SimpleNamespace(policy=terms.sum(axis=1).mean())
    kl.value = np.mean((new["value"] - old["value"]) ** 2) / (2 * agent.value_std**2)
    assert report["kl"] == pytest.approx(kl.policy + agent.value_in_kl * kl.value, rel=0.01)
    return kl


@pytest.mark.parametrize("actions", [DISCRETE, CONTINUOUS])
def test_the_predicted_kl_is_the_measured_one_where_the_blocks_are_exact(actions):
    linear = ("ActorCritic.hidden = ()", "KFAC.damping = 1e-4")
    kl = one_step(*linear, "KFAC.backtrack = False", "KFAC.max_kl = 0.002", actions=actions)
    assert kl.policy == pytest.approx(0.002, rel=0.2)


@pytest.mark.parametrize(("memory", "actions"), list(zip(MEMORIES, (CONTINUOUS, DISCRETE, CONTINUOUS), strict=True)))
def test_the_measured_kl_of_a_deep_network_is_within_the_trust_region(memory, actions):
    bindings = ("KFAC.backtrack = False", "KFAC.max_kl = 0.002")
    assert 0.0005 < one_step(*bindings, observation=NESTED, memory=memory, actions=actions).policy < 0.002 * 1.2


@pytest.mark.parametrize("actions", [DISCRETE, CONTINUOUS])
def test_backtracking_holds_the_measured_kl_where_stale_blocks_predict_too_little(actions):
    assert one_step("KFAC.backtrack = False", "KFAC.max_kl = 0.002", actions=actions, stale=True).policy > 0.02
    assert 0.0005 < one_step("KFAC.backtrack = True", actions=actions, stale=True).policy <= 0.002


def test_backtracking_can_hold_the_value_too():
    alone, both = (
        one_step("KFAC.max_kl = 0.002", stale=True, value_weight=0.5, value_in_kl=each) for each in (False, True)
    )
    assert alone.value > 0.01 and alone.policy <= 0.002
    assert 0.0005 < both.policy + both.value <= 0.002


def test_softmax_draws_legal_actions_by_their_probabilities():
    mask = np.tile([True, False, True, True], (20_000, 1))
    softmax = Softmax(tf.math.log([[1.0, 50.0, 3.0, 6.0]]) + tf.zeros([20_000, 1]), mask)
    expected = np.array([0.1, 0, 0.3, 0.6])
    counts = np.bincount(softmax.sample(SEED), minlength=4)
    assert counts[1] == 0
    np.testing.assert_allclose(counts / 20_000, expected, atol=0.015)
    np.testing.assert_allclose(softmax.parameters["action_probabilities"][0], expected, atol=1e-6)
    assert softmax.mode()[0] == 3
    assert float(softmax.entropy()[0]) == pytest.approx(-sum(p * np.log(p) for p in (0.1, 0.3, 0.6)), rel=1e-5)


def test_gaussian_draws_match_its_density_and_entropy():
    gaussian = Gaussian(tf.constant([[1.0, -3.0]]) + tf.zeros([20_000, 1]), tf.math.log([0.5, 3.0]))
    draws = gaussian.sample(SEED)
    np.testing.assert_allclose([np.mean(draws, 0), np.std(draws, 0)], [[1, -3], [0.5, 3]], rtol=0.03)
    assert float(gaussian.log_probability(gaussian.mode())[0]) == pytest.approx(-np.log(2 * np.pi * 1.5), rel=1e-5)
    assert float(gaussian.entropy()[0]) == pytest.approx(-np.mean(gaussian.log_probability(draws)), rel=0.01)


def test_greedy_evaluation_leaves_training_to_explore():
    agent = build(envs=200, greedy_eval=True)
    opening, _ = script(agent.spec, 0)
    decision = agent.policy(opening.observation, opening.mask, {}, SEED)
    assert np.array_equal(decision.action, np.argmax(decision.diagnostics["action_probabilities"], axis=1))
    assert not np.array_equal(agent.act(opening), decision.action)


def test_convolving_in_pieces_keeps_the_rows_in_order():
    agent = build(observation=NESTED, envs=51)
    opening, _ = script(agent.spec, 0)

    def values(at):
        observation = nest.map_leaves(lambda leaf: leaf[at], opening.observation)
        return agent.policy(observation, opening.mask[at], {}, SEED).diagnostics["value"]

    apart = np.concatenate([values(slice(0, 20)), values(slice(20, 51))])
    np.testing.assert_allclose(values(slice(None)), apart, atol=1e-5)


def test_only_the_discrete_action_head_is_per_action():
    policy = build().policy
    assert [policy.variables[name].shape for name in policy.per_action] == [(6, 3), (3,)]
    assert not build(actions=CONTINUOUS).policy.per_action


def test_the_learning_rate_falls_linearly():
    agent = build("KFAC.decay_steps = 48", "KFAC.learning_rate = 0.4")
    reports = play(agent, *script(agent.spec, 16))
    assert [report["learning_rate"] for report in reports] == pytest.approx([0.4, 0.3, 0.2, 0.1])


def test_weights_that_are_not_finite_never_reach_the_environment():
    agent = build(actions=CONTINUOUS)
    agent.policy.variables["log_std"].assign([0, np.nan])
    with pytest.raises(DivergedError):
        agent.act(script(agent.spec, 0)[0])


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("ACKTR.rollout_steps = 0", "ACKTR.rollout_steps must be above 0"),
        ("ACKTR.gae_lambda = 1.5", "ACKTR.gae_lambda must be from 0 to 1"),
        ("ACKTR.entropy_weight = -1", "ACKTR.entropy_weight must be 0 or more"),
        ("ActorCritic.memory = 'gru'", "ActorCritic.memory must be None, 'lstm' or"),
        ("ActorCritic.activation = 'elu'", "ActorCritic.activation must be"),
        ("ActorCritic.hidden = (0,)", "ActorCritic.hidden must be above 0"),
    ],
)
def test_bad_settings_are_named(binding, message):
    gin.parse_config(binding)
    with pytest.raises(UsageError, match=message):
        ACKTR(EnvSpec(VECTOR, DISCRETE), 0)


def test_games_with_several_seats_are_refused():
    with pytest.raises(UsageError, match="one player, but this one has 2"):
        ACKTR(EnvSpec(VECTOR, DISCRETE, seats=2), 0)
