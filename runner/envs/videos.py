"""Keeps Gymnasium's RecordVideo from overwriting a file, as each copy of an environment names its videos alike."""

import functools
import math
from typing import Any

from gymnasium.wrappers import RecordVideo

from runner.envs.layers import Layers
from runner.envs.simulator import SimulatorOptions


class Videos:
    def __init__(self, layers: Layers, options: SimulatorOptions) -> None:
        self._recorders: list[Any] = layers.of_kind(RecordVideo)
        for recorder in self._recorders:
            if not options.records:
                recorder.episode_trigger = recorder.step_trigger = None
            if options.number:
                recorder.name_prefix += f"-env{options.number}"

    @property
    def span_episodes(self) -> bool:
        """Whether a video is open that the next reset will not finish."""
        return any(each.recording and math.isfinite(each.video_length) for each in self._recorders)

    def drop_open(self) -> None:
        for recorder in self._recorders:
            _drop(recorder)

    def set_replaying(self, is_replaying: bool) -> None:
        """Drops videos that end during a replay, as they are on disk already. One still open after it is kept."""
        for recorder in self._recorders:
            was_replaying = vars(recorder).pop("stop_recording", None)
            if is_replaying:
                if recorder.recording and not was_replaying:  # The run has ended, and plays on for its witness.
                    recorder.stop_recording()
                recorder.stop_recording = functools.partial(_drop, recorder)


def _drop(recorder: RecordVideo) -> None:
    recorder.recording, recorder.recorded_frames = False, []
