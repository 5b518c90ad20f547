"""How older versions played and read environments. No other module knows these rules.

A resume replays the stored actions and compares a checksum, so a run keeps the `Environment.revision` that it began
with. 1 has the rules of version 0.1, 2 those of 0.2 to 0.4, and 3 today's. Each class here undoes what changed after
the revision in its name, so those of revision 1 build on those of revision 2.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gymnasium.envs.registration import EnvSpec

from runner.envs import atari, stock
from runner.envs.gym import GymFamily
from runner.envs.gym_simulator import GymSimulator
from runner.envs.layers import Layers, MaskSource
from runner.envs.probe import SharedState
from runner.envs.readers import ArrayReader
from runner.envs.settings import Environment
from runner.envs.simulator import STEPS_BETWEEN_RESTORE_POINTS, RestorePointKind
from runner.interface.specs import Actions, ContinuousActions
from runner.interface.state import State
from runner.system.console import say

_Result = TypeVar("_Result")


class Rules(NamedTuple):
    """All that differs between revisions. The defaults are today's.

    Attributes:
        shaped_key: The log's name for an episode's return after the wrappers.
        remark: What a run adds to its description. `steps` are those between its restore points.
    """

    gym_family: type[GymFamily] = GymFamily
    atari_game: type[atari.AtariGame] = atari.AtariGame
    shared_state: type[SharedState] = SharedState
    shaped_key: str = "shaped_return"
    remark: str = ""


# Revision 2. The two wrappers have the names of today's, since fingerprints and saved states hold them.


class Doom(stock.Doom):
    """The time limit got the blank screen."""

    def _repeats_last_screen(self) -> bool:
        return False


class AtariFrames(atari.AtariFrames):
    """A no-op was the game's first action, even where that is FIRE."""

    def _step_with_noop(self) -> tuple[Any, ...]:
        return self._step_with_first_action()


class _GymSimulator2(GymSimulator):
    """Large whole numbers were rounded without a word."""

    array_reader: type[ArrayReader] = ArrayReader


class _GymAtari2(atari.GymAtari, _GymSimulator2):
    pass


class _GymFamily2(GymFamily):
    """Only a mask in `info` was obeyed."""

    _simulator: type[GymSimulator] = _GymSimulator2
    _doom = Doom

    def _find_mask(self, layers: Layers) -> MaskSource | None:
        if (source := super()._find_mask(layers)) and not self.was_built:
            say(
                f"This run goes on ignoring the mask in {source.form}, as it did before version 0.5. "
                "To obey it, bind Environment.revision = 3 and add --accept 'env.*'."
            )
        return None


class _AtariGame2(atari.AtariGame, _GymFamily2):
    _gym_game: type[atari.GymAtari] = _GymAtari2
    _frames = AtariFrames


class _SharedState2(SharedState):
    """What a probe or an evaluation changed stayed changed, also in the policy."""

    @property
    def has_modules(self) -> bool:
        return False

    def first_use(self, play: Callable[[], _Result]) -> tuple[_Result, _Result]:
        return play(), play()

    @contextlib.contextmanager
    def kept(self, also: contextlib.AbstractContextManager[None] | None = None) -> Iterator[None]:
        yield


# Revision 1.


class _ArrayReader1(ArrayReader):
    """Only bytes could be an image, and an array could have a stray axis of size 1."""

    def __init__(self, space: Any, channels_first: bool | None, name: str) -> None:
        super().__init__(space, channels_first, name)
        self.spec = dataclasses.replace(self.spec, is_flat=not self.spec.is_image)

    def _reshaped(self, given: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        is_alike = given.squeeze().shape == tuple(side for side in shape if side != 1)
        return given.reshape(shape) if is_alike else super()._reshaped(given, shape)


class _GymSimulator1(_GymSimulator2):
    """No state was carried over a restore point, and actions were cut off to whole numbers rather than rounded."""

    array_reader = inner_array_reader = _ArrayReader1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.hooks = ()

    def get_state(self, kind: RestorePointKind) -> State | None:
        return {}

    def _action_spec(self, *, enumerates: bool) -> Actions:
        spec = super()._action_spec(enumerates=enumerates)
        return dataclasses.replace(spec, is_whole=False) if isinstance(spec, ContinuousActions) else spec


class _GymFamily1(_GymFamily2):
    """Every environment was reseeded, and channels always came last."""

    _simulator = _GymSimulator1

    def __init__(self, registered: EnvSpec, environment: Environment) -> None:
        steps = environment.reseed_after_steps or STEPS_BETWEEN_RESTORE_POINTS
        super().__init__(registered, dataclasses.replace(environment, reseed_after_steps=steps, channels_first=False))


class _LivesAndFire1(atari.LivesAndFire):
    """Any fall in lives was terminal, and the runner never pressed FIRE itself."""

    def _has_lost_a_life(self) -> bool:
        return self._lives() < self._lives_before

    @property
    def _presses_fire(self) -> bool:
        return False


class _GymAtari1(_LivesAndFire1, atari.GymAtari, _GymSimulator1):
    pass


class _VectorAtari1(_LivesAndFire1, atari.VectorAtari):
    """The no-ops, FIRE and the frame limit were ale-py's own."""

    def __init__(self, protocol: atari.Protocol, environment: Environment) -> None:
        super().__init__(protocol, environment)
        self._max_steps, self._needs_noop = atari.NO_LIMIT, False

    def _emulator_options(self) -> dict[str, Any]:
        protocol, settings = self._protocol, self._protocol.settings
        return super()._emulator_options() | {
            "max_num_frames_per_episode": (protocol.max_steps or 0) * settings.frame_skip or protocol.max_frames,
            "noop_max": settings.noop_max,
            "use_fire_reset": settings.fire_on_reset,
        }


class _AtariGame1(_AtariGame2, _GymFamily1):
    """No id had a random frame skip."""

    _vector_game, _gym_game = _VectorAtari1, _GymAtari1
    _versions_with_random_skip = ()

    def _in_words(self) -> dict[str, str]:
        words, settings = super()._in_words() | {"fire": ""}, self._rules.settings
        if self._is_plain:
            words["last screen"] = "the screen at any end is up to one step old"
            if settings.noop_max:
                words["no-ops"] = f"0 to {settings.noop_max - 1} no-ops at the start"
            if settings.fire_on_reset:
                words["fire"] = "one frame of FIRE in place of the first no-op"
        return words


RULES = {
    1: Rules(
        _GymFamily1,
        _AtariGame1,
        _SharedState2,
        shaped_key="return",  # Its log and its best policy began on the wrappers' scale.
        remark=" As in version 0.1, it is built anew and reseeded every {steps:,} steps.",
    ),
    2: Rules(_GymFamily2, _AtariGame2, _SharedState2),
    3: Rules(),
}
