"""`fork`: a new run from a checkpoint."""

import argparse

from runner.commands.flags import Parser, add_checkpoint_flags, add_train_flags, training_request
from runner.commands.output import Output
from runner.system.stopping import Stop

TRAINS = True


def add_flags(parser: Parser) -> None:
    add_checkpoint_flags(parser)
    parser.add_argument("--weights_only", action="store_true", help="keep only the policy layers that fit")
    add_train_flags(parser, needs_base_dir=True)


def run(flags: argparse.Namespace, stop: Stop) -> Output:
    from runner.mirror import view
    from runner.training.fork import Fork
    from runner.training.launch import launch

    # The fork may exist already, and then its parent need not.
    with view.opened(flags.path, may_be_empty=True) as parent:
        origin = Fork(parent, flags.step, flags.weights_only, flags.base_dir)
        with training_request(flags, has_origin=True) as request:
            return Output.of_training(launch(request, stop, origin))
