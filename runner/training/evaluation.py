"""Evaluations: finds their environments and plays whole episodes there with a policy alone."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from runner.config.settings import Evaluation
from runner.envs.forms import random_actions
from runner.envs.group import EnvGroup
from runner.envs.settings import Environment
from runner.envs.simulator import FIRST_SEED, Family, Screen, Simulator, Statistics
from runner.envs.streams import Episode, Episodes
from runner.envs.workers import InWorkers
from runner.fingerprint import messages
from runner.fingerprint.taking import describe_spaces
from runner.fingerprint.tasks import Task, log_key, task_of, title_of
from runner.fingerprint.verdict import Difference
from runner.interface import seeds
from runner.interface.agent import TimeStep
from runner.interface.seeds import OwnGenerators
from runner.interface.specs import EnvSpec
from runner.interface.state import FOUND
from runner.system import nest
from runner.system.console import say
from runner.system.errors import RefusedError, SecondEnvironmentError, UsageError
from runner.system.text import printable
from runner.training.experiment import Experiment


class Arena(NamedTuple):
    """Where one task of an evaluation is played. `source` is "eval", or the name of a named task."""

    source: str
    task: Task
    family: Family
    settings: Evaluation
    users_time_limit: int | None = None

    def cuts(self, length: np.ndarray, simulator: Simulator) -> np.ndarray:
        """Whether episodes that have not ended after so many steps are given up."""
        if self.settings.max_episode_steps:
            return length >= self.settings.max_episode_steps
        if limit := self.users_time_limit or self.family.facts.get("time_limit"):
            return length >= max(limit, ENDLESS_STEPS)  # Only where a wrapper hides the end.
        is_endless = length == ENDLESS_STEPS
        return is_endless & (is_endless.any() and not _is_wrapped_in_a_time_limit(simulator))


# Fixed, since results must not depend on the machine.
_MAX_ENVS = 5
# A greedy policy can walk in circles for ever where the environment has no time limit, and each evaluation then plays
# this many steps for each episode. It is above Atari's 108,000 frames, and a year in steps of five minutes.
ENDLESS_STEPS = 120_000

_DEFAULTS = "Evaluation.id, .kwargs and .wrappers are each that of training, unless you bind them."


class Played(NamedTuple):
    """`cut` are those of the episodes that did not end by themselves."""

    arena: Arena
    episodes: list[Episode]
    cut: list[Episode]
    shapes_rewards: bool

    @property
    def warning(self) -> str:
        """Sentences to follow the score, with a space before them. Empty if all episodes were whole."""
        if not self.cut:
            return ""
        return (
            f" {len(self.cut):,} of the episodes had not ended after {self.cut[0].length:,} steps and "
            f"{'was' if len(self.cut) == 1 else 'were'} cut there, so this is not a score of whole episodes. "
            f"Raise {log_key(self.arena.source, 'Evaluation.max_episode_steps')} if they do end, "
            "or lower it to save time if they never do."
        )


class Moment(NamedTuple):
    """One decision: what the player saw, thought and did, and its episode so far."""

    screen: Screen | None
    observation: nest.Nest
    mask: np.ndarray
    seat: int
    diagnostics: dict[str, np.ndarray]
    action: np.ndarray
    so_far: Episode


class Evaluator:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._policy = experiment, experiment.agent.policy

    def play(
        self,
        arenas: Sequence[Arena],
        seed: int,
        frozen: Statistics | None = None,
        should_stop: Callable[[], object] = lambda: False,
        on_episode: Callable[[], object] = lambda: None,
        watch: Callable[[Moment], object] | None = None,
    ) -> list[Played] | None:
        """Plays one evaluation, on all its tasks. Returns None if it was stopped.

        It leaves no trace in training. Each task starts from the same seeds and state, so its score does not depend on
        which others there are.

        Args:
            frozen: The statistics of the normalizing wrappers in training.
            watch: Sees each moment of the episode that is listed first, in the first arena.
        """
        results: list[Played] = []
        self._decide = self._experiment.policy_state.compiled()
        for arena in arenas:
            with (
                self._experiment.apart.playing(arena.family),
                OwnGenerators(seeds.derive(seed, "global generators")),
                contextlib.closing(
                    _build_envs(arena, seeds.derive(seed, "envs"), frozen, self._experiment.environment.count)
                ) as envs,
            ):
                rng = np.random.default_rng(seeds.derive(seed, "policy"))
                played = self._play_in(arena, envs, rng, should_stop, on_episode, None if results else watch)
            if played is None:
                return None
            results.append(played)
        return results

    def _play_in(
        self,
        arena: Arena,
        envs: EnvGroup,
        rng: np.random.Generator,
        should_stop: Callable[[], object],
        on_episode: Callable[[], object],
        watch: Callable[[Moment], object] | None,
    ) -> Played | None:
        if watch:
            envs.simulators[0].screen()  # Switches drawing on.
        envs.start()
        # Each copy has its quota: taking the first episodes to end would favour short ones.
        count = min(envs.spec.envs, arena.settings.episodes)
        carries = nest.map_leaves(np.array, self._policy.initial_carry(count * envs.spec.seats))
        numbers, is_playing = np.arange(count), np.ones(count, bool)
        played: dict[int, Episode] = {}
        cut: list[Episode] = []
        while len(played) < arena.settings.episodes:
            if should_stop():
                return None
            waiting = envs.waiting()
            if envs.is_batch:
                shown, actions, diagnostics = self._act_in_a_batch(envs, waiting, is_playing, carries, rng)
            else:
                shown, (actions, diagnostics) = waiting, self._act(waiting, carries, rng, count)
            if watch and numbers[0] == 0:
                watch(_first_moment(envs, shown, actions, diagnostics))
            _, ended = envs.step(
                actions, None if envs.is_batch or is_playing.all() else is_playing.nonzero()[0].tolist()
            )
            finished = {copy: each for copy, each in _of_the_first(count, ended).items() if is_playing[copy]}
            # Those that have just ended have the length 0.
            too_long = (is_playing & arena.cuts(envs.lengths[:count], envs.simulators[0])).nonzero()[0]
            for copy, episode in envs.episodes(too_long).by_copy().items() if len(too_long) else ():
                finished[copy] = episode
                cut.append(episode)
                if not envs.is_batch:
                    envs.cut(copy)
            for copy, episode in finished.items():
                played[int(numbers[copy])] = episode
                numbers[copy] += count
                is_playing[copy] = not envs.is_batch and numbers[copy] < arena.settings.episodes
                on_episode()
            if not is_playing.any() and (is_playing := numbers < arena.settings.episodes).any():
                envs.cut(0)  # A batch cannot cut a single copy, so it plays in rounds.
        return Played(arena, [played[number] for number in sorted(played)], cut, envs.shapes_rewards)

    def _act_in_a_batch(
        self, envs: EnvGroup, waiting: TimeStep, is_playing: np.ndarray, carries: nest.Nest, rng: np.random.Generator
    ) -> tuple[TimeStep, np.ndarray, Any]:
        """The policy always gets as many rows, so that it is compiled once. Idle copies take any legal action."""
        rows = np.isin(waiting.stream, is_playing.nonzero()[0]).nonzero()[0]
        shown = TimeStep(**nest.map_leaves(lambda leaf: leaf[np.resize(rows, len(is_playing))], vars(waiting)))
        chosen, diagnostics = self._act(shown, carries, rng, len(rows))
        actions = random_actions(envs.spec.actions, waiting.mask, np.random.RandomState(rng.bit_generator))
        actions[rows] = chosen[: len(rows)]
        return shown, actions, diagnostics

    def _act(self, step: TimeStep, carries: nest.Nest, rng: np.random.Generator, rows: int) -> tuple[np.ndarray, Any]:
        """Returns actions and diagnostics, and updates `carries` in place for the streams of the first `rows`."""
        opening = step.stream[step.first]
        nest.map_leaves(
            lambda carry, initial: carry.__setitem__(opening, initial),
            carries,
            self._policy.initial_carry(len(opening)),
        )
        carried = nest.map_leaves(lambda carry: carry[step.stream], carries)
        actions, carried, diagnostics = self._decide(step.observation, step.mask, carried, seeds.tensor_seed(rng))
        nest.map_leaves(lambda carry, new: carry.__setitem__(step.stream[:rows], new[:rows]), carries, carried)
        return actions, diagnostics


def _build_envs(arena: Arena, seed: int, frozen: Statistics | None, copies_in_training: int) -> EnvGroup:
    def build(count: int) -> EnvGroup:
        return EnvGroup(arena.family, count, seed, FIRST_SEED, purpose="an evaluation", frozen=frozen)

    try:
        if "batch" not in arena.family.facts:
            return build(min(arena.settings.episodes, _MAX_ENVS))
        # What the user's wrappers have learned may have a row for each copy.
        has_rows = any(name.startswith(f"{FOUND}/") for name in frozen or ())
        return build(copies_in_training if has_rows else min(arena.settings.episodes, copies_in_training))
    except SecondEnvironmentError:  # Only one may be open, which is enough unless training holds it.
        return build(1)


def _is_wrapped_in_a_time_limit(simulator: Simulator) -> bool:
    """Its state shows each TimeLimit, whoever added it, and also from a worker."""
    return any(name.endswith("._elapsed_steps") for name in simulator.get_state("seed") or ())


def _of_the_first(count: int, episodes: Episodes | None) -> dict[int, Episode]:
    if not episodes:
        return {}
    first = nest.map_leaves(lambda leaf: leaf[episodes.copy < count], episodes._asdict())
    return Episodes(**first).by_copy()


def _first_moment(envs: EnvGroup, shown: TimeStep, actions: np.ndarray, diagnostics: nest.Nest) -> Moment:
    named = {name[1:]: np.asarray(leaf) for name, leaf in nest.leaves(dict(diagnostics), "").items()}
    # What does not depend on the observation may come without rows.
    own = {name: leaf[0] if leaf.shape[:1] == (len(shown),) else leaf for name, leaf in named.items()}
    observation, screen = nest.map_leaves(lambda leaf: leaf[0], shown.observation), envs.simulators[0].screen()
    return Moment(screen, observation, shown.mask[0], int(shown.stream[0]), own, actions[0], envs.episode(0))


def arenas_of_training(experiment: Experiment) -> list[Arena]:
    """Those of the evaluations during a run. It says which tasks they and training play."""
    task = task_of("train", experiment.fingerprint.values, experiment.fingerprint.customized)
    if task.kwargs or task.wrappers:
        say(f"Training plays {printable(task)}.")
    if not experiment.evaluation.every:
        if any(each.held_out for each in experiment.evaluations.values()):
            say("Evaluation.every is not set, so only the command `eval` will play the environment for evaluations.")
        return []
    arenas = arenas_of(experiment, experiment.envs.statistics(), experiment.evaluations)
    for arena in arenas:
        if arena.settings.held_out:
            say(f"{title_of(arena.source)} plays {arena.family.protocol}.")
    return arenas


def arenas_of(experiment: Experiment, statistics: Statistics, sources: Iterable[str]) -> list[Arena]:
    """`sources` are keys of `experiment.evaluations`."""
    return [
        Arena(
            source,
            task_of(source, experiment.fingerprint.values, experiment.fingerprint.customized),
            evaluation_family(experiment, statistics, source),
            experiment.evaluations[source],
            _time_limit(dataclasses.replace(experiment.environment, **experiment.evaluations[source].held_out)),
        )
        for source in sources
    ]


def evaluation_family(experiment: Experiment, statistics: Statistics, source: str = "eval") -> Family:
    """`statistics` are those of the normalizing wrappers in training."""
    if not experiment.evaluations[source].held_out and not experiment.shared.stuck:
        return experiment.family
    where = "evaluations" if source == "eval" else f"the evaluation task {source}"

    def needs() -> dict[str, Any]:
        with (
            experiment.apart.sparing_files(family),
            contextlib.closing(EnvGroup(family, 1, 0, FIRST_SEED, purpose=where)) as envs,
        ):
            envs.start()
            return _what_the_policy_needs(envs.spec, envs.statistics())

    try:
        family = experiment.held_out_family(source)
        family.was_built = family.facts["id"] == experiment.family.facts["id"]
        if isinstance(family, InWorkers):
            theirs = needs()
        else:
            theirs, _ = experiment.shared.first_use(needs)
            if experiment.shared.stuck:
                return evaluation_family(experiment, statistics, source)
    except UsageError as error:
        cause = _with_own_bindings(error.message, experiment, source)
        raise UsageError(f"In the environment for {where}: {cause}\n{_DEFAULTS}") from None
    ours = _what_the_policy_needs(experiment.envs.spec, statistics)
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    if differences := [Difference(key, ours.get(key), theirs.get(key), "fatal") for key in keys]:
        raise RefusedError(
            f"Cannot evaluate on {family.facts['id']}: a policy that trains on {experiment.family.facts['id']} does "
            f"not fit it.\n{messages.table(differences, sides=('training', 'evaluation'))}\n"
            f"Choose an environment with the same spaces, or wrap it until it has them. {_DEFAULTS}"
        )
    return family


def _with_own_bindings(message: str, experiment: Experiment, source: str) -> str:
    """An environment speaks of its settings as those of `Environment`, even where an evaluation has replaced them."""
    for name in experiment.evaluations[source].held_out:
        scoped = f"{source}/Evaluation.{name}"
        binding = scoped if scoped in experiment.config.bindings else f"Evaluation.{name}"
        message = message.replace(f"Environment.{name}", binding)
    return message


def _time_limit(environment: Environment) -> int | None:
    """The user's own. Atari may have one in frames, of which a step takes at least one."""
    return environment.max_episode_steps or (environment.kwargs or {}).get("max_num_frames_per_episode")


def _what_the_policy_needs(spec: EnvSpec, statistics: Statistics) -> dict[str, Any]:
    normalizers = sorted({name.partition(".")[0] for name in statistics if ".obs_rms." in name})
    return describe_spaces(spec) | {"env.seats": spec.seats, "env.normalizers": ", ".join(normalizers) or None}
