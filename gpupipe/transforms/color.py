"""Changes of brightness and colour."""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from gpupipe.arguments import Range, span
from gpupipe.draws import Draws
from gpupipe.transforms.base import ColorTransform, per_sample

LUMA = (0.299, 0.587, 0.114)


def luma(image: tf.Tensor) -> tf.Tensor:
    """The grey value, `[..., 1]`. A matrix product would round to TF32 on newer cards."""
    if image.shape[-1] != 3:
        return tf.reduce_mean(image, axis=-1, keepdims=True)
    return tf.reduce_sum(image * LUMA, axis=-1, keepdims=True)


def clip(image: tf.Tensor) -> tf.Tensor:
    return tf.minimum(tf.maximum(image, 0.0), 1.0)


@dataclass(frozen=True)
class _Enhance(ColorTransform):
    amount: Range
    p: float = 1.0
    _needs_unit_range = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("amount", span, -1)

    def _factor(self, draws: Draws) -> tf.Tensor:
        low, high = span("amount", self.amount)
        return per_sample(draws.uniform(1 + low, 1 + high))


@dataclass(frozen=True)
class Brightness(_Enhance):
    """Multiply by 1 + a draw from `amount`, and clip to 0 to 1.

    `amount` is `x` for -x to x, or `(low, high)`, from -1 (black) up.
    """

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        return clip(image * self._factor(draws))


@dataclass(frozen=True)
class Contrast(_Enhance):
    """Scale the distance from the image's mean grey by 1 + a draw from `amount`, and clip.

    `amount` is `x` for -x to x, or `(low, high)`, from -1 (flat grey) up.
    """

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        rows = tf.reduce_mean(image, axis=1, keepdims=True)  # one axis at a time keeps precision
        mean = luma(tf.reduce_mean(rows, axis=2, keepdims=True))
        return clip(mean + (image - mean) * self._factor(draws))
