"""A run's policy in someone else's process: what `load_policy` returns."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from runner.config.registry import OwnBindings
from runner.envs import forms
from runner.envs.layers import IN_OBSERVATION, MASK_KEY, Layers
from runner.interface import seeds
from runner.interface.agent import Decision
from runner.interface.seeds import QUICK, OwnGenerators
from runner.interface.state import FOUND
from runner.playing.loading import load_as_guest
from runner.storage.layout import Location
from runner.system import nest
from runner.system.console import say
from runner.system.errors import UsageError, require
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
