"""A picture to draw on, with the video's colours and font."""

import functools
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

BACKGROUND = (17, 20, 28)
PANEL = (29, 34, 46)
RULE = (62, 70, 88)
DIM = (148, 157, 175)
TEXT = (234, 237, 243)
BLUE = (88, 152, 230)
SHADE = (43, 67, 102)
CHOSEN = (255, 184, 61)

Colour = tuple[int, int, int]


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
    def __init__(self, size: tuple[int, int]) -> None:
        self.image = Image.new("RGB", size, BACKGROUND)

    def fill(self, box: Box, colour: Colour) -> None:
        left, top, right, bottom = map(round, box)
        if right > left and bottom > top:
            self.image.paste(colour, (left, top, right, bottom))

    def columns(self, box: Box, heights: np.ndarray, colour: Colour, *, gaps: bool = False) -> None:
        """Draws columns side by side across the box. `heights` are fractions of the box's height."""
        left, top, right, bottom = map(round, box)
        column_at = np.arange(right - left + 1) * len(heights) // (right - left)
        pixels = np.nan_to_num(heights)[column_at[:-1]] * (bottom - top)
        if gaps and box.width > 4 * len(heights):
            pixels[np.diff(column_at) > 0] = 0
        coverage = np.clip(pixels - np.arange(bottom - top)[::-1, None], 0, 1)
        self.image.paste(colour, (left, top), Image.fromarray((255 * coverage).astype(np.uint8)))

    def text(
        self, x: float, y: float, text: str, colour: Colour = DIM, size: int = 13, align: float = 0, room: float = 1e9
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
