"""The plain command: start a run, or resume it."""

import argparse

from runner.commands.flags import Parser, add_train_flags
from runner.commands.output import Output
from runner.system.stopping import Stop

TRAINS = True


def add_flags(parser: Parser) -> None:
    add_train_flags(parser, needs_base_dir=False)


def run(flags: argparse.Namespace, stop: Stop) -> Output:
    from runner.commands.training import train

    return train(flags, stop)
