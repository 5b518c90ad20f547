"""From an id to the family of environments that it names."""

import importlib

import gymnasium

from runner.envs import atari, extras, hanabi, old_gym
from runner.envs.gym import GymFamily
from runner.envs.settings import Environment
from runner.envs.simulator import Family
from runner.errors import UsageError, did_you_mean, require


def find_family(environment: Environment) -> Family:
    require(environment.id, "No environment is set. Pass --env ID, or bind Environment.id.")
    module, _, name = environment.id.rpartition(":")
    if not module and name.startswith("Vizdoom"):
        module = "vizdoom.gymnasium_wrapper"
    if module:
        try:
            importlib.import_module(module)
        except (ModuleNotFoundError, TypeError) as error:
            raise extras.missing(environment.id, module, error) from None

    others = {spec.id: spec for spec in gymnasium.registry.values() if "ale_py" not in str(spec.entry_point)}
    others = old_gym.registered() | others
    versions = [spec for spec in others.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    if versions:
        newest = max(versions, key=lambda spec: (spec.id == name, spec.version or 0))
        return GymFamily(newest, environment)
    if game := atari.find(environment) or hanabi.find(environment):
        return game

    part = atari.game_part(name)
    spelt_alike = [name.replace(part, game) for game in atari.games()] if "-ram" not in name else []
    hint = did_you_mean(name, [*others, *atari.games(), *hanabi.GAMES, *spelt_alike])
    raise UsageError(
        f"There is no environment {environment.id}.{hint}\n"
        "Use an Atari game, a Hanabi game, a Gymnasium id, or module:Id for one that a module of yours registers."
    )
