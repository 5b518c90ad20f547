"""Formats lists, counts and columns for people to read."""

from collections.abc import Container, Iterable, Sequence

MAX_LISTED = 6
# The scratch folders that stand for mirrors, each with the URL by which the user knows it.
ALIASES: dict[str, str] = {}


def with_aliases(text: str) -> str:
    for folder, url in ALIASES.items():
        text = text.replace(folder, url)
    return text


def printable(text: object) -> str:
    """Escapes line breaks, terminal control codes and the like, which a name or a value may contain."""
    plain = with_aliases(str(text))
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
