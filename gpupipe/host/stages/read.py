"""Reading the samples' payloads, with a stage for each kind of reader. Nothing is decoded yet."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge, lanes
from gpupipe.base.schema import Entry, Schema
from gpupipe.device.augmenter import ROW
from gpupipe.host.stages.annotate import as_field
from gpupipe.host.stages.base import CHUNK, Gathering, HostStage, Run, SampleStage, Setting
from gpupipe.host.stages.order import Order
from gpupipe.sources import reading
from gpupipe.sources.reading import PROBLEM, Sample


class _Read(HostStage):
    name = "read"

    def __init__(self, reader: Any, payload: Schema, order: Order, is_cache: bool) -> None:
        self.reader, self._payload, self._order, self._is_cache = reader, payload, order, is_cache

    def output(self, schema: Schema) -> Schema:
        return self._payload.adding(self._order.schema.entries)


class ReadFiles(_Read, SampleStage):
    reader: reading.FileReader

    def threads(self, run: Run) -> tf.Tensor | None:
        return run.read_threads if run.reads_apart else None

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        paths = {name: self.reader.path(sample["index"], name) for name in self._payload}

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
    takes_blocks = True
    most: int | None = None  # samples to read at once, where that is less than a chunk

    def output(self, schema: Schema) -> Schema:
        return super().output(schema).adding(_problem(PROBLEM in self.reader.chunk_specs))

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        specs = self.reader.chunk_specs
        dataset = dataset.unbatch().batch(self.most) if self.most else dataset

        def read(chunk: Sample) -> Sample:
            """By way of Python, so that no array becomes part of a graph."""
            values = bridge.call(self._read, [chunk["index"]], [*specs.values()])
            return chunk | dict(zip(specs, values, strict=True))

        calls = run.read_threads if run.reads_apart else run.calls
        return dataset.map(read, calls) if specs else dataset

    def _read(self, indices: np.ndarray) -> list[np.ndarray]:
        return self.reader.read(indices, self.buffers if self.buffers.is_locked else None)

    def describe(self, setting: Setting) -> str:
        where = "the cache" if self._is_cache else "the source"
        return f"from {where} by index, {setting('read_threads')}"


class ReadShards(_Read):
    """Lays the shard files end to end, and reads an equal stretch of that for each worker."""

    reader: reading.ShardStream

    def output(self, schema: Schema) -> Schema:
        return super().output(schema).adding(_problem(self._has_problems))

    @functools.cached_property
    def _has_problems(self) -> bool:
        """A bad file comes as empty bytes, but raw pixels need an entry that says so."""
        if self._payload["image"].storage == "file":
            return False
        first = lanes.eagerly(lambda: self.reader.open(tf.constant(0, tf.int64)))
        return PROBLEM in first.element_spec

    def apply(self, dataset: None, schema: Schema, run: Run) -> tf.data.Dataset:
        order, rows = self._order, self._order.rows
        assert rows is not None
        bounds = np.cumsum([0, *self.reader.shard_sizes], dtype=np.int64)
        numbers = order.shards(run.epoch, len(self.reader.shard_sizes))
        counts = tf.gather(np.diff(np.searchsorted(rows, bounds)).astype(np.int64), numbers)
        before = tf.cumsum(counts, exclusive=True)
        low, high = (
            tf.clip_by_value(edge - before, tf.zeros_like(counts), counts)
            for edge in order.epoch.stretch
        )
        stretches = tuple(tf.boolean_mask(part, high > low) for part in (numbers, low, high))
        is_chosen = np.isin(np.arange(bounds[-1]), rows)

        def stretch(number: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tf.data.Dataset:
            indices = _indices_from(order, run.epoch, tf.gather(bounds, number))
            samples = tf.data.Dataset.zip((self.reader.open(number), indices))
            samples = samples.map(lambda payload, index: payload | index)
            if not is_chosen.all():
                chosen = bridge.constant(is_chosen)
                samples = samples.filter(lambda sample: tf.gather(chosen, sample["index"]))
            return samples.skip(low).take(high - low)

        files = tf.data.Dataset.from_tensor_slices(stretches)
        if order.shuffle is None:
            return files.flat_map(stretch)
        threads = tf.minimum(run.read_threads, self.reader.cycle)
        return files.interleave(stretch, self.reader.cycle, 1, threads, deterministic=True)

    def describe(self, setting: Setting) -> str:
        files = f"shard files, shuffled and {self.reader.cycle} at a time, " * bool(
            self._order.shuffle
        )
        why = f" ({self.reader.why})" * bool(self.reader.why and self._order.shuffle)
        return f"{files}{self._order.describe()}{why}, {setting('read_threads')}"


class ReadDataset(_Read):
    reader: reading.DatasetStream

    def output(self, schema: Schema) -> Schema:
        entries = {as_field(name): entry for name, entry in self._payload.entries.items()}
        entries |= _problem(bool(reading.floats_of(self._payload.specs)))
        return replace(self._payload, entries=entries).adding(self._order.schema.entries)

    def apply(self, dataset: None, schema: Schema, run: Run) -> tf.data.Dataset:
        def numbered(sample: Sample, index: Sample) -> Sample:
            joined = {as_field(name): value for name, value in sample.items()} | index
            for name in reading.floats_of(self._payload.specs):
                finite = tf.reduce_all(tf.math.is_finite(sample[name]))
                problem = reading.not_finite(name)
                joined[PROBLEM] = tf.where(finite, joined.get(PROBLEM, ""), problem)
            return joined

        indices = _indices_from(self._order, run.epoch, 0)
        samples = tf.data.Dataset.zip((bridge.dataset(self.reader.dataset), indices)).map(numbered)
        for keep in self.reader.filters:
            samples = samples.filter(tf.function(keep))
        index, count = self._order.epoch.shard
        return samples.shard(count, index) if count > 1 else samples

    def describe(self, setting: Setting) -> str:
        return f"your dataset, {self._order.describe()}"


class Unpack(SampleStage):
    """It comes after any shuffle buffer, which then holds records and not pixels."""

    name = "parse"

    def __init__(self, unpacking: reading.Unpacking, payload: Schema) -> None:
        self._unpacking, self._payload = unpacking, payload

    @property
    def stored(self) -> Schema:
        """What is read for it."""
        entries = dict.fromkeys(
            self._unpacking.stored, Entry("internal", tf.string, storage="file")
        )
        return replace(self._payload, entries=entries, usual_file=self._unpacking.usual_bytes)

    def output(self, schema: Schema) -> Schema:
        rest = schema.without(*self._unpacking.stored)
        return self._payload.adding({**rest.entries, **_problem(True)})

    def threads(self, run: Run) -> None:
        return None

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        return self._unpacking(sample, run.catches_errors)

    def describe(self, setting: Setting) -> str:
        return self._unpacking.what


class DeviceRows(HostStage):
    """Adds each sample's row in a cache on the device, which gathers the pixels itself."""

    name = "rows"
    leaves_pixels = takes_blocks = True

    def __init__(self, slots: np.ndarray, padding_row: int) -> None:
        self._slots, self._padding_row = slots, padding_row

    def output(self, schema: Schema) -> Schema:
        return schema.adding({ROW: Entry("internal", tf.int64, pad=self._padding_row)})

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        slots = bridge.constant(self._slots)
        return dataset.map(lambda batch: batch | {ROW: tf.gather(slots, batch["index"])})

    def describe(self, setting: Setting) -> str:
        return "where the pixels lie on the device"


def stage_for(reader: reading.Reader, payload: Schema, order: Order, is_cache: bool) -> HostStage:
    stages: dict[type, type[_Read]] = {
        reading.FileReader: ReadFiles,
        reading.RowReader: ReadRows,
        reading.ShardStream: ReadShards,
        reading.DatasetStream: ReadDataset,
    }
    return stages[type(reader)](reader, payload, order, is_cache)


def _problem(is_possible: bool) -> dict[str, Entry]:
    return {PROBLEM: Entry("internal", tf.string)} if is_possible else {}


def _indices_from(order: Order, epoch: tf.Tensor, first: tf.Tensor | int) -> tf.data.Dataset:
    """Rising indices with their keys, without end, to pair with a stream's samples."""

    def chunk(at: tf.Tensor) -> Sample:
        indices = at + tf.range(8 * CHUNK, dtype=tf.int64)
        return order.with_windows({"index": indices, "key": order.keys(epoch, indices)})

    return tf.data.Dataset.range(first, 2**62, 8 * CHUNK).map(chunk).unbatch()
