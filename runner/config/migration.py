"""Lets a stored run keep the settings that a shipped config had when the run began."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from runner.config import reading
from runner.config.values import Binding, Config, literal
from runner.system.console import say
from runner.system.project import ROOT

UNBOUND: Any = object()


class Change(NamedTuple):
    """What a release has changed in a file in configs/, or in what that file gets from those which it includes."""

    file: str
    key: str
    before: Any
    after: Any


CHANGES = (
    Change("acktr_lstm.gin", "ActorCritic.memory_bypass", UNBOUND, True),
    Change("acktr_lstm.gin", "ACKTR.value_in_kl", True, UNBOUND),
    Change("acktr_lstm.gin", "KFAC.backtrack", True, False),
    Change("acktr_lstm.gin", "KFAC.max_kl", 3e-3, 5e-4),
    Change("acktr_lstm.gin", "KFAC.statistics_decay", 0.95, UNBOUND),
    Change("classic/pqn.gin", "Environment.count", 32, 16),
    Change("classic/pqn.gin", "PQN.epsilon_decay_steps", 30_000, 15_000),
    Change("classic/pqn.gin", "PQN.epsilon_end", 0.02, 0.05),
    Change("classic/pqn.gin", "PQN.gamma", UNBOUND, 0.995),
    Change("classic/pqn.gin", "PQN.pipelined", UNBOUND, False),
    Change("classic/pqn.gin", "PQN.reward_scale", UNBOUND, 0.1),
    Change("classic/pqn.gin", "PQN.rollout_steps", 32, 64),
    Change("rainbow.gin", "Adam.epsilon", 1.5e-4, 1e-5),
)


def with_settings_of(stored: str, config: Config, is_accepted: Callable[[str], bool]) -> Config:
    """`stored` is the run's config. A value that the user has bound, edited or accepted stays as it is."""
    shipped = {file: os.path.relpath(os.path.realpath(file), (ROOT / "configs").resolve()) for file in config.files}
    changes = [each for each in CHANGES if each.file in shipped.values() and not is_accepted(each.key)]
    saved = reading.read_config((), stored=stored).bindings if changes else {}
    bindings, kept = dict(config.bindings), []
    for _, key, before, after in changes:
        then, now = (each.get(key, Binding(UNBOUND, "")) for each in (saved, bindings))
        is_ours = now.value is UNBOUND or not shipped.get(now.file, "..").startswith("..")
        if is_ours and (then.value, now.value) == (before, after):
            bindings.pop(key, None)
            bindings |= {} if before is UNBOUND else {key: then}
            kept.append(f"{key} at its default" if before is UNBOUND else f"{key} = {literal(before)}")
    if kept:
        say(f"The shipped config has changed since this run began. The run keeps {', '.join(kept)}.")
    return Config(config.imports, bindings)
