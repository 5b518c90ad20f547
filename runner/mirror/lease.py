"""Keeps a mirror to one writer.

A writer takes its turn by creating the next number in writers/, which a store lets only one do, and rewrites that
object as its heartbeat. The highest number rules. A writer that was only frozen finds a higher one before it commits
or deletes anything.
"""

import contextlib
import dataclasses
import json
import os
import re
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from runner.mirror.bucket import Bucket
from runner.mirror.manifest import FOLDERS, WRITERS
from runner.storage.lock import describe_holder, new_holder, process_exists
from runner.system.console import say
from runner.system.errors import BusyError

HEARTBEAT_SECONDS = 5.0
_MISSED_BEATS = 4
_NAME = re.compile(r"\d{10}\.json")


class Holder(NamedTuple):
    """The last writer. `turn` is 0 if there was none, and `facts` is empty if they cannot be read."""

    turn: int
    facts: dict[str, Any]

    @property
    def has_left(self) -> bool:
        is_dead_here = self.facts.get("machine") == _machine() and not process_exists(self.facts.get("pid"))
        return not self.turn or bool(self.facts.get("released")) or is_dead_here


def holder_of(bucket: Bucket) -> Holder:
    name = max(filter(_NAME.fullmatch, bucket.sizes(WRITERS)), default=None)
    if name is None:
        return Holder(0, {})
    data = bucket.read(f"{WRITERS}/{name}")
    with contextlib.suppress(ValueError, TypeError):
        return Holder(int(name[:10]), dict(json.loads(data or b"")))
    return Holder(int(name[:10]), {})


def require_free(bucket: Bucket) -> Holder:
    """Raises BusyError while the last writer lives. It watches for a heartbeat, since clocks may differ."""
    holder = holder_of(bucket)
    if not holder.has_left:
        beat = min(float(holder.facts.get("heartbeat_seconds", HEARTBEAT_SECONDS)), HEARTBEAT_SECONDS)
        say(f"Checking for up to {beat * _MISSED_BEATS:g} s whether {describe_holder(holder.facts)} is alive.")
        for _ in range(5 * _MISSED_BEATS):
            time.sleep(beat / 5)
            if (latest := holder_of(bucket)).has_left:
                return latest
            if latest != holder:
                raise _busy(bucket, latest if latest.facts else holder)  # A beat may be half written.
    return holder


@dataclasses.dataclass
class Lease:
    """`facts` are what others read of this writer. Among them, `step` is that of the mirror's newest checkpoint."""

    bucket: Bucket
    turn: int
    facts: dict[str, Any]

    @classmethod
    def take(cls, bucket: Bucket, last: Holder) -> "Lease":
        """`last` is what `require_free` gave."""
        facts = {
            **new_holder(),
            "machine": _machine(),
            "heartbeat_seconds": HEARTBEAT_SECONDS,
            "step": last.facts.get("step"),
        }
        lease = cls(bucket, last.turn + 1, facts)
        bucket.make_folders(FOLDERS)
        if (now := holder_of(bucket)).turn != last.turn or (now != last and not last.has_left):
            raise _busy(bucket, now)
        bucket.create(lease._name, lease._encoded())
        # This, and not the store's answer, decides: a request that was sent twice fails against its own first try.
        if (now := holder_of(bucket)).facts.get("token") != facts["token"]:
            raise _busy(bucket, now)
        earlier = (name for name in bucket.sizes(WRITERS) if _NAME.fullmatch(name) and int(name[:10]) < lease.turn)
        bucket.delete([f"{WRITERS}/{name}" for name in earlier])
        return lease

    def check(self) -> None:
        turn, facts = holder_of(self.bucket)
        if turn > self.turn or (turn == self.turn and facts.get("token") not in (None, self.facts["token"])):
            raise BusyError(f"Stopped, since {describe_holder(facts)} has taken over the mirror {self.bucket.url}.")

    def beat(self) -> None:
        self.check()
        self.bucket.write(self._name, self._encoded())

    def release(self) -> None:
        self.facts["released"] = True
        self.beat()

    @property
    def _name(self) -> str:
        return f"{WRITERS}/{self.turn:010}.json"

    def _encoded(self) -> bytes:
        return json.dumps(self.facts | {"time": time.time()}).encode()


def _busy(bucket: Bucket, holder: Holder) -> BusyError:
    return BusyError(
        f"The mirror {bucket.url} is held by {describe_holder(holder.facts)}. "
        "Wait for it, stop it, or use another --mirror."
    )


def _machine() -> str:
    """Where a process id means the same process. Clones of a machine, and containers, may share a host name."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return uuid.uuid4().hex
