"""Finds out how a changed parameter, or changed data, reaches the state of a run that is resumed or forked."""

import functools
import json
from collections.abc import Iterable
from typing import Any

from runner.config.reading import read_config
from runner.config.values import Binding
from runner.envs.probe import NOT_REPEATABLE
from runner.fingerprint.verdict import IN_MEMORY, Difference
from runner.interface.state import FOUND, Place, State, name_of, walk
from runner.storage.record import Bookkeeping, Record
from runner.storage.saved_run import Recovered
from runner.system.text import listing
from runner.training.experiment import Experiment
from runner.training.second_process import NoOutcomeError, run_second_process
from runner.walk.held import Held, differing

TASK_KEYS = ("env.", "config.Environment.", "config.Atari.", "data.")


def apply_changes(record: Record, state: State, experiment: Experiment, changes: list[Difference]) -> dict[str, str]:
    """Lets changed parameters take effect. Returns those that restoring `state` would override, each with the reason.

    A number that a parameter sets and training has left alone, as PyTorch's optimizers hold their learning rate, gets
    its new value in `state`.
    """
    bindings = read_config((), stored=record.config).bindings
    saved = dict(walk({"agent": state.get("agent", {})})) if changes else {}
    reasons = {}
    for change in changes:
        key = change.key.removeprefix("config.")
        if change.severity != "meaning" or key == change.key or change.key not in record.fingerprint:
            continue
        # A default is known only by its JSON form, which is exact for numbers alone.
        default = Binding(change.saved, "") if isinstance(change.saved, int | float) else None
        overridden = []
        for place, (old, new) in experiment.state_set_by(key, bindings.get(key, default)).items():
            if all(isinstance(each, int | float) for each in (old, new, saved.get(place))) and saved[place] == old:
                _replace(state, place, new)
            else:
                overridden.append(name_of(place))
        if overridden:
            names = listing(overridden, 1)
            reasons[change.key] = f"it only sets the initial value of {names}, which the checkpoint overwrites"
    return reasons


def _replace(tree: Any, place: Place, value: Any) -> None:
    for key in place[:-1]:
        tree = tree[key]
    tree[place[-1]] = value


def expects_other_play(record: Record, changed_keys: Iterable[str]) -> bool:
    """Whether the environment is known not to repeat itself, or one of these changes may have reached it."""
    is_changed = any(key.startswith((*TASK_KEYS, "source.")) for key in changed_keys)
    return is_changed or record.fingerprint["env.probe"] == NOT_REPEATABLE


class ChangedData:
    """Where any differ, a second process builds the saved config, which tells data from what differs anyway.

    It adds to `bookkeeping.varying` those that differ at every build, as the time does.
    """

    def __init__(self, recovered: Recovered, experiment: Experiment, bookkeeping: Bookkeeping, may_round: bool) -> None:
        self._experiment, self._bookkeeping, self._may_round = experiment, bookkeeping, may_round
        self._config = recovered.checkpoint.record.config
        self._saved: Held = json.loads(recovered.state[FOUND]["held"]) if FOUND in recovered.state else {}
        names = differing(self._saved, experiment.held, may_round=may_round)
        self._names = [name for name in names if name not in bookkeeping.varying]

    def differences(self, *, is_other_hardware: bool) -> list[Difference]:
        """Without those that follow from a harmless change of the config.

        On other hardware a setting may well say which that is, as `use_cuda` does, so it is left to the witness.
        """
        saved, here = self._saved, self._experiment.held
        return [
            Difference(
                f"data.{name}",
                IN_MEMORY + "".join(saved[name][:2]),
                IN_MEMORY + "".join(here[name][:2]),
                "numerics" if is_other_hardware and here[name][3] else "meaning",
            )
            for name in self._names
            if name not in self._unlike_a_second_build
        ]

    @property
    def follows_the_config(self) -> bool:
        """Whether some number differs only because a harmless parameter does."""
        return any(
            name in self._unlike_a_second_build and name not in self._bookkeeping.varying for name in self._names
        )

    def edited_among(self, places: Iterable[str]) -> list[str]:
        """Those whose number was changed by the code, the config or the data."""
        pairs = [(place, name) for place in places for name in self._names if _lies_in(place, name)]
        return [
            place
            for place, name in pairs
            if name not in self._unlike_a_second_build or name not in self._bookkeeping.varying
        ]

    @functools.cached_property
    def _unlike_a_second_build(self) -> list[str]:
        try:
            config = read_config((), stored=self._config).with_secrets_of(self._experiment.config).text()
            again = run_second_process(self._experiment, config=config, moves_clock=True).held
        except NoOutcomeError:
            return []
        unlike_ours = differing(again, self._experiment.held)
        unlike_saved = differing(again, self._saved, may_round=self._may_round)
        varying = {*self._names}.intersection(unlike_ours, unlike_saved)
        self._bookkeeping.varying = sorted({*self._bookkeeping.varying, *varying})
        return unlike_ours


def _lies_in(place: str, name: str) -> bool:
    return f"{place}.".startswith((f"{name}.", f"{name}["))
