"""A mirror's run as a local folder, into which files are fetched only when they are wanted.

So the commands and functions that read a run can take a mirror in its place.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runner.mirror import lease
from runner.mirror.bucket import Bucket
from runner.mirror.manifest import FILES, FOLDERS, LOOSE_FILES, MANIFESTS, WRITERS, Copy, Part, in_force, read_manifests
from runner.storage.layout import (
    CHECKPOINT_NAME,
    CHECKPOINTS,
    MANIFEST,
    METRICS,
    TOKEN,
    Location,
    StandIn,
    without_litter,
)
from runner.storage.saved_run import SavedRun
from runner.system import disk
from runner.system.errors import DamageError, require
from runner.system.text import is_url, mirror_url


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


_DOWNLOADS_AT_ONCE = 4

# In place of the log: enough of its end for `status`.
END_OF_LOG = "the end of the log"

_MAX_DEPTH, _RUNS_AT_ONCE = 3, 8
_IN_A_CHECKPOINT = re.compile(rf"(?P<url>.*)/(?P<inner>{CHECKPOINTS}/{CHECKPOINT_NAME.pattern})(?:/.*)?")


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


def opened(
    given: str | os.PathLike[str], files: Sequence[str] = (), *, may_be_empty: bool = False
) -> contextlib.AbstractContextManager[Location]:
    """A path or a URL, as a local one. `files` are those beside the checkpoints that will be read."""
    text = os.fspath(given)
    if is_url(text) or _holds_mirrors(Path(text).expanduser()):
        return _viewed(text, files, may_be_empty=may_be_empty)
    return contextlib.nullcontext(Location(Path(text).expanduser()))


def as_opened(given: str, among: Sequence[Location]) -> Location:
    """A path, or a URL at or below one of those that are open."""
    for location in among:
        if location.stand_in and f"{mirror_url(given)}/".startswith(f"{location.stand_in.name}/"):
            return location.at(
                Path(f"{location.stand_in.folder}{mirror_url(given).removeprefix(location.stand_in.name)}")
            )
    return Location(Path(given).expanduser())


@contextlib.contextmanager
def _viewed(given: str, files: Sequence[str], *, may_be_empty: bool) -> Iterator[Location]:
    """A scratch folder that stands for the mirrors at or below `given`.

    It holds their checkpoints' manifests and these `files`. A checkpoint's other files are fetched as they are read.
    """
    url, inner = mirror_url(given), ""
    if found := _IN_A_CHECKPOINT.fullmatch(url):
        url, inner = found["url"], found["inner"]
    Bucket(url).require_reachable()
    with tempfile.TemporaryDirectory(prefix="mirror-") as scratch:
        root = Path(scratch, url.rpartition("/")[2])

        def view_of(place: str) -> View:
            view = View(Bucket(url + place), Path(f"{root}{place}"))
            if view.manifests and not view.current:
                raise DamageError(f"The manifests of the mirror {view.bucket.url} are damaged.")
            _fill(view, files)
            while not _is_filled(view, files) and view.catch_up():
                _fill(view, files)
            return view

        with ThreadPoolExecutor(_RUNS_AT_ONCE) as pool:
            views = [view for view in pool.map(view_of, _mirrors_below(url, "")) if view.current]
        require(views or may_be_empty, f"There is no mirror of a run at or below {url}.")

        def fetch(path: Path) -> None:
            for view in views:
                if path.is_relative_to(view.folder):
                    view.fetch([str(path.relative_to(view.folder))])
                    while not path.exists() and view.catch_up():
                        view.fetch_manifests()
                        if not path.parent.exists() and _is_filled(view, ()):
                            break  # Its checkpoint was pruned, which readers of a live run expect.

        yield Location(root / inner, StandIn(root, url, fetch))


def _holds_mirrors(folder: Path) -> bool:
    """Whether it is a mirror in a plain folder, or has some below it and no run."""
    for depth in ("", "*/", "*/*/", "*/*/*/"):
        with contextlib.suppress(OSError):
            if any(folder.glob(f"{depth}{CHECKPOINTS}")):
                return False
            if any(os.path.isdir(each.with_name(MANIFESTS)) for each in folder.glob(f"{depth}{WRITERS}")):
                return True
    return False


def _mirrors_below(url: str, place: str) -> list[str]:
    if not Bucket(url).is_folder or os.path.isdir(url + place):
        found = Bucket(url + place).sizes()
        if {MANIFESTS, WRITERS} & found.keys() and not found.keys() & set(LOOSE_FILES):
            return [place]
        if place.count("/") < _MAX_DEPTH:
            # A store lists its folders with no size.
            inner = (name for name, size in sorted(found.items()) if Bucket(url).is_folder or not size)
            return [
                each for name in inner if name not in ("", ".", "..") for each in _mirrors_below(url, f"{place}/{name}")
            ]
    return []


def _is_filled(view: View, files: Sequence[str]) -> bool:
    wanted = (path for path in view.files if path.endswith(f"/{MANIFEST}") or path in files)
    sizes = {view.folder / path: sum(part.bytes for part in view.files[path]) for path in wanted}
    return all(file.exists() and file.stat().st_size == size for file, size in sizes.items())


def _fill(view: View, files: Sequence[str]) -> None:
    view.fetch_manifests()
    if END_OF_LOG in files and view.current:
        view.files[METRICS] = view.files.get(METRICS, [])[-2:]
        view.fetch([METRICS])
        holder = lease.holder_of(view.bucket)
        if holder.facts and not holder.facts.get("released"):
            (view.folder / TOKEN).write_text(json.dumps(holder.facts))
            os.utime(view.folder / TOKEN, (float(holder.facts.get("time", 0)),) * 2)
    view.fetch(files)
