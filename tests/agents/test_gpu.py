"""Without a GPU at hand: every op that an agent traces has a GPU kernel, and one that determinism allows."""

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from agents.dqn import numpy_acting
from runner.backends.tensorflow import compilation
from runner.interface.packing import pack
from runner.training.evaluation import Evaluator
from runner.training.experiment import Experiment
from runner.training.initial_state import begin
from runner.training.loop import take_step
from runner.training.request import Request

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="This TensorFlow lists no GPU kernels.")

# Under determinism their GPU kernels raise, for some inputs or for all, or else they keep a hidden counter.
NOT_DETERMINISTIC = (
    *("Bincount", "DenseBincount", "CropAndResizeGrad", "DepthwiseConv2dNativeBackprop", "Dilation2DBackprop"),
    *("FakeQuant", "FusedBatchNormGrad", "MaxPoolGradWithArgmax", "ResizeNearestNeighborGrad", "AdjustContrast"),
    *("Scatter", "ResourceScatter", "TensorScatter", "Segment", "UnsortedSegment", "SparseSegment", "Svd"),
    *("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits", "SparseTensorDenseMatMul"),
    *("Random", "Multinomial", "TruncatedNormal", "Timestamp", "CTCLoss"),
)
# These become jumps or function calls before anything is placed on a device.
CONTROL_FLOW = ("While", "StatelessWhile", "If", "StatelessIf")

TINY = ["Environment.count=2", "Torso.convolutions=((2,8,8),)", "Evaluation.episodes=1"]
TINY += ["Evaluation.max_episode_steps=2", "Environment.max_episode_steps=5"]
ACKTR = ["ACKTR.rollout_steps=3", "ActorCritic.hidden=(8,)", "ActorCritic.memory_size=3", "KFAC.rank=2"]
RUNS = {
    "dqn": ["DQN.warmup_steps=8", "DQN.epsilon_start=0", "QNetwork.hidden=(4,)", "Torso.bfloat16=True"],
    "rainbow": ["Rainbow.warmup_steps=8", "QNetwork.hidden=(4,)", "Environment.id='tests.toys.toy_envs:Maze-v0'"],
    "acktr_lstm": [*ACKTR, "Environment.id='tests.toys.toy_envs:Maze-v0'", "KFAC.backtrack=True"],
    "continuous/acktr": [*ACKTR, "ActorCritic.memory='lstm'"],
}


def has_gpu_kernel(node):
    def allows(constraint):
        given = node.attr[constraint.name]
        return set(given.list.type or [given.type]) - {0} <= set(constraint.allowed_values.list.type)

    registered = kernels.get_registered_kernels_for_op(node.op).kernel
    return any(each.device_type in ("GPU", "DEFAULT") and all(map(allows, each.constraint)) for each in registered)


def unfit_ops(traced):
    graph = traced.graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return {
        (node.op, *(tf.as_dtype(value.type).name for value in node.attr.values() if value.type))
        for node in nodes
        if node.op not in CONTROL_FLOW and (node.op.startswith(NOT_DETERMINISTIC) or not has_gpu_kernel(node))
    }


@pytest.mark.parametrize("config", RUNS)
def test_every_traced_op_can_run_on_a_gpu(config, clean_gin, monkeypatch):
    traces, trace = [], compilation.trace

    def record(function, example, xla):
        traces.append(trace(function, example, xla=False))
        return traces[-1]

    monkeypatch.setattr(compilation, "trace", record)
    monkeypatch.setattr(numpy_acting, "_trace", lambda *arguments: record(*arguments, xla=False))
    request = Request(files=[f"configs/{config}.gin"], bindings=[*TINY, *RUNS[config]])
    experiment = Experiment(request.given_config(), None)
    agent, envs, learned = experiment.agent, experiment.envs, {}
    begin(experiment)
    while "loss" not in learned:
        learned = take_step(agent, envs, envs.waiting()).learned
    pack(agent.get_state())  # Waits for the learner.
    Evaluator(agent.policy, experiment.backend, experiment.family, experiment.evaluation).play(
        0, should_stop=lambda: False
    )
    envs.close()

    assert len(traces) >= 5
    assert set().union(*map(unfit_ops, traces)) == set()


def test_the_check_finds_what_a_gpu_would_refuse():
    def unfit(function):
        return {op for op, *_ in unfit_ops(tf.function(function).get_concrete_function(tf.TensorSpec((3, 3))))}

    assert unfit(lambda x: tf.math.unsorted_segment_sum(x, [0, 0, 1], 2)) == {"UnsortedSegmentSum"}
    assert unfit(lambda x: tf.linalg.eigvals(x)) == {"Eig"}
    assert unfit(lambda x: x @ x) == set()
