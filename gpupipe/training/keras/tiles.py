"""Predicting for whole images with a model that was trained on patches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import arguments
from gpupipe.base.arguments import Size
from gpupipe.base.lanes.keras_lanes import Model
from gpupipe.decoding.decoder import FRAME
from gpupipe.decoding.patches import Tiles
from gpupipe.device.augmenter import CheckedAugmenter
from gpupipe.host.built import Built
from gpupipe.host.cursor import Cursor
from gpupipe.host.datasets import HostDatasets
from gpupipe.loader import Loader, cursor_of
from gpupipe.training.keras import mistakes

# An image's index, its height and width with the tile's top and left, and the model's outputs.
_Tile = tuple[int, np.ndarray, Any]


def predict_tiles(model: Model, loader: Loader, overlap: int = 32) -> Iterator[Any]:
    """Yield each image's prediction at its full size, in the order of `table()`.

    The image is covered with tiles of the loader's patch size. They go through its `map` and its
    transforms, except the random ones, and the model's outputs are blended where tiles overlap.
    A sample that turns out bad, and is skipped, gives None.

    Args:
        model: Its outputs have the size of its input, or a whole multiple of it.
        loader: One with `decode(size, fit=gp.Patch())`. Its batch size counts tiles.
        overlap: How many pixels neighbouring tiles share, at least.
    """
    mistakes.check_call("predict_tiles", model, loader, {})
    built = cursor_of(loader).built
    decode = built.recipe.decode
    if decode is None or decode.patch is None:
        raise ValueError(
            "predict_tiles needs a loader with decode(size, fit=gp.Patch()), which gives the size "
            "of a tile. For images at one size, use gp.predict."
        )
    if arguments.whole_number("overlap", overlap, 0) >= min(decode.size):
        raise ValueError(
            f"overlap must be less than a tile's {min(decode.size)} pixels, not {overlap}."
        )
    mistakes.warn_if_rescaled_twice(model, built.plan)
    return _images(model, _tiling(built, overlap), decode.size, overlap)


def _images(model: Model, built: Built, size: Size, overlap: int) -> Iterator[Any]:
    def skipped_between(start: float, stop: float) -> Iterator[None]:
        found = (each.index for each in built.host.skipped.listed() if start < each.index < stop)
        return (None for index in found if index not in built.plan.source.defects)

    last, channel_axis = -1, 0 if built.plan.augmentation.is_channels_first() else -1
    for index, own in itertools.groupby(_predicted(model, built), lambda tile: tile[0]):
        yield from skipped_between(last, index) if index > last + 1 else ()
        yield _blended(own, size, overlap, channel_axis)
        last = index
    yield from skipped_between(last, np.inf)


def _tiling(built: Built, overlap: int) -> Built:
    recipe = built.recipe
    assert recipe.decode is not None
    fixed = tuple(step.transform for step in recipe.augmentation.outline() if step.is_fixed)
    augmentation = replace(recipe.augmentation, transforms=fixed, views=1)
    if moving := [step.transform for step in augmentation.outline() if step.moves]:
        raise ValueError(f"{moving[0]} changes the tiles' frame. Build a loader without it.")
    decode = replace(recipe.decode, fit=Tiles(overlap=overlap))
    plan = built.plan.in_source_order(
        recipe.batch_size, decode=decode, augmentation=augmentation, repeat=False
    )
    speed = replace(built.speed, num_parallel_calls=1, prefetch=0, read_threads=None)
    host = HostDatasets(plan, built.host.skipped)
    augmenter = CheckedAugmenter(host.augmentation, speed.engine, speed.device, recipe.batch_size)
    return replace(built, host=host, speed=speed, augmenter=augmenter)


def _predicted(model: Model, built: Built) -> Iterator[_Tile]:
    for batch in Cursor(built).epoch(0):
        outputs = model.predict_on_batch(batch["image"])
        for row, (index, place) in enumerate(
            zip(batch["index"].numpy(), batch[FRAME].numpy(), strict=True)
        ):
            yield index, place, tf.nest.map_structure(lambda rows, row=row: rows[row], outputs)


def _blended(tiles: Iterator[_Tile], size: Size, overlap: int, channel_axis: int) -> Any:
    def moved(part: np.ndarray, source: int, destination: int) -> np.ndarray:
        return np.moveaxis(part, source, destination) if part.ndim == 3 else part

    canvases: list[_Canvas] = []
    for _, place, outputs in tiles:
        parts = [moved(part, channel_axis, -1) for part in tf.nest.flatten(outputs)]
        canvases = canvases or [_Canvas(part.shape, size, place[:2], overlap) for part in parts]
        for canvas, part in zip(canvases, parts, strict=True):
            canvas.add(part, place[2:])
    return tf.nest.pack_sequence_as(
        outputs, [moved(canvas.mean(), -1, channel_axis) for canvas in canvases]
    )


class _Canvas:
    """One output for one image. A tile counts for less near its edges, where it saw less."""

    def __init__(self, shape: tuple[int, ...], size: Size, frame: np.ndarray, overlap: int) -> None:
        scale = self._scale = shape[0] // size[0] if shape else 0
        if not scale or shape[:2] != (size[0] * scale, size[1] * scale):
            raise ValueError(
                f"predict_tiles needs an output of the tile's {size[0]} × {size[1]} pixels, or a "
                f"whole multiple of that, but the model gives {shape} for each tile."
            )
        ramps = (np.arange(n, dtype=np.float32) + 0.5 for n in shape[:2])
        down, across = (
            np.minimum(ramp, ramp[::-1]).clip(max=overlap * scale or 0.5) for ramp in ramps
        )
        self._weight = np.outer(down, across).reshape(shape[:2] + (1,) * (len(shape) - 2))
        self._sum = np.zeros((*(frame * scale), *shape[2:]), np.float32)
        self._weights = np.zeros((*(frame * scale), *self._weight.shape[2:]), np.float32)

    def add(self, tile: np.ndarray, corner: np.ndarray) -> None:
        """The corner is negative where the image is smaller than a tile."""
        top, left = corner * self._scale
        where = np.s_[max(top, 0) : top + tile.shape[0], max(left, 0) : left + tile.shape[1]]
        rows, columns = self._sum[where].shape[:2]
        part = np.s_[max(-top, 0) :, max(-left, 0) :]
        weight = self._weight[part][:rows, :columns]
        self._sum[where] += tile[part][:rows, :columns].astype(np.float32) * weight
        self._weights[where] += weight

    def mean(self) -> np.ndarray:
        return np.divide(self._sum, self._weights, out=self._sum)
