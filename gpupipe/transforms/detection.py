"""Geometry for detectors, which needs more than an image's size: its boxes, or other samples."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import Size, SizeLike, size_of
from gpupipe.base.draws import Draws, branch
from gpupipe.transforms.base import GeometricTransform, Rows, Step

# SSD's choices of the least IoU between the window and a box. One more keeps the whole image.
_THRESHOLDS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)
_ROUNDS, _TRIES = 4, 25


@dataclass(frozen=True)
class Mosaic(GeometricTransform):
    """Stretch each sample and three others of its batch into four tiles around a random centre.

    The centre lies between 0.3 and 0.7 of each side. The frame keeps its size, and the lists of
    boxes and keypoints become four times as long, with the sample's own first. Geometry after it
    shares its resample. Rows with a `weight` of 0 are neither changed nor used.

    Args:
        p: The chance that a sample is changed.

    Example:
        cells = gp.from_coco("instances.json", "scans").decode(64).batch(8).augment(gp.Mosaic())

    Notes:
        - `index`, `label` and the fields stay the sample's own, so a batch that has only a `label`
          to learn from is refused.
        - Geometry before it takes a resample of its own. A tile may shrink by up to 3.3, and the
          warp doesn't antialias.
    """

    p: float = 1.0

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        # The frame stays as it is. The device stage lays the tiles in it.
        return [[1, 0, 0], [0, 1, 0]]

    def _shows_fill(self, size: Size) -> bool:
        return False


@dataclass(frozen=True)
class RandomIoUCrop(GeometricTransform):
    """SSD's crop: a random window that keeps at least one box, stretched to `size`.

    Each side of the window is 0.3 to 1 of the image's, and their ratio is within 2. It holds the
    centre of a box, and overlaps that box by an IoU drawn from 0, 0.1, 0.3, 0.5, 0.7 and 0.9. One
    time in seven, and where no box can be kept, the window is the whole image.

    Args:
        size: `n` or `(height, width)`.
        p: With probability `1 - p` the window is the whole image.

    Example:
        cells = gp.from_coco("instances.json", "scans").decode(64).batch(8)
        train = cells.augment(gp.RandomIoUCrop(48), min_box_visibility=0.3)
    """

    size: SizeLike
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("size", size_of)

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        # For an image with no boxes. The device stage adds the window that `iou_window` finds.
        rows, columns = self._output_size((height, width))
        return [[columns / width, 0, 0], [0, rows / height, 0]]

    def _output_size(self, size: Size) -> Size:
        return size_of("size", self.size)

    def _shows_fill(self, size: Size) -> bool:
        return False

    def _steps(self, draws: Draws) -> list[Step]:
        return [Step(self, draws, None)]  # every sample must get the new size


def iou_window(
    crop: RandomIoUCrop, draws: Draws, boxes: tf.Tensor, size: Size, least_visible: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """The corner and the extent of each sample's window: float32 `[batch, 2]`, with x first.

    Like SSD, it draws a new threshold when no try meets one. The last round takes any overlap.
    """
    frame, count = np.array(size[::-1], np.float32), _ROUNDS * _TRIES
    extents = tf.maximum(tf.floor(draws.uniform(0.3, 1.0, [count, 2]) * frame), 1.0)
    corners = tf.floor(draws.uniform(shape=[count, 2]) * (frame - extents + 1))
    corners = tf.minimum(corners, frame - extents)
    picks = draws.integers(len(_THRESHOLDS), [_ROUNDS])
    picks = tf.gather(picks, np.arange(count, dtype=np.int64) // _TRIES, axis=1)
    thresholds = tf.gather(_THRESHOLDS, picks) * np.float32(np.arange(count) < count - _TRIES)

    # From here on, [batch, tries, boxes] with x and y last.
    start, end = corners[:, :, None], (corners + extents)[:, :, None]
    low, high = tf.split(tf.cast(boxes, tf.float32)[:, None], 2, axis=-1)
    shared = tf.reduce_prod(tf.maximum(tf.minimum(end, high) - tf.maximum(start, low), 0.0), -1)
    own, window = tf.reduce_prod(high - low, -1), tf.reduce_prod(end - start, -1)
    centres = (low + high) / 2
    keeps = tf.reduce_all((centres > start) & (centres < end), -1)
    keeps &= (shared > 0) & (shared >= least_visible * own)
    keeps &= shared >= thresholds[..., None] * (own + window - shared)

    wide, tall = tf.unstack(extents, axis=-1)
    fits = tf.reduce_any(keeps, -1) & (wide <= 2 * tall) & (tall <= 2 * wide)
    fits &= branch(draws, 0).chance(crop.p * len(_THRESHOLDS) / (len(_THRESHOLDS) + 1))[:, None]
    turns = np.arange(count, dtype=np.float32)
    first = tf.reduce_min(tf.where(fits, turns, float(count)), axis=1, keepdims=True)
    is_first = tf.cast(tf.equal(first, turns), tf.float32)[..., None]
    corner, extent = (tf.reduce_sum(each * is_first, axis=1) for each in (corners, extents))
    return corner, tf.where(first < count, extent, frame)
