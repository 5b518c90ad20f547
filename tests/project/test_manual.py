"""Runs the manual's commands in order, shrunk. Its agent runs in test_project.py, its recipes in test_recipes.py."""

import itertools
import re
import shlex
from types import SimpleNamespace

import numpy as np
import pytest

import runner
from runner.commands.main import parse
from tests.support import dopamine_files as dopamine
from tests.support.clusters import warm_variables
from tests.support.harness import PROJECT, bind, latest, metrics

# Later pages use the runs of earlier ones.
READINGS = [
    ("README.md", "docs/cluster.md", "docs/report.md"),
    ("docs/using.md",),
    ("docs/tutorial.md", "docs/batches.md"),
    ("docs/dopamine.md", "docs/environments.md", "docs/configs.md"),
]
# Run by .ci/run and test_slurm.py.
NOT_RUN = ("scripts/test", "sbatch ")
SMALLER = {
    "atari100k": "Pong",
    "0-4": "0",
    "0-2": "0",
    "/data/dopamine/c51": "theirs",
}
STEPS = 32
BRIEF = bind(f"Evaluation.every={STEPS}", "Evaluation.episodes=1", "Evaluation.max_episode_steps=3")
NARROW = bind("QNetwork.hidden=(8,)", "Torso.convolutions=((2,8,8),)")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (PROJECT / page).read_text(), re.DOTALL)


def commands(page):
    """Their arguments. A block that opens with a comment is a recipe."""
    lines = "".join(block for block in blocks(page, "sh") if block[0] != "#").replace("\\\n", "").splitlines()
    lines = [line for line in lines if line and not line.startswith(NOT_RUN)]
    assert all(line.startswith("scripts/run ") for line in lines), lines
    return [shlex.split(line, comments=True)[1:] for line in lines]


def shrunk(arguments, cwd):
    arguments = [SMALLER.get(word, word) for word in arguments]
    if "--slurm" in arguments:
        arguments = arguments[: arguments.index("--slurm")]
    match arguments[0]:
        case "--gin" | "sweep":
            arguments = [PROJECT / word if word.startswith("examples/") else word for word in arguments]
            return [*arguments, "--steps", STEPS, *BRIEF, *NARROW]
        case "--base_dir":
            return [*arguments, "--steps", STEPS]
        case "import":
            return [*arguments, *BRIEF]
        case "report" if "--step" in arguments:
            return [*(path for word in arguments for path in sorted(cwd.glob(word)) or [word]), "--step", STEPS]
    return arguments


def test_every_page_with_commands_is_read():
    pages = [str(path.relative_to(PROJECT)) for path in (PROJECT / "README.md", *PROJECT.glob("docs/*.md"))]
    assert {page for page in pages if commands(page)} == {page for reading in READINGS for page in reading}


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings)}

    for page in (*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (target.suffix != ".md" or anchor in anchors(target)), (page.name, file, anchor)


def test_the_agents_snippets_work(clean_gin):
    def run(word, **names):
        (code,) = (block for block in blocks("docs/agents.md", "py") if word in block)
        names |= {"np": np, "runner": runner, "self": agent}
        exec(code, names)
        return names

    def row(first):
        values = {"stream": 0, "action": [0.0, 5.0], "reward": 1.0, "observation": [0.0] * 3, "mask": []}
        values |= {"first": first, "terminated": not first, "truncated": False}
        return runner.TimeStep(**{name: np.array([value]) for name, value in values.items()})

    spec = runner.EnvSpec(runner.ArraySpec((3,), "float32"), runner.ContinuousActions((0, 5), (1, 6)), 1)
    agent = SimpleNamespace(spec=spec, rng=np.random.default_rng(0), steps=0, episodes=[])

    assert run("ContinuousActions")["act"](agent, row(first=True)).astype(int).tolist() == [[0, 5]]
    assert run("initial_carry")["initial_carry"](None, 2)["hidden"].shape == (2, 64)
    run("Blob", observations=np.zeros(3), actions=np.arange(2))
    assert agent.episodes[0].arrays["actions"].tolist() == [0, 1]
    replaying = run("runner.Replay")
    replaying["__init__"](agent, spec, seed=0)
    for first in (True, False):
        replaying["observe"](agent, row(first))
    assert replaying["learn"](agent) == {"share_of_first_steps": 1}


@pytest.mark.parametrize("pages", READINGS, ids=lambda pages: pages[0])
def test_the_commands_work(cli, pages, monkeypatch, clean_gin):
    layers = dopamine.network((11 * 11 * 2, 8, 6 * 51), convolutions=[(8, 8, 4, 2), (4, 4, 2, 2), (3, 3, 2, 2)])
    dopamine.write_variables(cli.cwd / "theirs" / "checkpoints", 199, layers)
    with warm_variables() as warm:
        for arguments in (each for page in pages for each in commands(page)):
            if arguments != ["--version"]:
                parse(arguments)  # As written, with the flags that shrinking takes out.
            cli(*shrunk(arguments, cli.cwd), env=warm)
            for flag, output in itertools.pairwise(arguments):
                assert flag not in ("--out", "--video") or (cli.cwd / output).exists()
    runs = [path.parent for path in cli.cwd.glob("runs/**/metrics.jsonl")]
    assert runs and all(latest(run).record.step == STEPS and metrics(run, "eval") for run in runs)

    monkeypatch.chdir(cli.cwd)
    # Through the harness, which spares an import of TensorFlow.
    monkeypatch.setattr("runner.child.run", lambda arguments, _: cli(*arguments, "--steps", STEPS, "--json").json)
    for code in (block for page in pages for block in blocks(page, "python")):
        exec(code, {})
