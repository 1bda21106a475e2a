"""A small anti-aliased canvas, and the palette, for `render`."""

from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

Point = tuple[float, float]
Color = tuple[int, int, int]

PAPER = (248, 249, 251)
MIST = (218, 224, 232)
INK = (45, 55, 72)
BLUE = (49, 120, 198)
ORANGE = (237, 137, 54)
GREEN = (56, 161, 105)
RED = (229, 62, 62)
GOLD = (236, 201, 75)

_OVERSAMPLING = 2


class Canvas:
    """An image of `size` pixels that shows `span` world units across, around `centre`, with y pointing up."""

    def __init__(self, size: tuple[int, int], span: float, centre: Point = (0.0, 0.0)) -> None:
        self._image = Image.new("RGB", (size[0] * _OVERSAMPLING, size[1] * _OVERSAMPLING), PAPER)
        self._draw = ImageDraw.Draw(self._image)
        self._scale = self._image.width / span
        self._centre = centre

    def line(self, start: Point, end: Point, width: float, color: Color) -> None:
        """A line with round ends."""
        self._draw.line([self._pixel(start), self._pixel(end)], color, max(1, round(width * self._scale)))
        self.disc(start, width / 2, color)
        self.disc(end, width / 2, color)

    def disc(self, centre: Point, radius: float, color: Color) -> None:
        """A filled circle."""
        x, y = self._pixel(centre)
        reach = max(radius * self._scale - 0.5, 0)
        self._draw.ellipse([x - reach, y - reach, x + reach, y + reach], color)

    def box(self, centre: Point, width: float, height: float, color: Color, *, rounding: float = 0.0) -> None:
        """A filled rectangle, whose corners have the radius `rounding`."""
        x, y = self._pixel(centre)
        across = width * self._scale / 2
        up = height * self._scale / 2
        corners = [round(edge) for edge in (x - across, y - up, x + across, y + up)]
        self._draw.rounded_rectangle(corners, int(rounding * self._scale), color)

    def polygon(self, points: Iterable[Point], color: Color) -> None:
        """A filled polygon."""
        self._draw.polygon([self._pixel(point) for point in points], color)

    def pixels(self) -> np.ndarray:
        """The picture as RGB uint8."""
        return np.array(self._image.reduce(_OVERSAMPLING))

    def _pixel(self, point: Point) -> Point:
        return (
            self._image.width / 2 + (point[0] - self._centre[0]) * self._scale,
            self._image.height / 2 - (point[1] - self._centre[1]) * self._scale,
        )
