"""Stable-baselines3 and sb3-contrib: `runner.learn`. Their state is whole at the start of each rollout."""

import argparse
import contextlib
import functools
import glob
import os
import sys
import time
import types
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common import logger as logging
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback

from runner.adapters import envs
from runner.adapters.loop import Options, OwnLoop
from runner.adapters.state import LoopState, Scope
from runner.interface.state import FOUND, State
from runner.system.errors import UsageError, require
from runner.walk.contents import leave_out

_TRAINED_IN: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class _IsFinished(BaseException):
    """Ends `learn` before its first step."""


class _BeginAgain(BaseException):
    """A finished run was saved after its last update, and so before a rollout is set up."""


def learn(
    model: Any, steps: float, callback: Any, options: Options, more: dict[str, Any], caller: types.FrameType
) -> None:
    with OwnLoop(options, caller) as loop:
        require(
            isinstance(model, BaseAlgorithm),
            f"runner.learn takes a model of stable-baselines3, not a {type(model).__name__}.",
        )
        require(model.env is not None, "The model has no environment. Give it one, as for model.learn().")
        require(
            _TRAINED_IN.get(model) != options.base_dir,
            f"This model has trained in {options.base_dir} already. To resume, run the code that builds it again. "
            "For a further stage, use another base_dir.",
        )
        _TRAINED_IN[model] = options.base_dir
        envs.attach_journals(model.env)
        curves = loop.saved.get(FOUND, {}).get("curves")
        has_own_logger = model._custom_logger
        if curves and model.tensorboard_log and not has_own_logger:  # It would begin a new folder.
            folder = os.path.join(model.tensorboard_log, os.path.basename(curves["folder"]))
            model.set_logger(logging.configure(folder, ["stdout"] * (model.verbose >= 1) + ["tensorboard"]))
        ours = _Boundaries(loop, has_own_logger, _arguments_in(caller))
        theirs = callback if isinstance(callback, list) else [callback] * (callback is not None)
        theirs = [each if isinstance(each, BaseCallback) else ConvertCallback(each) for each in theirs]
        if loop.was_finished and hasattr(model, "collect_rollouts"):
            model.collect_rollouts = functools.partial(_first_rollout, model)
        try:
            with contextlib.suppress(_IsFinished):
                model.learn(steps, callback=CallbackList([ours, *theirs]), **more)
        finally:
            ours.leave()
        if not ours.has_started:
            raise UsageError(f"{type(model).__name__}.learn() began no rollout, so it has no place to be saved at.")
        loop.finish()


def _first_rollout(model: Any, *arguments: Any, **options: Any) -> Any:
    del model.collect_rollouts
    with contextlib.suppress(_BeginAgain):
        return model.collect_rollouts(*arguments, **options)
    return model.collect_rollouts(*arguments, **options)


class _Boundaries(BaseCallback, logging.KVWriter):
    """Shows the loop each rollout's start, each step, and what the model logs."""

    def __init__(self, loop: OwnLoop, has_own_logger: bool, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.has_started = False
        self._loop, self._has_own_logger, self._arguments = loop, has_own_logger, arguments
        leave_out(self)

    def _on_rollout_start(self) -> None:
        if not self.has_started:
            self._start()
        self._loop.boundary()

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self._now = locals_  # The base class would copy them at each step.

    def _on_step(self) -> bool:
        now, normalizer = self._now, self._normalizer
        rewards = now["rewards"] if normalizer is None else normalizer.old_reward
        self._loop.after_a_step(self._episodes, now["actions"], now["new_obs"], rewards, now["dones"], now["infos"])
        return True

    on_step = _on_step  # Without the base class's counting.

    def write(self, key_values: Mapping[str, Any], *_: object, **__: object) -> None:
        numbers = {name: each for name, each in key_values.items() if isinstance(each, int | float | np.number)}
        self._loop.log(
            {name.removeprefix("train/"): each for name, each in numbers.items() if not name.startswith("time/")}
        )

    def close(self) -> None:
        pass

    def leave(self) -> None:
        if self.has_started:
            for each in self.locals["callback"].callbacks:
                if isinstance(each, ProgressBarCallback):  # Left open, it fails as Python ends.
                    each.pbar.close()
            self.model._custom_logger = self._has_own_logger
            with contextlib.suppress(ValueError):
                self.model.logger.output_formats.remove(self)

    def _start(self) -> None:
        model, loop, total = self.model, self._loop, self.locals["total_timesteps"]
        self.has_started, self._normalizer = True, model.get_vec_normalize_env()
        model._custom_logger = self._has_own_logger
        model.logger.output_formats.append(self)
        saved, loop.step = loop.saved.get(FOUND, {}), model.num_timesteps
        loop.expected_steps, loop.extras = lambda: int(total), lambda: {"curves": self._curves(), "total": total}
        # A finished run that is given more steps trains on, once that change is accepted.
        is_finished = loop.was_finished and (not saved or total <= max(saved["total"], loop.saved["step"]))
        scopes = {f"learn{number or ''}": _counters_of(frame) for number, frame in enumerate(self._frames_of_learn())}
        (self._episodes,) = loop.start(
            LoopState({"": model, "callback": self.locals["callback"], **self._arguments}, scopes),
            [model.env],
            {"agent": type(model).__name__, "seed": model.seed, "config.total_timesteps": int(total)},
            is_finished=is_finished,
            weights=self._weights,
            modules=[cls.__module__ for cls in type(model).__mro__],
        )
        if saved:
            model.start_time, model._num_timesteps_at_start = time.time_ns(), model.num_timesteps  # For its speed.
            self._cut_curves(saved["curves"])
        if is_finished:
            model.num_timesteps = loop.step
            raise _IsFinished
        if loop.was_finished:
            raise _BeginAgain

    def _weights(self) -> dict[str, Any]:
        """With the statistics by which the policy's observations are normalized."""
        statistics = getattr(self._normalizer, "obs_rms", {})
        parts = {f".{key}": each for key, each in statistics.items()} if type(statistics) is dict else {"": statistics}
        return self.model.policy.state_dict() | {
            f"obs_rms{key}.{name}": getattr(each, name) for key, each in parts.items() for name in ("mean", "var")
        }

    def _frames_of_learn(self) -> list[types.FrameType]:
        frames, frame = [], sys._getframe()
        while frame.f_back and frame.f_code is not learn.__code__:
            frames += [frame] if frame.f_code.co_name == "learn" else []
            frame = frame.f_back
        return frames

    def _event_files(self) -> list[str]:
        has_curves = any(isinstance(each, logging.TensorBoardOutputFormat) for each in self.model.logger.output_formats)
        return glob.glob("events.out.tfevents.*", root_dir=self.model.logger.dir) if has_curves else []

    def _curves(self) -> State | None:
        folder = self.model.logger.dir
        sizes = [[name, os.path.getsize(os.path.join(folder, name))] for name in self._event_files()]
        return {"folder": folder, "sizes": sizes} if sizes else None

    def _cut_curves(self, saved: State | None) -> None:
        """Takes out of TensorBoard's files the points that came after the save, since they will come again."""
        folder = self.model.logger.dir
        if not saved or os.path.basename(saved["folder"]) != os.path.basename(folder):
            return
        sizes = dict(saved["sizes"])
        for name in self._event_files():
            if f".{os.getpid()}." not in name or name in sizes:
                file = os.path.join(folder, name)
                os.truncate(file, min(sizes[name], os.path.getsize(file))) if name in sizes else os.unlink(file)


def _arguments_in(caller: types.FrameType) -> dict[str, Any]:
    """The script's parsed command line, which may have built the model in ways that leave no plain value in it."""
    variables = {**caller.f_globals, **caller.f_locals}
    return {name: each for name, each in variables.items() if isinstance(each, argparse.Namespace)}


def _counters_of(frame: types.FrameType) -> Scope:
    """Its whole numbers, such as the count of iterations, but not its arguments."""
    code = frame.f_code
    own = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]
    return Scope(
        frame, {name for name, each in frame.f_locals.items() if name in own and type(each) is int}.__contains__
    )
