"""The values along each axis of a sweep, from what a person types."""

import argparse
import itertools
import os
import re

from runner.commands.cluster.jobs import MAX_RUNS
from runner.commands.flags import whole_number
from runner.commands.report.baselines import ATARI_57
from runner.config import reading
from runner.config.values import literal
from runner.system.errors import require

_ATARI_100K = (
    *("Alien", "Amidar", "Assault", "Asterix", "BankHeist", "BattleZone", "Boxing", "Breakout", "ChopperCommand"),
    *("CrazyClimber", "DemonAttack", "Freeway", "Frostbite", "Gopher", "Hero", "Jamesbond", "Kangaroo", "Krull"),
    *("KungFuMaster", "MsPacman", "Pong", "PrivateEye", "Qbert", "RoadRunner", "Seaquest", "UpNDown"),
)
_GAME_SETS = {"atari100k": _ATARI_100K, "atari57": tuple(ATARI_57)}
_HEADING = re.compile(r"\[([^][]*)\]\s*(?:#.*)?")


def files(text: str) -> list[str]:
    return [text] if os.path.isfile(text) else _items(text)


def environments(text: str) -> list[str]:
    return [each for item in _items(text) for each in _GAME_SETS.get(item.lower(), [item])]


def seeds(text: str) -> list[int]:
    found: list[int] = []
    for item in _items(text):
        ends = re.fullmatch(r"(\d+)-(\d+)", item)
        first, last = map(whole_number, ends.groups() if ends else (item, item))
        if not 0 <= last - first < MAX_RUNS:
            raise argparse.ArgumentTypeError(f"{item!r} is not a range like 0-4, of at most {MAX_RUNS:,} seeds.")
        found += range(first, last + 1)
    return found


def _items(text: str) -> list[str]:
    items = [item.strip() for item in text.split(",")]
    if not all(items):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty item. Is a shell variable unset?")
    return items


def bindings(texts: list[str]) -> dict[str, list[str]]:
    """For each --grid 'Name.param=a,b', its key and a line of gin for each value."""
    axes: dict[str, list[str]] = {}
    for text in texts:
        key, _, values = (part.strip() for part in text.partition("="))
        require(re.fullmatch(r"[\w./]+", key) and values, f"--grid {text!r}: write it like 'DQN.gamma=0.9,0.99'.")
        (parsed,) = reading.read_texts([(f"--grid {text!r}", f"Axis.values = [{values}\n]")]).bindings.values()
        require(parsed.value, f"--grid {text!r} has no value.")
        axes.setdefault(key, []).extend(f"{key}={literal(value)}" for value in parsed.value)
    return axes


def variants(file: str) -> dict[str, str]:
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
