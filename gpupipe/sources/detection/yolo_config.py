"""A YOLO dataset's YAML file: its class names, keypoints and splits."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from gpupipe.errors import DataError, warn
from gpupipe.sources import listing
from gpupipe.sources.detection.annotations import file_named, mirror_pairs, plain_name
from gpupipe.sources.text import read_text

SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
MOST_CLASSES = 100_000
_MOST_KEYPOINTS = 10_000


class Place(NamedTuple):
    """A split's folder, or a file that lists its images."""

    written: str
    path: str  # which may not exist
    is_moved: bool = False  # found by the ending of what is written


@dataclass(frozen=True)
class YoloConfig:
    folder: str
    class_count: int = 0  # the YAML file's nc
    keypoint_shape: tuple[int, int] = (0, 3)  # points, and numbers for each
    keypoint_pairs: tuple[tuple[int, int], ...] | None = None
    splits: dict[str, list[Place]] = field(default_factory=dict)
    written_names: tuple[str, ...] = ()  # as the YAML file has them, with gaps and repeats

    @property
    def names(self) -> tuple[str, ...] | None:
        return _distinct(list(self.written_names))


def find_config(root: str) -> YoloConfig:
    """The settings in `root`: a YAML file, or a folder that may have one."""
    if listing.extension(root) in ("yaml", "yml") and not listing.is_folder(root):
        return _parse(root, _load(root))
    listing.require_folder(root)
    files = [
        name for name in listing.entries(root)[1] if listing.extension(name) in ("yaml", "yml")
    ]
    usual = [name for name in files if listing.stem(name) in ("data", "dataset")]
    documents = {name: _load(listing.join(root, name)) for name in usual or files}
    documents = {name: each for name, each in documents.items() if usual or "names" in each}
    if len(documents) > 1:
        raise DataError(
            root, f"has several dataset files: {', '.join(documents)}. Give one as root."
        )
    for name, document in documents.items():
        return _parse(listing.join(root, name), document)
    return YoloConfig(root)


def listed_names(folders: list[str]) -> tuple[str, ...] | None:
    """The names in the classes.txt, or the like, that these folders have. They must agree."""
    lists = {}
    for folder in folders:
        if path := file_named(folder, *NAME_LISTS):
            lists[path] = _renumbered(folder, _read_names(path))
    # labelImg adds to a folder's list as new classes turn up, so one may be the start of another.
    longest = max(lists, key=lambda path: len(lists[path]), default="")
    for path, names in lists.items():
        if names != lists[longest][: len(names)]:
            raise DataError(
                path,
                f"numbers the classes unlike {longest}. Read the folders apart, or if they agree, "
                "name the numbers with classes=[...].",
            )
    return _distinct(lists.get(longest, []))


def _read_names(path: str) -> list[str]:
    """A line's number is its class's, so a blank line between names keeps its place."""
    lines = [line.strip() for line in read_text(path).strip().split("\n")]
    if len(lines) > 2 and not any(lines[1::2]):  # every line end was doubled
        lines = lines[::2]
    if "" in lines[1:]:
        warn(f"{path} has blank lines, which count as classes with no name. If not, remove them.")
    return lines if any(lines) else []


def _renumbered(folder: str, names: list[str]) -> list[str]:
    """Label Studio lets a project choose its class numbers, and only notes.json has them."""
    path = file_named(folder, "notes.json")
    if path is None:
        return names
    try:
        entries = json.loads(read_text(path))["categories"]
        by_number = {int(entry["id"]): entry["name"].strip() for entry in entries}
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return names  # someone else's notes
    # A list that was edited after the export is the user's own word.
    if list(by_number.values()) != names or not all(0 <= n < MOST_CLASSES for n in by_number):
        return names
    return [by_number.get(number, "") for number in range(max(by_number, default=-1) + 1)]


def _load(path: str) -> dict[str, Any]:
    try:
        # BaseLoader leaves every value as text, so that classes named no, on or 007 stay so.
        document = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise DataError(path, f"is not valid YAML: {' '.join(str(error).split())}") from error
    return document if isinstance(document, dict) else {}


def _parse(path: str, document: dict[str, Any]) -> YoloConfig:
    folder = os.path.dirname(path)
    base = _normal(os.path.join(folder, *_texts(path, document, "path")).replace("\\", "/"))
    # `path` often names a folder on the author's machine, so it is used only if it exists.
    base = base if listing.is_folder(base) else folder
    splits = {
        SPLITS[key]: [_resolve(each, base, folder) for each in _texts(path, document, key)]
        for key in SPLITS
        if document.get(key) not in (None, "", "null", "~")
    }
    shape = _integers(path, document, "kpt_shape") or [0, 3]
    if len(shape) != 2 or shape[0] > _MOST_KEYPOINTS or shape[1] not in (2, 3):
        raise DataError(path, "kpt_shape must be [points, 2] or [points, 3].")
    flips = _integers(path, document, "flip_idx")
    swaps = sorted(flips) == list(range(shape[0])) and all(
        flips[j] == i for i, j in enumerate(flips)
    )
    if flips and shape[0] and not swaps:
        raise DataError(path, f"flip_idx must swap the {shape[0]} keypoints in pairs.")
    swapped = tuple((i, j) for i, j in enumerate(flips) if i < j)
    pairs = swapped if flips else mirror_pairs(_keypoint_names(document, shape[0]))
    if not listing.is_remote(path) and listing.is_folder(listing.join(base, "images")):
        folder = base
    written = _names(path, document)
    names, count = _distinct(written), sum(_integers(path, document, "nc")[:1])
    if count > MOST_CLASSES:
        raise DataError(path, f"nc is the number of classes, and can't be {count:,}.")
    if names and count and count != len(names) and not isinstance(document["names"], dict):
        warn(f"{path}: nc is {count}, but names lists {len(names)} classes. The names are used.")
    return YoloConfig(folder, count, (shape[0], shape[1]), pairs, splits, tuple(written))


def _keypoint_names(document: dict[str, Any], count: int) -> list[str]:
    """Those of kpt_names, if every class has the same. Else their numbers."""
    given: Any = document.get("kpt_names")
    first, *others = (
        [*given.values(), *[None] * (not given)] if isinstance(given, dict) else [given]
    )
    is_usable = isinstance(first, list) and len(first) == count and all(o == first for o in others)
    names: Any = first if is_usable else range(count)
    return [*map(str, names)]


def _normal(path: str) -> str:
    return path if listing.is_remote(path) else os.path.normpath(path).replace(os.path.sep, "/")


def _exists(path: str) -> bool:
    return listing.is_folder(path) or listing.is_file(path)


def _resolve(written: str, base: str, folder: str) -> Place:
    entry = written.replace("\\", "/").rstrip("/")
    # Roboflow writes ../train/images for a folder that lies beside the YAML file. That comes first,
    # since the folder above may hold another export's train/images.
    paths = [_normal(os.path.join(base, each)) for each in (entry.removeprefix("../"), entry)]
    if found := list(filter(_exists, dict.fromkeys(paths))):
        if len(found) > 1:
            warn(f"{written} in the YAML file is read as {found[0]}, though {found[1]} exists too.")
        return Place(written, found[0])
    # A data set that was moved keeps the end of its paths. The part that is cut off must be
    # foreign: without it, images/extra or valid/images would be another folder.
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    for start in range(len(parts)):
        if _exists(moved := listing.join(folder, *parts[start:])):
            return Place(written, moved, is_moved=True)
        cut = parts[start]
        if cut.lower() in (*SPLITS, "images") or _exists(listing.join(folder, cut)):
            break
    return Place(written, paths[-1])


def _texts(path: str, document: dict[str, Any], key: str) -> list[str]:
    value = document.get(key) or []
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list) or not all(isinstance(each, str) for each in values):
        raise DataError(path, f"{key} must be one value or a plain list.")
    return values


def _integers(path: str, document: dict[str, Any], key: str) -> list[int]:
    texts = _texts(path, document, key)
    if not all(text.isdecimal() and len(text) < 10 for text in texts):
        raise DataError(path, f"{key} must hold whole numbers.")
    return [int(text) for text in texts]


def _names(path: str, document: dict[str, Any]) -> list[str]:
    names = document.get("names")
    if isinstance(names, dict):
        if not all(key.isdecimal() and len(key) < len(str(MOST_CLASSES)) for key in names):
            raise DataError(path, "names must be a list, or have a class number before each name.")
        numbered = {int(key): name for key, name in names.items()}
        document = {"names": [numbered.get(i, "") for i in range(max(numbered, default=-1) + 1)]}
    elif isinstance(names, str) and listing.extension(names) in ("names", "txt"):
        return _read_names(_normal(os.path.join(os.path.dirname(path), names)))
    elif isinstance(names, str) and re.search(r"^\d+:|^-|,", names):
        raise DataError(
            path,
            f"names is the one text {names!r:.60}. Write it as [cat, dog], or as lines like "
            '"0: cat", with a space after the colon.',
        )
    return _texts(path, document, "names")


def _distinct(names: list[str]) -> tuple[str, ...] | None:
    """A gap is named by its number, and a repeated name (ImageNet has two cranes) gets it added."""
    names = [plain_name(name) or str(number) for number, name in enumerate(names)]
    uses = Counter(names)
    return tuple(n if uses[n] == 1 else f"{n} ({i})" for i, n in enumerate(names)) or None
