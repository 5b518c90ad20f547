"""What the checks and benchmarks share: above all training runs, each in a process of its own."""

import argparse
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

import runner
from runner.storage.saved_run import SavedRun
from runner.system.errors import RunnerError

RUNNER = (sys.executable, "-m", "runner")
Curve = dict[int, float]


def run_main(main: Callable[[], int | None]) -> NoReturn:
    try:
        sys.exit(main())
    except RunnerError as error:
        sys.exit(error.message)
    except KeyboardInterrupt:
        sys.exit("Interrupted.")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0.")
    return int(text)


def flags_for(config: str, *bindings: str) -> list[str]:
    return ["--gin", f"configs/{config}.gin", *(f"--gin_bindings={each}" for each in bindings)]


def output_of(*command: object, variables: dict[str, str] | None = None) -> str:
    words = list(map(str, command))
    result = subprocess.run(words, env=os.environ | (variables or {}), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def train(flags: Sequence[str], seed: int, steps: int, target: float = math.inf) -> Curve:
    """The evaluation returns by step. The run stops once one of them reaches `target`."""
    # For the environments in this folder.
    path = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))
    stop = [f"--gin_bindings=Run.stop_at_return={target}"] if math.isfinite(target) else []
    with tempfile.TemporaryDirectory() as folder:
        command = (*RUNNER, *flags, *stop, "--seed", seed, "--steps", steps, "--base_dir", folder)
        output_of(*command, variables={"PYTHONPATH": path})
        return {line["step"]: line["return"] for line in runner.read_metrics(folder, "eval")}


def kill_at(step: float, command: Sequence[str], run: Path, messages: IO[str]) -> None:
    """Starts the command, and sends it SIGKILL once the run's log has reached the step."""
    with subprocess.Popen(command, stderr=messages) as process:
        while process.poll() is None and SavedRun(run).last_logged_step() < step:
            time.sleep(0.1)
        process.kill()


def in_own_process(method: str, function: Callable[..., None], *arguments: Any) -> None:
    """TensorFlow can be set up only once in a process."""
    process = multiprocessing.get_context(method).Process(target=function, args=arguments)  # type: ignore[attr-defined]
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def first_success(curve: Curve, target: float) -> int | None:
    return next((step for step, score in curve.items() if score >= target), None)


def print_successes(name: str, curves: Iterable[Curve], target: float) -> int:
    """Prints when each seed reached `target`, and returns how many did."""
    steps = [first_success(curve, target) for curve in curves]
    reached = sum(step is not None for step in steps)
    by_seed = ", ".join("never" if step is None else f"{step:,}" for step in steps)
    print(f"{name}: {reached} of {len(steps)} seeds reach {target}, at steps {by_seed}", flush=True)
    return reached
