"""Devices other than the one CPU. PyTorch's "lazy" device stands in for a GPU, and JAX splits the CPU in two."""

import functools
import json
import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from runner.backends import lookup
from runner.backends.base import Setup
from runner.interface import seeds
from runner.interface.restoring import restored
from runner.interface.state import snapshot
from tests.support.env_groups import group
from tests.support.harness import PROJECT, needing


@functools.cache
def lazy_device():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return torch.device("lazy", 0)


@pytest.fixture
def backend_with_a_gpu(monkeypatch):
    import torch

    from runner.backends import pytorch

    backend, make_default = lookup.named("pytorch"), pytorch._make_default_device
    monkeypatch.setattr(pytorch, "_make_default_device", lambda _: make_default(lazy_device()))
    monkeypatch.setattr(backend, "_has_gpu", False)
    with monkeypatch.context() as cuda:
        for name, result in {"is_available": True, "current_device": 0, "get_device_name": "", "init": None}.items():
            cuda.setattr(torch.cuda, name, lambda result=result: result)
        cuda.setattr(torch.cuda, "default_generators", [torch.Generator()])
        backend.start(Setup("gpu"))
        seeds.include(backend.global_generators())
    yield backend
    seeds.include({})
    torch.set_default_device(None)
    torch.overrides._pop_mode()


@needing("torch")
def test_an_environment_stays_on_the_cpu_and_a_policy_that_it_calls_on_the_gpu(backend_with_a_gpu, monkeypatch):
    import torch

    monkeypatch.setattr(backend_with_a_gpu, "to_seed", lambda seed: None)  # That device has no generators.
    decide = backend_with_a_gpu.compile(lambda observation, *_: (observation.device.type == "lazy", {}, {}))

    class Drawing(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, 1, (3,)), gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            assert decide(np.zeros(1), np.ones(1), {}, np.int32([0, 0]))[0]
            own = restored(snapshot([torch.ones(1), torch.ones(1, device=lazy_device())]))
            assert [each.device.type for each in own] == ["cpu", "lazy"]
            return torch.rand(3).numpy(), {}

    monkeypatch.setitem(gymnasium.registry, "Drawing-v0", gymnasium.envs.registration.EnvSpec("Drawing-v0", Drawing))
    first = group("Drawing-v0").waiting().observation
    assert torch.rand(3).device == lazy_device()
    assert np.array_equal(group("Drawing-v0").waiting().observation, first)


@needing("torch")
def test_a_generator_of_the_cpu_draws_there(backend_with_a_gpu):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.data import DataLoader, random_split

    class AsStrictAsCuda(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords)
            assert keywords.get("generator") is None or result.is_cpu
            return result

    def drawn():
        own = {"generator": torch.Generator().manual_seed(0)}
        assert sorted(torch.cat(list(DataLoader(range(4), 2, shuffle=True))).tolist()) == [0, 1, 2, 3]
        assert len(random_split(range(4), [3, 1])[0]) == 3
        return [
            *DataLoader(range(4), 2, shuffle=True, **own),
            torch.randn(2, requires_grad=True, **own),
            torch.multinomial(torch.ones(9), 2, **own),
            torch.nn.init.normal_(torch.nn.Parameter(torch.ones(2)), **own),
        ]

    with AsStrictAsCuda():
        on_the_gpu = drawn()
    assert all(each.device == lazy_device() and each.is_leaf for each in on_the_gpu)
    torch.set_default_device(None)
    assert [each.tolist() for each in on_the_gpu] == [each.tolist() for each in drawn()]


PLACED_ARRAYS = """
import json, types, jax, jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from runner.backends import lookup
from runner.interface.restoring import restored
from runner.interface.state import snapshot
from tests.support.walking import resumed, through_the_disk

first, second = jax.devices()
with jax.default_device(second):
    uncommitted = jnp.ones(2)
split = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
arrays = [jnp.ones(2), uncommitted, jax.device_put(jnp.ones(2), first), jax.device_put(jnp.arange(4), split)]
arrays += jax.device_put([jnp.ones(2), jnp.asarray(1.0), jax.random.key(0)], second)

found = resumed(lambda: types.SimpleNamespace(), lambda root: vars(root).update(arrays=arrays))[1].arrays
for back in (restored(through_the_disk(snapshot(arrays))), found):
    for ours, theirs in zip(back, arrays, strict=True):
        assert (ours.sharding, ours.committed) == (theirs.sharding, theirs.committed)
        assert jax.typeof(ours) == jax.typeof(theirs) and (ours == theirs).all()
print(json.dumps([lookup.named("jax").form_of(each) for each in arrays]))
"""


@needing("jax")
def test_jax_arrays_come_back_where_they_lay_or_else_on_the_default_device():
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    forms = json.loads(subprocess.check_output([sys.executable, "-c", PLACED_ARRAYS], cwd=PROJECT, env=variables))
    assert forms[0] == "jax"
    for form in forms[:-1]:
        assert lookup.named("jax").restore(np.float32([1, 2]), form, None).tolist() == [1, 2]
