"""Pairs of images: making one out of a single image, and the types that a `target` may have."""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from gpupipe.transforms.base import Transform


@dataclass(frozen=True)
class KeepTarget(Transform):
    """Copy the image, as it is at this point of the chain, to the batch's `target`.

    Later geometry and mixing move both. Later colour, noise and erasing change only the image, so
    `KeepTarget(), GaussianNoise()` makes pairs for a denoiser.

    Example:
        denoising = pipeline.augment(gp.FlipLeftRight(), gp.KeepTarget(), gp.GaussianNoise(0.1))
    """

    _is_fixed = True


def holds_classes(dtype: tf.DType) -> bool:
    """No pixels come in these types, and between class numbers there is nothing to interpolate."""
    return bool(dtype.is_bool or (dtype.is_integer and dtype.size > 2))


def in_type(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Blended floats, back in the type that they came in."""
    return tf.cast(tf.floor(values + 0.5) if dtype.is_integer else values, dtype)
