"""Which task a score is filed under in `status` and `report`, and the curves and reference scores of a report."""

import csv
import re
from pathlib import Path

import matplotlib.image
import pytest

from runner.storage import saved_run
from runner.system.errors import UsageError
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
    assert "hard/Evaluation.max_episode_steps sets" in warned(value, "cut episodes")
    assert "seeds on Large-v0 (trained on Maze-v0)" in warned(value, "few seeds")
    assert "on Large-v0 (trained on" in warned(output_of("report", "seed0").value, "missing seeds")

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
    monkeypatch.setattr(saved_run, "_BLOCK_BYTES", 1000)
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


def write_variants(*variants):
    for index, keys in enumerate(variants):
        keys = {f"config.{key}": value for key, value in keys.items()}
        write_task_run(Path(f"run{index}"), [evaluation(2000, index)], keys=keys)
    Path("ref.csv").write_text("task,random,reference\nMaze-v0,0,1\n")


PAYS = [{"Environment.kwargs": {"n": 10, "pay": pay}} for pay in (1, 100, 5)]
NOISY = {"Evaluation.wrappers": ["@mazes.Noise"]}


@pytest.mark.parametrize(
    ("one", "other", "flags", "is_compared"),
    [
        (PAYS[0], PAYS[1], (), False),
        (PAYS[0], PAYS[1] | {"DQN.x": 1}, ("--ignore", "Adam.*"), False),
        (PAYS[0], PAYS[1] | {"DQN.x": 1}, ("--ignore", "Environment.kwargs"), True),
        (PAYS[0], PAYS[1] | {"Evaluation.kwargs": {"pay": 1, "n": 10}}, (), True),
        (PAYS[0], PAYS[0] | {"Environment.wrappers": ["@mazes.Shaping"]}, (), True),
        ({}, NOISY, (), False),
        (NOISY, {"Environment.wrappers": ["@mazes.Noise"]}, (), True),
    ],
)
def test_groups_are_compared_only_on_a_task_that_both_have_played(one, other, flags, is_compared):
    write_variants(one, other)
    value = report("--reference", "ref.csv", *flags)
    assert (len(value["improvements"]), len(value["aggregates"])) == ((1, 2) if is_compared else (0, 0))
    assert ("Not every group has played Maze-v0" in warned(value, "not aggregated")) != is_compared


@pytest.mark.parametrize(("tasks", "methods", "pairs"), [(3, 2, 3), (1, 6, 5)])
def test_only_many_groups_on_one_task_thin_out_the_pairs(tasks, methods, pairs):
    write_variants(*(pay | {"DQN.x": x} for pay in PAYS[:tasks] for x in range(methods)))
    assert [each["value"] for each in report()["improvements"]] == [1] * pairs


@pytest.mark.parametrize(
    ("values", "names"),
    [
        (
            [{"api_key": "hush", "market": {"open": 9, "symbol": each}} for each in "AB"],
            [".market.symbol=A", ".market.symbol=B"],
        ),
        ([f"/data/of/a/long/study/in/{each}.npy" for each in ("may", "march")], ["=...march.npy", "=...may.npy"]),
    ],
)
def test_a_name_keeps_the_part_that_differs(values, names):
    write_variants(*({"DQN.x": value} for value in values))
    assert [group["name"] for group in report()["groups"]] == [f"DQN x{name}" for name in names]


def test_a_low_figure_holds_aggregates_and_a_refused_one_leaves_no_file():
    write_study()
    flags = ("--reference", "ref.csv", "--out", "r.csv", "--out", "r.png", "--out", "r.pdf", "--size")
    Path("ref.csv").write_text("task,random,reference\nLarge-v0,0,50\n")
    with pytest.raises(UsageError, match="give only a width"):
        report(*flags, "6.75x1")
    assert not list(Path().glob("r.*"))
    report(*flags, "6.75x2.5")
    assert matplotlib.image.imread("r.png").shape[:2] == (500, 1350)
    assert re.findall(rb"/MediaBox \[ 0 0 (.*?) \]", Path("r.pdf").read_bytes()) == [b"486 180"] * 3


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
