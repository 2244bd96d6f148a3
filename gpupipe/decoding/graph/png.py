"""What the graph can learn about a PNG without decoding it."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

SIGNATURE = b"\x89PN"  # as long as a JPEG's
_END = b"IEND\xaeB`\x82"
GREY = 0


class Header(NamedTuple):
    pixels: tf.Tensor  # how many, in float32
    bits: tf.Tensor
    color_type: tf.Tensor
    is_whole: tf.Tensor


def header(data: tf.Tensor) -> Header:
    """Of any bytes: `is_whole` is false for those that don't begin and end as a PNG does."""
    head = tf.cast(tf.io.decode_raw(data, tf.uint8, fixed_length=26), tf.float32)
    sides = tf.reduce_sum(tf.reshape(head[16:24], [2, 4]) * [2.0**24, 2.0**16, 2.0**8, 1.0], 1)
    last = tf.maximum(tf.strings.length(data) - len(_END), 0)
    ends = tf.strings.substr(data, [0, last], [len(SIGNATURE), len(_END)])
    is_whole = tf.reduce_all(tf.equal(ends, [SIGNATURE, _END]))
    return Header(tf.reduce_prod(sides), head[24], head[25], is_whole)


def has_chunk(data: tf.Tensor, name: str) -> tf.Tensor:
    """Whether it may have one. Those lie before or after the pixels, so the ends are searched."""
    reach = 1 << 17
    ends = tf.strings.substr(data, [0, tf.maximum(tf.strings.length(data) - reach, 0)], [reach] * 2)
    return tf.size(tf.raw_ops.StringSplitV2(input=ends, sep=name, maxsplit=1).values) > 2
