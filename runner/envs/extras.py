"""The optional simulators, and how to install them."""

from runner.errors import UsageError

# By the start of the modules that need it: the extra, and the package whose version decides the physics.
_EXTRAS = {
    "gymnasium.envs.box2d": ("box2d", "box2d"),
    "gymnasium.envs.mujoco": ("mujoco", "mujoco"),
    "vizdoom": ("vizdoom", "vizdoom"),
    "gym": ("gym", "gym"),
    "pyspiel": ("hanabi", "open-spiel"),
}


def _needed_by(module: str) -> tuple[str, str] | None:
    return next((found for start, found in _EXTRAS.items() if f"{module}.".startswith(f"{start}.")), None)


def engine_of(module: str) -> str | None:
    found = _needed_by(module)
    return found[1] if found else None


def missing(env_id: str, module: str, error: Exception) -> UsageError:
    """For an environment whose `module` cannot be imported."""
    found = _needed_by(module) or _needed_by(getattr(error, "name", None) or "")
    if found:
        return UsageError(f"{env_id} needs {found[1]}. In the project's folder, run:  pip install '.[{found[0]}]'")
    return UsageError(f"{env_id}: cannot import {module} ({error}). Install what is missing, or add it to PYTHONPATH.")
