"""A framework's state goes in as its users hold it, and comes back from the disk in that form."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

import runner
from runner.interface.restoring import restored
from runner.interface.state import DivergenceCheck, snapshot
from runner.storage.checkpoint import Checkpoint, write_checkpoint
from runner.storage.record import Record
from tests.support.harness import needs


@pytest.fixture
def reload(tmp_path):
    """Writes a snapshot to a checkpoint, and gives it back to an owner that holds `like`."""

    def through_the_disk(copy, like=None, **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        write_checkpoint(folder, Record(0, "", "", {}, [], [], [], {}), {}, {"agent": copy}, None)
        return restored(Checkpoint.open(folder).read_state()["agent"], like, **options)

    return through_the_disk


@pytest.fixture(params=[pytest.param("torch", marks=needs("torch"))])
def torch():
    import torch

    return torch


@pytest.fixture(params=[pytest.param("jax", marks=needs("jax", "optax"))])
def jax():
    import jax

    return jax


class Pair(NamedTuple):
    left: int
    right: tuple


def test_tuples_integer_keys_and_kinds_of_dictionary(reload):
    counts = collections.defaultdict(int, {7: 1, "7x": 2, -1: 3})
    state = {"grown": [Pair(1, (2, ()))], "counts": counts}
    back = reload(snapshot(state), {"grown": [], "counts": collections.defaultdict(int)})
    assert back == state and type(back["grown"][0]) is Pair
    assert list(back["counts"]) == [7, "7x", -1] and back["counts"]["new"] == 0


def test_a_tuple_class_is_never_imported(reload):
    copy = snapshot({"pair": Pair(1, ())})
    copy["pair"].form = "this.Pear"
    with pytest.raises(runner.RunnerError, match=r"Cannot restore pair: it was a this\.Pear"):
        reload(copy)


def test_assign_loads_all_or_none():
    variables = [np.zeros(2), {"b": np.zeros(1)}]
    with pytest.raises(runner.RunnerError, match=r"1\.b: saved float64\[3\], here float64\[1\]"):
        runner.assign(variables, [np.ones(2), {"b": np.ones(3)}])
    assert not variables[0].any()
    runner.assign(variables, [np.ones(2), {"b": np.ones(1)}])
    assert variables[0].all() and variables[1]["b"].all()


def test_keras_variables(reload):
    import keras

    variables = [keras.Variable(np.ones(3), dtype=dtype) for dtype in ("float32", "bfloat16")]
    copy = snapshot(variables)
    for variable in variables:
        variable.assign_add(variable)
    runner.assign(variables, reload(copy, variables))
    assert [variable.numpy().tolist() for variable in variables] == [[1, 1, 1]] * 2


def test_a_pytorch_module_optimizer_and_schedule(reload, torch):
    def build():
        network = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).to(torch.bfloat16)
        optimizer = torch.optim.Adam(network.parameters(), 0.1)
        return [network, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]

    def train(network, optimizer, schedule):
        for _ in range(2):
            optimizer.zero_grad()
            network(torch.arange(8, dtype=torch.bfloat16).reshape(4, 2)).pow(3).sum().backward()
            optimizer.step()
            schedule.step()
        return [each.tolist() for each in network.state_dict().values()], schedule.get_last_lr()

    old, new = build(), build()
    train(*old)
    copy = snapshot([part.state_dict() for part in old])
    expected = train(*old)  # It must not reach the copy.
    for part, state in zip(new, reload(copy, [part.state_dict() for part in new]), strict=True):
        part.load_state_dict(state)
    assert train(*new) == expected


def test_pytorch_keeps_memory_order_and_the_tensor_that_an_optimizer_holds(reload, torch):
    moment = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    log_alpha = torch.zeros(1, requires_grad=True)
    back = reload(snapshot([moment, torch.ones(1, requires_grad=True)]), [None, log_alpha])
    assert back[0].stride() == moment.stride() and back[0].equal(moment)
    assert back[1] is log_alpha and log_alpha.item() == 1


def test_unfilled_buffers_and_masked_logits_are_no_divergence(torch):
    def tree(buffer, logits):
        return {"agent": {"buffer": torch.tensor(buffer), "logits": torch.tensor(logits)}}

    check = DivergenceCheck(tree(np.nan, 0.0))
    check(tree(np.nan, -np.inf))
    for logits in (np.inf, np.nan):
        with pytest.raises(runner.DivergedError, match=r"agent\.logits"):
            check(tree(0.0, logits))


def test_pytorch_tensors_that_cannot_be_saved_are_named(torch):
    for tensor in (torch.eye(2).to_sparse(), torch.nn.LazyLinear(2).weight):
        with pytest.raises(runner.RunnerError, match="Cannot save odd"):
            snapshot({"odd": tensor})


def test_a_pytree_with_its_optax_state_and_keys(reload, jax):
    import optax

    @dataclasses.dataclass
    class TrainState:
        params: dict
        opt_state: tuple
        name: str

    jax.tree_util.register_dataclass(TrainState, ["params", "opt_state"], ["name"])

    def build(seed):
        params = {"w": jax.numpy.full(3, seed, "bfloat16"), "weak": jax.numpy.full(2, float(seed))}
        keys = (jax.random.key(seed), jax.random.key(seed, impl="rbg"), jax.random.PRNGKey(seed))
        return {"train": TrainState(params, optax.adamw(0.1).init(params), "static"), "keys": keys}

    state = build(1)
    copy = snapshot(state)
    jax.jit(lambda tree: jax.tree.map(lambda leaf: leaf + 1, tree), donate_argnums=0)(state["train"])
    assert state["train"].params["w"].is_deleted()

    back, expected = reload(copy, build(2)), build(1)
    assert jax.tree.structure(back) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (back, expected)), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs) and (ours == theirs).all()
    with pytest.raises(runner.RunnerError, match=r"Cannot restore train: .*TrainState.* Build it in __init__"):
        reload(copy, {"train": None})
