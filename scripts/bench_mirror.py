"""Measures what a mirror costs a run with a full replay: the bytes of each save, and the speed. Linux only.

It trains RUN on for some minutes, with and without the mirror in turn. scripts/filled_run.py makes such a run, and
scripts/s3_local.py starts a server.
"""

import argparse
import os
import statistics
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from runner.mirror.bucket import Bucket
from runner.mirror.manifest import FILES, in_force, read_manifests
from runner.storage.finding import open_checkpoint
from runner.storage.saved_run import SavedRun
from runner.system import machine
from runner.system.text import format_bytes
from scripts.support.trials import RUNNER, run_main

LOG_EVERY = 200


class Trial(NamedTuple):
    """Without the first period, which holds the compilation. The uploader's time is without its start."""

    steps_per_second: float
    saves: int
    uploader_seconds: float


def uploader_seconds(runner: int) -> float | None:
    """The processor time of the runner's uploader so far."""
    for task in Path(f"/proc/{runner}/task").iterdir():
        for child in (task / "children").read_text().split():
            if b"mirror.uploading" in Path(f"/proc/{child}/cmdline").read_bytes():
                fields = Path(f"/proc/{child}/stat").read_text().split()
                return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
    return None


def train_on(run: Path, periods: int, steps: int, url: str | None) -> Trial:
    """Trains for one period more than `periods`, with a save after each."""
    first = open_checkpoint(run).record.step // steps * steps + steps
    flags = [
        f"--steps={first + periods * steps}",
        f"--checkpoint_every={steps}",
        f"--gin_bindings=Run.log_every={LOG_EVERY}",
    ]
    command = [*RUNNER, "--base_dir", str(run), *flags, *([f"--mirror={url}"] if url else [])]
    used = []
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            time.sleep(0.5)
            try:
                is_measured = max(line["step"] for line in SavedRun(run).lines()) >= first - LOG_EVERY
                used += [seconds] if is_measured and (seconds := uploader_seconds(process.pid)) else []
            except (OSError, ValueError):  # A process has just ended, or the log is empty.
                continue
    if process.returncode:
        raise SystemExit(f"Resuming {run} gave the exit status {process.returncode}. Resume it by hand to see why.")
    times = [line["time"] for line in SavedRun(run).lines() if line["kind"] == "train" and line["step"] >= first]
    return Trial(periods * steps / (times[-1] - times[0]), periods + 1, used[-1] - used[0] if used else 0.0)


def say_last_upload(bucket: Bucket) -> None:
    newest, before, *_ = in_force(read_manifests(bucket)).values()
    known, sizes = {copy for copy, _ in before.copies()}, dict[str, int]()
    for path, parts in newest.files.items():
        name = "new chunks" if "/blob-" in path else Path(path).name
        only = type(newest)(newest.run, newest.step, newest.checkpoint, {path: parts}, [])
        sizes[name] = sizes.get(name, 0) + sum(part.bytes for copy, part in only.copies() if copy not in known)
    whole = sum(part.bytes for parts in newest.files.values() for part in parts)
    sent = format_bytes(sum(sizes.values()))
    print(f"A save of {newest.step - before.step:,} steps uploads {sent} of {format_bytes(whole)}:")
    print("\n".join(f"  {name} {format_bytes(size)}" for name, size in sizes.items() if size))
    print(f"The mirror holds {format_bytes(sum(bucket.sizes(FILES).values()))}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("url", metavar="URL")
    parser.add_argument("--steps", type=int, default=2000, help=f"between saves, a multiple of {LOG_EVERY}")
    parser.add_argument("--periods", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    flags = parser.parse_args()
    print(f"On {machine.cores()} cores of {machine.cpu_model()}")
    began = time.monotonic()
    subprocess.run([*RUNNER, "--base_dir", str(flags.run), f"--mirror={flags.url}"], check=True)
    print(f"The first upload, with start-up, takes {time.monotonic() - began:.0f} s.", flush=True)
    trials: dict[str | None, list[Trial]] = {None: [], flags.url: []}
    for _ in range(flags.rounds):
        for url, done in trials.items():
            done.append(train_on(flags.run, flags.periods, flags.steps, url))
            print(f"{'With' if url else 'Without'} the mirror: {done[-1].steps_per_second:.1f} steps/s", flush=True)
    say_last_upload(Bucket(flags.url))
    plain, mirrored = (
        statistics.fmean(flags.steps / each.steps_per_second for each in done) for done in trials.values()
    )
    own = statistics.fmean(each.uploader_seconds / each.saves for each in trials[flags.url])
    print(f"A mirrored save costs {mirrored - plain:.2f} s more, or {(mirrored - plain) / 300:.2%} of five minutes.")
    print(f"The uploader takes {own:.2f} s of processor time for each save.")


if __name__ == "__main__":
    run_main(main)
