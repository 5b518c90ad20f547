"""The runner's side of environments that run in worker processes. `worker_main` is the worker's side."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Container
from multiprocessing import Pipe
from typing import Any, NoReturn

import numpy as np

from runner.backends.lookup import setup_in_force
from runner.config import registry
from runner.config.values import Config
from runner.envs.simulator import (
    Family,
    Outcome,
    RestorePointKind,
    Row,
    Screen,
    Simulator,
    SimulatorOptions,
    Statistics,
)
from runner.interface.seeds import QUICK
from runner.interface.state import State
from runner.system.audit import AUDIT
from runner.system.errors import BadReturnError, UsageError, WorkerError
from runner.system.helper_process import start_helper
from runner.system.text import format_duration
from runner.walk.held import Held
from runner.walk.putting_back import Losses

_POLL_SECONDS = 0.5
_SECONDS_TO_BUILD = 300
_SECONDS_TO_CLOSE = 20.0  # Closing may write a video.
_SECONDS_TO_DIE = 1.0


class InWorkers(Family):
    """The same family, with a process for each environment. The results are bit for bit the same.

    `folder` is the working folder from before the config's modules were imported, as each worker imports them again.
    """

    def __init__(self, family: Family, config: Config, timeout_seconds: float, folder: str, *, held_out: bool) -> None:
        self.protocol, self.facts, self.frame_stack = family.protocol, family.facts, family.frame_stack
        self._config, self._held_out = config, held_out
        self._timeout_seconds = timeout_seconds
        self._folder = folder

    def make(self, options: SimulatorOptions) -> Simulator:
        worker = _Worker(self.facts["id"], self._timeout_seconds, self._folder)
        try:
            choices = (self.enumerates_actions, self.uses_hooks, self.seeds_every_reset)
            computing = (setup_in_force(), list(QUICK.of_framework))
            options = options._replace(has_own_process=True)
            built = worker.build(self._config, self._held_out, options, choices, *computing)
        except Exception:
            worker.close()
            raise
        traits, self.facts, self.modules, calls = built
        vars(worker).update(traits)
        registry.note_called(calls)
        return worker


class _Worker(Simulator):
    def __init__(self, env_id: str, timeout_seconds: float, folder: str) -> None:
        self._timeout_seconds = timeout_seconds
        self._connection, theirs = Pipe()
        # Nothing is ever written to the lifeline. It closes when this process ends, however it ends.
        their_lifeline, self._lifeline = os.pipe()
        descriptors = (theirs.fileno(), their_lifeline)
        self._process = start_helper(
            "runner.envs.worker_main", *descriptors, stdin=subprocess.DEVNULL, pass_fds=descriptors, cwd=folder
        )
        theirs.close()
        os.close(their_lifeline)
        self._name = f"The worker of {env_id} (process {self._process.pid})"

    def start(self, seed: int, carried: State | None = None) -> Row:
        return self.call("start", seed, carried)

    def reset(self, seed: int | None = None) -> Row:
        return self.call("reset", seed)

    def send(self, action: np.ndarray) -> None:
        self._request("step", action)

    def receive(self) -> Outcome:
        return self._reply(self._timeout_seconds)

    def reopen(self) -> Row | None:
        return self.call("reopen")

    def get_state(self, kind: RestorePointKind) -> State | None:
        return self.call("get_state", kind)

    def set_state(self, state: State) -> bool:
        return self.call("set_state", state)

    def info(self) -> dict[str, Any]:
        return self.call("info")

    def statistics(self) -> Statistics:
        return self.call("statistics")

    def held(self) -> Held:
        return self.call("held")

    def losses(self) -> Losses:
        return self.call("losses")

    def set_replaying(self, is_replaying: bool) -> None:
        self.call("set_replaying", is_replaying)

    def keep_files(self, earlier_as: str | None) -> None:
        self.call("keep_files", earlier_as)

    def discard_writes(self, logs: Container[str]) -> None:
        self.call("discard_writes", logs)

    def screen(self) -> Screen | None:
        return self.call("screen")

    def build(self, *arguments: Any) -> Any:
        self._request("build", *arguments)
        return self._reply(max(self._timeout_seconds, _SECONDS_TO_BUILD))

    def call(self, *request: Any) -> Any:
        self._request(*request)
        return self._reply(self._timeout_seconds)

    def close(self, seconds: float = _SECONDS_TO_CLOSE) -> None:
        if not self._connection.closed:
            self._connection.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            os.close(self._lifeline)
            self._process.kill()
            self._process.wait()

    def _request(self, *request: Any) -> None:
        # If the worker is gone, waiting for its reply finds out why.
        with contextlib.suppress(OSError):
            self._connection.send(request)

    def _reply(self, timeout: float) -> Any:
        # Counted in polls, so that a job that was suspended for a while does not time out when it wakes.
        for _ in range(1 + int(timeout / _POLL_SECONDS)):
            try:
                if self._connection.poll(_POLL_SECONDS):
                    kind, value, accesses = self._connection.recv()
                    break
            except (EOFError, OSError):
                self._fail_as_dead()
            if self._process.poll() is not None:
                self._fail_as_dead()
        else:
            self._fail(
                f"gave no answer in {format_duration(timeout)}. If it is only slow, raise Environment.worker_timeout."
            )
        if accesses:
            AUDIT.add(**accesses._asdict())
        if kind == "bad return":
            raise BadReturnError(value)
        if kind == "bad input":
            raise UsageError(value)
        if kind == "exception":
            intro, traceback = f"{self._name} raised an exception:", value.rstrip()
            raise WorkerError(f"{intro}\n{traceback}", is_lost=False, summary=f"{intro} {traceback.splitlines()[-1]}")
        return value

    def _fail_as_dead(self) -> NoReturn:
        self.close(_SECONDS_TO_DIE)
        status = self._process.returncode
        self._fail(f"was killed by {signal.Signals(-status).name}." if status < 0 else f"exited with status {status}.")

    def _fail(self, how: str) -> NoReturn:
        self.close(_SECONDS_TO_DIE)
        raise WorkerError(f"{self._name} {how}")
