"""What a policy of the user's reads beside its variables, and a sample of decisions that shows if that is all.

Both are saved with the policy, as arrays: the walk's `table` and its numbered buffers, and the `decisions`.
"""

import contextlib
import json
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from runner.backends.base import Backend
from runner.interface import seeds
from runner.interface.agent import Agent, Overlap
from runner.interface.packing import digest_of
from runner.interface.seeds import OwnGenerators
from runner.interface.state import Blob
from runner.system import nest
from runner.system.project import owner_of_module
from runner.training.agent import load_weights, weights_of
from runner.walk.baseline import Baseline, Entry, current_contents
from runner.walk.changes import below, changes, name_of_unsaved, stored_bytes
from runner.walk.contents import is_ours, is_users
from runner.walk.held import weighted_magnitude
from runner.walk.modules import MODULES
from runner.walk.putting_back import put_back
from runner.walk.rollback import Rollback

TABLE, DECISIONS = "table", "decisions"
_CALLED_FIRST = ("__call__", "initial_carry", "forward", "call")


class _Reach(Baseline):
    """A policy and all that it holds. Of its agent and the user's modules, only the attributes with these `names`."""

    def __init__(self, agent: Agent, modules: Mapping[str, Any], names: set[str]) -> None:
        self._agent, self._names = agent, names
        super().__init__({"policy": agent.policy, **modules})

    def narrow(self, entry: Entry) -> None:
        if entry.value is self._agent or isinstance(entry.value, types.ModuleType):
            entry.ignored |= {f".{name}" for name in current_contents(entry).attributes.keys() - self._names}

    def _read(self, entry: Entry) -> None:
        super()._read(entry)
        self.narrow(entry)


class _ReachRollback(_Reach, Rollback):
    pass


class PolicyState:
    """Make it for a newly built agent. `beside` are the user's modules that only watch a run.

    Attributes:
        is_users: Whether the policy runs any code of the user's. If not, its variables are all that it reads.
    """

    def __init__(self, agent: Agent, backend: Backend, beside: Container[str] = ()) -> None:
        self._agent, self._backend = agent, backend
        self._compiled: tuple[str, Callable[..., tuple]] | None = None
        self.is_users = False
        self._modules = {name: module for name, module in MODULES.loaded().items() if name not in beside}
        if self._modules:
            self._names = _names_in_code(agent, self._modules.values())
            self._reach = reach = _Reach(agent, self._modules, self._names)
            inside = (each.value for each in below(reach, reach.roots["policy"]))
            self.is_users = any(is_users(type(each)) or MODULES.has(_module_of(each)) for each in inside)

    def arrays(self) -> dict[str, np.ndarray]:
        if not self.is_users:
            return {}
        Overlap.wait_for_all()
        for entry in self._reach.entries.values():  # They may have gained attributes.
            self._reach.narrow(entry)
        found = changes(self._reach, {"policy": weights_of(self._agent.policy)})
        parts = [(TABLE, found[TABLE]), *enumerate(found["bytes"])] if found else []
        return {str(name): stored_bytes(part) for name, part in parts}

    def load(self, weights: Mapping[str, np.ndarray], arrays: Mapping[str, np.ndarray]) -> None:
        if self.is_users and TABLE in arrays:
            buffers = [Blob({"bytes": arrays[name]}) for name in sorted(filter(str.isdigit, arrays), key=int)]
            found = {TABLE: Blob({"bytes": arrays[TABLE]}), "bytes": buffers}
            # What does not fit any more stays as it is built, and the decisions show whether that matters.
            put_back(self._reach, found, {"policy": dict(weights)}, lambda: None)
        load_weights(self._agent.policy, weights)

    def with_decisions(self, observation: nest.Nest, mask: np.ndarray) -> dict[str, np.ndarray]:
        arrays = self.arrays()
        if self.is_users:
            with contextlib.suppress(Exception):  # A run without evaluations needs no policy that works.
                arrays[DECISIONS] = self.decisions(observation, mask, arrays)
        return arrays

    def compiled(self, arrays: Mapping[str, np.ndarray] | None = None) -> Callable[..., tuple]:
        """Compiled anew after a change beside the variables, since a graph holds Python's values as constants."""
        state = digest_of(dict(arrays or self.arrays()))
        if not self._compiled or self._compiled[0] != state:
            self._compiled = state, self._backend.compile(self._agent.policy)
        return self._compiled[1]

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Undoes what calls of the policy change, such as a generator of its own or a network's training mode."""
        before = _ReachRollback(self._agent, self._modules, self._names) if self.is_users else Rollback({})
        try:
            yield
        finally:
            before.undo(before.changed())

    def decisions(
        self, observation: nest.Nest, mask: np.ndarray, arrays: Mapping[str, np.ndarray] | None = None
    ) -> np.ndarray:
        """For each row, one number for its action and one for its diagnostics."""
        rows, decide = len(mask), self.compiled(arrays)
        observation, mask = nest.map_leaves(np.copy, observation), mask.copy()
        with self.kept(), OwnGenerators(0):
            carry = nest.map_leaves(np.asarray, self._agent.policy.initial_carry(rows))
            action, _, diagnostics = decide(observation, mask, carry, seeds.tensor_seed(np.random.default_rng(0)))
        shown = [each for each in nest.leaves(dict(diagnostics), "").values() if np.shape(each)[:1] == (rows,)]
        sums = [sum(weighted_magnitude(each[row]) for each in shown) for row in range(rows)]
        return np.column_stack([list(map(weighted_magnitude, action)), sums])


def include_modules(arrays: Mapping[str, np.ndarray], *built: object) -> None:
    """In someone else's process, nothing has watched which modules are the user's. Call it before `PolicyState`."""
    MODULES.include(name for name in _table(arrays).get("modules", ()) if owner_of_module(name) == "user")
    MODULES.include(type(each).__module__ for each in built if not is_ours(type(each)))


def unsaved_names(arrays: Mapping[str, np.ndarray]) -> list[str]:
    """What had changed and could not be saved."""
    return [name_of_unsaved(each) for each in _table(arrays).get("unsaved", ())]


def _table(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return dict(json.loads(arrays[TABLE].tobytes())) if TABLE in arrays else {}


def _module_of(value: Any) -> str | None:
    return value.__module__ if isinstance(value, types.FunctionType) else None


def _names_in_code(agent: Agent, modules: Iterable[types.ModuleType]) -> set[str]:
    """The attributes and globals that the policy's code mentions, with that of the user's functions among them."""
    functions: dict[str, list[Any]] = {}
    in_modules = [each for module in modules for each in vars(module).items()]
    in_classes = [
        each for _, cls in in_modules if isinstance(cls, type) and is_users(cls) for each in vars(cls).items()
    ]
    for name, value in (*in_modules, *in_classes, *getattr(agent.policy, "__dict__", {}).items()):
        functions.setdefault(name, []).append(value)
    names, queue = {"policy"}, list(_CALLED_FIRST)
    for name in queue:
        if name not in names:
            names.add(name)
            queue += [each for value in functions.get(name, ()) for each in _mentioned_by(value)]
    return names


def _mentioned_by(value: Any) -> Iterator[str]:
    if isinstance(value, types.CodeType):
        yield from value.co_names
        yield from (name for each in value.co_consts for name in _mentioned_by(each))
    elif isinstance(value, types.FunctionType):
        yield from _mentioned_by(value.__code__) if MODULES.has(value.__globals__.get("__name__")) else ()
        yield from _mentioned_by(vars(value).get("__wrapped__"))
    elif isinstance(value, types.MethodType | staticmethod | classmethod):
        yield from _mentioned_by(value.__func__)
    elif isinstance(value, property):
        yield from _mentioned_by(value.fget)
