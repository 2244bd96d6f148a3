"""Dividing a source's rows for training and validation. Rows are sorted int64 indices."""

from __future__ import annotations

import hashlib
import numbers
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from datetime import date
from pathlib import PurePath
from typing import Any

import numpy as np

from gpupipe.errors import DataError, warn
from gpupipe.sources import ranking, stratify, table
from gpupipe.sources.selection import checked_seed, shuffled, strata_of
from gpupipe.sources.source import Labels, Source

Group = str | Callable[[dict[str, Any]], Any] | None
# Other objects may compare by identity, which would put each sample in a group of its own.
_PLAIN = (str, bytes, tuple, numbers.Number, np.generic, PurePath, date, type(None))
_MOST_NAMESAKES = 8


def split_rows(
    source: Source,
    labels: Labels | None,
    rows: np.ndarray,
    fraction: float,
    seed: int = 0,
    group: Group = None,
    stable: bool | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """About `fraction` of the rows, and the rest, each with the same mix of labels."""
    if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
        raise ValueError(f"split needs a fraction between 0 and 1, such as 0.8; got {fraction!r}.")
    fraction, seed = float(fraction), checked_seed(seed, "split")
    if group is None and stable is None and not 0.5 <= fraction * len(rows) < len(rows) - 0.5:
        first = np.ones(len(rows), bool)
    elif stable is None:
        first = _ranked(source, labels, rows, seed, group, [fraction]) == 0
    elif stable:
        first = _places(source, labels, rows, seed, group) < fraction
        _warn_if_one_sided(strata_of(source, labels, rows), first)
    else:
        rows = shuffled(rows, seed)
        strata = strata_of(source, labels, rows)
        if group is None:
            first = stratify.choose(strata, len(rows), fraction)
        else:
            first = stratify.choose_groups(
                strata, _groups(source, labels, rows, group, 2), fraction
            )
    if first.all() or not first.any():
        raise ValueError(
            f"split({fraction:g}) of {len(rows):,} samples would leave one side empty. "
            "Use a fraction nearer 0.5, or more samples."
        )
    if (stable or group is not None) and abs(first.mean() - fraction) > 0.1:
        how = "stable=True" if group is None else f"group={_called(group)!r}"
        warn(
            f"split({fraction:g}, {how}) puts {first.mean():.0%} of the samples on the first side, "
            f"because the {'names' if group is None else 'groups'} are few or uneven."
        )
    return np.sort(rows[first]), np.sort(rows[~first])


def fold_rows(
    source: Source,
    labels: Labels | None,
    rows: np.ndarray,
    count: int,
    seed: int,
    group: Group,
    stable: bool | None,
) -> list[np.ndarray]:
    """The rows in `count` nearly equal parts, each with the same mix of labels."""
    if count > len(rows):
        raise ValueError(f"folds({count}) needs that many samples, but there are {len(rows):,}.")
    seed = checked_seed(seed, "folds")
    if stable is None:
        parts = _ranked(source, labels, rows, seed, group, [1 / n for n in range(count, 1, -1)])
    elif stable:
        parts = (_places(source, labels, rows, seed, group) * count).astype(np.int64)
        if len(np.unique(parts)) < count:
            raise ValueError(f"folds({count}, stable=True) leaves a fold empty. Leave stable out.")
    else:
        rows = shuffled(rows, seed)
        strata = strata_of(source, labels, rows)
        if group is None:
            by_class = np.concatenate(stratify.by_rarest_class(strata, len(rows)))
            parts = np.argsort(by_class) % count
        else:
            parts = stratify.deal_groups(strata, _groups(source, labels, rows, group, count), count)
    return [np.sort(rows[parts == part]) for part in range(count)]


def _ranked(
    source: Source,
    labels: Labels | None,
    rows: np.ndarray,
    seed: int,
    group: Group,
    shares: list[float],
) -> np.ndarray:
    names, files = _names(source, labels, rows, group), _numbered(source.origins(rows))
    if _goes_by_file(source, group):
        owners, names = files, _told_apart(names, source, rows, files)
    else:
        owners = _joined(_numbered(names), files)
    _require_units(int(owners.max()) + 1, len(shares) + 1, group)
    checksums = (zlib.crc32(name.encode(errors="surrogatepass")) for name in names)
    hashes = stratify.scramble(np.fromiter(checksums, np.uint64, len(names)), seed)
    strata = strata_of(source, labels, rows)
    return ranking.deal(strata, owners, _least(owners, hashes), shares)


def _places(
    source: Source, labels: Labels | None, rows: np.ndarray, seed: int, group: Group
) -> np.ndarray:
    """For each row, a number from 0 to 1 that depends only on the seed and its name or group."""
    names, owners = _names(source, labels, rows, group), _numbered(source.origins(rows))
    if not _goes_by_file(source, group):
        owners = _joined(_numbered(names), owners)
    elif len(set(names)) < len(set(source.path_column(rows))) / 2:
        warn(
            f"A stable split knows a file by a name such as {names[0]!r}, which many of these "
            "share. Say what tells them apart, with group=a field or a function of a row."
        )
    texts = (f"{seed} {name}".encode(errors="surrogatepass") for name in names)
    digests = b"".join(hashlib.sha256(text).digest()[:4] for text in texts)
    return _least(owners, np.frombuffer(digests, ">u4") / 2**32)[owners]


def _goes_by_file(source: Source, group: Group) -> bool:
    return group is None or (group == "path" and "path" not in source.fields)


def _names(source: Source, labels: Labels | None, rows: np.ndarray, group: Group) -> list[str]:
    if _goes_by_file(source, group):
        names = source.portable_names(rows)
    else:
        names = [_spelled(value) for value in _group_values(source, labels, rows, group)]
    return [name if name.isascii() else unicodedata.normalize("NFC", name) for name in names]


def _told_apart(names: list[str], source: Source, rows: np.ndarray, files: np.ndarray) -> list[str]:
    """A name that many files share, such as scan/left.png, gets more of its path."""
    if len(set(names)) + _MOST_NAMESAKES > files.max() + 1:
        return names
    paths = source.path_column(rows).tolist()
    one_of_each = np.unique(files, return_index=True)[1].tolist()
    for depth in range(3, max(path.count("/") for path in paths) + 1):
        uses = Counter(names[row] for row in one_of_each)
        if max(uses.values()) <= _MOST_NAMESAKES:
            break
        names = [
            "/".join(path.split("/")[-depth:]) if uses[name] > _MOST_NAMESAKES else name
            for name, path in zip(names, paths, strict=True)
        ]
    return names


def _numbered(values: Sequence[Hashable]) -> np.ndarray:
    """Equal values get one number, in order of first appearance."""
    if len(set(values)) == len(values):
        return np.arange(len(values))
    number: dict[Hashable, int] = {}
    return np.array([number.setdefault(value, len(number)) for value in values])


def _least(owners: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each owner, the least value among its rows."""
    least = np.full(owners.max() + 1, values.max())
    np.minimum.at(least, owners, values)
    return least


def _joined(groups: np.ndarray, files: np.ndarray) -> np.ndarray:
    """Groups that share a file become one."""
    owners = groups
    while ((shared := _least(files, owners)[files]) != owners).any():
        owners = _least(owners, shared)[owners]
    return np.unique(owners, return_inverse=True)[1]


def _called(group: Group) -> str:
    return group if isinstance(group, str) else getattr(group, "__name__", "function")


def _group_values(
    source: Source, labels: Labels | None, rows: np.ndarray, group: Group
) -> list[Any]:
    name = None if callable(group) else table.find(group, source.fields)
    if callable(group):
        values = [group(row) for row in table.each_row(source, labels, rows)]
    elif name is not None:
        values = source.fields[name][rows].tolist()
    elif group == "path":
        values = source.path_column(rows).tolist()
    else:
        known = ", ".join(source.fields) or "none (from_csv and from_files can give some)"
        raise ValueError(
            f"The group {group!r} is not a field. The fields are: {known}. It may also be "
            '"path", or a function of a row.'
        )
    values = [tuple(value) if isinstance(value, list) else value for value in values]
    for kind in set(map(type, values)):
        if not issubclass(kind, _PLAIN):
            raise TypeError(f"A group must be text, a number or a tuple, not a {kind.__name__}.")
    blank = np.array([value in (None, "") or value != value for value in values])
    if blank.any():
        raise DataError(
            source.name(int(rows[blank].min())),
            f"has no {'group' if callable(group) else name}, so its side can't be chosen. Fill it "
            "in, or filter it out first.",
        )
    return values


def _groups(
    source: Source, labels: Labels | None, rows: np.ndarray, group: Group, least: int
) -> np.ndarray:
    groups = _numbered(_group_values(source, labels, rows, group))
    _require_units(int(groups.max()) + 1, least, group)
    return groups


def _require_units(count: int, least: int, group: Group) -> None:
    if count < least:
        what, found = "groups", f"group={_called(group)!r} gives {count}"
        if group is None:
            what, found = "different files", f"the rows name {count}"
        raise ValueError(
            f"At least {'two' if least == 2 else least} {what} are needed, but {found}."
        )


def _spelled(value: Any) -> str:
    """Adding rows may turn a column's 7 into 7.0 or "7", which must not move the group."""
    if isinstance(value, tuple):
        return "\0".join(map(_spelled, value))
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if is_whole else value)


def _warn_if_one_sided(strata: stratify.Strata, first: np.ndarray) -> None:
    if unseen := sum(not first[samples].any() for samples in strata.members()):
        warn(
            f"A stable split can't balance the classes, and this one leaves {unseen} of them out "
            "of the first side. Try another seed."
        )
