"""The replay and its sum tree, against references that keep whole episodes in lists."""

import collections
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner import ArraySpec, DiscreteActions, EnvSpec, MultiDiscreteActions, RefusedError, TimeStep
from runner.experience.buffer import Replay
from runner.experience.samplers import SumTree
from runner.interface.packing import pack, unpack
from runner.interface.state import snapshot

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
GAMMA = 0.9


@seeded
@given(size=st.integers(1, 70), seed=st.integers(0, 1000))
def test_sum_tree_finds_what_a_running_sum_finds(size, seed):
    rng = np.random.default_rng(seed)
    tree, values = SumTree(size), np.zeros(size)
    for _ in range(5):
        leaves, new = rng.integers(size, size=20), rng.integers(4, size=20).astype(float)
        tree.set(leaves, new)
        for leaf, value in zip(leaves, new, strict=True):
            values[leaf] = value
        assert tree.total == values.sum()
        masses = np.arange(0, values.sum(), 0.5)
        assert tree.find(masses).tolist() == np.searchsorted(np.cumsum(values), masses, side="right").tolist()


def test_sum_tree_never_finds_an_empty_leaf():
    tree = SumTree(6)
    tree.set(np.array([1, 3]), np.array([0.1, 0.2]))
    assert tree.find(np.array([0, tree.total, 2 * tree.total])).tolist() == [1, 3, 3]


class Play:
    """Random episodes on several streams. Each row's observation shows its own number."""

    def __init__(self, seed, streams, frames, side):
        self.rng, self.frames, self.side = np.random.default_rng(seed), frames, side
        self.spec = EnvSpec(ArraySpec((side, side, 1), "uint8").stacked(frames), DiscreteActions(tuple("abc")), streams)
        self.open = [[] for _ in range(streams)]
        self.rows = []

    def stack(self, row):
        earlier = [each["frame"] for each in row["episode"][: row["index"] + 1]][-self.frames :]
        return np.concatenate([np.zeros_like(row["frame"])] * (self.frames - len(earlier)) + earlier, axis=-1)

    def feed(self, steps, *replays):
        for _ in range(steps):
            streams = self.rng.permutation(len(self.open))[: self.rng.integers(1, len(self.open) + 1)]
            rows = [self._next_row(stream) for stream in streams]
            fields = ("stream", "action", "reward", "mask", "first", "terminated", "truncated")
            columns = {name: np.array([row[name] for row in rows]) for name in fields}
            for replay in replays:
                replay.add(TimeStep(observation=np.array([self.stack(row) for row in rows]), **columns))

    def _next_row(self, stream):
        ending = self.rng.choice(["terminated", "truncated", "cut", "none"], p=[0.07, 0.07, 0.03, 0.83])
        if ending == "cut":  # A first row with no end before it.
            self.open[stream] = []
        episode = self.open[stream]
        frame = np.ones((self.side, self.side, 1), np.uint8)
        frame[0, :2, 0] = divmod(len(self.rows), 256)
        row = {
            "id": len(self.rows),
            "episode": episode,
            "index": len(episode),
            "frame": frame,
            "stream": stream,
            "action": self.rng.integers(3),
            "reward": np.float32(self.rng.normal(0, 2)),
            "mask": self.rng.random(3) < 0.5,
            "first": not episode,
            "terminated": bool(episode) and ending == "terminated",
            "truncated": bool(episode) and ending == "truncated",
        }
        episode.append(row)
        self.rows.append(row)
        if row["terminated"] or row["truncated"]:
            self.open[stream] = []
        return row

    def windows(self, n_step, capacity):
        """By row id, the following rows of every transition that may be sampled."""
        found = {}
        for row in self.rows[-capacity:]:
            episode, index = row["episode"], row["index"]
            window = episode[index + 1 : index + 1 + n_step]
            is_over = not any(episode is each for each in self.open)
            has_frames = episode[max(0, index - self.frames + 1)]["id"] >= len(self.rows) - capacity
            if window and has_frames and (is_over or len(window) == n_step):
                found[row["id"]] = window
        return found


def restored(replay, into):
    into.set_state(unpack(pack(snapshot(replay.get_state()))))
    return into


@seeded
@given(
    seed=st.integers(0, 1000),
    streams=st.integers(1, 3),
    frames=st.sampled_from([1, 4]),
    side=st.sampled_from([2, 24]),  # Stored plainly, and compressed.
    n_step=st.sampled_from([1, 3, 7]),
    steps=st.sampled_from([30, 200]),
    prioritized=st.booleans(),
    clip=st.sampled_from([None, 1.0]),
)
def test_transitions(seed, streams, frames, side, n_step, steps, prioritized, clip):
    play = Play(seed, streams, frames, side)
    replay = Replay(play.spec, n_step, GAMMA, clip, prioritized, capacity=70)
    play.feed(steps, replay)
    windows = play.windows(n_step, 70)

    ids, batch = replay.sample((1500,), 0, np.random.default_rng(seed))

    assert set(ids.tolist()) == set(windows)
    for row_id, place in zip(*np.unique(ids, return_index=True), strict=True):
        window = windows[row_id]
        rewards = [np.clip(row["reward"], -clip, clip) if clip else row["reward"] for row in window]
        assert batch.reward[place] == pytest.approx(sum(GAMMA**k * r for k, r in enumerate(rewards)), abs=1e-5)
        assert batch.discount[place] == pytest.approx(0 if window[-1]["terminated"] else GAMMA ** len(window))
        assert batch.action_t[place] == window[0]["action"]
        assert np.array_equal(batch.mask_tn[place], window[-1]["mask"] if window[-1]["mask"].any() else [1, 0, 0])
        assert np.array_equal(batch.observation_t[place], play.stack(play.rows[row_id]))
        assert np.array_equal(batch.observation_tn[place], play.stack(window[-1]))


@seeded
@given(seed=st.integers(0, 1000), steps=st.integers(0, 150), capacity=st.integers(64, 67))
def test_a_restored_replay_goes_on_like_the_original(seed, steps, capacity):
    play = Play(seed, streams=2, frames=4, side=24)
    original, copy = (Replay(play.spec, 3, GAMMA, None, True, capacity=capacity) for _ in range(2))
    play.feed(steps, original)
    restored(original, into=copy)
    assert pack(original.get_state()).digest() == pack(copy.get_state()).digest()
    for _ in range(3):
        play.feed(25, original, copy)
        samples = [replay.sample((2, 8), 0, np.random.default_rng(seed)) for replay in (original, copy)]
        assert pack({"sample": samples[0]}).digest() == pack({"sample": samples[1]}).digest()
        errors = play.rng.random((2, 8)) * 3
        for replay in (original, copy):
            replay.update_priorities(samples[0][0], errors)
    assert pack(original.get_state()).digest() == pack(copy.get_state()).digest()


def test_imported_priorities_are_held_as_a_save_holds_them(clean_gin):
    clean_gin.parse_config("Priorities.alpha = 0.6")
    play = Play(0, streams=1, frames=1, side=2)
    original, copy = (Replay(play.spec, prioritized=True, capacity=70) for _ in range(2))
    play.feed(20, original)
    original.load_errors(play.rng.random(20), highest=3.0)
    play.feed(20, original)
    restored(original, into=copy)
    assert np.array_equal(original._sampler._tree._nodes, copy._sampler._tree._nodes)


def test_each_choice_without_a_legal_option_gets_its_first():
    actions = MultiDiscreteActions(counts=(2, 3), start=(0, 0), env_shape=(2,))
    replay = Replay(EnvSpec(ArraySpec((1,), "float32"), actions), capacity=10)
    for is_last in (False, True):
        row = (0, [0, 0], 1.0, [0.0], [False, True, *[not is_last] * 3], not is_last, False, is_last)
        replay.add(TimeStep(*(np.array([each]) for each in row)))
    assert replay.sample(1, 0, np.random.default_rng(0))[1].mask_tn.tolist() == [[0, 1, 1, 0, 0]]


def test_a_large_column_is_cast_to_its_spec():
    play = Play(0, streams=1, frames=1, side=2)
    own = Replay(play.spec, capacity=100, fields={"map": ArraySpec((512,), "uint8")})
    play.feed(30, types.SimpleNamespace(add=lambda step: own.add(step, map=np.full((len(step), 512), 7))))
    assert (own.sample((5,), 0, np.random.default_rng(0))[1].fields_t["map"] == 7).all()


def test_an_agents_own_column():
    play = Play(0, streams=1, frames=1, side=2)
    plain = Replay(play.spec, 1, GAMMA, None, False, capacity=100)
    own = Replay(play.spec, 1, GAMMA, None, False, capacity=100, fields={"gain": ArraySpec((), "float32")})
    play.feed(30, plain, types.SimpleNamespace(add=lambda step: own.add(step, gain=step.reward)))

    ids, batch = own.sample((50,), 0, np.random.default_rng(0))

    assert batch.fields_t["gain"].tolist() == [play.rows[row_id]["reward"] for row_id in ids]
    assert batch.fields_next["gain"].tolist() == batch.reward.tolist()
    with pytest.raises(RefusedError, match=r"no column field\.gain"):
        restored(plain, into=own)


@pytest.mark.parametrize("capacity", [30, 1000])
def test_a_changed_capacity_takes_effect(capacity):
    play = Play(0, streams=1, frames=4, side=24)
    old = Replay(play.spec, 3, GAMMA, None, True, capacity=200)
    play.feed(290, old)
    new = restored(old, into=Replay(play.spec, 3, GAMMA, None, True, capacity=capacity))
    play.feed(20, new)
    ids, batch = new.sample((4000,), 0, np.random.default_rng(0))
    assert set(ids.tolist()) == set(play.windows(3, min(capacity, 220)))
    assert all(np.array_equal(seen, play.stack(play.rows[i])) for i, seen in zip(ids, batch.observation_t, strict=True))


def test_priorities_set_frequencies_and_weights(clean_gin):
    clean_gin.parse_config("Priorities.alpha = 0.5\nPriorities.beta_start = 0.4\nPriorities.beta_steps = 100")
    play = Play(1, streams=1, frames=1, side=2)
    replay = Replay(play.spec, 1, GAMMA, None, True, capacity=100)
    play.feed(12, replay)
    errors = {row_id: 1.0 + row_id**2 for row_id in play.windows(1, 100)}
    replay.update_priorities(np.array(list(errors)), np.array(list(errors.values())))
    play.feed(4, replay)
    # Rows enter with the highest priority so far, which was 1 until the report.
    entered = {row_id: 1.0 if row_id < 12 else max(errors.values()) for row_id in play.windows(1, 100)}
    priorities = {row_id: error**0.5 for row_id, error in (entered | errors).items()}

    ids, batch = replay.sample((500, 64), 50, np.random.default_rng(0))

    counts = collections.Counter(ids.ravel().tolist())
    for row_id, priority in priorities.items():
        assert counts[row_id] / ids.size == pytest.approx(priority / sum(priorities.values()), abs=0.004)
    weights = np.vectorize(priorities.get)(ids) ** -0.7
    np.testing.assert_allclose(batch.weight, weights / weights.max(axis=1, keepdims=True), rtol=1e-5)


def test_uniform_draws_favour_no_row():
    play = Play(1, streams=2, frames=4, side=2)
    replay = Replay(play.spec, 3, GAMMA, None, False, capacity=50)
    play.feed(100, replay)
    windows = play.windows(3, 50)

    ids, batch = replay.sample((2000, 32), 0, np.random.default_rng(0))

    counts = collections.Counter(ids.ravel().tolist())
    assert counts == pytest.approx(dict.fromkeys(windows, ids.size / len(windows)), rel=0.1)
    assert (batch.weight == 1).all()
