"""A run's policy and environment in someone else's process: what `load_policy` and `make_env` return."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from runner.config import binding
from runner.config.registry import OwnBindings
from runner.envs import forms
from runner.envs.atari import AtariGame
from runner.envs.group import EnvGroup
from runner.envs.gym import GymFamily
from runner.envs.journal import push_frame
from runner.envs.layers import IN_OBSERVATION, MASK_KEY, Layers, Videos
from runner.envs.lookup import find_seeded, import_seeded
from runner.envs.simulator import FIRST_SEED, Family, Row, SimulatorOptions, Statistics
from runner.interface import seeds
from runner.interface.agent import Decision
from runner.interface.seeds import QUICK, OwnGenerators
from runner.interface.specs import ArraySpec, ContinuousActions, DiscreteActions
from runner.interface.state import FOUND
from runner.playing.loading import load_as_guest, read_policy
from runner.storage.layout import Location
from runner.system import nest, spared_files
from runner.system.console import say
from runner.system.errors import UsageError, require
from runner.system.project import own_packages
from runner.training.request import Request

_OWN_MASK = f"observation.{MASK_KEY}"


class Player:
    """What `load_policy` returns.

    Attributes:
        spec: What it observes, and its actions.
        step: How long it was trained.
    """

    def __init__(self, path: Location, step: int | str | None, request: Request, seed: int) -> None:
        self._bindings = OwnBindings()
        with self._bindings:
            loaded = load_as_guest(path, step, request)
            checkpoint, policy, builder = loaded.checkpoint, loaded.agent.policy, loaded.builder
            self.spec, self._statistics = loaded.spec, loaded.statistics
            self.step = checkpoint.record.step
            self._has_mask_in_observation = checkpoint.record.fingerprint.get("env.action_mask") == IN_OBSERVATION
            self._decide, self._computing = builder.backend.compile(policy), builder.computing
            self._first_carry = nest.map_leaves(np.asarray, policy.initial_carry(1))
        self._actions = forms.ActionForms(self.spec.actions)
        self._generators = OwnGenerators(seeds.derive(seed, "global generators"), QUICK)
        self._rng = np.random.default_rng(seeds.derive(seed, "policy"))
        learning = tuple(f"{FOUND}/{name}/" for name in checkpoint.record.fingerprint.get("env.wrappers", ()))
        if any(".obs_rms." in name or name.startswith(learning) for name in self._statistics):
            say("This policy needs its training's observation statistics. Use runner.make_env, or policy.freeze(env).")

    def freeze(self, env: gymnasium.Env) -> gymnasium.Env:
        """Gives the normalizing wrappers of `env` the statistics of training, and stops their updates."""
        layers = Layers(env)
        missing = {name.partition(".")[0] for name in self._statistics if ".obs_rms." in name} - layers.wrappers.keys()
        require(not missing, f"The policy was trained under {', '.join(sorted(missing))}. Wrap the environment in it.")
        layers.freeze(self._statistics)
        return env

    def __call__(self, observation: Any, mask: Any = None, carry: nest.Nest = None) -> Decision:
        """Decides on one observation, or on a batch.

        By default an episode begins, and the legal actions are those that the observation names, or else all.
        """
        specs = nest.leaves(forms.observation_spec(self.spec), "observation")
        is_nested = isinstance(self.spec.observation, dict)
        given = _leaves(observation, "observation") if is_nested else {"observation": observation}
        require(given.keys() == specs.keys(), f"The policy takes {', '.join(specs)}, not {', '.join(given)}.")
        shapes = {name: _shape(name, leaf) for name, leaf in given.items()}
        # A grey image or a single number may come without the last axis that its spec adds.
        for name, layout in self.spec.layouts.items():
            shape, wanted = shapes[name], specs[name].shape
            if wanted == (*layout.shape, 1) and wanted not in (shape, shape[1:]) and layout.shape in (shape, shape[1:]):
                shapes[name] = (*shape, 1)
        first = next(iter(specs))
        batch = shapes[first][: len(shapes[first]) > len(specs[first].shape)]
        specs["mask"] = self._actions.mask_spec
        if mask is None and self._has_mask_in_observation and shapes.get(_OWN_MASK) == (*batch, *specs["mask"].shape):
            mask = given[_OWN_MASK]
        given["mask"] = np.ones((*batch, *specs["mask"].shape)) if mask is None else mask
        shapes["mask"] = _shape("mask", given["mask"])
        for name, spec in specs.items():
            shape = shapes[name]
            require(shape == (*batch, *spec.shape), f"The policy's {name} is {spec}, but this has shape {list(shape)}.")

        rows = batch[0] if batch else 1
        arrays = {name: np.asarray(given[name], spec.dtype).reshape(rows, *spec.shape) for name, spec in specs.items()}
        if carry is None:
            carry = nest.map_leaves(lambda leaf: leaf.repeat(rows, axis=0), self._first_carry)
        carried = {name: np.shape(leaf)[:1] for name, leaf in nest.leaves(carry, "carry").items()}
        require(
            carried == dict.fromkeys(nest.leaves(self._first_carry, "carry"), (rows,)),
            "The carry must be None, or what this policy returned for as many observations.",
        )
        observation = nest.from_leaves(self.spec.observation, arrays, "observation")
        decision = self._decide_in_env_forms(observation, arrays["mask"], carry)
        if batch:
            return decision
        diagnostics = nest.map_leaves(lambda leaf: leaf[0] if leaf.shape[:1] == (1,) else leaf, decision.diagnostics)
        return Decision(decision.action[0], decision.carry, diagnostics)

    def _decide_in_env_forms(self, observation: nest.Nest, mask: np.ndarray, carry: nest.Nest) -> Decision:
        observation, mask = forms.observations_to_agent(self.spec, observation), self._actions.masks_to_agent(mask)
        with self._bindings, self._generators, self._computing():
            action, carry, diagnostics = self._decide(observation, mask, carry, seeds.tensor_seed(self._rng))
        action = self._actions.to_env(np.asarray(action, self.spec.actions.dtype))
        return Decision(action, carry, dict(diagnostics))


def _shape(name: str, leaf: Any) -> tuple[int, ...]:
    try:
        return np.shape(leaf)
    except ValueError:
        raise UsageError(f"The {name} is not an array. Note that Gymnasium's reset returns it in a pair.") from None


def _leaves(observation: Any, root: str) -> dict[str, Any]:
    """Also takes Gymnasium's tuples, which the policy knows as dictionaries."""
    if not isinstance(observation, Mapping | tuple):
        return {root: observation}
    children = observation.items() if isinstance(observation, Mapping) else enumerate(observation)
    return {name: leaf for key, child in children for name, leaf in _leaves(child, f"{root}.{key}").items()}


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
            layers = family.build(**({"render_mode": render_mode} if render_mode else {})).layers
        env = layers.outermost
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
        self._stack: tuple[nest.Nest, ...] = ()
        self.observation_space = _space_of(self._spec, env.observation_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._stack = ()
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> Any:
        self._stack = (nest.map_leaves(push_frame, self._spec, self._reader.read(observation), *self._stack),)
        return _with_discrete_parts(self._spec, self._stack[0], observation)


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
        if envs.members[0].episode.length:  # Otherwise the next game has begun already.
            envs.cut(0)
        return self._seen(envs.members[0].waiting, {})

    def step(self, action: Any) -> Any:
        if self._envs is None:
            raise UsageError("The environment is not open. Call reset first.")
        member = self._envs.members[0]
        member.send(np.array(action, self._spec.actions.dtype))
        before = member.episode.shaped
        closing, episode = member.receive()
        row, so_far = (closing[-1], episode) if episode else (member.waiting, member.episode_with_info())
        observation, info = self._seen(row, dict(so_far.info))
        return observation, so_far.shaped - before, row.terminated, row.truncated, info

    def render(self) -> Any:
        screen = self._envs.members[0].simulator.screen() if self._envs and self.render_mode else None
        return screen and screen.picture

    def close(self) -> None:
        if self._envs:
            self._envs.close()
            self._envs = None

    def _start(self, seed: int) -> EnvGroup:
        self.close()
        self._envs = EnvGroup(self._family, 1, seed, FIRST_SEED, purpose="make_env", frozen=self._statistics)
        if self.render_mode:
            self._envs.members[0].simulator.screen()  # Switches drawing on.
        self._envs.start()
        return self._envs

    def _seen(self, row: Row, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        observation = forms.observation_to_env(self._spec, row.observation)
        return observation, info | {"action_mask": np.array(row.mask), "seat": row.seat}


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
