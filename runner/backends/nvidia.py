"""What the machine has of NVIDIA's: a card, its driver, and the libraries whose versions decide a GPU's bits."""

import contextlib
import ctypes
import glob
import importlib.metadata
import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

from runner.backends.base import Setup
from runner.system.console import say
from runner.system.errors import UsageError

# The second is the driver as Windows lends it to Linux.
DEVICE_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so*")
# Those that steer the libraries' choice of kernels.
VARIABLES = ("NVIDIA_TF32_OVERRIDE", "CUBLAS_WORKSPACE_CONFIG", "CUDNN_ERRATA_JSON_FILE", "CUDA_FORCE_PTX_JIT")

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
