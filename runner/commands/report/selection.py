"""Which runs a report counts, in which groups and under which names, and by which of their scores."""

import dataclasses
import fnmatch
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from runner.commands.report.logs import Metric, RunLog, read_run
from runner.fingerprint.tasks import SUCCESS
from runner.fingerprint.verdict import HELD_OUT_KEYS, VERSION, is_own_source
from runner.storage.saved_run import SavedRun
from runner.system import secrets
from runner.system.errors import DamageError, did_you_mean, require
from runner.system.text import listing

_LOGGED = {"eval": "evaluation", "train": "finished episode"}
_WHEN = {"eval": "an evaluation", "train": "training"}

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)

_MAX_KEYS_IN_NAME = 3
_MAX_VALUE_IN_NAME = 24
_STICKY = "env.sticky_actions"


@dataclasses.dataclass(eq=False)
class Group:
    """Runs that differ only in task and seed. `settings` has their value, as text, for each key that splits groups."""

    name: str
    settings: dict[str, str]
    runs: list[RunLog]

    @property
    def in_order(self) -> list[RunLog]:
        return sorted(self.runs, key=lambda run: (run.task, run.seed or 0))


@dataclasses.dataclass(frozen=True)
class Selection:
    """What a report is about.

    Attributes:
        source: The scores that rank the groups: "train", "eval", or those of a named task.
        sources: All that are shown.
        until: The step of --step.
        ignore: The patterns of --ignore.
        left_out: Sentences on the runs that do not count.
    """

    groups: list[Group]
    source: str
    sources: list[str]
    until: int | None
    ignore: Sequence[str]
    metric: Metric
    left_out: list[str]

    def ignores(self, parameter: str) -> bool:
        """Whether --ignore names a binding that gives the compared task its "kwargs", or its "wrappers"."""
        keys = [f"{owner}.{parameter}" for owner in ("Environment", "Evaluation", f"{self.source}/Evaluation")]
        return any(fnmatch.filter(keys, short_key(pattern)) for pattern in self.ignore)


def select(
    saved_runs: Sequence[SavedRun], asked: str | None, until: int | None, ignore: Sequence[str], metric: Metric
) -> Selection:
    """`asked` is the source that --score names. Each run ends up in a group, or is left out with a reason."""
    runs, reasons = [], {}
    for saved in saved_runs:
        try:
            runs.append(read_run(saved, until, metric))
        except DamageError as error:
            reasons[saved] = error.message
    logged = sorted({key for run in runs for key in run.keys})
    named = [key.split("/")[1] for key in fnmatch.filter(logged, "eval/*/return_std")]
    require(
        asked in (None, "eval", "train", *named),
        f"--score {asked}: no run has logged such a task. Choose from {listing(['eval', 'train', *named], 40)}.",
    )
    prefix, _, key = metric.key.partition("/")
    if prefix in named and key:  # As the log and TensorBoard spell a named task's value.
        return select(saved_runs, prefix, until, ignore, Metric.parse(key))
    _require_logged(metric, logged, named)
    if metric.key == SUCCESS:
        runs = _with_failures(runs, until, metric)

    def groups() -> list[Group]:
        kept = [run for run in runs if run.saved not in reasons]
        return _grouped(kept, ignore) if kept else []

    reasons |= {run.saved: f"it has not reached step {until:,}" for run in runs if until and run.reached < until}
    no_value = f"it has logged no {metric.key}{' by then' if until else ''}"
    reasons |= {run.saved: no_value for run in runs if not run.results}
    cells = [cell for group in groups() for cell in split(group.in_order, lambda run: run.task).values()]
    source = asked or _first_in_every(cells, ("eval", "train", *named))
    for cell in cells:
        reasons |= _unscored_or_doubled(cell, source, metric)

    left_out = [f"{listing(some)}: {reason}." for reason, some in split(reasons, reasons.__getitem__).items()]
    require(len(reasons) < len(saved_runs), "\n  ".join(["No run is left to report on.", *left_out]))
    found = {each for run in runs if run.saved not in reasons for each in run.results}
    sources = [asked] if asked else [each for each in ("train", "eval", *named) if each in found]
    return Selection(groups(), source, sources, until, ignore, metric, left_out)


def _require_logged(metric: Metric, logged: Sequence[str], named: Sequence[str]) -> None:
    hint = did_you_mean(metric.key, (key.partition("/")[2] for key in logged))
    places = (*metric.kinds, *(f"eval/{name}" for name in named))
    require(
        metric == Metric() or not logged or any(f"{place}/{metric.key}" in logged for place in places),
        f"--metric: no run has logged {metric.key}.{hint}\nThey have logged: {listing(logged, 40)}.",
    )


def _first_in_every(cells: Sequence[Sequence[RunLog]], sources: Sequence[str]) -> str:
    """The first source that some run of each cell has logged. A cell is the runs of one group on one task."""
    for source in sources:
        if all(any(source in run.results for run in cell) for cell in cells):
            return source
    return "train"


def _unscored_or_doubled(cell: Sequence[RunLog], source: str, metric: Metric) -> dict[SavedRun, str]:
    """The runs of a cell that do not count, each with the reason."""
    missing = (_LOGGED if metric == Metric() else {}).get(source, f"{metric.key} in {_WHEN.get(source, source)}")
    reasons = {run.saved: f"it has logged no {missing}" for run in cell if source not in run.results}
    # The same config and seed give the same bits, so a second such run would only narrow the intervals.
    seeded = (run for run in cell if source in run.results and run.seed is not None)
    for duplicates in split(seeded, lambda run: run.seed).values():
        kept = max(duplicates, key=lambda run: run.reached)
        reasons |= {run.saved: f"it has the config and seed of {kept.saved}" for run in duplicates if run is not kept}
    return reasons


def _with_failures(runs: Sequence[RunLog], until: int | None, metric: Metric) -> list[RunLog]:
    """Some environments tell only of successes, so a run that has not had one has not logged the key."""
    with_zeros = metric._replace(zero_in=frozenset(each for run in runs for each in run.logged_on))
    return [read_run(run.saved, until, with_zeros) if run.logs_info else run for run in runs]


def _grouped(runs: Sequence[RunLog], ignore: Sequence[str]) -> list[Group]:
    """Puts runs together that began alike but for their task, their seed, and the keys that match `ignore`."""
    known = {"origin", *(short_key(key) for run in runs for key in run.record.fingerprint)}
    ignored: set[str] = set()
    for pattern in map(short_key, ignore):
        ignored.update(matches := fnmatch.filter(known, pattern))
        require(matches, f"--ignore {pattern}: no run has such a key.{did_you_mean(pattern, known)}")

    rebound = {key for run in runs for key in _accepted_bindings(run)}
    defaults = {
        (key, json.dumps(run.record.fingerprint[key]))
        for run in runs
        for key in rebound
        if key in run.record.fingerprint and key not in run.record.customized
    }
    edited = _edited_sources(runs, defaults)
    choices = {
        run: {key: value for key, value in _choices(run, edited, defaults).items() if short_key(key) not in ignored}
        for run in runs
    }
    parts = list(split(runs, lambda run: json.dumps(choices[run], sort_keys=True)).values())
    keys = sorted({key for each in choices.values() for key in each})
    keys = [key for key in keys if len({json.dumps(choices[part[0]].get(key, ())) for part in parts}) > 1]
    groups = [Group("", {key: str(value) for key, value in _settings(part, keys).items()}, part) for part in parts]
    groups.sort(key=lambda group: [_by_number(group.settings.get(key, "")) for key in ("agent", *map(short_key, keys))])
    for name, alike in split(groups, _usual_name).items():
        _name(name, alike, keys)
    return groups


def _values(run: RunLog) -> dict[str, Any]:
    """The run's fingerprint and origin. A fork or an import had a head start, so is not grouped with fresh runs."""
    first = run.record.history[0] if run.record.history else {}
    origin = "fork of weights" if first.get("weights_only") else first.get("event", "start")
    return run.started_with | {"origin": "scratch" if origin == "start" else origin}


def _accepted_bindings(run: RunLog) -> set[str]:
    return {key for event in run.record.history for key in event.get("accepted", ()) if key.startswith("config.")}


def _choices(run: RunLog, edited: set[str], defaults: set[tuple[str, str]]) -> dict[str, Any]:
    """The values that can affect results. Defaults are left out, so a parameter newer than a run is no difference."""
    record, values = run.record, _values(run)
    # A record says which of its present values are defaults. For those that it began with, the other runs do.
    rebound = _accepted_bindings(run)
    customized = {*record.customized} - rebound
    customized |= {key for key in rebound if key in values and (key, json.dumps(values[key])) not in defaults}
    keys = {key for key in customized if key not in record.harmless and not key.startswith("config.Numerics.")}
    keys |= {"agent", "origin", *edited, "env.obs_type", *(key for key in HELD_OUT_KEYS if key in record.customized)}
    if values.get(_STICKY) is False:
        keys.add(_STICKY)
    return {key: values[key] for key in keys if key in values}


def _edited_sources(runs: Sequence[RunLog], defaults: set[tuple[str, str]]) -> set[str]:
    """Modules that differ between runs of one config and task. Others may just belong to another agent or task."""
    edited = set()
    for alike in split(
        runs, lambda run: (run.task, json.dumps(_choices(run, set(), defaults), sort_keys=True))
    ).values():
        prints = [run.started_with for run in alike]
        modules = {key for each in prints for key in each if key.startswith("source.")}
        for key in modules:
            # Our own source differs between versions without any edit.
            # A run may not have loaded a module of the user's yet.
            loaded = [each for each in prints if key in each]
            peers = (
                split(prints, lambda each: each.get(VERSION)).values() if is_own_source(key, prints[0]) else [loaded]
            )
            if any(len({each.get(key) for each in some}) > 1 for some in peers):
                edited.add(key)
    return edited


def _settings(runs: Sequence[RunLog], keys: Sequence[str]) -> dict[str, Any]:
    values = {key: value for run in runs for key, value in _values(run).items()}
    return {short_key(key): values[key] for key in keys if key in values}


def _by_number(value: str) -> tuple[float, str]:
    try:
        return float(value), ""
    except ValueError:
        return float("inf"), value


def _usual_name(group: Group) -> str:
    """Its runs may have several, as when each game has a config file of its own."""
    return Counter(sorted(run.name for run in group.runs)).most_common(1)[0][0]


def _name(shared: str, groups: Sequence[Group], splitting: Sequence[str]) -> None:
    """Names groups whose runs share a name. Of many differing keys, only enough to tell them apart are spelt out."""
    agent = str(_values(groups[0].runs[0]).get("agent"))
    entries = {group: dict(_entries(_settings(group.runs, splitting))) for group in groups}

    def kinds(keys: Sequence[str]) -> int:
        return len({tuple(map(each.get, keys)) for each in entries.values()})

    differing = [key for key in dict.fromkeys(key for each in entries.values() for key in each) if kinds([key]) > 1]
    shown = differing if len(differing) <= _MAX_KEYS_IN_NAME else []
    while kinds(shown) < kinds(differing):
        shown.append(max(differing, key=lambda key: (kinds([*shown, key]), key.startswith(f"{agent}."))))
    more = f" (+{len(differing) - len(shown)} more)" if len(shown) < len(differing) else ""
    taken: Counter[str] = Counter()
    values = {key: {each[key] for each in entries.values() if key in each} for key in shown}
    for group, own in entries.items():
        spelt = [f"{_spelt(key, agent)}={_shortened(own[key], values[key])}" for key in shown if key in own]
        name = f"{shared} {', '.join(spelt)}".strip() + more
        taken[name] += 1  # Shortened values may look alike.
        group.name = name if taken[name] == 1 else f"{name} #{taken[name]}"


def _entries(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each entry of a dictionary counts as a setting of its own, such as "Environment.kwargs.level"."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _entries(secrets.hidden(value, str(key)), f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", str(value)


def _spelt(key: str, agent: str) -> str:
    return key.removeprefix(f"{agent}.").removeprefix("env.")


def _shortened(value: str, among: set[str]) -> str:
    """Keeps the place where it parts from the value that is most like it."""
    room = _MAX_VALUE_IN_NAME - 3
    starts = (os.path.commonprefix([value, other]) for other in among - {value})  # noqa: RUF071
    alike = max(starts, key=len, default="")
    if len(value) > _MAX_VALUE_IN_NAME and len(alike) >= room:
        start = len(re.sub(r"\w{0,12}$", "", alike))  # Back to the start of the word.
        value = f"...{value[start:]}"
    return value if len(value) <= _MAX_VALUE_IN_NAME else f"{value[:room]}..."


def relabel(groups: Sequence[Group], labels: Sequence[tuple[list[SavedRun], str]]) -> None:
    """Renames groups. Each label is a list of runs, which must all be in one group, and that group's new name."""
    for found, name in labels:
        pointed_at = {run.path.resolve() for run in found}
        meant = [group for group in groups if any(run.saved.path.resolve() in pointed_at for run in group.runs)]
        require(name.strip(), "--label: the name is empty.")
        require(
            len(meant) == 1,
            f"--label {name}: its folder must hold runs of one group of the report, not of "
            f"{listing(group.name for group in meant) or 'none'}. Pass one run of the group.",
        )
        meant[0].name = name
    for name, alike in split(groups, lambda group: group.name).items():
        require(len(alike) == 1, f"--label: two groups would be called {name}. To merge groups, use --ignore KEY.")


def short_key(key: str) -> str:
    return key.removeprefix("config.")


def split(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return dict(parts)
