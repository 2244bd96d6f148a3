"""From samples to batches: the last one of an epoch, and an equal count for every shard."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from gpupipe.base import bridge
from gpupipe.base.schema import Entry, Schema
from gpupipe.base.tracing import traced
from gpupipe.host.stages.base import USED, HostStage, Run, SampleStage, Setting, is_batched, through
from gpupipe.plan.epoch import Epoch
from gpupipe.sources.reading import Sample


class MakeBatches(HostStage):
    name = "batch"
    leaves_pixels = takes_blocks = True

    def __init__(self, size: int, remainder: str) -> None:
        self._size, self._remainder = size, remainder

    def output(self, schema: Schema) -> Schema:
        require_fixed_shapes(schema)
        return schema

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        def finish(number: tf.Tensor, batch: Sample) -> Sample:
            counted = run.start + number * self._size + tf.size(batch["index"], tf.int64)
            return batch | {USED: batch[USED][-1] if USED in batch else counted}

        dataset = dataset if is_batched(dataset) else dataset.batch(self._size)
        return dataset.enumerate().map(finish)

    def describe(self, setting: Setting) -> str:
        return f"{self._size}, remainder={self._remainder!r}"


class EachInBatch(HostStage):
    """Runs stages that take one sample at a time on batches, whose sizes stay as they are."""

    name = "samples"
    needs_pixels = True

    def __init__(self, stages: Sequence[SampleStage]) -> None:
        self.inner = stages

    def output(self, schema: Schema) -> Schema:
        require_fixed_shapes(made := super().output(schema))
        return made

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        def each(batch: Sample) -> Sample:
            work = traced(lambda sample: through(self.inner, sample, schema, run))
            rows, results = bridge.without(batch, USED), self.output(schema).specs
            work = work.get_concrete_function(schema.specs)
            done = tf.map_fn(work, rows, fn_output_signature=results, parallel_iterations=8)
            return done | {USED: batch[USED]}

        return dataset.map(each, run.calls)

    def describe(self, setting: Setting) -> str:
        return "one by one, within each batch"


class AddChannels(HostStage):
    """It comes after every `map`, so that a function sees a grey array as the user stored it."""

    name = "channels"
    leaves_pixels = takes_blocks = True

    @staticmethod
    def is_needed(schema: Schema, is_augmented: bool) -> bool:
        """Samples of rank 2 are grey images, unless they are floats that nothing augments."""
        image = schema.entries.get("image")
        if image is None or len(image.shape) != 2:
            return False
        return image.dtype in (tf.uint8, tf.uint16) or is_augmented or schema.window is not None

    def output(self, schema: Schema) -> Schema:
        return schema.changing(["image"], shape=(*schema["image"].shape, 1))

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        return dataset.map(lambda batch: batch | {"image": tf.expand_dims(batch["image"], -1)})

    def describe(self, setting: Setting) -> str:
        return "grey images get an axis for their one channel"


class DropShort(HostStage):
    name = "drop"
    leaves_pixels = takes_blocks = True

    def __init__(self, size: int) -> None:
        self._size = size

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        return dataset.filter(lambda batch: tf.equal(tf.size(batch["index"]), self._size))

    def describe(self, setting: Setting) -> str:
        return "a short last batch"


class Pad(HostStage):
    name = "pad"
    leaves_pixels = takes_blocks = True

    def __init__(self, size: int) -> None:
        self._size = size

    def output(self, schema: Schema) -> Schema:
        weight = schema.entries.get("weight", Entry("field", tf.float32))
        if weight.dtype == tf.string:
            raise ValueError('remainder="pad" needs the name "weight", but a text field has it.')
        return schema.adding({"weight": replace(weight, dtype=tf.float32)})

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        return dataset.map(lambda batch: self._padded(batch, self.output(schema)))

    def _padded(self, batch: Sample, schema: Schema) -> Sample:
        size, count = self._size, tf.shape(batch["index"])[0]

        def padded(name: str, value: tf.Tensor) -> tf.Tensor:
            rows = tf.zeros([size - count, *value.shape[1:]], value.dtype)
            if schema[name].pad:
                rows = tf.fill(tf.shape(rows), tf.cast(schema[name].pad, value.dtype))
            return tf.concat([value, rows], 0)

        weight = tf.cast(batch.get("weight", tf.ones([count])), tf.float32)
        given = bridge.without(batch, USED) | {"weight": weight}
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
    leaves_pixels = takes_blocks = True

    def __init__(self, epoch: Epoch) -> None:
        self._epoch = epoch

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        epoch = self._epoch
        if epoch.halves_last_batch:
            dataset = dataset.flat_map(self._halved_if_last)
        # A shard that has skipped samples may still fall short, and makes up with empty batches.
        fillers = tf.data.Dataset.from_tensors(empty_batch(dataset, epoch.share)).repeat()
        done = epoch.before_echo(run.step)
        steps = dataset.concatenate(fillers).take(tf.maximum(epoch.batches - done, 0))
        if not epoch.share:
            return steps
        # One that has skipped them all ends with no batch, which its consumer reports.
        begun = steps.enumerate(done).take_while(lambda n, b: (n > 0) | (tf.size(b["index"]) > 0))
        return begun.map(lambda _, batch: batch)

    def _halved_if_last(self, batch: Sample) -> tf.data.Dataset:
        size, count = self._epoch.batch_size, tf.size(batch["index"], tf.int64)
        is_last = tf.equal(batch[USED], self._epoch.share) & tf.equal(count, size)
        edges = tf.cond(
            is_last, lambda: tf.stack([0, size // 2, count]), lambda: tf.stack([0, count])
        )

        def part(start: tf.Tensor, stop: tf.Tensor) -> Sample:
            rows = {name: value[start:stop] for name, value in batch.items() if name != USED}
            return rows | {USED: batch[USED] - (count - stop)}

        return tf.data.Dataset.from_tensor_slices((edges[:-1], edges[1:])).map(part)

    def describe(self, setting: Setting) -> str:
        return "as many batches as every other shard"


def empty_batch(like: tf.data.Dataset, used: int) -> Sample:
    specs = bridge.without(like.element_spec, USED)
    rows = {name: tf.TensorSpec([None, *s.shape[1:]], s.dtype) for name, s in specs.items()}
    return bridge.blank(rows) | {USED: tf.constant(used, tf.int64)}


def require_fixed_shapes(schema: Schema) -> None:
    for name, spec in schema.specs.items():
        if not spec.shape.is_fully_defined():
            raise ValueError(
                f"Samples can be batched only in one known shape, but {name!r} has the shape "
                f"{spec.shape}. Add .decode(size). If a map made it, use tf.ensure_shape there."
            )
