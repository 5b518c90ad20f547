"""`status`: how the runs below some folders stand."""

import argparse

from runner.cli.flags import Parser, path
from runner.cli.output import Output
from runner.cluster import survey, table


def add_flags(parser: Parser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", type=path, help="a run, or a folder above runs")


def run(flags: argparse.Namespace) -> Output:
    statuses = survey.statuses(flags.folders)
    text = table.status_table(statuses) if statuses else f"There are no runs in {', '.join(map(str, flags.folders))}."
    return Output([table.as_json(each) for each in statuses], text)
