"""State is saved without being asked, and what cannot be saved is refused by name."""

import shutil

import pytest

from tests.support import own_code
from tests.support.harness import TOYS, bind, latest, metrics, refused
from tests.support.own_code import MINE, assert_resumes_exactly, write

PLACES = own_code.PLAIN_PLACES | own_code.PLAIN_PLACES_OF_ENVS


@pytest.mark.parametrize("place", PLACES)
def test_plain_state_comes_back(cli, place):
    write(cli, PLACES[place])
    assert_resumes_exactly(cli)


@pytest.mark.parametrize("place", ["a global beside hooks", "a seed at every reset"])
@pytest.mark.thorough
def test_also_in_a_worker(cli, place):
    write(cli, PLACES[place])
    assert_resumes_exactly(cli, *bind("Environment.in_workers=True"))


def test_also_in_a_module_that_is_imported_in_mid_run(cli):
    (cli.cwd / "later.py").write_text("count = 0")
    write(cli, act="later = __import__('lat' + 'er')\nlater.count += 1\nnudge = later.count > 300")
    assert_resumes_exactly(cli, stops=(130, 170))


def test_also_in_a_variant_of_a_shipped_agent(cli):
    (cli.cwd / "variant.py").write_text(
        "import agents, dataclasses, gin, runner\n"
        "@gin.configurable\n@dataclasses.dataclass(eq=False)\nclass Variant(agents.DQN):\n"
        "    def __post_init__(self):\n"
        "        super().__post_init__()\n"
        "        self._seen, self._second = 0, runner.Replay(self.spec)\n"
        "    def observe(self, step):\n"
        "        self._seen += 1\n"
        "        self._second.add(step)\n"
        "    def learn(self):\n"
        "        return {'seen': self._seen, 'kept': len(self._second)}\n"
    )
    config = "import variant\nRun.agent = @Variant\nEnvironment.id = 'CartPole-v1'\nRun.steps = 400\nRun.log_every = 99"
    (cli.cwd / "mine.gin").write_text(config)
    assert_resumes_exactly(cli)
    assert list(latest(cli.cwd / "run").read_state()["parts"]) == ["_second"]


@pytest.mark.parametrize("name", own_code.UNSAVABLE_PLACES)
def test_what_cannot_be_saved_is_refused_by_a_name_that_can_be_declared(cli, name):
    write(cli, own_code.UNSAVABLE_PLACES[name])
    cli(*MINE, "--steps", 50)
    classes, message = refused(cli, *MINE)
    assert classes == {f"unsaved.{name}": "meaning"} and "unsaved_attributes" in message
    write(cli, own_code.UNSAVABLE_PLACES[name], in_class=f"unsaved_attributes = ('{name}',)")
    shutil.rmtree(cli.cwd / "run")
    assert_resumes_exactly(cli)


def test_it_is_accepted_once(cli):
    write(cli, own_code.UNSAVABLE_PLACES["loop"])
    cli(*MINE, "--steps", 50)
    cli(*MINE, "--steps", 60, "--accept", "unsaved.loop")
    cli(*MINE)
    assert cli("status", "run", "--json").json[0]["inexact_from"] == 50


def test_an_agents_own_methods_can_save_it(cli):
    methods = (
        "def get_state(self): return {'n': self.n}\n"
        "def set_state(self, state): self.loop = itertools.count(state['n'] + 1)"
    )
    write(
        cli, in_class=methods, build="self.n, self.loop = 0, itertools.count(1)", act="nudge = self.n = next(self.loop)"
    )
    assert_resumes_exactly(cli)


def test_an_environment_whose_hooks_leave_out_an_iterator_is_replayed(cli):
    write(cli, own_code.PLAIN_PLACES_OF_ENVS["an iterator that a replay rebuilds"], in_env_class=own_code.HOOKS)
    assert "they leave out World.days" in cli(*MINE, "--dry_run").err
    assert_resumes_exactly(cli)


def test_times_process_ids_and_unfilled_memory_refuse_nothing(cli):
    build = "self.began, self.pid, self.unfilled = time.time(), os.getpid(), np.empty(9)"
    write(cli, build=build, build_env=build, act="self.last = time.time()")
    assert_resumes_exactly(cli, stops=(130, 170), found_may_differ=True)


def edit(cli, old, new):
    text = (cli.cwd / "mine.py").read_text()
    assert old in text
    (cli.cwd / "mine.py").write_text(text.replace(old, new))


def test_an_accepted_edit_takes_effect_or_is_refused(cli):
    methods = "def get_state(self): return {'scale': self.scale}\ndef set_state(self, state): vars(self).update(state)"
    learn = "self.epsilon *= 0.99\nlogged['scale'] = self.scale"
    write(cli, in_class=methods, build="self.scale = 0.25\nself.epsilon = 0.75", learn=learn)
    cli(*MINE, "--steps", 100)
    edit(cli, "0.25", "0.5")
    cli(*MINE, "--steps", 200, "--accept", "source.mine")
    assert [line["scale"] for line in metrics(cli.cwd / "run", "train")] == [0.25, 0.5]
    edit(cli, "0.75", "0.875")
    assert "only sets the initial value of epsilon" in refused(cli, *MINE, "--accept", "source.mine")[1]


def test_a_package_named_agents_is_the_users(cli):
    write(cli, own_code.PLAIN_PLACES["an attribute"])
    (cli.cwd / "agents").mkdir()
    (cli.cwd / "mine.py").rename(cli.cwd / "agents" / "__init__.py")
    (cli.cwd / "mine.gin").write_text((cli.cwd / "mine.gin").read_text().replace("import mine", "import agents"))
    assert_resumes_exactly(cli)
    assert "imports agents" in cli("--base_dir", "run", expect=2).err

    shutil.copytree(TOYS.parents[1] / "runner", cli.cwd / "newer" / "runner")
    for file, line in (("newer/runner", "__version__ += '.1'"), ("agents", "LATER = 1")):
        with (cli.cwd / file / "__init__.py").open("a") as opened:
            print(line, file=opened)
    classes, _ = refused(cli, *MINE, "--steps", 500, cold=True, env={"PYTHONPATH": str(cli.cwd / "newer")})
    assert (classes["source.agents"], classes["source.runner"]) == ("meaning", "numerics")
