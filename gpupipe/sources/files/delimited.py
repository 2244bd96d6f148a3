"""Read a delimited table, finding its separator and its header row."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupipe.errors import DataError, warn
from gpupipe.sources.files.cells import as_lists, decimal_marks, numerals, rewritten
from gpupipe.sources.labels import NO_NUMBER, NUMBER
from gpupipe.sources.text import column_key, read_text

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 100  # rows
# Digits that must stay text, because a number would lose leading zeros or precision.
_ID = re.compile(r"[+-]?(0[0-9]+|[0-9]{16,})")


@dataclass(frozen=True, eq=False)
class Table:
    """Text cells by column, keyed by the `column_key` of the column's name."""

    path: str
    separator: str
    columns: dict[str, list[str]]
    row_numbers: np.ndarray  # as a spreadsheet shows them

    def cells(self, name: str) -> list[str]:
        return self.columns[column_key(name)]

    def lists(self, name: str) -> list[Any] | None:
        """The column, if its cells are lists."""
        with self._naming(name):
            return as_lists(self.cells(name))

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise DataError(self.path, f"can't read a cell of {name!r}: {error}.") from error

    def classes(self, name: str) -> tuple[str, ...] | None:
        """The order of a column's classes, if it has one of its own."""
        return None

    def place(self, index: int) -> str:
        return f"{self.path}, row {self.row_numbers[index]}"

    def plain(self, name: str) -> list[str]:
        """A column's text in Unicode NFC. A column of numbers is rewritten in the style 1200.5."""
        cells = self.cells(name)
        spelled = {cell: unicodedata.normalize("NFC", cell) for cell in set(cells)}
        with self._naming(name):
            spelled |= rewritten(spelled, self.separator, self.decimal_mark)
        return [spelled[cell] for cell in cells]

    def decimal_mark(self) -> str | None:
        """The one that all the columns which leave no doubt agree on."""
        columns = (numerals(set(cells)).values() for cells in self.columns.values())
        fitting = (decimal_marks(texts, self.separator) for texts in columns)
        marks = {each[0] for each in fitting if len(each) == 1}
        return marks.pop() if len(marks) == 1 else None

    def typed(self, name: str) -> np.ndarray:
        """A column as int64 or float64 (blanks as NaN) where that loses nothing, else as text."""
        try:
            cells = self.plain(name)
        except DataError:
            return np.array(self.cells(name), object)
        distinct = set(cells)
        filled = {cell for cell in distinct if cell.lower() not in NO_NUMBER}
        words = {cell for cell in filled if not NUMBER.fullmatch(cell)}
        if not filled or any(map(_ID.fullmatch, filled)):
            return np.array(cells, object)
        if words:
            if len(words) < len(filled) / 2:
                row = next(i for i, cell in enumerate(cells) if cell in words)
                warn(f"{self.place(row)}: {cells[row]!r} is no number, so all of {name!r} is text.")
            return np.array(cells, object)
        numbers = np.array([float(cell) if cell in filled else np.nan for cell in cells])
        whole = all(cell.lstrip("+-").isdigit() for cell in distinct)
        return numbers.astype(np.int64) if whole else numbers


def read_table(path: str, needed: Sequence[tuple[str, str]]) -> Table:
    """The table in `path`. `needed` pairs each required column with a hint in case it is absent."""
    text = read_text(path)
    # A cell such as a run-length mask can exceed the default limit. It is global, so restore it.
    limit = csv.field_size_limit(min(max(csv.field_size_limit(), len(text)), 2**31 - 1))
    try:
        separator, start, header = _find_header(text, [column_key(name) for name, _ in needed])
        keys = [column_key(name) for name in header]
        if not any(keys):
            raise DataError(path, "is empty. It needs a header row, then a row for each image.")
        for name, hint in needed:
            if column_key(name) not in keys:
                found = ", ".join(repr(name[:40]) for name in header[:40] if name)
                raise DataError(path, f"has no column {name!r}. Its header has {found}. {hint}")
            if keys.count(column_key(name)) > 1:
                raise DataError(path, f"has two columns named {name!r}. Rename one.")
        numbers, rows = _read_body(path, text, separator, start, keys)
    finally:
        csv.field_size_limit(limit)

    columns: dict[str, list[str]] = {}
    for position, key in enumerate(keys):
        cells = [row[position] for row in rows]
        if key or any(cells):
            unique = key and key not in columns
            columns[key if unique else f"{key or 'column'}_{position + 1}"] = cells
    return Table(path, separator, columns, np.array(numbers))


def _rows(text: str, separator: str, strict: bool) -> Iterator[list[str]]:
    lines = io.StringIO(text)
    for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict):
        yield [cell.strip() for cell in row]


def _find_header(text: str, wanted: list[str]) -> tuple[str, int, list[str]]:
    """The separator, row index and cells of the row that is most like the header."""
    best = (",", 0, [""])
    best_score = (0, 0)
    for separator in _SEPARATORS:
        for index, row in enumerate(
            itertools.islice(_rows(text, separator, False), _HEADER_WITHIN)
        ):
            if row and row[0].startswith("#") and column_key(row[0]) not in wanted:
                row[0] = row[0].lstrip("# ")  # as np.savetxt writes a header
            matches = len({column_key(cell) for cell in row}.intersection(wanted))
            # A title has spaces too, so accept them only in a row of exactly the wanted names.
            if separator == " " and not matches == len(row) == len(set(wanted)):
                continue
            score = (matches, sum(map(bool, row)))
            if score > best_score:
                best, best_score = (separator, index, row), score
    return best


def _read_body(
    path: str, text: str, separator: str, start: int, keys: list[str]
) -> tuple[list[int], list[list[str]]]:
    if separator != " ":
        text = re.sub(rf'" +(?=[{separator}\n]|\Z)', '"', text)
    numbers, rows, number = [], [], 0
    width = max(position for position, key in enumerate(keys) if key) + 1
    try:
        for number, row in enumerate(_rows(text, separator, True), 1):
            if number <= start + 1 or not any(row):
                continue
            row += [""] * (len(keys) - len(row))
            if all(column_key(cell) == key for cell, key in zip(row, keys, strict=False)):
                continue  # the header again, where files were joined
            if any(row[width:]):
                raise DataError(
                    f"{path}, row {number}",
                    f"has more cells than the header's {width}. "
                    f"Put quotes around a cell that contains {separator!r}.",
                )
            numbers.append(number)
            rows.append(row)
    except csv.Error as error:
        reason = (
            f'has a quote that is not closed properly ({error}). Inside quotes, write one as "".'
        )
        raise DataError(f"{path}, row {number + 1}", reason) from error
    if not rows:
        raise DataError(path, "has a header but no rows.")
    return numbers, rows
