"""Rebuilds the policy of a checkpoint or an export. It takes no lock and writes nothing."""

import abc
import contextlib
import dataclasses
import inspect
import os
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner import __version__
from runner.config import settings
from runner.config.binding import allow_imports_flag
from runner.config.effective import comparable, effective_parameters
from runner.config.values import Config
from runner.envs.probe import NOT_REPEATABLE
from runner.fingerprint import code, messages
from runner.fingerprint.taking import with_usage_of
from runner.fingerprint.verdict import VERSION, Difference, Fingerprint, Verdict, judge
from runner.interface import specs
from runner.interface.agent import Agent
from runner.interface.packing import leaf_digests
from runner.interface.specs import EnvSpec
from runner.interface.state import layout
from runner.storage.checkpoint import Checkpoint, SavedPolicy
from runner.storage.finding import read_checkpoint
from runner.storage.layout import Location
from runner.system import spared_files
from runner.system.console import say
from runner.system.errors import DamageError, RefusedError, UsageError
from runner.system.text import listing
from runner.training.agent import AgentBuilder, weights_of
from runner.training.experiment import Experiment, configure
from runner.training.initial_state import restore_agent
from runner.training.policy_state import DECISIONS, PolicyState, include_modules, unsaved_names
from runner.training.request import Request

REGISTERED_KWARGS = "env.registered_kwargs"

# A change of any other parameter, such as `epsilon_eval`, may be meant to change the decisions.
_NOT_OF_THE_POLICY = ("Run.", "Evaluation.", "Checkpoints.", "Environment.")
_TOLERANCE = 1e-3
# Other rounding may tip a close decision.
_ROWS_THAT_MAY_TIP = 3
_UNSEEN = "something that the runner cannot see, such as a cache or a native library's state"

STANDALONE = "standalone"  # In an export's bookkeeping: the agent's config, and the spec.

_SPECS = (specs.EnvSpec, specs.ArraySpec, specs.DiscreteActions, specs.MultiDiscreteActions, specs.ContinuousActions)
_KINDS = {kind.__name__: kind for kind in (*_SPECS, specs.Layout)}


class LoadedPolicy(abc.ABC):
    """Builds an agent, checks that the saved policy fits it, and loads that into it.

    Attributes:
        changes: What may make it play otherwise than it did.
    """

    agent: Agent
    builder: AgentBuilder
    spec: EnvSpec

    def __init__(self, checkpoint: Checkpoint, saved: SavedPolicy, request: Request) -> None:
        self.checkpoint, self.statistics = checkpoint, saved.statistics
        policy_state, self._verdict = self._build(saved, request)
        self.changes = _require_fit(checkpoint, self._verdict, request)
        with self.builder.computing():
            policy_state.load(saved.weights, saved.found)

    @abc.abstractmethod
    def _build(self, saved: SavedPolicy, request: Request) -> tuple[PolicyState, Verdict]:
        """Sets `agent`, `builder` and `spec`. The verdict compares them with those that were saved."""


class Loaded(LoadedPolicy):
    """A policy with its whole experiment, so that it can be scored and exported.

    Attributes:
        needs: The parts of the agent's state that it reads, and that only a whole checkpoint holds.
    """

    def __init__(self, checkpoint: Checkpoint, saved: SavedPolicy, request: Request, device: str | None) -> None:
        self._device = device
        super().__init__(checkpoint, saved, request)
        with self.builder.computing():
            self.needs = [] if self.changes else _make_faithful(checkpoint, saved, self.experiment, self._verdict)

    @property
    def selection_score(self) -> float | None:
        """If it was kept as its run's best policy, the evaluation return for which it was."""
        return self.checkpoint.record.bookkeeping.get("score")

    def _build(self, saved: SavedPolicy, request: Request) -> tuple[PolicyState, Verdict]:
        config, record = request.config_from(self.checkpoint), self.checkpoint.record
        include_modules(saved.found)
        # The environment may change the working folder.
        with spared_files.until_kept(), contextlib.chdir(os.getcwd()):
            self.experiment = experiment = Experiment(config, self._device, "play")
            experiment.envs.close()
        self.agent, self.builder, self.spec = experiment.agent, experiment.builder, experiment.envs.spec
        self.fingerprint = with_usage_of(record, experiment.take_fingerprint())
        return experiment.policy_state, judge(Fingerprint.of(record), self.fingerprint)


class _Standalone(LoadedPolicy):
    """An export's policy, built without its environment from the agent's config and the spec."""

    def _build(self, saved: SavedPolicy, request: Request) -> tuple[PolicyState, Verdict]:
        part = self.checkpoint.record.bookkeeping[STANDALONE]
        try:
            spec, text = _spec_from_json(part["spec"]), str(part["config"])
        except (LookupError, TypeError, ValueError):
            raise DamageError(f"{self.checkpoint} does not say what its policy observes. Export it again.") from None
        with spared_files.until_kept():
            config, _ = configure(request.stored_config(text, self.checkpoint), None)
            self.builder = AgentBuilder(settings.Run(), is_guest=True)
            self.agent, self.spec = self.builder.build(spec), dataclasses.replace(spec, envs=1)
        include_modules(saved.found, self.agent, self.agent.policy)
        return PolicyState(self.agent, self.builder.backend), self._judge(config)

    def _judge(self, config: Config) -> Verdict:
        """Compares only what is known without the environment."""
        parameters = effective_parameters(config)
        modules = [each.__module__ for each in inspect.getmro(type(self.agent))]
        here = {f"config.{key}": comparable(each.value) for key, each in parameters.items() if not each.harmless}
        here |= {f"source.{module}": digest for module, digest in code.source_hashes(modules, ()).items()}
        here |= {"agent": comparable(settings.Run().agent).removeprefix("@"), VERSION: __version__}
        then = self.checkpoint.record.fingerprint
        here = {key: value for key, value in here.items() if key in then}
        here |= {f"state.{name}": shape for name, shape in layout({"policy": weights_of(self.agent.policy)}).items()}
        then = {key: value for key, value in then.items() if key in here or key.startswith("state.policy")}
        return judge(Fingerprint(then, [], []), Fingerprint(here, [], []))


def load(path: Location, step: int | str | None, request: Request, device: str | None) -> Loaded:
    return Loaded(*read_policy(path, step), request, device)


def load_as_guest(path: Location, step: int | str | None, request: Request) -> LoadedPolicy:
    """For someone else's process. An export's environment need not be installed there."""
    checkpoint, saved = read_policy(path, step)
    if STANDALONE in checkpoint.record.bookkeeping:
        return _Standalone(checkpoint, saved, request)
    return Loaded(checkpoint, saved, request, device=None)


def read_policy(path: Location, step: int | str | None) -> tuple[Checkpoint, SavedPolicy]:
    return read_checkpoint(path, step, lambda found: (found, found.read_saved_policy()))


def _require_fit(checkpoint: Checkpoint, verdict: Verdict, request: Request) -> list[Difference]:
    """Refuses a policy that does not fit. Prints and returns the changes that may make it play otherwise."""
    differences = [each for each in verdict.differences if _concerns_play(each.key)]
    if not checkpoint.record.history:  # An export leaves these out.
        differences = [each for each in differences if each.key != REGISTERED_KWARGS or each.saved]
    if any(each.severity == "fatal" for each in differences):
        raise RefusedError(_refusal(checkpoint, differences, is_rebound=bool(request.bindings)))
    if changes := [each for each in differences if each.severity == "meaning"]:
        say(f"The policy still fits, but was trained under other conditions:\n{messages.table(changes)}")
    return changes


def _concerns_play(key: str) -> bool:
    return key.startswith("state.policy") or not key.startswith("state.")


def _refusal(checkpoint: Checkpoint, differences: list[Difference], *, is_rebound: bool) -> str:
    shown = [each for each in differences if each.severity != "harmless"]
    if is_rebound:
        way_out = "leave out --gin_bindings"
    else:
        way_out = "install the versions of the environment and the agent that it was trained with"
    return (
        f"Cannot play {checkpoint}: the saved policy does not fit.\n{messages.table(shown)}\n"
        f"To play it:  {way_out}\n"
        f"To train on with the layers that still fit:  python -m runner fork {shlex.quote(str(checkpoint))} "
        f"--base_dir NEW{allow_imports_flag(checkpoint.record.config)} --weights_only"
    )


def _make_faithful(checkpoint: Checkpoint, saved: SavedPolicy, experiment: Experiment, verdict: Verdict) -> list[str]:
    """Restores the whole agent if the policy needs that, and then returns the names of what it may need.

    Raises RefusedError if nothing makes it decide as it did.
    """
    if not experiment.policy_state.is_users or not _should_decide_alike(experiment, verdict):
        return []
    if DECISIONS not in saved.found:
        if checkpoint.is_whole and not saved.found:  # Before version 0.5, only the weights were saved with a policy.
            _restore_agent(checkpoint, saved, experiment)
        return []
    if _decides_alike(saved, experiment, verdict):
        return []
    names = _restore_agent(checkpoint, saved, experiment) if checkpoint.is_whole else []
    if checkpoint.is_whole and _decides_alike(saved, experiment, verdict):
        return unsaved_names(saved.found) or [f"what the agent's get_state gives as {listing(names)}, or part of it"]
    whole = "" if checkpoint.is_whole else " If the run has a whole checkpoint, that may play without this change."
    raise RefusedError(f"Cannot play {checkpoint}: {why_unfaithful(unsaved_names(saved.found))}{whole}")


def why_unfaithful(names: Sequence[str]) -> str:
    return (
        "its policy alone does not decide as it did in training. Beside policy.variables, it reads "
        f"{listing(names) or _UNSEEN}.\nKeep all that it reads in policy.variables, or in plain attributes."
    )


def _should_decide_alike(experiment: Experiment, verdict: Verdict) -> bool:
    keys = [each.key for each in verdict.differences]
    parameters = [key.removeprefix("config.").rpartition("/")[2] for key in keys if key.startswith("config.")]
    is_shown_the_same = experiment.probe.behaviour != NOT_REPEATABLE and "env.probe" not in keys
    return is_shown_the_same and all(each.startswith(_NOT_OF_THE_POLICY) for each in parameters)


def _decides_alike(saved: SavedPolicy, experiment: Experiment, verdict: Verdict) -> bool:
    then, now = saved.found[DECISIONS], experiment.policy_state.decisions(*experiment.probe.shown)
    differs = ~np.isclose(now, then, rtol=_TOLERANCE, atol=_TOLERANCE)
    if experiment.backend.name != "numpy" and any(each.key == "device" for each in verdict.differences):
        differs = differs[:, 1:]  # Each device draws other numbers from a seed, so only the diagnostics can agree.
    return int(differs.any(axis=1).sum()) <= _ROWS_THAT_MAY_TIP * verdict.may_round


def _restore_agent(checkpoint: Checkpoint, saved: SavedPolicy, experiment: Experiment) -> list[str]:
    """Returns the parts of its `get_state` that this has changed."""
    built = leaf_digests(experiment.agent.get_state())
    with contextlib.suppress(UsageError):  # It does not fit this machine's memory.
        restore_agent(experiment, saved.weights, checkpoint.read_state())
        experiment.policy_state.load(saved.weights, saved.found)
    now = leaf_digests(experiment.agent.get_state())
    return sorted({name.partition(".")[0] for name, digest in now.items() if built.get(name) != digest})


def spec_as_json(value: Any) -> Any:
    if type(value).__name__ in _KINDS:
        fields = value._asdict() if isinstance(value, specs.Layout) else vars(value)
        return {"kind": type(value).__name__, "items": spec_as_json(fields)["items"]}
    if isinstance(value, dict):
        return {"kind": "dict", "items": {key: spec_as_json(item) for key, item in value.items()}}
    if isinstance(value, tuple):
        return list(map(spec_as_json, value))
    if isinstance(value, np.ndarray):
        return {"kind": "array", "items": value.tolist()}
    return value.item() if isinstance(value, np.generic) else value


def _spec_from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(map(_spec_from_json, value)) if isinstance(value, list) else value
    if value["kind"] == "array":
        return np.array(value["items"])
    items = {key: _spec_from_json(item) for key, item in dict(value["items"]).items()}
    return items if value["kind"] == "dict" else _KINDS[value["kind"]](**items)
