"""Reading the samples' payloads, with a stage for each kind of reader. Nothing is decoded yet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge
from gpupipe.device.augmenter import ROW
from gpupipe.host.stages.annotate import as_field
from gpupipe.host.stages.base import CHUNK, Gathering, HostStage, Run, SampleStage, Setting
from gpupipe.host.stages.order import Order, describe_order
from gpupipe.plan.plan import CYCLE, Plan
from gpupipe.sources import reading
from gpupipe.sources.reading import PROBLEM, Sample


class _Read(HostStage):
    name = "read"
    reader: Any

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.reader = plan.reader


class ReadFiles(_Read, SampleStage):
    reader: reading.FileReader

    def threads(self, run: Run) -> tf.Tensor | None:
        return run.read_threads if run.reads_apart else None

    def work(self, sample: Sample, run: Run) -> Sample:
        paths = {name: self.reader.path(sample["index"], name) for name in self.plan.source.payload}

        def read(paths: Sample) -> Sample:
            return {name: tf.io.read_file(path) for name, path in paths.items()}

        if not run.catches_errors:
            return sample | read(paths)
        # What can't be read comes out empty, and the decoder finds out why.
        return sample | bridge.attempt(read, paths, dict.fromkeys(paths, tf.constant("")))

    def describe(self, setting: Setting) -> str:
        return f"each file by its path, {setting('read_threads')}"


class ReadRows(_Read, Gathering):
    reader: reading.RowReader

    def apply(self, dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
        specs = self.reader.chunk_specs
        for name, spec in specs.items():
            self.gathers(name, spec)

        def read(chunk: Sample) -> Sample:
            """By way of Python, so that no array becomes part of a graph."""
            values = bridge.call(self._read, [chunk["index"]], [*specs.values()])
            return chunk | dict(zip(specs, values, strict=True))

        calls = run.read_threads if run.reads_apart else run.calls
        return dataset.map(read, calls) if specs else dataset

    def _read(self, indices: np.ndarray) -> list[np.ndarray]:
        return self.reader.read(indices, self.buffers if self.buffers.is_locked else None)

    def describe(self, setting: Setting) -> str:
        where = "the source" if self.plan.cache is None else "the cache"
        return f"from {where} by index, {setting('read_threads')}"


class ReadShards(_Read):
    """Lays the shard files end to end, and reads an equal stretch of that for each worker."""

    reader: reading.ShardStream

    def apply(self, dataset: None, run: Run) -> tf.data.Dataset:
        plan, order, rows = self.plan, Order(self.plan, run.epoch), self.plan.rows
        assert rows is not None
        bounds = np.cumsum([0, *self.reader.shard_sizes], dtype=np.int64)
        numbers = order.shards(len(self.reader.shard_sizes))
        counts = tf.gather(np.diff(np.searchsorted(rows, bounds)).astype(np.int64), numbers)
        before = tf.cumsum(counts, exclusive=True)
        low, high = (
            tf.clip_by_value(edge - before, tf.zeros_like(counts), counts)
            for edge in plan.stretch(len(rows))
        )
        stretches = tuple(tf.boolean_mask(part, high > low) for part in (numbers, low, high))
        is_chosen = np.isin(np.arange(bounds[-1]), rows)

        def stretch(number: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tf.data.Dataset:
            indices = _indices_from(order, tf.gather(bounds, number))
            samples = tf.data.Dataset.zip((self.reader.open(number), indices))
            samples = samples.map(lambda payload, index: payload | index)
            if not is_chosen.all():
                chosen = bridge.constant(is_chosen)
                samples = samples.filter(lambda sample: tf.gather(chosen, sample["index"]))
            return samples.skip(low).take(high - low)

        files = tf.data.Dataset.from_tensor_slices(stretches)
        if self.recipe.shuffle is None:
            return files.flat_map(stretch)
        threads = tf.minimum(run.read_threads, CYCLE)
        return files.interleave(stretch, CYCLE, 1, threads, deterministic=True)

    def describe(self, setting: Setting) -> str:
        files = f"shard files, shuffled and {CYCLE} at a time, " * bool(self.recipe.shuffle)
        return f"{files}{describe_order(self.plan)}, {setting('read_threads')}"


class ReadDataset(_Read):
    reader: reading.DatasetStream

    def apply(self, dataset: None, run: Run) -> tf.data.Dataset:
        def numbered(sample: Sample, index: Sample) -> Sample:
            joined = {as_field(name): value for name, value in sample.items()} | index
            for name in reading.floats_of(self.plan.source.payload):
                finite = tf.reduce_all(tf.math.is_finite(sample[name]))
                problem = reading.not_finite(name)
                joined[PROBLEM] = tf.where(finite, joined.get(PROBLEM, ""), problem)
            return joined

        indices = _indices_from(Order(self.plan, run.epoch), 0)
        samples = tf.data.Dataset.zip((bridge.dataset(self.reader.dataset), indices)).map(numbered)
        for keep in self.reader.filters:
            samples = samples.filter(tf.function(keep))
        index, count = self.recipe.shard
        return samples.shard(count, index) if count > 1 else samples

    def describe(self, setting: Setting) -> str:
        return f"your dataset, {describe_order(self.plan)}"


class DeviceRows(HostStage):
    """Adds each sample's row in a cache on the device, which gathers the pixels itself."""

    name = "rows"
    leaves_pixels = True

    def apply(self, dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
        def with_rows(batch: Sample) -> Sample:
            held = bridge.constant(self.plan.rows)
            return batch | {ROW: tf.searchsorted(held, batch["index"], out_type=tf.int64)}

        return dataset.map(with_rows)

    def describe(self, setting: Setting) -> str:
        return "where the pixels lie on the device"


def stage_for(plan: Plan) -> HostStage:
    stages: dict[type, Callable[[Plan], HostStage]] = {
        reading.FileReader: ReadFiles,
        reading.RowReader: ReadRows,
        reading.ShardStream: ReadShards,
        reading.DatasetStream: ReadDataset,
    }
    return stages[type(plan.reader)](plan)


def _indices_from(order: Order, first: tf.Tensor | int) -> tf.data.Dataset:
    """Rising indices with their keys, without end, to pair with a stream's samples."""

    def chunk(at: tf.Tensor) -> Sample:
        indices = at + tf.range(8 * CHUNK, dtype=tf.int64)
        return order.with_crops({"index": indices, "key": order.keys(indices)})

    return tf.data.Dataset.range(first, 2**62, 8 * CHUNK).map(chunk).unbatch()
