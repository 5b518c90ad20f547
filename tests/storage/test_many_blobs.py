"""Thousands of small blobs share a few files."""

import numpy as np

from runner import Blob
from runner.storage.checkpoint import Checkpoint, write_checkpoint
from runner.storage.layout import Location
from runner.storage.record import Record
from tests.support import faults

EPISODES = [Blob({"a/b": np.full(2500, index), "step": np.array(index)}) for index in range(1210)]


def saved(folder, blobs, donor=None):
    folder.mkdir()
    manifest = write_checkpoint(folder, Record(0, "", "", {}, [], [], [], {}), {}, {"blobs": blobs}, donor)
    return Checkpoint.just_written(Location(folder), manifest)


def test_a_save_writes_only_the_bundles_that_have_changed_and_the_parity_mends_one(tmp_path):
    others = [Blob({}), Blob({"large": np.ones(2**18)})]
    first = saved(tmp_path / "first", [*EPISODES[:1200], *others])
    blobs = [*EPISODES[10:], *others]
    second = saved(tmp_path / "second", blobs, first)
    files = sorted(second.path.glob("blob-*"))
    assert 5 < len(files) < 15
    assert 1 <= sum(path.stat().st_nlink == 1 for path in files) <= 2
    faults.flip_bit(next(second.path.glob("blob-bundle-*")))
    back = Checkpoint.open(second.path).read_state()["blobs"]
    assert [each.digest for each in back] == [Blob(each.arrays).digest for each in back]
    assert [each.digest for each in back] == [each.digest for each in blobs]
