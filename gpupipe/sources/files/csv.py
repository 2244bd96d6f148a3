"""A manifest: a table with a row for each image."""

from __future__ import annotations

import functools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.errors import DataError, warn
from gpupipe.sources import listing
from gpupipe.sources.bands import band_entries
from gpupipe.sources.files.delimited import Table, read_table
from gpupipe.sources.files.frame import Frame, read_frame
from gpupipe.sources.files.listed import ListedFiles, PathList
from gpupipe.sources.files.locate import locate
from gpupipe.sources.files.moved import find_images
from gpupipe.sources.labels import FLAGS, NUMBER, LabelColumn, class_names
from gpupipe.sources.source import BATCH_ENTRIES, Source
from gpupipe.sources.tables.cells import holds_pixels
from gpupipe.sources.tables.sequence import SequenceSource
from gpupipe.sources.text import column_key

_QUANTITIES = re.compile(
    r"(?<![a-z])(age|year|month|day|count|price|score|rating|weight|height|angle)s?(?![a-z])"
)
_LOOKED_AT = 100  # cells, to tell whether a frame holds the images themselves
_ON_WINDOWS = re.compile(r"[A-Za-z]:[\\/]|\\\\")


def csv_source(
    path: Any,
    image: str | Sequence[str] = "path",
    label: str | Sequence[str] | None = "label",
    root: Any = None,
    mask: str | None = None,
    classes: Iterable[Any] | None = None,
    label_sep: str | None = None,
    target: str | None = None,
) -> Source:
    """The images that the manifest lists. Its other columns become fields."""
    path = listing.absolute(path)
    read = functools.partial(read_table, path)
    return _source(read, path, image, label, root, mask, classes, label_sep, target)


def frame_source(frame: Any, *arguments: Any) -> Source:
    """The same for a table in memory. With no root, its paths start at the working folder."""
    return _source(functools.partial(read_frame, frame), None, *arguments)


def _source(
    read: Callable[[Sequence[tuple[str, str]]], Table],
    path: str | None,
    image: str | Sequence[str],
    label: str | Sequence[str] | None,
    root: Any,
    mask: str | None,
    classes: Iterable[Any] | None,
    label_sep: str | None,
    target: str | None = None,
) -> Source:
    names, folder = class_names(classes), path and os.path.dirname(path)
    if root is not None:
        folder = listing.absolute(root, "root")
    several = isinstance(label, Iterable) and not isinstance(label, str)
    label_columns: list[Any] = [] if label is None else list(label) if several else [label]
    bands: list[Any] = list(image) if isinstance(image, list | tuple) and image else [image]
    file_columns = dict(zip(band_entries(len(bands)), bands, strict=True))
    file_columns |= {k: v for k, v in {"mask": mask, "target": target}.items() if v is not None}
    file_columns = {entry: _column_name(name) for entry, name in file_columns.items()}
    label_columns = [*map(_column_name, label_columns)]
    if label_sep is not None and (not isinstance(label_sep, str) or not label_sep):
        raise TypeError(f"label_sep must be text, such as '|' or ' '; got {label_sep!r}.")
    if not label_columns and (names or label_sep):
        raise ValueError("classes and label_sep need a label column, and label is None.")

    needed = [
        (name, f"Name the right one with {entry.split()[0]}=.")
        for entry, name in file_columns.items()
    ]
    needed += [
        (name, "Name the right one with label=, or give label=None.") for name in label_columns
    ]
    table = read(needed)
    if folder and root is not None:
        listing.require_folder(folder)

    files, defects = {}, dict[int, str]()
    cells = (
        {k: table.values[column_key(n)] for k, n in file_columns.items()}
        if isinstance(table, Frame)
        else {}
    )
    if not any(holds_pixels(cell) for column in cells.values() for cell in column[:_LOOKED_AT]):
        for entry, name in file_columns.items():
            files[entry], missing = _files(table, entry, name, folder)
            defects = missing | defects
        warn_of_repeats(table.path, table.cells(file_columns["image"]))

    used = {column_key(name) for name, _ in needed}
    column = (
        _label_column(table, label_columns, several, names, label_sep) if label_columns else None
    )
    fields = {
        f"csv_{key}" if key in (*BATCH_ENTRIES, "path", *file_columns) else key: table.typed(key)
        for key in table.columns
        if key not in used and not (isinstance(table, Frame) and table.holds_files(key))
    }
    if not files:
        return SequenceSource(
            kind="sequence",
            location=f"{len(cells['image']):,} rows of a frame",
            size=len(cells["image"]),
            payload=dict.fromkeys(cells, tf.TensorSpec([], tf.string)),
            fields=fields,
            column=column,
            row=lambda index: {entry: values[index] for entry, values in cells.items()},
            owner=table,
            place=table.place,
            folder=folder or listing.absolute("."),
        )
    return ListedFiles(
        kind="csv" if path else "dataframe",
        location=path or files["image"].summary(),
        files=files,
        column=column,
        fields=fields,
        defects=defects,
        origin=table.place,
    )


def _column_name(name: Any) -> str:
    """A frame that was read with no header has numbers for names."""
    if (
        isinstance(name, bool)
        or not isinstance(name, str | int | np.integer)
        or not f"{name}".strip()
    ):
        raise TypeError(f"image, label, mask and target take column names; got {name!r}.")
    return str(name)


def _files(
    table: Table, entry: str, column: str, folder: str | None
) -> tuple[PathList, dict[int, str]]:
    cells = table.cells(column)
    start = folder or listing.absolute(".")
    paths, missing = locate(start, cells)
    if missing and all(_ON_WINDOWS.match(cells[index]) or not cells[index] for index in missing):
        paths, reasons = find_images(start, cells)
        missing = [*reasons]
    if len(missing) == len(paths):
        raise DataError(
            f"{paths[0]} ({table.place(0)})",
            f"does not exist, nor does any other file in the column {column!r}. "
            "Give the folder that the paths start from as root=.",
        )
    defects = {}
    for index in missing:
        if not cells[index]:
            defects[index] = f"has no {entry}: the column {column!r} is blank"
        elif entry != "image":
            defects[index] = f"has no {entry}: {paths[index]} does not exist"
        else:
            defects[index] = "the file does not exist"
    return PathList.of(folder, paths) if folder else PathList.scattered(paths), defects


def warn_of_repeats(where: str, paths: Iterable[str]) -> None:
    repeated = [cell for cell, count in Counter(paths).items() if cell and count > 1]
    if repeated:
        warn(
            f"{where} lists some images more than once: {listing.some(repeated)}. "
            "Each row is a sample of its own."
        )


def _label_column(
    table: Table,
    columns: list[str],
    several: bool,
    classes: tuple[str, ...] | None,
    separator: str | None,
) -> LabelColumn:
    if not several and (given := table.lists(columns[0])) is not None:
        return _from_lists(given, table, classes, separator)
    if not several and separator is None:
        return LabelColumn.of_values(
            np.array(table.plain(columns[0]), object),
            table.place,
            classes or table.classes(columns[0]),
            quantity=bool(_QUANTITIES.search(column_key(columns[0]))),
        )
    if separator is None:
        cells = [[FLAGS.get(c.lower(), c) for c in table.plain(n)] for n in columns]
        distinct = set().union(*cells) - {""}
        if len(distinct) < 2 or any(map(NUMBER.fullmatch, distinct)):
            if classes not in (None, tuple(columns)):
                raise ValueError(
                    "The label columns are the classes: order label=, and drop classes=."
                )
            return LabelColumn.of_values(np.array(cells, object).T, table.place, columns)
    lists = [
        [part for cell in row for part in _split(cell, separator) if part]
        for row in zip(*map(table.cells, columns), strict=True)
    ]
    return LabelColumn.of_lists(lists, table.place, classes)


def _from_lists(
    rows: list[Any], table: Table, classes: tuple[str, ...] | None, separator: str | None
) -> LabelColumn:
    """A separator says that they list classes, unless they are plainly a flag for each."""
    widths, values = {len(row) for row in rows}, (value for row in rows for value in row)
    are_flags = len(widths) == 1 and max(widths) > 1 and all(value in (0, 1) for value in values)
    if separator is None or are_flags:
        return LabelColumn.of_rows(rows, table.place, classes)
    lists = [
        [part for value in row for part in _split(str(value), separator) if part] for row in rows
    ]
    return LabelColumn.of_lists(lists, table.place, classes)


def _split(cell: str, separator: str | None) -> list[str]:
    cell = unicodedata.normalize("NFC", cell)
    return [cell] if separator is None else [part.strip() for part in cell.split(separator)]
