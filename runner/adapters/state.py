"""The state of a loop that is not ours: its variables and all that they hold, its logs, and the global generators."""

import contextlib
import ctypes
import os
import sys
import time
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from runner.adapters import envs
from runner.adapters.journal import Journal
from runner.adapters.logs import Logs, is_log
from runner.adapters.typed import Typed
from runner.backends import lookup
from runner.interface import seeds
from runner.interface.packing import as_text, from_text
from runner.interface.restoring import restored
from runner.interface.state import FOUND, State
from runner.system.project import module_of, owner_of
from runner.walk.baseline import Baseline, Entry, Step, name_of_path
from runner.walk.changes import changes, parts_of
from runner.walk.checksums import PIECE_BYTES, array_in
from runner.walk.contents import Contents, access_to, leave_out
from runner.walk.modules import MODULES
from runner.walk.putting_back import Losses, put_back

# The walk looks into their objects as into the user's own.
_LOOKED_INTO = ("gymnasium", "stable_baselines3", "sb3_contrib")
_DAYS_OF_A_CLOCK = 30
_UNKNOWN = object()  # In a baseline, in place of a value that is saved whether or not it changes.


class Scope:
    """The variables in a mapping or a frame. The walk sees them as the attributes of `variables`."""

    def __init__(
        self, source: dict[str, Any] | types.FrameType, wanted: Callable[[str], bool] = lambda _: True
    ) -> None:
        self.variables = types.SimpleNamespace()
        self.source, self._wanted = source, wanted
        self.read()

    def read(self) -> None:
        now = self.source.f_locals if isinstance(self.source, types.FrameType) else self.source
        vars(self.variables).clear()
        vars(self.variables).update(
            (name, each)
            for name, each in now.items()
            if str(name).isidentifier() and name[:2] != "__" and self._wanted(name)
        )
        self._names = set(vars(self.variables))

    def write(self) -> None:
        if isinstance(self.source, types.FrameType):
            self.source.f_locals.update(vars(self.variables))
            if sys.version_info < (3, 13):  # Until then, that was only a copy.
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.source), ctypes.c_int(0))
            return
        self.source.update(vars(self.variables))
        for name in self._names - vars(self.variables).keys():
            del self.source[name]


def users_modules() -> dict[str, types.ModuleType]:
    """Those that are loaded. The script is among them, as __main__."""
    files = {
        name: vars(each).get("__file__") for name, each in sys.modules.copy().items() if type(each) is types.ModuleType
    }
    names = [
        name
        for name, file in files.items()
        if file and name != "__mp_main__" and owner_of(os.path.abspath(file)) == "user"
    ]
    return {name: sys.modules[name] for name in sorted({*names, "__main__"})}


def is_clock(value: Any) -> bool:
    """Whether it is the time of day, in seconds or a thousandth, millionth or billionth of one."""
    is_number = type(value) in (int, float) and abs(value) < 1e30
    return is_number and any(abs(value / 1000**power - time.time()) < _DAYS_OF_A_CLOCK * 86400 for power in range(4))


class _AsBuilt(Baseline):
    """The user's code may never have been seeded, so a second build need not give the same numbers. All are saved.

    Attributes:
        journals: By name, those of the environments that it cannot see into.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.journals: dict[str, Journal] = {}
        self._typed = Typed(())
        self._namespaces = {id(vars(each)) for each in sys.modules.copy().values() if type(each) is types.ModuleType}
        super().__init__(roots)

    def add(self, roots: Mapping[str, Any]) -> None:
        self._add(roots)

    def _add(self, roots: Mapping[str, Any]) -> None:
        known = set(self.journals)
        super()._add(roots)
        for name in [name for name in self.journals if name not in known]:
            env = self.journals[name].env  # Others draw from its spaces.
            spaces = (f"{form}{kind}_space" for form in ("", "single_") for kind in ("action", "observation"))
            super()._add({f"{name}.{each}": getattr(env, each) for each in spaces if hasattr(env, each)})

    def _read(self, entry: Entry) -> None:
        super()._read(entry)
        if isinstance(entry.value, tuple | set | frozenset):
            return

        def known(value: Any) -> Any:
            # A script's own start time is that of this process. One inside an object, such as a log's, goes on.
            goes_on = entry.parent and is_clock(value) and value not in self._typed
            return _UNKNOWN if goes_on or _cannot_be_assigned(value) else value

        attributes, items = entry.contents
        if items is not None:
            items = (
                {key: known(each) for key, each in items.items()}
                if isinstance(items, dict)
                else list(map(known, items))
            )
        entry.contents = Contents({name: known(each) for name, each in attributes.items()}, items)

    def _enter(self, value: Any, parent: Entry, step: Step) -> Entry | None:
        if id(value) in self._namespaces and id(value) not in self.entries:
            self.entries[id(value)] = Entry(value, "opaque", parent, step)
        if id(value) not in self.entries and envs.is_innermost(value):
            self._meet(value, name_of_path([*parent.path, step]))
        entry = super()._enter(value, parent, step)
        if entry and isinstance(value, type) and module_of(value).startswith(_LOOKED_INTO):
            entry.kind = "opaque"  # Their classes hold only code.
        return entry

    def _meet(self, env: Any, name: str) -> None:
        journal = Journal.of(env)
        if envs.can_be_walked(env):
            journal.stop_noting()
            if hasattr(type(env), "np_random"):
                _ = env.np_random  # Gymnasium makes it when it is first asked for.
        else:
            leave_out(env)
            journal.note_as_built()
            self.journals[name] = journal

    def _measure(self, entry: Entry) -> None:
        super()._measure(entry)
        if entry.kind == "sealed" and (access := access_to(entry.value)) and access.is_random:
            entry.checksums = [-1]
        elif entry.kind in ("array", "tensor") and entry.checksums:
            # A large buffer of zeros is saved only as far as it has been filled.
            entry.is_kept = len(entry.checksums) == 1 or bool(array_in(entry.value).any())


class LoopState:
    """Make it at the top of the first iteration. The walk starts from `roots` and from the variables of `scopes`.

    It adds the globals of the user's modules that the code which it finds there mentions.

    Attributes:
        backends: Those of the frameworks that are loaded, beginning with one whose tensors the loop holds.
        holds_graphs: Whether it is a script's, and may hold graphs of gradients between two iterations.
    """

    def __init__(self, roots: Mapping[str, Any], scopes: Mapping[str, Scope]) -> None:
        self.modules = users_modules()
        MODULES.include([*self.modules, *_LOOKED_INTO])
        self._scopes = dict(scopes)
        self._roots = {**roots, **{name: scope.variables for name, scope in scopes.items()}}
        self.baseline = _AsBuilt(self._roots)
        self._add_mentioned_globals()
        self.journals = self.baseline.journals
        entries = list(self.baseline.entries.values())
        self.logs = Logs({name_of_path(each.path): each.value for each in entries if is_log(each.value)})
        self._networks, self._parameters = _networks_in(entries), _parameters_in(entries)
        self.holds_graphs = bool(self._parameters) and "" in scopes
        loaded = [lookup.of_module(name) for name in ("torch", "jax") if name in sys.modules]
        in_use = lookup.named("pytorch") if self._parameters and "torch" in sys.modules else None
        self.backends = sorted(loaded, key=lambda each: (each is not in_use, each.name)) or [lookup.named("numpy")]
        self.device = self.backends[0].join()
        self._generators = seeds.GlobalGenerators()
        for backend in self.backends:
            self._generators.of_framework |= backend.global_generators()

    @property
    def parameters(self) -> dict[str, Any]:
        """Each network's `state_dict` below the network's name, and the parameters that lie in none."""
        found, seen = dict[str, Any](), set[int]()
        parts = [(f"{name}.", network.state_dict(keep_vars=True)) for name, network in self._networks.items()]
        for prefix, part in (*parts, ("", self._parameters)):
            tensors = {prefix + name: each for name, each in part.items() if lookup.of_tensor(each)}
            if not seen.issuperset(map(id, tensors.values())):
                found |= {name: each for name, each in tensors.items() if prefix or id(each) not in seen}
                seen.update(map(id, tensors.values()))
        return found

    def weights(self) -> dict[str, Any]:
        """The parameters. Where none are marked, the tensors of floats, or else such arrays as are no large buffer."""
        if self._parameters:
            return self.parameters
        found = {}
        for entry in self._arrays():
            with contextlib.suppress(TypeError):
                if "float" in str(entry.value.dtype) and (entry.kind == "tensor" or entry.value.nbytes <= PIECE_BYTES):
                    array_in(entry.value)
                    found[name_of_path(entry.path)] = entry.value
        return {name: each for name, each in found.items() if not isinstance(each, np.ndarray)} or found

    def tensors(self) -> list[Any]:
        return [entry.value for entry in self._arrays() if entry.kind == "tensor"]

    def get_state(self, weights: Mapping[str, Any]) -> State:
        """`weights` are saved beside it."""
        for scope in self._scopes.values():
            scope.read()
        found = {
            "changes": changes(self.baseline, {"policy": dict(weights)}),
            "global_generators": as_text(self._generators.get_state()),  # Outside the digest: some may be unseeded.
            "journals": {name: journal.get_state() for name, journal in self.journals.items()},
            "logs": self.logs.get_state(),
        }
        parts = {name: part.get_state() for name, part in parts_of(self.baseline).items()}
        return {FOUND: found, "parts": parts}

    def restore_envs(self, state: State, *, when_needed: bool) -> list[str]:
        """Returns the names of those that did not come back as they were."""
        saved = state[FOUND]["journals"]
        return [
            name
            for name in {**saved, **self.journals}
            if name not in saved
            or name not in self.journals
            or not self.journals[name].restore(saved[name], when_needed=when_needed)
        ]

    def restore(self, weights: Mapping[str, np.ndarray], state: State, *, keeps_constants: bool) -> Losses:
        """After the environments."""
        for scope in self._scopes.values():
            scope.read()
        losses = put_back(
            self.baseline,
            state[FOUND]["changes"],
            {"policy": dict(weights)},
            lambda: None,
            keeps_constants=keeps_constants,
        )
        self.write_variables()
        parts = parts_of(self.baseline)
        for name in parts.keys() & state["parts"].keys():
            parts[name].set_state(restored(state["parts"][name]))
        self._generators.set_state(from_text(state[FOUND]["global_generators"]))
        for name in self.temporaries_among(losses.lost):
            losses.suspects[name] = losses.lost.pop(name)
        return losses

    def write_variables(self) -> None:
        for scope in self._scopes.values():
            scope.write()

    def temporaries_among(self, names: Collection[str]) -> list[str]:
        """The variables that the loop's body has made. If the next iteration needed one, its lack would raise."""
        roots = {
            name: self.baseline.roots[name].contents.attributes for name in ("", "globals") if name in self._scopes
        }
        places = ((name, *name.rpartition(".")[::2]) for name in names)
        return [name for name, root, own in places if root in roots and own.isidentifier() and own not in roots[root]]

    def _arrays(self) -> Iterator[Entry]:
        for scope in self._scopes.values():
            scope.read()
        return (each for each in _Arrays(self._roots).entries.values() if each.kind in ("array", "tensor"))

    def _add_mentioned_globals(self) -> None:
        mentioned: set[str] = set()
        whole = [scope.source for scope in self._scopes.values()]
        modules = {name: each for name, each in self.modules.items() if not any(vars(each) is known for known in whole)}
        while True:
            functions = (
                each.value for each in self.baseline.entries.values() if type(each.value) is types.FunctionType
            )
            names = set().union(
                *(
                    envs.names_in(each.__code__)
                    for each in functions
                    if each.__globals__.get("__name__") in self.modules
                )
            )
            if not (new := names - mentioned):
                return
            mentioned |= new
            for module, each in modules.items():
                # A scope for each variable, so that its name does not depend on the round in which it was found.
                scopes = {
                    f"{module}:{name}": Scope(vars(each), name.__eq__) for name in sorted(new & vars(each).keys())
                }
                self._scopes |= scopes
                self.baseline.add({name: scope.variables for name, scope in scopes.items()})


class _Arrays(envs.Glance):
    """Leaves out code, environments and long lists."""

    def _enter(self, value: Any, parent: Entry, step: Step) -> Entry | None:
        is_long = (
            isinstance(value, Collection)
            and module_of(type(value)) in ("builtins", "collections")
            and len(value) > 1000
        )
        if is_long or isinstance(value, type | types.FunctionType) or envs.is_env(value):
            return None
        return super()._enter(value, parent, step)


def _networks_in(entries: Iterable[Entry]) -> dict[str, Any]:
    """Those that are no part of another."""
    found = [each for each in entries if hasattr(type(each.value), "named_parameters") and lookup.of_object(each.value)]
    inner = {id(layer) for each in found for layer in each.value.modules() if layer is not each.value}
    return {name_of_path(each.path): each.value for each in found if id(each.value) not in inner}


def _parameters_in(entries: Iterable[Entry]) -> dict[str, Any]:
    return {
        name_of_path(each.path): each.value
        for each in entries
        if each.kind == "tensor" and (backend := lookup.of_tensor(each.value)) and backend.is_parameter(each.value)
    }


def _cannot_be_assigned(value: Any) -> bool:
    """As JAX's arrays cannot, and tuples of them."""
    if isinstance(value, tuple):
        return any(map(_cannot_be_assigned, value))
    backend = lookup.of_tensor(value)
    return backend is not None and not backend.can_assign(value)
