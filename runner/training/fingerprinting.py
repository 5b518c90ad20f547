"""Takes the fingerprint of an experiment on this machine."""

import inspect
import platform
import socket
from collections.abc import Iterable
from typing import Any

import runner
from runner.config import parts
from runner.config.effective import comparable
from runner.envs import extras
from runner.fingerprint import source
from runner.fingerprint.usage import USAGE, version_of
from runner.fingerprint.verdict import PARAMETER_BEHIND, Fingerprint
from runner.interface.specs import Actions, DiscreteActions, EnvSpec, MultiDiscreteActions
from runner.interface.state import layout
from runner.storage.checkpoint.manifest import Record
from runner.system import machine, nest, portable
from runner.system.project import OWN_PACKAGES
from runner.system.text import counted
from runner.training.agent_state import agent_tree
from runner.training.experiment import Experiment

_PACKAGES = ("numpy", "gymnasium", "lz4")


def take_fingerprint(experiment: Experiment) -> Fingerprint:
    """The agent must be newly built: only then do its replay and other growing state have a known shape."""
    spec, family = experiment.envs.spec, experiment.family
    parameters = {
        f"config.{key}": value for key, value in experiment.parameters.items() if key not in PARAMETER_BEHIND.values()
    }
    classes = inspect.getmro(type(experiment.agent))
    agent_modules = [each.__module__ for each in classes]
    # So that adding a callback or a wrapper for evaluations is no change. The audit hook sees the wrapper's module.
    beside = parts.beside_training(experiment.config, experiment.uses).modules
    other_modules = [*family.modules, *(module for module in experiment.config.imports if module not in beside)]
    other_modules += [use.configurable.target.__module__ for use in experiment.uses]
    sources = source.source_hashes(agent_modules, [*other_modules, *source.TRAINING])
    of_callbacks = source.source_hashes((), parts.callbacks(experiment.config, experiment.uses).modules)
    USAGE.overlooked = {f"source.{module}" for module in of_callbacks.keys() - sources.keys()}
    shapes = layout(agent_tree(experiment.agent))

    backend, given = experiment.backend, experiment.environment_variables
    on_gpu = backend.gpu_variables if experiment.device.startswith("gpu") else ()
    names = (*backend.environment_variables, *on_gpu, *portable.VARIABLES)
    variables = {name: given[name] for name in names if given.get(name)}

    values = {
        "agent": experiment.agent_name,
        "seed": experiment.run.seed,
        **describe_spaces(spec),
        **_below("env", family.facts),
        "env.revision": experiment.environment.revision,
        "env.probe": experiment.probe.behaviour,
        **{key: comparable(parameter.value) for key, parameter in parameters.items()},
        # As it takes effect, since what the default means depends on the environment.
        "config.Environment.reseed_after_steps": experiment.envs.restore_points.reseed_after_steps,
        **_below("source", sources),
        **_below("state", shapes | {"envs": f"{spec.envs} of {counted(spec.seats, 'seat')}"}),
        **_below("packages", _versions(backend.packages, [*agent_modules, *other_modules])),
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "platform": machine.system(),
        "cpu": machine.cpu_model(),
        "device": experiment.device,
        **_below("numerics", variables | backend.settings()),
        "host": socket.gethostname(),
        "cores": machine.cores(),
    }
    harmless = [key for key, parameter in parameters.items() if parameter.harmless] + sorted(USAGE.overlooked)
    return Fingerprint(
        values,
        customized=[key for key, parameter in parameters.items() if parameter.customized],
        harmless=[*harmless, "cpu"] if values["config.Numerics.portable"] else harmless,
    )


def with_usage_of(saved: Record, fingerprint: Fingerprint) -> Fingerprint:
    """Adds the present values of the files, modules and packages that the saved run was seen to use."""
    return fingerprint._replace(values=USAGE.look_up(saved.fingerprint) | fingerprint.values)


def describe_spaces(spec: EnvSpec) -> dict[str, Any]:
    observation = {name: str(leaf) for name, leaf in nest.leaves(spec.observation, "env.observation").items()}
    return {"env.actions": _describe_actions(spec.actions), **observation}


def _below(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in values.items()}


def _describe_actions(actions: Actions) -> Any:
    if isinstance(actions, DiscreteActions):
        return list(actions.meanings)
    if isinstance(actions, MultiDiscreteActions):
        return f"choices among {list(actions.counts)} options, from {list(actions.start)}"
    return f"continuous from {list(actions.low)} to {list(actions.high)}"


def _versions(packages: Iterable[str], modules: Iterable[str]) -> dict[str, str]:
    names = {*_PACKAGES, *packages}
    for module in modules:
        if engine := extras.engine_of(module):
            names.add(engine)
        if (package := module.partition(".")[0]) not in OWN_PACKAGES:
            names.add(package.replace("_", "-").lower())
    installed = {name: version for name in sorted(names) if (version := version_of(name))}
    return {"rl-runner": runner.__version__} | installed
