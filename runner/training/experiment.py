"""Builds what a config describes: the environments and the agent."""

import contextlib
import dataclasses
import os
from typing import Any, Literal

import numpy as np

from runner.backends.base import Setup
from runner.backends.startup import Startup, prepare
from runner.config import binding, effective, parts, registry, settings
from runner.config.values import Binding, Config
from runner.envs.group import EnvGroup
from runner.envs.lookup import find_seeded, import_seeded
from runner.envs.observations import readings
from runner.envs.probe import probe
from runner.envs.settings import Environment
from runner.envs.simulator import Family
from runner.envs.workers import InWorkers
from runner.fingerprint.unsaved import AttributeWatch
from runner.fingerprint.usage import USAGE
from runner.interface import global_generators, seeds
from runner.interface.agent import Agent
from runner.interface.divergence import DivergenceCheck
from runner.interface.global_generators import OwnGenerators
from runner.interface.overlap import Overlap
from runner.interface.packing import as_saved, digest_of
from runner.interface.state import Place, State, layout, snapshot, walk
from runner.storage.checkpoint.bookkeeping import Goal
from runner.storage.checkpoint.files import with_statistics
from runner.system import portable
from runner.system.console import say
from runner.system.errors import UsageError
from runner.training.agent_building import AgentBuilder
from runner.training.agent_state import agent_tree, load_state, load_weights, require_restorable, weights_of


def restart_if_portable(config: Config, device: str) -> None:
    """`configure` would ask for the restart too, so this only saves work that the restart would throw away."""
    binding.bind_known(config)
    if settings.Numerics().portable:
        portable.pin(device)


def configure(config: Config, device: str | None, *, debug: bool = False) -> tuple[Config, Startup | None]:
    """Imports the config's modules and binds it. Given a device, it first decides how frameworks will compute."""
    binding.bind_known(config)
    startup = None
    if device:
        Overlap.runs_inline = debug
        startup = prepare(Setup(device, settings.Run().seed, debug, **vars(settings.Numerics())))
        USAGE.watch()
    import_seeded(config)
    return binding.bind(config), startup


class Experiment:
    """There is one to a process, since gin and the frameworks are configured globally.

    Args:
        device: None leaves the frameworks as they are, in a process that is not ours.
        purpose: To "play", only the policy will be used: one environment is built, and replay need not fit in memory.
            To "debug" is to train eagerly and without videos. To "check" is to train without videos, and with the
            environment's own `get_state` even if it is faulty.

    Attributes:
        uses: The configurables that were called to build the training environments and the agent.
        agent_uses: Those that the agent called.
    """

    def __init__(
        self, config: Config, device: str | None, purpose: Literal["train", "debug", "check", "play"] = "train"
    ) -> None:
        self._folder = os.getcwd()
        self.config, startup = configure(config, device, debug=purpose == "debug")
        self.run = settings.Run()
        self.builder = AgentBuilder(self.run, is_guest=startup is None)
        self.backend = self.builder.backend
        self.device = startup.start(self.backend) if startup else "the caller's device"
        self.environment_variables = startup.given_variables if startup else dict(os.environ)
        with self.builder.computing():
            global_generators.include(self.backend.global_generators())

        self.evaluation = settings.Evaluation()
        self.checkpoints = settings.Checkpoints()
        self.environment = environment = Environment()
        self.family = self._find_family(held_out=False)
        # Before the others are built, since of some environments only one may be open.
        self.probe = probe(self.family)
        if self.probe.hook_fault and purpose != "check":
            self.family.uses_hooks = False
            if purpose != "play":
                say(f"{self.probe.hook_fault}\nSo they are not used. `python -m runner check` looks for the cause.")
        self.envs = EnvGroup(
            self.family,
            1 if purpose == "play" else environment.count,
            seeds.derive(self.run.seed, "envs"),
            records=purpose == "train",
        )
        self._spec = dataclasses.replace(self.envs.spec, envs=environment.count)
        try:
            with registry.watching_calls() as calls:
                self.agent = self.builder.build(self._spec)
            self.agent_uses = parts.as_uses(calls)
            require_restorable(self.agent, self.backend)
            if purpose != "play":
                self.agent.check_steps(self.run.steps)
        except Exception:
            self.envs.close()
            raise
        self._first_layout = layout({"policy": weights_of(self.agent.policy)})
        self.require_finite = DivergenceCheck(agent_tree(self.agent))
        self.attribute_watch = AttributeWatch(self.agent)
        self.agent_name: str = effective.comparable(self.run.agent).removeprefix("@")
        self.uses = parts.called()
        self.parameters = effective.effective_parameters(self.config)
        if unused := effective.unused_keys(self.config, self.parameters):
            say(f"These bindings have no effect, as this run never calls what they configure: {', '.join(unused)}.")

    @property
    def goal(self) -> Goal:
        return Goal(self.run.steps, self.run.stop_at_return, bool(self.evaluation.every))

    def held_out_family(self) -> Family:
        with contextlib.chdir(self._folder):  # The training environment may have changed it.
            return self._find_family(held_out=True)

    def describe(self) -> str:
        """What is trained, on what, and how its observations are read."""
        played = f"{self.agent_name} on {self.device}. {self.family.protocol}."
        if self.environment.revision == 1:
            steps = self.environment.forced_reseeding
            played += f" As in version 0.1, it is built anew and reseeded every {steps:,} steps."
        return f"{played}\n{' '.join([*readings(self._spec), self.agent.describe()]).rstrip()}"

    def policy_arrays(self) -> dict[str, Any]:
        return with_statistics(self._copy_of_weights(), self.envs.statistics())

    def get_state(self, step: int) -> State:
        """What a checkpoint holds beside the policy."""
        return {
            "step": step,
            "agent": self.agent.get_state(),
            "envs": self.envs.get_state(),
            "global_generators": global_generators.ALL.get_state(),
        }

    def copy_of_agent(self, state: State) -> Agent:
        """A new agent that was given the policy's weights and this state, as after a resume."""
        saved = as_saved({"policy": self._copy_of_weights(), "agent": state["agent"]})
        agent = self.builder.build(self._spec)
        with OwnGenerators(0):
            load_weights(agent.policy, {name: np.asarray(each) for name, each in saved["policy"].items()})
            load_state(agent, saved["agent"])
        return agent

    def state_set_by(self, key: str, other: Binding | None) -> dict[Place, tuple[Any, Any]]:
        """The leaves of a new agent that depend on `key`: with the other binding, or none, and with this run's."""
        bindings = {name: each for name, each in (self.config.bindings | {key: other}).items() if each}
        try:
            binding.bind(Config(self.config.imports, bindings))
            others = dict(walk(agent_tree(self.builder.build(self._spec))))
        except Exception:  # The other value no longer builds, so there is nothing to compare.
            return {}
        finally:
            binding.bind(self.config)
        return {
            place: (others[place], leaf)
            for place, leaf in walk(agent_tree(self.agent))
            if place in others and digest_of(others[place]) != digest_of(leaf)
        }

    def _find_family(self, *, held_out: bool) -> Family:
        family = find_seeded(held_out=held_out)
        if self.environment.in_workers:
            timeout = self.environment.worker_timeout_seconds
            family = InWorkers(family, self.config, timeout, self._folder, held_out=held_out)
        family.enumerates_actions = not getattr(self.run.agent, "takes_multi_discrete_actions", False)
        return family

    def _copy_of_weights(self) -> dict[str, Any]:
        weights = snapshot(weights_of(self.agent.policy))
        first, now = self._first_layout, layout({"policy": weights})
        if changed := [name for name in now | first if first.get(name) != now.get(name) and name != "policy"]:
            name = changed[0]
            raise UsageError(
                f"{name} is {now.get(name, 'gone')}, and in a new agent {first.get(name, 'missing')}, so it could not "
                "be restored. Give the policy all its variables in __init__, in their final type and shape."
            )
        return weights
