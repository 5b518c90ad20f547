"""Lets the commands and functions that read a run take a mirror in its place."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runner.mirror import lease
from runner.mirror.bucket import Bucket
from runner.mirror.manifest import LOOSE_FILES, MANIFESTS, WRITERS
from runner.mirror.view import View
from runner.storage.layout import CHECKPOINT_NAME, CHECKPOINTS, MANIFEST, METRICS, TOKEN, Location, StandIn
from runner.system.errors import DamageError, require
from runner.system.text import is_url, mirror_url

# In place of the log: enough of its end for `status`.
END_OF_LOG = "the end of the log"

_MAX_DEPTH, _RUNS_AT_ONCE = 3, 8
_IN_A_CHECKPOINT = re.compile(rf"(?P<url>.*)/(?P<inner>{CHECKPOINTS}/{CHECKPOINT_NAME.pattern})(?:/.*)?")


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
