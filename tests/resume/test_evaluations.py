"""Held-out and final evaluations, values from `info`, and stopping at a return. None may change training."""

import signal

import pytest

from runner.commands.cluster.survey import statuses
from runner.storage.layout import Location
from runner.storage.saved_run import SavedRun
from runner.training import evaluation
from runner.training.evaluation import arenas_of
from runner.training.experiment import Experiment
from runner.training.request import Request
from tests.support.harness import TOYS, assert_twins, bind, contents, latest, metrics

TOY = ("--gin", TOYS / "toy.gin", "--base_dir", "run")
LEVELS = (*TOY, "--env", "study_envs:Levels-v0", "--steps", 200, *bind("Evaluation.every=100"))


def digest(run):
    return latest(run).manifest.digest


def training_lines(run):
    return [line for line in metrics(run) if line["kind"] != "eval"]


def test_the_final_policy_is_scored_and_raising_the_steps_takes_that_back(cli):
    flags = (*TOY, *bind("Evaluation.every=200"))
    cli(*flags, "--base_dir", "straight", "--steps", 500)
    assert [(line["step"], "final" in line) for line in metrics(cli.cwd / "straight", "eval")] == [
        *((200, False), (400, False), (500, True))
    ]
    for steps in (150, 400, 500):
        assert "gap" not in cli(*flags, "--steps", steps).err
        assert metrics(cli.cwd / "run")[-1]["kind"] == "eval" and SavedRun(cli.cwd / "run").best()
    assert_twins(cli.cwd / "straight", cli.cwd / "run")
    straight, extended = (
        [each.step for each in SavedRun(cli.cwd / name).entries("best")] for name in ("straight", "run")
    )
    assert straight == extended


def test_a_final_best_policy_does_not_cost_the_best_of_an_unbroken_run(cli):
    (cli.cwd / "peaks.py").write_text(
        "import gymnasium, pathlib\n"
        "def Peaks(env):\n"
        "    return gymnasium.wrappers.TimeLimit(env, 9 if pathlib.Path('peak').exists() else 2)\n"
    )
    flags = (*TOY, *bind("Evaluation.every=100", "Evaluation.wrappers=[@peaks.Peaks]"))
    cli(*flags, "--steps", 100)
    (cli.cwd / "peak").touch()
    cli(*flags, "--steps", 150)
    assert SavedRun(cli.cwd / "run").best().record.step == 150
    (cli.cwd / "peak").unlink()
    cli(*flags, "--steps", 200)
    assert SavedRun(cli.cwd / "run").best().record.step == 100


def test_a_stop_in_the_final_evaluation_leaves_the_run_unfinished(cli):
    flags = (*TOY, "--steps", 100, *bind("Evaluation.every=1000"))
    process = cli.start(*flags, *bind("Evaluation.episodes=1e6"))
    process.until(lambda: [each for each in metrics(cli.cwd / "run") if each["step"] > 60]).send(signal.SIGTERM)
    process.wait(75)
    assert cli("status", "run", "--json").json[0]["state"] == "stopped"
    cli(*flags)
    assert [line["step"] for line in metrics(cli.cwd / "run", "eval")] == [100]


@pytest.mark.parametrize(
    "held_out",
    [
        ["Evaluation.id='study_envs:Hard-v0'"],
        ["Evaluation.kwargs={'level': 100}", "Environment.in_workers=True", "Evaluation.episodes=1"],
    ],
)
def test_evaluations_play_the_held_out_environment(cli, held_out):
    cli(*LEVELS, "--base_dir", "plain")
    cli(*LEVELS, *bind(*held_out, "Environment.log_info=['stats.level']", "easy/Evaluation.kwargs={'level': 7}"))
    assert [line["easy/stats.level"] for line in metrics(cli.cwd / "run", "eval")] == [7, 7]
    assert {(line["kind"], line.get("stats.level")) for line in metrics(cli.cwd / "run")} == {
        *(("episode", 1), ("train", None), ("eval", 100))
    }
    assert digest(cli.cwd / "run") == digest(cli.cwd / "plain")


def test_a_held_out_wrapper_may_be_added_to_a_run_and_only_an_edit_of_it_is_refused(cli, run, twin):
    source = "import gymnasium\ndef Short(env, steps):\n    return gymnasium.wrappers.TimeLimit(env, steps)\n"
    (cli.cwd / "short.py").write_text(source)
    flags = (*TOY, "--strict", *bind("Evaluation.every=100", "Evaluation.wrappers=[@short.Short]"))
    cli(*flags, "--steps", 400, *bind("Short.steps=5"))
    cli(*flags, *bind("Short.steps=3"))
    assert [line["length"] for line in metrics(run, "eval")] == [5, 3, 3]
    assert SavedRun(run).best().record.step == 500  # That of step 400 scored higher, on another task.
    assert (digest(run), training_lines(run)) == (digest(twin), metrics(twin))
    (cli.cwd / "short.py").write_text(source.replace("env, steps)\n", "env, steps + 1)\n"))
    assert "source.short" in cli(*flags, "--steps", 700, *bind("Short.steps=3"), expect=3).err


def test_a_wrapper_that_training_uses_too_is_not_harmless(cli):
    both = ("Environment.wrappers=[@gymnasium.wrappers.TimeLimit]", "Evaluation.wrappers=[@held/TimeLimit]")
    cli(*LEVELS, *bind(*both, "TimeLimit.max_episode_steps=8"))
    assert "TimeLimit" in cli(*LEVELS, "--steps", 300, *bind(*both, "TimeLimit.max_episode_steps=7"), expect=3).err
    cli(*LEVELS, "--steps", 300, *bind(*both, "TimeLimit.max_episode_steps=8", "held/TimeLimit.max_episode_steps=7"))
    assert [line["length"] for line in metrics(cli.cwd / "run", "eval")] == [8, 8, 7]


def test_eval_plays_another_environment_and_a_change_of_it_retires_the_best_policy(cli):
    cli(*LEVELS, *bind("Evaluation.id='study_envs:Hard-v0'"))
    play = ("eval", "run", "--allow_imports", "--json", *bind("Environment.log_info=['coins']"))
    hard, easy = cli(*play).json, cli(*play, "--env", "study_envs:Levels-v0").json
    assert (hard["environment"], hard["mean"]) == ("Hard-v0", pytest.approx(100 * easy["mean"]))
    assert easy["info"]["coins"] == pytest.approx(easy["mean"]) != 0
    assert "training float32[4], evaluation float32[5]" in cli(*play, "--env", "study_envs:Wide-v0", expect=3).err
    cli(*LEVELS, "--steps", 300)
    assert SavedRun(cli.cwd / "run").best().record.step == 300


def test_named_tasks_may_change_on_resume_and_each_score_names_its_own(cli, run, twin):
    flags = (*TOY, "--strict", *bind("Evaluation.every=100", "Evaluation.episodes=2"))
    short = ("short/Evaluation.wrappers=[@short/gymnasium.wrappers.TimeLimit]", "short/TimeLimit.max_episode_steps=4")
    said = cli(*flags, "--steps", 400, *bind(*short, "old/Evaluation.id='CartPole-v0'")).err
    assert "Evaluation 'short' at step 400 on CartPole-v1 with TimeLimit(max_episode_steps=4): return 4.0" in said
    assert "no effect" not in said and "/Evaluation.every" not in (run / "config.gin").read_text()
    said = cli(*flags, *bind("short/Evaluation.max_episode_steps=3", "short/Evaluation.episodes=1")).err
    assert "Raise short/Evaluation.max_episode_steps" in said
    assert "1 of the episodes had not ended after 3 steps" in said
    first, *_, last = metrics(run, "eval")
    assert first["old/return"] == first["return"] and "short/cut_episodes" not in first
    assert (last["short/return"], last["short/cut_episodes"], "old/return" in last) == (3, 1, False)
    assert (digest(run), training_lines(run)) == (digest(twin), metrics(twin))

    (state,) = statuses([Location(run)])
    assert [(each.source, each.cut) for each in state.scores] == [("eval", 0), ("short", 1), ("train", 0)]
    (then,) = cli("report", "run", "--step", 400, "--score", "short", "--json").json["runs"]
    assert (then["score"], then["wrappers"]) == (4, ["TimeLimit(max_episode_steps=4)"])

    played = cli("eval", "run", "--allow_imports", "--json").json
    assert (played["source"], len(played["returns"]), played["cut_episodes"]) == ("eval", 2, 0)
    assert (played["tasks"]["short"]["returns"], played["tasks"]["short"]["cut_episodes"]) == ([3], 1)


@pytest.mark.parametrize(
    ("bindings", "length", "is_cut"),
    [
        (["Environment.kwargs={'steps': 90}"], 90, False),
        (["Environment.kwargs={'steps': 150}", "Environment.max_episode_steps=200"], 150, False),
        (["Environment.max_episode_steps=130"], 130, False),
        (["Environment.wrappers=[@gymnasium.wrappers.TimeLimit]", "TimeLimit.max_episode_steps=140"], 140, False),
        ([], 100, True),
        (["Environment.max_episode_steps=130", "Evaluation.max_episode_steps=20"], 20, True),
    ],
)
def test_only_an_episode_without_a_limit_is_cut_by_default(clean_gin, monkeypatch, bindings, length, is_cut):
    assert evaluation.ENDLESS_STEPS >= 108_000  # Atari's own limit, in frames.
    monkeypatch.setattr(evaluation, "ENDLESS_STEPS", 100)
    monkeypatch.syspath_prepend(TOYS)
    bindings = ["Environment.id='study_envs:Long-v0'", "Evaluation.episodes=1", *bindings]
    experiment = Experiment(Request([str(TOYS / "toy.gin")], bindings).given_config(), None, "play")
    experiment.take_fingerprint()
    arenas = arenas_of(experiment, {}, ["eval"])
    (played,) = evaluation.Evaluator(experiment).play(arenas, 0)
    assert (played.episodes[0].score, bool(played.cut)) == (length, is_cut)


def test_a_saved_held_out_module_needs_allow_imports():
    from runner.config.binding import foreign_modules

    assert foreign_modules("Evaluation.id = 'theirs:Env-v0'\nRun.callbacks = [@other.hook]") == ["theirs", "other"]
    assert foreign_modules("hard/Evaluation.id = 'theirs:Env-v0'") == ["theirs"]


def test_success_and_chosen_keys_are_logged(cli):
    result = cli(*LEVELS, *bind("Environment.log_info=['coins', 'name', 'coin']", "Evaluation.episodes=20"))
    episodes, evaluations = (metrics(cli.cwd / "run", kind) for kind in ("episode", "eval"))
    assert all(line["coins"] == line["return"] for line in episodes + evaluations)
    first = next(index for index, line in enumerate(episodes) if line["coins"] > 5)
    assert [line["is_success"] for line in episodes[first:]] == [line["coins"] > 5 for line in episodes[first:]]
    assert {line["is_success"] for line in episodes[first:]} == {0, 1} and "is_success" in evaluations[-1]
    assert result.err.count("no number under coin, name") == 1
    cli(*LEVELS, "--base_dir", "stopped", "--steps", 10 * first + 15, *bind("Environment.log_info=['coins']"))
    cli(*LEVELS, "--base_dir", "stopped", *bind("Environment.log_info=['coins']"))
    assert training_lines(cli.cwd / "stopped") == training_lines(cli.cwd / "run")


def test_success_is_neither_made_up_nor_left_out(cli):
    cli(*LEVELS, *bind("Evaluation.id='CartPole-v1'"))
    assert "is_success" in metrics(cli.cwd / "run", "episode")[-1] and "is_success" not in metrics(cli.cwd / "run")[-1]
    log = cli.cwd / "run" / "metrics.jsonl"
    cli(*LEVELS, "--base_dir", "other", "--seed", 1, *bind("Evaluation.id='CartPole-v1'"))
    log.write_text(log.read_text().replace("is_success", "never"))
    runs = cli("report", ".", "--metric", "is_success", "--json").json["runs"]
    assert len(runs) == 2 and runs[0]["score"] == 0


def test_evaluations_may_be_added_to_a_finished_run(cli, run):
    cli(*TOY, "--steps", 300, *bind("Evaluation.every=1000", "Evaluation.id='CartPole-v0'"))
    assert [line["step"] for line in metrics(run, "eval")] == [300]
    assert [each.task.id for each in statuses([Location(run)])[0].scores] == ["CartPole-v0", "CartPole-v1"]


def test_a_run_ends_at_the_first_evaluation_that_reaches_the_return(cli):
    flags = (*TOY, *bind("Evaluation.every=50"))
    cli(*flags, "--base_dir", "straight")
    returns = {line["step"]: line["return"] for line in metrics(cli.cwd / "straight", "eval")}
    target = max(value for step, value in returns.items() if step < 600)
    step = min(step for step, value in returns.items() if value >= target)
    early = bind(f"Run.stop_at_return={target}")
    assert cli(*flags, *early, "--json").json["step"] == step

    before = contents(cli.cwd / "run")
    assert "reached Run.stop_at_return" in cli(*flags, *early, "--steps", 900).err
    assert contents(cli.cwd / "run") == before
    assert cli("status", "run", "--json").json[0]["state"] == "finished"
    cli(*flags)
    assert_twins(cli.cwd / "straight", cli.cwd / "run")


def test_a_sweep_leaves_an_early_end_alone_until_the_return_is_raised(cli):
    def action(target):
        flags = bind("Evaluation.every=100", f"Run.stop_at_return={target}")
        (run,) = cli("sweep", "--gin", TOYS / "toy.gin", "--base_dir", "all", *flags, "--json", *dry, env=path).json
        return run["action"], run["step"]

    dry, path = [], {"PYTHONPATH": str(TOYS)}
    assert action(1) == ("start", 100)
    dry.append("--dry_run")
    assert (action(2), action(501)) == (("skip", 100), ("extend", 100))


@pytest.mark.parametrize(
    ("bindings", "status", "message"),
    [
        (["Run.stop_at_return=5", "Evaluation.every=None"], 2, "Bind Evaluation.every too"),
        (["Evaluation.id='Cartpol-v1'"], 2, "Did you mean CartPole-v1"),
        (["Evaluation.kwargs={'levle': 1}"], 2, "environment for evaluations"),
        (["Evaluation.id='Acrobot-v1'"], 3, "env.actions      training 2, evaluation 3"),
        (["Environment.wrappers=[@gymnasium.wrappers.NormalizeObservation]", "Evaluation.wrappers=[]"], 3, "Normalize"),
        (["hard/Evaluation.kwargs={'levle': 1}"], 2, "does not take these hard/Evaluation.kwargs"),
        (["hard/Evaluation.every=5"], 2, "all tasks are played together"),
        (["train/Evaluation.episodes=5"], 2, "cannot be called train"),
        (["Environment.log_info='coins'"], 2, "must be a list"),
    ],
)
def test_bad_values_are_refused_before_anything_is_written(cli, bindings, status, message):
    assert message in cli(*LEVELS, *bind(*bindings), expect=status).err
    assert not (cli.cwd / "run").exists()
