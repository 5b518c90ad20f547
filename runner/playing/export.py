"""Writes a policy alone: as a checkpoint, which every command can open, and for TensorFlow also as a SavedModel."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from runner.config import parts
from runner.config.reading import read_config
from runner.config.values import Config
from runner.fingerprint.usage import USAGE
from runner.playing import standalone
from runner.playing.anonymize import anonymous
from runner.playing.loading import Loaded
from runner.playing.scores import Scores
from runner.storage.checkpoint.files import SavedPolicy, write_checkpoint
from runner.storage.checkpoint.manifest import Record
from runner.storage.run_folder import CONFIG
from runner.system import disk, nest
from runner.system.errors import DiskError
from runner.training.agent_state import weights_of
from runner.training.experiment import Experiment

DESCRIPTION = "policy.json"


def export(loaded: Loaded, scores: Scores | None, out: Path) -> None:
    """`out` must be new or empty, and is left empty by a failure."""
    experiment = loaded.experiment
    graph = None
    if experiment.backend.name == "tensorflow":
        from runner.playing.saved_model import PolicyGraph

        graph = PolicyGraph(experiment.agent.policy, experiment.envs.spec)
    # The config and the conditions are those under which it was scored here.
    values, customized, harmless, _ = loaded.fingerprint
    config, private = _without_callbacks(experiment)
    values = {key: value for key, value in values.items() if not private(key)}
    here = {"config": config.text(), "fingerprint": values, "harmless": [key for key in harmless if not private(key)]}
    here["customized"] = [key for key in customized if not private(key)]
    record = anonymous(dataclasses.replace(loaded.checkpoint.record, **here))  # type: ignore[arg-type]
    record.bookkeeping[standalone.KEY] = standalone.describe(experiment, read_config((), stored=record.config))
    description = _describe(loaded, record, _inputs_of_graph(graph) if graph else _inputs_of_policy(experiment)) | {
        "scores": scores and scores.as_json()
    }
    try:
        out.mkdir(parents=True, exist_ok=True)
        if graph:
            graph.save(out)
        disk.write_file(out / CONFIG, [record.config.encode()])
        disk.write_file(out / DESCRIPTION, [json.dumps(description, indent=2).encode(), b"\n"])
        # Its manifest comes last, so an export that has one is whole.
        found = experiment.policy_state.arrays()
        policy = SavedPolicy(weights_of(experiment.agent.policy), dict(loaded.statistics), found)
        write_checkpoint(out, record, policy.arrays(), None, None)
    except BaseException as error:
        for path in out.glob("*"):
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                path.unlink()
        if isinstance(error, OSError):
            raise DiskError(f"Cannot write to {out}: {error}. Check the disk's space and permissions.") from None
        raise


def _without_callbacks(experiment: Experiment) -> tuple[Config, Callable[[str], bool]]:
    """They and the run's name belong to its owner. Returns the config, and a test for the keys that were left out."""
    config, callbacks = experiment.config, parts.callbacks(experiment.config, experiment.uses)

    def is_private(key: str) -> bool:
        if key in USAGE.overlooked:
            return True
        key = key.removeprefix("config.")
        return callbacks.has(key) or key == "Run.name"

    bindings = {key: each for key, each in config.bindings.items() if not is_private(key)}
    needed = {*experiment.family.modules, *parts.modules_of(Config({}, bindings))}
    imports = {module: origin for module, origin in config.imports.items() if module not in callbacks.modules - needed}
    return Config(imports, bindings), is_private


def _inputs_of_graph(graph: Any) -> dict[str, Any]:
    return {name: {"dtype": each.dtype.name, "shape": list(each.shape)} for name, each in graph.inputs().items()}


def _inputs_of_policy(experiment: Experiment) -> dict[str, Any]:
    """Without a graph around the policy, its caller has to bring the observation into these forms."""
    spec = experiment.envs.spec
    leaves = nest.leaves(spec.observation, "observation") | {"mask": spec.mask}
    inputs: dict[str, Any] = {
        name: {"dtype": leaf.dtype, "shape": [None, *leaf.shape]} for name, leaf in leaves.items()
    }
    for name, (_, _, axes, start) in spec.layouts.items():
        if axes:
            inputs[name]["transpose"] = axes
        if np.any(start):
            inputs[name]["subtract"] = np.asarray(start).tolist()
    return inputs


def _describe(loaded: Loaded, record: Record, inputs: dict[str, Any]) -> dict[str, Any]:
    """All that someone needs in order to run the policy without this project."""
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
        "backend": loaded.experiment.backend.name,
        "step": record.step,
        "selected": loaded.selection_score is not None,
        "environment": facts["env.id"],
        "protocol": family.protocol,
        "preprocessing": preprocessing,
        "inputs": inputs,
        "actions": actions,
        "packages": below("packages."),
    }
