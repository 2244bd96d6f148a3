"""TFRecord shards of `tf.train.Example`s."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import storage
from gpupipe.errors import DataError, warn
from gpupipe.sources import listing
from gpupipe.sources.reading import PROBLEM, Reader, RowReader, floats_of, not_finite
from gpupipe.sources.shards import shard_files
from gpupipe.sources.shards.index import ShardIndex, load_indexes
from gpupipe.sources.shards.indexed import IndexedShards, join_shards, role_key
from gpupipe.sources.shards.patterns import find_shards
from gpupipe.sources.shards.raw_pixels import RawPixels
from gpupipe.sources.shards.tfrecord_scan import TFRecordFormat
from gpupipe.sources.source import Sample
from gpupipe.sources.text import read_text

_GRAPH_COMPRESSIONS = {None: "", "gzip": "GZIP", "zlib": "ZLIB"}
_NO_LABEL = re.compile(r"(^|[/_])(height|width|depth|channels|id|index)$")


@dataclass(frozen=True, eq=False, kw_only=True)
class _Records(IndexedShards):
    keys: Mapping[str, str]  # of each payload entry
    in_graph: tuple[bool, ...]  # whether TensorFlow's reader can get through each shard

    @tf.autograph.experimental.do_not_convert
    def stream(self, shard: tf.Tensor) -> tf.data.Dataset:
        def this(values: Any, dtype: tf.DType) -> tf.Tensor:
            return tf.gather(tf.constant(values, dtype), shard)

        path = this([os.fsencode(s.path) for s in self.shards], tf.string)
        compressions = [_GRAPH_COMPRESSIONS.get(s.compression, "") for s in self.shards]
        size, in_graph = this(self.shard_sizes, tf.int64), this(self.in_graph, tf.bool)
        count = tf.where(in_graph, size, tf.zeros_like(size))
        records = tf.data.TFRecordDataset(path, this(compressions, tf.string)).take(count)
        # A shard that has shrunk since its scan must not shift the labels of what follows.
        records = records.apply(tf.data.experimental.assert_cardinality(count))
        if self.defects:
            start = this([s.start for s in self.shards], tf.int64)
            records = records.enumerate(start).map(self._blank_if_defect)
        samples = records.map(self._parse)
        if self.needs_python:
            samples = samples.concatenate(self._python_stream(shard).take(size - count))
        return samples

    @tf.autograph.experimental.do_not_convert
    def _blank_if_defect(self, index: tf.Tensor, record: tf.Tensor) -> tf.Tensor:
        defects = tf.constant(np.array([*self.defects, self.size], np.int64))
        nearest = tf.gather(defects, tf.searchsorted(defects, tf.reshape(index, [1]))[0])
        return tf.where(tf.equal(nearest, index), b"", record)

    @tf.autograph.experimental.do_not_convert
    def _parse(self, record: tf.Tensor) -> Sample:
        features = {key: tf.io.FixedLenFeature([], tf.string, b"") for key in self.keys.values()}
        parsed = tf.io.parse_single_example(record, features)
        return {role: parsed[key] for role, key in self.keys.items()}


@dataclass(frozen=True, eq=False, kw_only=True)
class _RawRecords(_Records):
    pixels: RawPixels

    def reader(self, in_sequence: bool) -> Reader:
        reader = super().reader(in_sequence)
        if not isinstance(reader, RowReader):
            return reader
        return replace(reader, may_hold_nan=floats_of(self.payload), defects=self.defects)

    def take(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        taken = super().take(indices)
        return taken | {"image": self.pixels.arrays(taken["image"])}

    @tf.autograph.experimental.do_not_convert
    def stream(self, shard: tf.Tensor) -> tf.data.Dataset:
        return _Records.stream(self, shard).map(self._as_array)

    @tf.autograph.experimental.do_not_convert
    def _as_array(self, sample: Sample) -> Sample:
        image = self.pixels.tensor(sample["image"])
        problem = tf.where(tf.equal(sample["image"], b""), "it can't be read", "")
        if image.dtype.is_floating:
            problem = tf.where(
                tf.reduce_all(tf.math.is_finite(image)), problem, not_finite("image")
            )
        return sample | {"image": image, PROBLEM: problem}

    def fingerprint(self) -> str:
        return storage.digest(super().fingerprint(), str(self.pixels.shape), self.pixels.dtype)


def tfrecord_source(
    pattern: Any,
    image: str | None = None,
    label: str | None = None,
    classes: Iterable[Any] | None = None,
    mask: str | None = None,
    pixels: RawPixels | None = None,
) -> IndexedShards:
    """Index the shards that `pattern` names. `image`, `label` and `mask` are feature keys."""
    format = TFRecordFormat(image, label, mask)
    paths = find_shards(pattern, format.kind, format.is_shard)
    indexes = load_indexes(paths, format)
    _require_one_layout(paths, indexes)
    if classes is None:
        classes = _tfds_classes(paths[0], role_key(indexes, "label"))
    table = join_shards(pattern, paths, indexes, format, classes)
    in_graph = tuple(index.intact and index.compression in _GRAPH_COMPRESSIONS for index in indexes)
    stuck = [path for path, readable in zip(paths, in_graph, strict=True) if not readable]
    reason = f"TensorFlow's reader can't get through {listing.some(stuck)}, so Python reads on"
    table |= {
        "keys": {role: role_key(indexes, role) or "" for role in table["payload"]},
        "in_graph": in_graph,
        "needs_python": reason if stuck else None,
    }
    source = _Records(**table)
    if pixels is None:
        _warn_if_raw(source)
    else:
        table["defects"] = pixels.misfits(table, source.name)
        table["spans"]["image"][list(table["defects"])] = 0
        table["payload"] |= {"image": pixels.spec}
        source = _RawRecords(**table, pixels=pixels)
    has_target = role_key(indexes, "label") or source.objects or "mask" in source.payload
    numbers = [key for key, values in source.fields.items() if values.dtype != object]
    if image is None and not has_target and not all(map(_NO_LABEL.search, numbers)):
        warn(f"These records have no known label key. If it is one of {numbers}, pass label=...")
    return source


def _warn_if_raw(source: _Records) -> None:
    lengths = np.delete(source.spans["image"][:, 1], list(source.defects))
    if (lengths != lengths[0]).any():
        return
    first = int(np.argmax(source.spans["image"][:, 1] > 0))
    shard = next(shard for shard in reversed(source.shards) if shard.start <= first)
    with shard_files.reading(shard.path, shard.compression) as reader:
        reader.skip(int(source.spans["image"][first, 0]))
        if not listing.SIGNATURE.match(reader.peek(int(lengths[0]))):
            warn(
                f"The images in {source.location} all have {lengths[0]:,} bytes, in no known "
                "format. If they are raw pixels, give from_tfrecord their shape=(32, 32, 3), say."
            )


def _require_one_layout(paths: list[str], indexes: list[ShardIndex]) -> None:
    for path, index in zip(paths, indexes, strict=True):
        for role, key in index.roles.items():
            if key != (usual := role_key(indexes, role)):
                raise DataError(
                    path, f"has its {role} under {key!r}, but earlier shards under {usual!r}."
                )


def _tfds_classes(shard: str, label: str | None) -> list[str] | None:
    """TFDS writes a label's class names beside its shards."""
    path = listing.join(os.path.dirname(shard), f"{label}.labels.txt")
    if label is None or not label.isidentifier() or not listing.is_file(path):
        return None
    names = read_text(path).strip().splitlines()
    return names if names and len(set(names)) == len(names) else None
