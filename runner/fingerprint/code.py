"""Which code a run depends on, which of it is the user's, and its hashes or versions."""

import ast
import contextlib
import functools
import importlib.metadata
import importlib.util
import sys
from collections.abc import Collection, Iterable, Iterator
from types import ModuleType
from typing import Any

from runner.backends import lookup
from runner.config import parts
from runner.config.values import Config
from runner.envs.simulator import Family
from runner.interface.agent import Agent
from runner.system.project import SHIPPED_PACKAGES, is_installed, own_packages, owner_of_module, source_file
from runner.system.source_hash import Imports, Source, read_source
from runner.walk.modules import MODULES

# All that these import can decide a run's bits, but for the parts that only store, judge and print.
_TRAINING = ("runner.training.loop", "runner.training.initial_state")
_BESIDE_TRAINING = (
    *("api", "callbacks", "fingerprint", "mirror", "storage"),
    *("training.request", "training.rehearsal", "training.writer"),
    *("system.audit", "system.console", "system.disk", "system.stopping"),
)


class Code:
    """`uses` are the configurables that were called to build the environments and the agent.

    Attributes:
        modules: Those that training is known to need, without what they import.
    """

    def __init__(self, config: Config, uses: Collection[parts.Use], agent: Agent, family: Family) -> None:
        self._config, self._uses = config, uses
        self._shipped = [cls for cls in type(agent).__mro__ if _is_shipped(cls)]
        of_agent = [cls.__module__ for cls in type(agent).__mro__]
        self._of_users_agent = [
            cls.__module__ for cls in type(agent).__mro__ if cls not in self._shipped and not _is_a_frameworks(cls)
        ]
        self._of_users_env = family.users_modules
        self._of_users = [*self._of_users_agent, *self._of_users_env]
        MODULES.include(self._of_users)
        # So that adding a callback or a wrapper for evaluations is no change. The audit hook sees the wrapper's module.
        self._beside = parts.beside_training(config, uses).modules
        self.modules = [*of_agent, *family.modules, *(name for name in config.imports if name not in self._beside)]
        self.modules += [use.configurable.target.__module__ for use in uses]

    @functools.cached_property
    def sources(self) -> dict[str, Source]:
        return sources_of(self._of_users, [*self.modules, *_TRAINING])

    @functools.cached_property
    def of_callbacks(self) -> set[str]:
        """The modules that only callbacks import."""
        return sources_of((), parts.callbacks(self._config, self._uses).modules).keys() - self.sources.keys()

    @property
    def unused(self) -> list[str]:
        return [name for name in self._unnamed if self.sources[name].only_defines]

    @property
    def for_effect(self) -> list[str]:
        return [name for name in self._unnamed if not self.sources[name].only_defines]

    @property
    def namesakes(self) -> list[str]:
        """The user's modules whose names begin like ours."""
        alike = (name for name in self.sources if name.partition(".")[0] in SHIPPED_PACKAGES)
        return [name for name in alike if MODULES.has(name) or owner_of_module(name) != "ours"]

    @property
    def saved_by_a_shipped_agent(self) -> set[str]:
        """The attributes that the agent has from one of ours, whose `get_state` covers them."""
        building = filter(None, (vars(cls).get("__post_init__") for cls in self._shipped))
        fields = {name for cls in self._shipped for name in getattr(cls, "__dataclass_fields__", ())}
        return fields | {name for function in building for name in function.__code__.co_names}

    def modules_with_state(self, *, replays_envs: bool) -> dict[str, ModuleType]:
        """The user's loaded modules. An installed environment that is replayed rebuilds its own."""
        beside = sources_of((), self._beside).keys() - self.sources.keys()
        replayed = {name.partition(".")[0] for name in self._of_users_env if owner_of_module(name) == "library"}
        replayed -= {name.partition(".")[0] for name in self._of_users_agent}
        return {
            name: module
            for name, module in MODULES.loaded().items()
            if name not in beside and not (replays_envs and name.partition(".")[0] in replayed)
        }

    @functools.cached_property
    def _unnamed(self) -> list[str]:
        """The user's modules that are reached only through imports whose names nothing uses."""
        ours = {name for name in self.sources if name.startswith(SHIPPED_PACKAGES) and owner_of_module(name) == "ours"}
        used = sources_of(self._of_users, self.modules, only_used=True, skip=ours.difference(self._of_users))
        return [name for name in self.sources if name not in used and name not in ours]


def _is_shipped(cls: type) -> bool:
    """A file that the user adds to our folder is still the user's."""
    package = sys.modules.get(cls.__module__.partition(".")[0])
    return owner_of_module(cls.__module__) == "ours" and cls.__name__ in getattr(package, "__all__", ())


def _is_a_frameworks(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    return owner_of_module(package) == "library" and package in (*lookup.MODULES.values(), *sys.stdlib_module_names)


def source_hashes(users_modules: Iterable[str], other_modules: Iterable[str]) -> dict[str, str]:
    return {name: each.digest for name, each in sources_of(users_modules, other_modules).items()}


def sources_of(
    users_modules: Iterable[str], other_modules: Iterable[str], *, only_used: bool = False, skip: Iterable[str] = ()
) -> dict[str, Source]:
    """Covers these modules and all that they import, by module name. With `only_used`, unused imports do not count.

    Installed libraries are left to their version numbers, unless one is this project, holds one of `users_modules`, or
    is imported by the user and is no release.
    """
    ours = own_packages()
    hashed_anywhere = {*ours, *(name.partition(".")[0] for name in users_modules)}
    sources, seen, queue = {}, set(skip), [*users_modules, *other_modules]
    while queue:
        name = queue.pop()
        package, _, inner = name.partition(".")
        is_beside_training = package == "runner" and any(
            f"{inner}.".startswith(f"{each}.") for each in _BESIDE_TRAINING
        )
        if name in seen or is_beside_training or package in sys.stdlib_module_names:
            continue
        seen.add(name)
        file = source_file(name)
        if file and (package in hashed_anywhere or not is_installed(file)):
            sources[name] = source = read_source(file)
            imports = source.used_imports if only_used else source.imports
            imported = list(_imported(imports, name if file.name == "__init__.py" else name.rpartition(".")[0]))
            if package not in ours:
                hashed_anywhere |= set(filter(_is_unreleased, {each.partition(".")[0] for each in imported}))
            # The runner imports no file of the user's, even if one is named like a library.
            queue += [each for each in imported if package != "runner" or each.partition(".")[0] == "runner"]
    return dict(sorted(sources.items()))


def _imported(imports: Imports, package: str) -> Iterator[str]:
    for node in imports:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif node.level <= (package.count(".") + 1 if package else 0):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


@functools.cache
def _is_unreleased(package: str) -> bool:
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
