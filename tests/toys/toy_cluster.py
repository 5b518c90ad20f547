"""Environments that let a test choose when a run is interrupted, and how."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class Held(CartPoleEnv):
    """CartPole to the bit. After 200 steps it crawls, while the working folder has a file "hold-NAME" for its run."""

    steps = 0  # Of this process.
    unsaved_attributes = ("steps",)

    def __init__(self, note=None):
        super().__init__()
        name = Path(sys.argv[sys.argv.index("--base_dir") + 1]).name
        self.hold = Path(f"hold-{name}")
        if gpus := os.environ.get("CUDA_VISIBLE_DEVICES"):
            Path(f"gpus-{name}").write_text(gpus)

    def step(self, action):
        Held.steps += 1
        if Held.steps > 200 and self.hold.exists():
            time.sleep(1)
        return super().step(action)


class Doomed(CartPoleEnv):
    """Fails once training is under way: by an exception, or as if memory had run out."""

    steps = 0

    def __init__(self, killed=False):
        super().__init__()
        self.killed = killed

    def step(self, action):
        Doomed.steps += 1
        if Doomed.steps > 150:
            if self.killed:
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("The simulator fell over.")
        return super().step(action)


class Remote(CartPoleEnv):
    """Needs a helper process, as Doom does, and lists itself and that in a file."""

    def __init__(self):
        super().__init__()
        # A worker ignores signals, and its children would inherit that.
        default = signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        signal.signal(signal.SIGTERM, default)
        with open("processes", "a") as listing:
            print(os.getpid(), self.helper.pid, file=listing)

    def step(self, action):
        if self.helper.poll() is not None:
            Path("helper-is-gone").touch()
            raise ConnectionError("The helper is gone.")
        return super().step(action)


gymnasium.register("Held-v0", Held, max_episode_steps=500)
gymnasium.register("Doomed-v0", Doomed, max_episode_steps=500)
gymnasium.register("Killed-v0", Doomed, max_episode_steps=500, kwargs={"killed": True})
gymnasium.register("Remote-v0", Remote, max_episode_steps=500)
