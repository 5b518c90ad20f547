"""A script with its own loop ends as it does without the runner's two lines, however it was stopped."""

import os
import re
import shutil
import signal
import textwrap
import time

import pytest

from tests.support.harness import PROJECT, contents, latest, metrics, needing, needs
from tests.support.own_loops import copy, kill, proofs, signal_at, weights, without_the_runner

NUMPY = "own_numpy.py"


def edit(cli, old, new):
    text = (cli.cwd / NUMPY).read_text()
    assert old in text
    (cli.cwd / NUMPY).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    "name",
    [
        NUMPY,
        pytest.param("own_ppo.py", marks=needs("torch")),
        pytest.param("own_dqn.py", marks=needs("torch")),
        pytest.param("own_jax.py", marks=needs("jax", "optax")),
    ],
)
def test_it_ends_on_the_plain_weights(cli, name):
    expected = weights(cli(without_the_runner(cli, copy(cli, name))))
    kill(cli, 100, name)
    assert latest(cli.cwd / "run").record.step == 64
    assert "Stopped by SIGUSR1" in cli(name, inject=signal_at(200, signal.SIGUSR1), expect=75).err
    assert 200 <= latest(cli.cwd / "run").record.step <= 224
    assert weights(cli(name)) == expected
    assert proofs(cli.cwd / "run") == ["verified", "verified"]
    again = cli(name)
    assert "is finished" in again.err and weights(again) == expected


def test_its_logs_are_those_of_an_unbroken_run_and_the_commands_read_them(cli):
    cli(copy(cli, NUMPY), "--steps", 2100)
    notes = (cli.cwd / "notes.txt").read_text()
    (cli.cwd / "run").rename(cli.cwd / "twin")
    kill(cli, 1100, NUMPY, "--steps", 2100)
    assert cli("status", "run", "--json").json[0]["steps"] == 2100
    cli(NUMPY, "--steps", 2100)
    run = cli.cwd / "run"
    assert metrics(run) == metrics(cli.cwd / "twin") and (cli.cwd / "notes.txt").read_text() == notes
    assert [line["step"] for line in metrics(run, "train") if "error" in line] == [1000, 2000, 2100]
    assert {line["length"] for line in metrics(run, "episode")} == {25}
    assert latest(run).manifest.digest == latest(cli.cwd / "twin").manifest.digest

    shutil.rmtree(cli.cwd / "twin")
    run.rename(cli.cwd / "first")
    cli(NUMPY, "--steps", 2100, "--seed", 1)
    (group,) = cli("report", ".", "--json").json["groups"]
    assert group["name"] == "own_numpy"
    assert [each["state"] for each in cli("status", ".", "--json").json] == ["finished"] * 2
    assert "args.rate" in cli("inspect", "run", "--json").out and "intact" in cli("verify", "run").out
    assert "seed" in cli("diff", "first", "run", expect=3).out
    for command in (["eval", "run"], ["--base_dir", "run"], ["fork", "run", "--base_dir", "new"], ["diff", "run"]):
        assert "start that again" in cli(*command, expect=2).err
    cli("prune", "run")
    assert latest(run).read_policy()["table"].shape == (500, 6)
    assert "It was pruned" in cli(NUMPY, "--steps", 2100, "--seed", 1, expect=3).err


def test_a_mirror_outlives_the_folder(cli):
    expected = weights(cli(without_the_runner(cli, copy(cli, NUMPY))))
    edit(cli, "checkpoint_every=64", "mirror='mirror'")
    cli(NUMPY, inject=signal_at(200, signal.SIGTERM), expect=75)
    shutil.rmtree(cli.cwd / "run")
    assert weights(cli(NUMPY)) == expected and proofs(cli.cwd / "run") == ["verified"]


def test_a_change_is_refused_by_name_but_not_one_of_the_runners_arguments(cli):
    kill(cli, 100, copy(cli, NUMPY))
    before = contents(cli.cwd / "run")
    assert re.search(r"config\.args\.rate +saved 0.5, here 0.25", cli(NUMPY, "--rate", 0.25, expect=3).err)
    edit(cli, "0.9 *", "0.8 *")
    assert "source.own_numpy" in (message := cli(NUMPY, expect=3).err) and "+    error = reward + 0.8" in message
    assert contents(cli.cwd / "run") == before
    edit(cli, "0.8 *", "0.9 *")
    edit(cli, "checkpoint_every=64", "accept='args.rate'")
    cli(NUMPY, "--rate", 0.25)
    assert latest(cli.cwd / "run").record.history[-1]["accepted"] == ["config.args.rate"]


def test_hidden_state_is_refused_by_the_witness(cli):
    copy(cli, NUMPY, before="import os", inside="action = os.urandom(1)[0] % 6")
    kill(cli, 100, NUMPY)
    before = contents(cli.cwd / "run")
    assert "differs first in the actions" in cli(NUMPY, expect=3).err
    assert contents(cli.cwd / "run") == before


def test_what_cannot_be_saved_is_named_at_its_save_and_refused(cli):
    copy(cli, NUMPY, before="turns = iter(range(10**6))", inside="next(turns)\npairs = zip('ab', 'cd')\nnext(pairs)")
    assert "changed turns, which cannot be saved" in kill(cli, 100, NUMPY).err
    message = cli(NUMPY, expect=3).err
    assert "unsaved.turns" in message and "pairs" not in message


def test_a_script_that_was_never_seeded_goes_on_as_it_would_have(cli):
    copy(cli, NUMPY)
    for old, new in (("rng(args.seed)", "rng()"), ("seed=args.seed", ""), ("every=64", "every=200")):
        edit(cli, old, new)
    expected = weights(cli(NUMPY))
    for kept in (2, 1):
        for path in sorted((cli.cwd / "run/checkpoints").glob("step-*"))[kept:]:
            shutil.rmtree(path)
        assert weights(cli(NUMPY)) == expected


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("epsilon", "1.0", "0.1"),  # The loop changes it.
        ("total", "1000000000", str(int(time.time()))),
        ("task", "ALE/Pong-v5", "ALE/Boxing-v5"),
        ("max_time", "1", "2"),
    ],
)
def test_what_the_user_has_typed_is_a_setting_whatever_it_looks_like(cli, name, first, second):
    copy(cli, NUMPY, inside="args.epsilon *= 0.99")
    kinds = {"epsilon": "float", "total": "int", "task": "str", "max_time": "int"}
    flags = "".join(f"parser.add_argument('--{each}', type={kind}, default=1)\n" for each, kind in kinds.items())
    edit(cli, "args = ", f"{flags}args = ")
    kill(cli, 100, NUMPY, f"--{name}", first)
    assert f"config.args.{name} " in cli(NUMPY, f"--{name}", second, expect=3).err


def test_a_config_file_counts_and_the_places_of_outputs_do_not(cli):
    copy(cli, NUMPY, before="import json\nconfig = json.load(open('config.json'))\nlog = open(args.log, 'w')")
    edit(cli, "args = ", "parser.add_argument('--log')\nparser.add_argument('--out')\nargs = ")
    edit(cli, 'base_dir="run"', "base_dir=args.out")
    (cli.cwd / "config.json").write_text('{"network": "resnet18"}')
    kill(cli, 100, NUMPY, "--log", "job1.txt", "--out", "run")
    (cli.cwd / "run").rename(cli.cwd / "moved")
    (cli.cwd / "config.json").write_text('{"network": "resnet34"}')
    os.utime(cli.cwd / "config.json", (0, 0))
    message = cli(NUMPY, "--log", "job2.txt", "--out", "moved", expect=3).err
    assert """accept=["config.config['network']"]""" in message


def test_logs_that_each_start_empties_keep_their_lines(cli):
    before = "import logging\nlogging.basicConfig(filename='a.log', filemode='w', level=20)\n"
    before += "with open('b.csv', 'w') as file:\n    print('step', file=file)"
    inside = "logging.info(step)\nfor name in ('b.csv', 'shared.csv'):\n"
    copy(cli, NUMPY, before=before, inside=f"{inside}    with open(name, 'a') as file:\n        print(step, file=file)")
    kill(cli, 100, NUMPY)
    for _ in range(2):  # The second finds the run finished.
        cli(NUMPY)
        for name in ("a.log", "b.csv"):
            assert re.findall(r"\d+", (cli.cwd / name).read_text()) == list(map(str, range(320)))
    assert len((cli.cwd / "shared.csv").read_text().split()) == 100 + 320 - 64


@pytest.mark.parametrize("env", ["CartPole-v1", pytest.param("LunarLander-v3", marks=needs("Box2D"))])
def test_an_attribute_that_the_loop_sets_on_its_environment_comes_back(cli, env):
    # It shows only long after the save, and the replay begins long after it was set.
    inside = "if step == 5:\n    other.unwrapped.bonus = 2\nif any(other.step(0)[2:4]):\n    other.reset()\n"
    inside += "if step == 2900:\n    table += other.unwrapped.bonus"
    before = f"other = gym.make({env!r})\nother.unwrapped.bonus = 1\nother.reset(seed=0)"
    copy(cli, NUMPY, before=before, inside=inside)
    edit(cli, "every=64", "every=1200")
    expected = weights(cli(without_the_runner(cli, NUMPY), "--steps", 3000))
    kill(cli, 2500, NUMPY, "--steps", 3000)
    assert weights(cli(NUMPY, "--steps", 3000)) == expected


REINFORCE = """import torch
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1)).eval()
optimizer, kept = torch.optim.SGD(net.parameters(), 0.01), []"""
UPDATE = """kept.append(net(torch.ones(1, 1)).square())
if step % PERIOD == PERIOD - 1:
    sum(kept).backward()
    optimizer.step()
    kept.clear()
    table += net[0].bias.item()"""


@needing("torch")
def test_a_save_waits_until_the_graphs_of_earlier_iterations_are_used_up(cli):
    copy(cli, NUMPY, before=REINFORCE, inside=UPDATE.replace("PERIOD", "45"))
    expected = weights(cli(without_the_runner(cli, NUMPY)))
    kill(cli, 50, NUMPY)
    assert latest(cli.cwd / "run").record.step == 45
    kill(cli, 120, NUMPY)
    assert latest(cli.cwd / "run").record.step == 90
    cli(NUMPY, inject=signal_at(200, signal.SIGTERM), expect=75)
    assert latest(cli.cwd / "run").record.step == 225 and weights(cli(NUMPY)) == expected
    assert {"net.0.weight", "net.1.running_mean"} < latest(cli.cwd / "run").read_policy().keys()


@needing("torch")
def test_a_graph_that_was_lost_is_never_missed_in_silence(cli):
    copy(cli, NUMPY, before=REINFORCE, inside=UPDATE.replace("PERIOD", "300"))
    kill(cli, 150, NUMPY)
    assert "needs a graph of gradients from before the save" in cli(NUMPY, expect=3).err


@needing("torch")
def test_a_hook_that_the_loop_puts_on_a_weight_is_not_lost(cli):
    inside = "if step == 5:\n    net[0].bias.register_hook(halved)\nif step > 299:\n"
    inside += textwrap.indent(UPDATE.replace("PERIOD", "1"), "    ")
    copy(cli, NUMPY, before=f"{REINFORCE}\ndef halved(gradient):\n    return gradient / 2", inside=inside)
    expected = weights(cli(without_the_runner(cli, NUMPY)))
    kill(cli, 150, NUMPY)
    assert weights(cli(NUMPY)) == expected


def test_runs_without_a_seed_are_reported_as_different_runs(cli):
    copy(cli, NUMPY)
    for old, new in (("rng(args.seed)", "rng()"), ("seed=args.seed", ""), ('"--seed"', '"--other"')):
        edit(cli, old, new)
    for name in ("first", "second"):
        cli(NUMPY)
        (cli.cwd / "run").rename(cli.cwd / name)
    assert "it has the config and seed" not in (result := cli("report", ".", "--out", "a.html")).out + result.err


def test_a_break_finishes_the_run_and_an_error_does_not(cli):
    copy(
        cli,
        NUMPY,
        before="import os",
        inside="if step == 150:\n    if not os.path.exists('ok'):\n        1 / 0\n    break",
    )
    assert "ZeroDivisionError" in cli(NUMPY, expect=1).err
    assert cli("status", "run", "--json").json[0]["state"] == "stopped"
    (cli.cwd / "ok").touch()
    expected = weights(cli(NUMPY))
    assert expected.endswith(" 150") and cli("status", "run", "--json").json[0]["state"] == "finished"
    assert weights(cli(NUMPY)) == expected


@pytest.mark.parametrize(
    ("old", "new", "hint"),
    [
        ("env = runner.record(env)", "", "envs = runner.record(envs)"),
        ("runner.record(env)", "runner.record('Taxi')", "takes an environment"),
        ("range(args.steps)", "args.steps", "such as range(320)"),
        ("checkpoint_every=64", "checkpoint_every='soon'", "like 90s"),
        ("checkpoint_every=64", "trackers='tensorboard'", "wandb and mlflow"),
        ("checkpoint_every=64", "accept=True", "must name the differences"),
        ("error=error", "error=table", "must be one number"),
        (
            'step in runner.resumable(range(args.steps), globals(), base_dir="run", checkpoint_every=64)',
            "step, _ in enumerate(runner.resumable(range(9), globals(), base_dir='run'))",
            "Put it inside",
        ),
    ],
)
def test_a_mistake_is_named(cli, old, new, hint):
    copy(cli, NUMPY)
    edit(cli, old, new)
    assert hint in cli(NUMPY, expect=2).err


def test_in_a_notebook_a_stop_and_a_refusal_are_exceptions(cli):
    copy(cli, NUMPY)
    (cli.cwd / "notebook.py").write_text(
        "import signal, sys, runner\n"
        "sys.ps1, cell = '>>> ', compile(open('own_numpy.py').read(), '<cell>', 'exec')\n"
        "for sys.argv[1:] in ([], ['--rate', '1'], []):\n"
        "    try:\n"
        "        exec(cell, {'__name__': '__main__'})\n"
        "    except runner.RunnerError as error:\n"
        "        print(type(error).__name__, signal.getsignal(signal.SIGINT).__name__)\n"
    )
    lines = cli("notebook.py", inject=signal_at(200, signal.SIGINT)).out.splitlines()
    assert lines[:2] == ["StoppedError default_int_handler", "RefusedError default_int_handler"]
    assert lines[2] == weights(cli(without_the_runner(cli, NUMPY)))


def test_a_large_buffer_is_saved_by_its_changed_parts(cli):
    copy(cli, NUMPY, before="buffer = np.zeros((320, 20_000))", inside="buffer[step] = rng.random(20_000)")
    kill(cli, 300, NUMPY)
    older, newer = (
        {file.stat().st_ino: file.stat().st_size for file in each.glob("blob-*")}
        for each in sorted((cli.cwd / "run/checkpoints").glob("step-*"))[-2:]
    )
    assert sum(newer.values()) > 3e7 > 2e7 > sum(size for inode, size in newer.items() if inode not in older)
    edit(cli, "import time", "import time  # A comment is no change.")
    cli(NUMPY)
    assert proofs(cli.cwd / "run") == ["verified"]


def test_a_time_limit_stops_it_and_tensorflow_is_not_loaded(cli):
    copy(cli, NUMPY, before="import sys", inside="assert 'tensorflow' not in sys.modules\ntime.sleep(0.01)")
    result = cli(NUMPY, "--steps", 10**6, cold=True, env={"RUNNER_MAX_TIME": "8s"}, expect=75)
    assert "Stopped by max_time" in result.err and latest(cli.cwd / "run").record.step > 0


@pytest.mark.parametrize("page", [pytest.param("sb3.md", marks=needs("stable_baselines3")), "scripts.md"])
def test_the_manuals_script_resumes(cli, page):
    text = re.findall(r"```python\n(.*?)```", (PROJECT / "docs" / page).read_text(), re.DOTALL)[0]
    (cli.cwd / "train.py").write_text(
        re.sub(r"\b[\d_]+_000\b", "300", text.replace('", seed=0)', '", seed=0, n_steps=64)'))
    )
    cli("train.py", inject=signal_at(100, signal.SIGTERM), expect=75)
    cli("train.py")
    (run,) = cli.cwd.glob("runs/*")
    assert proofs(run) == ["verified"]
