"""Geometry under which parallel lines don't stay parallel."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from gpupipe.base.arguments import Size, number
from gpupipe.base.draws import Draws
from gpupipe.transforms.base import FieldTransform, GeometricTransform, Rows
from gpupipe.transforms.fusion import computed_once


@dataclass(frozen=True)
class Perspective(GeometricTransform):
    """Pull each corner inwards, as if the image were seen at a slant.

    Args:
        amount: The most that a corner moves, as a share of half the width and of half the height.
            It is from 0 to 0.6, since beyond that the corners could cross.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.Perspective(0.3, p=0.5))
    """

    amount: float = 0.5
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("amount", number, 0, 0.6)

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        pulls = tf.cast(draws.uniform(0, self.amount / 2, shape=[8]), tf.float64)
        pull = tf.unstack(pulls, axis=1)
        # Where the unit square's corners go, clockwise from the top left.
        x0, x1, x2, x3 = pull[0], 1 - pull[1], 1 - pull[2], pull[3]
        y0, y1, y2, y3 = pull[4], pull[5], 1 - pull[6], 1 - pull[7]
        skew_x, skew_y = x0 - x1 + x2 - x3, y0 - y1 + y2 - y3
        area = (x1 - x2) * (y3 - y2) - (x3 - x2) * (y1 - y2)
        g = (skew_x * (y3 - y2) - skew_y * (x3 - x2)) / area
        h = (skew_y * (x1 - x2) - skew_x * (y1 - y2)) / area
        return [
            [x1 * (1 + g) - x0, (x3 * (1 + h) - x0) * (width / height), x0 * width],
            [(y1 * (1 + g) - y0) * (height / width), y3 * (1 + h) - y0, y0 * height],
            [g / width, h / height, 1],
        ]


@dataclass(frozen=True)
class Elastic(FieldTransform):
    """Bend the image smoothly, by shifting the points of a square grid at random.

    Args:
        amount: The largest shift along each axis, as a fraction of the shorter side.
        spacing: The distance between the grid's points, as a fraction of the shorter side. It is at
            least 4 times `amount`, so that the image never folds over itself.
        p: The chance that a sample is bent.

    Example:
        train = pipeline.augment(gp.Elastic(0.03))
    """

    amount: float = 0.04
    spacing: float = 0.25
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("amount", lambda it, v: number(f"{it}, a fraction of the size,", v, 0, 0.25))
        self._tidy("spacing", number, 0.01, 1)
        if self.spacing < 4 * self.amount:
            raise ValueError(
                f"Elastic's amount of {self.amount} would fold the image over itself. "
                f"Give spacing={4 * self.amount:g} or more, or amount={self.spacing / 4:g} or less."
            )

    def _field(
        self, draws: Draws, size: Size
    ) -> Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
        cell, reach = self.spacing * min(size), self.amount * min(size)
        rows, columns = (math.ceil(side / cell) + 2 for side in size)
        # A grid in the same place for all would leave some lines always bent the least.
        offsets = tf.unstack(computed_once(draws.uniform(shape=[1, 1, 2])), axis=-1)
        shifts = [computed_once(draws.uniform(-reach, reach, [rows * columns])) for _ in "xy"]
        samples = tf.range(tf.shape(shifts[0], out_type=tf.int64)[0])
        starts = tf.reshape(samples * (rows * columns), [-1, 1, 1])

        def field(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            column, across = _cell_and_weight(x * (1 / cell) + offsets[0], columns)
            row, down = _cell_and_weight(y * (1 / cell) + offsets[1], rows)
            index = starts + tf.cast(row * columns + column, tf.int64)

            def between(grid: tf.Tensor) -> tf.Tensor:
                flat = tf.reshape(grid, [-1])
                a, b, c, d = (tf.gather(flat, index + n) for n in (0, 1, columns, columns + 1))
                top, bottom = a + (b - a) * across, c + (d - c) * across
                return computed_once(top + (bottom - top) * down)

            return between(shifts[0]), between(shifts[1])

        return field


def _cell_and_weight(place: tf.Tensor, points: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The grid point before `place`, and the next one's weight, eased so that no crease shows."""
    place = tf.minimum(tf.maximum(place, 0.0), points - 1.0)
    first = tf.minimum(tf.floor(place), points - 2.0)
    part = place - first
    return first, part * part * (3 - 2 * part)
