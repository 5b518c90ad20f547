"""What the commands that train have in common."""

import argparse
import contextlib
import os

from runner.callbacks.remote import CALLER
from runner.commands.flags import shorthands
from runner.commands.output import Output
from runner.system.errors import RestartRequired
from runner.system.stopping import Stop
from runner.training.debugging import on_scratch_copy
from runner.training.initial_state import Origin
from runner.training.launch import launch
from runner.training.request import Request


def train(flags: argparse.Namespace, stop: Stop, origin: Origin | None = None) -> Output:
    caller = os.environ.pop(CALLER, None)  # So that no process started by the run takes it for its own.
    request = Request(
        files=flags.gin,
        bindings=flags.gin_bindings,
        shorthands=shorthands(flags),
        base_dir=flags.base_dir,
        mirror=flags.mirror,
        device=flags.device,
        accept=flags.accept,
        strict=flags.strict,
        fresh=flags.fresh,
        dry_run=flags.dry_run,
        allow_imports=flags.allow_imports,
        arguments=flags.arguments,
        caller=int(caller) if caller else None,
    )
    scratch = on_scratch_copy(request, has_origin=origin is not None)
    try:
        with scratch if flags.debug else contextlib.nullcontext(request) as request:
            result = launch(request, stop, origin)
    except RestartRequired as restart:
        restart.variables |= {CALLER: caller} if caller else {}
        raise

    value = result.verdict.as_json() if result.verdict else {"verdict": "start", "differences": []}
    value["base_dir"] = str(result.run)
    if result.message:
        value["message"] = result.message
    if result.checkpoint:
        value |= {"step": result.checkpoint.record.step, "digest": result.checkpoint.manifest.digest}
    return Output(value, exit_status=result.exit_status)
