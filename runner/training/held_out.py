"""Finds the environments in which a policy is evaluated, and checks that the policy fits them."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any

from runner.envs.group import EnvGroup
from runner.envs.settings import Environment
from runner.envs.simulator import FIRST_SEED, Family, Statistics
from runner.envs.workers import InWorkers
from runner.fingerprint import messages
from runner.fingerprint.taking import describe_spaces
from runner.fingerprint.tasks import task_of, title_of
from runner.fingerprint.verdict import Difference
from runner.interface.specs import EnvSpec
from runner.system.console import say
from runner.system.errors import RefusedError, UsageError
from runner.system.text import printable
from runner.training.evaluation import Arena
from runner.training.experiment import Experiment

_DEFAULTS = "Evaluation.id, .kwargs and .wrappers are each that of training, unless you bind them."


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
