"""Runs the command line in real processes, and compares what they leave.

Importing TensorFlow takes longer than most tests, so each process is forked from a server that has imported
it but never used it. compile_once.py and quicker.py say what else such a process is spared. `cold=True` starts a new
interpreter instead, which is spared nothing.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import json
import multiprocessing
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from runner.interface.packing import leaf_digests
from runner.interface.state import FOUND
from runner.storage.finding import open_checkpoint
from runner.system import stopping
from runner.walk.changes import stored_bytes
from tests.support import quicker

PROJECT = Path(__file__).resolve().parents[2]
TOYS = PROJECT / "tests" / "toys"
# Only so that a hang fails the test and not the whole suite.
PATIENCE_SECONDS = 400
# The runner's own, and two that agents of the tests log.
_CLOCK_KEYS = ("time", "time_steps_per_second", "time_now", "time_taken")

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        "tests.support.compile_once",  # First, since TensorFlow reads its flags as it loads.
        *("tensorflow", "gymnasium.envs.classic_control", "ale_py", "gin", "tensorboard.compat.proto.event_pb2"),
        *("tqdm", "pytest", "safetensors.numpy", "zstandard", "lz4.block", "google_crc32c", "zlib_ng.zlib_ng", "s3fs"),
        *("torch", "torch._dynamo", "jax", "optax", "sb3_contrib"),  # Where they are installed.
        *("tests.support.preloaded", __name__),
    ]
)


def bind(*bindings):
    return [part for binding in bindings for part in ("--gin_bindings", binding)]


def thorough(*values):
    """A case of a parametrized test that runs only under `-m thorough`."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def needs(*modules):
    """The marks of a test that needs one of the extras."""
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    reason = f"Needs {' and '.join(missing)}, from outside the default install. .ci/run installs that."
    return [pytest.mark.extras, pytest.mark.skipif(bool(missing), reason=reason)]


def needing(*modules):
    """The same as a decorator."""
    return lambda test: functools.reduce(lambda marked, mark: mark(marked), needs(*modules), test)


def use_one_core():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])


@dataclasses.dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def _forked_main(arguments, cwd, logs, env, inject, in_full):
    stopping._PROCESS_START = time.monotonic()
    os.setpgid(0, 0)
    os.chdir(cwd)
    os.environ.update(env)
    sys.path[:0] = [str(cwd), str(TOYS)]
    for descriptor, path in zip((1, 2), logs, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    if not in_full:
        quicker.apply()
    if inject:
        inject()
    if _is_script(arguments):
        sys.argv = arguments
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
    else:
        sys.argv = ["runner", *arguments]
        runpy.run_module("runner", run_name="__main__")


def _is_script(arguments):
    return bool(arguments) and arguments[0].endswith(".py")


class Process:
    def __init__(self, arguments, cwd, logs, env, inject, in_full, cold, python):
        self._logs = logs
        for log in logs:
            log.touch()
        if cold:
            assert not inject, "Python between fork and exec can deadlock, since this process has threads."
            env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (PROJECT, TOYS))), **env}
            with logs[0].open("w") as out, logs[1].open("w") as err:
                command = [python, *(() if _is_script(arguments) else ("-m", "runner")), *arguments]
                self._process = subprocess.Popen(command, cwd=cwd, env=env, stdout=out, stderr=err, process_group=0)
        else:
            self._process = _SERVER.Process(target=_forked_main, args=(arguments, cwd, logs, env, inject, in_full))
            self._process.start()
        self.pid = self._process.pid

    @property
    def status(self):
        return self._process.poll() if isinstance(self._process, subprocess.Popen) else self._process.exitcode

    @property
    def err(self):
        return self._logs[1].read_text(errors="replace")

    def send(self, number):
        if self.status is None:
            os.kill(self.pid, number)

    def until(self, condition, pause=0.005):
        """Waits for something that must happen while the process lives."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            status = self.status
            if condition():
                return self
            assert status is None, f"It ended first, with status {status}:\n{self.err}"
            assert time.monotonic() < deadline, f"It hangs:\n{self.err}"
            time.sleep(pause)

    def pester(self, numbers, pause):
        """Sends these signals over and over, until the process has ended."""

        def has_ended():
            for number in numbers:
                self.send(number)
            return self.status is not None

        return self.until(has_ended, pause)

    def wait(self, expect=0):
        """`expect` is an exit status, a tuple of them, or None for any."""
        if not isinstance(self._process, subprocess.Popen):
            self._process.join(PATIENCE_SECONDS)  # Cheaper than asking again and again.
            assert self.status is not None, f"It hangs:\n{self.err}"
        self.until(lambda: self.status is not None, pause=0.02)
        result = Result(self.status, self._logs[0].read_text(), self.err)
        if expect is not None:
            assert result.status in (expect if isinstance(expect, tuple) else (expect,)), result.err
        if result.status != 1:  # Gymnasium's own workers print one if their parent is killed.
            assert "Traceback" not in result.err.partition("Process Worker<AsyncVectorEnv>")[0], result.err
        return result

    def kill(self):
        self.send(signal.SIGKILL)
        return self.wait(None)


class Cli:
    """`python -m runner`, or a script, in the folder `cwd`. `inject` is a picklable function that plants a fault."""

    def __init__(self, cwd, log_folder, in_full=False):
        self.cwd = cwd
        self._in_full = in_full
        self._log_folder = log_folder
        self._processes = []

    def start(self, *arguments, env=None, inject=None, cold=False, python=sys.executable):
        logs = [self._log_folder / f"{len(self._processes)}.{name}" for name in ("out", "err")]
        words = list(map(str, arguments))
        self._processes.append(Process(words, self.cwd, logs, env or {}, inject, self._in_full, cold, python))
        return self._processes[-1]

    def __call__(self, *arguments, expect=0, **options):
        return self.start(*arguments, **options).wait(expect)

    def close(self):
        for process in self._processes:
            process.send(signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):  # Stable-baselines3's forked workers outlive a killed parent.
                os.killpg(process.pid, signal.SIGKILL)


def latest(run):
    return open_checkpoint(Path(run))


def metrics(run, kind=None):
    """The whole lines of the log, without the keys that depend on the clock."""
    path = Path(run, "metrics.jsonl")
    lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [
        {key: value for key, value in line.items() if key not in _CLOCK_KEYS}
        for line in lines
        if kind in (None, line["kind"])
    ]


def logged_step(run):
    return max((line["step"] for line in metrics(run)), default=0)


def found_state(run):
    """What the walk has saved, which no digest covers."""
    state = latest(run).read_state() if latest(run).is_whole else {}
    trees = [
        state.get(FOUND, {}).get("changes"),
        *(each["anchor"]["layers"].get(FOUND) for each in state.get("envs", ())),
    ]
    saved = [(json.loads(stored_bytes(each["table"]).tobytes()), each["bytes"]) for each in trees if each]
    return [
        str([table["nodes"], table["patches"], leaf_digests(buffers)]) for table, buffers in saved if table["patches"]
    ]


def assert_twins(one, other, *, found_may_differ=False):
    assert found_may_differ or found_state(one) == found_state(other)
    assert metrics(one), "The runs logged nothing, so there is nothing to compare."
    assert metrics(one) == metrics(other)
    assert latest(one).record.step == latest(other).record.step
    assert latest(one).manifest.digest == latest(other).manifest.digest


def twin_test(cli, flags, stops, steps):
    """Trains "straight" in one go, and "stopped" in a fresh process after each of `stops`. Returns both folders."""
    cli(*flags, "--base_dir", "straight", "--steps", steps)
    for stop in (*stops, steps):
        cli(*flags, "--base_dir", "stopped", "--steps", stop)
    straight, stopped = cli.cwd / "straight", cli.cwd / "stopped"
    assert [event["event"] for event in latest(stopped).record.history] == ["start", *["resume"] * len(stops)]
    assert_twins(straight, stopped)
    return straight, stopped


def rewound_twin_test(cli, flags, stop, steps, **options):
    """Resumes a copy of the straight run from its checkpoint at `stop`, as after a kill.

    That takes one process less than `twin_test`, and each of them spends seconds on compiling.
    """
    cli(*flags, "--base_dir", "straight", "--steps", steps, "--checkpoint_every", stop, **options)
    stopped = shutil.copytree(cli.cwd / "straight", cli.cwd / "stopped")
    shutil.rmtree(latest(stopped).path)
    assert latest(stopped).record.step == stop
    cli(*flags, "--base_dir", "stopped", "--steps", steps, **options)
    assert_twins(cli.cwd / "straight", stopped)
    return stopped


def contents(folder):
    """Every name below a folder, with a hash of each file."""
    return {
        str(path.relative_to(folder)): path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        for path in Path(folder).rglob("*")
    }


def refused(cli, *arguments, **options):
    """The class of each difference by key, and the message."""
    before = contents(cli.cwd / "run")
    result = cli(*arguments, "--json", expect=3, **options)
    assert contents(cli.cwd / "run") == before
    assert result.json["verdict"] == "refuse"
    classes = {each["key"]: each["class"] for each in result.json["differences"] if each["class"] != "harmless"}
    assert all(f"\n  {key} " in result.err for key in classes)
    return classes, result.err
