"""Which code an experiment runs, and which of it is the user's."""

import functools
import sys
from collections.abc import Collection
from types import ModuleType

from runner.backends import lookup
from runner.config import parts
from runner.config.values import Config
from runner.envs.simulator import Family
from runner.fingerprint import source
from runner.interface.agent import Agent
from runner.system.project import SHIPPED_PACKAGES, owner_of_module
from runner.system.source_hash import Source
from runner.walk.modules import MODULES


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
        return source.sources_of(self._of_users, [*self.modules, *source.TRAINING])

    @functools.cached_property
    def of_callbacks(self) -> set[str]:
        """The modules that only callbacks import."""
        return source.sources_of((), parts.callbacks(self._config, self._uses).modules).keys() - self.sources.keys()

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
        beside = source.sources_of((), self._beside).keys() - self.sources.keys()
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
        used = source.sources_of(self._of_users, self.modules, only_used=True, skip=ours.difference(self._of_users))
        return [name for name in self.sources if name not in used and name not in ours]


def _is_shipped(cls: type) -> bool:
    """A file that the user adds to our folder is still the user's."""
    package = sys.modules.get(cls.__module__.partition(".")[0])
    return owner_of_module(cls.__module__) == "ours" and cls.__name__ in getattr(package, "__all__", ())


def _is_a_frameworks(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    return owner_of_module(package) == "library" and package in (*lookup.MODULES.values(), *sys.stdlib_module_names)
