"""What is known about installed packages, by the name under which they are imported."""

import contextlib
import functools
import importlib.metadata
import sys
from typing import Any

from runner.backends import lookup
from runner.system.project import is_installed, source_file


@functools.cache
def is_unreleased(package: str) -> bool:
    """Whether it was installed from a repository or a folder, or just copied, so that its version says nothing."""
    file = None if package in (*sys.stdlib_module_names, *lookup.MODULES.values(), "gin") else source_file(package)
    if file is None or not is_installed(file) or file.is_relative_to("/usr/lib"):
        return False
    for name in distributions_of(package):
        read = importlib.metadata.distribution(name).read_text
        is_from_source = any(word in (read("direct_url.json") or "") for word in ("vcs_info", "dir_info"))
        # Conda's packages say that they come from the folder in which they were built.
        if "conda" in (read("INSTALLER") or "") or (read("RECORD") and not is_from_source):
            return False
    return True


def distributions_of(package: str) -> list[str]:
    name = package.replace("_", "-").lower()
    if version_of(name) is None:  # Named unlike its distribution, as cv2 and yaml are. Much slower to look up.
        return [each.replace("_", "-").lower() for each in _distributions_by_package().get(package, ())]
    return [name]


_distributions_by_package = functools.cache(importlib.metadata.packages_distributions)


def version_of(distribution: str) -> Any:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(distribution)
    return None
