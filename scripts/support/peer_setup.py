"""The peers of the benchmarks, and the environment in which they run."""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

from runner.system.console import say
from scripts.support.trials import output_of

_PACKAGES = ("stable-baselines3==2.9.2", "torch==2.13.0", "ale-py==0.12.1", "opencv-python-headless", "sbx-rl==0.28.0")
SB3, SBX, PLAIN = "stable-baselines3", "SBX", "plain PyTorch"


class Peer(NamedTuple):
    """`trainer` names a function in scripts/peers."""

    name: str
    trainer: str

    def command(self, venv: Path, game: str, threads: int, *more: object) -> list[str]:
        words = (_python_of(venv), "-m", "scripts.peers.main", self.trainer, game, "--threads", threads, *more)
        return list(map(str, words))


def add_venv_flag(parser: argparse.ArgumentParser) -> None:
    default = Path(__file__).resolve().parents[2] / ".venv-peer"
    parser.add_argument("--peer_venv", type=Path, default=default, help="built if missing")


def _python_of(venv: Path) -> Path:
    python, stamp = venv / "bin" / "python", venv / "built-from"
    if not stamp.exists() or stamp.read_text() != repr(_PACKAGES):
        say(f"Installing stable-baselines3 and SBX into {venv}.")
        output_of(sys.executable, "-m", "venv", venv)
        output_of(python, "-m", "pip", "install", *_PACKAGES)
        stamp.write_text(repr(_PACKAGES))
    return python
