"""Builds what a config describes: the environments and the agent."""

import dataclasses
import os
from typing import Any, Literal

from runner.backends.tensorflow import startup
from runner.config import binding, effective, settings
from runner.config.values import Binding, Config
from runner.envs.group import EnvGroup
from runner.envs.lookup import find_seeded, import_seeded
from runner.envs.observations import readings
from runner.envs.probe import probe
from runner.envs.settings import Environment
from runner.envs.workers import InWorkers
from runner.fingerprint.unsaved import AttributeWatch
from runner.fingerprint.usage import USAGE
from runner.interface import global_generators, seeds
from runner.interface.agent import Agent, Policy
from runner.interface.global_generators import OwnGenerators
from runner.interface.state import State, as_saved, assign, digest_of, name_of, walk
from runner.storage.checkpoint.files import with_statistics
from runner.system import modes
from runner.system.console import say
from runner.system.errors import UsageError, require


def configure(config: Config, device: str | None) -> tuple[Config, str]:
    """Starts TensorFlow as the config says, before its modules can import it. Returns it bound, and the device."""
    binding.bind_known(config)
    described = startup.start_tensorflow(device, settings.Numerics()) if device else "the caller's device"
    if device:
        USAGE.watch()
    import_seeded(config)
    return binding.bind(config), described


class Experiment:
    """There is one to a process, since gin and TensorFlow are configured globally.

    Args:
        device: None leaves TensorFlow as it is, in a process that is not ours.
        purpose: To "play", only the policy will be used: one environment is built, and replay need not fit in memory.
            To "check" is to train, but without videos, and with the environment's own `get_state` even if it is faulty.
    """

    def __init__(
        self, config: Config, device: str | None, purpose: Literal["train", "check", "play"] = "train"
    ) -> None:
        folder = os.getcwd()
        self.config, self.device = configure(config, device)
        settings.Numerics()  # Built again, so that it counts among the effective parameters.
        self.run = settings.Run()
        self.evaluation = settings.Evaluation()
        self.checkpoints = settings.Checkpoints()
        self.environment = environment = Environment()
        self.family = find_seeded(environment)
        if environment.in_workers:
            self.family = InWorkers(self.family, self.config, environment.worker_timeout_seconds, folder)
        self.family.enumerates_actions = not getattr(self.run.agent, "takes_multi_discrete_actions", False)
        # Before the others are built, since of some environments only one may be open.
        self.probe = probe(self.family)
        if self.probe.hook_fault and purpose != "check":
            self.family.uses_hooks = False
            if purpose == "train":
                say(f"{self.probe.hook_fault}\nSo they are not used. `python -m runner check` looks for the cause.")
        self.envs = EnvGroup(
            self.family,
            1 if purpose == "play" else environment.count,
            seeds.derive(self.run.seed, "envs"),
            records=purpose == "train" and not modes.is_debugging,
        )
        self._spec = dataclasses.replace(self.envs.spec, envs=environment.count)
        try:
            self.agent = self._build_agent()
            if purpose != "play":
                self.agent.check_steps(self.run.steps)
        except Exception:
            self.envs.close()
            raise
        self.attribute_watch = AttributeWatch(self.agent)
        self.agent_name: str = effective.comparable(self.run.agent).removeprefix("@")
        self.parameters = effective.effective_parameters(self.config)
        if unused := effective.unused_keys(self.config, self.parameters):
            say(f"These bindings have no effect, as this run builds no such part: {', '.join(unused)}.")

    def describe(self) -> str:
        """What is trained, on what, and how its observations are read."""
        played = f"{self.agent_name} on {self.device}. {self.family.protocol}."
        if self.environment.revision == 1:
            steps = self.environment.forced_reseeding
            played += f" As in version 0.1, it is built anew and reseeded every {steps:,} steps."
        return f"{played}\n{' '.join([*readings(self._spec), self.agent.describe()]).rstrip()}"

    def policy_arrays(self) -> dict[str, Any]:
        return with_statistics(self.agent.policy.variables, self.envs.statistics())

    def get_state(self, step: int) -> State:
        """What a checkpoint holds beside the policy."""
        return {
            "step": step,
            "agent": self.agent.get_state(),
            "envs": self.envs.get_state(),
            "global_generators": global_generators.get_state(),
        }

    def copy_of_agent(self, state: State) -> Agent:
        """A new agent that was given the policy's weights and this state, as after a resume."""
        saved = as_saved({"policy": self.agent.policy.variables, "agent": state["agent"]})
        agent = self._build_agent()
        with OwnGenerators(0):
            assign(agent.policy.variables, saved["policy"])
            agent.set_state(saved["agent"])
        return agent

    def state_set_by(self, key: str, other: Binding | None) -> list[str]:
        """The leaves of a new agent that would start out differently if `key` had the other binding, or none.

        Restoring overwrites those leaves, so for them a changed value would silently have no effect.
        """
        bindings = {name: each for name, each in (self.config.bindings | {key: other}).items() if each}
        try:
            binding.bind(Config(self.config.imports, bindings))
            others = _leaf_digests(self._build_agent())
        except Exception:  # The other value no longer builds, so there is nothing to compare.
            return []
        finally:
            binding.bind(self.config)
        return [name for name, digest in _leaf_digests(self.agent).items() if others.get(name, digest) != digest]

    def _build_agent(self) -> Agent:
        if self.run.agent is None:
            raise UsageError("No agent is set. Add `import agents` and `Run.agent = @Rainbow` to the config.")
        name = getattr(self.run.agent, "__name__", repr(self.run.agent))
        if isinstance(self.run.agent, type):
            require(issubclass(self.run.agent, Agent), f"Run.agent: {name} is not a subclass of runner.Agent.")
            missing = sorted(getattr(self.run.agent, "__abstractmethods__", ()))
            require(not missing, f"Run.agent: {name} must define {', '.join(missing)}.")
        with OwnGenerators(seeds.derive(self.run.seed, "building the agent")):
            agent = self.run.agent(self._spec, seeds.derive(self.run.seed, "agent"))
        require(isinstance(agent, Agent), f"Run.agent: {name} does not build a runner.Agent.")
        has_policy = isinstance(getattr(agent, "policy", None), Policy)
        require(has_policy, f"Run.agent: {name} must set self.policy to a runner.Policy.")
        return agent


def agent_tree(agent: Agent) -> State:
    """All of an agent's state, under the names that fingerprints and messages use."""
    return {"policy": agent.policy.variables, "agent": agent.get_state()}


def _leaf_digests(agent: Agent) -> dict[str, str]:
    return {name_of(place): digest_of(leaf) for place, leaf in walk(agent_tree(agent))}
