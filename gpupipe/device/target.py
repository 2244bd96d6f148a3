"""A second image, `target`, which geometry moves with the first and colour leaves alone."""

from __future__ import annotations

from collections.abc import Mapping as Entries
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.device import sampling
from gpupipe.device.annotations import warp_mask
from gpupipe.device.mapping import Field, Mapping
from gpupipe.device.matrix import Matrix
from gpupipe.device.warp import Fill, warp_image, white_of
from gpupipe.device.window import warp_window
from gpupipe.transforms.keep_target import holds_classes, in_type


@dataclass(frozen=True)
class Pair:
    """What a pipeline knows of a `target` that is a second image."""

    scale: int = 1  # its sides over the image's
    from_files: bool = False  # if so it becomes 0 to 1; an array keeps its type and scale


def has_pair(batch: Entries[str, Any], pair: Pair | None) -> bool:
    """Whether `target` is an image. It is also a common name for a label, which passes by."""
    if pair is not None or "target" not in batch:
        return "target" in batch
    image, target = (tuple(getattr(batch.get(name), "shape", ())) for name in ("image", "target"))
    frame = len(image) - 1
    return frame >= 3 and len(target) - frame in (0, 1) and target[1:frame] == image[1:frame]


def warp_target(
    target: tf.Tensor,
    window: Mapping | None,
    mapping: Mapping,
    fill: Fill,
    backend: sampling.Backend,
) -> tf.Tensor:
    """Through any `window` and then `mapping`, in its own type and scale."""
    dtype, scale = target.dtype, target.shape[1] // (window or mapping).source[0]
    planes = target if target.shape.rank == 4 else tf.expand_dims(target, -1)
    if len(fill.value) != planes.shape[3]:
        fill = replace(fill, value=(float(np.mean(fill.value)),))
    mapping, window = _enlarged(mapping, scale), window and _enlarged(window, scale)
    if holds_classes(dtype):
        if window is None:
            return warp_mask(target, mapping, fill, backend)
        both = {"image": tf.cast(planes, tf.float32), "mask": target}
        return warp_window(both, window, mapping, fill, backend)["mask"]
    if window is None:
        moved = warp_image(planes, mapping, fill, backend)
    else:
        moved = warp_window({"image": planes}, window, mapping, fill, backend)["image"]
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
