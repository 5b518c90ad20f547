"""One step of training."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from runner.envs.group import EnvGroup
from runner.envs.journal import Episode
from runner.interface.agent import Agent, TimeStep


class Step(NamedTuple):
    actions: np.ndarray
    closing: TimeStep | None  # The rows that end episodes.
    waiting: TimeStep  # For the next actions.
    episodes: dict[int, Episode]  # Those that ended, by environment.
    learned: Mapping[str, float]


def take_step(agent: Agent, envs: EnvGroup, waiting: TimeStep) -> Step:
    """All of training. The loop logs, evaluates and saves between two such steps."""
    actions = agent.act(waiting)
    closing, episodes = envs.step(actions)
    waiting = envs.waiting()
    if closing is not None:
        agent.observe(closing)
    agent.observe(waiting)
    return Step(actions, closing, waiting, episodes, agent.learn())
