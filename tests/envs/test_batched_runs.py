"""Whole runs on a batch: they resume exactly, evaluate fairly, and keep their logs small."""

import signal

import numpy as np
import pytest

import runner
from runner.storage.record import Bookkeeping
from runner.training import episode_log
from tests.support.harness import (
    TOYS,
    bind,
    latest,
    metrics,
    needing,
    needs,
    refused,
    rewound_twin_test,
    thorough,
    twin_test,
)
from tests.support.own_loops import copy, kill, proofs, weights, without_the_runner
from tests.support.small_runs import SMALL, SMALL_ACKTR, SMALL_PQN, small

AS_A_BATCH = bind("Environment.reseed_after_steps=None", "Environment.count=4", "Environment.batched=True")
TOY = ["--gin", TOYS / "toy.gin", *AS_A_BATCH]
LANES = ["--gin", TOYS / "tally.gin"]


def test_a_batch_in_a_worker_is_refused_if_its_assumed_mode_is_wrong(cli):
    flags = [*LANES, "--env", "batches:Ledges-v0", *bind("Environment.in_workers=True")]
    result = cli(*flags, *bind("Environment.kwargs={'mode': 'SameStep'}"), "--base_dir", "run", expect=2)
    assert "NEXT_STEP cannot be assumed" in result.err and not (cli.cwd / "run").exists()


@pytest.mark.parametrize(
    "flags",
    [
        [*TOY, *bind("Environment.wrappers=[@gymnasium.wrappers.vector.NormalizeObservation]", "Evaluation.every=200")],
        LANES,
        [*LANES, "--env", "batches:SavedLanes-v0", *bind("Environment.in_workers=True")],
    ],
)
def test_it_resumes_exactly(cli, flags):
    _, stopped = twin_test(cli, flags, (103, 290), 500)
    assert proofs(stopped) == ["verified"] * 2


@pytest.mark.parametrize(
    "flags",
    [
        small("classic/dqn", 4),
        ["--gin", "configs/classic/pqn.gin", *SMALL_PQN],
        ["--gin", "configs/classic/acktr.gin", *SMALL, *SMALL_ACKTR],
        thorough(["--gin", "configs/classic/acktr_lstm.gin", *SMALL, *SMALL_ACKTR]),
    ],
)
def test_the_shipped_agents_train_on_it(cli, flags):
    straight, stopped = twin_test(cli, [*flags, *AS_A_BATCH], (200,), 450)
    assert proofs(stopped) == ["verified"] and "loss" in metrics(straight, "train")[-1]


def test_a_step_that_only_resets_is_not_counted_or_scored(cli):
    cli(*LANES, "--base_dir", "run", "--steps", 300)
    run = cli.cwd / "run"
    assert latest(run).read_policy()["rows"] == latest(run).record.step
    lines = metrics(run, "episode")
    assert max(line["return"] for line in lines) < 100 and len({line["step"] for line in lines}) == len(lines) > 50
    assert {line["is_success"] for line in lines} == {0, 1}


def test_an_evaluation_plays_as_many_episodes_of_each_copy(cli):
    cli(*LANES, "--base_dir", "run", "--steps", 20)
    for mode in ("NextStep", "SameStep", "Disabled"):
        flags = ["eval", "run", "--allow_imports", "--json", *bind(f"Evaluation.kwargs={{'mode': '{mode}'}}")]
        lengths = np.reshape(cli(*flags, "--episodes", 12).json["lengths"], (3, 4))
        assert set((lengths - np.arange(4)).ravel()) <= {2, 3}
    cut = cli(*flags, "--episodes", 8, *bind("Evaluation.max_episode_steps=4")).json
    assert max(cut["lengths"]) == 4 and cut["cut_episodes"] >= 3


def test_a_batch_of_its_own_size_sets_the_count_and_the_commands_work(cli, monkeypatch, clean_gin):
    flags = ["--gin", TOYS / "toy.gin", "--env", "batches:Fixed-v0", *bind("Environment.reseed_after_steps=None")]
    assert "batch of 12" in cli(*flags, "--base_dir", "run").err
    assert latest(cli.cwd / "run").record.fingerprint["config.Environment.count"] == 12
    assert cli("check", *flags, "--json").json["passed"]
    cli("export", "run", "--out", "out", "--allow_imports", "--episodes", 2)
    assert "start anew" in cli("fork", "run", *TOY[:2], "--base_dir", "fork", "--steps", 700).err
    assert refused(cli, *TOY[:2], "--base_dir", "run")[0]["state.envs"] == "fatal"

    monkeypatch.syspath_prepend(TOYS)
    policy, env = (
        runner.load_policy(cli.cwd / "out", allow_imports=True),
        runner.make_env(cli.cwd / "run", allow_imports=True),
    )
    (observation, _), rewards, is_over = env.reset(seed=0), [], False
    while not is_over:
        observation, reward, terminated, truncated, _ = env.step(policy(observation).action)
        rewards, is_over = [*rewards, reward], terminated or truncated
    assert observation.shape == (4,) and set(rewards) == {1.0} and len(rewards) > 5


def test_the_copies_that_make_env_hides_take_legal_actions(cli, monkeypatch, clean_gin):
    cli(*LANES, "--base_dir", "run", "--steps", 20, *bind("Environment.kwargs={'mode': 'SameStep'}"))
    monkeypatch.syspath_prepend(TOYS)
    env = runner.make_env(cli.cwd / "run", allow_imports=True)
    env.reset(seed=0)
    ages = [0]
    for _ in range(12):  # Its copies end at different steps, so their masks come to differ.
        observation, _, terminated, truncated, _ = env.step(1 + (ages[-1] + 1) % 3)
        ages.append(0 if terminated or truncated else observation["age"])
    assert ages[:6] == [0, 1, 2, 0, 1, 0]


def test_an_agent_that_needs_a_row_for_each_copy_is_told_why_it_has_fewer(cli):
    assert (
        "no row for a copy that is resetting"
        in cli(*LANES, "--base_dir", "run", *bind("Tally.is_rigid=True"), expect=1).err
    )


def test_an_id_without_a_vector_form_is_named(cli):
    assert "without a vector_entry_point" in cli(*TOY, "--env", "Acrobot-v1", "--base_dir", "run", expect=2).err


def test_a_long_replay_is_announced(cli):
    process = cli.start(*LANES, "--base_dir", "run", "--steps", 10**10)
    process.until(lambda: "from its first step" in process.err).send(signal.SIGTERM)
    assert "in memory and on disk" in process.wait(75).err


def _few_lines():
    episode_log._ONE_BY_ONE, episode_log._LATER_SHARE = 20, 5


def test_a_thinned_log_is_the_same_after_a_resume(cli):
    flags = [*LANES, *bind("Environment.kwargs={'mode': 'SameStep'}")]
    lines = metrics(rewound_twin_test(cli, flags, 600, 1200, inject=_few_lines), "episode")
    assert len(lines) < 40 and 200 < sum(line.get("episodes", 1) for line in lines) < 300
    assert cli("status", "stopped", "--json").json[0]["score"] > 0


def test_lines_of_means_lose_no_episode_and_stay_few():
    kept, rng, scores, lines = Bookkeeping(), np.random.default_rng(0), [], []
    writer = episode_log.EpisodeLines(kept, 4096)
    for first in range(0, 5_000_000, 2500):
        scores.append(rng.random(2500))
        lines += [line for _, line in writer.of(first + np.arange(2500), {"return": scores[-1]})]
    rest, count = kept.episode_totals["return"]
    assert 10_000 < len(lines) < 17_000 and sum(line.get("episodes", 1) for line in lines) + count == 5_000_000
    assert sum(line.get("episodes", 1) * line["return"] for line in lines) + rest == pytest.approx(np.sum(scores))


@pytest.mark.parametrize(
    "envs",
    [
        "gym.make_vec('CartPole-v1', 4, 'vector_entry_point')",
        pytest.param("envpool.make('CartPole-v1', 'gymnasium', num_envs=4)", marks=needs("envpool")),
    ],
)
def test_a_scripts_batch_resumes(cli, envs):
    name = copy(cli, "own_batch.py", envs=f"envs = {envs}" if "gym." in envs else f"import envpool\nenvs = {envs}")
    expected = weights(cli(without_the_runner(cli, name)))
    kill(cli, 200, name)
    assert weights(cli(name)) == expected and proofs(cli.cwd / "run") == ["verified"]
    assert {line["return"] - line["length"] for line in metrics(cli.cwd / "run", "episode")} == {0}


@needing("envpool")
def test_a_scripts_asynchronous_pool_is_refused(cli):
    envs = "import envpool\nenvs = envpool.make('CartPole-v1', 'gymnasium', num_envs=4, batch_size=2)"
    assert "asynchronous mode" in cli(copy(cli, "own_batch.py", envs=envs), expect=2).err
