"""Checks that each agent's SavedModel, run with TensorFlow alone, picks the actions that its own policy picked in play.

Usage: scripts/python scripts/check_export.py [--keep DIR] [CONFIG...]
"""

import argparse
import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from scripts.support.trials import in_own_process

CONFIGS = [f"classic/{agent}" for agent in ("dqn", "c51", "rainbow", "acktr", "acktr_lstm")]
CONFIGS += ["continuous/acktr", "hanabi/rainbow_small", "rainbow", "acktr_lstm"]
TRAINING_STEPS, PLAYED_STEPS = 1280, 300

ALONE = """
import sys
sys.modules.update(dict.fromkeys(["runner", "agents", "gin", "gymnasium", "ale_py", "safetensors"]))
import numpy as np, tensorflow as tf

passed = True
for folder in sys.argv[1:]:
    model, play = tf.saved_model.load(f"{folder}/policy"), dict(np.load(f"{folder}/play.npz"))
    carry, actions = model.initial_carry(1), []
    for observation, mask, first, seed in zip(*(play[name] for name in ("observation", "mask", "first", "seed"))):
        result = model(observation, mask, model.initial_carry(1) if first else carry, seed)
        carry = result["carry"]
        actions.append(result["action"])
    same = np.isclose(actions, play["action"], rtol=0, atol=1e-5).reshape(len(actions), -1).all(axis=1)
    print(f"{folder}: {same.sum()} of {len(same)} actions are the same; it used {len(np.unique(actions))} values")
    passed &= same.all()
sys.exit(not passed)
"""

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Each command needs a process of its own, but they can share one import of TensorFlow.
multiprocessing.set_forkserver_preload(["tensorflow"])


def command(*arguments: object) -> None:
    from runner.commands.main import main

    sys.exit(main(list(map(str, arguments))))


def record_play(folder: Path) -> None:
    """Plays with the run's own policy, as evaluation does."""
    from runner import ContinuousActions, compiled
    from runner.envs.group import EnvGroup
    from runner.envs.simulator import FIRST_SEED
    from runner.playing.loading import load
    from runner.storage.layout import Location
    from runner.training.request import Request

    experiment = load(Location(folder / "run"), None, Request(), "cpu").experiment
    policy = experiment.agent.policy
    decide, carry, rows = compiled(lambda *inputs: policy(*inputs)), policy.initial_carry(1), []
    with contextlib.closing(EnvGroup(experiment.family, 1, 0, FIRST_SEED)) as envs:
        envs.start()
        for index in range(PLAYED_STEPS):
            step, seed = envs.waiting(), np.array([index, 1], np.int32)
            carry = policy.initial_carry(1) if step.first[0] else carry
            action, carry, _ = decide(step.observation, step.mask, carry, seed)
            if isinstance(envs.spec.actions, ContinuousActions):
                action = np.clip(action, envs.spec.actions.low, envs.spec.actions.high)
            rows.append((step.observation, step.mask, step.first[0], seed, action))
            envs.step(action)
    observation, mask, first, seed, action = map(np.array, zip(*rows, strict=True))
    np.savez(folder / "play.npz", observation=observation, mask=mask, first=first, seed=seed, action=action)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=CONFIGS)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where to leave the runs and the exports")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = flags.keep or Path(scratch)
        for config in flags.configs:
            run, out = root / config / "run", root / config / "policy"
            in_own_process(
                "forkserver", command, "--gin", f"configs/{config}.gin", "--steps", TRAINING_STEPS, "--base_dir", run
            )
            in_own_process("forkserver", command, "export", run, "--out", out, "--episodes", 0)
            in_own_process("forkserver", record_play, root / config)
        return subprocess.run([sys.executable, "-I", "-c", ALONE, *flags.configs], cwd=root).returncode


if __name__ == "__main__":
    sys.exit(main())
