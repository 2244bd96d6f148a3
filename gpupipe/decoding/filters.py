"""Resizing as Pillow or `tf.image` does, and cutting the middle as code that uses them does."""

from __future__ import annotations

import tensorflow as tf

from gpupipe.decoding.options import DecodeOptions
from gpupipe.transforms.keep_target import in_type

_KERNELS = {"bilinear": "triangle", "bicubic": "keyscubic"}
_OPS = {"bilinear": tf.raw_ops.ResizeBilinear, "bicubic": tf.raw_ops.ResizeBicubic}


def middle(decode: DecodeOptions, frame: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The corner and extent, in an upright `frame`, of what is left by `shorter` and the crop.

    They are fractions of a pixel, since the crop is in whole pixels only after the resize.
    """
    sides = tf.cast(frame, tf.int64)
    resized = tf.cast(decode.shorter * sides // tf.reduce_min(sides), tf.float32)
    # Code for TensorFlow rounds down. torchvision's halves go to the even number, as in Python.
    start = (tf.floor if decode.like else tf.round)((resized - decode.size) / 2)
    return start * frame / resized, decode.size * frame / resized


def central(decode: DecodeOptions, frame: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """The corner and extent of the middle, with the proportions of `size`, before any resize."""
    if decode.central is None and not decode.like:
        extent = tf.round(size * tf.reduce_min(frame / size))
    else:
        times = tf.reduce_min(tf.cast(frame, tf.float64) / tf.cast(size, tf.float64))
        exact = tf.cast(size, tf.float64) * times * (decode.central or 1)
        extent = tf.cast(tf.floor(exact + 1e-6), tf.float32)
    extent = tf.clip_by_value(extent, 1.0, frame)
    # EfficientNet's code leaves an odd pixel over at the near end.
    return tf.floor((frame - extent + (decode.central is not None)) / 2), extent


def under_centres(
    decode: DecodeOptions,
    planes: tf.Tensor,
    corner: tf.Tensor,
    extent: tf.Tensor,
    size: tf.Tensor,
    times: tf.Tensor | tuple[float, float] = (1.0, 1.0),
) -> tf.Tensor:
    """The value under each result pixel's centre, in planes `times` as large as the window's."""
    # Float error must not decide a tie, unless it is to do so as in TensorFlow.
    nudge = 0.0 if decode.like else 2**-9
    for axis in (0, 1):
        places = corner[axis] + (tf.range(size[axis]) + 0.5) * (extent[axis] / size[axis])
        places = tf.cast(places * times[axis] + nudge, tf.int32)
        planes = tf.gather(
            planes, tf.clip_by_value(places, 0, tf.shape(planes)[axis] - 1), axis=axis
        )
    return planes


def as_tf_image(
    decode: DecodeOptions, pixels: tf.Tensor, corner: tf.Tensor, extent: tf.Tensor, size: tf.Tensor
) -> tf.Tensor:
    """`tf.image.resize` of all the pixels. With `shorter`, the window is then cut from that."""
    whole, scale = size, tf.cast(size, tf.float32) / extent
    if decode.shorter:
        whole = tf.cast(tf.round(tf.cast(tf.shape(pixels)[:2], tf.float32) * scale), tf.int32)
    op = _OPS[decode.interpolation]
    values = op(images=tf.expand_dims(pixels, 0), size=whole, half_pixel_centers=True)
    values = tf.squeeze(values, 0)
    if decode.shorter:
        top, left = tf.unstack(tf.cast(tf.round(corner * scale), tf.int32))
        values = values[top : top + size[0], left : left + size[1]]
    if decode.interpolation == "bilinear" and pixels.dtype.is_unsigned:
        return tf.cast(values + 0.5, pixels.dtype)
    return _rounded(values, pixels.dtype)


def resample(
    decode: DecodeOptions, pixels: tf.Tensor, corner: tf.Tensor, extent: tf.Tensor, size: tf.Tensor
) -> tf.Tensor:
    """A window of `pixels` at `size`. The filter also reads what lies just outside the window."""
    if decode.interpolation == "nearest":
        return under_centres(decode, pixels, corner, extent, tf.cast(size, tf.float32))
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

    if decode.antialias or decode.like:
        values = sampled(decode.antialias)
    else:  # beyond a factor of 2, plain sampling would leave pixels unread
        values = tf.cond(tf.reduce_any(scale < 0.5), lambda: sampled(True), lambda: sampled(False))
    return _rounded(values, pixels.dtype)


def _rounded(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    if dtype.is_integer:  # bicubic overshoots at an edge
        values = tf.clip_by_value(values, dtype.min, dtype.max)
    return in_type(values, dtype)
