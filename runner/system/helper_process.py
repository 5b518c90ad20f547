"""Starts the processes that work beside a run: environments' workers and uploaders."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any


def python_path() -> dict[str, str]:
    """The variable with which another Python finds the modules that this one does."""
    return {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


def start_helper(
    module: str, *arguments: object, defaults: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """In a process group of its own, which Ctrl-C does not reach. `defaults` are environment variables."""
    # With -P, the working folder is searched only if this process searches it.
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    return subprocess.Popen(
        command, env={**(defaults or {}), **os.environ, **python_path()}, process_group=0, **options
    )
