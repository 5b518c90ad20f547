"""`prune`: frees the replay of finished runs."""

import argparse
import os
from typing import NamedTuple

from runner.commands.cluster.survey import Status, statuses
from runner.commands.flags import Parser, path
from runner.commands.output import Output
from runner.storage.layout import Location
from runner.storage.run_folder import RunFolder
from runner.system import disk
from runner.system.errors import BusyError, RunnerError
from runner.system.text import aligned, counted, format_bytes


class _Pruned(NamedTuple):
    path: str
    bytes: int = 0
    why_not: str = ""
    exit_status: int = 0


def add_flags(parser: Parser) -> None:
    parser.epilog = "A pruned run keeps its policies and logs, but cannot be trained further. That cannot be undone."
    parser.add_argument("folders", metavar="DIR", nargs="+", type=path, help="a run, or a folder above runs")
    parser.add_argument("--dry_run", action="store_true", help="show what would be freed, and delete nothing")


def run(flags: argparse.Namespace) -> Output:
    results = [_prune(each, flags.dry_run) for each in statuses(list(map(Location, flags.folders)))]
    freed = [each.bytes for each in results if not each.why_not]
    rows = [(each.path, "-" if each.why_not else format_bytes(each.bytes), each.why_not) for each in results]
    total = f"{'Would free' if flags.dry_run else 'Freed'} {format_bytes(sum(freed))} in {counted(len(freed), 'run')}."
    value = [{"path": each.path, "bytes": each.bytes, "why_not": each.why_not} for each in results]
    text = f"{aligned(rows, numbers=[1])}\n{total}".lstrip("\n")
    return Output(value, text, max((each.exit_status for each in results), default=0))


def _prune(status: Status, dry_run: bool) -> _Pruned:
    run = status.run
    if status.state != "finished":
        return _Pruned(str(run), why_not=f"kept: {status.state}")
    try:
        with disk.writing(run.path):
            # A file that checkpoints share counts once.
            spare = sum({found.st_ino: found.st_size for found in map(os.lstat, run.spare_files())}.values())
        if status.pruned and not spare:
            return _Pruned(str(run), why_not="pruned already")
        if not dry_run:
            with RunFolder(run.location) as folder:
                folder.prune()
    except RunnerError as error:
        exit_status = 0 if isinstance(error, BusyError) else error.exit_status
        return _Pruned(str(run), why_not=f"kept: {error.message.splitlines()[0]}", exit_status=exit_status)
    return _Pruned(str(run), spare)
