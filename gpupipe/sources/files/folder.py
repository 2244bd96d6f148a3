"""A folder for each class, or a flat folder of unlabelled images."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gpupipe.errors import DataError, warn
from gpupipe.sources import listing, parts
from gpupipe.sources.files.listed import ListedFiles, PathList, pack
from gpupipe.sources.files.masks import match_masks
from gpupipe.sources.labels import LabelColumn, class_names

_LAYOUT_NAMES = {"images", "masks"}


class _Folder(NamedTuple):
    path: str  # relative; "" is the root
    size: int
    packed: bytes

    @property
    def top(self) -> str:
        return self.path.partition("/")[0]


def folder_source(
    path: Any,
    classes: Iterable[Any] | None = None,
    masks: Any = None,
    mask_suffix: str = "",
    targets: Any = None,
    image_suffix: str = "",
    target_suffix: str = "",
) -> ListedFiles:
    """The images under `path`. `classes=[]` reads them all, at any depth, with no labels."""
    root, names = listing.absolute(path), class_names(classes)
    mask_root = None if masks is None else listing.absolute(masks, "masks")
    target_root = None if targets is None else listing.absolute(targets, "targets")
    others = {
        "mask": (mask_root, _checked_suffix("mask", mask_suffix, mask_root)),
        "target": (target_root, _checked_suffix("target", target_suffix, target_root)),
    }
    image_suffix = _checked_suffix("image", image_suffix, root)
    for entry, (folder, suffix) in others.items():
        if folder == root and (entry == "mask" or suffix) and suffix == image_suffix:
            raise ValueError(
                f"{entry.title()}s among the images need {entry}_suffix to tell them apart."
            )
    among = [
        suffix for folder, suffix in others.values() if folder == root and (suffix or image_suffix)
    ]

    folders, unsuffixed = [], list[str]()
    for prefix, files in listing.walk_images(root, skip=(mask_root, target_root)):
        if among or image_suffix:
            endings = {name: _ending(name, [image_suffix, *among]) for name in files}
            unsuffixed += [prefix + name for name in files if endings[name] is None]
            files = [name for name in files if endings[name] == image_suffix]
        folders.append(_Folder(prefix[:-1], len(files), pack(prefix + name for name in files)))
    folders.sort(key=lambda folder: (folder.top, folder.path))
    lacking = f"don't end in image_suffix={image_suffix!r}: {listing.some(unsuffixed)}"
    if not any(folder.size for folder in folders):
        raise DataError(root, f"its images {lacking}." if unsuffixed else _why_empty(root))
    if unsuffixed:
        warn(f"{root}: images are left out that {lacking}.")

    column = None
    flat = not any(folder.size for folder in folders[1:])
    if names or (names is None and not flat):
        _require_one_part(root, folders, names or ())
        folders, column = _classify(root, folders, names)

    packed = b"".join(folder.packed for folder in folders)
    lists, defects = {"image": PathList(root, packed)}, dict[int, str]()
    for entry, (folder, suffix) in others.items():
        if folder:
            images = os.fsdecode(packed).split("\0")[:-1]
            lists[entry], missing = match_masks(
                images, folder, suffix, entry, image_suffix, folder == root
            )
            defects = missing | defects
    return ListedFiles(kind="folder", location=root, files=lists, column=column, defects=defects)


def _checked_suffix(entry: str, suffix: Any, folder: str | None) -> str:
    if not isinstance(suffix, str):
        raise TypeError(f"{entry}_suffix must be text, such as '_{entry}'; got {suffix!r}.")
    if suffix and folder is None:
        raise ValueError(
            f"{entry}_suffix needs {entry}s=, the folder of {entry}s. It may be the images' own."
        )
    return listing.stem(suffix) if listing.extension(suffix) in listing.IMAGE_EXTENSIONS else suffix


def _ending(name: str, suffixes: list[str]) -> str | None:
    """The longest that the file's stem has."""
    return max(filter(listing.stem(name).endswith, suffixes), key=len, default=None)


def _why_empty(root: str) -> str:
    folders, files = listing.entries(root)
    found = f"only {listing.some(files + folders)}" if files or folders else "nothing"
    return (
        f"holds no images ({found}). Give the folder that has the images, or a subfolder of them "
        "for each class. Manifests and shards are read by from_csv, from_tfrecord and from_tar."
    )


def _require_one_part(root: str, folders: list[_Folder], classes: tuple[str, ...]) -> None:
    """At any depth, since some data sets have train and test inside each class."""
    inside = defaultdict(set)
    for folder in (each for each in folders if each.size and (not classes or each.top in classes)):
        steps = folder.path.split("/")
        for depth in range(bool(classes), len(steps)):
            inside["/".join(steps[:depth])].add(steps[depth])
    for parent, names in sorted(inside.items()):
        if found := parts.siblings(sorted(names)):
            first = min(found, key=lambda name: found[name] != "train")
            fix = f"Give {listing.join(root, first)}, or if they are classes, classes=[...]"
            if parent:
                fix = f"Give from_files the images in each {first}"
            raise ValueError(
                f"{listing.join(root, parent).rstrip('/')} holds the splits {', '.join(found)}, "
                f"and reading them as one would train on held-out data. {fix}. classes=[] reads "
                "every image, with no labels."
            )


def _training_classes(root: str, own: list[str]) -> tuple[str, ...]:
    """A held-out folder that lacks some classes numbers them as the training folder beside it."""
    parent, name = posixpath.split(root)
    with contextlib.suppress(DataError):
        found = parts.siblings(listing.entries(parent)[0]) if parts.words_in(name) else {}
        for other in (
            other for other in found if found[other] == "train" != found.get(name, "train")
        ):
            if set(own) < set(classes := listing.entries(listing.join(parent, other))[0]):
                return tuple(classes)
    return tuple(own)


def _classify(
    root: str, folders: list[_Folder], names: tuple[str, ...] | None
) -> tuple[list[_Folder], LabelColumn]:
    """The folders that belong to a class, in class order, and their images' labels."""
    loose, *inner = folders
    found = sorted({folder.top for folder in inner})
    filled = {folder.top for folder in inner if folder.size}
    if names is None:
        _check_layout(root, found, filled, loose.size, sum(folder.size for folder in inner))
        names = _training_classes(root, found)
    elif filled.isdisjoint(names):
        raise DataError(
            root,
            f"has no images in a folder that classes= names ({listing.some(names)}). "
            f"Its class folders are: {listing.some(sorted(filled)) or 'none'}.",
        )
    elif not filled.issubset(names):
        left_out = listing.some(sorted(filled.difference(names)))
        warn(f"{root}: these folders are not in classes= and are left out: {left_out}.")
    if loose.size:
        strays = listing.some(os.fsdecode(loose.packed).split("\0")[:-1])
        warn(
            f"{root}: images beside the class folders have no class and are left out: {strays}. "
            "Move them into a class folder to use them."
        )

    number = {name: i for i, name in enumerate(names)}
    kept = sorted((f for f in inner if f.top in number), key=lambda folder: number[folder.top])
    indices = np.repeat([number[folder.top] for folder in kept], [folder.size for folder in kept])
    return kept, LabelColumn.of_classes(indices, names)


def _check_layout(root: str, names: list[str], filled: set[str], loose: int, classed: int) -> None:
    """The layout may suggest that the subfolders are not classes."""
    if loose >= classed:
        raise DataError(
            root,
            f"has {loose:,} images of its own and {classed:,} in subfolders "
            f"({listing.some(names)}), so these may not be classes. Name the class folders with "
            "classes=[...], or read every image without labels with classes=[].",
        )
    if all(name.lower() in _LAYOUT_NAMES or parts.part_named(name) for name in filled):
        raise ValueError(
            f"{root} holds only {listing.some(sorted(filled))}, which may not be classes. Give "
            f"{listing.join(root, min(filled))}, or name them in classes=[...]."
        )
    empty = [name for name in names if name not in filled]
    if empty:
        warn(
            f"{root}: these folders hold no images but count as classes: {listing.some(empty)}. "
            "To choose the classes, give classes=[...]."
        )
