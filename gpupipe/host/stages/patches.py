"""Cutting patches from whole images: where one decode serves several, or they must be searched for.

A single patch from anywhere needs none of this, and is cut by the decoder itself.
"""

from __future__ import annotations

import tensorflow as tf

from gpupipe.base.bridge import without
from gpupipe.base.schema import Axis, Entry, Schema, axes_of
from gpupipe.decoding import patches
from gpupipe.decoding.decoder import FRAME, PLACEMENT, framed
from gpupipe.decoding.resize import centred
from gpupipe.host.stages.base import HostStage, Run, SampleStage, Setting
from gpupipe.host.stages.order import echoed, patch_places
from gpupipe.host.stages.patch_places import PatchPlaces
from gpupipe.plan.identity import describe
from gpupipe.sources.reading import Sample


class CutPatches(SampleStage):
    """Cuts a patch for each use of a sample and each of its views, or else every tile."""

    name = "patch"

    def __init__(self, places: PatchPlaces, uses: int, views: int) -> None:
        self._places, self._decode, self._patch = places, places.decode, places.patch
        self._uses, self._views = uses, views

    def output(self, schema: Schema) -> Schema:
        self._places.check(schema)
        if not isinstance(self._patch, patches.Tiles):
            return framed(schema, self._decode, axes_of(use=self._uses, view=self._views))
        axes = (Axis("tile", None),)
        place = Entry("internal", tf.int32, (4,), axes)
        return framed(schema, self._decode, axes).adding({FRAME: place})

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        size, frame = self._decode.size, tf.shape(sample["image"])[:2]
        made = self.output(schema)
        if isinstance(self._patch, patches.Tiles):
            corners = patches.grid(frame, size, self._patch.overlap)
            starts = corners - tf.maximum(size - frame, 0) // 2
            places = tf.concat([tf.zeros_like(starts) + frame, starts], 1)
            return sample | self._cut(sample, made, corners) | {FRAME: places}

        keys = sample["key"][None]
        if self._uses > 1:
            keys = echoed(keys, tf.range(self._uses, dtype=tf.int64))[0]
        places = tf.stack([patch_places(keys, view) for view in range(self._views)], 1)
        corners = self._places.corners(
            sample, tf.reshape(places, [-1, *places.shape[2:]]), run.epoch
        )
        cut = self._cut(sample, made, corners)
        return sample | {name: tf.reshape(v, made[name].spec.shape) for name, v in cut.items()}

    def _cut(self, sample: Sample, made: Schema, corners: tf.Tensor) -> Sample:
        """The entries that differ from one patch to the next, with a row for each corner."""
        size = self._decode.size

        def one(name: str, corner: tf.Tensor) -> tf.Tensor:
            scale = made[name].scale
            (top, left), (rows, columns) = tf.unstack(corner * scale), (n * scale for n in size)
            window = sample[name][top : top + rows, left : left + columns]
            return centred(window, size, made[name].pad, scale)

        cut = tf.map_fn(
            lambda corner: {name: one(name, corner) for name in made.pictures},
            corners,
            fn_output_signature={name: made[name].dtype for name in made.pictures},
        )
        if PLACEMENT in made:
            margin = tf.maximum(size - tf.shape(sample["image"])[:2], 0) // 2
            shifts = tf.cast(margin - corners, tf.float32)[:, ::-1, None]
            cut[PLACEMENT] = sample.get(PLACEMENT, tf.eye(2, 3)) + shifts * [0.0, 0.0, 1.0]
        return cut

    def describe(self, setting: Setting) -> str:
        count, (height, width) = self._uses * self._views, self._decode.size
        return f"{count} of {height} × {width} from each whole image, by {describe(self._patch)}"


class EachTile(HostStage):
    """Makes a sample of each tile. Its `FRAME` is its image's size, and then its own corner."""

    name = "tiles"
    needs_pixels = True

    def output(self, schema: Schema) -> Schema:
        return schema.without_axis("tile")

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        def tiles(sample: Sample) -> tf.data.Dataset:
            own = {name: sample[name] for name in schema.along("tile")}
            shared = without(sample, *own)
            return tf.data.Dataset.from_tensor_slices(own).map(lambda tile: shared | tile)

        return dataset.flat_map(tiles)

    def describe(self, setting: Setting) -> str:
        return "one by one"
