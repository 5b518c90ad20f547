"""`--debug`: training that a debugger can follow, on a copy that is thrown away."""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from runner.storage import run_folder
from runner.storage.checkpoint import recovery
from runner.system.console import say
from runner.training.request import Request


@contextlib.contextmanager
def on_scratch_copy(request: Request, *, has_origin: bool) -> Iterator[Request]:
    """Yields the request for the copy, which accepts edited source, since a breakpoint is an edit."""
    request = dataclasses.replace(request, debug=True, mirror=None)
    run = request.base_dir or (request.default_folder(request.given_config()) if request.files else None)
    if run is None or not (request.files or has_origin or run_folder.holds_run(run)):
        yield request  # It will be told what is missing.
        return
    with tempfile.TemporaryDirectory(prefix="debug-") as scratch:
        copy = Path(scratch, run.resolve().name)
        if run_folder.holds_run(run) and not request.fresh:
            checkpoint = recovery.newest_intact(run).checkpoint.path
            shutil.copytree(checkpoint, copy / checkpoint.parent.name / checkpoint.name)
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(run / run_folder.METRICS, copy)
        say(f"Debugging in {copy}, which is removed at the end. {run} stays as it is.")
        yield dataclasses.replace(request, base_dir=copy, accept=[*request.accept, "source.*"])
