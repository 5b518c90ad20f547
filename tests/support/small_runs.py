"""Flags that shrink the shipped configs to runs of a few seconds."""

from tests.support.harness import TOYS, bind

SMALL = bind("Environment.count=2", "Environment.reseed_after_steps=20", "Run.log_every=37", "Evaluation.every=None")
SMALL += bind("ActorCritic.hidden=(12,)", "ActorCritic.memory_size=4", "ActorCritic.shared=True")
SMALL += bind("Torso.convolutions=((3,8,4),(3,3,2))")
# Statistics from part of each rollout, and factors both whole and truncated.
SMALL_ACKTR = bind("ACKTR.rollout_steps=5", "KFAC.statistics_rows=4", "KFAC.invert_every=5", "KFAC.rank=4")
SMALL_PQN = bind("Environment.count=4", "PQN.rollout_steps=5", "PQN.minibatches=2", "PQN.epsilon_decay_steps=100")
SMALL_PQN += bind("PQN.pipelined=True", "QNetwork.hidden=(8,)", "Run.log_every=37", "Evaluation.every=None")
# An agent that is still warming up compiles nothing.
RANDOM = ("--gin", "configs/classic/dqn.gin", *bind("DQN.warmup_steps=1e9", "Evaluation.every=None"))


def on(name, *bindings):
    return [*RANDOM, "--env", f"own_envs:{name}-v0", *bind(*bindings)]


def in_numpy(name, *bindings):
    """As `on`, for a run that starts helper processes, which then need not load TensorFlow."""
    settings = bind("Toy.learning_rate=0", "Environment.reseed_after_steps=None", "Checkpoints.every='1h'", *bindings)
    return ["--gin", TOYS / "toy.gin", "--env", f"own_envs:{name}-v0", *settings]


AGENTS = {"dqn": "DQN", "c51": "C51", "rainbow": "Rainbow"}


def small(config, envs):
    """A shipped config, shrunk so that 480 steps see learning, target copies, reseeding and a wrapped replay."""
    agent = AGENTS[config.rpartition("/")[2].removeprefix("qr_")]
    flags = ["--gin", f"configs/{config}.gin"]
    flags += bind(f"{agent}.warmup_steps=40", f"{agent}.batch_size=8", f"{agent}.updates_per_round=3")
    flags += bind(f"{agent}.target_update_every=50", f"{agent}.epsilon_decay_steps=100", "Replay.capacity=203")
    flags += bind(f"Environment.count={envs}", "Environment.reseed_after_steps=50", "Run.log_every=37")
    flags += bind("QNetwork.hidden=(16,)", "Evaluation.episodes=1", "Evaluation.max_episode_steps=30")
    if "classic" in config:
        return flags + bind("Torso.hidden=(16,)", "Evaluation.every=400")
    flags += bind("Torso.convolutions=((4,8,4),(4,4,4))", "Environment.max_episode_steps=43", "Evaluation.every=400")
    flags += bind("Environment.reseed_after_steps=100")  # Each time, the emulator loads its game again.
    return [*flags, "--env", "ALE/Breakout-v5", *bind("Atari.terminal_on_life_loss=True")]
