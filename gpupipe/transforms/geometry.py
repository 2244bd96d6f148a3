"""Flips, turns, zooms, shifts and shears, all about the image's centre."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import Range, Size, span
from gpupipe.base.draws import Draws
from gpupipe.transforms.base import GeometricTransform, Rows
from gpupipe.transforms.factors import ByFactor


def about_centre(linear: Rows, height: int, width: int) -> Rows:
    """The 2 × 2 map `linear`, with the centre of the image held still."""
    (a, b), (c, d) = linear
    x, y = width / 2, height / 2
    return [[a, b, x - a * x - b * y], [c, d, y - c * x - d * y]]


def draw(draws: Draws, limits: Range) -> tf.Tensor:
    """A float64 draw: in float32, a fixed quarter turn would miss the pixel grid."""
    low, high = span("a range", limits)
    return low + tf.cast(draws.uniform(), tf.float64) * (high - low)


@dataclass(frozen=True)
class FlipLeftRight(GeometricTransform):
    """Mirror left and right.

    Args:
        p: The chance that a sample is mirrored.

    Example:
        train = pipeline.augment(gp.FlipLeftRight())
    """

    p: float = 0.5
    _exact = True

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        return [[-1, 0, width], [0, 1, 0]]

    def _shows_fill(self, size: Size) -> bool:
        return False


@dataclass(frozen=True)
class FlipUpDown(GeometricTransform):
    """Mirror top and bottom.

    Args:
        p: The chance that a sample is mirrored.

    Example:
        train = pipeline.augment(gp.FlipUpDown())
    """

    p: float = 0.5
    _exact = True

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        return [[1, 0, 0], [0, -1, height]]

    def _shows_fill(self, size: Size) -> bool:
        return False


@dataclass(frozen=True)
class Rotate(GeometricTransform):
    """Turn counter-clockwise about the centre.

    Args:
        degrees: `x` for -x to x, or `(low, high)`.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.Rotate(15), fill="reflect")
    """

    degrees: Range
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("degrees", span)

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        low, high = map(math.radians, span("degrees", self.degrees))
        turn = tf.cast(draws.uniform(shape=[1]), tf.float64) * (high - low)
        # A sine is the cosine of a quarter turn less, so one op gives both.
        cos, sin = tf.unstack(tf.cos(turn + np.array([low, low - math.pi / 2])), axis=1)
        return about_centre([[cos, sin], [-sin, cos]], height, width)


@dataclass(frozen=True)
class Rotate90(GeometricTransform):
    """Turn by 0, 1, 2 or 3 quarters, each as likely, with no interpolation.

    The frame keeps its size, so an image that is not square loses its ends in an odd turn.

    Args:
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.Rotate90(), gp.FlipLeftRight())  # all eight symmetries
    """

    p: float = 1.0
    _exact = True

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        quarters = tf.cast(draws.integers(4), tf.float64)
        cos, sin = tf.abs(quarters - 2) - 1, 1 - tf.abs(quarters - 1)
        rows = about_centre([[cos, sin], [-sin, cos]], height, width)
        # Where the sides differ by an odd number, the centre falls between pixels.
        return [[a, b, tf.floor(shift)] for a, b, shift in rows]

    def _shows_fill(self, size: Size) -> bool:
        return size[0] != size[1]


@dataclass(frozen=True)
class Zoom(ByFactor, GeometricTransform):
    """Magnify by a factor: `Zoom(0.2)` is 0.8 to 1.2 times the size.

    Args:
        amount: The factor is 1 + a draw from it: `x` for -x to x, or `(low, high)` above -1.
        p: The chance that a sample is changed.
        factor: In place of `amount`, the factors themselves, as `(low, high)`.

    Example:
        train = pipeline.augment(gp.Zoom(factor=(0.8, 1.25)))
    """

    amount: Range | None = None
    p: float = 1.0
    factor: tuple[float, float] | None = field(default=None, kw_only=True)
    _least_factor = 0.01

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        factor = 1 + draw(draws, self._amounts)
        return [[factor, 0, (1 - factor) * (width / 2)], [0, factor, (1 - factor) * (height / 2)]]


@dataclass(frozen=True)
class Translate(GeometricTransform):
    """Shift right and down, with a draw for each direction.

    Args:
        x: The shift as a share of the width: `v` for -v to v, or `(low, high)`, from -1 to 1.
        y: The same for the height. By default it has the range of `x`.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.Translate(0.1))
    """

    x: Range
    y: Range | None = None
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.y is None:
            object.__setattr__(self, "y", self.x)
        for name in "xy":
            self._tidy(name, lambda it, v: span(f"{it}, a fraction of the size,", v, -1, 1))

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        assert self.y is not None
        return [[1, 0, draw(draws, self.x) * width], [0, 1, draw(draws, self.y) * height]]


@dataclass(frozen=True)
class Shear(GeometricTransform):
    """Tilt vertical lines counter-clockwise, and then horizontal ones.

    Args:
        x: The tilt of vertical lines in degrees: `v` for -v to v, or `(low, high)`, from -89 to 89.
        y: The same for horizontal lines.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.Shear(10))
    """

    x: Range
    y: Range = 0.0
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("x", span, -89, 89)
        self._tidy("y", span, -89, 89)

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        angles = [draw(draws, limits) * (math.pi / 180) for limits in (self.x, self.y)]
        across, up = (tf.sin(angle) / tf.cos(angle) for angle in angles)
        return about_centre([[1, across], [-up, 1 - up * across]], height, width)
