"""Starts a new run from a Dopamine checkpoint."""

import array
import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from runner.commands.dopamine import files
from runner.commands.dopamine.files import NO_SLOT, Iteration, SavedReplay, damaged, has_replay, load_pickle
from runner.commands.dopamine.network import FROM_CHECKPOINT, Network, Weights, read_weights
from runner.config import registry, settings
from runner.config.values import Binding, Config, literal
from runner.envs.lookup import find_seeded
from runner.envs.simulator import SimulatorOptions
from runner.fingerprint import messages
from runner.fingerprint.verdict import Difference, Verdict
from runner.interface.packing import pack
from runner.interface.restoring import assign
from runner.interface.state import layout
from runner.storage.finding import holds_run
from runner.storage.record import Record
from runner.storage.saved_run import SavedRun
from runner.system.console import Progress, say
from runner.system.errors import RefusedError, UsageError, require
from runner.training.experiment import Experiment, configure
from runner.training.initial_state import Origin, Start, begin
from runner.training.request import Request


class MisfitError(RefusedError):
    def __init__(self, path: Path, differences: list[Difference], way_out: str) -> None:
        super().__init__(f"Cannot import {path}.\n{messages.table(differences)}\n{way_out}")
        self.verdict = Verdict(differences)


class Import(Origin):
    """Unless it `trains`, the run is only made, and its config keeps the Run.steps to which it would train."""

    def __init__(self, path: Path, *, weights_only: bool, trains: bool) -> None:
        self._iteration = files.find(path)
        self._weights_only, self._trains = weights_only, trains

    @functools.cached_property
    def _weights(self) -> Weights:
        return read_weights(self._iteration.variables)

    @property
    def _identity(self) -> dict[str, object]:
        return {
            "event": "import",
            "dopamine_iteration": self._iteration.number,
            "dopamine_digest": pack(self._weights.online).digest(),
            "weights_only": self._weights_only,
        }

    def config(self, request: Request, run: SavedRun) -> Config:
        require(request.files, "Dopamine saves no config. Add one of ours, such as --gin configs/c51.gin.")
        given, _ = configure(request.given_config(), request.device)
        agent = _agent_name()

        family = find_seeded()
        with contextlib.closing(family.make(SimulatorOptions())) as simulator:
            has_sum_tree = self._iteration.replay_file("sum_tree").exists()
            network = Network(self._weights, has_sum_tree, given, family, simulator.spec)
        if misfits := network.misfits():
            way_out = f"Dopamine does not record the game, and it was not {family.facts['id']}. Name it with --env."
            raise MisfitError(self._iteration.variables, misfits, way_out)
        config = network.config(agent)
        if not self._trains and not request.fresh and holds_run(run):
            return config.overlaid({"Run.steps": Binding(0, "import")})
        return config

    def require_made(self, run: SavedRun, record: Record) -> None:
        require(
            self._identity.items() <= record.history[0].items(),
            f"{run} already holds a run that is not this import. Use another --base_dir, or --fresh.",
        )
        say(f"{run} was imported from iteration {self._iteration.number} already.")

    def start(self, experiment: Experiment) -> Start:
        self._require_fit(experiment)
        say(f"Importing {self._iteration.variables}.")
        _explain(experiment)
        step, parts = _load_state(experiment, self._iteration, self._weights, weights_only=self._weights_only)
        begin(experiment)
        if not self._trains:
            experiment.run = dataclasses.replace(experiment.run, steps=step)
        return Start(step, self._identity | {"imported": parts})

    def _require_fit(self, experiment: Experiment) -> None:
        saved, here = layout(self._weights.online), layout(dict(experiment.agent.policy.variables))
        misfits = [
            Difference(f"state.policy.{name}", saved.get(name), here.get(name), "fatal")
            for name in sorted(saved | here)
            if saved.get(name) != here.get(name)
        ]
        if misfits:
            way_out = "The network comes from the checkpoint. Leave out the --gin_bindings that change it."
            raise MisfitError(self._iteration.variables, misfits, way_out)


def _agent_name() -> str:
    agent = registry.of(settings.Run().agent)
    if agent is None or not hasattr(agent.target, "load_imported"):
        raise UsageError(
            f"A Dopamine checkpoint needs DQN, C51 or Rainbow, but Run.agent is {agent.name if agent else 'not set'}. "
            "Use a config like configs/dqn_rmsprop.gin, configs/c51.gin or configs/rainbow_compact.gin."
        )
    return agent.name


def _explain(experiment: Experiment) -> None:
    """Shows what overruled the config, and what is taken on trust from it."""
    bindings = experiment.config.bindings
    if taken := [
        f"  {key} = {literal(each.value)}" for key, each in bindings.items() if each.origin == FROM_CHECKPOINT
    ]:
        say("\n".join(["To match its network:", *taken]))
    unrecorded = [key for key in ("Environment.id", "Categorical.v_min", "Categorical.v_max") if key in bindings]
    lines = [f"  {key} = {literal(bindings[key].value)}  (from {bindings[key].origin})" for key in unrecorded]
    say("\n".join(["Dopamine does not record these, so check that they are what it trained with:", *lines]))


def _load_state(
    experiment: Experiment, iteration: Iteration, weights: Weights, *, weights_only: bool
) -> tuple[int, list[str]]:
    """Fills a newly built DQN, C51 or Rainbow. Returns the step that it is now at, and the parts that it got."""
    agent: Any = experiment.agent  # A DQN, which the runner may not import.
    assign(agent.policy.variables, weights.online)
    agent.adopt_policy()
    if weights_only:
        say("Imported: weights.")
        return 0, ["weights"]

    steps = _read_steps(iteration) if iteration.counters.exists() else None
    replay = SavedReplay(iteration, experiment.envs.spec) if has_replay(iteration) else None
    slots = _observe(experiment, replay) if replay else np.zeros(0, np.int64)
    transitions = int(np.count_nonzero(slots != NO_SLOT))

    step = steps or 0
    # Learning from a replay of a few rows would wreck the weights, so the policy first plays what a warm-up lacks.
    lacking = max(0, min(step, agent.warmup_steps) - transitions)
    errors = _errors(replay, slots) if replay and agent.prioritized else None
    fits = agent.load_imported(step, lacking, {"target": weights.target, "optimizer": weights.optimizer}, errors)
    got = {
        "weights": True,
        "target network": fits["target"],
        "optimizer": fits["optimizer"],
        "counters": steps is not None,
        "replay": replay is not None,
    }
    if replay and agent.prioritized:
        got["priorities"] = errors is not None

    parts = [part for part, is_imported in got.items() if is_imported]
    say(f"Imported: {', '.join(parts)}" + (f"; {transitions:,} steps of replay." if replay else "."))
    if others := [part for part in got if part not in parts]:
        say(f"Missing from the checkpoint or unfit for this config, so initialized afresh: {', '.join(others)}.")
    if len(slots) > (capacity := experiment.parameters["Replay.capacity"].value):
        say(f"Replay.capacity keeps only the newest {capacity:,} rows of {len(slots):,}.")
    if lacking:
        say(f"Learning will wait {lacking:,} steps, while the policy fills the replay.")
    return step, parts


def _read_steps(iteration: Iteration) -> int:
    match load_pickle(iteration.counters):
        case {"training_steps": int(steps)} if 0 <= steps < 2**63:
            return int(steps)
    raise damaged(iteration.counters, "it holds no count of training_steps")


def _observe(experiment: Experiment, replay: SavedReplay) -> np.ndarray:
    """Returns Dopamine's slot for each row that the agent was given."""
    slots = array.array("q")
    with contextlib.closing(Progress(0, replay.length, "Importing the replay")) as progress:
        for slot, step in replay.time_steps():
            experiment.agent.observe(step)
            slots.append(slot)
            progress.advance(int(slot != NO_SLOT))
    return np.array(slots)


def _errors(replay: SavedReplay, slots: np.ndarray) -> tuple[np.ndarray, float] | None:
    """Dopamine's priority is the square root of the loss."""
    saved = replay.priorities()
    if saved is None:
        return None
    return np.where(slots == NO_SLOT, 0, saved.by_slot[slots].astype(float) ** 2), float(saved.highest) ** 2
