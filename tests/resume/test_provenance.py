import json
import shutil
import subprocess

import pytest

from runner.storage.saved_run import SavedRun
from tests.support.harness import TOYS, bind, contents, latest

FLAGS = ("--gin", "toy.gin", "--base_dir", "run", "--steps", 50)


@pytest.fixture
def commit(cli):
    """The user's project in git, with an edit, an untracked module, and secrets in files that no run loads."""

    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
        return subprocess.check_output(command, cwd=cli.cwd, text=True).strip()

    for name in ("toy.gin", "toy_agent.py"):
        shutil.copy(TOYS / name, cli.cwd)
    (cli.cwd / ".env").write_text("KEY=old\n")
    (cli.cwd / "deploy.py").write_text("LOGIN = ''\n")
    edit(cli, "import runner\n", "import runner\n\ndef publish():\n    import deploy\n    return deploy.LOGIN\n")
    git("init", "--quiet"), git("add", "."), git("commit", "--quiet", "--message", "Begin")
    shutil.copy(TOYS / "toy_loss.py", cli.cwd)
    (cli.cwd / ".env").write_text("KEY=hunter2\n")
    (cli.cwd / "deploy.py").write_text("LOGIN = 'hunter2'\n")
    edit(cli, "self.steps % 10", "self.steps % 12")
    return git("rev-parse", "HEAD")


def edit(cli, old, new):
    (cli.cwd / "toy_agent.py").write_text((cli.cwd / "toy_agent.py").read_text().replace(old, new))


def mine(event, cli):
    (checkout,) = (each for each in event["git"] if each["name"] == cli.cwd.name)
    return checkout


def test_each_start_records_its_command_commit_and_diff_and_an_export_none(cli, commit):
    cli(
        *FLAGS,
        *bind(
            "Run.name='a b'",
            "Run.callbacks=[@toy_callbacks.Notes]",
            "Notes.file='private.jsonl'",
            "WandB.entity='private'",
        ),
    )
    cli("--base_dir", "run", "--steps", 60, "--allow_imports")
    value = cli("inspect", "run", "--json").json
    first, second = value["history"]
    assert first["command"].startswith("python -m runner --gin toy.gin --base_dir run --steps 50 --gin_bindings 'Run")
    assert second["command"] == "python -m runner --base_dir run --steps 60 --allow_imports"
    checkout = mine(first, cli)
    assert (checkout["commit"], checkout["changed"]) == (commit, [".env", "deploy.py", "toy_agent.py", "toy_loss.py"])
    diff = value["diffs"][checkout["diff"]]
    assert "+        if self.steps % 12:" in diff and "+def error(" in diff and "hunter2" not in json.dumps(value)
    assert all(text in cli("inspect", "run").out for text in (commit, second["command"], "steps % 12"))

    cli("export", "run", "--out", "policy", "--episodes", 0, "--allow_imports")
    exported = b"".join(path.read_bytes() for path in (cli.cwd / "policy").iterdir())
    assert not [
        text
        for text in (commit, "--base_dir", "steps % 12", "a b", "private", "callbacks")
        if text.encode() in exported
    ]


def test_a_file_that_git_ignores_or_the_run_never_loads_is_only_named(cli, commit):
    (cli.cwd / ".gitignore").write_text("toy_loss.py\nall\n")
    cli(*FLAGS)
    (swept,) = cli("sweep", "--gin", "toy.gin", "--base_dir", "all", "--steps", 50, "--json").json
    for run in ("run", swept["path"]):
        texts = b"".join(SavedRun(cli.cwd / run).code().values())
        assert b"class Toy(" in texts and (TOYS / "toy_loss.py").read_bytes().splitlines()[-1] not in texts
        assert b"steps % 12" in texts and b"hunter2" not in texts
        assert "toy_loss.py" in mine(latest(cli.cwd / run).record.history[0], cli)["changed"]


def test_a_refusal_shows_the_changed_lines_also_without_git(cli, commit):
    shutil.rmtree(cli.cwd / ".git")
    cli(*FLAGS)
    edit(cli, "self.steps % 12", "self.steps % 13")
    before = contents(cli.cwd / "run")
    for command in ((*FLAGS, "--steps", 60), ("diff", "run", "--allow_imports")):
        result = cli(*command, expect=3)
        assert "-        if self.steps % 12:\n  +        if self.steps % 13:" in result.err + result.out
    assert contents(cli.cwd / "run") == before

    (cli.cwd / "run" / "code.zip").write_bytes(b"damaged")
    assert "its code was edited" in cli(*FLAGS, "--steps", 60, expect=3).err
    cli(*FLAGS, "--steps", 60, "--accept", "source.toy_agent")


def test_a_sweep_records_the_code_that_it_froze_and_names_its_runs(cli, commit):
    (cli.cwd / "variants.gin").write_text("[plain]\n[fast]\nToy.learning_rate = 0.1\n")
    sweep = ("sweep", "--gin", "toy.gin", "--variants", "variants.gin", "--base_dir", "all", "--jobs", 2)
    cli(*sweep, "--steps", 50)
    edit(cli, "self.steps % 12", "self.steps % 13")
    (run, _) = (each["path"] for each in cli(*sweep, "--steps", 60, "--json").json)
    first, second = latest(cli.cwd / run).record.history
    assert mine(first, cli) == mine(second, cli) and mine(first, cli)["commit"] == commit
    assert "--variants variants.gin" in first["sweep_command"]
    assert [group["name"] for group in cli("report", "all", "--json").json["groups"]] == ["toy plain", "toy fast"]
