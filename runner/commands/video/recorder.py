"""Lays out a frame for each moment of an episode."""

import collections
import math
from pathlib import Path

import numpy as np
from PIL import Image

from runner.commands.video.action_chart import charted, draw_actions
from runner.commands.video.canvas import BACKGROUND, BLUE, PANEL, SHADE, TEXT, Box, Canvas, number, share
from runner.commands.video.encoder import Encoder
from runner.commands.video.scene import draw_scene, heat_map, scene_of
from runner.envs.journal import Episode
from runner.interface.specs import EnvSpec
from runner.system.console import say
from runner.training.evaluation import Moment

_MARGIN, _HEADER, _HEIGHT = 20, 56, 420
_SCENE_WIDTHS = (320, 560)
_CHARTS_WIDTH = 480
_STRIP_HEIGHT, _MAX_STRIPS = 76, 3
_REMEMBERED_STEPS = 160
_STEPS_PER_SECOND_WITHOUT_SCREEN = 5


class Recorder:
    """Records an episode. Its first moment sets the layout and frame rate. Nothing appears at `path` until `finish`."""

    def __init__(self, path: Path, spec: EnvSpec, title: str, subtitle: str) -> None:
        self._path, self._spec, self._title, self._subtitle = path, spec, title, subtitle
        self._histories: dict[str, collections.deque[float]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_REMEMBERED_STEPS)
        )
        self._encoder: Encoder | None = None

    def add(self, moment: Moment) -> None:
        scene = scene_of(moment, self._spec.observation)
        encoder = self._encoder or self._begin(moment, scene)
        strips = self._strips(moment)
        for name, value in strips.items():
            if value.size == 1:
                self._histories[name].append(float(value.item()))

        canvas = Canvas(self._size)
        draw_scene(canvas, self._scene_box, scene)
        charts = Box(self._scene_box.right + _MARGIN, _HEADER, self._size[0] - _MARGIN, self._scene_box.bottom)
        top = charts.bottom - _STRIP_HEIGHT * len(strips)
        draw_actions(canvas, charts._replace(bottom=top), moment, self._spec.actions)
        for index, (name, value) in enumerate(strips.items()):
            box = charts._replace(top=top + _STRIP_HEIGHT * index, bottom=top + _STRIP_HEIGHT * (index + 1))
            self._draw_strip(canvas, box, name, value)
        seat = f"player {moment.seat + 1}    " if self._spec.seats > 1 else ""
        self._draw_header(canvas, seat, moment.so_far)
        self._canvas = canvas
        encoder.add(canvas.image)

    def finish(self, episode: Episode) -> None:
        """Holds the last frame for a second, with the final return."""
        assert self._encoder
        self._draw_header(self._canvas, "", episode)
        for _ in range(math.ceil(self._encoder.frames_per_second)):
            self._encoder.add(self._canvas.image)
        self._encoder.finish()

    def close(self) -> None:
        if self._encoder:
            self._encoder.close()

    def _begin(self, moment: Moment, scene: Image.Image | str) -> Encoder:
        if moment.screen is None:
            say("The environment has no picture, so the video shows the observation.")
        aspect = 1 if isinstance(scene, str) else scene.width / scene.height
        width = 2 * round(np.clip(_HEIGHT * aspect, *_SCENE_WIDTHS) / 2)  # H.264 needs even sides.
        self._scene_box = Box(_MARGIN, _HEADER, _MARGIN + width, _HEADER + _HEIGHT)
        self._size = (width + _CHARTS_WIDTH + 3 * _MARGIN, _HEADER + _HEIGHT + _MARGIN)
        pace = moment.screen.steps_per_second if moment.screen else _STEPS_PER_SECOND_WITHOUT_SCREEN
        self._encoder = Encoder(self._path, self._size, pace)
        return self._encoder

    def _strips(self, moment: Moment) -> dict[str, np.ndarray]:
        """The diagnostics that the main chart leaves out, scalars first."""
        shown = charted(moment, self._spec.actions)
        others = {name: value for name, value in moment.diagnostics.items() if name not in shown and value.size}
        if "q_values" in shown:
            others = {"Highest Q-value": moment.diagnostics["q_values"][moment.mask].max()} | others
        return dict(sorted(others.items(), key=lambda item: item[1].size > 1)[:_MAX_STRIPS])

    def _draw_header(self, canvas: Canvas, prefix: str, episode: Episode) -> None:
        right = self._size[0] - _MARGIN
        canvas.fill(Box(0, 0, self._size[0], _HEADER - 4), BACKGROUND)
        canvas.text(_MARGIN, 19, self._title, TEXT, 18, room=0.7 * self._size[0])
        canvas.text(_MARGIN, 40, self._subtitle)
        score = f"{episode.score:,.0f}" if float(episode.score).is_integer() else number(episode.score)
        canvas.text(right, 19, f"return {score}", TEXT, 18, align=1)
        canvas.text(right, 40, f"{prefix}step {episode.length:,}", align=1)

    def _draw_strip(self, canvas: Canvas, box: Box, name: str, value: np.ndarray) -> None:
        plot = box._replace(top=box.top + 24)
        canvas.fill(plot, PANEL)
        if value.size > 1:
            canvas.text(box.left, box.top + 12, f"{name} {list(value.shape)}", room=box.width)
            cells = heat_map(value, columns=value.shape[-1])
            canvas.picture(plot, cells.resize((int(plot.width), int(plot.height)), Image.Resampling.NEAREST))
            return
        history = self._histories[name]
        low, high = min(history), max(history)
        title = f"{name}: {number(low)} to {number(high)} in the last {len(history)} steps"
        canvas.text(box.left, box.top + 12, title, room=box.width - 70)
        canvas.text(box.right, box.top + 12, number(history[-1]), TEXT, 14, align=1)
        heights = np.zeros(_REMEMBERED_STEPS)
        heights[-len(history) :] = [0.1 + 0.8 * share(past, low, high) for past in history]
        canvas.columns(plot, heights, BLUE)
        canvas.columns(plot, heights - 2 / plot.height, SHADE)
