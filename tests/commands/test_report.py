import csv
import importlib
import re
import shutil
from html.parser import HTMLParser

import matplotlib.image
import numpy as np
import pytest

from runner.commands.report.references import ATARI_57
from runner.commands.report.summary import AGGREGATES, estimate, iqm
from runner.envs import atari
from runner.system.errors import RunnerError
from tests.support.harness import PROJECT, TOYS, bind, contents, metrics
from tests.support.logged_runs import output_of, write_run

# From rliable 1.2.0, as scripts/check_rliable.py prints them for 5 seeds and 26 games: value, low, high.
RLIABLE = {
    "iqm": (0.997702, 0.90577, 1.112645),
    "median": (1.013186, 0.819617, 1.191764),
    "mean": (1.59895, 1.469214, 1.733911),
    "optimality_gap": (0.280843, 0.255915, 0.306257),
}


@pytest.fixture
def report(tmp_path, monkeypatch):
    """The command, in this process and in `tmp_path`. Returns the value of --json."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: output_of("report", *arguments).value


def flagged(value, kind):
    return [flag["text"] for flag in value["flags"] if flag["kind"] == kind]


def kinds(value):
    return {flag["kind"] for flag in value["flags"]}


def members(value):
    return {
        group["name"]: sorted(run["run"] for run in value["runs"] if run["group"] == group["name"])
        for group in value["groups"]
    }


def write_seeds(folder, name, seeds=(0, 1), returns=(1, 2), **options):
    for seed in seeds:
        write_run(folder / f"{name}{seed}", returns, seed=seed, **options)


def test_statistics_and_intervals_are_rliables(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT / "scripts")
    check = importlib.import_module("check_rliable")
    strata = list(check.example_scores(5, 26).T)
    for name, statistic in AGGREGATES.items():
        value, low, high = RLIABLE[name]
        ours = estimate(statistic, strata)
        assert ours.value == pytest.approx(value, abs=1e-6)
        assert (ours.low, ours.high) == pytest.approx((low, high), abs=check.TOLERANCE * (high - low))


def test_an_interval_over_time_is_that_of_each_step():
    strata = [np.random.default_rng(runs).normal(size=(3, runs)) for runs in (2, 5)]
    over_time = np.array(estimate(iqm, strata, 200))
    for step in range(3):
        assert over_time[:, step] == pytest.approx(estimate(iqm, [s[step] for s in strata], 200))


def test_the_table_names_57_games_as_runs_record_them():
    assert len(ATARI_57) == 57 and ATARI_57.keys() <= atari.games().keys()
    assert all(baseline.human > baseline.random for baseline in ATARI_57.values())


def test_real_runs_are_read_without_tensorflow_and_left_untouched(cli, twin):
    run, other_seed = cli.cwd / "run", ("--gin", TOYS / "toy.gin", "--base_dir", "run", "--seed", 1)
    cli(*other_seed, "--steps", 300)
    change = (*bind("Toy.learning_rate = 0.01"), "--accept", "Toy.learning_rate")
    cli(*other_seed, "--steps", 400, *change)
    before = contents(run)
    inside = next(run.glob("checkpoints/*/manifest.json"))
    result = cli("report", inside, twin, "--out", "r.csv", "--json", cold=True, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "numpy" in result.err and not re.search(r"\| +(tensorflow|matplotlib)\b", result.err)
    assert contents(run) == before
    assert members(result.json) == {"toy": [str(run), str(twin)]}
    last_tenth = [line["return"] for line in metrics(twin, "episode") if line["step"] >= 540]
    scores = {each["run"]: each["score"] for each in result.json["runs"]}
    assert result.json["score"] == "train" and scores[str(twin)] == pytest.approx(np.mean(last_tenth))
    assert flagged(result.json, "accepted changes") == [
        f"{run} changed Toy.learning_rate from 0.05 to 0.01 at step 300."
    ]
    assert "--step 400" in flagged(result.json, "unequal budgets")[0]


def test_scores_are_the_last_and_not_the_best_and_are_normalized_by_game(report, tmp_path):
    for seed, (pong, breakout) in enumerate([(-20.7, 30.5), (14.6, 116.9)]):
        write_run(tmp_path / f"pong{seed}", [21, pong], seed=seed)
        write_run(tmp_path / f"breakout{seed}", [500, breakout], seed=seed, task="Breakout")
    value = report(".")
    assert kinds(value) == {"few seeds"} and value["games"] == ["Breakout", "Pong"]
    # The normalized scores are 0 and 1 in Pong, 1 and 4 in Breakout.
    found = {name: value["aggregates"][0][name]["value"] for name in AGGREGATES}
    assert found == pytest.approx({"iqm": 1, "median": 1.5, "mean": 1.5, "optimality_gap": 0.25})
    assert value["tasks"][0]["human_normalized_mean"] == pytest.approx({"value": 2.5, "low": 1, "high": 4})
    assert [run["score"] for run in report(".", "--step", 1000)["runs"]] == [500, 500, 21, 21]


def test_groups_part_on_what_can_change_results_and_nothing_else(report, tmp_path):
    write_run(tmp_path / "plain0", [1])
    harmless = {"config.Checkpoints.keep": 9, "config.Numerics.onednn": False, "host": "other"}
    write_run(tmp_path / "plain1", [1], seed=1, keys=harmless)
    write_run(tmp_path / "fast", [1], keys={"config.Adam.learning_rate": 0.001})
    write_run(tmp_path / "edited", [1], keys={"source.agents.dqn": "abc"})
    write_run(tmp_path / "c51", [1], keys={"agent": "C51"})
    assert members(report(".")) == {
        "C51": ["c51"],
        "DQN Adam.learning_rate=6.25e-05": ["plain0", "plain1"],
        "DQN Adam.learning_rate=6.25e-05, source.agents.dqn=abc": ["edited"],
        "DQN Adam.learning_rate=0.001": ["fast"],
    }
    merged = report("plain1", "fast", "c51", "--ignore", "Adam.*", "--label", "fast", "Ours")
    assert members(merged) == {"C51": ["c51"], "Ours": ["fast", "plain1"]}


def test_a_long_list_of_differences_gives_a_short_name(report, tmp_path):
    for name, value in (("a", 1), ("b", 2)):
        write_run(tmp_path / name, [1], keys={f"config.DQN.{key}": value for key in "vwxyz"})
    value = report(".")
    assert list(members(value)) == ["DQN v=1 (+4 more)", "DQN v=2 (+4 more)"]
    assert len(value["groups"][0]["settings"]) == 5


def test_each_run_counts_once_and_none_is_dropped_in_silence(report, tmp_path):
    runs = tmp_path / "sweep"
    write_run(runs / "a", [1, 2])
    write_run(runs / "pruned", [1, 4], seed=1, kind="milestone")
    with (runs / "a" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3000, "kind": "eval", "ret')
    for hidden in ("a.old", "a.old.1", ".frozen/fixture"):
        write_run(runs / hidden, [9, 9], seed=7)
    (runs / "loop").symlink_to(runs)
    write_run(runs / "copy", [1])
    write_run(runs / "just-started", [], seed=2)
    next(write_run(runs / "damaged", [1, 2], seed=3).glob("checkpoints/*/manifest.json")).write_text("{")
    (write_run(runs / "emptied", [1, 2], seed=4) / "config.gin").touch()
    shutil.rmtree(runs / "emptied" / "checkpoints")

    value = report("sweep", "sweep/a")
    assert members(value) == {"DQN": ["sweep/a", "sweep/pruned"]} and value["tasks"][0]["mean"]["value"] == 3
    assert sorted(flagged(value, "left out")) == [
        "sweep/copy: it has the config and seed of sweep/a.",
        "sweep/damaged, sweep/emptied: it has no checkpoint with an intact manifest.",
        "sweep/just-started: it has logged no return.",
    ]
    assert members(report("sweep/a.old")) == {"DQN": ["sweep/a.old"]}


def test_missing_seeds_and_games_are_flagged(report, tmp_path):
    write_seeds(tmp_path, "dqn-pong", seeds=(0, 1, 2))
    write_seeds(tmp_path, "dqn-qbert", seeds=(0, 2), task="Qbert")
    write_seeds(tmp_path, "c51-pong", seeds=(0, 1, 2), keys={"agent": "C51"})
    value = report(".")
    assert flagged(value, "missing seeds") == ["C51 has no run on Qbert.", "DQN lacks seed 1 on Qbert."]
    assert value["games"] == ["Pong"] and flagged(value, "not aggregated") == ["Not every group has played Qbert."]

    write_seeds(tmp_path / "hole", "", seeds=(0, 1, 3))
    assert flagged(report("hole"), "missing seeds") == ["DQN lacks seed 2 on Pong."]
    alone = report("hole/0")
    assert "single seed" in flagged(alone, "missing seeds")[0] and alone["tasks"][0]["mean"]["low"] is None


def test_unequal_budgets_are_flagged_and_can_be_evened_out(report, tmp_path):
    write_seeds(tmp_path, "dqn", returns=(1, 2, 3))
    # Seven environments at once pass the steps 1,000 and 2,000 at 1,001 and 2,002.
    keys = {"agent": "C51", "config.Environment.count": 7, "config.Evaluation.every": 1000, "config.Run.steps": 4000}
    write_seeds(tmp_path, "c51", every=1001, keys=keys)
    value = report(".")
    assert flagged(value, "unequal budgets") == [
        "Atari is scored at the steps 2,000 (C51), 3,000 (DQN). --step 2000 compares them at one step."
    ]
    assert flagged(value, "unfinished") == ["c510 (50%), c511 (50%)."]
    evened = report(".", "--step", 2000)
    assert kinds(evened) == {"few seeds"} and {run["score"] for run in evened["runs"]} == {2}
    assert flagged(report(".", "--step", 3000), "left out") == ["c510, c511: it has not reached step 3,000."]


def test_mixed_protocols_are_flagged_and_not_pooled(report, tmp_path):
    write_seeds(tmp_path, "sticky")
    write_seeds(tmp_path, "plain", keys={"env.sticky_actions": False, "env.rom": "other"})
    value = report(".", "--label", "sticky0", "A", "--label", "plain0", "B")
    assert flagged(value, "mixed protocols") == [
        "On Atari, env.sticky_actions is False for B; True for A.",
        "On Pong, env.rom is other for B; 376323f051c3c373 for A.",
    ]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href")) or name.startswith("on")]

    def handle_data(self, data):
        self.texts.append(data)


def test_every_format_is_written_and_names_stay_text(report, tmp_path):
    name = r"=1+1 <script>x</script> $\frac$ & 50%_{"
    write_seeds(tmp_path, "@<img src=x onerror=y>\n", keys={"config.DQN.note": "</style><b>"}, returns=(-3, 5))
    write_seeds(tmp_path, "plain", keys={"config.Run.steps": 9000})
    outs = [part for kind in ("html", "png", "pdf", "csv", "tex") for part in ("--out", f"out/r.{kind}")]
    report(".", "--label", "plain0", name, *outs)
    out = tmp_path / "out"

    page = Page((out / "r.html").read_text())
    assert "svg" in page.tags and not {"script", "img", "link"} & page.tags
    assert all(link.startswith("#") for link in page.links)
    assert {name, "</style><b>", r"@<img src=x onerror=y>\n0", "Unfinished.", "Performance profile"} <= set(page.texts)

    with (out / "r.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert not any(row[column].startswith(("=", "@")) for row in rows for column in row)
    assert ("'" + name, "Pong", "mean", "2.0") in [tuple(row.values())[:4] for row in rows]
    assert any(row["note"].startswith("unfinished") for row in rows)

    latex = (out / "r.tex").read_text()
    assert (
        r"\$\textbackslash{}frac\$ \& 50\%\_\{ & 2 & 2,000 & 2.00" in latex
        and "Warnings: few seeds, unfinished" in latex
    )

    pixels = np.round(matplotlib.image.imread(out / "r.png")[..., :3] * 255)
    assert all((pixels == colour).all(axis=-1).sum() > 1000 for colour in ((0, 114, 178), (213, 94, 0)))
    assert len(re.findall(rb"/Type /Page\b", (out / "r.pdf").read_bytes())) == 2


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["rnus"], 2, "There is no rnus"),
        (["empty"], 2, "no run at or below empty"),
        (["runs", "--out", "r.docx"], 2, ".html, .png, .pdf, .csv, .tex"),
        (["runs", "--out", "empty"], 2, "is a folder"),
        (["runs", "--out", "runs/a/metrics.jsonl/r.csv"], 4, "Cannot write"),
        (["runs", "--step", "1e6"], 2, "has not reached step 1,000,000"),
        (["runs", "--score", "train"], 2, "has logged no finished episode"),
        (["runs", "--score", "hard"], 2, "Choose from eval, train"),
        (["runs", "--size", "6x3"], 2, "Add --out with a .png or .pdf"),
        (["runs", "--size", "wide", "--out", "r.png"], 2, "not a size like 6.75x3"),
        (["runs", "--size", "1x1", "--out", "r.png"], 2, "Raise --size"),
        (["runs", "--reference", "none.csv"], 2, "No such file"),
        (["runs", "--ignore", "Adam.epsilom"], 2, "Did you mean Adam.epsilon"),
        (["runs", "--label", "runs", "Ours"], 2, "not of C51, DQN"),
        (["runs", "--label", "runs/a", "C51"], 2, "two groups would be called C51"),
    ],
)
def test_bad_input_names_its_cause(report, tmp_path, arguments, status, expected):
    write_run(tmp_path / "runs" / "a", [1])
    write_run(tmp_path / "runs" / "b", [1], keys={"agent": "C51"})
    (tmp_path / "empty").mkdir()
    with pytest.raises(RunnerError, match=re.escape(expected)) as raised:
        report(*arguments)
    assert raised.value.exit_status == status


def test_any_logged_value_can_be_the_metric(report, twin, tmp_path):
    losses = [line["loss"] for line in metrics(twin, "train") if line["step"] >= 540]
    for metric in ("loss", "train/loss"):
        value = report(twin, "--metric", metric, "--out", "loss.html")
        assert (value["metric"], value["runs"][0]["score"]) == ("loss", pytest.approx(np.mean(losses)))
    assert "Training loss" in (tmp_path / "loss.html").read_text()
    with pytest.raises(RunnerError, match=r"Did you mean length\?\nThey have logged: episode/length"):
        report(twin, "--metric", "lenght")


def test_only_returns_are_human_normalized(report, tmp_path):
    log = write_run(tmp_path / "pong", [1, 2]) / "metrics.jsonl"
    log.write_text(log.read_text().replace('"kind"', '"is_success": 0.5, "kind"'))
    value = report(".", "--metric", "is_success")
    assert value["aggregates"] == [] and value["runs"][0]["score"] == 0.5 and not flagged(value, "not aggregated")


def test_the_probability_of_improvement_counts_ties_as_half_and_tasks_alike(report, tmp_path):
    scores = {("DQN", "Pong"): (1, 2, 3), ("C51", "Pong"): (2, 2, 0), ("DQN", "Qbert"): (5, 6), ("C51", "Qbert"): (1,)}
    for (agent, task), returns in scores.items():
        for seed, each in enumerate(returns):
            write_run(tmp_path / f"{agent}{task}{seed}", [each], task=task, seed=seed, keys={"agent": agent})
    value = report(".", "--out", "r.html")
    (pair,) = value["improvements"]
    assert (pair["group"], pair["over"], pair["value"]) == ("DQN", "C51", pytest.approx((6 / 9 + 1) / 2))
    assert 0.5 <= pair["low"] < pair["value"] < pair["high"] <= 1
    assert [text.partition(",")[0] for text in flagged(value, "few seeds")] == [
        f"{name} has fewer than three seeds on Qbert" for name in ("C51", "DQN")
    ]
    page = (tmp_path / "r.html").read_text()
    assert page.index("Learning curves") < page.index("<table") < page.index("A run&#x27;s score is")


def test_runs_that_are_evaluated_elsewhere_form_their_own_group(report, tmp_path):
    write_run(tmp_path / "plain", [1])
    write_run(tmp_path / "held", [1], keys={"config.Evaluation.id": "Breakout"})
    value = report(".")
    assert len(value["groups"]) == 2 and ["human_normalized_mean" in task for task in value["tasks"]].count(True) == 1
    assert flagged(report("held"), "not aggregated") == ["Another game is used to evaluate Pong."]
    write_run(tmp_path / "mode", [1], keys={"config.Evaluation.kwargs": {"mode": 1}})
    assert flagged(report("mode"), "not aggregated") == ["No human score is known for Pong."]


def test_seeds_whose_curves_share_no_step(report, tmp_path):
    for seed, every in enumerate((1000, 1500)):
        write_run(tmp_path / f"seed{seed}", [seed], seed=seed, every=every)
    assert report(".", "--out", "r.html")["tasks"][0]["mean"]["value"] == 0.5
