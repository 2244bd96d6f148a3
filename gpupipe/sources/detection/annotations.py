"""What the COCO, VOC and YOLO readers share: gathering each image's objects into a source."""

from __future__ import annotations

import itertools
import math
import operator
import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gpupipe.errors import DataError, warn
from gpupipe.sources import listing
from gpupipe.sources.detection.masks import NumberedObjects, Outlines, coco_tools
from gpupipe.sources.files.listed import ListedFiles, PathList
from gpupipe.sources.source import MaskMaker, Objects

_LARGEST_COORDINATE = 1e9

Corners = tuple[float, float, float, float]  # x0, y0, x1, y1
Pairs = tuple[tuple[int, int], ...]


class Box(NamedTuple):
    corners: Corners
    name: str
    keypoints: np.ndarray | None = None  # [K, 3]
    outline: Any = None  # as `Outlines` takes it
    wanted: bool = True  # False for one that gets no box, but has a place in a mask
    mended: Corners | None = None  # the corners with a known fault of their tool undone


@dataclass
class AnnotatedImage:
    path: str
    boxes: list[Box] = field(default_factory=list)
    defect: str | None = None
    size: tuple[float, float] = (0, 0)  # the height and width that the annotation states, if any
    mask: str | None = None  # the path of its PNG
    upright: bool = False  # known to be labelled after its EXIF turn


def coordinates(values: Sequence[Any]) -> list[float]:
    """Numbers, or their text, as floats. Raises ValueError for anything else."""
    result = []
    for value in values:
        try:
            number = float(value.replace(",", ".") if type(value) is str else value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not abs(number) < _LARGEST_COORDINATE:
            raise ValueError(f"{value!r:.40} is not a usable number")
        result.append(number)
    return result


def plain_name(name: str) -> str:
    """A class's name without the differences that can't be seen: in spaces, and in accents."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def file_named(folder: str, *names: str) -> str | None:
    """The first of these files that the folder has, in any letter case."""
    files = listing.entries(folder)[1] if listing.is_folder(folder) else []
    spelled = {name.lower(): name for name in files}
    found = (name if name in files else spelled.get(name.lower()) for name in names)
    return next((listing.join(folder, name) for name in found if name), None)


def stated_size(height: Any, width: Any) -> tuple[float, float]:
    """(0, 0) for a size that is missing, or is a placeholder such as 0 or -1."""
    try:
        rows, columns = coordinates([height, width])
    except ValueError:
        return 0, 0
    return (round(rows), round(columns)) if min(rows, columns) > 1 else (0, 0)


def turned(corners: Sequence[float], degrees: float) -> Corners:
    """The upright box around one that CVAT has turned about its centre."""
    x0, y0, x1, y1 = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    across, down = (x1 - x0) * cos + (y1 - y0) * sin, (x1 - x0) * sin + (y1 - y0) * cos
    return (
        (x0 + x1 - across) / 2,
        (y0 + y1 - down) / 2,
        (x0 + x1 + across) / 2,
        (y0 + y1 + down) / 2,
    )


def mirror_pairs(names: Sequence[str]) -> Pairs | None:
    """Pair each left keypoint (left_eye, leftEye, L_Eye, LEye, eye_l) with its right one.

    None if the names don't tell: they are mere numbers, or speak of sides that don't pair up.
    """
    position = {name.lower(): i for i, name in enumerate(names)}
    pairs = []
    for left, name in enumerate(names):
        spelled_out = name.lower().replace("left", "right")
        initial = re.sub(r"(?<![A-Za-z])(l(?![a-z])|L(?![a-z]))|(?<=[a-z])L$", "r", name).lower()
        for mirrored in (spelled_out, initial):
            if position.get(mirrored, left) != left and mirrored != name.lower():
                pairs.append((left, position[mirrored]))
                break
    # Drop pairs that share a point: a flip could not swap them both.
    points = [point for pair in pairs for point in pair]
    sound = tuple(pair for pair in pairs if all(points.count(point) == 1 for point in pair))
    has_sides = any(re.search("left|right", name, re.IGNORECASE) for name in names)
    are_numbers = len({re.sub("[0-9]+", "", name) for name in names}) == 1
    return None if len(names) > 1 and not sound and (has_sides or are_numbers) else sound


def annotated_source(
    kind: str,
    location: str,
    folder: str,
    images: Sequence[AnnotatedImage],
    classes: tuple[str, ...],
    *,
    fields: Mapping[str, np.ndarray] | None = None,
    keypoint_count: int = 0,
    keypoint_pairs: Pairs | None = (),
    relative: bool = False,
    masks: str | None = None,
) -> ListedFiles:
    """Build the source. Boxes with no area or an unlisted class are dropped, with a warning."""
    if images[0].defect and all(image.defect for image in images):
        raise DataError(images[0].path, f"{images[0].defect}. No other image is usable either.")
    number = {form: i for i, name in enumerate(classes) for form in (plain_name(name), name)}
    written = [[] if image.defect else image.boxes for image in images]
    corrected = [[*map(_corrected, boxes)] for boxes in written]
    _warn_of_dropped(location, images, corrected, number)
    has_files = any(image.mask for image in images)

    def gathered(lists: list[list[Box]], once: bool) -> Objects:
        kept, rows = _usable_boxes(lists, number, once)
        objects = Objects(
            offsets=np.cumsum([0, *(max(own, default=0) for own in rows)], dtype=np.int64),
            boxes=np.array([box.corners for box in kept], np.float32).reshape(-1, 4),
            labels=np.array([number[box.name] for box in kept], np.int64),
            classes=classes,
            keypoints=_keypoints(kept, keypoint_count) if keypoint_count else None,
            keypoint_pairs=keypoint_pairs if keypoint_count else (),
            relative=relative,
            upright=np.array([image.upright for image in images]),
        )
        if has_files:
            maker = NumberedObjects(np.uint16, True, rows) if masks == "instance" else None
            return replace(objects, masks=maker)
        return replace(
            objects, masks=_outlines(objects, kept, masks, lists, number) if masks else None
        )

    objects = gathered(corrected, once=True)
    usable = sum(_is_usable(box, number) for boxes in written for box in boxes)
    if usable != len(objects.boxes) or any(map(operator.is_not, *map(_all, (written, corrected)))):
        objects = replace(objects, as_written=gathered(written, once=False))
    if not relative:
        objects = replace(objects, sizes=_believable_sizes(location, images, objects))
    files = {"image": PathList.of(folder, [image.path for image in images])}
    if has_files:
        files["mask"] = PathList.of(folder.rpartition("/")[0], [each.mask or "" for each in images])
    defects = {i: image.defect for i, image in enumerate(images) if image.defect}
    if masks and not has_files:
        defects |= _without_outlines(location, corrected, number)
    return ListedFiles(
        kind=kind,
        location=location,
        files=files,
        fields=fields or {},
        objects=objects,
        defects=dict(sorted(defects.items())),
    )


def _all(lists: list[list[Box]]) -> Iterator[Box]:
    return itertools.chain.from_iterable(lists)


def _corrected(box: Box) -> Box:
    """A box that was dragged leftwards or upwards has its corners the other way round."""
    x0, y0, x1, y1 = box.mended or box.corners
    if x0 <= x1 and y0 <= y1 and box.mended is None:
        return box
    return box._replace(corners=(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)))


def _is_usable(box: Box, classes: Container[str]) -> bool:
    x0, y0, x1, y1 = box.corners
    return box.wanted and box.name in classes and x0 < x1 and y0 < y1


def _usable_boxes(
    lists: list[list[Box]], classes: Container[str], once: bool
) -> tuple[list[Box], list[list[int]]]:
    """The boxes to keep, and for each image's objects 1 + the row of its box, or 0.

    With `once`, an exact repeat shares the row of the first.
    """
    kept: list[Box] = []
    rows = []
    for boxes in lists:
        first, own, seen = len(kept), [], dict[Any, int]()
        has_twins = once and len({box.corners for box in boxes}) < len(boxes)
        for place, box in enumerate(boxes):
            key = _all_of(box) if has_twins else place
            if key not in seen and _is_usable(box, classes):
                kept.append(box)
                seen[key] = len(kept) - first
            own.append(seen.get(key, 0))
        rows.append(own)
    return kept, rows


def _all_of(box: Box) -> tuple[Any, ...]:
    points = None if box.keypoints is None else box.keypoints.tobytes()
    return box.corners, box.name, box.wanted, points, repr(box.outline)


def _warn_of_dropped(
    location: str, images: Sequence[AnnotatedImage], lists: list[list[Box]], classes: Container[str]
) -> None:
    dropped = [
        (image.path, box.name)
        for image, boxes in zip(images, lists, strict=True)
        for box in boxes
        if box.wanted and not _is_usable(box, classes)
    ]
    if unlisted := {name for _, name in dropped if name not in classes}:
        names = listing.some(sorted(unlisted))
        warn(f"{location}: boxes of these classes are not in classes= and are left out: {names}.")
    if flat := [path for path, name in dropped if name in classes]:
        places = listing.some(list(dict.fromkeys(flat)))
        warn(f"{location}: boxes with no area are left out ({len(flat):,}), in {places}.")


def _keypoints(boxes: list[Box], count: int) -> np.ndarray:
    keypoints = np.zeros((len(boxes), count, 3), np.float32)
    for row, box in enumerate(boxes):
        if box.keypoints is not None:
            keypoints[row, : len(box.keypoints)] = box.keypoints
    keypoints[..., 2] = keypoints[..., 2] > 0
    return keypoints


def _believable_sizes(
    location: str, images: Sequence[AnnotatedImage], objects: Objects
) -> np.ndarray:
    """The stated sizes, less those that the boxes themselves contradict."""
    sizes, owners = np.array([image.size for image in images], np.float32), objects.owners
    if len(objects.boxes) and objects.boxes.max() <= 1 and sizes.max() > 16:
        raise DataError(
            location,
            "every box lies within the first pixel, so they seem to be fractions of the image. "
            "Multiply them by its width and height.",
        )
    frames, centres = sizes[owners, ::-1], (objects.boxes[:, :2] + objects.boxes[:, 2:]) / 2
    doubted = np.unique(owners[((centres > frames) & (frames > 0)).any(axis=1)])
    # Boxes that fit once the sides are swapped tell which way is up, and so the size is of use.
    doubted = doubted[(objects.reach[doubted] > sizes[doubted, ::-1] + 1).any(axis=1)]
    if len(doubted):
        warn(
            f"{location}: boxes lie outside the size that their annotation states, so that size is "
            f"ignored and they are taken as the file's own pixels: "
            f"{listing.some([images[index].path for index in doubted])}."
        )
    sizes[doubted] = 0
    return sizes


def _without_outlines(
    location: str, lists: list[list[Box]], classes: Container[str]
) -> dict[int, str]:
    """The images in whose mask an object would be background."""
    drawn = [[bool(box.outline) for box in boxes if _is_usable(box, classes)] for boxes in lists]
    if not any(map(any, drawn)):
        raise DataError(location, "has no polygons or run lengths to draw. Leave masks= out.")
    return {
        index: f"its object {own.index(False) + 1} has a box but no outline, so its mask can't be "
        'drawn. Outline it, leave masks= out, or give decode(on_error="skip")'
        for index, own in enumerate(drawn)
        if not all(own)
    }


def _outlines(
    objects: Objects, kept: list[Box], kind: str, lists: list[list[Box]], number: Mapping[str, int]
) -> MaskMaker:
    coco_tools()  # so that a missing extra is said now
    instances = kind == "instance"
    numbers = (
        np.arange(len(kept)) - objects.offsets[objects.owners] if instances else objects.labels
    )
    # Mosaic and MixUp make the lists of boxes longer, so instances always get the wider type.
    dtype = np.uint16 if instances or len(objects.classes or ()) >= 255 else np.uint8
    crowds = defaultdict(list)
    for index, boxes in enumerate(() if instances else lists):
        for box in (box for box in boxes if not box.wanted and box.name in number):
            crowds[index].append((box.outline, number[box.name] + 1))
    outlines, values = [box.outline for box in kept], (numbers + 1).astype(dtype)
    return Outlines(dtype, instances, objects.offsets, outlines, values, objects.relative, crowds)
