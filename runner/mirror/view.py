"""A mirror's run as a local folder, into which files are fetched only when they are wanted."""

import contextlib
import hashlib
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runner.mirror.bucket import Bucket
from runner.mirror.manifest import FILES, FOLDERS, Copy, Part, in_force, read_manifests
from runner.storage.layout import MANIFEST, Location, StandIn, without_litter
from runner.storage.saved_run import SavedRun
from runner.system import disk
from runner.system.errors import require

_DOWNLOADS_AT_ONCE = 4


class View:
    """A file whose object is damaged is fetched as it is, so that reading it names the damage as usual.

    Attributes:
        manifests: All of the mirror's, newest first. `current` has those that are in force.
        files: The parts of each file, by its path in the run.
        damaged: The names of the objects that were found not to hold what they should.
    """

    def __init__(self, bucket: Bucket, folder: Path) -> None:
        self.bucket, self.folder = bucket, folder
        self.run = SavedRun(Location(folder, StandIn(folder, bucket.url)))
        self.damaged: set[str] = set()
        self._fetched: dict[tuple[Part, ...], Path] = {}
        self._read_manifests()

    def catch_up(self) -> bool:
        """Follows a live writer, by removing the checkpoints that it has pruned. Returns whether it had moved on."""
        before = self.manifests.keys()
        self._read_manifests()
        if self.manifests.keys() == before:
            return False
        for entry in self.run.entries():
            if f"{entry.path.relative_to(self.folder)}/{MANIFEST}" not in self.files:
                shutil.rmtree(entry.path)
        self._fetched.clear()
        return True

    def check_newest(self) -> None:
        """Reads the newest manifest's objects, and adds those that fail their checksum to `damaged`."""
        self._list_objects()
        for part in {part for each in self.current[:1] for _, part in each.copies()}:
            for name in self._names[part.sha256]:
                if not part.matches(self.bucket.read(f"{FILES}/{name}", part.bytes) or b""):
                    self.damaged.add(name)

    def _read_manifests(self) -> None:
        self.manifests = read_manifests(self.bucket)
        self.current = list(in_force(self.manifests).values())
        self.files: dict[str, list[Part]] = dict(self.current[0].files) if self.current else {}
        for older in self.current[1:]:
            self.files |= {path: each for path, each in older.files.items() if path.startswith(f"{older.checkpoint}/")}
        self._names: dict[str, list[str]] = defaultdict(list)

    def _list_objects(self) -> None:
        for name in self.bucket.sizes(FILES) if not self._names else ():
            if copy := Copy.named(name):
                self._names[copy.sha256].append(name)

    def require_ours(self) -> None:
        foreign = set(without_litter(self.bucket.sizes())) - set(FOLDERS)
        require(
            self.manifests or not foreign,
            f"--mirror {self.bucket.url} holds files that are not the mirror of one run, so nothing was written. "
            f"Choose a new or empty place, such as {self.bucket.url}/run.",
        )

    def fetch_manifests(self) -> None:
        self.fetch([path for path in self.files if path.endswith(f"/{MANIFEST}")])

    def fetch(self, paths: Iterable[str], donors: Sequence[Path] = ()) -> None:
        """`donors` are local checkpoints, whose intact files spare a download."""
        paths = [path for path in paths if path in self.files]
        if paths:
            self._list_objects()
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(lambda path: self._fetch(path, donors), paths))

    def read(self, part: Part) -> bytes | None:
        """The content from any intact object, or else from a damaged one. None if there is no object."""
        data = None
        for name in self._names[part.sha256]:
            data = self.bucket.read(f"{FILES}/{name}", part.bytes)
            if data is not None and part.matches(data):
                break
            self.damaged.add(name)
        return data

    def _fetch(self, path: str, donors: Sequence[Path]) -> None:
        target, parts = self.folder / path, tuple(self.files[path])
        if self._fetched.get(parts) == target:
            return
        at_hand = [target, *filter(None, [self._fetched.get(parts)]), *(folder / target.name for folder in donors)]
        source = next((each for each in at_hand if len(parts) == 1 and holds(each, parts[0])), None)
        with disk.writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            if source != target:
                target.unlink(missing_ok=True)
                self._fill(target, parts, source)
        self._fetched[parts] = target

    def _fill(self, target: Path, parts: Sequence[Part], source: Path | None) -> None:
        if source:
            disk.link_or_copy(source, target)
            return
        found = [self.read(part) for part in parts]
        if target.suffix == ".jsonl":  # An altered line may still parse, so a gap is better.
            intact = (data for data, part in zip(found, parts, strict=True) if data and part.matches(data))
            disk.write_file(target, intact)
        elif found[0] is not None:
            disk.write_file(target, [found[0]])


def begins_with(file: Path, parts: Sequence[Part]) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as opened:
        return all(part.matches(opened.read(part.bytes)) for part in parts)
    return False


def holds(file: Path, part: Part) -> bool:
    with contextlib.suppress(OSError):
        if file.is_file() and file.stat().st_size == part.bytes:
            with file.open("rb") as opened:
                return hashlib.file_digest(opened, "sha256").hexdigest() == part.sha256
    return False
