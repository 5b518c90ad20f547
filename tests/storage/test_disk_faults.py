"""A crash, a full disk or an I/O error at each file operation of a save and of its clean-up."""

import errno
import itertools
import os
import shutil
import sys
from functools import partial

import pytest

from runner.storage.saved_run import SavedRun
from tests.support import disk_model, faults
from tests.support.harness import TOYS, assert_twins, latest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The disk model reads /proc.")
TOY = ("--gin", TOYS / "toy.gin")


def assert_resumes_cleanly(cli, run, twin, least_step):
    assert max((entry.step for entry in SavedRun(run).entries()), default=0) >= least_step
    message = cli(*TOY, "--base_dir", run).err
    assert "Damaged" not in message and "gap" not in message, f"{run}: {message}"
    assert_twins(twin, run)
    names = sorted(path.stem for path in (run / "checkpoints").iterdir())
    assert names == [f"step-0000000{step}" for step in (400, 500, 600)]
    assert not list(run.glob(".tmp-*")) and len(list(run.glob("*tfevents*"))) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("start", [0, 300])
def test_a_power_cut_at_every_operation(cli, run, twin, start):
    if start == 0:
        shutil.rmtree(run)
    recorder = partial(disk_model.record_power_cuts, run, cli.cwd / "images")
    cli(*TOY, "--base_dir", run, "--steps", start + 100, inject=recorder)
    images = sorted((cli.cwd / "images").iterdir())
    assert len(images) > 20
    for image in images:
        assert_resumes_cleanly(cli, image / "run", twin, least_step=start)


@pytest.mark.thorough
def test_an_error_at_every_operation(cli, run, twin):
    failed, outlines = set(), set()
    # The two errors differ only in the advice that they get.
    for number, code in enumerate(itertools.cycle([errno.ENOSPC, errno.EIO]), 1):
        copy = shutil.copytree(run, cli.cwd / str(number) / "run")
        fault = partial(disk_model.fail_in_last_save, copy, number, code)
        result = cli(*TOY, "--base_dir", copy, "--steps", 400, inject=fault, expect=(0, 4))
        if not (copy.parent / "failed").exists():
            break
        operation = (copy.parent / "failed").read_text()
        failed.add((operation, result.status))
        assert os.strerror(code) in result.err if result.status else latest(copy).record.step == 400
        assert not any(checkpoint.damage() for checkpoint in SavedRun(copy).checkpoints())
        image = {path.relative_to(copy): path.is_file() and path.read_bytes() for path in copy.rglob("*")}
        if (outline := disk_model.outline(image)) not in outlines:
            outlines.add(outline)
            assert_resumes_cleanly(cli, copy, twin, least_step=300)
    assert {(name, 4) for name in ("mkdir", "open", "write", "fsync", "rename")} <= failed
    # A blob that cannot be linked is written, and a clean-up that fails is left to the next.
    assert {(name, 0) for name in ("link", "rename", "unlink", "rmdir")} <= failed


@pytest.mark.parametrize(
    ("name", "operation"),
    [("metrics", "write"), ("metrics", "fsync"), ("events", "write"), ("config", "write"), ("writer", "write")],
)
def test_a_full_disk_outside_the_checkpoints(cli, run, twin, name, operation):
    fault = partial(disk_model.fail_on_file, run, name, operation, errno.ENOSPC)
    assert "Free some space" in cli(*TOY, "--base_dir", run, inject=fault, expect=4).err
    assert latest(run).record.step == 300
    assert_resumes_cleanly(cli, run, twin, least_step=300)


def test_a_file_system_without_locks_or_links(cli, run, twin):
    cli(*TOY, "--base_dir", run, inject=faults.no_locks_or_links)
    assert_twins(twin, run)


def test_prune_frees_a_full_disk(cli, run):
    digest = latest(run).manifest.digest
    cli("prune", run, inject=partial(faults.full_disk, run))
    assert len(SavedRun(run).entries()) == 1 and not latest(run).is_whole and latest(run).manifest.digest == digest
    cli("verify", run)
