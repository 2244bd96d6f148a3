"""Rows of any type as int64 words, which a GPU can copy together, slice and gather.

It can't gather uint8 or uint16, and its plain ops keep int32 in the host's memory.
"""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

# What a type's bits are cut to shape as.
_CUT_AS = {tf.bool: tf.uint8, tf.int32: tf.uint32}


def width(spec: tf.TensorSpec) -> int:
    """The words that one row of this shape and type takes."""
    return -(-spec.shape.num_elements() * spec.dtype.size // 8)


def of_array(array: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
    if spare := -rows.shape[1] % 8:
        rows = np.pad(rows, [(0, 0), (0, spare)])
    return rows.view(np.int64)


def of_tensor(values: tf.Tensor) -> tf.Tensor:
    count, row = tf.shape(values)[0], tf.TensorSpec(values.shape[1:], values.dtype)
    flat = tf.reshape(values, [count, row.shape.num_elements()])
    if row.dtype.size == 8:
        return tf.bitcast(flat, tf.int64)
    size = row.shape.num_elements() * row.dtype.size
    octets = tf.cast(flat, tf.uint8) if row.dtype.is_bool else tf.bitcast(flat, tf.uint8)
    octets = tf.pad(tf.reshape(octets, [count, size]), [[0, 0], [0, -size % 8]])
    return tf.bitcast(tf.reshape(octets, [count, width(row), 8]), tf.int64)


def as_rows(words: tf.Tensor, row: tf.TensorSpec) -> tf.Tensor:
    """The values that `of_array` or `of_tensor` made these words of."""
    count, shape, dtype = tf.shape(words)[0], row.shape, row.dtype
    if dtype.size > 8:
        words = tf.reshape(words, [count, shape.num_elements(), dtype.size // 8])
    values = tf.bitcast(words, _CUT_AS.get(dtype, dtype))
    if (held := math.prod(values.shape[1:])) > shape.num_elements():
        values = tf.reshape(values, [count, held])[:, : shape.num_elements()]
    values = tf.reshape(values, [count, *shape])
    if dtype in _CUT_AS:
        values = tf.cast(values, dtype) if dtype.is_bool else tf.bitcast(values, dtype)
    values.set_shape([words.shape[0], *shape])
    return values
