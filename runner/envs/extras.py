"""The optional simulators, and how to install them."""

from runner.errors import UsageError

# By top-level module: the extra, and the package whose version decides the physics.
_EXTRAS = {name: (name, name) for name in ("box2d", "gym", "mujoco", "vizdoom")} | {"pyspiel": ("hanabi", "open-spiel")}


def _needed_by(module: str) -> tuple[str, str] | tuple[None, None]:
    return _EXTRAS.get(module.removeprefix("gymnasium.envs.").partition(".")[0], (None, None))


def engine_of(module: str) -> str | None:
    return _needed_by(module)[1]


def missing(env_id: str, module: str, error: Exception) -> UsageError:
    """For an environment whose `module` cannot be imported."""
    for name in (module, getattr(error, "name", None) or ""):
        extra, package = _needed_by(name)
        if extra:
            return UsageError(f"{env_id} needs {package}. In the project's folder, run:  pip install '.[{extra}]'")
    return UsageError(f"{env_id}: cannot import {module} ({error}). Install what is missing, or add it to PYTHONPATH.")
