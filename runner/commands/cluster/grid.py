"""The runs that the axes of a sweep span, and their names. It imports what the configs import, frameworks too."""

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from runner.backends.base import Setup
from runner.backends.lookup import prepare
from runner.callbacks.calling import Callbacks
from runner.commands.cluster.jobs import MAX_RUNS
from runner.commands.flags import shorthands
from runner.config import binding, parts, reading, registry, settings
from runner.config.effective import comparable, is_customized
from runner.config.values import Binding, Config, literal
from runner.envs.lookup import bound_environment, find_family
from runner.envs.settings import Environment
from runner.storage.layout import SWEEP, config_name, default_folder, name_of_configs
from runner.storage.record import Goal
from runner.system import disk, spared_files
from runner.system.console import say
from runner.system.errors import RunnerError, UsageError, require
from runner.system.secrets import hidden, hidden_in_code

_HEADING = re.compile(r"\[([^][]*)\]\s*(?:#.*)?")

_TrainingSettings: TypeAlias = dict[str, Any]

ENV, SEED, STEPS, _NAME = "Environment.id", "Run.seed", "Run.steps", "Run.name"
_MAX_SUFFIX_BYTES = 100

# What an included file or a constant stands for is not frozen, and may have changed.
_REFERS_OUTSIDE = re.compile(r"^\s*include\b|%\w", re.MULTILINE)


class Text(NamedTuple):
    """Some gin, and the file, flag or variant that it comes from."""

    source: str
    gin: str


@dataclasses.dataclass(frozen=True)
class Point:
    """One run. `problem` says why its environment cannot be found, which does not hold up the others."""

    name: str
    config: Config
    settings: _TrainingSettings
    goal: Goal
    problem: str = ""

    @property
    def steps(self) -> int:
        return self.goal.steps

    def is_saved_as(self, saved_config: str) -> bool:
        """Whether a checkpoint's config trains the same. Imports nothing that the saved one names."""
        if saved_config == self.config.text():
            return True
        try:
            return _training_settings(binding.bind(reading.read_config((), stored=saved_config))) == self.settings
        except RunnerError:
            return False


@dataclasses.dataclass(frozen=True)
class Grid:
    """In the order in which they win over each other. An empty axis leaves the config's value.

    Attributes:
        layers: For each --gin, the files to choose from.
        shorthands: The flags, like --steps, that are short for one binding in all runs.
    """

    layers: Sequence[Sequence[Text]]
    common: Sequence[Text]
    variants: Mapping[str, Text]
    bindings: Mapping[str, Sequence[Text]]
    shorthands: dict[str, Binding]
    envs: Sequence[str]
    seeds: Sequence[int]

    @spared_files.until_kept()
    def points(self) -> list[Point]:
        """Sorted by name. Spellings of one run count once. At least one has no problem."""
        axes = [*self.layers, self.variants, *self.bindings.values(), self.envs, self.seeds]
        count = math.prod(len(axis) or 1 for axis in axes)
        require(count <= MAX_RUNS, f"These axes span {count:,} runs, and a sweep takes {MAX_RUNS:,}. Split it.")
        for key, texts in self.bindings.items():
            require(
                len({hidden_in_code(each.gin) for each in texts}) == len({each.gin for each in texts}),
                f"--grid {key}: its values differ only under a name that marks a secret, so their runs would be one. "
                "Give that setting another name.",
            )
        prepare(Setup("cpu"))
        found: dict[str, Point] = {}
        for files, values in itertools.product(
            itertools.product(*self.layers), itertools.product(*self.bindings.values())
        ):
            for point in self._points_of(files, values):
                namesake = found.setdefault(point.name, point)
                require(
                    _caseless(namesake.settings) == _caseless(point.settings),
                    f"Two different runs would share the folder {point.name}. Rename a config or a variant.",
                )
                found[point.name] = max(namesake, point, key=lambda each: each.steps)
        points = sorted(found.values(), key=lambda point: point.name)
        require(not all(point.problem for point in points), points[0].problem)
        return points

    def _points_of(self, files: Sequence[Text], values: Sequence[Text]) -> Iterator[Point]:
        base, plain = self._bound(files), self._bound([*files, *self.common, *values])
        suffix = name_suffix(_changes(base, plain))
        configs = {name: self._bound([*files, *self.common, text, *values]) for name, text in self.variants.items()}
        for variant, config in (configs or {"": plain}).items():
            for key in filter(parts.beside_training(config).has, self.bindings):
                raise UsageError(
                    f"--grid {key} cannot influence training, so its runs would be one. Use --gin_bindings."
                )
            label = f"-{variant}" if _changes(plain, config) else ""
            for env in [{ENV: Binding(each, "--env")} for each in self.envs] or [{}]:
                with_env = binding.bind(config.overlaid(env))
                bound, run, environment = _training_settings(with_env), settings.Run(), Environment()
                bound.pop(SEED, None)
                problem = _problem_with(environment) or _problem_with(bound_environment(held_out=True))
                name = f"{run.name or name_of_configs([each.source for each in files])} {variant}".strip()
                goal = Goal(run.steps, run.stop_at_return, bool(settings.Evaluation().every))
                for seed in self.seeds or [run.seed]:
                    stem = default_folder([each.source for each in files], environment.id, seed).name
                    seeded = with_env.overlaid({SEED: Binding(seed, "--seed"), _NAME: Binding(name or None, "sweep")})
                    own = bound | ({SEED: seed} if seed else {})
                    yield Point(f"{stem.lstrip('.')}{label}{suffix}", seeded, own, goal, problem)

    def _bound(self, texts: Sequence[Text]) -> Config:
        config = reading.read_texts(texts).overlaid(self.shorthands)
        with contextlib.chdir(os.getcwd()):  # A module may change the working folder.
            binding.import_modules(config)
        config = binding.bind(config)
        # A bad value would fail every job.
        settings.Checkpoints(), settings.Evaluation(), Callbacks(settings.Run().callbacks, "Run.callbacks")
        return config


def grid_of(flags: argparse.Namespace, frozen: Callable[[str, Callable[[], str]], str]) -> Grid:
    """`frozen` is `Sweep.frozen`, which gives each text as the sweep first saw it."""

    def config(file: str) -> Text:
        return Text(file, frozen(f"config {config_name(file)}", functools.partial(reading.flattened, file)))

    files: dict[str, str] = {}
    for file in (file for layer in flags.gin for file in layer):
        require(Path(file).name, f"--gin: {file} is a folder. Name a .gin file.")
        other = files.setdefault(config_name(file), file)
        is_same = os.path.realpath(other) == os.path.realpath(file)
        require(is_same, f"--gin: {other} and {file} would give their runs one name. Rename one of them.")
    layers = [list(map(config, layer)) for layer in flags.gin]
    if sum(any(reading.binds(text.gin, "Run.agent") for text in layer) for layer in layers) > 1:
        say("Each --gin overrides the one before, as in training. To compare configs, write --gin A,B.")
    variants = _variants(flags.variants) if flags.variants else {}
    return Grid(
        layers=layers,
        common=[Text(f"--gin_bindings {text!r}", text) for text in flags.gin_bindings],
        variants={
            name: Text(f"{flags.variants}, [{name}]", frozen(f"variant {name}", functools.partial(str, text)))
            for name, text in variants.items()
        },
        bindings={
            key: [Text(f"--grid {line!r}", line) for line in lines] for key, lines in _grid_lines(flags.grid).items()
        },
        shorthands=shorthands(flags, "steps", "checkpoint_every"),
        envs=flags.env,
        seeds=flags.seed,
    )


def _grid_lines(texts: list[str]) -> dict[str, list[str]]:
    """For each --grid 'Name.param=a,b', its key and a line of gin for each value."""
    axes: dict[str, list[str]] = {}
    for text in texts:
        key, _, values = (part.strip() for part in text.partition("="))
        require(re.fullmatch(r"[\w./]+", key) and values, f"--grid {text!r}: write it like 'DQN.gamma=0.9,0.99'.")
        (parsed,) = reading.read_texts([(f"--grid {text!r}", f"Axis.values = [{values}\n]")]).bindings.values()
        require(parsed.value, f"--grid {text!r} has no value.")
        axes.setdefault(key, []).extend(f"{key}={literal(value)}" for value in parsed.value)
    return axes


def _variants(file: str) -> dict[str, str]:
    """The gin text under each [name] of a file, after the text above the first."""
    lines = reading.file_text(file, "--variants").splitlines()
    names = {number: found[1] for number, line in enumerate(lines) if (found := _HEADING.fullmatch(line))}
    require(names, f"--variants {file} names no variant. Start each with a line like [no_double], and go on in gin.")
    common = lines[: min(names)]
    texts: dict[str, str] = {}
    for start, end in itertools.pairwise([*names, len(lines)]):
        name, where = names[start], f"{file}, line {start + 1}"
        require(
            re.fullmatch(r"\w[\w.+-]{0,59}", name), f"{where}: name a variant with up to 60 letters, digits or _.+-"
        )
        require(name.lower() not in map(str.lower, texts), f"{where}: there is a variant {name} already. Rename one.")
        # Blank lines keep the line numbers in error messages true.
        part = [*common, *[""] * (start + 1 - len(common)), *lines[start + 1 : end]]
        texts[name] = reading.flattened(file, "\n".join(part))
    return texts


def _problem_with(environment: Environment) -> str:
    try:
        with contextlib.chdir(os.getcwd()):
            find_family(environment)
    except UsageError as error:
        return error.message
    return ""


def _caseless(bound: _TrainingSettings) -> _TrainingSettings:
    """Pong and pong are one game."""
    return bound | {ENV: bound.get(ENV, "").lower()}


def _training_settings(config: Config) -> _TrainingSettings:
    """The bindings that can affect training and differ from their defaults. `config` is what `bind` returned."""
    found, beside = {}, parts.beside_training(config)
    for key, bound in config.bindings.items():
        scope, name, parameter = binding.split_key(key)
        defaults = registry.matching(name)[0].defaults()
        # A scoped binding counts even at its default, since it may override a binding outside the scope.
        if not beside.has(key) and (scope or is_customized(defaults, parameter, bound.value)):
            found[key] = hidden(comparable(bound.value), key)
    return found


def _changes(base: Config, config: Config) -> _TrainingSettings:
    """The values that make `config` train differently from `base`, which it extends, except environment and seed."""
    before, after = _training_settings(base), _training_settings(config)
    return {
        key: hidden(comparable(bound.value), key)
        for key, bound in sorted(config.bindings.items())
        if key not in (ENV, SEED) and (key in before, before.get(key)) != (key in after, after.get(key))
    }


def name_suffix(changed: Mapping[str, Any]) -> str:
    """A suffix like "-DQN.gamma=0.9", so that a run's name depends on nothing else in the sweep.

    If it has to be shortened or have characters replaced, a hash is appended.
    """
    exact = [f"{key}={_spelt(value)}" for key, value in changed.items()]
    plain = [re.sub(r"[^\w.,=+-]+", "_", each, flags=re.ASCII) for each in exact]
    text = "".join(f"-{each}" for each in plain)
    if plain == exact and len(text) <= _MAX_SUFFIX_BYTES:
        return text
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()
    return f"{text[:_MAX_SUFFIX_BYTES].rstrip('_-')}-{digest[:8]}"


def _spelt(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"@?(?!True|False|None)[A-Za-z][\w.]*", value):
        return value.removeprefix("@")
    if isinstance(value, list) and value and not any(isinstance(item, list | dict) for item in value):
        return ",".join(map(_spelt, value))
    return json.dumps(value, sort_keys=True) if isinstance(value, dict) else repr(value)


class KnownGrid:
    """Remembers the runs of one grid under one `generation` of frozen code.

    A repeated command can then find them without importing a framework. That only saves time, so a failure is ignored.
    """

    def __init__(self, root: Path, generation: int, grid: Grid) -> None:
        self._file = root / SWEEP / "grids" / f"{generation}-{_digest(repr(grid))}.json"
        texts = [*grid.common, *grid.variants.values(), *(text for axis in grid.bindings.values() for text in axis)]
        self._is_fixed = not any(_REFERS_OUTSIDE.search(text.gin) for text in texts)

    def points(self) -> list[Point]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            rows = json.loads(self._file.read_bytes())
            return [_KnownPoint(name, Config({}, {}), {}, Goal(*goal), digest=digest) for name, goal, digest in rows]
        return []

    def remember(self, runs: Iterable[tuple[Point, str]]) -> None:
        """Each point comes with the config that its run has saved, or will save."""
        if self._is_fixed:
            rows = [(point.name, point.goal, "" if point.problem else _digest(config)) for point, config in runs]
            with contextlib.suppress(OSError):
                self._file.parent.mkdir(exist_ok=True)
                disk.replace_file(self._file, json.dumps(rows).encode())


@dataclasses.dataclass(frozen=True)
class _KnownPoint(Point):
    """It has no config, so it can tell that its run needs nothing, but cannot start it."""

    digest: str = ""

    def is_saved_as(self, saved_config: str) -> bool:
        return _digest(saved_config) == self.digest


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
