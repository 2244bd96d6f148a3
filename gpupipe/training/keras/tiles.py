"""Predicting for whole images with a model that was trained on patches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import arguments
from gpupipe.base.arguments import Size
from gpupipe.base.lanes.keras_lanes import BACKEND, Model
from gpupipe.decoding.decoder import FRAME
from gpupipe.decoding.patches import Tiles
from gpupipe.device.augmenter import CheckedAugmenter
from gpupipe.host.built import Built
from gpupipe.host.cursor import Cursor
from gpupipe.host.datasets import HostDatasets
from gpupipe.loader import Loader, cursor_of
from gpupipe.training.keras import mistakes
from gpupipe.training.keras.symmetries import Tta, averaged

# An image's index, its height and width with the tile's top and left, and the model's outputs.
_Tile = tuple[int, np.ndarray, Any]


def predict_tiles(
    model: Model, loader: Loader, overlap: int = 32, *, tta: Tta = None
) -> Iterator[Any]:
    """Yield each image's prediction at its full size, in the order of `table()`.

    The image is covered with tiles of the loader's patch size. They go through its `map` and its
    transforms, except the random ones, and the model's outputs are blended where tiles overlap. A
    sample that turns out bad, and is skipped, gives None.

    Args:
        model: An output with its input's size, or a whole multiple or fraction of that, gives an
            image of that scale. Any other, such as class scores, gives `[rows, columns, ...]` with
            a value for each tile.
        loader: One with `decode(size, fit=gp.Patch())`. Its batch size counts tiles.
        overlap: How many pixels neighbouring tiles share, at least.
        tta: The views of each tile to average, as in `gp.predict`.

    Example:
        scans = gp.from_folder("scans").take(2).decode(32, fit=gp.Patch()).batch(8).build()
        for scores in gp.predict_tiles(model, scans, overlap=8):
            print(scores.shape)

    Notes:
        - It holds one image at a time. Where tiles overlap, each counts for less towards its edge.
        - For a smaller output, the overlap is rounded so that tiles start on its cells, and the
          image's size is rounded up. For one value a tile, tiles start `size - overlap` apart, and
          the last of each row and column ends at the edge.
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
    if built.plan.augmentation.views > 1:
        raise ValueError(
            "predict_tiles leaves out all that is random, so its views would be alike. Leave views "
            'out, and give it tta="mirror", "flips" or "dihedral".'
        )
    mistakes.warn_if_rescaled_twice(model, built.plan)
    tiling = _tiling(built, overlap)
    model = averaged(model, tta, tiling)
    if (aligned := _aligned(model, tiling, decode.size, overlap)) != overlap:
        tiling = _tiling(built, aligned)
    return _images(model, tiling, decode.size, aligned)


def _aligned(model: Model, built: Built, size: Size, overlap: int) -> int:
    """An overlap with which the tiles start on the cells of every output that is smaller."""
    image = built.augmented_spec["image"]
    outputs = _outputs(model, built, np.zeros(image.shape, image.dtype.as_numpy_dtype))
    cell = math.lcm(
        *(_scale(each.shape[1:], size).denominator for each in tf.nest.flatten(outputs))
    )
    aligned = -(-overlap // cell) * cell
    return aligned if aligned < min(size) else overlap // cell * cell


def _outputs(model: Model, built: Built, images: tf.Tensor) -> Any:
    """With their channels last."""
    outputs = model.predict_on_batch(images)
    if not built.plan.augmentation.is_channels_first():
        return outputs
    return tf.nest.map_structure(lambda it: np.moveaxis(it, 1, -1) if it.ndim == 4 else it, outputs)


def _scale(shape: tuple[int, ...], size: Size) -> Fraction:
    """An output's size over its tile's. 0 if it is one value for the whole tile."""
    if len(shape) < 2 or shape[:2] == (1, 1):
        return Fraction(0)
    scale = Fraction(shape[0], size[0])
    if shape[1] != size[1] * scale or 1 not in (scale.numerator, scale.denominator):
        raise ValueError(
            f"predict_tiles needs an output of the tile's {size[0]} × {size[1]} pixels, a whole "
            f"multiple or fraction of that, or one value for it, but the model gives {shape}. "
            'Use padding="same", and a tile that its strides divide.'
        )
    return scale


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
    loader = Loader(Cursor(built))
    for batch in loader.jax() if BACKEND == "jax" else loader.epoch(0):
        outputs = _outputs(model, built, batch["image"])
        for row, (index, place) in enumerate(
            zip(np.asarray(batch["index"]), np.asarray(batch[FRAME]), strict=True)
        ):
            yield index, place, tf.nest.map_structure(lambda rows, row=row: rows[row], outputs)


def _blended(tiles: Iterator[_Tile], size: Size, overlap: int, channel_axis: int) -> Any:
    canvases: list[_Canvas | _Grid] = []
    for _, place, outputs in tiles:
        parts = tf.nest.flatten(outputs)
        canvases = canvases or [
            _Canvas(part.shape, size, place[:2], overlap) if _scale(part.shape, size) else _Grid()
            for part in parts
        ]
        for canvas, part in zip(canvases, parts, strict=True):
            canvas.add(part, place[2:])
    means = (canvas.mean() for canvas in canvases)
    laid_out = [np.moveaxis(each, -1, channel_axis) if each.ndim == 3 else each for each in means]
    return tf.nest.pack_sequence_as(outputs, laid_out)


class _Grid:
    """One output for one image, where that is a single value or vector for each tile."""

    def __init__(self) -> None:
        self._rows: dict[int, list[np.ndarray]] = {}

    def add(self, tile: np.ndarray, corner: np.ndarray) -> None:
        self._rows.setdefault(int(corner[0]), []).append(tile[0, 0] if tile.ndim > 1 else tile)

    def mean(self) -> np.ndarray:
        return np.array([*self._rows.values()], np.float32)


class _Canvas:
    """One output for one image. A tile counts for less near its edges, where it saw less."""

    def __init__(self, shape: tuple[int, ...], size: Size, frame: np.ndarray, overlap: int) -> None:
        scale = self._scale = _scale(shape, size)
        ramps = (np.arange(n, dtype=np.float32) + 0.5 for n in shape[:2])
        down, across = (
            np.minimum(ramp, ramp[::-1]).clip(max=float(overlap * scale) or 0.5) for ramp in ramps
        )
        self._weight = np.outer(down, across).reshape(shape[:2] + (1,) * (len(shape) - 2))
        self._sum = np.zeros((*self._in_cells(frame), *shape[2:]), np.float32)
        self._weights = np.zeros((*self._in_cells(frame), *self._weight.shape[2:]), np.float32)

    def _in_cells(self, pixels: np.ndarray) -> list[int]:
        return [math.ceil(each * self._scale) for each in pixels.tolist()]

    def add(self, tile: np.ndarray, corner: np.ndarray) -> None:
        """The corner is negative where the image is smaller than a tile."""
        top, left = self._in_cells(corner)
        where = np.s_[max(top, 0) : top + tile.shape[0], max(left, 0) : left + tile.shape[1]]
        rows, columns = self._sum[where].shape[:2]
        part = np.s_[max(-top, 0) :, max(-left, 0) :]
        weight = self._weight[part][:rows, :columns]
        self._sum[where] += tile[part][:rows, :columns].astype(np.float32) * weight
        self._weights[where] += weight

    def mean(self) -> np.ndarray:
        return np.divide(self._sum, self._weights, out=self._sum)
