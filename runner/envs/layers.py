"""Splits a Gymnasium environment into layers, its base and each wrapper, and finds their state, mask and videos."""

import collections
import contextlib
import functools
import inspect
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper
from gymnasium.wrappers import RecordVideo

from runner.envs import stock
from runner.envs.forms import spaces_of
from runner.envs.simulator import (
    FIRST_SEED,
    STEPS_BETWEEN_RESTORE_POINTS,
    BuiltBy,
    RestorePoints,
    SimulatorOptions,
    Statistics,
)
from runner.interface.packing import as_saved
from runner.interface.restoring import restored
from runner.interface.state import FOUND, State, snapshot
from runner.walk import contents
from runner.walk.baseline import Baseline
from runner.walk.changes import changes
from runner.walk.held import Held, held_by
from runner.walk.modules import MODULES
from runner.walk.putting_back import Losses, put_back

_BASE = "environment"

MASK_KEY, MASK_METHOD = "action_mask", "action_masks"
IN_INFO, BY_METHOD, IN_OBSERVATION = f'info["{MASK_KEY}"]', "action_masks()", f'observation["{MASK_KEY}"]'

# Beyond these, it is a table or a buffer and no statistic.
_MAX_DEPTH, _MAX_KEYS, _MAX_ELEMENTS = 2, 500, 2**17
_NOT_THE_USERS = ("gymnasium", "gym", "runner", *sys.stdlib_module_names)
_NOT_ENTERED = (gymnasium.Env, VectorEnv, gymnasium.Space, type, ModuleType, FunctionType)


class Adapter(gymnasium.Env):
    """Makes a Gymnasium environment of `adapted`, which was written for another API."""

    adapted: Any


class Layers:
    """The layers of one environment. Without `uses_hooks`, their own `get_state` and `set_state` are ignored.

    Attributes:
        base: The Gymnasium environment beneath all of its wrappers.
        wrappers: From the innermost outwards, by class name. A second one of a class is "Name#2".
        core: What the user wrote: `base`, or the environment inside it if `base` is an Adapter.
        innermost: `core` without any wrappers of the old gym.
        hooked: The layers that have `get_state` and `set_state`, by the same names.
        copies: For a SyncVectorEnv, the layers of each copy in it.
        losses: What the last `set_state` could not bring back.
    """

    def __init__(self, env: Any, *, uses_hooks: bool = True) -> None:
        chain: list[Any] = [env]
        while hasattr(chain[0], "env") and getattr(chain[0], "unwrapped", None) is not chain[0]:
            chain.insert(0, chain[0].env)
        self.outermost, self.is_batch = env, isinstance(env, VectorEnv)
        self.base: Any = chain[0]
        self.core: Any = self.base.adapted if isinstance(self.base, Adapter) else self.base
        self.innermost: Any = getattr(self.core, "unwrapped", self.core) if self.core is not self.base else self.base
        self.wrappers: dict[str, Any] = {}
        seen: collections.Counter[str] = collections.Counter()
        for wrapper in chain[1:]:
            seen[name := type(wrapper).__name__] += 1
            self.wrappers[name if seen[name] == 1 else f"{name}#{seen[name]}"] = wrapper
        every = ({_BASE: self.core} if self.innermost is self.core else {}) | self.wrappers
        self.hooked = {name: layer for name, layer in every.items() if uses_hooks and has_hooks(layer)}
        self._attributes = {
            f"{name}.{path}": (wrapper, path)
            for name, wrapper in self.wrappers.items()
            for path in stock.attributes_of(wrapper)
        } | {f"{_BASE}.{path}": (self.base, path) for path in stock.attributes_of_batch(self.base)}
        self._learned = _Learned.by_wrappers(self.wrappers)
        self._in_common = _Learned.in_common((self.innermost, *self.wrappers.values()))
        self.copies = list(map(Layers, self.base.envs)) if isinstance(self.base, SyncVectorEnv) else []
        self.losses = Losses()
        self._baseline: Baseline | None = None
        for each in (*chain, self.core, self.innermost, getattr(self.base, "spec", None)):
            contents.leave_out(each)

    def watch(self, *, with_modules: bool) -> None:
        """From now on, what changes in the layers that have hooks is saved, even if their hooks leave it out."""
        MODULES.include(type(layer).__module__ for layer in self.hooked.values())
        self._baseline = Baseline(self._by_class_name(self.hooked) | (MODULES.loaded() if with_modules else {}))

    def held(self) -> Held:
        layers = {_BASE: self.innermost} | self.wrappers
        return held_by(Baseline(self._by_class_name({k: v for k, v in layers.items() if not stock.is_stock(v)})))

    def _by_class_name(self, layers: dict[str, Any]) -> dict[str, Any]:
        return {type(layer).__name__ if name == _BASE else name: layer for name, layer in layers.items()}

    def attributes(self) -> list[Any]:
        layers = (self.innermost, *self.wrappers.values())
        return [value for layer in layers for value in getattr(layer, "__dict__", {}).values()]

    def all(self) -> list[Any]:
        return [self.base, *self.wrappers.values()]

    def of_kind(self, kind: type) -> list[Any]:
        return [wrapper for wrapper in self.wrappers.values() if isinstance(wrapper, kind)]

    def may_change_rewards(self) -> bool:
        return self.innermost is not self.core or any(map(stock.may_change_rewards, self.wrappers.values()))

    def restore_points(self, reseed_after_steps: int | None, built_by: BuiltBy) -> RestorePoints:
        """The quickest way to resume that leaves the task as it is, unless the user has asked for reseeding."""
        if self.is_batch:  # Its copies never reset together.
            has_state = _BASE in self.hooked or stock.attributes_of_batch(self.base)
            return RestorePoints("state") if has_state and self._can_save_wrappers() else FIRST_SEED
        if reseed_after_steps:
            return RestorePoints("seed", reseed_after_steps)
        if not self._can_save_wrappers():
            return FIRST_SEED
        before_resets = RestorePoints("reset", STEPS_BETWEEN_RESTORE_POINTS)
        if _BASE in self.hooked:
            # The frames of an open video are too many to save, so its episode is replayed.
            return before_resets if self.of_kind(RecordVideo) else RestorePoints("state")
        remembers = self.hooked or any(map(stock.outlasts_episodes, self.wrappers.values()))
        # Even an argument can make each build a different task, as FrozenLake's random map does.
        if (remembers or built_by != "plain") and stock.keeps_only_its_generator(self.base):
            return before_resets
        return FIRST_SEED if built_by == "user" else RestorePoints("seed", STEPS_BETWEEN_RESTORE_POINTS)

    def get_state(self, *, with_base: bool) -> State:
        state = {name: layer.get_state() for name, layer in self.hooked.items() if with_base or name != _BASE}
        if with_base and self._baseline:
            state[FOUND] = changes(self._baseline, state)
        state |= {name: _read(*attribute) for name, attribute in self._attributes.items()}
        # Gymnasium owns this generator, so the user's state need not include it. Reading `np_random` would create one.
        if with_base and isinstance(generator := getattr(self.core, "_np_random", None), np.random.Generator):
            state["np_random"] = generator
        return as_saved(state)

    def set_state(self, state: State) -> bool:
        """Restores each layer that has a part in `state`. Returns whether the parts matched these layers exactly."""
        state = snapshot(state)
        found = state.pop(FOUND, None)
        self._learned.load(state)
        for name in self._attributes.keys() & state.keys():
            _write(*self._attributes[name], state[name])

        def call_hooks() -> None:
            for name, layer in self.hooked.items():
                if name in state:
                    layer.set_state(restored(state[name]))

        if self._baseline and found is not None:
            self.losses = put_back(self._baseline, found, state, call_hooks)
        else:
            call_hooks()
        if generator := state.pop("np_random", None):
            # In place, since the environment may hold another reference to its generator.
            self.core.np_random.bit_generator.state = generator.bit_generator.state
        return self._can_save_wrappers() and state.keys() == self.hooked.keys() | self._attributes.keys()

    def statistics(self) -> Statistics:
        learned = self._learned.changed() | self._in_common.changed()
        learned |= self.copies[0].statistics() if self.copies else {}
        return learned | {
            name: np.array(_read(wrapper, path))
            for name, (wrapper, path) in self._attributes.items()
            if path in stock.STATISTICS.get(stock.known_wrapper_name(wrapper) or "", ())
        }

    def freeze(self, statistics: Statistics) -> None:
        """Makes the normalizing wrappers use these statistics. Gymnasium's then never update them."""
        for each in self.copies:
            each.freeze(statistics)
        self._learned.load(statistics)
        self._in_common.load(statistics)
        for name in self._attributes.keys() & statistics.keys():
            wrapper, path = self._attributes[name]
            _write(wrapper, path, np.array(statistics[name]))
            wrapper.update_running_mean = False

    def _can_save_wrappers(self) -> bool:
        return all(name in self.hooked or stock.is_known(each) for name, each in self.wrappers.items())


def has_hooks(layer: object) -> bool:
    """Whether the layer has `get_state()` and `set_state(state)`.

    It looks at the class, since old wrappers forward unknown attributes, and at the signatures, since MuJoCo has an
    unrelated `set_state(qpos, qvel)`.
    """
    try:
        inspect.signature(type(layer).get_state).bind(layer)  # type: ignore[attr-defined]
        inspect.signature(type(layer).set_state).bind(layer, {})  # type: ignore[attr-defined]
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def _read(wrapper: object, path: str) -> Any:
    value = operator.attrgetter(path)(wrapper)
    return list(value) if isinstance(value, collections.deque) else value


def _write(wrapper: object, path: str, value: Any) -> None:
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, wrapper)
    old = getattr(owner, name)
    if isinstance(old, collections.deque):
        value = collections.deque(value, old.maxlen)
    elif type(old) is float and isinstance(value, np.ndarray) and not value.shape:
        value = value.item()  # As an array, a count would widen the float32 statistics that it is mixed with.
    setattr(owner, name, value)


class _Learned:
    """The numbers outside the policy that training has moved and that its score depends on, such as running means.

    They lie in the user's observation wrappers, or are shared through the user's classes and modules. They are saved
    with each policy, and its evaluations start from them. `owners` are newly built objects, by name.
    """

    _shared: ClassVar[dict[tuple[type, ...], "_Learned"]] = {}

    def __init__(self, owners: Mapping[str, Any]) -> None:
        self._owners = owners
        self._built = self._numbers()

    @classmethod
    def by_wrappers(cls, wrappers: Mapping[str, Any]) -> "_Learned":
        own = {name: each for name, each in wrappers.items() if not stock.known_wrapper_name(each)}
        return cls(
            {
                name: each
                for name, each in own.items()
                if isinstance(each, gymnasium.ObservationWrapper | VectorObservationWrapper)
            }
        )

    @classmethod
    def in_common(cls, layers: Iterable[Any]) -> "_Learned":
        """In the classes of these layers and in their modules, since the first such environment was built."""
        kinds = tuple(type(each) for each in layers if not stock.is_stock(each))
        if kinds not in cls._shared:
            bases = [base for kind in kinds for base in kind.__mro__]
            own = [base for base in bases if base.__module__.partition(".")[0] not in _NOT_THE_USERS]
            modules = {each.__module__: sys.modules[each.__module__] for each in own if each.__module__ in sys.modules}
            cls._shared[kinds] = cls({f"{each.__module__}:{each.__name__}": each for each in own} | modules)
        return cls._shared[kinds]

    def changed(self) -> dict[str, np.ndarray]:
        """Settings are left out, since an evaluation may have others."""
        numbers = self._numbers()
        return {name: now for name, now in numbers.items() if not np.array_equal(now, self._built.get(name, ()))}

    def load(self, statistics: Statistics) -> None:
        for name, owner, key, old in list(self._slots()) if statistics else ():
            if name in statistics and not (_is_numeric(old) and np.array_equal(old, statistics[name])):
                array = np.array(statistics[name])
                new = array.item() if not array.shape and not isinstance(old, np.ndarray | np.number) else array
                if isinstance(owner, dict):
                    owner[key] = new
                else:
                    (setattr if isinstance(owner, type) else object.__setattr__)(owner, key, new)

    def _numbers(self) -> dict[str, np.ndarray]:
        arrays = {name: np.asarray(value) for name, _, _, value in self._slots() if _is_numeric(value)}
        return {
            name: array.copy()
            for name, array in arrays.items()
            if array.dtype.kind in "fiu" and array.size <= _MAX_ELEMENTS and np.isfinite(array).all()
        }

    def _slots(self) -> Iterator[tuple[str, Any, Any, Any]]:
        """What the owners and their helpers hold: each with its name, its owner, its key there and its value."""
        queue = [(f"{FOUND}/{name}", owner, 0) for name, owner in self._owners.items()]
        for prefix, owner, depth in queue:
            with contextlib.suppress(TypeError):  # It has no attributes.
                held = owner if isinstance(owner, dict) else vars(owner)
                for key, value in list(held.items()) if len(held) <= _MAX_KEYS else ():
                    if key not in ("env", "_saved_kwargs", "__builtins__"):
                        yield (name := f"{prefix}/{key}"), owner, key, value
                        if depth < _MAX_DEPTH and not isinstance(value, _NOT_ENTERED):
                            queue.append((name, value, depth + 1))


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.ndarray)


class MaskSource(NamedTuple):
    """The layer that tells the legal actions, where `info` does not. `form` is BY_METHOD or IN_OBSERVATION.

    With `is_of_copies`, it is a batch whose copies have the method.
    """

    form: str
    layer: Any
    is_of_copies: bool = False

    def ask(self) -> Any:
        """For BY_METHOD."""
        given = self.layer.call(MASK_METHOD) if self.is_of_copies else getattr(self.layer, MASK_METHOD)
        return given() if callable(given) else given


def find_mask(layers: Layers) -> MaskSource | None:
    """The outermost one. Beneath a wrapper that changes the action space, a mask would speak of other actions."""
    chain = [*reversed(layers.wrappers.values()), layers.base]
    _, actions = spaces_of(chain[0])
    if isinstance(actions, spaces.Box):
        return None
    chain = list(itertools.takewhile(lambda layer: spaces_of(layer)[1] == actions, chain))
    for layer in chain:
        owner = layers.core if layer is layers.base else layer
        if isinstance(getattr(type(owner), MASK_METHOD, None), property) or callable(getattr(owner, MASK_METHOD, None)):
            return MaskSource(BY_METHOD, owner)
        if isinstance(owner, SyncVectorEnv | AsyncVectorEnv) and all(owner.call("has_wrapper_attr", MASK_METHOD)):
            return MaskSource(BY_METHOD, owner, is_of_copies=True)
    showing = [each for each in chain if _mask_space(each) is not None]
    # A wrapper that stacks observations stacks their masks too.
    unstacked = [each for each in showing if _mask_space(each).shape == _mask_space(showing[-1]).shape]
    return MaskSource(IN_OBSERVATION, unstacked[0]) if unstacked else None


def _mask_space(layer: Any) -> Any:
    space, _ = spaces_of(layer)
    return space.get(MASK_KEY) if isinstance(space, spaces.Dict) else None


class Videos:
    """Keeps RecordVideo from overwriting a file, as each copy of an environment names its videos alike."""

    def __init__(self, layers: Layers, options: SimulatorOptions) -> None:
        self._recorders: list[Any] = layers.of_kind(RecordVideo)
        for recorder in self._recorders:
            if not options.records:
                recorder.episode_trigger = recorder.step_trigger = None
            if options.number:
                recorder.name_prefix += f"-env{options.number}"

    @property
    def span_episodes(self) -> bool:
        """Whether a video is open that the next reset will not finish."""
        return any(each.recording and math.isfinite(each.video_length) for each in self._recorders)

    def drop_open(self) -> None:
        for recorder in self._recorders:
            _drop(recorder)

    def set_replaying(self, is_replaying: bool) -> None:
        """Drops videos that end during a replay, as they are on disk already. One still open after it is kept."""
        for recorder in self._recorders:
            was_replaying = vars(recorder).pop("stop_recording", None)
            if is_replaying:
                if recorder.recording and not was_replaying:  # The run has ended, and plays on for its witness.
                    recorder.stop_recording()
                recorder.stop_recording = functools.partial(_drop, recorder)


def _drop(recorder: RecordVideo) -> None:
    recorder.recording, recorder.recorded_frames = False, []
