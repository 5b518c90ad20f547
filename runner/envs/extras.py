"""The optional simulators, and how to install them."""

from typing import NamedTuple

from runner.system.errors import UsageError, pip_install


class Extra(NamedTuple):
    engine: str  # The package whose version decides the physics.
    requirement: str  # As in setup.cfg. Installing by the extra's name would work only in a checkout.


BY_MODULE = {
    "box2d": Extra("box2d", "box2d>=2.3.10"),
    "gym": Extra("gym", "gym"),
    "mujoco": Extra("mujoco", "gymnasium[mujoco]"),
    "pyspiel": Extra("open-spiel", "open-spiel>=1.6"),
    "vizdoom": Extra("vizdoom", "vizdoom>=1.3"),
}


def _needed_by(module: str) -> Extra | None:
    return BY_MODULE.get(module.removeprefix("gymnasium.envs.").partition(".")[0])


def engine_of(module: str) -> str | None:
    extra = _needed_by(module)
    return extra.engine if extra else None


def missing(env_id: str, module: str, error: Exception) -> UsageError:
    """The error to raise for an environment whose `module` cannot be imported."""
    if extra := _needed_by(module) or _needed_by(getattr(error, "name", None) or ""):
        return UsageError(f"{env_id} needs {extra.engine}. To install it:  {pip_install(extra.requirement)}")
    return UsageError(f"{env_id}: cannot import {module} ({error}). Install what is missing, or add it to PYTHONPATH.")
