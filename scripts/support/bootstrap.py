"""Brings .venv up to requirements.lock, then becomes its Python. Uses the standard library alone."""

import fcntl
import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
VENV = Path(os.environ.get("RUNNER_VENV") or PROJECT / ".venv").absolute()
PYTHON = VENV / "bin" / "python"
STAMP = VENV / "built-from"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


def is_current(stamp: bytes) -> bool:
    return PYTHON.exists() and STAMP.exists() and STAMP.read_bytes() == stamp


def build(stamp: bytes) -> None:
    """Installs over what is there, so packages that the user added stay."""
    print(f"Installing the locked packages into {VENV}. This takes a few minutes, once.", file=sys.stderr)
    if not PYTHON.exists() or subprocess.run([PYTHON, "-m", "pip", "--version"], capture_output=True).returncode:
        subprocess.run([sys.executable, "-m", "venv", VENV], stdout=sys.stderr, check=True)
    install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
    # A killed pip can leave a package that is listed as installed but lacks files.
    unfinished = VENV / "unfinished"
    install += ["--force-reinstall"] if unfinished.exists() else []
    unfinished.touch()
    subprocess.run([PYTHON, *install, "-r", PROJECT / "requirements.lock"], stdout=sys.stderr, check=True)
    for packages in VENV.glob("lib/python*/site-packages"):
        (packages / "rl-runner.pth").write_bytes(os.fsencode(PROJECT) + b"\n")
    STAMP.write_bytes(stamp)
    unfinished.unlink()


def main() -> None:
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda *_: sys.exit(75))
    lock_hash = hashlib.sha256((PROJECT / "requirements.lock").read_bytes()).hexdigest()
    stamp = os.fsencode(f"{lock_hash} {PROJECT}\n")
    if not is_current(stamp):
        try:
            with VENV.with_name(f"{VENV.name}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not is_current(stamp):
                    build(stamp)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = error if isinstance(error, OSError) else "see the error above"
            print(f"Cannot build {VENV}: {cause}. Fix this, then try again.", file=sys.stderr)
            sys.exit(2)
    if sys.argv[1:3] == ["-m", "runner"]:
        # The mask outlives exec, so a stop signal waits until the runner can answer it.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    os.execv(PYTHON, [str(PYTHON), *sys.argv[1:]])


if __name__ == "__main__":
    main()
