"""The scripts, and the rules that the code base keeps."""

import configparser
import importlib.util
import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
import textwrap

import pytest

import runner
from runner.backends import nvidia
from runner.backends.tensorflow import loading
from runner.system import audit, stopping
from runner.system.errors import OPTIONAL_MODULES
from tests.support.harness import PROJECT, TOYS, metrics, twin_test


def test_the_runner_loads_no_agent_no_framework_and_no_pickle():
    code = "import sys, runner.training.launch; print({'agents', 'tensorflow', 'ml_dtypes'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=PROJECT, text=True) == "set()\n"
    for path in (PROJECT / "runner").rglob("*.py"):
        imports_pickle = re.search(r"^\s*(from|import) pickle", path.read_text(), re.MULTILINE)
        assert not imports_pickle or path.match("dopamine/files.py"), path


def test_the_modules_that_are_said_to_call_the_users_code_exist():
    assert [name for name in audit._CALLING_USERS_CODE if not importlib.util.find_spec(name)] == []


def test_lists_that_must_stand_twice_agree():
    setup = configparser.ConfigParser()
    setup.read(PROJECT / "setup.cfg")
    extras = {name: re.sub(";.*", "", each).split() for name, each in setup["options.extras_require"].items()}
    named = {requirement for each in OPTIONAL_MODULES.values() for requirement in each}
    assert named == {"keras"}.union(*(each for name, each in extras.items() if name not in ("gpu", "test")))
    assert tuple(extras["gpu"]) == loading.GPU_REQUIREMENTS
    assert runpy.run_path(PROJECT / "scripts" / "support" / "bootstrap.py")["DEVICE_FILES"] == nvidia.DEVICE_FILES
    assert runpy.run_path(PROJECT / "scripts" / "support" / "bootstrap.py")["STOP_SIGNALS"] == stopping._SIGNALS


def test_the_table_of_scores_is_that_of_the_records():
    page = runpy.run_path(PROJECT / "scripts" / "score_page.py")
    assert page["table"](page["BENCHMARKS"]) in page["PAGE"].read_text(), "Run scripts/python scripts/score_page.py"


def test_each_public_name_is_what_a_type_checker_sees():
    (imports,) = re.findall(r"^if TYPE_CHECKING:\n((?: .*\n)+)", inspect.getsource(runner), re.MULTILINE)
    declared = {}
    exec(textwrap.dedent(imports), {}, declared)
    assert {name: getattr(runner, name) for name in runner.__all__} == declared


def test_the_python_api_loads_nothing_slow():
    code = "import sys; from runner import Callback, UsageError, train; print({'numpy', 'gin'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=PROJECT, text=True) == "set()\n"


@pytest.mark.thorough
def test_random_kills_end_on_the_twins_digest():
    command = [sys.executable, PROJECT / "scripts" / "kill_test.py", "--kills", "5", "--gin", TOYS / "toy.gin"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (PROJECT, TOYS)))}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0 and "equal the unbroken run's" in result.stdout, result.stdout + result.stderr


@pytest.mark.thorough
def test_the_environment_is_built_once_and_again_when_the_lock_changes(tmp_path):
    project = tmp_path / "a project"
    shutil.copytree(PROJECT / "scripts", project / "scripts")
    (project / "requirements.lock").write_text("# Nothing to download.\n")
    (project / "mine.py").write_text("print('found')")
    env = {name: value for name, value in os.environ.items() if name != "RUNNER_VENV"} | {"PYTHON": sys.executable}

    def start(module):
        command = [project / "scripts" / "python", "-m", module]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    together = "".join(process.communicate()[0] for process in [start("mine"), start("mine")])
    assert (together.count("Installing"), together.count("found")) == (1, 2)

    (next(project.glob(".venv/lib/*/site-packages")) / "by_hand.py").write_text("print('kept')")
    (project / "requirements.lock").write_text("# Changed.\n")
    after = start("by_hand").communicate()[0]
    assert "Installing" in after and "kept" in after


def test_the_manuals_agent_resumes_exactly(cli):
    page = (PROJECT / "docs" / "agents.md").read_text()
    for name, text in re.findall(r"```\w+\n# (my_agent\.\w+)\n(.*?)```", page, re.DOTALL):
        (cli.cwd / name).write_text(text)
    _, stopped = twin_test(cli, ["--gin", "my_agent.gin"], stops=(123,), steps=500)
    assert metrics(stopped, "eval")
