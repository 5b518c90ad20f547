"""Mirrors on a real S3 server on loopback."""

import random
import shutil
import signal
import subprocess
import sys
import time

import fsspec
import pytest

from runner.mirror.bucket import Bucket
from runner.mirror.lease import holder_of
from tests.support.harness import PROJECT, assert_twins, bind, contents, latest, logged_step
from tests.support.mirrors import TOY, manifests, mirrored_step, object_of, spoil

pytestmark = pytest.mark.skipif(
    not shutil.which("weed"), reason="Needs an S3 server: `weed`, from conda-forge's seaweedfs. .ci/run installs it."
)
ENDLESS = ("--steps", 10**9)


class Server:
    def __init__(self, folder):
        self.folder = folder

    def do(self, action):
        command = [sys.executable, PROJECT / "scripts" / "s3_local.py", action, self.folder]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3"))
    server.variables = dict(each.split("=") for each in server.do("start").split()[1:]) | {"AWS_MAX_ATTEMPTS": "1"}
    yield server
    server.do("stop")


@pytest.fixture
def url(server, monkeypatch, tmp_path):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    return f"s3://runs/{tmp_path.name}"


def test_stopping_a_dead_server_spares_the_process_that_now_has_its_id(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        (tmp_path / "pid").write_text(str(bystander.pid))
        Server(tmp_path).do("stop")
    assert bystander.returncode == 0


def finish_and_compare(cli, server, url, flags=()):
    shutil.rmtree(cli.cwd / "run", ignore_errors=True)
    steps = ("--steps", mirrored_step(url) + 500)
    result = cli(*TOY, *flags, "--base_dir", "run", "--mirror", url, *steps, env=server.variables)
    cli(*TOY, *flags, "--base_dir", "unbroken", *steps, "--checkpoint_every", "1h")
    assert_twins(cli.cwd / "run", cli.cwd / "unbroken")
    return result


@pytest.mark.thorough
def test_twenty_kills_that_each_take_the_folder_end_on_the_unbroken_run(cli, server, url):
    flags, rng, bucket, in_mid_upload = bind("Evaluation.every=300"), random.Random(0), Bucket(url), 0

    def is_uploading():
        known = {copy.sha256 for each in manifests(url) for copy, _ in each.copies()}
        turn = f".{holder_of(bucket).turn}"
        return any(name.endswith(turn) and name[:64] not in known for name in bucket.sizes("files"))

    for kill in range(20):
        step = mirrored_step(url)
        process = cli.start(*TOY, *flags, "--base_dir", "run", "--mirror", url, *ENDLESS, env=server.variables)
        if kill % 4 == 3:
            time.sleep(rng.uniform(0, 1.5))  # In start-up, or as it fetches.
        else:
            # Asking without a pause would take a core from the run.
            process.until(lambda step=step: mirrored_step(url) > step, pause=0.1)
            if kill % 4 == 0:
                process.until(is_uploading)
        process.kill()
        in_mid_upload += is_uploading()
        shutil.rmtree(cli.cwd / "run", ignore_errors=True)
    assert in_mid_upload >= 3
    finish_and_compare(cli, server, url, flags)
    assert len(latest(cli.cwd / "run").record.history) > 15


@pytest.mark.thorough
def test_a_run_outlasts_an_outage_and_none_starts_during_it(cli, server, url):
    flags = (*TOY, "--mirror", url, *ENDLESS, "--checkpoint_every", 2000)
    process = cli.start(*flags, "--base_dir", "run", env=server.variables).until(lambda: mirrored_step(url) > 0)
    server.do("stop")
    try:
        step = logged_step(cli.cwd / "run")
        process.until(lambda: "The mirror is behind" in process.err and logged_step(cli.cwd / "run") > step + 4000, 0.2)
        (status,) = cli("status", "run", "--json").json
        assert status["mirror"]["steps_behind"] > 4000 and status["mirror"]["problem"]
        process.send(signal.SIGSTOP)  # So that the unbroken run need not be long.
        assert "Cannot reach" in cli(*flags, "--base_dir", "other", env=server.variables, expect=4).err
        assert not (cli.cwd / "other").exists()
    finally:
        server.do("start")
    process.until(lambda: "has caught up" in process.err)
    process.send(signal.SIGTERM), process.send(signal.SIGCONT)
    assert "saved and mirrored" in process.wait(75).err
    finish_and_compare(cli, server, url)


@pytest.mark.thorough
def test_damage_is_found_access_is_checked_and_no_key_is_kept(cli, server, url):
    flags = (*TOY, "--base_dir", "run", "--mirror", url)
    outputs = [cli(*flags, "--steps", steps, env=server.variables).err for steps in (200, 300)]
    spoil(url, object_of(url, "state.safetensors"), "cut")
    spoil(url, object_of(url, "blob-"), "altered")
    assert "DAMAGED" in cli("verify", url, env=server.variables, expect=4).out
    outputs.append(finish_and_compare(cli, server, url).err)
    assert "Resuming run at step 200" in outputs[-1] and "rebuilt from the parity" in outputs[-1]
    assert [run["path"] for run in cli("status", "s3://runs", "--json", env=server.variables).json].count(url) == 1

    bucket = Bucket(url)
    for data in (b"first", b"second"):
        bucket.create("once", data)
    assert bucket.read("once") == b"first"
    before = contents(cli.cwd)
    for place, secret in (
        (url, "a-wrong-secret"),
        ("s3://no-such-bucket/run", server.variables["AWS_SECRET_ACCESS_KEY"]),
    ):
        env = server.variables | {"AWS_SECRET_ACCESS_KEY": secret}
        outputs.append(cli(*TOY, "--base_dir", "new", "--mirror", place, env=env, expect=4).err)
    assert contents(cli.cwd) == before
    stored = [path.read_bytes() for path in (cli.cwd / "run").rglob("*") if path.is_file()]
    stored += [bucket.read(f"{folder}/{name}") for folder in ("manifests", "writers") for name in bucket.sizes(folder)]
    assert not any(b"-for-tests" in data or b"wrong-secret" in data for data in (*stored, *map(str.encode, outputs)))
