"""Files that are no longer what was written."""

import os
import shlex
import shutil

import numpy as np
import pytest

from runner import Blob
from runner.storage.checkpoint import Checkpoint
from runner.storage.layout import Location
from runner.storage.manifest import read_manifest
from runner.storage.record import Record
from runner.storage.saved_run import SavedRun
from runner.storage.store import Store
from runner.system.errors import RunnerError
from tests.support import faults
from tests.support.harness import TOYS, assert_twins, bind, contents, latest

TOY = ("--gin", TOYS / "toy.gin", "--base_dir", "run")


@pytest.mark.parametrize("damage", [faults.flip_bit, faults.truncate, os.unlink])
@pytest.mark.parametrize("pattern", ["manifest.json", "policy.*", "state.json", "state.safetensors"])
def test_a_damaged_file_is_named_and_the_run_falls_back(cli, run, twin, pattern, damage):
    newest = latest(run).path
    file = min(newest.glob(pattern))
    damage(file)
    assert str(file) in cli("verify", run, expect=4).out

    message = cli(*TOY).err

    assert file.name in message and "Falling back" in message and "at step 200" in message
    assert (run / "checkpoints" / f"damaged-{newest.name}").is_dir()
    assert_twins(twin, run)


def test_any_flipped_bit_of_a_manifest_is_noticed(run):
    path = latest(run).path / "manifest.json"
    intact = path.read_bytes()
    for place in range(0, len(intact), 7):
        path.write_bytes(intact[:place] + bytes([intact[place] ^ 1 << place % 8]) + intact[place + 1 :])
        with pytest.raises(RunnerError):
            read_manifest(Location(path.parent))


def test_a_refusal_sets_nothing_aside(cli, run):
    faults.flip_bit(latest(run).path / "state.json")
    before = contents(run)
    cli(*TOY, "--seed", 1, expect=3)
    assert contents(run) == before


@pytest.mark.parametrize("damage", [faults.flip_bit, faults.truncate, os.unlink])
@pytest.mark.parametrize("pattern", ["blob-*", "blobs.parity"])
def test_a_damaged_chunk_or_parity_costs_nothing(cli, run, twin, pattern, damage):
    damage(file := max(latest(run).path.glob(pattern), key=lambda path: path.stat().st_size))
    assert str(file) in cli("verify", run, expect=4).out
    message = cli(*TOY).err
    assert "at step 300" in message and ("rebuilt from the parity" in message) == (pattern == "blob-*")
    assert_twins(twin, run)
    cli("verify", run)


def test_every_blob_can_be_rebuilt_while_blobs_come_and_go_and_rot(tmp_path):
    rng, store, blobs = np.random.default_rng(0), Store(SavedRun(tmp_path), 2, lambda: None, None), []
    for step in range(40):
        blobs = [blob for blob in blobs if rng.random() < 0.8]
        blobs += [Blob({"x": rng.random(rng.integers(1, 99))}) for _ in range(rng.integers(1, 3))]
        store.commit("step", Record(step, "", "", {}, [], [], [], {}), {}, {"blobs": blobs})
        assert not store.latest.damage()
        file = rng.choice(sorted(store.latest.path.glob("blob*")))
        intact, modified = file.read_bytes(), file.stat().st_mtime_ns
        faults.flip_bit(file)
        read = Checkpoint.open(store.latest.path).read_state()["blobs"]
        assert [each.arrays["x"].tolist() for each in read] == [each.arrays["x"].tolist() for each in blobs]
        # Either the live run meets the damage at its next save, or there was none.
        is_left = step % 3 == 0
        if not is_left:
            file.write_bytes(intact)
        os.utime(file, ns=(modified, modified + is_left))


def test_two_damaged_chunks_that_all_share_do_not_cost_the_weights(cli):
    cli(*TOY, "--steps", 500)
    run = cli.cwd / "run"
    weights = latest(run).read_policy()["weights"]
    for shared in [path for path in latest(run).path.glob("blob-*") if path.stat().st_nlink == 3][:2]:
        faults.flip_bit(shared)
    before = contents(run)

    message = cli(*TOY, expect=4).err

    assert "no intact checkpoint" in message and contents(run) == before
    advice = next(line for line in message.splitlines() if "python -m runner fork" in line)
    cli(*shlex.split(advice)[3:], "--steps", 0)
    assert np.array_equal(latest(cli.cwd / "NEW").read_policy()["weights"], weights)


@pytest.mark.parametrize("command", [TOY, ("--base_dir", "run")])
def test_logs_without_checkpoints_are_damage_and_not_a_new_run(cli, run, command):
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    assert "--fresh" in cli(*command, expect=4).err
    assert contents(run) == before


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda body: body["files"].update({"../../config.gin": body["files"]["state.json"]}), "its own folder"),
        (lambda body: body["files"].update({"/etc/passwd": body["files"]["state.json"]}), "its own folder"),
        (lambda body: body["files"]["state.json"].update(unpacked_bytes=10**18), "absurd size"),
        (lambda body: body["files"]["state.json"].update(bytes=10**11), "not 100,000,000,000"),
        (lambda body: body["record"].update(step="many"), "not a manifest"),
    ],
)
def test_a_hostile_manifest_is_refused(cli, run, change, expected):
    folder = latest(run).path
    faults.rewrite_manifest(folder, change)
    assert expected in cli("verify", folder, expect=4).out


def test_a_dangling_link_as_the_newest_checkpoint(cli, run):
    (run / "checkpoints" / "step-0000000400").symlink_to("nowhere")
    assert "Falling back" in cli(*TOY, "--dry_run").err
    assert "DAMAGED" in cli("verify", run, expect=4).out


def test_links_and_pipes_are_not_read(cli, run):
    folder = latest(run).path
    (folder / "state.json").rename(cli.cwd / "outside")
    (folder / "state.json").symlink_to(cli.cwd / "outside")
    (folder / "policy.safetensors").unlink()
    os.mkfifo(folder / "policy.safetensors")
    assert cli("verify", folder, expect=4).out.count("not a regular file") == 2


@pytest.mark.parametrize("log_every", [70, 10**6])  # Noticed by the loop, and by the save.
def test_non_finite_weights_never_replace_good_ones(cli, run, log_every):
    change = bind("Toy.learning_rate=1e30", f"Run.log_every={log_every}")
    message = cli(*TOY, *change, "--accept", "Toy.learning_rate", expect=1).err
    assert "no longer finite" in message and "Traceback" not in message
    assert [each.record.step for each in SavedRun(run).checkpoints()] == [300, 200, 100]
    assert np.isfinite(latest(run).read_policy()["weights"]).all()


def test_verify_names_a_link_in_a_checkpoint_outside_any_run(cli, run):
    alone = latest(run).path.rename(cli.cwd / "alone")
    (alone / "policy.safetensors").rename(cli.cwd / "elsewhere")
    (alone / "policy.safetensors").symlink_to(cli.cwd / "elsewhere")
    assert "is not a regular file" in cli("verify", alone / "policy.safetensors", expect=4).out
