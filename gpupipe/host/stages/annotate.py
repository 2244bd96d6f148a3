"""Adding what the source's table holds: labels, fields, boxes and keypoints."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge
from gpupipe.decoding.decoder import PLACEMENT
from gpupipe.device.annotations import COORDINATES, move_coordinates
from gpupipe.device.mapping import Mapping
from gpupipe.device.matrix import Matrix
from gpupipe.host.stages.base import Run, SampleStage, Setting, is_batched
from gpupipe.sources.reading import Sample
from gpupipe.sources.source import Objects


class Annotate(SampleStage):
    """It takes whole batches, unless the user's `map` needs each sample's labels before that."""

    name = "annotate"
    leaves_pixels = True

    def threads(self, run: Run) -> None:
        return None

    def apply(self, dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
        assert is_batched(dataset)
        return dataset.map(lambda batch: self.work(batch, run))

    def work(self, sample: Sample, run: Run) -> Sample:
        sample = sample | {
            as_field(name): tf.gather(bridge.constant(values), sample["index"])
            for name, values in self.plan.source.fields.items()
        }
        for name, columns in self.recipe.vectors.items():
            sample[name] = _vector([sample[as_field(c)] for c in columns], sample["index"])
        if self.plan.labels is not None:
            sample["label"] = self.plan.labels.encode(sample)
        return self._with_coordinates(sample) if PLACEMENT in sample else sample

    def _with_coordinates(self, sample: Sample) -> Sample:
        matrices, index = sample.pop(PLACEMENT), sample["index"]
        axes = matrices.shape.rank - 2  # in front: the batch's and the views', where there are any
        lead = tf.shape(matrices)[:axes]
        if (objects := self.plan.source.objects) is not None:
            index = index[..., None] if axes > index.shape.rank else index
            sample |= _objects_of(objects, tf.broadcast_to(index, lead))
        given = {name: sample[name] for name in COORDINATES if name in sample}
        flat = {name: tf.reshape(v, [-1, *v.shape[axes:]]) for name, v in given.items()}
        rows = [
            tf.unstack(row, axis=1) for row in tf.unstack(tf.reshape(matrices, [-1, 2, 3]), axis=1)
        ]
        assert self.plan.first_decode is not None
        size = self.plan.first_decode.size
        moved = move_coordinates(
            flat, Mapping(size, size, (Matrix.of(rows),)), self.plan.augmentation.rules
        )
        for name, value in moved.items():
            sample[name] = tf.reshape(value, tf.shape(given[name]))
            sample[name].set_shape(matrices.shape[:axes] + given[name].shape[axes:])
        return sample

    def describe(self, setting: Setting) -> str:
        source, labels = self.plan.source, self.plan.labels
        parts = [f"{labels.mode} labels"] if labels else []
        parts += ["boxes"] * (source.objects is not None) + [*source.fields, *self.recipe.vectors]
        return ", ".join(parts) or "nothing to add"


def as_field(name: str) -> str:
    """Batches have a `key` of their own, so the user's column of that name is renamed."""
    return f"{name}_field" if name == "key" else name


def _vector(columns: list[tf.Tensor], index: tf.Tensor) -> tf.Tensor:
    axes = index.shape.rank
    flat = (tf.reshape(c, [-1] * axes + [c.shape[axes:].num_elements()]) for c in columns)
    return tf.concat([tf.cast(column, tf.float32) for column in flat], -1)


def _objects_of(objects: Objects, index: tf.Tensor) -> Sample:
    """These samples' boxes and keypoints, padded to the most that any sample has."""
    room = max(int(np.diff(objects.offsets).max()), 1)
    offsets = bridge.constant(objects.offsets)
    rows = tf.gather(offsets, index)[..., None] + tf.range(room, dtype=tf.int64)
    rows = tf.where(rows < tf.gather(offsets, index + 1)[..., None], rows, len(objects.boxes))

    def padded(values: np.ndarray, padding: int = 0) -> tf.Tensor:
        spare_row = np.full((1, *values.shape[1:]), padding, values.dtype)
        return tf.gather(bridge.constant(np.concatenate([values, spare_row])), rows)

    found = {"boxes": padded(objects.boxes), "box_labels": padded(objects.labels, -1)}
    return found if objects.keypoints is None else found | {"keypoints": padded(objects.keypoints)}
