"""Telling by their names that folders or files are a data set's training and held-out parts."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from gpupipe.base import arguments

_PARTS = {
    "train": ("train", "training", "trainval", "trainset"),
    "val": ("val", "valid", "validation", "validate", "valset", "dev", "eval"),
    "test": ("test", "testing", "testset", "holdout"),
}
_PART_OF = {word: part for part, words in _PARTS.items() for word in words}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
ALL = "all"

Split = str | Sequence[str] | None


def part_named(word: str) -> str | None:
    """`"train"`, `"val"` or `"test"`, however it is spelled."""
    return _PART_OF.get(word.lower())


def words_in(name: str) -> list[str]:
    """Those that name a part, as in seg_train, Test or val2017."""
    return [word for word in _WORD.findall(name) if part_named(word)]


def siblings(names: Iterable[str]) -> dict[str, str]:
    """Those of `names` that differ only in naming different parts, each with its part.

    A class called train, beside bus or test tube, is not among them.
    """
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        for word in words_in(name)[-1:]:
            rest = re.sub("[^a-z]", "", "".join(name.rsplit(word, 1)).lower())
            rest = re.sub("(data|set|image|img|split)s?", "", rest)
            families[rest][name] = _PART_OF[word.lower()]
    several = (family for family in families.values() if len(set(family.values())) > 1)
    return {name: part for family in several for name, part in family.items()}


def among_folders(paths: Iterable[str]) -> dict[str, str]:
    """The `siblings` among the folders of these files, at any depth."""
    folders = {path.rpartition("/")[0] for path in paths}
    return siblings(sorted({name for folder in folders for name in folder.split("/")}))


def chosen(split: Any) -> list[str] | None:
    """The names in a reader's `split`."""
    names = [*split] if arguments.is_sequence(split) else [split]
    if split is not None and not (names and all(isinstance(name, str) for name in names)):
        raise TypeError(f'split must be a name such as "train", a list or "all"; got {split!r}.')
    return None if split is None else list(dict.fromkeys(map(str, names)))


def require_one(root: str, declared: Iterable[str]) -> None:
    """For a reader that was given no `split`."""
    if len(names := sorted(set(declared))) > 1:
        first = min(names, key=lambda name: "train" not in name.lower())
        raise ValueError(
            f"{root} has the splits {', '.join(names)}, and reading them as one would train on "
            f'held-out data. Give split="{first}", a list of splits, or split="all".'
        )
