"""Runs the command line in a child process, and turns its exit status back into an exception.

The child is this module. It saves and stops once its standard input closes, so it never outlives its caller.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO, Any

from runner.__main__ import start
from runner.system import stopping
from runner.system.errors import BusyError, RefusedError, RunnerError, StoppedError, StorageError, UsageError


def run(arguments: list[str]) -> dict[str, Any]:
    """Returns what the command prints under --json. Its messages go to `sys.stderr`, which a notebook shows."""
    command = [sys.executable, "-m", __name__, *arguments, "--json"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONIOENCODING": "utf-8"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with tempfile.TemporaryFile() as out, subprocess.Popen(command, env=env, stdout=out, **pipes) as process:
        assert process.stdin and process.stderr
        try:
            _relay(process.stderr)
        except BaseException:  # As after Ctrl-C. Waiting means that the run is saved, and free for the next call.
            process.stdin.close()
            _relay(process.stderr)
            process.wait()
            raise
        status = process.wait()
        out.seek(0)
        value = json.loads(out.read() or "{}")
    if status:
        raise error_for(status, value.get("error") or value.get("message"))
    return value


def _relay(pipe: IO[bytes]) -> None:
    for line in pipe:
        print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)


def error_for(status: int, message: str | None) -> RunnerError:
    if message is None:
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        message = f"The training process {how}. The last checkpoint, if there is one, is intact."
    kinds = {kind.exit_status: kind for kind in (UsageError, RefusedError, StorageError, BusyError, StoppedError)}
    error = kinds.get(status, RunnerError)(message)
    error.exit_status = status
    return error


def _stop_when_abandoned(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    stopping.hold_signals()
    threading.Thread(target=_stop_when_abandoned, args=[sys.stdin.fileno()], daemon=True).start()
    start("runner.child")
