"""Which runs a report counts, in which groups, and by which of their returns."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from runner.storage.metrics_reader import SUCCESS
from runner.system.errors import DamageError, did_you_mean, require
from runner.system.text import listing
from runner.tools.report.caveats import Caveat
from runner.tools.report.grouping import Group, group_runs, split
from runner.tools.report.logs import Metric, RunLog, Source, read_run

_LOGGED = {"eval": "evaluation", "train": "finished episode"}
_WHEN = {"eval": "an evaluation", "train": "training"}


@dataclasses.dataclass(frozen=True)
class Selection:
    groups: list[Group]
    source: Source
    metric: Metric
    left_out: list[Caveat]


def select(
    paths: Sequence[Path], source: Source | None, until: int | None, ignore: Sequence[str], metric: Metric
) -> Selection:
    reasons: dict[Path, str] = {}
    runs = []
    for path in paths:
        try:
            runs.append(read_run(path, until, metric))
        except DamageError as error:
            reasons[path] = error.message
    if metric.key == SUCCESS:
        runs = _with_failures(runs, until, metric)
    reasons |= {run.path: f"it has not reached step {until:,}" for run in runs if until and run.reached < until}
    logged = sorted({key for run in runs for key in run.keys})
    hint = did_you_mean(metric.key, (key.partition("/")[2] for key in logged))
    require(
        metric == Metric() or not logged or any(f"{kind}/{metric.key}" in logged for kind in metric.kinds),
        f"--metric: no run has logged {metric.key}.{hint}\nThey have logged: {listing(logged, 40)}.",
    )
    no_value = f"it has logged no {metric.key}{' by then' if until else ''}"
    reasons |= {run.path: no_value for run in runs if not run.scores}
    groups = group_runs([run for run in runs if run.path not in reasons], ignore) if len(reasons) < len(paths) else []

    cells = [cell for group in groups for cell in group.by_task().values()]
    if source is None:
        source = "eval" if all(any("eval" in run.scores for run in cell) for cell in cells) else "train"
    missing = _LOGGED[source] if metric == Metric() else f"{metric.key} in {_WHEN[source]}"
    for cell in cells:
        reasons |= {run.path: f"it has logged no {missing}" for run in cell if source not in run.scores}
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
    return Selection(groups, source, metric, left_out)


def _with_failures(runs: Sequence[RunLog], until: int | None, metric: Metric) -> list[RunLog]:
    """Some environments tell only of successes, so a run that has not had one has not logged the key."""
    kinds = {
        task: tuple(kind for kind in ("eval", "episode") if any(f"{kind}/{SUCCESS}" in run.keys for run in alike))
        for task, alike in split(runs, lambda run: (run.task, run.held_out_task)).items()
    }
    return [
        read_run(run.path, until, metric._replace(zero_in=kinds[run.task, run.held_out_task])) if run.logs_info else run
        for run in runs
    ]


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
