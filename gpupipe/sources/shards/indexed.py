"""The source behind every shard format: a table from the indexes, and payloads by offset."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import machine, storage
from gpupipe.errors import DataError, warn
from gpupipe.sources import listing
from gpupipe.sources.labels import LabelColumn, class_names, digest_column
from gpupipe.sources.reading import Reader, RowReader, ShardStream, all_over, python_stream
from gpupipe.sources.shards import columns, shard_files
from gpupipe.sources.shards.index import ShardFormat, ShardIndex
from gpupipe.sources.shards.record_values import Form, form_from
from gpupipe.sources.source import LabelMode, Labels, Peek, Source

# A call from the graph into Python costs as much as reading many samples, so each brings several.
_CHUNK_SAMPLES, _CHUNK_BYTES = 64, 1 << 21


class Shard:
    """One file, as it was when it was indexed."""

    def __init__(self, path: str, format: ShardFormat, index: ShardIndex, start: int) -> None:
        self.path, self.compression, self.checksum = path, index.compression, index.checksum
        self.start = start  # its first sample's index in the source
        self.names = index.names
        self.stamp = tuple(index.stamp)
        self._format, self._contents = format, index.contents()

    def require_unchanged(self) -> None:
        if listing.stamp(self.path) == self.stamp:
            return
        # A new owner or a backup's hard link changes the stamp too, and must not end a training.
        again = self._format.index(self.path)
        if again.contents() != self._contents:
            raise DataError(self.path, "has changed since it was indexed. Make the pipeline anew.")
        self.stamp = tuple(again.stamp)


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexedShards(Source):
    """Samples packed in order into shard files, whose indexes say where each one lies."""

    shards: tuple[Shard, ...]
    shard_sizes: tuple[int, ...]
    spans: Mapping[str, np.ndarray]  # for each payload entry, int64 [N, 2]; a defect's are empty
    label_column: LabelColumn | None
    needs_python: str | None  # why `stream` can't run in another process; None if it can
    shares_files = True

    def reader(self, in_sequence: bool) -> Reader:
        if in_sequence or any(shard.compression for shard in self.shards):
            return ShardStream(self.stream, self.shard_sizes, self.needs_python)
        return RowReader(self.payload, self.take, warning=self._cost_of_seeking())

    def _cost_of_seeking(self) -> str | None:
        fetched = max(min(shard_files.least_fetched(s.path), s.stamp[0]) for s in self.shards)
        if not fetched or (waste := fetched / max(self.spans["image"][:, 1].mean(), 1)) < 2:
            return None
        return (
            f"The samples of {self.location} are read by seeking, and TensorFlow fetches "
            f"{machine.format_bytes(fetched)} from that bucket for each seek: up to {waste:,.0f} "
            'times the data in an epoch. Use shuffle("auto"), which reads each shard once, or set '
            "GCS_READ_CACHE_BLOCK_SIZE_MB=0 before Python starts, to fetch only what is needed."
        )

    def labels(self, mode: LabelMode | None) -> Labels | None:
        return None if self.label_column is None else self.label_column.resolve(mode)

    def counted_from(self, first: int) -> Source:
        return replace(
            self, label_column=self.label_column and self.label_column.counted_from(first)
        )

    def name(self, index: int) -> str:
        return _name(self.shards, index)

    def portable_names(self, rows: np.ndarray) -> list[str]:
        return self._names(rows, [os.path.basename(shard.path) for shard in self.shards])

    def origins(self, rows: np.ndarray) -> list[Hashable]:
        return [*self._names(rows, listing.real_paths([shard.path for shard in self.shards]))]

    def _names(self, rows: np.ndarray, files: list[str]) -> list[str]:
        """As `name` gives them, with each shard called by its entry in `files`."""
        starts = np.array([shard.start for shard in self.shards])
        owners = np.searchsorted(starts, rows, "right") - 1
        return [
            f"{files[n]}, {self.shards[n].names[row] or f'record {row}'}"
            for n, row in zip(owners.tolist(), (rows - starts[owners]).tolist(), strict=True)
        ]

    def peek(self, most: int | None, jpegs: bool = True) -> Iterator[tuple[int, Peek]]:
        def read(index: int, entry: str, limit: int) -> bytes:
            (offset, length), shard = (
                self.spans[entry][index],
                self.shards[_owner(self.shards, index)],
            )
            span = int(offset), int(length if limit < 0 else min(length, limit))
            return shard_files.read_spans(shard.path, [span])[0]

        if not any(shard.compression for shard in self.shards):
            yield from ((n, functools.partial(read, n)) for n in all_over(self.size or 0, most))
            return
        samples = itertools.chain.from_iterable(map(self._samples, self.shards))
        with contextlib.suppress(DataError):  # which the first epoch will raise again
            for index, sample in enumerate(itertools.islice(samples, most)):
                yield index, functools.partial(lambda own, entry, _: own[entry], sample)

    def fingerprint(self) -> str:
        labels = "" if self.label_column is None else self.label_column.digest()
        box_classes = self.objects.classes or () if self.objects else ()
        contents = (f"{len(shard.names)} {shard.checksum}" for shard in self.shards)
        return storage.digest(self.kind, labels, *box_classes, *contents)

    def details(self) -> str:
        return storage.digest(*(key + digest_column(each) for key, each in self.fields.items()))

    def require_unchanged(self, indices: np.ndarray) -> None:
        for number in {_owner(self.shards, index) for index in indices.tolist()}:
            self.shards[number].require_unchanged()

    def content_stamp(self) -> str | None:
        if not all(shard.stamp[1] for shard in self.shards):
            return None
        return storage.digest(
            *(f"{shard.path} {listing.stamp_text(shard.path)}" for shard in self.shards),
            *(spans.tobytes() for spans in self.spans.values()),
        )

    @tf.autograph.experimental.do_not_convert
    def stream(self, shard: tf.Tensor) -> tf.data.Dataset:
        """Exactly `shard_sizes[shard]` payloads, in order."""
        return self._python_stream(shard)

    @functools.cached_property
    def _python_stream(self) -> Callable[[tf.Tensor], tf.data.Dataset]:
        return python_stream(self._chunks, list(self.spans))

    def _chunks(self, number: int) -> Iterator[dict[str, np.ndarray]]:
        chunk: list[dict[str, bytes]] = []
        size, last = 0, self.shard_sizes[number] - 1
        for i, sample in enumerate(self._samples(self.shards[number])):
            chunk.append(sample)
            size += sum(map(len, sample.values()))
            if len(chunk) == _CHUNK_SAMPLES or size >= _CHUNK_BYTES or i == last:
                yield {role: np.array([s[role] for s in chunk], object) for role in self.spans}
                chunk, size = [], 0

    def _samples(self, shard: Shard) -> Iterator[dict[str, bytes]]:
        shard.require_unchanged()
        rows = slice(shard.start, shard.start + len(shard.names))
        spans = {role: list(map(tuple, all_[rows].tolist())) for role, all_ in self.spans.items()}
        # A mask may lie anywhere, and the reader only goes forward: what comes early waits.
        wanted = iter(sorted((s, role, i) for role in spans for i, s in enumerate(spans[role])))
        waiting: dict[tuple[str, int], bytes] = {}
        with shard_files.reading(shard.path, shard.compression) as reader:
            for row in range(len(shard.names)):
                while any((role, row) not in waiting for role in spans):
                    (offset, length), role, owner = next(wanted)
                    reader.skip(max(offset - reader.position, 0))
                    # Two spans may overlap, where a record's image and mask are the same bytes.
                    waiting[role, owner] = reader.peek(length)
                yield {role: waiting.pop((role, row)) for role in spans}

    def take(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Payloads by offset, from shards with no compression."""
        spans = {role: all_[indices].tolist() for role, all_ in self.spans.items()}
        taken = {role: np.empty(len(indices), object) for role in spans}
        by_shard: dict[int, list[tuple[str, int]]] = {}
        for row, index in enumerate(np.asarray(indices).tolist()):
            by_shard.setdefault(_owner(self.shards, index), []).extend((r, row) for r in spans)
        for number, places in by_shard.items():
            shard = self.shards[number]
            parts = shard_files.read_spans(shard.path, (spans[role][row] for role, row in places))
            shard.require_unchanged()  # afterwards, so that it vouches for what was read
            for (role, row), part in zip(places, parts, strict=True):
                taken[role][row] = part
        return taken


def _owner(shards: tuple[Shard, ...], index: int) -> int:
    return bisect.bisect_right(shards, index, key=lambda shard: shard.start) - 1


def _name(shards: tuple[Shard, ...], index: int) -> str:
    shard = shards[_owner(shards, index)]
    row = index - shard.start
    return f"{shard.path}, {shard.names[row] or f'record {row}'}"


def role_key(indexes: list[ShardIndex], role: str) -> str | None:
    """The key under which the shards hold their "image", "mask" or "label"."""
    return next((index.roles[role] for index in indexes if role in index.roles), None)


def forms_of(indexes: list[ShardIndex], name: str) -> list[Form]:
    columns = (index.forms.get(name) or [None] * len(index) for index in indexes)
    return [*map(form_from, itertools.chain.from_iterable(columns))]


def join_shards(
    pattern: Any,
    paths: list[str],
    indexes: list[ShardIndex],
    format: ShardFormat,
    classes: Iterable[Any] | None,
    class_count: int = 0,
) -> dict[str, Any]:
    """The arguments of an `IndexedShards`."""
    sizes = tuple(map(len, indexes))
    starts = itertools.accumulate(sizes, initial=0)
    shards = tuple(
        Shard(path, format, index, start)
        for path, index, start in zip(paths, indexes, starts, strict=False)
    )
    if isinstance(pattern, str | bytes | os.PathLike):
        location = listing.absolute(pattern)
    else:
        location = f"{listing.some(paths)} ({storage.digest(*paths)[:8]})"

    def column(name: str) -> list[Any]:
        return [value for index in indexes for value in getattr(index, name)]

    def name(index: int) -> str:
        return _name(shards, index)

    defects = {i: reason for i, reason in enumerate(column("defects")) if reason}
    spans = {}
    for role in ("image", *(role for role in ("mask", "target") if role_key(indexes, role))):
        parts = [np.array(index.spans[role], np.int64) for index in indexes]
        spans[role] = np.concatenate(parts).reshape(-1, 2)
        for i in np.flatnonzero(spans[role][:, 0] < 0).tolist():
            defects.setdefault(i, f"it has no {role}")
    names = class_names(classes)
    label_key = role_key(indexes, "label") or ""
    stored = format.decoded_labels(column("labels"), label_key, name)
    labels = columns.join_labels(stored, label_key, names, name, defects, class_count)
    if len(defects) == sum(sizes):
        if defects:
            raise DataError(name(0), f"{defects[0]}; and no other sample can be used.")
        raise DataError(location, "holds no samples.")
    if empty := [shard.path for shard in shards if not shard.names]:
        warn(f"These shards hold no samples: {listing.some(empty)}.")
    objects = columns.join_objects(column("objects"), None if labels else names, name)
    if names is not None and labels is None and objects is None and not label_key:
        raise ValueError(f"classes was given, but {location!r} has no labels. Pass label=...")
    for role_spans in spans.values():
        role_spans[list(defects)] = 0
    return {
        "kind": format.kind.lower(),
        "location": location,
        "size": sum(sizes),
        "payload": {role: tf.TensorSpec([], tf.string) for role in spans},
        "fields": columns.join_fields(indexes, defects),
        "objects": objects,
        "defects": dict(sorted(defects.items())),
        "shard_sizes": sizes,
        "shards": shards,
        "spans": spans,
        "label_column": labels,
    }
