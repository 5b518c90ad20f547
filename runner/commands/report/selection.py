"""Which runs a report counts, in which groups, and by which of their returns."""

import dataclasses
import fnmatch
from collections.abc import Sequence
from pathlib import Path

from runner.commands.report.caveats import Caveat
from runner.commands.report.grouping import Group, group_runs, short_key, split
from runner.commands.report.logs import Metric, RunLog, read_run
from runner.storage.metrics_reader import SUCCESS
from runner.system.errors import DamageError, did_you_mean, require
from runner.system.text import listing

_LOGGED = {"eval": "evaluation", "train": "finished episode"}
_WHEN = {"eval": "an evaluation", "train": "training"}


@dataclasses.dataclass(frozen=True)
class Selection:
    """`source` ranks the groups, and `sources` are all that are shown. `ignore` has the patterns of --ignore."""

    groups: list[Group]
    source: str
    sources: list[str]
    ignore: Sequence[str]
    metric: Metric
    left_out: list[Caveat]

    def ignores(self, parameter: str) -> bool:
        """Whether --ignore names a binding that gives the compared task its "kwargs", or its "wrappers"."""
        keys = [f"{owner}.{parameter}" for owner in ("Environment", "Evaluation", f"{self.source}/Evaluation")]
        return any(fnmatch.filter(keys, short_key(pattern)) for pattern in self.ignore)


def select(
    paths: Sequence[Path], asked: str | None, until: int | None, ignore: Sequence[str], metric: Metric
) -> Selection:
    reasons: dict[Path, str] = {}
    runs = []
    for path in paths:
        try:
            runs.append(read_run(path, until, metric))
        except DamageError as error:
            reasons[path] = error.message
    logged = sorted({key for run in runs for key in run.keys})
    named = [key.split("/")[1] for key in fnmatch.filter(logged, "eval/*/return_std")]
    require(
        asked in (None, "eval", "train", *named),
        f"--score {asked}: no run has logged such a task. Choose from {listing(['eval', 'train', *named], 40)}.",
    )
    prefix, _, key = metric.key.partition("/")
    if prefix in named and key:  # As the log and TensorBoard spell a named task's value.
        return select(paths, prefix, until, ignore, Metric.parse(key))
    if metric.key == SUCCESS:
        runs = _with_failures(runs, until, metric)
    reasons |= {run.path: f"it has not reached step {until:,}" for run in runs if until and run.reached < until}
    hint = did_you_mean(metric.key, (key.partition("/")[2] for key in logged))
    places = (*metric.kinds, *(f"eval/{name}" for name in named))
    require(
        metric == Metric() or not logged or any(f"{place}/{metric.key}" in logged for place in places),
        f"--metric: no run has logged {metric.key}.{hint}\nThey have logged: {listing(logged, 40)}.",
    )
    no_value = f"it has logged no {metric.key}{' by then' if until else ''}"
    reasons |= {run.path: no_value for run in runs if not run.results}
    groups = group_runs([run for run in runs if run.path not in reasons], ignore) if len(reasons) < len(paths) else []

    cells = [cell for group in groups for cell in group.by_task().values()]
    in_every_cell = (
        each for each in ("eval", "train", *named) if all(any(each in run.results for run in cell) for cell in cells)
    )
    source = asked or next(in_every_cell, "train")
    missing = (_LOGGED if metric == Metric() else {}).get(source, f"{metric.key} in {_WHEN.get(source, source)}")
    for cell in cells:
        reasons |= {run.path: f"it has logged no {missing}" for run in cell if source not in run.results}
        # The same config and seed give the same bits, so a second such run would only narrow the intervals.
        for duplicates in split((run for run in cell if run.path not in reasons), lambda run: run.seed).values():
            kept = max(duplicates, key=lambda run: run.reached)
            reasons |= {run.path: f"it has the config and seed of {kept.path}" for run in duplicates if run is not kept}

    left_out = [
        Caveat("left out", f"{listing(some)}: {reason}.")
        for reason, some in split(reasons, reasons.__getitem__).items()
    ]
    require(len(reasons) < len(paths), "\n  ".join(["No run is left to report on.", *(each.text for each in left_out)]))
    groups = group_runs([run for run in runs if run.path not in reasons], ignore)
    found = {each for group in groups for run in group.runs for each in run.results}
    sources = [asked] if asked else [each for each in ("train", "eval", *named) if each in found]
    return Selection(groups, source, sources, ignore, metric, left_out)


def _with_failures(runs: Sequence[RunLog], until: int | None, metric: Metric) -> list[RunLog]:
    """Some environments tell only of successes, so a run that has not had one has not logged the key."""
    with_zeros = metric._replace(zero_in=frozenset(each for run in runs for each in run.logged_on))
    return [read_run(run.path, until, with_zeros) if run.logs_info else run for run in runs]


def relabel(groups: Sequence[Group], labels: Sequence[tuple[list[Path], str]]) -> None:
    """Renames groups. Each label is a list of runs, which must all be in one group, and that group's new name."""
    for paths, name in labels:
        pointed_at = {path.resolve() for path in paths}
        meant = [group for group in groups if any(run.path.resolve() in pointed_at for run in group.runs)]
        require(name.strip(), "--label: the name is empty.")
        require(
            len(meant) == 1,
            f"--label {name}: its folder must hold runs of one group of the report, not of "
            f"{listing(group.name for group in meant) or 'none'}. Pass one run of the group.",
        )
        meant[0].name = name
    for name, alike in split(groups, lambda group: group.name).items():
        require(len(alike) == 1, f"--label: two groups would be called {name}. To merge groups, use --ignore KEY.")
