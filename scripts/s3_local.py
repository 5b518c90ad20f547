"""Starts or stops a real S3 server, SeaweedFS, which listens on loopback only and lives in a scratch folder.

    eval "$(scripts/python scripts/s3_local.py start /tmp/s3)"    # Sets the variables of S3's clients.
    scripts/python scripts/s3_local.py stop /tmp/s3

It needs `weed` on the PATH, as from conda-forge's package seaweedfs. It has the bucket `runs`. Started again in the
same folder, it has the same address and objects.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import s3fs

BUCKET = "runs"
KEY, SECRET = "key-for-tests", "secret-for-tests"
PORTS = [f"{server}.port{kind}" for server in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
PATIENCE_SECONDS = 120


def variables(folder: Path) -> dict[str, str]:
    """With these, a client has its keys and looks for them nowhere else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports_of(folder)['s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


def ports_of(folder: Path) -> dict[str, int]:
    if not (folder / "ports.json").exists():
        with contextlib.ExitStack() as sockets:
            free = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in PORTS]
        (folder / "ports.json").write_text(json.dumps(dict(zip(PORTS, free, strict=True))))
    return dict(json.loads((folder / "ports.json").read_text()))


def running(folder: Path) -> int | None:
    """The server's process id. After a crash, another process may have the one that was noted."""
    with contextlib.suppress(OSError):
        pid = int((folder / "pid").read_text())
        if os.fsencode(f"-dir={folder}") in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
            return pid
    return None


def start(folder: Path) -> None:
    if running(folder):
        return
    folder.mkdir(parents=True, exist_ok=True)
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    options = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        **ports_of(folder),
    }
    options |= {"s3": "true", "s3.config": folder / "keys.json", "s3.port.iceberg": 0, "volume.preStopSeconds": 0}
    options |= {"master.volumeSizeLimitMB": 1000, "volume.max": 100}
    with (folder / "log").open("a") as log:
        command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        server = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )
    (folder / "pid").write_text(str(server.pid))

    os.environ.update(variables(folder), AWS_MAX_ATTEMPTS="1")
    store, deadline = s3fs.S3FileSystem(use_listings_cache=False), time.monotonic() + PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(Exception):  # It is not up yet.
            with contextlib.suppress(FileExistsError):
                store.call_s3("create_bucket", Bucket=BUCKET)
            store.pipe_file(f"{BUCKET}/.ready", os.urandom(4096))
            return
        time.sleep(0.2)
    stop(folder)
    sys.exit(f"The server did not start. See {folder / 'log'}.")


def stop(folder: Path) -> None:
    if pid := running(folder):
        os.kill(pid, signal.SIGKILL)
    (folder / "pid").unlink(missing_ok=True)
    for port in ports_of(folder).values() if folder.is_dir() else ():
        for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):  # It has no option for their folder.
            leftover.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("start", "stop"))
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    flags = parser.parse_args()
    if flags.action == "stop":
        return stop(flags.folder)
    if not shutil.which("weed"):
        sys.exit("There is no `weed` on the PATH. Install conda-forge's package seaweedfs.")
    start(flags.folder)
    print("export", *(f"{name}={shlex.quote(value)}" for name, value in variables(flags.folder).items()))


if __name__ == "__main__":
    main()
