"""Changes of brightness and colour."""

from __future__ import annotations

import abc
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import Range, one_of, span
from gpupipe.base.draws import Draws
from gpupipe.transforms.base import ColorTransform, PlainColorTransform, per_sample
from gpupipe.transforms.factors import ByFactor

LUMA = (0.299, 0.587, 0.114)


def luma(image: tf.Tensor) -> tf.Tensor:
    """The grey value, `[..., 1]`. A matrix product would round to TF32 on newer cards."""
    if image.shape[-1] != 3:
        return tf.reduce_mean(image, axis=-1, keepdims=True)
    red, green, blue = tf.split(image, 3, axis=-1)
    return red * LUMA[0] + green * LUMA[1] + blue * LUMA[2]


def channel_means(image: tf.Tensor) -> tf.Tensor:
    rows = tf.reduce_mean(image, axis=1, keepdims=True)  # one axis at a time keeps precision
    return tf.reduce_mean(rows, axis=2, keepdims=True)


def mean_grey(image: tf.Tensor) -> tf.Tensor:
    return luma(channel_means(image))


def clip(image: tf.Tensor) -> tf.Tensor:
    return tf.minimum(tf.maximum(image, 0.0), 1.0)


def blend(start: tf.Tensor, image: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """`start` at a factor of 0, `image` at 1, and on in that direction above 1."""
    return clip(start + (image - start) * factor)


def is_grey(name: str, image: tf.Tensor) -> bool:
    """Refuse channels that are neither grey nor RGB, whose colour means nothing to us."""
    if image.shape[-1] not in (1, 3):
        raise ValueError(
            f"{name} needs grey or RGB images, but these have {image.shape[-1]} channels. "
            "Use decode(channels=3), or leave it out."
        )
    return bool(image.shape[-1] == 1)


@dataclass(frozen=True)
class Enhance(ByFactor, ColorTransform, abc.ABC):
    """A change by a factor that is drawn for each sample."""

    amount: Range | None = None
    p: float = 1.0
    factor: tuple[float, float] | None = field(default=None, kw_only=True)
    _needs_unit_range = True

    def _factor(self, draws: Draws) -> tf.Tensor:
        low, high = self._amounts
        return per_sample(draws.uniform(1 + low, 1 + high))


@dataclass(frozen=True)
class Brightness(Enhance):
    """Multiply by a factor, or add a shift, and clip to 0 to 1.

    With a factor it is Pillow's `ImageEnhance.Brightness`, within 1.5 levels.

    Args:
        amount: The factor is 1 + a draw from it: `x` for -x to x, or `(low, high)` from -1 up.
        p: The chance that a sample is changed.
        factor: In place of `amount`, the factors themselves, as `(low, high)`.
        shift: In place of either, what to add, as `tf.image.random_brightness` does: `x` for -x to
            x, or `(low, high)`, where white is 1.

    Example:
        train = pipeline.augment(gp.Brightness(factor=(0.8, 1.2)))  # or gp.Brightness(0.2)
    """

    shift: Range | None = field(default=None, kw_only=True)
    _ways = ("amount", "factor", "shift")
    _pointwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shift is not None:
            self._tidy("shift", lambda it, v: span(f"{it}, where white is 1,", v, -1, 1))

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        if self.shift is None:
            return clip(image * self._factor(draws))
        return clip(image + per_sample(draws.uniform(*span("shift", self.shift))))


@dataclass(frozen=True)
class _WithTwoFormulas(Enhance, abc.ABC):
    like: Literal["tensorflow"] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(f"{self._name}'s like", self.like, (None, "tensorflow"))


@dataclass(frozen=True)
class Contrast(_WithTwoFormulas):
    """Scale the distance from the image's mean grey by a factor, and clip.

    It is Pillow's `ImageEnhance.Contrast`, within 1.5 levels.

    Args:
        amount: The factor is 1 + a draw from it: `x` for -x to x, or `(low, high)` from -1 up.
        p: The chance that a sample is changed.
        factor: In place of `amount`, the factors themselves, as `(low, high)`.
        like: `"tensorflow"` takes each channel's own mean, as `tf.image.adjust_contrast` does.

    Example:
        train = pipeline.augment(gp.Contrast(factor=(0.2, 1.8), like="tensorflow"))
    """

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        mean = channel_means(image) if self.like else mean_grey(image)
        return blend(mean, image, self._factor(draws))


@dataclass(frozen=True)
class Saturation(_WithTwoFormulas):
    """Scale each pixel's distance from its own grey by a factor, and clip. Grey images stay.

    It is Pillow's `ImageEnhance.Color`, within 1.5 levels.

    Args:
        amount: The factor is 1 + a draw from it: `x` for -x to x, or `(low, high)` from -1 up.
        p: The chance that a sample is changed.
        factor: In place of `amount`, the factors themselves, as `(low, high)`.
        like: `"tensorflow"` scales the S of HSV, as `tf.image.adjust_saturation` does.

    Example:
        train = pipeline.augment(gp.Saturation(0.4))
    """

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        if is_grey("Saturation", image):
            return image
        if not self.like:
            return blend(luma(image), image, self._factor(draws))
        # HSV keeps the brightest channel, and its S ends where the darkest one reaches 0.
        red, green, blue = tf.split(image, 3, axis=-1)
        top = tf.maximum(tf.maximum(red, green), blue)
        chroma = tf.maximum(top - tf.minimum(tf.minimum(red, green), blue), 1e-12)
        return blend(top, image, tf.minimum(self._factor(draws), top / chroma))


@dataclass(frozen=True)
class Hue(ColorTransform):
    """Turn the hue of HSV, as `tf.image.adjust_hue` does. Grey images don't change.

    Args:
        amount: In whole turns, so that 1/3 takes red to green: `x` for -x to x, or `(low, high)`,
            from -0.5 to 0.5.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.Hue(0.05))
    """

    amount: Range
    p: float = 1.0
    _needs_unit_range = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("amount", lambda it, v: span(f"{it}, a fraction of a turn,", v, -0.5, 0.5))

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        if is_grey("Hue", image):
            return image
        red, green, blue = tf.split(image, 3, axis=-1)
        top = tf.maximum(tf.maximum(red, green), blue)
        chroma = top - tf.minimum(tf.minimum(red, green), blue)
        # Hues are in sixths of a turn, with red at 0, green at 2 and blue at 4.
        others = tf.where(green >= blue, blue - red + 2 * chroma, red - green + 4 * chroma)
        # Not `red == top`: XLA may compute a value twice, and round it differently each time.
        reddish = red >= tf.maximum(green, blue)
        hue = tf.where(reddish, green - blue, others) / tf.maximum(chroma, 1e-12)
        hue += 6 * per_sample(draws.uniform(*span("amount", self.amount)))
        away = hue - [0.0, 2.0, 4.0]
        away = tf.abs(away - 6 * tf.floor(away * (1 / 6) + 0.5))
        return top - chroma * clip(away - 1)


@dataclass(frozen=True)
class Grayscale(PlainColorTransform):
    """Set every channel to the pixel's grey value (ITU-R 601 luma). The shape stays.

    Args:
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.Grayscale(p=0.2))
    """

    p: float = 1.0
    _needs_unit_range = True

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        return image if is_grey("Grayscale", image) else clip(luma(image)) * np.ones(3, np.float32)
