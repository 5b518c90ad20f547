"""Writes a policy alone. The folder is both a SavedModel and a checkpoint, so every command can open it."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import tensorflow as tf

from runner.storage.checkpoint.files import with_statistics, write_checkpoint
from runner.storage.checkpoint.manifest import Record
from runner.storage.run_folder import CONFIG
from runner.system import disk
from runner.system.errors import DiskError
from runner.tools.playing.anonymize import anonymous
from runner.tools.playing.loading import Loaded
from runner.tools.playing.saved_model import PolicyGraph
from runner.tools.playing.scores import Scores

DESCRIPTION = "policy.json"


def export(loaded: Loaded, scores: Scores | None, out: Path) -> None:
    """`out` must be new or empty, and is left empty by a failure."""
    experiment = loaded.experiment
    graph = PolicyGraph(experiment.agent.policy, experiment.envs.spec)
    # The config and the conditions are those under which it was scored here.
    values, customized, harmless = loaded.fingerprint
    here = {"config": experiment.config.text(), "fingerprint": values, "customized": customized, "harmless": harmless}
    record = anonymous(dataclasses.replace(loaded.checkpoint.record, **here))  # type: ignore[arg-type]
    description = _describe(loaded, record, graph) | {"scores": scores and scores.as_json()}
    try:
        out.mkdir(parents=True, exist_ok=True)
        tf.saved_model.save(graph, str(out.resolve()), signatures=graph.serving_signature())
        disk.write_file(out / CONFIG, [record.config.encode()])
        disk.write_file(out / DESCRIPTION, [json.dumps(description, indent=2).encode(), b"\n"])
        # Its manifest comes last, so an export that has one is whole.
        write_checkpoint(out, record, with_statistics(experiment.agent.policy.variables, loaded.statistics), None, None)
    except BaseException as error:
        for path in out.glob("*"):
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                path.unlink()
        if isinstance(error, OSError | tf.errors.OpError):
            raise DiskError(f"Cannot write to {out}: {error}. Check the disk's space and permissions.") from None
        raise


def _describe(loaded: Loaded, record: Record, graph: PolicyGraph) -> dict[str, Any]:
    """All that someone needs in order to run the SavedModel without this project."""
    family, spec, facts = loaded.experiment.family, loaded.experiment.envs.spec, record.fingerprint

    def below(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): value for key, value in facts.items() if key.startswith(prefix)}

    preprocessing: dict[str, Any] = {"frame_stack": family.frame_stack, "wrappers": facts.get("env.wrappers", [])}
    if loaded.statistics:
        preprocessing["statistics"] = {name: array.tolist() for name, array in loaded.statistics.items()}
    if atari := below("config.Atari."):
        fixed = {"grayscale": True, "maxpool": atari["frame_skip"] > 1, "sticky_actions": facts["env.sticky_actions"]}
        preprocessing["atari"] = atari | fixed
    # JSON has no infinity, so an open bound is null.
    described = {name: value for name, value in dataclasses.asdict(spec.actions).items() if value}
    actions = json.loads(json.dumps(described), parse_constant=lambda _: None)
    return {
        "agent": facts["agent"],
        "step": record.step,
        "selected": loaded.selection_score is not None,
        "environment": facts["env.id"],
        "protocol": family.protocol,
        "preprocessing": preprocessing,
        "inputs": {
            name: {"dtype": each.dtype.name, "shape": list(each.shape)} for name, each in graph.inputs().items()
        },
        "actions": actions,
        "packages": below("packages."),
    }
