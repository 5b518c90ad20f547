"""Evaluations: finds their environments, plays whole episodes there with a policy alone, and picks what to log."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from runner.config.settings import Evaluation
from runner.envs.group import EnvGroup
from runner.envs.journal import Episode
from runner.envs.lookup import rules_of
from runner.envs.settings import Environment
from runner.envs.simulator import FIRST_SEED, Family, Screen, Simulator, Statistics
from runner.envs.workers import InWorkers
from runner.fingerprint import messages
from runner.fingerprint.taking import describe_spaces
from runner.fingerprint.tasks import CUT, SUCCESS, Task, log_key, task_of, title_of
from runner.fingerprint.verdict import Difference
from runner.interface import seeds
from runner.interface.agent import TimeStep
from runner.interface.callback import logged_name
from runner.interface.seeds import OwnGenerators
from runner.interface.specs import EnvSpec
from runner.system import nest
from runner.system.console import say
from runner.system.errors import RefusedError, SecondEnvironmentError, UsageError
from runner.system.text import listing, printable
from runner.training.experiment import Experiment


class Arena(NamedTuple):
    """Where one task of an evaluation is played. `source` is "eval", or the name of a named task."""

    source: str
    task: Task
    family: Family
    settings: Evaluation
    users_time_limit: int | None = None

    def cuts(self, length: int, simulator: Simulator) -> bool:
        """Whether an episode that has not ended after so many steps is given up."""
        if self.settings.max_episode_steps:
            return length >= self.settings.max_episode_steps
        if limit := self.users_time_limit or self.family.facts.get("time_limit"):
            return length >= max(limit, ENDLESS_STEPS)  # Only where a wrapper hides the end.
        return length == ENDLESS_STEPS and not _is_wrapped_in_a_time_limit(simulator)


# Fixed, since results must not depend on the machine.
_MAX_ENVS = 5
# A greedy policy can walk in circles for ever where the environment has no time limit, and each evaluation then plays
# this many steps for each episode. It is above Atari's 108,000 frames, and a year in steps of five minutes.
ENDLESS_STEPS = 120_000

_OURS = ("return", "return_std", "shaped_return", "length", CUT)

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
                contextlib.closing(_build_envs(arena, seeds.derive(seed, "envs"), frozen)) as envs,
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
            envs.members[0].simulator.screen()  # Switches drawing on.
        envs.start()
        carries = nest.map_leaves(np.array, self._policy.initial_carry(envs.spec.streams))
        # Each environment has its quota: taking the first episodes to end would favour short ones.
        count = envs.spec.envs
        numbers = list(range(count))
        played: dict[int, Episode] = {}
        cut = []
        while active := [index for index in range(count) if numbers[index] < arena.settings.episodes]:
            if should_stop():
                return None
            actions, diagnostics = self._act(envs.waiting(), carries, rng)
            if watch and numbers[0] == 0:
                watch(_first_moment(envs, actions, diagnostics))
            _, finished = envs.step(actions, active)
            for index in active:
                member = envs.members[index]
                if index not in finished and arena.cuts(member.episode.length, member.simulator):
                    finished[index] = member.episode_with_info()
                    cut.append(finished[index])
                    envs.cut(index)
            for index, episode in finished.items():
                played[numbers[index]] = episode
                numbers[index] += count
                on_episode()
        return Played(arena, [played[number] for number in sorted(played)], cut, envs.shapes_rewards)

    def _act(self, step: TimeStep, carries: nest.Nest, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        """Returns actions and diagnostics, and updates each stream's row of `carries` in place."""
        opening = step.stream[step.first]
        nest.map_leaves(
            lambda carry, initial: carry.__setitem__(opening, initial),
            carries,
            self._policy.initial_carry(len(opening)),
        )
        carried = nest.map_leaves(lambda carry: carry[step.stream], carries)
        actions, carried, diagnostics = self._decide(step.observation, step.mask, carried, seeds.tensor_seed(rng))
        nest.map_leaves(lambda carry, new: carry.__setitem__(step.stream, new), carries, carried)
        return actions, diagnostics


def _build_envs(arena: Arena, seed: int, frozen: Statistics | None) -> EnvGroup:
    def build(count: int) -> EnvGroup:
        return EnvGroup(arena.family, count, seed, FIRST_SEED, purpose="an evaluation", frozen=frozen)

    try:
        return build(min(arena.settings.episodes, _MAX_ENVS))
    except SecondEnvironmentError:  # Only one may be open, which is enough unless training holds it.
        return build(1)


def _is_wrapped_in_a_time_limit(simulator: Simulator) -> bool:
    """Its state shows each TimeLimit, whoever added it, and also from a worker."""
    return any(name.endswith("._elapsed_steps") for name in simulator.get_state("seed") or ())


def _first_moment(envs: EnvGroup, actions: np.ndarray, diagnostics: nest.Nest) -> Moment:
    member, row = envs.members[0], envs.waiting([0])
    named = {name[1:]: np.asarray(leaf) for name, leaf in nest.leaves(dict(diagnostics), "").items()}
    # What does not depend on the observation may come without rows.
    own = {name: leaf[0] if leaf.shape[:1] == (envs.spec.envs,) else leaf for name, leaf in named.items()}
    waiting, screen = member.waiting, member.simulator.screen()
    return Moment(screen, waiting.observation, row.mask[0], waiting.seat, own, actions[0], member.episode)


class EpisodeValues:
    """Picks the numbers to log. `sources` are those of the evaluations that share a line.

    Attributes:
        has_success: Whether an episode's info has had `is_success`. Some environments give it only on a success, so
            from then on an episode without it counts as a failure.
    """

    def __init__(self, environment: Environment, has_success: bool, sources: Sequence[str] = ()) -> None:
        self.has_success = has_success
        self._shaped_key = rules_of(environment).shaped_key
        self._unchecked = set(environment.log_info)
        keys = (*_OURS, SUCCESS, *environment.log_info)
        ours = {*_OURS, *(log_key(source, key) for source in sources for key in keys if source != "eval")}
        self._logged_names = {key: logged_name(key, "info", ours) for key in environment.log_info}

    def of(self, episode: Episode, *, is_shaped: bool) -> dict[str, float]:
        values = {"return": episode.score, "length": episode.length}
        if is_shaped:
            values[self._shaped_key] = episode.shaped
        return values | self._of_info(episode.info)

    def means(self, played: Played) -> dict[str, float]:
        """For an evaluation, which leaves `has_success` as it was. That says nothing of a held-out environment."""
        episodes, had_success, is_held_out = played.episodes, self.has_success, played.arena.settings.held_out
        self.has_success = any(SUCCESS in each.info for each in episodes) or (had_success and not is_held_out)
        values = [self.of(episode, is_shaped=played.shapes_rewards) for episode in episodes]
        self.has_success = had_success
        names = dict.fromkeys(name for each in values for name in each)
        means = {name: _mean([each[name] for each in values if name in each]) for name in names}
        spread = math.sqrt(statistics.fmean((each["return"] - means["return"]) ** 2 for each in values))
        return (
            {"return": means["return"], "return_std": spread} | means | ({CUT: len(played.cut)} if played.cut else {})
        )

    def info_means(self, played: Played) -> dict[str, float]:
        means = self.means(played)
        return {name: mean for name, mean in means.items() if name in (SUCCESS, *self._logged_names.values())}

    def _of_info(self, info: Mapping[str, float]) -> dict[str, float]:
        if missing := sorted(self._unchecked - info.keys()):
            say(
                f"Environment.log_info: an episode ended with no number under {listing(missing)} in its last info, "
                f"which has numbers under: {listing(info, 20) or 'no key'}. Such episodes are logged without it."
            )
            self._unchecked -= set(missing)
        self.has_success |= SUCCESS in info
        success = {SUCCESS: info.get(SUCCESS, 0.0)} if self.has_success else {}
        return success | {name: info[key] for key, name in self._logged_names.items() if key in info}


def _mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if all(map(math.isfinite, values)) else math.nan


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
