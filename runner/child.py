"""Runs the command line in a child process, and turns its exit status back into an exception.

The child is this module. It saves and stops once its standard input closes, so it never outlives its caller.
"""

import collections
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Any

from runner import stopping
from runner.errors import EXIT_STOPPED, BusyError, RefusedError, RunnerError, UsageError

_REMEMBERED_LINES = 1000


class StoppedError(RunnerError):
    """A signal or the time limit stopped the run. The same call resumes it."""

    exit_status = EXIT_STOPPED


def run(arguments: list[str]) -> dict[str, Any]:
    """Returns what the command prints under --json. Its messages go to `sys.stderr`, which a notebook shows."""
    said: collections.deque[str] = collections.deque(maxlen=_REMEMBERED_LINES)
    command = [sys.executable, "-m", __name__, *arguments, "--json"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONIOENCODING": "utf-8"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with tempfile.TemporaryFile() as out, subprocess.Popen(command, env=env, stdout=out, **pipes) as process:
        assert process.stdin and process.stderr
        try:
            _relay(process.stderr, said)
        except BaseException:  # As after Ctrl-C. Waiting means that the run is saved, and free for the next call.
            process.stdin.close()
            _relay(process.stderr, said)
            process.wait()
            raise
        status = process.wait()
        out.seek(0)
        value = json.loads(out.read() or "{}")
    if status:
        raise error_for(status, value.get("error"), list(said))
    return value


def _relay(pipe: Any, said: collections.deque[str]) -> None:
    for line in pipe:
        said.append(line.decode(errors="replace"))
        print(said[-1], end="", file=sys.stderr, flush=True)


def error_for(status: int, message: str | None, said: list[str]) -> RunnerError:
    if message is None:
        # A refusal and a stop are results and not errors to the command line, which only prints their message.
        starts = [index for index, line in enumerate(said) if line.startswith(("Cannot resume", "Stopped by"))]
        message = "".join(said[starts[-1] :]).rstrip() if starts else None
    if message is None:
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        message = f"The training process {how}. The last checkpoint, if there is one, stands."
    kinds = {kind.exit_status: kind for kind in (UsageError, RefusedError, BusyError, StoppedError)}
    error = kinds.get(status, RunnerError)(message)
    error.exit_status = status
    return error


def _stop_when_abandoned(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    stopping.hold_signals()
    threading.Thread(target=_stop_when_abandoned, args=[sys.stdin.fileno()], daemon=True).start()
    runpy.run_module("runner", run_name="__main__")
