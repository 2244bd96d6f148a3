"""A random crop that was put off, so that a cached or echoed image gets a new one each time."""

from __future__ import annotations

import tensorflow as tf

from gpupipe.base.arguments import Size
from gpupipe.base.bridge import without
from gpupipe.decoding.decoder import FRAME, join_views
from gpupipe.device.annotations import COORDINATES, move_coordinates, warp_mask
from gpupipe.device.sampling import Backend
from gpupipe.device.target import warp_target
from gpupipe.device.window import WINDOW, window_mapping
from gpupipe.host.stages.base import HostStage, Run, SampleStage, Setting
from gpupipe.host.stages.order import crop_tries
from gpupipe.plan.identity import describe
from gpupipe.sources.reading import Sample
from gpupipe.transforms import crops
from gpupipe.transforms.keep_target import holds_classes, in_type


class DrawWindows(HostStage):
    """Draws the very windows that the decoder would have cut, from each image's true size."""

    name = "crop"
    leaves_pixels = True

    def apply(self, dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
        return dataset.map(self._with_windows)

    def _with_windows(self, batch: Sample) -> Sample:
        assert self.recipe.decode is not None and self.recipe.decode.crop is not None
        crop, (frame, mirrored) = self.recipe.decode.crop, tf.split(batch[FRAME], 2, axis=1)
        windows = []
        for tries in crop_tries(crop, batch["key"], self.plan.augmentation.views):
            corner, extent = crops.window(crop, tries, frame[:, None])
            # The decoder places a window in the image as it is stored, and turns it afterwards.
            corner = tf.where(mirrored > 0, frame - corner - extent, corner)
            windows.append(tf.concat([corner / frame, extent / frame], 1))
        joined = windows[0] if len(windows) == 1 else tf.stack(windows, 1)
        return without(batch, FRAME) | {WINDOW: joined}

    def describe(self, setting: Setting) -> str:
        assert self.recipe.decode is not None
        where = "below, for map" if self.plan.late_maps else "in the device's resample"
        return "draws {} for {} × {}; it is cut {}".format(
            describe(self.recipe.decode.fit), *self.recipe.decode.size, where
        )


class CutWindows(SampleStage):
    """Cuts them on the host after all, because the user's `map` must see the cropped image."""

    name = "crop"

    def work(self, sample: Sample, run: Run) -> Sample:
        windows = tf.unstack(tf.reshape(sample[WINDOW], [self.plan.augmentation.views, 4]))
        views = [self._cut(without(sample, WINDOW), window) for window in windows]
        return join_views(views, self.plan.pair is not None)

    def _cut(self, sample: Sample, window: tf.Tensor) -> Sample:
        assert self.recipe.decode is not None
        image, size, augmentation = sample["image"], self.recipe.decode.size, self.plan.augmentation
        mapping = window_mapping(window[None], tuple(image.shape[:2]), size)
        given = {name: sample[name][None] for name in COORDINATES if name in sample}
        cut = move_coordinates(given, mapping, augmentation.rules)
        if "mask" in sample:
            cut["mask"] = warp_mask(
                sample["mask"][None], mapping, augmentation.fill, Backend(fused=False)
            )
        cut["image"] = self._stretched(image, window, size)
        if (
            not self.plan.pair
            and "target" in sample
            and sample["target"].shape[:2] == image.shape[:2]
        ):
            raise ValueError(
                'A "target" image from map(cached=True) can\'t follow the crop into a later map. '
                "Make it in that later map, or with gp.KeepTarget()."
            )
        if pair := self.plan.pair:
            target = sample["target"]
            if holds_classes(target.dtype):
                cut["target"] = warp_target(
                    target[None], None, mapping, augmentation.fill, Backend(False)
                )
            else:
                planes = target if target.shape.rank == 3 else target[..., None]
                planes = self._stretched(
                    planes, window, (size[0] * pair.scale, size[1] * pair.scale)
                )
                cut["target"] = planes if target.shape.rank == 3 else planes[..., 0]
        return sample | {name: value[0] for name, value in cut.items()}

    def _stretched(self, image: tf.Tensor, window: tf.Tensor, size: Size) -> tf.Tensor:
        assert self.recipe.decode is not None
        stretch = size / window[2:]
        pixels = tf.raw_ops.ScaleAndTranslate(
            images=image[None],
            size=size,
            scale=stretch / image.shape[:2].as_list(),
            translation=-window[:2] * stretch,
            kernel_type="triangle",
            antialias=self.recipe.decode.antialias,
        )
        return tf.ensure_shape(in_type(pixels, image.dtype), [1, *size, image.shape[2]])

    def describe(self, setting: Setting) -> str:
        return "cuts each window"
