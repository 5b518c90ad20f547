"""`import`, from Dopamine's files to a run that plays the same and trains on."""

import json
import shutil
import types

import numpy as np
import pytest

from runner.commands.dopamine.network import Network, Weights
from runner.config import binding
from runner.config.reading import read_config
from runner.config.settings import Run
from runner.envs.settings import Environment  # noqa: F401  Gin must know it.
from runner.interface.restoring import assign
from runner.interface.specs import ArraySpec, DiscreteActions, EnvSpec
from tests.support import dopamine_files as dopamine
from tests.support.harness import PROJECT, bind, contents, latest, metrics, thorough

WRITTEN_BY_DOPAMINE = PROJECT.parent / "shared" / "fixtures"
CARTPOLE, ATARI = ArraySpec((4,), "float32"), ArraySpec((84, 84, 1), "uint8").stacked(4)
CARTPOLE_BOUNDS = np.array([2.4, 5, np.pi / 12, 2 * np.pi])
SMALL_REPLAY = bind("Replay.capacity = 2000")

pytestmark = pytest.mark.usefixtures("clean_gin")


def bound(files=(), bindings=(), stored=""):
    config = read_config(files, bindings, stored=stored)
    binding.import_modules(config)
    return binding.bind(config)


def env_spec(observation, actions, seats=1):
    return EnvSpec(observation, DiscreteActions(tuple(map(str, range(actions)))), seats=seats)


def q_values(run, spec, observations):
    """By the policy that the run's own config builds."""
    checkpoint = latest(run)
    bound(stored=checkpoint.record.config)
    actions = len(checkpoint.record.fingerprint["env.actions"])
    policy = Run().agent(env_spec(spec, actions), 0).policy
    assign(policy.variables, checkpoint.read_policy())
    mask = np.ones((len(observations), actions), bool)
    return policy(observations.astype(spec.dtype), mask, {}, np.int32([0, 0])).diagnostics["q_values"].numpy()


def test_a_whole_python_2_rainbow_comes_along_and_trains_on(cli):
    folder, rng = cli.cwd / "theirs" / "checkpoints", np.random.default_rng(0)
    layers = dopamine.network((4, 8, 6, 2 * 51))
    dopamine.write_variables(folder, 3, layers, beta2_power=np.float32(0.999**41))
    dopamine.write_counters(folder, 3, steps=5000, protocol=0)
    rows = [(rng.normal(size=(4, 1)), index % 2, 1, index % 10 == 9) for index in range(50)]
    dopamine.write_replay(folder, 3, rows, capacity=32)
    dopamine.write_sum_tree(folder, 3, np.arange(1.0, 33), protocol=0)
    theirs = contents(folder.parent)
    flags = ["--gin", "configs/classic/rainbow.gin", *bind("Rainbow.warmup_steps = 20", "Run.log_every = 100")]
    flags += bind("Priorities.alpha = 1", "Run.steps = 5200", "Rainbow.updates_per_round = 4")

    assert cli("import", "theirs", "--base_dir", "ours", *flags, "--json").json["step"] == 5000
    ours = cli.cwd / "ours"
    assert not metrics(ours) and contents(folder.parent) == theirs
    observations = rng.normal(size=(5, 4))
    expected = dopamine.q_values(layers, observations / CARTPOLE_BOUNDS, 2, v_max=100)
    np.testing.assert_allclose(q_values(ours, CARTPOLE, observations), expected, atol=1e-4)

    state = latest(ours).read_state()["agent"]
    learner, kernel = state["learner"], layers["fully_connected_2"][0]
    np.testing.assert_equal(learner["online"]["action.output.kernel"], kernel)
    np.testing.assert_equal(learner["target"]["action.output.kernel"], kernel + 1)
    optimizer = [learner["optimizer"][f"{slot}.action.dense1.bias"][0] for slot in ("mean", "mean_square")]
    assert (state["steps"], learner["optimizer"]["updates"], optimizer) == (5000, 40, [1, 2])
    # Each episode gains a closing row, and the new episode's first row follows with the highest priority.
    priorities = [each for index in range(18, 50) for each in [(index % 32 + 1) ** 2, *[0] * (index % 10 == 9)]]
    assert state["replay"]["sampler"]["priorities"].tolist() == [*priorities, 32**2]

    before = contents(ours / "checkpoints")
    assert "already" in cli("import", folder / "tf_ckpt-3", "--base_dir", "ours", *flags).err
    assert contents(ours / "checkpoints") == before

    cli("--base_dir", "ours")
    assert latest(ours).read_state()["agent"]["learner"]["optimizer"]["updates"] > 40
    epsilons = {line["step"]: line["epsilon"] for line in metrics(ours, "train")}
    assert epsilons == pytest.approx({5100: 0.01, 5200: 0.01})

    dopamine.write_variables(folder, 3, dopamine.network((4, 8, 6, 2 * 51), seed=1))
    assert "not this import" in cli("import", "theirs", "--base_dir", "ours", *flags, expect=2).err


def test_published_atari_weights_overrule_the_config_but_not_the_game(cli):
    layers = dopamine.network((11 * 11 * 2, 8, 6 * 51), [(8, 8, 4, 3), (4, 4, 3, 2), (3, 3, 2, 2)])
    dopamine.write_variables(cli.cwd / "c51 [1]", 199, layers, keras=True)
    command = ["import", "c51 [1]/tf_ckpt-199", "--base_dir", "ours", "--gin", "configs/dqn.gin", *SMALL_REPLAY]

    refused = cli(*command, "--env", "Breakout", "--json", expect=3)
    assert "env.actions  saved 6, here 4 (NOOP FIRE RIGHT LEFT)" in refused.err
    assert refused.json["verdict"] == "refuse" and [each["key"] for each in refused.json["differences"]] == [
        "env.actions"
    ]
    assert not (cli.cwd / "ours").exists()

    assert "v_max = 10.0  (from Dopamine's default)" in cli(*command).err
    frames = np.random.default_rng(0).integers(256, size=(2, 84, 84, 4))
    expected = dopamine.q_values(layers, frames / 255, 6, v_max=10)
    np.testing.assert_allclose(q_values(cli.cwd / "ours", ATARI, frames), expected, atol=1e-4)
    assert latest(cli.cwd / "ours").record.step == 0
    assert "from Dopamine's iteration 199" in cli("inspect", "ours").out


@pytest.mark.thorough
def test_without_its_replay_the_policy_fills_one_before_it_learns(cli):
    folder = cli.cwd / "theirs"
    dopamine.write_variables(folder, 0, dopamine.network((4, 8, 2)), slots=("RMSProp", "RMSProp_1", "RMSProp_2"))
    dopamine.write_counters(folder, 0, steps=50_000)
    command = ["import", "theirs", "--gin", "configs/classic/c51.gin", *bind("C51.optimizer = @RMSProp")]
    cli(*command, "--base_dir", "ours", "--steps", 50_200)
    optimizer = latest(cli.cwd / "ours").read_state()["agent"]["learner"]["optimizer"]
    slots = [optimizer[f"{slot}.action.output.bias"][0] for slot in ("square", "centre", "velocity")]
    assert (optimizer["updates"], slots) == (0, [1, 2, 3]) and metrics(cli.cwd / "ours", "episode")

    (folder / "ckpt.0").write_bytes((folder / "ckpt.0").read_bytes()[:50])
    assert "--weights_only" in cli(*command, "--base_dir", "cut", expect=4).err
    assert not (cli.cwd / "cut").exists()
    assert cli(*command, "--base_dir", "cut", "--weights_only", "--json").json["step"] == 0


def test_the_hanabi_forks_rainbow_comes_along(cli):
    folder, bits = cli.cwd / "theirs", np.random.default_rng(0).integers(2, size=(12, 171), dtype=np.uint8)
    layers = dopamine.network((171, 8, 8, 11 * 51))
    dopamine.write_variables(folder, 50, layers)
    dopamine.write_counters(folder, 50, steps=12)
    rows = [(each, 2, 0, index % 4 == 3, [-np.inf] * 2 + [0] * 9) for index, each in enumerate(bits)]
    dopamine.write_replay(folder, 50, rows, 16, dopamine.HANABI_COLUMNS)
    flags = ["--gin", "configs/hanabi/rainbow.gin", "--env", "Hanabi-Small", *SMALL_REPLAY]
    assert "12 steps of replay" in cli("import", "theirs", "--base_dir", "ours", *flags).err
    ours = q_values(cli.cwd / "ours", ArraySpec((171,), "int8"), bits)
    np.testing.assert_allclose(ours, dopamine.q_values(layers, bits, 11, v_max=25), atol=1e-4)
    assert len(cli("eval", "ours", "--episodes", 3, "--json").json["returns"]) == 3  # An illegal move would end it.


@pytest.mark.parametrize(
    ("name", "flags", "spec"),
    [
        thorough("rainbow-cartpole-py2", ["--gin", "configs/classic/rainbow.gin"], CARTPOLE),
        thorough("dqn-cartpole-keras", ["--gin", "configs/classic/dqn.gin"], CARTPOLE),
        ("c51-spaceinvaders-slim", ["--gin", "configs/c51.gin", "--env", "SpaceInvaders", *SMALL_REPLAY], ATARI),
    ],
)
def test_the_q_values_are_dopamines_own(cli, name, flags, spec):
    archive = WRITTEN_BY_DOPAMINE / f"{name}.tar.xz"
    if not archive.exists():
        pytest.skip("The checkpoints that Dopamine wrote do not lie beside this checkout.")
    shutil.unpack_archive(archive, cli.cwd)
    result = cli("import", name, "--base_dir", "ours", *flags, "--json")
    assert result.json["step"] == json.loads((cli.cwd / name / "expected.json").read_text())["training_steps"]
    assert "target network, optimizer, counters, replay" in result.err
    expected = np.load(cli.cwd / name / "expected.npz")
    ours = q_values(cli.cwd / "ours", spec, expected["observations"])
    np.testing.assert_allclose(ours, expected["q_values"], atol=1e-4, rtol=0)


def network_of(dense, spec, convolutions=(), bindings=(), has_sum_tree=False, config="dqn"):
    weights = Weights({}, {}, {}, list(convolutions), list(dense))
    family = types.SimpleNamespace(frame_stack=1, facts={"id": "Own-v0"})
    return Network(weights, has_sum_tree, bound([f"configs/{config}.gin"], bindings), family, spec)


@pytest.mark.parametrize(("atoms", "keeps_head"), [(1, False), (51, False), (200, True)])
def test_a_configs_quantiles_stay_only_where_the_weights_fit_them(atoms, keeps_head):
    config = network_of([(4, 2 * atoms)], env_spec(CARTPOLE, 2), config="qr_dqn").config("DQN")
    assert (config.bindings["DQN.head"].value is not None) == keeps_head
    assert ("Categorical.v_max" in config.bindings) == (atoms == 51)


@pytest.mark.parametrize(
    ("outputs", "actions", "saved_actions"),
    [(18, 6, 18), (6, 3, 6), (18 * 51, 6, 18), (8 * 51, 4, 8), (2 * 201, 3, 2)],
)
def test_a_wrong_game_does_not_pass_for_other_atoms(outputs, actions, saved_actions):
    [misfit] = network_of([(4, outputs)], env_spec(CARTPOLE, actions)).misfits()
    assert (misfit.key, misfit.saved) == ("env.actions", saved_actions)


def test_other_observations_are_a_misfit():
    for dense, convolutions, observation in (
        ([(8, 2)], [], CARTPOLE),
        ([(4, 2)], [], ATARI.frame),
        ([(7744, 2)], [(8, 8, 4, 64)], ATARI.frame),
    ):
        assert [each.key for each in network_of(dense, env_spec(observation, 2), convolutions).misfits()] == [
            "env.observation"
        ]


@pytest.mark.parametrize(
    ("dense", "spec", "options", "expected"),
    [
        ([(4, 402)], env_spec(CARTPOLE, 2), {}, {"Categorical.atoms": 201, "Categorical.v_min": -100}),
        ([(4, 22)], env_spec(CARTPOLE, 2), {"has_sum_tree": True}, {"Categorical.atoms": 11}),
        ([(4, 102)], env_spec(CARTPOLE, 2), {"bindings": ["Categorical.v_max = 30"]}, {"Categorical.v_min": -30}),
        ([(4, 102)], env_spec(CARTPOLE, 2), {"config": "classic/c51"}, {"Categorical.v_min": -100}),
        (
            [(4, 102)],
            env_spec(CARTPOLE, 2),
            {"config": "classic/c51", "bindings": ["Categorical.v_max = 10"]},
            {"Categorical.v_min": -10},
        ),
        ([(12, 102)], env_spec(CARTPOLE, 2, seats=2), {}, {"Environment.frame_stack": 3, "Categorical.v_max": 25}),
        ([(3200, 2)], env_spec(ATARI.frame, 2), {"convolutions": [(8, 8, 2, 8)]}, {"Environment.frame_stack": 2}),
        (
            [(28 * 28, 2)],
            env_spec(ArraySpec((110, 110, 1), "uint8"), 2),
            {"convolutions": [(8, 8, 1, 1)], "bindings": ["Torso.convolutions = [(1, 8, 3)]"]},
            {"Torso.padding": "SAME", "Torso.convolutions": ((1, 8, 3),)},
        ),
    ],
)
def test_the_bindings_follow_from_the_shapes(dense, spec, options, expected):
    network = network_of(dense, spec, **options)
    assert not network.misfits()
    assert {key: network.config("DQN").bindings[key].value for key in expected} == expected
