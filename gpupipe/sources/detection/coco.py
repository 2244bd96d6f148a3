"""COCO's JSON: boxes, keypoints, polygons and run lengths."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpupipe.base import arguments
from gpupipe.errors import DataError, warn
from gpupipe.sources import listing
from gpupipe.sources.detection.annotations import (
    AnnotatedImage,
    Box,
    annotated_source,
    coordinates,
    mirror_pairs,
    plain_name,
    stated_size,
    turned,
)
from gpupipe.sources.detection.masks import KINDS, polygons_of
from gpupipe.sources.files.listed import ListedFiles
from gpupipe.sources.files.moved import find_images
from gpupipe.sources.labels import class_names
from gpupipe.sources.text import read_text

_Entry = dict[str, Any]

_PLAIN = (str, int, float)
_POLYGONS = re.compile(r'"segmentation"\s*:\s*(\[\s*\[\s*[-0-9][-+0-9.eE,\[\] \t\n]*\])')
# JSON files that get mistaken for COCO's, by a key of the document or of its first entry.
_OTHER_KINDS = {
    "caption": "COCO's captions",
    "segments_info": "COCO's panoptic segments",
    "shapes": "a LabelMe annotation",
    "data": "Label Studio's own export",
    "annotation_id": "Label Studio's own export",
    "image": "Create ML's annotations",
    "items": "Datumaro's own annotations",
    "score": "a model's results",
    "videos": "annotations of videos",
}


def coco_source(
    annotations: Any,
    images: Any,
    *,
    classes: Iterable[Any] | None = None,
    crowd: bool | None = None,
    masks: str | None = None,
) -> ListedFiles:
    """The images that `annotations` lists. Crowd boxes are kept only with `crowd=True`."""
    path, folder = listing.absolute(annotations, "annotations"), listing.absolute(images, "images")
    chosen, masks = class_names(classes), arguments.one_of("masks", masks, KINDS)
    document, polygons = _load(path)
    listing.require_folder(folder)
    categories = _Categories(path, _entries(path, document, "categories", "id", "name"), chosen)
    found = _images(path, folder, _entries(path, document, "images", "id"))
    entries = _entries(path, document, "annotations", "image_id")

    def place(position: int) -> str:
        return f"annotations[{position}] (id {entries[position].get('id')!r:.40})"

    crowds, orphans = 0, []
    for position, entry in enumerate(entries):
        image = found.get(_id(entry["image_id"]))
        if image is None:
            orphans.append(f"{place(position)} with image_id {entry['image_id']!r:.40}")
            continue
        # CVAT's exports, known by their attributes, mark every painted mask as a crowd.
        is_painted = crowd is None and "occluded" in _attributes(entry)
        is_left_out = entry.get("iscrowd") in (1, "1") and not (crowd or is_painted)
        crowds += is_left_out
        if is_left_out and not (crowd is None and masks == "semantic"):
            continue
        outline = entry.get("segmentation")
        outline = polygons.get(outline) if isinstance(outline, str) else outline
        try:
            image.boxes.append(categories.box(entry, outline)._replace(wanted=not is_left_out))
        except ValueError as error:
            image.defect = f"{place(position)} of {path}: {error}"
    if not entries:
        warn(f'{path} has no "annotations", so every image is read as having no objects.')
    elif len(orphans) == len(entries):
        raise DataError(path, f'no annotation has the id of one of its "images": see {orphans[0]}.')
    elif orphans:
        warn(f"{path}: annotations that have no image are left out: {listing.some(orphans)}.")
    if crowds and crowd is None:
        warn(
            f"{path}: crowd boxes are left out ({crowds:,}). Keep them with crowd=True, "
            "or silence this with crowd=False."
        )
    first_ids: dict[str, str] = {}
    for key, image in found.items():
        first_ids.setdefault(image.path, key)
        image.upright = _is_label_studios(document)
    keys = [*first_ids.values()]
    numbered = all(key.isascii() and key.isdigit() and len(key) < 19 for key in keys)
    ids = np.array([int(key) for key in keys]) if numbered else np.array(keys, object)
    return annotated_source(
        "coco",
        path,
        folder,
        [found[key] for key in keys],
        chosen or tuple(categories.names.values()),
        fields={"image_id": ids},
        keypoint_count=len(categories.points) if categories.has_keypoints else 0,
        keypoint_pairs=mirror_pairs(list(categories.points)),
        masks=masks,
    )


def _load(path: str) -> tuple[_Entry, dict[str, str]]:
    """The document, with a name in place of each list of polygons, and those lists as JSON.

    Polygons are most of a file. Parsed, they would take most of the time and gigabytes of memory.
    """
    text, polygons = read_text(path), dict[str, str]()

    def set_aside(match: re.Match[str]) -> str:
        polygons[name := f"#{len(polygons)}"] = match[1]
        return f'"segmentation":"{name}"'

    try:
        try:
            document = json.loads(_POLYGONS.sub(set_aside, text))
        except ValueError:
            document = json.loads(text)  # for the true line and column
    except (ValueError, RecursionError) as error:
        raise DataError(path, f"is not valid JSON: {error}") from error
    _refuse_other_kinds(path, document)
    return document, polygons


def _refuse_other_kinds(path: str, document: Any) -> None:
    is_coco = isinstance(document, dict) and document.get("images")
    first = document.get("annotations") if is_coco else document
    first = first[0] if isinstance(first, list) and first else first
    if isinstance(first, dict) and not (is_coco and first.keys() & {"bbox", "segmentation"}):
        for key in (key for key in _OTHER_KINDS if key in first):
            raise DataError(
                path,
                f"holds {_OTHER_KINDS[key]}. from_coco reads COCO's instances and keypoints: "
                "give such a file, or export the labels as COCO.",
            )
    if not is_coco:
        raise DataError(path, 'lists no "images", so it is not a COCO annotation file.')


def _entries(path: str, document: _Entry, section: str, *keys: str) -> list[_Entry]:
    entries = document.get(section) or []
    if not isinstance(entries, list):
        raise DataError(path, f'"{section}" must be a list.')
    for position, entry in enumerate(entries):
        for key in keys:
            if not isinstance(entry, dict) or not isinstance(entry.get(key), _PLAIN):
                raise DataError(path, f'{section}[{position}] has no "{key}".')
    if "id" in keys:
        for repeated, count in Counter(_id(entry["id"]) for entry in entries).items():
            if count > 1:
                raise DataError(path, f'two "{section}" have the id {repeated}. Renumber one.')
    return entries


def _id(value: Any) -> str:
    """An id as text. Tools write the same id as 7, 7.0 or "7"."""
    return str(int(value) if type(value) is float and value.is_integer() else value)


def _images(path: str, folder: str, entries: list[_Entry]) -> dict[str, AnnotatedImage]:
    # LVIS names each image only by its address.
    names = [str(entry.get("file_name") or entry.get("coco_url") or "") for entry in entries]
    for position, name in enumerate(names):
        if not name:
            raise DataError(path, f'images[{position}] has no "file_name".')
        try:
            legal = b"\0" not in name.encode("utf-8", "surrogateescape")
        except UnicodeError:
            legal = False
        if not legal:
            raise DataError(path, f"images[{position}] has the impossible file_name {name!r}.")
    paths, missing = find_images(folder, names)
    if len(missing) == len(paths):
        raise DataError(
            paths[0],
            f"{missing[0]}; nor does any other image in {path} exist. "
            "Give the folder that its file names start from as images.",
        )
    images: dict[str, AnnotatedImage] = {}  # one that is listed under several ids is one sample
    for index, (each, entry) in enumerate(zip(paths, entries, strict=True)):
        size = stated_size(entry.get("height"), entry.get("width"))
        image = images.setdefault(each, AnnotatedImage(each, size=size))
        if index in missing:
            image.defect = f"is listed in {path}, but {missing[index]}"
        elif image.size != size:
            image.defect = f"is listed twice in {path}, with different sizes"
    return {_id(entry["id"]): images[each] for entry, each in zip(entries, paths, strict=True)}


def _attributes(entry: _Entry) -> _Entry:
    extras = entry.get("attributes")
    return extras if isinstance(extras, dict) else {}


def _is_label_studios(document: _Entry) -> bool:
    """It shows a photo upright, and yet states its stored size."""
    info = document.get("info")
    return isinstance(info, dict) and info.get("contributor") == "Label Studio"


class _Categories:
    """The classes in order of id, and one slot for each distinct keypoint name."""

    def __init__(self, path: str, entries: list[_Entry], chosen: tuple[str, ...] | None) -> None:
        # The ids are text, so sort by length first to put 9 before 10.
        entries = sorted(entries, key=lambda entry: (len(_id(entry["id"])), _id(entry["id"])))
        uses = Counter(plain_name(str(entry["name"])) for entry in entries)
        self.names: dict[str, str] = {}
        self.points: dict[str, int] = {}
        self.has_keypoints = False
        self._slots: dict[str, list[int]] = {}
        for entry in entries:
            key, name, points = _id(entry["id"]), str(entry["name"]), entry.get("keypoints") or []
            name = plain_name(name)
            if not isinstance(points, list) or len(set(map(str, points))) < len(points):
                raise DataError(path, f'the "keypoints" of {name!r} must be distinct names.')
            # Roboflow adds a parent with a real class's name. In classes=, that name means both.
            numbered, listed = f"{name} ({key})", [*map(plain_name, chosen or ())]
            is_plain = uses[name] == 1 or (name in listed and numbered not in listed)
            self.names[key] = name if is_plain else numbered
            self._name_points(key, points)

    def _name_points(self, key: str, points: Iterable[Any]) -> None:
        self._slots[key] = [self.points.setdefault(str(p), len(self.points)) for p in points]

    def box(self, entry: _Entry, outline: Any) -> Box:
        key, bbox, points = _id(entry.get("category_id")), entry.get("bbox"), entry.get("keypoints")
        if key not in self.names:
            raise ValueError(f'its category_id {key:.40} is not in "categories"')
        if not bbox and outline and not isinstance(outline, dict):
            bbox = _around(outline)
        if not isinstance(bbox, list) or len(bbox) != 4:
            rotated = isinstance(bbox, list) and len(bbox) == 5
            raise ValueError(
                'its "bbox" must be [x, y, width, height]' + ", with no angle" * rotated
            )
        x, y, width, height = coordinates(bbox)
        corners, extras = (x, y, x + width, y + height), _attributes(entry)
        # CVAT turns an ellipse before it paints it, so the box of run lengths is turned already.
        if extras.get("rotation") and not isinstance(outline, dict):
            corners = turned(corners, *coordinates([extras["rotation"]]))
        keypoints = self._keypoints(key, points) if points else None
        return Box(corners, self.names[key], keypoints, outline)

    def _keypoints(self, key: str, points: Any) -> np.ndarray:
        if isinstance(points, list) and not self._slots[key]:
            self._name_points(key, range(len(points) // 3))
        slots = self._slots[key]
        if not isinstance(points, list) or len(points) != 3 * len(slots):
            raise ValueError(f'its "keypoints" must be x, y, v for each of {len(slots)} points')
        keypoints = np.zeros((len(self.points), 3), np.float32)
        keypoints[slots] = np.reshape(coordinates(points), (-1, 3))
        self.has_keypoints = True
        return keypoints


def _around(outline: Any) -> list[float] | None:
    try:
        points = np.concatenate(polygons_of(outline))
        return [*points.min(axis=0), *np.ptp(points, axis=0)]
    except (ValueError, TypeError, OverflowError):
        return None
