import json
import pickle
import shutil

import numpy as np
import pytest

import runner
from runner.config.values import as_bindings
from tests.support.harness import PROJECT, TOYS, assert_twins, bind, latest, metrics

TOY = ("--gin", TOYS / "toy.gin", "--base_dir", "run")


def callbacks(*names):
    return bind(f"Run.callbacks=[{', '.join(f'@toy_callbacks.{name}' for name in names)}]")


def test_a_callback_sees_each_line_once_through_a_resume(cli, twin):
    for steps in (250, 600):
        cli(*TOY, *callbacks("Notes"), "--steps", steps)
    seen = [json.loads(line) for line in (cli.cwd / "seen.jsonl").read_text().splitlines()]
    assert [line for line in seen if "kind" in line] == runner.read_metrics(cli.cwd / "run")
    about = {"id": latest(cli.cwd / "run").record.run, "name": "toy", "seed": 0}
    assert [line for line in seen if "kind" not in line] == [
        *({"started": 0, **about}, {"ended": "finished"}, {"started": 250, **about}, {"ended": "finished"})
    ]
    assert_twins(cli.cwd / "run", twin)


def test_callbacks_that_fail_or_meddle_cost_no_training(cli, run, twin):
    process = cli.start(*TOY, "--strict", *callbacks("fails", "meddles", "Notes"))
    process.until(lambda: process.status is not None)
    assert process.status == 0 and process.err.count("Traceback") == 1
    assert_twins(run, twin)
    assert (cli.cwd / "seen.jsonl").read_text().count('"kind"') == len([e for e in metrics(run) if e["step"] > 300])


def test_a_callback_may_be_edited_and_read_any_file(cli, twin):
    (cli.cwd / "token.txt").write_text("one")
    (cli.cwd / "helper.py").write_text("def note(): open('token.txt').read()\n")
    (cli.cwd / "mine.py").write_text("import helper\ndef watch(line, loud=False): helper.note()\n")
    flags = (*TOY, "--strict", *bind("import mine", "Run.callbacks=[@watch]"))
    cli(*flags, "--steps", 300)
    for name in ("token.txt", "helper.py", "mine.py"):
        (cli.cwd / name).write_text((cli.cwd / name).read_text() + "edited = 1\n")
    cli(*flags, *bind("watch.loud=True"))
    assert_twins(cli.cwd / "run", twin)


def test_a_callback_may_be_switched_off(cli, twin):
    cli(*TOY, "--steps", 300, *callbacks("Notes", "stop_at"), *bind("Notes.file='a.jsonl'", "stop_at.step=999"))
    cli("--base_dir", "run", "--allow_imports", "--steps", 600, "--strict", *bind("Run.callbacks=[]"))
    assert_twins(cli.cwd / "run", twin)


@pytest.mark.parametrize("named", [["Run.callbacks=[@watch.show]"], ["import watch", "Run.callbacks=[@show]"]])
def test_importing_a_callback_shifts_no_draw_of_the_environments_module(cli, named):
    (cli.cwd / "maze.py").write_text(
        "import gymnasium, numpy, study_envs\n"
        "gymnasium.register('Maze-v0', study_envs.Levels, kwargs={'level': numpy.random.rand()})\n"
    )
    (cli.cwd / "watch.py").write_text("import maze\ndef show(line): pass\n")
    flags = (*TOY, "--env", "maze:Maze-v0")
    cli(*flags, "--base_dir", "plain", "--steps", 100)
    cli(*flags, "--steps", 50, *bind(*named))
    cli("--base_dir", "run", "--allow_imports", "--steps", 100)
    assert_twins(cli.cwd / "run", cli.cwd / "plain")


def test_a_module_that_training_needs_is_fingerprinted_although_it_holds_a_callback(cli):
    agent = cli.cwd / "toy_agent.py"
    agent.write_text((TOYS / "toy_agent.py").read_text() + "\ndef watch(line): pass\n")
    cli(*TOY, "--steps", 100, *bind("Run.callbacks=[@watch]"))
    agent.write_text(agent.read_text().replace("self.steps % 10", "self.steps % 9"))
    assert "source.toy_agent" in cli(*TOY, *bind("Run.callbacks=[@watch]"), expect=3).err


def test_a_callback_finishes_the_run_until_the_steps_are_raised(cli):
    flags = (*TOY, *bind("Evaluation.every=200"))
    cli(*flags, "--base_dir", "straight", "--steps", 700)
    step = min(line["step"] for line in metrics(cli.cwd / "straight") if line["step"] >= 300)
    for _ in range(2):
        result = cli(*flags, *callbacks("stop_at"), *bind("stop_at.step=300"), "--json")
        assert result.json["step"] == step and "the callback stop_at stopped it" in result.err
    assert metrics(cli.cwd / "run", "eval")[-1]["step"] == step
    assert "ended early" in cli("report", "run").out
    cli(*flags, "--steps", 700)
    assert_twins(cli.cwd / "run", cli.cwd / "straight")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("['toy_callbacks.Notes']", "a reference like @Name"),
        ("[@toy_callbacks.Notes()]", "without ()"),
        ("[@toy_callbacks.takes_nothing]", "must take one argument"),
        ("[@toy_callbacks.NeedsArguments]", "NeedsArguments cannot be built"),
        ("[@Toy]", "not a subclass of runner.Callback"),
    ],
)
def test_bad_callbacks_are_refused_before_training(cli, value, message):
    assert message in cli(*TOY, *bind(f"Run.callbacks={value}"), expect=2).err
    assert not (cli.cwd / "run").exists()


def test_the_callbacks_of_train_run_in_the_caller(run, twin, monkeypatch, capsys):
    monkeypatch.syspath_prepend(TOYS)
    seen = []
    watching = [seen.append, lambda line: 1 / 0, lambda line: line["step"] >= 490]
    bindings = {"Toy.learning_rate": np.float64(0.05), "Run.agent": "@Toy"}
    runner.train(TOYS / "toy.gin", base_dir=run, gin_bindings=bindings, callbacks=watching)
    assert seen == [line for line in runner.read_metrics(run) if line["step"] > 300]
    assert metrics(run) == [line for line in metrics(twin) if line["step"] <= 490]
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1

    shutil.rmtree(run)
    with pytest.raises(runner.DivergedError) as raised:
        runner.train(TOYS / "toy.gin", base_dir=run, gin_bindings={"Toy.learning_rate": 1e30})
    assert pickle.loads(pickle.dumps(raised.value)).message == raised.value.message  # As from a process pool.


def test_the_callbacks_of_train_outlast_the_restart_of_a_portable_run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT / "scripts" / "support")
    (tmp_path / "idle.gin").write_text("import idle_agent\nRun.agent = @Blind\nNumerics.portable = True")
    seen = []
    run = runner.train(
        tmp_path / "idle.gin", env="CartPole-v1", steps=1000, base_dir=tmp_path / "run", callbacks=seen.append
    )
    assert seen and seen == runner.read_metrics(run)


def test_a_dictionary_of_bindings_keeps_text_as_text(tmp_path):
    given = {"a.text": "x'\nimport os", "a.list": [np.int64(1), ("@b/C()", "%D", "me@home")], "a.inf": np.inf}
    assert as_bindings(given | {"a.path": tmp_path}) == [
        'a.text = "x\'\\nimport os"',
        "a.list = [1, (@b/C(), %D, 'me@home')]",
        "a.inf = 1e999",
        f"a.path = '{tmp_path}'",
    ]
    for bad in ({"a.b": print}, {"a.b": np.nan}, {"a.b = 1\nc.d": 1}):
        with pytest.raises(runner.UsageError, match="gin_bindings"):
            as_bindings(bad)
