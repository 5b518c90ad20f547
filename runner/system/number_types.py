"""The types of array that can be saved."""

import functools

import numpy as np

# NumPy's name for each, and that of the safetensors format.
SAFETENSORS_NAMES = {"bool": "BOOL", "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
NUMPY_NAMES = {theirs: ours for ours, theirs in SAFETENSORS_NAMES.items()}


@functools.cache
def name_of_dtype(dtype: np.dtype) -> str:
    """NumPy works it out anew each time, which takes longer than copying a small array."""
    return dtype.name


@functools.cache
def dtype_named(name: str) -> np.dtype:
    if name != "bfloat16":
        return np.dtype(name)
    # NumPy has no such type of its own, and this import takes most of a second.
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)
