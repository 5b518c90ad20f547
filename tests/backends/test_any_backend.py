"""What holds for an agent in any framework, shown mostly with one in NumPy."""

import contextlib
import importlib

import numpy as np
import pytest

from runner.backends import lookup
from runner.backends.base import Setup
from runner.config.reading import read_config
from runner.envs import workers
from runner.envs.group import EnvGroup
from runner.envs.lookup import find_family
from runner.envs.settings import Environment
from runner.interface.seeds import QUICK
from tests.support.env_groups import play
from tests.support.harness import TOYS, assert_twins, bind, latest, metrics, needing, needs, thorough, twin_test

TOY = ("--gin", TOYS / "toy.gin")


def agent(name, *bindings):
    return [*TOY, *bind("import framework_agents", f"Run.agent=@{name}", *bindings)]


def test_a_numpy_run_imports_no_framework(cli, twin):
    for module in ("tensorflow", "keras", "torch", "jax"):
        (cli.cwd / f"{module}.py").write_text("import os\nos._exit(99)\n")
    cli("sweep", *TOY, "--base_dir", "all", *bind("Evaluation.every=None"), cold=True)
    (run,) = cli.cwd.glob("all/toy-*")
    assert_twins(run, twin)
    assert "packages.tensorflow" not in latest(run).record.fingerprint
    cli("export", run, "--allow_imports", "--out", "policy", cold=True)
    cli("eval", "policy", "--allow_imports", "--video", "play.gif", "--episodes", 1, cold=True)


def test_a_framework_is_configured_before_the_users_module_can_use_it(cli):
    (cli.cwd / "early.py").write_text(
        "import random\n"
        "first = random.getstate()\n"
        "import tensorflow as tf\n"
        "ONE = tf.ones(1)\n"
        "print('SEEN', tf.config.threading.get_intra_op_parallelism_threads(), first == random.getstate())\n"
    )
    result = cli(*TOY, *bind("import early", "Numerics.intra_op_threads=3"), "--dry_run", cold=True)
    assert "SEEN 3 True" in result.out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (agent("Odd", "Odd.state='deque'"), "Cannot save agent.odd: its type is deque"),
        (agent("Odd", "Odd.state='text'"), "Cannot save agent.odd: it holds <U1"),
        (agent("Odd", "Odd.state='complex'"), "Cannot save agent.odd: it holds complex128"),
        (agent("Odd", "Odd.state='masked'"), "Cannot save agent.odd: it is a masked array"),
        (agent("Odd", "Odd.state='bytes key'"), "Cannot save agent.odd: its key b'a'"),
        (agent("Recurrent"), "TupleCarry.initial_carry gives a tuple"),
        (agent("Odd", "Odd.weight=0.5"), "Cannot restore policy.odd: its type is float"),
        (agent("Undeclared"), 'add `backend = "numpy"` to the class Undeclared'),
        (agent("Misspelt"), "its backend is 'torch'. Set it to one of 'tensorflow', 'keras', 'pytorch'"),
        ([*TOY, "--device", "gpu"], "NumPy, which has no GPU"),
    ],
)
def test_what_could_not_be_resumed_is_refused_at_the_start(cli, flags, expected):
    assert expected in cli(*flags, expect=2).err
    assert not any(cli.cwd.iterdir())


def test_shared_objects_memory_order_and_tuple_keys_come_back(cli):
    twin_test(cli, agent("Entangled"), stops=(360,), steps=450)


def test_a_leaf_that_set_state_ignores_comes_back_too(cli):
    twin_test(cli, agent("Entangled", "Entangled.forgets=True"), stops=(360,), steps=450)


def test_a_policy_that_gains_a_variable_is_never_saved(cli):
    result = cli(*agent("Entangled", "Entangled.grows=True"), "--base_dir", "run", expect=2)
    assert "policy.late is float64[1], and in a new agent missing" in result.err
    assert latest(cli.cwd / "run").record.step == 0


def test_a_weight_may_be_infinite_from_the_start_but_never_nan(cli):
    result = cli(*agent("Masked", "Masked.nan_at=150"), "--base_dir", "run", expect=1)
    assert "policy.mask is no longer finite" in result.err and latest(cli.cwd / "run").record.step == 100


def test_a_policy_that_changes_its_weights_in_evaluation_is_named(cli):
    result = cli(*agent("Impure", "Evaluation.every=150"), "--base_dir", "run", expect=2)
    assert "Evaluation changed policy.weights" in result.err and latest(cli.cwd / "run").record.step == 100


@pytest.mark.parametrize(
    "flags",
    [
        agent("DrawingTensorFlow"),
        thorough(agent("DrawingKeras")),
        pytest.param(
            agent("DrawingPyTorch", "Environment.wrappers=[@TorchNoise]", "Environment.reseed_after_steps=None"),
            marks=needs("torch"),
        ),
    ],
    ids=["tensorflow", "keras", "pytorch"],
)
def test_the_global_generator_is_seeded_and_saved(cli, flags):
    straight, _ = twin_test(cli, flags, stops=(305,), steps=350)
    cli(*flags, "--base_dir", "other", "--steps", 350, "--seed", 1)
    assert metrics(straight, "train") != metrics(cli.cwd / "other", "train")
    if "Run.agent=@DrawingTensorFlow" not in flags:  # Its policy could not be traced.
        cli(*flags, "--base_dir", "evaluated", "--steps", 350, *bind("Evaluation.every=150", "Evaluation.episodes=1"))
        assert latest(cli.cwd / "evaluated").manifest.digest == latest(straight).manifest.digest


@needing("torch")
def test_a_worker_computes_and_draws_as_the_runner_does(clean_gin, monkeypatch):
    monkeypatch.syspath_prepend(TOYS)
    monkeypatch.setattr(workers, "setup_in_force", lambda: Setup("cpu", intra_op_threads=3))
    monkeypatch.setattr(QUICK, "of_framework", lookup.named("pytorch").global_generators())
    lines = ["import framework_agents", "Environment.id='CartPole-v1'"]
    config = read_config([], [*lines, "Environment.wrappers=[@TorchNoise, @TorchSettings]"])
    here = find_family(Environment("CartPole-v1", wrappers=(importlib.import_module("framework_agents").TorchNoise,)))
    rewards = []
    for family in (here, workers.InWorkers(here, config, 60, ".", held_out=False)):
        with contextlib.closing(EnvGroup(family, 1, 0)) as envs:
            envs.start()
            rewards.append([waiting.reward[0] for _, waiting, _ in play(envs, 3, np.random.default_rng(0))])
    assert rewards[1] == pytest.approx([noise + 3 + 10 for noise in rewards[0]])  # Its threads, and determinism.


@needing("torch")
def test_the_fingerprint_has_the_switches_that_an_agent_changes(cli):
    cli(*agent("Switching"), "--base_dir", "run", "--steps", 1)
    fingerprint = latest(cli.cwd / "run").record.fingerprint
    assert {key: value for key, value in fingerprint.items() if key.startswith("numerics.torch")} == {
        "numerics.torch_threads": "1",
        "numerics.torch_deterministic": "False",
        "numerics.torch_cudnn.benchmark": "True",
        "numerics.torch_cudnn.conv.fp32_precision": "tf32",
    }
