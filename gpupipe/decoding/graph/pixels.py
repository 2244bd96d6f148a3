"""Converting stored pixels to the type and channels that `decode` asks for, in the graph."""

from __future__ import annotations

import tensorflow as tf

from gpupipe.decoding.options import DecodeOptions
from gpupipe.transforms.color import luma

OUT_OF_RANGE = "its values lie outside 0 to 1; say which is white with decode(max_value=...)"


def convert(decode: DecodeOptions, pixels: tf.Tensor) -> tf.Tensor:
    """Scale so that white is the type's largest value. Alpha is kept only with 4 channels."""
    dtype, stored = tf.as_dtype(decode.dtype), pixels.shape[2]
    color = pixels[..., :-1] if stored in (2, 4) and decode.is_picture else pixels
    own_white = pixels.dtype.max if pixels.dtype.is_integer else 1.0
    white = decode.max_value or own_white
    color = _scale(color, min(white, 255) if pixels.dtype == tf.uint8 else white, dtype)
    if not decode.is_picture:
        return color
    if decode.channels == 1 and color.shape[2] == 3:
        color = tf.cast(luma(tf.cast(color, tf.float32)) + 0.5, dtype)
    elif decode.channels > 1 and color.shape[2] == 1:
        color = tf.concat([color] * 3, 2)
    if decode.channels < 4:
        return color
    if stored in (2, 4):
        return tf.concat([color, _scale(pixels[..., -1:], own_white, dtype)], 2)
    return tf.concat([color, tf.zeros_like(color[..., :1]) + dtype.max], 2)


def _scale(pixels: tf.Tensor, white: float, dtype: tf.DType) -> tf.Tensor:
    if pixels.dtype == dtype and white == dtype.max:
        return pixels
    values = tf.clip_by_value(tf.cast(pixels, tf.float64), 0, white)
    return tf.cast(values * dtype.max / white + 0.5, dtype)


def range_problem(decode: DecodeOptions, pixels: tf.Tensor) -> tf.Tensor:
    """Floats outside 0 to 1 would be clipped, which nobody asked for."""
    if not pixels.dtype.is_floating or decode.max_value is not None:
        return tf.constant("")
    outside = (tf.reduce_min(pixels) < 0) | (tf.reduce_max(pixels) > 1)
    return tf.where(outside, OUT_OF_RANGE, "")
