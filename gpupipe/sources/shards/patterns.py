"""Find the shard files that a path, folder, glob or brace range names."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from gpupipe.errors import DataError, warn
from gpupipe.sources import listing, parts
from gpupipe.sources.listing import naming

_MOST_NAMES = 1_000_000
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d{1,6})(\D.*|)")
_SIDECAR = re.compile(r"\.(json|txt|csv|md|pbtxt|idx|index|parquet)$|/(licen[cs]e|readme)$", re.I)


def find_shards(pattern: Any, kind: str, is_shard: Callable[[str], bool]) -> list[str]:
    """The files that a path, folder, glob, brace range or list of them names, in order."""
    is_one = isinstance(pattern, str | bytes | os.PathLike) or not isinstance(pattern, Iterable)
    if isinstance(pattern, set | frozenset):
        pattern = sorted(pattern)
    paths = []
    for given in [pattern] if is_one else pattern:
        text = listing.absolute(given, "pattern")
        start, rest = _existing_start(text)
        for name in [text] if _is_literal(text) else (start + n for n in _expand_braces(rest)):
            paths += _matches(name, kind, is_shard)
    if not paths:
        raise ValueError(f"pattern must name at least one {kind} file; got an empty list.")
    if len(set(paths)) < len(paths):
        warn(f"The pattern names some {kind} files twice, so their samples come twice an epoch.")
    return paths


def _is_literal(path: str) -> bool:
    return not re.search(r"[*?[{]", _existing_start(path)[1])


def _existing_start(pattern: str) -> tuple[str, str]:
    """The part that names a real file or folder, whatever brackets it has, and the rest."""
    start = "" if listing.is_remote(pattern) else pattern
    while start and not os.path.exists(start):
        start = start.rpartition("/")[0]
    return start, pattern[len(start) :]


def _expand_braces(pattern: str) -> Iterator[str]:
    """Expand `{a,b}` and `{00..12}`.

    Numbers are padded to the width of the first, so `{08..100}` names the files that "%02d" wrote.
    The libraries for this follow bash, which would look for 008.
    """
    found = re.search(r"\{(?:([0-9]+)\.\.([0-9]+)|([^{}]*,[^{}]*))\}", pattern)
    if found is None:
        yield pattern
        return
    first, last, choices = found.groups()
    if choices is None and not 0 <= int(last) - int(first) < _MOST_NAMES:
        raise ValueError(f"The range {found[0]} must rise, by less than {_MOST_NAMES:,}.")
    numbers = () if choices else range(int(first), int(last) + 1)
    width = len(first) if first and first.startswith("0") else 0
    for part in choices.split(",") if choices else (f"{n:0{width}}" for n in numbers):
        yield from _expand_braces(pattern[: found.start()] + part + pattern[found.end() :])


def _matches(pattern: str, kind: str, is_shard: Callable[[str], bool]) -> list[str]:
    if not _is_literal(pattern):
        with naming(pattern):
            start, rest = _existing_start(pattern)
            search = tf.io.gfile.glob if listing.is_remote(pattern) else glob.glob
            found = search(glob.escape(start) + rest)
        named = (
            path
            for path in map(listing.slashed, found)
            if not listing.is_litter(os.path.basename(path))
        )
        files = sorted(path for path in named if not listing.is_folder(path))
    elif listing.is_folder(pattern):
        files = [listing.join(pattern, name) for name in listing.entries(pattern)[1]]
    elif listing.is_file(pattern):
        return [pattern]
    else:
        raise DataError(pattern, "does not exist. Check the path.")
    shards = list(filter(is_shard, files))
    if not shards:
        raise DataError(pattern, f"has no {kind} files. Check the path or pattern.")
    if _is_literal(pattern):
        _require_one_part(pattern, shards)
    if missing := _missing_shards(shards):
        if _is_literal(pattern):
            raise DataError(
                pattern,
                f"lacks {listing.some(missing)}. Copy or download what is missing. To read only "
                f"the shards that are there, give {listing.join(pattern, '*')!r}.",
            )
        if missing := fnmatch.filter(missing, os.path.basename(pattern)):
            warn(f"{pattern} finds only a part of its data set, without {listing.some(missing)}.")
    if others := [path for path in sorted({*files} - {*shards}) if not _SIDECAR.search(path)]:
        warn(f"Passed over files that are not {kind} files: {listing.some(others)}.")
    return shards


def _missing_shards(shards: list[str]) -> list[str]:
    """By names such as train-00003-of-00128, which count from 0 or from 1."""
    series: dict[tuple[str, int, str, str], set[int]] = defaultdict(set)
    for found in filter(None, (_NUMBERED.fullmatch(os.path.basename(each)) for each in shards)):
        series[found[1], len(found[2]), found[3], found[4]].add(int(found[2]))
    missing = []
    for (start, width, total, end), numbers in series.items():
        first = int(int(total) in numbers and 0 not in numbers)
        lacking = (n for n in range(first, first + int(total)) if n not in numbers)
        missing += [f"{start}{n:0{width}}-of-{total}{end}" for n in lacking]
    return missing


def _require_one_part(folder: str, shards: list[str]) -> None:
    words = {word for path in shards for word in parts.words_in(os.path.basename(path))[-1:]}
    if len({parts.part_named(word) for word in words}) > 1:
        first = min(words, key=lambda word: (parts.part_named(word) != "train", word))
        raise ValueError(
            f"{folder} holds the splits {', '.join(sorted(words))}, and reading them as one would "
            f"train on held-out data. Give a pattern such as {listing.join(folder, f'*{first}*')!r}"
            f", or for all of them {listing.join(folder, '*')!r}."
        )
