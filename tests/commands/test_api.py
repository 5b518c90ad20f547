"""The Python API, in a process that uses TensorFlow and gin for its own ends."""

import io
import shutil
import sys

import numpy as np
import pytest

import runner
from runner import child
from tests.support.harness import TOYS, assert_twins, bind, latest, metrics


@pytest.fixture(autouse=True)
def _a_users_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(TOYS)


class CtrlC(io.StringIO):
    """Standard error, at which the user presses Ctrl-C on reading the first evaluation."""

    def write(self, text):
        is_first = "Evaluation" in text and "Evaluation" not in self.getvalue()
        super().write(text)
        if is_first:
            raise KeyboardInterrupt


def test_training_starts_and_resumes_to_the_command_lines_bits(cli, twin, monkeypatch):
    # Through the harness, which spares two imports of TensorFlow.
    monkeypatch.setattr(child, "run", lambda arguments, _: cli(*arguments, "--json").json)
    run = runner.train([TOYS / "toy.gin"], seed=0, steps=1e2)
    assert (str(run), latest(run).record.step) == ("runs/toy-cartpole-v1-seed0", 100)
    assert_twins(runner.train(base_dir=run, steps=600, allow_imports=True), twin)


@pytest.mark.thorough
@pytest.mark.parametrize("is_portable", [False, True])  # With that setting the child starts itself again.
def test_training_saves_on_ctrl_c(monkeypatch, is_portable):
    monkeypatch.setattr(sys, "stderr", CtrlC())
    bindings = ["Evaluation.every = 50", f"Numerics.portable = {is_portable}"]
    with pytest.raises(KeyboardInterrupt):
        runner.train(TOYS / "toy.gin", base_dir="run", gin_bindings=bindings, steps=1e9)
    assert f"at step {latest('run').record.step:,}, and saved" in sys.stderr.getvalue()


def test_errors_are_exceptions_with_the_command_lines_message(cli, run):
    with pytest.raises(runner.UsageError, match="'many' is not a whole number"):
        runner.train(base_dir="run", steps="many")
    changed = ("--gin", TOYS / "toy.gin", "--base_dir", "run", *bind("Toy.learning_rate = 1.0"), "--json")
    result = cli(*changed, expect=3)
    refused = child.error_for(result.status, result.json["message"])
    assert type(refused) is runner.RefusedError and f"{refused}\n" == result.err and "Toy.learning_rate" in result.err


def test_policies_load_side_by_side_and_leave_gin_alone(run, twin, clean_gin):
    from runner.config.settings import Run

    mine = CtrlC  # Anything that gin's text could not name.
    clean_gin.bind_parameter("Run.agent", mine)
    early, late = (runner.load_policy(each, allow_imports=True) for each in (run, twin))
    assert Run().agent is mine and Run().log_every == 1000

    observations = np.random.default_rng(0).normal(size=(9, 4))
    for policy, folder in ((early, run), (late, twin)):
        q_values = observations @ latest(folder).read_policy()["weights"]
        assert policy(observations).action.tolist() == q_values.argmax(axis=1).tolist()
        np.testing.assert_allclose(policy(observations[3]).diagnostics["q_values"], q_values[3], atol=1e-5)
    assert (early.step, late.step, late.spec.actions.count) == (300, 600, 2)
    with pytest.raises(runner.UsageError, match=r"observation is float32\[4\], but this has shape \[5\]"):
        early(np.zeros(5))
    with pytest.raises(runner.UsageError, match="reset returns it in a pair"):
        early((np.zeros(4), {}))
    with pytest.raises(runner.UsageError, match="The carry must be"):
        early((0, 0, 0, 0), carry=np.zeros(3))
    with pytest.raises(runner.UsageError, match=r"^Replay.capacity must be at least \d+, .*, not 1\.$"):
        runner.load_policy(run, gin_bindings="Replay.capacity = 1", allow_imports=True)
    assert Run().agent is mine


def test_metrics_are_read_from_any_path_into_a_run(run):
    episodes = metrics(run, "episode")
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 301, "ki')
    read = runner.read_metrics(latest(run).path / "manifest.json", "episode")
    assert episodes and [(line["step"], line["return"]) for line in read] == [
        (e["step"], e["return"]) for e in episodes
    ]
    assert len(runner.read_metrics("run")) == len(metrics(run))
    with pytest.raises(runner.UsageError, match="Did you mean run"):
        runner.read_metrics("rum")
    shutil.copytree(run, "other")
    with pytest.raises(runner.UsageError, match="holds 2 runs"):
        runner.read_metrics(".")
