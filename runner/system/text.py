"""Lists, counts, columns, durations, sizes and URLs, as people write and read them."""

import os
import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from runner.system.errors import UsageError, require

MAX_LISTED = 6


def printable(text: object) -> str:
    """Escapes line breaks, terminal control codes and the like, which a name or a value may contain."""
    plain = str(text)
    return plain if plain.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in plain)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listing(names: Iterable[object], limit: int = MAX_LISTED) -> str:
    """Like "a, b and 3 more". Each name is listed once."""
    unique = list(dict.fromkeys(map(str, names)))
    return ", ".join(unique[:limit]) + (f" and {len(unique) - limit} more" if len(unique) > limit else "")


def aligned(rows: Sequence[Sequence[object]], numbers: Container[int]) -> str:
    """Lays out rows as a table. Columns whose index is in `numbers` are right-aligned."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    template = "  ".join(f"{{:{'>' if index in numbers else '<'}{width or 1}}}" for index, width in enumerate(widths))
    return "\n".join(template.format(*row).rstrip() for row in cells)


_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)([dhms])"


def parse_duration(text: str, name: str) -> float:
    """The seconds in "90s" or "3h50m". `name` is the flag or parameter to name in an error."""
    if re.fullmatch(f"(?:{_PART})+", text):
        seconds = sum(float(amount) * _SECONDS_IN[unit] for amount, unit in re.findall(_PART, text))
        if 0 < seconds < 1e9:
            return seconds
    raise UsageError(f"{name}: {text!r} is not a duration. Write it like 90s, 10m or 3h50m.")


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def format_bytes(count: float) -> str:
    """A size for people, such as "1.5 GB"."""
    if count < 1e5:
        return f"{count / 1e3:.0f} kB"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]*)://")
_SCHEMES = ("s3", "gs", "file")


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text.strip()))


def mirror_url(given: str) -> str:
    """An s3:// or gs:// URL, or else an absolute path. No error repeats `given`, which may hold a secret."""
    text = given.strip()
    require(text, "The mirror's URL is empty. Is a shell variable unset?")
    scheme = _SCHEME.match(text)
    if not scheme:
        require(
            not re.match(r"(s3|gs):", text, re.IGNORECASE), "A mirror's URL begins like s3://bucket/, with two slashes."
        )
        return os.path.abspath(Path(text).expanduser())
    name, rest = scheme[1].lower(), text[scheme.end() :]
    require(
        name in _SCHEMES, f"A mirror is a folder, or a URL that begins with s3://, gs:// or file://, not {name}://."
    )
    if name == "file":
        return os.path.abspath(unquote(rest.removeprefix("localhost")))
    require(
        not re.search(r"[@?#]", rest),
        "A mirror's URL may hold no credentials and no options, and so no @, ? or #. "
        "Give those as your store's own tools take them, such as in AWS_ACCESS_KEY_ID.",
    )
    parts = [part for part in rest.split("/") if part]
    require(parts and rest[0] != "/", f"The mirror's URL lacks its bucket, as in {name}://bucket/runs/pong.")
    require(not {".", ".."} & set(parts), "A mirror's URL may not have . or .. as a part.")
    return f"{name}://{'/'.join(parts)}"
