"""`eval --video`."""

import contextlib

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

from runner.commands.eval import charts
from runner.commands.eval.charts import with_action_names
from runner.commands.eval.video import Recorder
from runner.config.reading import read_config
from runner.envs.lookup import find_family
from runner.envs.settings import Environment
from runner.envs.simulator import Screen, SimulatorOptions
from runner.envs.streams import Episode
from runner.envs.workers import InWorkers
from runner.interface.specs import ArraySpec, ContinuousActions, DiscreteActions, EnvSpec
from runner.training.evaluation import Moment
from tests.support.env_groups import group
from tests.support.harness import TOYS, bind, latest

NO_DISPLAY_OR_FFMPEG = {"DISPLAY": "", "WAYLAND_DISPLAY": "", "PATH": ""}


def frames_of(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    width, height = next(reader)["size"]
    return np.array([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader])


def where(frame, colour):
    return np.abs(frame.astype(int) - colour).max(axis=-1) < 24


def test_c51_on_space_invaders_from_any_file_of_its_checkpoint(cli):
    small = bind("Torso.convolutions = ((4, 8, 8),)", "QNetwork.hidden = (8,)", "Environment.max_episode_steps = 20")
    cli("--gin", "configs/c51.gin", "--env", "SpaceInvaders", "--base_dir", "run", "--steps", 5, *small)
    path = latest(cli.cwd / "run").path / "state.safetensors"
    result = cli("eval", path, "--episodes", 1, "--video", "new/c51.mp4", "--json", env=NO_DISPLAY_OR_FFMPEG).json

    assert [path.name for path in (cli.cwd / "new").iterdir()] == ["c51.mp4"]
    frames = frames_of(cli.cwd / "new" / "c51.mp4")
    assert len(frames) == result["lengths"][0] + 15  # And the last frame is held for a second.
    game, chart = frames[10, 56:476, 20:340], frames[10, 78:380, 450:770]
    assert where(game, (80, 89, 22)).mean() > 0.05, "The ground is green on the real screen."
    # Untrained, each of the six distributions is nearly flat, and so fills most of its row.
    assert where(chart, charts.BLUE).sum() / where(chart, charts.CHOSEN).sum() == pytest.approx(5, rel=0.3)


def test_the_colour_screen_is_the_game_that_the_agent_sees(clean_gin):
    clean_gin.parse_config("Atari.noop_max = 30\nAtari.fire_on_reset = True")
    rng = np.random.default_rng(0)
    with contextlib.closing(
        find_family(Environment("Breakout", max_episode_steps=60)).make(SimulatorOptions())
    ) as game:
        assert game.screen() is None
        row, episodes = game.start(3), 0
        while episodes < 3:
            picture = Image.fromarray(game.screen().picture)
            assert picture.size == (160, 210)
            shrunk = np.array(picture.convert("L").resize((84, 84), Image.Resampling.BOX), int)
            paddle = (slice(76, 77), slice(5, 79))
            seen, drawn = row.observation[..., 0][paddle] > 60, shrunk[paddle] > 60
            assert seen.any() and (seen != drawn).sum() <= 2
            game.send(rng.integers(4, size=(), dtype=np.int32))
            outcome = game.receive()
            row, episodes = game.reset() if outcome.over else outcome.rows[-1], episodes + outcome.over


@pytest.mark.thorough
def test_a_gif_changes_no_score(cli, run):
    flags = ("eval", "run", "--allow_imports", "--episodes", 2, "--json")
    filmed = cli(*flags, "--video", "toy.gif", env=NO_DISPLAY_OR_FFMPEG).json
    assert filmed["returns"] == cli(*flags).json["returns"]
    with Image.open(cli.cwd / "toy.gif") as gif:
        assert gif.n_frames >= filmed["lengths"][0]
        assert where(np.array(gif.convert("RGB")), (255, 255, 255)).mean() > 0.3, "CartPole's sky is white."


def test_the_classic_tasks_actions_get_names_and_others_keep_theirs():
    cartpole = group("CartPole-v1").spec
    assert with_action_names(cartpole, "CartPole-v1").actions.meanings == ("LEFT", "RIGHT")
    assert with_action_names(cartpole, "Mine-v0") == with_action_names(cartpole, "Acrobot-v1") == cartpole


def test_a_worker_passes_its_screen_on():
    config = read_config((), ["Environment.id = 'Hanabi-Small'"])
    family = find_family(Environment("Hanabi-Small"))
    with (
        contextlib.closing(InWorkers(family, config, 60, ".", held_out=False).make(SimulatorOptions())) as far,
        contextlib.closing(family.make(SimulatorOptions())) as near,
    ):
        far.start(1), near.start(1)
        assert far.screen() == near.screen() and "Fireworks" in far.screen().picture


@pytest.mark.thorough
def test_a_recurrent_continuous_policy_with_no_diagnostics_and_no_screen(cli):
    cli("--gin", TOYS / "walker.gin", "--env", "toy_envs:Echo-v0", "--base_dir", "run", "--steps", 0)
    short = bind("Evaluation.max_episode_steps = 4")
    result = cli("eval", "run", "--allow_imports", "--episodes", 6, "--video", "echo.mp4", "--json", *short)
    assert result.json["returns"] == [0 + 1 + 2 + 3] * 6  # It counts each episode's steps, and is paid its count.
    assert "shows the observation" in result.err and result.json["cut_episodes"] == 6
    assert len(frames_of(cli.cwd / "echo.mp4")) == 4 + 5


MANY = DiscreteActions(tuple(f"Reveal player +{index} the colour red" for index in range(48)))
BITS, IMAGE = ArraySpec((658,), "int8"), ArraySpec((9, 7, 12), "uint8", frames=4)
STRANGE = {
    "a": np.array(np.nan),
    "b": np.ones((2, 3, 4), bool),
    "c": np.zeros(0),
    "d": np.full(5, np.inf),
    "e": np.ones(2),
}
CASES = {
    "cards": (BITS, MANY, None, 47, {"q_values": -np.arange(48.0)}),
    "text": (
        BITS,
        MANY,
        Screen("Lives: 3\n\x1b[41mR1\x1b[0m Y2 <b>", 2),
        47,
        {"action_probabilities": np.full(48, 0.2)},
    ),
    "strange": ({"eye": IMAGE}, DiscreteActions(("0", "1", "2")), None, 1, STRANGE),
    "open bounds": (
        ArraySpec((3,), "float32"),
        ContinuousActions((-1.0, -np.inf), (1.0, np.inf)),
        Screen(np.zeros((31, 333, 3), np.uint8), 500),
        [3.0, -7.0],
        {"action_mean": np.zeros(2), "action_std": np.ones(2), "value": np.array(1e9)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_whatever_a_policy_reports_the_chosen_action_shows(tmp_path, case):
    observation, actions, screen, action, diagnostics = CASES[case]
    spec = EnvSpec(observation, actions, seats=2)
    seen = (
        {"eye": np.ones(IMAGE.shape, "uint8")} if case == "strange" else np.ones(observation.shape, observation.dtype)
    )
    mask = np.arange(spec.mask.shape[0]) % 3 > 0
    with contextlib.closing(Recorder(tmp_path / "a.mp4", spec, "title", "subtitle")) as recorder:
        recorder.add(Moment(screen, seen, mask, 1, diagnostics, np.array(action), Episode(0.5, 0)))
        assert not (tmp_path / "a.mp4").exists()
        recorder.finish(Episode(1.0, 1))
    assert where(frames_of(tmp_path / "a.mp4")[0, :, -500:], charts.CHOSEN).sum() > 50
