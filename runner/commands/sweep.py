"""`sweep`: many runs, here or on Slurm."""

import argparse
from typing import Any

from runner.commands import sweep_axes
from runner.commands.flags import (
    REPEATED,
    Parser,
    add_bindings_flag,
    add_device_flag,
    add_run_flags,
    path,
    whole_number,
)
from runner.commands.output import Output
from runner.system.errors import require
from runner.system.stopping import Stop

TRAINS = True

_SBATCH_OPTIONS = {
    "time": "4:00:00",
    "partition": "NAME",
    "account": "NAME",
    "qos": "NAME",
    "constraint": "FEATURES",
    "cpus-per-task": "N",
    "mem": "16G",
    "gpus": "1",
    "gres": "gpu:1",
}


def add_flags(parser: Parser) -> None:
    parser.epilog = "The same command again resumes, adds and extends runs, with the code and configs it first saw."
    add = parser.add_argument
    joined: dict[str, Any] = {"action": "extend", "default": []}
    add(
        "--gin",
        "--gin_files",
        metavar="A,B",
        type=sweep_axes.files,
        help="configs; a second --gin overrides the first",
        **REPEATED,
    )
    add("--env", metavar="A,B", type=sweep_axes.environments, help="ids, or the sets atari100k and atari57", **joined)
    add("--seed", metavar="0,1,2|0-4", type=sweep_axes.seeds, **joined)
    add("--grid", metavar="'Name.param=a,b'", help="an axis over any binding", **REPEATED)
    add("--variants", metavar="FILE", help="an axis of named variants: a line [name], then gin")
    add_bindings_flag(parser, "for all runs")
    add("--base_dir", type=path, metavar="ROOT", required=True, help="gets a folder for each run")
    add_run_flags(parser)
    add_device_flag(parser)
    add("--refreeze", action="store_true", help="use the current code and configs, not the sweep's frozen copy")
    add("--dry_run", action="store_true", help="show the plan and its disk use, and write nothing")
    add("--jobs", type=whole_number, metavar="N", help="runs at a time (default: 1 here, no limit on Slurm)")
    add("--slurm", action="store_true", help="submit the runs as an array of jobs that requeue themselves")
    for option, example in _SBATCH_OPTIONS.items():
        spellings = dict.fromkeys([f"--{option.replace('-', '_')}", f"--{option}"])
        add(*spellings, metavar=example, help="for sbatch, for each run")
    add("--sbatch", metavar="OPTION", help="any other option of sbatch, as in --sbatch=--exclude=node7", **REPEATED)


def run(flags: argparse.Namespace, stop: Stop) -> Output:
    given = {option: getattr(flags, option.replace("-", "_")) for option in _SBATCH_OPTIONS}
    options = [f"--{option}={value}" for option, value in given.items() if value is not None] + flags.sbatch
    require(flags.gin, "Nothing to sweep. Pass --gin FILE, such as configs/rainbow.gin.")
    require(flags.jobs != 0, "--jobs must be 1 or more.")
    require(flags.slurm or not options, f"{' '.join(options)}: that is for Slurm. Add --slurm, or leave it out.")
    require(not (flags.slurm and flags.max_time), "On Slurm, --max_time follows the job's limit. Give --time instead.")
    for option in flags.sbatch:
        require(option.startswith("--"), f"--sbatch {option}: write a long option, as in --sbatch=--exclude=node7.")

    from runner.commands.sweeping import sweep

    return sweep(flags, options, stop)
