"""Recognizes Dopamine's gin files, which would otherwise fail on their first import with no word of why."""

import shlex
from typing import Any

from runner.config.registry import OWN_PACKAGES
from runner.config.values import Config
from runner.errors import UsageError

_CONFIGURABLES = {
    *("DQNAgent", "RainbowAgent", "ImplicitQuantileAgent", "JaxDQNAgent", "JaxRainbowAgent", "JaxFullRainbowAgent"),
    *("Runner", "TrainRunner", "create_agent", "create_continuous_agent", "run_experiment", "run_one_iteration"),
    *("create_atari_environment", "AtariPreprocessing", "create_gym_environment", "create_environment"),
    *("WrappedReplayBuffer", "WrappedPrioritizedReplayBuffer", "WrappedReplayMemory"),
    *("AdamOptimizer", "RMSPropOptimizer"),
}
_MANUAL = "docs/dopamine.md has our names for Dopamine's parameters."


def refuse_dopamines(config: Config) -> None:
    by_short_key = {".".join(key.rpartition("/")[2].split(".")[-2:]): each for key, each in config.bindings.items()}
    theirs = {key: each for key, each in by_short_key.items() if key.partition(".")[0] in _CONFIGURABLES}
    has_our_agent = "Run.agent" in by_short_key
    not_the_users = (*OWN_PACKAGES, "dopamine", "gin")
    # A module of the user's may well define a DQNAgent of its own.
    is_users = has_our_agent and any(module.partition(".")[0] not in not_the_users for module in config.imports)
    if not theirs or is_users:
        return
    key, (_, origin) = next(iter(theirs.items()))
    if origin.startswith("--"):
        raise UsageError(f"{origin}: {key} is a parameter of Dopamine, and means nothing here. {_MANUAL}")
    raise UsageError(
        f"{origin}: {key} shows that this is a config of Dopamine, whose names mean nothing here.\n"
        f"{_equivalent({key: each.value for key, each in theirs.items()})}\n{_MANUAL}"
    )


def _equivalent(values: dict[str, Any]) -> str:
    if "create_agent.agent_type" in values or "create_environment.game_type" in values:
        game, players = values.get("create_environment.game_type"), values.get("create_environment.num_players", 2)
        return _use("hanabi/rainbow", game if players == 2 else f"{game or 'Hanabi-Full'}-{players}p")
    if "create_continuous_agent.agent_name" in values:
        return "Its agent has no equivalent here. For continuous actions:  --gin configs/continuous/acktr.gin"

    bound = {key.partition(".")[0].removeprefix("Jax") for key in values}
    guess = {"FullRainbowAgent": "full_rainbow", "ImplicitQuantileAgent": "iqn", "RainbowAgent": "rainbow"}
    agent = next((name for configurable, name in guess.items() if configurable in bound), "dqn")
    agent = str(values.get("create_agent.agent_name", agent)).removeprefix("jax_")
    is_uniform = any(key.endswith(".replay_scheme") and value == "uniform" for key, value in values.items())
    ours = {"dqn": "dqn", "rainbow": "c51" if is_uniform else "rainbow_compact", "full_rainbow": "rainbow"}.get(agent)
    if ours is None:
        return "Its agent has no equivalent here. The nearest:  --gin configs/c51.gin"

    if task := values.get("create_gym_environment.environment_name"):
        return _use(f"classic/{ours.removesuffix('_compact')}", task)
    game = values.get("create_atari_environment.game_name", values.get("Runner.game_name"))
    is_sticky = values.get("create_atari_environment.sticky_actions", values.get("Runner.sticky_actions", True))
    return _use(ours, game if is_sticky or not game else f"{game}NoFrameskip-v4")


def _use(config: str, env: Any) -> str:
    return f"Our equivalent:  --gin configs/{config}.gin" + (f" --env {shlex.quote(str(env))}" if env else "")
