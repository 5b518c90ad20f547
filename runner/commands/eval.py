"""`eval`: a saved policy's score, and a video of it; or the scores of all runs in a folder."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.commands import eval_many
from runner.commands.flags import Parser, path, whole_number
from runner.commands.output import Output
from runner.commands.playing import add_play_flags, load_from, require_writable
from runner.system.console import say
from runner.system.errors import did_you_mean, require
from runner.system.text import listing

if TYPE_CHECKING:
    from runner.playing.loading import Loaded
    from runner.playing.scores import Scores

READS = ()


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
    if runs := eval_many.runs_in(flags.path):
        require(
            not flags.video,
            f"--video films one run, and {flags.path} is a folder of runs. Name one, such as {runs[0]}.",
        )
        return eval_many.score_all(runs, flags)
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
        "path": str(checkpoint.path),
        "differences": [each.as_json() for each in loaded.changes],
        "video": flags.video and str(flags.video),
    }
    lines = [f"{checkpoint.path}, step {checkpoint.record.step:,}", *map(str, results)]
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
    from runner.commands.video.encoder import SUFFIXES

    require(video.suffix.lower() in SUFFIXES, f"--video {video}: the name must end in {' or '.join(SUFFIXES)}.")
    require(not os.path.isdir(video), f"--video {video} is a folder. Name a file.")
    require_writable(video.parent, f"--video {video}")


def _filmed(loaded: "Loaded", sources: list[str], flags: argparse.Namespace) -> "list[Scores]":
    from runner.commands.video.action_chart import with_action_names
    from runner.commands.video.recorder import Recorder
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
