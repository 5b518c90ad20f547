"""The few things that a mirror needs of its store: to list, read, write and delete whole objects."""

import contextlib
import importlib.util
import os
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import fsspec

from runner.system import disk
from runner.system.errors import MirrorError, pip_install, require
from runner.system.urls import is_url, without_secrets

CLIENTS = {"s3": "s3fs>=2025.9", "gs": "gcsfs>=2025.9"}
# One request for each object, since S3 bills the parts of an upload that was killed until someone aborts it.
_S3_CHUNK_BYTES = 2**32


class Bucket:
    """The objects below one URL, as `mirror_url` gives it. Each failure of the store is a MirrorError."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._scheme, _, self._root = url.partition("://") if is_url(url) else ("file", "", url)
        if client := CLIENTS.get(self._scheme):
            package = client.partition(">")[0]
            require(importlib.util.find_spec(package), f"{url} needs {package}. To install it:  {pip_install(client)}")
        with self._reaching():
            self._store: Any = fsspec.filesystem(self._scheme, use_listings_cache=False)

    @property
    def is_folder(self) -> bool:
        return self._scheme == "file"

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Of the objects and folders directly in `folder`, by name."""
        path = posixpath.join(self._root, folder).rstrip("/")
        with self._reaching(), contextlib.suppress(FileNotFoundError):
            found = {each["name"].rstrip("/"): each["size"] or 0 for each in self._store.ls(path, detail=True)}
            # A store may list the marker of a folder, under the folder's own name.
            return {posixpath.basename(name): size for name, size in found.items() if name != path or size}
        return {}

    def read(self, name: str) -> bytes | None:
        """None if there is no such object."""
        with self._reaching(), contextlib.suppress(FileNotFoundError):
            return bytes(self._store.cat_file(f"{self._root}/{name}"))
        return None

    def write(self, name: str, data: bytes) -> None:
        path = f"{self._root}/{name}"
        with self._reaching():
            self._store.pipe_file(path, data, **({"chunksize": _S3_CHUNK_BYTES} if self._scheme == "s3" else {}))
            if self.is_folder:
                disk.sync_path(Path(path))
                disk.sync_path(Path(path).parent)

    def create(self, name: str, data: bytes) -> None:
        """Writes the object only if there is none of that name."""
        path = f"{self._root}/{name}"
        try:
            with self._reaching():
                if self.is_folder:  # There fsspec would look first and then write.
                    with open(path, "xb") as file:
                        file.write(data)
                else:
                    self._store.pipe_file(path, data, mode="create")
        except MirrorError:  # Each client reports the failed condition in its own way.
            if self.read(name) is None:
                raise

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with self._reaching(), contextlib.suppress(FileNotFoundError):
                self._store.rm_file(f"{self._root}/{name}")

    def require_reachable(self) -> None:
        """A missing bucket, or a drive that is not mounted, lists as empty, which must not pass for a new mirror."""
        if self.is_folder:
            if drive := disk.unmounted_drive(Path(self._root)):
                raise MirrorError(f"Cannot reach the mirror {self.url}: {drive} is not mounted. Mount it.")
            if not os.path.isdir(parent := os.path.dirname(self._root)):
                raise MirrorError(
                    f"Cannot reach the mirror {self.url}: there is no folder {parent}. Mount or create it."
                )
            return
        bucket, _, prefix = self._root.partition("/")
        with self._reaching():
            if self._scheme == "s3":
                self._store.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix and f"{prefix}/", MaxKeys=1)
            else:
                self._store.ls(bucket)

    def make_folders(self, names: Sequence[str]) -> None:
        with self._reaching():
            for name in ("", *names) if self.is_folder else ():
                Path(self._root, name).mkdir(exist_ok=True)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each client has exceptions of its own.
            cause = without_secrets(f"{type(error).__name__}: {error}").splitlines()[0].rstrip(".")
            raise MirrorError(f"Cannot reach the mirror {self.url}: {cause}.", summary=cause) from None
