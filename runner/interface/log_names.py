"""The names that the log gives to its own values, and how the user's values keep clear of them."""

import re
from collections.abc import Container

# They say what a line is, and are no measurements.
LABELS = ("step", "kind", "time", "final")
SPEED = "time_steps_per_second"


def logged_name(name: str, owner: str, ours: Container[str]) -> str:
    """A user's name as it is, but "OWNER.NAME" if it is one of `ours` or a label. No two names give the same."""
    bare = re.sub(rf"^({owner}\.)*", "", name)
    return f"{owner}.{name}" if bare in LABELS or bare in ours else name
