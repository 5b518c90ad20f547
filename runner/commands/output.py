"""What a command hands back."""

from typing import Any, NamedTuple


class Output(NamedTuple):
    """`value` is printed under --json, and otherwise `text`."""

    value: Any
    text: str = ""
    exit_status: int = 0
