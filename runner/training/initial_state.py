"""The state in which training starts: new, restored, or taken from elsewhere."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from runner.config.values import Config
from runner.envs.action_log import saved_steps
from runner.envs.simulator import FIRST_SEED, Statistics
from runner.fingerprint.verdict import Fingerprint
from runner.interface import global_generators, seeds
from runner.interface.state import State
from runner.storage.checkpoint.catalog import Entry
from runner.storage.checkpoint.files import Checkpoint
from runner.storage.checkpoint.manifest import Record
from runner.system import stopping
from runner.system.console import say
from runner.system.progress import Progress
from runner.system.text import listing
from runner.training.agent_state import load_state, load_weights
from runner.training.experiment import Experiment
from runner.training.replay_cost import REMEDIES
from runner.training.request import Request


@dataclasses.dataclass
class Start:
    """How an experiment came to its state.

    Attributes:
        event: The entry for the run's history.
        resumed: The run's own checkpoint that was restored, if any.
        damaged: Newer ones that have to be set aside.
        supersedes: Picks the policies that a change has made misleading, to be set aside too.
    """

    step: int
    event: dict[str, Any]
    resumed: Checkpoint | None = None
    damaged: list[Path] = dataclasses.field(default_factory=list)
    supersedes: Callable[[Entry], bool] = lambda _: False


class Origin(abc.ABC):
    """Where a new run's state comes from, if not from its seed alone."""

    @abc.abstractmethod
    def config(self, request: Request) -> Config:
        """The config of the run that is to be made."""

    @abc.abstractmethod
    def require_made(self, run: Path, record: Record) -> None:
        """The same command resumes the run that it made. Raises UsageError if `run` is another."""

    @abc.abstractmethod
    def start(self, experiment: Experiment, fingerprint: Fingerprint) -> Start:
        """Puts the state into a newly built experiment."""


def begin(experiment: Experiment, statistics: Statistics | None = None) -> Start:
    """`statistics` are those that normalizing wrappers begin with."""
    _seed_global_generators(experiment, 0)
    experiment.envs.start(statistics)
    experiment.agent.observe(experiment.envs.waiting())
    return Start(0, {"event": "start"})


def _seed_global_generators(experiment: Experiment, step: int) -> None:
    global_generators.ALL.seed(seeds.derive(experiment.run.seed, "global generators", step))


def restore_agent(experiment: Experiment, policy: Mapping[str, np.ndarray], state: State) -> None:
    _seed_global_generators(experiment, state["step"])  # For those that have no saved state.
    load_weights(experiment.agent.policy, policy)
    load_state(experiment.agent, state["agent"])


def restore_envs(experiment: Experiment, state: State, *, may_differ: bool) -> dict[str, Any]:
    """Comes after `restore_agent`, as the agent is shown any new episode. Returns what the history should add.

    `may_differ` is as in `EnvGroup.restore`.
    """
    journals, envs = state["envs"], experiment.envs
    steps = sum(map(saved_steps, journals))
    envs.steps = state["step"]
    remedies = REMEDIES if envs.restore_points == FIRST_SEED else ""
    with (
        contextlib.closing(Progress(0, steps, "Replaying the environments")) as progress,
        stopping.slow_part(f"the replay of {steps:,} steps of {experiment.family.facts['id']}", remedies),
    ):
        restarted = envs.restore(journals, progress.advance, may_differ=may_differ, statistics=state.get("statistics"))
    if state["global_generators"] is not None:
        global_generators.ALL.set_state(state["global_generators"])
    if not restarted:
        return {}
    experiment.agent.observe(experiment.envs.waiting(restarted))
    return {"new_episodes_in_envs": restarted, "bits_may_differ_from_step": state["step"]}


def say_new_episodes(event: Mapping[str, Any]) -> None:
    if restarted := event.get("new_episodes_in_envs"):
        which = (
            f"Environment {restarted[0]}" if len(restarted) == 1 else f"Each of the environments {listing(restarted)}"
        )
        say(
            f"{which} cannot be replayed to where it was. It starts a new episode, and the interrupted one counts as "
            f"truncated. From step {event['bits_may_differ_from_step']:,} the run differs from one that never stopped."
        )
