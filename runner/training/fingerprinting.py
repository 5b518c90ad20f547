"""Takes the fingerprint of an experiment on this machine."""

import platform
import socket
from collections.abc import Iterable
from typing import Any

import runner
from runner.config.effective import comparable
from runner.envs import simulator
from runner.fingerprint.packages import version_of
from runner.fingerprint.usage import IMPORTED_FOR_EFFECT, USAGE
from runner.fingerprint.verdict import NAMESAKES, PARAMETER_BEHIND, Fingerprint
from runner.interface.specs import Actions, DiscreteActions, EnvSpec, MultiDiscreteActions
from runner.interface.state import layout
from runner.storage.checkpoint.manifest import Record
from runner.storage.checkpoint.privacy import private_fingerprint
from runner.system import machine, nest
from runner.system.project import SHIPPED_PACKAGES
from runner.system.text import counted
from runner.training.experiment import Experiment

_PACKAGES = ("numpy", "gymnasium", "lz4")


def take_fingerprint(experiment: Experiment) -> Fingerprint:
    """The agent must be newly built: only then do its replay and other growing state have a known shape."""
    spec, family = experiment.envs.spec, experiment.family
    parameters = {
        f"config.{key}": value for key, value in experiment.parameters.items() if key not in PARAMETER_BEHIND.values()
    }
    code = experiment.code
    USAGE.overlooked = {f"source.{module}" for module in code.of_callbacks}
    shapes = layout(experiment.agent_tree())

    backend, given = experiment.backend, experiment.environment_variables
    on_gpu = backend.gpu_variables if experiment.device.startswith("gpu") else ()
    names = (*backend.environment_variables, *on_gpu, *machine.PORTABLE_VARIABLES)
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
        **_below("source", {name: each.digest for name, each in code.sources.items()}),
        **{key: names for key, names in ((NAMESAKES, code.namesakes), (IMPORTED_FOR_EFFECT, code.for_effect)) if names},
        **_below("state", shapes | {"envs": f"{spec.envs} of {counted(spec.seats, 'seat')}"}),
        **_below("packages", _versions(backend.packages, code.modules)),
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
        private_fingerprint(values),
        customized=[key for key, parameter in parameters.items() if parameter.customized],
        harmless=[*harmless, "cpu"] if values["config.Numerics.portable"] else harmless,
        unused={f"source.{name}" for name in code.unused},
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
        if engine := simulator.engine_of(module):
            names.add(engine)
        if (package := module.partition(".")[0]) not in SHIPPED_PACKAGES:
            names.add(package.replace("_", "-").lower())
    installed = {name: version for name in sorted(names) if (version := version_of(name))}
    return {"rl-runner": runner.__version__} | installed
