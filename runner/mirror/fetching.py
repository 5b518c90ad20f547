"""Finds the newest intact checkpoint of a folder and its mirror, and brings the folder up to it.

What is fetched waits in a scratch folder until the verdict is in, so that a refusal leaves the run untouched.
"""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.mirror.manifest import LOOSE_FILES, Part
from runner.mirror.view import View, begins_with, holds
from runner.storage.checkpoint import Checkpoint, damage_of
from runner.storage.layout import CHECKPOINTS, CONFIG, METRICS, WITNESSES
from runner.storage.record import Bookkeeping, Record, inexact_from
from runner.storage.run_folder import RunFolder
from runner.storage.saved_run import Recovered, SavedRun
from runner.system.console import say
from runner.system.errors import DamageError, RefusedError

# In a history entry: the steps of the mirror's checkpoints that this start found damaged.
_DAMAGED_IN_MIRROR = "damaged_in_mirror"
_ORDER_IN_A_STEP = {"episode": 0, "train": 1, "eval": 2}


class Fetch:
    """Raises RefusedError unless `run` and the `view` of its mirror hold one and the same run."""

    def __init__(self, run: SavedRun, view: View) -> None:
        self._run, self._view = run, view
        view.fetch_manifests()
        self._ours, self._theirs = run.checkpoints("step"), self._readable_in_mirror()
        if self._ours:
            _require_one_history(
                str(run), self._ours[0].record, view.bucket.url, [each.record for each in self._theirs]
            )
        self.recovered = self._newest_intact()
        self.is_fetched = self.recovered.checkpoint in self._theirs
        view.fetch(self._wanted_policies(), [entry.path for entry in run.entries()])
        # The mirror's log may run on past its checkpoint, so this also fails for some logs that are intact.
        self._is_log_wanted = self.is_fetched or not begins_with(run.path / METRICS, view.files.get(METRICS, []))
        view.fetch(LOOSE_FILES if self.is_fetched else [METRICS] if self._is_log_wanted else [])
        checkpoint = self.recovered.checkpoint
        if not checkpoint.is_whole and any(
            each.is_whole and each.record.step == checkpoint.record.step for each in self._theirs
        ):
            say(f"{run} was pruned, and its mirror not yet. To train on from the mirror, use another --base_dir.")

    def adopt(self, folder: RunFolder) -> Checkpoint:
        """Moves what was fetched into the run, and returns the recovered checkpoint there.

        The checkpoint comes after its log and policies, unless the folder needs it in order to count as a run.
        """
        checkpoint, policies = self.recovered.checkpoint, self._intact_policies()
        if any(folder.path.glob(f"{CHECKPOINTS}/*")):
            self._adopt_policies(folder, policies)
            self._adopt_logs(folder)
            path = folder.take_checkpoint(checkpoint) if self.is_fetched else checkpoint.path
        else:
            folder.take_checkpoints(self._view.run, [*policies, checkpoint.path])
            self._adopt_logs(folder)
            path = folder.path / CHECKPOINTS / checkpoint.path.name
        shutil.rmtree(self._view.folder, ignore_errors=True)
        return dataclasses.replace(checkpoint, location=self._run.location.at(path))

    def _readable_in_mirror(self) -> list[Checkpoint]:
        listed = {self._view.folder / each.checkpoint for each in self._view.current}
        return [each for each in self._view.run.checkpoints("step") if each.path in listed]

    def _newest_intact(self) -> Recovered:
        url, problems = self._view.bucket.url, list[str]()
        ours = self._run.entries("step")
        damaged = {each.path for each in ours} - {each.path for each in self._ours}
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
                recovered = Recovered.read(checkpoint)
            except DamageError as error:
                problems.append(error.message)
                damaged.add(checkpoint.path)
                say(f"Damaged: {problems[-1]}")
                continue
            step = checkpoint.record.step
            recovered.damaged = [each.path for each in ours if each.path in damaged and each.step >= step]
            recovered.notes = {} if is_ours else {"from_mirror": True}
            if newer := [each.step for each in self._view.current if each.step > step]:
                recovered.notes[_DAMAGED_IN_MIRROR] = newer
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
            ours = self._run.path / CHECKPOINTS / name
            is_same = all(holds(ours / file, part) for file, part in files.items())
            if not is_same and (self.is_fetched or (ours.exists() and damage_of(ours))):
                wanted += [f"{CHECKPOINTS}/{name}/{file}" for file in files]
        self._policy_folders = {self._view.folder / Path(path).parent for path in wanted}
        return wanted

    def _intact_policies(self) -> list[Path]:
        intact = [path for path in sorted(self._policy_folders) if not damage_of(path)]
        for path in self._policy_folders.difference(intact):
            say(f"Damaged: the policy {path.name} in {self._view.bucket.url}. The run goes on without it.")
        return intact

    def _adopt_policies(self, folder: RunFolder, fetched: list[Path]) -> None:
        names = {path.name for path in fetched}
        for entry in self._run.entries():
            is_of_another_past = self.is_fetched and entry.kind != "step" and entry.path.name not in self._policies()
            if entry.path.name in names or is_of_another_past:
                folder.set_aside([entry.path], "damaged" if damage_of(entry.path) else "superseded")
        for path in fetched:
            folder.take(path, folder.path / CHECKPOINTS / path.name)

    def _merged_log(self) -> list[dict[str, Any]]:
        """The log of the recovered checkpoint's side, repaired from the other side's where their histories agree."""
        step, scratch = self.recovered.checkpoint.record.step, self._view.run
        agreed = _agreed_until(self._ours[0].record, self._theirs[0].record) if self._ours and self._theirs else -1
        own, other = (scratch, self._run) if self.is_fetched else (self._run, scratch)
        lines = _lines(own, step)
        spare = {key: line for key, line in _lines(other, min(step, agreed)).items() if "final" not in line}
        # Only the mirror's lines have checksums.
        return [line for _, line in sorted((spare | lines if self.is_fetched else lines | spare).items())]

    def _adopt_logs(self, folder: RunFolder) -> None:
        scratch = self._view.folder
        if self.is_fetched and (scratch / METRICS).exists() and not (folder.path / METRICS).exists():
            folder.take(scratch / METRICS, folder.path / METRICS)  # There is nothing to merge it with.
        elif self._is_log_wanted:
            folder.replace_log(self._merged_log())
        if self.is_fetched:
            folder.add_code(self._view.run.code())
            for name in (CONFIG, WITNESSES):
                if holds(scratch / name, self._view.files.get(name, [Part("", 0)])[0]):
                    folder.take(scratch / name, folder.path / name)


def _lines(run: SavedRun, until: int) -> dict[tuple[int, int], dict[str, Any]]:
    lines = run.lines() if (run.path / METRICS).exists() else ()
    return {(line["step"], _ORDER_IN_A_STEP.get(line["kind"], 0)): line for line in lines if line["step"] <= until}


def _require_one_history(folder: str, ours: Record, url: str, mirrored: Sequence[Record]) -> None:
    """Either may be ahead. Both may have gone on from one checkpoint, as long as neither changed a bit."""
    ways_out = (
        "To go on with the folder's:  use another --mirror\nTo go on with the mirror's:  use another --base_dir, "
        "or move this folder away"
    )
    if mirrored and mirrored[0].run != ours.run:
        raise RefusedError(
            f"The mirror {url} holds another run than {folder}, so nothing was written.\n"
            f"  folder  {_describe_run(ours)}\n  mirror  {_describe_run(mirrored[0])}\n{ways_out}"
        )
    for theirs in mirrored:
        shared = _shared_events(ours.history, theirs.history)
        own, other = ours.history[shared:], theirs.history[shared:]
        if any(theirs.step in event.get(_DAMAGED_IN_MIRROR, ()) for event in own):
            continue
        is_ancestor = (not own and (not other or ours.step <= other[0]["step"])) or (
            not other and theirs.step <= own[0]["step"]
        )
        if not is_ancestor and inexact_from([*own, *other]) is not None:
            raise RefusedError(
                f"The history of {folder} has diverged from that of its mirror {url}, so nothing was written.\n"
                f"  folder  {_describe_branch(ours, own)}\n  mirror  {_describe_branch(theirs, other)}\n{ways_out}"
            )
        return


def _agreed_until(one: Record, other: Record) -> int:
    """The last step that both have from the same start."""
    shared = _shared_events(one.history, other.history)
    return min(one.step, other.step, *(event["step"] for each in (one, other) for event in each.history[shared:]))


def _shared_events(one: list[dict[str, Any]], other: list[dict[str, Any]]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))


def _describe_run(record: Record) -> str:
    first, values = record.history[0], record.fingerprint
    return (
        f"{values['agent']} on {values['env.id']}, seed {values['seed']}, at step {record.step:,}; "
        f"started {first['time']} on {first['host']} (run {record.run})"
    )


def _describe_branch(record: Record, events: list[dict[str, Any]]) -> str:
    changes = [
        f"resumed at step {event['step']:,} on {event['host']} "
        + (
            f"with --accept {' '.join(event['accepted'])}"
            if event.get("accepted")
            else "with different rounding or restarted episodes"
        )
        for event in events
        if inexact_from([event]) is not None
    ]
    return f"at step {record.step:,}; {'; '.join(changes) or 'trained on unchanged'}"
