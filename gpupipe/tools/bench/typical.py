"""The recipe that stands in for the user's own, where a command is given only data."""

from __future__ import annotations

import contextlib

import tensorflow as tf

from gpupipe.decoding.libraries import fallback
from gpupipe.errors import DataError
from gpupipe.pipeline import Pipeline, recipe_of
from gpupipe.transforms.crops import RandomResizedCrop
from gpupipe.transforms.geometry import FlipLeftRight, Rotate
from gpupipe.transforms.output import Normalize

CROP, ROTATE, NORMALIZE = RandomResizedCrop(), Rotate(15), Normalize()
_SIDE, _LOOKED_AT = 224, 8


def typical_size(data: Pipeline) -> tuple[int, int]:
    """224², unless the images are smaller than that."""
    source = recipe_of(data).source
    spec, sizes = source.payload["image"], []
    if spec.dtype != tf.string and spec.shape.rank and None not in spec.shape[:2]:
        sizes.append((spec.shape[0], spec.shape[1]))
    for _, read in source.peek(_LOOKED_AT) if spec.dtype == tf.string else ():
        with contextlib.suppress(DataError, fallback.UnreadableImage, ImportError):
            info = fallback.describe_image(read("image", -1), max_pixels=_SIDE**4)
            sizes.append((info.height, info.width))
    largest = max(sizes, key=max, default=(_SIDE, _SIDE))
    return largest if max(largest) < _SIDE else (_SIDE, _SIDE)


def typical_pipeline(data: Pipeline, size: tuple[int, int], batch: int) -> Pipeline:
    """Shuffle, random resized crop, flip, rotation and normalisation."""
    decoded = data.shuffle().decode(size, fit=CROP)
    return decoded.batch(batch).augment(FlipLeftRight(), ROTATE, NORMALIZE)
