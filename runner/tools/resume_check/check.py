"""Compares an unbroken run with a repetition and with a resumed one, each in a process of its own."""

import multiprocessing
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.values import Config
from runner.system.errors import RunnerError
from runner.system.text import listing
from runner.tools.resume_check import recording
from runner.tools.resume_check.recording import Recording
from runner.training.experiment import restart_if_portable

# A new interpreter also has another hash seed, which shows code that depends on the order of a set.
START_METHOD = "spawn"
_MAX_NAMES = 5


class CheckResult(NamedTuple):
    """`step` and `differs` say where two runs first differ, if they do."""

    passed: bool
    message: str
    step: int | None = None
    differs: tuple[str, ...] = ()


def check(config: Config, device: str, steps: int | None) -> CheckResult:
    restart_if_portable(config, device)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        runs = [(recording.straight, config, device, steps, each) for each in (folder, None)]
        unbroken, repeated = _in_own_processes(*runs)
        if failure := _compare(unbroken, repeated, "Two runs with the same seed"):
            hint = "Look for a generator without a seed, the clock, or the order of a set."
            return _with_causes(failure, unbroken.faults or [hint])
        (resumed,) = _in_own_processes((recording.resumed, config, device, max(unbroken.digests), folder))

    causes = list(dict.fromkeys([*unbroken.faults, *resumed.faults]))
    if failure := _compare(unbroken, resumed, f"An unbroken run and one resumed at step {unbroken.stop:,}"):
        hint = "Look for state outside the agent's attributes: globals, gradients, or a library's own generator."
        return _with_causes(failure, [*causes, *_not_restored(unbroken, resumed)] or [hint])
    if causes:
        return CheckResult(False, "\n".join([*causes, *_not_restored(unbroken, resumed)]), unbroken.stop)
    last = max(resumed.digests)
    message = f"Passed: stopped at step {unbroken.stop:,} and resumed, it equals an unbroken run up to {last:,}."
    if not unbroken.updates:
        message += (
            "\nBut the agent has not begun to learn, so that is unchecked. Shorten its warm-up, or raise --steps."
        )
    return CheckResult(True, message)


def _compare(one: Recording, other: Recording, who: str) -> CheckResult | None:
    for step in sorted(one.digests.keys() & other.digests.keys()):
        ours, theirs = one.digests[step], other.digests[step]
        if differs := [name for name, digest in ours.items() if theirs.get(name, digest) != digest]:
            message = f"{who} first differ at step {step:,}, in {listing(differs, _MAX_NAMES)}."
            return CheckResult(False, message, step, tuple(differs))
    return None


def _with_causes(failure: CheckResult, causes: list[str]) -> CheckResult:
    return failure._replace(message="\n  ".join([failure.message, *causes]))


def _not_restored(unbroken: Recording, resumed: Recording) -> list[str]:
    before, after = unbroken.attributes, resumed.attributes
    lost = [name for name, value in before.items() if after.get(name) != value]
    return [
        f"{name} was {before[name]} at the stop, and is {after.get(name, 'missing')} after set_state."
        for name in lost[:_MAX_NAMES]
    ]


def _in_own_processes(*calls: tuple) -> list[Recording]:
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context(START_METHOD)) for _ in calls]
    try:
        futures = [pool.submit(_guarded, *call) for pool, call in zip(pools, calls, strict=True)]
        results = [future.result() for future in futures]
    except BrokenExecutor:
        raise RunnerError("The training process died. Train with --debug to see where.") from None
    finally:
        for pool in pools:
            pool.shutdown()
    for result in results:
        if isinstance(result, tuple):
            error = RunnerError(result[1])
            error.exit_status = result[0]
            raise error
    return results


def _guarded(function: Callable[..., Recording], *arguments: Any) -> Any:
    """A failure comes back as its exit status and text, since gin makes exceptions that cannot be pickled."""
    try:
        return function(*arguments)
    except RunnerError as error:
        return error.exit_status, error.message
    except Exception:
        return RunnerError.exit_status, f"{traceback.format_exc()}Crashed."
