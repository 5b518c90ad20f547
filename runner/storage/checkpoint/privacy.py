"""Keeps secrets out of fingerprints and histories, from which reports, trackers and refusals take their values.

A secret that is not in the fingerprint may also change on a resume. The saved config keeps it, since a resume needs it.
"""

import shlex
from collections.abc import Mapping
from typing import Any

from runner.system import secrets

_FROM_THE_USER = ("config.", "env.registered_kwargs")


def private_fingerprint(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _private(key, value)
        for key, value in values.items()
        if not (key.startswith("data.") and secrets.is_secret_file(key.removeprefix("data.")))
    }


def private_event(event: Mapping[str, Any]) -> dict[str, Any]:
    """For the history that a version before 0.5 wrote."""
    private = {key: private_command(shlex.split(event[key])) for key in ("command", "sweep_command") if key in event}
    differences = [
        each | {side: _private(each["key"], each[side]) for side in ("saved", "current")}
        for each in event.get("differences", ())
    ]
    return {**event, **private, **({"differences": differences} if differences else {})}


def private_command(arguments: list[str]) -> str:
    return shlex.join(map(secrets.hidden_in_code, arguments))


def _private(key: str, value: Any) -> Any:
    return secrets.hidden(value, key) if key.startswith(_FROM_THE_USER) else value
