"""Each agent finds the best policy of a task that needs a look at the observation and a step of foresight."""

import pytest

from tests.support.harness import bind, metrics


def q_learner(agent, *bindings):
    settings = ("warmup_steps=100", "update_every=1", "updates_per_round=16", "target_update_every=32", "batch_size=32")
    small = ("Torso.hidden=()", "QNetwork.hidden=(32,)", "Adam.learning_rate=0.01", "Run.steps=600")
    return f"classic/{agent.lower()}", [*(f"{agent}.{each}" for each in settings), *small, *bindings]


def actor_critic(config, *bindings):
    small = ("ActorCritic.hidden=(16,)", "ActorCritic.shared=True", "ACKTR.rollout_steps=4", "Run.steps=2400")
    return config, [*small, "ACKTR.greedy_eval=True", *bindings]


SUPPORT = ("Categorical.v_min=0", "Categorical.v_max=1", "Categorical.atoms=9")
SMALL_PQN = ("Torso.hidden=()", "QNetwork.hidden=(32,)", "PQN.rollout_steps=4", "PQN.minibatches=2")
AGENTS = {
    "DQN": q_learner("DQN"),
    "C51": q_learner("C51", *SUPPORT),
    "QR-DQN": q_learner("DQN", "DQN.head=@QuantileRegression", "QuantileRegression.quantiles=8"),
    "Rainbow": q_learner("Rainbow", *SUPPORT),
    "PQN": ("classic/pqn", [*SMALL_PQN, "Environment.count=8", "Adam.learning_rate=0.01", "Run.steps=2400"]),
    "ACKTR": actor_critic("classic/acktr"),
    "recurrent ACKTR": actor_critic("classic/acktr_lstm", "ActorCritic.memory_size=8"),
    "A2C": actor_critic("classic/acktr", "Run.agent=@A2C", "A2C.greedy_eval=True", "RMSProp.learning_rate=0.01"),
}


@pytest.mark.parametrize("name", AGENTS)
def test_it_learns_the_best_policy(cli, name):
    config, bindings = AGENTS[name]
    flags = bind(*bindings, "Evaluation.every=1e9", "Evaluation.episodes=30")
    cli("--gin", f"configs/{config}.gin", "--env", "patience_env:Patience-v0", "--base_dir", "run", *flags)
    assert [line["return"] for line in metrics(cli.cwd / "run", "eval")] == [1]
