"""Converts data from earlier checkpoint formats to the current one as it is read. The files are not changed.

The rules by which older versions played their environments are in runner/envs/migration.py.
"""

import dataclasses
import functools
import re
import shlex
from collections.abc import Mapping
from typing import Any

from runner.interface.state import State
from runner.storage.record import Record, private_command, private_fingerprint, private_value


def migrate_record(record: Record, stored_format: int) -> Record:
    if stored_format > 3:
        return record
    fingerprint = private_fingerprint(record.fingerprint) | ({"env.revision": 1} if stored_format == 1 else {})
    return dataclasses.replace(record, fingerprint=fingerprint, history=list(map(_private_event, record.history)))


def migrate_state(state: State, stored_format: int) -> State:
    if stored_format > 1:
        return state
    since_a_seed = {"anchor": {"kind": "seed", "layers": {}}, "earlier_actions": [], "cuts": []}
    return state | {"envs": [journal | since_a_seed for journal in state["envs"]], "global_generators": None}


def attributes_left_out(record: Record, agent: object) -> dict[str, str]:
    """The numbers that a format 2 checkpoint noted but did not save, and that the restored agent lacks, with why."""
    lost = {}
    for name, then in record.bookkeeping.get("attributes", {}).items():
        if re.fullmatch(r"self(\.\w+)+", name) and re.fullmatch(r"-?\d[\d.e+-]*", then):
            now = functools.reduce(lambda owner, part: getattr(owner, part, "missing"), name.split(".")[1:], agent)
            if str(now)[:40] != then:
                lost[name.removeprefix("self.")] = f"was {then} at the save, which an earlier version left out"
    return lost


def _private_event(event: Mapping[str, Any]) -> dict[str, Any]:
    """For the history that a version before 0.5 wrote."""
    private = {key: private_command(shlex.split(event[key])) for key in ("command", "sweep_command") if key in event}
    differences = [
        each | {side: private_value(each["key"], each[side]) for side in ("saved", "current")}
        for each in event.get("differences", ())
    ]
    return {**event, **private, **({"differences": differences} if differences else {})}
