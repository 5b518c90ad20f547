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
from runner.mirror.places import END_OF_LOG
from runner.mirror.view import View
from runner.storage.checkpoint import catalog
from runner.storage.checkpoint.catalog import CHECKPOINTS
from runner.storage.checkpoint.files import FETCHERS
from runner.storage.checkpoint.manifest import MANIFEST
from runner.storage.lock import TOKEN
from runner.storage.run_folder import METRICS
from runner.system.errors import DamageError, require
from runner.system.text import ALIASES, mirror_url

_MAX_DEPTH, _RUNS_AT_ONCE = 3, 8
_IN_A_CHECKPOINT = re.compile(rf"(?P<url>.*)/(?P<inner>{CHECKPOINTS}/{catalog.NAME.pattern})(?:/.*)?")


@contextlib.contextmanager
def opened(given: str, files: Sequence[str] = (), *, may_be_empty: bool = False) -> Iterator[Path]:
    """Yields a scratch folder with a local view of the mirrors at or below `given`. Messages show it as that URL.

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

        ALIASES[str(root)] = url
        FETCHERS.append(fetch)
        try:
            yield root / inner
        finally:
            FETCHERS.remove(fetch)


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
