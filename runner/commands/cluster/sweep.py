"""`sweep`: many runs, here or on Slurm.

The flags span a `grid` of runs, `planning` decides what each needs, and `jobs` starts them from the `frozen_code`.
"""

import argparse
import dataclasses
import itertools
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.commands.cluster.jobs import (
    MAX_ARRAY_SIZE,
    MAX_RUNS,
    Job,
    new_array_name,
    run_here,
    submit_array,
)
from runner.commands.cluster.survey import Status, Survey, as_json, status_table, tally
from runner.commands.flags import (
    REPEATED,
    Parser,
    add_bindings_flag,
    add_device_flag,
    add_run_flags,
    path,
    whole_number,
)
from runner.commands.output import Output
from runner.storage.finding import nearest_existing
from runner.storage.saved_run import SavedRun
from runner.system.console import say
from runner.system.errors import EXIT_STOPPED, RunnerError, require
from runner.system.stopping import Stop
from runner.system.text import aligned, counted, format_bytes

if TYPE_CHECKING:
    from runner.commands.cluster.planning import PlannedRun, Sweep

TRAINS = True

_SBATCH_OPTIONS = {
    "time": "4:00:00",
    "partition": "NAME",
    "account": "NAME",
    "qos": "NAME",
    "constraint": "FEATURES",
    "cpus-per-task": "N",
    "mem": "16G",
    "gpus": "1",
    "gres": "gpu:1",
}

_ATARI_100K = (
    *("Alien", "Amidar", "Assault", "Asterix", "BankHeist", "BattleZone", "Boxing", "Breakout", "ChopperCommand"),
    *("CrazyClimber", "DemonAttack", "Freeway", "Frostbite", "Gopher", "Hero", "Jamesbond", "Kangaroo", "Krull"),
    *("KungFuMaster", "MsPacman", "Pong", "PrivateEye", "Qbert", "RoadRunner", "Seaquest", "UpNDown"),
)
_ATARI_57 = tuple(json.loads((Path(__file__).parents[1] / "atari57.json").read_bytes()))
_GAME_SETS = {"atari100k": _ATARI_100K, "atari57": _ATARI_57}


def add_flags(parser: Parser) -> None:
    parser.epilog = "The same command again resumes, adds and extends runs, with the code and configs it first saw."
    add = parser.add_argument
    joined: dict[str, Any] = {"action": "extend", "default": []}
    add(
        "--gin",
        "--gin_files",
        metavar="A,B",
        type=_files,
        help="configs; a second --gin overrides the first",
        **REPEATED,
    )
    add("--env", metavar="A,B", type=_environments, help="ids, or the sets atari100k and atari57", **joined)
    add("--seed", metavar="0,1,2|0-4", type=_seeds, **joined)
    add("--grid", metavar="'Name.param=a,b'", help="an axis over any binding", **REPEATED)
    add("--variants", metavar="FILE", help="an axis of named variants: a line [name], then gin")
    add_bindings_flag(parser, "for all runs")
    add("--base_dir", type=path, metavar="ROOT", required=True, help="gets a folder for each run")
    add_run_flags(parser)
    add_device_flag(parser)
    add("--refreeze", action="store_true", help="use the current code and configs, not the sweep's frozen copy")
    add("--dry_run", action="store_true", help="show the plan and its disk use, and write nothing")
    add("--jobs", type=whole_number, metavar="N", help="runs at a time (default: 1 here, no limit on Slurm)")
    add("--slurm", action="store_true", help="submit the runs as an array of jobs that requeue themselves")
    for option, example in _SBATCH_OPTIONS.items():
        spellings = dict.fromkeys([f"--{option.replace('-', '_')}", f"--{option}"])
        add(*spellings, metavar=example, help="for sbatch, for each run")
    add("--sbatch", metavar="OPTION", help="any other option of sbatch, as in --sbatch=--exclude=node7", **REPEATED)


def run(flags: argparse.Namespace, stop: Stop) -> Output:
    _require_sensible(flags)

    from runner.commands.cluster.grid import grid_of
    from runner.commands.cluster.planning import Sweep

    sweep = Sweep(flags.base_dir, refreeze=flags.refreeze, mirror=flags.mirror, on_slurm=flags.slurm)
    grid = grid_of(flags, sweep.frozen)
    sweep.warn_of_edits()
    if flags.dry_run:
        return _forecast(sweep.root, sweep.plan(grid.points()))

    configs = [Path(file) for file in (*itertools.chain(*flags.gin), flags.variants) if file and os.path.isfile(file)]
    with sweep.ordering(grid, configs) as plan:
        stop.defer()
        if flags.slurm:
            return _outcome(sweep, plan, _submit(sweep, plan, flags))
        jobs = sweep.order(plan, _train_flags(flags), {})
    say(f"{tally([run.action for run in plan])} Logs go to {jobs[0].log.parent}." if jobs else "Nothing to start.")
    run_here(jobs, flags.jobs or 1, sweep.variables, stop)
    return _outcome(sweep, plan, [])


def _require_sensible(flags: argparse.Namespace) -> None:
    options = _sbatch_options(flags)
    require(flags.gin, "Nothing to sweep. Pass --gin FILE, such as configs/rainbow.gin.")
    require(flags.jobs != 0, "--jobs must be 1 or more.")
    require(flags.slurm or not options, f"{' '.join(options)}: that is for Slurm. Add --slurm, or leave it out.")
    require(not (flags.slurm and flags.max_time), "On Slurm, --max_time follows the job's limit. Give --time instead.")
    for option in flags.sbatch:
        require(option.startswith("--"), f"--sbatch {option}: write a long option, as in --sbatch=--exclude=node7.")
    if flags.slurm and not flags.dry_run:
        require(shutil.which("sbatch"), "--slurm: there is no sbatch here. Use a login node, or leave out --slurm.")


def _sbatch_options(flags: argparse.Namespace) -> list[str]:
    given = {option: getattr(flags, option.replace("-", "_")) for option in _SBATCH_OPTIONS}
    return [f"--{option}={value}" for option, value in given.items() if value is not None] + flags.sbatch


def _train_flags(flags: argparse.Namespace) -> list[str]:
    """Those that each job gets beside its config."""
    return [f"--device={flags.device}", *(f"--accept={key}" for key in flags.accept)] + ["--strict"] * flags.strict


def _submit(sweep: "Sweep", plan: "Sequence[PlannedRun]", flags: argparse.Namespace) -> list[str]:
    """Returns a line about each array."""
    names, size = [run.point.name for run in plan if run.needs_job], MAX_ARRAY_SIZE
    arrays = [new_array_name(sweep.root) for _ in range(0, len(names), size)]
    places = {name: (arrays[index // size], index % size) for index, name in enumerate(names)}
    jobs = sweep.order(plan, _train_flags(flags), places)
    notes = []
    for index, array in enumerate(arrays):
        tasks = jobs[index * size : (index + 1) * size]
        job_id = submit_array(array, tasks, sweep.variables, _sbatch_options(flags), flags.jobs)
        notes.append(f"Submitted {counted(len(tasks), 'run')} as Slurm job {job_id}. To stop them:  scancel {job_id}")
    return notes or ["Nothing to submit."]


def _forecast(root: Path, plan: "Sequence[PlannedRun]") -> Output:
    """What --dry_run shows."""
    from runner.commands.cluster.planning import final_bytes

    sizes = final_bytes([run.point for run in plan if not run.point.problem])
    value = [
        {"path": str(root / point.name), "action": action, "why": why, "step": step, "steps": point.steps}
        | {"bytes": sizes.get(point.name, 0)}
        for point, action, why, step, _ in plan
    ]
    rows = [
        (str(root / point.name), action, f"{step:,}", f"{point.steps:,}", format_bytes(sizes.get(point.name, 0)), why)
        for point, action, why, step, _ in plan
    ]
    free = shutil.disk_usage(nearest_existing(root)).free
    lines = [
        aligned([("run", "action", "step", "of", "disk", "why"), *rows], numbers=range(2, 5)),
        tally([run.action for run in plan]),
        f"Finished, they take about {format_bytes(sum(sizes.values()))} of disk, and {format_bytes(free)} are free.",
    ]
    refusals = [run.refusal_status for run in plan if run.action == "refuse"]
    return Output(value, "\n".join(lines), _common(refusals))


def _outcome(sweep: "Sweep", plan: "Sequence[PlannedRun]", notes: list[str]) -> Output:
    survey = Survey()
    statuses = [_as_asked(survey.status(SavedRun(sweep.root / run.point.name)), run, sweep.on_slurm) for run in plan]
    failures, is_stopped = [], False
    for run, status in zip(plan, statuses, strict=True):
        if status.state in ("refused", "crashed"):
            failure = status.run.last_failure()
            failures.append(failure.exit_status if failure else RunnerError.exit_status)
            how = "was refused" if status.state == "refused" else "crashed"
            see = f"\n  See {Job(status.run.path, []).log}" if run.needs_job else ""
            notes.append(f"{status.run} {how}: {status.why}{see}")
        elif status.state == "finished":
            is_to_be_mirrored = sweep.mirror and not sweep.on_slurm and run.action != "skip"
            is_stopped |= bool(is_to_be_mirrored and not (status.mirror or {}).get("has_last_save"))
        elif status.state != "running":
            is_stopped |= not _is_in_hand(run, sweep.on_slurm)
    if is_stopped:
        notes.append("To go on, give the same command again.")
    value = [as_json(status) | {"action": run.action} for run, status in zip(plan, statuses, strict=True)]
    text = "\n".join([status_table(statuses), *notes])
    return Output(value, text, EXIT_STOPPED if is_stopped else _common(failures))


def _as_asked(status: Status, run: "PlannedRun", on_slurm: bool) -> Status:
    """The run's status, measured against what this command asked of it."""
    if run.action == "skip":  # Also if an earlier command asked for more steps.
        return dataclasses.replace(status, state="finished", steps=run.point.steps, seconds_left=None)
    is_doubted = status.state == "finished" and run.action in ("check", "refuse")
    if is_doubted and (failure := status.run.last_failure()):  # It finished, but not as was asked.
        status = dataclasses.replace(status, state="refused", why=failure.why)
    if status.state not in ("running", "finished") and _is_in_hand(run, on_slurm):
        return dataclasses.replace(status, state="pending", why=run.why or "submitted")
    return status


def _is_in_hand(run: "PlannedRun", on_slurm: bool) -> bool:
    """Whether a job or a process that outlasts this command has the run."""
    return run.action == "leave" or (on_slurm and run.needs_job)


def _common(exit_statuses: Sequence[int]) -> int:
    """The status that all failures share, or else that of a crash."""
    return RunnerError.exit_status if len(set(exit_statuses)) > 1 else max(exit_statuses, default=0)


def _files(text: str) -> list[str]:
    return [text] if os.path.isfile(text) else _items(text)


def _environments(text: str) -> list[str]:
    return [each for item in _items(text) for each in _GAME_SETS.get(item.lower(), [item])]


def _seeds(text: str) -> list[int]:
    found: list[int] = []
    for item in _items(text):
        ends = re.fullmatch(r"(\d+)-(\d+)", item)
        first, last = map(whole_number, ends.groups() if ends else (item, item))
        if not 0 <= last - first < MAX_RUNS:
            raise argparse.ArgumentTypeError(f"{item!r} is not a range like 0-4, of at most {MAX_RUNS:,} seeds.")
        found += range(first, last + 1)
    return found


def _items(text: str) -> list[str]:
    items = [item.strip() for item in text.split(",")]
    if not all(items):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty item. Is a shell variable unset?")
    return items
