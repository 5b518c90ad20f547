"""The few things that a mirror needs of its store: to list, read, write and delete whole objects."""

import contextlib
import functools
import importlib.util
import logging
import os
import posixpath
import textwrap
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from runner.system import disk
from runner.system.console import say
from runner.system.errors import MirrorError, needs_package
from runner.system.secrets import without_secrets
from runner.system.text import is_url

_CLIENTS = {"s3": "s3fs", "gs": "gcsfs"}
# For each request. It outlasts gcsfs's own retries, whose last error tells more than a timeout does.
SECONDS_TO_ANSWER = 45.0
_QUIET_SECONDS = 5.0
# A request that carries data gets the time for it as well, at these bytes a second. The clients notice a download that
# stands still, but not an upload. So an upload is given up sooner, and the next one may then be half as fast.
_FIRST_UPLOAD_SPEED, _SLOWEST_SPEED = 2**20, 2**14
# One request for each object, since S3 bills the parts of an upload that was killed until someone aborts it.
_S3_CHUNK_BYTES = 2**32
_MAX_CAUSE = 500  # A proxy may answer with a whole page.

T = TypeVar("T")

logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback for each error that it also raises.


class _NoAnswerError(MirrorError):
    pass


class Bucket:
    """The objects below one URL, as `mirror_url` gives it. Each failure or stall of the store is a MirrorError."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._scheme, _, self._root = url.partition("://") if is_url(url) else ("file", "", url)
        self._name, _, self._prefix = self._root.partition("/")
        self._upload_speed = _FIRST_UPLOAD_SPEED
        if (client := _CLIENTS.get(self._scheme)) and not importlib.util.find_spec(client):
            raise needs_package(url, client)

    @property
    def is_folder(self) -> bool:
        return self._scheme == "file"

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Of the objects and folders directly in `folder`, by name."""
        # Where gcsfs finds nothing below the URL it looks beside it, which needs more rights.
        if self._scheme == "gs" and not folder and self._is_empty():
            return {}
        path = posixpath.join(self._root, folder).rstrip("/")
        listed = self._ask("ls", path, detail=True, may_be_missing=True) or []
        found = {each["name"].rstrip("/"): each["size"] or 0 for each in listed}
        # A store may list the marker of a folder, under the folder's own name.
        return {posixpath.basename(name): size for name, size in found.items() if name != path or size}

    def read(self, name: str, size: int = 0) -> bytes | None:
        """None if there is no such object. For a large one, give the `size` to expect."""
        data = self._ask("cat_file", f"{self._root}/{name}", more_seconds=size / _SLOWEST_SPEED, may_be_missing=True)
        return None if data is None else bytes(data)

    def write(self, name: str, data: bytes) -> None:
        path, seconds = f"{self._root}/{name}", len(data) / self._upload_speed
        options: dict[str, Any] = {"chunksize": _S3_CHUNK_BYTES} if self._scheme == "s3" else {}
        try:
            if self.is_folder:
                self._wait_for(lambda: _write_durably(Path(path), data), seconds)
            else:
                self._ask("pipe_file", path, data, more_seconds=seconds, **options)
        except _NoAnswerError:
            if len(data) > _SLOWEST_SPEED:  # A heartbeat tells nothing of the speed.
                self._upload_speed = max(self._upload_speed // 2, _SLOWEST_SPEED)
            raise

    def create(self, name: str, data: bytes) -> None:
        """Writes the object only if there is none of that name. The lease needs a store that honours this."""
        path = f"{self._root}/{name}"
        try:
            if self.is_folder:  # There fsspec would look first and then write.
                self._wait_for(lambda: _write_durably(Path(path), data, "xb"))
            else:
                self._ask("pipe_file", path, data, mode="create")
        except MirrorError:  # Each client reports the failed condition in its own way.
            if self.read(name) is None:
                raise

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            self._ask("rm_file", f"{self._root}/{name}", may_be_missing=True)

    def require_reachable(self) -> None:
        """A missing bucket, or a drive that is not mounted, lists as empty, which must not pass for a new mirror."""
        notice = threading.Timer(_QUIET_SECONDS, say, [f"Waiting for the mirror {self.url} to answer."])
        notice.start()
        try:
            if not self.is_folder:
                self._is_empty()
            elif obstacle := self._wait_for(lambda: _what_hides(Path(self._root))):
                raise MirrorError(f"Cannot reach the mirror {self.url}: {obstacle}")
        finally:
            notice.cancel()

    def overlaps(self, folder: Path) -> bool:
        if not self.is_folder:
            return False
        mirror, other = self._wait_for(Path(self._root).resolve), folder.resolve()
        return mirror.is_relative_to(other) or other.is_relative_to(mirror)

    def warn_if_deleted_objects_are_billed(self) -> None:
        if settings := self._settings_that_keep():
            say(
                f"The bucket {self._name} has {' and '.join(settings)} on, so it keeps and bills each checkpoint that "
                "the mirror deletes. That can be hundreds of GB a run. Turn it off, or see docs/mirror.md."
            )

    def make_folders(self, names: Sequence[str]) -> None:
        for name in ("", *names) if self.is_folder else ():
            self._wait_for(functools.partial(Path(self._root, name).mkdir, exist_ok=True))

    def _is_empty(self) -> bool:
        """Of a bucket. It needs only the right to list below the URL."""
        prefix = self._prefix and f"{self._prefix}/"
        ask = functools.partial(self._ask, may_be_missing=True)
        if self._scheme == "s3":
            page = ask("call_s3", "list_objects_v2", Bucket=self._name, Prefix=prefix, MaxKeys=1)
        else:
            page = ask("call", "GET", "b/{}/o", self._name, prefix=prefix, maxResults=1, json_out=True)
        if page is None:
            raise MirrorError(f"Cannot reach the mirror {self.url}: there is no bucket {self._name}.")
        return not page.keys() & {"Contents", "items", "nextPageToken"}

    def _settings_that_keep(self) -> list[str]:
        with contextlib.suppress(MirrorError):  # Reading them takes a right that a mirror does not need.
            if self._scheme == "s3":
                return ["versioning"] if self._ask("is_bucket_versioned", self._name) else []
            if self._scheme == "gs":
                found = self._ask("call", "GET", "b/{}", self._name, json_out=True)
                settings = {
                    "soft delete": int(found.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)),
                    "versioning": found.get("versioning", {}).get("enabled"),
                }
                return [name for name, is_on in settings.items() if is_on]
        return ["soft delete (unless you changed Google's default)"] if self._scheme == "gs" else []

    @functools.cached_property
    def _store(self) -> Any:
        import fsspec  # Commands that read a run import this module, and mostly need no store.

        return fsspec.filesystem(self._scheme, use_listings_cache=False)

    def _ask(self, method: str, *args: Any, more_seconds: float = 0, may_be_missing: bool = False, **more: Any) -> Any:
        """Calls the store's client. With `may_be_missing`, it gives None for what is not found."""
        # This ends a request that was given up, which would otherwise hold its data and its connection for ever.
        more |= {} if self.is_folder else {"timeout": SECONDS_TO_ANSWER + more_seconds}

        def request() -> Any:
            with contextlib.suppress(*[FileNotFoundError] if may_be_missing else []):
                return getattr(self._store, method)(*args, **more)

        return self._wait_for(request, more_seconds)

    def _wait_for(self, request: Callable[[], T], more_seconds: float = 0) -> T:
        """In a thread that can be left behind, since nothing interrupts a call to a frozen drive."""
        answer: Future[T] = Future()

        def ask() -> None:
            try:
                answer.set_result(request())
            except Exception as error:  # Each client has exceptions of its own.
                answer.set_exception(error)

        threading.Thread(target=ask, name="mirror-request", daemon=True).start()
        kind: type[MirrorError]
        try:
            return answer.result(SECONDS_TO_ANSWER + more_seconds)
        except TimeoutError:
            kind, cause = _NoAnswerError, "it does not answer in time"
        except Exception as error:
            said = without_secrets(f"{type(error).__name__}: {error}")
            kind, cause = MirrorError, textwrap.shorten(said, _MAX_CAUSE).rstrip(".")
        # A client reads its credentials only once, and they may have been renewed since.
        if store := vars(self).pop("_store", None):
            store.clear_instance_cache()
        raise kind(f"Cannot reach the mirror {self.url}: {cause}.", summary=cause)


def _what_hides(mirror: Path) -> str:
    if drive := disk.unmounted_drive(mirror):
        return f"{drive} is not mounted. Mount it."
    return "" if os.path.isdir(mirror.parent) else f"there is no folder {mirror.parent}. Mount or create it."


def _write_durably(path: Path, data: bytes, mode: str = "wb") -> None:
    with path.open(mode) as file:
        file.write(data)
    disk.sync_path(path)
    disk.sync_path(path.parent)
