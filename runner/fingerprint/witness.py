"""The witness: what the steps after a save gave. A resume plays them again, and is exact if it gets the same bits."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from runner.system.text import counted, listing

Part: TypeAlias = Literal["the actions", "the environment", "the update"]

# How far rounding can move a sum. docs/development.md has the measurements.
_TOLERANCE_OF_PLAY, _TOLERANCE_OF_UPDATES = 1e-4, 1e-2
# Training amplifies rounding, so only this many updates after the first other bit can be judged.
_JUDGED_UPDATES = 2


@dataclasses.dataclass
class Witness:
    """It is stored as JSON. A mark is a checksum and a sum, which is None for what rounding cannot move.

    Attributes:
        step: That of the save.
        envs: The steps in each row, unless it names its own `steps`.
        rows: For each step of the environments, the marks of `actions`, `observations` and `rewards`, and what `learn`
            `logged`. Some also have the `weights`, a checksum for each and how far all have `moved` since the save,
            and the mark of what the agent has `stored` in its blobs.
        episodes: How many ended.
    """

    step: int
    envs: int
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    updates: int = 0
    episodes: int = 0

    @property
    def coverage(self) -> dict[str, int]:
        return {
            "steps": sum(row.get("steps", self.envs) for row in self.rows),
            "updates": self.updates,
            "episodes": self.episodes,
        }

    def in_words(self) -> str:
        updates = counted(self.updates, "update") if self.updates else "no update"
        ends = counted(self.episodes, "episode end") if self.episodes else "no episode end"
        return f"{counted(self.coverage['steps'], 'step')}, with {updates} and {ends}"


class Mismatch(NamedTuple):
    """The first thing that differs.

    Attributes:
        logged: Its name, if it is a value that `learn` returned.
        is_rounding: Whether the numbers are so close that they were only rounded differently.
    """

    step: int
    part: Part
    detail: str
    logged: str | None = None
    is_rounding: bool = False

    def in_words(self) -> str:
        return f"step {self.step:,} differs first in {self.part}" + (f": {self.detail}" if self.detail else "")


def first_mismatch(saved: Witness, played: Witness, ignored: Collection[str], *, may_round: bool) -> Mismatch | None:
    """`ignored` are logged values that prove nothing, such as a speed."""
    rounded: Mismatch | None = None
    updates_since, step = 0, saved.step
    for then, now in zip(saved.rows, played.rows, strict=False):
        step += then.get("steps", saved.envs)
        updates_since += bool(rounded and then.get("logged"))
        for mismatch in _mismatches(step, then, now, ignored):
            if not may_round:
                return mismatch._replace(is_rounding=False)
            if not mismatch.is_rounding:
                can_judge = mismatch.part == "the update" and updates_since <= _JUDGED_UPDATES and "stored" not in then
                return mismatch if can_judge or not rounded else rounded
            rounded = rounded or mismatch
    return rounded


def unequal_logged(one: Witness, other: Witness) -> list[str]:
    """The names of the logged values on which they differ at any step."""
    pairs = (
        (ours.get("logged", {}), theirs.get("logged", {})) for ours, theirs in zip(one.rows, other.rows, strict=False)
    )
    return sorted({name for ours, theirs in pairs for name in _unequal(ours, theirs)})


def _mismatches(
    step: int, then: Mapping[str, Any], now: Mapping[str, Any], ignored: Collection[str]
) -> Iterator[Mismatch]:
    """In the order in which things happen."""
    marks: dict[str, tuple[Part, str]] = {
        "actions": ("the actions", ""),
        "observations": ("the environment", "what it shows"),
        "rewards": ("the environment", "its rewards or the end of an episode"),
    }
    for key, (part, detail) in marks.items():
        if then[key][0] != now[key][0]:
            yield Mismatch(step, part, detail, None, _is_close(then[key][1], now[key][1], _TOLERANCE_OF_PLAY))
    ours, theirs = then.get("logged", {}), now.get("logged", {})
    for name in _unequal(ours, theirs):
        if name not in ignored:
            detail = f"the logged {name} was {ours.get(name, 'missing')}, and is {theirs.get(name, 'missing')}"
            yield Mismatch(
                step, "the update", detail, name, _is_close(ours.get(name), theirs.get(name), _TOLERANCE_OF_UPDATES)
            )
    if "weights" in then and "weights" in now and (names := _unequal(then["weights"], now["weights"])):
        is_close = math.isclose(then["moved"], now["moved"], rel_tol=_TOLERANCE_OF_UPDATES, abs_tol=1e-9)
        yield Mismatch(step, "the update", listing((f"policy.{name}" for name in names), 2), None, is_close)
    if "stored" in then and "stored" in now and then["stored"][0] != now["stored"][0]:
        is_close = _is_close(then["stored"][1], now["stored"][1], 1e-6)
        yield Mismatch(step, "the update", "the experience that the agent stored", None, is_close)


def _unequal(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    return [name for name in {**one, **other} if repr(one.get(name)) != repr(other.get(name))]


def _is_close(one: float | None, other: float | None, tolerance: float) -> bool:
    # A value near 0, such as a mean of normalized advantages, is all rounding.
    return (
        one is not None and other is not None and math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance / 100)
    )
