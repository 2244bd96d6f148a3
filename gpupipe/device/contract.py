"""What a batch must look like before it is augmented."""

from __future__ import annotations

import tensorflow as tf

from gpupipe.device.stage import Stage
from gpupipe.transforms.base import Batch
from gpupipe.transforms.output import Rescale


def check_batch(batch: Batch, stage: Stage) -> bool:
    """Raise if `stage` can't run on the batch. False for features, which pass untouched."""
    if "image" not in batch:
        raise ValueError(f'The batch needs an "image", but has only {sorted(batch)}.')
    image = batch["image"]
    pixels = image.dtype in (tf.uint8, tf.uint16) or image.dtype.is_floating
    per_view = stage.views > 1 and image.shape.rank == 5
    if not pixels or image.shape.rank != 4 + per_view:
        if not stage.transforms and stage.views == 1:
            return False
        raise ValueError(
            "Transforms need images of shape [batch, height, width, channels] and type uint8, "
            f"uint16 or float, but got {image.shape} of {image.dtype.name}."
        )
    if None in image.shape[1:]:
        raise ValueError(
            f"The images' height, width and channels must be known, but got {image.shape}. "
            "Fix them with tf.ensure_shape."
        )
    _check_targets(batch, image.shape[:-1])
    _check_fill(stage, image.dtype)
    return True


def _check_targets(batch: Batch, frame: tf.TensorShape) -> None:
    lead = frame.rank - 2
    if "mask" in batch and not batch["mask"].shape[: lead + 2].is_compatible_with(frame):
        raise ValueError(
            f"The masks are {batch['mask'].shape}, but must match the images' {frame}, "
            "with or without channels."
        )
    layouts = {"boxes": ("x0, y0, x1, y1", 4, [2]), "keypoints": ("x, y, visible", 3, [2, 3])}
    for name, (columns, count, ranks) in layouts.items():
        shape = batch[name].shape if name in batch else None
        if shape is not None and (shape.rank - lead not in ranks or shape[-1] != count):
            raise ValueError(f"{name} must be [batch, count, {count}]: {columns}. Got {shape}.")
    if "boxes" in batch and "box_labels" in batch:
        labels = batch["box_labels"]
        if labels.dtype.is_unsigned or not labels.shape.is_compatible_with(
            batch["boxes"].shape[:-1]
        ):
            raise ValueError(
                f"box_labels must be signed integers of shape {batch['boxes'].shape[:-1]}, with -1 "
                f"for padding, but got {labels.shape} of {labels.dtype.name}."
            )


def _check_fill(stage: Stage, dtype: tf.DType) -> None:
    value = stage.fill.value
    if dtype.is_floating or (min(value) >= 0 and max(value) <= 1):
        return
    if not isinstance(next(iter(stage.transforms), None), Rescale):
        raise ValueError(
            f"fill_value is on the images' scale of 0 to 1, but got {value}. "
            f"Divide it by {dtype.max}."
        )
