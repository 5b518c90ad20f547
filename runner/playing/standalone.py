"""The part of an export from which its policy is rebuilt without its environment: the agent's config, and the spec."""

import dataclasses
import inspect
from typing import Any

import numpy as np

import runner
from runner.config import effective, parts, settings
from runner.config.binding import split_key
from runner.config.values import Config, Macro, parts_of
from runner.fingerprint import source
from runner.fingerprint.verdict import VERSION, Fingerprint, judge
from runner.interface import specs
from runner.interface.agent import Agent
from runner.interface.specs import EnvSpec
from runner.interface.state import layout
from runner.playing.loading import require_fit
from runner.storage.checkpoint.files import Checkpoint
from runner.system import spared_files
from runner.system.errors import DamageError
from runner.training.agent_building import AgentBuilder
from runner.training.agent_state import weights_of
from runner.training.experiment import Experiment, configure
from runner.training.request import Request

KEY = "standalone"

_SPECS = (specs.EnvSpec, specs.ArraySpec, specs.DiscreteActions, specs.MultiDiscreteActions, specs.ContinuousActions)
_KINDS = {kind.__name__: kind for kind in (*_SPECS, specs.Layout)}
_NOT_OF_THE_AGENT = ("Environment", "Atari", "Evaluation")


def describe(experiment: Experiment, config: Config) -> dict[str, Any]:
    """`config` is the experiment's, as it is exported."""
    spec = dataclasses.replace(experiment.envs.spec, envs=experiment.environment.count)
    return {"config": _agent_config(experiment, config).text(), "spec": _to_json(spec)}


@spared_files.until_kept()
def rebuild(checkpoint: Checkpoint, request: Request) -> tuple[Agent, AgentBuilder, EnvSpec]:
    """An agent whose policy the checkpoint's weights fit."""
    saved = checkpoint.record.bookkeeping[KEY]
    try:
        spec, text = _from_json(saved["spec"]), str(saved["config"])
    except (LookupError, TypeError, ValueError):
        raise DamageError(f"{checkpoint.path} does not say what its policy observes. Export it again.") from None
    config, _ = configure(request.stored_config(text, checkpoint.path), None)
    run = settings.Run()
    builder = AgentBuilder(run, is_guest=True)
    agent = builder.build(spec)

    parameters = effective.effective_parameters(config)
    modules = [each.__module__ for each in inspect.getmro(type(agent))]
    here = {f"config.{key}": effective.comparable(each.value) for key, each in parameters.items() if not each.harmless}
    here |= {f"source.{module}": digest for module, digest in source.source_hashes(modules, ()).items()}
    here |= {"agent": effective.comparable(run.agent).removeprefix("@"), VERSION: runner.__version__}
    then = checkpoint.record.fingerprint
    here = {key: value for key, value in here.items() if key in then}
    here |= {f"state.{name}": shape for name, shape in layout({"policy": weights_of(agent.policy)}).items()}
    then = {key: value for key, value in then.items() if key in here or key.startswith("state.policy")}
    require_fit(checkpoint, judge(Fingerprint(then, [], []), Fingerprint(here, [], [])), request)
    return agent, builder, dataclasses.replace(spec, envs=1)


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


def _to_json(value: Any) -> Any:
    if type(value).__name__ in _KINDS:
        fields = value._asdict() if isinstance(value, specs.Layout) else vars(value)
        return {"kind": type(value).__name__, "items": _to_json(fields)["items"]}
    if isinstance(value, dict):
        return {"kind": "dict", "items": {key: _to_json(item) for key, item in value.items()}}
    if isinstance(value, tuple):
        return list(map(_to_json, value))
    if isinstance(value, np.ndarray):
        return {"kind": "array", "items": value.tolist()}
    return value.item() if isinstance(value, np.generic) else value


def _from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(map(_from_json, value)) if isinstance(value, list) else value
    if value["kind"] == "array":
        return np.array(value["items"])
    items = {key: _from_json(item) for key, item in dict(value["items"]).items()}
    return items if value["kind"] == "dict" else _KINDS[value["kind"]](**items)
