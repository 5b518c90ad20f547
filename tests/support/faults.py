"""Faults to plant in a run's files, or through `inject` in its process."""

import errno
import fcntl
import hashlib
import importlib.metadata
import json
import os
import socket
import sys
import time
from pathlib import Path

import ale_py
import numpy as np

from runner.envs import atari
from runner.system import disk


def old_breakout():
    """Makes the emulator give Breakout six actions, and call itself an older version."""
    actions = [ale_py.Action[name] for name in ("NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE", "LEFTFIRE")]

    class Emulator:
        def __init__(self, real):
            self.reset, self.recv, self._send = real.reset, real.recv, real.send

        def get_action_set(self):
            return actions

        def send(self, chosen, strength):
            self._send(np.array([actions[index].value for index in chosen]), strength)

    class SixActions(atari.AtariVectorEnv):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options | {"full_action_space": True})
            self.ale = Emulator(self.ale)

    atari.AtariVectorEnv = SixActions
    version = importlib.metadata.version
    importlib.metadata.version = lambda name: "0.10.1" if name == "ale-py" else version(name)


def uninstall(module):
    sys.modules[module] = None


def another_node():
    """A machine whose locks the first one does not see, as on Lustre mounted with localflock."""
    socket.gethostname = lambda: "node17"
    fcntl.flock = lambda *_: None


def no_locks_or_links():
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    fcntl.flock = os.link = unsupported


def gated_saves():
    """Holds a save in the middle for as long as a file "gate" exists, and shows that with a file "saving"."""
    write_file = disk.write_file

    def gated(path, parts):
        while path.name == "state.json" and Path("gate").exists():
            Path("saving").touch()
            time.sleep(0.01)
        write_file(path, parts)

    disk.write_file = gated


def full_disk(folder):
    """No file can be written until there are fewer bytes below `folder` than now."""

    def used():
        return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())

    write_all, limit = disk.write_all, used()

    def write_if_room(descriptor, data):
        if used() >= limit:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_all(descriptor, data)

    disk.write_all = write_if_room


def rewrite_manifest(folder, change):
    """Changes a manifest and gives it a valid checksum, as its author could."""
    path = folder / "manifest.json"
    body = json.loads(path.read_text())
    del body["sha256"]
    change(body)
    body["sha256"] = hashlib.sha256(json.dumps(body, indent=1).encode()).hexdigest()
    path.write_text(json.dumps(body, indent=1))


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)
