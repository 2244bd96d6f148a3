"""Choosing where a whole image's patches lie, by its mask, its boxes and its pixels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import tensorflow as tf

from gpupipe.base.schema import Schema
from gpupipe.decoding import patches, positives
from gpupipe.decoding.decoder import PLACEMENT
from gpupipe.decoding.options import DecodeOptions
from gpupipe.decoding.patches import Patch
from gpupipe.device.warp import white_of
from gpupipe.host.stages.annotate import objects_of
from gpupipe.sources.reading import Sample
from gpupipe.sources.source import Objects

_LEAST_TISSUE = 0.5  # of a patch, where a mask was to tell the foreground but is empty


@dataclass(frozen=True, eq=False)
class PatchPlaces:
    decode: DecodeOptions
    patch: Patch
    seed: int
    objects: Objects | None
    ignored: tuple[int, ...]  # a mask's values that are neither object nor background

    def check(self, schema: Schema) -> None:
        if self.patch.positive is not None and not (self.objects or {"mask", "boxes"} & {*schema}):
            raise ValueError(
                "Patch(positive=...) centres patches on labelled objects, but the source has no "
                "masks or boxes. Give it some, or use min_foreground, which goes by the pixels."
            )

    def corners(self, sample: Sample, places: tf.Tensor, epoch: tf.Tensor) -> tf.Tensor:
        """One for each row of `places`."""
        if self.patch.positive is not None:
            return self._some_on_objects(sample, places, epoch)
        if not self.patch.min_foreground:
            return patches.corners_at(places[:, 0], tf.shape(sample["image"])[:2], self.decode.size)
        if "mask" not in sample:
            return self._by_pixels(sample["image"], places)
        objects, least = (
            self._in_mask(sample["mask"], self.patch.background),
            self.patch.min_foreground,
        )
        return tf.cond(
            tf.reduce_any(objects),
            lambda: patches.corners_with_foreground(objects, places, self.decode.size, least),
            lambda: patches.corners_with_foreground(
                _tissue(sample["image"]), places, self.decode.size, max(least, _LEAST_TISSUE)
            ),
        )

    def _some_on_objects(self, sample: Sample, places: tf.Tensor, epoch: tf.Tensor) -> tf.Tensor:
        image, size = sample["image"], self.decode.size
        frame, last = tf.shape(image)[:2], places[:, -1]
        if "mask" in sample:
            # `background` is for the pixels here, unless the mask has no 0 to be its background.
            mask = sample["mask"]
            has_zero = ~tf.reduce_all(tf.cast(mask, tf.bool))
            level = tf.where(has_zero, 0, min(math.floor(self.patch.background), 127))
            objects = positives.objects_in(mask, level, self.ignored)
            centres = lambda: positives.pixels_of(objects, last)  # noqa: E731
        else:
            boxes = self._boxes(sample, frame)
            objects = positives.covered_by(boxes, frame)
            centres = lambda: positives.centres_of(boxes, last)  # noqa: E731
        share, elsewhere = self.patch.positive or 0, self._by_pixels(image, places, objects)
        chosen = positives.which_are_positive(
            share, places.shape[0], self.seed, epoch, sample["index"]
        )
        return tf.cond(
            tf.reduce_any(chosen) & tf.reduce_any(objects),
            lambda: tf.where(
                chosen[:, None], positives.corners_around(centres(), frame, size), elsewhere
            ),
            lambda: elsewhere,
        )

    def _boxes(self, sample: Sample, frame: tf.Tensor) -> tf.Tensor:
        """The real ones, in the whole image's pixels."""
        own = (
            sample
            if "boxes" in sample or not self.objects
            else objects_of(self.objects, sample["index"])
        )
        matrix, points = sample.get(PLACEMENT, tf.eye(2, 3)), tf.cast(own["boxes"], tf.float32)
        points = tf.reshape(points, [-1, 2, 1, 2])
        points = tf.reduce_sum(points * matrix[:, :2], -1) + matrix[:, 2]
        points = tf.clip_by_value(points, 0.0, tf.cast(frame[::-1], tf.float32))
        low, high = tf.reduce_min(points, 1), tf.reduce_max(points, 1)
        is_real = tf.reduce_all(high > low, 1) & (own.get("box_labels", 0) >= 0)
        return tf.boolean_mask(tf.concat([low, high], 1), is_real)

    def _in_mask(self, mask: tf.Tensor, background: float) -> tf.Tensor:
        top = 255 if mask.dtype.is_bool else mask.dtype.max
        self._require_below(
            max(dict(self.decode.mask_values or {0: top}).values()), background, "mask"
        )
        return positives.objects_in(mask, math.floor(background), self.ignored)

    def _by_pixels(
        self, image: tf.Tensor, places: tf.Tensor, avoided: tf.Tensor | None = None
    ) -> tf.Tensor:
        decode, level = self.decode, self.patch.background
        black, white = (decode.value_range or [(0, decode.max_value)])[0]
        white = tf.as_dtype(decode.dtype).max if white is None else white
        if level >= 1:
            self._require_below(white, level, "image")
        share = level if level < 1 else max(level - black, 0) / (white - black)
        threshold = share * white_of(image.dtype)
        threshold = math.floor(threshold + 0.5) if image.dtype.is_integer else threshold
        least = self.patch.min_foreground
        return patches.corners_with_foreground(
            image, places, decode.size, least, threshold, avoided
        )

    @staticmethod
    def _require_below(white: float, level: float, entry: str) -> None:
        if level >= white:
            raise ValueError(
                f"Patch's background is {level:g}, so nothing is foreground: the {entry}'s values "
                f"end at {white:g}. Lower it."
            )


def _tissue(image: tf.Tensor) -> tf.Tensor:
    """What is well above the darkest value, which noise in the air is not."""
    grey = tf.cast(image if image.shape.rank == 2 else tf.reduce_max(image, 2), tf.float32)
    darkest = tf.reduce_min(grey)
    return grey > darkest + (tf.reduce_mean(tf.reduce_mean(grey, 0)) - darkest) / 2
