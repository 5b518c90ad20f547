"""What the machine has of NVIDIA's: a card, its driver, and the libraries whose versions decide a GPU's bits."""

import collections
import contextlib
import ctypes
import glob
import importlib.metadata
import itertools
import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

from runner.backends.base import Setup
from runner.system.console import say
from runner.system.errors import UsageError, pip_install

# The second is the driver as Windows lends it to Linux.
DEVICE_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so*")
# Those that steer the libraries' choice of kernels.
VARIABLES = ("NVIDIA_TF32_OVERRIDE", "CUBLAS_WORKSPACE_CONFIG", "CUDNN_ERRATA_JSON_FILE", "CUDA_FORCE_PTX_JIT")

# Autotuning takes the first algorithm that fits the free memory, so a crowded card could get another.
_FIXED_CHOICES = {"xla_gpu_autotune_level": "0", "xla_gpu_deterministic_ops": "true"}
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_LOADED = Path("/proc/self/maps")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
# By its file's name, the function with which a library tells the parts of its version.
_LIBRARIES = {"cudnn": "cudnnGetProperty", "cublas": "cublasGetProperty", "cusolver": "cusolverGetProperty"}


def has_driver() -> bool:
    return any(glob.glob(pattern) for pattern in DEVICE_FILES)


def explain_missing_gpu(setup: Setup, framework: str, find_remedy: Callable[[], str]) -> None:
    """Refuses --device gpu. Under --device auto, it says why a card that is there goes unused."""
    if setup.device == "cpu" or (setup.device == "auto" and not (has_driver() or _has_card())):
        return
    remedy = find_remedy()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        remedy = "CUDA_VISIBLE_DEVICES hides every card."
    elif not has_driver():
        remedy = f"No NVIDIA driver is loaded, or this job or container may not use it.\n{remedy}"
    if setup.device == "gpu":
        raise UsageError(f"--device gpu: {framework} finds no GPU. {remedy}\nOr pass --device cpu.")
    say(f"This machine has an NVIDIA GPU, but {framework} cannot use it, so the run uses the CPU. {remedy}")


def require_own_libraries(setup: Setup, framework: str, cuda: str) -> None:
    """Packages for CUDA 12 and 13 put files of one name into one folder, and pip lets the later overwrite the other."""
    if setup.device == "cpu" or not has_driver():
        return
    owners = collections.defaultdict(list)
    for package in importlib.metadata.distributions():
        if re.match(r"nvidia.*cu\d+$", package.name or ""):
            for file in package.files or ():
                if ".so" in file.suffixes:
                    owners[Path(file.locate())].append((package, file.size))
    overwritten = {
        f"{package.name}=={package.version}": other.name
        for path, claims in owners.items()
        for (package, size), (other, others_size) in itertools.permutations(claims, 2)
        if package.name.endswith(f"cu{cuda}") and path.exists() and size != path.stat().st_size == others_size
    }
    if overwritten:
        raise UsageError(
            f"{framework} cannot use the GPU: {', '.join(overwritten.values())} has overwritten its libraries. "
            "Frameworks for different versions of CUDA each need a Python environment of their own.\n"
            f"To keep this one for {framework}:  {pip_install('--force-reinstall', '--no-deps', *overwritten)}\n"
            "Or pass --device cpu."
        )


def fix_xla_choices(**more_flags: str) -> None:
    """Adds to XLA_FLAGS those that the user has not set."""
    given = os.environ.get("XLA_FLAGS", "")
    if not given or given.lstrip().startswith("-"):  # Otherwise it names a file of flags.
        ours = (f"--{name}={value}" for name, value in (_FIXED_CHOICES | more_flags).items() if name not in given)
        os.environ["XLA_FLAGS"] = " ".join([given, *ours]).strip()


def versions() -> dict[str, str]:
    """Of the driver, and of the libraries that this process has loaded, from wherever they came."""
    found = {}
    with contextlib.suppress(OSError, TypeError):
        found["nvidia_driver"] = re.search(r"\b\d{3,}\.[\d.]+", _DRIVER_VERSION.read_text())[0]  # type: ignore[index]
    with contextlib.suppress(OSError):
        for path, name in re.findall(rf"(/.*/lib({'|'.join(_LIBRARIES)})\.so[.\d]*)$", _LOADED.read_text(), re.M):
            parts = [ctypes.c_int() for _ in range(3)]
            for index, part in enumerate(parts):
                getattr(ctypes.CDLL(path), _LIBRARIES[name])(index, ctypes.byref(part))
            found[name] = ".".join(str(part.value) for part in parts)
    return found


def installed_folder(package: str, inner: str) -> Path | None:
    """Where pip has put one of NVIDIA's packages."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return Path(str(importlib.metadata.distribution(package).locate_file(f"nvidia/{inner}")))
    return None


def ptxas_version(program: Path | str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError, TypeError):
        said = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=60).stdout
        return str(re.search(r"V(\d[\d.]*)", said)[1])  # type: ignore[index]
    return "missing"


def _has_card() -> bool:
    with contextlib.suppress(OSError):
        return any(
            (each / "vendor").read_text().strip() == _NVIDIA and (each / "class").read_text().startswith(_DISPLAY_CLASS)
            for each in _PCI_DEVICES.iterdir()
        )
    return False
