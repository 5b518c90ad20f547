"""The wheel works far from the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support.harness import PROJECT, bind, latest


@pytest.mark.thorough
def test_the_wheel_trains_and_resumes_beside_a_users_own_configs(cli, tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    ignored = shutil.ignore_patterns(".*", "__pycache__", "runs", "build")
    shutil.copytree(PROJECT, source, ignore=ignored, symlinks=True, dirs_exist_ok=True)
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    assert (site / "runner" / "commands" / "cluster" / "slurm.sbatch").read_text().startswith("#!")

    (cli.cwd / "configs").mkdir()
    (cli.cwd / "configs" / "mine.gin").write_text("import where\n")
    (cli.cwd / "where.py").write_text("import agents, runner\nprint(agents.__file__, runner.__file__)\n")
    flags = ["--gin", "configs/rainbow.gin", "--gin", "configs/mine.gin", "--base_dir", "run"]
    flags += bind("QNetwork.hidden=(8,)", "Evaluation.every=None")
    for steps in (5, 10):
        result = cli(*flags, "--steps", steps, cold=True, env={"PYTHONPATH": str(site)})
        assert all(path.startswith(str(site)) for path in result.out.split()) and result.out
    assert [event["event"] for event in latest(cli.cwd / "run").record.history] == ["start", "resume"]


def test_a_users_own_agents_package_is_named_as_the_cause(cli):
    (cli.cwd / "agents").mkdir()
    (cli.cwd / "agents" / "__init__.py").touch()
    assert "hides the shipped agents" in cli("--gin", "configs/rainbow.gin", expect=2).err
