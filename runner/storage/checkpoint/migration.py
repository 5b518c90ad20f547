"""Converts data from earlier checkpoint formats to the current one as it is read. The files are not changed."""

import dataclasses
from typing import TYPE_CHECKING

from runner.interface.state import State

if TYPE_CHECKING:
    from runner.storage.checkpoint.manifest import Record


def migrate_record(record: "Record", stored_format: int) -> "Record":
    if stored_format > 1:
        return record
    return dataclasses.replace(record, fingerprint=record.fingerprint | {"env.revision": 1})


def migrate_state(state: State, stored_format: int) -> State:
    if stored_format > 1:
        return state
    since_a_seed = {"anchor": {"kind": "seed", "layers": {}}, "earlier_actions": [], "cuts": []}
    return state | {"envs": [journal | since_a_seed for journal in state["envs"]], "global_generators": None}
