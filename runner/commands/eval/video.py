"""Films an episode: lays out a frame for each moment, and encodes them as an MP4 or a GIF."""

import collections
import contextlib
import math
import os
import re
import subprocess
import tempfile
from pathlib import Path

import imageio_ffmpeg
import numpy as np
from PIL import Image

from runner.commands.eval.charts import (
    BACKGROUND,
    BLUE,
    CHOSEN,
    PANEL,
    SHADE,
    TEXT,
    Box,
    Canvas,
    charted,
    draw_actions,
    number,
    share,
)
from runner.envs.streams import Episode
from runner.interface.specs import ArraySpec, EnvSpec
from runner.system import nest
from runner.system.console import say
from runner.system.errors import DiskError
from runner.training.evaluation import Moment

_MARGIN, _HEADER, _HEIGHT = 20, 56, 420
_SCENE_WIDTHS = (320, 560)
_CHARTS_WIDTH = 480
_STRIP_HEIGHT, _MAX_STRIPS = 76, 3
_REMEMBERED_STEPS = 160
_STEPS_PER_SECOND_WITHOUT_SCREEN = 5

_TERMINAL_CODES = re.compile(r"\x1b\[[\d;]*m")
_MAX_LISTED = 16

# The shortest delay that viewers honour in a GIF is two hundredths of a second.
_MAX_FRAMES_PER_SECOND = 50
# Settings that browsers, phones and slide shows can all play.
_H264 = "-c:v libx264 -preset veryfast -crf 20 -pix_fmt yuv420p -movflags +faststart"
_OUTPUTS = {
    ".mp4": f"{_H264} video.mp4",
    # Two passes through a lossless file, since a single pass would hold every frame in memory until it has the palette.
    ".gif": "-c:v libx264rgb -preset ultrafast -qp 0 frames.nut -vf palettegen -update 1 palette.png",
}
SUFFIXES = tuple(_OUTPUTS)
_GIF_PASS = "-i frames.nut -i palette.png -lavfi paletteuse=dither=none:diff_mode=rectangle video.gif"


class Recorder:
    """Records an episode. Its first moment sets the layout and frame rate. Nothing appears at `path` until `finish`."""

    def __init__(self, path: Path, spec: EnvSpec, title: str, subtitle: str) -> None:
        self._path, self._spec, self._title, self._subtitle = path, spec, title, subtitle
        self._histories: dict[str, collections.deque[float]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_REMEMBERED_STEPS)
        )
        self._encoder: _Encoder | None = None

    def add(self, moment: Moment) -> None:
        scene = _scene_of(moment, self._spec.observation)
        encoder = self._encoder or self._begin(moment, scene)
        strips = self._strips(moment)
        for name, value in strips.items():
            if value.size == 1:
                self._histories[name].append(float(value.item()))

        canvas = Canvas(self._size)
        _draw_scene(canvas, self._scene_box, scene)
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

    def _begin(self, moment: Moment, scene: Image.Image | str) -> "_Encoder":
        if moment.screen is None:
            say("The environment has no picture, so the video shows the observation.")
        aspect = 1 if isinstance(scene, str) else scene.width / scene.height
        width = 2 * round(np.clip(_HEIGHT * aspect, *_SCENE_WIDTHS) / 2)  # H.264 needs even sides.
        self._scene_box = Box(_MARGIN, _HEADER, _MARGIN + width, _HEADER + _HEIGHT)
        self._size = (width + _CHARTS_WIDTH + 3 * _MARGIN, _HEADER + _HEIGHT + _MARGIN)
        pace = moment.screen.steps_per_second if moment.screen else _STEPS_PER_SECOND_WITHOUT_SCREEN
        self._encoder = _Encoder(self._path, self._size, pace)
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
            cells = _heat_map(value, columns=value.shape[-1])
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


def _scene_of(moment: Moment, spec: nest.Nest) -> Image.Image | str:
    """The game's half of a frame: its screen or, where it has none, what the agent observes."""
    if moment.screen is not None:
        picture = moment.screen.picture
        return picture if isinstance(picture, str) else Image.fromarray(np.asarray(picture, np.uint8))
    specs: dict[str, ArraySpec] = nest.leaves(spec, "observation")
    leaves = nest.leaves(moment.observation, "observation")
    for name, leaf in leaves.items():
        if specs[name].is_image:
            newest = leaf[..., -specs[name].frame.shape[-1] :]
            return Image.fromarray(newest if newest.shape[-1] == 3 else newest[..., -1]).convert("RGB")
    values = np.concatenate([np.ravel(leaf) for leaf in leaves.values()])
    if len(values) > _MAX_LISTED:
        return _heat_map(values, columns=math.ceil(math.sqrt(len(values))))
    return "\n".join(
        f"{name}{f'[{index}]' if np.size(leaf) > 1 else ''}  {number(value) if leaf.dtype.kind == 'f' else value}"
        for name, leaf in leaves.items()
        for index, value in enumerate(np.ravel(leaf))
    )


def _heat_map(values: np.ndarray, columns: int) -> Image.Image:
    """A pixel for each value: blue if positive and orange if negative, the brighter the larger."""
    values = np.nan_to_num(values.ravel().astype(float), posinf=0, neginf=0)
    values = np.pad(values, (0, -len(values) % columns)).reshape(-1, columns, 1)
    strength = np.abs(values) / (np.abs(values).max() or 1)
    return Image.fromarray((strength * np.where(values > 0, BLUE, CHOSEN) + (1 - strength) * PANEL).astype(np.uint8))


def _draw_scene(canvas: Canvas, box: Box, scene: Image.Image | str) -> None:
    canvas.fill(box, PANEL)
    if not isinstance(scene, str):
        canvas.picture(box, scene)
        return
    lines = _TERMINAL_CODES.sub("", scene).rstrip().splitlines() or [""]
    # The font is proportional, so each character is drawn in a cell of its own, as on a terminal.
    fitting = min((box.width - 24) / (0.62 * max(1, *map(len, lines))), (box.height - 24) / (1.3 * len(lines)))
    size = max(7, min(20, int(fitting)))
    for row, line in enumerate(lines[: int((box.height - 24) / (1.3 * size))]):
        for column, character in enumerate(line[: int((box.width - 24) / (0.62 * size))]):
            x, y = box.left + 12 + 0.62 * size * (column + 0.5), box.top + 12 + 1.3 * size * (row + 0.5)
            canvas.text(x, y, character, TEXT, size, align=0.5)


class _Encoder:
    """Turns frames into an MP4 or a GIF, with the ffmpeg that imageio-ffmpeg bundles.

    It works in a hidden folder beside `path`, so that an older video stays until the new one is whole.
    """

    def __init__(self, path: Path, size: tuple[int, int], frames_per_second: float) -> None:
        self.frames_per_second = min(frames_per_second, _MAX_FRAMES_PER_SECOND)
        self._path, self._suffix = path, path.suffix.lower()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._scratch = tempfile.TemporaryDirectory(prefix=".tmp-", dir=path.parent, ignore_cleanup_errors=True)
        except OSError as error:
            raise self._failure(str(error.strerror)) from None
        source = f"-f rawvideo -pix_fmt rgb24 -s {size[0]}x{size[1]} -r {self.frames_per_second} -i -"
        self._start(f"{source} {_OUTPUTS[self._suffix]}")

    def add(self, frame: Image.Image) -> None:
        assert self._ffmpeg.stdin
        try:
            self._ffmpeg.stdin.write(frame.tobytes())
        except BrokenPipeError:
            self._wait()
            raise

    def finish(self) -> None:
        self._wait()
        if self._suffix == ".gif":
            self._start(_GIF_PASS)
            self._wait()
        try:
            os.replace(Path(self._scratch.name, f"video{self._suffix}"), self._path)
        except OSError as error:
            raise self._failure(str(error.strerror)) from None

    def close(self) -> None:
        self._ffmpeg.kill()
        with contextlib.suppress(ValueError):  # Its pipes are closed already.
            self._ffmpeg.communicate()
        self._scratch.cleanup()

    def _start(self, arguments: str) -> None:
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-loglevel", "error", "-xerror", *arguments.split()]
        self._ffmpeg = subprocess.Popen(command, cwd=self._scratch.name, stdin=subprocess.PIPE, stderr=subprocess.PIPE)

    def _wait(self) -> None:
        complaints = self._ffmpeg.communicate()[1].decode(errors="replace").strip()
        if self._ffmpeg.returncode:
            raise self._failure(complaints or f"ffmpeg ended with status {self._ffmpeg.returncode}")

    def _failure(self, why: str) -> DiskError:
        return DiskError(f"Cannot write {self._path}: {why}.\nCheck the disk's space and permissions.")
