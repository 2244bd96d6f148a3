"""Test-time augmentation: a model's outputs for several views of a sample, as one."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.draws import Draws, fold
from gpupipe.base.tracing import traced
from gpupipe.device import sampling
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.mapping import Mapping
from gpupipe.host.built import Built
from gpupipe.host.cursor import Cursor
from gpupipe.loader import Loader, cursor_of
from gpupipe.training.keras.layer import fixed_part
from gpupipe.transforms.base import unfold
from gpupipe.transforms.detection import RandomIoUCrop


class ViewMean:
    """Maps are first moved into the frame that the loader would give with nothing random."""

    def __init__(self, built: Built) -> None:
        plan, self._built = built.plan, built
        self._augmentation, steps = plan.augmentation, plan.augmentation.outline()
        self._layout = Layout.of(built)
        self._crops = plan.recipe.draws_window
        self._moves = self._crops or any(step.moves and not step.is_fixed for step in steps)
        if self._augmentation.joins():
            raise ValueError(
                "A mixed view shows other samples too, so it can't be averaged. Predict with a "
                "loader that doesn't mix."
            )

    def __call__(self, output: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """`output` is `[views, samples, ...]`, and `keys` are the samples'."""
        if self._moves and has_channels_first(output.shape[2:], self._frame, self._layout):
            return np.moveaxis(self._mean(np.moveaxis(output, 2, -1), keys), -1, 1)
        return self._mean(output, keys)

    def _mean(self, output: np.ndarray, keys: np.ndarray) -> np.ndarray:
        if not tf.as_dtype(output.dtype).is_floating:
            raise ValueError(
                f"gp.predict averages the views, but the model gives {output.dtype}. Let it give "
                "probabilities, and take their argmax afterwards."
            )
        if not (self._moves and len(keys) and is_map(output.shape[2:], self._frame)):
            scores = score_shapes(self._built)
            if self._moves and len(keys) and scores and output.shape[2:] not in scores:
                raise ValueError(
                    f"The model's output of {list(output.shape[2:])} may hold boxes or keypoints, "
                    "which differ from view to view and can't be averaged. Leave views out, or "
                    "call the model on each batch of the loader."
                )
            return output.mean(axis=0, dtype=np.float64).astype(output.dtype)
        if self._crops:
            raise ValueError(
                "The model gives maps, which can't be moved back out of decode's random crop. "
                "Decode whole images and put the crop in augment(...), or use gp.predict_tiles."
            )
        if any(isinstance(step.transform, RandomIoUCrop) for step in self._augmentation.outline()):
            raise ValueError(
                "The model gives maps, which can't be moved back out of RandomIoUCrop. Predict "
                "with a loader that leaves it out."
            )
        maps = output.reshape(*output.shape[:4], -1).astype(np.float32)
        mean = self._moved_back(maps, keys)
        return mean.numpy().reshape(output.shape[1:]).astype(output.dtype)

    @functools.cached_property
    def _frame(self) -> tuple[int, int]:
        """The size of the images that the model gets."""
        shape = self._built.augmented_spec["image"].shape
        height, width = shape[2:] if self._layout.is_channels_first else shape[1:3]
        return height, width

    @functools.cached_property
    def _moved_back(self) -> tf.types.experimental.GenericFunction:
        return traced(_mean_of_maps, self._augmentation, self._built.host.schema.frame)


def score_shapes(built: Built) -> tuple[tuple[int, ...], ...]:
    """Where the data has boxes or keypoints, the only outputs that are surely something else."""
    has_places = built.host.schema.named("boxes", "keypoints")
    return ((), (1,), (len(built.plan.classes or ()),)) if has_places else ()


class Layout(NamedTuple):
    """What the data says about how a model's output may be laid out."""

    is_channels_first: bool
    has_maps: bool

    @classmethod
    def of(cls, built: Built) -> Layout:
        has_maps = bool({"mask", "target"} & {*built.host.schema})
        return cls(built.plan.augmentation.is_channels_first(), has_maps)


def has_channels_first(shape: tuple[Any, ...], frame: tuple[int, int], layout: Layout) -> bool:
    """Whether an output is a map with its channels first. A flattened map is refused."""
    if len(shape) == 3:
        first, last = (None in s[:2] or is_map(s, frame) for s in ((*shape[1:], 1), shape))
        return first and (layout.is_channels_first or not last)
    pixels = frame[0] * frame[1]
    is_a_row = len(shape) == 1 and layout.has_maps and shape[0] and not shape[0] % pixels
    if pixels > 1 and (is_a_row or (len(shape) == 2 and pixels in shape and shape != frame)):
        raise ValueError(
            f"The model's output of {list(shape)} looks like a flattened map, which can't be "
            f"turned back. To predict, end the model with Reshape(({frame[0]}, {frame[1]}, -1))."
        )
    return False


def is_map(shape: tuple[int, ...], frame: tuple[int, int]) -> bool:
    """With the image's size, or with channels and the image's proportions."""
    if len(shape) < 3:
        return shape == frame
    height, width = frame
    return shape[0] * shape[1] > 1 and abs(shape[0] * width - shape[1] * height) < height + width


def without_views(loader: Loader) -> Loader:
    """The same samples with nothing random, for the pixels that no view shows."""
    built = cursor_of(loader).built
    asked = built.recipe.augmentation
    plain = replace(asked, transforms=fixed_part(asked), views=1)
    return Loader(
        Cursor(lanes.eagerly(lambda: built.with_plan(built.plan.changed(augmentation=plain))))
    )


def _mapping(augmentation: Augmentation, source: tuple[int, int], keys: tf.Tensor) -> Mapping:
    steps = (step for step in unfold(augmentation.transforms, Draws(keys)) if step.moves)
    return functools.reduce(Mapping.then, steps, Mapping(source, source))


def _mean_of_maps(
    augmentation: Augmentation, source: tuple[int, int], maps: tf.Tensor, keys: tf.Tensor
) -> tf.Tensor:
    """Each pixel's mean over the views that show it. NaN where none does."""
    plain = _mapping(replace(augmentation, transforms=fixed_part(augmentation)), source, keys)
    (rows, columns), zeros = maps.shape[2:4], tf.zeros_like(maps[0, ..., 0])
    down, across = plain.size[0] / rows, plain.size[1] / columns
    y = zeros + (tf.range(rows, dtype=tf.float32)[:, None] + 0.5) * down
    x = zeros + (tf.range(columns, dtype=tf.float32) + 0.5) * across
    points, moved, shown = plain.backward(x, y), [], []
    for view in range(augmentation.views):
        x, y = _mapping(augmentation, source, fold(keys, view)).forward(*points)
        x, y = tf.cast(x, tf.float32) / across, tf.cast(y, tf.float32) / down
        backend = sampling.Backend(fused=False, cpu=False)
        moved.append(sampling.bilinear(maps[view], x - 0.5, y - 0.5, "edge", [0.0], backend))
        shown.append((x >= 0) & (x <= columns) & (y >= 0) & (y <= rows))
    weights = tf.cast(tf.stack(shown), tf.float32)[..., None]
    return tf.reduce_sum(tf.stack(moved) * weights, axis=0) / tf.reduce_sum(weights, axis=0)
