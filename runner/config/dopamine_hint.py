"""Recognizes Dopamine's gin files, which would otherwise fail on their first import with no explanation."""

from runner.config.values import Config
from runner.system.errors import UsageError
from runner.system.project import SHIPPED_PACKAGES

_CONFIGURABLES = {
    *("DQNAgent", "RainbowAgent", "ImplicitQuantileAgent", "JaxDQNAgent", "JaxRainbowAgent", "JaxFullRainbowAgent"),
    *("Runner", "TrainRunner", "create_agent", "create_continuous_agent", "run_experiment", "run_one_iteration"),
    *("create_atari_environment", "AtariPreprocessing", "create_gym_environment", "create_environment"),
    *("WrappedReplayBuffer", "WrappedPrioritizedReplayBuffer", "WrappedReplayMemory"),
    *("AdamOptimizer", "RMSPropOptimizer"),
}
_MANUAL = "docs/dopamine.md has our names for Dopamine's parameters."


def refuse_dopamine_config(config: Config) -> None:
    by_short_key = {".".join(key.rpartition("/")[2].split(".")[-2:]): each for key, each in config.bindings.items()}
    theirs = {key: each for key, each in by_short_key.items() if key.partition(".")[0] in _CONFIGURABLES}
    has_our_agent = "Run.agent" in by_short_key
    not_the_users = (*SHIPPED_PACKAGES, "dopamine", "gin")
    # A module of the user's may well define a DQNAgent of its own.
    is_users = has_our_agent and any(module.partition(".")[0] not in not_the_users for module in config.imports)
    if not theirs or is_users:
        return
    key, (_, origin) = next(iter(theirs.items()))
    if origin.startswith("--"):
        raise UsageError(f"{origin}: {key} is a parameter of Dopamine, and means nothing here. {_MANUAL}")
    raise UsageError(
        f"{origin}: {key} shows that this is a config of Dopamine, whose names mean nothing here.\n"
        "The tables under Names in docs/dopamine.md list our configs and parameters beside Dopamine's."
    )
