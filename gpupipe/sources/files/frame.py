"""A manifest that is already in memory: a pandas DataFrame, or any mapping of columns."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupipe.sources.arrays import as_field
from gpupipe.sources.files.delimited import Table
from gpupipe.sources.labels import categories_of, label_text
from gpupipe.sources.tables.cells import holds_pixels
from gpupipe.sources.text import column_key

_LISTS = (list, tuple, set, frozenset, np.ndarray)


@dataclass(frozen=True, eq=False)
class Frame(Table):
    """Paths and labels are read as a manifest's text is. Fields keep the types that they have."""

    values: Mapping[str, np.ndarray]
    categories: Mapping[str, tuple[str, ...] | None]

    def cells(self, name: str) -> list[str]:
        key = column_key(name)
        if not self.columns[key]:
            values = self.values[key].tolist()
            if self.categories[key]:  # as their categories are spelled, with 1 for 1.0
                values = [label_text(v) if isinstance(v, float) else v for v in values]
            self.columns[key] += map(_text, values)
        return self.columns[key]

    def lists(self, name: str) -> list[Any] | None:
        rows = self.values[column_key(name)].tolist()
        if not any(isinstance(row, _LISTS) for row in rows):
            return super().lists(name)
        rows = [[] if row is None else row for row in rows]
        return [list(row) if isinstance(row, _LISTS) else [row] for row in rows]

    def classes(self, name: str) -> tuple[str, ...] | None:
        return self.categories[column_key(name)]

    def holds_files(self, name: str) -> bool:
        """Such a column is no field."""
        first = next((cell for cell in self.values[name] if cell is not None), None)
        is_file = isinstance(first, bytes) or (isinstance(first, Mapping) and "bytes" in first)
        return is_file and holds_pixels(first)

    def decimal_mark(self) -> None:
        return None

    def typed(self, name: str) -> np.ndarray:
        values = self.values[name]
        if values.dtype.kind != "O":
            return as_field(values)
        if all(isinstance(value, np.ndarray | list) for value in values):
            alike = len({np.shape(value) for value in values}) == 1
            if alike and (stacked := np.array(values.tolist())).dtype.kind in "biuf":
                return stacked
        is_numeric = all(isinstance(v, int | float | np.number | np.bool_ | None) for v in values)
        if is_numeric:
            return np.array([np.nan if value is None else value for value in values])
        return np.array(self.cells(name), object)


def read_frame(frame: Any, needed: Sequence[tuple[str, str]]) -> Frame:
    """`needed` pairs each required column with a hint in case it is absent."""
    if not hasattr(frame, "items") or getattr(frame, "ndim", 2) != 2:
        raise TypeError(
            f"frame must be a pandas DataFrame or a dict of columns; got {type(frame).__name__}. "
            "For a file use from_csv, and for a list of paths from_files."
        )
    values: dict[str, np.ndarray] = {}
    categories = {}
    for name, given in frame.items():
        if (key := column_key(str(name))) in values:
            raise ValueError(f"The frame has two columns named {name!r}. Rename one.")
        values[key] = column_of(given, f"The column {name!r}")
        categories[key] = categories_of(given)
    for name, hint in needed:
        if column_key(name) not in values:
            raise ValueError(f"The frame has no column {name!r}. It has {list(values)}. {hint}")
    sizes = {key: len(column) for key, column in values.items()}
    if len(set(sizes.values())) > 1 or 0 in sizes.values():
        raise ValueError(f"The columns need a row for each image, but their lengths are {sizes}.")
    rows = np.arange(max(sizes.values()))
    return Frame("the frame", ",", {key: [] for key in values}, rows, values, categories)


def column_of(given: Any, name: str) -> np.ndarray:
    """One value for each row, by position. Whatever stands for a missing object becomes None."""
    if isinstance(given, str | bytes | Mapping | set) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list with a row a sample; got {type(given).__name__}.")
    if hasattr(given, "dtype") and (array := np.asarray(given)).dtype.kind in "biuf":
        if array.ndim == 1:
            return array.copy()
        given = array
    return np.fromiter((None if _is_missing(value) else value for value in given), object)


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and np.isnan(value)
    return bool(is_nan) or type(value).__name__ in ("NAType", "NaTType")  # pandas's


def _text(value: Any) -> str:
    if value is None or _is_missing(value):
        return ""
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
