"""What the COCO, VOC and YOLO readers share: gathering each image's objects into a source."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gpupipe.errors import DataError, warn
from gpupipe.sources import listing
from gpupipe.sources.detection.masks import NumberedObjects, Outlines, coco_tools
from gpupipe.sources.files.listed import ListedFiles, PathList
from gpupipe.sources.source import MaskMaker, Objects

_LARGEST_COORDINATE = 1e9


class Box(NamedTuple):
    corners: tuple[float, float, float, float]  # x0, y0, x1, y1
    name: str
    keypoints: np.ndarray | None = None  # [K, 3]
    outline: Any = None  # as `Outlines` takes it
    wanted: bool = True  # False for one that only keeps its place in a PNG of objects


@dataclass
class AnnotatedImage:
    path: str
    boxes: list[Box] = field(default_factory=list)
    defect: str | None = None
    size: tuple[float, float] = (0, 0)  # the height and width that the annotation states, if any
    mask: str | None = None  # the path of its PNG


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


def turned(corners: Sequence[float], degrees: float) -> tuple[float, float, float, float]:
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


def mirror_pairs(names: Sequence[str]) -> tuple[tuple[int, int], ...]:
    """Pair each left keypoint (left_eye, leftEye, L_Eye, LEye, eye_l) with its right one."""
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
    return tuple(pair for pair in pairs if all(points.count(point) == 1 for point in pair))


def annotated_source(
    kind: str,
    location: str,
    folder: str,
    images: Sequence[AnnotatedImage],
    classes: tuple[str, ...],
    *,
    fields: Mapping[str, np.ndarray] | None = None,
    keypoint_count: int = 0,
    keypoint_pairs: tuple[tuple[int, int], ...] = (),
    relative: bool = False,
    masks: str | None = None,
) -> ListedFiles:
    """Build the source. Boxes with no area or an unlisted class are dropped, with a warning."""
    if images[0].defect and all(image.defect for image in images):
        raise DataError(images[0].path, f"{images[0].defect}. No other image is usable either.")
    number = {form: i for i, name in enumerate(classes) for form in (plain_name(name), name)}
    kept, rows = _usable_boxes(location, images, number)
    offsets = np.cumsum([0, *(max(own, default=0) for own in rows)], dtype=np.int64)

    keypoints = np.zeros((len(kept), keypoint_count, 3), np.float32)
    for row, box in enumerate(kept):
        if box.keypoints is not None:
            keypoints[row, : len(box.keypoints)] = box.keypoints
    keypoints[..., 2] = keypoints[..., 2] > 0
    objects = Objects(
        offsets=offsets,
        boxes=np.array([box.corners for box in kept], np.float32).reshape(-1, 4),
        labels=np.array([number[box.name] for box in kept], np.int64),
        classes=classes,
        keypoints=keypoints if keypoint_count else None,
        keypoint_pairs=keypoint_pairs if keypoint_count else (),
        relative=relative,
        upright=relative,  # YOLO's own reader turns the images, and only YOLO has fractions
    )
    if not relative:
        objects = replace(objects, sizes=_believable_sizes(location, images, objects))
    files = {"image": PathList.of(folder, [image.path for image in images])}
    if any(image.mask for image in images):
        files["mask"] = PathList.of(folder.rpartition("/")[0], [each.mask or "" for each in images])
        if masks == "instance":
            objects = replace(objects, masks=NumberedObjects(np.uint16, True, rows))
    elif masks:
        objects = replace(objects, masks=_outlines(location, images, objects, kept, masks))
    return ListedFiles(
        kind=kind,
        location=location,
        files=files,
        fields=fields or {},
        objects=objects,
        defects={i: image.defect for i, image in enumerate(images) if image.defect},
    )


def _usable_boxes(
    location: str, images: Sequence[AnnotatedImage], classes: Container[str]
) -> tuple[list[Box], list[list[int]]]:
    """The boxes to keep, and for each image's objects 1 + the row of its box, or 0."""
    kept: list[Box] = []
    rows, flat, unlisted = [], [], set()
    for image in images:
        first, own = len(kept), []
        for box in () if image.defect else image.boxes:
            x0, y0, x1, y1 = box.corners
            own.append(0)
            if not box.wanted:
                continue
            if box.name not in classes:
                unlisted.add(box.name)
            elif x1 <= x0 or y1 <= y0:
                flat.append(image.path)
            else:
                kept.append(box)
                own[-1] = len(kept) - first
        rows.append(own)
    if unlisted:
        names = listing.some(sorted(unlisted))
        warn(f"{location}: boxes of these classes are not in classes= and are left out: {names}.")
    if flat:
        places = listing.some(list(dict.fromkeys(flat)))
        warn(f"{location}: boxes with no area are left out ({len(flat):,}), in {places}.")
    return kept, rows


def _owners(objects: Objects) -> np.ndarray:
    """Each box's sample."""
    return np.repeat(np.arange(len(objects.offsets) - 1), np.diff(objects.offsets))


def _believable_sizes(
    location: str, images: Sequence[AnnotatedImage], objects: Objects
) -> np.ndarray:
    """The stated sizes, less those that the boxes themselves contradict."""
    sizes, owners = np.array([image.size for image in images], np.float32), _owners(objects)
    if len(objects.boxes) and objects.boxes.max() <= 1 and sizes.max() > 16:
        raise DataError(
            location,
            "every box lies within the first pixel, so they seem to be fractions of the image. "
            "Multiply them by its width and height.",
        )
    frames, centres = sizes[owners, ::-1], (objects.boxes[:, :2] + objects.boxes[:, 2:]) / 2
    doubted = np.unique(owners[((centres > frames) & (frames > 0)).any(axis=1)])
    if len(doubted):
        warn(
            f"{location}: boxes lie outside the size that their annotation states, so that size is "
            f"ignored and they are taken as the file's own pixels: "
            f"{listing.some([images[index].path for index in doubted])}."
        )
    sizes[doubted] = 0
    return sizes


def _outlines(
    location: str, images: Sequence[AnnotatedImage], objects: Objects, kept: list[Box], kind: str
) -> MaskMaker:
    coco_tools()  # so that a missing extra is said now
    outlines, owners = [box.outline for box in kept], _owners(objects)
    bare = [row for row, outline in enumerate(outlines) if not outline]
    if len(bare) == len(outlines):
        raise DataError(location, "has no polygons or run lengths to draw. Leave masks= out.")
    if bare:
        warn(
            f"{location}: boxes with no outline ({len(bare):,}) are background in the masks of "
            f"{listing.some([images[index].path for index in np.unique(owners[bare])])}."
        )
    instances = kind == "instance"
    numbers = np.arange(len(kept)) - objects.offsets[owners] if instances else objects.labels
    # Mosaic and MixUp make the lists of boxes longer, so instances always get the wider type.
    dtype = np.uint16 if instances or len(objects.classes or ()) >= 255 else np.uint8
    values = (numbers + 1).astype(dtype)
    return Outlines(dtype, instances, objects.offsets, outlines, values, objects.relative)
