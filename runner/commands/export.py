"""`export`: the policy alone, to share or to run without this project."""

import argparse
import os
from pathlib import Path

from runner.commands.flags import Parser, add_play_flags, load_from, path, require_writable
from runner.commands.output import Output
from runner.system.errors import RefusedError, require
from runner.system.text import format_bytes

READS = ()


def add_flags(parser: Parser) -> None:
    parser.add_argument("--out", type=path, metavar="DIR", required=True, help="a new or empty folder")
    add_play_flags(parser, "how many to play for its scores, or 0 for none")


def run(flags: argparse.Namespace) -> Output:
    from runner.playing.export import export
    from runner.playing.loading import why_unfaithful
    from runner.playing.scores import score

    out = flags.out
    _check_target(out)
    loaded = load_from(flags)
    if loaded.needs:
        raise RefusedError(f"Cannot export {loaded.checkpoint}: {why_unfaithful(loaded.needs)}")
    scores = None if flags.episodes == 0 else score(loaded, flags.episodes, flags.seed)

    _check_target(out)
    export(loaded, scores, out)
    step = loaded.checkpoint.record.step
    size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    value = {"path": str(out), "step": step, "bytes": size, "scores": scores and scores.as_json()}
    line = f"Exported {loaded.checkpoint}, step {step:,}, to {out} ({format_bytes(size)})."
    return Output(value, f"{scores}\n{line}" if scores else line)


def _check_target(out: Path) -> None:
    require_writable(out, f"--out {out}")
    is_used = os.path.isdir(out) and os.listdir(out)
    require(not is_used, f"--out {out} is not empty, so nothing was written. Choose a new or empty folder.")
