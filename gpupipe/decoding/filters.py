"""Resizing with Pillow's filters, and torchvision's way of cutting the middle after a resize."""

from __future__ import annotations

import tensorflow as tf

from gpupipe.decoding.options import DecodeOptions
from gpupipe.transforms.keep_target import in_type

_KERNELS = {"bilinear": "triangle", "bicubic": "keyscubic"}


def middle(decode: DecodeOptions, frame: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The corner and extent, in an upright `frame`, of what is left by `shorter` and the crop.

    They are fractions of a pixel, since the crop is in whole pixels only after the resize.
    """
    sides = tf.cast(frame, tf.int64)
    resized = tf.cast(decode.shorter * sides // tf.reduce_min(sides), tf.float32)
    start = tf.round((resized - decode.size) / 2)  # halves go to the even number, as in Python
    return start * frame / resized, decode.size * frame / resized


def resample(
    decode: DecodeOptions, pixels: tf.Tensor, corner: tf.Tensor, extent: tf.Tensor, size: tf.Tensor
) -> tf.Tensor:
    """A window of `pixels` at `size`. The filter also reads what lies just outside the window."""
    scale = tf.cast(size, tf.float32) / extent

    def sampled(antialias: bool) -> tf.Tensor:
        return tf.raw_ops.ScaleAndTranslate(
            images=pixels[None],
            size=size,
            scale=scale,
            translation=-corner * scale,
            kernel_type=_KERNELS[decode.interpolation],
            antialias=antialias,
        )[0]

    if decode.antialias:
        values = sampled(True)
    else:  # beyond a factor of 2, plain sampling would leave pixels unread
        values = tf.cond(tf.reduce_any(scale < 0.5), lambda: sampled(True), lambda: sampled(False))
    if pixels.dtype.is_integer:  # bicubic overshoots at an edge
        values = tf.clip_by_value(values, pixels.dtype.min, pixels.dtype.max)
    return in_type(values, pixels.dtype)
