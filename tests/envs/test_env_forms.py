"""Images, actions and wrappers in the forms that environments ordinarily have."""

import json
import re
import shutil

import gin
import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import runner
from agents.acktr.distributions import Factored, Softmax
from agents.dqn.network import QNetwork
from agents.networks.torso import Torso
from runner import ArraySpec, UsageError
from runner.envs.forms import readings
from tests.support import faults
from tests.support.env_groups import group
from tests.support.harness import PROJECT, bind, latest, metrics, rewound_twin_test, thorough
from tests.support.small_runs import RANDOM, on

pytestmark = pytest.mark.usefixtures("own_envs", "clean_gin")
SMALL_ACKTR = ("--gin", "configs/classic/acktr.gin", *bind("ActorCritic.hidden=(8,)", "Evaluation.every=None"))


def showing(space, **options):
    return group("Spaces-v0", kwargs={"observation_space": space}, **options)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "axes", "image"),
    [
        ((84, 84, 3), np.float32, {}, (0, 1, 2), (84, 84, 3)),
        ((10, 10, 4), bool, {}, (0, 1, 2), (10, 10, 4)),
        ((7, 7, 20), np.uint8, {}, (0, 1, 2), (7, 7, 20)),
        ((5, 8, 26), np.float32, {}, (0, 1, 2), (5, 8, 26)),
        ((4, 84, 84), np.uint8, {}, (1, 2, 0), (84, 84, 4)),
        ((3, 60, 80), np.float64, {}, (1, 2, 0), (60, 80, 3)),
        ((17, 8, 8), bool, {}, (1, 2, 0), (8, 8, 17)),
        ((4, 20, 30, 3), np.uint8, {}, (1, 2, 0, 3), (20, 30, 12)),
        ((4, 3, 20, 30), np.uint8, {}, (2, 3, 0, 1), (20, 30, 12)),
        ((40, 50), np.float32, {}, (0, 1), (40, 50, 1)),
        ((5, 8, 26), np.float32, {"channels_first": True}, (1, 2, 0), (8, 26, 5)),
        ((4, 84, 84), np.uint8, {"channels_first": False}, (0, 1, 2), (4, 84, 84)),
    ],
)
def test_how_images_are_read(shape, dtype, options, axes, image):
    space = spaces.Box(0, 255 if dtype == np.uint8 else 1, shape, dtype)
    envs = showing(space, **options)
    space.seed(envs.get_state()[0]["seed"])
    expected = space.sample().transpose(axes).astype(envs.spec.observation.dtype)
    assert envs.spec.observation.image_shape == image
    assert np.array_equal(envs.waiting().observation[0].ravel(), expected.ravel())
    (said,) = readings(envs.spec)
    assert f"{np.dtype(dtype)}{list(shape)}" in said and "{} high and {} wide with {} channel".format(*image) in said


def torso(spec, *convolutions):
    return Torso(spec, np.random.default_rng(0), *[convolutions] * bool(convolutions))


def test_floats_are_convolved_as_they_are_and_pixels_are_scaled():
    pixels = np.random.default_rng(0).integers(256, size=(2, 40, 36, 3), dtype=np.uint8)
    of_pixels, of_floats = (torso(ArraySpec((40, 36, 3), dtype)) for dtype in ("uint8", "float32"))
    assert of_floats.describe() == "The observation is convolved."
    np.testing.assert_allclose(of_floats(tf.constant(pixels / 255, tf.float32)), of_pixels(pixels), atol=1e-5)


def test_stacked_grey_frames_become_channels():
    frames = np.random.default_rng(0).random((3, 2, 5, 6), np.float32)
    side_by_side, in_depth = (torso(ArraySpec(shape, "float32").stacked(3), (4, 3, 1)) for shape in ((5, 6), (5, 6, 1)))
    assert np.array_equal(side_by_side(np.concatenate(frames, axis=-1)), in_depth(np.stack(frames, axis=-1)))


@pytest.mark.parametrize("spec", [ArraySpec((10, 10, 4), "float32"), ArraySpec((30, 5), "float32")])
def test_what_the_default_convolutions_do_not_fit_is_flattened_and_others_must_fit(spec):
    assert not torso(spec).variables and "flattened, as it is too small" in torso(spec).describe()
    assert torso(spec, (16, 3, 1)).is_convolutional
    with pytest.raises(UsageError, match=r"too small for Torso\.convolutions"):
        torso(spec, (16, 11, 1))


def test_bound_convolutions_are_never_passed_over_in_silence():
    with pytest.raises(UsageError, match="cannot be applied"):
        torso(ArraySpec((9, 9), "int32", categories=3), (4, 3, 1))
    assert "has no effect" in torso(ArraySpec((9,), "float32"), (4, 3, 1)).describe()
    beside = torso({"eye": ArraySpec((9, 9, 1), "uint8"), "table": ArraySpec((2, 2), "float32")}, (4, 3, 1))
    assert "eye is convolved" in beside.describe() and "table is flattened" in beside.describe()


def test_a_policy_takes_its_image_as_the_environment_gives_it(cli):
    message = cli(*on("Stacked"), "--base_dir", "run", "--steps", 0).err
    assert (
        "channels first, is read as an image 36 high and 40 wide with 2 channels" in message and "convolved" in message
    )
    policy = runner.load_policy(cli.cwd / "run", allow_imports=True)
    image = np.random.default_rng(0).random((2, 36, 40), np.float32)
    network = q_network(latest(cli.cwd / "run").read_policy(), policy.spec)
    expected = network(image.transpose(1, 2, 0)[None])[0, :, 0]
    np.testing.assert_allclose(policy(image).diagnostics["q_values"], expected, atol=1e-5)


def q_network(weights, spec):
    gin.parse_config("Torso.hidden = (128,)")
    network = QNetwork(spec.observation, 2, 1, np.random.default_rng(0), dueling=False, noisy=False, hidden=(128,))
    runner.assign(network.variables, weights)
    return network


def paid(envs, action):
    closing, _ = envs.step([action])
    return (closing or envs.waiting()).reward[0]


def test_whole_actions_are_rounded():
    envs = group("Lever-v0")
    assert [paid(envs, [first, 0]) for first in (0.99, 0.6, 0.4, -0.4, -0.6, 7)] == [1, 1, 0, 0, -1, 1]


def test_choices_are_enumerated_with_their_mask():
    envs = group("Choices-v0")
    assert envs.spec.actions.meanings == ("-1,5", "-1,6", "0,5", "0,6", "1,5", "1,6")
    assert envs.waiting().mask[0].tolist() == [False, True, False, True, False, False]
    assert [paid(envs, action) for action in range(6)] == [4, 5, 5, 6, 6, 7]


@pytest.mark.parametrize("bits", [11, 5000])
def test_too_many_combinations_are_refused(bits):
    assert group("Spaces-v0", kwargs={"action_space": spaces.MultiBinary(10)}).spec.actions.count == 1024
    with pytest.raises(UsageError, match=r"the limit is 1,024\. Use ACKTR"):
        group("Spaces-v0", kwargs={"action_space": spaces.MultiBinary(bits)})


def test_factored_choices_equal_a_softmax_over_their_combinations():
    rng, rows = np.random.default_rng(0), 4000
    choices = runner.MultiDiscreteActions((3, 2, 2), (0, 0, 0), (3,))
    places, mask = choices.combinations() + choices.offsets, np.tile(np.arange(7) != 1, (rows, 1))
    pairs = []
    for logits in np.tile(rng.normal(size=(2, 1, 7)).astype(np.float32), (1, rows, 1)):
        joint = Softmax(logits[:, places].sum(axis=2), mask[:, places].all(axis=2))
        pairs.append((Factored(logits, mask, choices.counts), joint))
    (factored, joint), (old_factored, old_joint) = pairs

    drawn = factored.sample(tf.constant([1, 2])).numpy()
    numbers = np.ravel_multi_index(drawn.T, choices.counts)
    shares = np.bincount(numbers, minlength=12) / rows
    np.testing.assert_allclose(shares, joint.parameters["action_probabilities"][0], atol=0.025)
    np.testing.assert_allclose(factored.log_probability(drawn), joint.log_probability(numbers.astype("i4")), atol=1e-5)
    np.testing.assert_allclose(factored.entropy(), joint.entropy(), atol=1e-5)
    np.testing.assert_allclose(
        factored.kl_from(old_factored.parameters), joint.kl_from(old_joint.parameters), atol=1e-5
    )
    assert np.array_equal(factored.mode(), choices.combinations()[joint.mode()])


@pytest.mark.thorough
def test_acktr_learns_each_choice_and_resumes(cli):
    run = rewound_twin_test(
        cli,
        [
            *SMALL_ACKTR,
            "--env",
            "own_envs:Choices-v0",
            *bind("ACKTR.normalize_rewards=False", "ACKTR.gamma=0", "ACKTR.value_weight=0"),
        ],
        2008,
        3200,
    )
    assert latest(run).read_policy()["action.bias"].shape == (3 + 2,)
    scores = [line["return"] for line in metrics(run, "episode")]
    # Of the legal actions, (-1, 6) pays 5 and (0, 6) pays 6, at each of five steps.
    assert 25 <= min(scores) <= max(scores) <= 30 and np.mean(scores[:30]) < 28.5 < 29.5 < np.mean(scores[-30:])
    cli("eval", run, "--allow_imports", "--episodes", 1, "--video", "choices.gif")
    action = runner.load_policy(run, allow_imports=True)(np.zeros(2), [1, 0, 0, 1, 0]).action
    assert action.tolist() == [[-1, 5]]


@pytest.mark.parametrize(
    ("flags", "name"), [(RANDOM, "Shifted"), (RANDOM, "Choices"), (SMALL_ACKTR, "Lever"), thorough(RANDOM, "Switches")]
)
def test_policies_speak_the_environments_own_numbers(cli, flags, name):
    cli(*flags, "--env", f"own_envs:{name}-v0", "--base_dir", "run", "--steps", 16)
    cli("export", "run", "--out", "out", "--allow_imports", "--episodes", 0)
    env, policy = gymnasium.make(f"{name}-v0"), runner.load_policy(cli.cwd / "out", allow_imports=True)
    observation, info = env.reset(seed=0)
    assert all(policy(observation, info["action_mask"]).action in env.action_space for _ in range(20))
    model = tf.saved_model.load(cli.cwd / "out")
    if name == "Shifted":
        assert model([5, 6, 7], np.eye(3, dtype=bool), {}, [0, 0])["action"].numpy().tolist() == [-1, 0, 1]
        assert len(np.unique(policy(np.array([5, 6, 7])).diagnostics["q_values"], axis=0)) == 3
        assert json.loads((cli.cwd / "out" / "policy.json").read_text())["actions"]["start"] == -1
    if name == "Choices":
        mask = np.array([[0, 0, 1, 1, 0]], bool)
        assert model(observation[None], mask, {}, [0, 0])["action"].numpy().tolist() == [[[1, 5]]]


def test_any_wrapper_is_named_and_given_arguments_in_gin(cli):
    (cli.cwd / "mine.gin").write_text(
        "import own_envs\n"
        "FrameStackObservation.stack_size = 3\n"
        "Environment.wrappers = [@gymnasium.wrappers.FrameStackObservation, @scaled, @outer/own_envs.scaled]\n"
        "own_envs.scaled.factor = 2\n"
        "outer/scaled.factor = 5\n"
        "gymnasium.wrappers.ClipReward.max_reward = 1\n"
    )
    result = cli(*RANDOM, "--gin", "mine.gin", "--base_dir", "run", "--steps", 60)
    assert "float32[3, 4]" in result.err and "they configure: gymnasium.wrappers.ClipReward.max_reward" in result.err
    assert "imports own_envs, gymnasium.wrappers" in cli("--base_dir", "run", expect=2).err
    cli("--base_dir", "run", "--allow_imports", "--steps", 90, "--strict", *bind("Environment.in_workers=True"))
    cli("--gin", "run/config.gin", "--base_dir", "run", "--steps", 120, "--strict")
    assert {line["shaped_return"] / line["return"] for line in metrics(cli.cwd / "run", "episode")} == {10}
    changed = cli("--base_dir", "run", "--allow_imports", *bind("scaled.factor=3"), expect=3)
    assert "config.own_envs.scaled.factor" in changed.err


@pytest.mark.parametrize(
    ("bindings", "expected"),
    [
        (["Environment.wrappers=[@gymnasium.wrappers.FrameStackObservation]"], "'stack_size'"),
        (["Environment.wrappers=[@gymnasium.wrappers.ClipAction]"], "ClipAction cannot wrap this environment"),
        (["Environment.wrappers=[@gymnasium.wrappers.FlatenObservation]"], "Did you mean gymnasium.wrappers.Flatten"),
        (["Environment.wrappers=[@nowhere.Wrapper]"], "no module nowhere"),
        (["Environment.wrappers=[@gymnasium.wrappers.TimeLimit]", "TimeLimit.steps=1"], "It has: max_episode_steps"),
        (["Environment.wrappers=[@runner.child.run]"], "nothing is named"),
        (["import own_envs", "Days.length=3"], "nothing is named Days"),
    ],
)
def test_a_wrapper_that_cannot_be_used(cli, bindings, expected):
    assert expected in cli(*RANDOM, *bind(*bindings), expect=2).err


def test_a_saved_config_cannot_import_by_a_full_name_without_consent(cli, run):
    config = "import agents\nRun.agent = @DQN\nEnvironment.wrappers = [@planted.Wrapper]\n"
    faults.rewrite_manifest(latest(run).path, lambda body: body["record"].update(config=config))
    (cli.cwd / "planted.py").write_text("open('imported', 'w')")
    assert "imports planted" in cli("eval", "run", expect=2).err and not (cli.cwd / "imported").exists()


@pytest.mark.parametrize("name", ["minigrid", "minatar"])
@pytest.mark.thorough
def test_the_manuals_examples_train_and_resume_from_a_gin_file_alone(cli, name):
    example = shutil.copy(PROJECT / "examples" / f"{name}.gin", cli.cwd)
    shown = re.findall(r"```gin\n(.*?)```", (PROJECT / "docs" / "environments.md").read_text(), re.DOTALL)
    assert (cli.cwd / example).read_text() in shown
    short = (
        ["DQN.warmup_steps=100"] if name == "minatar" else ["Environment.count=2", "Environment.max_episode_steps=30"]
    )
    run = rewound_twin_test(cli, ["--gin", example, *bind(*short, "Run.log_every=100")], stop=250, steps=400)
    assert any("conv0" in each for each in latest(run).read_policy()) and "loss" in metrics(run, "train")[-1]
    if name == "minigrid":
        assert all(line["return"] <= 1 and line["shaped_return"] > line["return"] for line in metrics(run, "episode"))
