"""What a batch must look like before it is augmented."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.arguments import Size
from gpupipe.base.draws import Draws, fold
from gpupipe.base.schema import COORDINATES, PICTURES, Schema, looks_channels_first
from gpupipe.device import placement
from gpupipe.device.annotations import ANNOTATIONS
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.mapping import Mapping
from gpupipe.errors import warn
from gpupipe.transforms.base import Batch, unfold
from gpupipe.transforms.detection import Mosaic
from gpupipe.transforms.filters import Erase, GaussianNoise
from gpupipe.transforms.keep_target import KeepTarget
from gpupipe.transforms.output import Cast, Lambda, Rescale, scales_target
from gpupipe.transforms.scans import Standardize

_PROBES = 256  # samples that stand for "always"


def as_tensor(name: str, value: Any) -> tf.Tensor:
    try:
        return tf.convert_to_tensor(value)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f'The batch\'s "{name}" must be one dense array, but got a {type(value).__name__} that '
            "isn't. Give images one size, and pad boxes and keypoints to one count with zeros."
        ) from error


def check_batch(batch: Batch, schema: Schema, augmentation: Augmentation) -> bool:
    """Raise if `augmentation` can't run on the batch. False for features, which pass untouched."""
    if "image" not in batch:
        raise ValueError(f'The batch needs an "image", but has only {sorted(batch)}.')
    image = batch["image"]
    pixels = image.dtype in (tf.uint8, tf.uint16) or image.dtype.is_floating
    per_view = "image" in schema.along("view")
    if not pixels or image.shape.rank != 4 + per_view:
        if not augmentation.transforms and augmentation.views == 1:
            return False
        raise ValueError(
            "Transforms need images of shape [batch, height, width, channels] and type uint8, "
            f"uint16 or float, but got {image.shape} of {image.dtype.name}."
        )
    if not all(image.shape[1:].as_list()):
        raise ValueError(
            f"The images' height, width and channels must be known and above 0, but got "
            f"{image.shape}. Fix unknown ones with tf.ensure_shape."
        )
    needs_layout = not all(isinstance(each, Cast | Lambda) for each in augmentation.transforms)
    if needs_layout and looks_channels_first(image.shape[-3:]):
        raise ValueError(
            f"The images are {image.shape}, which looks channels-first, but transforms need "
            "[batch, height, width, channels]. Transpose them, as keras.layers.Permute((2, 3, 1)) "
            "does, and back afterwards."
        )
    if per_view and image.shape[1] != augmentation.views:
        raise ValueError(
            f"Images of {image.shape} must have views={augmentation.views} on their second axis."
        )
    _check_rows(batch, image.shape[:-3])
    _check_annotations(batch, image.shape[:-1])
    _check_fill(augmentation, image.dtype)
    if tf.is_tensor(batch.get("target")) and batch["target"].shape.rank is None:
        raise ValueError(
            'The "target" has an unknown rank, so it may or may not be an image. Fix its shape '
            "with tf.ensure_shape."
        )
    if "target" in batch and any(map(_keeps_target, augmentation.transforms)):
        raise ValueError(
            'KeepTarget makes the batch\'s "target", but it already has one. Leave KeepTarget out, '
            "or rename the field or column."
        )
    require_all_to_follow(schema, augmentation)
    return True


def require_all_to_follow(schema: Schema, augmentation: Augmentation) -> None:
    if schema.named("stray") and (augmentation.warps() or augmentation.mixes()):
        schema.require_no_stray("augment's geometry or mixing")


def require_target(schema: Schema, augmentation: Augmentation) -> None:
    """For a pipeline. An `Augmenter` may also be given images alone, as when it serves."""
    has_target = bool(schema.named("target"))
    for each in (step.transform for step in augmentation.outline()):
        has_target |= isinstance(each, KeepTarget)
        if scales_target(each) and not has_target:
            raise ValueError(
                f"{type(each).__name__}(target=True) scales a pair's second image, but there is "
                'none here. Give the source targets=, make a "target" in map, or leave it out.'
            )


def _check_rows(batch: Batch, lead: tf.TensorShape) -> None:
    """A single row would silently broadcast over the batch."""
    for name in ANNOTATIONS:
        shape = batch[name].shape if name in batch else None
        if shape is not None and not (shape.rank and shape[: lead.rank].is_compatible_with(lead)):
            raise ValueError(f"{name} must have a row for each of {lead} images, but got {shape}.")
    for name in ("key", "index"):
        given = as_tensor(name, batch[name]) if name in batch else None
        if given is None:
            continue
        if not (given.dtype.is_integer and given.shape.is_compatible_with(lead[:1])):
            raise ValueError(
                f'"{name}" decides each sample\'s draws, so it must be an integer for each, '
                f"but got {given.shape} of {given.dtype.name}. If it is something else, rename it."
            )


def _check_annotations(batch: Batch, frame: tf.TensorShape) -> None:
    lead = frame.rank - 2
    if "mask" in batch:
        shape = batch["mask"].shape
        known = shape.rank <= lead + 3 and all(shape[1:].as_list())
        if not (known and shape[: lead + 2].is_compatible_with(frame)):
            raise ValueError(
                f"The masks are {shape}, but must match the images' {frame}, "
                "with or without channels."
            )
    layouts = {"boxes": ("x0, y0, x1, y1", 4, [2]), "keypoints": ("x, y, visible", 3, [2, 3])}
    for name, (columns, count, ranks) in layouts.items():
        shape = batch[name].shape if name in batch else None
        if shape is not None and (shape.rank - lead not in ranks or shape[-1] != count):
            raise ValueError(f"{name} must be [batch, count, {count}]: {columns}. Got {shape}.")
    if "boxes" in batch and "box_labels" in batch:
        labels = batch["box_labels"]
        signed = labels.dtype.is_integer and not labels.dtype.is_unsigned
        if not (signed and labels.shape.is_compatible_with(batch["boxes"].shape[:-1])):
            raise ValueError(
                f"box_labels must be signed integers of shape {batch['boxes'].shape[:-1]}, with -1 "
                f"for padding, but got {labels.shape} of {labels.dtype.name}."
            )


def _keeps_target(transform: Any) -> bool:
    inner = getattr(transform, "transforms", ())
    return isinstance(transform, KeepTarget) or any(map(_keeps_target, inner))


def _check_fill(augmentation: Augmentation, dtype: tf.DType) -> None:
    value = augmentation.fill.value
    if dtype.is_floating or (min(value) >= 0 and max(value) <= 1):
        return
    if not isinstance(next(iter(augmentation.transforms), None), Rescale | Standardize):
        raise ValueError(
            f"fill_value is on the images' scale of 0 to 1, but got {value}. "
            f"Divide it by {dtype.max}."
        )


@tf.autograph.experimental.do_not_convert
def check_examples(augmentation: Augmentation, x: Collection[str], y: Collection[str]) -> None:
    """`x` and `y` name the entries that a model takes, and those that it is to predict."""
    steps, given = augmentation.outline(), augmentation.given
    mosaics = [step for step in steps if isinstance(step.transform, Mosaic)]
    for step in [*mosaics, *(step for step in steps if step.mixes)][:1]:
        mixed = [*given.named(*PICTURES, *COORDINATES), "index", "weight", *["label"] * step.mixes]
        for name in (name for name in (*y, *x) if name in given and name not in mixed):
            raise ValueError(
                f"{type(step.transform).__name__} puts several samples into one image, but "
                f"{name!r} stays that of the first, so the model would learn from pairs that don't "
                "match. Leave one of the two out."
            )
    for step in steps if "image" in y else ():
        if isinstance(step.transform, GaussianNoise | Erase):
            name = type(step.transform).__name__
            return warn(
                f'y="image" is the image after {name}, so the model would learn to copy its input. '
                f'Put gp.KeepTarget() before {name}, and give y="target".'
            )


def warn_of_aliasing(augmentation: Augmentation, frame: Size) -> None:
    """Bilinear sampling reads two pixels each way, so shrinking by more skips some."""
    shrink = lanes.eagerly(lambda: _least_shrink(augmentation, frame))
    if shrink > 2.001:
        warn(
            f"These transforms always shrink the {frame[0]} × {frame[1]} images by {shrink:.1f} "
            "times or more. The device's bilinear warp then skips pixels, which aliases. Shrink "
            "on the host instead: decode() to a smaller size, at most twice the result's."
        )


def _least_shrink(augmentation: Augmentation, frame: Size) -> float:
    """Of the warp that shrinks most, the source pixels that its mildest draw steps over."""
    worst = 0.0
    with tf.device(placement.HOST):
        steps = unfold(augmentation.transforms, Draws(fold(0, tf.range(_PROBES, dtype=tf.int64))))
        for moves, group in itertools.groupby(steps, lambda step: step.moves):
            if not moves:
                continue
            moving = list(group)
            mapping = functools.reduce(Mapping.then, moving, Mapping(frame, frame))
            frame = mapping.size
            if not (mapping.exact or any(step.averages for step in moving)):
                x, y = np.array([[[[0, 1, 0]]], [[[0, 0, 1]]]], np.float32)
                x, y = mapping.backward(
                    tf.constant(x + frame[1] / 2), tf.constant(y + frame[0] / 2)
                )
                strides = np.hypot(x[..., 1:] - x[..., :1], y[..., 1:] - y[..., :1])
                worst = max(worst, strides.max(axis=-1).min())
    return worst
