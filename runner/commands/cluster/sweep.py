"""`sweep`: many runs, here or on Slurm."""

import argparse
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
    require_slurm,
    run_here,
    submit_array,
)
from runner.commands.cluster.survey import Survey, as_json, status_table, tally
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
from runner.storage import exit_notes, run_folder
from runner.system.console import say
from runner.system.errors import EXIT_STOPPED, RefusedError, RunnerError, UsageError, require
from runner.system.stopping import Stop
from runner.system.text import aligned, counted, format_bytes, listing

if TYPE_CHECKING:
    from runner.commands.cluster.planning import PlannedRun, Sweep
    from runner.mirror.bucket import Bucket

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


def run(flags: argparse.Namespace, stop: Stop) -> Output:
    given = {option: getattr(flags, option.replace("-", "_")) for option in _SBATCH_OPTIONS}
    options = [f"--{option}={value}" for option, value in given.items() if value is not None] + flags.sbatch
    require(flags.gin, "Nothing to sweep. Pass --gin FILE, such as configs/rainbow.gin.")
    require(flags.jobs != 0, "--jobs must be 1 or more.")
    require(flags.slurm or not options, f"{' '.join(options)}: that is for Slurm. Add --slurm, or leave it out.")
    require(not (flags.slurm and flags.max_time), "On Slurm, --max_time follows the job's limit. Give --time instead.")
    for option in flags.sbatch:
        require(option.startswith("--"), f"--sbatch {option}: write a long option, as in --sbatch=--exclude=node7.")

    return _sweep(flags, options, stop)


def _sweep(flags: argparse.Namespace, sbatch_options: list[str], stop: Stop) -> Output:
    from runner.commands.cluster.grid import grid_of
    from runner.commands.cluster.planning import FROM_MIRROR, Sweep

    if flags.slurm and not flags.dry_run:
        require_slurm()
    bucket = _reach(flags.mirror) if flags.mirror else None
    runs = Sweep(
        flags.base_dir, refreeze=flags.refreeze, mirror=flags.mirror, mirrored=bucket.sizes() if bucket else ()
    )
    grid = grid_of(flags, runs.frozen)
    runs.warn_of_edits()
    idle = [] if flags.dry_run else runs.plan_if_idle(grid, on_slurm=flags.slurm)
    points = [run.point for run in idle] or grid.points()
    if all(point.problem for point in points):
        raise UsageError(points[0].problem)
    if flags.dry_run:
        return _plan(runs.root, runs.plan(points, on_slurm=flags.slurm))

    if bucket and not idle:
        bucket.make_folders(())
        bucket.warn_if_deleted_objects_are_billed()
    train_flags = [
        f"--device={flags.device}",
        *(f"--accept={key}" for key in flags.accept),
        *(["--strict"] if flags.strict else []),
    ]
    configs = [Path(file) for file in (*itertools.chain(*flags.gin), flags.variants) if file and os.path.isfile(file)]
    with runs.ordering(points, configs):
        plan = idle or runs.plan(points, on_slurm=flags.slurm)
        if not idle:
            runs.remember(grid, plan)
        if fetched := [run.point.name for run in plan if run.why == FROM_MIRROR]:
            say(
                f"Not in {runs.root}, and so resumed from the mirror: {listing(fetched, limit=4)}. "
                f"To start a run over, delete both its folder and {flags.mirror}/NAME."
            )
        stop.defer()
        if flags.slurm:
            notes = _submit(runs, plan, train_flags, sbatch_options, flags.jobs)
            return _summary(runs.root, plan, notes, on_slurm=True, is_mirrored=bool(flags.mirror))
        jobs = runs.order(plan, train_flags, {})
    say(f"{tally([run.action for run in plan])} Logs go to {jobs[0].log.parent}." if jobs else "Nothing to start.")
    run_here(jobs, flags.jobs or 1, runs.variables, stop)
    return _summary(runs.root, plan, [], on_slurm=False, is_mirrored=bool(flags.mirror))


def _reach(mirror: str) -> "Bucket":
    from runner.mirror.bucket import Bucket

    bucket = Bucket(mirror)
    bucket.require_reachable()
    return bucket


def _submit(
    runs: "Sweep", plan: "Sequence[PlannedRun]", flags: list[str], options: list[str], limit: int | None
) -> list[str]:
    names = [run.point.name for run in plan if run.needs_job]
    size = MAX_ARRAY_SIZE
    arrays = [new_array_name(runs.root) for _ in range(0, len(names), size)]
    jobs = runs.order(plan, flags, {name: (arrays[index // size], index % size) for index, name in enumerate(names)})
    notes = []
    for index, array in enumerate(arrays):
        tasks = jobs[index * size : (index + 1) * size]
        job_id = submit_array(array, tasks, runs.variables, options, limit)
        notes.append(f"Submitted {counted(len(tasks), 'run')} as Slurm job {job_id}. To stop them:  scancel {job_id}")
    return notes or ["Nothing to submit."]


def _plan(root: Path, plan: "Sequence[PlannedRun]") -> Output:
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
    free = shutil.disk_usage(run_folder.nearest_existing(root)).free
    lines = [
        aligned([("run", "action", "step", "of", "disk", "why"), *rows], numbers=range(2, 5)),
        tally([run.action for run in plan]),
        f"Finished, they take about {format_bytes(sum(sizes.values()))} of disk, and {format_bytes(free)} are free.",
    ]
    refusals = [
        UsageError.exit_status if run.point.problem else RefusedError.exit_status
        for run in plan
        if run.action == "refuse"
    ]
    return Output(value, "\n".join(lines), _common(refusals))


def _summary(
    root: Path, plan: "Sequence[PlannedRun]", notes: list[str], *, on_slurm: bool, is_mirrored: bool
) -> Output:
    survey, statuses, failures, is_stopped = Survey(), [], [], False
    for run in plan:
        status = survey.status(root / run.point.name)
        failure = None if run.action == "skip" else exit_notes.last_failure(status.path)
        if failure and status.state == "finished" and run.action in ("check", "refuse"):  # But not as was asked.
            status.state, status.why = "refused", failure.why
        if run.action == "skip":  # Also if an earlier command asked for more steps.
            status.state, status.steps, status.seconds_left = "finished", run.point.steps, None
        elif status.state not in ("running", "finished") and (run.action == "leave" or (on_slurm and run.needs_job)):
            status.state, status.why = "pending", run.why or "submitted"
        elif status.state in ("refused", "crashed"):
            failures.append(failure.exit_status if failure else RunnerError.exit_status)
            see = f"\n  See {Job(status.path, []).log}" if run.needs_job else ""
            notes.append(
                f"{status.path} {'was refused' if status.state == 'refused' else 'crashed'}: {status.why}{see}"
            )
        else:
            lacks_mirror = is_mirrored and status.state == "finished" and not (status.mirror or {}).get("has_last_save")
            is_stopped |= status.state in ("stopped", "pending") or (lacks_mirror and not on_slurm)
        statuses.append(status)
    if is_stopped:
        notes.append("To go on, give the same command again.")
    value = [as_json(status) | {"action": run.action} for status, run in zip(statuses, plan, strict=True)]
    text = "\n".join([status_table(statuses), *notes])
    return Output(value, text, EXIT_STOPPED if is_stopped else _common(failures))


def _common(exit_statuses: Sequence[int]) -> int:
    """The status that all failures share, or else that of a crash."""
    return RunnerError.exit_status if len(set(exit_statuses)) > 1 else max(exit_statuses, default=0)
