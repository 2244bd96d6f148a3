"""Whether labels were drawn on a photo as it is stored, or after its EXIF turn.

One sample tells only after a quarter turn, which swaps its sides. After a half turn or a mirror,
or for a square, it goes by what the other samples of its source show.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base.lanes import HOST
from gpupipe.decoding.libraries import fallback
from gpupipe.errors import DataError
from gpupipe.sources.source import Peek, Source

STORED, UPRIGHT, UNSURE = range(3)
# A stated size is weak evidence, since some tools state the stored one whatever they showed.
_SAID_STORED, _BELIED = 3, 4

SAME_SHAPE = 0.02  # how far two aspect ratios may differ, as after rounding to whole pixels
_OVERHANG = 1.1  # boxes are often drawn a little beyond the edge
_ENOUGH_EVIDENCE, _ENOUGH_SAMPLES = 64, 5000

_surveys: weakref.WeakKeyDictionary[Source, dict[Any, np.ndarray]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def misfit(size: tf.Tensor, frame: tf.Tensor) -> tf.Tensor:
    return tf.abs(tf.math.log(size[0] / size[1] * frame[1] / frame[0]))


def by_size(stored: tf.Tensor, orientation: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """What the size of a mask or a target shows."""
    lead = misfit(size, stored) - misfit(size, stored[::-1])
    tells = (size[0] > 0) & (orientation > 4) & (tf.abs(lead) > SAME_SHAPE)
    return tf.where(tells, tf.where(lead > 0, UPRIGHT, STORED), UNSURE)


def by_boxes(
    stored: tf.Tensor, orientation: tf.Tensor, stated: tf.Tensor, reach: tf.Tensor
) -> tf.Tensor:
    """What an annotation shows. Boxes that fit only one way count for more than its size."""
    said = by_size(stored, orientation, stated)
    frame = tf.where(stated[0] > 0, tf.where(tf.equal(said, UPRIGHT), stated[::-1], stated), stored)
    as_stored, upright = (tf.reduce_all(reach <= f * _OVERHANG) for f in (frame, frame[::-1]))
    is_said_stored = tf.equal(said, STORED)
    fitting = tf.where(as_stored, STORED, tf.where(is_said_stored, _BELIED, UPRIGHT))
    tells = (orientation > 4) & tf.not_equal(as_stored, upright)
    return tf.where(tells, fitting, tf.where(is_said_stored, _SAID_STORED, said))


def needs_others(evidence: tf.Tensor) -> tf.Tensor:
    return tf.equal(evidence, UNSURE) | tf.equal(evidence, _SAID_STORED)


def on_its_own(evidence: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(evidence, STORED), STORED, UPRIGHT)


def ways(source: Source, entry: str, most: int | None = None) -> np.ndarray:
    """For each kind of evidence about `entry` ("boxes", or a picture), the way that it means here.

    It reads the headers of up to `most` samples, once.
    """
    with _lock:
        known = _surveys.setdefault(source, {})
        if (entry, most) not in known:
            known[entry, most] = _verdicts(_tally(source, entry, most))
        return known[entry, most]


def _verdicts(seen: Counter[int]) -> np.ndarray:
    is_upright = seen[UPRIGHT] or seen[_BELIED]
    is_stored = seen[STORED] or (seen[_SAID_STORED] and not seen[_BELIED])
    by_others = UNSURE if bool(is_upright) == bool(is_stored) else int(bool(is_upright))
    return np.array(
        [STORED, UPRIGHT, by_others, by_others if seen[_BELIED] else STORED, UPRIGHT], np.int32
    )


def _tally(source: Source, entry: str, most: int | None) -> Counter[int]:
    seen: Counter[int] = Counter()
    for looked, (index, read) in enumerate(source.peek(most)):
        with contextlib.suppress(DataError, fallback.UnreadableImage), tf.device(HOST):
            if (evidence := _evidence(source, entry, index, read)) != UNSURE:
                seen[evidence] += 1
        if seen.total() >= _ENOUGH_EVIDENCE or (seen and looked >= _ENOUGH_SAMPLES):
            break
    return seen


def _evidence(source: Source, entry: str, index: int, read: Peek) -> int:
    *sides, orientation = fallback.frame_of(lambda limit: read("image", limit))
    if orientation <= 4:
        return UNSURE
    stored, objects = tf.constant(sides, tf.float32), source.objects
    if entry != "boxes":
        *size, own = fallback.frame_of(lambda limit: read(entry, limit))
        shown = by_size(stored, orientation, tf.constant(size, tf.float32))
        return UNSURE if own > 1 else int(shown)
    assert objects is not None and objects.sizes is not None
    return int(by_boxes(stored, orientation, objects.sizes[index], objects.reach[index]))
