"""Mirrors in a folder, which differs from a bucket only inside `Bucket`."""

import contextlib
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest

import runner
from runner.mirror import uploading
from runner.mirror.bucket import Bucket
from runner.mirror.lease import Holder, Lease, holder_of
from runner.mirror.uploading import Uploader
from runner.mirror.view import opened
from runner.storage.finding import read_checkpoint
from runner.storage.layout import MirrorNote
from runner.storage.run_folder import RunFolder
from runner.storage.saved_run import SavedRun
from runner.system.errors import BusyError, MirrorError
from runner.system.secrets import without_secrets
from tests.support.clusters import HELD, warm_variables
from tests.support.harness import Cli, assert_twins, bind, contents, latest, logged_step, metrics, thorough
from tests.support.mirrors import (
    TOY,
    impatient,
    manifests,
    mirrored_step,
    object_of,
    on_another_machine,
    spoil,
    wait_for_the_last_heartbeat,
)

FLAGS = (*TOY, "--base_dir", "run", "--mirror", "mirror")
ENDLESS = ("--steps", 10**9)


@pytest.fixture(scope="module")
def _mirrored(tmp_path_factory):
    maker = Cli(tmp_path_factory.mktemp("mirrored"), tmp_path_factory.mktemp("logs"))
    for steps in (200, 300):
        maker(*FLAGS, "--steps", steps, *bind("Checkpoints.milestone_every=150"))
    return maker.cwd


@pytest.fixture
def mirror(_mirrored, tmp_path):
    """The mirror of the toy run at step 300, with step 200 too. The run's folder is gone."""
    return shutil.copytree(_mirrored / "mirror", tmp_path / "mirror")


@pytest.fixture
def folder(_mirrored, tmp_path):
    """That folder."""
    return shutil.copytree(_mirrored / "run", tmp_path / "run")


def test_a_new_machine_goes_on_with_the_saved_config_policies_and_retention(cli, mirror, twin):
    flags = ("--base_dir", "run", "--mirror", mirror.as_uri(), "--allow_imports", "--steps", 600)
    assert cli(*flags, "--dry_run", "--json").json["step"] == 300 and not (cli.cwd / "run").exists()
    cli(*flags, *bind("Checkpoints.keep=1"))
    assert_twins(cli.cwd / "run", twin)
    (manifest,) = manifests(mirror)
    assert [each.step for each in SavedRun(cli.cwd / "run").entries("milestone")] == [600, 450, 300, 150]
    assert sum("milestone" in path for path in manifest.files) == 8 and len(os.listdir(mirror / "manifests")) == 1
    assert len(os.listdir(mirror / "files")) == len({copy for copy, _ in manifest.copies()})

    shutil.rmtree(cli.cwd / "run")
    assert "is finished" in cli(*flags).err
    assert_twins(cli.cwd / "run", twin)


def test_it_may_be_added_to_a_finished_run_and_chunks_go_up_once(cli, run):
    cli(*FLAGS, "--steps", 300)
    before = {path.name: path.stat().st_mtime_ns for path in (cli.cwd / "mirror").glob("files/*.chunk.*")}
    cli(*FLAGS, "--steps", 310)
    after = {path.name: path.stat().st_mtime_ns for path in (cli.cwd / "mirror").glob("files/*.chunk.*")}
    assert len(before) == 4 and len(after) == 5 and before.items() <= after.items()
    assert "--mirror" in cli(*TOY, "--base_dir", "run", "--steps", 350).err
    (status,) = cli("status", "run", "--json").json
    assert (status["mirror"]["step"], status["mirror"]["steps_behind"]) == (310, 40)


def test_a_refusal_leaves_the_folder_and_the_mirror_untouched(cli, mirror):
    before = contents(mirror)
    assert "Toy.learning_rate" in cli(*FLAGS, *bind("Toy.learning_rate=1.0"), expect=3).err
    assert "--fresh leaves alone" in cli(*FLAGS, "--fresh", expect=3).err
    assert contents(mirror) == before and not (cli.cwd / "run").exists()


def test_another_run_is_refused_by_name(cli, mirror, run):
    before = contents(run), contents(mirror)
    message = cli(*FLAGS, expect=3).err
    assert "holds another run" in message and latest(run).record.run in message and manifests(mirror)[0].run in message
    assert (contents(run), contents(mirror)) == before


@pytest.mark.parametrize("changes", [False, True])
def test_two_histories_part_only_where_bits_changed(cli, mirror, folder, twin, changes):
    change = (*bind("Toy.learning_rate=0.01"), "--accept", "Toy.learning_rate") if changes else ()
    cli(*TOY, "--base_dir", "run", "--steps", 350, *change)
    cli(*FLAGS, "--base_dir", "elsewhere", "--steps", 450)
    before = contents(folder)
    result = cli(*FLAGS, *change, expect=3 if changes else 0)
    if changes:
        assert "has diverged" in result.err and "--accept config.Toy.learning_rate" in result.err
        assert contents(folder) == before
    else:
        assert "Resuming run at step 450" in result.err
        assert_twins(folder, twin)


def test_a_folder_that_is_ahead_wins(cli, mirror, folder):
    change = (*bind("Toy.learning_rate=0.01"), "--accept", "Toy.learning_rate")
    cli(*TOY, "--base_dir", "run", "--steps", 350, *change)
    assert "Resuming run at step 350" in cli(*FLAGS, *change).err and mirrored_step(mirror) == 600


def test_damaged_local_files_are_repaired(cli, mirror, folder, twin):
    newest = latest(folder).path
    for path in (*newest.glob("blob-*"), newest / "state.json", *folder.glob("checkpoints/milestone-*/policy*")):
        path.write_bytes(b"rot")
    (folder / "metrics.jsonl").write_text(
        (folder / "metrics.jsonl").read_text().replace("return", "\0", 2).replace('"length": ', '"length": 1')
    )
    assert "Resuming run at step 300" in cli(*FLAGS).err
    assert_twins(folder, twin)
    assert cli("verify", "run", "--json").json["intact"]


@pytest.mark.parametrize(
    ("file", "how", "step"),
    [
        ("blob-", "altered", 300),
        ("state.safetensors", "cut", 200),
        ("metrics.jsonl", "altered", 300),
        ("its manifest", "cut", 200),
        thorough("blobs.parity", "gone", 300),
        thorough("blob-", "gone", 300),
        thorough("step-0000000300/manifest.json", "altered", 200),
        thorough("milestone-0000000150/policy.safetensors", "altered", 300),
    ],
)
def test_no_single_damaged_object_costs_the_run(cli, mirror, twin, file, how, step):
    name = f"manifests/{max(os.listdir(mirror / 'manifests'))}" if file == "its manifest" else object_of(mirror, file)
    spoil(mirror, name, how)
    assert f"Resuming run at step {step}" in cli(*FLAGS, "--steps", 310).err
    assert cli("verify", "mirror", "--step", 310, "--json").json["intact"]
    shutil.rmtree(cli.cwd / "run")
    cli(*FLAGS)
    assert_twins(cli.cwd / "run", twin)


@pytest.mark.parametrize("lost", ["files", "manifests", "manifests writers"])
def test_a_mirror_with_nothing_intact_never_leads_to_a_fresh_start(cli, mirror, lost):
    for name in lost.split():
        shutil.rmtree(mirror / name)
    assert "Nothing was deleted" in cli(*FLAGS, expect=4).err and not (cli.cwd / "run").exists()


def test_a_finished_runs_command_repairs_its_mirror(cli, mirror, folder):
    spoil(mirror, object_of(mirror, "state.json"), "altered")
    cli("verify", "mirror", expect=4)
    cli(*FLAGS, "--steps", 300)
    cli("verify", "mirror")


def test_a_reader_follows_a_mirror_that_moves_on(cli, mirror):
    with opened(mirror) as view:
        cli(*FLAGS, *bind("Checkpoints.keep=1"))
        assert read_checkpoint(view, None, lambda checkpoint: checkpoint.read_state()["step"]) == 600


def test_a_drive_that_the_system_expects_must_be_mounted(tmp_path, monkeypatch):
    (tmp_path / "drive").mkdir()
    (tmp_path / "fstab").write_text(f"# Drives\nserver:/data {tmp_path}/drive nfs defaults\n")
    monkeypatch.setattr("runner.system.disk._KNOWN_DRIVES", tmp_path / "fstab")
    with pytest.raises(runner.StorageError, match="not mounted"):
        Bucket(f"{tmp_path}/drive/run").require_reachable()


def hide_gcsfs():
    sys.modules["gcsfs"] = None


@pytest.mark.parametrize(
    ("url", "status", "message"),
    [
        ("unmounted/mirror", 4, "Mount or create it"),
        ("s3://key:hunter2@bucket/run", 2, "no credentials"),
        ("s3://bucket/run?token=hunter2", 2, "no credentials"),
        ("https://key:hunter2@host/run", 2, "not https://"),
        ("s3:/bucket", 2, "two slashes"),
        ("s3://", 2, "lacks its bucket"),
        ("", 2, "is empty"),
        ("run/mirror", 2, "overlap"),
        ("used", 2, "not the mirror of one run"),
        ("gs://bucket/run", 2, "pip install 'gcsfs"),
    ],
)
def test_bad_mirrors_are_refused_before_anything_is_written(cli, url, status, message):
    (cli.cwd / "used").mkdir(), (cli.cwd / "used" / "thesis.tex").touch()
    result = cli(*FLAGS, "--mirror", url, expect=status, inject=hide_gcsfs)
    assert message in result.err and "hunter2" not in result.err
    assert list(contents(cli.cwd)) == ["used", "used/thesis.tex"]


def test_an_outage_costs_no_training_and_a_finished_run_waits_for_its_mirror(cli):
    flags = (*FLAGS, "--env", HELD, "--mirror", "drive/mirror")
    (cli.cwd / "drive").mkdir()
    (cli.cwd / "hold-run").touch()
    process = cli.start(*flags, inject=impatient)
    process.until(lambda: (note := SavedRun(cli.cwd / "run").mirror_note()) and note.step is not None)
    (cli.cwd / "drive").rename(cli.cwd / "away")
    (cli.cwd / "hold-run").unlink()
    process.until(lambda: "Waiting for the mirror" in process.err)
    (status,) = cli("status", "run", "--json").json
    assert (status["state"], status["step"]) == ("running", 600) and status["mirror"]["steps_behind"] > 0
    assert "steps behind (" in cli("status", "run").out
    process.send(signal.SIGTERM)
    assert "but the mirror has only step" in process.wait(75).err
    (cli.cwd / "away").rename(cli.cwd / "drive")
    cli(*flags)
    assert mirrored_step(cli.cwd / "drive/mirror") == 600


def test_a_save_that_arrived_is_reported_though_older_ones_cannot_be_deleted(cli, mirror, folder, monkeypatch):
    def refuse(names):
        raise MirrorError("Access denied.")

    cli(*TOY, "--base_dir", "run")
    bucket = Bucket(str(mirror))
    lease = Lease.take(bucket, holder_of(bucket))
    monkeypatch.setattr(bucket, "delete", refuse)
    monkeypatch.setattr(uploading, "time", SimpleNamespace(sleep=sys.exit))
    with pytest.raises(SystemExit):
        uploading._upload(lease, SimpleNamespace(latest="upload", task={"run": folder, "keep": 1, "damaged": []}))
    note = SavedRun(folder).mirror_note()
    assert (note.step, note.problem) == (mirrored_step(mirror), "Access denied.") and note.step == 600


def test_a_second_machine_waits_for_the_first_and_a_frozen_first_damages_nothing(cli):
    def start(name):
        return cli.start(*FLAGS, "--base_dir", name, *ENDLESS, inject=on_another_machine)

    url = cli.cwd / "mirror"
    first = start("first").until(lambda: mirrored_step(url) > 0)
    assert f"held by process {first.pid}" in start("second").wait(5).err and not (cli.cwd / "second").exists()
    assert cli("status", url.as_uri(), "--json").json[0]["state"] == "running"
    first.send(signal.SIGSTOP)
    wait_for_the_last_heartbeat(url)
    second = start("second").until(lambda: logged_step(cli.cwd / "second") > logged_step(cli.cwd / "first") + 1000)
    second.send(signal.SIGTERM)
    assert "saved and mirrored" in second.wait(75).err
    before = contents(url)
    first.send(signal.SIGCONT)
    assert "has taken over the mirror" in first.wait(5).err
    assert contents(url) == before and mirrored_step(url) == latest(cli.cwd / "second").record.step


@pytest.mark.parametrize("frozen_before", ["write files", "write manifests", "delete files", "delete manifests"])
def test_a_writer_may_freeze_before_any_request(cli, mirror, folder, frozen_before):
    """Its successor needs the very objects that it is about to delete."""
    earlier = shutil.copytree(folder, cli.cwd / "earlier")
    cli(*TOY, "--base_dir", "run")

    def upload(run, bucket, last):
        Uploader(run, Lease.take(bucket, last), 1, ()).upload()

    class Freezing(Bucket):
        def write(self, name, data):
            self.freeze(f"write {name}")
            super().write(name, data)

        def delete(self, names):
            self.freeze(f"delete {names[0]}")
            super().delete(names)

        def freeze(self, request):
            if request.startswith(frozen_before) and holder_of(self).turn == 3:
                upload(earlier, Bucket(self.url), holder_of(self))

    with contextlib.suppress(BusyError):
        upload(folder, Freezing(str(mirror)), holder_of(Bucket(str(mirror))))
    assert mirrored_step(mirror) == 300 and cli("verify", "mirror", "--step", 300, "--json").json["intact"]


def test_of_two_that_start_at_once_one_gets_the_turn(mirror):
    bucket = Bucket(str(mirror))
    last = holder_of(bucket)
    Lease.take(bucket, last)
    with pytest.raises(BusyError):
        Lease.take(bucket, last)
    with pytest.raises(BusyError):
        Lease.take(bucket, Holder(0, {}))


def test_commands_read_a_mirror_and_fetch_only_what_they_read(cli, mirror, folder):
    url, trusted = mirror.as_uri(), "--allow_imports"
    cli("fork", url, "--base_dir", "fork", trusted, "--steps", 310)
    assert cli("verify", url).status == 0 and latest(cli.cwd / "fork").record.history[0]["parent_step"] == 300
    assert len(runner.read_replay(url)) == len(runner.read_replay(folder))
    for path in (*mirror.glob("files/*.chunk.*"), mirror / object_of(mirror, "state.safetensors")):
        path.unlink()
        path.mkdir()  # Reading it would be an error.
    for command in (("inspect",), ("eval", trusted), ("eval", trusted, "--step", 150), ("report",), ("status",)):
        ours, theirs = (cli(command[0], place, *command[1:], "--json").out for place in (folder, url))
        if command == ("status",):
            ours, theirs = (text.partition('"mirror"')[0] for text in (ours, theirs))
        assert ours.replace(str(folder), str(mirror)) == theirs
    cli("export", "mirror", "--out", "policy", trusted, "--episodes", 0)
    assert runner.read_metrics(url) == runner.read_metrics(folder) and metrics(folder)
    assert "no mirror of a run" in cli("inspect", f"{url}-none", expect=2).err
    assert "local path" in cli("prune", url, expect=2).err


def test_a_mirror_may_lie_in_a_folder_named_checkpoints(cli, mirror):
    moved = shutil.copytree(mirror, cli.cwd / "checkpoints" / "study" / "pong")
    assert cli("inspect", moved.as_uri(), "--json").json["step"] == 300
    assert cli("inspect", f"{moved.as_uri()}/checkpoints/milestone-0000000150", "--json").json["step"] == 150


def test_a_first_start_that_was_killed_before_its_save_blocks_no_other(cli):
    (cli.cwd / "run").mkdir()
    RunFolder(cli.cwd / "run").note_mirror(MirrorNote(str(cli.cwd / "mirror")))
    assert cli(*FLAGS, "--steps", 10, "--json").json["step"] == mirrored_step(cli.cwd / "mirror") == 10


@pytest.mark.thorough
def test_a_sweep_mirrors_each_run(cli):
    sweep = ("sweep", *TOY, "--seed", "0,1", "--base_dir", "all", "--jobs", 2, "--json")
    with warm_variables() as env:
        cli(*sweep, "--steps", 200, env=env)
        cli(*sweep, "--steps", 200, "--mirror", "mirror", env=env)
        shutil.rmtree(cli.cwd / "all")
        shutil.rmtree(cli.cwd / "mirror" / "toy-cartpole-v1-seed1")
        result = cli(*sweep, "--mirror", "mirror", env=env)
        runs = [(run["action"], run["step"], run["restarts"]) for run in result.json]
        assert runs == [("resume", 600, 1), ("start", 600, 0)] and "delete both its folder and" in result.err
        shutil.rmtree(cli.cwd / "mirror" / "toy-cartpole-v1-seed0")
        assert [run["action"] for run in cli(*sweep, "--mirror", "mirror", env=env).json] == ["resume", "skip"]
    assert [run["state"] for run in cli("status", "mirror", "--json").json] == ["finished"] * 2


def test_what_a_client_quotes_of_its_request_is_hidden(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2-token\n")
    said = 'hunter2-token at "http://me:hunter2@host/a?sig=hunter2" with Credential=hunter2/2026, Bearer hunter2'
    assert "hunter2" not in without_secrets(said) and "host/a" in without_secrets(said)
    assert "hunter2" not in without_secrets("https://hunter2@host/a")
