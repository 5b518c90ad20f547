"""How much disk the runs of a sweep will take, from their agents as built and from a little random play."""

import collections
import contextlib
import json
import os
import statistics
from collections.abc import Sequence

import numpy as np
import zstandard

from runner.commands.cluster.grid import Point
from runner.commands.cluster.naming import ENV, SEED
from runner.envs.forms import random_actions
from runner.interface.packing import pack
from runner.interface.state import raw_bytes
from runner.system import spared_files
from runner.system.errors import RunnerError
from runner.training.experiment import Experiment
from runner.training.initial_state import begin

_CODE_BYTES = 200_000
_PLAYED_STEPS = 500
_MEASURED_ENVS = 5
_LOG_BYTES_PER_LINE = 400  # With its events.
_MANIFEST_BYTES = 10_000
_WITNESS_BYTES = 100_000


def final_bytes(points: Sequence[Point]) -> dict[str, int]:
    """By name. Of many environments under one config a few are measured, and the others get their mean."""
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
    policies = point.steps // (checkpoints.milestone_every or point.steps + 1) + bool(experiment.evaluation.every)
    logs = point.steps // experiment.run.log_every * _LOG_BYTES_PER_LINE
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
