"""The fingerprint covers what the user's code really uses, however it was read."""

import importlib.metadata
import os
import shutil
import sys

import numpy as np
import pytest

from runner.system.project import _INSTALLED
from tests.support import own_code
from tests.support.harness import assert_twins, bind, latest, refused, thorough, use_one_core
from tests.support.small_runs import RANDOM

MINE = (*RANDOM, "--env", "lab.prizes:Prizes-v0", "--base_dir", "run")
FILES = {
    "lab/__init__.py": "SCALE = 1",
    "lab/prizes.py": """
import importlib, json, pathlib, runpy, gymnasium, own_envs, yaml
HERE = pathlib.Path(__file__).parent

class Prizes(own_envs.Days):
    def __init__(self):
        super().__init__()
        self.prizes = pathlib.Path("prizes.txt").read_text()
        cache = pathlib.Path("cache.json")
        cache.read_text() if cache.exists() else cache.write_text("1")
        with open("log.txt", "a") as log:
            print("built", file=log)
        pathlib.Path("log.txt").read_text()
        for index in range(30):
            (HERE / "images" / f"{index}.png").read_bytes()

    def reset(self, **options):
        if self.day == 5:  # Beyond the probe.
            (HERE / "late.csv").read_text()
            importlib.import_module("late" + "_module")
            importlib.import_module("wave")
            runpy.run_path(str(HERE / "level-1.cfg.py"))
        return super().reset(**options)

gymnasium.register("Prizes-v0", Prizes)
""",
    "lab/late.csv": "1",
    "lab/level-1.cfg.py": "A = 1",
    "late_module.py": "A = 1",
    "wave.py": "A = 1",
    "prizes.txt": "1",
    **{f"lab/images/{index}.png": "1" for index in range(40)},
}


@pytest.fixture
def project(cli):
    for name, text in FILES.items():
        (cli.cwd / name).parent.mkdir(exist_ok=True)
        (cli.cwd / name).write_text(text)
    return cli.cwd


@pytest.mark.parametrize("workers", [False, thorough(True)])
def test_every_file_and_module_that_was_used_counts(cli, project, workers):
    flags = (*MINE, *bind(f"Environment.in_workers={workers}"))
    cli(*flags, "--steps", 80)
    for name in FILES.keys() - {"lab/prizes.py", *(f"lab/images/{index}.png" for index in range(39))}:
        (project / name).write_text(FILES[name].replace("1", "22"))
    classes, message = refused(cli, *flags)
    data = {"data.prizes.txt", "data.lab/late.csv", "data.lab/images/*.png", "data.lab/level-1.cfg.py"}
    assert classes == dict.fromkeys({*data, "source.lab", "source.late_module", "source.wave"}, "meaning")
    assert "its content has changed" in message
    cli(*flags, "--steps", 90, "--accept", "data.*", "--accept", "source.*")
    cli(*flags, "--steps", 100, "--strict")
    (project / "lab" / "late.csv").unlink()
    assert "the file is missing" in refused(cli, *flags)[1]


def test_logs_caches_and_a_move_are_no_difference(cli, project, tmp_path_factory):
    cli(*MINE, "--base_dir", "straight", "--steps", 120)
    (project / "cache.json").unlink()
    for steps in (70, 80):
        cli(*MINE, "--steps", steps, "--strict")
    cli.cwd = shutil.move(project, tmp_path_factory.mktemp("elsewhere") / "moved")
    (cli.cwd / "cache.json").write_text("2")
    cli(*MINE, "--steps", 120, "--strict")
    assert_twins(cli.cwd / "straight", cli.cwd / "run")
    assert len([key for key in latest(cli.cwd / "run").record.fingerprint if key.startswith("data.lab/images")]) <= 20
    cli("export", "run", "--out", "out", "--allow_imports", "--episodes", 0)
    assert "prizes.txt" not in (cli.cwd / "out" / "manifest.json").read_text()


def another_yaml():
    version = importlib.metadata.version
    importlib.metadata.version = lambda name: "1.0" if name == "pyyaml" else version(name)


def test_the_version_of_a_library_that_the_environment_imports_counts(cli, project):
    cli(*MINE, "--steps", 10)
    assert refused(cli, *MINE, "--strict", inject=another_yaml)[0] == {"packages.pyyaml": "numerics"}


@pytest.mark.parametrize(
    ("reader", "holder"),
    [
        *((reader, "the environment") for reader in own_code.READERS),
        *(("a child process", holder) for holder in ("the agent", "a module")),
    ],
)
def test_other_data_is_refused_although_it_matters_only_later(cli, reader, holder):
    put, read = own_code.READERS[reader]
    own_code.write(cli, own_code.HOLDERS[holder](read))
    variables = put(cli.cwd, np.array([1.0, 1.0]))
    for steps in (50, 100):
        cli(*own_code.MINE, "--steps", steps, "--strict", env=variables)
    variables = put(cli.cwd, np.array([1.0, 2.0]))
    classes, _ = refused(cli, *own_code.MINE, env=variables)
    assert [key.partition(".")[0] for key in classes] == ["data"]
    cli(*own_code.MINE, "--steps", 150, "--accept", *classes, env=variables)
    cli(*own_code.MINE, "--strict", env=variables)


def test_a_log_among_many_data_files_hides_no_change(cli):
    for day in range(25):
        (cli.cwd / f"{day}.csv").write_text("1")
    read = "print(1, file=open('log.csv', 'a'))\nfor day in range(25): open(f'{day}.csv').read()"
    own_code.write(cli, build_env=read)
    own_code.assert_resumes_exactly(cli)
    (cli.cwd / "9.csv").write_text("2")
    assert refused(cli, *own_code.MINE)[0] == {"data.*.csv": "meaning"}


def test_accepting_other_data_sets_the_best_policy_aside(cli, project):
    flags = (*MINE, "--steps", 20, *bind("Evaluation.every=10", "Evaluation.episodes=1", "Torso.hidden=()"))
    cli(*flags)
    (project / "prizes.txt").write_text("22")
    assert "Set aside as superseded-*: best-" in cli(*flags, "--steps", 22, "--accept", "data.*").err


INSTALLED = """
import pathlib, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Priced(CartPoleEnv):
    def __init__(self, path):
        super().__init__()
        pathlib.Path(path).read_text()

    def step(self, action):
        pathlib.Path("fees.csv").read_text()
        return super().step(action)

gymnasium.register("Priced-v0", Priced)
"""


def with_site_packages():
    _INSTALLED.append(os.path.abspath("site-packages"))
    sys.path.append(os.path.abspath("site-packages"))


def test_the_files_of_an_installed_environment_count(cli):
    (cli.cwd / "site-packages").mkdir()
    (cli.cwd / "site-packages" / "priced.py").write_text(INSTALLED)
    flags = (*MINE, "--env", "priced:Priced-v0", "--steps", 10, *bind("Environment.kwargs={'path': 'prices.csv'}"))
    for name in ("prices.csv", "fees.csv"):
        (cli.cwd / name).write_text("1")
    cli(*flags, inject=with_site_packages)
    for name in ("prices.csv", "fees.csv"):
        (cli.cwd / name).write_text("2")
    assert refused(cli, *flags, inject=with_site_packages)[0].keys() == {"data.prices.csv", "data.fees.csv"}


def test_installed_code_counts_by_what_it_holds_and_so_do_the_files_of_an_installed_agent(cli):
    def install(**lines):
        own_code.write(cli, build="open('settings.txt').read()", **lines)
        (cli.cwd / "mine.py").rename(cli.cwd / "site-packages" / "mine.py")

    (cli.cwd / "site-packages").mkdir()
    (cli.cwd / "settings.txt").write_text("1")
    install()
    of_env = (*RANDOM, "--env", "mine:World-v0", "--base_dir", "of_env")
    for flags in (own_code.MINE, of_env):
        cli(*flags, "--steps", 10, inject=with_site_packages)
    (cli.cwd / "settings.txt").write_text("2")
    assert refused(cli, *own_code.MINE, inject=with_site_packages)[0] == {"data.settings.txt": "meaning"}
    install(step="reward += self.t > 10**6")
    assert "source.mine" in cli(*of_env, expect=3, inject=with_site_packages).err


def test_an_installed_library_that_is_no_release_counts_by_its_source(cli):
    info = cli.cwd / "site-packages" / "helper-1.0.dist-info"
    info.mkdir(parents=True)
    for name, text in {
        "METADATA": "Name: helper\nVersion: 1.0",
        "RECORD": "helper.py,,",
        "../helper.py": "A = 1",
    }.items():
        (info / name).write_text(text)
    (info / "direct_url.json").write_text('{"url": "", "vcs_info": {}}')
    own_code.write(cli, top="import helper", act="nudge = helper.A < 0")
    cli(*own_code.MINE, "--steps", 10, inject=with_site_packages)
    (info / "../helper.py").write_text("A = 22")
    assert refused(cli, *own_code.MINE, inject=with_site_packages)[0] == {"source.helper": "meaning"}


def test_a_setting_that_follows_the_hardware_is_left_to_the_witness(cli):
    own_code.write(cli, build="self.workers = len(os.sched_getaffinity(0))")
    cli(*own_code.MINE, "--steps", 50)
    cli(*own_code.MINE, inject=use_one_core)
    assert own_code.outcomes(cli.cwd / "run") == ["verified"]
