"""Builds what a config describes: the environments and the agent."""

import contextlib
import dataclasses
import json
import math
import os
from typing import Any, Literal

from runner.backends.base import Setup
from runner.backends.lookup import Startup, prepare
from runner.config import binding, effective, parts, registry, settings
from runner.config.values import Binding, Config
from runner.envs.forms import readings
from runner.envs.group import EnvGroup
from runner.envs.lookup import find_seeded, import_seeded, rules_of
from runner.envs.probe import NOT_REPEATABLE, probe
from runner.envs.settings import MANY_COPIES, Environment
from runner.envs.simulator import Family
from runner.envs.workers import InWorkers
from runner.fingerprint import taking
from runner.fingerprint.code import Code
from runner.fingerprint.usage import USAGE
from runner.fingerprint.verdict import Fingerprint
from runner.interface import seeds
from runner.interface.agent import Overlap
from runner.interface.packing import digest_of
from runner.interface.state import FOUND, DivergenceCheck, Place, State, layout, snapshot, walk
from runner.storage.checkpoint import SavedPolicy
from runner.storage.record import Goal
from runner.system import machine
from runner.system.console import say
from runner.system.errors import UsageError, require
from runner.system.interpreter import keep_freed_memory
from runner.system.text import listing
from runner.training.agent import AgentBuilder, agent_tree, require_restorable, state_with_parts, weights_of
from runner.training.apart import Apart
from runner.training.policy_state import PolicyState
from runner.walk.baseline import Baseline
from runner.walk.changes import changes, parts_of
from runner.walk.held import Held, held_by
from runner.walk.modules import MODULES


def restart_if_portable(config: Config, device: str) -> None:
    """`configure` would ask for the restart too, so this only saves work that the restart would throw away."""
    binding.bind_known(config)
    if settings.Numerics().portable:
        machine.pin_kernels(device)


def configure(config: Config, device: str | None, *, debug: bool = False) -> tuple[Config, Startup | None]:
    """Imports the config's modules and binds it. Given a device, it first decides how frameworks will compute."""
    binding.bind_known(config)
    startup = None
    if device:
        Overlap.runs_inline = debug
        startup = prepare(Setup(device, settings.Run().seed, debug, **vars(settings.Numerics())))
        USAGE.watch()
        MODULES.watch()
    import_seeded(config)
    return binding.bind(config), startup


class Experiment:
    """There is one to a process, since gin and the frameworks are configured globally.

    Args:
        device: None leaves the frameworks as they are, in a process that is not ours.
        purpose: To "play", only the policy will be used: one environment is built, and replay need not fit in memory.
            To "debug" is to train eagerly and without videos.

    Attributes:
        shared: What the environments share through the user's modules. If some of it is stuck, evaluations are played
            in workers.
        evaluations: The settings of the usual evaluation, as "eval", and of each named task.
        uses: The configurables that were called to build the training environments and the agent.
        agent_uses: Those that the agent called.
        folder: The working folder before the user's code could change it.
        baseline: The agent and the user's modules, as they were built.
        held: The numbers and arrays in those and in the environment.
    """

    def __init__(
        self, config: Config, device: str | None, purpose: Literal["train", "debug", "play"] = "train"
    ) -> None:
        self.folder, self.asked_device = os.getcwd(), device
        self.config, startup = configure(config, device, debug=purpose == "debug")
        self.run = settings.Run()
        self.builder = AgentBuilder(self.run, is_guest=startup is None)
        self.backend = self.builder.backend
        self.device = startup.start(self.backend) if startup else "the caller's device"
        self._environment_variables = startup.given_variables if startup else dict(os.environ)
        with self.builder.computing():
            seeds.include(self.backend.global_generators())

        self.evaluations = settings.evaluations(self.config.bindings)
        self.evaluation = self.evaluations["eval"]
        self.checkpoints = settings.Checkpoints()
        self.environment = environment = Environment()
        self.shared = rules_of(environment).shared_state()
        self.family = self._find_family(self.config, held_out=False)
        MODULES.include(self.family.users_modules)
        # Before the others are built, since of some environments only one may be open.
        self.probe = probe(self.family, self.shared)
        if self.probe.hook_fault:
            self.family.uses_hooks = False
            if purpose != "play":
                say(f"{self.probe.hook_fault}\nSo they are not used, and a resume replays the environment.")
        facts = self.family.facts
        require(
            not environment.batched or facts.keys() & {"batch", "rom"},
            f"Environment.batched is set, but {facts['id']} is registered without a vector_entry_point. Unbind it.",
        )
        self.environment = environment = dataclasses.replace(environment, count=facts.get("copies", environment.count))
        self.envs = EnvGroup(
            self.family,
            1 if purpose == "play" else environment.count,
            seeds.derive(self.run.seed, "envs"),
            records=purpose == "train",
        )
        if self.envs.is_batch and purpose == "train":
            keep_freed_memory()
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
        self.agent_name: str = effective.comparable(self.run.agent).removeprefix("@")
        self.uses = parts.called()
        self.code = Code(self.config, self.uses, self.agent, self.family)
        self._watch_state(purpose)
        self.policy_state = PolicyState(self.agent, self.backend, self.code.of_callbacks)
        self.apart = Apart(self.family, self.shared, self.policy_state, self.agent.policy)
        parameters = effective.effective_parameters(self.config)  # A named task has no schedule of its own.
        self.parameters = {key: each for key, each in parameters.items() if not key.endswith("/Evaluation.every")}
        if unused := effective.unused_keys(self.config, self.parameters):
            say(f"These bindings have no effect, as this run never calls what they configure: {', '.join(unused)}.")

    @property
    def goal(self) -> Goal:
        return Goal(self.run.steps, self.run.stop_at_return, bool(self.evaluation.every))

    def period(self, key: str) -> Any:
        """That parameter's steps. A batch takes so many that their default grows with its size."""
        parameter = self.parameters[key]
        grows = self.envs.is_batch and not parameter.customized
        return parameter.value * math.ceil(self.environment.count / MANY_COPIES) if grows else parameter.value

    def take_fingerprint(self) -> Fingerprint:
        """Call it while the agent is newly built. It is kept as `fingerprint`."""
        values = {
            "agent": self.agent_name,
            "seed": self.run.seed,
            **taking.describe_envs(self.environment, self.family, self.envs, self.probe),
            **taking.describe_state(self.agent_tree()),
            **taking.describe_machine(self.backend, self.device, self._environment_variables, self.code.modules),
        }
        self.fingerprint = taking.fingerprint_of(values, self.parameters, self.code)
        return self.fingerprint

    def held_out_family(self, source: str) -> Family:
        """`source` is a key of `evaluations`."""
        bindings = self.config.bindings
        named = [key for key in bindings if key.startswith(f"{source}/Evaluation.")]
        config = self.config.overlaid({key.partition("/")[2]: bindings[key] for key in named})
        # The training environment may have changed the folder.
        with contextlib.chdir(self.folder), registry.OwnBindings():
            binding.bind(config)
            return self._find_family(config, held_out=True)

    def describe(self) -> str:
        """What is trained, on what, and how its observations are read."""
        played = f"{self.agent_name} on {self.device}. {self.family.protocol}."
        played += rules_of(self.environment).remark.format(steps=self.envs.restore_points.every)
        if self.envs.is_batch:
            played += f" It is a batch of {self.environment.count:,}."
        if self.envs.simulators[0].resets_to_try == "assumed":
            played += " It declares no autoreset_mode, so without info['final_obs'] it is taken for NEXT_STEP."
        if mask := self.family.facts.get("action_mask"):
            played += f" Only the actions in {mask} are legal."
        if self.family.seeds_every_reset:
            played += " Each reset gets a seed, since it does not repeat itself without one."
        if self.family.users_modules and self.envs.simulators[0].draws_when_built:
            played += " It draws as it is built, so each copy of it, and each evaluation, may be another task."
        if self.shared.stuck and self.evaluation.every and not self.environment.in_workers:
            played += f" Its copies share {listing(self.shared.stuck, 3)}, so evaluations get processes of their own."
        if self.probe.behaviour == NOT_REPEATABLE:
            cause = f"Two builds differ in {listing(self.probe.varying, 3)}. " if self.probe.varying else ""
            played += (
                f"\nThis environment is not repeatable: the same seed and actions give other results. {cause}"
                "A resume goes on, but is not exact. Draw all chance from self.np_random."
            )
        return f"{played}\n{' '.join([*readings(self._spec), self.agent.describe()]).rstrip()}"

    def policy_arrays(self) -> dict[str, Any]:
        weights, found = self._copy_of_weights(), self.policy_state.with_decisions(*self.probe.shown)
        return SavedPolicy(weights, dict(self.envs.statistics()), found).arrays()

    def get_state(self, step: int) -> State:
        """What a checkpoint holds beside the policy."""
        state = {
            "step": step,
            **self.state_of_agent(),
            "envs": self.envs.get_state(),
            "global_generators": seeds.ALL.get_state(),
        }
        if self.has_users_code:
            Overlap.wait_for_all()
            found = changes(self.baseline, {"policy": weights_of(self.agent.policy), "agent": state["agent"]})
            state[FOUND] = {"changes": found, "held": self._held_as_text}
        return state

    def state_of_agent(self) -> State:
        """What the agent hands over, and what its parts that save themselves do, such as a replay."""
        agent, parts_left_out = state_with_parts(self.agent, parts_of(self.baseline))
        return {"agent": agent} | ({"parts": parts_left_out} if parts_left_out else {})

    def agent_tree(self) -> State:
        """All that the agent and its parts hand over, under the names that fingerprints use."""
        return {"policy": weights_of(self.agent.policy), **self.state_of_agent()}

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

    def _watch_state(self, purpose: str) -> None:
        is_replayed = self.envs.restore_points.kind == "seed"
        modules = {} if purpose == "play" else self.code.modules_with_state(replays_envs=is_replayed)
        self.has_users_code = bool(modules or self.family.users_modules)
        self.rehearses = self.has_users_code and purpose == "train"
        self.baseline = Baseline({"": self.agent} | modules, self.code.saved_by_a_shipped_agent)
        self.held: Held = {}
        if purpose != "play":
            self.baseline.follow_imports()
            self.held = self.probe.held | held_by(self.baseline, weights_of(self.agent.policy).values())
        self._held_as_text = json.dumps(self.held)

    def _find_family(self, config: Config, *, held_out: bool) -> Family:
        family = find_seeded(held_out=held_out)
        if self.environment.in_workers or self.shared.stuck:
            timeout = self.environment.worker_timeout_seconds
            family = InWorkers(family, config, timeout, self.folder, held_out=held_out)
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
