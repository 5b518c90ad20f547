"""`eval` on a folder of runs. Each gets a process, since gin and the frameworks are configured once in each."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from runner.commands.cluster.status import Survey
from runner.commands.output import Output
from runner.fingerprint.tasks import CUT, Task, played_in
from runner.storage.checkpoint import catalog, locate
from runner.storage.find_runs import runs_below
from runner.system.console import say
from runner.system.helper_process import python_path
from runner.system.text import aligned, counted, printable, with_aliases
from runner.training.logged_scores import cut_in_words

_PASSED_ON = ("step", "episodes", "seed", "env", "task", "device")


def runs_in(folder: Path) -> list[Path]:
    """Those below it, started or not. There are none if it is a run or a checkpoint itself."""
    if not folder.is_dir() or locate.is_checkpoint(folder) or catalog.entries(folder):
        return []
    runs = list(runs_below(folder, Survey().orders_in))
    return [] if folder in runs else runs


def score_all(runs: list[Path], flags: argparse.Namespace) -> Output:
    arguments = [f"--{name}={value}" for name in _PASSED_ON if (value := getattr(flags, name)) is not None]
    arguments += [f"--gin_bindings={each}" for each in flags.gin_bindings] + ["--allow_imports"] * flags.allow_imports
    with ThreadPoolExecutor(flags.jobs) as pool:
        values: list[dict[str, Any]] = list(pool.map(lambda run: {"run": str(run)} | _score(run, arguments), runs))

    header = ("run", "step", "played in", "episodes", "return", "std", "note")
    table = aligned([header, *(row for value in values for row in _rows(value))], numbers=(1, 3, 4, 5))
    scored = sum("error" not in value for value in values)
    text = f"{table}\nScored {scored:,} of {counted(len(runs), 'run')}, with seed {flags.seed}."
    return Output(values, text, max(value["exit_status"] for value in values))


def _score(run: Path, arguments: list[str]) -> dict[str, Any]:
    """What `eval --json` prints for this run, and its exit status."""
    if not os.path.lexists(run):
        return {"error": "It has not started yet.", "exit_status": 0}
    # A mirror is opened again by its URL.
    command = [sys.executable, "-m", "runner", "eval", "--json", *arguments, "--", with_aliases(str(run))]
    done = subprocess.run(
        command, env=os.environ | python_path(), stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    status = done.returncode if done.returncode >= 0 else 1
    try:
        value = json.loads(done.stdout)
    except ValueError:
        how = f"signal {-done.returncode}" if done.returncode < 0 else f"status {status}"
        value, status = {"error": f"Its process ended with {how}, and gave no score."}, status or 1
    # Said at once, so that a Ctrl-C loses none of the scores so far.
    outcome = "no score" if "error" in value else f"return {value['mean']:,.2f}, {_played_in(value)}"
    say(done.stderr + printable(f"{run}: {outcome}."))
    return {**value, "exit_status": status}


def _played_in(score: dict[str, Any]) -> str:
    return played_in(score["source"], Task(score["task"], score["kwargs"], score["wrappers"]))


def _rows(value: dict[str, Any]) -> list[tuple[object, ...]]:
    if "error" in value:
        return [(value["run"], *"-----", value["error"].partition("\n")[0])]
    notes = ["selected as best"] * value["selected"] + ["trained under other conditions"] * bool(value["differences"])
    return [
        (
            value["run"],
            f"{value['step']:,}",
            _played_in(each),
            f"{len(each['returns']):,}",
            f"{each['mean']:,.2f}",
            f"{each['std']:,.2f}",
            "; ".join([cut_in_words(each[CUT])] * bool(each[CUT]) + notes),
        )
        for each in (value, *value["tasks"].values())
    ]
