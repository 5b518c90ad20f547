"""From an id to the family of environments that it names."""

import contextlib
import dataclasses
import importlib
import importlib.metadata
from collections.abc import Container, Mapping
from typing import Any

import gymnasium

from runner.config import binding, reading
from runner.config.parts import without_watching
from runner.config.settings import Evaluation, Run
from runner.config.values import Binding, Config
from runner.envs import atari, gym, hanabi, migration
from runner.envs.old_gym import registered_with_old_gym
from runner.envs.settings import Environment
from runner.envs.simulator import Family, not_installed
from runner.interface import seeds
from runner.interface.seeds import QUICK, OwnGenerators
from runner.system.errors import UsageError, did_you_mean, needs_package, require

_REVISION = "Environment.revision"


def import_seeded(config: Config, skip: Container[str] = ()) -> None:
    """Imports the config's modules. `Run.seed` must be bound, as they may draw their data from a global generator."""
    generators, for_training = OwnGenerators(seeds.derive(Run().seed, "imports"), QUICK), without_watching(config)
    with generators:
        binding.import_modules(for_training, skip)
    if for_training != config:
        # A callback's module comes last, or it could shift those draws, or import the environment's module early.
        env_id = next((each.value for key, each in config.bindings.items() if key.endswith("Environment.id")), "")
        # What fails here fails again in `find_family`, which explains it.
        with _for_environments_import(), contextlib.suppress(ImportError, ValueError, TypeError):
            importlib.import_module(str(env_id).rpartition(":")[0])
        with generators:
            binding.import_modules(config, skip)


def find_seeded(*, held_out: bool = False) -> Family:
    """The bound environment, of training or of evaluations. The module that its id names is imported as above."""
    with _for_environments_import():
        return find_family(bound_environment(held_out=held_out))


def _for_environments_import() -> OwnGenerators:
    return OwnGenerators(seeds.derive(Run().seed, "environment's import"), QUICK)


def bound_environment(*, held_out: bool) -> Environment:
    return dataclasses.replace(Environment(), **Evaluation().held_out) if held_out else Environment()


def with_rules_of(fingerprint: Mapping[str, Any], config: Config) -> Config:
    """A run keeps the Environment.revision that it began with, unless the config names one."""
    revision = fingerprint.get("env.revision", Environment.revision)
    if revision == Environment.revision or any(key.endswith(_REVISION) for key in config.bindings):
        return config
    return config.overlaid({_REVISION: Binding(revision, reading.SAVED)})


def with_todays_rules(config: Config) -> Config:
    """For a run that starts again from its saved config."""
    bindings = config.bindings.items()
    return dataclasses.replace(
        config, bindings={key: each for key, each in bindings if (key, each.origin) != (_REVISION, reading.SAVED)}
    )


def rules_of(environment: Environment) -> migration.Rules:
    """Today's, unless the run began under older ones."""
    return migration.RULES[environment.revision]


def find_family(environment: Environment) -> Family:
    require(environment.id, "No environment is set. Pass --env ID, or bind Environment.id.")
    module, _, name = environment.id.rpartition(":")
    if not module and name.startswith("Vizdoom"):
        module = "vizdoom.gymnasium_wrapper"
    if module:
        _import_for(environment.id, module)
    if module == "envpool":
        return gym.EnvPoolFamily(name, environment)
    _register_plugin(name.rpartition("/")[0], environment.id)

    rules = rules_of(environment)
    others = {spec.id: spec for spec in gymnasium.registry.values() if "ale_py" not in str(spec.entry_point)}
    others = registered_with_old_gym() | others
    versions = [spec for spec in others.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    if versions:
        newest = max(versions, key=lambda spec: (spec.id == name, spec.version or 0))
        return rules.gym_family(newest, environment)
    if game := rules.atari_game.find(environment) or hanabi.find(environment):
        return game

    if atari.is_spelt_as_atari(name):
        _import_for(environment.id, atari.ENGINE)
    part = atari.game_part(name)
    spelt_alike = [name.replace(part, game) for game in atari.games()]
    hint = did_you_mean(name, [*others, *atari.games(), *hanabi.GAMES, *spelt_alike])
    if not atari.games():
        hint += "\n" + needs_package("If it is an Atari game, it", atari.ENGINE).message
    raise UsageError(
        f"There is no environment {environment.id}.{hint}\n"
        "Use an Atari game, a Hanabi game, a Gymnasium id, or module:Id for one that a module of yours registers."
    )


def _import_for(env_id: str, module: str) -> None:
    try:
        importlib.import_module(module)
    except (ModuleNotFoundError, TypeError) as error:
        raise not_installed(env_id, module, error) from None


def _register_plugin(namespace: str, env_id: str) -> None:
    """Packages such as MinAtar register their ids through an entry point, which Gymnasium no longer calls."""
    if namespace and all(spec.namespace != namespace for spec in gymnasium.registry.values()):
        for plugin in importlib.metadata.entry_points(group="gymnasium.envs", name=namespace):
            try:
                plugin.load()()
            except ImportError as error:
                raise not_installed(env_id, plugin.module, error) from None
