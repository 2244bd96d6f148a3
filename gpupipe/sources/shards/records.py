"""The sources over TFRecord shards, for each way in which a record's pictures are read."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge, storage
from gpupipe.sources.reading import PROBLEM, Reader, RowReader, Unpacking, floats_of
from gpupipe.sources.shards.indexed import IndexedShards
from gpupipe.sources.shards.stored_arrays import StoredArrays
from gpupipe.sources.source import Peek, Sample

GRAPH_COMPRESSIONS = {None: "", "gzip": "GZIP", "zlib": "ZLIB"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Records(IndexedShards):
    """Each payload is a stretch of its record."""

    keys: Mapping[str, str] | None  # of each payload entry, where it is just that feature's bytes
    starts: np.ndarray  # each record's offset
    in_graph: tuple[bool, ...]  # whether TensorFlow's reader can get through each shard

    @tf.autograph.experimental.do_not_convert
    def stream(self, shard: tf.Tensor) -> tf.data.Dataset:
        def this(values: Any, dtype: tf.DType) -> tf.Tensor:
            return tf.gather(tf.constant(values, dtype), shard)

        path = this([os.fsencode(s.path) for s in self.shards], tf.string)
        compressions = [GRAPH_COMPRESSIONS.get(s.compression, "") for s in self.shards]
        size, in_graph = this(self.shard_sizes, tf.int64), this(self.in_graph, tf.bool)
        count = tf.where(in_graph, size, tf.zeros_like(size))
        records = tf.data.TFRecordDataset(path, this(compressions, tf.string)).take(count)
        # A shard that has shrunk since its scan must not shift the labels of what follows.
        records = records.apply(tf.data.experimental.assert_cardinality(count))
        numbered = records.enumerate(this([s.start for s in self.shards], tf.int64))
        if self.keys is None:
            samples = numbered.map(self._cut)
        else:
            samples = (numbered.map(self._blank_if_defect) if self.defects else records).map(
                self._parse
            )
        if not all(self.in_graph):
            samples = samples.concatenate(self._python_stream(shard).take(size - count))
        return samples

    @tf.autograph.experimental.do_not_convert
    def _blank_if_defect(self, index: tf.Tensor, record: tf.Tensor) -> tf.Tensor:
        defects = tf.constant(np.array([*self.defects, self.size], np.int64))
        nearest = tf.gather(defects, tf.searchsorted(defects, tf.reshape(index, [1]))[0])
        return tf.where(tf.equal(nearest, index), b"", record)

    @tf.autograph.experimental.do_not_convert
    def _parse(self, record: tf.Tensor) -> Sample:
        keys = self.keys or {}
        features = {key: tf.io.FixedLenFeature([], tf.string, b"") for key in keys.values()}
        parsed = tf.io.parse_single_example(record, features)
        return {role: parsed[key] for role, key in keys.items()}

    @tf.autograph.experimental.do_not_convert
    def _cut(self, index: tf.Tensor, record: tf.Tensor) -> Sample:
        sample = {}
        for role, spans in self.spans.items():
            within = np.stack([np.maximum(spans[:, 0] - self.starts, 0), spans[:, 1]], 1)
            start, length = tf.unstack(tf.gather(bridge.constant(within.astype(np.int32)), index))
            sample[role] = tf.strings.substr(
                record, tf.minimum(start, tf.strings.length(record)), length
            )
        return sample


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvertedRecords(Records):
    """Records whose stretches are not yet their payloads."""

    # How they are read. It is None for a parser that reaches outside its graph.
    conversion: str | None

    def content_stamp(self) -> str | None:
        stamp = self.conversion and super().content_stamp()
        return stamp and storage.digest(stamp, str(self.conversion))


@dataclass(frozen=True, eq=False, kw_only=True)
class PlainArrayRecords(ConvertedRecords):
    """Arrays of one shape, which are read as `from_arrays`' are."""

    arrays: Mapping[str, StoredArrays]

    def reader(self, in_sequence: bool) -> Reader:
        reader = super().reader(in_sequence)
        if not isinstance(reader, RowReader):
            return reader
        return replace(reader, may_hold_nan=floats_of(self.payload), defects=self.defects)

    def take(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        taken = super().take(indices)
        return taken | {role: each.arrays(taken[role]) for role, each in self.arrays.items()}

    @tf.autograph.experimental.do_not_convert
    def stream(self, shard: tf.Tensor) -> tf.data.Dataset:
        return Records.stream(self, shard).map(self._as_arrays)

    @tf.autograph.experimental.do_not_convert
    def _as_arrays(self, stored: Sample) -> Sample:
        sample = with_arrays(self.arrays, stored)
        is_blank = tf.equal(stored["image"], b"")
        return sample | {PROBLEM: tf.where(is_blank, "it can't be read", sample[PROBLEM])}

    def fingerprint(self) -> str:
        if (image := self.arrays.get("image")) is None:
            return super().fingerprint()
        shape = tuple(image.shapes[0].tolist())
        return storage.digest(super().fingerprint(), str(shape), image.stored)


def with_arrays(arrays: Mapping[str, StoredArrays], stored: Sample) -> Sample:
    sample, problem = bridge.without(stored, "index"), tf.constant("")
    for role, each in arrays.items():
        sample[role], own = each.tensor(stored[role], stored.get("index"))
        problem = tf.where(tf.equal(problem, ""), own, problem)
    return sample | {PROBLEM: problem}


@dataclass(frozen=True, eq=False, kw_only=True)
class UnpackedRecords(ConvertedRecords):
    """The graph makes each sample's payload, beside the decoding."""

    unpacking: Unpacking

    def reader(self, in_sequence: bool) -> Reader:
        reader: Any = super().reader(in_sequence)
        if isinstance(reader, RowReader):
            reader = replace(reader, specs=dict.fromkeys(self.spans, tf.TensorSpec([], tf.string)))
        return replace(reader, unpacking=self.unpacking)

    def peek(self, most: int | None, jpegs: bool = True) -> Iterator[tuple[int, Peek]]:
        def whole(read: Peek, entry: str) -> bytes:
            return read(entry, -1)

        for index, read in super().peek(most, jpegs):
            fetch = self.unpacking.fetching(index, functools.partial(whole, read))
            yield index, functools.partial(lambda fetch, entry, _: fetch(entry), fetch)
