"""Dopamine's side of check_dopamine.py: its own agent trains on its own Breakout, and this records what it did."""

import os
import random
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

STEPS, WARMUP_STEPS, TARGET_UPDATE_EVERY = 2400, 1000, 200
UPDATES_PER_STRETCH = 10


def build(config: str) -> tuple[Any, Any, Any]:
    """The environment, session and agent. The values are those of Dopamine's gin files, which its wheel lacks."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    sys.modules["baselines"] = sys.modules["baselines.common"] = mock.Mock()  # Imported, but used only for PPO.
    import gin
    import tensorflow.compat.v1 as tf
    from dopamine.discrete_domains import atari_lib
    from dopamine.tf.agents.dqn.dqn_agent import DQNAgent
    from dopamine.tf.agents.rainbow.rainbow_agent import RainbowAgent

    tf.disable_v2_behavior()
    tf.set_random_seed(0)
    for replay in ("WrappedReplayBuffer", "WrappedPrioritizedReplayBuffer"):
        gin.bind_parameter(f"{replay}.replay_capacity", 2 * STEPS)
    # The two emulators would draw other sticky actions.
    env, session = atari_lib.create_atari_environment("Breakout", sticky_actions=False), tf.Session()
    shared = {
        "sess": session,
        "num_actions": env.action_space.n,
        "min_replay_history": WARMUP_STEPS,
        "target_update_period": TARGET_UPDATE_EVERY,
    }
    if config == "dqn_rmsprop":
        agent = DQNAgent(**shared)
    elif config == "c51":
        agent = RainbowAgent(
            **shared, replay_scheme="uniform", optimizer=tf.train.AdamOptimizer(2.5e-4, epsilon=3.125e-4)
        )
    else:
        agent = RainbowAgent(**shared, update_horizon=3, optimizer=tf.train.AdamOptimizer(6.25e-5, epsilon=1.5e-4))
    session.run(agent._sync_qt_ops)
    return env, session, agent


def record(config: str, folder: Path) -> None:
    """Writes play.npz, and N.npy with the weights after N updates."""
    random.seed(0)
    np.random.seed(0)
    env, session, agent = build(config)
    actions: list[int] = []
    frames, update_steps, batches, step_of_slot = [], [], [], {}
    memory = agent._replay.memory
    add, sample = memory.add, memory.sample_index_batch

    def recording_add(*transition: Any) -> None:
        add(*transition)
        step_of_slot[memory.cursor() - 1] = len(actions) - 1

    def recording_sample(size: int) -> list[int]:
        slots = sample(size)
        update_steps.append(len(actions))
        batches.append([step_of_slot[slot] for slot in slots])
        return slots

    memory.add, memory.sample_index_batch = recording_add, recording_sample
    reward, is_over = 0.0, True
    while len(actions) < STEPS:
        if len(batches) % UPDATES_PER_STRETCH == 0 and not (file := folder / f"{len(batches)}.npy").exists():
            np.save(file, np.concatenate([each.ravel() for each in session.run(agent.online_convnet.weights)]))
        if is_over:
            frame = env.reset()
        actions.append(agent.begin_episode(frame) if is_over else agent.step(reward, frame))
        frames.append(frame)
        frame, reward, is_over, _ = env.step(actions[-1])
        reward = np.clip(reward, -1, 1)
        if is_over:
            agent.end_episode(reward)
    np.savez(folder / "play.npz", actions=actions, frames=frames, update_steps=update_steps, batches=batches)


if __name__ == "__main__":
    record(sys.argv[1], Path(sys.argv[2]))
