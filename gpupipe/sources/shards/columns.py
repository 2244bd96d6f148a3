"""Join the columns of shard indexes into a source's labels, fields and boxes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpupipe.errors import DataError, warn
from gpupipe.sources.labels import LabelColumn, classes_or_heads
from gpupipe.sources.shards.index import ShardIndex
from gpupipe.sources.source import BATCH_ENTRIES, LabelMode, Objects

_CLASS_KEY = re.compile(r"label|class|cls|categor", re.IGNORECASE)


def join_labels(
    labels: list[list[Any] | None],
    key: str,
    classes: Sequence[str] | None,
    name: Callable[[int], str],
    defects: dict[int, str],
    class_count: int = 0,
) -> LabelColumn | None:
    """Samples whose label is missing, or unlike the others, are added to `defects`."""
    usable = {i: label for i, label in enumerate(labels) if label is not None and i not in defects}
    if all(label == [-1] for label in usable.values()):
        if usable:
            warn(f"Every {key!r} is -1, as in a test split, so these samples have no labels.")
        return None
    lengths = Counter(map(len, usable.values()))
    kinds = Counter(type(value) for label in usable.values() for value in label)
    is_numeric = kinds[str] < kinds[int] + kinds[float]
    is_flags = len(lengths) == 1 and all(v in (0, 1) for label in usable.values() for v in label)
    is_lists = max(lengths) > 1 and not kinds[float] and not is_flags
    length = max(lengths, key=lambda n: (n > 0, lengths[n]))
    for i, label in enumerate(labels):
        if label is None or not (label or is_lists):
            defects.setdefault(i, f"it has no label ({key!r})")
        elif is_numeric and kinds[str] and str in map(type, label):
            defects.setdefault(i, f"its label {label[0]!r:.40} is not a number, as the others are")
        elif len(label) != length and not is_lists:
            defects.setdefault(i, f"its label has {len(label)} values, and the others {length}")
    # Bad samples are never delivered. Give them a good sample's label, so that they add no class.
    stand_in = next((label for i, label in usable.items() if i not in defects), None)
    if stand_in is None:
        return None
    rows = [stand_in if i in defects else usable[i] for i in range(len(labels))]
    if is_lists and len({*map(len, rows)}) == 1 and not kinds[str]:
        return classes_or_heads(np.array(rows), name, classes)
    if is_lists:
        return LabelColumn.of_lists(rows, name, classes)
    values = np.array(rows, None if is_numeric else object)
    if length > 1:
        return LabelColumn.of_values(values, name, classes)
    is_class = values.dtype.kind == "i" and (class_count or _CLASS_KEY.search(key))
    default: LabelMode | None = "int" if is_class else None
    return LabelColumn.of_values(values[:, 0], name, classes, default=default, count=class_count)


def join_fields(indexes: list[ShardIndex], defects: dict[int, str]) -> dict[str, np.ndarray]:
    """A column for each key whose values are all small scalars. Missing values are "" or NaN."""
    fields = {}
    for key in sorted({key for index in indexes for key in index.fields}):
        parts = [index.fields.get(key, [None] * len(index)) for index in indexes]
        if None in parts:
            continue
        values = [value for part in parts for value in part or ()]
        kinds = set(map(type, values)) - {type(None)}
        if str in kinds:
            column = np.array(["" if value is None else str(value) for value in values], object)
        elif float in kinds or any(v is None and i not in defects for i, v in enumerate(values)):
            column = np.array(values, np.float64)
        else:
            column = np.array([value or 0 for value in values], np.int64)
        fields[f"stored_{key}" if key in BATCH_ENTRIES else key] = column
    return fields


def join_objects(
    samples: list[list[list[Any]] | None],
    classes: Sequence[str] | None,
    name: Callable[[int], str],
) -> Objects | None:
    """Boxes keep their stored class numbers, unless `classes` gives their names an order."""
    if all(objects is None for objects in samples):
        return None
    offsets = np.cumsum([0, *(len(objects or ()) for objects in samples)], dtype=np.int64)
    rows = [row for objects in samples for row in objects or ()]
    if classes is None:
        has_numbers = all(row[4] is not None for row in rows)
        classes = _box_classes(rows) if has_numbers else sorted({row[5] for row in rows} - {None})
        by_name = not has_numbers
    else:
        by_name = True
    positions = {text: i for i, text in enumerate(classes)}
    labels = np.empty(len(rows), np.int64)
    for i, (number, text) in enumerate(row[4:6] for row in rows):
        stored = text if by_name and text is not None else number
        position = positions.get(stored, -1) if isinstance(stored, str) else stored
        if not 0 <= position < len(classes):
            owner = int(np.searchsorted(offsets, i, "right")) - 1
            raise DataError(name(owner), f"the box class {stored!r} is not in classes=. Add it.")
        labels[i] = position
    boxes = np.array([row[:4] for row in rows], np.float32).reshape(-1, 4)
    return Objects(offsets, boxes, labels, tuple(classes), relative=True)


def as_described(
    written: Objects, indexes: list[ShardIndex], names: list[str] | None, count: int, crowd: bool
) -> Objects:
    """With TFDS's names or count of the classes, and without the crowds unless they are wanted."""
    classes = written.classes or ()
    if classes == tuple(map(str, range(len(classes)))):
        described = tuple(names or map(str, range(count)))
        classes = described if len(described) >= len(classes) else classes
    rows = (row for index in indexes for objects in index.objects for row in objects or ())
    kept = np.array([crowd or len(row) < 7 for row in rows], bool)
    return replace(
        written,
        offsets=np.append(0, np.cumsum(kept))[written.offsets],
        boxes=written.boxes[kept],
        labels=written.labels[kept],
        classes=classes,
        as_written=written,
    )


def _box_classes(rows: list[list[Any]]) -> list[str]:
    pairs = {(row[4], row[5]) for row in rows if row[5] is not None}
    names = dict(pairs)
    if not len(pairs) == len(names) == len(set(names.values())):
        warn("The boxes' class numbers and names don't match one to one, so the names are unused.")
        names = {}
    if names and "background" not in names.values() and all(row[4] for row in rows):
        names[0] = "background"
    return [names.get(i, str(i)) for i in range(max((row[4] for row in rows), default=-1) + 1)]
