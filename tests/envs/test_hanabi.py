import re
import sys
from collections import defaultdict

import numpy as np
import pytest

from runner import UsageError
from runner.envs.lookup import find_family
from runner.envs.settings import Environment
from runner.experience.buffer import Replay
from runner.system.errors import RunnerError
from tests.support.env_groups import group
from tests.support.harness import bind, latest, metrics, twin_test

FIREWORKS = re.compile(r"Fireworks: (.*)")


def table(envs, index=0):
    """The engine's own account of the game, all cards shown."""
    return str(envs.simulators[index]._state)


def cheat(envs, rng, index=0):
    """Mostly plays a card that fits, if there is one, so that games have rewards and end in both ways."""
    text, waiting = table(envs, index), envs.waiting([index])
    heights = {pile[0]: int(pile[1]) for pile in FIREWORKS.search(text)[1].split()}
    hand = re.findall(r"^(\w)(\d) \|\|", text.partition("Cur player\n")[2].partition("-----")[0], re.MULTILINE)
    meanings = envs.spec.actions.meanings
    fits = [
        meanings.index(f"PLAY_{slot}") for slot, (colour, rank) in enumerate(hand) if int(rank) == heights[colour] + 1
    ]
    legal = np.flatnonzero(waiting.mask[0])
    safe = [action for action in legal if not meanings[action].startswith("PLAY")]
    return rng.choice(legal if rng.random() < 0.15 else fits or safe)


def play_and_record(envs, steps, observe):
    """Returns each game as its moves: the stream, the action, what it saw, and what the move scored."""
    rng = np.random.default_rng(0)
    open_games = [[] for _ in envs.simulators]
    games = list(open_games)
    observe(envs.waiting())
    for _ in range(steps):
        waiting, before = envs.waiting(), [envs.episode(index).score for index in range(envs.spec.envs)]
        actions = [cheat(envs, rng, index) for index in range(envs.spec.envs)]
        closing, episodes = envs.step(np.array(actions))
        for step in filter(None, (closing, envs.waiting())):
            observe(step)
        episodes = episodes.by_copy() if episodes else {}
        for index in range(envs.spec.envs):
            gain = episodes.get(index, envs.episode(index)).score - before[index]
            open_games[index].append((waiting.stream[index], actions[index], waiting.observation[index], gain))
            if index in episodes:
                open_games[index] = []
                games.append(open_games[index])
    return [game for game in games if not any(game is each for each in open_games)]


@pytest.mark.parametrize(
    ("spelling", "name", "bits", "actions", "seats"),
    [
        ("Hanabi-Full", "Hanabi-Full", 658, 20, 2),
        ("hanabi-full-cardknowledge-2p", "Hanabi-Full", 658, 20, 2),
        ("Hanabi-Full-3p", "Hanabi-Full-3p", 956, 30, 3),
        ("Hanabi-4p", "Hanabi-Full-4p", 1041, 38, 4),
        ("Hanabi-Full-5p", "Hanabi-Full-5p", 1280, 48, 5),
        ("Hanabi-Full-Minimal", "Hanabi-Full-Minimal", 308, 20, 2),
        ("Hanabi-Small", "Hanabi-Small", 171, 11, 2),
        ("Hanabi-Very-Small", "Hanabi-Very-Small", 106, 10, 2),
    ],
)
def test_ids_give_the_games_of_the_learning_environment(spelling, name, bits, actions, seats):
    spec = group(spelling).spec
    assert (spec.observation.shape, spec.actions.count, spec.seats) == ((bits,), actions, seats)
    assert len(set(spec.actions.meanings)) == actions
    assert find_family(Environment(spelling)).facts["id"] == name


@pytest.mark.parametrize(
    ("env_id", "options", "expected"),
    [
        ("Hanabi-Smal", {}, "Did you mean Hanabi-Small"),
        ("Hanbi-Full", {}, "Did you mean Hanabi-Full"),
        ("Hanabi-Full-6p", {}, "2 to 5 players"),
        ("Hanabi-Full", {"kwargs": {"players": 3}}, "Hanabi-Full-3p"),
        ("Hanabi-Full", {"max_episode_steps": 10}, "does not apply"),
    ],
)
def test_bad_settings_name_the_way_out(env_id, options, expected):
    with pytest.raises(UsageError, match=expected):
        group(env_id, **options)


def test_a_missing_engine_is_answered_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspiel", None)
    with pytest.raises(UsageError, match=re.escape("-m pip install 'open-spiel>=1.6'")):
        group("Hanabi-Small")


def test_an_illegal_move_ends_the_run_and_is_named():
    envs = group("Hanabi-Small")
    # With all hint tokens left, nothing may be discarded.
    assert envs.spec.actions.meanings[0] == "DISCARD_0" and not envs.waiting().mask[0, 0]
    with pytest.raises(RunnerError, match="DISCARD_0, which is illegal"):
        envs.step(np.array([0]))


def test_the_screen_shows_the_hands_and_what_was_hinted():
    envs = group("Hanabi-Full-3p")
    hands = re.findall(r"^(\w\d) \|\|", table(envs), re.MULTILINE)
    rank = hands[5][1]
    envs.step(np.array([envs.spec.actions.meanings.index(f"HINT_+1_{rank}")]))
    lines = [line.strip() for line in envs.simulators[0].screen().picture.splitlines()]
    told = lines[lines.index(f"> Player 2:  {' '.join(hands[5:10])}") + 1]
    assert told.split()[1:] == [f"?{rank}" if card[1] == rank else "??" for card in hands[5:10]]
    assert "Info tokens: 7" in lines


@pytest.mark.parametrize("env_id", ["Hanabi-Full", "Hanabi-Small-3p", "Hanabi-Full-4p", "Hanabi-Very-Small-5p"])
def test_each_player_is_credited_with_the_rewards_between_its_turns(env_id):
    envs = group(env_id, count=2, reseed_after_steps=50)
    told = defaultdict(list)

    def observe(step):
        assert len(set(step.stream)) == len(step) and not step.truncated.any()
        assert not step.reward[step.first].any() and not (step.first & step.terminated).any()
        assert np.array_equal(step.mask.any(axis=1), ~step.terminated)
        for row in np.flatnonzero(~step.first):
            told[step.stream[row]].append((step.action[row], step.reward[row], step.terminated[row]))

    games = play_and_record(envs, 400, observe)
    seats, due = envs.spec.seats, defaultdict(list)
    for game in games:
        gains = [gain for *_, gain in game]
        for turn, (stream, action, *_) in enumerate(game):
            assert stream % seats == turn % seats
            due[stream].append((action, sum(gains[turn : turn + seats]), turn + seats >= len(game)))
    assert len(due) == envs.spec.streams
    for stream, rows in due.items():
        assert told[stream][: len(rows)] == rows
    # Both ends occurred: the last life lost, which takes the score back, and a game that kept its score.
    assert any(game[-1][-1] < 0 for game in games) and any(sum(move[-1] for move in game) > 0 for game in games)
    assert all(sum(move[-1] for move in game) == 0 for game in games if game[-1][-1] < 0)


def test_the_replay_follows_one_seat_through_its_frames_and_its_steps():
    envs = group("Hanabi-Full-3p", count=2, frame_stack=2)
    replay = Replay(envs.spec, n_step=2, gamma=0.5, reward_clip=None, prioritized=True, capacity=300)
    games = play_and_record(envs, 400, replay.add)
    due = {}
    for game in games:
        gains = [gain for *_, gain in game]
        for turn, (_, action, seen, _) in enumerate(game):
            reward = sum(gains[turn : turn + 3]) + 0.5 * sum(gains[turn + 3 : turn + 6])
            later = game[turn + 6][2].tobytes() if turn + 6 < len(game) else None
            due[seen.tobytes()] = (action, reward, 0.25 * bool(later), later)

    _, batch = replay.sample((1000,), 0, np.random.default_rng(0))
    found = [row for row in range(1000) if batch.observation_t[row].tobytes() in due]
    assert len(found) > 500 and {0, 0.25} == set(batch.discount[found])
    for row in found:
        later = batch.observation_tn[row].tobytes() if batch.discount[row] else None
        sampled = (batch.action_t[row], batch.reward[row], batch.discount[row], later)
        assert sampled == due[batch.observation_t[row].tobytes()]
    assert batch.mask_tn.any(axis=1).all() and not batch.mask_tn[batch.discount == 0, 1:].any()


@pytest.mark.thorough
def test_rainbow_resumes_in_mid_game_and_plays_only_legal_moves(cli):
    """An illegal move, in exploring or in greedy play, would end these runs with status 1."""
    small = bind(
        "QNetwork.hidden = (16,)",
        "Environment.count = 2",
        "Environment.reseed_after_steps = 40",
        "Replay.capacity = 200",
        "Rainbow.warmup_steps = 60",
        "Rainbow.epsilon_decay_steps = 100",
        "Run.log_every = 100",
    )
    flags = ["--gin", "configs/hanabi/rainbow.gin", "--env", "Hanabi-Full-3p", *small]
    _, stopped = twin_test(cli, flags, stops=(222,), steps=400)
    games = [(line["step"] - 2 * line["length"], line["step"]) for line in metrics(stopped, "episode")]
    assert any(start < 222 - 2 * 3 and end > 222 for start, end in games), "No game was cut after every seat had moved."
    assert metrics(stopped, "train")[-1]["loss"] > 0
    record = latest(stopped).record
    assert "packages.open-spiel" in record.fingerprint and "new_episodes_in_envs" not in record.history[-1]
