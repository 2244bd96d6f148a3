"""Cutting patches from whole images: where one decode serves several, or they must be searched for.

A single patch from anywhere needs none of this, and is cut by the decoder itself.
"""

from __future__ import annotations

import math
import re

import tensorflow as tf

from gpupipe.base.bridge import without
from gpupipe.decoding import patches
from gpupipe.decoding.decoder import FRAME, PLACEMENT
from gpupipe.decoding.resize import centred
from gpupipe.device.annotations import COORDINATES
from gpupipe.host.stages.base import HostStage, Run, SampleStage, Setting
from gpupipe.host.stages.decode import Decode
from gpupipe.host.stages.order import echoed, patch_places
from gpupipe.plan.plan import Plan
from gpupipe.sources.reading import Sample

# A packed entry's name says what it holds, such as "whole image uint16 x1".
_PACKED = re.compile(r"whole (\w+) (\w+)(?: x(\d+))?")


def of_each_patch(plan: Plan) -> tuple[str, ...]:
    """With `echo`, these entries have a value for each use of a sample, along their first axis."""
    return (*plan.pictures, PLACEMENT) if plan.defers_patches else ()


class DecodePatches(Decode):
    """Decodes and cuts in one call, so that no queue holds whole images."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._cut = CutPatches(plan)

    def work(self, sample: Sample, run: Run) -> Sample:
        return self._cut.work(super().work(sample, run), run)

    def describe(self, setting: Setting) -> str:
        return f"{super().describe(setting)}; {self._cut.describe(setting)}"


class DecodePacked(Decode):
    """Whole images differ in shape, so for a cache each becomes one string of bytes."""

    def work(self, sample: Sample, run: Run) -> Sample:
        sample = super().work(sample, run)
        for name in sample.keys() & self.plan.pictures:
            planes = sample.pop(name)
            channels = "".join(f" x{count}" for count in planes.shape[2:])
            sample[f"whole {name} {planes.dtype.name}{channels}"] = tf.io.serialize_tensor(planes)
        return sample


class CutPatches(SampleStage):
    name = "patch"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert plan.recipe.decode is not None and plan.recipe.decode.patch is not None
        self._decode, self._patch = plan.recipe.decode, plan.recipe.decode.patch

    def threads(self, run: Run) -> tf.Tensor:
        return run.decoding_calls

    def work(self, sample: Sample, run: Run) -> Sample:
        sample, size = _unpacked(sample), self._decode.size
        frame = tf.shape(sample["image"])[:2]
        if isinstance(self._patch, patches.Tiles):
            corners = patches.grid(frame, size, self._patch.overlap)
            starts = corners - tf.maximum(size - frame, 0) // 2
            places = tf.concat([tf.zeros_like(starts) + frame, starts], 1)
            return sample | self._cut(sample, corners) | {FRAME: places}

        uses, views = self.recipe.echo, self.plan.augmentation.views
        keys = sample["key"][None]
        if uses > 1:
            keys = echoed(keys, tf.range(uses, dtype=tf.int64))[0]
        places = tf.stack([patch_places(keys, view) for view in range(views)], 1)
        cut = self._cut(sample, self._corners(sample, tf.reshape(places, [-1, *places.shape[2:]])))
        lead = [count for count in (uses, views) if count > 1]
        cut = {name: tf.reshape(value, [*lead, *value.shape[1:]]) for name, value in cut.items()}
        if views > 1:
            cut |= {name: tf.stack([sample[name]] * views) for name in sample.keys() & COORDINATES}
        return sample | cut

    def _corners(self, sample: Sample, places: tf.Tensor) -> tf.Tensor:
        decode, patch = self._decode, self._patch
        if not patch.min_foreground:
            return patches.corners_at(places[:, 0], tf.shape(sample["image"])[:2], decode.size)
        planes, level = sample.get("mask", sample["image"]), patch.background
        planes = tf.cast(planes, tf.uint8) if planes.dtype.is_bool else planes
        if "mask" in sample:
            white = max(dict(decode.mask_values or {0: planes.dtype.max}).values())
            threshold = math.floor(level)
        else:
            white = decode.max_value or planes.dtype.max
            threshold = math.floor((level if level < 1 else level / white) * planes.dtype.max + 0.5)
        if level >= white:
            raise ValueError(
                f"Patch's background is {level:g}, so nothing is foreground: the "
                f"{'mask' if 'mask' in sample else 'image'}'s values end at {white:g}. Lower it."
            )
        planes = planes if planes.shape.rank == 3 else planes[..., None]
        return patches.corners_with_foreground(
            planes, threshold, places, decode.size, patch.min_foreground
        )

    def _cut(self, sample: Sample, corners: tf.Tensor) -> Sample:
        """The entries that differ from one patch to the next, with a row for each corner."""
        size, fill = self._decode.size, self.plan.augmentation.fill.mask_value
        names = sample.keys() & self.plan.pictures

        def one(name: str, corner: tf.Tensor) -> tf.Tensor:
            scale = self._decode.target_scale if name == "target" else 1
            (top, left), (rows, columns) = tf.unstack(corner * scale), (n * scale for n in size)
            window = sample[name][top : top + rows, left : left + columns]
            return centred(window, size, fill if name == "mask" else 0, scale)

        cut = tf.map_fn(
            lambda corner: {name: one(name, corner) for name in names},
            corners,
            fn_output_signature={name: sample[name].dtype for name in names},
        )
        if PLACEMENT in sample:
            margin = tf.maximum(size - tf.shape(sample["image"])[:2], 0) // 2
            shifts = tf.cast(margin - corners, tf.float32)[:, ::-1, None]
            cut[PLACEMENT] = sample[PLACEMENT] + shifts * [0.0, 0.0, 1.0]
        return cut

    def describe(self, setting: Setting) -> str:
        count = self.recipe.echo * self.plan.augmentation.views
        return f"{count} from each whole image"


class EachTile(HostStage):
    """Makes a sample of each tile. Its `FRAME` is its image's size, and then its own corner."""

    name = "tiles"

    def apply(self, dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
        names = (*of_each_patch(self.plan), FRAME)

        def tiles(sample: Sample) -> tf.data.Dataset:
            own = {name: sample[name] for name in names if name in sample}
            shared = without(sample, *own)
            return tf.data.Dataset.from_tensor_slices(own).map(lambda tile: shared | tile)

        return dataset.flat_map(tiles)

    def describe(self, setting: Setting) -> str:
        return "one by one"


def _unpacked(sample: Sample) -> Sample:
    sample = dict(sample)
    for found in filter(None, map(_PACKED.fullmatch, list(sample))):
        planes = tf.io.parse_tensor(sample.pop(found[0]), tf.as_dtype(found[2]))
        planes.set_shape([None, None, int(found[3])] if found[3] else [None, None])
        sample[found[1]] = planes
    return sample
