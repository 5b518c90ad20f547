"""A run's environment in someone else's process: what `make_env` returns."""

import contextlib
import copy
import os
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from runner.config import binding
from runner.config.registry import OwnBindings
from runner.envs import forms
from runner.envs.atari import AtariGame
from runner.envs.group import EnvGroup
from runner.envs.gym import GymFamily
from runner.envs.layers import BY_METHOD, MASK_KEY, MaskSource, Videos
from runner.envs.lookup import find_seeded, import_seeded
from runner.envs.readers import last_observations_in
from runner.envs.simulator import FIRST_SEED, Family, SimulatorOptions, Statistics
from runner.envs.streams import push_frames
from runner.envs.vector import autoreset_mode, maker_of_tensors
from runner.interface.agent import TimeStep
from runner.interface.specs import ArraySpec, ContinuousActions, DiscreteActions
from runner.interface.state import as_array
from runner.playing.loading import read_policy
from runner.storage.layout import Location
from runner.system import nest, spared_files
from runner.system.errors import UsageError, require
from runner.system.project import own_packages
from runner.training.request import Request


def make_env(
    path: Location, step: int | str | None, request: Request, *, held_out: bool, render_mode: str | None
) -> gymnasium.Env:
    checkpoint, saved = read_policy(path, step)
    config, bindings = request.config_from(checkpoint), OwnBindings()
    files = spared_files.SparedFiles(is_evaluation=True)
    with bindings, contextlib.chdir(os.getcwd()):
        binding.bind_known(config)
        # The shipped agents define no environment, and would load TensorFlow. They serve only to check new bindings.
        with spared_files.until_kept():
            import_seeded(config, skip=() if request.bindings else own_packages())
        (binding.bind if request.bindings else binding.bind_known)(config)
        family = find_seeded(held_out=held_out)
        if not isinstance(family, GymFamily) or isinstance(family, AtariGame):
            return _Bound(_Simulated(family, saved.statistics, render_mode), bindings, files)
        with files:
            layers, mask_source = family.build_few(**({"render_mode": render_mode} if render_mode else {}))
        env = _FirstCopy(layers.outermost, mask_source) if layers.is_batch else layers.outermost
        layers.freeze(saved.statistics)
        Videos(layers, SimulatorOptions())  # Turns off the run's own recording.
        if family.frame_stack > 1:
            env = _StackFrames(env, family)
        return _Bound(env, bindings, files)


class _Bound(gymnasium.Wrapper):
    """Gives gin the run's bindings during each call, and the caller's own between them. Spares training's files."""

    def __init__(self, env: gymnasium.Env, bindings: OwnBindings, files: spared_files.SparedFiles) -> None:
        super().__init__(env)
        self._bindings, self._files = bindings, files

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        with self._bindings, self._files:
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        with self._bindings, self._files:
            return self.env.step(action)

    def close(self) -> None:
        with self._bindings, self._files:
            self.env.close()
        self._files.release()


class _StackFrames(gymnasium.ObservationWrapper):
    """Stacks as in training. Discrete parts of the observation stay as they are."""

    def __init__(self, env: gymnasium.Env, family: GymFamily) -> None:
        super().__init__(env)
        self._reader = family.observation_reader(env.observation_space)
        self._spec = nest.map_leaves(lambda leaf: leaf.stacked(family.frame_stack), self._reader.spec)
        self._stack = nest.map_leaves(lambda leaf: np.zeros((1, *leaf.shape), leaf.dtype), self._spec)
        self._first = np.ones(1, bool)
        self.observation_space = _space_of(self._spec, env.observation_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._first[:] = True
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> Any:
        def pushed(spec: ArraySpec, frame: np.ndarray, stack: np.ndarray) -> np.ndarray:
            return push_frames(spec, frame[None], stack, self._first)[0]

        stacked = nest.map_leaves(pushed, self._spec, self._reader.read(observation), self._stack)
        self._first[:] = False
        return _with_discrete_parts(self._spec, stacked, observation)


class _FirstCopy(gymnasium.Env):
    """One copy of a batch. Any others take its actions, or where there are masks legal ones, and are not shown."""

    def __init__(self, batch: Any, mask_source: MaskSource | None) -> None:
        self._batch, self.metadata, self.render_mode = batch, batch.metadata, batch.render_mode
        self.observation_space, self.action_space = forms.spaces_of(batch)
        self._mask_source, self._actions = mask_source, forms.action_spec(batch, enumerates=False)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._last = result = self._batch.reset(seed=seed, options=options)
        self._to_tensor = maker_of_tensors(result[0])
        return _first_of(result)

    def step(self, action: Any) -> Any:
        actions = np.repeat(np.asarray(action, self.action_space.dtype)[None], self._batch.num_envs, axis=0)
        if (masks := self._masks()) is not None:
            legal = forms.random_actions(self._actions, masks, np.random.RandomState(0))
            actions[1:] = forms.GymActionForms(self._actions, self.action_space).all_to_env(legal)[1:]
        try:
            result = self._batch.step(actions)
        except (TypeError, AttributeError):
            if not self._to_tensor:
                raise
            result = self._batch.step(self._to_tensor(actions))
        self._last, (observation, reward, terminated, truncated, info) = result, _first_of(result)
        if (terminated or truncated) and (last := last_observations_in(info)) is not None:
            observation, info = last, info.get("final_info", {})
        ended = as_array(result[2]) | as_array(result[3])
        if autoreset_mode(self._batch.unwrapped) == AutoresetMode.DISABLED and ended.any() and not ended[0]:
            self._last = self._batch.reset(options={"reset_mask": ended})
        return observation, float(reward), bool(terminated), bool(truncated), info

    def render(self) -> Any:
        return self._batch.render()[0] if self.render_mode else None

    def close(self) -> None:
        self._batch.close()

    def _masks(self) -> np.ndarray | None:
        (observation, *_, info), source = self._last, self._mask_source
        given = info.get(MASK_KEY, observation.get(MASK_KEY) if isinstance(observation, Mapping) else None)
        if given is None and source and source.form == BY_METHOD:
            given = source.ask()
        if given is None or isinstance(self._actions, ContinuousActions):
            return None
        rows = [np.ones(self._actions.mask_size) if each is None else as_array(each).ravel() for each in given]
        return np.array(rows, bool)


def _first_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        is_shown = {key: not str(key).startswith("_") and batch.get(f"_{key}", [True])[0] for key in batch}
        return {key: _first_of(each) for key, each in batch.items() if is_shown[key]}
    if isinstance(batch, tuple):
        return tuple(map(_first_of, batch))
    return copy.deepcopy(as_array(batch)[0]) if getattr(batch, "shape", ()) else batch


class _Simulated(gymnasium.Env):
    """Atari or Hanabi, whose protocols the runner plays itself. An episode is a whole game."""

    def __init__(self, family: Family, statistics: Statistics, render_mode: str | None) -> None:
        self._family, self._statistics, self.render_mode = family, statistics, render_mode
        mode = "rgb_array" if isinstance(family, AtariGame) else "ansi"
        self.metadata = {"render_modes": [mode], "render_fps": 15}
        require(render_mode in (None, mode), f"The render_mode of {family.facts['id']} can be {mode!r}, or None.")
        self._envs: EnvGroup | None = None
        self._spec = spec = self._start(int(self.np_random.integers(2**31))).spec
        self.observation_space = _space_of(forms.observation_spec(spec))
        match spec.actions:
            case DiscreteActions(start=0, choices=None):
                self.action_space = spaces.Discrete(spec.actions.count)
            case ContinuousActions(low, high, None):
                self.action_space = spaces.Box(np.array(low, np.float32), np.array(high, np.float32))
            case _:
                raise UsageError("make_env cannot build an Atari game whose wrappers change the kind of its actions.")

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        envs = self._start(seed) if seed is not None else self._envs or self._start(int(self.np_random.integers(2**31)))
        if envs.episode(0).length:  # Otherwise the next game has begun already.
            envs.cut(0)
        return self._seen(envs.waiting(), {})

    def step(self, action: Any) -> Any:
        if self._envs is None:
            raise UsageError("The environment is not open. Call reset first.")
        envs = self._envs
        before = envs.episode(0).shaped
        closing, ended = envs.step(np.asarray(action).reshape(1, *self._spec.actions.shape))
        rows, so_far = (
            closing if ended and closing else envs.waiting(),
            (ended or envs.episodes(np.array([0]))).by_copy()[0],
        )
        observation, info = self._seen(rows, dict(so_far.info))
        return observation, so_far.shaped - before, bool(rows.terminated[-1]), bool(rows.truncated[-1]), info

    def render(self) -> Any:
        screen = self._envs.simulators[0].screen() if self._envs and self.render_mode else None
        return screen and screen.picture

    def close(self) -> None:
        if self._envs:
            self._envs.close()
            self._envs = None

    def _start(self, seed: int) -> EnvGroup:
        self.close()
        self._envs = EnvGroup(self._family, 1, seed, FIRST_SEED, purpose="make_env", frozen=self._statistics)
        if self.render_mode:
            self._envs.simulators[0].screen()  # Switches drawing on.
        self._envs.start()
        return self._envs

    def _seen(self, rows: TimeStep, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The last of the rows."""
        observation = forms.observation_to_env(self._spec, nest.map_leaves(lambda leaf: leaf[-1], rows.observation))
        return observation, info | {"action_mask": rows.mask[-1], "seat": int(rows.stream[-1])}


def _space_of(spec: nest.Nest, given: Any = None) -> spaces.Space:
    """`given` is the environment's own space, from which the discrete parts are taken."""
    if isinstance(given, spaces.Tuple):
        return spaces.Tuple([_space_of(each, given[int(key)]) for key, each in spec.items()])
    if isinstance(spec, dict):
        parts = {str(key): each for key, each in (given or {}).items()}
        return spaces.Dict({key: _space_of(each, parts.get(key)) for key, each in spec.items()})
    if spec.categories and given is not None:
        return given
    low, high = {"uint8": (0, 255), "int8": (0, 1), "int32": (-(2**31), 2**31 - 1)}.get(spec.dtype, (-np.inf, np.inf))
    return spaces.Box(low, high, spec.shape, spec.dtype)


def _with_discrete_parts(spec: nest.Nest, stacked: nest.Nest, given: Any) -> Any:
    if isinstance(spec, ArraySpec):
        return given if spec.categories else stacked.copy()
    if isinstance(given, tuple | list):
        return tuple(_with_discrete_parts(each, stacked[key], given[int(key)]) for key, each in spec.items())
    parts = {str(key): each for key, each in given.items()}
    return {key: _with_discrete_parts(each, stacked[key], parts[key]) for key, each in spec.items()}
