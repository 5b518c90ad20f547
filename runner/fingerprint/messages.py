"""Differences and refusals in the user's terms."""

import shlex
from collections.abc import Sequence
from typing import Any

from runner.config.binding import allow_imports_flag
from runner.config.reading import read_config
from runner.config.values import Config, literal
from runner.envs.probe import NOT_REPEATABLE
from runner.fingerprint import provenance
from runner.fingerprint.usage import MISSING
from runner.fingerprint.verdict import (
    BUILT,
    IN_MEMORY,
    PARAMETER_BEHIND,
    REPLAY,
    WITNESS,
    Difference,
    Verdict,
    is_own_source,
)
from runner.storage.checkpoint import Checkpoint
from runner.storage.record import Record
from runner.storage.saved_run import SavedRun
from runner.system.text import MAX_LISTED, listing
from runner.walk.baseline import PREFIX as UNSAVED

_FRESH = "add --fresh, which moves this run aside. With --mirror, also give that a new URL"
START_AGAIN = f"To start again:  use another --base_dir, or {_FRESH}"
_NOT_EMULATORS = ("tensorflow", "keras", "torch", "jax", "jaxlib", "numpy", "lz4", "rl-runner")
_FOR_UNSAVED = (
    "Keep it as plain data, such as a number in place of an iterator, or hand it over in get_state and set_state. "
    "If it cannot influence training, list the name after `unsaved.` in the class's unsaved_attributes."
)
FOR_WITNESS = (
    "The run depends on something that no checkpoint holds. Look for a library's hidden state (as of tf.random.uniform "
    "or functools.cache), gradients that flow across steps, a generator without a seed, the clock, or a set's order."
)


def table(differences: Sequence[Difference], *, sides: tuple[str, str] = ("saved", "here")) -> str:
    width = max((len(each.key) for each in differences), default=0)
    return "\n".join(f"  {each.key:{width}}  {contrast(each, sides)}" for each in differences)


def short_table(differences: Sequence[Difference]) -> str:
    """Where an upgrade has changed many of our modules, they share one line."""
    ours = [each for each in differences if each.severity == "numerics" and is_own_source(each.key, {})]
    if len(ours) <= MAX_LISTED:
        return table(differences)
    names = listing((each.key.removeprefix("source.") for each in ours), 3)
    return f"{table([each for each in differences if each not in ours])}\n  The upgrade changed {names}."


def remedies(differences: Sequence[Difference]) -> list[str]:
    keys = [each.key for each in differences if each.severity == "meaning"]
    return [_FOR_UNSAVED] * any(key.startswith(UNSAVED) for key in keys) + [FOR_WITNESS] * (WITNESS in keys)


def show(key: str, value: Any) -> str:
    if key == "env.actions" and isinstance(value, list):
        is_named = value != [str(index) for index in range(len(value))]
        return f"{len(value)} ({' '.join(value)})" if is_named else str(len(value))
    if key == "env.probe" and isinstance(value, list):
        return "repeatable"
    if value is None:
        return "None" if key.startswith(("config.", BUILT)) else "absent"
    return str(value)


def contrast(difference: Difference, sides: tuple[str, str] = ("saved", "here")) -> str:
    key, saved, current = difference.key, difference.saved, difference.current
    if key == "env.probe" and NOT_REPEATABLE not in (saved, current):
        return "the same seed and actions give other observations or rewards"
    if key.startswith("data.") and str(current).startswith(IN_MEMORY):
        return "this attribute is built with other values"
    if key.startswith("data."):
        return "the file is missing" if current == MISSING else "its content has changed"
    if key.startswith(UNSAVED) or key == WITNESS:
        return str(current or saved)
    if key == REPLAY and current == "given up":
        return "replaying the saved actions would take over half of --max_time"
    if key == REPLAY:
        return "the saved actions give other observations or rewards than when they were played"
    if key.startswith("source.") and saved and current:
        return "its code was edited"
    if key.startswith("source."):
        saved, current = saved and "in use", current and "in use"
    return f"{sides[0]} {show(key, saved)}, {sides[1]} {show(key, current)}"


def _is_rebound(key: str, saved: Config, config: Config) -> bool:
    """Whether a difference comes from the bindings, and not from the code or the machine."""
    name = PARAMETER_BEHIND.get(key, key.removeprefix("config."))
    then, now = (literal(each.bindings[name].value) if name in each.bindings else None for each in (saved, config))
    return then != now


def failed_rehearsal(step: int, differences: Sequence[Difference]) -> str:
    flags = " ".join(f"--accept {shlex.quote(each.key)}" for each in differences)
    lines = [f"Stopped, since a rehearsal shows that a resume at step {step:,} would not be exact.", table(differences)]
    ways_on = [f"To go on as it is:  add {flags}", f"After a fix:  {_FRESH}"]
    return "\n".join([*lines, *remedies(differences), *ways_on])


def causes(run: SavedRun, checkpoint: Checkpoint, verdict: Verdict) -> list[str]:
    """The first lines of a refusal: every difference that matters, the cause first."""
    lines = [
        f"Cannot resume {run} at step {checkpoint.record.step:,}.",
        short_table(verdict.of_class("fatal", "meaning", "numerics")),
        *provenance.edited_lines(SavedRun.around(checkpoint), verdict.obstacles),
        *filter(None, [verdict.note]),
    ]
    if verdict.may_round and any(each.key == WITNESS for each in verdict.of_class("meaning")):
        lines.append("That is more than the other rounding of another machine or version explains.")
    return lines


def refusal(run: SavedRun, checkpoint: Checkpoint, verdict: Verdict, config: Config) -> str:
    """The causes, and then the ways out. `config` is the requested one."""
    record = checkpoint.record
    allow_imports = allow_imports_flag(record.config)
    lines, blocking = causes(run, checkpoint, verdict), [each.key for each in verdict.obstacles]
    lines += [
        f"--accept {key} cannot take effect: {why}."
        for key, why in verdict.unacceptable.items()
        if key in verdict.accepted
    ]
    lines += remedies(verdict.obstacles)
    pins = [
        f"{each.key.removeprefix('packages.')}=={each.saved}"
        for each in verdict.differences
        if each.key.startswith("packages.") and each.key.removeprefix("packages.") not in _NOT_EMULATORS and each.saved
    ]
    if any(_is_rebound(key, read_config((), stored=record.config), config) for key in blocking):
        lines.append(
            f"To go on with the saved config:  python -m runner --base_dir {shlex.quote(str(run))}{allow_imports}"
        )
    elif pins and any(key.startswith(("env.", "packages.")) for key in blocking):
        lines.append(f"To go on:  pip install {shlex.join(pins)}")

    fork = f"python -m runner fork {shlex.quote(str(run))} --base_dir NEW{allow_imports}"
    if all(each.severity == "numerics" for each in verdict.obstacles):
        lines.append("To go on although results may round differently:  leave out --strict")
    elif not verdict.unacceptable.keys() & blocking:
        flags = " ".join(f"--accept {shlex.quote(key)}" for key in (*verdict.accepted, *blocking))
        lines.append(f"To go on with the change, which is recorded:  add {flags}")
    elif any(each.key.startswith("env.") for each in verdict.of_class("fatal")):
        lines.append(f"To keep the layers that still fit:  {fork} --weights_only [train flags]")
    else:
        lines.append(f"To keep the replay and all else that still fits:  {fork} [train flags]")
    lines.append(START_AGAIN)
    return "\n".join(lines)


def refusal_of_pruned(run: SavedRun, record: Record, steps: int) -> str:
    return (
        f"Cannot resume {run} at step {record.step:,} to reach step {steps:,}: it was pruned, so its replay and "
        "optimizer are gone.\n"
        f"To train on from its weights:  python -m runner fork {shlex.quote(str(run))} --base_dir NEW "
        f"--weights_only{allow_imports_flag(record.config)}\n"
        f"{START_AGAIN}"
    )
