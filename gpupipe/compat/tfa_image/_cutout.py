"""Painting over a rectangle in each image."""

from __future__ import annotations

import tensorflow as tf

from ._arguments import TensorLike, as_type, checked, ending_in, of_rank, pair, sizes


def cutout(
    images: TensorLike,
    mask_size: TensorLike,
    offset: TensorLike = (0, 0),
    constant_values: TensorLike = 0,
) -> tf.Tensor:
    """Paint over a rectangle in each image. The result has the images' shape and type.

    Args:
        images: NHWC.
        mask_size: The rectangle in pixels, `n` or `(height, width)`: even numbers from 0 up.
        offset: Its centre, `(row, column)`, or one such pair for each image. Whatever falls outside
            the image is ignored.
        constant_values: The paint: a scalar, or anything that broadcasts to the images.

    Example:
        holed = tfa_image.cutout(images, 8, offset=(16, 16))
    """
    with tf.name_scope("cutout"):
        images = of_rank(images, "images", 4)
        reach = _half_size(mask_size)
        centres = ending_in(of_rank(as_type(offset, tf.int64), "offset", 1, 2), "offset", 2)
        centres = tf.reshape(centres, [-1, 2])
        count, height, width, _ = sizes(images)
        given = sizes(centres)[0]
        message = "`offset` must be one pair, or one pair for each image."
        centres = checked(centres, (given - 1) * (given - count) == 0, message)

        def covered(axis: int, length: TensorLike) -> tf.Tensor:
            distance = tf.range(tf.cast(length, tf.int64)) - centres[:, axis : axis + 1]
            return (distance >= -reach[axis]) & (distance < reach[axis])

        inside = tf.expand_dims(covered(0, height), 2) & tf.expand_dims(covered(1, width), 1)
        paint = as_type(constant_values, images.dtype)
        return tf.ensure_shape(tf.where(tf.expand_dims(inside, 3), paint, images), images.shape)


def random_cutout(
    images: TensorLike,
    mask_size: TensorLike,
    constant_values: TensorLike = 0,
    seed: int | None = None,
) -> tf.Tensor:
    """`cutout` at a place drawn for each image, with the rectangle inside the image if it fits.

    It never reaches the last row or column, unless it spans the image.

    Args:
        images, mask_size, constant_values: As in `cutout`.
        seed: An op-level seed. In a graph all draws that share one use the same bits, so the
            rectangle of a square image stays on the diagonal. Leave it out, and call
            `tf.random.set_seed`.

    Example:
        holed = tfa_image.random_cutout(images, (8, 8))
    """
    with tf.name_scope("random_cutout"):
        images = of_rank(images, "images", 4)
        reach = tf.cast(_half_size(mask_size), tf.int32)
        count, height, width, _ = sizes(images)

        def draw(length: TensorLike, reach: tf.Tensor) -> tf.Tensor:
            places = length - 2 * reach
            known = tf.get_static_value(places)
            if known is not None and known <= 0:  # using up no draws, like the add-ons
                return tf.fill([count], tf.cast(length // 2, tf.int64))
            steps = tf.random.uniform([count], 0, tf.maximum(places, 1), tf.int32, seed=seed)
            return tf.cast(tf.minimum(reach, length // 2), tf.int64) + tf.cast(steps, tf.int64)

        centres = tf.stack([draw(height, reach[0]), draw(width, reach[1])], axis=1)
        return cutout(images, mask_size, centres, constant_values)


def _half_size(mask_size: TensorLike) -> tf.Tensor:
    size = as_type(mask_size, tf.int64)
    return pair(size, "mask_size", lambda n: (n >= 0) & (n % 2 == 0), "even, and 0 or more") // 2
