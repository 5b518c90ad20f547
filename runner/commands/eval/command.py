"""`eval`: a saved policy's score, and a video of it; or the scores of all runs in a folder."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.commands.flags import Parser, add_play_flags, load_from, path, require_writable, whole_number
from runner.commands.output import Output
from runner.fingerprint.tasks import CUT, Task, cut_in_words, played_in
from runner.storage.finding import is_checkpoint, runs_below
from runner.storage.layout import Location
from runner.storage.ledger import orders_in
from runner.storage.saved_run import SavedRun
from runner.system.console import say
from runner.system.errors import did_you_mean, require
from runner.system.helper_process import python_path
from runner.system.text import aligned, counted, listing, printable

if TYPE_CHECKING:
    from runner.playing.loading import Loaded
    from runner.playing.scores import Scores

READS = ()

_PASSED_ON = ("step", "episodes", "seed", "env", "task", "device")


def add_flags(parser: Parser) -> None:
    add_play_flags(parser, "how many to play")
    parser.add_argument("--task", metavar="NAME", help="play only this named task, or `eval` for the usual one")
    parser.add_argument(
        "--jobs", type=whole_number, metavar="N", default=1, help="of a folder's runs, how many at once"
    )
    parser.add_argument("--video", type=path, metavar="FILE", help="record the first episode, as .mp4 or .gif")


def run(flags: argparse.Namespace) -> Output:
    require(flags.jobs, "--jobs must be 1 or more.")
    require(flags.episodes != 0, "--episodes must be 1 or more.")
    require(None in (flags.task, flags.env), "--task and --env each say what to play. Leave out one.")
    if runs := _runs_in(flags.path):
        require(
            not flags.video,
            f"--video films one run, and {flags.path} is a folder of runs. Name one, such as {runs[0]}.",
        )
        return _score_all(runs, flags)
    return _score_one(flags)


def _score_one(flags: argparse.Namespace) -> Output:
    from runner.playing.scores import scores_on

    if flags.video:
        _check_target(flags.video)
    replaces = flags.video and os.path.lexists(flags.video)
    loaded = load_from(flags)
    sources = _sources(loaded, flags)
    results = _filmed(loaded, sources, flags) if flags.video else scores_on(loaded, sources, flags.episodes, flags.seed)
    scores, *others = results

    checkpoint = loaded.checkpoint
    value = _as_json(scores) | {
        "tasks": {each.played.arena.source: _as_json(each) for each in others},
        "step": checkpoint.record.step,
        "path": str(checkpoint),
        "differences": [each.as_json() for each in loaded.changes],
        "video": flags.video and str(flags.video),
    }
    lines = [f"{checkpoint}, step {checkpoint.record.step:,}", *map(str, results)]
    if flags.video:
        if replaces:
            say(f"Replaced {flags.video}.")
        lines.append(f"{flags.video} shows the first episode, with a return of {scores.episodes[0].score:,g}.")
    return Output(value, "\n".join(lines))


def _sources(loaded: "Loaded", flags: argparse.Namespace) -> list[str]:
    known = list(loaded.experiment.evaluations)
    if flags.task is None:
        return known if flags.env is None else ["eval"]
    hint = did_you_mean(flags.task, known)
    require(flags.task in known, f"--task {flags.task}: the run has no such task.{hint} It has: {listing(known, 40)}.")
    return [flags.task]


def _as_json(scores: "Scores") -> dict[str, Any]:
    arena = scores.played.arena
    return scores.as_json() | {"source": arena.source, **arena.task.as_json(), "protocol": arena.family.protocol}


def _check_target(video: Path) -> None:
    from runner.commands.eval.video import SUFFIXES

    require(video.suffix.lower() in SUFFIXES, f"--video {video}: the name must end in {' or '.join(SUFFIXES)}.")
    require(not os.path.isdir(video), f"--video {video} is a folder. Name a file.")
    require_writable(video.parent, f"--video {video}")


def _filmed(loaded: "Loaded", sources: list[str], flags: argparse.Namespace) -> "list[Scores]":
    from runner.commands.eval.charts import with_action_names
    from runner.commands.eval.video import Recorder
    from runner.fingerprint.tasks import task_of
    from runner.playing.scores import scores_on

    facts, step = loaded.fingerprint.values, loaded.checkpoint.record.step
    env_id = task_of(sources[0], facts, ()).id
    title = f"{env_id}, played by {facts['agent']}"
    subtitle = f"after {step:,} steps of training"
    if loaded.selection_score is not None:
        subtitle += ", selected as best"
    spec = with_action_names(loaded.experiment.envs.spec, env_id)
    with contextlib.closing(Recorder(flags.video.absolute(), spec, title, subtitle)) as recorder:
        results = scores_on(loaded, sources, flags.episodes, flags.seed, recorder.add)
        recorder.finish(results[0].episodes[0])
    return results


def _runs_in(folder: Location) -> list[SavedRun]:
    """Those below it, started or not. There are none if it is a run or a checkpoint itself."""
    if not folder.path.is_dir() or is_checkpoint(folder.path) or SavedRun(folder).entries():
        return []
    runs = list(runs_below(folder, orders_in))
    return [] if any(run.path == folder.path for run in runs) else runs


def _score_all(runs: list[SavedRun], flags: argparse.Namespace) -> Output:
    """Each run gets a process, since gin and the frameworks are configured once in each."""
    arguments = [f"--{name}={value}" for name in _PASSED_ON if (value := getattr(flags, name)) is not None]
    arguments += [f"--gin_bindings={each}" for each in flags.gin_bindings] + ["--allow_imports"] * flags.allow_imports
    with ThreadPoolExecutor(flags.jobs) as pool:
        scores = pool.map(lambda run: {"run": str(run)} | _score_in_process(run, arguments), runs)
        values: list[dict[str, Any]] = list(scores)

    header = ("run", "step", "played in", "episodes", "return", "std", "note")
    table = aligned([header, *(row for value in values for row in _rows(value))], numbers=(1, 3, 4, 5))
    scored = sum("error" not in value for value in values)
    text = f"{table}\nScored {scored:,} of {counted(len(runs), 'run')}, with seed {flags.seed}."
    return Output(values, text, max(value["exit_status"] for value in values))


def _score_in_process(run: SavedRun, arguments: list[str]) -> dict[str, Any]:
    """What `eval --json` prints for this run, and its exit status."""
    if not os.path.lexists(run.path):
        return {"error": "It has not started yet.", "exit_status": 0}
    # A mirror is opened again by its URL.
    command = [sys.executable, "-m", "runner", "eval", "--json", *arguments, "--", str(run)]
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
