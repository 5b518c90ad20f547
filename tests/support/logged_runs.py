"""Run folders with a real manifest and a log of chosen numbers, for reports whose right answers are known."""

import dataclasses
import json

from runner.commands.main import parse, paths_opened
from runner.storage.layout import MANIFEST, Location
from runner.storage.manifest import Manifest, read_manifest
from runner.storage.saved_run import SavedRun
from runner.storage.store import next_path
from tests.support.harness import PROJECT

_ATARI = read_manifest(Location(PROJECT / "tests/fixtures/format1/checkpoints/step-0000000130")).record


def output_of(*arguments):
    """Runs a command in this process."""
    command, flags = parse(list(map(str, arguments)))
    with paths_opened(command, flags):
        return command.run(flags)


def write_run(folder, returns, *, task="Pong", seed=0, every=1000, keys=(), kind="step", history=()):
    """`returns` are those of the evaluations, and `keys` go into the fingerprint as customized."""
    steps = every * len(returns)
    fingerprint = _ATARI.fingerprint | {"agent": "DQN", "env.id": task, "seed": seed, "env.sticky_actions": True}
    fingerprint |= {"config.Run.steps": steps, "config.Evaluation.every": every, "config.Environment.count": 1}
    record = dataclasses.replace(
        _ATARI,
        step=steps,
        fingerprint=fingerprint | dict(keys),
        customized=[key for key in dict(keys) if key.startswith("config.")],
        bookkeeping={},
        history=[*_ATARI.history, *history],
    )
    checkpoint = next_path(SavedRun(folder), kind, steps)
    checkpoint.mkdir(parents=True)
    (checkpoint / MANIFEST).write_bytes(Manifest(record, "", {}).encode())
    lines = [{"step": every * (index + 1), "kind": "eval", "return": each} for index, each in enumerate(returns)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def write_task_run(folder, lines, *, keys=(), **options):
    """A run of 2,000 steps on Maze-v0, which is not an Atari game. `lines` are its whole log."""
    write_run(folder, [0, 0], task="Maze-v0", keys=keys, **options)
    manifest = next(folder.glob(f"checkpoints/*/{MANIFEST}"))
    record = read_manifest(Location(manifest.parent)).record
    del record.fingerprint["env.rom"]
    manifest.write_bytes(Manifest(record, "", {}).encode())
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder
