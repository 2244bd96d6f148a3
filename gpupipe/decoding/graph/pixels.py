"""Converting stored pixels to the type and channels that `decode` asks for, in the graph."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from gpupipe.decoding.libraries.fallback import HIDDEN_INK, PLAIN_GROUND
from gpupipe.decoding.libraries.levels import HOW_TO_SCALE
from gpupipe.decoding.options import DecodeOptions
from gpupipe.transforms.color import luma

OUT_OF_RANGE = f"its values lie outside 0 to 1; {HOW_TO_SCALE}"


def convert(decode: DecodeOptions, pixels: tf.Tensor, are_bands: bool = False) -> tf.Tensor:
    """Scale so that white is the type's largest value. Alpha is kept only with 4 channels."""
    dtype, stored = tf.as_dtype(decode.dtype), pixels.shape[2]
    is_picture = decode.is_picture and not are_bands
    color = pixels[..., :-1] if stored in (2, 4) and is_picture else pixels
    own_white = pixels.dtype.max if pixels.dtype.is_integer else 1.0
    white = decode.max_value or own_white
    if decode.value_range:
        color = _within(color, np.array(decode.value_range, np.float64), dtype)
    else:
        color = _scale(color, min(white, 255) if pixels.dtype == tf.uint8 else white, dtype)
    if not is_picture or len(decode.value_range) > 1:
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


def with_ink_shown(pixels: tf.Tensor) -> tf.Tensor:
    """RGBA as RGB. A drawing in the very colour of its clear ground goes on white, or on black."""
    colour, alpha, white = pixels[..., :3], pixels[..., 3], float(pixels.dtype.max)
    is_ground = tf.equal(alpha, tf.reduce_min(alpha))

    def judged() -> tf.Tensor:
        values = tf.cast(colour, tf.float32)
        ground = tf.reshape(values, [-1, 3])[tf.argmax(tf.reshape(is_ground, [-1]))]
        is_alike = tf.cast(tf.reduce_max(tf.abs(values - ground), 2) <= white / 32, tf.float32)
        in_ground = tf.cast(is_ground, tf.float32)
        of_ground, of_rest = (
            tf.reduce_sum(is_alike * part) / tf.reduce_sum(part)
            for part in (in_ground, 1 - in_ground)
        )

        def on_paper() -> tf.Tensor:
            paper = tf.where(tf.reduce_mean(ground) < white / 2, white, 0.0)
            cover = tf.cast(alpha[..., None], tf.float32) / white
            return tf.cast(values * cover + paper * (1 - cover) + 0.5, pixels.dtype)

        is_hidden = (of_ground >= PLAIN_GROUND) & (of_rest >= HIDDEN_INK)
        return tf.cond(is_hidden, on_paper, lambda: colour)

    return tf.cond(tf.reduce_all(is_ground), lambda: colour, judged)


def _scale(pixels: tf.Tensor, white: float, dtype: tf.DType) -> tf.Tensor:
    if pixels.dtype == dtype and white == dtype.max:
        return pixels
    values = tf.clip_by_value(tf.cast(pixels, tf.float64), 0, white)
    return tf.cast(values * dtype.max / white + 0.5, dtype)


def _within(pixels: tf.Tensor, ranges: np.ndarray, dtype: tf.DType) -> tf.Tensor:
    """`levels.levels`, in the graph."""
    (low, high), values = ranges.T, tf.cast(pixels, tf.float64)
    exact = (tf.minimum(tf.maximum(values, low), high) - low) * dtype.max / (high - low)
    if pixels.dtype.is_floating:
        exact = tf.where(tf.math.is_nan(values), np.float64(0), exact)
    return tf.cast(exact + 0.5, dtype)


def range_problem(decode: DecodeOptions, pixels: tf.Tensor) -> tf.Tensor:
    """Floats outside 0 to 1 would be clipped, which nobody asked for."""
    if not pixels.dtype.is_floating or decode.max_value or decode.value_range:
        return tf.constant("")
    outside = (tf.reduce_min(pixels) < 0) | (tf.reduce_max(pixels) > 1)
    return tf.where(outside, OUT_OF_RANGE, "")
