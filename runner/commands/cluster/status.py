"""`status`: the state and progress of the runs below some folders."""

import argparse

from runner.commands.cluster.survey import as_json, status_table, statuses
from runner.commands.flags import Parser, path_or_url
from runner.commands.output import Output
from runner.mirror.view import END_OF_LOG

READS = (END_OF_LOG,)


def add_flags(parser: Parser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", type=path_or_url, help="a run, or a folder above runs")


def run(flags: argparse.Namespace) -> Output:
    found = statuses(flags.folders)
    text = status_table(found) if found else f"There are no runs in {', '.join(map(str, flags.folders))}."
    return Output([as_json(each) for each in found], text)
