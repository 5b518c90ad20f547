"""What this process may use of the machine."""

import contextlib
import os
import platform
import subprocess
import sys
from pathlib import Path


def cores() -> int:
    """The cores in this process's affinity mask, which is how schedulers confine a job."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_bytes() -> int:
    """Physical memory, or the tightest control-group limit on this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            inner = Path(group.lstrip("/"))
            for folder in (inner, *inner.parents):
                limit = _read(Path("/sys/fs/cgroup", controllers, folder, name)).strip()
                if limit.isdigit():
                    limits.append(int(limit))
    return min(limits)


def cpu_model() -> str:
    """The processor and its widest vector instructions: numeric libraries choose their kernels by both."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or platform.machine()
    info, features = _cpu_info(), cpu_features()
    details = [f"{key} {info[key]}" for key in ("cpu family", "model", "CPU part") if key in info]
    details += [name for name in ("amx_tile", "avx512f", "avx2", "sve", "asimd") if name in features][:1]
    return f"{info.get('model name', platform.machine())} ({', '.join(details)})"


def cpu_features() -> set[str]:
    """Empty on other systems than Linux."""
    info = _cpu_info()
    return set(info.get("flags", info.get("Features", "")).split())


def _cpu_info() -> dict[str, str]:
    lines = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""
