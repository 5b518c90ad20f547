"""Opens a PATH that may be a mirror. Ordinary paths load nothing of the stores' clients."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from runner.storage.checkpoint.catalog import CHECKPOINTS
from runner.system.text import ALIASES, is_url, mirror_url

# In place of the log: enough of its end for `status`.
END_OF_LOG = "the end of the log"


def as_folder(
    given: str | os.PathLike[str], files: Sequence[str] = (), *, may_be_empty: bool = False
) -> contextlib.AbstractContextManager[Path]:
    """`files` are those beside the checkpoints that will be read."""
    text = os.fspath(given)
    if not (is_url(text) or _holds_mirrors(Path(text).expanduser())):
        return contextlib.nullcontext(Path(text).expanduser())
    from runner.mirror.reading import opened

    return opened(text, files, may_be_empty=may_be_empty)


def as_opened(given: str) -> Path:
    """The local folder for a path, or for a URL at or below one that is open."""
    for folder, url in ALIASES.items():
        if f"{mirror_url(given)}/".startswith(f"{url}/"):
            return Path(folder + mirror_url(given).removeprefix(url))
    return Path(given).expanduser()


def _holds_mirrors(folder: Path) -> bool:
    """Whether it is a mirror in a plain folder, or has some below it and no run."""
    for depth in ("", "*/", "*/*/", "*/*/*/"):
        with contextlib.suppress(OSError):
            if any(folder.glob(f"{depth}{CHECKPOINTS}")):
                return False
            if any(os.path.isdir(each.with_name("manifests")) for each in folder.glob(f"{depth}writers")):
                return True
    return False
