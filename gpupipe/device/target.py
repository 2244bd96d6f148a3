"""A second image, `target`, which geometry moves with the first and colour leaves alone."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import tensorflow as tf

from gpupipe.device import sampling
from gpupipe.device.mapping import Field, Mapping
from gpupipe.device.matrix import Matrix
from gpupipe.device.warp import Fill, white_of
from gpupipe.device.window import warp_pixels
from gpupipe.transforms.keep_target import holds_classes, in_type


def warp_target(
    target: tf.Tensor,
    window: Mapping | None,
    mapping: Mapping,
    fill: Fill,
    backend: sampling.Backend,
    fineness: int = 1,
) -> tf.Tensor:
    """Through any `window` and then `mapping`, in its own type and scale."""
    dtype, scale = target.dtype, target.shape[1] // (window or mapping).source[0]
    planes = target if target.shape.rank == 4 else tf.expand_dims(target, -1)
    if len(fill.value) != planes.shape[3]:
        fill = replace(fill, value=(float(np.mean(fill.value)),))
    way = window and _enlarged(window, scale), _enlarged(mapping, scale), fill, backend
    if holds_classes(dtype):
        return warp_pixels({"mask": target}, *way)["mask"]
    moved = warp_pixels({"image": planes}, *way, fineness)["image"]
    moved = in_type(moved * white_of(dtype) if dtype.is_integer else moved, dtype)
    return moved if target.shape.rank == 4 else tf.squeeze(moved, -1)


def _enlarged(mapping: Mapping, scale: int) -> Mapping:
    """The same map, between frames that are `scale` times as large."""
    if scale == 1:
        return mapping
    up = Matrix.of([[scale, 0, 0], [0, scale, 0]])

    def enlarged(field: Field) -> Field:
        def offsets(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            dx, dy = field(x / scale, y / scale)
            return dx * scale, dy * scale

        return offsets

    return replace(
        mapping,
        source=(mapping.source[0] * scale, mapping.source[1] * scale),
        size=(mapping.size[0] * scale, mapping.size[1] * scale),
        matrices=tuple(up.inverse().then(matrix).then(up) for matrix in mapping.matrices),
        fields=tuple(map(enlarged, mapping.fields)),
    )
