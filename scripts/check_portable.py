"""Checks that with Numerics.portable a run keeps its digest when it moves to another CPU, emulated by qemu.

Each config trains here in one go. A copy goes back to its middle and trains to the end under qemu-x86_64, once for
each CPU model. With --without the setting is left off, to show that the check can fail.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from runner.storage.finding import open_checkpoint
from runner.system import machine
from scripts.support.trials import RUNNER, flags_for, output_of

CPU_MODELS = ("Haswell", "EPYC-Rome")
# The shipped networks, with batches and rollouts that an emulator gets through. The step of the move, and the last.
RUNS = {
    "classic/rainbow": (["Rainbow.warmup_steps=100"], 300, 500),
    "continuous/acktr": (["ActorCritic.memory='layer_norm_lstm'", "Environment.count=2"], 128, 256),
    "dqn": (["DQN.warmup_steps=40", "DQN.updates_per_round=1", "DQN.epsilon_start=0.1"], 47, 51),
    "rainbow": (["Rainbow.warmup_steps=40", "Rainbow.updates_per_round=1"], 47, 51),
    "acktr": (["Environment.count=8", "ACKTR.rollout_steps=4", "KFAC.rank=32"], 96, 128),
}


def train(prefix: list[str], flags: list[str], run: Path, variables: dict[str, str]) -> str:
    output_of(*prefix, *RUNNER, *flags, "--device=cpu", "--base_dir", run, variables=variables)
    return open_checkpoint(run).manifest.digest


def check(config: str, models: list[str], is_portable: bool) -> bool:
    bindings, middle, last = RUNS[config]
    flags = flags_for(config, *bindings, f"Numerics.portable={is_portable}", "Evaluation.every=None")
    flags += [f"--steps={last}", f"--checkpoint_every={middle}"]
    # Given from the start, since a process that starts itself again would leave the emulator.
    variables = machine.portable_variables() if is_portable else {}
    same = []
    with tempfile.TemporaryDirectory() as folder:
        digest = train([], flags, Path(folder, "here"), {})
        for model in models:
            moved = shutil.copytree(Path(folder, "here"), Path(folder, model))
            shutil.rmtree(open_checkpoint(moved).path)
            same.append(train(["qemu-x86_64", "-cpu", f"{model},check=off"], flags, moved, variables) == digest)
            print(f"{config}, moved to {model}: {'the same digest' if same[-1] else 'another digest'}", flush=True)
    return all(same)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", action="append", choices=list(RUNS), help="may be repeated (default: all)")
    parser.add_argument("--cpu", action="append", help=f"a model of qemu's (default: {' and '.join(CPU_MODELS)})")
    parser.add_argument("--without", action="store_true")
    flags = parser.parse_args()
    if not shutil.which("qemu-x86_64"):
        parser.error("qemu-x86_64 is missing. Debian 13 has it in qemu-user; version 7.2 crashes in these runs.")
    print(f"From {machine.cpu_model()}:", flush=True)
    passed = [check(config, flags.cpu or list(CPU_MODELS), not flags.without) for config in flags.config or RUNS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
