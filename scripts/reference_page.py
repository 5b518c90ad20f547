"""Writes docs/reference.md from the signatures and docstrings of the public names.

scripts/python scripts/reference_page.py
"""

import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.interface import state

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference.md"
INTRODUCTION = """\
# Python reference

`scripts/reference_page.py` makes this page from the docstrings. The examples assume `import runner` and
`import numpy as np`."""

# In the order of the page. A dotted name is that of a class that users get or inherit, but do not import.
NAMES = {
    "runner": {
        "Runs": "train check read_metrics load_policy playing.guest.Player make_env read_replay "
        "experience.episodes.ReplayEpisode Callback RunInfo",
        "Your own loop": "learn record resumable log",
        "Agents": "Agent TimeStep Policy Decision",
        "Specs": "EnvSpec ArraySpec DiscreteActions MultiDiscreteActions ContinuousActions",
        "Replay and state": "Replay Transitions State Blob assign",
        "Helpers": "crossed Overlap compiled tensor_seed nest say memory_bytes format_bytes",
        "Errors": "RunnerError UsageError RefusedError StorageError BusyError StoppedError DivergedError "
        "require require_positive require_fraction",
    },
    "agents": {
        "The package `agents`": "DQN C51 Rainbow Head Scalar Categorical QuantileRegression PQN ACKTR A2C "
        "optimizers.Optimizer Adam RMSProp",
    },
}
# A method whose docstring begins like this is left out.
INTERNAL = "For the runner"


def page() -> str:
    parts = [INTRODUCTION]
    for package, sections in NAMES.items():
        for title, names in sections.items():
            parts.append(f"## {title}")
            for name in names.split():
                parts += entry(name, pkgutil.resolve_name(f"{package}.{name}"))
    return "\n\n".join(parts) + "\n"


def entry(path: str, value: Any) -> Iterator[str]:
    name = path.rpartition(".")[2]
    summary, *paragraphs = docstring(name, value).split("\n\n")
    yield wrapped(f"**`{name}{parameters(value) if name == path else ''}`**: {summary}")
    items = []
    for paragraph in paragraphs:
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif paragraph.startswith(("Args:", "Attributes:")):
            items += re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", paragraph, re.MULTILINE)
        else:
            yield wrapped(paragraph)
    items += [(each + parameters(member), docstring(f"{name}.{each}", member)) for each, member in members(value)]
    if lines := [wrapped(f"- `{label}`: {text}", "  ") for label, text in items if not text.startswith(INTERNAL)]:
        yield "\n".join(lines)


def members(value: Any) -> Iterator[tuple[str, Any]]:
    """A module's functions, or the methods and properties that a class adds to those of its bases."""
    bases = getattr(value, "__mro__", ())[1:]
    for name in vars(value) if isinstance(value, type) or inspect.ismodule(value) else ():
        member = getattr(value, name, None)
        is_code = inspect.isroutine(member) or isinstance(member, property)
        is_new = not any(name in vars(base) for base in bases)
        if is_code and is_new and (name == "__call__" or not name.startswith("_")):
            yield name, member


def parameters(value: Any) -> str:
    """A function's, with their defaults. For a class: the fields that its base lacks, or what it is built from."""
    if value is state.State or not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return ""
    inherited = getattr(getattr(value, "__base__", None), "__dataclass_fields__", {})
    shown = ["..."] if inherited else []
    for name, each in inspect.signature(value).parameters.items():
        if each.kind == each.KEYWORD_ONLY and "*" not in shown:
            shown.append("*")
        if name != "self" and name not in inherited:
            text = str(each.replace(annotation=each.empty))
            shown.append(re.sub(r"<(?:class '[\w.]*\.(\w+)'|factory)>", lambda found: found[1] or "...", text))
    return f"({', '.join(shown)})" if shown or inspect.isroutine(value) else ""


def docstring(name: str, value: Any) -> str:
    text = value.__doc__
    if value is state.State:  # Python drops the docstring of an alias.
        text = inspect.getsource(state).partition("State: TypeAlias")[2].split('"""')[1]
    # Python makes one up for a dataclass or a named tuple.
    if not text or text.startswith(f"{name}("):
        raise ValueError(f"{name} is public, and has no docstring.")
    return inspect.cleandoc(text)


def wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(" ".join(text.split()), 120, subsequent_indent=indent, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(page())
