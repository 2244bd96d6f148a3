"""Placing a share of an image's patches on its labelled objects."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from gpupipe.base.arguments import Size
from gpupipe.base.draws import fold

# Multiples of these, less their whole parts, cover 0 to 1 far more evenly than random numbers do.
_FOR_A_SAMPLE, _FOR_AN_EPOCH = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1
USUAL_VOID, FEW_CLASSES = 255, 64


def which_are_positive(
    share: float, count: int, seed: int, epoch: tf.Tensor, index: tf.Tensor
) -> tf.Tensor:
    """bool `[count]`, of which `share * count` are true. Any fraction is spread over samples."""
    start = tf.cast(fold(seed, 0) % 2**24, tf.float64) / 2**24
    start += tf.cast(index, tf.float64) * _FOR_A_SAMPLE + tf.cast(epoch, tf.float64) * _FOR_AN_EPOCH
    passed = tf.floor(start % 1 + tf.range(count + 1, dtype=tf.float64) * share)
    return passed[1:] > passed[:-1]


def objects_in(mask: tf.Tensor, background: tf.Tensor | int, ignored: Sequence[int]) -> tf.Tensor:
    """bool `[height, width]`, from a mask with or without channels."""
    mask = tf.cast(mask, tf.uint8) if mask.dtype.is_bool else mask
    found = mask > tf.cast(background, mask.dtype)
    for label in (label for label in ignored if 0 < label <= mask.dtype.max):
        found &= tf.not_equal(mask, tf.constant(label, mask.dtype))
    if mask.dtype.is_integer and mask.dtype.max >= USUAL_VOID:
        # Beside small class numbers 255 is the usual ignore label. Otherwise it is white.
        others = found & tf.not_equal(mask, tf.constant(USUAL_VOID, mask.dtype))
        highest = tf.reduce_max(tf.cast(mask, tf.int32) * tf.cast(others, tf.int32))
        found = tf.cond((highest > 0) & (highest < FEW_CLASSES), lambda: others, lambda: found)
    if found.shape.rank == 2:
        return found
    anywhere = tf.reduce_any(found, 2)
    if found.shape[2] == 1:
        return anywhere
    # Channels that cover every pixel are one-hot, and then the first is the background's.
    return tf.where(tf.reduce_all(anywhere), tf.reduce_any(found[..., 1:], 2), anywhere)


def covered_by(boxes: tf.Tensor, frame: tf.Tensor) -> tf.Tensor:
    """bool `[height, width]`: the pixels that any box touches."""

    def spans(length: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
        places = tf.range(length, dtype=tf.float32)[:, None]
        return tf.cast((places + 1 > low) & (places < high), tf.float32)

    x0, y0, x1, y1 = tf.unstack(boxes, 4, 1)
    return tf.matmul(spans(frame[0], y0, y1), spans(frame[1], x0, x1), transpose_b=True) > 0


def pixels_of(objects: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """For each of `places`, `[y, x]` of one of the objects' pixels. All are equally likely."""
    rows = tf.where(tf.reduce_any(objects, 1))[:, 0]
    lines = tf.gather(objects, rows)
    counts = tf.reduce_sum(tf.cast(lines, tf.int32), 1)
    chosen = pick(counts[None], places[None, :, 0])[0]
    columns = pick(tf.gather(lines, chosen), places[:, 1:])[:, 0]
    return tf.stack([tf.cast(tf.gather(rows, chosen), tf.int32), columns], 1)


def centres_of(boxes: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """For each of `places`, `[y, x]` of the middle of one of the boxes."""
    count = tf.shape(boxes)[0]
    chosen = tf.minimum(tf.cast(places[:, 0] * tf.cast(count, tf.float32), tf.int32), count - 1)
    box = tf.gather(boxes, chosen)
    return tf.cast((box[:, :2] + box[:, 2:]) / 2, tf.int32)[:, ::-1]


def corners_around(centres: tf.Tensor, frame: tf.Tensor, size: Size) -> tf.Tensor:
    """Near an edge the patch stays within the image, and so is off centre."""
    slack = tf.maximum(frame - size, 0)
    return tf.minimum(tf.maximum(centres - [side // 2 for side in size], 0), slack)


def pick(weights: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """For each row of weights, the columns that lie at these shares of their sum."""
    sums = tf.cumsum(tf.cast(weights, tf.float64), 1)
    return tf.searchsorted(sums, tf.floor(tf.cast(places, tf.float64) * sums[:, -1:]), "right")
