"""`status` and `prune`."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from runner.commands.cluster.survey import statuses
from runner.storage.layout import Location
from runner.storage.saved_run import SavedRun
from tests.support import faults
from tests.support.clusters import HELD, TOY, hold, is_held, states
from tests.support.harness import PROJECT, contents, latest, metrics


def start_held(cli, name):
    hold(cli.cwd, name)
    return cli.start(*TOY, "--env", HELD, "--base_dir", name).until(lambda: is_held(cli.cwd / name))


def test_status_tells_each_state_and_why(cli, run, twin):
    shutil.copytree(twin, cli.cwd / "deep" / "down" / "finished")
    (cli.cwd / "deep" / "loop").symlink_to(cli.cwd)
    shutil.rmtree(shutil.copytree(run, cli.cwd / "lost") / "checkpoints")
    shutil.rmtree(latest(run).path)  # It now stops short of its steps.
    before = contents(run)
    cli(*TOY, "--base_dir", "run", "--seed", 1, expect=3)
    assert contents(run) == before
    cli(*TOY, "--env", "toy_cluster:Doomed-v0", "--base_dir", "crashed", expect=1)
    start_held(cli, "killed").kill()
    live = start_held(cli, "live")

    code = (
        "import sys; from runner.commands.main import main; main(sys.argv[1:]); assert 'tensorflow' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", code, "status", cli.cwd, "--json"], cwd=PROJECT)

    found = {each["path"].rpartition("/")[2]: each for each in json.loads(output)}
    expected = {
        "crashed": ("crashed", "RuntimeError: The simulator fell over."),
        "finished": ("finished", ""),
        "killed": ("crashed", "killed"),
        "live": ("running", f"process {live.pid}"),
        "lost": ("crashed", "no checkpoint"),
        "run": ("refused", "seed: saved 0, here 1"),
    }
    assert {name: (each["state"], each["why"][: len(expected[name][1])]) for name, each in found.items()} == expected
    returns = [line["return"] for line in metrics(twin, "episode") if line["step"] >= 540]
    assert (found["finished"]["step"], found["finished"]["score"]) == (600, pytest.approx(sum(returns) / len(returns)))
    left = (600 - found["live"]["step"]) / found["live"]["steps_per_second"]
    assert found["live"]["seconds_left"] == pytest.approx(left, abs=0.1)

    live.send(signal.SIGUSR1)
    live.wait(75)
    cli(*TOY, "--base_dir", "run")
    rows = [line.split() for line in cli("status", "live", "run").out.splitlines()]
    assert (rows[1][1], rows[1][-2:]) == ("stopped", ["by", "SIGUSR1"])
    assert (rows[2][:4], rows[2][-4:]) == (["run", "finished", "600", "600"], ["1", "last", "resume", "verified"])
    cli(*TOY, "--base_dir", "live", "--max_time", "1h", inject=time_runs_out_in_start_up, expect=2)
    assert "--max_time ran out" in statuses([Location(cli.cwd / "live")])[0].why
    assert "There is no nowhere" in cli("status", "nowhere", expect=2).err


def time_runs_out_in_start_up():
    SavedRun.newest_intact = lambda _: signal.raise_signal(signal.SIGALRM)


def test_prune_frees_finished_runs_only_and_they_still_open(cli, twin):
    done, run = shutil.copytree(twin, cli.cwd / "done"), cli.cwd / "run"
    unfinished = start_held(cli, "run")
    unfinished.send(signal.SIGTERM)
    unfinished.wait(75)
    before = contents(cli.cwd)
    promised = cli("prune", ".", "--dry_run", "--json").json
    assert contents(cli.cwd) == before

    assert cli("prune", ".", "--json").json == promised

    assert [(each["bytes"] > 0, each["why_not"]) for each in promised] == [(True, ""), (False, "kept: stopped")]
    assert contents(run).items() == {(name[4:], value) for name, value in before.items() if name[:4] == "run/"}
    assert sorted(path.name for path in done.glob("checkpoints/step-*/*")) == ["manifest.json", "policy.safetensors"]
    assert metrics(done) == metrics(twin) and states(done) == {"done": "finished"}
    assert cli("inspect", "done", "--json").json["digest"] == latest(twin).manifest.digest
    assert len(cli("eval", "done", "--allow_imports", "--episodes", 2, "--json").json["returns"]) == 2
    cli("export", "done", "--allow_imports", "--out", "policy")
    cli(*TOY, "--base_dir", "done")

    pruned = contents(done)
    refusal = cli(*TOY, "--base_dir", "done", "--steps", 700, expect=3).err
    assert "it was pruned" in refusal and contents(done) == pruned
    cli(*refusal.partition("python -m runner ")[2].splitlines()[0].split(), "--steps", 10)


def test_prune_keeps_all_if_the_final_policy_is_damaged(cli, twin):
    done = shutil.copytree(twin, cli.cwd / "done")
    faults.flip_bit(SavedRun(done).entries("step")[0].path / "policy.safetensors")
    before = contents(done)
    assert "does not match its checksum" in cli("prune", "done", expect=4).out
    assert contents(done) == before
