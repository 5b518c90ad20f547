"""Kills a run at random instants, start-up included, and compares it with a run that never stopped.

Usage: scripts/python scripts/kill_test.py [--kills 200] [--signals KILL,TERM] [runner flags, such as --gin FILE]
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runner.interface.callback import SPEED
from runner.storage.finding import open_checkpoint
from runner.storage.layout import CHECKPOINTS
from runner.storage.saved_run import SavedRun
from runner.system.errors import EXIT_STOPPED
from scripts.support.trials import RUNNER

DEFAULT_FLAGS = ["--gin", "configs/classic/dqn.gin", "--gin_bindings", "Replay.capacity=5000"]
ENDLESS = 10**9
START_UP_SHARE = 0.4


def command(flags: list[str], run: Path, steps: int) -> list[str]:
    return [*RUNNER, *flags, "--base_dir", str(run), "--steps", str(steps)]


def outcome(run: Path) -> tuple[str, list[dict[str, object]]]:
    lines = SavedRun(run).lines()
    timeless = [{key: value for key, value in line.items() if key not in ("time", SPEED)} for line in lines]
    return open_checkpoint(run).manifest.digest, timeless


def saved_step(run: Path) -> int:
    return max((entry.step for entry in SavedRun(run).entries("step")), default=0)


def kill_repeatedly(flags: list[str], run: Path, signals: list[signal.Signals], rng: random.Random) -> None:
    start_up_seconds, slowest_stop, in_saves = 0.0, 0.0, 0
    for count, number in enumerate(signals, start=1):
        before, started = saved_step(run), time.monotonic()
        # Saves follow one another closely, so that many kills land inside one.
        arguments = [*command(flags, run, ENDLESS), "--checkpoint_every", "0.03s"]
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
            if start_up_seconds and rng.random() < START_UP_SHARE:
                time.sleep(rng.uniform(0.1, start_up_seconds))
            else:
                while saved_step(run) == before and process.poll() is None:
                    time.sleep(0.01)
                start_up_seconds = time.monotonic() - started
                # Half of the rest get past compiling, into the middle of learning.
                goal = before + rng.choice([0, 300])
                while saved_step(run) < goal and process.poll() is None:
                    time.sleep(0.01)
                time.sleep(rng.uniform(0, 0.3))
            process.send_signal(number)
            signalled = time.monotonic()
            messages = process.communicate()[1]
        if process.returncode != (-number if number == signal.SIGKILL else EXIT_STOPPED) or "Damaged" in messages:
            sys.exit(f"Start {count} ended with status {process.returncode} after {number.name}:\n{messages}")
        slowest_stop = max(slowest_stop, time.monotonic() - signalled)
        in_saves += any((run / CHECKPOINTS).glob(".tmp-*"))
        print(f"{number.name} {count} of {len(signals)}: saved step {saved_step(run):,}", flush=True)
    print(f"{in_saves} stops left an unfinished save or clean-up. The slowest exit took {slowest_stop:.1f} s.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--signals", default="KILL", help="those to choose from, such as TERM,INT,USR1,USR2")
    options, flags = parser.parse_known_args()
    flags = flags or DEFAULT_FLAGS
    rng = random.Random(0)
    names = options.signals.split(",")
    if unknown := [name for name in names if f"SIG{name}" not in signal.Signals.__members__]:
        parser.error(f"there is no signal {unknown[0]}. Write them like KILL,TERM.")
    signals = rng.choices([signal.Signals[f"SIG{name}"] for name in names], k=options.kills)
    with tempfile.TemporaryDirectory() as folder:
        killed, straight = Path(folder, "killed"), Path(folder, "straight")
        kill_repeatedly(flags, killed, signals, rng)
        steps = saved_step(killed) + 100
        for run in (killed, straight):
            subprocess.run(command(flags, run, steps), check=True)
        are_equal = outcome(killed) == outcome(straight)
        leftovers = [path.name for path in killed.rglob(".tmp-*")]
        print(f"At step {steps:,} the digest and metrics {'equal' if are_equal else 'DIFFER FROM'} the unbroken run's.")
        print(f"Leftovers: {', '.join(leftovers) or 'none'}.")
    return 0 if are_equal and not leftovers else 1


if __name__ == "__main__":
    sys.exit(main())
