"""Filters over a sliding window."""

from __future__ import annotations

import numbers
from collections.abc import Iterable

import tensorflow as tf

from ._arguments import TensorLike, as_type, choice, pair, shaped_like, sizes, to_batch


def mean_filter2d(
    image: TensorLike,
    filter_shape: int | Iterable[int] = (3, 3),
    padding: str = "REFLECT",
    constant_values: TensorLike = 0,
    name: str | None = None,
) -> tf.Tensor:
    """Replace each value with the mean of the window around it, channel by channel.

    Args:
        image: HW, HWC or NHWC. The result has its shape and type; integers are truncated.
        filter_shape: The window in pixels, `n` or `(height, width)`, from 1 up. An even window
            reaches one pixel further down and right than up and left.
        padding: What lies beyond the edge, as in `tf.pad`: `"REFLECT"`, `"SYMMETRIC"` or
            `"CONSTANT"`.
        constant_values: The scalar that `"CONSTANT"` pads with.
        name: A name scope for the ops.

    Example:
        smooth = tfa_image.mean_filter2d(images, 5)
    """
    with tf.name_scope(name or "mean_filter2d"):
        image = tf.convert_to_tensor(image)
        height, width = _window(filter_shape)
        padded = _pad(_in_floats(image), height, width, padding, constant_values)
        total = correlate(padded, tf.ones([height, width], padded.dtype))
        return shaped_like(tf.cast(total / (height * width), image.dtype), image)


def gaussian_filter2d(
    image: TensorLike,
    filter_shape: int | Iterable[int] = (3, 3),
    sigma: TensorLike = 1.0,
    padding: str = "REFLECT",
    constant_values: TensorLike = 0,
    name: str | None = None,
) -> tf.Tensor:
    """Blur with a Gaussian that is cut to the window and scaled to a sum of 1.

    Args:
        image, filter_shape, padding, constant_values, name: As in `mean_filter2d`.
        sigma: In pixels, from 0 (no blur) up: one number, or `(vertical, horizontal)`.

    Example:
        blurred = tfa_image.gaussian_filter2d(images, filter_shape=5, sigma=1.5)
    """
    with tf.name_scope(name or "gaussian_filter2d"):
        image = tf.convert_to_tensor(image)
        height, width = _window(filter_shape)
        padded = _pad(_in_floats(image), height, width, padding, constant_values)
        sigma = pair(as_type(sigma, padded.dtype), "sigma", lambda s: s >= 0, "0 or more")
        kernel = tf.expand_dims(_bell(height, sigma[0]), 1) * _bell(width, sigma[1])
        return shaped_like(tf.cast(correlate(padded, kernel), image.dtype), image)


def median_filter2d(
    image: TensorLike,
    filter_shape: int | Iterable[int] = (3, 3),
    padding: str = "REFLECT",
    constant_values: TensorLike = 0,
    name: str | None = None,
) -> tf.Tensor:
    """Replace each value with the median of the window around it, channel by channel.

    A window of even area gives the mean of its two middle values.

    Args:
        image, filter_shape, padding, constant_values, name: As in `mean_filter2d`.

    Example:
        clean = tfa_image.median_filter2d(images, 3)
    """
    with tf.name_scope(name or "median_filter2d"):
        image = tf.convert_to_tensor(image)
        height, width = _window(filter_shape)
        # float32 holds short integers exactly, and unlike them it can be mirrored on a GPU.
        batch = _in_floats(image) if image.dtype.size <= 2 else to_batch(image, "image")
        _, rows, columns, _ = sizes(batch)
        padded = _pad(batch, height, width, padding, constant_values)
        shifted = [
            padded[:, y : y + rows, x : x + columns] for y in range(height) for x in range(width)
        ]
        upper_half = tf.math.top_k(tf.stack(shifted, axis=-1), len(shifted) // 2 + 1).values
        median = upper_half[..., -1]
        if len(shifted) % 2 == 0:
            median = tf.reduce_mean(tf.cast(upper_half[..., -2:], tf.float64), axis=-1)
        return shaped_like(tf.cast(median, image.dtype), image)


def correlate(batch: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Slide one 2-D kernel over each channel, wherever it fits whole."""
    per_channel = tf.tile(kernel[:, :, tf.newaxis, tf.newaxis], [1, 1, sizes(batch)[3], 1])
    return tf.nn.depthwise_conv2d(batch, per_channel, strides=[1, 1, 1, 1], padding="VALID")


def _window(filter_shape: int | Iterable[int]) -> tuple[int, int]:
    sides = tuple(filter_shape) if isinstance(filter_shape, Iterable) else (filter_shape,) * 2
    if len(sides) != 2 or not all(isinstance(n, numbers.Real) and n == int(n) >= 1 for n in sides):
        raise ValueError(
            f"`filter_shape` must be one or two whole numbers from 1 up, but is {filter_shape!r}."
        )
    return int(sides[0]), int(sides[1])


def _in_floats(image: tf.Tensor) -> tf.Tensor:
    batch = to_batch(image, "image")
    return batch if batch.dtype.is_floating else tf.cast(batch, tf.float32)


def _pad(batch: tf.Tensor, height: int, width: int, padding: str, value: TensorLike) -> tf.Tensor:
    mode = choice(padding, "padding", ("reflect", "symmetric", "constant"))
    margins = [[(side - 1) // 2, side // 2] for side in (1, height, width, 1)]
    return tf.pad(batch, margins, mode, as_type(value, batch.dtype))


def _bell(length: int, sigma: tf.Tensor) -> tf.Tensor:
    squares = [(i - (length - 1) // 2) ** 2 for i in range(length)]
    exponents = -tf.constant(squares, sigma.dtype) / (2 * tf.square(sigma))
    # At the centre a sigma of 0 gives 0 / 0.
    return tf.nn.softmax(tf.where([n == 0 for n in squares], tf.zeros_like(exponents), exponents))
