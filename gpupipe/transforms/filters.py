"""Sharpening, blur, noise and erasing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import Range, numbers_of, one_of, pair, span
from gpupipe.base.draws import Draws
from gpupipe.transforms.base import ColorTransform, fixed_or_pair, per_channel, per_sample
from gpupipe.transforms.color import Enhance, blend, clip
from gpupipe.transforms.fusion import computed_once


def smooth(image: tf.Tensor) -> tf.Tensor:
    """Pillow's `SMOOTH` filter, which leaves the outermost pixels alone."""
    height, width = image.shape[1:3]
    if min(height, width) < 3:
        return image
    rows = image[:, :-2] + image[:, 1:-1] + image[:, 2:]
    box = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]
    change = (box - 9 * image[:, 1:-1, 1:-1]) * (1 / 13)
    return image + tf.pad(change, [(0, 0), (1, 1), (1, 1), (0, 0)])


def in_rectangle(image: tf.Tensor, corner: tf.Tensor, extent: tf.Tensor) -> tf.Tensor:
    """bool `[batch, height, width, 1]`. `corner` and `extent` are `[batch, 2]`, with y first."""

    def along(axis: int, shape: list[int]) -> tf.Tensor:
        places = tf.reshape(tf.range(image.shape[1 + axis], dtype=tf.float32), shape)
        places -= per_sample(corner[:, axis])
        return (places >= 0) & (places < per_sample(extent[:, axis]))

    return along(0, [1, -1, 1, 1]) & along(1, [1, 1, -1, 1])


@dataclass(frozen=True)
class Sharpness(Enhance):
    """Scale the distance from a 3 × 3 smoothing by a factor, and clip.

    It is Pillow's `ImageEnhance.Sharpness`, within 1.5 levels.

    Args:
        amount: The factor is 1 + a draw from it: `x` for -x to x, or `(low, high)` from -1 up.
        p: The chance that a sample is changed.
        factor: In place of `amount`, the factors themselves, as `(low, high)`.

    Example:
        train = pipeline.augment(gp.Sharpness(factor=(0.5, 2)))
    """

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        return blend(smooth(image), image, self._factor(draws))


@dataclass(frozen=True)
class GaussianBlur(ColorTransform):
    """Blur, as SciPy's `gaussian_filter` does.

    The image is mirrored at its edges. The kernel reaches 3 times the largest sigma, so the cost
    grows with that.

    Args:
        sigma: The standard deviation in pixels: a number up to 16, or `(low, high)`.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.GaussianBlur((0.1, 1), p=0.5))
    """

    sigma: Range = (0.1, 2.0)
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("sigma", fixed_or_pair, 0, 16)

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        low, high = span("sigma", self.sigma)
        radius = math.ceil(3 * high)
        sigma = tf.maximum(draws.uniform(low, high), 1e-3)[:, None]
        bell = tf.exp(-0.5 * tf.square(np.arange(-radius, radius + 1, dtype=np.float32) / sigma))
        bell /= tf.reduce_sum(bell, axis=1, keepdims=True)
        weights = [per_sample(w, 3) for w in tf.unstack(computed_once(bell[:, radius:]), axis=1)]
        padded = _mirrored(image, radius)
        # With the channels folded into the rows, the innermost loop is long enough to vectorise.
        rows, columns, channels = padded.shape[1:]
        lines = tf.reshape(padded, [-1, rows, columns * channels])
        lines = _filter_along(_filter_along(lines, weights, 1, 1), weights, 2, channels)
        return tf.reshape(computed_once(lines), [-1, *image.shape[1:]])


def _mirrored(image: tf.Tensor, margin: int) -> tf.Tensor:
    """A margin that is wider than the image takes several reflections."""
    rows = columns = margin
    while rows or columns:
        down, across = min(rows, image.shape[1]), min(columns, image.shape[2])
        image = tf.pad(image, [(0, 0), (down, down), (across, across), (0, 0)], "SYMMETRIC")
        rows, columns = rows - down, columns - across
    return image


def _filter_along(lines: tf.Tensor, weights: list[tf.Tensor], axis: int, stride: int) -> tf.Tensor:
    """A symmetric filter with `weights` from its centre out. A convolution would round to TF32."""
    lines, margin = computed_once(lines), (len(weights) - 1) * stride

    def shifted(by: int) -> tf.Tensor:
        window = slice(margin + by * stride, lines.shape[axis] - margin + by * stride)
        return lines[(slice(None),) * axis + (window,)]

    result = shifted(0) * weights[0]
    for by, weight in enumerate(weights[1:], 1):
        result += (shifted(-by) + shifted(by)) * weight
    return result


@dataclass(frozen=True)
class GaussianNoise(ColorTransform):
    """Add normal noise to every value, and clip to 0 to 1.

    Args:
        sigma: Its standard deviation on the scale of 0 to 1: a number, or `(low, high)`.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.GaussianNoise(0.02))
    """

    sigma: Range = 0.05
    p: float = 1.0
    _pointwise = True
    _needs_unit_range = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("sigma", fixed_or_pair, 0, 1)

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        sigma = per_sample(draws.uniform(*span("sigma", self.sigma)))
        return clip(image + sigma * draws.normal(image.shape[1:].as_list()))


@dataclass(frozen=True)
class Erase(ColorTransform):
    """Paint over one rectangle. Masks, boxes and keypoints stay as they are.

    Args:
        scale: The rectangle's share of the image's area: a number up to 1, or `(low, high)`.
        ratio: Its width over its height, as `(low, high)`, drawn on a log scale. A rectangle that
            would stick out keeps its area and changes its shape.
        value: One number, one for each channel, or `"noise"` for standard normal values. It is on
            the image's scale at that point, so after `Normalize` 0 is the mean colour.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.Normalize(), gp.Erase(value="noise", p=0.25))
    """

    scale: Range = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: float | Sequence[float] | str = 0.0
    p: float = 1.0
    _pointwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("scale", fixed_or_pair, 1e-6, 1)
        self._tidy("ratio", pair, 1e-3, 1e3)
        if isinstance(self.value, str):
            one_of("Erase's value, if it is no number,", self.value, ["noise"])
        else:
            self._tidy("value", numbers_of)

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        height, width = frame = np.array(image.shape[1:3], np.float32)
        area = draws.uniform(*span("scale", self.scale)) * (height * width)
        ratio = tf.exp(draws.uniform(math.log(self.ratio[0]), math.log(self.ratio[1])))
        wide = tf.minimum(tf.maximum(tf.sqrt(area * ratio), area / height), width)
        extent = tf.maximum(tf.floor(tf.stack([area / wide, wide], axis=1) + 0.5), 1.0)
        corner = tf.floor(draws.uniform(shape=[2]) * (frame - extent + 1))
        if isinstance(self.value, str):
            paint = draws.normal(image.shape[1:].as_list())
        else:
            paint = per_channel("Erase's value", numbers_of("value", self.value), image)
        return tf.where(in_rectangle(image, corner, extent), paint, image)
