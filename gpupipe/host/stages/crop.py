"""A random crop that the decoder doesn't cut, because a cache, an echo or a map comes first."""

from __future__ import annotations

from dataclasses import replace

import tensorflow as tf

from gpupipe.base.bridge import without
from gpupipe.base.schema import COORDINATES, Entry, Schema, axes_of
from gpupipe.decoding import filters, resize
from gpupipe.decoding.decoder import FRAME, PLACEMENT, framed, join_views, scale_of_target
from gpupipe.decoding.options import DecodeOptions
from gpupipe.decoding.target import fit_target
from gpupipe.device.annotations import AnnotationRules, move_coordinates, warp_mask
from gpupipe.device.sampling import Backend
from gpupipe.device.target import warp_target
from gpupipe.device.warp import Fill
from gpupipe.device.window import WINDOW, window_mapping
from gpupipe.host.stages.annotate import moved_entry
from gpupipe.host.stages.base import HostStage, Run, SampleStage, Setting
from gpupipe.host.stages.order import crop_tries
from gpupipe.plan.identity import describe
from gpupipe.sources.reading import Sample
from gpupipe.transforms import crops
from gpupipe.transforms.keep_target import holds_classes


class FitWhole(SampleStage):
    """Does to whole pictures what the decoder would have: cuts their windows, or stretches them."""

    name = "crop"

    def __init__(self, options: DecodeOptions, views: int) -> None:
        self._options, self._views = options, views if options.crop else 1

    def output(self, schema: Schema) -> Schema:
        fitted = framed(schema, self._options, axes_of(view=self._views))
        return fitted.without(FRAME) if self._options.crop else fitted

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        options = replace(self._options, target_scale=scale_of_target(schema, self._options))
        frame, mirrored = tf.cast(tf.shape(sample["image"])[:2], tf.float32), sample[FRAME][2:]
        if options.crop is None:
            whole = self._fitted(sample, schema, options, tf.zeros([2]), frame)
            return sample | whole | {FRAME: tf.concat([frame, mirrored], 0)}
        windows = _windows(options.crop, sample["key"][None], self._views, frame[None], mirrored)
        views = [self._fitted(sample, schema, options, at[0], size[0]) for at, size in windows]
        return without(sample, FRAME) | join_views(views, views[0])

    def _fitted(
        self,
        sample: Sample,
        schema: Schema,
        options: DecodeOptions,
        corner: tf.Tensor,
        extent: tf.Tensor,
    ) -> Sample:
        planes, upright = {k: _with_channels(sample[k]) for k in schema.pictures}, tf.constant(1)
        frame = tf.cast(tf.shape(sample["image"])[:2], tf.float32)
        pixels = resize.sliced(options, planes["image"], corner, extent)
        cut = resize.Cut(pixels, frame, corner, extent, upright)
        fits = {
            "image": lambda _: resize.fit_image(options, cut),
            "mask": lambda mask: resize.fit_mask(options, cut, mask, schema.mask_fill, upright),
            "target": lambda target: fit_target(options, cut, target, upright)[0],
        }
        fitted = {name: _shaped_like(schema[name], fits[name](planes[name])) for name in planes}
        if schema.named(*COORDINATES):
            fitted[PLACEMENT] = resize.placement(options, cut, upright)
        return fitted

    def describe(self, setting: Setting) -> str:
        return "{} × {}, fit={}".format(*self._options.size, describe(self._options.fit))


class DrawWindows(HostStage):
    """Draws the very windows that the decoder would have cut, from each image's true size."""

    name = "crop"
    leaves_pixels = takes_blocks = True

    def __init__(self, options: DecodeOptions, views: int, is_cut_here: bool) -> None:
        self._options, self._views, self._is_cut_here = options, views, is_cut_here

    def output(self, schema: Schema) -> Schema:
        schema.require_no_stray("decode's crop")
        window = Entry("internal", tf.float32, (4,), axes_of(view=self._views))
        return replace(schema.without(FRAME).adding({WINDOW: window}), window=self._options.size)

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        return dataset.map(self._with_windows)

    def _with_windows(self, batch: Sample) -> Sample:
        assert self._options.crop is not None
        frame, mirrored = tf.split(batch[FRAME], 2, axis=1)
        windows = _windows(self._options.crop, batch["key"], self._views, frame, mirrored)
        shares = [tf.concat([corner / frame, extent / frame], 1) for corner, extent in windows]
        joined = shares[0] if len(shares) == 1 else tf.stack(shares, 1)
        return without(batch, FRAME) | {WINDOW: joined}

    def describe(self, setting: Setting) -> str:
        where = "below" if self._is_cut_here else "in the device's resample"
        return "draws {} for {} × {}; it is cut {}".format(
            describe(self._options.fit), *self._options.size, where
        )


class CutWindows(SampleStage):
    """Cuts them on the host after all, for a `map` or for a filter that the device lacks."""

    name = "crop"

    def __init__(self, options: DecodeOptions, fill: Fill, rules: AnnotationRules) -> None:
        self._options, self._fill, self._rules = options, fill, rules

    def output(self, schema: Schema) -> Schema:
        axes, size = schema[WINDOW].axes, self._options.size
        cut = {name: schema[name].resized(size, axes) for name in schema.pictures}
        cut |= {name: moved_entry(schema[name], axes) for name in schema.named(*COORDINATES)}
        return replace(schema.without(WINDOW).adding(cut), window=None)

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        windows = tf.unstack(tf.reshape(sample[WINDOW], [-1, 4]))
        views = [self._cut(sample, schema, window) for window in windows]
        return without(sample, WINDOW) | join_views(views, views[0])

    def _cut(self, sample: Sample, schema: Schema, window: tf.Tensor) -> Sample:
        mapping = window_mapping(window[None], tuple(sample["image"].shape[:2]), self._options.size)
        cut = {name: sample[name][None] for name in schema.named(*COORDINATES)}
        cut |= move_coordinates(cut, mapping, self._rules)
        for name in schema.pictures:
            entry, way = schema[name], (mapping, self._fill, Backend(fused=False))
            if entry.role == "mask":
                cut[name] = warp_mask(sample[name][None], *way)
            elif entry.role == "target" and holds_classes(entry.dtype):
                cut[name] = warp_target(sample[name][None], None, *way)
            else:
                cut[name] = self._stretched(sample[name], entry, window)[None]
        return {name: value[0] for name, value in cut.items()}

    def _stretched(self, pixels: tf.Tensor, entry: Entry, window: tf.Tensor) -> tf.Tensor:
        made = entry.resized(self._options.size, ())
        corner, extent = (part * entry.shape[:2] for part in tf.split(window, 2))
        size = tf.constant(made.shape[:2])
        stretched = filters.resample(self._options, _with_channels(pixels), corner, extent, size)
        return tf.reshape(stretched, made.shape)

    def describe(self, setting: Setting) -> str:
        return "cuts each window"


def _windows(
    crop: crops.RandomResizedCrop,
    keys: tf.Tensor,
    views: int,
    frame: tf.Tensor,
    mirrored: tf.Tensor,
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """For each view, the samples' corners and extents in their upright images."""
    windows = (crops.window(crop, tries, frame[:, None]) for tries in crop_tries(crop, keys, views))
    # The decoder places a window in the image as it is stored, and turns it afterwards.
    return [(tf.where(mirrored > 0, frame - at - extent, at), extent) for at, extent in windows]


def _with_channels(pixels: tf.Tensor) -> tf.Tensor:
    return pixels if pixels.shape.rank == 3 else pixels[..., None]


def _shaped_like(entry: Entry, planes: tf.Tensor) -> tf.Tensor:
    return planes if len(entry.shape) == 3 else planes[..., 0]
