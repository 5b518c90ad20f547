"""Writes a user's project: an agent in NumPy and an environment, each with some lines of the test's own."""

import textwrap

from tests.support.harness import assert_twins, latest

MINE = ("--gin", "mine.gin", "--base_dir", "run")

_MODULE = """\
import collections, functools, itertools, os, random, sqlite3, subprocess, time
import gin, gymnasium, numpy as np, runner
{top}

class Weights(runner.Policy):
    def __init__(self):
        self.variables = {{"w": np.zeros(1)}}

    def __call__(self, observation, mask, carry, seed):
        action = mask.argmax(1)
{decide}
        return runner.Decision(action, carry, {{}})

@gin.configurable
class Mine(runner.Agent):
    backend = "numpy"
{in_class}
    def __init__(self, spec, seed, rate=0.01):
        self.policy, self.rng, self.rate = Weights(), np.random.default_rng(seed), rate
{build}
    def act(self, step):
        nudge = 0
{act}
        return (self.rng.integers(2, size=len(step)) + int(nudge)) % 2

    def observe(self, step):
        self.policy.variables["w"] += self.rate * (step.reward.sum() + step.action.sum())

    def learn(self):
        logged = {{"w": self.policy.variables["w"][0]}}
{learn}
        return logged

class World(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (1,)), gymnasium.spaces.Discrete(2)
{in_env_class}
    def __init__(self):
        self.t = 0
{build_env}
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        shown = self.np_random.random()
{reset}
        return np.float32([shown]), {{}}

    def step(self, action):
        self.t += 1
        reward = 1.0
{step}
        return np.float32([action]), float(reward), self.t % 50 == 0, False, {{}}

gymnasium.register("World-v0", World)
"""
_INDENTS = {"top": 0, "in_class": 4, "in_env_class": 4} | dict.fromkeys(
    ("decide", "build", "act", "learn", "build_env", "reset", "step"), 8
)
# An environment that saves itself is not replayed, so nothing but the walk and the witness looks after the rest.
HOOKS = "def get_state(self): return self.t\ndef set_state(self, state): self.t = state"


def write(cli, *parts, **lines):
    """`parts` are further dictionaries of lines, which are joined."""
    joined = {name: "\n".join(each[name] for each in (*parts, lines) if name in each) for name in _INDENTS}
    assert {name for each in (*parts, lines) for name in each} <= joined.keys()
    text = _MODULE.format(**{name: textwrap.indent(each, " " * _INDENTS[name]) for name, each in joined.items()})
    (cli.cwd / "mine.py").write_text(text)
    config = "import mine\nRun.agent = @Mine\nRun.steps = 400\nRun.log_every = 100\nEnvironment.id = 'World-v0'\n"
    (cli.cwd / "mine.gin").write_text(config)


def outcomes(run):
    return [event["witness"]["outcome"] for event in latest(run).record.history[1:]]


def assert_resumes_exactly(cli, *flags, stops=(130,), found_may_differ=False, **options):
    cli("--gin", "mine.gin", "--base_dir", "straight", *flags, **options)
    for steps in (*stops, 400):
        result = cli(*MINE, "--steps", steps, "--strict", *flags, **options)
    assert outcomes(cli.cwd / "run") == ["verified"] * len(stops) and "was verified" in result.err
    assert_twins(cli.cwd / "straight", cli.cwd / "run", found_may_differ=found_may_differ)


# Each counts the steps in another place, and changes what happens once it has counted to 300, long after a stop.
_LATE = "nudge = {} > 300"
PLAIN_PLACES = {
    "an attribute": {"build": "self.n = 0", "act": "self.n += 1\n" + _LATE.format("self.n")},
    "a global": {"top": "done = 0", "act": "global done\ndone += 1\n" + _LATE.format("done")},
    "a class": {"in_class": "calls = 0", "act": "type(self).calls += 1\n" + _LATE.format("self.calls")},
    "a default": {"top": "def seen(all=[]):\n    all.append(1)\n    return len(all)", "act": _LATE.format("seen()")},
    "a large array": {
        "build": "self.memory = np.zeros(5_000_000)",
        "act": "self.memory[-1] += 1\n" + _LATE.format("self.memory[-1]"),
    },
    "a closure": {
        "build": "n = [0]\nself.count = lambda: n.append(0) or len(n)",
        "act": _LATE.format("self.count()"),
    },
    "a space": {"build": "self.space = gymnasium.spaces.Discrete(2, seed=seed)", "act": "nudge = self.space.sample()"},
    "a generator that has no seed": {
        "build": "self.dice = np.random.default_rng()",
        "act": "nudge = self.dice.integers(2)",
    },
}
PLAIN_PLACES_OF_ENVS = {
    "an attribute beside hooks": {
        "in_env_class": HOOKS,
        "build_env": "self.level = 0",
        "step": "self.level += 1\nreward += self.level > 300",
    },
    "a global beside hooks": {
        "top": "level = 0",
        "in_env_class": HOOKS,
        "step": "global level\nlevel += 1\nreward += level // 150",
    },
    "an iterator that a replay rebuilds": {
        "build_env": "self.days = itertools.count()",
        "step": "reward += next(self.days)",
    },
    "a seed at every reset": {"in_env_class": HOOKS, "reset": "random.seed(seed)\nshown = random.random()"},
    "a task drawn when built": {"build_env": "self.prize = self.np_random.random()", "step": "reward += self.prize"},
}
# No walk reaches these.
_CACHED = """
@functools.cache
def hidden(name):
    return [0]

def count(name):
    hidden(name)[0] += 1
    return hidden(name)[0]
"""
HIDDEN_PLACES = {
    "the actions": {"top": _CACHED, "act": "nudge = count('act') > 150"},
    "the update": {
        "top": _CACHED,
        "learn": "logged['w'] = np.add(w := self.policy.variables['w'], count('') > 150, w)[0]",
    },
    "the environment": {"top": _CACHED, "in_env_class": HOOKS, "step": "reward += count(id(self)) > 150"},
}
UNSAVABLE_PLACES = {
    "loop": {"build": "self.loop = (n for n in range(10**9))", "act": "nudge = next(self.loop) > 10**6"},
    "mine.ticket": {"top": "ticket = itertools.count()", "act": "nudge = next(ticket) > 10**6"},
}


def _sqlite(folder, prices):
    import sqlite3

    (folder / "prices.db").unlink(missing_ok=True)
    with sqlite3.connect(folder / "prices.db") as base:
        base.execute("create table prices(price)")
        base.executemany("insert into prices values(?)", zip(prices.tolist()))
    base.close()


def _raw(folder, prices):
    prices.tofile(folder / "prices.bin")


def _by_day(folder, prices):
    (folder / "days").mkdir(exist_ok=True)
    (folder / "days" / f"{prices[-1]}.txt").write_text("1")


_NATIVE = "import ctypes\nlibc = ctypes.CDLL(None)\nfile = libc.open(b'prices.bin', 0)\n"
# How to write the prices, and how a piece of code reads them as `{0}`.
READERS = {
    "a memory map": (_raw, "{0} = np.memmap('prices.bin', float)"),
    "a database": (_sqlite, "{0} = [each for each, in sqlite3.connect('prices.db').execute('select * from prices')]"),
    "a child process": (_raw, "{0} = np.frombuffer(subprocess.check_output(['cat', 'prices.bin']))"),
    "native code": (_raw, _NATIVE + "{0} = np.zeros(2)\nlibc.read(file, {0}.ctypes, 16)\nlibc.close(file)"),
    "a file that native code keeps open": (_raw, _NATIVE + "{0} = [1.0]"),
    "a listing": (_by_day, "{0} = [1.0, len(os.listdir('days'))]"),
    "a variable": (
        lambda folder, prices: {"LAST_PRICE": str(prices[-1])},
        "{0} = 1.0, float(os.environ['LAST_PRICE'])",
    ),
}
HOLDERS = {
    "the environment": lambda read: {"build_env": read.format("self.prices"), "step": "reward *= self.prices[0]"},
    "the agent": lambda read: {"build": read.format("self.prices")},
    "a module": lambda read: {"top": read.format("PRICES")},
}
