"""Boxes in a batch's frame, moved back through the device stage and `decode` to their files."""

from __future__ import annotations

import weakref
from collections.abc import Mapping as Entries
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base.draws import Draws, fold
from gpupipe.base.lanes import HOST
from gpupipe.decoding.codecs import Codecs, MaskFormat
from gpupipe.decoding.decoder import Decoder
from gpupipe.device.mapping import Mapping
from gpupipe.host.stages.order import crop_tries, patch_places
from gpupipe.plan.plan import Plan
from gpupipe.transforms import base
from gpupipe.transforms.detection import Mosaic, RandomIoUCrop

# Points along a box's sides, as shares of its width and height. `Elastic` bends the sides.
_TICKS = np.linspace(0, 1, 9, dtype=np.float32)
_ACROSS, _DOWN = np.array([(u, v) for u in _TICKS for v in _TICKS if {u, v} & {0, 1}]).T


class DrawnKeys:
    """The keys that delivered batches were drawn with, for as long as each batch's `index` lives.

    As an entry of their own, they would reach every model that takes the whole batch.
    """

    def __init__(self) -> None:
        self._noted: dict[int, tuple[weakref.ref[tf.Tensor], Any]] = {}

    def noting(self, augmented: base.Batch, keys: Any) -> base.Batch:
        if (index := augmented.get("index")) is not None:
            noted, place = self._noted, id(index)
            noted[place] = weakref.ref(index, lambda _: noted.pop(place, None)), keys
        return augmented

    def of(self, index: Any) -> Any:
        return self._noted.get(id(index), (None, None))[1]


DRAWN = DrawnKeys()


class SourceBoxes:
    """Draws again what moved each image, and decodes its file again for its size and turn."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._steps = [step for step in plan.augmentation.outline() if step.moves or step.mixes]
        for step in self._steps:
            if step.mixes or isinstance(step.transform, Mosaic | RandomIoUCrop):
                raise ValueError(
                    f"source_boxes can't undo {step.transform}, which depends on other samples or "
                    "on the true boxes. Evaluate with a loader that leaves it out."
                )
        self._streamed: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        if (decode := plan.recipe.decode) is not None:
            if decode.patch and (decode.patch.min_foreground or decode.patch.positive is not None):
                raise ValueError(
                    "source_boxes can't undo Patch(min_foreground=...) or positive=, which depend "
                    "on the pixels. Evaluate with a loader that leaves it out."
                )
            codecs = Codecs(decode, plan.source, MaskFormat(tf.uint8), True, plan.skips)
            decoder = Decoder(
                codecs, bool(plan.recipe.whole_size or (decode.crop and plan.recipe.cached_maps))
            )
            self._locate = tf.function(decoder.locate, autograph=False, reduce_retracing=True)

    def __call__(self, batch: Entries[str, Any], boxes: Any) -> np.ndarray:
        if not isinstance(batch, Entries) or "index" not in batch:
            raise TypeError('source_boxes takes the batch as the loader gave it, with its "index".')
        index, boxes = np.asarray(batch["index"]), np.asarray(boxes, np.float32)
        views, keys = self._plan.augmentation.views, self._keys(batch)
        index = index[: len(keys)]
        if boxes.ndim != 3 or (len(boxes), boxes.shape[2]) != (len(index) * views, 4):
            raise ValueError(
                f"boxes must be [{len(index) * views}, count, 4]: x0, y0, x1, y1 for each image of "
                f"the batch, padded with zeros. Got {list(boxes.shape)}."
            )
        with tf.device(HOST):
            parts = enumerate(np.split(boxes, views))
            return np.concatenate([self._view(index, keys, view, part) for view, part in parts])

    def _keys(self, batch: Entries[str, Any]) -> tf.Tensor:
        keys = batch["key"] if "key" in batch else DRAWN.of(batch["index"])
        if keys is not None:
            return tf.convert_to_tensor(keys)
        decode = self._plan.recipe.decode
        if (decode and (decode.crop or decode.patch)) or not all(
            step.is_fixed for step in self._steps
        ):
            raise ValueError(
                "The geometry is random, so source_boxes needs the very batch that the loader "
                'gave, or the one from host_dataset, whose "key" decided the draws.'
            )
        return tf.zeros([len(batch["index"]) // self._plan.augmentation.views], tf.int64)

    def _view(self, index: np.ndarray, keys: tf.Tensor, view: int, boxes: np.ndarray) -> np.ndarray:
        plan, augmentation, decode = self._plan, self._plan.augmentation, self._plan.recipe.decode
        size = decode.size if decode else tuple(plan.source.payload["image"].shape[:2])
        mapping = Mapping(size, size)
        draws = Draws(keys if augmentation.views == 1 else fold(keys, view))
        for step in base.unfold(augmentation.transforms, draws):
            mapping = mapping.then(step) if step.moves else mapping
        x0, y0, x1, y1 = np.split(boxes, 4, axis=-1)
        x, y = mapping.backward(
            *map(tf.constant, (x0 + (x1 - x0) * _ACROSS, y0 + (y1 - y0) * _DOWN))
        )
        points = np.stack([x, y], axis=-1).astype(np.float64)

        tries = (
            crop_tries(decode.crop, keys, augmentation.views)[view]
            if decode and decode.crop
            else None
        )
        if decode and decode.patch:
            tries = patch_places(keys, view)[:, 0]
        result = np.zeros_like(boxes)
        for row in np.flatnonzero(index >= 0):
            matrix, frame = np.eye(2, 3), np.array(size)
            if decode is not None:
                matrix, frame = self._placement(
                    int(index[row]), None if tries is None else tries[row]
                )
            back = (points[row] - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T
            back = np.clip(back, 0, frame[::-1])
            result[row] = np.concatenate([back.min(axis=1), back.max(axis=1)], axis=-1)
        return np.where(boxes.any(axis=-1, keepdims=True), result, np.float32(0))

    def _placement(self, index: int, tries: tf.Tensor | None) -> tuple[np.ndarray, np.ndarray]:
        """The matrix from the labels' frame to the decoded one, and the size of the first."""
        reader = self._plan.source.reader(in_sequence=False)
        if not reader.seeks and tries is None:
            # A stream can only be read from its start, so one pass serves all batches.
            if not self._streamed:
                for row, fetch in reader.each(self._plan.rows):
                    self._streamed[row] = self._located(fetch("image"), row, None)
            return self._streamed[index]
        fetch = next(fetch for row, fetch in reader.each(np.array([index])) if row == index)
        return self._located(fetch("image"), index, tries)

    def _located(self, image: Any, index: int, tries: tf.Tensor | None) -> Any:
        found = self._locate(tf.constant(image), tf.constant(index, tf.int64), tries)
        return tuple(np.asarray(each, np.float64) for each in found)
