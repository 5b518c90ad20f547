"""Finds the numbers that a newly built agent and environment hold, and that were others when the run was saved."""

import functools
import json
from collections.abc import Iterable

from runner.fingerprint.verdict import Difference
from runner.interface.state import FOUND
from runner.storage.checkpoint.bookkeeping import Bookkeeping
from runner.storage.checkpoint.recovery import Recovered
from runner.training.experiment import Experiment
from runner.training.second_process import NoOutcomeError, run_second_process
from runner.walk.held import Held, differing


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

    def differences(self) -> list[Difference]:
        """Without those that follow from a harmless change of the config."""
        saved, here = (
            {name: "".join(held[name][:2]) for name in self._names} for held in (self._saved, self._experiment.held)
        )
        return [
            Difference(f"data.{name}", saved[name], here[name], "meaning")
            for name in self._names
            if name not in self._unlike_a_second_build
        ]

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
            again = run_second_process(self._experiment, config=self._config).held
        except NoOutcomeError:
            return []
        unlike_ours = differing(again, self._experiment.held)
        unlike_saved = differing(again, self._saved, may_round=self._may_round)
        varying = {*self._names}.intersection(unlike_ours, unlike_saved)
        self._bookkeeping.varying = sorted({*self._bookkeeping.varying, *varying})
        return unlike_ours


def _lies_in(place: str, name: str) -> bool:
    return f"{place}.".startswith((f"{name}.", f"{name}["))
