"""Reading pixels at given places by gathers, which XLA fuses with what follows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

# Float error must not decide a tie, or the engines would pick different pixels.
_TIE_BIAS = 0.5 + 2**-9


def bilinear(
    image: tf.Tensor, x: tf.Tensor, y: tf.Tensor, fill: str, value: Sequence[float], fused: bool
) -> tf.Tensor:
    """float32 pixels from between the four around each `x, y`, in the image's own units."""
    height, width = image.shape[1:3]
    left, west, east = _neighbours(_bring_inside(x, width, fill), width)
    top, north, south = _neighbours(_bring_inside(y, height, fill), height)
    index = _flat_index(image, left, top, fused)
    pixels = _flat_pixels(image if fused else tf.cast(image, tf.float32))
    right, down = min(width - 1, 1), width * min(height - 1, 1)

    def tap(offset: int) -> tf.Tensor:
        if not fused:
            return tf.gather(pixels, index + offset)
        # Shifting the pixels, not the index, lets all four share one bounds check.
        shifted = pixels[offset : offset - right - down or None]
        return tf.cast(tf.gather(shifted, index), tf.float32)

    result = (tap(0) * west + tap(right) * east) * north
    result += (tap(down) * west + tap(down + right) * east) * south
    if fill == "constant" and any(value):
        result += (1 - (west + east) * (north + south)) * np.array(value, np.float32)
    return result


def nearest(
    image: tf.Tensor, x: tf.Tensor, y: tf.Tensor, fill: str, value: Sequence[float], fused: bool
) -> tf.Tensor:
    """The pixel under each `x, y`, in the image's own type."""
    height, width = image.shape[1:3]
    x, y = (tf.floor(_bring_inside(v, n, fill) + _TIE_BIAS) for v, n in ((x, width), (y, height)))
    column, row = _clamp(x, width - 1), _clamp(y, height - 1)
    # Unfused, a GPU gathers no narrow integers and keeps int32 in host memory.
    wide = image.dtype if fused or image.dtype.is_floating else tf.int64
    pixels = tf.gather(_flat_pixels(tf.cast(image, wide)), _flat_index(image, column, row, fused))
    if fill == "constant":
        inside = tf.equal(column, x) & tf.equal(row, y)
        pixels = tf.where(inside[..., None], pixels, np.array(value, wide.as_numpy_dtype))
    return tf.cast(pixels, image.dtype)


def _clamp(values: tf.Tensor, last: int) -> tf.Tensor:
    return tf.minimum(tf.maximum(values, 0.0), float(last))


def _bring_inside(places: tf.Tensor, length: int, fill: str) -> tf.Tensor:
    if fill == "constant":
        return places
    if fill == "reflect":
        periods = tf.floor((places + (0.5 + length)) * (0.5 / length))
        places = tf.abs(places + 0.5 - periods * (2.0 * length)) - 0.5
    return _clamp(places, length - 1)


def _neighbours(places: tf.Tensor, length: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The first of two adjacent pixels in the image, and both weights, which fade outside it."""
    first = _clamp(tf.floor(places), max(length - 2, 0))
    distance = (places - first)[..., None]
    near = tf.maximum(1 - tf.abs(distance), 0.0)
    far = tf.maximum(1 - tf.abs(distance - 1), 0.0) if length > 1 else tf.zeros_like(near)
    return first, near, far


def _flat_pixels(image: tf.Tensor) -> tf.Tensor:
    return tf.reshape(image, [-1, image.shape[-1]])


def _flat_index(image: tf.Tensor, column: tf.Tensor, row: tf.Tensor, fused: bool) -> tf.Tensor:
    count, height, width, channels = image.shape
    small = (count or 4096) * height * width * channels < 2**31
    dtype = tf.int32 if fused and small else tf.int64
    sample = tf.reshape(tf.range(tf.shape(image, out_type=dtype)[0]), [-1, 1, 1])
    return (sample * height + tf.cast(row, dtype)) * width + tf.cast(column, dtype)
