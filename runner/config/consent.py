"""A stranger's checkpoint must not run code, but its config can import."""

from runner.config.reading import read_config
from runner.config.registry import OWN_PACKAGES


def foreign_modules(stored: str) -> list[str]:
    """The modules from outside this project that a saved config would import."""
    config = read_config((), stored=stored)
    ids = [str(binding.value) for key, binding in config.bindings.items() if key.endswith("Environment.id")]
    modules = [*config.imports, *(env_id.rpartition(":")[0] for env_id in ids)]
    return [name for name in modules if name and name not in (*OWN_PACKAGES, "ale_py")]


def consent_flag(stored: str) -> str:
    """What a suggested command needs at its end in order to use this config."""
    return " --allow_imports" if foreign_modules(stored) else ""
