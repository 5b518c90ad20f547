"""Machines that are not at hand: one with a GPU that cannot be used, one with its libraries, and a container."""

import ctypes
import os
import runpy
import subprocess
import sys

import pytest

import runner
from runner.backends import lookup, nvidia
from runner.backends.base import Setup
from runner.backends.tensorflow import loading
from runner.system import machine
from tests.support.harness import PROJECT, bind, latest, needing
from tests.support.small_runs import RANDOM


def with_a_card():
    nvidia.DEVICE_FILES = (os.devnull,)


def test_a_card_that_is_passed_over_is_explained_and_our_flags_stay_out_of_the_fingerprint(cli):
    flags = (*RANDOM, "--base_dir", "run", "--steps", 110, *bind("DQN.warmup_steps=40"))
    message = cli(*flags, inject=with_a_card).err
    assert "has an NVIDIA GPU, but TensorFlow cannot use it" in message and "libcudnn" in message
    assert latest(cli.cwd / "run").record.fingerprint["numerics.XLA_FLAGS"] == os.environ["XLA_FLAGS"]
    assert "hides every card" in cli(*flags, inject=with_a_card, env={"CUDA_VISIBLE_DEVICES": ""}).err
    assert "NVIDIA" not in cli(*flags, "--device", "cpu", inject=with_a_card).err


def test_the_versions_are_those_of_what_is_loaded_and_of_pips_compiler(tmp_path, monkeypatch):
    source = "int cudnnGetProperty(int part, int *value) { *value = 9 + part; return 0; }"
    library = tmp_path / "libcudnn.so.9"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    ctypes.CDLL(str(library))
    (tmp_path / "driver").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar 5 2024")
    ptxas = tmp_path / "a folder" / "bin" / "ptxas"
    ptxas.parent.mkdir(parents=True)
    ptxas.write_text("#!/bin/sh\necho Cuda compilation tools, release 12.9, V12.9.86")
    ptxas.chmod(0o755)
    monkeypatch.setattr(nvidia, "_DRIVER_VERSION", tmp_path / "driver")
    monkeypatch.setattr(nvidia, "installed_folder", lambda *_: ptxas.parents[1])
    monkeypatch.setattr(os, "environ", os.environ | {"XLA_FLAGS": "--xla_gpu_autotune_level=2"})
    loading.fix_gpu_choices()
    assert os.environ["XLA_FLAGS"].count("autotune") == 1
    assert (
        loading.gpu_versions().items() >= {"cudnn": "9.10.11", "nvidia_driver": "550.54.15", "ptxas": "12.9.86"}.items()
    )


def test_the_gpus_libraries_are_installed_where_there_is_one(monkeypatch):
    script = runpy.run_path(PROJECT / "scripts" / "support" / "bootstrap.py")
    monkeypatch.delenv("RUNNER_GPU", raising=False)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("glob.glob", lambda _: ["/dev/nvidia0"])
    assert "nvidia-cudnn-cu12==9.10.2.21" in "".join(lock.read_text() for lock in script["locks"]())
    monkeypatch.setenv("RUNNER_GPU", "0")
    assert len(script["locks"]()) == 1


def test_they_are_not_installed_over_those_of_pytorch(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNNER_GPU", "1")
    monkeypatch.setenv("RUNNER_VENV", str(tmp_path))
    locks = runpy.run_path(PROJECT / "scripts" / "support" / "bootstrap.py")["locks"]
    (libraries := tmp_path / "lib/python3.12/site-packages/torch/lib").mkdir(parents=True)
    assert len(locks()) == 2
    (libraries / "libtorch_cuda.so").touch()
    assert len(locks()) == 1


def test_libraries_that_another_package_has_overwritten_are_named(tmp_path, monkeypatch):
    def install(name, version, content):
        (tmp_path / "libcudnn.so.9").write_text(content)
        (info := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (info / "RECORD").write_text(f"libcudnn.so.9,,{len(content)}\n")

    monkeypatch.setattr(nvidia, "DEVICE_FILES", (os.devnull,))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    install("nvidia-cudnn-cu12", "9.10", "older")
    nvidia.require_own_libraries(Setup("auto"), "TensorFlow", "12")
    install("nvidia-cudnn-cu13", "9.24", "a newer one")
    nvidia.require_own_libraries(Setup("auto"), "PyTorch", "13")
    nvidia.require_own_libraries(Setup("cpu"), "TensorFlow", "12")
    with pytest.raises(runner.UsageError, match=r"(?s)cu13 has overwritten.*--no-deps nvidia-cudnn-cu12==9\.10"):
        nvidia.require_own_libraries(Setup("auto"), "TensorFlow", "12")


@needing("jax")
def test_the_users_xla_flags_win_in_jax_too(monkeypatch):
    backend = lookup.named("jax")
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    monkeypatch.setattr(os, "environ", {"XLA_FLAGS": "--xla_gpu_autotune_level=2"})
    backend.configure(Setup("auto"))
    assert os.environ["XLA_FLAGS"] == "--xla_gpu_autotune_level=2 --xla_gpu_deterministic_ops=true"


@needing("jax")
def test_jax_as_a_guest(monkeypatch):
    import jax

    monkeypatch.setattr(os, "environ", {})
    with jax.default_matmul_precision("bfloat16"):
        with lookup.named("jax").as_guest(False):
            assert jax.config.jax_default_matmul_precision == "float32"
            assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        assert jax.config.jax_default_matmul_precision == "bfloat16"


@needing("torch")
@pytest.mark.parametrize("precision", ["medium", "highest"])
def test_pytorch_as_a_guest(precision):
    import torch

    backend = lookup.named("pytorch")
    torch.set_float32_matmul_precision(precision)
    theirs = backend.switches()
    for is_allowed in (False, True):
        with backend.as_guest(is_allowed):
            assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == is_allowed
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert backend.switches() == theirs and torch.get_float32_matmul_precision() == precision


def test_a_loaded_policy_computes_without_tf32_and_leaves_the_callers_choice(cli):
    import tensorflow as tf

    cli(*RANDOM, "--base_dir", "run", "--steps", 1)
    policy, seen = runner.load_policy(cli.cwd / "run"), []
    decide = policy._decide
    policy._decide = lambda *inputs: (
        seen.append(tf.config.experimental.tensor_float_32_execution_enabled()) or decide(*inputs)
    )
    tf.config.experimental.enable_tensor_float_32_execution(True)
    policy([0, 0, 0, 0])
    assert seen == [False] and tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, groups, files, cores):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.cores() == cores
