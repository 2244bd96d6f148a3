"""What the sources of this folder share: a cell becomes an encoded file, or a reason why not."""

from __future__ import annotations

import abc
import functools
import io
import os
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageOps

from gpupipe.base.schema import looks_channels_first
from gpupipe.errors import DataError
from gpupipe.sources import listing
from gpupipe.sources.labels import LabelColumn
from gpupipe.sources.reading import Reader, RowReader, all_over
from gpupipe.sources.shards.columns import join_labels
from gpupipe.sources.source import BATCH_ENTRIES, LabelMode, Labels, Peek, Source

Row = Mapping[str, Any] | str  # a cell for each payload entry, or why there are none


@dataclass(frozen=True, eq=False, kw_only=True)
class CellSource(Source):
    column: LabelColumn | None
    # Why a sample came with no bytes. Unlike `defects`, these turn up only as they are read.
    reasons: dict[int, str] = field(default_factory=dict)

    @abc.abstractmethod
    def rows(self, indices: np.ndarray) -> Iterator[Row]: ...

    def folder_of(self, index: int) -> str:
        """Where a cell's relative path starts."""
        return "."

    def reader(self, in_sequence: bool) -> Reader:
        return RowReader(self.payload, self.take)

    def take(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return self.files(indices.tolist(), self.rows(indices))

    def files(self, indices: Sequence[int], rows: Iterator[Row]) -> dict[str, np.ndarray]:
        taken = {entry: np.full(len(indices), b"", object) for entry in self.payload}
        for place, (index, row) in enumerate(zip(indices, rows, strict=True)):
            if index in self.defects:
                continue
            try:
                if isinstance(row, str):
                    raise ValueError(row)
                own = {k: as_file(row[k], k, self.folder_of(index)) for k in self.payload}
            except (ValueError, OSError, DataError) as error:
                self.reasons[index] = str(getattr(error, "reason", error))
                continue
            for entry, data in own.items():
                taken[entry][place] = data
        return taken

    def why_empty(self, index: int) -> str | None:
        return self.defects.get(index) or self.reasons.get(index)

    def peek(self, most: int | None, jpegs: bool = True) -> Iterator[tuple[int, Peek]]:
        for index in all_over(self.size or 0, most):
            take = functools.cache(functools.partial(self.take, np.array([index])))
            yield index, functools.partial(lambda take, entry, _: take()[entry][0], take)

    def labels(self, mode: LabelMode | None) -> Labels | None:
        return self.column.resolve(mode) if self.column else None

    def counted_from(self, first: int) -> Source:
        return replace(self, column=self.column and self.column.counted_from(first))


def holds_pixels(cell: Any) -> bool:
    """Whether it is an image itself, and not a path. No path has a NUL."""
    if isinstance(cell, bytes | bytearray | memoryview):
        return b"\0" in bytes(cell[:4096]) or bool(listing.SIGNATURE.match(bytes(cell[:256])))
    return isinstance(cell, Mapping | Image.Image) or getattr(cell, "ndim", 0) > 1


def as_file(cell: Any, entry: str, folder: str) -> bytes:
    """Raises `ValueError`. Pixels go into an uncompressed TIFF, which holds any depth and bands."""
    if isinstance(cell, Mapping):  # Hugging Face's
        cell = cell.get("bytes") or cell.get("path")
    if cell is None:
        raise ValueError(f"its {entry} is null")
    if isinstance(cell, bytes | bytearray | memoryview):
        return bytes(cell)
    if isinstance(cell, str | os.PathLike):
        path = os.fspath(cell)
        is_whole = listing.is_remote(path) or os.path.isabs(path)
        if not listing.is_file(path := path if is_whole else listing.join(folder, path)):
            raise ValueError(f"its {entry} is the path {path!r:.200}, where there is no file")
        return listing.read_bytes(path)
    file = io.BytesIO()
    if isinstance(cell, Image.Image):
        ImageOps.exif_transpose(cell).save(file, "TIFF", compression="raw")
        return file.getvalue()
    pixels = np.asarray(cell)
    if (
        pixels.ndim not in (2, 3)
        or pixels.dtype.kind not in "biuf"
        or looks_channels_first(pixels.shape)
    ):
        raise ValueError(
            f"its {entry} is {type(cell).__name__} of {list(pixels.shape)}, but must be a file's "
            "bytes, a path, a Pillow image or an array of [height, width, channels]"
        )
    if entry == "image" and pixels.dtype == np.int64:
        raise ValueError(
            "its image is int64 or nested lists, which have no scale. Make it uint8 or uint16, or "
            "cast a Hugging Face column to datasets.Image()"
        )
    bands = np.atleast_3d(pixels).shape[2]
    colours = "rgb" if bands in (3, 4) else "minisblack"
    pixels, layout = (pixels, "contig") if bands > 1 else (pixels.reshape(pixels.shape[:2]), None)
    tifffile.imwrite(file, pixels, photometric=colours, planarconfig=layout, metadata=None)
    return file.getvalue()


def first_missing(
    keys: Mapping[str, str], label: str | None, present: Container[str]
) -> tuple[str, str] | None:
    """The first column that was asked for and isn't there, and what to do about it."""
    for role, key in keys.items():
        if key not in present:
            return key, f"Name the right one with {role}="
    if label and label not in present:
        return label, "Name the right one with label=, or give label=None"
    return None


def label_column(
    values: Sequence[Any],
    key: str,
    classes: Sequence[str] | None,
    name: Callable[[int], str],
    defects: dict[int, str],
) -> LabelColumn | None:
    """Samples whose label is null are added to `defects`."""
    rows = [[value] if type(value) in (int, float, str) else _listed(value) for value in values]
    return join_labels(rows, key, classes, name, defects)


def renumbered(
    labels: Sequence[Any], stated: Sequence[str] | None, classes: Sequence[str] | None
) -> Sequence[Any]:
    """From the data's own class numbers to those of `classes`. Other names only rename them."""
    if not stated or not classes:
        return labels
    place = {name: at for at, name in enumerate(classes)}
    if all(place.get(name, at) == at for at, name in enumerate(stated)):
        return labels
    for name in (name for name in stated if name not in place):
        raise ValueError(f"classes has the data's own names in another order, but lacks {name!r}.")
    new = {at: place[name] for at, name in enumerate(stated)}
    return [
        [new.get(each, each) for each in label]
        if isinstance(label, list)
        else new.get(label, label)
        for label in labels
    ]


def _listed(value: Any) -> list[Any] | None:
    if value is None:
        return None
    values = sorted(value) if isinstance(value, set) else np.ravel(np.asarray(value, object))
    plain = (each.item() if isinstance(each, np.generic) else each for each in values)
    return [
        each.decode(errors="replace")
        if isinstance(each, bytes)
        else each + 0
        if isinstance(each, bool)
        else each
        for each in plain
    ]


def as_fields(columns: Mapping[str, Sequence[Any]]) -> dict[str, np.ndarray]:
    """Those that hold a number or a text for each sample, or equally many numbers."""
    fields = {}
    for key, values in columns.items():
        if (column := _field(values)) is not None:
            fields[f"stored_{key}" if key in (*BATCH_ENTRIES, "path") else key] = column
    return fields


def _field(values: Sequence[Any]) -> np.ndarray | None:
    kinds = set(map(type, values)) - {type(None)}
    if kinds and all(issubclass(kind, str) for kind in kinds):
        return np.array([value or "" for value in values], object)
    if kinds and all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
        if None in values and kinds == {int} and max(abs(value or 0) for value in values) > 2**53:
            return _field([value if value is None else str(value) for value in values])  # as ids
        return np.array([np.nan if value is None else value for value in values])
    if kinds <= {list, np.ndarray} and len({np.size(value) for value in values}) == 1:
        column = np.array(values)
        return column if column.dtype.kind in "biuf" else None
    return None


def distinct_names(names: Sequence[str] | None) -> tuple[str, ...] | None:
    """A data set's own class names. One that comes twice, as ImageNet's crane, gets its number."""
    uses = Counter(names or ())
    return tuple(n if uses[n] == 1 else f"{n} ({at})" for at, n in enumerate(names or ())) or None
