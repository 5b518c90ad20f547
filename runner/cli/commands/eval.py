"""`eval`: a saved policy's score, and a video of it."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from runner.cli.flags import Parser, path
from runner.cli.output import Output
from runner.cli.playing import add_play_flags, load_from, require_writable
from runner.system.console import say
from runner.system.errors import require

if TYPE_CHECKING:
    from runner.tools.playing.loading import Loaded
    from runner.tools.playing.scores import Scores

READS = ()


def add_flags(parser: Parser) -> None:
    add_play_flags(parser, "how many to play")
    parser.add_argument("--video", type=path, metavar="FILE", help="record the first episode, as .mp4 or .gif")


def run(flags: argparse.Namespace) -> Output:
    from runner.tools.playing.scores import score

    require(flags.episodes != 0, "--episodes must be 1 or more.")
    if flags.video:
        _check_target(flags.video)
    replaces = flags.video and os.path.lexists(flags.video)
    loaded = load_from(flags)
    scores = _filmed(loaded, flags) if flags.video else score(loaded, flags.episodes, flags.seed)

    checkpoint = loaded.checkpoint
    value = scores.as_json() | {
        "step": checkpoint.record.step,
        "path": str(checkpoint.path),
        "protocol": loaded.evaluated_in.protocol,
        "differences": [each.as_json() for each in loaded.changes],
        "video": flags.video and str(flags.video),
    }
    lines = [f"{checkpoint.path}, step {checkpoint.record.step:,}", str(scores)]
    if flags.video:
        if replaces:
            say(f"Replaced {flags.video}.")
        lines.append(f"{flags.video} shows the first episode, with a return of {scores.episodes[0].score:,g}.")
    return Output(value, "\n".join(lines))


def _check_target(video: Path) -> None:
    from runner.tools.video.encoder import SUFFIXES

    require(video.suffix.lower() in SUFFIXES, f"--video {video}: the name must end in {' or '.join(SUFFIXES)}.")
    require(not os.path.isdir(video), f"--video {video} is a folder. Name a file.")
    require_writable(video.parent, f"--video {video}")


def _filmed(loaded: "Loaded", flags: argparse.Namespace) -> "Scores":
    from runner.tools.playing.scores import score
    from runner.tools.video.action_chart import with_action_names
    from runner.tools.video.recorder import Recorder

    facts, step = loaded.fingerprint.values, loaded.checkpoint.record.step
    env_id = loaded.evaluated_in.facts["id"]
    title = f"{env_id}, played by {facts['agent']}"
    subtitle = f"after {step:,} steps of training"
    if loaded.selection_score is not None:
        subtitle += ", selected as best"
    spec = with_action_names(loaded.experiment.envs.spec, env_id)
    with contextlib.closing(Recorder(flags.video.absolute(), spec, title, subtitle)) as recorder:
        scores = score(loaded, flags.episodes, flags.seed, recorder.add)
        recorder.finish(scores.episodes[0])
    return scores
