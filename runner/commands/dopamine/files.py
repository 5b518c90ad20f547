"""Finds the files of a Dopamine iteration, and reads its arrays, pickles and replay."""

import collections
import contextlib
import dataclasses
import gzip
import math
import os
import pickle
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from runner.interface.agent import TimeStep
from runner.interface.specs import EnvSpec
from runner.storage.finding import is_checkpoint, nearby, require_exists
from runner.storage.layout import Location
from runner.storage.saved_run import SavedRun
from runner.system.errors import DamageError, RefusedError, UsageError, require

_FOLDER = "checkpoints"
_VARIABLES = r"tf_ckpt-(\d+)\..+"
_NUMBERED = re.compile(r"(?:tf_ckpt-|(?:.+_)?ckpt\.|sentinel_checkpoint_complete\.|log_)(\d+)(?:\..+)?")

_WITHOUT_IT = "To import the network alone:  add --weights_only"

_COLUMNS = ("$store$_observation", "$store$_action", "$store$_reward", "$store$_terminal")
_HANABI_COLUMNS = ("observations", "actions", "rewards", "terminals", "legal_actions")

NO_SLOT = -1

_BYTES_AT_ONCE = 2**22


@dataclasses.dataclass(frozen=True)
class Iteration:
    """The files need not exist: Dopamine's published checkpoints are the variables alone."""

    folder: Path
    number: int

    @property
    def variables(self) -> Path:
        """The prefix of TensorFlow's files."""
        return self.folder / f"tf_ckpt-{self.number}"

    @property
    def counters(self) -> Path:
        return self.folder / f"ckpt.{self.number}"

    def replay_file(self, name: str) -> Path:
        return self.folder / f"{name}_ckpt.{self.number}.gz"


def find(path: Path) -> Iteration:
    """A numbered file means its iteration. A folder, or another file in it, means the newest complete one."""
    numbered = None if os.path.isdir(path) else _NUMBERED.fullmatch(path.name)
    if not (numbered and os.path.exists(path.parent)):
        require_exists(Location(path))
    start = path if os.path.isdir(path) else path.parent
    folders = [start, start / _FOLDER]
    if start.resolve().name == "logs":
        folders.append(start.resolve().parent / _FOLDER)
    folder = next((each for each in folders if _numbers(each, _VARIABLES)), None)
    if folder is None:
        is_ours = SavedRun(start).entries() or SavedRun(start.parent).entries() or is_checkpoint(start)
        require(not is_ours, f"{path} is from this runner, not Dopamine. To start a run from it, use fork.")
        raise UsageError(
            f"{start} holds no TensorFlow checkpoint of Dopamine: looked for tf_ckpt-N.index there and in "
            f"{_FOLDER}/. Those of its JAX agents cannot be imported.{nearby(Location(start))}"
        )

    saved = _numbers(folder, _VARIABLES)
    complete = saved & _numbers(folder, r"sentinel_checkpoint_complete\.(\d+)")
    number = int(numbered[1]) if numbered else max(complete or saved)
    listing = ", ".join(map(str, sorted(saved)))
    require(number in saved, f"{folder} has no weights of iteration {number}. It has those of: {listing}.")
    return Iteration(folder, number)


def _numbers(folder: Path, pattern: str) -> set[int]:
    try:
        matches = [re.fullmatch(pattern, name) for name in os.listdir(folder)]
    except (FileNotFoundError, NotADirectoryError):
        return set()
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}.") from None
    return {int(match[1]) for match in matches if match}


def damaged(path: Path, why: object, way_out: str = _WITHOUT_IT) -> DamageError:
    return DamageError(
        f"Cannot import {path}: {str(why).rstrip('.')}.\n"
        f"Copy it again, or pass a file of another iteration. {way_out}".rstrip()
    )


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns what a missing, short or altered file raises into an error that names it."""
    try:
        yield
    except EOFError:
        raise damaged(path, "it is cut short") from None
    except OSError as error:
        raise damaged(path, error.strerror or f"it is damaged ({error})") from None
    except (ValueError, zlib.error) as error:
        raise damaged(path, f"it is damaged ({error})") from None


class _Priorities(NamedTuple):
    """Square roots of losses."""

    by_slot: np.ndarray
    highest: float


def has_replay(iteration: Iteration) -> bool:
    """One without its frames, which people delete for their size, counts as none."""
    return any(iteration.replay_file(columns[0]).exists() for columns in (_COLUMNS, _HANABI_COLUMNS))


class SavedReplay:
    """Dopamine's replay, told again as the time steps that would have filled it.

    Its row holds a frame, the action taken there and what came of that. Ours holds an action, what came of it and the
    next frame. It keeps no episode's last frame, and pads each episode's start with a stack's worth of zero rows.
    """

    def __init__(self, iteration: Iteration, spec: EnvSpec) -> None:
        self._iteration, self._spec = iteration, spec
        is_hanabi = iteration.replay_file(_HANABI_COLUMNS[0]).exists()
        self._columns = [
            _PackedArray(iteration.replay_file(name)) for name in (_HANABI_COLUMNS if is_hanabi else _COLUMNS)
        ]
        self._capacity = self._columns[0].length
        # The fork keeps a whole history in each row, and so needs no padding.
        self._padding = 0 if is_hanabi else spec.observation.frames - 1
        observation = spec.observation if is_hanabi else spec.observation.frame
        for column, size in zip(self._columns, (math.prod(observation.shape), 1, 1, 1, *spec.mask.shape), strict=False):
            if (column.length, column.row_size) != (self._capacity, size):
                shapes = f"{column.length:,} rows of {column.row_size:,}, not {self._capacity:,} of {size:,}"
                raise damaged(column.path, f"it holds {shapes}")

        counter = _PackedArray(iteration.replay_file("add_count"))
        [added] = (max(0, int(row[0])) for row in counter.rows([range(1)]))
        cursor = added % self._capacity
        self._spans = [range(cursor, self._capacity), range(cursor)] if added >= self._capacity else [range(cursor)]
        self._has_wrapped = added > self._capacity
        self.length = sum(map(len, self._spans))

    def time_steps(self) -> Iterator[tuple[int, TimeStep]]:
        """Oldest first, each with the slot that held its frame. Rows that close an episode have NO_SLOT."""
        observation, all_legal = self._spec.observation, np.ones(self._spec.mask.shape, bool)
        frame_size = math.prod(observation.frame.shape)
        blanks = [np.zeros(observation.frame.shape, observation.dtype)] * observation.frames
        stack = collections.deque(blanks, observation.frames)
        ends = self._episode_ends()
        # The oldest episode may have lost its start, and without that its first stacks cannot be rebuilt.
        to_skip = math.inf if self._has_wrapped and observation.frames > 1 else self._padding
        before: tuple[int, float] | None = None

        slots = (slot for span in self._spans for slot in span)
        rows = zip(slots, *(column.rows(self._spans) for column in self._columns), strict=True)
        for slot, frame, [action], [reward], [terminal], *legal in rows:
            if to_skip:
                to_skip -= 1
            else:
                self._check(slot, action, reward)
                stack.append(frame[-frame_size:].astype(observation.dtype).reshape(observation.frame.shape))
                stacked = np.concatenate(stack, axis=-1)
                yield slot, _time_step(stacked, legal[0] == 0 if legal else all_legal, before)
                before = (action, reward)
                if terminal:  # Nothing is bootstrapped from here, so any observation will do.
                    yield NO_SLOT, _time_step(stacked, all_legal, before, terminated=True)
            if terminal or slot in ends:
                stack.extend(blanks)
                to_skip, before = self._padding, None

    def priorities(self) -> _Priorities | None:
        path = self._iteration.replay_file("sum_tree")
        if not path.exists():
            return None
        match load_pickle(path):
            case {"nodes": [*_, np.ndarray() as leaves], "max_recorded_priority": float() | int() as highest}:
                values = np.append(leaves, highest)
                if leaves.size >= self._capacity and np.isfinite(values).all() and values.min() >= 0:
                    return _Priorities(values[: self._capacity], highest)
        raise damaged(path, f"it holds no priorities for {self._capacity:,} rows")

    def _episode_ends(self) -> set[int]:
        """Newer versions can end an episode without a terminal row."""
        path = self._iteration.replay_file("episode_end_indices")
        ends = load_pickle(path) if path.exists() else set()
        if not isinstance(ends, set):
            raise damaged(path, "it holds no set of rows")
        return ends

    def _check(self, slot: int, action: int, reward: float) -> None:
        if not 0 <= action < self._spec.mask.shape[0]:
            raise damaged(self._columns[1].path, f"row {slot:,} holds the action {action}, which the network lacks")
        if not math.isfinite(reward):
            raise damaged(self._columns[2].path, f"row {slot:,} holds the reward {reward}")


def _time_step(
    observation: np.ndarray, mask: np.ndarray, before: tuple[int, float] | None, terminated: bool = False
) -> TimeStep:
    """`before` is the action that led here and its reward, or None at an episode's start."""
    action, reward = before or (0, 0.0)
    return TimeStep(
        stream=np.array([0]),
        action=np.array([action], np.int32),
        reward=np.array([reward], np.float32),
        observation=observation[None],
        mask=mask[None],
        first=np.array([before is None]),
        terminated=np.array([terminated]),
        truncated=np.array([False]),
    )


class _PackedArray:
    """A gzipped .npy file, read a little at a time: an Atari replay unpacks to 7 GB."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading(path), gzip.open(path) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, is_fortran, self._dtype = read_header(file)
            if is_fortran or self._dtype.kind not in "biuf" or min(shape, default=1) < 1:
                raise ValueError("it holds no plain array of numbers")
            self._first_byte = file.tell()
        self.length, self.row_size = shape[0] if shape else 1, math.prod(shape[1:])

    def rows(self, spans: list[range]) -> Iterator[np.ndarray]:
        """Yields the rows of each span in turn, flattened."""
        row_bytes = self.row_size * self._dtype.itemsize
        at_once = max(1, _BYTES_AT_ONCE // row_bytes)
        with _reading(self.path), gzip.open(self.path) as file:
            for span in spans:
                file.seek(self._first_byte + span.start * row_bytes)
                for start in span[::at_once]:
                    wanted = min(at_once, span.stop - start) * row_bytes
                    data = file.read(wanted)
                    if len(data) < wanted:
                        raise EOFError
                    yield from np.frombuffer(data, self._dtype).reshape(-1, self.row_size)
                # Only at its end does gzip compare its checksum.
                while span is spans[0] and file.read(_BYTES_AT_ONCE):
                    pass


def load_pickle(path: Path) -> Any:
    """Reads a pickle without running anything that it names. A SumTree comes as the dictionary of its attributes.

    Even NumPy's own constructors are withheld, since they can be made to take bytes for pointers. Each name that
    Dopamine's files use gets a stand-in, which builds only arrays of numbers and plain values.
    """
    with _reading(path), (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        try:
            value = _Unpickler(file, encoding="latin1").load()
        except _NotPlainError as error:
            raise RefusedError(
                f"Cannot import {path}: this pickle {error}, but Dopamine's hold only arrays of numbers and plain "
                f"values. Nothing in it was run.\n{_WITHOUT_IT}"
            ) from None
        except (EOFError, OSError):
            raise
        except Exception as error:  # Unpickling damaged bytes can raise almost anything.
            raise ValueError(str(error) or type(error).__name__) from None
        file.read()  # Only at its end does gzip compare its checksum.
    return vars(value) if isinstance(value, _Attributes) else value


class _NotPlainError(Exception):
    """Its text says what the pickle asks for."""


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biuf][1248]", code):
            raise _NotPlainError(f"holds an array of the type {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, data = state
        array = _from_buffer(data, dtype, shape)
        state = (1, array.shape, array.dtype, bool(is_fortran), array.tobytes())
        super().__setstate__(state)


class _Attributes:
    """Replaces a SumTree."""


def _bytes(data: bytes | str = b"", _encoding: str = "") -> bytes:
    """Python 2 had no bytes, so its strings are read as Latin-1, which gives each byte back."""
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


def _from_buffer(data: bytes | str, dtype: _Dtype, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    return np.frombuffer(_bytes(data), dtype.dtype).reshape(shape, order=order)


_STAND_INS: dict[str, Callable[..., Any] | None] = {
    r"numpy\.ndarray|(__builtin__|builtins)\.object": None,  # Only ever passed to one of the others.
    r"numpy\.dtype": _Dtype,
    r"numpy\._?core\.multiarray\._reconstruct": lambda *_: _Array((0,), np.uint8),
    r"numpy\._?core\.multiarray\.scalar": lambda dtype, data: _from_buffer(data, dtype, ()).item(),
    r"numpy\._?core\.numeric\._frombuffer": _from_buffer,
    r"(__builtin__|builtins)\.set": set,
    r"(__builtin__|builtins)\.bytes|_codecs\.encode": _bytes,
    r"copy_?reg\._reconstructor": lambda *_: _Attributes(),
    r"(\w+\.)*sum_tree\.SumTree": _Attributes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        for pattern, stand_in in _STAND_INS.items():
            if re.fullmatch(pattern, full_name):
                return stand_in
        raise _NotPlainError(f"names {full_name!r}")
