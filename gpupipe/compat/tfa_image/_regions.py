"""Measuring the non-zero regions of an image, in loops of whole-image ops."""

from __future__ import annotations

import math

import tensorflow as tf

from ._arguments import TensorLike, checked, shaped_like, to_batch


def connected_components(images: TensorLike, name: str | None = None) -> tf.Tensor:
    """Number the regions of equal, non-zero pixels that touch along an edge.

    The result is int32 of the same shape: 0 for zeros, and 1, 2, 3... in reading order for regions.
    The count runs on from image to image.

    Args:
        images: HW or NHW, of numbers or booleans.
        name: A name scope for the ops.

    Example:
        regions = tfa_image.connected_components(images[..., 0] > 0.5)
    """
    with tf.name_scope(name or "connected_components"):
        images = tf.convert_to_tensor(images)
        rank = images.shape.rank
        if rank not in (None, 2, 3):
            raise TypeError(f"`images` must have rank 2 or 3, but has shape {images.shape}.")
        if rank is None:
            images = checked(images, tf.rank(images) // 2 == 1, "`images` must have rank 2 or 3.")
        shape = tf.concat([[1], tf.shape(images)], 0)[-3:]
        stack = tf.ensure_shape(tf.reshape(images, shape), [None] * 3)

        # Number the horizontal runs first, which leaves far fewer things to join than pixels.
        filled = tf.not_equal(stack, tf.zeros([], stack.dtype))
        differs = tf.not_equal(stack[:, :, 1:], stack[:, :, :-1])
        starts = filled & tf.concat([filled[:, :, :1], differs], 2)
        flat_starts = tf.cast(tf.reshape(starts, [-1]), tf.int64)
        runs = tf.reshape(tf.cumsum(flat_starts), shape) * tf.cast(filled, tf.int64)
        # Where two runs overlap, one of them starts in the overlap's first column.
        touching = tf.equal(stack[:, 1:], stack[:, :-1]) & (starts[:, 1:] | starts[:, :-1])
        places = tf.reshape(tf.where(tf.reshape(touching, [-1])), [-1])
        above = tf.gather(tf.reshape(runs[:, :-1], [-1]), places)
        below = tf.gather(tf.reshape(runs[:, 1:], [-1]), places)

        every_run = tf.range(tf.reduce_sum(flat_starts) + 1)
        roots = _join(every_run, above, below)
        numbers = tf.cumsum(tf.cast(tf.equal(roots, every_run), tf.int64)) - 1
        return shaped_like(tf.cast(tf.gather(tf.gather(numbers, roots), runs), tf.int32), images)


def euclidean_dist_transform(
    images: TensorLike, dtype: tf.DType = tf.float32, name: str | None = None
) -> tf.Tensor:
    """The exact distance in pixels from each pixel to the nearest zero of its channel.

    The time taken grows with the number of pixels times the longest distance.

    Args:
        images: HW, HWC or NHWC uint8. The result has the same shape.
        dtype: The result's: float16, float32 or float64. Distances stop at `sqrt(dtype.max)`, which
            also fills a channel that has no zero.
        name: A name scope for the ops.

    Example:
        distances = tfa_image.euclidean_dist_transform(tf.cast(images > 0.1, tf.uint8))
    """
    with tf.name_scope(name or "euclidean_dist_transform"):
        images, dtype = tf.convert_to_tensor(images), tf.as_dtype(dtype)
        if images.dtype != tf.uint8:
            raise TypeError(f"`images` is {images.dtype.name}. Cast it to uint8.")
        if dtype not in (tf.float16, tf.float32, tf.float64):
            raise TypeError(f"`dtype` must be float16, float32 or float64, but is {dtype.name}.")
        working = tf.float64 if dtype == tf.float64 else tf.float32
        zero, infinity = tf.constant(0, working), tf.constant(math.inf, working)
        planes = tf.transpose(tf.cast(to_batch(images, "images"), working), [0, 3, 1, 2])
        is_zero = tf.equal(planes, 0)
        has_zero = tf.reduce_any(is_zero, axis=[2, 3], keepdims=True)
        # Channels with no zero sit the search out, or they would keep it going to the end.
        vertical = _distance_in_columns(tf.where(is_zero | ~has_zero, zero, infinity))
        squares = tf.where(has_zero, _least_along_rows(tf.square(vertical)), infinity)
        distances = tf.cast(tf.sqrt(tf.minimum(squares, float(dtype.max))), dtype)
        return shaped_like(tf.transpose(distances, [0, 2, 3, 1]), images)


def _join(nodes: tf.Tensor, left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """For each of the nodes 0, 1, 2..., the lowest that the edges `left`–`right` link it to."""

    def flatten(parents: tf.Tensor) -> tf.Tensor:
        return tf.while_loop(
            lambda old, new: tf.reduce_any(tf.not_equal(old, new)),
            lambda _, new: (new, tf.gather(new, new)),
            (parents, tf.gather(parents, parents)),
            shape_invariants=(tf.TensorShape([None]),) * 2,
        )[1]

    def merge(roots: tf.Tensor, left: tf.Tensor, right: tf.Tensor) -> tuple[tf.Tensor, ...]:
        higher, lower = tf.maximum(left, right), tf.minimum(left, right)
        roots = flatten(tf.tensor_scatter_nd_min(roots, tf.expand_dims(higher, 1), lower))
        return roots, tf.gather(roots, left), tf.gather(roots, right)

    return tf.while_loop(
        lambda _, left, right: tf.reduce_any(tf.not_equal(left, right)),
        merge,
        (nodes, left, right),
        shape_invariants=(tf.TensorShape([None]),) * 3,
    )[0]


def _nearer_neighbour(planes: tf.Tensor, step: tf.Tensor, axis: int) -> tf.Tensor:
    """The lesser of the two values `step` pixels away along `axis`. Outside is infinite."""
    along = tf.constant([int(i == axis) for i in range(4)]) * step
    padded = tf.pad(planes, tf.stack([along, along], 1), constant_values=math.inf)
    before, after = (tf.slice(padded, start, tf.shape(planes)) for start in (0 * along, 2 * along))
    return shaped_like(tf.minimum(before, after), planes)


def _distance_in_columns(planes: tf.Tensor) -> tf.Tensor:
    """From NCHW zeros and infinities, the distance to a zero above or below, in doubling steps."""

    def spread(step: tf.Tensor, best: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        reached = _nearer_neighbour(best, step, 2) + tf.cast(step, best.dtype)
        return 2 * step, tf.minimum(best, reached)

    height = tf.shape(planes)[2]
    return tf.while_loop(lambda step, _: step < height, spread, (tf.constant(1), planes))[1]


def _least_along_rows(squares: tf.Tensor) -> tf.Tensor:
    """For each NCHW pixel, the least `squares[x + step] + step ** 2` in its row."""

    def cost(step: tf.Tensor) -> tf.Tensor:
        return tf.square(tf.cast(step, squares.dtype))

    def could_improve(step: tf.Tensor, best: tf.Tensor) -> tf.Tensor:
        return (step < tf.shape(squares)[3]) & (cost(step) < tf.reduce_max(best))

    def widen(step: tf.Tensor, best: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return step + 1, tf.minimum(best, _nearer_neighbour(squares, step, 3) + cost(step))

    return tf.while_loop(could_improve, widen, (tf.constant(1), squares))[1]
