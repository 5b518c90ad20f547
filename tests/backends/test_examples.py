"""The examples in Keras, PyTorch and JAX get all that the runner offers."""

import json
import shutil
import signal
import sys
from importlib.metadata import version

import imageio_ffmpeg
import numpy as np
import pytest
import safetensors.numpy

import runner
from tests.support.clusters import warm_variables
from tests.support.harness import (
    PROJECT,
    assert_twins,
    bind,
    latest,
    logged_step,
    metrics,
    needs,
    rewound_twin_test,
    use_one_core,
)

AGENTS = {"keras": "KerasDQN", "pytorch": "PyTorchDQN", "jax": "JaxDQN"}
PACKAGES = {"keras": "keras", "pytorch": "torch", "jax": "jax"}
EXTRAS = [pytest.param("pytorch", marks=needs("torch")), pytest.param("jax", marks=needs("jax", "optax"))]
ALL = [pytest.param("keras", marks=pytest.mark.thorough), *EXTRAS]


def small(name, *bindings):
    settings = ("hidden=16", "batch_size=8", "warmup_steps=40", "target_update_every=50", "epsilon_decay_steps=300")
    flags = ["--gin", PROJECT / "examples" / f"{name}_dqn.gin", *bind("Replay.capacity=203", "Run.log_every=37")]
    flags += bind("Evaluation.every=150", "Evaluation.episodes=2", "Evaluation.max_episode_steps=20")
    return flags + bind(*(f"{AGENTS[name]}.{each}" for each in (*settings, *bindings)))


@pytest.mark.parametrize("name", AGENTS)
def test_they_are_short(name):
    assert len((PROJECT / "examples" / f"{name}_dqn.py").read_text().splitlines()) < 150


@pytest.mark.parametrize("name", ALL)
def test_a_run_that_is_stopped_and_killed_equals_its_twin(cli, name):
    if name != "keras":
        (cli.cwd / "tensorflow.py").write_text("import os\nos._exit(99)\n")
    flags = small(name)
    cli(*flags, "--base_dir", "straight", "--steps", 450, cold=True)

    # Stopped before the optimizer has any state, and then killed while it learns and saves.
    cli(*flags, "--base_dir", "killed", "--steps", 21)
    process = cli.start(*flags, "--base_dir", "killed", "--steps", 10**6, "--checkpoint_every", 17)
    process.until(lambda: logged_step(cli.cwd / "killed") > 180)
    assert process.kill().status == -signal.SIGKILL
    assert 100 < latest(cli.cwd / "killed").record.step < 450
    cli(*flags, "--base_dir", "killed", "--steps", 450, "--strict")

    assert_twins(cli.cwd / "straight", cli.cwd / "killed")
    assert len(runner.read_replay(cli.cwd / "killed")) > 0
    assert len(metrics(cli.cwd / "killed", "eval")) == 3 and metrics(cli.cwd / "killed", "train")[-1]["loss"] > 0
    fingerprint = latest(cli.cwd / "straight").record.fingerprint
    assert fingerprint[f"packages.{PACKAGES[name]}"] == version(PACKAGES[name]) and fingerprint["device"] == "cpu"
    assert ("packages.tensorflow" in fingerprint) == (name == "keras")


@pytest.mark.parametrize("engine", [pytest.param(each, marks=needs(each)) for each in ("torch", "jax")])
def test_keras_resumes_on_its_other_backends(cli, engine):
    (cli.cwd / "tensorflow.py").write_text("raise ImportError")  # Or Keras would take the time to load it.
    run = rewound_twin_test(cli, small("keras"), stop=110, steps=160, cold=True, env={"KERAS_BACKEND": engine})
    assert metrics(run, "eval") and metrics(run, "train")[-1]["loss"] > 0
    assert {"packages.tensorflow", f"packages.{engine}"} & latest(run).record.fingerprint.keys() == {
        f"packages.{engine}"
    }


def compile_anew_on_one_core():
    use_one_core()
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_enable_compilation_cache", False)


@pytest.mark.parametrize("name", EXTRAS)
def test_the_cores_change_no_bit(cli, name):
    flags = [*small(name, "hidden=512", "batch_size=512"), "--steps", 60]
    cli(*flags, "--base_dir", "all")
    cli(*flags, "--base_dir", "one", inject=compile_anew_on_one_core)
    assert_twins(cli.cwd / "all", cli.cwd / "one")
    assert latest(cli.cwd / "all").record.fingerprint.get("numerics.torch_threads", "1") == "1"


@pytest.mark.parametrize("name", ALL)
def test_eval_video_export_and_load_policy(cli, name, clean_gin):
    cli(*small(name), "--base_dir", "run", "--steps", 100)
    scored = cli("eval", "run", "--allow_imports", "--video", "play.mp4", "--json").json
    assert imageio_ffmpeg.count_frames_and_secs(cli.cwd / "play.mp4")[0] >= scored["lengths"][0]

    cli("export", "run", "--allow_imports", "--out", "policy")
    out = cli.cwd / "policy"
    assert {path.name for path in out.iterdir()} == {"policy.safetensors", "policy.json", "config.gin", "manifest.json"}
    described = json.loads((out / "policy.json").read_text())
    assert (described["backend"], described["scores"]["returns"]) == (name, scored["returns"])
    assert described["inputs"]["observation"] == {"dtype": "float32", "shape": [None, 4]}

    # The file alone is enough to compute what the policy does.
    weights = safetensors.numpy.load_file(out / "policy.safetensors")
    pairs = {"keras": ["01", "23", "45"], "jax": [(f"{i}.kernel", f"{i}.bias") for i in range(3)]}
    x = observations = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    for kernel, bias in pairs.get(name, [(f"{i}.weight", f"{i}.bias") for i in (0, 2, 4)]):
        values = x @ (weights[kernel].T if name == "pytorch" else weights[kernel]) + weights[bias]
        x = np.maximum(values, 0)
    decision = runner.load_policy(out, allow_imports=True)(observations)
    np.testing.assert_allclose(decision.diagnostics["q_values"], values, atol=1e-5)
    assert decision.action.tolist() == values.argmax(axis=1).tolist()


@pytest.mark.parametrize("name", ALL)
def test_forks(cli, name):
    cli(*small(name), "--base_dir", "run", "--steps", 100)
    fork = ("fork", "run", "--allow_imports")
    cli(*fork, "--base_dir", "same", "--steps", 140)
    wider = cli(*fork, "--base_dir", "wider", "--steps", 140, *bind(f"{AGENTS[name]}.hidden=24"))
    assert "Initialized: " in wider.err and metrics(cli.cwd / "wider", "train")[-1]["loss"] > 0

    cli(*fork, "--base_dir", "other", "--steps", 0, "--weights_only", "--env", "Acrobot-v1")
    kernel = {"keras": "4", "pytorch": "4.weight", "jax": "2.kernel"}[name]
    old, new = (latest(cli.cwd / run).read_policy()[kernel] for run in ("run", "other"))
    assert np.array_equal(old, new[:2] if name == "pytorch" else new[:, :2])

    cli(*small(name), "--base_dir", "run", "--steps", 140)
    assert latest(cli.cwd / "same").manifest.digest == latest(cli.cwd / "run").manifest.digest


@pytest.mark.parametrize("name", ALL)
def test_check_and_sweep(cli, name):
    assert cli("check", *small(name), "--steps", 120, "--json").json["passed"]
    with warm_variables() as warm:
        cli("sweep", *small(name), "--seed", 1, "--steps", 60, "--base_dir", "all", env=warm)
    cli(*small(name), "--seed", 1, "--steps", 60, "--base_dir", "alone")
    (swept,) = cli.cwd.glob("all/*-seed1*")
    assert_twins(swept, cli.cwd / "alone")


@pytest.mark.parametrize("name", ALL)
def test_divergence_ends_the_run_and_spares_its_checkpoint(cli, name):
    result = cli(*small(name, "learning_rate=1e30"), "--base_dir", "run", "--checkpoint_every", 20, expect=1)
    assert "Training diverged" in result.err and "Traceback" not in result.err
    assert all(np.isfinite(weight).all() for weight in latest(cli.cwd / "run").read_policy().values())


@pytest.mark.parametrize("name", EXTRAS)
def test_what_the_framework_cannot_give_is_refused(cli, name):
    assert "finds no GPU" in cli(*small(name), "--device", "gpu", env={"CUDA_VISIBLE_DEVICES": ""}, expect=2).err
    assert "Numerics.portable" in cli(*small(name), *bind("Numerics.portable=True"), cold=True, expect=2).err
    assert not (cli.cwd / "runs").exists()


def edited(cli, name, old, new):
    """The flags for a copy of the example with one change."""
    source = (PROJECT / "examples" / f"{name}_dqn.py").read_text()
    assert old in source
    (cli.cwd / "mine.py").write_text(source.replace(old, new))
    config = (PROJECT / "examples" / f"{name}_dqn.gin").read_text()
    (cli.cwd / "mine.gin").write_text(config.replace(f"examples.{name}_dqn", "mine"))
    shutil.rmtree(cli.cwd / "__pycache__", ignore_errors=True)
    return ["--gin", "mine.gin", *small(name)[2:], "--base_dir", "run", "--steps", 400]


@pytest.mark.parametrize("name", EXTRAS[:1])
def test_a_missing_backend_is_named(cli, name):
    message = cli(*edited(cli, name, 'backend = "pytorch"', ""), expect=2).err
    assert 'add `backend = "pytorch"` to the class PyTorchDQN' in message


OWN_STATE = """
    def get_state(self):
        return {"optimizer": self.optimizer.state_dict()}

    def set_state(self, state):
        self.optimizer.load_state_dict(state["optimizer"])

"""


@pytest.mark.parametrize("name", EXTRAS[:1])
@pytest.mark.parametrize("methods", ["", OWN_STATE], ids=["found", "handed over"])
def test_an_accepted_learning_rate_reaches_the_optimizer(cli, name, methods):
    def rate_after(steps, factor, *more):
        lines = f"{methods}    def learn(self):\n        self.train()\n"
        lines += "        return dict(rate=self.optimizer.param_groups[0]['lr'])\n"
        flags = edited(cli, name, "    def learn(self)", f"{lines}\n    def train(self)")
        source = cli.cwd / "mine.py"
        source.write_text(source.read_text().replace("(), self.learning_rate)", f"(), {factor} * self.learning_rate)"))
        cli(*flags, *bind("Run.log_every=1"), "--steps", steps, *more)
        return metrics(cli.cwd / "run", "train")[-1]["rate"]

    assert rate_after(60, 1) == 0.001
    rebound = (*bind("PyTorchDQN.learning_rate=0.25"), "--accept", "PyTorchDQN.learning_rate")
    assert rate_after(62, 1, *rebound) == 0.25
    assert rate_after(64, 0.5, *rebound, "--accept", "source.mine") == 0.125


@pytest.mark.parametrize("name", EXTRAS[1:])
def test_a_second_name_for_the_weights_comes_back(cli, name):
    flags = edited(cli, name, "return float(loss)", "self.params = self.policy.variables\n        return float(loss)")
    assert "was verified" in [cli(*flags, "--steps", steps).err for steps in (60, 70)][1]
