"""Writes a policy alone: as a checkpoint, which every command can open, and for TensorFlow also as a SavedModel."""

import contextlib
import dataclasses
import getpass
import json
import re
import shutil
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from runner.config import parts, registry
from runner.config.binding import split_key
from runner.config.reading import read_config
from runner.config.values import Binding, Config, Macro, flags_for_secrets, parts_of
from runner.fingerprint.usage import USAGE
from runner.playing.loading import REGISTERED_KWARGS, STANDALONE, Loaded, spec_as_json
from runner.playing.scores import Scores
from runner.storage.checkpoint import SavedPolicy, write_checkpoint
from runner.storage.layout import CONFIG
from runner.storage.record import Record
from runner.system import disk, nest
from runner.system.console import say
from runner.system.errors import DiskError
from runner.system.secrets import HIDDEN
from runner.training.agent import weights_of
from runner.training.experiment import Experiment

_DESCRIPTION = "policy.json"
_NOT_OF_THE_AGENT = ("Environment", "Atari", "Evaluation")

_NOT_EXPORTED = (
    "host",
    "cores",
    "cpu",
    "numerics.",
    "data.",
    "state.agent",
    "state.parts",
    "state.envs",
    REGISTERED_KWARGS,
)
# A path that is the whole text may hold spaces.
_FOLDERS = re.compile(r"^(~\w*)?/.*/(?=.)|(?<![\w.:/])(~\w*)?/([^\s/]+/)+|(?<=://)/([^\s/]+/)+")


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
    record.bookkeeping[STANDALONE] = _standalone_part(experiment, read_config((), stored=record.config))
    description = _describe(loaded, record, _inputs_of_graph(graph) if graph else _inputs_of_policy(experiment)) | {
        "scores": scores and scores.as_json()
    }
    try:
        out.mkdir(parents=True, exist_ok=True)
        if graph:
            graph.save(out)
        disk.write_file(out / CONFIG, [record.config.encode()])
        disk.write_file(out / _DESCRIPTION, [json.dumps(description, indent=2).encode(), b"\n"])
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


def anonymous(record: Record) -> Record:
    """Without its secrets, and what tells where and by whom it was trained.

    In the config, absolute paths lose their folders, and the names of hosts and of the user are replaced.
    """
    hosts = [socket.gethostname(), record.fingerprint.get("host"), *(event.get("host") for event in record.history)]
    names = {name for host in hosts if host for name in (host, host.partition(".")[0])}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    longest_first = sorted(names, key=len, reverse=True)
    any_name = re.compile(rf"(?<![^\W_])({'|'.join(map(re.escape, longest_first))})(?![^\W_])")

    def clean(value: Any) -> Any:
        if isinstance(value, dict):  # Its keys name parameters.
            return {key: clean(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(clean, value))
        return any_name.sub("anonymous", _FOLDERS.sub("", value)) if isinstance(value, str) else value

    config = read_config((), stored=record.config).without_secrets()
    if flags := flags_for_secrets(config):
        say(f"The export holds no secret. To `eval` it, fill in each {HIDDEN} and add:  {flags}")
    bindings = {
        key: Binding(clean(each.value), each.origin) if _is_free_text(key) else each
        for key, each in config.bindings.items()
    }
    if changed := [key for key in bindings if bindings[key] != config.bindings[key]]:
        say(
            f"Paths and names were taken out of {', '.join(changed)}. "
            "To `eval` the export, give the values again with --gin_bindings."
        )
    # A default or a %CONSTANT comes from the user's code, which may have read it from anywhere.
    written = {
        f"config.{key}"
        for key, each in config.bindings.items()
        if not any(isinstance(part, Macro) for part in parts_of(each.value))
    }
    fingerprint = {
        key: clean(value) if _may_hold_names(key) else value
        for key, value in record.fingerprint.items()
        if not key.startswith(_NOT_EXPORTED) and (not _may_hold_names(key) or key in written)
    }
    return dataclasses.replace(
        record,
        config=Config(config.imports, bindings).text(),
        fingerprint=fingerprint,
        history=[],
        bookkeeping={key: value for key, value in record.bookkeeping.items() if key in ("score", "has_success")},
    )


def _is_free_text(key: str) -> bool:
    """Our other parameters take fixed words, which must stay even if a host is named like one."""
    _, name, parameter = split_key(key)
    return parameter == "kwargs" or not any(each.is_own for each in registry.matching(name))


def _may_hold_names(key: str) -> bool:
    return key.startswith("config.") and _is_free_text(key.removeprefix("config."))


def _standalone_part(experiment: Experiment, config: Config) -> dict[str, Any]:
    """What rebuilds the policy without its environment. `config` is the experiment's, as it is exported."""
    spec = dataclasses.replace(experiment.envs.spec, envs=experiment.environment.count)
    return {"config": _agent_config(experiment, config).text(), "spec": spec_as_json(spec)}


def _agent_config(experiment: Experiment, config: Config) -> Config:
    of_agent = experiment.agent_uses | parts.named_by(config, ["Run.agent"])
    of_environment = parts.Part(config, lambda key: split_key(key)[1] in _NOT_OF_THE_AGENT, of_agent)
    called_by_environment = {use.name for use in experiment.uses} - {use.name for use in of_agent} - {"Run"}
    bindings = {
        key: each
        for key, each in config.bindings.items()
        if not (of_environment.has(key) or split_key(key)[1] in called_by_environment or key == "Run.stop_at_return")
    }
    needed = {module for module in parts.modules_of(Config({}, bindings)) if module.partition(".")[0] != "runner"}

    def holds(module: str, inner: set[str]) -> bool:
        return any(f"{each}.".startswith(f"{module}.") for each in inner)

    imports = {module: origin for module, origin in config.imports.items() if holds(module, needed)}
    has_constants = any(isinstance(part, Macro) for each in bindings.values() for part in parts_of(each.value))
    if has_constants or not all(any(holds(module, {each}) for module in imports) for each in needed):
        # It is not known which import brings the rest, so only those of the environment are left out.
        theirs = {*experiment.family.modules, *of_environment.modules}
        imports = {
            module: origin
            for module, origin in config.imports.items()
            if module in imports or has_constants or not holds(module, theirs)
        }
    return Config(imports, bindings)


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
