"""The two installs work far from the checkout: the whole, and the runner alone."""

import importlib.metadata
import shutil
import subprocess
import sys
from functools import partial

import pytest

from tests.support import faults
from tests.support.harness import PROJECT, TOYS, assert_twins, bind, latest, logged_step

TOY = ("--gin", TOYS / "toy.gin")
PIP = (sys.executable, "-m", "pip")
LEFT_OUT = {"ale-py", "imageio-ffmpeg", "matplotlib", "pygame-ce", "tensorflow"}
VIDEO = "'imageio-ffmpeg>=0.6' 'pygame-ce>="
# What `python -m venv` adds, which is left out here to save time.
BYTES_OF_PIP_AND_SETUPTOOLS = 30e6


def install_alone(source, venv):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    command = [*PIP, "--python", venv / "bin" / "python", "install", "--no-compile", "--retries", "1"]
    result = subprocess.run([*command, "-c", source / "requirements.lock", source / "core"], capture_output=True)
    asking = [*PIP, "index", "versions", "--retries", "0", "gin-config"]
    if result.returncode and subprocess.run(asking, capture_output=True).returncode:
        pytest.skip("Needs a package index, and none answers.")
    assert result.returncode == 0, result.stderr.decode()
    return next(venv.glob("lib/*/site-packages"))


def distribution(site):
    return next(importlib.metadata.distributions(name="rl-runner", path=[str(site)]))


def shipped_files(folder):
    paths = (path for package in ("runner", "agents", "configs") for path in (folder / package).rglob("*"))
    return {path.relative_to(folder) for path in paths if path.is_file() and path.suffix != ".pyc"}


def assert_only_the_requirements_differ(source, alone, whole):
    offline = ["--quiet", "--no-compile", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*PIP, "install", *offline, "--target", whole, source], check=True)
    assert shipped_files(whole) == shipped_files(alone) == shipped_files(source)
    more = set(distribution(whole).requires) ^ set(distribution(alone).requires)
    assert len(more) == len(LEFT_OUT) and all(each.startswith(tuple(LEFT_OUT)) for each in more)


def assert_small(site):
    sizes = {path: path.stat().st_size for path in site.rglob("*")}
    bytecode = 2 * sum(size for path, size in sizes.items() if path.suffix == ".py")  # It takes less than this.
    assert sum(sizes.values()) + bytecode + BYTES_OF_PIP_AND_SETUPTOOLS < 300e6
    assert not [*site.glob("tensorflow*"), *site.glob("ale_py*")]


@pytest.mark.thorough
def test_the_runner_alone_is_small_trains_exactly_and_names_what_it_lacks(cli, tmp_path_factory):
    source, venv, whole = map(tmp_path_factory.mktemp, ("source", "venv", "whole"))
    ignored = shutil.ignore_patterns(".*", "__pycache__", "runs", "build", "tests")
    shutil.copytree(PROJECT, source, ignore=ignored, symlinks=True, dirs_exist_ok=True)
    site = install_alone(source, venv)
    assert_small(site)
    assert_only_the_requirements_differ(source, site, whole)

    python, env = venv / "bin" / "python", {"PYTHONPATH": str(TOYS), "PYTHONDONTWRITEBYTECODE": ""}
    start = partial(cli.start, cold=True, python=python, env=env)
    run = cli.cwd / "run"
    start(*TOY, "--base_dir", run, "--steps", 10**6).until(lambda: any(run.glob("checkpoints/step-*100"))).kill()
    steps = max(600, logged_step(run) + 200)
    start(*TOY, "--base_dir", run, "--steps", steps).wait()
    assert [event["event"] for event in latest(run).record.history] == ["start", "resume"]
    # Its twin has the whole install, and is never stopped.
    cli(*TOY, "--base_dir", "straight", "--steps", steps)
    assert_twins(run, cli.cwd / "straight")
    assert any(run.glob("events.out.tfevents.*"))

    (cli.cwd / "configs").mkdir()  # The user's own folder must not hide the shipped configs.
    needs = {
        ("--gin", "configs/rainbow.gin"): "'tensorflow>=",
        (*TOY, *bind("Environment.kwargs={'render_mode': 'human'}", "Environment.in_workers=True")): VIDEO,
        (*TOY, "--env", "Pong"): "'ale-py>=",
        ("eval", run, "--video", "run.mp4"): VIDEO,
        ("report", run, "--out", "run.png"): "'matplotlib>=",
    }
    for process, requirement in [(start(*arguments), requirement) for arguments, requirement in needs.items()]:
        assert process.wait(expect=2).err.count(f"To install it:  {python} -m pip install {requirement}") == 1


@pytest.mark.parametrize(
    ("module", "code", "flags"),
    [
        ("torch", "import torch", ()),
        ("optax", "Toy.learn = lambda self: __import__('optax')", ()),
        ("jax", "@gin.configurable\nclass Late(Toy):\n def __init__(s, *_): import jax", bind("Run.agent=@Late")),
        ("tensorflow", "Toy.learn = lambda self: runner.compiled(abs)", ()),
        ("tensorflow", "Toy.backend = 'tensorflow'", ()),
        ("pygame", "", bind("Environment.kwargs={'render_mode': 'human'}")),
    ],
    ids=["import", "step", "through gin", "compiled", "backend", "through gymnasium"],
)
def test_a_missing_package_is_named_wherever_it_is_imported(cli, module, code, flags):
    (cli.cwd / "mine.py").write_text(f"import gin, runner\nfrom toy_agent import Toy\n{code}\n")
    result = cli(*TOY, *bind("import mine"), *flags, inject=partial(faults.uninstall, module), expect=2)
    assert f"needs {module}. To install it:  {sys.executable} -m pip install " in result.err


def test_importing_the_shipped_agents_says_what_to_install():
    code = "import sys\nsys.modules['tensorflow'] = None\ntry: import agents\nexcept ImportError as error: print(error)"
    assert "-m pip install 'tensorflow>=" in subprocess.check_output(
        [sys.executable, "-c", code], cwd=PROJECT, text=True
    )


def test_a_users_own_agents_package_is_named_as_the_cause(cli):
    (cli.cwd / "agents").mkdir()
    (cli.cwd / "agents" / "__init__.py").touch()
    assert "hides the shipped agents" in cli("--gin", "configs/rainbow.gin", expect=2).err
