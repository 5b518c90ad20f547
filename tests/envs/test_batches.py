"""A VectorEnv gives an agent the same episodes as separate environments, however it resets its copies."""

import collections
import functools

import numpy as np
import pytest
from gymnasium import wrappers

from runner import UsageError
from runner.envs.action_log import saved_steps
from runner.envs.group import EnvGroup
from runner.envs.lookup import find_family
from runner.envs.probe import NOT_REPEATABLE, SharedState, probe
from runner.envs.settings import Environment
from runner.interface.packing import as_saved, digest_of
from runner.system import nest
from tests.support.env_groups import group
from tests.support.harness import TOYS, needing, needs

MODES = ("NextStep", "SameStep", "Disabled")


@pytest.fixture(autouse=True)
def _toys(monkeypatch):
    monkeypatch.syspath_prepend(TOYS)


def comparable(index, leaf):
    return hash(leaf[index].tobytes()) if leaf.ndim > 3 else leaf[index].tolist()


def play(envs, steps):
    """For each copy, the rows that an agent observes and its episodes. Actions follow from the observation alone."""
    rows, episodes = collections.defaultdict(list), collections.defaultdict(list)

    def observe(step):
        for index, stream in enumerate(step.stream):
            rows[stream].append(nest.map_leaves(functools.partial(comparable, index), vars(step)))

    observe(waiting := envs.waiting())
    for _ in range(steps):
        assert len(waiting) and not (waiting.terminated | waiting.truncated).any()
        *_, seen = nest.leaves(waiting.observation, "").values()
        noise = np.sin(seen.reshape(len(seen), -1).sum(axis=1, dtype=float))[:, None]
        scores = np.sin(1000 * noise * np.arange(1, 1 + waiting.mask.shape[1]))
        closing, ended = envs.step(np.where(waiting.mask, scores, -2).argmax(axis=1) if scores.size else noise)
        for step in filter(None, (closing, waiting := envs.waiting())):
            observe(step)
        for copy, episode in ended.by_copy().items() if ended else ():
            episodes[copy].append(episode._replace(info={**episode.info, "episode.t": 0}))  # That is a time.
    return rows, episodes


@pytest.mark.parametrize("is_continuous", [False, True])
def test_the_three_modes_give_each_copy_the_same_rows_and_scores(is_continuous):
    groups = [
        group("batches:Lanes-v0", 3, frame_stack=2, kwargs={"mode": mode, "is_continuous": is_continuous})
        for mode in MODES
    ]
    (lagging, its_episodes), same_step, disabled = (play(envs, 40) for envs in groups)
    assert same_step == disabled and groups[1].steps == 120
    rows, episodes = same_step
    for copy in range(3):
        assert len(its_episodes[copy]) > 5 and its_episodes[copy] == episodes[copy][: len(its_episodes[copy])]
        assert lagging[copy] == rows[copy][: len(lagging[copy])]
        assert [each.length for each in episodes[copy][:2]] == [copy + 3, copy + 2]
        assert [each.info["is_success"] for each in episodes[copy][:2]] == [0, 1]
        first, *between, last = rows[copy][: copy + 4]
        assert first["first"] and last["truncated"] and last["observation"]["age"] == copy + 3
        assert episodes[copy][0].score == pytest.approx(sum(row["reward"] for row in (*between, last)))
    assert groups[0].steps == sum(not row["first"] for each in lagging.values() for row in each)


@pytest.mark.parametrize("env", ["CartPole-v1", "Taxi-v4"])
def test_gymnasiums_own_batches_give_the_same_time_steps_in_each_mode(env):
    played = [play(group("batches:Synced-v0", 4, kwargs={"env": env, "mode": mode}), 50) for mode in MODES]
    assert played[0] == played[1] == played[2]
    rows = played[0][0][0]
    assert sum(not row["first"] for row in rows) == 50 and any(row["truncated"] for row in rows)
    assert (env == "Taxi-v4") == any(not all(row["mask"]) for row in rows)


def test_copies_that_all_end_together_lose_no_step():
    envs = group("batches:Lanes-v0", 1)
    assert sum(each.length for each in play(envs, 10)[1][0]) == envs.steps == 10


NORMALIZED = (wrappers.vector.NormalizeObservation, wrappers.vector.NormalizeReward)


@pytest.mark.parametrize(
    ("env", "options", "is_replayed"),
    [
        ("CartPole-v1", {"batched": True, "frame_stack": 3}, False),
        ("CartPole-v1", {"batched": True, "wrappers": (wrappers.vector.RecordEpisodeStatistics, *NORMALIZED)}, False),
        *(("batches:Lanes-v0", {"kwargs": {"mode": mode}}, True) for mode in MODES),
        ("batches:Lanes-v0", {"kwargs": {"is_continuous": True}}, True),
        ("batches:SavedLanes-v0", {}, False),
        ("batches:Synced-v0", {"kwargs": {"env": "Taxi-v4", "mode": "NextStep"}}, True),
        pytest.param("batches:Tensors-v0", {}, True, marks=needs("torch")),
        pytest.param("envpool:CartPole-v1", {}, True, marks=needs("envpool")),
        pytest.param("envpool:Breakout-v5", {"kwargs": {"episodic_life": True}}, True, marks=needs("envpool")),
    ],
)
def test_it_is_restored_at_any_step(env, options, is_replayed, monkeypatch):
    monkeypatch.setattr("runner.envs.action_log._CHUNK_BYTES", 2)
    for steps in (9, 10, 47):
        envs = group(env, 5, **options)
        play(envs, steps)
        saved = as_saved({"envs": envs.get_state()})["envs"]
        again = EnvGroup(find_family(Environment(env, **options)), 5, 0)
        assert again.restore(saved, lambda _: None) == [] and saved_steps(saved[0]) == 5 * steps * is_replayed
        assert play(again, 30) == play(envs, 30)
        assert digest_of(again.get_state()) == digest_of(envs.get_state())


def test_a_replay_that_goes_another_way_is_noticed():
    envs = group("batches:Lanes-v0", 3)
    play(envs, 20)
    other = EnvGroup(find_family(Environment("batches:Lanes-v0", kwargs={"mode": "SameStep"})), 3, 0)
    assert other.restore(as_saved({"envs": envs.get_state()})["envs"], lambda _: None, may_differ=True) == [0]
    assert other.waiting([0]).first.tolist() == [True] * 3


def test_a_large_batch_whose_observations_alone_go_another_way_is_noticed():
    envs = group("batches:Lanes-v0", 20_000)
    for _ in range(60):
        envs.step(envs.waiting().mask.argmax(axis=1))
    saved = as_saved({"envs": envs.get_state()})["envs"]
    for shift, restarted in ((0, []), (1, [0])):
        again = EnvGroup(find_family(Environment("batches:Lanes-v0")), 20_000, 0)
        assert again.restore([saved[0] | {"seed": saved[0]["seed"] + shift}], lambda _: None) == restarted


def test_the_score_is_that_beneath_the_wrappers():
    from batches import Doubled

    plain, doubled = (play(group("batches:Lanes-v0", 2, wrappers=each), 9)[1][0][0] for each in ((), (Doubled,)))
    assert doubled.score == plain.score != 0 and doubled.shaped == 2 * plain.score


def test_wrappers_inside_a_batch_change_neither_scores_nor_an_evaluations_statistics():
    envs = group("batches:NormalizedInside-v0", 2)
    episode, statistics = play(envs, 80)[1][0][0], envs.statistics()
    assert episode.score == episode.length != episode.shaped
    evaluation = EnvGroup(find_family(Environment("batches:NormalizedInside-v0")), 2, 0, frozen=statistics)
    evaluation.start()
    play(evaluation, 5)
    assert digest_of(evaluation.statistics()) == digest_of(statistics) != digest_of({})


@needing("envpool")
def test_envpools_atari_is_scored_by_whole_games():
    envs = group("envpool:SpaceInvaders-v5", 2, kwargs={"episodic_life": True, "reward_clip": True})
    rows, episodes = play(envs, 1500)
    assert str(envs.spec.observation) == "uint8[84, 84, 4] in 4 frames"
    (game, *_), lives = episodes[0], sum(row["terminated"] for row in rows[0])
    assert 3 * len(episodes[0]) <= lives < 3 * len(episodes[0]) + 3 and game.score >= 5 * game.shaped > 0


@needing("envpool")
@pytest.mark.parametrize(("env", "kwargs"), [("Breakout-v5", {"episodic_life": True}), ("Pendulum-v1", {})])
def test_envpool_plays_as_in_a_plain_loop(env, kwargs, monkeypatch):
    at_once = play(group(f"envpool:{env}", 2, kwargs=kwargs), 500)
    monkeypatch.setattr("runner.envs.stock.resets_some_copies", lambda _: False)  # Then the pool is only stepped.
    rows, episodes = play(group(f"envpool:{env}", 2, kwargs=kwargs), 500)
    assert rows[0][:400] == at_once[0][0][:400] and episodes[0][0] == at_once[1][0][0]


def test_a_wrapper_must_change_the_last_observations_too():
    from batches import Shifted, WhollyShifted

    rows, _ = play(group("batches:Lanes-v0", 2, kwargs={"mode": "SameStep"}, wrappers=(WhollyShifted,)), 9)
    assert any(row["truncated"] for row in rows[0])
    with pytest.raises(UsageError, match="not the last ones"):
        play(group("batches:Lanes-v0", 2, kwargs={"mode": "SameStep"}, wrappers=(Shifted,)), 9)


def test_the_last_observations_may_have_their_older_name():
    played = [group("batches:Lanes-v0", 2, kwargs={"mode": "SameStep", "fault": each}) for each in (None, "old key")]
    assert play(played[0], 9) == play(played[1], 9)


def test_a_batch_that_ignores_num_envs_keeps_its_own_size():
    family = find_family(Environment("batches:Deaf-v0", count=64))
    assert EnvGroup(family, 1, 0).spec.envs == family.facts["copies"] == 7


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("batches:Lanes-v0", {"kwargs": {"fault": "nan"}}, r"environment 1.*observation.place\[0\] = nan"),
        ("batches:Lanes-v0", {"kwargs": {"fault": "rewards"}}, "one entry for each of the 3 copies"),
        ("batches:Lanes-v0", {"kwargs": {"fault": "final", "mode": "SameStep"}}, "final_obs"),
        ("batches:Lanes-v0", {"kwargs": {"mode": None}}, "autoreset_mode"),
        (
            "batches:Lanes-v0",
            {"kwargs": {"mode": "SameStep", "fault": "declaration"}},
            r"\(the batch\).*SAME_STEP does",
        ),
        ("batches:Lanes-v0", {"kwargs": {"mode": "SameStep"}, "wrappers": NORMALIZED}, "batch's autoreset mode"),
        ("batches:Ledges-v0", {"kwargs": {"mode": "SameStep", "ends_together": True, "wage": 1}}, "had just ended"),
        ("batches:Ledges-v0", {"kwargs": {"mode": "Never"}}, "had just ended.*DISABLED"),
        ("batches:Deaf-v0", {"max_episode_steps": 4}, "was given max_episode_steps=4"),
        ("batches:Spaceless-v0", {}, "without single_observation_space"),
        ("batches:Lanes-v0", {"kwargs": {"colour": 1}}, "does not take these Environment.kwargs"),
        ("batches:Lanes-v0", {"max_episode_steps": 5}, "takes no max_episode_steps"),
        ("batches:Lanes-v0", {"reseed_after_steps": 5}, "does not apply to a batch"),
        ("batches:Lanes-v0", {"wrappers": (wrappers.ClipReward,)}, "Use a VectorWrapper"),
        ("CartPole-v1", {"wrappers": NORMALIZED}, "Environment.batched = True"),
        pytest.param("envpool:CartPole-v1", {"kwargs": {"batch_size": 2}}, "asynchronous", marks=needs("envpool")),
        pytest.param("envpool:Pong-v4", {}, "Pong-v5", marks=needs("envpool")),
    ],
)
def test_a_mistake_is_named(env, options, message):
    with pytest.raises(UsageError, match=message):
        play(group(env, 3, **options), 100)


def test_a_batch_that_declares_no_mode_resets_in_the_next_step():
    declared, silent = (group("batches:Lanes-v0", 3, kwargs={"mode": mode, "poison": 0}) for mode in ("NextStep", None))
    assert play(declared, 20) == play(silent, 20)


def test_a_copy_that_stays_truncated_is_noticed_while_the_other_plays_on():
    envs = group("batches:Ledges-v0", 2, kwargs={"mode": "Never"})
    while len(envs.waiting()) == 2:
        envs.step(np.array([2, 0]))
    with pytest.raises(UsageError, match="had just ended"):
        envs.step(np.array([0]))


def probed(wrappers=(), **kwargs):
    return probe(find_family(Environment("batches:Ledges-v0", 3, kwargs=kwargs, wrappers=wrappers)), SharedState())


@pytest.mark.parametrize("ends_together", [False, True])
def test_the_probe_finds_out_whether_an_undeclared_mode_is_next_step(ends_together):
    assert probed(mode="NextStep", ends_together=ends_together).behaviour != NOT_REPEATABLE
    with pytest.raises(UsageError, match="depends on the action after a copy has ended"):
        probed(mode="SameStep", ends_together=ends_together)


@pytest.mark.parametrize("more", [{}, {"noise": 1}, {"wrappers": (wrappers.vector.RecordEpisodeStatistics,)}])
def test_the_probe_finds_out_whether_the_reset_mask_is_obeyed(more):
    assert probed(mode="Disabled", **more).behaviour != NOT_REPEATABLE
    assert probed(mode="Disabled", ignores_mask=True, ends_together=True, **more).behaviour != NOT_REPEATABLE
    with pytest.raises(UsageError, match=r"plays the same with options\["):
        probed(mode="Disabled", ignores_mask=True, **more)


def test_the_limits():
    assert len(group("CartPole-v1", 65_536 * 2, batched=True).waiting()) == 65_536 * 2
    with pytest.raises(UsageError, match="at most 65,536 for separate copies"):
        group("CartPole-v1", 65_537)
