"""What has to be done before TensorFlow is imported and while it is, above all for CUDA's compiler and libraries."""

import contextlib
import ctypes.util
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from runner.backends import nvidia
from runner.backends.base import Setup
from runner.system.console import diverted_stderr
from runner.system.errors import pip_install

# As in setup.cfg. Later versions of cuDNN have no code for V100 and P100 cards.
GPU_REQUIREMENTS = ("tensorflow[and-cuda]>=2.22,<2.23", "nvidia-cudnn-cu12==9.10.2.21")
GPU_VARIABLES = (
    *nvidia.VARIABLES,
    *("TF_CUDNN_USE_AUTOTUNE", "TF_CUDNN_WORKSPACE_LIMIT_IN_MB", "TF_USE_CUBLASLT", "TF_USE_DEFAULT_CONV_ALGO"),
)

_DATA_DIR = "xla_gpu_cuda_data_dir"
# Each library's file name, and its package and folder.
_LIBRARIES = {
    "cudart": ("nvidia-cuda-runtime-cu12", "cuda_runtime"),
    **{name: (f"nvidia-{name}-cu12", name) for name in ("cublas", "cudnn", "cufft", "cusolver", "cusparse")},
}
# What its native code logged as errors while it loaded. They explain a missing GPU.
_ERRORS: list[str] = []


def set_variables(setup: Setup) -> None:
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = str(int(setup.onednn and platform.system() == "Linux"))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def before_import(setup: Setup) -> None:
    if setup.device != "cpu" and nvidia.has_driver():
        fix_gpu_choices()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """While it loads, TensorFlow ignores every log setting and logs a missing GPU as an error."""
    with tempfile.TemporaryFile() as native_log:
        with diverted_stderr(native_log.fileno()):
            yield
        native_log.seek(0)
        lines = native_log.read().decode(errors="replace").splitlines()
    _ERRORS.extend(line.partition("] ")[2] for line in lines if line.startswith("E0"))


def fix_gpu_choices() -> None:
    """One compiler and one choice of kernels. What the user has set wins, and only that goes into the fingerprint."""
    # XLA would prefer /usr/local/cuda, whose compiler may be of another major version than TensorFlow's.
    compiler = nvidia.installed_folder("nvidia-cuda-nvcc-cu12", "cuda_nvcc")
    nvidia.fix_xla_choices(**({_DATA_DIR: f"'{compiler}'"} if compiler else {}))
    os.environ.setdefault("TF_CUDNN_USE_AUTOTUNE", "0")


def gpu_versions() -> dict[str, str]:
    folder = re.search(rf"--{_DATA_DIR}=(?:'([^']*)'|(\S+))", os.environ.get("XLA_FLAGS", ""))
    places = [*(filter(None, folder.groups()) if folder else ()), "/usr/local/cuda"]
    programs = (Path(place, "bin", "ptxas") for place in places)
    ptxas = next(filter(Path.exists, programs), shutil.which("ptxas") or "ptxas")
    return nvidia.versions() | {"ptxas": nvidia.ptxas_version(ptxas)}


def remedy_for_missing_gpu() -> str:
    """TensorFlow logs that libraries are missing as a mere warning, so they are looked for here."""
    missing = [
        f"lib{name}"
        for name, place in _LIBRARIES.items()
        if not nvidia.installed_folder(*place) and not ctypes.util.find_library(name)
    ]
    lines = [f"It lacks {', '.join(missing)}." if missing else "Check the driver and CUDA_VISIBLE_DEVICES."]
    way_out = f"To install its libraries:  {pip_install(*GPU_REQUIREMENTS)}"
    if nvidia.installed_folder("nvidia-cudnn-cu13", "cudnn"):
        way_out = "Its libraries would overwrite those for CUDA 13 here. Give it a Python environment of its own."
    return "\n".join([*lines, *(f"  {line}" for line in _ERRORS), way_out])
