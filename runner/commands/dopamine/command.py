"""`import`: a new run from a Dopamine checkpoint."""

import argparse
import shlex

from runner.commands.flags import Parser, add_train_flags, path, training_request
from runner.commands.output import Output
from runner.system.console import say
from runner.system.stopping import Stop

TRAINS = True


def add_flags(parser: Parser) -> None:
    parser.epilog = "It makes the run and returns. With --steps it trains on to that step."
    where = "Dopamine's run folder, or any file of one iteration, such as ckpt.199 or tf_ckpt-199"
    parser.add_argument("path", metavar="PATH", type=path, help=where)
    parser.add_argument("--weights_only", action="store_true", help="leave out the replay, optimizer and counters")
    add_train_flags(parser, needs_base_dir=True)


def run(flags: argparse.Namespace, stop: Stop) -> Output:
    from runner.commands.dopamine.importer import Import, MisfitError
    from runner.training.launch import launch

    trains = flags.steps is not None
    origin = Import(flags.path.absolute(), weights_only=flags.weights_only, trains=trains)
    try:
        with training_request(flags, has_origin=True) as request:
            output = Output.of_training(launch(request, stop, origin))
    except MisfitError as error:
        say(error.message)
        return Output(error.verdict.as_json(), exit_status=error.exit_status)
    if not (trains or flags.dry_run or flags.debug or output.exit_status):
        run = shlex.quote(str(flags.base_dir))
        say(f"To play it:  python -m runner eval {run}")
        say(f"To train on to step N:  python -m runner --base_dir {run} --steps N")
    return output
