"""Evening out the contrast of scans, which differs from one machine and exposure to the next."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import Size, SizeLike, number, size_of
from gpupipe.base.draws import Draws
from gpupipe.transforms.base import ColorTransform, PlainColorTransform
from gpupipe.transforms.color import clip
from gpupipe.transforms.fusion import computed_once
from gpupipe.transforms.histograms import LEVELS, histograms, index_type

# Float error must not decide a tie, or the engines would pick different levels.
_TO_NEAREST = 0.5 + 2**-9
_FLAT = 2.0**-44  # a variance


@dataclass(frozen=True)
class CLAHE(PlainColorTransform):
    """Equalise each part of the image by itself, as OpenCV's `createCLAHE` does.

    Each channel is treated alone. Histograms have 256 bins at any depth, where OpenCV gives 16-bit
    images 65,536. Deeper pixels are interpolated between the bins, so they keep their depth and
    `clip` keeps its meaning. Decode 12-bit scans with `max_value=4095`, or they fill only 16 bins.

    Args:
        clip: How many times its fair share of a tile's pixels one level may count for. More gives
            more contrast and more noise. 0 sets no limit.
        tiles: How many parts there are each way: `n`, or `(rows, columns)`.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.CLAHE(clip=2, tiles=4))
    """

    clip: float = 2.0
    tiles: SizeLike = 8
    p: float = 1.0
    _needs_unit_range = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("clip", number, 0)
        self._tidy("tiles", size_of)

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        grid, place = size_of("tiles", self.tiles), clip(image) * (LEVELS - 1)
        tiles = _in_tiles(tf.floor(place + _TO_NEAREST), grid)
        tile = tiles.shape[2], tiles.shape[4]
        curves = _curves(histograms(tiles, [2, 4]), tile[0] * tile[1], self.clip)
        return clip(_blended(place, curves, tile))


def _in_tiles(levels: tf.Tensor, grid: Size) -> tf.Tensor:
    """`[batch, grid rows, rows, grid columns, columns, channels]`."""
    frame = levels.shape[1:3]
    if frame[0] % grid[0] or frame[1] % grid[1]:  # OpenCV then pads both sides, even one that fits
        for axis, (length, count) in enumerate(zip(frame, grid, strict=True), 1):
            mirrored = np.pad(
                np.arange(length, dtype=np.int64), (0, count - length % count), "reflect"
            )
            levels = tf.concat([levels, tf.gather(levels, mirrored[length:], axis=axis)], axis)
    _, height, width, channels = levels.shape
    return tf.reshape(levels, [-1, grid[0], height // grid[0], grid[1], width // grid[1], channels])


def _curves(counts: tf.Tensor, area: int, most: float) -> tf.Tensor:
    """Where each level goes, from 0 to 1. What is over the limit is shared out as OpenCV does."""
    limit = float(max(int(most * area / LEVELS), 1) if most else area)
    kept = tf.cumsum(tf.minimum(counts, limit), axis=-1)
    excess = area - kept[..., -1:]
    each = tf.floor(excess * (1 / LEVELS))
    rest = excess - each * LEVELS
    # The rest goes to every `stride`th level, one apiece. The halves keep each floor off a tie.
    stride = tf.floor((LEVELS + 0.5) / tf.maximum(rest, 1.0))
    levels = np.arange(LEVELS, dtype=np.float32)
    shared = each * (levels + 1) + tf.minimum(tf.floor((levels + 0.5) / stride) + 1, rest)
    return (kept + shared) * (1 / area)


def _blended(place: tf.Tensor, curves: tf.Tensor, tile: Size) -> tf.Tensor:
    """Each pixel through the curves of the four tiles around it, weighted by their nearness."""
    dtype, (_, rows, columns, channels, _) = index_type(), curves.shape
    flat = computed_once(tf.reshape(curves, [-1]))
    below = tf.minimum(tf.floor(place), LEVELS - 2.0)
    samples = tf.range(tf.shape(place, out_type=dtype)[0]) * (rows * columns * channels * LEVELS)
    starts = tf.reshape(samples, [-1, 1, 1, 1]) + tf.cast(below, dtype)
    own_channel = np.arange(channels) * LEVELS
    low = high = 0.0
    for row, down in _neighbours(place.shape[1], tile[0], rows):
        in_row = starts + (row * columns * channels * LEVELS)[:, None, None].astype(dtype.name)
        left = right = 0.0
        for column, across in _neighbours(place.shape[2], tile[1], columns):
            index = in_row + (column[:, None] * channels * LEVELS + own_channel).astype(dtype.name)
            left += tf.gather(flat[:-1], index) * across[:, None]
            right += tf.gather(flat[1:], index) * across[:, None]
        low, high = low + left * down[:, None, None], high + right * down[:, None, None]
    return low + (high - low) * (place - below)


def _neighbours(length: int, tile: int, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each pixel along an axis, the tile before it and the one after, with their weights."""
    place = np.arange(length) / tile - 0.5
    before = np.floor(place).astype(np.int64)
    past = (place - before).astype(np.float32)
    return [(before.clip(0), 1 - past), ((before + 1).clip(0, count - 1), past)]


@dataclass(frozen=True)
class Standardize(ColorTransform):
    """Bring each image to a mean of 0 and a standard deviation of 1, over all its channels.

    A flat image becomes 0. Like `Normalize`, it belongs after the colour transforms.

    Example:
        train = pipeline.augment(gp.Contrast(0.2), gp.Standardize())
    """

    _is_fixed = True

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        centred = image - tf.cast(_mean(image), tf.float32)
        variance = _mean(centred * centred)
        # The floor also catches the rounding error that a warp leaves in a flat image.
        gain = tf.cast(variance > _FLAT, tf.float64) / tf.sqrt(tf.maximum(variance, _FLAT))
        return centred * tf.cast(gain, tf.float32)


def _mean(image: tf.Tensor) -> tf.Tensor:
    # In float32 the rounding would show in a faint image, and depend on its row in the batch.
    return tf.reduce_mean(tf.cast(image, tf.float64), [1, 2, 3], keepdims=True)
