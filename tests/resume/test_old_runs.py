"""Runs that version 0.1 saved go on as they would have under it. It also wrote each `*-episodes.json`."""

import json
import shutil

import numpy as np
import pytest

import runner
from tests.support.harness import PROJECT, bind, latest, metrics

FIXTURES = PROJECT / "tests" / "fixtures" / "version-0.1"


@pytest.fixture(autouse=True)
def _old_runs(cli):
    shutil.copytree(FIXTURES, cli.cwd, dirs_exist_ok=True)


def episodes(run):
    return [[line["step"], line["return"], line["length"]] for line in metrics(run, "episode")]


@pytest.mark.parametrize("name", ["days", "floats", "stacked", "lever", "atari"])
def test_it_trains_on_from_its_open_episode_with_its_reseeding_and_network(cli, name):
    run = cli.cwd / name
    old = latest(run)
    shapes = {key: array.shape for key, array in old.read_policy().items()}
    assert old.manifest.format == 1 and not old.damage()
    cli("--base_dir", name, "--allow_imports", "--steps", old.record.step + 5)
    cli("--gin", f"{name}.gin", "--base_dir", name)

    assert episodes(run) == json.loads((cli.cwd / f"{name}-episodes.json").read_text())
    assert {key: array.shape for key, array in latest(run).read_policy().items()} == shapes
    for event in latest(run).record.history[1:]:
        assert "new_episodes_in_envs" not in event
        assert {each["class"] for each in event["differences"]} <= {"numerics", "harmless"}


@pytest.mark.parametrize("config", ["days.gin", "days/config.gin"])
def test_the_command_that_started_it_resumes_it(cli, config):
    assert "built anew and reseeded every 2,000" in cli("--gin", config, "--base_dir", "days", "--steps", 2700).err
    assert episodes(cli.cwd / "days")[-1] == [2700, 1, 300]


def test_the_changelogs_step_ends_the_reseeding(cli):
    upgrade = [
        *bind("Environment.revision=2"),
        "--accept",
        "env.revision",
        "--accept",
        "Environment.reseed_after_steps",
    ]
    cli("--gin", "days.gin", "--base_dir", "days", "--steps", 2600, *upgrade)
    cli("--gin", "days.gin", "--base_dir", "days")
    assert [score for _, score, _ in episodes(cli.cwd / "days")] == [*range(7), *range(9)]


def test_a_fresh_start_has_the_new_defaults(cli):
    cli("--base_dir", "days", "--allow_imports", "--steps", 2501)
    cli("--base_dir", "days", "--allow_imports", "--steps", 2400, "--fresh")
    assert episodes(cli.cwd / "days")[-1] == [2400, 7, 300]


def test_it_is_played_exported_and_forked(cli, monkeypatch, clean_gin):
    assert cli("eval", "floats", "--allow_imports", "--episodes", 1, "--json").json["differences"] == []
    cli("export", "stacked", "--out", "out", "--allow_imports", "--episodes", 0)
    monkeypatch.syspath_prepend(cli.cwd)
    assert runner.load_policy(cli.cwd / "out", allow_imports=True)(np.zeros((2, 8, 8)), [1, 0, 0]).action == -1
    result = cli("fork", "floats", "--gin", "floats.gin", "--base_dir", "fork")
    assert "All state is kept" in result.err and "new episode" not in result.err
