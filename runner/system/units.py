"""Durations and sizes as people write and read them."""

import re

from runner.system.errors import UsageError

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
    if count < 1e5:
        return f"{count / 1e3:.0f} kB"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
