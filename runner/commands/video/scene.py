"""The game's half of a frame: its screen or, where it has none, what the agent observes."""

import math
import re

import numpy as np
from PIL import Image

from runner.commands.video.canvas import BLUE, CHOSEN, PANEL, TEXT, Box, Canvas, number
from runner.interface.specs import ArraySpec
from runner.system import nest
from runner.training.evaluation import Moment

_TERMINAL_CODES = re.compile(r"\x1b\[[\d;]*m")
_MAX_LISTED = 16


def scene_of(moment: Moment, spec: nest.Nest) -> Image.Image | str:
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
        return heat_map(values, columns=math.ceil(math.sqrt(len(values))))
    return "\n".join(
        f"{name}{f'[{index}]' if np.size(leaf) > 1 else ''}  {number(value) if leaf.dtype.kind == 'f' else value}"
        for name, leaf in leaves.items()
        for index, value in enumerate(np.ravel(leaf))
    )


def heat_map(values: np.ndarray, columns: int) -> Image.Image:
    """A pixel for each value: blue if positive and orange if negative, the brighter the larger."""
    values = np.nan_to_num(values.ravel().astype(float), posinf=0, neginf=0)
    values = np.pad(values, (0, -len(values) % columns)).reshape(-1, columns, 1)
    strength = np.abs(values) / (np.abs(values).max() or 1)
    return Image.fromarray((strength * np.where(values > 0, BLUE, CHOSEN) + (1 - strength) * PANEL).astype(np.uint8))


def draw_scene(canvas: Canvas, box: Box, scene: Image.Image | str) -> None:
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
