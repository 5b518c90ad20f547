"""Brings .venv up to requirements.lock, then becomes its Python. Uses the standard library alone."""

import fcntl
import glob
import hashlib
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
VENV = Path(os.environ.get("RUNNER_VENV") or PROJECT / ".venv").absolute()
PYTHON = VENV / "bin" / "python"
DEVICE_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so*")
# Signs of a framework with NVIDIA libraries of its own, which TensorFlow's would overwrite or replace.
OTHER_CUDA = ("torch/lib/libtorch_cuda.so", "jax_cuda*_plugin")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


def locks() -> dict[Path, Path]:
    """Each lock file that this machine needs, with the file in which .venv notes that it has it."""
    has_gpu = platform.machine() == "x86_64" and any(glob.glob(pattern) for pattern in DEVICE_FILES)
    wants_gpu = os.environ.get("RUNNER_GPU", str(int(has_gpu))) == "1"
    is_taken = any(any(VENV.glob(f"lib/python*/site-packages/{pattern}")) for pattern in OTHER_CUDA)
    gpu = {PROJECT / "requirements-gpu.lock": VENV / "gpu-built-from"} if wants_gpu and not is_taken else {}
    return {PROJECT / "requirements.lock": VENV / "built-from", **gpu}


def stamp_of(lock: Path) -> bytes:
    return os.fsencode(f"{hashlib.sha256(lock.read_bytes()).hexdigest()} {PROJECT}\n")


def is_current() -> bool:
    return PYTHON.exists() and all(
        note.exists() and note.read_bytes() == stamp_of(lock) for lock, note in locks().items()
    )


def build() -> None:
    """Installs over what is there, so packages that the user added stay."""
    print(f"Installing the locked packages into {VENV}. This takes a few minutes, once.", file=sys.stderr)
    if not PYTHON.exists() or subprocess.run([PYTHON, "-m", "pip", "--version"], capture_output=True).returncode:
        subprocess.run([sys.executable, "-m", "venv", VENV], stdout=sys.stderr, check=True)
    install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
    # A killed pip can leave a package that is listed as installed but lacks files.
    unfinished = VENV / "unfinished"
    install += ["--force-reinstall"] if unfinished.exists() else []
    unfinished.touch()
    subprocess.run([PYTHON, *install, *(f"--requirement={lock}" for lock in locks())], stdout=sys.stderr, check=True)
    for packages in VENV.glob("lib/python*/site-packages"):
        (packages / "rl-runner.pth").write_bytes(os.fsencode(PROJECT) + b"\n")
    for lock, note in locks().items():
        note.write_bytes(stamp_of(lock))
    unfinished.unlink()


def main() -> None:
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda *_: sys.exit(75))
    if not is_current():
        try:
            with VENV.with_name(f"{VENV.name}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not is_current():
                    build()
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
