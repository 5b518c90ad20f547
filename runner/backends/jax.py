"""JAX, with the containers that libraries such as Optax and Flax register as pytrees."""

import contextlib
import importlib.util
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from runner.backends import nvidia
from runner.backends.base import Backend, Setup, refuse_portable

_KEY, _WEAK, _PLACE = "jax key ", "jax weak", " on "


class Jax(Backend):
    name = "jax"
    packages = ("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
    environment_variables = ("XLA_FLAGS", "NVIDIA_TF32_OVERRIDE")
    gpu_variables = nvidia.VARIABLES
    is_immutable = True

    def configure(self, setup: Setup) -> None:
        os.environ["PJRT_NPROC"] = str(setup.intra_op_threads)
        _allocate_on_demand()
        if setup.device == "cpu":
            jax.config.update("jax_platforms", "cpu")
        else:
            nvidia.fix_xla_choices()
        # On the CPU it reads NumPy arguments in place, so a call in the background would race with their next change.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        jax.config.update("jax_default_matmul_precision", _precision(setup.tensor_float_32))
        jax.config.update("jax_disable_jit", setup.debug)
        jax.config.update("jax_debug_nans", setup.debug)

    def start(self, setup: Setup) -> str:
        refuse_portable(setup, "JAX")
        for cuda in ("13", "12"):
            if importlib.util.find_spec(f"jax_cuda{cuda}_plugin"):
                nvidia.require_own_libraries(setup, "JAX", cuda)
                break
        device = jax.devices()[0]
        if device.platform != "gpu":
            remedy = "Check the driver and CUDA_VISIBLE_DEVICES, and install JAX with its extra for CUDA."
            nvidia.explain_missing_gpu(setup, "JAX", lambda: remedy)
        return self.join()

    def join(self) -> str:
        device = jax.devices()[0]
        return "cpu" if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"

    def settings(self) -> dict[str, str]:
        names = (
            "jax_enable_x64",
            "jax_default_matmul_precision",
            "jax_default_prng_impl",
            "jax_threefry_partitionable",
        )
        settings = {name: str(jax.config.values[name]) for name in (*names, "jax_disable_jit")}
        return settings | (nvidia.versions() if jax.default_backend() == "gpu" else {})

    def cache_folder(self) -> str | None:
        return jax.config.jax_compilation_cache_dir

    def as_guest(self, tensor_float_32: bool) -> contextlib.AbstractContextManager[None]:
        _allocate_on_demand()
        return jax.default_matmul_precision(_precision(tensor_float_32))

    def is_tensor_class(self, cls: type) -> bool:
        return issubclass(cls, jax.Array)

    def copy(self, tensor: Any) -> np.ndarray:
        """An array never changes, but a call that it is donated to deletes it."""
        return np.array(jax.random.key_data(tensor) if _is_key(tensor) else tensor)

    def form_of(self, tensor: Any) -> str:
        kind = f"{_KEY}{jax.random.key_impl(tensor)}" if _is_key(tensor) else _WEAK if tensor.weak_type else self.name
        return f"{kind}{_PLACE}{json.dumps(place)}" if (place := _place_of(tensor)) else kind

    def restore(self, array: np.ndarray, form: str, like: Any) -> jax.Array:
        kind, _, place = form.partition(_PLACE)
        return _made_at(json.loads(place or "{}"), lambda: _from_array(array, kind))

    def children_of(self, node: Any) -> dict[Any, Any] | None:
        children, structure = _one_level(node)
        return None if jax.tree_util.treedef_is_leaf(structure) and children else children

    def with_children(self, node: Any, children: Mapping[Any, Any]) -> Any:
        names, structure = _one_level(node)
        return structure.unflatten(children[name] for name in names)

    def is_machinery(self, cls: type) -> bool:
        return cls.__module__.startswith("jax")

    def to_tensor(self, array: np.ndarray) -> jax.Array:
        return jnp.asarray(array)

    def to_seed(self, seed: np.ndarray) -> jax.Array:
        return jax.random.wrap_key_data(seed.astype(np.uint32), impl="threefry2x32")

    def to_array(self, value: Any) -> np.ndarray:
        array = np.array(value)
        return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array


def _allocate_on_demand() -> None:
    """It has no effect once JAX has used the card."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _precision(tensor_float_32: bool) -> str:
    return "tensorfloat32" if tensor_float_32 else "float32"


def _from_array(array: np.ndarray, kind: str) -> jax.Array:
    if kind.startswith(_KEY):
        return jax.random.wrap_key_data(jnp.array(array), impl=kind.removeprefix(_KEY))
    if kind == _WEAK:  # It came from a Python number, and so takes the type of whatever it is combined with.
        return jnp.full(array.shape, array.dtype.type(0).item()).at[...].set(array)
    return jnp.array(array)


def _is_key(tensor: jax.Array) -> bool:
    return jnp.issubdtype(tensor.dtype, jax.dtypes.prng_key)


def _one_level(node: Any) -> tuple[dict[str, Any], Any]:
    """The direct children by name, and the structure that holds them."""
    children, structure = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda each: each is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}, structure


def _place_of(array: jax.Array) -> dict[str, Any]:
    """Where it lies, as JSON. That decides where its computations run, and so their bits. Empty if nobody placed it."""
    sharding, first = array.sharding, min(array.sharding.device_set, key=lambda device: device.id)
    if not array.committed and first == jax.devices()[0]:
        return {}
    # The default platform has no name, so its arrays follow a run that moves from a CPU to a GPU.
    platform = None if first.platform == jax.default_backend() else first.platform
    memory = None if sharding.memory_kind == first.default_memory().kind else sharding.memory_kind
    place = {"platform": platform, "ids": first.id, "memory": memory, "committed": array.committed}
    if isinstance(sharding, NamedSharding):
        mesh: Any = sharding.mesh
        axes = {name: kind.name for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True)}
        place |= {"ids": mesh.device_ids.tolist(), "axes": axes, "spec": list(sharding.spec)}
    return place


def _made_at(place: dict[str, Any], make: Callable[[], jax.Array]) -> jax.Array:
    """On a machine that lacks one of the devices, the array goes to the default one."""
    by_id = {device.id: device for device in jax.devices(place["platform"])} if place else {}
    if not place or not by_id.keys() >= set(np.ravel(place["ids"])):
        return make()
    devices = np.vectorize(by_id.get, [object])(place["ids"])
    with jax.default_device(devices.flat[0]):
        array = make()
    if "axes" in place:
        mesh = Mesh(devices, tuple(place["axes"]), axis_types=tuple(AxisType[each] for each in place["axes"].values()))
        spec = PartitionSpec(*(tuple(each) if isinstance(each, list) else each for each in place["spec"]))
        return jax.device_put(array, NamedSharding(mesh, spec, memory_kind=place["memory"]))
    sharding = SingleDeviceSharding(devices.item(), memory_kind=place["memory"])
    return jax.device_put(array, sharding) if place["committed"] else array
