"""The runs that the axes of a sweep span. It imports what the configs import, and so their frameworks."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from runner.backends.base import Setup
from runner.backends.lookup import prepare
from runner.callbacks.calling import Callbacks
from runner.commands.cluster import naming
from runner.commands.cluster.jobs import MAX_RUNS
from runner.commands.cluster.naming import ENV, NAME, SEED, TrainingSettings
from runner.config import binding, parts, reading, settings
from runner.config.values import Binding, Config
from runner.envs.lookup import bound_environment, find_family
from runner.envs.settings import Environment
from runner.storage import run_folder
from runner.storage.checkpoint.bookkeeping import Goal
from runner.system import spared_files
from runner.system.errors import RunnerError, UsageError, require
from runner.system.secrets import hidden_in_code


class Text(NamedTuple):
    """Some gin, and the file, flag or variant that it comes from."""

    source: str
    gin: str


@dataclasses.dataclass(frozen=True)
class Point:
    """One run. `problem` says why its environment cannot be found, which does not hold up the others."""

    name: str
    config: Config
    settings: TrainingSettings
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
            return naming.training_settings(binding.bind(reading.read_config((), stored=saved_config))) == self.settings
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
        """Sorted by name. Spellings of one run count once."""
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
        return sorted(found.values(), key=lambda point: point.name)

    def _points_of(self, files: Sequence[Text], values: Sequence[Text]) -> Iterator[Point]:
        base, plain = self._bound(files), self._bound([*files, *self.common, *values])
        suffix = naming.suffix(naming.changes(base, plain))
        configs = {name: self._bound([*files, *self.common, text, *values]) for name, text in self.variants.items()}
        for variant, config in (configs or {"": plain}).items():
            for key in filter(parts.beside_training(config).has, self.bindings):
                raise UsageError(
                    f"--grid {key} cannot influence training, so its runs would be one. Use --gin_bindings."
                )
            label = f"-{variant}" if naming.changes(plain, config) else ""
            for env in [{ENV: Binding(each, "--env")} for each in self.envs] or [{}]:
                with_env = binding.bind(config.overlaid(env))
                bound, run, environment = naming.training_settings(with_env), settings.Run(), Environment()
                bound.pop(SEED, None)
                problem = _problem_with(environment) or _problem_with(bound_environment(held_out=True))
                name = f"{run.name or run_folder.name_of_configs([each.source for each in files])} {variant}".strip()
                goal = Goal(run.steps, run.stop_at_return, bool(settings.Evaluation().every))
                for seed in self.seeds or [run.seed]:
                    stem = run_folder.default_folder([each.source for each in files], environment.id, seed).name
                    seeded = with_env.overlaid({SEED: Binding(seed, "--seed"), NAME: Binding(name or None, "sweep")})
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


def _problem_with(environment: Environment) -> str:
    try:
        with contextlib.chdir(os.getcwd()):
            find_family(environment)
    except UsageError as error:
        return error.message
    return ""


def _caseless(bound: TrainingSettings) -> TrainingSettings:
    """Pong and pong are one game."""
    return bound | {ENV: bound.get(ENV, "").lower()}
