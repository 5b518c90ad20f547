"""The plain command: start a run, or resume it."""

import argparse

from runner.commands.flags import Parser, add_train_flags, training_request
from runner.commands.output import Output
from runner.system.stopping import Stop

TRAINS = True


def add_flags(parser: Parser) -> None:
    add_train_flags(parser, needs_base_dir=False)


def run(flags: argparse.Namespace, stop: Stop) -> Output:
    from runner.training.initial_state import Origin
    from runner.training.launch import launch

    with training_request(flags, has_origin=False) as request:
        return Output.of_training(launch(request, stop, Origin()))
