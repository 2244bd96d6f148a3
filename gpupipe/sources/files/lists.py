"""Lists of paths and labels."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpupipe.errors import DataError
from gpupipe.sources import listing
from gpupipe.sources.arrays import label_column
from gpupipe.sources.files.csv import warn_of_repeats
from gpupipe.sources.files.frame import column_of, read_frame
from gpupipe.sources.files.listed import ListedFiles, PathList
from gpupipe.sources.files.locate import locate
from gpupipe.sources.labels import categories_of, class_names
from gpupipe.sources.source import BATCH_ENTRIES


def files_source(
    paths: Any,
    labels: Any,
    classes: Iterable[Any] | None,
    masks: Any,
    fields: dict[str, Any],
    targets: Any = None,
) -> ListedFiles:
    """The files in the order given. Relative paths start at the working folder."""
    if isinstance(paths, str | bytes | os.PathLike):
        raise TypeError(
            "paths must be a list of files. For a folder use from_folder, and for a pattern "
            "sorted(glob.glob(pattern))."
        )
    pair = [] if targets is None else ["target"]
    if taken := sorted(fields.keys() & {*BATCH_ENTRIES, "path", *pair} - {"weight"}):
        raise ValueError(
            f"A batch has its own {taken[0]!r}, so give that field another name. Labels go in "
            "labels=, masks in masks=, and boxes come from from_coco, from_voc or from_yolo."
        )
    if labels is None and classes is not None:
        raise ValueError("classes was given, but no labels.")
    given = {"paths": paths, "labels": labels, "masks": masks, "targets": targets, **fields}
    columns = {name: column_of(each, name) for name, each in given.items() if each is not None}
    if not (size := len(columns["paths"])):
        raise ValueError("paths is empty. If it comes from a pattern, that matched no file.")
    for name, column in columns.items():
        if len(column) != size:
            raise ValueError(f"{name} has {len(column):,} rows, but paths has {size:,}.")

    files, defects = {}, dict[int, str]()
    for entry, argument in {"image": "paths", "mask": "masks", "target": "targets"}.items():
        if argument in columns:
            files[entry], missing = _files(entry, argument, columns[argument])
            defects = missing | defects
    warn_of_repeats("paths", files["image"])
    classes = class_names(classes) or categories_of(labels)
    labels = columns["labels"].tolist() if "labels" in columns else None
    return ListedFiles(
        kind="files",
        location=files["image"].summary(),
        files=files,
        column=None if labels is None else label_column(labels, size, classes),
        fields={
            name: read_frame({"field": columns[name]}, ()).typed("field")
            for name in fields
            if name in columns
        },
        defects=defects,
    )


def _files(entry: str, argument: str, given: np.ndarray) -> tuple[PathList, dict[int, str]]:
    names = []
    for index, each in enumerate(given.tolist()):
        if not isinstance(each, str | bytes | os.PathLike | None):
            raise TypeError(
                f"{argument}[{index}] must be a path; got {type(each).__name__}. "
                "Pixels go to from_arrays."
            )
        names.append("" if each is None else os.fsdecode(each))
        if "\0" in names[-1]:
            raise ValueError(f"{argument}[{index}] must be a path; got {each!r:.40}.")
    paths, missing = locate(listing.absolute("."), names)
    if len(missing) == len(paths):
        raise DataError(
            paths[0],
            f"does not exist, nor does any other of the {argument}. Relative paths start at the "
            f"working folder, {listing.absolute('.')}.",
        )
    reason = (
        "the file does not exist" if entry == "image" else f"has no {entry}: {{}} does not exist"
    )
    return PathList.scattered(paths), {index: reason.format(paths[index]) for index in missing}
