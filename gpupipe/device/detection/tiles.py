"""A mosaic's frame: which sample each point shows, and where the samples' targets go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import Size
from gpupipe.device import sampling
from gpupipe.transforms.base import Batch, Step, per_sample
from gpupipe.transforms.fusion import computed_once
from gpupipe.transforms.mixing import joined_objects, partners, real_rows

_CENTRES = (0.3, 0.7)  # as a share of each side


@dataclass(frozen=True)
class MosaicTiles:
    """Top left, top right, bottom left, bottom right. The first is the sample itself."""

    rows: Sequence[tf.Tensor]  # for each tile, int64 [batch]: the sample that it shows
    centre: Sequence[tf.Tensor]  # x and y as shares of the frame, float32 [batch]
    chosen: tf.Tensor  # bool [batch]; the other samples are one tile that fills the frame
    instances: int  # the length of each sample's list of boxes, if masks hold rows of it; else 0

    @classmethod
    def drawn(cls, step: Step, batch: Batch, size: Size, has_instances: bool) -> MosaicTiles:
        real = real_rows(batch)
        chosen = step.only_for(real).chosen
        others, _ = partners(real, step.draws, 3)
        own = tf.range(tf.shape(real, out_type=tf.int64)[0])
        # On whole pixels, so that no pixel's centre lies on a seam.
        centre = [tf.floor(step.draws.uniform(*_CENTRES) * n + 0.5) / n for n in size[::-1]]
        centre = [tf.where(chosen, each, 1.0) for each in centre]
        return cls([own, *others], centre, chosen, batch["boxes"].shape[1] if has_instances else 0)

    def coordinates(self, batch: Batch, size: Size) -> Batch:
        """The four samples' boxes and keypoints, in the mosaic's frame."""
        batch = dict(batch)
        if "keypoints" in batch and batch["keypoints"].shape.rank == 3:
            batch["keypoints"] = batch["keypoints"][:, None]
        frame = np.array(size[::-1], np.float32)
        joined = joined_objects(batch, batch, self.rows[1:], self.chosen)
        centre = tf.stack(self.centre, axis=-1)[:, None]
        far = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], np.float32)
        scale, shift = centre + far * (1 - 2 * centre), far * centre * frame

        def placed(points: tf.Tensor) -> tf.Tensor:
            shape = [-1, 4] + [1] * (points.shape.rank - 3) + [2]
            a, b = (tf.reshape(tf.cast(v, points.dtype), shape) for v in (scale, shift))
            tiles = zip(*(tf.split(v, 4, axis=1) for v in (points, a, b)), strict=True)
            return tf.concat([part * factor + offset for part, factor, offset in tiles], axis=1)

        if "boxes" in joined:
            # What overhangs its own image would reach into a neighbour's tile.
            corners = tf.split(joined["boxes"], 2, axis=-1)
            inside = (tf.minimum(tf.maximum(each, 0), frame) for each in corners)
            joined["boxes"] = tf.concat([placed(each) for each in inside], axis=-1)
        if "keypoints" in joined:
            points, visible = tf.split(joined["keypoints"], [2, 1], axis=-1)
            seen = tf.reduce_all((points >= -0.01) & (points <= frame + 0.01), -1, keepdims=True)
            visible *= tf.cast(seen, visible.dtype)
            joined["keypoints"] = tf.concat([placed(points), visible], axis=-1)
        return joined

    def read(
        self,
        sampler: Callable[..., tf.Tensor],
        image: tf.Tensor,
        places: tuple[tf.Tensor, tf.Tensor],
        fill: str,
        value: Sequence[float],
        backend: sampling.Backend,
        is_mask: bool,
    ) -> tf.Tensor:
        """What `sampler` finds at `places`, which are pixel numbers of the mosaic."""
        x, right = self._along(places[0], image.shape[2], self.centre[0], fill, backend)
        y, below = self._along(places[1], image.shape[1], self.centre[1], fill, backend)
        a, b, c, d = _settled(self.rows)
        samples = tf.where(below, tf.where(right, d, c), tf.where(right, b, a))
        pixels = sampler(image, x, y, fill, value, backend, samples)
        if not (is_mask and self.instances):
            return pixels
        tile = tf.cast(right, tf.int64) + 2 * tf.cast(below, tf.int64)
        numbers = tf.cast(pixels, tf.int64)
        is_object = (numbers > 0) & (numbers <= self.instances)
        numbers = tf.where(is_object, numbers + tile[..., None] * self.instances, numbers)
        return tf.cast(numbers, pixels.dtype)

    def _along(
        self, places: tf.Tensor, length: int, share: tf.Tensor, fill: str, backend: sampling.Backend
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """On one axis: each place within its tile's image, and whether that tile is the second."""
        seam = tf.where(self.chosen, share * length, np.inf)
        last = tf.where(self.chosen, length - 1.0, np.inf)
        seam, last, *stretch = _settled([seam, last, 1 / share, 1 / tf.maximum(1 - share, 1e-6)])
        edges = sampling.bring_inside(places, length, fill) + 0.5
        # At a seam each tile repeats its own border, and only the outer sides fade into the fill.
        near = tf.minimum(tf.maximum(edges * stretch[0] - 0.5, -1.0), last)
        far = tf.maximum((edges - seam) * stretch[1] - 0.5, 0.0)
        # One table holds the place, and the tile in its sign. A second pass over the same numbers
        # might round a place into the other tile.
        signed = backend.tabled(tf.where(edges >= seam, -2 - far, near))
        is_far = signed < -1.5
        return tf.where(is_far, -2 - signed, signed), is_far


def _settled(values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """float32 `[batch, 1, 1]`, which XLA won't work out again, draws and all, for each pixel."""
    stored = computed_once(tf.stack([tf.cast(each, tf.float32) for each in values]))
    return [per_sample(each, 3) for each in tf.unstack(stored)]
