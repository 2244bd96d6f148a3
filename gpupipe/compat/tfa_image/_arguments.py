"""Turning arguments into tensors of a known rank and type, and checking them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

# A tensor, a variable, a NumPy array, a number, or nested lists of those.
TensorLike = Any


def as_type(value: TensorLike, dtype: tf.DType) -> tf.Tensor:
    """Cast, without rounding a Python float to float32 on its way to float64."""
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)


def of_rank(value: TensorLike, argument: str, *ranks: int) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    if tensor.shape.rank is None:
        return tf.ensure_shape(tensor, [None] * ranks[0]) if len(ranks) == 1 else tensor
    if tensor.shape.rank not in ranks:
        allowed = " or ".join(map(str, ranks))
        raise ValueError(f"`{argument}` must have rank {allowed}, but has shape {tensor.shape}.")
    return tensor


def floats(value: TensorLike, argument: str, *ranks: int) -> tf.Tensor:
    tensor = of_rank(value, argument, *ranks)
    if not tensor.dtype.is_floating:
        raise TypeError(f"`{argument}` is {tensor.dtype.name}. Cast it to a floating-point type.")
    return tensor


def ending_in(tensor: tf.Tensor, argument: str, size: int) -> tf.Tensor:
    """Check the length of the last axis: now if it is known, or else when the graph runs."""
    message = f"The last axis of `{argument}` must have length {size}"
    if tensor.shape.rank is None:
        return checked(tensor, tf.reduce_all(tf.shape(tensor)[-1:] == size), f"{message}.")
    if tensor.shape.rank == 0 or tensor.shape[-1] not in (None, size):
        raise ValueError(f"{message}, but its shape is {tensor.shape}.")
    return tf.ensure_shape(tensor, [*tensor.shape[:-1], size])


def checked(tensor: tf.Tensor, condition: TensorLike, message: str) -> tf.Tensor:
    """Return `tensor` if `condition` holds: checked now if possible, or else in the graph."""
    known = tf.get_static_value(condition)
    if known is None:
        with tf.control_dependencies([tf.debugging.Assert(condition, [message])]):
            return tf.identity(tensor)
    if not known:
        raise ValueError(message)
    return tensor


def pair(
    value: tf.Tensor, argument: str, is_valid: Callable[[Any], Any], requirement: str
) -> tf.Tensor:
    """One number or two as `[2]`. `is_valid` must work on both arrays and tensors."""
    if value.shape.rank != 0 and not value.shape.is_compatible_with([2]):
        raise ValueError(f"`{argument}` must be one number or two, but has shape {value.shape}.")
    known = tf.get_static_value(value)
    valid = tf.reduce_all(is_valid(value)) if known is None else is_valid(known).all()
    return tf.broadcast_to(checked(value, valid, f"`{argument}` must be {requirement}."), [2])


def choice(value: str, argument: str, options: Sequence[str]) -> str:
    """The option in capitals, as TensorFlow's ops spell it."""
    if not isinstance(value, str) or value.lower() not in options:
        raise ValueError(f"`{argument}` must be one of {', '.join(options)}, but is {value!r}.")
    return value.upper()


def sizes(tensor: tf.Tensor) -> list[Any]:
    """Each axis's length: an int where it is known, or else an int32 tensor."""
    return [tf.shape(tensor)[i] if size is None else size for i, size in enumerate(tensor.shape)]


def to_batch(image: tf.Tensor, argument: str) -> tf.Tensor:
    """View an HW, HWC or NHWC image as NHWC, even if its rank is known only at run time."""
    rank = of_rank(image, argument, 2, 3, 4).shape.rank
    if rank == 4:
        return image
    if rank is not None:
        return tf.expand_dims(image if rank == 3 else tf.expand_dims(image, -1), 0)
    rank = tf.rank(image)
    image = checked(image, (rank >= 2) & (rank <= 4), f"`{argument}` must have rank 2 or 3 or 4.")
    shape = tf.concat([[1], tf.shape(image), [1]], 0)[rank // 4 :][:4]
    return tf.ensure_shape(tf.reshape(image, shape), [None] * 4)


def from_batch(batch: tf.Tensor, image: tf.Tensor) -> tf.Tensor:
    """Drop the axes that `to_batch(image)` added. Height and width may have changed."""
    rank = image.shape.rank
    if rank == 4:
        return batch
    if rank is not None:
        return tf.squeeze(batch, [0] if rank == 3 else [0, 3])
    rank = tf.rank(image)
    return tf.reshape(batch, tf.shape(batch)[1 - rank // 4 :][:rank])


def shaped_like(result: tf.Tensor, image: tf.Tensor) -> tf.Tensor:
    """Give `result` the shape of `image`, with all that is known of it before the graph runs."""
    result = tf.reshape(result, tf.shape(image))
    result.set_shape(image.shape)
    return result


def at_least(batch: tf.Tensor, argument: str, side: int) -> tf.Tensor:
    """Check that an NHWC batch is at least `side` pixels high and wide."""
    _, height, width, _ = sizes(batch)
    message = f"`{argument}` must be at least {side} × {side} pixels."
    return checked(checked(batch, height >= side, message), width >= side, message)
