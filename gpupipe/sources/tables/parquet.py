"""Parquet files whose cells hold encoded images, as Hugging Face and pyarrow write them."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import machine, storage
from gpupipe.errors import DataError, import_extra
from gpupipe.sources import listing
from gpupipe.sources.labels import class_names, digest_column
from gpupipe.sources.reading import CYCLE, Reader, ShardStream, python_stream
from gpupipe.sources.shards.patterns import find_shards
from gpupipe.sources.source import Peek
from gpupipe.sources.tables import cells
from gpupipe.sources.tables.cells import CellSource, Row

# These shape the order, so they go by the data alone, and never by the machine.
_MOST_HELD = 64 << 20  # of images that stay in memory, for an exact shuffle
_MOST_OPEN = 32 << 20  # of the row groups that a stream reads side by side
_CHUNK_BYTES, _CHUNK_ROWS = 1 << 20, 64


@dataclass(frozen=True)
class Group:
    """A row group, the least that can be read. One with a `problem` stands for what can't be."""

    path: str
    stamp: tuple[int, ...]
    number: int
    first_row: int  # in its file
    rows: int
    bytes: int  # of its pictures
    metadata: Any = None  # its file's
    problem: str | None = None

    def require_unchanged(self) -> None:
        if tuple(listing.stamp(self.path))[:2] != self.stamp:
            raise DataError(self.path, "has changed since it was listed. Make the pipeline anew.")


@dataclass(frozen=True, eq=False, kw_only=True)
class ParquetSource(CellSource):
    groups: tuple[Group, ...]
    starts: tuple[int, ...]  # each group's first index
    keys: Mapping[str, str]  # each payload entry's column
    held: dict[int, list[Row]] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    shares_files = True

    @functools.cached_property
    def _bytes(self) -> int:
        return sum(group.bytes for group in self.groups)

    def reader(self, in_sequence: bool) -> Reader:
        if self._bytes <= _MOST_HELD and not in_sequence:
            return super().reader(in_sequence)
        why = (
            f"Parquet is read a row group at a time, so an exact shuffle of its "
            f"{machine.format_bytes(self._bytes)} would read them many times over"
        )
        cycle = int(
            np.clip(_MOST_OPEN // max(1, *(group.bytes for group in self.groups)), 1, CYCLE)
        )
        sizes = tuple(group.rows for group in self.groups)
        return ShardStream(self._stream, sizes, "Python reads Parquet", cycle=cycle, why=why)

    def rows(self, indices: np.ndarray) -> Iterator[Row]:
        for index in indices.tolist():
            number = self._group_of(index)
            with self.lock:
                if number not in self.held:
                    self.held[number] = list(itertools.chain(*self._read(self.groups[number])))
            yield self.held[number][index - self.starts[number]]

    def peek(self, most: int | None, jpegs: bool = True) -> Iterator[tuple[int, Peek]]:
        if self._bytes <= _MOST_HELD:
            yield from super().peek(most)
            return
        chunks = itertools.chain.from_iterable(map(self._chunks, range(len(self.groups))))
        rows = ((chunk, row) for chunk in chunks for row in range(len(chunk["image"])))
        for index, (chunk, row) in enumerate(itertools.islice(rows, most)):
            yield index, functools.partial(lambda of, at, entry, _: of[entry][at], chunk, row)

    @functools.cached_property
    def _stream(self) -> Callable[[tf.Tensor], tf.data.Dataset]:
        return python_stream(self._chunks, list(self.payload))

    def _chunks(self, number: int) -> Iterator[dict[str, np.ndarray]]:
        start = self.starts[number]
        for rows in self._read(self.groups[number]):
            yield self.files(range(start, start := start + len(rows)), iter(rows))

    def _read(self, group: Group) -> Iterator[list[Row]]:
        """All of its rows, a few at a time. From any damage on, they are the reason."""
        done, problem = 0, group.problem
        if problem is None:
            group.require_unchanged()
            size = int(np.clip(_CHUNK_BYTES * group.rows // max(group.bytes, 1), 1, _CHUNK_ROWS))
            try:
                with _opened(group.path, group.metadata) as file:
                    wanted = [group.number], list(self.keys.values())
                    for batch in file.iter_batches(size, *wanted, use_threads=False):
                        rows, done = batch.to_pylist(), done + len(batch)
                        yield [{k: row[key] for k, key in self.keys.items()} for row in rows]
            except (OSError, ValueError) as error:
                problem = f"its row group is damaged: {' '.join(str(error).split()):.200}"
            group.require_unchanged()
        if done < group.rows:
            yield [problem or "its row group ends early"] * (group.rows - done)

    def _group_of(self, index: int) -> int:
        return bisect.bisect_right(self.starts, index) - 1

    def folder_of(self, index: int) -> str:
        return os.path.dirname(self.groups[self._group_of(index)].path)

    def name(self, index: int) -> str:
        return _name(self.groups, self.starts, index)

    def portable_names(self, rows: np.ndarray) -> list[str]:
        return [os.path.basename(self.name(row)) for row in rows.tolist()]

    def origins(self, rows: np.ndarray) -> list[Any]:
        return [self.name(row) for row in rows.tolist()]

    def fingerprint(self) -> str:
        sizes = (f"{group.rows} {group.bytes}" for group in self.groups)
        return storage.digest(self.kind, self.column.digest() if self.column else "", *sizes)

    def details(self) -> str:
        return storage.digest(*(key + digest_column(each) for key, each in self.fields.items()))

    def content_stamp(self) -> str:
        paths = dict.fromkeys(group.path for group in self.groups)
        return storage.digest(*self.keys.values(), *(p + listing.stamp_text(p) for p in paths))

    def require_unchanged(self, indices: np.ndarray) -> None:
        for number in set(map(self._group_of, indices.tolist())):
            self.groups[number].require_unchanged()


def parquet_source(
    pattern: Any, image: str, label: str | None, classes: Iterable[Any] | None, mask: str | None
) -> ParquetSource:
    import_extra("pyarrow.parquet", "parquet", "from_parquet")
    keys, names = {"image": image} | ({"mask": mask} if mask else {}), class_names(classes)
    paths = find_shards(pattern, "Parquet", _is_parquet)
    groups: list[Group] = []
    tables: list[dict[str, list[Any]]] = []
    for path in paths:
        own, small, stated = _listed(path, keys, label)
        groups, names = groups + own, names or stated
        if label in small and classes is not None:
            small[label] = list(cells.renumbered(small[label], stated, names))
        tables.append(small | {"": [None] * sum(group.rows for group in own)})
        if stated not in (None, names) and classes is None:
            raise DataError(
                path, "names other classes than the files before it. Give them all as classes=."
            )
    starts = tuple(itertools.accumulate((group.rows for group in groups), initial=0))
    name = functools.partial(_name, groups, starts)
    defects = {
        index: group.problem
        for group, start in zip(groups, starts, strict=False)
        if group.problem
        for index in range(start, start + group.rows)
    }
    if len(defects) == starts[-1]:
        raise (
            DataError(name(0), f"{defects[0]}.") if defects else DataError(paths[0], "has no rows.")
        )
    columns = {
        key: [value for table in tables for value in table.get(key, table[""])]
        for key in dict.fromkeys(key for table in tables for key in table if key)
    }
    is_one = isinstance(pattern, str | bytes | os.PathLike)
    column = label and cells.label_column(columns.pop(label), label, names, name, defects)
    return ParquetSource(
        kind="parquet",
        location=listing.absolute(pattern)
        if is_one
        else f"{listing.some(paths)} ({storage.digest(*paths)[:8]})",
        size=starts[-1],
        payload=dict.fromkeys(keys, tf.TensorSpec([], tf.string)),
        fields=cells.as_fields(columns),
        defects=dict(sorted(defects.items())),
        column=column or None,
        groups=tuple(groups),
        starts=starts[:-1],
        keys=keys,
    )


def _is_parquet(path: str) -> bool:
    return path.lower().endswith((".parquet", ".pq")) or listing.read_bytes(path, 4) == b"PAR1"


def _opened(path: str, metadata: Any = None) -> Any:
    """It reads a page at a time, and not a whole column of a row group."""
    parquet = import_extra("pyarrow.parquet", "parquet", "from_parquet")
    options = {"buffer_size": _CHUNK_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    return parquet.ParquetFile(path, metadata=metadata, **options)


def _name(groups: Any, starts: tuple[int, ...], index: int) -> str:
    number = bisect.bisect_right(starts, index) - 1
    return f"{groups[number].path}, row {groups[number].first_row + index - starts[number]}"


def _listed(
    path: str, keys: Mapping[str, str], label: str | None
) -> tuple[list[Group], dict[str, list[Any]], tuple[str, ...] | None]:
    """A file's row groups, its small columns, and its class names. No picture is read."""
    stamp = tuple(listing.stamp(path))[:2]
    try:
        with _opened(path) as file:
            schema, metadata = file.schema_arrow, file.metadata
            if missing := cells.first_missing(keys, label, schema.names):
                key, fix = missing
                problem = f"it has no column {key!r}, but {schema.names}. {fix}"
                unread = Group(path, stamp, 0, 0, max(metadata.num_rows, 1), 0, None, problem)
                return [unread], {}, None
            small = [each.name for each in schema if each.name == label or _is_small(each.type)]
            table = file.read([name for name in small if name not in keys.values()])
    except (OSError, ValueError) as error:
        problem = f"the file is damaged or no Parquet file: {' '.join(str(error).split()):.200}"
        return [Group(path, stamp, 0, 0, 1, 0, None, problem)], {}, None
    groups, first = [], 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        parts = map(group.column, range(group.num_columns))
        own = (
            p
            for p in parts
            if {p.path_in_schema, p.path_in_schema.rpartition(".")[0]} & {*keys.values()}
        )
        size = sum(part.total_uncompressed_size for part in own)
        groups += [Group(path, stamp, number, first, group.num_rows, size, metadata)] * bool(
            group.num_rows
        )
        first += group.num_rows
    return groups, table.to_pydict(), _class_names(schema, label)


def _is_small(kind: Any) -> bool:
    """Numbers, text, or a list of numbers. Other binary cells may be pictures too."""
    types = import_extra("pyarrow", "parquet", "from_parquet").types
    item = kind.value_type if types.is_list(kind) or types.is_fixed_size_list(kind) else kind
    is_number = types.is_integer(item) or types.is_floating(item) or types.is_boolean(item)
    return bool(is_number or str(kind) in ("string", "large_string") or types.is_dictionary(kind))


def _class_names(schema: Any, label: str | None) -> tuple[str, ...] | None:
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][label]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return cells.distinct_names(feature["names"])
    return None
