"""Curves from each value of a channel to a new one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import Range, span, whole_number
from gpupipe.base.draws import Draws
from gpupipe.transforms.base import ColorTransform, PlainColorTransform, fixed_or_pair, per_sample
from gpupipe.transforms.color import Enhance, clip
from gpupipe.transforms.fusion import computed_once
from gpupipe.transforms.histograms import histograms, index_type

# Float error must not decide a tie, or the engines would pick different levels.
_TIE = 2**-9


def _level(image: tf.Tensor) -> tf.Tensor:
    """The nearest 8-bit value, as a float."""
    return tf.floor(clip(image) * 255 + (0.5 + _TIE))


def solarize(image: tf.Tensor, threshold: tf.Tensor) -> tf.Tensor:
    return tf.where(image < threshold - _TIE / 255, image, 1 - image)


def posterize(image: tf.Tensor, bits: tf.Tensor) -> tf.Tensor:
    """`bits` is int64."""
    step = computed_once(tf.cast(tf.bitwise.left_shift(np.int64(1), 8 - bits), tf.float32))
    return tf.floor((_level(image) + 0.5) * (1 / step)) * step * (1 / 255)


def auto_contrast(image: tf.Tensor) -> tf.Tensor:
    low, high = (
        extreme(extreme(image, axis=1, keepdims=True), axis=2, keepdims=True)
        for extreme in (tf.reduce_min, tf.reduce_max)
    )
    # A flat channel stays as it is, also where a warp has left rounding error in it.
    flat = high - low < 2**-17
    return clip((image - tf.where(flat, 0.0, low)) * (1 / tf.where(flat, 1.0, high - low)))


def equalize(image: tf.Tensor) -> tf.Tensor:
    dtype, channels = index_type(), image.shape[-1]
    tables = tf.shape(image, out_type=dtype)[0] * channels
    starts = tf.reshape(tf.range(tables) * 256, [-1, 1, 1, channels])
    counts = histograms(_level(image), [1, 2])
    curves = _flattening_curve(tf.cast(tf.reshape(counts, [-1, 256]), tf.int64))
    curves = computed_once(tf.reshape(curves, [-1]))
    # Pixels between two 8-bit levels stay between them, so deeper images keep their depth.
    place = clip(image) * 255
    below = tf.minimum(tf.floor(place), 254.0)
    index = starts + tf.cast(below, dtype)
    low, high = tf.gather(curves[:-1], index), tf.gather(curves[1:], index)
    return clip(low + (high - low) * (place - below))


def _flattening_curve(counts: tf.Tensor) -> tf.Tensor:
    """For each histogram of 256 counts, where each level goes. The rounding is Pillow's."""
    darker = tf.cumsum(counts, axis=1, exclusive=True)
    below_brightest = tf.reduce_max(darker * tf.minimum(counts, 1), axis=1, keepdims=True)
    step = below_brightest // 255
    levels = tf.minimum((darker + step // 2) // tf.maximum(step, 1), 255)
    return tf.cast(tf.where(step > 0, levels, np.arange(256, dtype=np.int64)), tf.float32) / 255


@dataclass(frozen=True)
class Gamma(Enhance):
    """Raise each value to a power. Powers above 1 darken.

    Args:
        amount: The power is 1 + a draw from it: `x` for -x to x, or `(low, high)` above -1.
        p: The chance that a sample is changed.
        factor: In place of `amount`, the powers themselves, as `(low, high)`.

    Example:
        train = pipeline.augment(gp.Gamma(factor=(0.7, 1.5)))
    """

    _least_factor = 0.01
    _pointwise = True

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        return tf.exp(tf.math.log(clip(image)) * self._factor(draws))


@dataclass(frozen=True)
class Solarize(ColorTransform):
    """Invert the bright values.

    Args:
        threshold: Values at or above it are inverted: a number from 0 to 1, or `(low, high)`.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.Solarize(p=0.2))
    """

    threshold: Range = 0.5
    p: float = 1.0
    _pointwise = True
    _needs_unit_range = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("threshold", fixed_or_pair, 0, 1)

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        return solarize(image, per_sample(draws.uniform(*span("threshold", self.threshold))))


@dataclass(frozen=True)
class Posterize(ColorTransform):
    """Keep only the top bits of each 8-bit value.

    Args:
        bits: How many, from 1 to 8: a number, or `(low, high)` with both ends included.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.Posterize((3, 6)))
    """

    bits: int | tuple[int, int] = 4
    p: float = 1.0
    _pointwise = True
    _needs_unit_range = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("bits", _bit_range)

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        low, high = _bit_range("bits", self.bits)
        return posterize(image, per_sample(low + draws.integers(high - low + 1)))


def _bit_range(name: str, bits: int | tuple[int, int]) -> tuple[int, int]:
    fixed_or_pair(name, bits, 1, 8)
    low, high = np.broadcast_to(bits, 2).tolist()
    return whole_number(name, low), whole_number(name, high)


@dataclass(frozen=True)
class Equalize(PlainColorTransform):
    """Flatten each channel's histogram of 256 levels, as Pillow does.

    Deeper pixels are interpolated between the levels.

    Args:
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.Equalize(p=0.5))
    """

    p: float = 1.0
    _needs_unit_range = True

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        return equalize(image)


@dataclass(frozen=True)
class AutoContrast(PlainColorTransform):
    """Stretch each channel so that its darkest value is 0 and its brightest 1.

    Args:
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.AutoContrast(p=0.5))
    """

    p: float = 1.0
    _needs_unit_range = True

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        return auto_contrast(image)
