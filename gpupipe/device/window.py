"""A random crop whose window the host has drawn, but left for the device to cut.

The result is what cutting the window first and warping it afterwards would give, in one resample.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import Size
from gpupipe.base.bridge import without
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


def warp_pixels(
    batch: Batch,
    window: Mapping | None,
    rest: Mapping,
    fill: Fill,
    backend: sampling.Backend,
    fineness: int = 1,
) -> Batch:
    """Any image and any mask, through `window` and then through the `rest` of the geometry.

    Each pixel of the image is the mean of `fineness` samples each way.
    """
    if fineness > 1:
        moved = warp_pixels(without(batch, "image"), window, rest, fill, backend)
        fine = warp_pixels({"image": batch["image"]}, window, rest.finer(fineness), fill, backend)
        (rows, columns), channels = rest.size, batch["image"].shape[3]
        cells = tf.reshape(fine["image"], [-1, rows, fineness, columns, fineness, channels])
        return moved | {"image": tf.reduce_mean(cells, [2, 4])}
    both = rest
    if window is not None:
        if rest.shows_fill and fill.mode != "constant":
            return _repeating_the_edges(batch, window, rest, fill.mode, backend)
        matrices = (window.matrices[0].then(rest.matrices[0]), *rest.matrices[1:])
        both = replace(window, size=rest.size, matrices=matrices, fields=rest.fields)
    warps = {"image": warp_image, "mask": warp_mask}
    moved = {k: warp(batch[k], both, fill, backend) for k, warp in warps.items() if k in batch}
    return _filled_outside(moved, rest, fill) if window and rest.shows_fill else moved


def _filled_outside(moved: Batch, rest: Mapping, fill: Fill) -> Batch:
    """Covers what lies beyond the window, though the whole image has pixels there."""
    (x, y), (height, width) = rest.source_pixels(), rest.source
    across, down = (
        tf.minimum(tf.maximum(tf.minimum(v + 1, n - v), 0.0), 1.0)
        for v, n in ((x, width), (y, height))
    )
    filled = {}
    if "image" in moved:
        share = (across * down)[..., None]
        filled["image"] = moved["image"] * share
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
    moved = {}
    if "image" in batch:
        pixels = sampling.bilinear(batch["image"], x, y, "edge", [0.0], backend)
        moved["image"] = to_unit(pixels, white_of(batch["image"].dtype))
    if "mask" in batch:
        mask = batch["mask"]
        planes = mask if mask.shape.rank == 4 else mask[..., None]
        planes = sampling.nearest(planes, x, y, "edge", [0], backend)
        moved["mask"] = planes if mask.shape.rank == 4 else planes[..., 0]
    for name, value in moved.items():
        value.set_shape([batch[name].shape[0], *rest.size, *batch[name].shape[3:]])
    return moved
