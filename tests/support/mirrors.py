"""What the tests of mirrors share."""

import os
import time
from pathlib import Path

from runner.mirror import lease, link
from runner.mirror.bucket import Bucket
from runner.mirror.manifest import in_force, read_manifests
from tests.support.harness import TOYS

TOY = ("--gin", TOYS / "toy.gin")


def on_another_machine():
    """Its death cannot be seen from its process id, but only from its heartbeat, which is quick here."""
    lease._machine = lambda: str(os.getpid())
    lease.HEARTBEAT_SECONDS = 0.5


def wait_for_the_last_heartbeat(url):
    """A frozen run's uploader still answers the last command that it got."""
    seen = None
    while seen != (seen := lease.holder_of(Bucket(str(url)))):
        time.sleep(3 * seen.facts["heartbeat_seconds"])


def impatient():
    link.SECONDS_AFTER_A_STOP = 1


def manifests(url):
    """Those in force, newest first."""
    return list(in_force(read_manifests(Bucket(str(url)))).values())


def mirrored_step(url):
    return next((each.step for each in manifests(url)), -1)


def object_of(url, file, age=0):
    """The name of an object that holds the file whose path ends like this, or whose name begins so."""
    manifest = manifests(url)[age]
    path = next(path for path in manifest.files if path.endswith(file) or Path(path).name.startswith(file))
    return "files/" + min(
        name for name in Bucket(str(url)).sizes("files") if name.startswith(manifest.files[path][0].sha256)
    )


def spoil(url, name, how):
    bucket = Bucket(str(url))
    data = bucket.read(name)
    if how == "gone":
        bucket.delete([name])
    else:
        bucket.write(name, data[: len(data) // 2] if how == "cut" else data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
