"""A script with its own loop: `runner.record`, `runner.resumable` and `runner.log`."""

import dis
import gc
import inspect
import itertools
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from runner.adapters import envs
from runner.adapters.journal import Hook
from runner.adapters.loop import Options, OwnLoop, ending_with
from runner.adapters.settings import is_interactive
from runner.adapters.state import LoopState, Scope
from runner.interface.state import FOUND
from runner.system.console import say
from runner.system.errors import UsageError


class _Recorded:
    """Shows an environment's steps to the loop that holds it, once there is one."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.loop: OwnLoop | None = None
        self.trained_in: Any = None  # The folder of its last run.
        self.drawn: tuple[Any, ...] = ()  # What its last reset gave, if it was never seeded.
        self._is_seeded = False
        self.episodes: envs.Episodes
        envs.attach_journals(env)
        self._real_step = Hook(env, "step", self._step, self).real
        self._real_reset = Hook(env, "reset", self._reset, self).real

    def _step(self, actions: Any) -> Any:
        result = self._real_step(actions)
        if self.loop:
            ended = result[2] if len(result) == 4 else result[2] | result[3]
            self.loop.after_a_step(self.episodes, actions, result[0], result[1], ended, result[-1])
        return result

    def _reset(self, *arguments: Any, **options: Any) -> Any:
        if self.loop and "reset_mask" not in (options.get("options") or ()):
            self.episodes.after_a_reset()
        result = self._real_reset(*arguments, **options)
        self._is_seeded |= options.get("seed") is not None
        self.drawn = () if self._is_seeded else result if type(result) is tuple else (result,)
        return result


def record(env: Any) -> None:
    if not (
        callable(getattr(env, "step", None)) and callable(getattr(env, "reset", None)) and hasattr(env, "__dict__")
    ):
        raise ending_with(UsageError(f"runner.record takes an environment, and a {type(env).__name__} is none."))
    try:
        if OwnLoop.running and not _recorded_as(env):
            say("An environment that is built inside the loop is not recorded, so its steps and episodes do not count.")
        elif not _recorded_as(env):
            _Recorded(env)
    except UsageError as error:
        raise ending_with(error) from None


def log(values: Mapping[str, Any]) -> None:
    if OwnLoop.running:
        OwnLoop.running[-1].log(values)
    else:
        say(f"runner.log was called outside the run's loop, so {', '.join(values)} is not logged.")


def resumable(items: Iterable[Any], holder: Any, options: Options, caller: types.FrameType) -> Iterator[Any]:
    if not isinstance(items, Iterable):
        raise ending_with(UsageError(f"runner.resumable takes what the loop runs over, such as range({items!r:.20})."))
    iterator = _iterate(items, holder, options, caller, lambda: itself())
    itself = weakref.ref(iterator)  # A strong one would outlive a `break`.
    return iterator


def _iterate(
    items: Iterable[Any], holder: Any, options: Options, caller: types.FrameType, itself: Callable[[], object]
) -> Iterator[Any]:
    with OwnLoop(options, caller) as loop:
        state = LoopState(*_roots(holder, caller))
        recorded = _recorded_in(state, options, itself())
        total, iterator = operator.length_hint(items), iter(items)
        loop.expected_steps = lambda: loop.step * total // max(loop.iterations, 1)
        # The next item is taken before a save, and so before a restore too: taking it may draw.
        done, was_left = loop.saved.get("iterations", 0), loop.saved.get(FOUND, {}).get("was_left")
        upcoming = list(itertools.islice(iterator, done, done + 1))
        is_finished = loop.was_finished and (not upcoming or not loop.saved or bool(was_left))
        counters = loop.start(
            state,
            [each.env for each in recorded],
            {},
            is_finished=is_finished,
            drawn=[value for each in recorded for value in each.drawn],
        )
        for each, episodes in zip(recorded, counters, strict=True):
            each.loop, each.episodes, each.trained_in = loop, episodes, options.base_dir
        try:
            for item in () if is_finished else itertools.chain(upcoming, iterator):
                loop.boundary()
                yield item
                loop.step += not recorded
        except GeneratorExit:
            if not _is_leaving_by_break(sys._getframe().f_back):
                raise
            loop.extras = lambda: {"was_left": True}
        finally:
            for each in recorded:
                each.loop = None
        loop.finish()


def _roots(holder: Any, caller: types.FrameType) -> tuple[dict[str, Any], dict[str, Scope]]:
    """The variables of the function that holds the loop always count, whatever else is given."""
    is_in_function = bool(caller.f_code.co_flags & inspect.CO_OPTIMIZED)
    is_own = holder is caller.f_globals or holder is caller.f_locals or type(holder).__name__ == "FrameLocalsProxy"
    scopes = {"": Scope(caller)} if is_in_function else {}
    if holder is caller.f_globals:
        scopes["globals" if is_in_function else ""] = Scope(
            holder, _is_the_users if is_interactive() else lambda _: True
        )
    return {} if is_own else {"state": holder}, scopes


def _is_the_users(name: str) -> bool:
    """A notebook keeps its history among its variables."""
    return not re.fullmatch(r"_+|_i*\d*|_[iod]h|In|Out|exit|quit|get_ipython|open", name)


def _recorded_as(value: Any) -> _Recorded | None:
    hook = getattr(value, "__dict__", {}).get("step") if hasattr(type(value), "step") else None
    return hook.keeper if isinstance(hook, Hook) and isinstance(hook.keeper, _Recorded) else None


def _recorded_in(state: LoopState, options: Options, iterator: object) -> list[_Recorded]:
    values = [entry.value for entry in state.baseline.entries.values()]
    recorded = list(filter(None, map(_recorded_as, values)))
    problem = ""
    if not recorded and any(map(envs.is_innermost, values)):
        problem = "No environment is recorded. Before its first reset, add:  envs = runner.record(envs)"
    elif any(each.trained_in == options.base_dir for each in recorded):
        problem = (
            f"These objects have trained in {options.base_dir} already. To resume, run the code that builds them again."
        )
    elif any(type(each) is enumerate for each in gc.get_referrers(iterator)):
        problem = "A count around the loop would begin anew. Put it inside:  runner.resumable(enumerate(...), ...)"
    if problem:
        raise UsageError(problem)
    return recorded


def _is_leaving_by_break(frame: types.FrameType | None) -> bool:
    """A `break` or a `return` drops the loop's iterator by this instruction, which cannot raise."""
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == dis.opmap["POP_TOP"]
