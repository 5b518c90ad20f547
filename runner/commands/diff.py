"""`diff`: two checkpoints, or one against this machine."""

import argparse

from runner.commands.flags import Parser, add_build_flags, add_checkpoint_flags, add_strict_flag, path_or_url
from runner.commands.output import Output
from runner.fingerprint import messages, provenance
from runner.fingerprint.verdict import Fingerprint, judge
from runner.storage.checkpoint import Checkpoint
from runner.storage.finding import open_checkpoint
from runner.storage.layout import CODE
from runner.storage.saved_run import SavedRun
from runner.system import spared_files
from runner.system.errors import RefusedError

READS = (CODE,)


def add_flags(parser: Parser) -> None:
    add_checkpoint_flags(parser)
    parser.add_argument("other", metavar="PATH", nargs="?", type=path_or_url, help="default: this machine")
    add_strict_flag(parser)
    add_build_flags(parser)


def run(flags: argparse.Namespace) -> Output:
    saved = open_checkpoint(flags.path, flags.step)
    other_run = None
    if flags.other:
        other = open_checkpoint(flags.other, None)
        current, sides, other_run = Fingerprint.of(other.record), ("first", "second"), SavedRun.around(other)
        pair = zip(sides, (saved, other), strict=True)
        lines = [f"{side}: {each}, digest {each.manifest.digest[:16]}" for side, each in pair]
    else:
        current, sides, lines = _fingerprint_here(saved, flags), ("saved", "here"), [f"saved: {saved}"]

    verdict = judge(Fingerprint.of(saved.record), current, strict=flags.strict)
    for severity in ("fatal", "meaning", "numerics", "harmless"):
        if differences := verdict.of_class(severity):
            lines += [severity, messages.table(differences, sides=sides)]
    lines += provenance.edited_lines(SavedRun.around(saved), verdict.differences, other_run)
    value = verdict.as_json()
    lines.append(f"verdict: {value['verdict']}{'' if verdict.differences else ', with no differences'}")
    return Output(value, "\n".join(lines), RefusedError.exit_status if verdict.obstacles else 0)


def _fingerprint_here(saved: Checkpoint, flags: argparse.Namespace) -> Fingerprint:
    # Only this needs the emulators and the agent's framework.
    from runner.fingerprint.taking import with_usage_of
    from runner.training.experiment import Experiment
    from runner.training.request import Request

    config = Request(allow_imports=flags.allow_imports).config_from(saved)
    with spared_files.until_kept():
        return with_usage_of(saved.record, Experiment(config, flags.device).take_fingerprint())
