"""A random crop whose window the host has drawn, but left for the device to cut.

The result is what cutting the window first and warping it afterwards would give, in one resample.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import Size
from gpupipe.device import sampling
from gpupipe.device.annotations import warp_mask
from gpupipe.device.mapping import Mapping
from gpupipe.device.matrix import Matrix
from gpupipe.device.warp import Fill, to_unit, warp_image, white_of
from gpupipe.transforms.base import Batch

# A host batch's entry: each window's top, left, height and width, as shares of the image's sides.
# With several views it has an axis for them, after the batch's.
WINDOW = "crop_window"


def window_mapping(windows: tf.Tensor, whole: Size, size: Size) -> Mapping:
    """From the `whole` images to their windows, stretched to `size`."""
    top, left, height, width = tf.unstack(tf.cast(windows, tf.float64), axis=1)
    tall, wide = (
        n / tf.maximum(share, 1e-6) for n, share in zip(size, (height, width), strict=True)
    )
    rows = [[wide / whole[1], 0, -left * wide], [0, tall / whole[0], -top * tall]]
    return Mapping(whole, size, (Matrix.of(rows),), exact=False)


def warp_window(
    batch: Batch, window: Mapping, rest: Mapping, fill: Fill, backend: sampling.Backend
) -> Batch:
    """The image and any mask, through `window` and then through the `rest` of the geometry."""
    first = window.matrices[0].then(rest.matrices[0])
    both = replace(window, size=rest.size, matrices=(first, *rest.matrices[1:]), fields=rest.fields)
    if rest.shows_fill and fill.mode != "constant":
        return _repeating_the_edges(batch, window, rest, fill.mode, backend)
    moved = {"image": warp_image(batch["image"], both, fill, backend)}
    if "mask" in batch:
        moved["mask"] = warp_mask(batch["mask"], both, fill, backend)
    return _filled_outside(moved, rest, fill) if rest.shows_fill else moved


def _filled_outside(moved: Batch, rest: Mapping, fill: Fill) -> Batch:
    """Covers what lies beyond the window, though the whole image has pixels there."""
    (x, y), (height, width) = rest.source_pixels(), rest.source
    across, down = (
        tf.minimum(tf.maximum(tf.minimum(v + 1, n - v), 0.0), 1.0)
        for v, n in ((x, width), (y, height))
    )
    share = (across * down)[..., None]
    filled = {"image": moved["image"] * share}
    if any(fill.value):
        filled["image"] += (1 - share) * np.array(fill.value, np.float32)
    if "mask" in moved:
        mask, inside = moved["mask"], tf.minimum(across, down) >= 0.5
        inside = inside if mask.shape.rank == 3 else inside[..., None]
        # A GPU can choose only between values of a wide type.
        wide = mask if mask.dtype.is_floating else tf.cast(mask, tf.int64)
        outside = tf.constant(fill.mask_value, wide.dtype)
        filled["mask"] = tf.cast(tf.where(inside, wide, outside), mask.dtype)
    return filled


def _repeating_the_edges(
    batch: Batch, window: Mapping, rest: Mapping, mode: str, backend: sampling.Backend
) -> Batch:
    """Reflects at the window's edges, or extends them, and not the whole image's."""
    (x, y), (height, width) = rest.source_pixels(), rest.source
    x, y = sampling.bring_inside(x, width, mode), sampling.bring_inside(y, height, mode)
    x, y = (v - 0.5 for v in window.backward(x + 0.5, y + 0.5))
    pixels = sampling.bilinear(batch["image"], x, y, "edge", [0.0], backend)
    moved = {"image": to_unit(pixels, white_of(batch["image"].dtype))}
    if "mask" in batch:
        mask = batch["mask"]
        planes = mask if mask.shape.rank == 4 else mask[..., None]
        planes = sampling.nearest(planes, x, y, "edge", [0], backend)
        moved["mask"] = planes if mask.shape.rank == 4 else planes[..., 0]
    for name, value in moved.items():
        value.set_shape([batch[name].shape[0], *rest.size, *batch[name].shape[3:]])
    return moved
