"""Builds the agent that `Run.agent` names."""

import contextlib
import functools
from collections.abc import Callable

from runner.backends.base import Backend
from runner.config.settings import Numerics, Run
from runner.interface import seeds
from runner.interface.agent import Agent, Policy
from runner.interface.seeds import OwnGenerators
from runner.interface.specs import EnvSpec
from runner.system.errors import UsageError, require
from runner.training.agent_state import backend_of


class AgentBuilder:
    """`is_guest` is for a process that is not ours, where the frameworks have not been configured."""

    def __init__(self, run: Run, *, is_guest: bool) -> None:
        if run.agent is None:
            raise UsageError("No agent is set. Add `import agents` and `Run.agent = @Rainbow` to the config.")
        self._build, self._seed = run.agent, run.seed
        self.backend: Backend = backend_of(run.agent)
        self._has_built = False
        tensor_float_32 = Numerics().tensor_float_32
        self.computing: Callable[[], contextlib.AbstractContextManager[None]] = (
            functools.partial(self.backend.as_guest, tensor_float_32) if is_guest else contextlib.nullcontext
        )

    def build(self, spec: EnvSpec) -> Agent:
        build = self._build
        name = getattr(build, "__name__", repr(build))
        if isinstance(build, type):
            require(issubclass(build, Agent), f"Run.agent: {name} is not a subclass of runner.Agent.")
            missing = sorted(getattr(build, "__abstractmethods__", ()))
            require(not missing, f"Run.agent: {name} must define {', '.join(missing)}.")
        own_seed = seeds.derive(self._seed, "building the agent")
        with self.computing(), OwnGenerators(own_seed), seeds.seeded_entropy(own_seed):
            agent = build(spec, seeds.derive(self._seed, "agent"))
            if not self._has_built:  # It may have replaced one of them.
                seeds.include(self.backend.global_generators())
        self._has_built = True
        require(isinstance(agent, Agent), f"Run.agent: {name} does not build a runner.Agent.")
        require(
            type(agent).backend == self.backend.name,
            f"Run.agent: {name} builds an agent with the backend {type(agent).backend}, which must be known before it "
            "is built. Name the agent's class in Run.agent.",
        )
        has_policy = isinstance(getattr(agent, "policy", None), Policy)
        require(has_policy, f"Run.agent: {name} must set self.policy to a runner.Policy.")
        return agent
