"""What `sweep` does with its flags, and what it prints."""

import argparse
import functools
import itertools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from runner.commands import sweep_axes
from runner.commands.cluster import disk_estimate, local, slurm, status_table
from runner.commands.cluster.grid import Grid, Text
from runner.commands.cluster.jobs import Job
from runner.commands.cluster.status import Survey
from runner.commands.cluster.sweep import FROM_MIRROR, PlannedRun, Sweep
from runner.commands.flags import shorthands
from runner.commands.output import Output
from runner.config import reading
from runner.storage import exit_notes, run_folder
from runner.system.console import say
from runner.system.errors import EXIT_STOPPED, RefusedError, RunnerError, UsageError, require
from runner.system.stopping import Stop
from runner.system.text import aligned, counted, format_bytes, listing

if TYPE_CHECKING:
    from runner.mirror.bucket import Bucket


def sweep(flags: argparse.Namespace, sbatch_options: list[str], stop: Stop) -> Output:
    if flags.slurm and not flags.dry_run:
        slurm.require_installed()
    bucket = _reach(flags.mirror) if flags.mirror else None
    runs = Sweep(
        flags.base_dir, refreeze=flags.refreeze, mirror=flags.mirror, mirrored=bucket.sizes() if bucket else ()
    )
    grid = _grid(flags, runs)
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
    say(
        f"{status_table.tally([run.action for run in plan])} Logs go to {jobs[0].log.parent}."
        if jobs
        else "Nothing to start."
    )
    local.run_all(jobs, flags.jobs or 1, runs.variables, stop)
    return _summary(runs.root, plan, [], on_slurm=False, is_mirrored=bool(flags.mirror))


def _reach(mirror: str) -> "Bucket":
    from runner.mirror.bucket import Bucket

    bucket = Bucket(mirror)
    bucket.require_reachable()
    return bucket


def _grid(flags: argparse.Namespace, runs: Sweep) -> Grid:
    def config(file: str) -> Text:
        return Text(
            file, runs.frozen(f"config {run_folder.config_name(file)}", functools.partial(reading.flattened, file))
        )

    files: dict[str, str] = {}
    for file in (file for layer in flags.gin for file in layer):
        require(Path(file).name, f"--gin: {file} is a folder. Name a .gin file.")
        other = files.setdefault(run_folder.config_name(file), file)
        is_same = os.path.realpath(other) == os.path.realpath(file)
        require(is_same, f"--gin: {other} and {file} would give their runs one name. Rename one of them.")
    layers = [list(map(config, layer)) for layer in flags.gin]
    if sum(any(reading.binds(text.gin, "Run.agent") for text in layer) for layer in layers) > 1:
        say("Each --gin overrides the one before, as in training. To compare configs, write --gin A,B.")
    variants = sweep_axes.variants(flags.variants) if flags.variants else {}
    return Grid(
        layers=layers,
        common=[Text(f"--gin_bindings {text!r}", text) for text in flags.gin_bindings],
        variants={
            name: Text(f"{flags.variants}, [{name}]", runs.frozen(f"variant {name}", functools.partial(str, text)))
            for name, text in variants.items()
        },
        bindings={
            key: [Text(f"--grid {line!r}", line) for line in lines]
            for key, lines in sweep_axes.bindings(flags.grid).items()
        },
        shorthands=shorthands(flags, "steps", "checkpoint_every"),
        envs=flags.env,
        seeds=flags.seed,
    )


def _submit(
    runs: Sweep, plan: Sequence[PlannedRun], flags: list[str], options: list[str], limit: int | None
) -> list[str]:
    names = [run.point.name for run in plan if run.needs_job]
    size = slurm.MAX_ARRAY_SIZE
    arrays = [slurm.new_array_name(runs.root) for _ in range(0, len(names), size)]
    jobs = runs.order(plan, flags, {name: (arrays[index // size], index % size) for index, name in enumerate(names)})
    notes = []
    for index, array in enumerate(arrays):
        tasks = jobs[index * size : (index + 1) * size]
        job_id = slurm.submit(array, tasks, runs.variables, options, limit)
        notes.append(f"Submitted {counted(len(tasks), 'run')} as Slurm job {job_id}. To stop them:  scancel {job_id}")
    return notes or ["Nothing to submit."]


def _plan(root: Path, plan: Sequence[PlannedRun]) -> Output:
    sizes = disk_estimate.final_bytes([run.point for run in plan if not run.point.problem])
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
        status_table.tally([run.action for run in plan]),
        f"Finished, they take about {format_bytes(sum(sizes.values()))} of disk, and {format_bytes(free)} are free.",
    ]
    refusals = [
        UsageError.exit_status if run.point.problem else RefusedError.exit_status
        for run in plan
        if run.action == "refuse"
    ]
    return Output(value, "\n".join(lines), _common(refusals))


def _summary(root: Path, plan: Sequence[PlannedRun], notes: list[str], *, on_slurm: bool, is_mirrored: bool) -> Output:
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
    value = [status_table.as_json(status) | {"action": run.action} for status, run in zip(statuses, plan, strict=True)]
    text = "\n".join([status_table.status_table(statuses), *notes])
    return Output(value, text, EXIT_STOPPED if is_stopped else _common(failures))


def _common(exit_statuses: Sequence[int]) -> int:
    """The status that all failures share, or else that of a crash."""
    return RunnerError.exit_status if len(set(exit_statuses)) > 1 else max(exit_statuses, default=0)
