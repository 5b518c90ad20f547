"""Finds, without importing anything, the modules that a config needs only for its callbacks and evaluations."""

import re

from runner.config import importable
from runner.config.values import Config
from runner.system.source_hash import source_file

_KEYS = ("Run.callbacks", "Evaluation.wrappers")


def without_watching(config: Config) -> Config:
    """The config without those modules, and without the bindings that would import them."""
    watching = Config({}, {key: each for key, each in config.bindings.items() if key.endswith(_KEYS)})
    rest = Config({}, {key: each for key, each in config.bindings.items() if key not in watching.bindings})
    names = importable.referenced(watching).keys() - importable.referenced(rest).keys()
    short_names = {name.rpartition(".")[2] for name in names}
    bindings = {key: each for key, each in rest.bindings.items() if re.split("[./]", f"/{key}")[-2] not in short_names}
    others = {
        *importable.referenced(Config({}, bindings)),
        *(key.rpartition("/")[2].rpartition(".")[0] for key in bindings),
    }
    imports = {
        module: origin
        for module, origin in config.imports.items()
        if not any(_holds(module, name) for name in names) or any(_holds(module, name) for name in others)
    }
    return Config(imports, bindings)


def _holds(module: str, name: str) -> bool:
    if "." in name:
        return name.rpartition(".")[0] == module
    file = source_file(module)
    return bool(file and re.search(rf"^(class|def) {re.escape(name)}\b".encode(), file.read_bytes(), re.MULTILINE))
