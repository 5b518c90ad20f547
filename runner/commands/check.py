"""`check`: whether a user's agent and environment resume exactly."""

import argparse

from runner.commands.flags import Parser, add_config_flags, add_device_flag, shorthands, whole_number
from runner.commands.output import Output
from runner.system.errors import RunnerError, require


def add_flags(parser: Parser) -> None:
    add_config_flags(parser)
    length = "train this long and stop halfway (default: some way into learning, for 20 s at most)"
    parser.add_argument("--steps", type=whole_number, metavar="N", help=length)
    add_device_flag(parser)


def run(flags: argparse.Namespace) -> Output:
    from runner.commands.resume_check.check import check
    from runner.training.request import Request

    require(flags.gin, "Nothing to check. Pass --gin FILE.")
    require(
        flags.steps is None or flags.steps > 2, "--steps must be 3 or more, to leave steps on both sides of a stop."
    )
    config = Request(flags.gin, flags.gin_bindings, shorthands(flags)).given_config()
    result = check(config, flags.device, flags.steps)
    value = result._asdict() | ({} if result.passed else {"error": result.message})
    return Output(value, result.message, exit_status=0 if result.passed else RunnerError.exit_status)
