"""`fork`: a new run from a checkpoint."""

import argparse

from runner.commands.flags import Parser, add_checkpoint_flags, add_train_flags
from runner.commands.output import Output
from runner.mirror import places
from runner.system.stopping import Stop

TRAINS = True


def add_flags(parser: Parser) -> None:
    add_checkpoint_flags(parser)
    parser.add_argument("--weights_only", action="store_true", help="keep only the policy layers that fit")
    add_train_flags(parser, needs_base_dir=True)


def run(flags: argparse.Namespace, stop: Stop) -> Output:
    from runner.commands.training import train
    from runner.training.fork import Fork

    # The fork may exist already, and then its parent need not.
    with places.as_folder(flags.path, may_be_empty=True) as parent:
        return train(flags, stop, Fork(parent, flags.step, flags.weights_only, flags.base_dir))
