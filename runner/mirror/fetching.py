"""Finds the newest intact checkpoint of a folder and its mirror, and brings the folder up to it.

What is fetched waits in a scratch folder until the verdict is in, so that a refusal leaves the run untouched.
"""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

from runner.mirror.lineage import DAMAGED_IN_MIRROR, agreed_until, require_one_history
from runner.mirror.manifest import LOOSE_FILES, Part
from runner.mirror.view import View, begins_with, holds
from runner.storage import code_archive
from runner.storage.checkpoint import catalog, recovery
from runner.storage.checkpoint.bookkeeping import Bookkeeping
from runner.storage.checkpoint.catalog import CHECKPOINTS
from runner.storage.checkpoint.files import Checkpoint
from runner.storage.checkpoint.manifest import MANIFEST
from runner.storage.checkpoint.recovery import Recovered
from runner.storage.metrics_reader import read_lines
from runner.storage.run_folder import CONFIG, METRICS
from runner.storage.witnesses import WITNESSES
from runner.system import disk
from runner.system.console import say
from runner.system.errors import DamageError

SCRATCH = ".tmp-mirror"

_ORDER_IN_A_STEP = {"episode": 0, "train": 1, "eval": 2}


class Fetch:
    """`run` is the folder, `shown` its name in messages, and `view` its mirror."""

    def __init__(self, run: Path, shown: Path, view: View) -> None:
        self._run, self._view = run, view
        view.fetch_manifests()
        self._ours, self._theirs = catalog.readable(run, "step"), self._readable_in_mirror()
        if self._ours:
            require_one_history(
                str(shown), self._ours[0].record, view.bucket.url, [each.record for each in self._theirs]
            )
        self.recovered = self._newest_intact()
        self.is_fetched = self.recovered.checkpoint in self._theirs
        view.fetch(self._wanted_policies(), [entry.path for entry in catalog.entries(run)])
        # The mirror's log may run on past its checkpoint, so this also fails for some logs that are intact.
        self._is_log_wanted = self.is_fetched or not begins_with(run / METRICS, view.files.get(METRICS, []))
        view.fetch(LOOSE_FILES if self.is_fetched else [METRICS] if self._is_log_wanted else [])
        checkpoint = self.recovered.checkpoint
        if not checkpoint.is_whole and any(
            each.is_whole and each.record.step == checkpoint.record.step for each in self._theirs
        ):
            say(f"{shown} was pruned, and its mirror not yet. To train on from the mirror, use another --base_dir.")

    def adopt(self) -> Checkpoint:
        """Moves what was fetched into the run, and returns the recovered checkpoint there.

        The checkpoint comes after its log and policies, unless the folder needs it in order to count as a run.
        """
        scratch, checkpoint = self._view.folder, self.recovered.checkpoint
        policies = self._intact_policies()
        with disk.writing(self._run):
            for path in (*policies, *([checkpoint.path] if self.is_fetched else [])):
                disk.sync_path(path)
            if catalog.entries(self._run) or any(self._run.glob(f"{CHECKPOINTS}/*")):
                self._adopt_policies(policies)
                self._adopt_logs()
                path = (
                    catalog.next_path(self._run, "step", checkpoint.record.step) if self.is_fetched else checkpoint.path
                )
                disk.rename(checkpoint.path, path)
            else:
                for entry in catalog.entries(scratch):
                    if entry.path not in (checkpoint.path, *policies):
                        shutil.rmtree(entry.path)
                disk.sync_path(scratch / CHECKPOINTS)
                disk.rename(scratch / CHECKPOINTS, self._run / CHECKPOINTS)
                self._adopt_logs()
                path = self._run / CHECKPOINTS / checkpoint.path.name
            disk.sync_path(self._run / CHECKPOINTS)
            disk.sync_path(self._run)
        shutil.rmtree(scratch, ignore_errors=True)
        return dataclasses.replace(checkpoint, path=path)

    def _readable_in_mirror(self) -> list[Checkpoint]:
        listed = {self._view.folder / each.checkpoint for each in self._view.current}
        return [each for each in catalog.readable(self._view.folder, "step") if each.path in listed]

    def _newest_intact(self) -> Recovered:
        url, problems = self._view.bucket.url, list[str]()
        ours = catalog.entries(self._run, "step")
        damaged = {
            each.path: f"{each.path / MANIFEST} is damaged." for each in ours if each.path not in _paths(self._ours)
        }
        for checkpoint in sorted([*self._ours, *self._theirs], key=self._progress, reverse=True):
            is_ours = checkpoint in self._ours
            if not is_ours:
                say(f"Fetching step {checkpoint.record.step:,} from {url}.")
                place = checkpoint.path.relative_to(self._view.folder)
                self._view.fetch(
                    (f"{place}/{name}" for name in checkpoint.manifest.files), [each.path for each in ours]
                )
            # A chunk could be rebuilt from the parity, but the mirror's copy also helps where two are damaged.
            found = checkpoint.damage() if is_ours and self._is_mirrored(checkpoint) else []
            try:
                if found:
                    raise DamageError(found[0])
                if not is_ours:
                    checkpoint.repair()
                recovered = recovery.recover(checkpoint)
            except DamageError as error:
                problems.append(error.message.replace(str(self._view.folder), url))
                damaged |= {checkpoint.path: error.message} if is_ours else {}
                say(f"Damaged: {problems[-1]}")
                continue
            step = checkpoint.record.step
            recovered.damaged = {
                each.path: damaged[each.path] for each in ours if each.path in damaged and each.step >= step
            }
            recovered.notes = {} if is_ours else {"from_mirror": True}
            if newer := [each.step for each in self._view.current if each.step > step]:
                recovered.notes[DAMAGED_IN_MIRROR] = newer
            return recovered
        lines = [
            f"Cannot resume {self._run}: neither it nor its mirror {url} has an intact checkpoint. Nothing was deleted."
        ]
        lines += [f"  {problem}" for problem in problems or ["The mirror's manifests are damaged or gone."]]
        lines.append("Restore the files from a copy, or start again with --fresh and another --mirror.")
        raise DamageError("\n".join(lines))

    def _progress(self, checkpoint: Checkpoint) -> tuple[int, ...]:
        record = checkpoint.record
        bookkeeping = Bookkeeping.read(record.bookkeeping)
        return record.step, len(record.history), bookkeeping.log_lines, checkpoint in self._ours

    def _is_mirrored(self, checkpoint: Checkpoint) -> bool:
        return any(each.manifest == checkpoint.manifest for each in self._theirs)

    def _policies(self) -> dict[str, dict[str, Part]]:
        """The files of the mirror's best and milestone policies, by the name of their folder."""
        found: dict[str, dict[str, Part]] = {}
        for path, parts in self._view.files.items():
            if path.startswith((f"{CHECKPOINTS}/best-", f"{CHECKPOINTS}/milestone-")):
                found.setdefault(Path(path).parent.name, {})[Path(path).name] = parts[0]
        return found

    def _wanted_policies(self) -> list[str]:
        """With the mirror's checkpoint come all its policies. Otherwise only damaged ones are repaired."""
        wanted = []
        for name, files in self._policies().items():
            ours = self._run / CHECKPOINTS / name
            is_same = all(holds(ours / file, part) for file, part in files.items())
            if not is_same and (self.is_fetched or (ours.exists() and recovery.damage_of(ours))):
                wanted += [f"{CHECKPOINTS}/{name}/{file}" for file in files]
        self._policy_folders = {self._view.folder / Path(path).parent for path in wanted}
        return wanted

    def _intact_policies(self) -> list[Path]:
        intact = [path for path in sorted(self._policy_folders) if not recovery.damage_of(path)]
        for path in self._policy_folders.difference(intact):
            say(f"Damaged: the policy {path.name} in {self._view.bucket.url}. The run goes on without it.")
        return intact

    def _adopt_policies(self, fetched: list[Path]) -> None:
        names = {path.name for path in fetched}
        for entry in catalog.entries(self._run):
            is_of_another_past = self.is_fetched and entry.kind != "step" and entry.path.name not in self._policies()
            if entry.path.name in names or is_of_another_past:
                label = "damaged" if recovery.damage_of(entry.path) else "superseded"
                disk.rename(entry.path, disk.unused_name(entry.path.with_name(f"{label}-{entry.path.name}")))
        for path in fetched:
            disk.rename(path, self._run / CHECKPOINTS / path.name)

    def _merged_log(self) -> list[dict[str, Any]]:
        """The log of the recovered checkpoint's side, repaired from the other side's where their histories agree."""
        step, scratch = self.recovered.checkpoint.record.step, self._view.folder
        agreed = agreed_until(self._ours[0].record, self._theirs[0].record) if self._ours and self._theirs else -1
        own, other = (scratch, self._run) if self.is_fetched else (self._run, scratch)
        lines = _lines(own, step)
        spare = {key: line for key, line in _lines(other, min(step, agreed)).items() if "final" not in line}
        # Only the mirror's lines have checksums.
        return [line for _, line in sorted((spare | lines if self.is_fetched else lines | spare).items())]

    def _adopt_logs(self) -> None:
        scratch = self._view.folder
        if self.is_fetched and (scratch / METRICS).exists() and not (self._run / METRICS).exists():
            disk.rename(scratch / METRICS, self._run / METRICS)  # There is nothing to merge it with.
        elif self._is_log_wanted:
            encoded = (json.dumps(line).encode() + b"\n" for line in self._merged_log())
            disk.replace_file(self._run / METRICS, disk.in_batches(encoded))
        if self.is_fetched:
            code_archive.add(self._run, code_archive.read(scratch))
            for name in (CONFIG, WITNESSES):
                if holds(scratch / name, self._view.files.get(name, [Part("", 0)])[0]):
                    disk.rename(scratch / name, self._run / name)


def _lines(run: Path, until: int) -> dict[tuple[int, int], dict[str, Any]]:
    lines = read_lines(run) if (run / METRICS).exists() else ()
    return {(line["step"], _ORDER_IN_A_STEP.get(line["kind"], 0)): line for line in lines if line["step"] <= until}


def _paths(checkpoints: list[Checkpoint]) -> set[Path]:
    return {each.path for each in checkpoints}
