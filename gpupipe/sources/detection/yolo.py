"""YOLO: a text file for each image, with a line for each object, in fractions of the image."""

from __future__ import annotations

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpupipe.base import arguments
from gpupipe.errors import DataError, warn
from gpupipe.sources import listing, parts
from gpupipe.sources.detection import yolo_config
from gpupipe.sources.detection.annotations import AnnotatedImage, annotated_source, file_named
from gpupipe.sources.detection.masks import KINDS
from gpupipe.sources.detection.strays import YOLO_LINE, StrayLabels
from gpupipe.sources.detection.yolo_config import NAME_LISTS, SPLITS, Place, YoloConfig
from gpupipe.sources.detection.yolo_lines import LineReader, Lines, read_cells
from gpupipe.sources.files.listed import ListedFiles
from gpupipe.sources.files.moved import find_images
from gpupipe.sources.labels import class_names
from gpupipe.sources.parts import Split
from gpupipe.sources.text import read_lines

_AUTOSPLIT = "autosplit_"  # how the lists that Ultralytics writes begin
_BACKGROUNDS = re.compile(r"background|negative|empty|null|(?<![a-z])(bg|neg)s?(?![a-z])", re.I)


def yolo_source(
    root: Any,
    *,
    split: Split = None,
    classes: Iterable[Any] | None = None,
    masks: str | None = None,
) -> ListedFiles:
    """The images of one split, or of all. `classes` names the class numbers of the label files."""
    root, masks = listing.absolute(root, "root"), arguments.one_of("masks", masks, KINDS)
    config = yolo_config.find_config(root)
    splits = parts.chosen(split)
    is_whole = splits is None or splits == [parts.ALL]
    found = [_images(root, config, name) for name in ([None] if is_whole else splits or ())]
    images = list({image.path: image for own, _ in found for image in own}.values())
    if splits is None:
        parts.require_one(root, _declared(config, images))
    files = _LabelFiles(images)
    if not any(files.paths):
        wanted = _label_paths(images[0].path)[0]
        raise DataError(
            root,
            f"has no label file for any image: {images[0].path} needs {wanted}. "
            "For images without labels, use from_folder.",
        )
    files.check(root, config.folder, all(complete for _, complete in found))
    given = class_names(classes)
    names = _names(root, config, files, given)
    reader = LineReader(names, config.keypoint_shape, keeps_outlines=masks is not None)
    _read_labels(reader, images, files.paths)

    folders = [_split_of(config, image.path) for image in images]
    if reader.outlines and not masks:
        warn(
            f"{root}: outlines ({reader.outlines:,}) are read as the boxes around them. "
            'For their pixels too, give masks="instance".'
        )
    if reader.with_extras:
        warn(
            f"{root}: what follows the box on {reader.with_extras:,} lines is taken for a "
            "confidence or a track id, and ignored. Every box is kept, however unsure."
        )
    numbers = tuple(map(str, range(reader.class_count)))
    return annotated_source(
        "yolo",
        root if is_whole else f"{root} ({', '.join(splits or ())})",
        config.folder,
        images,
        names or numbers,
        fields={"split": np.array(folders, object)} if any(folders) else None,
        keypoint_count=config.keypoint_shape[0],
        keypoint_pairs=config.keypoint_pairs,
        relative=True,
        masks=masks,
    )


def _names(
    root: str, config: YoloConfig, files: _LabelFiles, given: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    own = config.names or yolo_config.listed_names([config.folder])
    own = own or yolo_config.listed_names([listing.join(config.folder, "labels")])
    if given and own and given != own and set(given) <= set(own):
        raise ValueError(
            f"classes names YOLO's class numbers and can't reorder them; {root} has {list(own)}."
        )
    counted = tuple(map(str, range(config.class_count)))
    return given or own or yolo_config.listed_names(files.folders()) or counted or None


def _read_labels(reader: LineReader, images: list[AnnotatedImage], paths: list[str | None]) -> None:
    """Fill in the images' boxes. One with no label file has none."""
    undecided = []
    for image, path in zip(images, paths, strict=True):
        image.upright = True  # as Ultralytics reads it
        if path is None:
            continue
        try:
            lines = read_cells(path)
        except DataError as error:
            image.defect = f"its label file {path} {error.reason}"
            continue
        if reader.needs_other_files(lines):
            undecided.append((image, path, lines))
        else:
            _add_boxes(reader, image, path, lines)
    for waiting in undecided:
        _add_boxes(reader, *waiting)


def _add_boxes(reader: LineReader, image: AnnotatedImage, path: str, lines: Lines) -> None:
    try:
        image.boxes = reader.boxes(lines)
    except ValueError as error:
        image.defect = f"{path}, {error}"


def _images(root: str, config: YoloConfig, split: str | None) -> tuple[list[AnnotatedImage], bool]:
    """The images, and whether they come from whole folders and not from a list of files."""
    places = _places(root, config, split)
    images = [image for place in places for image in _images_at(config, place)]
    if not places:
        names = listing.list_images(config.folder)
        # If there is an images folder, ignore pictures outside it, such as a training run's plots.
        names = [name for name in names if "images" in name.split("/")] or names
        if split is not None:
            wanted = SPLITS.get(split, split)
            names = [n for n in names if wanted in _splits_in(n)]
            # Darknet, and CVAT's export for it, list a split's images in a file.
            spellings = [split, *(name for name in SPLITS if SPLITS[name] == wanted)]
            listed = file_named(
                config.folder, *(f"{p}{name}.txt" for p in ("", _AUTOSPLIT) for name in spellings)
            )
            places = [listed] if listed and not names else []
        images = [AnnotatedImage(listing.join(config.folder, name)) for name in names]
        images += [image for place in places for image in _images_at(config, place)]
    if not images:
        which = "" if split is None else f" in the split {split!r}"
        which += f", at {listing.some(places)}" if places else ""
        raise DataError(
            config.folder,
            f"has no images{which}. Give the folder of images/ and labels/, or its YAML file.",
        )
    return images, all(map(listing.is_folder, places))


def _places(root: str, config: YoloConfig, split: str | None) -> list[str]:
    """Where the YAML file puts the images. Empty if the data set's folder is to be searched."""
    every = [place for places in config.splits.values() for place in places]
    chosen = every if split is None else config.splits.get(SPLITS.get(split, split), [])
    found = [place for place in chosen if _is_usable(place, every)]
    if lost := [f"{each.written} (at {each.path})" for each in chosen if each not in found]:
        text = f"its YAML file names {listing.some(lost)}, which can't be found"
        if split is not None:
            raise DataError(root, f"for the split {split!r}, {text}. Correct the path there.")
        warn(f"{root}: {text}. The images that are there are read.")
    inside = listing.join(config.folder, "")
    if split is None and all(f"{place.path}/".startswith(inside) for place in found):
        return []
    for place in (place for place in found if place.is_moved):
        warn(f"{root}: {place.written} does not exist, so {place.path} is read in its place.")
    paths = [place.path for place in found]
    return list(dict.fromkeys(paths)) if split is None else paths


def _is_usable(place: Place, every: list[Place]) -> bool:
    if place.is_moved:  # it must not have landed on another entry's images
        return all(other.written == place.written for other in every if other.path == place.path)
    return listing.is_folder(place.path) or listing.is_file(place.path)


def _images_at(config: YoloConfig, place: str) -> list[AnnotatedImage]:
    if listing.is_folder(place):
        return [AnnotatedImage(listing.join(place, name)) for name in listing.list_images(place)]
    lines, beside = read_lines(place), posixpath.dirname(place)
    # Ultralytics starts "./" at the list's own folder.
    starts_beside = lines and lines[0].startswith("./") and listing.is_file(f"{beside}/{lines[0]}")
    paths, missing = find_images(beside if starts_beside else config.folder, lines)
    images = [AnnotatedImage(path) for path in paths]
    for index, reason in missing.items():
        images[index].defect = f"is listed in {place}, but {reason}"
    return images


def _splits_in(path: str) -> set[str | None]:
    """Its folders' names. If none is a split's, also one as in CVAT's obj_Train_data."""
    folder = posixpath.dirname(path)
    names: set[str | None] = {SPLITS.get(name, name) for name in folder.split("/")}
    words = parts.words_in(folder)[-1:] if names.isdisjoint(SPLITS) else []
    return names.union(map(parts.part_named, words))


def _split_of(config: YoloConfig, path: str) -> str:
    folders = path.removeprefix(config.folder).split("/")[:-1]
    return next((SPLITS[name] for name in folders if name in SPLITS), "")


def _declared(config: YoloConfig, images: list[AnnotatedImage]) -> Iterable[str]:
    """The splits in the YAML file, in the names of the images' folders, or in Darknet's lists."""
    every = [place for places in config.splits.values() for place in places]
    own = {
        frozenset(place.path for place in places if _is_usable(place, every)): name
        for name, places in reversed(config.splits.items())
    }
    named = [name for paths, name in own.items() if paths]
    steps = parts.among_folders(image.path.removeprefix(config.folder) for image in images)
    lists = (name for name in listing.entries(config.folder)[1] if name.lower().endswith(".txt"))
    names = (listing.stem(name).removeprefix(_AUTOSPLIT) for name in lists)
    listed = parts.siblings(filter(parts.part_named, names))
    return max(named, {*steps.values()}, listed, key=len)


def _label_paths(image: str) -> list[str]:
    """Where an image's label file may be: under labels/ in place of images/, or beside it."""
    beside = f"{listing.stem(image)}.txt"
    match = re.fullmatch(r"(.*)/(?:images|Images|JPEGImages)/(.*)", beside, re.DOTALL)
    folders = [f"{match[1]}/{name}/{match[2]}" for name in ("labels", "Labels")] if match else []
    return [*folders, beside]


class _LabelFiles:
    """Each image's label file, or None."""

    def __init__(self, images: list[AnnotatedImage]) -> None:
        self._images = images
        self._listed: dict[str, dict[tuple[str, str], str]] = {}  # by folder, stem and extension
        self.paths = [self._find(image.path) for image in images]

    def folders(self) -> list[str]:
        return sorted({posixpath.dirname(path) for path in self.paths if path})

    def check(self, root: str, folder: str, complete: bool) -> None:
        """An image with no label file is background, unless something says otherwise."""
        pairs = list(zip(self._images, self.paths, strict=True))
        labelled = {posixpath.dirname(image.path) for image, path in pairs if path}
        owners, strays = Counter(self.paths), StrayLabels(folder, set(self.paths))
        for image, path in (pair for pair in pairs if not pair[0].defect):
            own = posixpath.dirname(image.path)
            if path is None:
                image.defect = strays.defect_of(image.path)
            elif owners[path] > 1:
                image.defect = f"shares its name, and so {path}, with another image. Rename one"
            if own not in labelled and not _BACKGROUNDS.search(own.removeprefix(folder)):
                image.defect = image.defect or (
                    f"has no {_label_paths(image.path)[0]}, nor has any image of its folder a "
                    "label file. If they show no objects, give one of them an empty label file"
                )
        bare = [image.path for image, path in pairs if not path]
        if orphans := self._orphans() if complete else []:
            also = f" These images have no label file: {listing.some(bare)}." if bare else ""
            warn(
                f"{root}: label files that have no image are left out: "
                f"{listing.some(orphans)}.{also}"
            )

    def _orphans(self) -> list[str]:
        claimed = set(self.paths)
        paths = [
            listing.join(folder, name)
            for folder, names in sorted(self._listed.items())
            for (_, extension), name in names.items()
            if extension == "txt" and name not in NAME_LISTS
        ]
        unclaimed = (path for path in paths if path not in claimed)
        return [path for path in unclaimed if YOLO_LINE.match(listing.read_bytes(path, 99))]

    def _find(self, image: str) -> str | None:
        for folder, name in map(posixpath.split, _label_paths(image)):
            if folder not in self._listed:
                files = listing.entries(folder)[1] if listing.is_folder(folder) else []
                self._listed[folder] = {_stem_and_extension(each): each for each in files}
            if found := self._listed[folder].get((_stem_and_extension(name)[0], "txt")):
                return listing.join(folder, found)
        return None


def _stem_and_extension(name: str) -> tuple[str, str]:
    """macOS and Windows spell an accent differently, and the two folders may come from both."""
    return unicodedata.normalize("NFC", listing.stem(name)), listing.extension(name)
