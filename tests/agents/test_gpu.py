"""Without a GPU at hand: every op that an agent traces has a GPU kernel, and one that determinism allows.

The GPU's plan of the work also runs on the CPU, where it must learn as the CPU's does.
"""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from agents import device_plan
from agents.dqn import numpy_acting
from runner.backends.tensorflow import compilation
from runner.interface.packing import pack
from runner.storage.saved_run import SavedRun
from runner.training.evaluation import Arena, Evaluator
from runner.training.experiment import Experiment
from runner.training.initial_state import begin
from runner.training.request import Request
from runner.training.stepping import take_step
from tests.support.harness import assert_twins, bind, latest, thorough
from tests.support.small_runs import SMALL, SMALL_ACKTR, small

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="This TensorFlow lists no GPU kernels.")

# Under determinism their GPU kernels raise, for some inputs or for all, or else they keep a hidden counter.
NOT_DETERMINISTIC = (
    *("Bincount", "DenseBincount", "CropAndResizeGrad", "DepthwiseConv2dNativeBackprop", "Dilation2DBackprop"),
    *("FakeQuant", "FusedBatchNormGrad", "MaxPoolGradWithArgmax", "ResizeNearestNeighborGrad", "AdjustContrast"),
    *("Scatter", "ResourceScatter", "TensorScatter", "Segment", "UnsortedSegment", "SparseSegment", "Svd"),
    *("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits", "SparseTensorDenseMatMul"),
    *("Random", "Multinomial", "TruncatedNormal", "Timestamp", "CTCLoss"),
)
# These become arguments, jumps or function calls before anything is placed on a device.
CONTROL_FLOW = ("Placeholder", "While", "StatelessWhile", "If", "StatelessIf")

TINY = ["Environment.count=2", "Torso.convolutions=((2,8,8),)", "Evaluation.episodes=1"]
TINY += ["Evaluation.max_episode_steps=2", "Environment.max_episode_steps=5"]
ACKTR = ["ACKTR.rollout_steps=3", "ActorCritic.hidden=(8,)", "ActorCritic.memory_size=3", "KFAC.rank=2"]
RUNS = {
    "dqn": ["DQN.warmup_steps=8", "DQN.epsilon_start=0", "QNetwork.hidden=(4,)", "Torso.bfloat16=True"],
    "qr_dqn": ["DQN.warmup_steps=8", "DQN.epsilon_start=0", "QNetwork.hidden=(4,)"],
    "rainbow": ["Rainbow.warmup_steps=8", "QNetwork.hidden=(4,)", "Environment.id='tests.toys.toy_envs:Maze-v0'"],
    "pqn": ["PQN.rollout_steps=4", "PQN.minibatches=2", "QNetwork.hidden=(4,)"],
    "acktr_lstm": [*ACKTR, "Environment.id='tests.toys.toy_envs:Maze-v0'", "KFAC.backtrack=True"],
    "continuous/acktr": [*ACKTR, "ActorCritic.memory='lstm'"],
}


def has_gpu_kernel(node, xla):
    def allows(constraint):
        given = node.attr[constraint.name]
        return set(given.list.type or [given.type]) - {0} <= set(constraint.allowed_values.list.type)

    registered = kernels.get_registered_kernels_for_op(node.op).kernel
    return any(
        each.device_type in (("XLA_GPU_JIT",) if xla else ("GPU", "DEFAULT")) and all(map(allows, each.constraint))
        for each in registered
    )


def unfit_ops(traced, xla=False):
    graph = traced.graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return {
        (node.op, *(tf.as_dtype(value.type).name for value in node.attr.values() if value.type))
        for node in nodes
        if node.op not in CONTROL_FLOW and (node.op.startswith(NOT_DETERMINISTIC) or not has_gpu_kernel(node, xla))
    }


@pytest.mark.parametrize("config", [name if name in ("dqn", "qr_dqn", "rainbow") else thorough(name) for name in RUNS])
def test_every_traced_op_can_run_on_a_gpu(config, clean_gin, monkeypatch):
    traces, trace = [], compilation.trace

    def record(function, example, xla):
        traces.append((trace(function, example, xla=False), xla))
        return traces[-1][0]

    compilation.compiled(lambda x: x + 1)(np.zeros(1))  # XLA registers its kernels at its first compilation.
    monkeypatch.setattr(device_plan, "is_for_gpu", lambda: True)
    monkeypatch.setattr(compilation, "trace", record)
    monkeypatch.setattr(numpy_acting, "_trace", lambda *arguments: record(*arguments, xla=False))
    request = Request(files=[f"configs/{config}.gin"], bindings=[*TINY, *RUNS[config]])
    experiment = Experiment(request.given_config(), None)
    agent, envs, learned = experiment.agent, experiment.envs, {}
    begin(experiment)
    while "loss" not in learned:
        learned = take_step(agent, envs, envs.waiting()).learned
    pack(agent.get_state())  # Waits for the learner.
    Evaluator(experiment).play([Arena("eval", None, experiment.family, experiment.evaluation)], 0)
    envs.close()

    assert len(traces) >= 4
    assert set().union(*(unfit_ops(*each) for each in traces)) == set()


def plan_for_a_gpu():
    """Counts the programs that learn, and the arrays that they move, in a file."""
    from agents import device_plan

    device_plan.is_for_gpu, compiled = lambda: True, device_plan.compiled

    def counting(function, **options):
        program = compiled(function, **options)

        def call(arrays):
            results = program(arrays)
            with open("transfers", "a") as file:
                print(len(arrays) + len(results), file=file)
            return results

        return call

    device_plan.compiled = counting


@pytest.mark.thorough
@pytest.mark.parametrize("config", ["rainbow", "acktr"])
def test_the_gpus_plan_learns_as_the_cpus_and_resumes(cli, config):
    flags = small(config, 1) if config != "acktr" else ["--gin", "configs/acktr.gin", *SMALL, *SMALL_ACKTR]
    flags += [*bind("Evaluation.every=None"), "--steps", 120, *bind("Rainbow.noisy=False")]
    flags += ["--seed", 1]  # With the default seed, the plans can round one ReLU's input to opposite sides of zero.
    cli(*flags, "--base_dir", "gpu", "--checkpoint_every", 70, inject=plan_for_a_gpu)
    transfers = list(map(int, (cli.cwd / "transfers").read_text().split()))
    steps = 120 + len(SavedRun(cli.cwd / "gpu").witness_of(latest(cli.cwd / "gpu"))["rows"])
    assert max(transfers) <= 6 and (config == "acktr" or len(transfers) == (steps - 40) // 12)
    if config != "acktr":  # XLA draws other random numbers, for its actions as for noisy layers.
        cli(*flags, "--base_dir", "cpu")
        for name, weight in latest(cli.cwd / "cpu").read_policy().items():
            np.testing.assert_allclose(latest(cli.cwd / "gpu").read_policy()[name], weight, atol=1e-6)

    resumed = shutil.copytree(cli.cwd / "gpu", cli.cwd / "resumed")
    shutil.rmtree(latest(resumed).path)
    cli(*flags, "--base_dir", resumed, inject=plan_for_a_gpu)
    assert_twins(resumed, cli.cwd / "gpu")


def test_the_check_finds_what_a_gpu_would_refuse():
    def unfit(function):
        return {op for op, *_ in unfit_ops(tf.function(function).get_concrete_function(tf.TensorSpec((3, 3))))}

    assert unfit(lambda x: tf.math.unsorted_segment_sum(x, [0, 0, 1], 2)) == {"UnsortedSegmentSum"}
    assert unfit(lambda x: tf.linalg.eigvals(x)) == {"Eig"}
    assert unfit(lambda x: x @ x) == set()
