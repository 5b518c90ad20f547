"""The processes that work beside a run: environments' workers, uploaders, and second copies of the run."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from runner.system import stopping


def python_path() -> dict[str, str]:
    """The variable with which another Python finds the modules that this one does."""
    return {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


def start_helper(
    module: str, *arguments: object, defaults: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """In a process group of its own, which Ctrl-C does not reach. `defaults` are environment variables."""
    # With -P, the working folder is searched only if this process searches it.
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    return subprocess.Popen(
        command, env={**(defaults or {}), **os.environ, **python_path()}, process_group=0, **options
    )


class Helper:
    """The run's side of a helper that is given a `task`, and then commands, as JSON. `Orders` is the other side."""

    def __init__(self, module: str, task: object, **options: Any) -> None:
        self._process = start_helper(module, stdin=subprocess.PIPE, **options)
        self.send(task)

    def send(self, command: object) -> None:
        """A helper that has ended misses it."""
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(json.dumps(command, default=str).encode() + b"\n")
            self._process.stdin.flush()

    def status(self, within_seconds: float = 0) -> int | None:
        """Its exit status, or None if it still runs."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(within_seconds)
        return self._process.returncode

    def end(self) -> str:
        """Kills it if it still runs, with all that it has started. Returns what it printed, if that was piped."""
        if self.status() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(OSError, ValueError):
            return (self._process.communicate()[0] or b"").decode().strip()
        return ""


class Orders:
    """A helper's side. If its standard input closes, the run was killed, and so the helper ends too.

    It ignores stop signals: a scheduler sends those to every process of a job, but the run still needs its helpers.

    Attributes:
        latest: The last command, if there has been one. Each sets `arrived`.
    """

    def __init__(self, when_abandoned: Callable[[Any], None] = lambda _: None) -> None:
        stopping.ignore_signals()
        # A reader of its own, since Python cannot exit while a thread waits in sys.stdin.
        self._lines = os.fdopen(os.dup(0), "rb")
        self.task: Any = json.loads(self._lines.readline() or sys.exit(1))
        self.latest: Any = None
        self.arrived = threading.Event()
        threading.Thread(target=self._listen, args=[when_abandoned], daemon=True).start()

    def _listen(self, when_abandoned: Callable[[Any], None]) -> None:
        for line in self._lines:
            self.latest = json.loads(line)
            self.arrived.set()
        when_abandoned(self.task)
        os._exit(1)
