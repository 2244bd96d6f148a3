"""Several sources laid end to end. Each keeps all its rows, and the recipe chooses among them."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import storage
from gpupipe.errors import DataError
from gpupipe.sources import reading
from gpupipe.sources.class_lists import ClassLists
from gpupipe.sources.reading import FileReader, Reader, RowReader, ShardStream
from gpupipe.sources.source import LabelMode, Labels, MaskMaker, Objects, Peek, Source


@dataclass(frozen=True, eq=False, kw_only=True)
class Joined(Source):
    parts: tuple[Source, ...]
    starts: tuple[int, ...]  # each part's first index, and then the size

    @property
    def shares_files(self) -> bool:  # type: ignore[override]
        return any(part.shares_files for part in self.parts)

    def _owner(self, index: int) -> tuple[Source, int]:
        number = bisect.bisect_right(self.starts, index) - 1
        return self.parts[number], index - self.starts[number]

    def _shares(self, indices: np.ndarray) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
        """Each part that has some of `indices`: their places there, and its own numbers."""
        for part, (start, stop) in zip(self.parts, itertools.pairwise(self.starts), strict=True):
            if len(places := np.flatnonzero((indices >= start) & (indices < stop))):
                yield part, places, indices[places] - start

    def name(self, index: int) -> str:
        part, own = self._owner(index)
        return part.name(own)

    def portable_names(self, rows: np.ndarray) -> list[str]:
        return self._from_parts(rows, lambda part, own: part.portable_names(own)).tolist()

    def origins(self, rows: np.ndarray) -> list[Hashable]:
        return self._from_parts(rows, lambda part, own: part.origins(own)).tolist()

    def path_column(self, rows: np.ndarray) -> np.ndarray:
        return self._from_parts(rows, lambda part, own: part.path_column(own))

    def peek(self, most: int | None, jpegs: bool = True) -> Iterator[tuple[int, Peek]]:
        for turn in itertools.zip_longest(*(part.peek(most, jpegs) for part in self.parts)):
            pairs = zip(self.starts, turn, strict=False)
            yield from ((start + each[0], each[1]) for start, each in pairs if each)

    def _from_parts(self, rows: np.ndarray, ask: Callable[[Source, np.ndarray], Any]) -> np.ndarray:
        values = np.empty(len(rows), object)
        for part, places, own in self._shares(rows):
            values[places] = np.fromiter(ask(part, own), object, len(own))
        return values

    def file(self, entry: str, index: int) -> str | None:
        part, own = self._owner(index)
        return part.file(entry, own)

    def why_empty(self, index: int) -> str | None:
        part, own = self._owner(index)
        return part.why_empty(own)

    def fingerprint(self) -> str:
        return storage.digest(*(part.fingerprint() for part in self.parts))

    def details(self) -> str:
        return storage.digest(*(part.details() for part in self.parts))

    def content_stamp(self) -> str | None:
        stamps = [part.content_stamp() for part in self.parts]
        # Class names decide the joined labels, and shards have them only in their details.
        return None if None in stamps else storage.digest(self.details(), *map(str, stamps))

    def require_unchanged(self, indices: np.ndarray) -> None:
        for part, _, own in self._shares(indices):
            part.require_unchanged(own)

    def labels(self, mode: LabelMode | None) -> Labels | None:
        each = [part.labels(mode) for part in self.parts]
        if not (found := _all_or_none(self.parts, each, "labels")):
            return None
        if len(modes := {labels.mode for labels in found}) > 1:
            if "float" not in modes:
                return self.labels("multi_hot")
            raise ValueError(
                f"concat's sources have {sorted(modes)} labels. Say which all are with .labels()."
            )
        values: list[Any] = [labels.values for labels in found]
        if found[0].mode == "float":
            return Labels("float", None, _stacked(values, "labels"))
        classes, numbers = _match_classes([labels.classes for labels in found])
        if found[0].mode != "multi_hot":
            return Labels(found[0].mode, classes, _renumbered(numbers, values))
        counts = np.concatenate([np.diff(lists.offsets) for lists in values])
        owners = np.repeat(np.arange(len(counts)), counts)
        flat = _renumbered(numbers, [lists.numbers for lists in values])
        lists = ClassLists.of_pairs(owners, flat, len(counts), len(classes))
        return Labels("multi_hot", classes, lists)

    def counted_from(self, first: int) -> Source:
        return replace(self, parts=tuple(part.counted_from(first) for part in self.parts))

    def reader(self, in_sequence: bool) -> Reader:
        seekers: list[Any] = [part.reader(False) for part in self.parts]
        streams: list[Any] = [part.reader(True) for part in self.parts]
        all_seek = all(reader.seeks for reader in seekers)
        if all(isinstance(reader, FileReader) for reader in seekers):
            return FileReader(self._paths, seekers[0].needs_python)
        if not any(reader.seeks for reader in streams) and (in_sequence or not all_seek):
            return ShardStream(
                functools.partial(_open, streams),
                tuple(size for reader in streams for size in reader.shard_sizes),
                next(filter(None, (reader.needs_python for reader in streams)), None),
                cycle=min(reader.cycle for reader in streams),
            )
        if not all_seek:
            raise ValueError(
                "concat can't join compressed shards or large Parquet files, which are read in "
                "sequence, with files or arrays. Decompress the shards, or unpack the files."
            )
        return RowReader(
            self.payload, self._take, reading.floats_of(self.payload), defects=self.defects
        )

    def _paths(self) -> Mapping[str, tf.Tensor]:
        each = [part.reader(False).paths() for part in self.parts]  # type: ignore[attr-defined]
        with tf.init_scope(), tf.device("/CPU:0"):
            return {entry: tf.concat([paths[entry] for paths in each], 0) for entry in each[0]}

    def _take(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        taken = {
            entry: np.empty([len(indices), *spec.shape], spec.dtype.as_numpy_dtype)
            for entry, spec in self.payload.items()
        }
        for part, places, own in self._shares(indices):
            reader = part.reader(False)
            values = reader.take(own) if isinstance(reader, RowReader) else _files(part, own)
            for entry, column in taken.items():
                column[places] = values[entry]
        return taken


def joined_source(parts: Sequence[Source]) -> Joined:
    for part in parts:
        if part.reader(False).unpacking:
            raise ValueError(
                f"concat can't join {part.location}, whose records are turned into pixels one by "
                "one. Give one from_tfrecord a list of all the patterns."
            )
        if part.payload != parts[0].payload:
            raise ValueError(
                f"concat needs samples of one kind, but {parts[0].location} has "
                f"{_contents(parts[0])}, and {part.location} has {_contents(part)}."
            )
    starts = tuple(itertools.accumulate((part.size or 0 for part in parts), initial=0))
    names = dict.fromkeys(name for part in parts for name in part.fields)
    source = Joined(
        kind="+".join(dict.fromkeys(part.kind for part in parts)),
        location=" + ".join(part.location for part in parts),
        size=starts[-1],
        payload=parts[0].payload,
        fields={name: _field(parts, name) for name in names},
        objects=_objects(parts),
        defects={
            start + index: reason
            for part, start in zip(parts, starts, strict=False)
            for index, reason in part.defects.items()
        },
        parts=tuple(parts),
        starts=starts,
    )
    source.reader(False)  # raises for parts that can't be read together
    return source


def _contents(source: Source) -> str:
    return ", ".join(
        f"an encoded {entry}" if s.dtype == tf.string else f"{entry} {s.dtype.name} {s.shape}"
        for entry, s in source.payload.items()
    )


def _files(source: Source, indices: np.ndarray) -> dict[str, np.ndarray]:
    """What can't be read stays empty, and the decoder finds out why."""
    taken = {entry: np.full(len(indices), b"", object) for entry in source.payload}
    for entry, (place, index) in itertools.product(taken, enumerate(indices.tolist())):
        if index not in source.defects:
            with contextlib.suppress(DataError):
                path = os.fsencode(source.file(entry, index) or "")
                taken[entry][place] = reading.read_file(path)
    return taken


@tf.autograph.experimental.do_not_convert
def _open(streams: Sequence[ShardStream], number: tf.Tensor) -> tf.data.Dataset:
    """The shard of that number. Every stream but its own gives nothing."""
    pieces = []
    for stream in streams:
        is_own = (number >= 0) & (number < len(stream.shard_sizes))
        own = tf.data.Dataset.from_tensors(number).take(tf.cast(is_own, tf.int64))
        pieces.append(own.flat_map(stream.open))
        number -= len(stream.shard_sizes)
    return functools.reduce(tf.data.Dataset.concatenate, pieces)


def _all_or_none(parts: Sequence[Source], values: Sequence[Any], what: str) -> list[Any]:
    lacking = [part for part, value in zip(parts, values, strict=True) if value is None]
    if 0 < len(lacking) < len(parts):
        raise ValueError(f"{lacking[0].location} has no {what}, but others in concat have.")
    return [] if lacking else list(values)


def _stacked(arrays: Sequence[np.ndarray], what: str) -> np.ndarray:
    if len(shapes := {array.shape[1:] for array in arrays}) > 1:
        raise ValueError(f"concat's sources have {what} of different shapes: {sorted(shapes)}.")
    return np.concatenate(arrays)


def _match_classes(lists: Sequence[Any]) -> tuple[tuple[str, ...], list[np.ndarray]]:
    """All the classes, and for each list the new numbers of its own."""
    numbered = {all(map(str.isdecimal, names or ())) for names in lists if names != ()}
    if len(numbered) > 1 or None in lists:
        raise ValueError(
            "concat matches classes by name, but a source has only numbers for them. Name them "
            "with its classes=[...], or give it the names as labels."
        )
    classes = list(dict.fromkeys(itertools.chain(*lists)))
    if complete := [names for names in lists if len(names) == len(classes)]:
        classes = list(complete[0])
    elif all(list(names) == sorted(names) for names in lists):
        classes.sort()  # as one source of them all would number them
    spellings: dict[str, str] = {}
    for name in () if complete else (name for name in classes if len(name) > 1):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise ValueError(
                f"concat's classes {other!r} and {name!r} look like one. Spell them alike, or if "
                "they are two, give one source all the names as its classes=[...]."
            )
    number = {name: i for i, name in enumerate(classes)}
    return tuple(classes), [np.array([number[n] for n in names], np.int64) for names in lists]


def _renumbered(numbers: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([new[old] for new, old in zip(numbers, labels, strict=True)])


def _field(parts: Sequence[Source], name: str) -> np.ndarray:
    """A source that lacks the field gets "" or NaN, as a blank cell does, or a weight of 1."""
    columns = [part.fields[name] for part in parts if name in part.fields]
    is_text = any(column.dtype.kind == "O" for column in columns)
    blank = np.array("", object) if is_text else np.float32(1 if name == "weight" else np.nan)
    shape = columns[0].shape[1:]
    filled = [
        part.fields.get(name, np.broadcast_to(blank, (part.size or 0, *shape))) for part in parts
    ]
    joined = _stacked(filled, repr(name))
    return np.array([*map(str, joined.tolist())], object) if is_text else joined


def _objects(parts: Sequence[Source]) -> Objects | None:
    if not (found := _all_or_none(parts, [part.objects for part in parts], "boxes")):
        return None
    if len({(each.relative, each.keypoint_pairs or ()) for each in found}) > 1:
        raise ValueError(
            "concat joins boxes of one format, or COCO's with VOC's, and keypoints only if they "
            "mirror alike. Convert one set first."
        )
    classes, numbers = _match_classes([each.classes for each in found])
    keypoints = _all_or_none(parts, [each.keypoints for each in found], "keypoints")
    sizes = [
        np.zeros((len(each.offsets) - 1, 2), np.float32) if each.sizes is None else each.sizes
        for each in found
    ]
    upright = [
        np.zeros(len(each.offsets) - 1, bool) if each.upright is None else each.upright
        for each in found
    ]
    return replace(
        found[0],
        offsets=np.cumsum(np.concatenate([[0], *(np.diff(each.offsets) for each in found)])),
        boxes=np.concatenate([each.boxes for each in found]),
        labels=_renumbered(numbers, [each.labels for each in found]),
        classes=classes,
        keypoints=_stacked(keypoints, "keypoints") if keypoints else None,
        sizes=None if all(each.sizes is None for each in found) else np.concatenate(sizes),
        keypoint_pairs=None
        if any(each.keypoint_pairs is None for each in found)
        else found[0].keypoint_pairs,
        upright=np.concatenate(upright),
        masks=_masks(parts, [each.masks for each in found], numbers),
    )


@dataclass(frozen=True, eq=False)
class _JoinedMasks(MaskMaker):
    makers: Sequence[MaskMaker]
    starts: Sequence[int]
    values: Sequence[np.ndarray]  # for each part, the new value of each of its classes

    def make(self, index: int, height: int, width: int, stored: np.ndarray) -> np.ndarray:
        part = bisect.bisect_right(self.starts, index) - 1
        mask = self.makers[part].make(index - self.starts[part], height, width, stored)
        return mask if self.instances else self.values[part][mask]

    def digest(self) -> str:
        return storage.digest(*(maker.digest() for maker in self.makers))


def _masks(
    parts: Sequence[Source], makers: Sequence[MaskMaker | None], numbers: Sequence[np.ndarray]
) -> MaskMaker | None:
    if not (found := _all_or_none(parts, makers, "masks")):
        return None
    if len({maker.instances for maker in found}) > 1:
        raise ValueError('concat needs the same masks= for all: "semantic" or "instance".')
    is_wide = found[0].instances or max(new.max(initial=0) for new in numbers) >= 254
    dtype = np.uint16 if is_wide else np.uint8
    starts = list(itertools.accumulate((part.size or 0 for part in parts), initial=0))
    values = [np.append(0, new + 1).astype(dtype) for new in numbers]
    return _JoinedMasks(dtype, found[0].instances, found, starts, values)
