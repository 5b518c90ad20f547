"""Restores the environments that the walk cannot see into: those with native state, and those in other processes.

Their calls are noted, and a resume makes them again. The user's wrappers stay outside, and the walk saves those.
Nothing here changes a seed or a draw of an environment that has been seeded.
"""

import contextlib
import functools
import json
import operator
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from zlib_ng.zlib_ng import crc32

from runner.envs import stock
from runner.envs.layers import has_hooks
from runner.interface import seeds
from runner.interface.packing import as_saved, as_text, from_text
from runner.interface.restoring import restored
from runner.interface.state import Blob, State, as_array, named_leaves, raw_bytes
from runner.system.console import Progress, say
from runner.system.errors import RunnerError
from runner.walk.contents import leave_out

# The calls that may change an environment, beside its steps.
_CALLS = ("reset", "seed", "set_options", "set_attr", "env_method", "call")
_STEPS_BETWEEN_CHECKSUMS, _STEPS_BETWEEN_MARKS = 64, 2000
_CHUNK_BYTES = 2**17
_AS_GIVEN: dict[str, Callable[[np.ndarray], Any]] = {
    "array": np.array,
    "number": lambda array: array[()],
    "plain": np.ndarray.item,
}


class Hook:
    """Takes the place of one object's method, and calls `function`. A copy or a pickle of the object is without it."""

    def __init__(self, owner: Any, name: str, function: Callable[..., Any], keeper: object) -> None:
        self.real, self.function, self.keeper = getattr(owner, name), function, keeper
        self._owner, self._name, self.__wrapped__ = owner, name, self.real  # The last gives it its signature.
        leave_out(self)
        vars(owner)[name] = self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self._owner), self._name), self._owner)


def arrays_in(value: Any) -> list[np.ndarray]:
    """The numbers in an action or an observation."""
    leaves = [value] if type(value) is np.ndarray else map(as_array, named_leaves([value]).values())
    return [array for array in leaves if array.dtype.kind in "biuf"]


class _Bytes:
    """They only grow. Full chunks are blobs, so that a save writes only what is new."""

    def __init__(self, state: State | None = None) -> None:
        self._full: list[Blob] = list(state["full"]) if state else []
        self._open = bytearray(state["open"].arrays["bytes"].tobytes() if state else b"")

    def __len__(self) -> int:
        return len(self._full) * _CHUNK_BYTES + len(self._open)

    def append(self, data: bytes) -> None:
        self._open += data
        while len(self._open) >= _CHUNK_BYTES:
            self._full.append(Blob({"bytes": np.frombuffer(self._open[:_CHUNK_BYTES], np.uint8)}))
            del self._open[:_CHUNK_BYTES]

    def since(self, start: int) -> bytes:
        first, skipped = divmod(start, _CHUNK_BYTES)
        return b"".join([*(each.arrays["bytes"].tobytes() for each in self._full[first:]), self._open])[skipped:]

    def get_state(self) -> State:
        return {"full": list(self._full), "open": Blob({"bytes": np.frombuffer(bytes(self._open), np.uint8)})}


class _Attributes:
    """Finds those of an environment that were set between two of its calls, as by a curriculum."""

    def __init__(self, env: Any) -> None:
        self._now: dict[str, Any] = vars(env)
        self.ever_set: set[str] = set()
        self.look()

    def look(self) -> None:
        self._then = self._now.copy()

    def set_since_the_look(self, also: Collection[str]) -> str:
        """As text, if there are any. What cannot be saved, such as a window, is left out."""
        now, then, plain = self._now, self._then, {}
        if not also and len(now) == len(then) and all(map(operator.is_, now.values(), then.values())):
            return ""
        for name in (name for name, each in now.items() if name in also or each is not then.get(name, self)):
            with contextlib.suppress(RunnerError):
                plain[name] = as_text({"value": now[name]})
        self.ever_set |= plain.keys()
        self.look()
        return json.dumps(plain) if plain else ""

    def set_again(self, text: str) -> None:
        values = {name: restored(from_text(each))["value"] for name, each in json.loads(text).items()}
        self._now |= values
        self.ever_set |= values.keys()


class _Mark(NamedTuple):
    """A place in a journal. `emulator` is the state of an Atari there, in hex."""

    steps: int = 0
    actions: int = 0
    calls: int = 0
    checksum: int = 0
    emulator: str = ""


class Journal:
    """Notes the calls of one environment from now on. One that has `get_state` and `set_state` is saved by those.

    Attributes:
        seconds: What its steps have taken in this process.
        may_skip: Whether it keeps so little across a reset that a replay can begin at a recent one.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.seconds, self.steps = env, 0.0, 0
        self._is_single = isinstance(env, gymnasium.Env) and not isinstance(env, gymnasium.vector.VectorEnv)
        self._is_atari = type(env).__module__ == "ale_py.env"
        self._saves_itself = has_hooks(env)
        self.may_skip = self._saves_itself or self._is_atari or stock.keeps_only_its_generator(env)
        self._actions, self._calls, self._checksum = _Bytes(), _Bytes(), 0
        self._kind: tuple[Any, ...] | None = None  # Of the last action.
        self._after_a_draw: list[Any] = [None, None]  # The global generators, and the environment's own.
        self._attributes = _Attributes(env)
        self._marks: list[_Mark] = []  # Before the first reset, and before a recent one.
        self._built = _Mark()
        self._pending: State | None = None
        self._is_inside = self._was_reset = self._has_missed_a_call = False
        self.was_stepped_before = False
        # Stable-baselines3's wrappers call the two halves of a step.
        is_halved = hasattr(env, "step_wait") and not isinstance(env, gymnasium.vector.VectorEnv)
        functions: dict[str, Callable[..., Any]] = {}
        functions |= {name: functools.partial(self._call, name) for name in _CALLS if hasattr(type(env), name)}
        functions |= {"step_async": self._send, "step_wait": self._receive} if is_halved else {"step": self._step}
        self._hooks = {name: Hook(env, name, function, self) for name, function in functions.items()}
        if self._saves_itself:
            self.stop_noting()

    def __str__(self) -> str:
        return str(getattr(vars(self.env).get("spec"), "id", None) or type(self.env).__name__)

    @classmethod
    def of(cls, env: Any) -> "Journal":
        """It makes one, unless the environment has it already."""
        method = vars(env).get("reset")
        while isinstance(method, Hook):
            if isinstance(method.keeper, cls):
                return method.keeper
            method = method.real
        return cls(env)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The calls inside `with` are not noted."""
        was_inside, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = was_inside

    def stop_noting(self) -> None:
        for hook in self._hooks.values():
            hook.function = hook.real

    def note_as_built(self) -> None:
        """The calls so far are those that the user's code makes at each start, before its loop."""
        self._catch_up()
        self._attributes = _Attributes(self.env)  # Each start sets those so far by itself.
        self._built = self._here()

    def get_state(self) -> State:
        self._catch_up()
        self._note_attributes()
        generator = as_text({"bits": self.env.np_random.bit_generator.state} if self._is_single else {})
        if self._saves_itself:
            return {"own": as_saved(self.env.get_state()), "generator": generator}
        return {
            "actions": self._actions.get_state(),
            "calls": self._calls.get_state(),
            "generator": generator,
            **{name: list(mark) for name, mark in (("built", self._built), ("end", self._here()))},
            "marks": list(map(list, self._marks)),
        }

    def restore(self, state: State, *, when_needed: bool = False) -> bool:
        """Returns whether the calls gave what they first did. `when_needed` puts that off until the next call."""
        if when_needed and "own" not in state and not self._workers_write_files():
            self._pending = state
            return True
        is_same = True
        if "own" in state:
            self.env.set_state(restored(state["own"]))
        else:
            is_same = self._replay_any(state)
        if self._is_single:
            self.env.np_random.bit_generator.state = from_text(state["generator"])["bits"]
        self._attributes.look()
        return is_same

    def _step(self, action: Any) -> Any:
        if self._is_inside:
            return self._hooks["step"].real(action)
        self._catch_up()
        self._note_attributes()
        noted = self._noted_action(action)  # Before the environment can change it.
        began, result = time.perf_counter(), self._watching_draws(self._hooks["step"].real, action)
        self.seconds += time.perf_counter() - began
        self._append_action(noted)
        return self._after_a_step(result)

    def _send(self, action: Any) -> None:
        self._catch_up()
        self._append_action(self._noted_action(action))
        self.seconds -= time.perf_counter()
        self._hooks["step_async"].real(action)

    def _receive(self) -> Any:
        result = self._hooks["step_wait"].real()
        self.seconds += time.perf_counter()
        return self._after_a_step(result)

    def _call(self, name: str, *arguments: Any, **options: Any) -> Any:
        real = self._hooks[name].real
        if self._is_inside:
            return real(*arguments, **options)
        self._catch_up()
        self._note_attributes()
        if name == "reset":
            options = self._before_a_reset(options)
        try:
            text = as_text({"arguments": list(arguments), "options": options})
        except RunnerError:
            text = ""
            if not self._has_missed_a_call:
                say(f"What {name}() is given cannot be saved, so a resume of {self} is refused if it matters.")
            self._has_missed_a_call = True
        result = self._watching_draws(real, *arguments, **options)
        if text:
            self._append_call(name, text)
        if name == "reset":
            self._add_to_checksum(result)
        return result

    def _before_a_reset(self, options: dict[str, Any]) -> dict[str, Any]:
        if not self._was_reset and not self._is_single and options.get("seed") is None and self._is_unseeded():
            seed = int.from_bytes(os.urandom(4)) >> 2
            say(f"{self} was never seeded. It gets the seed {seed}, so that a resume can replay it.")
            if "step_async" in self._hooks:
                self.env.seed(seed)
            else:
                options = options | {"seed": seed}
        if not self._was_reset and hasattr(self.env, "_seeds"):  # Stable-baselines3 may have drawn them already.
            self._append_call("seeds", as_text({"_seeds": self.env._seeds, "_options": self.env._options}))
        self._was_reset = True
        if self.may_skip and (not self._marks or self.steps >= self._marks[-1].steps + _STEPS_BETWEEN_MARKS):
            emulator = self.env.ale.cloneState(include_rng=True).serialize().hex() if self._is_atari else ""
            self._marks = [*self._marks[:1], self._here()._replace(emulator=emulator)]
            self._kind, self._after_a_draw = None, [None, None]  # So that what follows stands alone.
            self._note_attributes(self._attributes.ever_set)
        return options

    def _is_unseeded(self) -> bool:
        """Gymnasium notes 128 bits of entropy as the seed of a generator that was given none."""
        env = self.env
        if stock.is_envpool(env):  # It is always built with a seed.
            return False
        with self.paused():
            given = env.get_attr("np_random_seed") if hasattr(env, "get_attr") else [getattr(env, "np_random_seed", 0)]
        return all(each is None for each in getattr(env, "_seeds", ())) and all(each >= 2**64 for each in given)

    def _watching_draws(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Others draw from the same generators in between. So if a call draws, their state before it is noted."""
        self._is_inside, before = True, self._generators()
        try:
            result = call(*arguments, **options)
        finally:
            self._is_inside = False
        self._attributes.look()
        if (after := self._generators()) != before:
            for index, (then, now) in enumerate(zip(before, after, strict=True)):
                if then != now:
                    if then != self._after_a_draw[index]:
                        state = {"own": then} if index else {"global": seeds.portable_states(then)}
                        self._append_call("draw", as_text(state))
                    self._after_a_draw[index] = now
        return result

    def _note_attributes(self, also: Collection[str] = ()) -> None:
        if self._is_single and (text := self._attributes.set_since_the_look(also)):
            self._append_call("set", text)

    def _generators(self) -> tuple[Any, ...]:
        return seeds.raw_states(), self.env.np_random.bit_generator.state if self._is_single else None

    def _noted_action(self, action: Any) -> tuple[tuple[Any, ...], bytes] | str:
        """Its kind and its bytes, or for one that is no plain array its text."""
        form = "array" if type(action) is np.ndarray else "number" if isinstance(action, np.generic) else "plain"
        if form == "plain" and type(action) not in (int, float, bool):
            return as_text({"arguments": [action], "options": {}})
        array = np.asarray(action)
        return (form, array.dtype.str, array.shape), array.tobytes()

    def _append_action(self, noted: tuple[tuple[Any, ...], bytes] | str) -> None:
        self.was_stepped_before |= not self._was_reset
        if isinstance(noted, str):
            self._append_call("step", noted)
            return
        if noted[0] != self._kind:
            self._kind = noted[0]
            self._append_call("kind", json.dumps(self._kind))
        self._actions.append(noted[1])

    def _append_call(self, name: str, text: str) -> None:
        self._calls.append(f"{self.steps} {name} {text}\n".encode())

    def _after_a_step(self, result: Any) -> Any:
        self.steps += 1
        if not self.steps % _STEPS_BETWEEN_CHECKSUMS:
            self._add_to_checksum(result)
        return result

    def _add_to_checksum(self, result: Any) -> None:
        for array in arrays_in(result[0] if isinstance(result, tuple) else result):
            self._checksum = crc32(raw_bytes(array), self._checksum)

    def _here(self) -> _Mark:
        return _Mark(self.steps, len(self._actions), len(self._calls), self._checksum)

    def _catch_up(self) -> None:
        if self._pending:
            state, self._pending, generators = self._pending, None, seeds.GlobalGenerators().get_state()
            if not self.restore(state):
                say(f"{self} cannot be replayed to where the finished run left it.")
            seeds.GlobalGenerators().set_state(generators)

    def _replay_any(self, state: State) -> bool:
        """From the latest place that gives the saved checksum."""
        here, so_far = self._here(), self._calls.since(0)
        self._actions, self._calls = _Bytes(state["actions"]), _Bytes(state["calls"])
        self._built, end, self._marks = (
            _Mark(*state["built"]),
            _Mark(*state["end"]),
            [_Mark(*m) for m in state["marks"]],
        )
        is_as_built = here == self._built and self._calls.since(0).startswith(so_far)
        first = self._marks[0] if self._marks and not self._marks[0].steps else _Mark()
        starts = [*self._marks[1:], first if self._marks[1:] or not is_as_built else here]
        self._was_reset = True
        with self.paused():
            is_same = any(self._replay(start, end) for start in starts)
        self.steps, self._kind, self._after_a_draw = end.steps, None, [None, None]
        return is_same

    def _replay(self, start: _Mark, end: _Mark) -> bool:
        self.steps, self._checksum = start.steps, start.checksum
        if start.emulator:
            from ale_py import ALEState

            self.env.ale.restoreState(ALEState(bytes.fromhex(start.emulator)))
        with contextlib.closing(Progress(start.steps, end.steps, f"Replaying {self}")) as progress:
            try:
                for name, arguments, options in self._calls_since(start, end):
                    if name == "step":
                        self._after_a_step(self._real_step(*arguments))
                        progress.advance(1)
                    elif name == "reset":
                        self._add_to_checksum(self._hooks[name].real(*arguments, **options))
                    else:
                        self._hooks[name].real(*arguments, **options)
            except Exception:  # As when it is stepped past the end of an episode that has gone another way.
                return False
        return self._checksum == end.checksum

    def _calls_since(self, start: _Mark, end: _Mark) -> Iterator[tuple[str, list[Any], dict[str, Any]]]:
        """It sets the generators on the way."""
        actions, place, kind = self._actions.since(start.actions), 0, self._kind
        for line in [*self._calls.since(start.calls).decode().splitlines(), f"{end.steps} end "]:
            steps, name, text = line.split(" ", 2)
            while self.steps < int(steps):
                assert kind
                array = np.ndarray(kind[2], kind[1], actions, place)
                place += array.nbytes
                yield "step", [_AS_GIVEN[kind[0]](array)], {}
            if name == "kind":
                kind = json.loads(text)
            elif name == "draw" and "own" in (state := from_text(text)):
                self.env.np_random.bit_generator.state = state["own"]
            elif name == "draw":
                seeds.GlobalGenerators().set_state(state["global"])
            elif name == "set":
                self._attributes.set_again(text)
            elif name == "seeds":
                vars(self.env).update(from_text(text))
            elif name != "end":
                call = restored(from_text(text))
                yield name, call["arguments"], call["options"]

    def _real_step(self, action: Any) -> Any:
        if "step" in self._hooks:
            return self._hooks["step"].real(action)
        self._hooks["step_async"].real(action)
        return self._hooks["step_wait"].real()

    def _workers_write_files(self) -> bool:
        """Each start empties their logs, which only a replay fills again."""
        workers = vars(self.env).get("processes", ())
        opened = (each for worker in workers for each in Path(f"/proc/{worker.pid}/fd").glob("*"))
        return any(int(each.name) > 2 and each.is_file() and each.lstat().st_mode & stat.S_IWUSR for each in opened)
