"""Run folders with a real manifest and a log of chosen numbers, for reports whose right answers are known."""

import dataclasses
import json

from runner.storage.checkpoint import catalog
from runner.storage.checkpoint.manifest import MANIFEST, Manifest, read_manifest
from tests.support.harness import PROJECT

_ATARI = read_manifest(PROJECT / "tests/fixtures/format1/checkpoints/step-0000000130").record


def write_run(folder, returns, *, task="Pong", seed=0, every=1000, keys=(), kind="step"):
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
    )
    checkpoint = catalog.next_path(folder, kind, steps)
    checkpoint.mkdir(parents=True)
    (checkpoint / MANIFEST).write_bytes(Manifest(record, "", {}).encode())
    lines = [{"step": every * (index + 1), "kind": "eval", "return": each} for index, each in enumerate(returns)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder
