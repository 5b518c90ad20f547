"""A user's environment lives through what a plain Gymnasium loop gives it, and resumes exactly."""

import contextlib
import json
import random
from functools import partial

import gymnasium
import imageio_ffmpeg
import minigrid.wrappers
import numpy as np
import pytest
from gymnasium import wrappers

import runner
from runner.envs.action_log import saved_steps
from runner.envs.group import EnvGroup
from runner.envs.lookup import find_family
from runner.envs.replay_cost import REMEDIES, ReplayCost
from runner.envs.settings import Environment
from runner.interface import seeds
from runner.interface.packing import digest_of, pack, unpack
from runner.interface.state import snapshot
from tests.support.env_groups import finished, group
from tests.support.harness import assert_twins, bind, contents, latest, metrics, thorough, twin_test
from tests.support.small_runs import RANDOM, in_numpy, on

EVALUATED = bind("Evaluation.every=50", "Evaluation.episodes=2")


def returns(run):
    return [line["return"] for line in metrics(run, "episode")]


STATEFUL = [
    partial(wrappers.StickyAction, repeat_action_probability=0.3, repeat_action_duration=(1, 3)),
    partial(wrappers.DelayObservation, delay=2),
    partial(wrappers.MaxAndSkipObservation, skip=3),
    partial(wrappers.TimeLimit, max_episode_steps=3),
    wrappers.TimeAwareObservation,
    wrappers.RecordEpisodeStatistics,
    wrappers.NormalizeObservation,
    wrappers.NormalizeReward,
    partial(wrappers.FrameStackObservation, stack_size=3),
]
# The id, its wrappers, and the most steps that a resume may replay.
STACKS = {
    "a user's environment": ("Days-v0", [], None),
    "one that saves itself": ("Saving-v0", [], 0),
    "one whose episode never ends": ("Saving-v0", [], 0),
    "with global generators": ("Drawing-v0", [], None),
    "saved with global generators": ("SavingAndDrawing-v0", [], 0),
    "a user's wrapper": ("CartPole-v1", ["Bonus"], None),
    "a user's wrapper around a saved one": ("Saving-v0", ["Bonus"], None),
    "a wrapper that saves itself": ("CartPole-v1", ["SavingBonus"], 2100),
    "both saving themselves": ("Saving-v0", ["SavingBonus", "scaled", "SavingBonus"], 0),
    "a function of another module": ("Saving-v0", ["through_a_module"], None),
    "a state made of all attributes": ("SavingAll-v0", [], 0),
    "one that looks ahead on a copy": ("LookingAhead-v0", ["scaled"], None),
    "a function with a memory": ("Saving-v0", ["annealed"], None),
    "Gymnasium's wrappers": ("Saving-v0", STATEFUL, 0),
    "Gymnasium's wrappers and task": ("CartPole-v1", STATEFUL, 2100),
    "a bare subclass": ("Saving-v0", ["Normalized"], 0),
    "a subclass with a method": ("Saving-v0", ["Clipped"], None),
    "MiniGrid's count bonus": ("minigrid:MiniGrid-Empty-Random-5x5-v0", ["ActionBonus", "ImgObsWrapper"], None),
}


@pytest.mark.parametrize("name", STACKS)
def test_the_run_equals_a_plain_loop_across_resumes(name, own_envs):
    env_id, stack, most_replayed = STACKS[name]
    stack = [(vars(minigrid.wrappers) | vars(own_envs))[each] if isinstance(each, str) else each for each in stack]
    kwargs = {"length": 10**9} if "never ends" in name else {}
    family = find_family(Environment(env_id, wrappers=tuple(stack), kwargs=kwargs))
    envs, plain = EnvGroup(family, 1, seed=3), gymnasium.make(env_id, **kwargs)
    for wrapper in stack:
        plain = wrapper(plain)
    envs.start()
    assert np.array_equal(envs.waiting().observation[0], plain.reset(seed=envs.get_state()[0]["seed"])[0])

    rng = np.random.default_rng(0)
    for step in range(1, 2401):
        action = int(rng.integers(envs.spec.actions.count))
        closing, _ = envs.step([action])
        observation, reward, terminated, truncated, _ = plain.step(action)
        row = closing or envs.waiting()
        assert (row.reward[0], bool(closing)) == (np.float32(reward), terminated or truncated), step
        assert np.array_equal(row.observation[0], observation), step
        if closing:
            assert np.array_equal(envs.waiting().observation[0], plain.reset()[0]), step
        if step in (10, 37, 2345):
            saved = unpack(pack(snapshot({"envs": envs.get_state()})))["envs"]
            envs = EnvGroup(family, 1, seed=3)
            assert envs.restore(saved, lambda _: None) == []
            assert digest_of(envs.get_state()) == digest_of(saved)
            assert saved_steps(saved[0]) == step if most_replayed is None else saved_steps(saved[0]) <= most_replayed


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Taxi", "LunarLander-v3", "Hopper-v5", "BipedalWalker-v3", "Pong"])
def test_statistics_outlast_the_restore_points_of_known_tasks(env_id, monkeypatch):
    monkeypatch.setattr("runner.envs.layers.STEPS_BETWEEN_RESTORE_POINTS", 30)
    original, restored = (group(env_id, wrappers=(wrappers.NormalizeReward,), max_episode_steps=20) for _ in range(2))
    ones = np.ones((1, *original.spec.actions.shape))
    for _ in range(110):
        original.step(ones)
    (journal,) = original.get_state()
    assert saved_steps(journal) < 50 and restored.restore([journal], lambda _: None) == []
    assert digest_of(dict(restored.statistics())) == digest_of(dict(original.statistics()))
    assert restored.statistics()["NormalizeReward.return_rms.count"] == pytest.approx(110, abs=0.01)


def test_only_known_tasks_and_those_who_ask_are_reseeded(own_envs):
    assert group("CartPole-v1", wrappers=(wrappers.FlattenObservation,)).restore_points.reseed_after_steps == 2000
    envs = group("Days-v0", reseed_after_steps=30, wrappers=(own_envs.SavingBonus,))
    episodes = finished(envs, [0], 70)
    assert [each.score for each in episodes] == [0, 1, 2, 0, 1, 2, 0]
    assert sum(each.shaped - each.score for each in episodes) == pytest.approx(sum(1 / np.arange(1, 71)))


def test_a_task_that_each_build_makes_differently_is_built_once(own_envs):
    for envs in (group("HeavyPole-v0"), group("FrozenLake-v1", kwargs={"map_name": None})):
        first = envs.simulators[0].layers.base
        for _ in range(2200):
            envs.step([0])
        assert envs.simulators[0].layers.base is first and saved_steps(envs.get_state()[0]) < 300


def test_each_environment_gets_its_own_copy_of_its_arguments(own_envs):
    envs = group("Consuming-v0", 2, kwargs={"settings": {"length": 7}})
    assert [each.layers.base.length for each in envs.simulators] == [7, 7]


def test_a_generator_that_the_environment_never_made_is_not_saved(own_envs):
    assert digest_of(group("OwnGenerator-v0").get_state()) == digest_of(group("OwnGenerator-v0").get_state())


def test_the_own_return_counts_each_step_once(own_envs):
    envs = group("LookingAhead-v0", wrappers=(own_envs.scaled,))
    assert [each.score for each in finished(envs, [0], 30)] == [0, 1, 2]


def test_a_save_holds_only_new_actions_outside_its_blobs(own_envs):
    envs = group("Spaces-v0", kwargs={"action_space": gymnasium.spaces.Box(-1, 1, (1000,))})
    rng, saves = np.random.default_rng(0), []
    for _ in range(3):
        for _ in range(100):
            envs.step(rng.random((1, 1000)))
        saves.append(pack({"envs": envs.get_state()}))
    assert all(sum(array.nbytes for array in save.arrays.values()) <= 2**17 for save in saves)
    assert set() < saves[0].blobs.keys() < saves[1].blobs.keys() < saves[2].blobs.keys()
    assert envs.restore(unpack(saves[-1])["envs"], lambda _: None) == []


@pytest.mark.parametrize("name", ["Days", "Saving"])
def test_every_day_is_played_once_across_stops_and_evaluations(cli, name):
    flags = on(name, "Environment.kwargs={'length': 100}", "Evaluation.every=2000", "Evaluation.episodes=1")
    _, stopped = twin_test(cli, flags, stops=(2250,), steps=4500)
    assert returns(stopped) == list(range(45))


@pytest.mark.parametrize("name", ["Forgetting", "Unsavable", "Heir"])
def test_a_state_is_completed_and_a_faulty_one_is_not_relied_on(cli, name):
    message = cli(*on(name), "--base_dir", "run", "--steps", 55).err
    assert ("its type is set" in message) == ("cannot be relied on" in message) == (name == "Unsavable")
    cli(*on(name), "--base_dir", "run", "--steps", 100, "--strict")
    assert returns(cli.cwd / "run") == list(range(10))


def test_state_can_be_added_to_an_environment_in_mid_run(cli):
    flags = (*RANDOM, "--env", "mine:Mine-v0", "--base_dir", "run")
    for kind, steps in (("Days", 55), ("Saving", 75), ("Days", 100)):
        source = f"import gymnasium, own_envs\ngymnasium.register('Mine-v0', own_envs.{kind})  # {steps}"
        (cli.cwd / "mine.py").write_text(source)
        result = cli(*flags, "--steps", steps, "--accept", "source.*")
        if kind == "Saving":
            assert returns(cli.cwd / "run") == list(range(7))
            assert saved_steps(latest(cli.cwd / "run").read_state()["envs"][0]) == 0
    assert "new episode" in result.err  # Nothing can take the saved state back now.


def test_an_environment_that_never_repeats_keeps_its_place_in_the_data(cli):
    for steps in (55, 82, 102):
        cli(*on("Noisy"), "--base_dir", "run", "--steps", steps)
    assert returns(cli.cwd / "run") == [0, 1, 2, 3, 4, 6, 7, 9, 10]


def test_a_fork_with_another_seed_reseeds_the_environment_and_keeps_its_place(cli):
    cli(*on("Days"), "--base_dir", "run", "--steps", 55)
    for seed, steps in ((1, 60), (1, 90), (2, 90)):
        result = cli("fork", "run", "--base_dir", seed, "--seed", seed, "--steps", steps, "--allow_imports")
        assert "cannot be replayed" not in result.err
    one, other = (latest(cli.cwd / seed).read_state()["envs"][0] for seed in "12")
    assert one["cuts"][0][1] != other["cuts"][0][1] and returns(cli.cwd / "1") == [6, 7, 8]


def test_own_generators_keep_both_streams_whole():
    def draws():
        return random.gauss(0, 1), np.random.normal(), random.random(), np.random.random()

    def alone(seed):
        seeds.ALL.seed(seed)
        return [draws() for _ in range(700)]

    expected = alone(1), alone(2)
    seeds.ALL.seed(1)
    own, outside, inside = seeds.OwnGenerators(2), [], []
    for _ in range(700):
        outside.append(draws())
        with own:
            inside.append(draws())
    assert (outside, inside) == expected


@pytest.mark.parametrize(
    ("name", "workers"), [("Drawing", False), ("DrawingUnseeded", False), thorough("DrawingUnseeded", True)]
)
def test_the_agent_and_the_environments_may_all_draw_from_the_global_generators(cli, name, workers):
    flags = ["--gin", "toy.gin", "--env", f"own_envs:{name}-v0", *bind("Environment.count=2")]
    (cli.cwd / "toy.gin").write_text("import leaky_agents\nRun.agent = @Global\nToy.learning_rate = 0")
    cli(*flags, "--base_dir", "straight", "--steps", 200)
    cli(*flags, *EVALUATED, "--base_dir", "stopped", "--steps", 66)
    cli(*flags, "--base_dir", "stopped", "--steps", 200, "--strict", *bind(f"Environment.in_workers={workers}"))
    assert latest(cli.cwd / "straight").manifest.digest == latest(cli.cwd / "stopped").manifest.digest


def test_each_seed_and_each_environment_has_global_generators_of_its_own(own_envs):
    before = digest_of(seeds.ALL.get_state())
    groups = [group("DrawingUnseeded-v0", 2, seed) for seed in (0, 1, 0)]
    for envs in groups * 55:
        envs.step([0, 0])
    seen = [envs.waiting().observation.ravel().tolist() for envs in groups]
    assert len({*seen[0], *seen[1]}) == 8 and seen[2] == seen[0]
    assert digest_of(seeds.ALL.get_state()) == before


def test_the_return_is_the_environments_own_with_the_shaped_one_beside_it(cli):
    cli(*RANDOM, *EVALUATED, *bind("Environment.wrappers=[@own_envs.scaled]"), "--base_dir", "run", "--steps", 100)
    lines = [line for line in metrics(cli.cwd / "run") if line["kind"] != "train"]
    assert {line["kind"] for line in lines} == {"episode", "eval"}
    assert all(line["return"] == line["length"] == pytest.approx(100 * line["shaped_return"]) for line in lines)
    scores = cli("eval", "run", "--allow_imports", "--episodes", 1, "--json").json
    assert scores["returns"] == scores["lengths"] == pytest.approx([100 * scores["shaped_returns"][0]])


def test_every_use_of_a_policy_has_the_statistics_of_its_training(cli, own_envs, clean_gin):
    stack = "Environment.wrappers=[@gymnasium.wrappers.NormalizeObservation, @own_envs.PaysWhatItShows]"
    flags = on("Days", stack, "Evaluation.every=200", "Evaluation.episodes=1", "Checkpoints.milestone_every=200")
    cli(*flags, "--base_dir", "run", "--steps", 200)
    statistics = latest(cli.cwd / "run").read_saved_policy().statistics
    mean, variance, count = (statistics[f"NormalizeObservation.obs_rms.{name}"] for name in ("mean", "var", "count"))
    assert count == pytest.approx(221, abs=0.01) and 9.5 < mean[0] < 10.5

    # An evaluation plays day 0 for ten steps, each of which shows 0 or 1.
    lowest, highest = (10 * (shown - mean[0]) / np.sqrt(variance[0]) for shown in (-0.001, 1.001))
    shaped = [metrics(cli.cwd / "run", "eval")[0]["shaped_return"]]
    shaped += cli("export", "run", "--step", "best", "--out", "out", "--allow_imports", "--json").json["scores"][
        "shaped_returns"
    ]
    cli("prune", "run")
    for path in ("out", "run"):
        shaped += cli("eval", path, "--allow_imports", "--json").json["shaped_returns"]
    assert len(shaped) == 4 and all(lowest < each < highest for each in shaped)
    described = json.loads((cli.cwd / "out" / "policy.json").read_text())["preprocessing"]["statistics"]
    assert described["NormalizeObservation.obs_rms.mean"] == mean.tolist()

    policy = runner.load_policy(cli.cwd / "out", allow_imports=True)
    env = policy.freeze(wrappers.NormalizeObservation(own_envs.Days()))
    assert env.reset()[0][0] == pytest.approx(-mean[0] / np.sqrt(variance[0])) and env.obs_rms.count == count
    with pytest.raises(runner.UsageError, match="trained under NormalizeObservation"):
        policy.freeze(own_envs.Days())

    for steps in (5, 9):
        cli("fork", "out", "--weights_only", "--base_dir", "new", "--steps", steps, "--allow_imports", "--strict")
    forked = latest(cli.cwd / "new").read_saved_policy().statistics
    assert forked["NormalizeObservation.obs_rms.count"] == pytest.approx(count + 10)


def test_a_fork_to_more_environments_keeps_the_statistics(cli):
    cli(
        *on("Days", "Environment.wrappers=[@gymnasium.wrappers.NormalizeObservation]"),
        "--base_dir",
        "run",
        "--steps",
        50,
    )
    result = cli("fork", "run", "--base_dir", "new", "--allow_imports", *bind("Environment.count=2"))
    before, after = (latest(cli.cwd / name).read_saved_policy().statistics for name in ("run", "new"))
    count = "NormalizeObservation.obs_rms.count"
    assert after[count] == pytest.approx(before[count] + 1) and "start anew" in result.err


def frames_by_video(folder):
    return {path.name: imageio_ffmpeg.count_frames_and_secs(path)[0] for path in folder.iterdir()}


def plain_videos(folder, steps, **options):
    with wrappers.RecordVideo(gymnasium.make("Drawn-v0", render_mode="rgb_array"), folder, **options) as env:
        env.reset(seed=0)
        for _ in range(steps):
            if env.step(0)[2]:
                env.reset()
    return frames_by_video(folder)


def test_record_video_writes_what_a_plain_loop_would(cli, own_envs):
    flags = on("Drawn", "Environment.kwargs={'render_mode': 'rgb_array'}", "Environment.count=2")
    flags += bind("Environment.wrappers=[@gymnasium.wrappers.RecordVideo]", "RecordVideo.video_folder='videos'")
    cli(*flags, *EVALUATED, "--base_dir", "run", "--steps", 30)
    first = (cli.cwd / "videos" / "rl-video-episode-0.mp4").stat()
    assert "Overwriting" not in cli(*flags, *EVALUATED, "--base_dir", "run", "--steps", 200).err
    assert (cli.cwd / "videos" / "rl-video-episode-0.mp4").stat().st_mtime_ns == first.st_mtime_ns
    expected = plain_videos(cli.cwd / "plain", 100)
    expected |= {name.replace("video", "video-env1"): frames for name, frames in expected.items()}
    assert frames_by_video(cli.cwd / "videos") == expected and len(expected) == 6
    before = contents(cli.cwd / "videos")
    cli("eval", "run", "--allow_imports")
    assert contents(cli.cwd / "videos") == before


@pytest.mark.parametrize("reseed_after_steps", [None, 15])
def test_no_restore_point_cuts_or_renumbers_a_video(own_envs, tmp_path, monkeypatch, reseed_after_steps):
    monkeypatch.setattr("runner.envs.layers.STEPS_BETWEEN_RESTORE_POINTS", 15)
    schedule = {"step_trigger": lambda step: step % 30 == 17, "video_length": 9}
    record = partial(wrappers.RecordVideo, video_folder=tmp_path / "ours", **schedule)
    options = {"wrappers": (record,), "kwargs": {"render_mode": "rgb_array"}, "reseed_after_steps": reseed_after_steps}
    family, saved = find_family(Environment("Drawn-v0", **options)), None
    for steps in (22, 30, 13):
        with contextlib.closing(EnvGroup(family, 1, 0, records=True)) as envs:
            envs.start() if saved is None else envs.restore(saved, lambda _: None)
            envs.set_recording(True)
            for _ in range(steps):
                envs.step([0])
            saved = snapshot(envs.get_state())
    assert saved_steps(saved[0]) < 15
    assert frames_by_video(tmp_path / "ours") == plain_videos(tmp_path / "plain", 65, **schedule) != {}


def test_a_slow_environment_is_told_of_its_replay_early(cli):
    process = cli.start(*on("Days", "Environment.kwargs={'seconds': 0.002}"), "--steps", 10**6)
    process.until(lambda: REMEDIES in process.err)
    assert "by step 1,000,000 will take about" in process.kill().err
    assert "get_state()" in REMEDIES and "reseed_after_steps" in REMEDIES


@pytest.mark.parametrize(("env_id", "last_step"), [("Saving-v0", 10**9), ("CartPole-v1", 10**9), ("Days-v0", 59)])
def test_a_short_replay_is_not_mentioned(own_envs, capsys, env_id, last_step):
    envs = group(env_id)
    cost = ReplayCost(envs, last_step)
    envs.steps = envs.seconds = 10
    cost.warn_if_long()
    assert not capsys.readouterr().err


@pytest.mark.thorough
def test_a_time_limit_that_the_replay_uses_up_names_it(cli):
    flags = (*on("Days"), "--base_dir", "run")
    cli(*flags, "--steps", 90)
    before = contents(cli.cwd / "run")
    message = cli(*flags, "--max_time", "8s", env={"TOY_HANG_AT_DAY": "7"}, expect=2).err
    assert "ran out during the replay of 90 steps of Days-v0" in message and REMEDIES in message
    assert contents(cli.cwd / "run") == before


@pytest.mark.parametrize("name", ["OnePerProcess", thorough("OnePerMachine"), thorough("Window")])
def test_an_environment_of_which_only_one_may_be_open(cli, name):
    flags = (*in_numpy(name), "--base_dir", "run")
    for steps in (15, 40):
        cli(*flags, "--steps", steps)
    assert returns(cli.cwd / "run") == [0, 1, 2, 3]
    assert len(cli("eval", "run", "--allow_imports", "--episodes", 3, "--json").json["returns"]) == 3

    message = cli(*flags, *EVALUATED, "--steps", 60, expect=1 if name == "Window" else 2).err
    assert "a second one" in message and "Environment.in_workers" in message and "Evaluation.every = None" in message
    in_workers = (*flags, *EVALUATED, *bind("Environment.in_workers=True", "Evaluation.episodes=1"), "--steps", 60)
    if name == "OnePerMachine":
        assert "Address already in use" in cli(*in_workers, expect=2).err
    else:
        cli(*in_workers)


@pytest.mark.parametrize("workers", [False, thorough(True)])
def test_an_environment_that_changes_the_working_folder_moves_nothing(cli, workers):
    (cli.cwd / "assets").mkdir()
    (cli.cwd / "assets" / "sprite").touch()
    flags = [*in_numpy("InAssets", f"Environment.in_workers={workers}"), *EVALUATED]
    straight, _ = twin_test(cli, flags, stops=(55,), steps=70)
    cli("fork", "stopped", "--base_dir", "fork", "--steps", 80, "--allow_imports")
    cli("export", "fork", "--out", "out", "--allow_imports")
    cli("eval", "out", "--video", "video.gif", "--episodes", 1, "--allow_imports")
    assert [path.name for path in (cli.cwd / "assets").iterdir()] == ["sprite"]
    assert (cli.cwd / "video.gif").exists() and metrics(straight, "eval")


@pytest.mark.parametrize("workers", [False, True])
def test_a_nan_in_mid_run_is_named_and_reaches_no_checkpoint(cli, workers):
    flags = (*on("Spoilt", f"Environment.in_workers={workers}"), "--base_dir", "run", "--checkpoint_every", 1)
    message = cli(*flags, expect=2).err
    assert "Spoilt-v0 (environment 0), at step 123 of training: step returned observation[1] = nan" in message
    assert latest(cli.cwd / "run").record.step == 122


def test_a_kill_loses_no_day(cli):
    flags = (*on("Days"), "--checkpoint_every", 70, "--steps", 600)
    cli(*flags, "--base_dir", "straight")
    process = cli.start(*flags, "--base_dir", "killed", env={"TOY_HANG_AT_DAY": "33"})
    process.until(lambda: len(returns(cli.cwd / "killed")) == 33).kill()
    cli(*flags, "--base_dir", "killed")
    assert_twins(cli.cwd / "straight", cli.cwd / "killed")
