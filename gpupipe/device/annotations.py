"""Masks, boxes and keypoints, moved by the same map as their image."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base.schema import COORDINATES
from gpupipe.device import sampling
from gpupipe.device.mapping import Mapping
from gpupipe.device.warp import Fill
from gpupipe.transforms.base import Batch, per_sample

ANNOTATIONS = ("mask", *COORDINATES)

# In pixels. Rounding must not push what lies on the frame's edge out of it, nor pull it in.
_ROUNDING = 1e-2


@dataclass(frozen=True)
class AnnotationRules:
    min_box_visibility: float = 0.1
    keypoint_pairs: tuple[tuple[int, int], ...] = ()
    instances: bool = False  # whether a mask holds 1 + the row of each pixel's box


def warp_mask(
    mask: tf.Tensor, mapping: Mapping, fill: Fill, backend: sampling.Backend
) -> tf.Tensor:
    """`[batch, height, width]`, with or without channels."""
    dtype = mask.dtype
    least, most = (0, 1) if dtype.is_bool else (dtype.min, dtype.max)
    if not dtype.is_floating and not least <= fill.mask_value <= most:
        raise ValueError(
            f"mask_fill={fill.mask_value} doesn't fit masks of type {dtype.name}. "
            f"Choose a value from {least} to {most}."
        )
    if not backend.fused and dtype == tf.int32:
        # Even reshaping int32 would take it to host memory.
        return tf.cast(warp_mask(tf.cast(mask, tf.int64), mapping, fill, backend), dtype)
    planes = mask if mask.shape.rank == 4 else tf.expand_dims(mask, -1)
    mode = fill.mode_for(mapping)
    moved = mapping.read(sampling.nearest, planes, mode, [fill.mask_value], backend, is_mask=True)
    moved = moved if mask.shape.rank == 4 else tf.squeeze(moved, -1)
    # tf.ensure_shape is an op, and would take a bool mask to host memory.
    moved.set_shape([mask.shape[0], *mapping.size, *mask.shape[3:]])
    return moved


def move_coordinates(batch: Batch, mapping: Mapping, rules: AnnotationRules) -> Batch:
    """Those of `boxes`, `box_labels` and `keypoints` that the batch has, moved."""
    moved = {}
    if "boxes" in batch:
        moved["boxes"], kept = _move_boxes(batch["boxes"], mapping, rules.min_box_visibility)
        if "box_labels" in batch:
            labels = tf.cast(batch["box_labels"], tf.int64)
            kept &= labels >= 0
            labels = tf.where(kept, labels, tf.constant(-1, tf.int64))
            moved["box_labels"] = tf.cast(labels, batch["box_labels"].dtype)
        moved["boxes"] = tf.where(kept[..., None], moved["boxes"], tf.zeros_like(moved["boxes"]))
    if "keypoints" in batch:
        moved["keypoints"] = _move_keypoints(batch["keypoints"], mapping, rules.keypoint_pairs)
    return moved


def whole_boxes(batch: Batch, mapping: Mapping) -> tf.Tensor:
    """The moved boxes before they are clipped. Padding is zeros."""
    whole, real = _around_outlines(batch["boxes"], mapping)
    if "box_labels" in batch:
        real &= tf.cast(batch["box_labels"], tf.int64) >= 0
    return tf.stack(whole, axis=-1) * tf.cast(real, whole[0].dtype)[..., None]


def _precise(coordinates: tf.Tensor) -> tf.Tensor:
    return coordinates if coordinates.dtype == tf.float64 else tf.cast(coordinates, tf.float32)


def _sides(mapping: Mapping, dtype: tf.DType) -> list[tf.Tensor | int]:
    """The frame's height and width. Those of a whole image are known only at run time."""
    return [tf.cast(side, dtype) if tf.is_tensor(side) else side for side in mapping.size]


def _around_outlines(boxes: tf.Tensor, mapping: Mapping) -> tuple[list[tf.Tensor], tf.Tensor]:
    """x0, y0, x1, y1 around each moved outline, and whether the box is one."""
    boxes = _precise(boxes)
    x0, y0, x1, y1 = tf.split(boxes, 4, axis=-1)
    # Straight edges stay straight under a matrix, so the corners are enough.
    ticks = np.linspace(0, 1, 9 if mapping.fields else 2)
    outline = [(u, v) for u in ticks for v in ticks if u in (0, 1) or v in (0, 1)]
    u, v = np.array(outline, boxes.dtype.as_numpy_dtype).T
    x, y = mapping.forward(x0 * (1 - u) + x1 * u, y0 * (1 - v) + y1 * v)
    whole = [extreme(v, axis=-1) for extreme in (tf.reduce_min, tf.reduce_max) for v in (x, y)]
    # A box with no area is padding, though a rotation would give a line some.
    return whole, tf.squeeze((x1 > x0) & (y1 > y0), -1)


def _move_boxes(boxes: tf.Tensor, mapping: Mapping, least: float) -> tuple[tf.Tensor, tf.Tensor]:
    """The boxes around the moved outlines, clipped, and whether enough of each is in view."""
    whole, real = _around_outlines(boxes, mapping)
    limits = _sides(mapping, whole[0].dtype)[::-1] * 2
    seen = [tf.minimum(tf.maximum(v, 0), n) for v, n in zip(whole, limits, strict=True)]
    (width, height), (across, down) = ((b[2] - b[0], b[3] - b[1]) for b in (whole, seen))
    enough = (across + _ROUNDING) * (down + _ROUNDING) >= least * width * height
    return tf.stack(seen, axis=-1), real & enough & (tf.minimum(across, down) > _ROUNDING)


def _move_keypoints(
    keypoints: tf.Tensor, mapping: Mapping, pairs: tuple[tuple[int, int], ...]
) -> tf.Tensor:
    """`[batch, points, 3]`, or `[batch, objects, points, 3]`."""
    single = keypoints.shape.rank == 3
    points = _precise(tf.expand_dims(keypoints, 1) if single else keypoints)
    x, y, visible = tf.unstack(points, axis=-1)
    x, y = mapping.forward(x, y)
    height, width = _sides(mapping, x.dtype)
    inside = (tf.minimum(x, y) >= -_ROUNDING) & (tf.maximum(x - width, y - height) <= _ROUNDING)
    points = tf.stack([x, y, visible * tf.cast(inside, visible.dtype)], axis=-1)
    if pairs:
        mirrored = per_sample(tf.convert_to_tensor(mapping.handedness() < 0))
        swapped = tf.gather(points, _partners(pairs, points.shape[2]), axis=2)
        points = tf.where(mirrored, swapped, points)
    return tf.squeeze(points, 1) if single else points


def _partners(pairs: tuple[tuple[int, int], ...], count: int | None) -> np.ndarray:
    if count is None:
        raise ValueError(
            "keypoint_pairs needs a known number of keypoints. Fix it with tf.ensure_shape."
        )
    if np.max(pairs) >= count:
        raise ValueError(f"keypoint_pairs names point {np.max(pairs)}, but there are only {count}.")
    partners = np.arange(count, dtype=np.int64)
    for left, right in pairs:
        partners[left], partners[right] = right, left
    return partners
