"""Makes a folder of runs match a grid: plans what each run needs and how much disk, and records the orders."""

import collections
import contextlib
import dataclasses
import json
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import zstandard

import runner
from runner.commands.cluster.frozen_code import FrozenCode
from runner.commands.cluster.grid import ENV, SEED, STEPS, Grid, KnownGrid, Point
from runner.commands.cluster.jobs import Job, queued_tasks, variables_for
from runner.config.binding import ENV_IDS
from runner.envs.forms import random_actions
from runner.interface.packing import pack
from runner.interface.state import raw_bytes
from runner.storage import lock
from runner.storage.finding import require_usable_path
from runner.storage.layout import SWEEP, Failure
from runner.storage.ledger import Ledger, Order
from runner.storage.run_folder import RunFolder
from runner.storage.saved_run import SavedRun
from runner.system import disk, spared_files
from runner.system.console import say
from runner.system.errors import BusyError, RefusedError, RestartRequired, RunnerError, UsageError, require
from runner.system.secrets import hidden_in_code
from runner.system.text import listing
from runner.training.experiment import Experiment
from runner.training.initial_state import begin

if TYPE_CHECKING:
    from runner.mirror.bucket import Bucket

_Action = Literal["start", "resume", "extend", "check", "skip", "leave", "refuse"]

_FROM_MIRROR = "from its mirror"

_CODE_BYTES = 200_000
_PLAYED_STEPS = 500
_MEASURED_ENVS = 5
_LOG_BYTES_PER_LINE = 400  # With its events.
_MANIFEST_BYTES = 10_000
_WITNESS_BYTES = 100_000


class PlannedRun(NamedTuple):
    """What the sweep does about one run. One that is skipped has its `saved_config`."""

    point: Point
    action: _Action
    why: str = ""
    step: int = 0
    saved_config: str = ""

    @property
    def needs_job(self) -> bool:
        return self.action in ("start", "resume", "extend", "check")

    @property
    def refusal_status(self) -> int:
        """The exit status, if the action is to refuse."""
        return (UsageError if self.point.problem else RefusedError).exit_status


class Sweep:
    """One sweep command on a folder of runs. It writes nothing until `ordering` is entered."""

    def __init__(self, root: Path, *, refreeze: bool, mirror: str | None, on_slurm: bool) -> None:
        self.root, self.mirror, self.on_slurm = root, mirror, on_slurm
        self._bucket = _reach(mirror) if mirror else None
        self._mirrored = self._bucket.sizes() if self._bucket else {}
        _require_usable(root)
        self._as_found, self._ledger = Ledger.read(root), Ledger.read(root)
        if refreeze or not self._ledger.generation:
            self._ledger.configs = {}
            self._ledger.generation += 1
            while os.path.lexists(FrozenCode(root, self._ledger.generation).path):
                self._ledger.generation += 1
        self._code = FrozenCode(root, self._ledger.generation)
        if self._ledger.generation == self._as_found.generation:
            require(self._code.path.is_dir(), f"The frozen code in {self._code.path} is gone. Add --refreeze.")
        self.variables = variables_for(self._code.path)
        if (version := self._code.version()) not in (None, runner.__version__):
            # Its frozen agents need the runner that they were frozen with, also for planning.
            say(f"This sweep goes on with its frozen version {version}. To use {runner.__version__}, add --refreeze.")
            raise RestartRequired(self.variables)
        self._edited = self._code.edited_since()
        self._code.use()

    def frozen(self, key: str, read: Callable[[], str]) -> str:
        """The text of a config or a variant as the sweep first saw it, but for a secret that was rotated since."""
        if key not in self._ledger.configs:
            self._ledger.configs[key] = read()
        else:
            with contextlib.suppress(UsageError):  # By now the original may be gone, or in the middle of an edit.
                if hidden_in_code(text := read()) == hidden_in_code(self._ledger.configs[key]):
                    self._ledger.configs[key] = text
                    return text
            self._edited.append(key)
        return self._ledger.configs[key]

    def warn_of_edits(self) -> None:
        if self._edited:
            say(
                f"Edited since the sweep started: {listing(self._edited, limit=4)}. "
                "Its runs still use the frozen copy. To use the edits, add --refreeze."
            )

    def plan(self, points: Sequence[Point]) -> list[PlannedRun]:
        queued, flocks = self._queued(), lock.local_flocks()
        plan = []
        for point in points:
            writer = SavedRun(self.root / point.name).writer(flocks)
            holder = queued.get(point.name) or (writer.description if writer and writer.is_alive else "")
            plan.append(_plan_run(self.root / point.name, point, holder, self.mirror, point.name in self._mirrored))
        named = {point.name for point in points}
        # A mistyped run that never started would otherwise stay in `status` for ever.
        self._ledger.orders = {
            name: order
            for name, order in self._ledger.orders.items()
            if name in named or name in queued or os.path.lexists(self.root / name)
        }
        return plan

    @contextlib.contextmanager
    def ordering(self, grid: Grid, configs: Sequence[Path]) -> Iterator[list[PlannedRun]]:
        """Freezes the code and yields the plan. Meanwhile no other command can order the same runs."""
        known = KnownGrid(self.root, self._ledger.generation, grid)
        plan = self.plan(points) if (points := known.points()) else []
        if plan and all(run.action in ("skip", "leave") for run in plan):
            with self._locked():  # Nothing is to start, so no framework need be imported.
                self._code.add((), configs)
                yield plan
            return

        points = grid.points()
        if self._bucket:
            self._bucket.make_folders(())
            self._bucket.warn_if_deleted_objects_are_billed()
        with self._locked():
            self._code.add(_modules_of(points), configs)
            plan = self.plan(points)
            known.remember((run.point, run.saved_config or run.point.config.text()) for run in plan)
            if fetched := [run.point.name for run in plan if run.why == _FROM_MIRROR]:
                say(
                    f"Not in {self.root}, and so resumed from the mirror: {listing(fetched, limit=4)}. "
                    f"To start a run over, delete both its folder and {self.mirror}/NAME."
                )
            yield plan

    def order(self, plan: Sequence[PlannedRun], flags: list[str], arrays: Mapping[str, tuple[str, int]]) -> list[Job]:
        """Records the plan, and returns the jobs to start. `arrays` gives each run's Slurm array and index in it."""
        ordered = []
        for run in plan:
            point, job = run.point, Job(self.root / run.point.name, flags, self.mirror)
            earlier = self._ledger.orders.get(point.name, Order(0))
            if run.needs_job:
                _write_config(job, point.config.text())
                self._ledger.orders[point.name] = Order(point.steps, *arrays.get(point.name, (None, 0)))
                ordered.append(job)
            elif run.action == "leave":
                if point.steps > earlier.steps and job.config.exists():  # For the job's next start.
                    _write_config(job, f"{job.config.read_text('utf-8')}{STEPS} = {point.steps}\n")
                self._ledger.orders[point.name] = dataclasses.replace(earlier, steps=max(earlier.steps, point.steps))
            else:
                self._ledger.orders[point.name] = Order(point.steps)

            if run.action == "refuse":
                RunFolder(job.run).note_failure(Failure(run.refusal_status, run.why))
            elif run.action != "leave":
                RunFolder(job.run).note_failure(None)
        if self._ledger != self._as_found:
            self._ledger.write(self.root)
        return ordered

    def _queued(self) -> dict[str, str]:
        orders = {(order.array, order.task): name for name, order in self._ledger.orders.items() if order.array}
        try:
            tasks = queued_tasks({array for array, _ in orders}) if orders else {}
        except UsageError as error:
            if self.on_slurm:
                raise
            say(f"{error.message.splitlines()[0]} Going on as if none of the sweep's Slurm jobs were left.")
            return {}
        return {orders[task]: words for task, words in tasks.items() if task in orders}

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with disk.writing(self.root):
            for name in ("configs", "logs"):
                disk.make_folder((self.root / SWEEP / name).resolve())
        with lock.RunLock(self.root / SWEEP) as held:
            held.claim()
            if Ledger.read(self.root) != self._as_found:
                raise BusyError(f"Another sweep command has changed {self.root} meanwhile. Run this command again.")
            yield


def _reach(mirror: str) -> "Bucket":
    from runner.mirror.bucket import Bucket

    bucket = Bucket(mirror)
    bucket.require_reachable()
    return bucket


def _require_usable(root: Path) -> None:
    require_usable_path(root, f"--base_dir {root}")
    require(not SavedRun(root).entries(), f"--base_dir {root} is a single run. Give a sweep a folder of its own.")
    require(
        os.pathsep not in str(root.absolute()),
        f"--base_dir {root.absolute()}: Python cannot import from a path with a {os.pathsep!r}. Choose another.",
    )
    disk.require_supported_file_system(root)


def _plan_run(run: Path, point: Point, holder: str, mirror: str | None, is_in_mirror: bool) -> PlannedRun:
    try:
        saved = SavedRun(run).summary()
    except RunnerError as error:
        return PlannedRun(point, "leave", holder) if holder else PlannedRun(point, "check", error.message)
    step = saved.step if saved else 0
    if holder:
        return PlannedRun(point, "leave", holder, step)
    if point.problem:
        return PlannedRun(point, "refuse", point.problem.splitlines()[0], step)
    if saved is None:
        return PlannedRun(point, "resume", _FROM_MIRROR) if is_in_mirror else PlannedRun(point, "start")
    if not point.is_saved_as(saved.record.config):
        return PlannedRun(point, "check", "its saved config differs, so the run will check whether it can resume", step)
    if saved.reaches(point.goal):
        if mirror and not (is_in_mirror and SavedRun(run).is_mirrored_to(f"{mirror}/{run.name}")):
            return PlannedRun(point, "resume", "finished, but not mirrored", step)
        return PlannedRun(point, "skip", "finished", step, saved.record.config)
    if saved.pruned:
        why = "it was pruned, so it cannot be extended; fork --weights_only continues from its weights"
        return PlannedRun(point, "refuse", why, step)
    return PlannedRun(point, "extend" if saved.reaches(saved.goal) else "resume", "", step)


def _modules_of(points: Sequence[Point]) -> set[str]:
    """Those that the configs import, or name in an id such as "my_envs:Maze-v0"."""
    imported = {module for point in points for module in point.config.imports}
    ids = (each.value for point in points for key, each in point.config.bindings.items() if key.endswith(ENV_IDS))
    return imported | {env_id.rpartition(":")[0] for env_id in ids if isinstance(env_id, str)} - {""}


def _write_config(job: Job, text: str) -> None:
    with disk.writing(job.config):
        disk.replace_file(job.config, text.encode())


def final_bytes(points: Sequence[Point]) -> dict[str, int]:
    """The disk that each run will take, by its name: from its agent as built, and from a little random play.

    Of many environments under one config a few are measured, and the others get their mean.
    """
    groups: dict[str, list[Point]] = collections.defaultdict(list)
    for point in points:
        settings = {key: value for key, value in point.settings.items() if key not in (ENV, SEED)}
        groups[json.dumps([point.steps, settings], sort_keys=True)].append(point)
    sizes: dict[str, int] = {}
    for group in groups.values():
        by_env = {point.settings[ENV]: point for point in group}
        measured = {}
        for env in list(by_env)[:: -(-len(by_env) // _MEASURED_ENVS)]:
            # A run will show its own error. An environment may change the working folder.
            with contextlib.suppress(RunnerError), contextlib.chdir(os.getcwd()):
                measured[env] = _measure(by_env[env])
        mean = round(statistics.fmean(measured.values())) if measured else 0
        sizes |= {point.name: measured.get(point.settings[ENV], mean) for point in group}
    return sizes


@spared_files.until_kept()
def _measure(point: Point) -> int:
    experiment = Experiment(point.config, None, "play")
    with contextlib.closing(experiment.envs):
        policy = sum(array.nbytes for array in pack(experiment.policy_arrays()).arrays.values())
        arrays, blobs = _state_bytes(experiment)
        if capacity := experiment.parameters.get("Replay.capacity"):
            _play(experiment)
            grown_arrays, grown_blobs = _state_bytes(experiment)
            scale = min(point.steps, capacity.value) / _PLAYED_STEPS
            arrays, blobs = arrays + round((grown_arrays - arrays) * scale), round(grown_blobs * scale)
    checkpoints = experiment.checkpoints
    policies = point.steps // (experiment.period("Checkpoints.milestone_every") or point.steps + 1) + bool(
        experiment.evaluation.every
    )
    logs = point.steps // experiment.period("Run.log_every") * _LOG_BYTES_PER_LINE
    # Checkpoints share their blobs.
    return (
        (checkpoints.keep + policies) * (policy + _MANIFEST_BYTES)
        + checkpoints.keep * (arrays + _WITNESS_BYTES)
        + blobs
        + logs
        + _CODE_BYTES
    )


def _state_bytes(experiment: Experiment) -> tuple[int, int]:
    packed = pack(experiment.state_of_agent())
    blobs = (b"".join(map(raw_bytes, blob.arrays.values())) for blob in packed.blobs.values())
    return sum(array.nbytes for array in packed.arrays.values()), sum(len(zstandard.compress(each)) for each in blobs)


def _play(experiment: Experiment) -> None:
    rng, envs = np.random.RandomState(0), experiment.envs
    begin(experiment)
    for _ in range(_PLAYED_STEPS):
        closing, _ = envs.step(random_actions(envs.spec.actions, envs.waiting().mask, rng))
        if closing is not None:
            experiment.agent.observe(closing)
        experiment.agent.observe(envs.waiting())
