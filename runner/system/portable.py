"""`Numerics.portable`: holds every numeric library to the kernels that all x86-64 processors with AVX2 share."""

import os

import numpy as np

from runner.system import machine
from runner.system.errors import RestartRequired, require

VARIABLES = ("ONEDNN_MAX_CPU_ISA", "OPENBLAS_CORETYPE", "NPY_DISABLE_CPU_FEATURES")


def pinned_variables() -> dict[str, str]:
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    dispatched = sorted([*extensions.get("found", ()), *extensions.get("not found", ())])
    wider = " ".join(name for name in dispatched if name.startswith(("AVX512", "X86_V4")))
    return dict(zip(VARIABLES, ("AVX2", "Haswell", wider), strict=True))


def pin(device: str) -> None:
    """NumPy reads these variables as it loads, which is long before the config is known."""
    way_out = "Bind Numerics.portable=False; a resume then goes on and says that its bits may differ."
    require(device != "gpu", f"Numerics.portable is for CPUs, and cannot be used with --device gpu. {way_out}")
    require(
        {"avx2", "fma"} <= machine.cpu_features(),
        f"Numerics.portable needs Linux on x86-64 with AVX2, and this is {machine.cpu_model()}. {way_out}",
    )
    variables = pinned_variables()
    if any(os.environ.get(name) != value for name, value in variables.items()):
        raise RestartRequired(variables)
