"""Runs in checkpoint format 2 have no witness and no found state, and go on as they would have."""

import shutil

import pytest

from tests.support.harness import PROJECT, bind, latest, metrics
from tests.support.own_code import outcomes

# Of the run that version 0.3.2 trained without a stop.
DIGEST = "e8f5df965b822e8311c3fe107b38fdd3fad26dd709de20a0e6ab406a19f41261"


@pytest.fixture(autouse=True)
def _old_runs(cli):
    shutil.copytree(PROJECT / "tests" / "fixtures" / "version-0.3", cli.cwd, dirs_exist_ok=True)


def test_a_users_run_ends_on_the_digest_of_its_own_version(cli):
    flags = ("--gin", "counting.gin", "--base_dir", "counting")
    assert latest(cli.cwd / "counting").manifest.format == 2
    assert "has no witness" in cli(*flags, "--steps", 200).err
    assert cli(*flags, "--json").json["digest"] == DIGEST
    assert outcomes(cli.cwd / "counting") == ["not compared", "verified"]


def test_an_edit_is_still_refused(cli):
    (cli.cwd / "counting").rename(cli.cwd / "run")
    with (cli.cwd / "counting.py").open("a") as file:
        print("Dice.throws = 1", file=file)
    assert "source.counting" in cli("--gin", "counting.gin", "--base_dir", "run", expect=3).err


def test_what_that_version_knew_to_be_lost_is_still_refused(cli):
    (cli.cwd / "forgetful").rename(cli.cwd / "run")
    message = cli("--base_dir", "run", "--allow_imports", "--steps", 400, expect=3).err
    assert "unsaved.late" in message and "was 30 at the save" in message


def test_the_report_puts_it_beside_a_new_seed(cli):
    cli("--gin", "counting.gin", "--base_dir", "new", "--seed", 1, "--steps", 150)
    assert len(cli("report", "counting", "new", "--json").json["groups"]) == 1


def test_a_shipped_agent_trains_on(cli):
    cli("--base_dir", "dqn", "--steps", 60, *bind("Run.log_every=20"))
    assert metrics(cli.cwd / "dqn", "train")[-1]["loss"] > 0
