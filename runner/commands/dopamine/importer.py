"""Starts a new run from a Dopamine checkpoint."""

import contextlib
import dataclasses
import functools
from pathlib import Path

from runner.commands.dopamine import files
from runner.commands.dopamine.load_state import load_state
from runner.commands.dopamine.network import FROM_CHECKPOINT, Network
from runner.commands.dopamine.weights import Weights, read_weights
from runner.config import registry, settings
from runner.config.values import Binding, Config, literal
from runner.envs.lookup import find_seeded
from runner.envs.simulator import SimulatorOptions
from runner.fingerprint import messages
from runner.fingerprint.verdict import Difference, Fingerprint, Verdict
from runner.interface.packing import pack
from runner.interface.state import layout
from runner.storage import run_folder
from runner.storage.checkpoint.manifest import Record
from runner.system.console import say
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

    def config(self, request: Request) -> Config:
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
        if not self._trains and request.base_dir and not request.fresh and run_folder.holds_run(request.base_dir):
            return config.overlaid({"Run.steps": Binding(0, "import")})
        return config

    def require_made(self, run: Path, record: Record) -> None:
        require(
            self._identity.items() <= record.history[0].items(),
            f"{run} already holds a run that is not this import. Use another --base_dir, or --fresh.",
        )
        say(f"{run} was imported from iteration {self._iteration.number} already.")

    def start(self, experiment: Experiment, fingerprint: Fingerprint) -> Start:
        self._require_fit(experiment)
        say(f"Importing {self._iteration.variables}.")
        _explain(experiment)
        step, parts = load_state(experiment, self._iteration, self._weights, weights_only=self._weights_only)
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
