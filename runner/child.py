"""Runs the command line in a child process, and turns its exit status back into an exception.

The child is this module. It saves and stops once its standard input closes, so it never outlives its caller.
"""

import codecs
import functools
import json
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import IO, Any

from runner.__main__ import start
from runner.system import stopping
from runner.system.errors import (
    DivergedError,
    error_for,
)
from runner.system.helper_process import python_path


def run(arguments: list[str], callbacks: Sequence[Any] = ()) -> dict[str, Any]:
    """Returns what the command prints under --json. Its messages go to `sys.stderr`, which a notebook shows."""
    from runner.callbacks import calling
    from runner.callbacks.calling import Callbacks

    watching = Callbacks(callbacks, "callbacks")
    command = [sys.executable, "-m", __name__, *arguments, "--json"]
    env = os.environ | python_path() | {"PYTHONIOENCODING": "utf-8"}
    ours, theirs = multiprocessing.Pipe()
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    if callbacks:
        env[calling.CALLER], pipes["pass_fds"] = str(theirs.fileno()), [theirs.fileno()]
    with ours, tempfile.TemporaryFile() as out, subprocess.Popen(command, env=env, stdout=out, **pipes) as process:
        assert process.stdin and process.stderr
        theirs.close()
        relay = functools.partial(_relay, process.stderr, codecs.getincrementaldecoder("utf-8")("replace"))
        try:
            _serve({process.stderr: relay, ours: lambda: calling.answer(ours, watching)})
        except BaseException:  # As after Ctrl-C. Waiting means that the run is saved, and free for the next call.
            process.stdin.close()
            ours.close()
            _serve({process.stderr: relay})
            process.wait()
            raise
        status = process.wait()
        out.seek(0)
        value = json.loads(out.read() or "{}")
    if "diverged" in value:
        raise DivergedError(value["diverged"])
    if status:
        raise error_for(status, value.get("error") or value.get("message"))
    return value


def _serve(handlers: dict[Any, Callable[[], bool]]) -> None:
    """Calls each source's handler whenever it has data, until the handler returns False."""
    while handlers:
        for source in multiprocessing.connection.wait(list(handlers)):
            if not handlers[source]():
                del handlers[source]


def _relay(pipe: IO[bytes], decoder: codecs.IncrementalDecoder) -> bool:
    data = pipe.read(2**16)
    print(decoder.decode(data), end="", file=sys.stderr, flush=True)
    return bool(data)


def _stop_when_abandoned(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    stopping.hold_signals()
    threading.Thread(target=_stop_when_abandoned, args=[sys.stdin.fileno()], daemon=True).start()
    start("runner.child")
