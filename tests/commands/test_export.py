"""`export`, and `load_policy`, which runs the same graph."""

import getpass
import json
import multiprocessing
import socket
import sys

import numpy as np
import pytest
import safetensors.numpy

import runner
from runner.playing.export import anonymous
from runner.playing.loading import load
from runner.storage.layout import Location
from runner.storage.record import Record
from runner.system import nest
from runner.training.request import Request
from tests.support.harness import PATIENCE_SECONDS, PROJECT, TOYS, Cli, bind, latest

ALONE = """
import sys
sys.modules.update(dict.fromkeys(["runner", "agents", "gin", "gymnasium", "ale_py", "safetensors"]))
import numpy as np, tensorflow as tf

model, given = tf.saved_model.load("policy"), dict(np.load("inputs.npz"))
observation = {name: given[f"observation_{name}"] for name in ("view", "tools", "doors")}
observation["body"] = {name: given[f"observation_body_{name}"] for name in "01"}
carry, actions = model.initial_carry(len(given["mask"])), []
for step in range(3):
    result = model(observation, given["mask"], carry, np.array([step, 1], np.int32))
    carry = result["carry"]
    actions.append(result["action"])
served = model.signatures["serving_default"](
    **{name: tf.constant(array) for name, array in given.items()}, seed=tf.constant([0, 1])
)
np.savez("outputs.npz", actions=actions, served=served["diagnostics_action_probabilities"])
"""


@pytest.fixture(scope="module")
def maker(tmp_path_factory):
    """An exported policy that is recurrent and stochastic, and takes nested observations and a mask."""
    cli = Cli(tmp_path_factory.mktemp("export"), tmp_path_factory.mktemp("logs"))
    small = bind("Torso.convolutions = ((2, 8, 8),)", "ActorCritic.hidden = ()", "ActorCritic.memory_size = 4")
    task = ("--gin", "configs/classic/acktr_lstm.gin", "--env", "toy_envs:Maze-v0")
    cli(*task, *small, "--base_dir", "run", "--steps", 0)
    cli("export", cli.cwd / "run", "--out", cli.cwd / "policy", "--allow_imports", "--episodes", 3, "--seed", 5)
    return cli


def test_an_export_is_the_policy_alone_and_eval_repeats_its_scores(maker):
    out = maker.cwd / "policy"
    described = json.loads((out / "policy.json").read_text())
    assert described["inputs"]["observation_view"] == {"dtype": "uint8", "shape": [None, 24, 24, 3]}
    assert (described["agent"], described["actions"]) == ("ACKTR", {"meanings": ["0", "1", "2", "3"], "start": 1})
    assert "ActorCritic.memory = 'layer_norm_lstm'" in (out / "config.gin").read_text()
    saved, exported = latest(maker.cwd / "run").read_policy(), safetensors.numpy.load_file(out / "policy.safetensors")
    assert saved.keys() == exported.keys() and all(np.array_equal(saved[name], exported[name]) for name in saved)

    flags = ("--allow_imports", "--episodes", 3, "--seed", 5, "--json")
    played = maker("eval", out / "variables" / "variables.index", *flags).json
    assert played["returns"] == described["scores"]["returns"] and played["differences"] == []
    assert "policy alone" in maker("inspect", out).out


def test_an_export_names_no_host_user_or_path(maker):
    private = {socket.gethostname(), f"/{getpass.getuser()}", str(maker.cwd.parent), str(PROJECT), sys.prefix, ".py"}
    assert socket.gethostname() in (latest(maker.cwd / "run").path / "manifest.json").read_text()
    files = [path for path in (maker.cwd / "policy").rglob("*") if path.is_file()]
    assert len(files) >= 7
    for path in files:
        # Short words could turn up among the weights by chance.
        texts = [text for text in private if len(text) > 4 or path.suffix in (".pb", ".json", ".gin")]
        content = path.read_bytes().replace(b"runner.backends.pytorch", b"")
        assert not [text for text in texts if text.encode() in content], path


def test_paths_and_names_are_taken_out_of_the_config():
    kwargs = {"map": "/home/ada/my maps/e1.wad", "args": ["-f /data/ada/x.cfg"], "at": "tcp://relu:80", "n": "a/b"}
    config = f"Environment.id = 'ALE/Pong-v5'\nEnvironment.kwargs = {kwargs}\nRun.agent = 'relu'\n"
    fingerprint = {"host": "relu.lab.example", "config.Environment.kwargs": kwargs, "numerics.XLA_FLAGS": "/home/ada"}
    record = anonymous(Record(1, "id", config, fingerprint, [], [], [{"host": "old"}], {"log_lines": 3}))
    clean = {"map": "e1.wad", "args": ["-f x.cfg"], "at": "tcp://anonymous:80", "n": "a/b"}
    assert record.config == config.replace(str(kwargs), str(clean))
    assert (record.fingerprint, record.history) == ({"config.Environment.kwargs": clean}, [])


def test_the_saved_model_picks_the_same_actions_with_tensorflow_alone(maker, clean_gin, monkeypatch):
    monkeypatch.syspath_prepend(TOYS)
    monkeypatch.chdir(maker.cwd)
    experiment = load(Location(maker.cwd / "run"), None, Request(allow_imports=True), device=None).experiment
    policy, rng, rows = experiment.agent.policy, np.random.default_rng(0), 37
    observation = nest.map_leaves(
        lambda leaf: rng.integers(2, size=(rows, *leaf.shape)).astype(leaf.dtype), experiment.envs.spec.observation
    )
    mask, carry = rng.permuted(np.tile([True, True, True, False], (rows, 1)), axis=1), policy.initial_carry(rows)
    inputs = nest.leaves(observation, "observation") | nest.leaves(carry, "carry")
    inputs["observation.body.0"] = inputs["observation.body.0"] + 5  # Its first category.
    np.savez("inputs.npz", mask=mask, **{name.replace(".", "_"): leaf for name, leaf in inputs.items()})
    decide, decisions = runner.compiled(lambda *inputs: policy(*inputs)), []
    for step in range(3):
        decisions.append(decide(observation, mask, carry, np.array([step, 1], np.int32)))
        carry = decisions[-1].carry

    alone = multiprocessing.get_context("forkserver").Process(target=exec, args=(ALONE, {}))
    alone.start()
    alone.join(PATIENCE_SECONDS)
    assert alone.exitcode == 0
    outputs, probabilities = np.load(maker.cwd / "outputs.npz"), decisions[0].diagnostics["action_probabilities"]
    # The maze numbers its actions from 1.
    assert np.array_equal(outputs["actions"], [each.action + 1 for each in decisions])
    assert len(np.unique(outputs["actions"])) == 4
    np.testing.assert_allclose(outputs["served"], probabilities, atol=1e-6)

    # One observation as Gymnasium gives it: with a tuple, and with no batch axis.
    one = nest.map_leaves(lambda leaf: leaf[0], observation)
    one["body"] = (one["body"]["0"] + 5, one["body"]["1"])
    player = runner.load_policy(maker.cwd / "policy", allow_imports=True)
    second = player(one, mask[0], player(one, mask[0]).carry)
    assert mask[0, second.action - 1]
    assert second.diagnostics["value"] == pytest.approx(decisions[1].diagnostics["value"][0], abs=1e-5)


def test_an_export_holds_no_value_from_the_users_code(cli):
    (cli.cwd / "mine.py").write_text(
        "import gin, gymnasium, own_envs\n"
        "gin.constant('KEY', 'secret-constant')\n"
        "gymnasium.register('Mine-v0', lambda **_: own_envs.Days(), kwargs={'login': 'secret-kwarg'})\n"
        "def wrap(env, login='secret-default', key=None): return env\n"
    )
    flags = bind("import mine", "Environment.wrappers=[@wrap]", "wrap.key=%KEY")
    cli("--gin", TOYS / "toy.gin", "--env", "Mine-v0", *flags, "--base_dir", "run", "--steps", 0)
    assert (latest(cli.cwd / "run").path / "manifest.json").read_text().count("secret-") == 3
    cli("export", "run", "--out", "out", "--allow_imports", "--episodes", 0)
    assert not [path for path in (cli.cwd / "out").rglob("*.*") if b"secret-" in path.read_bytes()]
    differences = cli("eval", "out", "--allow_imports", "--episodes", 1, "--json").json["differences"]
    assert "env.registered_kwargs" not in [each["key"] for each in differences]
