"""Builds the agent that `Run.agent` names, takes its state and its policy's weights, and gives them back."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from runner.backends import lookup
from runner.backends.base import Backend
from runner.config.settings import Numerics, Run
from runner.interface import seeds
from runner.interface.agent import Agent, Overlap, Policy
from runner.interface.packing import pack
from runner.interface.restoring import restored, with_values
from runner.interface.seeds import OwnGenerators
from runner.interface.specs import EnvSpec
from runner.interface.state import Place, State, map_tree, named_leaves, walk
from runner.system import nest
from runner.system.errors import RunnerError, UsageError, require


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


def backend_of(agent_class: object) -> Backend:
    name = getattr(agent_class, "backend", Agent.backend)
    require(
        isinstance(name, str) and name in lookup.MODULES,
        f"Run.agent: its backend is {name!r}. Set it to one of {', '.join(map(repr, lookup.MODULES))}.",
    )
    return lookup.named(name)


def agent_tree(agent: Agent) -> State:
    """All of an agent's state, under the names that fingerprints and messages use."""
    return {"policy": weights_of(agent.policy), "agent": agent.get_state()}


def state_with_parts(agent: Agent, parts: Mapping[str, Any]) -> tuple[State, State]:
    """The agent's own state, and that of each of these parts that its `get_state` did not ask."""
    asked: set[str] = set()

    def noting(name: str, get_state: Callable[[], State]) -> State:
        asked.add(name)
        return get_state()

    for name, part in parts.items():
        part.get_state = functools.partial(noting, name, part.get_state)
    try:
        state = agent.get_state()
        if parts:
            Overlap.wait_for_all()  # One of their jobs may be the one that asks.
    finally:
        for part in parts.values():
            del part.get_state
    return state, {name: part.get_state() for name, part in parts.items() if name not in asked}


def weights_of(policy: Policy) -> dict[str, Any]:
    """The live variables, by dotted name."""
    return named_leaves(policy.variables)


def load_weights(policy: Policy, arrays: Mapping[str, np.ndarray]) -> None:
    variables = with_values(policy.variables, arrays)
    if _has_immutable_weights(policy):
        policy.variables = variables


def load_state(agent: Agent, saved: State) -> None:
    """The agent must be newly built, as its own state shows which forms to give back."""
    like = agent.get_state()
    weights = {id(each) for each in weights_of(agent.policy).values() if isinstance(each, np.ndarray)}
    shared = {place: leaf for place, leaf in walk(like) if id(leaf) in weights}

    def keep_shared(place: Place, leaf: Any) -> Any:
        """An array that is also one of the policy's weights stays that very array."""
        return shared[place] if place in shared and np.array_equal(shared[place], leaf) else leaf

    agent.set_state(restored(map_tree(keep_shared, saved) if shared else saved, like, root=("agent",)))


def require_restorable(agent: Agent, backend: Backend) -> None:
    """Refuses, before any training, each leaf that could not be saved or restored."""
    owner = type(agent.policy).__name__
    require(hasattr(agent.policy, "variables"), f"{owner} must set self.variables to its weights, or to {{}}.")
    for name, leaf in weights_of(agent.policy).items():
        if not backend.is_weight(leaf):
            raise UsageError(
                f"Cannot restore policy.{name}: its type is {type(leaf).__name__}, which is not a variable of the "
                f"backend {backend.name}. {_remedy_for(leaf, type(agent).__name__, backend)}"
            )
    declared = getattr(type(agent.policy), "variables", None)
    require(
        not (isinstance(declared, property) and declared.fset is None and _has_immutable_weights(agent.policy)),
        f"Cannot restore {owner}.variables: JAX's arrays are replaced and not assigned, so give the property a setter.",
    )
    require(
        not any(isinstance(each, tuple) for each in nest.leaves(agent.policy.initial_carry(1), "carry").values()),
        f'{owner}.initial_carry gives a tuple. Give an array or a dictionary of them, such as {{"h": h, "c": c}}.',
    )
    tree = agent_tree(agent)
    try:
        pack(tree)
    except RunnerError as error:
        raise UsageError(error.message) from None


def _remedy_for(leaf: Any, agent_name: str, backend: Backend) -> str:
    owner = lookup.of_object(leaf)
    if owner and owner is not backend and owner.is_weight(leaf):
        return f'If the agent is written in that framework, add `backend = "{owner.name}"` to the class {agent_name}.'
    return "Hold it in a variable that can be assigned to, or move it to the agent's get_state."


def _has_immutable_weights(policy: Policy) -> bool:
    return any(backend.is_immutable for backend in filter(None, map(lookup.of_tensor, weights_of(policy).values())))
