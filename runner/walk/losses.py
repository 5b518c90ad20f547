"""Tells, after a restore, whether the changes that the walk could not save are lost."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from runner.walk.baseline import Baseline, Entry, current_contents
from runner.walk.changes import ABSENT, name_of_unsaved
from runner.walk.checksums import checksum_of


@dataclasses.dataclass
class Losses:
    """What did not come back as it was, by name.

    Attributes:
        lost: State, each with the reason.
        suspects: What could not be saved either, but is most likely no state. Each says what it is.
        overwritten: Numbers that were built with another value than before, and then got their saved one.
    """

    lost: dict[str, str] = dataclasses.field(default_factory=dict)
    suspects: dict[str, str] = dataclasses.field(default_factory=dict)
    overwritten: list[str] = dataclasses.field(default_factory=list)

    def __or__(self, other: "Losses") -> "Losses":
        return Losses(self.lost | other.lost, self.suspects | other.suspects, self.overwritten + other.overwritten)


class _Look(NamedTuple):
    objects: list[Any]  # Those at the place of the change.
    holders: list[Any]  # Those on the way to it.
    checksum: int

    def is_like(self, other: "_Look") -> bool:
        ours, theirs = ([*map(id, each.objects), *map(id, each.holders)] for each in (self, other))
        return ours == theirs and self.checksum == other.checksum


class UnsavedChange:
    """Make it before the owner's `set_state` is called, and `judge` it afterwards. `noted` is as `changes` wrote it."""

    def __init__(self, baseline: Baseline, entry: Entry, noted: Mapping[str, Any]) -> None:
        self._baseline, self._entry, self._noted = baseline, entry, noted
        self._before = self._look()

    def judge(self, losses: Losses) -> None:
        """Whatever `set_state` has touched is left to the witness."""
        name, what, grave = name_of_unsaved(self._noted), self._noted["what"], self._noted["grave"]
        after = self._look()
        if after.checksum == self._noted.get("checksum"):
            return
        is_as_built = [*map(id, after.objects)] == [*map(id, self._objects_in(self._entry.contents))]
        if after.is_like(self._before) and (grave == "state" or (grave == "mixed" and is_as_built)):
            losses.lost[name] = f"has changed, and {what} cannot be saved"
        else:
            losses.suspects[name] = what

    def _look(self) -> _Look:
        objects = self._objects_in(current_contents(self._entry))
        checksum = checksum_of(objects[0] if len(objects) == 1 else objects, self._baseline.entries)
        return _Look(objects, list(_holders_of(self._entry)), checksum)

    def _objects_in(self, contents: Any) -> list[Any]:
        if step := self._noted["step"]:
            return [contents.slots(step[0]).get(step[1], ABSENT)]
        return list(contents.slots("[").values()) if self._entry.kind == "holder" else [self._entry.value]


def _holders_of(entry: Entry) -> Iterator[Any]:
    """What now lies in the place of the entry, and of each object on the way to it."""
    while entry.parent:
        yield current_contents(entry.parent).slots(entry.step[0]).get(entry.step[1])
        entry = entry.parent
