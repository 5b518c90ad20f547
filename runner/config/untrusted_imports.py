"""Finds the modules that a saved config would import, since an untrusted checkpoint must not run code."""

from runner.config import importable
from runner.config.reading import read_config
from runner.config.settings import ENV_IDS


def foreign_modules(stored: str) -> list[str]:
    """The modules from outside this project that a saved config would import."""
    config = read_config((), stored=stored)
    ids = [str(each.value) for key, each in config.bindings.items() if key.endswith(ENV_IDS)]
    modules = [*config.imports, *(env_id.rpartition(":")[0] for env_id in ids), *importable.modules_named(config)]
    return [name for name in dict.fromkeys(modules) if name and name not in importable.trusted()]


def allow_imports_flag(stored: str) -> str:
    """The flag, if any, to append to a suggested command so that it may use this config."""
    return " --allow_imports" if foreign_modules(stored) else ""
