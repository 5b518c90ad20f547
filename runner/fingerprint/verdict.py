"""Compares two fingerprints. Resuming, `diff` and `--dry_run` all use this one verdict."""

import dataclasses
import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from runner.config.effective import BY_CONTENT, as_of_today
from runner.config.settings import HELD_OUT
from runner.envs.probe import NOT_REPEATABLE, same_behaviour
from runner.fingerprint.usage import IMPORTED_FOR_EFFECT, WRITTEN
from runner.storage.record import Record
from runner.system.errors import did_you_mean, require
from runner.system.project import SHIPPED_PACKAGES, is_installed
from runner.system.source_hash import SOURCES, digest_of_0_5, digest_of_source, literal_digest
from runner.walk.baseline import PREFIX as UNSAVED

Severity: TypeAlias = Literal["fatal", "meaning", "numerics", "harmless"]

# No fingerprint has these keys. A resume adds them if an environment's replay or the witness gives other results.
REPLAY, WITNESS = "env.replay", "witness"
# Begins the value of a `data.*` key that stands for an attribute and not for a file.
IN_MEMORY = "in memory: "
# Lists the user's modules whose names begin like ours.
NAMESAKES = "users_namesakes"
# Only a run whose own code drives its loop has these: the name of that code, and the plain values deep in its objects.
SCRIPT, BUILT = "script", "built."
VERSION = "packages.rl-runner"
HELD_OUT_KEYS = tuple(f"config.Evaluation.{name}" for name in HELD_OUT)

# The gin parameter behind each of these keys. The key holds the value in the form in which it takes effect.
PARAMETER_BEHIND = {
    "agent": "Run.agent",
    "seed": "Run.seed",
    "env.id": "Environment.id",
    "env.revision": "Environment.revision",
    "env.sticky_actions": "Atari.sticky_actions",
}

# The first pattern that matches a key gives its class. Differences print in this order, causes before their effects.
_CLASSES: dict[str, Severity] = {
    "agent": "fatal",
    "env.id": "meaning",
    "env.actions": "fatal",
    "env.observation*": "fatal",
    "seed": "meaning",
    "config.Numerics.*": "numerics",
    "config.*": "meaning",
    "source.*": "meaning",
    f"{BUILT}*": "meaning",
    "data.*": "meaning",
    "env.*": "meaning",
    "state.*": "fatal",
    SCRIPT: "harmless",
    "host": "harmless",
    "cores": "harmless",
    NAMESAKES: "harmless",
    IMPORTED_FOR_EFFECT: "harmless",
    "*": "numerics",
}


class Fingerprint(NamedTuple):
    """Flat, dotted keys with JSON values. `Record` explains the two lists.

    `unused` are the keys of modules that are imported, but whose names nothing uses, and which only define things.
    """

    values: dict[str, Any]
    customized: list[str]
    harmless: list[str]
    unused: Collection[str] = ()

    @classmethod
    def of(cls, record: Record) -> "Fingerprint":
        return cls(record.fingerprint, record.customized, record.harmless)


@dataclasses.dataclass(frozen=True)
class Difference:
    """A key on which two fingerprints differ. A value is None where that side lacks the key."""

    key: str
    saved: Any
    current: Any
    severity: Severity

    def as_json(self) -> dict[str, Any]:
        return {"key": self.key, "saved": self.saved, "current": self.current, "class": self.severity}


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The differences, and which of them prevent a resume.

    Attributes:
        accepted: The keys of differences that the user accepted.
        unacceptable: Why accepting a key would not help, by key.
        note: What else a refusal should say.
    """

    differences: list[Difference]
    strict: bool = False
    accepted: Sequence[str] = ()
    unacceptable: dict[str, str] = dataclasses.field(default_factory=dict)
    note: str = ""

    @property
    def obstacles(self) -> list[Difference]:
        refused = ("fatal", "meaning", "numerics") if self.strict else ("fatal", "meaning")
        return [
            each
            for each in self.differences
            if each.severity in refused and (each.key not in self.accepted or each.key in self.unacceptable)
        ]

    @property
    def accepted_changes(self) -> list[Difference]:
        return [each for each in self.of_class("meaning") if each.key in self.accepted]

    @property
    def may_round(self) -> bool:
        """Another host counts too: a processor of one name may have other instructions, and a library more threads."""
        return any(each.severity == "numerics" or each.key in ("cpu", "host", "cores") for each in self.differences)

    def of_class(self, *severities: Severity) -> list[Difference]:
        return [each for each in self.differences if each.severity in severities]

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": "refuse" if self.obstacles else "resume",
            "differences": [each.as_json() for each in self.differences],
        }


def is_accepted(key: str, patterns: Sequence[str]) -> bool:
    return any(key == pattern or fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def accepted_attributes(record: Record) -> list[str]:
    """The unsaved attributes that the user has accepted. They are lost at every resume, so accepting once is enough."""
    return [key for event in record.history for key in event.get("accepted", ()) if key.startswith(UNSAVED)]


def is_own_source(key: str, fingerprint: Mapping[str, Any]) -> bool:
    kind, _, module = key.partition(".")
    is_named_like_ours = kind == "source" and module.partition(".")[0] in SHIPPED_PACKAGES
    return is_named_like_ours and module not in fingerprint.get(NAMESAKES, ())


def is_from_before(version: str, fingerprint: Mapping[str, Any]) -> bool:
    """Whether a release before this one, such as "0.4", took the fingerprint."""
    taken_by, limit = (
        list(map(int, re.findall(r"\d+", str(each))[:2])) for each in (fingerprint.get(VERSION), version)
    )
    return bool(taken_by) and taken_by < limit


def judge(saved: Fingerprint, current: Fingerprint, accept: Sequence[str] = (), strict: bool = False) -> Verdict:
    differences = _compare(saved, current)
    keys = {*saved.values, *current.values, REPLAY, WITNESS}
    named = set()
    for pattern in accept:
        matches = {*fnmatch.filter(keys, pattern), *fnmatch.filter(keys, f"config.{pattern}")}
        # A restarted job repeats its --accept flags after the difference is gone, and by then both sides may lack the
        # key, as for a module that is no longer used.
        known = matches or pattern.startswith(("source.", "numerics.", "data.", UNSAVED))
        require(known, f"--accept {pattern}: the fingerprint has no such key.{did_you_mean(pattern, keys)}")
        named |= matches
    accepted = [each.key for each in differences if each.key in named and each.severity != "harmless"]
    unacceptable = {
        each.key: "the saved state does not fit it"
        if each.severity == "fatal"
        else "the saved weights and random generators come from the old seed"
        for each in differences
        if each.severity == "fatal" or each.key == "seed"
    }
    return Verdict(differences, strict, accepted, unacceptable)


def _compare(saved: Fingerprint, current: Fingerprint) -> list[Difference]:
    ranked = []
    is_upgrade = saved.values.get(VERSION) != current.values.get(VERSION)
    for key in sorted(saved.values.keys() | current.values.keys()):
        then, now = saved.values.get(key), current.values.get(key)
        is_ours = is_own_source(key, saved.values) and is_own_source(key, current.values)
        if key.startswith("source.") and then is None and (key in saved.harmless or key in current.unused):
            continue  # It held a callback, which has been switched off, or it does nothing.
        if key.startswith("source.") and then != now and _is_same_as_before(then, now, saved.values):
            continue
        if key.startswith("state.parts.") and is_from_before("0.4", saved.values):
            continue  # They were not saved then.
        if key.startswith("packages.") and then is None:
            continue  # The saved run had not loaded it. What makes this one do so is judged by itself.
        if key.startswith("data.") and (None in (then, now) or WRITTEN in (then, now)):
            continue  # One side has not read it yet, or it is the run's own output.
        if key.startswith(("config.", BUILT)) and (key in saved.values) != (key in current.values):
            # A parameter that one side lacks, left at its default on the other, keeps the old behaviour.
            same = key not in saved.customized and key not in current.customized
        else:
            same = same_behaviour(then, now) if key == "env.probe" else then == now
            same = same or (is_upgrade and as_of_today(then, key) == now)
            same = same or (is_from_before("0.2", saved.values) and _differs_only_by_new_hashes(then, now))
        if not same:
            rank, pattern = next(each for each in enumerate(_CLASSES) if fnmatch.fnmatchcase(key, each[1]))
            severity = _CLASSES[pattern]
            if key in (current if key in current.values else saved).harmless:
                severity = "harmless"
            elif is_upgrade and is_ours:
                severity = "numerics"  # The witness shows whether it is more than that.
            elif key == "env.probe" and NOT_REPEATABLE in (then, now):
                severity = "numerics"  # Rare unseeded randomness shows in one probe and not in the next.
            ranked.append((rank, Difference(key, then, now, severity)))
    return [difference for _, difference in sorted(ranked, key=lambda pair: pair[0])]


def _is_same_as_before(then: str | None, now: str | None, saved: Mapping[str, Any]) -> bool:
    """Before version 0.5, source was hashed with its secrets.

    Before 0.4 it was hashed more literally, and that of an installed environment not at all.
    """
    if (source := SOURCES.get(now or "")) is None:
        return False
    text = source.file.read_bytes()
    if is_from_before("0.4", saved):
        return then == literal_digest(text) or (not then and is_installed(source.file))
    if is_from_before("0.5", saved):
        return then == digest_of_source(text, is_package=source.file.stem == "__init__")
    return is_from_before("0.6", saved) and then == digest_of_0_5(source.file)


def _differs_only_by_new_hashes(then: Any, now: Any) -> bool:
    """Whether the values are equal, except where `now` has a content hash and `then` does not.

    Version 0.1 stored large arrays in full and tables as printed text, which cannot be compared with a hash.
    """
    if isinstance(then, dict) and isinstance(now, dict):
        return then.keys() == now.keys() and all(_differs_only_by_new_hashes(then[key], now[key]) for key in now)
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(_differs_only_by_new_hashes, then, now))
    return bool(then == now) or (str(now).startswith(BY_CONTENT) and not str(then).startswith(BY_CONTENT))
