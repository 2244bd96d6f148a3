"""Adding what the source's table holds, and moving boxes and keypoints into the image's frame."""

from __future__ import annotations

import math
from collections.abc import Mapping as Entries
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge
from gpupipe.base.schema import COORDINATES, Axis, Entry, Schema
from gpupipe.decoding.decoder import PLACEMENT
from gpupipe.device.annotations import AnnotationRules, move_coordinates
from gpupipe.device.mapping import Mapping
from gpupipe.device.matrix import Matrix
from gpupipe.host.stages.base import Run, SampleStage, Setting, is_batched
from gpupipe.sources.reading import Sample
from gpupipe.sources.source import Labels, Objects


@dataclass(frozen=True, eq=False)
class Columns:
    """What is looked up by a sample's index."""

    fields: Entries[str, np.ndarray]
    vectors: Entries[str, tuple[str, ...]]
    labels: Labels | None
    objects: Objects | None
    per_pixel: Sequence[str]  # the fields that have a value for each pixel of their files
    is_stretched: bool  # whether the whole image fills the frame

    def output(self, schema: Schema) -> Schema:
        specs = {
            as_field(name): tf.TensorSpec(v.shape[1:], tf.string if v.dtype == object else v.dtype)
            for name, v in self.fields.items()
        }
        known = schema.specs | specs
        for name, columns in self.vectors.items():
            specs[name] = tf.TensorSpec([sum(math.prod(known[as_field(c)].shape) for c in columns)])
        if self.labels is not None:
            specs["label"] = self.labels.spec(known.get("label", tf.TensorSpec([])).shape)
        if (objects := self.objects) is not None:
            for name, (values, _) in _tables(objects).items():
                specs[name] = tf.TensorSpec([_room(objects), *values.shape[1:]], values.dtype)
        schema = schema.receiving(specs).changing(list(self.per_pixel), role="stray")
        return schema.after_decoding([*map(as_field, self.fields)], self.is_stretched)

    def added_to(self, sample: Sample) -> Sample:
        index = sample["index"]
        sample = sample | {
            as_field(name): tf.gather(bridge.constant(values), index)
            for name, values in self.fields.items()
        }
        for name, columns in self.vectors.items():
            sample[name] = _vector([sample[as_field(c)] for c in columns], index)
        if self.labels is not None:
            sample["label"] = self.labels.encode(sample)
        return sample if self.objects is None else sample | objects_of(self.objects, index)


class Annotate(SampleStage):
    """It takes whole batches, unless the user's `map` needs each sample's labels before that."""

    name = "annotate"
    leaves_pixels = takes_blocks = True
    needs_pixels = False

    def __init__(self, columns: Columns | None, rules: AnnotationRules) -> None:
        """With no `columns` they have been added already, and a window was cut since."""
        self._columns, self._rules = columns, rules

    def output(self, schema: Schema) -> Schema:
        schema = self._columns.output(schema) if self._columns else schema
        if PLACEMENT not in schema:
            return schema
        axes = schema[PLACEMENT].axes
        moved = {name: moved_entry(schema[name], axes) for name in schema.named(*COORDINATES)}
        return schema.without(PLACEMENT).adding(moved)

    def threads(self, run: Run) -> None:
        return None

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        assert is_batched(dataset)
        return dataset.map(lambda batch: self.work(batch, schema, run))

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        sample = self._columns.added_to(sample) if self._columns else sample
        return self._placed(dict(sample), schema) if PLACEMENT in schema else sample

    def _placed(self, sample: Sample, schema: Schema) -> Sample:
        matrices, own = sample.pop(PLACEMENT), sample["index"].shape.rank
        axes = own + len(schema[PLACEMENT].axes)  # in front: any batch's, and any views'
        lead, flat = tf.shape(matrices)[:axes], {}
        given = {name: sample[name] for name in COORDINATES if name in sample}
        for name, value in given.items():
            shape = value.shape[own:]
            spread = value[(*[slice(None)] * own, *[None] * (axes - own))]
            spread = tf.broadcast_to(spread, tf.concat([lead, tf.shape(value)[own:]], 0))
            flat[name] = tf.reshape(spread, [-1, *shape])
        rows = [
            tf.unstack(row, axis=1) for row in tf.unstack(tf.reshape(matrices, [-1, 2, 3]), axis=1)
        ]
        size = schema.frame or ()
        if None in size:  # a whole image, which comes alone
            size = tuple(tf.unstack(tf.cast(tf.shape(sample["image"])[:2], tf.float32)))
        mapping = Mapping(size, size, (Matrix.of(rows),))  # type: ignore[arg-type]
        for name, value in (flat | move_coordinates(flat, mapping, self._rules)).items():
            sample[name] = tf.reshape(value, tf.concat([lead, tf.shape(value)[1:]], 0))
            sample[name].set_shape(matrices.shape[:axes] + given[name].shape[own:])
        return sample

    def describe(self, setting: Setting) -> str:
        if (columns := self._columns) is None:
            return "any boxes follow the window"
        parts = [f"{columns.labels.mode} labels"] if columns.labels else []
        parts += ["boxes"] * (columns.objects is not None) + [*columns.fields, *columns.vectors]
        return ", ".join(parts) or "nothing to add"


def as_field(name: str) -> str:
    """Batches have a `key` of their own, so the user's column of that name is renamed."""
    return f"{name}_field" if name == "key" else name


def moved_entry(entry: Entry, axes: tuple[Axis, ...]) -> Entry:
    """Boxes, their labels or keypoints, once `move_coordinates` has had them."""
    keeps_type = entry.role == "box_labels" or entry.dtype == tf.float64
    return replace(entry, axes=axes, dtype=entry.dtype if keeps_type else tf.float32)


def _vector(columns: list[tf.Tensor], index: tf.Tensor) -> tf.Tensor:
    axes = index.shape.rank
    flat = (tf.reshape(c, [-1] * axes + [c.shape[axes:].num_elements()]) for c in columns)
    return tf.concat([tf.cast(column, tf.float32) for column in flat], -1)


def _room(objects: Objects) -> int:
    """The most that any sample has, to which all are padded."""
    return max(int(np.diff(objects.offsets).max()), 1)


def _tables(objects: Objects) -> dict[str, tuple[np.ndarray, int]]:
    """Each entry's values for all objects, and its padding."""
    tables = {"boxes": (objects.boxes, 0), "box_labels": (objects.labels, -1)}
    return tables if objects.keypoints is None else tables | {"keypoints": (objects.keypoints, 0)}


def objects_of(objects: Objects, index: tf.Tensor) -> Sample:
    offsets = bridge.constant(objects.offsets)
    rows = tf.gather(offsets, index)[..., None] + tf.range(_room(objects), dtype=tf.int64)
    rows = tf.where(rows < tf.gather(offsets, index + 1)[..., None], rows, len(objects.boxes))

    def padded(values: np.ndarray, padding: int) -> tf.Tensor:
        spare_row = np.full((1, *values.shape[1:]), padding, values.dtype)
        return tf.gather(bridge.constant(np.concatenate([values, spare_row])), rows)

    return {name: padded(*table) for name, table in _tables(objects).items()}
