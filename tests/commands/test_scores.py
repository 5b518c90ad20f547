"""Which task a score is filed under in `status` and `report`, and the curves and reference scores of a report."""

import csv
import re
from pathlib import Path

import matplotlib.image
import pytest

from runner.system.errors import UsageError
from runner.tools.cluster import status_scores
from tests.support.logged_runs import output_of, write_task_run

HELD_OUT = {
    "config.Evaluation.id": "mazes:Large-v0",
    "config.Evaluation.kwargs": {"level": 3, "api_key": "hush"},
    "config.hard/Evaluation.wrappers": ["@hard/mazes.Noise"],
    "config.hard/mazes.Noise.scale": 0.5,
}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def episode(step, value):
    return {"step": step, "kind": "episode", "return": value}


def evaluation(step, value, hard=None, **more):
    named = {} if hard is None else {"hard/return": hard, "hard/return_std": 0}
    return {"step": step, "kind": "eval", "return": value, **named, **more}


def report(*arguments):
    return output_of("report", ".", *arguments).value


def status():
    return output_of("status", ".").value


def warned(value, kind):
    return " ".join(flag["text"] for flag in value["flags"] if flag["kind"] == kind)


def write_study():
    for seed in (0, 1):
        last = evaluation(2000, 30 + 10 * seed, 5, **({"hard/cut_episodes": 2} if seed else {}))
        lines = [episode(900, 1), evaluation(1000, 10 + 10 * seed, 4), episode(1900, 2 + seed), last]
        write_task_run(Path(f"seed{seed}"), lines, seed=seed, keys=HELD_OUT)


def test_every_output_names_the_task_that_was_played_and_what_was_cut():
    write_study()
    value, text, _ = output_of("report", ".", "--out=r.tex", "--out=r.csv", "--out=r.html")
    (task,) = value["tasks"]
    assert (task["source"], task["task"], task["trained_on"]) == ("eval", "Large-v0", "Maze-v0")
    assert (task["kwargs"]["level"], task["mean"]["value"]) == (3, 35)
    others = [(each["source"], each["task"], each["wrappers"], each["mean"]["value"]) for each in value["other_tasks"]]
    assert others == [("train", "Maze-v0", [], 2.5), ("hard", "Maze-v0", ["Noise(scale=0.5)"], 5)]
    assert re.search(r"Maze-v0 +DQN +2 +2.50 .* 35.0 .* Large-v0\(.* 5.00 .* with Noise\(scale=0.5\) +2\n", text)
    assert "'hard' of seed1: 2 of the episodes were cut" in warned(value, "cut episodes")

    table = output_of("status", ".").text
    assert "40.0  evaluation on Large-v0(" in table and table.count("2 of the episodes were cut") == 1
    for shown in (text, *(Path(f"r.{kind}").read_text() for kind in ("tex", "csv", "html"))):
        assert all(word in shown for word in ("Large-v0", "Noise(scale=0.5)", "were cut")) and "hush" not in shown
    rows = [
        (row["statistic"], row["source"], row["task"]) for row in csv.DictReader(Path("r.csv").read_text().splitlines())
    ]
    assert [row for row in rows if row[0].endswith("mean")] == [
        *(("train_mean", "train", "Maze-v0"), ("mean", "eval", "Large-v0"), ("hard_mean", "hard", "Maze-v0"))
    ]
    for flags in (("--score", "hard"), ("--metric", "hard/return")):
        assert [(run["source"], run["score"]) for run in report(*flags)["runs"]] == [("hard", 5)] * 2


def test_status_and_report_agree_on_a_long_log(monkeypatch):
    monkeypatch.setattr(status_scores, "_BLOCK_BYTES", 1000)
    episodes = [episode(step, step) for step in range(1, 12_001)]
    write_task_run(Path("evaluated"), [evaluation(1, 7), *episodes[1:]])
    with (write_task_run(Path("trained"), episodes, seed=1) / "metrics.jsonl").open("a") as log:
        log.write('{"step": 12001, "kind": "episode", "ret')
    evaluated, trained = status()
    assert (evaluated["source"], evaluated["score"], trained["source"], trained["score"]) == (
        "eval",
        7,
        "train",
        11_500.5,
    )
    for each in (evaluated, trained):
        (run,) = output_of("report", each["path"]).value["runs"]
        assert (run["source"], run["task"], run["score"]) == (each["source"], each["task"], each["score"])


@pytest.mark.parametrize(
    ("resume", "task"),
    [
        ({"step": 1000, "was_scored": True}, "New-v0"),
        ({"step": 2000, "was_scored": True}, "Old-v0"),
        ({"step": 2000, "was_scored": False}, "New-v0"),
        # Before version 0.5, only the clock tells.
        ({"step": 2000, "time": "1970-01-01T00:01:00+00:00"}, "New-v0"),
        ({"step": 2000, "time": "1970-01-01T00:02:00+00:00"}, "Old-v0"),
    ],
)
def test_a_score_stays_with_its_task_when_a_resume_changes_it(resume, task):
    change = {"key": "config.Evaluation.id", "saved": "Old-v0", "current": "New-v0", "class": "harmless"}
    history = [{"event": "resume", "differences": [change], **resume}]
    lines = [evaluation(1000, 1, time=50), evaluation(2000, 2, time=100)]
    write_task_run(Path("run"), lines, keys={"config.Evaluation.id": "New-v0"}, history=history)
    value = report()
    assert value["runs"][0]["task"] == status()[0]["task"] == task
    assert [point["value"] for point in value["curves"][0]["points"]] == ([2] if task == "New-v0" else [1, 2])
    assert ("played Old-v0 before New-v0" in warned(value, "mixed protocols")) == (task == "New-v0")
    assert report("--step", 1000)["runs"][0]["task"] == "Old-v0"


def test_scores_on_other_tasks_are_not_averaged_unless_asked():
    for seed in (0, 1):
        keys = {"config.hard/Evaluation.kwargs": {"level": seed}}
        write_task_run(Path(f"seed{seed}"), [evaluation(2000, 1, seed)], seed=seed, keys=keys)
    pooled = report("--score", "hard", "--ignore", "hard/*")
    assert [(each["kwargs"], each["mean"]["value"]) for each in pooled["tasks"]] == [(None, 0.5)]
    apart = report("--score", "hard")
    assert [(each["kwargs"], each["mean"]["value"]) for each in apart["tasks"]] == [
        ({"level": 0}, 0),
        ({"level": 1}, 1),
    ]
    assert "plays Maze-v0(level=0) for" in warned(apart, "mixed protocols")


@pytest.mark.parametrize(
    ("length", "keys", "cut"),
    [
        (27_000, {}, 10),
        (9000, {}, None),
        (2000, {}, 0),
        (27_000, {"env.time_limit": 27_000}, 0),
        (27_000, {"packages.rl-runner": "0.5.0"}, 0),
    ],
)
def test_an_old_log_shows_its_cuts_by_its_lengths(length, keys, cut):
    old = {
        "config.Evaluation.max_episode_steps": 27_000,
        "config.Evaluation.episodes": 10,
        "config.Environment.max_episode_steps": None,
        "packages.rl-runner": "0.4.0",
    }
    write_task_run(Path("run"), [evaluation(2000, 1, length=length)], keys=old | keys)
    value = report()
    assert value["runs"][0]["cut_episodes"] == status()[0]["cut_episodes"] == cut
    assert bool(warned(value, "cut episodes")) == (cut != 0)


def test_curves_are_written_with_their_intervals_and_may_be_smoothed_and_sized():
    write_study()
    (curve,) = report("--score", "eval", "--out", "r.csv")["curves"]
    expected = [{"step": 1000, "value": 15, "low": 10, "high": 20}, {"step": 2000, "value": 35, "low": 30, "high": 40}]
    assert curve["points"] == expected
    rows = [row for row in csv.DictReader(Path("r.csv").read_text().splitlines()) if row["statistic"] == "curve"]
    assert [{key: float(row[key]) for key in expected[0]} for row in rows] == expected
    smooth = report("--score", "eval", "--smooth", 3, "--size", "4x3", "--out", "r.png")
    assert [point["value"] for point in smooth["curves"][0]["points"]] == [25, 25]
    assert smooth["tasks"][0]["mean"]["value"] == 35 and matplotlib.image.imread("r.png").shape[:2] == (600, 800)


@pytest.mark.parametrize(
    "text",
    [
        "task,random,reference\nLarge-v0,-5,1995\n",
        '\ufeffMy scores,,\r\n\r\n Human score,Random,Env\r\n"1,995.0",\u22125,mazes:large-v0 \r\nn/a,,Total\r\n',
        "sep=;\nid;task;low;high\n1;Large-v0;-5,0;1.995\n",
        "task\trandom\treference\nLarge-v0\t0\t1\nLarge-v0(api_key='<hidden>', level=3)\t-5\t1995\n",
    ],
)
def test_reference_scores_normalize_the_task_that_was_played(text):
    write_study()
    Path("ref.csv").write_text(
        text.replace("<hidden>", report("--score=eval")["tasks"][0]["kwargs"]["api_key"]), "utf-8"
    )
    value = report("--reference", "ref.csv", "--score", "eval")
    assert value["tasks"][0]["normalized_mean"] == pytest.approx({"value": 0.02, "low": 0.0175, "high": 0.0225})
    assert (value["games"], value["aggregates"][0]["iqm"]["value"]) == (["Large-v0"], pytest.approx(0.02))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Large-v0,0,1\n", "needs a header with the columns task, random and reference"),
        ("task,random,reference\nMaze-v0,0,1\n", "has no task of this report, which are Large-v0"),
        ("task;random;reference\nLarge-v0;0;1.995\n", "line 2: the mark in 1.995 may part thousands or decimals"),
        ("task,random,reference\nLarge-v0,0,1,995\n", "line 2 has more cells than the header"),
        ("task,random,reference\nLarge-v0,0\n", "line 2: '' is not a number"),
        ("task,random,reference\nLarge-v0,1,1\n", "the two scores are equal"),
        ("task,random,reference\nLarge-v0,0,1\nlarge-v0,0,2\n", "the lines 2, 3 give other scores"),
    ],
)
def test_a_reference_file_is_never_guessed_at(text, message):
    write_study()
    Path("ref.csv").write_text(text)
    with pytest.raises(UsageError, match=re.escape(message)):
        report("--reference", "ref.csv")
