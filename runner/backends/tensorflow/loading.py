"""What has to be done before TensorFlow is imported, and while it is."""

import contextlib
import os
import platform
import tempfile
from collections.abc import Iterator

from runner.backends import nvidia
from runner.backends.base import Setup
from runner.backends.tensorflow import cuda
from runner.system.console import diverted_stderr

# What its native code logged as errors while it loaded. They explain a missing GPU.
ERRORS: list[str] = []


def set_variables(setup: Setup) -> None:
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = str(int(setup.onednn and platform.system() == "Linux"))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def before_import(setup: Setup) -> None:
    if setup.device != "cpu" and nvidia.has_driver():
        cuda.set_variables()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """While it loads, TensorFlow ignores every log setting and logs a missing GPU as an error."""
    with tempfile.TemporaryFile() as native_log:
        with diverted_stderr(native_log.fileno()):
            yield
        native_log.seek(0)
        lines = native_log.read().decode(errors="replace").splitlines()
    ERRORS.extend(line.partition("] ")[2] for line in lines if line.startswith("E0"))
