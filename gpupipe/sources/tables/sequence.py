"""Anything with a length and rows by number: a list, a Hugging Face set, an ArrayRecord source."""

from __future__ import annotations

import dataclasses
import functools
import threading
import zlib
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import storage
from gpupipe.errors import DataError
from gpupipe.sources import listing
from gpupipe.sources.labels import class_names, digest_column
from gpupipe.sources.tables import cells
from gpupipe.sources.tables.cells import CellSource, Row

_MOST_TRIED = 16  # rows, for one that shows the keys
_LONGEST_FIELD = 4096


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceSource(CellSource):
    row: Callable[[int], Row]
    owner: Any  # what holds the rows
    place: Callable[[int], str] = "rows[{}]".format
    folder: str = field(default_factory=lambda: listing.absolute("."))
    # The user's object may not be safe to read from several threads.
    lock: threading.Lock = field(default_factory=threading.Lock)

    def rows(self, indices: np.ndarray) -> Iterator[Row]:
        with self.lock:
            return iter([self.row(index) for index in indices.tolist()])

    def folder_of(self, index: int) -> str:
        return self.folder

    def name(self, index: int) -> str:
        return self.place(index)

    def origins(self, rows: np.ndarray) -> list[Hashable]:
        return [(id(self.owner), row) for row in rows.tolist()]

    def fingerprint(self) -> str:
        fields = (name + digest_column(values) for name, values in sorted(self.fields.items()))
        labels = self.column.digest() if self.column else ""
        return storage.digest(self.location, labels, *fields, self._some_images)

    @functools.cached_property
    def _some_images(self) -> str:
        """A row has no name, so only its pixels can show that it has changed places."""
        images = (read("image", -1) for _, read in self.peek(_MOST_TRIED))
        return str([zlib.crc32(image) for image in images])

    def content_stamp(self) -> None:
        return None


def sequence_source(
    rows: Any, image: str, label: Any, classes: Iterable[Any] | None, mask: str | None
) -> SequenceSource:
    if isinstance(rows, str | bytes | Mapping) or not all(
        hasattr(rows, n) for n in ("__len__", "__getitem__")
    ):
        raise TypeError(
            f"rows must have a len and rows[i], but got {type(rows).__name__}. If it holds several "
            "splits, pass one of them. For a stream, use from_dataset."
        )
    if not (size := len(rows)):
        raise ValueError("rows is empty.")
    keys, names = {"image": image} | ({"mask": mask} if mask else {}), class_names(classes)
    label_key = label if isinstance(label, str) else None
    place, defects = "rows[{}]".format, dict[int, str]()
    if is_hugging_face := hasattr(rows, "cast_column") and rows.format["type"] != "custom":
        rows = _undecoded(rows.with_format(None), keys.values())
    read = functools.partial(_row, rows, image, label_key or "label")
    label_key = _checked_keys(read, size, keys, label_key)
    columns: dict[str, Sequence[Any]] = {}
    if is_hugging_face:
        small = _small_columns(rows, keys.values())
        columns = dict(rows.select_columns(small)[:]) if small else {}
    elif label_key:
        columns = {**_scanned(read, size, keys.values(), label_key, defects)}
    if label_key and (stated := _stated_classes(rows, label_key, columns[label_key])):
        columns[label_key] = cells.renumbered(columns[label_key], stated, names)
        names = names or stated
    given = columns[label_key] if label_key else None if isinstance(label, str) else label
    if given is not None and len(given) != size:
        raise ValueError(f"label has {len(given):,} values, but there are {size:,} rows.")
    key = label_key or "label"
    column = None if given is None else cells.label_column(list(given), key, names, place, defects)
    return SequenceSource(
        kind="sequence",
        location=f"{size:,} rows of a {type(rows).__name__}",
        size=size,
        payload=dict.fromkeys(keys, tf.TensorSpec([], tf.string)),
        fields=cells.as_fields({k: v for k, v in columns.items() if k != label_key}),
        defects=dict(sorted(defects.items())),
        column=column,
        row=functools.partial(_cells, read, keys),
        owner=rows,
    )


def _row(rows: Any, image: str, label: str, index: int) -> Row:
    """As a dict, whatever form it has."""
    try:
        row = rows[index]
        if isinstance(row, bytes) and row[:1] == b"\n":  # as every Example starts, and no image
            return _example(row)
    except Exception as error:  # the user's own code may raise anything
        return f"reading it raised {type(error).__name__}: {error}"
    if isinstance(row, tuple | list) and len(row) == 2:
        if isinstance(row[1], Mapping) and "bytes" not in row[1]:
            return {**row[1], image: row[0]}
        return {image: row[0], "mask" if cells.holds_pixels(row[1]) else label: row[1]}
    return row if isinstance(row, Mapping) and "bytes" not in row else {image: row}


def _example(record: bytes) -> dict[str, Any]:
    features = tf.train.Example.FromString(record).features.feature
    lists = {k: getattr(f, f.WhichOneof("kind") or "int64_list").value for k, f in features.items()}
    return {key: values[0] if len(values) == 1 else list(values) for key, values in lists.items()}


def _cells(read: Callable[[int], Row], keys: Mapping[str, str], index: int) -> Row:
    row = read(index)
    return row if isinstance(row, str) else {entry: row.get(key) for entry, key in keys.items()}


def _checked_keys(
    read: Callable[[int], Row], size: int, keys: Mapping[str, str], label: str | None
) -> str | None:
    """The label's key. Rows that are bare images have none."""
    for index in range(min(size, _MOST_TRIED)):
        if isinstance(row := read(index), str):
            continue
        is_bare = label == "label" and row.keys() == set(keys.values())
        if "mask" not in keys and row.keys() == {keys["image"], "mask"} and label:
            raise DataError(f"rows[{index}]", 'has a mask and no label. Give mask="mask".')
        if missing := cells.first_missing(keys, None if is_bare else label, row):
            key, fix = missing
            raise DataError(f"rows[{index}]", f"has no {key!r}, but {list(row)}. {fix}.")
        return None if is_bare else label
    raise DataError("rows[0]", f"{read(0)}; and so do the rows after it.")


def _scanned(
    read: Callable[[int], Row], size: int, large: Iterable[str], label: str, defects: dict[int, str]
) -> dict[str, list[Any]]:
    """Every row's label and small values. No image is kept."""
    columns, left_out = {label: [None] * size}, set(large)
    for index in range(size):
        if isinstance(row := read(index), str):
            defects[index] = row
            continue
        for key, value in row.items():
            if isinstance(value, bytes) and len(value) <= _LONGEST_FIELD and b"\0" not in value:
                value = value.decode(errors="replace")
            is_short = isinstance(value, list) and 0 < len(value) <= _LONGEST_FIELD
            is_small = isinstance(value[0] if is_short else value, int | float | str | np.generic)
            if key == label or (is_small and isinstance(key, str) and key not in left_out):
                if key not in columns:
                    columns[key] = [None] * size
                columns[key][index] = value
    return columns


def _undecoded(rows: Any, keys: Iterable[str]) -> Any:
    """Its images as their files' bytes, which we decode ourselves. The other images are dropped."""
    keys = list(keys)
    for key, feature in rows.features.items():
        if hasattr(feature, "decode") and key in keys:
            rows = rows.cast_column(key, dataclasses.replace(feature, decode=False))
        elif hasattr(feature, "decode"):
            rows = rows.remove_columns(key)
    return rows


def _small_columns(rows: Any, pictures: Container[str]) -> list[str]:
    features = rows.features.items()
    return [key for key, kind in features if key not in pictures and "binary" not in repr(kind)]


def _stated_classes(rows: Any, key: str, labels: Sequence[Any]) -> tuple[str, ...] | None:
    """A Hugging Face set's names, unless its transform has changed the numbers that they name."""
    if not hasattr(rows, "cast_column") or key not in rows.features:
        return None
    if rows.format["type"] == "custom":
        stored = rows.with_format(None).select_columns([key])[:][key]
        pairs = zip(labels, stored, strict=True)
        if any(own is not None and not np.array_equal(own, other) for own, other in pairs):
            return None
    feature = getattr(rows.features[key], "feature", rows.features[key])  # that of a list's items
    return cells.distinct_names(getattr(feature, "names", None))
