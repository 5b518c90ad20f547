"""The real clients of S3 and Google Cloud Storage, against a server on loopback that fails as a test tells it to."""

import contextlib
import os
import re
import signal
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pytest

from runner.mirror import bucket
from runner.mirror.bucket import Bucket
from runner.system.errors import MirrorError
from tests.support.harness import PATIENCE_SECONDS, needing, needs
from tests.support.mirrors import TOY
from tests.support.mock_server import mock_server

SCHEMES = ["s3", pytest.param("gs", marks=needs("gcsfs"))]


@pytest.fixture
def server(monkeypatch, tmp_path):
    """With its `variables`, no client looks anywhere else."""
    with mock_server() as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        server.variables = {
            "AWS_ENDPOINT_URL": server.address,
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys"),
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "STORAGE_EMULATOR_HOST": server.address,
            "GCSFS_NO_TELEMETRY": "true",
            "NO_GCE_CHECK": "true",
            "no_proxy": "127.0.0.1",
        }
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        write_keys(tmp_path, "first")
        for scheme in ("s3", "gs"):
            with contextlib.suppress(ImportError):
                fsspec.get_filesystem_class(scheme).clear_instance_cache()
        yield server


def write_keys(folder, key):
    (folder / "keys").write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = for-tests\n")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_request_waits_for_ever(server, monkeypatch, scheme):
    monkeypatch.setattr(bucket, "SECONDS_TO_ANSWER", 0.5)
    frozen = Bucket(f"{scheme}://runs/pong")
    for request, *arguments in [
        (frozen.require_reachable,),
        (frozen.sizes, "files"),
        (frozen.read, "a"),
        (frozen.delete, ["a"]),
        (frozen.create, "a", b"data"),
        (frozen.write, "a", b"data"),
    ]:
        with pytest.raises(MirrorError, match=f"{frozen.url}: it does not answer"):
            request(*arguments)
    assert server.hung_up.wait(PATIENCE_SECONDS)


def test_nor_does_one_to_a_frozen_drive(tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "SECONDS_TO_ANSWER", 0.1)
    os.mkfifo(tmp_path / "a")
    with pytest.raises(MirrorError, match="does not answer"):
        Bucket(str(tmp_path)).write("a", b"data")
    assert (tmp_path / "a").read_bytes() == b"data"


def test_a_slow_upload_gets_more_time_until_it_arrives(server, monkeypatch):
    monkeypatch.setattr(bucket, "SECONDS_TO_ANSWER", 0.01)
    server.answer = lambda _: threading.Event().wait(0.5) or (200, "")
    slow, outcomes = Bucket("s3://runs/pong"), []
    while "arrived" not in outcomes and len(outcomes) < 7:
        try:
            slow.write("a", bytes(2**17))
            outcomes.append("arrived")
        except MirrorError:
            outcomes.append("given up")
    assert (outcomes[0], outcomes[-1]) == ("given up", "arrived")


def test_a_frozen_mirror_is_named_when_the_time_runs_out(cli, server):
    asked = threading.Event()
    server.answer = lambda _: asked.set()
    process = cli.start(*TOY, "--mirror", "s3://runs/pong", "--max_time", "1h", env=server.variables)
    process.until(asked.is_set).send(signal.SIGALRM)
    assert "during the wait for the mirror s3://runs/pong" in process.wait(2).err


def test_renewed_credentials_are_read(server, tmp_path):
    def answer(request):
        is_valid = re.search(r"Credential=(\w+)", request.headers["Authorization"])[1] == valid
        return (200, "") if is_valid else (400, "<Error><Code>ExpiredToken</Code><Message>Expired</Message></Error>")

    server.answer, valid, mirror = answer, "first", Bucket("s3://runs/pong")
    mirror.write("a", b"data")
    valid = "second"
    write_keys(tmp_path, valid)
    with pytest.raises(MirrorError, match="Expired"):
        mirror.write("a", b"data")
    mirror.write("a", b"data")
    Bucket(mirror.url).write("a", b"data")


@pytest.mark.parametrize(
    ("scheme", "answer", "expected"),
    [
        ("s3", (200, "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"), "versioning on"),
        ("s3", (200, "<VersioningConfiguration/>"), ""),
        ("s3", (403, ""), ""),
        *(
            pytest.param("gs", *case, marks=needs("gcsfs"))
            for case in [
                ((200, {"softDeletePolicy": {"retentionDurationSeconds": "604800"}}), "soft delete on"),
                ((200, {"versioning": {"enabled": True}}), "versioning on"),
                ((200, {"softDeletePolicy": {"retentionDurationSeconds": "0"}}), ""),
                ((403, ""), "Google's default"),
            ]
        ),
    ],
)
def test_a_bucket_that_bills_what_was_deleted_is_named(server, capfd, scheme, answer, expected):
    server.answer = lambda _: answer
    Bucket(f"{scheme}://runs/pong").warn_if_deleted_objects_are_billed()
    said = capfd.readouterr().err
    assert expected in said and bool(said) == bool(expected)


@needing("gcsfs")
def test_google_needs_rights_only_below_the_url_and_its_errors_are_whole(server, caplog):
    def answer(request):
        url = urlsplit(request.path)
        name, _, inner = unquote(url.path).partition("/b/")[2].partition("/o")
        if name != "runs":
            return (404, "") if name == "gone" else (401, {"error": {"message": "Anonymous caller."}})
        if not (inner[1:] or parse_qs(url.query).get("prefix", [""])[0]).startswith("pong/"):
            return 403, {"error": {"message": "You lack storage.objects.list access."}}
        return (404, "") if inner else (200, page)

    server.answer, allowed, page = answer, Bucket("gs://runs/pong"), {"kind": "storage#objects"}
    allowed.require_reachable()
    assert allowed.sizes() == allowed.sizes("files") == {} and allowed.read("a") is None
    page["items"] = [{"name": "pong/a", "size": "4"}]
    assert allowed.sizes() == {"a": 4}
    for url, cause in [("runs/other", "storage.objects.list"), ("gone/a", "no bucket gone"), ("shut/a", "Anonymous")]:
        with pytest.raises(MirrorError, match=cause):
            Bucket(f"gs://{url}").require_reachable()
    assert "Traceback" not in caplog.text
