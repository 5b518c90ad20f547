import compileall
import importlib
import os
import shutil
import signal
import tempfile

import pytest

# What the runner itself sets before these libraries load. The harness's server loads them earlier.
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}
# The tests' networks are tiny, so they spend their time compiling and not computing.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
pytest.register_assert_rewrite("tests.support.harness")

from tests.support.harness import PROJECT, TOYS, Cli  # noqa: E402


def pytest_configure(config):
    # The workers of xdist inherit it, and so share what they have compiled.
    if "RUNNER_TEST_COMPILED" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="compiled-")
        os.environ["RUNNER_TEST_COMPILED"] = folder.name
        config.add_cleanup(folder.cleanup)


def pytest_sessionstart():
    # Where writing bytecode is turned off, each of hundreds of processes would compile the project again.
    for package in ("runner", "agents"):
        compileall.compile_dir(PROJECT / package, quiet=2)
    # Under nohup every process would inherit the ignoring of hang-ups. A handler is not inherited.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture
def cli(tmp_path, tmp_path_factory, request):
    started = Cli(tmp_path, tmp_path_factory.mktemp("logs"), bool(request.node.get_closest_marker("in_full")))
    yield started
    started.close()


@pytest.fixture(scope="session")
def _toy_runs(tmp_path_factory):
    maker = Cli(tmp_path_factory.mktemp("toy"), tmp_path_factory.mktemp("logs"))
    maker("--gin", TOYS / "toy.gin", "--base_dir", "run", "--steps", 300)
    maker("--gin", TOYS / "toy.gin", "--base_dir", "twin")
    return maker.cwd


@pytest.fixture
def run(_toy_runs, tmp_path):
    """The toy run in the folder "run", stopped at step 300 of 600."""
    return shutil.copytree(_toy_runs / "run", tmp_path / "run")


@pytest.fixture
def twin(_toy_runs):
    """The toy run, never stopped. Not to be changed."""
    return _toy_runs / "twin"


@pytest.fixture
def clean_gin():
    import gin

    gin.clear_config()
    yield gin
    gin.clear_config()


@pytest.fixture
def own_envs(monkeypatch):
    """The module of that name among the toys, with its environments registered in this process."""
    monkeypatch.syspath_prepend(TOYS)
    return importlib.import_module("own_envs")
