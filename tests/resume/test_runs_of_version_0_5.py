"""A stored run names classes of ours, and goes on wherever they live today."""

import shutil

from runner.system.project import find_class
from runner.walk.rollback import Rollback
from tests.support.harness import PROJECT, latest
from tests.support.own_code import outcomes

# Of the run that version 0.5.0 trained without a stop.
DIGEST = "a73128479433685fb99ec72de0037d4c3c6d4f8ecd476735dfacbe8e86d43843"


def test_a_run_that_holds_our_objects_ends_on_the_digest_of_its_own_version(cli):
    """Its source and its config also hold a password that its version hid only in part."""
    shutil.copytree(PROJECT / "tests" / "fixtures" / "format4", cli.cwd, dirs_exist_ok=True)
    assert "runner.replay.buffer" in (latest(cli.cwd / "run").path / "state.json").read_text()
    assert cli("--gin", "keeper.gin", "--base_dir", "run", "--json").json["digest"] == DIGEST
    assert outcomes(cli.cwd / "run") == ["verified"]


def test_only_a_class_of_ours_is_found_without_its_module():
    assert find_class("runner.somewhere.else", "Rollback") is Rollback
    assert find_class("runner.somewhere.else", "Unknown") is None
    assert find_class("collections.elsewhere", "OrderedDict") is None
