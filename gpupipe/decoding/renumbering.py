"""From a mask's stored values to the class numbers that `mask_values` gives them."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

_LONGEST_TABLE = 1 << 16


def renumber(
    mask: tf.Tensor,
    keys: np.ndarray,
    classes: np.ndarray,
    dtype: tf.DType,
    shown: tf.Tensor | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The classes, and a problem that names a stray value as it is in `shown`. `keys` are sorted.

    The whole mask is checked, so that a stray value is found whichever crop is drawn.
    """
    if classes.max() > dtype.max:
        raise ValueError(f"mask_values gives {classes.max()}, too much for {dtype.name} masks.")
    values, low, high = tf.cast(mask, tf.int32), int(keys[0]), int(keys[-1])
    if max(-low, high) < _LONGEST_TABLE:
        lookup = np.full(high - low + 3, -1, np.int32)  # with a slot below, and one above
        lookup[keys - low + 1] = classes
        numbers = tf.gather(lookup, tf.clip_by_value(values, low - 1, high + 1) - (low - 1))
    else:
        places = tf.searchsorted(keys[:-1].astype(np.int32), tf.reshape(values, [-1]))
        places = tf.reshape(places, tf.shape(values))
        is_listed = tf.equal(tf.gather(keys.astype(np.int32), places), values)
        numbers = tf.where(is_listed, tf.gather(classes.astype(np.int32), places), -1)

    def stray() -> tf.Tensor:
        value = tf.boolean_mask(values if shown is None else shown, numbers < 0)[0]
        return tf.strings.format("its mask holds {}, which mask_values doesn't list", value)

    problem = tf.cond(tf.reduce_min(numbers) < 0, stray, lambda: tf.constant(""))
    return tf.cast(numbers, dtype), problem
