"""From TFRecord shards and what is said of them to the source that reads them."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpupipe.base import arguments, storage
from gpupipe.errors import DataError, warn
from gpupipe.sources import listing
from gpupipe.sources.labels import LabelColumn, class_names
from gpupipe.sources.reading import Unpacking
from gpupipe.sources.shards import columns, records, tfds
from gpupipe.sources.shards.array_layout import Pictures, Told
from gpupipe.sources.shards.index import ShardIndex, load_indexes
from gpupipe.sources.shards.indexed import IndexedShards, forms_of, join_shards, role_key
from gpupipe.sources.shards.patterns import find_shards
from gpupipe.sources.shards.record_values import BYTES
from gpupipe.sources.shards.stored_arrays import StoredArrays
from gpupipe.sources.shards.tfrecord_scan import TFRecordFormat

_NO_LABEL = re.compile(r"(^|[/_])(height|width|depth|channels|id|index)$")
_MOST_PEEKED = 256


def tfrecord_source(
    pattern: Any,
    image: str | None = None,
    label: str | Sequence[str] | None = None,
    classes: Iterable[Any] | None = None,
    mask: str | None = None,
    told: Told = Told(),  # noqa: B008
    crowd: bool = False,
) -> IndexedShards:
    """Index the shards that `pattern` names. `image`, `label` and `mask` are feature keys."""
    heads = list(label or ()) if arguments.is_sequence(label) else []
    format = TFRecordFormat(image, None if heads else label, mask)  # type: ignore[arg-type]
    paths = find_shards(pattern, format.kind, format.is_shard)
    described = tfds.Described(os.path.dirname(paths[0]))
    format = TFRecordFormat(*(described.key_of(*pair) for pair in format.chosen().items()))
    indexes = load_indexes(paths, replace(format, label="") if heads else format)
    for path, index in zip(paths, indexes, strict=True):
        if index.intact:
            described.require_whole(path, len(index))
    label_key = role_key(indexes, "label")
    names = described.class_names(label_key) if classes is None else classes
    count = described.class_count(label_key)
    table = records_table(pattern, paths, indexes, format, None if heads else names, count)
    if heads:
        table["label_column"] = _from_fields(table, heads, classes)
    if (objects := table["objects"]) is not None:
        own = None if classes is not None and not label_key else "objects/label"
        names, count = described.class_names(own), described.class_count(own)
        table["objects"] = columns.as_described(objects, indexes, names, count, crowd)
    source = _with_arrays(records.Records(**table), indexes, described, told)
    has_target = label_key or heads or source.objects or "mask" in source.payload
    numbers = [key for key, values in source.fields.items() if values.dtype != object]
    if image is None and not has_target and not all(map(_NO_LABEL.search, numbers)):
        warn(f"These records have no known label key. If it is one of {numbers}, pass label=...")
    return source


def records_table(
    pattern: Any,
    paths: list[str],
    indexes: list[ShardIndex],
    format: TFRecordFormat,
    classes: Iterable[Any] | None,
    class_count: int = 0,
) -> dict[str, Any]:
    """The arguments of a `Records`."""
    _require_one_layout(paths, indexes)
    table = join_shards(pattern, paths, indexes, format, classes, class_count)
    readable = records.GRAPH_COMPRESSIONS
    in_graph = tuple(index.intact and index.compression in readable for index in indexes)
    stuck = [path for path, is_read in zip(paths, in_graph, strict=True) if not is_read]
    reason = f"TensorFlow's reader can't get through {listing.some(stuck)}, so Python reads on"
    keys = {role: role_key(indexes, role) or "" for role in table["payload"]}
    return table | {
        "keys": None if any(index.is_nested for index in indexes) else keys,
        "starts": np.concatenate(
            [np.array(each.spans["record"][::2], np.int64) for each in indexes]
        ),
        "in_graph": in_graph,
        "needs_python": reason if stuck else None,
    }


def _from_fields(table: dict[str, Any], keys: list[str], classes: Any) -> LabelColumn:
    fields = table["fields"]
    if missing := [key for key in keys if key not in fields]:
        raise ValueError(f"label names {missing}, but the records' numbers are {sorted(fields)}.")
    values = np.stack([fields[key] for key in keys], 1)
    return LabelColumn.of_values(values, table["location"], class_names(classes) or keys)


def _with_arrays(
    source: records.Records, indexes: list[ShardIndex], described: tfds.Described, told: Told
) -> records.Records:
    """The same source where its pictures are files, and otherwise one that reads their arrays."""
    arrays: dict[str, StoredArrays] = {}
    defects, frames = dict(source.defects), None
    for role, spans in source.spans.items():
        own = told if role == "image" and told != Told() else None
        own = own or described.told(role_key(indexes, role) or "")
        forms, peek = forms_of(indexes, role), functools.partial(_peek, source, role)
        pictures = Pictures(
            role, own, forms, spans[:, 1], source.fields, frames, peek, source.name, defects
        )
        if (found := pictures.arrays()) is not None:
            arrays[role], frames = found, found.shapes[:, list(found.axes[:2])]
        else:
            for row in (row for row, form in enumerate(forms) if form.kind != BYTES):
                defects.setdefault(row, f"its {role} is an array, and the others are files")
    for spans in source.spans.values():
        spans[list(defects)] = 0
    table = {
        name: getattr(source, name) for name in source.__dataclass_fields__ if name in vars(source)
    }
    table["defects"] = dict(sorted(defects.items()))
    if not arrays:
        return records.Records(**table)
    table["payload"] = {**source.payload, **{role: each.spec for role, each in arrays.items()}}
    ways = (f"{a.stored} {a.dtype} {a.axes} {a.shapes.tobytes()!r}" for a in arrays.values())
    table["conversion"] = storage.digest(*ways)
    if all(each.is_plain for each in arrays.values()):
        return records.PlainArrayRecords(**table, arrays=arrays)
    make = functools.partial(records.with_arrays, arrays)
    return unpacked(table, "from each record's bytes to its arrays", make)


def unpacked(table: dict[str, Any], what: str, make: Callable[..., Any]) -> records.UnpackedRecords:
    usual = int(max(spans[:, 1].mean() for spans in table["spans"].values()))
    unpacking = Unpacking(tuple(table["spans"]), usual, table["payload"], make, what)
    return records.UnpackedRecords(**table, unpacking=unpacking)


def _peek(source: IndexedShards, role: str) -> Iterator[tuple[int, bytes]]:
    return ((row, read(role, -1)) for row, read in source.peek(_MOST_PEEKED))


def _require_one_layout(paths: list[str], indexes: list[ShardIndex]) -> None:
    for path, index in zip(paths, indexes, strict=True):
        for role, key in index.roles.items():
            if key != (usual := role_key(indexes, role)):
                raise DataError(
                    path, f"has its {role} under {key!r}, but earlier shards under {usual!r}."
                )
