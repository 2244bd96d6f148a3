"""Bilinear reads at arbitrary points. Whole coordinates are pixel centres."""

from __future__ import annotations

import tensorflow as tf

from ._arguments import TensorLike, as_type, at_least, checked, choice, ending_in, floats, sizes


def interpolate_bilinear(
    grid: TensorLike, query_points: TensorLike, indexing: str = "ij", name: str | None = None
) -> tf.Tensor:
    """Read each image at its own points. A point outside reads the nearest edge.

    A coordinate that is a whole number gets no gradient, except in the last row and column.

    Args:
        grid: NHWC floats, at least 2 × 2.
        query_points: `[N, points, 2]` floats, in pixels.
        indexing: `"ij"` if a point is `(row, column)`, `"xy"` if it is `(column, row)`.
        name: A name scope for the ops.

    Returns:
        `[N, points, C]`, in the grid's type.

    Example:
        values = tfa_image.interpolate_bilinear(images[:1], [[[4.5, 7.25]]])
    """
    with tf.name_scope(name or "interpolate_bilinear"):
        grid = at_least(floats(grid, "grid", 4), "grid", 2)
        points = ending_in(floats(query_points, "query_points", 3), "query_points", 2)
        y, x = tf.unstack(points, axis=2)
        if choice(indexing, "indexing", ("ij", "xy")) == "XY":
            y, x = x, y
        _, height, width, _ = sizes(grid)
        return _mix_cell(grid, *_nearest_cell(y, height), *_nearest_cell(x, width))


def dense_image_warp(image: TensorLike, flow: TensorLike, name: str | None = None) -> tf.Tensor:
    """Give the pixel at `(row, column)` the value at `(row, column) - flow`.

    Reads are those of `interpolate_bilinear`, so a flow that starts at exactly zero barely learns.
    The result has the image's shape and type.

    Args:
        image: NHWC floats, at least 2 × 2.
        flow: `[N, H, W, 2]` floats, in pixels.
        name: A name scope for the ops.

    Example:
        shaken = tfa_image.dense_image_warp(images, tf.random.normal([8, 32, 32, 2]))
    """
    with tf.name_scope(name or "dense_image_warp"):
        image = at_least(floats(image, "image", 4), "image", 2)
        flow = ending_in(floats(flow, "flow", 3, 4), "flow", 2)
        count, height, width, channels = sizes(image)
        points = pixel_grid(height, width, flow.dtype) - flow
        values = interpolate_bilinear(image, tf.reshape(points, [-1, height * width, 2]))
        return tf.reshape(values, [count, height, width, channels])


def resampler(data: TensorLike, warp: TensorLike, name: str | None = None) -> tf.Tensor:
    """Read each image at its own points, as if it were surrounded by zeros.

    The result is `[N, ..., C]`, in the type of `data`.

    Args:
        data: NHWC floats.
        warp: `[N, ..., 2]`, each point `(x, y)` in pixels.
        name: A name scope for the ops.

    Example:
        values = tfa_image.resampler(images[:1], [[[7.25, 4.5]]])
    """
    with tf.name_scope(name or "resampler"):
        data = floats(data, "data", 4)
        warp = ending_in(as_type(warp, data.dtype), "warp", 2)
        if warp.shape.rank == 1:
            raise ValueError(f"`warp` must have shape [N, ..., 2], but has shape {warp.shape}.")
        count, height, width, channels = sizes(data)
        shape = tf.shape(warp)
        points = tf.reshape(warp, [shape[0], tf.reduce_prod(shape[1:-1]), 2])
        given = sizes(warp)[0] if warp.shape.rank else shape[0]
        points = checked(points, given == count, "`warp` must have a set of points for each image.")
        beyond = tf.cast(tf.stack([width, height]), data.dtype)
        in_reach = tf.reduce_all((points > -1) & (points < beyond), axis=2, keepdims=True)
        points = tf.where(in_reach, points, tf.zeros_like(points))
        corners = tf.floor(points)
        left, top = (tf.cast(axis, tf.int64) + 1 for axis in tf.unstack(corners, axis=2))
        across, down = tf.unstack(points - corners, axis=2)
        framed = tf.pad(data, [[0, 0], [1, 1], [1, 1], [0, 0]])
        values = _mix_cell(framed, top, down, left, across)
        values = tf.where(in_reach, values, tf.zeros_like(values))
        result = tf.reshape(values, tf.concat([shape[:-1], [channels]], 0))
        result.set_shape(warp.shape[:-1].concatenate(data.shape[3:]))
        return result


def pixel_grid(height: TensorLike, width: TensorLike, dtype: tf.DType) -> tf.Tensor:
    """`[height, width, 2]`: each pixel's own `(row, column)`."""
    axes = [tf.cast(tf.range(tf.cast(side, tf.int64)), dtype) for side in (height, width)]
    return tf.stack(tf.meshgrid(*axes, indexing="ij"), axis=-1)


def _nearest_cell(position: tf.Tensor, length: TensorLike) -> tuple[tf.Tensor, tf.Tensor]:
    """The first of the two pixels to mix along an axis, and the share of the second."""
    zero = tf.zeros([], position.dtype)
    first = tf.minimum(tf.maximum(zero, tf.floor(position)), tf.cast(length - 2, position.dtype))
    # With zero first, a tie sends no gradient to the position, which is how the add-ons behave.
    return tf.cast(first, tf.int64), tf.minimum(tf.maximum(zero, position - first), 1)


def _mix_cell(
    images: tf.Tensor, top: tf.Tensor, down: tf.Tensor, left: tf.Tensor, across: tf.Tensor
) -> tf.Tensor:
    """Mix the 2 × 2 pixels from `(top, left)` on. Each argument but `images` is `[N, points]`."""
    count, height, width, _ = tf.unstack(tf.shape(images, tf.int64))
    first_row = tf.expand_dims(tf.range(count) * height, 1)
    corner = (first_row + top) * width + left
    pixels = tf.reshape(images, [-1, sizes(images)[3]])

    def mix(start: tf.Tensor, end: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
        return start + tf.expand_dims(tf.cast(share, images.dtype), -1) * (end - start)

    def along_row(index: tf.Tensor) -> tf.Tensor:
        return mix(tf.gather(pixels, index), tf.gather(pixels, index + 1), across)

    return mix(along_row(corner), along_row(corner + width), down)
