"""Turn labels as they are stored into labels under a mode, asking where the data is ambiguous."""

from __future__ import annotations

import abc
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupipe.base import storage
from gpupipe.errors import DataError
from gpupipe.sources.class_lists import ClassLists
from gpupipe.sources.source import LabelMode, Labels

# The file or array that holds the labels, or a function that names the place of sample i's label.
Where = str | Callable[[int], str]

NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
# What tools write for a missing number. Among class names, "NA" and "None" may be meant.
NO_NUMBER = frozenset({"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "?"})
FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}

# A class number above both this and the sample count is an id, and would make a vast class list.
_MOST_CLASSES = 100_000


class LabelColumn(abc.ABC):
    """One label, or several, for each sample of a source."""

    @staticmethod
    def of_classes(indices: Any, classes: Iterable[Any] | None = None) -> LabelColumn:
        """Labels known to be class numbers. Without `classes`, they are named "0" to "max"."""
        numbers, names = np.asarray(indices, np.int64), class_names(classes)
        if names is None:
            return _Numbers(numbers, "labels", "int")
        return _named_numbers(numbers, names, "labels")

    @staticmethod
    def of_values(
        values: Any,
        where: Where,
        classes: Iterable[Any] | None = None,
        *,
        default: LabelMode | None = None,
        quantity: bool = False,
        count: int = 0,
    ) -> LabelColumn:
        """Text, integers or floats, [N] or [N, K], whose meaning is yet to be told.

        Args:
            classes: The class order for [N] values; the columns' names for [N, K].
            default: The mode of [N] numbers, where the caller knows it.
            quantity: The column's name suggests a measurement, so even 0 to K - 1 is in doubt.
            count: How many classes there are, where the data says so but doesn't name them.
        """
        array, names = np.asarray(values), class_names(classes)
        if array.ndim not in (1, 2) or array.dtype.kind not in "biufOSU":
            raise ValueError(
                "Labels must be numbers or text, of shape [samples] or [samples, columns]; "
                f"got {array.dtype} {list(array.shape)}."
            )
        if array.dtype.kind == "f" and default is None:
            default = "float"
        if array.dtype.kind == "b":
            array = array.astype(np.uint8)
        if array.ndim == 2:
            numbers = array if array.dtype.kind in "iuf" else _parse_numbers(array, where)
            return _Columns(numbers, where, names, default)
        if names is None and array.dtype.kind in "iuf":
            return _Numbers(array, where, default, quantity, count=count)

        texts = [label_text(value) for value in array.tolist()]
        distinct = set(texts)
        _refuse_blanks(texts, distinct - set(names or ()), where)
        numeric = {text for text in distinct if NUMBER.fullmatch(text)}
        if names is None:
            if numeric and all(text.lower() in NO_NUMBER for text in distinct - numeric):
                return _Numbers(
                    _parse_numbers(np.array(texts, object), where), where, default, quantity
                )
            names = tuple(sorted(distinct))
            return _Classes(_positions(texts, names, where), names, _doubt(names))
        if numeric == distinct and not any(NUMBER.fullmatch(name) for name in names):
            return _named_numbers(_parse_numbers(np.array(texts, object), where), names, where)
        return _Classes(_positions(texts, names, where), names)

    @staticmethod
    def of_lists(
        lists: Sequence[Iterable[Any]], where: Where, classes: Iterable[Any] | None = None
    ) -> LabelColumn:
        """Any number of classes for each sample, as names or class numbers."""
        rows = [[label_text(value) for value in row] for row in lists]
        owners = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
        flat = np.array([text for row in rows for text in row], object)
        each = LabelColumn.of_values(flat, lambda i: _place(where, int(owners[i])), classes)
        single = each.resolve("int")
        names = single.classes or ()
        numbers = np.asarray(single.values)
        return _Lists(ClassLists.of_pairs(owners, numbers, len(rows), len(names)), where, names)

    @staticmethod
    def of_rows(
        rows: Sequence[Any], where: Where, classes: Iterable[Any] | None = None
    ) -> LabelColumn:
        """A list for each sample: of its classes, of a flag for each class, or of measurements."""
        named = any(isinstance(value, str) for row in rows for value in row)
        if named or isinstance(rows[0], set) or len({len(row) for row in rows}) > 1:
            return LabelColumn.of_lists(rows, where, classes)
        values = np.array(rows)
        if values.dtype.kind in "biu" and values.shape[1:] == (1,):
            return LabelColumn.of_values(values[:, 0], where, classes, default="int")
        has_numbers = values.ndim == 2 and values.dtype.kind in "iu" and values.max(initial=0) > 1
        if has_numbers and values.min() >= 0 and np.diff(np.sort(values)).all():
            if classes is not None and len(class_names(classes) or ()) != values.shape[1]:
                return LabelColumn.of_lists(rows, where, classes)
            return _ClassesOrColumns(values, where, class_names(classes), None)
        return LabelColumn.of_values(values, where, classes)

    def resolve(self, mode: LabelMode | None) -> Labels:
        """The labels under `mode`. With None, raises unless the data shows what they are."""
        return self._under(mode or self._default_mode())

    def counted_from(self, first: int) -> LabelColumn:
        """The same labels, of which the stored number `first` is class 0."""
        raise ValueError(
            "first= is for labels that are stored as class numbers, but these are names or "
            "columns, which are numbered from 0 already. Leave it out."
        )

    @abc.abstractmethod
    def digest(self) -> str:
        """Changes with any label or class name."""

    @abc.abstractmethod
    def _default_mode(self) -> LabelMode: ...

    @abc.abstractmethod
    def _under(self, mode: LabelMode) -> Labels: ...


@dataclass(frozen=True, eq=False)
class _Classes(LabelColumn):
    """One named class a sample."""

    indices: np.ndarray
    classes: tuple[str, ...]
    doubt: str | None = None  # why the names may not be classes at all

    def digest(self) -> str:
        return storage.digest(digest_column(self.indices), *self.classes)

    def _default_mode(self) -> LabelMode:
        if self.doubt:
            raise ValueError(f'{self.doubt} If each is one class as it is, say .labels("int").')
        return "int"

    def _under(self, mode: LabelMode) -> Labels:
        if mode == "float":
            numerals = [FLAGS.get(name.lower(), name) for name in self.classes]
            for name in (name for name in numerals if not NUMBER.fullmatch(name)):
                raise ValueError(f'labels("float") needs numbers, but one label is {name!r}.')
            return Labels(mode, None, np.array(numerals, object).astype(np.float32)[self.indices])
        if mode == "multi_hot":
            offsets = np.arange(len(self.indices) + 1)
            return Labels(mode, self.classes, ClassLists(offsets, self.indices, len(self.classes)))
        return Labels(mode, self.classes, self.indices)


@dataclass(frozen=True, eq=False)
class _Numbers(LabelColumn):
    """One number a sample: a class number, or something to regress on."""

    values: np.ndarray
    where: Where
    default: LabelMode | None
    quantity: bool = False
    first: int = 0
    count: int = 0  # how many classes the data says that there are, even if some never occur

    def counted_from(self, first: int) -> LabelColumn:
        return replace(self, first=first, default="int")

    def digest(self) -> str:
        return digest_column(self.values - self.first if self.first else self.values)

    def _default_mode(self) -> LabelMode:
        if self.default:
            return self.default
        distinct = np.unique(self.values)
        if (distinct != np.floor(distinct)).any():
            return "float"
        counted = np.array_equal(distinct, np.arange(len(distinct))) or distinct.tolist() == [1]
        if counted and not self.quantity:
            return "int"
        raise ValueError(
            f"The labels ({_place(self.where, 0)}, and on) are {len(distinct)} whole numbers from "
            f"{distinct[0]:g} to {distinct[-1]:g}, which could be classes or measurements. Say "
            'which: .labels("int") for class numbers, or .labels("float") to regress on them.'
            + ' For classes that count from 1, say .labels("int", first=1).'
            * bool(distinct[0] == 1)
        )

    def _under(self, mode: LabelMode) -> Labels:
        floats = _finite(self.values, self.where)
        if mode == "float":
            return Labels(mode, None, floats)
        limit = max(_MOST_CLASSES, len(self.values) + 1)
        fix = 'Use .labels("float") to regress on it, or number the classes from 0.'
        indices = _class_numbers(self.values, range(self.first, limit), self.where, fix)
        count = max(indices.max(initial=-1) + 1, self.count - self.first)
        # Named as they are given, not as they are stored, since sources are matched by name.
        return _Classes(indices, tuple(map(str, range(count)))).resolve(mode)


@dataclass(frozen=True, eq=False)
class _NamedNumbers(LabelColumn):
    """One class number a sample, and the classes' names."""

    values: np.ndarray
    names: tuple[str, ...]
    where: Where
    first: int = 0
    default: LabelMode = "int"

    def counted_from(self, first: int) -> LabelColumn:
        return replace(self, first=first)

    def digest(self) -> str:
        return _Classes(self.values.astype(np.int64) - self.first, self.names).digest()

    def _default_mode(self) -> LabelMode:
        return self.default

    def _under(self, mode: LabelMode) -> Labels:
        fix = f"There are {len(self.names)} class names."
        if self.may_count_from_one() and not self.first:
            fix += ' If the numbers count from 1, say .labels("int", first=1).'
        allowed = range(self.first, self.first + len(self.names))
        indices = _class_numbers(self.values, allowed, self.where, fix)
        return _Classes(indices, self.names).resolve(mode)

    def may_count_from_one(self) -> bool:
        return bool(((self.values >= 1) & (self.values <= len(self.names))).all())


@dataclass(frozen=True, eq=False)
class _Columns(LabelColumn):
    """Several numbers a sample: a flag for each class, or things to regress on."""

    values: np.ndarray
    where: Where
    names: tuple[str, ...] | None
    default: LabelMode | None

    def __post_init__(self) -> None:
        if self.names is not None and len(self.names) != self.values.shape[1]:
            raise ValueError(
                f"classes has {len(self.names)} names for {self.values.shape[1]} label columns."
            )

    def digest(self) -> str:
        return storage.digest(digest_column(self.values), *(self.names or ()))

    def _default_mode(self) -> LabelMode:
        if self.default:
            return self.default
        if (self.values != np.floor(self.values)).any():
            return "float"
        if ((self.values == 0) | (self.values == 1)).all():
            return "multi_hot"
        raise ValueError(
            f"The label columns ({_place(self.where, 0)}, and on) hold whole numbers from "
            f"{self.values.min():g} to {self.values.max():g}. To get them as they are, say "
            '.labels("float"). As classes, each must be 0 or 1.'
        )

    def _under(self, mode: LabelMode) -> Labels:
        if mode == "float":
            return Labels(mode, None, _finite(self.values, self.where))
        bad = (self.values != 0) & (self.values != 1)
        _refuse(bad, self.values, self.where, 'is not 0 or 1. For numbers, use .labels("float").')
        names = self.names or tuple(map(str, range(self.values.shape[1])))
        return _Lists(ClassLists.of_flags(self.values), self.where, names).resolve(mode)


@dataclass(frozen=True, eq=False)
class _ClassesOrColumns(_Columns):
    """Equally many whole numbers for each sample, none of them twice."""

    def _default_mode(self) -> LabelMode:
        raise ValueError(
            f"The labels ({_place(self.where, 0)}, and on) are lists such as "
            f'{self.values[0].tolist()!s:.60}. Say what they are: .labels("multi_hot") for class '
            'numbers, or .labels("float") to get them as they are.'
        )

    def _under(self, mode: LabelMode) -> Labels:
        if mode == "float":
            return super()._under(mode)
        return LabelColumn.of_lists(self.values.tolist(), self.where, self.names).resolve(mode)


@dataclass(frozen=True, eq=False)
class _Lists(LabelColumn):
    """Any number of named classes a sample."""

    lists: ClassLists
    where: Where
    names: tuple[str, ...]

    def counted_from(self, first: int) -> LabelColumn:
        lists = self.lists
        if self.names != tuple(map(str, range(lists.width))):
            return super().counted_from(first)
        owners = np.repeat(np.arange(len(lists)), np.diff(lists.offsets))
        where = lambda i: _place(self.where, int(owners[i]))  # noqa: E731
        numbers = _class_numbers(lists.numbers, range(first, lists.width), where, "Correct first=.")
        shifted = ClassLists(lists.offsets, numbers, lists.width - first)
        return _Lists(shifted, self.where, self.names[: shifted.width])

    def digest(self) -> str:
        # The same as `digest_column` of the flags, which is what saved states hold.
        flags = storage.digest(f"|u1{len(self.lists), self.lists.width}", self.lists.flag_bytes())
        return storage.digest(flags, *self.names)

    def _default_mode(self) -> LabelMode:
        return "multi_hot"

    def _under(self, mode: LabelMode) -> Labels:
        if mode == "multi_hot":
            return Labels(mode, self.names, self.lists)
        if mode == "float":
            return Labels(mode, None, self.lists[np.arange(len(self.lists))].astype(np.float32))
        counts = np.diff(self.lists.offsets)
        if (counts != 1).any():
            row = int(np.argmax(counts != 1))
            raise ValueError(
                f'labels("{mode}") needs one class a sample, but {_place(self.where, row)} has '
                f'{counts[row]}. Use .labels("multi_hot").'
            )
        return Labels(mode, self.names, self.lists.numbers)


@dataclass(frozen=True, eq=False)
class _ListsOrHeads(LabelColumn):
    """Equally many class numbers for each record: a set of classes, or one for each head."""

    sets: LabelColumn
    values: np.ndarray
    where: Where
    is_named: bool

    def counted_from(self, first: int) -> LabelColumn:
        return self.sets.counted_from(first)

    def digest(self) -> str:
        return self.sets.digest()

    def _default_mode(self) -> LabelMode:
        if not np.diff(np.sort(self.values)).all():  # a set has no class twice
            return "float"
        if self.is_named or (np.diff(self.values) > 0).all():
            return "multi_hot"
        raise ValueError(self._question())

    def _under(self, mode: LabelMode) -> Labels:
        if mode not in ("float", "multi_hot"):
            raise ValueError(self._question())
        if mode == "float":
            return Labels(mode, None, self.values.astype(np.float32))
        return self.sets.resolve(mode)

    def _question(self) -> str:
        return (
            f"The labels ({_place(self.where, 0)}, and on) are lists such as "
            f'{self.values[0].tolist()!s:.60}. Say what they are: .labels("multi_hot") for a set '
            'of classes, or .labels("float") to get them as they are, one for each head.'
        )


def classes_or_heads(values: np.ndarray, where: Where, classes: Any) -> LabelColumn:
    """Of integers `[N, K]` that are not all flags."""
    if values.min() < 0 or values.max() >= _MOST_CLASSES:
        return LabelColumn.of_values(values, where, classes)
    sets = LabelColumn.of_lists(values.tolist(), where, classes)
    return _ListsOrHeads(sets, values, where, classes is not None)


def as_one_hot(column: LabelColumn, width: int) -> LabelColumn:
    """Class numbers that were given as one-hot rows, and so come out as such by default."""
    assert isinstance(column, _Numbers | _NamedNumbers)
    if isinstance(column, _NamedNumbers) and len(column.names) != width:
        raise ValueError(f"classes has {len(column.names)} names for {width} label columns.")
    return replace(column, default="one_hot")


def class_names(classes: Iterable[Any] | None) -> tuple[str, ...] | None:
    """Check a user's `classes` argument."""
    if classes is None:
        return None
    if isinstance(classes, str | bytes | set | frozenset) or not isinstance(classes, Iterable):
        raise TypeError(f"classes must be a list of names in label order; got {classes!r}.")
    names = tuple(name if type(name) is str else label_text(name) for name in classes)
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"classes names {repeated[0]!r} more than once.")
    return names


def categories_of(column: Any) -> tuple[str, ...] | None:
    """A pandas Categorical's classes, in the order of its codes. Plain numbers stay numbers."""
    kind: Any = getattr(column, "dtype", None)
    categories = getattr(kind, "categories", None)
    if categories is None or (categories.dtype.kind in "biuf" and not kind.ordered):
        return None
    return class_names(
        unicodedata.normalize("NFC", label_text(each)) for each in categories.tolist()
    )


def digest_column(values: np.ndarray) -> str:
    """A digest of one column of a source's table."""
    if values.dtype.kind == "O":
        return storage.digest("\0".join(map(str, values.tolist())))
    return storage.digest(f"{values.dtype.str}{values.shape}", values.tobytes())


def _place(where: Where, index: int) -> str:
    return f"{where}[{index}]" if isinstance(where, str) else where(index)


def label_text(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if isinstance(value, float) and math.isfinite(value) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).strip()


def _refuse(bad: np.ndarray, values: np.ndarray, where: Where, reason: str) -> None:
    """Name the first label that is marked `bad`, if there is one."""
    if bad.any():
        first = tuple(np.argwhere(bad)[0])
        value, count = label_text(values[first]), int(bad.sum())
        subject = f"the label {value!r}" if value else "the label"
        others = f" ({count} labels are at fault.)" if count > 1 else ""
        raise DataError(_place(where, int(first[0])), f"{subject} {reason}{others}")


def _refuse_blanks(texts: list[str], distinct: set[str], where: Where) -> None:
    blanks = {text for text in distinct if text in ("", "nan", "NaN")}
    if blanks:
        bad = np.array([text in blanks for text in texts])
        _refuse(bad, np.array(texts, object), where, "is missing. Fill it in or remove the sample.")


def _parse_numbers(cells: np.ndarray, where: Where) -> np.ndarray:
    texts = map(label_text, cells.ravel().tolist())
    parsed = [float(text) if NUMBER.fullmatch(text) else np.nan for text in texts]
    numbers = np.array(parsed, np.float64).reshape(cells.shape)
    reason = "is missing or not a number. Correct it or remove the sample."
    _refuse(~np.isfinite(numbers), cells, where, reason)
    return numbers


def _finite(values: np.ndarray, where: Where) -> np.ndarray:
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32, copy=False)
    reason = "is NaN, infinite or beyond float32. Correct it or remove the sample."
    _refuse(~np.isfinite(floats), values, where, reason)
    return floats


def _class_numbers(values: np.ndarray, allowed: range, where: Where, fix: str) -> np.ndarray:
    """Counted from the first that is allowed."""
    first, last = allowed.start, allowed.stop - 1
    bad = (values < first) | (values > last) | (values != np.floor(values))
    _refuse(bad, values, where, f"is not a class number from {first} to {last}. {fix}")
    numbers = values.astype(np.int64, copy=False)
    return numbers - first if first else numbers


def _named_numbers(values: np.ndarray, names: tuple[str, ...], where: Where) -> LabelColumn:
    column = _NamedNumbers(values, names, where)
    if not column.may_count_from_one():  # so no later call is likely to make them right
        column.resolve("int")
    return column


def _positions(texts: list[str], names: tuple[str, ...], where: Where) -> np.ndarray:
    position = {name: i for i, name in enumerate(names)}
    indices = np.array([position.get(text, -1) for text in texts], np.int64)
    if (indices < 0).any():
        reason = "is not in classes=. Add it there, or correct it."
        _refuse(indices < 0, np.array(texts, object), where, reason)
    return indices


def _doubt(names: tuple[str, ...]) -> str | None:
    """Why text labels may be something else than one class a sample."""
    known = set(names)
    for separator in "|;, ":
        pieces = {name: [part.strip() for part in name.split(separator)] for name in names}
        uses = Counter(part for parts in pieces.values() for part in set(parts))
        for name, parts in pieces.items():
            # Spaces and commas are common inside names, so they count only between whole names.
            shared = separator in "|;" and any(uses[part] > 1 for part in parts)
            if len(parts) > 1 and (shared or known.issuperset(parts)):
                return (
                    f"The label {name!r} looks like several: split it with label_sep={separator!r}."
                )
    measured = [name for name in names if re.fullmatch(r"[-+<>$€£]?[0-9][0-9.,' ]*[%+]?", name)]
    fractional = any("." in name or "," in name for name in measured)
    if len(measured) > (0.4 if fractional else 0.6) * len(names):
        odd = next(name for name in names if not NUMBER.fullmatch(name))
        return f"The labels look like numbers, but {odd!r} is not one. To regress, correct it."
    spellings: dict[str, str] = {}
    for name in names:
        words = unicodedata.normalize("NFKC", name).casefold().rstrip(".").split()
        other = spellings.setdefault(" ".join(words), name)
        if other != name and len(name) > 1:
            return f"The labels {other!r} and {name!r} look like one class: spell them alike."
    return None
