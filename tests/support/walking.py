"""Takes the walk's findings through a checkpoint's files, into objects that were built anew."""

import tempfile
from pathlib import Path

from runner.interface.state import snapshot
from runner.storage.checkpoint import Checkpoint, write_checkpoint
from runner.storage.record import Record
from runner.walk.baseline import Baseline
from runner.walk.changes import changes
from runner.walk.modules import MODULES
from runner.walk.putting_back import put_back


def built(build):
    MODULES._imported.add(build.__module__)
    root = build()
    return root, Baseline({"": root})


def through_the_disk(found):
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), Record(0, "", "", {}, [], [], [], {}), {}, snapshot({"found": found}), None)
        return Checkpoint.open(Path(folder)).read_state()["found"]


def resumed(build, step, steps=5, *, build_again=None, load=lambda root: None):
    """A root that has taken the steps, a new one that was given its changes, and what was lost."""
    old, baseline = built(build)
    for _ in range(steps):
        step(old)
    found = through_the_disk(changes(baseline))
    new, baseline = built(build_again or build)
    return old, new, put_back(baseline, found, {}, lambda: load(new))


def assert_goes_on_alike(build, step, steps=5):
    """`step` returns what it computes. Without the changes, a new root must compute something else."""
    old, new, losses = resumed(build, step, steps)
    expected, fresh = [repr(step(old)) for _ in range(steps)], build()
    assert not losses.lost, losses
    assert [repr(step(new)) for _ in range(steps)] == expected
    assert [repr(step(fresh)) for _ in range(steps)] != expected
