"""Any environment registered with Gymnasium, or with the old gym."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from runner.config.effective import comparable
from runner.console import say
from runner.envs import extras, old_gym, spaces, wrappers
from runner.envs.settings import Environment
from runner.envs.simulator import Family, Outcome, Row, Screen, Simulator
from runner.errors import UsageError
from runner.specs import EnvSpec

_RENDER_MODES = ("rgb_array", "ansi")
# Otherwise pygame looks for a display and a sound card, greets, and swallows SIGTERM.
_HEADLESS = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_NO_SIGNAL_HANDLERS": "1",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}


class GymFamily(Family):
    def __init__(self, registered: gymnasium.envs.registration.EnvSpec, environment: Environment) -> None:
        self._registered = registered
        self._environment = environment
        self.frame_stack = environment.frame_stack or 1
        limit = environment.max_episode_steps or registered.max_episode_steps
        self.protocol = registered.id + (f": at most {limit:,} steps" if limit else "")
        self.facts = {"id": registered.id, "time_limit": limit}
        if registered.kwargs:
            self.facts["registered_kwargs"] = comparable(registered.kwargs)

    def make(self) -> Simulator:
        return _GymSimulator(self._build)

    def _build(self, **overrides: Any) -> gymnasium.Env:
        kwargs = (self._environment.kwargs or {}) | overrides
        entry_point = self._registered.entry_point
        module = entry_point.partition(":")[0] if isinstance(entry_point, str) else entry_point.__module__
        try:
            creator: Any = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
            spec = dataclasses.replace(self._registered, entry_point=old_gym.adapted(creator))
            env = gymnasium.make(spec, self._environment.max_episode_steps, disable_env_checker=True, **kwargs)
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            raise extras.missing(self._registered.id, module, error) from None
        except TypeError as error:
            if not any(repr(name) in str(error) for name in kwargs):
                raise
            cause = str(error).partition(" was raised")[0]
            raise UsageError(f"{self._registered.id} does not take these Environment.kwargs: {cause}") from None
        if module.startswith("vizdoom."):
            env = wrappers.Doom(env)
        for wrapper in self._environment.wrappers:
            env = wrapper(env)
        self._describe(env, module)
        return env

    def _describe(self, env: gymnasium.Env, module: str) -> None:
        layers = [env]
        while isinstance(layers[-1], gymnasium.Wrapper):
            layers.append(layers[-1].env)
        # Gymnasium adds these by itself, and they change nothing that is not recorded otherwise.
        automatic = ("OrderEnforcing", "PassiveEnvChecker", "TimeLimit")
        names = [type(layer).__name__ for layer in reversed(layers[:-1])]
        for name in {"NormalizeObservation", "NormalizeReward"}.intersection(names):
            raise UsageError(
                f"The wrapper {name} would lose its statistics whenever the environment is reseeded or evaluated. "
                "Let the agent normalize, as ACKTR.normalize_observations and ACKTR.normalize_rewards do."
            )
        self.facts["wrappers"] = [name for name in names if name not in automatic]
        if isinstance(layers[-1], old_gym.OldGym):
            layers.append(layers[-1].old)
        classes = [base for layer in layers for base in inspect.getmro(type(layer))]
        registering = self._environment.id.rpartition(":")[0] or module
        self.modules = tuple(sorted({module, registering, *(each.__module__ for each in classes)}))


class _GymSimulator(Simulator):
    def __init__(self, build: Callable[..., gymnasium.Env]) -> None:
        self._build = build
        self._env = build()
        self._is_new = True
        self._action: Any = None
        self._is_watched = self._is_drawing = False
        self._observation_space, self._action_space = self._env.observation_space, self._env.action_space
        self.spec = EnvSpec(spaces.observation_spec(self._observation_space), spaces.action_spec(self._env))

    def start(self, seed: int) -> Row:
        # A seed alone is not enough: BipedalWalker, for one, keeps hidden state across resets.
        if not self._is_new or self._is_watched:
            self._env.close()
            self._env = self._build_drawing() if self._is_watched else self._build()
        self._is_new = False
        return self._row(*self._env.reset(seed=seed), first=True)

    def reset(self) -> Row:
        return self._row(*self._env.reset(), first=True)

    def send(self, action: np.ndarray) -> None:
        self._action = spaces.to_action(self._action_space, action)

    def receive(self) -> Outcome:
        observation, reward, terminated, truncated, info = self._env.step(self._action)
        terminated, truncated = bool(terminated), bool(truncated and not terminated)
        row = self._row(observation, info, reward=float(reward), terminated=terminated, truncated=truncated)
        return Outcome([row], row.reward, over=terminated or truncated)

    def screen(self) -> Screen | None:
        if not self._is_drawing:
            self._is_watched = True
            return None
        try:
            picture: Any = self._env.render()
        except Exception as error:  # As without pygame, or without OpenGL for MuJoCo.
            say(f"The environment cannot draw itself here: {error}")
            picture = None
        self._is_drawing = isinstance(picture, str) or np.shape(picture)[2:] == (3,)
        return Screen(picture, self._env.metadata.get("render_fps") or 30) if self._is_drawing else None

    def close(self) -> None:
        self._env.close()

    def _build_drawing(self) -> gymnasium.Env:
        os.environ.update(_HEADLESS | dict(os.environ))
        modes = [mode for mode in _RENDER_MODES if mode in self._env.metadata.get("render_modes", ())]
        self._is_drawing = bool(modes)
        with contextlib.suppress(UsageError):  # It takes no such argument.
            if modes:
                return self._build(render_mode=modes[0])
        return self._build()

    def _row(self, observation: Any, info: dict[str, Any], **fields: Any) -> Row:
        observation = spaces.to_observation(self._observation_space, self.spec.observation, observation)
        mask = info.get("action_mask")
        return Row(observation, mask=None if mask is None else np.array(mask, bool), **fields)
