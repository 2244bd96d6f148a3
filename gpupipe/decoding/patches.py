"""Where the patches of an image lie. Sizes and corners are `[y, x]` in the upright image."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import Size, number
from gpupipe.base.draws import Draws
from gpupipe.decoding.positives import pick

# Random windows tried before all are counted, which takes as long as decoding the image.
_TRIES = 24


@dataclass(frozen=True)
class Patch:
    """For `decode(size, fit=...)`: a random window of `size`, at the file's own resolution.

    The images may have any and mixed sizes. Masks, boxes, keypoints and a `target` follow. An image
    that is too small is centred on black, with `mask_fill` in its mask. With `echo(n)`, one decode
    gives `n` patches.

    Args:
        min_foreground: The least share of a patch that is not background: by the mask if there is
            one, and else by the pixels. An image with no such window gives its best.
        background: The largest value that counts as background. For a mask it is a class number.
            For pixels it is on the scale of `max_value` or `value_range`, or else of `dtype`; a
            number below 1 is a share of white.
        positive: This share of an image's patches is centred on a labelled object, by its mask or
            else its boxes, if it has one. The rest show none where they can, and `min_foreground`
            and `background` then go by the pixels.

    Example:
        scans = gp.from_folder("scans", masks="outlines", mask_suffix="_mask")
        lesions = scans.decode(16, fit=gp.Patch(positive=0.3))

    Notes:
        - `Patch()` alone decodes only a JPEG's window. With `positive`, `min_foreground`, `views`,
          `echo` or a cached `map`, the whole image is decoded once. A cache keeps it at its own
          size, and each epoch cuts the patches that it would with no cache. `cache("device")` and
          `quality` are refused.
        - All windows with enough foreground are equally likely. Without a mask, foreground goes by
          the brightest channel. A scan whose mask is empty gives patches that are at least half
          tissue, which is what lies over halfway from its darkest value to its mean.
        - A positive patch is centred on any of the mask's pixels above 0, or on the middle of a
          box, but stays within the image. The share is exact over the images that have an object,
          with any fraction spread over samples and epochs.
        - `mask_fill`, VOC's 255 and a one-hot mask's first channel are no objects. Nor is 255 where
          the masks' other objects all have numbers below 64. In a mask that has no 0, `background`
          is also the background's class.
    """

    min_foreground: float = 0.0
    background: float = 0.0
    positive: float | None = None

    def __post_init__(self) -> None:
        for name, most in (("min_foreground", 1), ("background", math.inf)):
            object.__setattr__(self, name, number(f"Patch's {name}", getattr(self, name), 0, most))
        if self.positive is not None:
            object.__setattr__(self, "positive", number("Patch's positive", self.positive, 0, 1))


@dataclass(frozen=True)
class Tiles(Patch):
    """Every window of a grid, in place of a random one."""

    overlap: int = 0


def draw_places(keys: tf.Tensor) -> tf.Tensor:
    """All that is random in each key's patch, as shares of the room that it has: `[keys, n, 2]`."""
    return Draws(keys).uniform(shape=[_TRIES + 1, 2])


def corners_at(places: tf.Tensor, frame: tf.Tensor, size: Size) -> tf.Tensor:
    slack = tf.maximum(tf.cast(frame, tf.float32) - size, 0.0)
    return tf.cast(tf.minimum(tf.floor(places * (slack + 1)), slack), tf.int32)


def grid(frame: tf.Tensor, size: Size, overlap: int) -> tf.Tensor:
    """Corners that cover the frame. The last of each row and column ends at its edge."""
    slack = tf.maximum(frame - size, 0)
    tops, lefts = (
        tf.concat([tf.range(0, slack[axis], size[axis] - overlap), [slack[axis]]], 0)
        for axis in (0, 1)
    )
    return tf.reshape(tf.stack(tf.meshgrid(tops, lefts, indexing="ij"), -1), [-1, 2])


def corners_with_foreground(
    planes: tf.Tensor,
    places: tf.Tensor,
    size: Size,
    least: float,
    background: float = 0,
    avoided: tf.Tensor | None = None,
) -> tf.Tensor:
    """For each row of `places`, any of the windows with a share of `least` above `background`.

    Of those, it takes one with as few `avoided` pixels as can be.
    """
    needed = math.ceil(least * size[0] * size[1] - 1e-6)
    tries = corners_at(places[:, :-1], tf.shape(planes)[:2], size)

    def is_foreground(values: tf.Tensor) -> tf.Tensor:
        if values.shape.rank == 3:
            values = values[..., 0] if values.shape[2] == 1 else tf.reduce_max(values, 2)
        return values if values.dtype.is_bool else values > tf.constant(background, values.dtype)

    def first_good(corners: tf.Tensor) -> tf.Tensor:
        def lacks(n: tf.Tensor) -> tf.Tensor:
            top, left = tf.unstack(corners[tf.minimum(n, _TRIES - 1)])
            window = np.s_[top : top + size[0], left : left + size[1]]
            is_bad = tf.reduce_sum(tf.cast(is_foreground(planes[window]), tf.int32)) < needed
            is_bad = is_bad if avoided is None else is_bad | tf.reduce_any(avoided[window])
            return (n < _TRIES) & is_bad

        return tf.while_loop(lacks, lambda n: [n + 1], [0])[0]

    turns = tf.map_fn(first_good, tries)
    found = tf.gather(tries, tf.minimum(turns, _TRIES - 1), batch_dims=1)

    def counted() -> tf.Tensor:
        foreground = is_foreground(planes) | (needed == 0)
        rest = tf.cond(
            tf.reduce_any(foreground),
            lambda: _among_all(foreground, places[:, -1], size, needed, avoided),
            lambda: found,
        )
        return tf.where(turns[:, None] < _TRIES, found, rest)

    return tf.cond(tf.reduce_all(turns < _TRIES), lambda: found, counted)


def _among_all(
    foreground: tf.Tensor, places: tf.Tensor, size: Size, needed: int, avoided: tf.Tensor | None
) -> tf.Tensor:
    """Count the foreground of every window that has any, and draw among those with enough."""
    start, stop = [], []
    for axis in (0, 1):
        lines = tf.cast(tf.where(tf.reduce_any(foreground, 1 - axis))[:, 0], tf.int32)
        start.append(tf.maximum(lines[0] - size[axis] + 1, 0))
        stop.append(lines[-1] + size[axis])

    def in_each_window(flags: tf.Tensor) -> tf.Tensor:
        """By its left and then its top."""
        region = flags[start[0] : stop[0], start[1] : stop[1]]
        region = tf.pad(region, [[0, tf.maximum(size[a] - tf.shape(region)[a], 0)] for a in (0, 1)])
        columns = _sums_of_rows(tf.cast(region, tf.int16 if size[0] < 2**15 else tf.int32), size[0])
        return _sums_of_rows(tf.cast(tf.transpose(columns), tf.int32), size[1])

    counts = in_each_window(foreground)
    is_good = counts >= tf.minimum(needed, tf.reduce_max(counts))
    if avoided is not None:
        shown = tf.where(is_good, in_each_window(avoided), tf.int32.max)
        is_good = tf.equal(shown, tf.reduce_min(shown))
    is_good = tf.cast(is_good, tf.int32)
    lefts = pick(tf.reduce_sum(is_good, 1)[None], places[None, :, 0])[0]
    tops = pick(tf.gather(is_good, lefts), places[:, 1:])[:, 0]
    return tf.stack([tops, lefts], 1) + start


def _sums_of_rows(values: tf.Tensor, count: int) -> tf.Tensor:
    """Of each run of `count` rows. A few whole additions are several times as fast as `cumsum`."""
    if count == 1:
        return values
    halves = _sums_of_rows(values, count // 2)
    sums = halves[: -(count // 2)] + halves[count // 2 :]
    return sums[:-1] + values[count - 1 :] if count % 2 else sums
