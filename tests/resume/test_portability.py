"""A run moves to another place, Python and machine."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from agents.dqn.network import QNetwork
from runner import ArraySpec
from runner.system import machine
from tests.support.harness import PROJECT, TOYS, assert_twins, latest, use_one_core
from tests.support.small_runs import small

# .ci/run sets this to a second environment with the locked packages. Without it, all else but Python changes.
OTHER_PYTHON = os.environ.get("RUNNER_OTHER_PYTHON")


@pytest.mark.thorough
def test_a_moved_run_keeps_its_bits(cli):
    python = OTHER_PYTHON or sys.executable
    # With a user's module, whose source must hash alike under both.
    flags = [*small("rainbow", 2), "--gin_bindings", "import toy_agent"]
    cli(*flags, "--base_dir", "straight", "--steps", 300)
    cli(*flags, "--base_dir", "here", "--steps", 130)
    moved = cli.cwd / "far away" / "thére"
    moved.parent.mkdir()
    subprocess.run(["cp", "-r", cli.cwd / "here", moved], check=True)
    (cli.cwd / "here").rename(cli.cwd / "gone")

    world = {"PYTHONHASHSEED": "123", "LC_ALL": "C", "PYTHONUTF8": "0", "TZ": "Asia/Kathmandu"}
    resume = ("--base_dir", moved, "--allow_imports", "--steps", 300)
    # A process inherits the cores of the thread that starts it.
    with ThreadPoolExecutor(1, initializer=use_one_core) as thread:
        result = thread.submit(cli, *resume, env=world, cold=True, python=python).result()

    assert_twins(cli.cwd / "straight", moved)
    changed = {each["key"] for each in latest(moved).record.history[-1]["differences"] if each["class"] != "harmless"}
    assert changed == ({"python"} if python == OTHER_PYTHON else set())
    assert ("bits may differ" in result.err) == (python == OTHER_PYTHON)


@pytest.mark.skipif("avx2" not in machine.cpu_features(), reason="Portable numerics need Linux and AVX2.")
def test_a_portable_run_pins_its_libraries_and_takes_another_cpu_as_harmless(cli):
    flags = ["--gin", TOYS / "toy.gin", "--base_dir", "run", "--gin_bindings", "Numerics.portable=True"]
    assert "--device gpu" in cli(*flags, "--device", "gpu", expect=2).err
    # The process starts itself again, and must still have its standard output.
    assert cli(*flags, "--steps", 10, "--json", env={"PYTHONPATH": f"{PROJECT}{os.pathsep}{TOYS}"}).json["step"] == 10
    assert latest(cli.cwd / "run").record.fingerprint["numerics.ONEDNN_MAX_CPU_ISA"] == "AVX2"

    verdict = cli(*flags, "--strict", "--dry_run", "--json", env=machine.portable_variables(), inject=swap_cpu).json
    assert {each["key"]: each["class"] for each in verdict["differences"]}["cpu"] == "harmless"


def swap_cpu():
    machine.cpu_model = lambda: "Another CPU"


def test_checkpoints_name_no_path_and_graphs_no_device(run):
    texts = [
        path.read_bytes().replace(latest(run).record.history[0]["command"].encode(), b"")
        for path in run.rglob("*")
        if path.is_file()
    ]
    assert not any(str(TOYS).encode() in text for text in texts), "Only the command line may."

    spec = ArraySpec((84, 84, 4), "uint8")
    network = QNetwork(spec, 2, 1, np.random.default_rng(0), dueling=True, noisy=True, hidden=(4,))
    graph = tf.function(lambda x: tf.gradients(network(x), list(network.variables.values())[:1]))
    operations = graph.get_concrete_function(tf.TensorSpec((2, *spec.shape), tf.uint8)).graph.get_operations()
    layouts = {op.get_attr("data_format") for op in operations if "data_format" in op.node_def.attr}
    assert layouts == {b"NHWC"} and not any("GPU" in op.device for op in operations)
