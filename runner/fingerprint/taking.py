"""Takes the parts of a fingerprint: flat, dotted keys with JSON values."""

import platform
import socket
from collections.abc import Iterable, Mapping
from typing import Any

from runner import __version__
from runner.backends.base import Backend
from runner.config.effective import Parameter, comparable
from runner.envs import simulator
from runner.envs.group import EnvGroup
from runner.envs.probe import Probe
from runner.envs.settings import Environment
from runner.envs.simulator import Family
from runner.fingerprint.code import Code, version_of
from runner.fingerprint.usage import IMPORTED_FOR_EFFECT, USAGE
from runner.fingerprint.verdict import NAMESAKES, PARAMETER_BEHIND, Fingerprint
from runner.interface.specs import Actions, DiscreteActions, EnvSpec, MultiDiscreteActions
from runner.interface.state import State, layout
from runner.storage.record import Record, private_fingerprint
from runner.system import machine, nest
from runner.system.project import SHIPPED_PACKAGES
from runner.system.text import counted

_PACKAGES = ("numpy", "gymnasium", "lz4")


def fingerprint_of(values: Mapping[str, Any], parameters: Mapping[str, Parameter], code: Code) -> Fingerprint:
    """Adds the config and the code to the `values` that the other functions here give."""
    config = {f"config.{key}": each for key, each in parameters.items() if key not in PARAMETER_BEHIND.values()}
    USAGE.overlooked = {f"source.{module}" for module in code.of_callbacks}
    values = {key: comparable(each.value) for key, each in config.items()} | dict(values)
    values |= _below("source", {name: each.digest for name, each in code.sources.items()})
    values |= {
        key: names for key, names in ((NAMESAKES, code.namesakes), (IMPORTED_FOR_EFFECT, code.for_effect)) if names
    }
    harmless = [key for key, each in config.items() if each.harmless] + sorted(USAGE.overlooked)
    return Fingerprint(
        private_fingerprint(values),
        customized=[key for key, each in config.items() if each.customized],
        harmless=[*harmless, "cpu"] if values["config.Numerics.portable"] else harmless,
        unused={f"source.{name}" for name in code.unused},
    )


def describe_envs(environment: Environment, family: Family, envs: EnvGroup, probe: Probe) -> dict[str, Any]:
    return {
        **describe_spaces(envs.spec),
        **_below("env", family.facts),
        "env.revision": environment.revision,
        "env.probe": probe.behaviour,
        # As it takes effect, since what the default means depends on the environment.
        "config.Environment.reseed_after_steps": envs.restore_points.reseed_after_steps,
        "state.envs": f"{envs.spec.envs} {'in a batch' if envs.is_batch else 'of ' + counted(envs.spec.seats, 'seat')}",
        "config.Environment.count": environment.count,
    }


def describe_spaces(spec: EnvSpec) -> dict[str, Any]:
    observation = {name: str(leaf) for name, leaf in nest.leaves(spec.observation, "env.observation").items()}
    return {"env.actions": _describe_actions(spec.actions), **observation}


def describe_state(tree: State) -> dict[str, Any]:
    """The agent must be newly built: only then do its replay and other growing state have a known shape."""
    return _below("state", layout(tree))


def describe_machine(
    backend: Backend, device: str, variables: Mapping[str, str], modules: Iterable[str]
) -> dict[str, Any]:
    """`variables` are those of the environment, as the user gave them. `modules` are those that training needs."""
    on_gpu = backend.gpu_variables if device.startswith("gpu") else ()
    names = (*backend.environment_variables, *on_gpu, *machine.PORTABLE_VARIABLES)
    return {
        **_below("packages", _versions(backend.packages, modules)),
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "platform": machine.system(),
        "cpu": machine.cpu_model(),
        "device": device,
        **_below("numerics", {name: variables[name] for name in names if variables.get(name)} | backend.settings()),
        "host": socket.gethostname(),
        "cores": machine.cores(),
    }


def with_usage_of(saved: Record, fingerprint: Fingerprint) -> Fingerprint:
    """Adds the present values of the files, modules and packages that the saved run was seen to use."""
    return fingerprint._replace(values=USAGE.look_up(saved.fingerprint) | fingerprint.values)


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
    return {"rl-runner": __version__} | installed
