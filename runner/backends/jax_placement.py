"""Where a JAX array lies, as JSON. That decides where its computations run, and so their bits."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding


def of(array: jax.Array) -> dict[str, Any]:
    """Empty for an array that nobody has placed."""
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


def made_at(place: dict[str, Any], make: Callable[[], jax.Array]) -> jax.Array:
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
