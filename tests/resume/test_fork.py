import shutil

import numpy as np

from tests.support.harness import TOYS, bind, contents, latest, metrics

TOY = ("--gin", TOYS / "toy.gin")


def test_an_unchanged_fork_goes_on_like_its_parent(cli, run, twin):
    before = contents(run)
    command = ("fork", latest(run).path / "state.json", "--base_dir", "new", "--allow_imports")
    cli(*command, "--steps", 450)
    assert "already" in cli(*command, "--steps", 600).err
    new = cli.cwd / "new"
    assert latest(new).manifest.digest == latest(twin).manifest.digest
    assert metrics(new, "episode") == [line for line in metrics(twin, "episode") if line["step"] > 300]
    assert latest(new).record.history[0]["parent_digest"] == latest(run).manifest.digest
    assert contents(run) == before
    assert "not this fork" in cli("fork", run, "--step", 200, "--base_dir", "new", *TOY, expect=2).err
    assert "not this fork" in cli("fork", run, "--base_dir", run, *TOY, expect=2).err


def test_a_fork_takes_another_seed_and_more_environments(cli, run):
    cli("fork", run, "--base_dir", "new", *TOY, "--seed", 1, "--steps", 300, *bind("Environment.count=3"))
    parent, child = latest(run), latest(cli.cwd / "new")
    assert np.array_equal(parent.read_policy()["weights"], child.read_policy()["weights"])
    assert parent.read_state()["agent"]["rng"].random() != child.read_state()["agent"]["rng"].random()
    cli("--base_dir", "new", "--allow_imports", "--steps", 400)
    assert len(latest(cli.cwd / "new").read_state()["envs"]) == 3


def test_newly_gained_state_is_initialized_and_the_replay_kept(cli, run):
    source = shutil.copy(TOYS / "toy_agent.py", cli.cwd)
    with open(source, "a") as file:
        file.write(
            "\n    old_state = get_state\n"
            "    def get_state(self):\n"
            "        return self.old_state() | {'trace': np.ones(3)}\n"
        )
    refusal = cli(*TOY, "--base_dir", run, "--accept", "source.*", expect=3).err
    assert "state.agent.trace" in refusal and "To keep the replay" in refusal

    assert "Initialized: agent.trace" in cli("fork", run, "--base_dir", "new", *TOY, "--steps", 300).err
    blobs = [sorted(path.name for path in latest(each).path.glob("blob-*")) for each in (run, cli.cwd / "new")]
    assert blobs[0] == blobs[1] != []


def test_switching_on_parts_of_rainbow_keeps_the_replay(cli):
    sizes = bind("DQN.warmup_steps=100", "Torso.hidden=(8,)", "QNetwork.hidden=(8,)")
    cli("--gin", "configs/classic/dqn.gin", "--base_dir", "run", "--steps", 90, *sizes)
    result = cli("fork", "run", "--base_dir", "new", "--steps", 300, *bind("DQN.prioritized=True", "DQN.dueling=True"))
    assert "agent.replay.sampler.priorities" in result.err and "policy.value.output.kernel" in result.err
    priorities = latest(cli.cwd / "new").read_state()["agent"]["replay"]["sampler"]["priorities"]
    assert len(priorities) > 300 and len(set(priorities[:90])) > 20


def test_weights_go_to_another_game_with_actions_matched_by_meaning(cli):
    small = bind(
        "Torso.convolutions=((4,8,4),)", "QNetwork.hidden=(8,)", "Categorical.atoms=5", "Evaluation.every=None"
    )
    cli("--gin", "configs/rainbow.gin", "--env", "Breakout", "--base_dir", "run", "--steps", 10, *small)
    flags = ("fork", "run", "--base_dir", "new", "--env", "Skiing", "--seed", 1, "--steps", 10)
    assert "--weights_only" in cli(*flags, expect=3).err
    assert not (cli.cwd / "new").exists()

    message = cli(*flags, "--weights_only", *bind("Rainbow.dueling=False")).err

    assert "Dropped: value." in message
    assert "Kept: torso.observation.conv0.kernel" in message and "Shared actions: NOOP RIGHT LEFT" in message
    old, child = latest(cli.cwd / "run").read_policy(), latest(cli.cwd / "new")
    learner = child.read_state()["agent"]["learner"]
    for new in (child.read_policy(), learner["online"], learner["target"]):
        assert np.array_equal(new["action.dense0.kernel"], old["action.dense0.kernel"])
        # Breakout has NOOP FIRE RIGHT LEFT.
        kept = old["action.output.kernel"].reshape(8, 4, 5)[:, [0, 2, 3]]
        assert np.array_equal(new["action.output.kernel"].reshape(8, 3, 5), kept)


def test_weights_that_fit_nowhere_are_refused(cli, run):
    result = cli("fork", run, "--base_dir", "new", "--weights_only", "--gin", "configs/classic/dqn.gin", expect=3)
    assert "No saved layer fits" in result.err
    assert not (cli.cwd / "new").exists()


def test_a_path_that_does_not_exist_resumes_only_its_own_fork(cli, run):
    flags = ("--base_dir", "new", "--allow_imports")
    cli("fork", "run", *flags, "--steps", 310)
    shutil.rmtree(run)
    assert "nothing shows that new was forked" in cli("fork", "other", *flags, "--steps", 320, expect=2).err
    assert cli("fork", "./run/", *flags, "--steps", 320, "--json").json["step"] == 320
