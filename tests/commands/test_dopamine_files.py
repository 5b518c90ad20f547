"""The readers of Dopamine's files, in process."""

import gzip
import os
import pickle
import sys
import tracemalloc

import numpy as np
import pytest

from runner.commands.dopamine import files
from runner.commands.dopamine.files import SavedReplay
from runner.commands.dopamine.network import read_weights
from runner.config.reading import read_config
from runner.interface.specs import ArraySpec, DiscreteActions, EnvSpec
from runner.storage.finding import locate
from runner.system.errors import DamageError, RefusedError, UsageError
from tests.support import dopamine_files as dopamine

ACTIONS = DiscreteActions(("0", "1", "2"))
TWO_FRAMES = EnvSpec(ArraySpec((1, 1, 1), "uint8").stacked(2), ACTIONS)


@pytest.fixture
def iteration(tmp_path):
    return files.Iteration(tmp_path, 0)


def frame_rows(*episodes):
    """Each frame is one pixel, whose value also gives the row's action and reward."""
    rows = []
    for episode in episodes:
        rows.append((np.uint8([[0]]), 0, 0, False))
        rows += [(np.uint8([[pixel]]), pixel % 3, pixel / 2, pixel == episode[-1]) for pixel in episode]
    return rows


def told(iteration, spec=TWO_FRAMES):
    return [
        (
            "first" if step.first else "end" if step.terminated else "",
            *step.action,
            *step.reward,
            *step.observation.flat,
        )
        for _, step in SavedReplay(iteration, spec).time_steps()
    ]


def test_any_path_into_the_folder_finds_its_iteration(tmp_path):
    names = ["checkpoints/checkpoint", "logs/log_9", "events.out.tfevents.15"]
    for number in (9, 10, 11):
        names += [f"checkpoints/{name}" for name in (f"tf_ckpt-{number}.index", f"ckpt.{number}")]
    names += [f"checkpoints/sentinel_checkpoint_complete.{number}" for number in (8, 9, 10)]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    ninth = ["ckpt.9", "tf_ckpt-9", "tf_ckpt-9.data-00000-of-00001", "$store$_action_ckpt.9.gz", "../logs/log_9"]
    newest_complete = ["", "..", "checkpoint", "../logs", "../events.out.tfevents.15"]
    for number, paths in ((9, ninth), (10, newest_complete), (11, ["tf_ckpt-11.index"])):
        for path in paths:
            found = files.find(tmp_path / "checkpoints" / path)
            assert (found.folder.resolve(), found.number) == (tmp_path / "checkpoints", number), path

    for path in ("", "checkpoints/ckpt.9", "checkpoints/tf_ckpt-9"):  # As given to eval.
        with pytest.raises(UsageError, match="python -m runner import"):
            locate(tmp_path / path)
    with pytest.raises(UsageError, match=r"no weights of iteration 8\. It has those of: 9, 10, 11"):
        files.find(tmp_path / "checkpoints" / "sentinel_checkpoint_complete.8")
    with pytest.raises(UsageError, match="There is no"):
        files.find(tmp_path / "elsewhere" / "ckpt.9")
    (tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match="holds no TensorFlow checkpoint"):
        files.find(tmp_path / "empty")


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_every_age_give_arrays_and_plain_values(tmp_path, protocol):
    array = np.asfortranarray(np.linspace(-1, 1, 6).reshape(2, 3))
    value = {"array": array, "big": array.astype(">f4"), "scalar": np.int64(7), "set": {1, 2}, "list": [0.5, None, "é"]}
    (tmp_path / "ckpt.0").write_bytes(dopamine.dumps(value, protocol))
    np.testing.assert_equal(files.load_pickle(tmp_path / "ckpt.0"), value)


def test_a_pickle_that_names_a_function_or_holds_objects_is_refused_unrun(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for value, named in ((Call(), r"names '\w+\.mkdir'"), (np.array([None]), "array of the type 'O8'")):
        (tmp_path / "ckpt.0").write_bytes(pickle.dumps({"logs": value}))
        with pytest.raises(RefusedError, match=named):
            files.load_pickle(tmp_path / "ckpt.0")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_cut_anywhere_is_damage(tmp_path):
    for protocol in (0, 3):
        data = dopamine.dumps({"state": np.ones(2), "training_steps": 5}, protocol)
        for length in range(len(data)):
            (tmp_path / "ckpt.0").write_bytes(data[:length])
            with pytest.raises(DamageError, match=r"ckpt\.0"):
                files.load_pickle(tmp_path / "ckpt.0")


def test_rows_move_up_by_one_and_padding_and_garbage_are_left_out(iteration):
    dopamine.write_replay(iteration.folder, 0, frame_rows([4, 5], [7]), capacity=9)
    assert told(iteration) == [
        ("first", 0, 0, 0, 4),
        ("", 1, 2, 4, 5),
        ("end", 2, 2.5, 4, 5),
        ("first", 0, 0, 0, 7),
        ("end", 1, 3.5, 0, 7),
    ]


def test_a_wrapped_ring_is_told_from_its_oldest_whole_episode(iteration, tmp_path_factory):
    whole = files.Iteration(tmp_path_factory.mktemp("whole"), 0)
    dopamine.write_replay(whole.folder, 0, frame_rows([4, 5], [7, 8, 9]), capacity=7)
    dopamine.write_replay(iteration.folder, 0, frame_rows([1, 2, 3], [4, 5], [7, 8, 9]), capacity=9)
    assert told(iteration) == told(whole) and len(told(whole)) == 7


def test_an_end_that_is_not_terminal_is_a_truncation(iteration):
    rows = frame_rows([4, 5], [7])
    rows[2] = (*rows[2][:3], False)
    dopamine.write_replay(iteration.folder, 0, rows, capacity=9)
    dopamine.write_packed(iteration.folder, 0, "episode_end_indices", {2, 4})
    assert told(iteration)[1:3] == [("", 1, 2, 4, 5), ("first", 0, 0, 0, 7)]


def test_the_hanabi_forks_rows_bring_their_masks_and_histories(iteration):
    rows = [(np.uint8([0, 0, 1, 0]), 2, 1, 0, [0, -np.inf, 0]), (np.uint8([1, 0, 1, 1]), 1, -1, 1, [-np.inf, 0, 0])]
    dopamine.write_replay(iteration.folder, 0, rows, 4, dopamine.HANABI_COLUMNS)
    spec = EnvSpec(ArraySpec((2,), "int8").stacked(2), ACTIONS, seats=2)
    assert told(iteration, spec) == [("first", 0, 0, 0, 0, 1, 0), ("", 2, 1, 1, 0, 1, 1), ("end", 1, -1, 1, 0, 1, 1)]
    masks = [step.mask[0].tolist() for _, step in SavedReplay(iteration, spec).time_steps()]
    assert masks[:2] == [[True, False, True], [False, True, True]]


def test_the_frames_are_never_all_in_memory(iteration):
    rows, side = 400, 400
    dopamine.write_replay(iteration.folder, 0, [(np.zeros((side, side), np.uint8), 0, 0, 0)] * (rows + 50), rows)
    tracemalloc.start()
    try:
        steps = SavedReplay(iteration, EnvSpec(ArraySpec((side, side, 1), "uint8"), ACTIONS)).time_steps()
        assert sum(1 for _ in steps) == rows
        assert tracemalloc.get_traced_memory()[1] < rows * side * side / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "spoil", "why"),
    [
        ("$store$_observation", lambda data: data[:-9], "cut short"),
        ("$store$_observation", lambda data: gzip.compress(gzip.decompress(data)[:-6]), "cut short"),
        ("$store$_reward", lambda data: data[:-8] + bytes(4) + data[-4:], "CRC"),
        ("$store$_action", lambda data: gzip.compress(gzip.decompress(data).replace(b"\2\0\0", b"\3\0\0")), "action 3"),
        ("$store$_terminal", lambda data: gzip.compress(gzip.decompress(data).replace(b"(9,)", b"(8,)")), "8 rows"),
        ("add_count", lambda data: b"", "damaged"),
        ("add_count", None, "No such file"),
    ],
)
def test_a_damaged_replay_file_is_named(iteration, name, spoil, why):
    dopamine.write_replay(iteration.folder, 0, frame_rows([4, 5], [7]), capacity=9)
    path = iteration.replay_file(name)
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.raises(DamageError, match=why) as raised:
        told(iteration)
    assert path.name in raised.value.message and "--weights_only" in raised.value.message


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
@pytest.mark.parametrize("spoil", [lambda data: data[:-20], lambda data: data[:9] + b"?" + data[10:], None])
def test_damaged_variables_are_named(iteration, suffix, spoil):
    dopamine.write_variables(iteration.folder, 0, dopamine.network((4, 2)))
    path = iteration.folder / f"tf_ckpt-0{suffix}"
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.raises(DamageError, match=r"tf_ckpt-0: its \.index or \.data file"):
        read_weights(iteration.variables)


def test_other_networks_and_diverged_ones_are_refused(iteration):
    quantile = dopamine.network((64, 7744, 3, 2), [(8, 8, 4, 64)])
    branched = dopamine.network((8, 5, 2)) | {"fully_connected": dopamine.network((64, 8))["fully_connected"]}
    diverged = {"fully_connected": (np.float32([[np.nan]]), np.float32([0]))}
    renamed = {"Dense": branched["fully_connected"]}
    for layers, why in ((quantile, "implicit quantile"), (branched, "form no chain"), (renamed, "Online/Dense")):
        dopamine.write_variables(iteration.folder, 0, layers)
        with pytest.raises(RefusedError, match=why):
            read_weights(iteration.variables)
    dopamine.write_variables(iteration.folder, 0, diverged)
    with pytest.raises(DamageError, match="not finite"):
        read_weights(iteration.variables)


@pytest.mark.parametrize(
    "text",
    [
        "import dopamine.agents.dqn.dqn_agent\nDQNAgent.gamma = 0.99",
        "RainbowAgent.stack_size = %gym_lib.CARTPOLE_STACK_SIZE\ncreate_gym_environment.version = 'v0'",
        "import rainbow_agent\nAGENT_CLASS = @DQNAgent\ncreate_agent.agent_type = 'Rainbow'",
    ],
)
def test_a_dopamine_gin_file_is_pointed_to_the_manual_and_not_to_a_guess(tmp_path, text):
    (tmp_path / "theirs.gin").write_text(text)
    with pytest.raises(UsageError, match="config of Dopamine") as raised:
        read_config([str(tmp_path / "theirs.gin")])
    assert "docs/dopamine.md" in raised.value.message and "configs/" not in raised.value.message


def test_dopamines_names_are_refused_in_bindings_unless_a_users_module_may_define_them():
    with pytest.raises(UsageError, match=r"RainbowAgent\.vmax is a parameter of Dopamine"):
        read_config(["configs/c51.gin"], ["RainbowAgent.vmax = 100."])
    mine = read_config((), ["import dqn_agent", "Run.agent = @DQNAgent", "DQNAgent.gamma = 0.9"])
    assert mine.bindings["DQNAgent.gamma"].value == 0.9


def test_a_users_package_named_agents_may_define_them_too(tmp_path, monkeypatch):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "agents", raising=False)
    mine = read_config((), ["import agents", "Run.agent = @DQNAgent", "DQNAgent.gamma = 0.9"])
    assert mine.bindings["DQNAgent.gamma"].value == 0.9
