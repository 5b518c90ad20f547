"""The state in which training starts: new, restored, or taken from elsewhere."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from runner.config.values import Config
from runner.envs.action_log import saved_steps
from runner.envs.replay_cost import remedies_for
from runner.envs.simulator import Statistics
from runner.fingerprint.usage import USAGE
from runner.fingerprint.verdict import Fingerprint, Verdict
from runner.interface import seeds
from runner.interface.packing import leaf_digests
from runner.interface.restoring import restored
from runner.interface.state import FOUND, State
from runner.storage.layout import Entry
from runner.storage.record import Bookkeeping, Record
from runner.storage.saved_run import Recovered, SavedRun
from runner.system import spared_files, stopping
from runner.system.console import Progress, say
from runner.system.text import listing
from runner.training.agent import load_state, load_weights, weights_of
from runner.training.experiment import Experiment
from runner.training.request import Request
from runner.walk.changes import parts_of
from runner.walk.putting_back import Losses, put_back


@dataclasses.dataclass
class Start:
    """How an experiment came to its state. This is a new run's, and `Resume` that of a saved one.

    Attributes:
        event: The entry for the run's history.
        resumed: The run's own checkpoint that was restored, if any.
        is_finished: Whether the run has nothing left to train or score.
        fingerprint: The experiment's, with what the saved run was seen to use.
    """

    step: int
    event: dict[str, Any]
    bookkeeping: Bookkeeping = dataclasses.field(default_factory=Bookkeeping)
    resumed: Recovered | None = None
    verdict: Verdict | None = None
    is_finished: bool = False
    fingerprint: Fingerprint | None = None

    def announce(self, run: SavedRun, *, dry_run: bool) -> None:
        say(f"{'Would start' if dry_run else 'Starting'} {run}.")

    def supersedes(self, policy: Entry) -> bool:
        """Whether a change has made this best or milestone policy misleading."""
        return False


class Origin:
    """Where a new run's state comes from. Here that is its seed alone, and subclasses fork or import it."""

    def config(self, request: Request, run: SavedRun) -> Config:
        """That of the run which is to be made, or which the same command has made in `run` before."""
        return request.given_config() if request.files else request.saved_config(run)

    def require_made(self, run: SavedRun, record: Record) -> None:
        """The same command resumes the run that it made. Raises UsageError if `run` is another."""

    def start(self, experiment: Experiment) -> Start:
        """Puts the state into a newly built experiment."""
        return begin(experiment)


def begin(experiment: Experiment, statistics: Statistics | None = None) -> Start:
    """`statistics` are those that normalizing wrappers begin with."""
    _seed_global_generators(experiment, 0)
    experiment.envs.start(statistics)
    experiment.agent.observe(experiment.envs.waiting())
    return Start(0, {"event": "start"})


def _seed_global_generators(experiment: Experiment, step: int) -> None:
    seeds.ALL.seed(seeds.derive(experiment.run.seed, "global generators", step))


class Restored(NamedTuple):
    notes: dict[str, Any]  # For the run's history, if an environment had to start a new episode.
    losses: Losses


def restore(
    experiment: Experiment,
    policy: Mapping[str, np.ndarray],
    state: State,
    *,
    may_differ: bool = False,
    patience: float = math.inf,
    **choices: bool,
) -> Restored:
    """`may_differ` and `patience` are as in `EnvGroup.restore`, and `choices` as in `put_back`."""
    step, envs = state["step"], experiment.envs
    # First, since a replay must find the user's modules as they were built, and may change them.
    restarted = _restore_envs(experiment, state, may_differ, patience)
    spared_files.after_the_replay()
    _seed_global_generators(experiment, step)  # For those that have no saved state.
    losses = restore_agent(experiment, policy, state, **choices) | envs.losses()
    if state["global_generators"] is not None:
        seeds.ALL.set_state(state["global_generators"])
    if not restarted:
        return Restored({}, losses)
    experiment.agent.observe(envs.waiting(restarted))
    return Restored({"new_episodes_in_envs": restarted, "bits_may_differ_from_step": step}, losses)


def restore_agent(experiment: Experiment, policy: Mapping[str, np.ndarray], state: State, **choices: bool) -> Losses:
    agent = experiment.agent

    def load() -> None:
        load_weights(agent.policy, policy)
        load_state(agent, state["agent"])

    if FOUND not in state:
        load()
        return Losses()
    built = leaf_digests(agent.get_state())
    own_parts = parts_of(experiment.baseline)
    saved_anyway = {"policy": dict(policy), "agent": state["agent"]}
    importable = {*experiment.code.sources, *USAGE.modules_looked_up}
    losses = put_back(
        experiment.baseline, state[FOUND]["changes"], saved_anyway, load, importable=importable, **choices
    )
    for name, saved in state.get("parts", {}).items():
        if name in own_parts:
            own_parts[name].set_state(restored(saved))
        else:
            losses.lost[name] = "cannot be put back: it is no longer built"
    # Only JAX's can differ, if the tree that the walk put back holds weights that were built here.
    if leaf_digests(weights_of(agent.policy)) != leaf_digests(dict(policy)):
        load_weights(agent.policy, policy)
    saved, now = leaf_digests(state["agent"], built), leaf_digests(agent.get_state(), built)
    for name in (name for name, first in built.items() if saved.get(name, first) != first == now.get(name)):
        if choices.get("keeps_constants", True):  # Otherwise it is as built here because an edit has changed that.
            losses.lost.setdefault(name.partition(".")[0], f"get_state gave {name}, and set_state did not take it back")
    return losses


def _restore_envs(experiment: Experiment, state: State, may_differ: bool, patience: float) -> list[int]:
    journals, envs = state["envs"], experiment.envs
    steps = sum(map(saved_steps, journals))
    envs.steps = state["step"]
    remedies = f"{remedies_for(envs)}\nTo give up the replay and go on with a new episode:  add --accept env.replay"
    with (
        contextlib.closing(Progress(0, steps, "Replaying the environments")) as progress,
        stopping.slow_part(f"the replay of {steps:,} steps of {experiment.family.facts['id']}", remedies),
    ):
        statistics = state.get("statistics")
        return envs.restore(journals, progress.advance, may_differ=may_differ, statistics=statistics, patience=patience)


def say_new_episodes(event: Mapping[str, Any], *, is_batch: bool) -> None:
    if restarted := event.get("new_episodes_in_envs"):
        which = f"Each of the environments {listing(restarted)}"
        if len(restarted) == 1:
            which = "Each copy in the batch" if is_batch else f"Environment {restarted[0]}"
        say(
            f"{which} cannot be replayed to where it was. It starts a new episode, and the interrupted one counts as "
            f"truncated. From step {event['bits_may_differ_from_step']:,} the run differs from one that never stopped."
        )
