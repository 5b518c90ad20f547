"""What this process may use of the machine, and how to use only what all x86-64 processors with AVX2 share."""

import contextlib
import math
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from runner.system.errors import RestartRequired, require

PORTABLE_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "OPENBLAS_CORETYPE", "NPY_DISABLE_CPU_FEATURES")
_CONTROL_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def seconds_running() -> float:
    """Since this process began. Only Linux tells, and elsewhere it is the processor time."""
    with contextlib.suppress(OSError):
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.process_time()


def is_new(path: str) -> bool:
    """Whether this file or folder was last changed after this process began."""
    with contextlib.suppress(OSError, ValueError):
        return os.path.getmtime(path) >= time.time() - seconds_running() - 0.02  # That clock ticks coarsely.
    return False


def cores() -> int:
    """Those in this process's affinity mask, by which schedulers confine a job, or fewer under a container's quota."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _control_groups("cpu"):
        first_version = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        match (_read(folder / "cpu.max") or first_version).split():
            case [quota, period] if quota.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def memory_bytes() -> int:
    """The memory that this process may use, within any limit of its container or job."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _control_groups("memory"):
        limit = (_read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those around it, in either version of their layout."""
    for line in _read(_OWN_GROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from (_CONTROL_GROUPS / controllers / folder for folder in (inner, *inner.parents))


def system() -> str:
    """With the version of what brings its mathematical functions: the C library, or on macOS the system itself."""
    version = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else " ".join(platform.libc_ver())
    return f"{platform.system()} {platform.machine()} {version}".strip()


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


def portable_variables() -> dict[str, str]:
    import numpy as np  # Not above, for the commands that only read.

    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    dispatched = sorted([*extensions.get("found", ()), *extensions.get("not found", ())])
    wider = " ".join(name for name in dispatched if name.startswith(("AVX512", "X86_V4")))
    return dict(zip(PORTABLE_VARIABLES, ("AVX2", "Haswell", wider), strict=True))


def pin_kernels(device: str) -> None:
    """For `Numerics.portable`. NumPy reads its variables as it loads, which is long before the config is known."""
    way_out = "Bind Numerics.portable=False; a resume then goes on and says that its bits may differ."
    require(device != "gpu", f"Numerics.portable is for CPUs, and cannot be used with --device gpu. {way_out}")
    require(
        {"avx2", "fma"} <= cpu_features(),
        f"Numerics.portable needs Linux on x86-64 with AVX2, and this is {cpu_model()}. {way_out}",
    )
    variables = portable_variables()
    if any(os.environ.get(name) != value for name, value in variables.items()):
        raise RestartRequired(variables)


def _cpu_info() -> dict[str, str]:
    lines = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""
