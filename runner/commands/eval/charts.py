"""The chart of a policy's actions in a video, and the canvas that it is drawn on."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from runner.interface.specs import Actions, ContinuousActions, DiscreteActions, EnvSpec, MultiDiscreteActions
from runner.training.evaluation import Moment

BACKGROUND = (17, 20, 28)
PANEL = (29, 34, 46)
_RULE = (62, 70, 88)
_DIM = (148, 157, 175)
TEXT = (234, 237, 243)
BLUE = (88, 152, 230)
SHADE = (43, 67, 102)
CHOSEN = (255, 184, 61)

_Colour = tuple[int, int, int]

_HEADING, _AXIS = 22, 20
_MIN_ROW_HEIGHT, _MAX_ROW_HEIGHT = 15, 64
_NUMBERS = 62
# Gymnasium names these only in its manual.
_NAMES_BY_TASK = {
    "Acrobot": ("TORQUE -1", "NO TORQUE", "TORQUE +1"),
    "CartPole": ("LEFT", "RIGHT"),
    "LunarLander": ("NOOP", "LEFT ENGINE", "MAIN ENGINE", "RIGHT ENGINE"),
    "MountainCar": ("LEFT", "COAST", "RIGHT"),
}


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2

    def x(self, value: float, low: float, high: float) -> float:
        """Where `value` lies on an axis from `low` at the left to `high` at the right."""
        return self.left + self.width * share(value, low, high)


def share(value: float, low: float, high: float) -> float:
    """From 0 at `low` to 1 at `high`, and never outside, even for a value that is not finite."""
    return min(1.0, max(0.0, (float(value) - float(low)) / (float(high) - float(low)))) if high > low else 0.5


class Canvas:
    """A picture to draw on, with the video's colours and font."""

    def __init__(self, size: tuple[int, int]) -> None:
        self.image = Image.new("RGB", size, BACKGROUND)

    def fill(self, box: Box, colour: _Colour) -> None:
        left, top, right, bottom = map(round, box)
        if right > left and bottom > top:
            self.image.paste(colour, (left, top, right, bottom))

    def columns(self, box: Box, heights: np.ndarray, colour: _Colour, *, gaps: bool = False) -> None:
        """Draws columns side by side across the box. `heights` are fractions of the box's height."""
        left, top, right, bottom = map(round, box)
        column_at = np.arange(right - left + 1) * len(heights) // (right - left)
        pixels = np.nan_to_num(heights)[column_at[:-1]] * (bottom - top)
        if gaps and box.width > 4 * len(heights):
            pixels[np.diff(column_at) > 0] = 0
        coverage = np.clip(pixels - np.arange(bottom - top)[::-1, None], 0, 1)
        self.image.paste(colour, (left, top), Image.fromarray((255 * coverage).astype(np.uint8)))

    def text(
        self, x: float, y: float, text: str, colour: _Colour = _DIM, size: int = 13, align: float = 0, room: float = 1e9
    ) -> None:
        """`y` is the middle of the line. `align` is 0 if `x` is its left end, and 1 if its right."""
        ink = _text_mask(text, size, room)
        self.image.paste(colour, (round(x - align * ink.width), round(y - ink.height / 2)), ink)

    def picture(self, box: Box, picture: Image.Image) -> None:
        """Draws the picture as large as fits in the box. Enlarged pixels stay sharp."""
        scale = min(box.width / picture.width, box.height / picture.height)
        width, height = (max(1, round(side * scale)) for side in picture.size)
        method = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BILINEAR
        corner = (round(box.left + (box.width - width) / 2), round(box.middle - height / 2))
        self.image.paste(picture.resize((width, height), method), corner)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)  # Comes with Pillow.


@functools.lru_cache(maxsize=4096)
def _text_mask(text: str, size: int, room: float) -> Image.Image:
    """Renders text as a mask. Cached, as that costs more than the rest of a frame, and most text repeats."""
    font, text = _font(size), text.replace("\n", " ")
    while len(text) > 4 and font.getlength(text) > room:
        text = f"{text[:-4]}..."
    ink = Image.new("L", (round(font.getlength(text)) + 1, 2 * size))
    ImageDraw.Draw(ink).text((0, size), text, 255, font, anchor="lm")
    return ink


def number(value: float) -> str:
    """Formats a number briefly, at a width that stays steady as the value changes."""
    size = abs(value)
    return f"{value:.3g}" if size >= 1e6 else f"{value:,.{3 if size < 10 else 2 if size < 100 else 1}f}"


def with_action_names(spec: EnvSpec, env_id: str) -> EnvSpec:
    """Gives names to the numbered actions of the classic tasks."""
    names = _NAMES_BY_TASK.get(env_id.rpartition("-v")[0], ())
    is_numbered = isinstance(spec.actions, DiscreteActions) and spec.actions.meanings == tuple(
        map(str, range(len(names)))
    )
    return dataclasses.replace(spec, actions=DiscreteActions(names)) if is_numbered else spec


def _as_rows(actions: Actions) -> DiscreteActions | ContinuousActions:
    """The actions as chart rows, numbered as the environment does. A multi-discrete action has a row per option."""
    if isinstance(actions, MultiDiscreteActions):
        ranges = (range(start, start + count) for start, count in zip(actions.start, actions.counts, strict=True))
        return DiscreteActions(tuple(f"[{index}] = {each}" for index, options in enumerate(ranges) for each in options))
    if isinstance(actions, DiscreteActions) and actions.meanings == tuple(map(str, range(actions.count))):
        return DiscreteActions(tuple(str(actions.start + index) for index in range(actions.count)))
    return actions


def draw_actions(canvas: Canvas, box: Box, moment: Moment, spec: Actions) -> None:
    """The main chart: a row for each action, or for each dimension of a continuous one."""
    actions = _as_rows(spec)
    if isinstance(spec, MultiDiscreteActions):
        moment = moment._replace(action=spec.offsets + moment.action)
    shown = {name: moment.diagnostics[name].astype(float) for name in charted(moment, actions)}
    if isinstance(actions, ContinuousActions):
        _draw_vector(canvas, box, moment.action, actions, shown.get("action_mean"), shown.get("action_std"))
    elif "return_probabilities" in shown:
        _draw_distributions(canvas, box, moment, actions, shown["return_probabilities"], shown["return_support"])
    else:
        name, values = next(iter(shown.items()), ("action", np.isin(range(actions.count), moment.action)))
        _draw_bars(canvas, box, moment, actions, name, values.astype(float))


def charted(moment: Moment, actions: Actions) -> list[str]:
    """The diagnostics that this chart shows. They are recognized by name, or by having one number per action."""
    shapes = {name: value.shape for name, value in moment.diagnostics.items()}
    if isinstance(actions, ContinuousActions):
        return [name for name in ("action_mean", "action_std") if shapes.get(name) == actions.shape]
    per_action = [name for name, shape in shapes.items() if shape == (actions.mask_size,)]
    support = shapes.get("return_support", ())
    if len(support) == 1 and shapes.get("return_probabilities") == (actions.mask_size, *support):
        return ["return_probabilities", "return_support", "q_values"][: 2 + ("q_values" in per_action)]
    return sorted(per_action, key=lambda name: name not in ("q_values", "action_probabilities"))[:1]


def _draw_bars(
    canvas: Canvas, box: Box, moment: Moment, actions: DiscreteActions, name: str, values: np.ndarray
) -> None:
    if name in ("action_probabilities", "action"):
        title, low, high = "Action probabilities" if name != "action" else "Action", 0.0, 1.0
    else:
        # Values of actions lie close together, so bars that started at zero would all look alike.
        low, high = float(values[moment.mask].min()), float(values[moment.mask].max())
        title = f"{'Q-values' if name == 'q_values' else name}, from the lowest to the highest"
        low -= 0.04 * (high - low)
    for index, row, colour in _action_rows(canvas, box, title, moment, actions, values):
        if moment.mask[index]:
            thickness = min(row.height, 22) / 2
            canvas.fill(
                Box(row.left, row.middle - thickness, row.x(values[index], low, high), row.middle + thickness), colour
            )


def _draw_distributions(
    canvas: Canvas, box: Box, moment: Moment, actions: DiscreteActions, probabilities: np.ndarray, support: np.ndarray
) -> None:
    probabilities = np.nan_to_num(probabilities)
    means, tallest = probabilities @ support, probabilities[moment.mask].max() or 1
    half_atom = (support[-1] - support[0]) / max(1, len(support) - 1) / 2
    low, high = support[0] - half_atom, support[-1] + half_atom
    title = "Return distributions, and their means: the Q-values"
    for index, row, colour in _action_rows(canvas, box, title, moment, actions, means):
        if moment.mask[index]:
            canvas.columns(row, 0.95 * probabilities[index] / tallest, colour, gaps=True)
            _mark(canvas, row, row.x(means[index], low, high), TEXT)
    for tick in np.linspace(support[0], support[-1], 5):
        x = row.x(tick, low, high)
        _mark(canvas, Box(0, row.bottom, 0, row.bottom + 4), x, _DIM)
        canvas.text(x, row.bottom + 13, f"{tick:.4g}", size=12, align=0.5)


def _draw_vector(
    canvas: Canvas,
    box: Box,
    action: np.ndarray,
    actions: ContinuousActions,
    mean: np.ndarray | None,
    std: np.ndarray | None,
) -> None:
    title = "Action within its bounds"
    if mean is not None:
        title += ", and the policy's mean ± standard deviation"
    action = np.clip(action, actions.low, actions.high)
    for index, row in enumerate(_rows(canvas, box, title, len(action), label_width=70)):
        reach = max(1.0, abs(action[index]))  # Stands in for an infinite bound.
        low, high = np.nan_to_num([actions.low[index], actions.high[index]], posinf=reach, neginf=-reach)
        _label(canvas, box, row, f"action {index}", number(action[index]), TEXT)
        if mean is not None:
            spread = 0 if std is None else std[index]
            left, right = row.x(mean[index] - spread, low, high), row.x(mean[index] + spread, low, high)
            canvas.fill(Box(left, row.middle - row.height / 4, right + 1, row.middle + row.height / 4), BLUE)
        _mark(canvas, row, row.x(action[index], low, high), CHOSEN, width=4)


def _action_rows(
    canvas: Canvas, box: Box, title: str, moment: Moment, actions: DiscreteActions, values: np.ndarray
) -> Iterator[tuple[int, Box, _Colour]]:
    """Labels and yields the rows. If not all actions fit, it shows the chosen one and the best legal ones."""
    chosen = np.ravel(moment.action).tolist()
    ranked = sorted(range(actions.count), key=lambda each: (each not in chosen, not moment.mask[each], -values[each]))
    label_width = min(140, 16 + 8.5 * max(map(len, actions.meanings)))
    rows = _rows(canvas, box, title, actions.count, label_width)
    for index, row in zip(sorted(ranked[: len(rows)]), rows, strict=True):
        is_chosen, is_legal = index in chosen, moment.mask[index]
        figure = number(values[index]) if is_legal else "illegal"
        _label(canvas, box, row, actions.meanings[index], figure, CHOSEN if is_chosen else TEXT if is_legal else _RULE)
        yield index, row, CHOSEN if is_chosen else BLUE


def _rows(canvas: Canvas, box: Box, title: str, wanted: int, label_width: float) -> list[Box]:
    room = box.height - _HEADING - _AXIS
    count = min(wanted, int(room / _MIN_ROW_HEIGHT))
    canvas.text(box.left, box.top + 6, f"{title} ({count} of {wanted})" if count < wanted else title, room=box.width)
    pitch = min(_MAX_ROW_HEIGHT, int(room / count))
    tops = [box.top + _HEADING + pitch * index for index in range(count)]
    rows = [Box(box.left + label_width, top, box.right - _NUMBERS, top + pitch - min(4, pitch // 7)) for top in tops]
    for row in rows:
        canvas.fill(row, PANEL)
    return rows


def _label(canvas: Canvas, box: Box, row: Box, name: str, figure: str, colour: _Colour) -> None:
    size = 14 if row.height > 20 else 12
    canvas.text(box.left, row.middle, name, colour, size, room=row.left - box.left - 6)
    canvas.text(box.right, row.middle, figure, colour, size, align=1)


def _mark(canvas: Canvas, row: Box, x: float, colour: _Colour, width: int = 1) -> None:
    left = round(x - width / 2)
    canvas.fill(Box(left, row.top, left + width, row.bottom), colour)
