"""From samples to batches: the last one of an epoch, and an equal count for every shard."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge, lanes
from gpupipe.device.augmenter import ROW
from gpupipe.errors import warn
from gpupipe.host.stages.base import HostStage, Run, SampleStage, Setting, is_batched
from gpupipe.plan.plan import Plan
from gpupipe.sources.reading import DatasetStream, Sample

# A batch's scalar entry: how many of the epoch's samples are used up once it is delivered. The
# cursor saves that as its position.
USED = "_used"


class MakeBatches(HostStage):
    name = "batch"
    leaves_pixels = True

    def apply(self, dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
        size = self.recipe.batch_size
        if not is_batched(dataset):
            require_fixed_shapes(self.plan, dataset.element_spec)
            dataset = dataset.batch(size)

        def finish(number: tf.Tensor, batch: Sample) -> Sample:
            counted = run.start + number * size + tf.size(batch["index"], tf.int64)
            batch = batch | {USED: batch[USED][-1] if USED in batch else counted}
            return batch if self.plan.late_maps else _with_channels(self.plan, batch)

        return dataset.enumerate().map(finish)

    def describe(self, setting: Setting) -> str:
        return f"{self.recipe.batch_size}, remainder={self.recipe.remainder!r}"


class EachInBatch(HostStage):
    """Runs stages that take one sample at a time on batches, whose sizes stay as they are."""

    name = "samples"

    def __init__(self, plan: Plan, stages: Sequence[SampleStage]) -> None:
        super().__init__(plan)
        self.inner: Sequence[SampleStage] = stages

    def apply(self, dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
        def one(sample: Sample) -> Sample:
            return functools.reduce(lambda done, stage: stage.work(done, run), self.inner, sample)

        def each(batch: Sample) -> Sample:
            rows = bridge.without(batch, USED)
            specs = {name: tf.TensorSpec(v.shape[1:], v.dtype) for name, v in rows.items()}
            work = tf.function(one, autograph=False).get_concrete_function(specs)
            results = tf.nest.map_structure(tf.TensorSpec.from_tensor, work.structured_outputs)
            require_fixed_shapes(self.plan, results)
            done = tf.map_fn(work, rows, fn_output_signature=results, parallel_iterations=8)
            return _with_channels(self.plan, done) | {USED: batch[USED]}

        return dataset.map(each, run.calls)

    def describe(self, setting: Setting) -> str:
        return "one by one, within each batch"


class DropShort(HostStage):
    name = "drop"
    leaves_pixels = True

    def apply(self, dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
        return dataset.filter(lambda b: tf.equal(tf.size(b["index"]), self.recipe.batch_size))

    def describe(self, setting: Setting) -> str:
        return "a short last batch"


class Pad(HostStage):
    name = "pad"
    leaves_pixels = True

    def apply(self, dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
        return dataset.map(self._padded)

    def _padded(self, batch: Sample) -> Sample:
        size, count = self.recipe.batch_size, tf.shape(batch["index"])[0]
        weight = batch.get("weight", tf.ones([count]))
        if weight.dtype == tf.string:
            raise ValueError('remainder="pad" needs the name "weight", but a text field has it.')
        padding = padding_values(self.plan)

        def padded(name: str, value: tf.Tensor) -> tf.Tensor:
            rows = tf.zeros([size - count, *value.shape[1:]], value.dtype)
            if padding.get(name):
                rows += tf.cast(padding[name], value.dtype)
            return tf.concat([value, rows], 0)

        given = bridge.without(batch, USED) | {"weight": tf.cast(weight, tf.float32)}
        full = tf.cond(
            tf.equal(count, size),
            lambda: given,
            lambda: {k: padded(k, v) for k, v in given.items()},
        )
        shaped = {k: tf.ensure_shape(v, [size, *given[k].shape[1:]]) for k, v in full.items()}
        return shaped | {USED: batch[USED]}

    def describe(self, setting: Setting) -> str:
        return "a short batch, with rows of weight 0"


class EqualSteps(HostStage):
    """Gives every shard the same number of batches, or a collective op would wait for ever."""

    name = "steps"
    leaves_pixels = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._size = plan.size
        if isinstance(plan.reader, DatasetStream):
            if lanes.shuffles_itself(plan.reader.dataset):
                warn(
                    "The dataset shuffles itself, so shards overlap and miss samples unless every "
                    "worker gets the same order. Leave the shuffling to the pipeline's shuffle()."
                )
            if self._size is None and not plan.source.endless:
                self._size = _count(plan.reader)

    def apply(self, dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
        if self._size is None:
            return dataset
        if self.plan.halves_last_batch(self._size):
            dataset = dataset.flat_map(self._halved_if_last)
        # A shard that has skipped samples may still fall short, and makes up with empty batches.
        fillers = tf.data.Dataset.from_tensors(empty_batch(dataset, 2**62)).repeat()
        steps_left = tf.maximum(
            self.plan.steps_for(self._size) - self.plan.before_echo(run.step), 0
        )
        return dataset.concatenate(fillers).take(steps_left)

    def _halved_if_last(self, batch: Sample) -> tf.data.Dataset:
        size, count = self.recipe.batch_size, tf.size(batch["index"], tf.int64)
        is_last = tf.equal(batch[USED], self.plan.share(self._size or 0)) & tf.equal(count, size)
        edges = tf.cond(
            is_last, lambda: tf.stack([0, size // 2, count]), lambda: tf.stack([0, count])
        )

        def part(start: tf.Tensor, stop: tf.Tensor) -> Sample:
            rows = {name: value[start:stop] for name, value in batch.items() if name != USED}
            return rows | {USED: batch[USED] - (count - stop)}

        return tf.data.Dataset.from_tensor_slices((edges[:-1], edges[1:])).map(part)

    def describe(self, setting: Setting) -> str:
        return "as many batches as every other shard"


def padding_values(plan: Plan) -> dict[str, int]:
    """What padding rows hold, where that isn't 0. A device's cache ends with one such row."""
    return {
        "index": -1,
        "box_labels": -1,
        "mask": plan.augmentation.fill.mask_value,
        ROW: plan.size or 0,
    }


def empty_batch(like: tf.data.Dataset, used: int) -> Sample:
    specs = bridge.without(like.element_spec, USED)
    rows = {name: tf.TensorSpec([None, *s.shape[1:]], s.dtype) for name, s in specs.items()}
    return bridge.blank(rows) | {USED: tf.constant(used, tf.int64)}


def require_fixed_shapes(plan: Plan, specs: Mapping[str, Any]) -> None:
    for name, spec in specs.items():
        if not spec.shape.is_fully_defined():
            maps = plan.recipe.maps
            fix = "Use tf.ensure_shape in map's function." if maps else "Add .decode(size)."
            raise ValueError(
                f"Samples can be batched only in one known shape, but {name!r} has the shape "
                f"{spec.shape}. {fix}"
            )


def _with_channels(plan: Plan, batch: Sample) -> Sample:
    """Samples of rank 2 are grey images that lack a channel axis, unless they are features."""
    image = batch.get("image")
    if image is None or image.shape.rank != 3:
        return batch
    is_grey = image.dtype in (tf.uint8, tf.uint16) or bool(plan.recipe.augmentation.transforms)
    return batch | {"image": image[..., None]} if is_grey else batch


def _count(stream: DatasetStream) -> int:
    """Read a dataset of unknown size through once."""
    if lanes.in_v1_graph():
        raise ValueError(
            "Shards of a dataset take equal steps only if its size is known, and a TensorFlow 1 "
            "graph can't be counted. Use a source of files or records, or shard the dataset itself."
        )
    return lanes.eagerly(lambda: int(stream.filtered().reduce(np.int64(0), lambda n, _: n + 1)))
