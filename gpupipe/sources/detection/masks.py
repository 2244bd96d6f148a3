"""Masks that are made when a sample is read: from polygons, run lengths or a PNG of objects."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from gpupipe.base import storage
from gpupipe.errors import import_extra
from gpupipe.sources.source import MaskMaker

KINDS = (None, "semantic", "instance")
VOID = 255  # VOC's value for the borders between objects
# Drawing takes memory in proportion to an outline's length, so a stray point must not be far out.
_FARTHEST = 10


def coco_tools() -> ModuleType:
    return import_extra("pycocotools.mask", "coco", "Reading polygons and run lengths")


@dataclass(frozen=True, eq=False)
class Outlines(MaskMaker):
    """Draws as pycocotools does. Where objects overlap, the smaller one is on top."""

    offsets: np.ndarray
    # For each box: a list of polygons, maybe still as JSON, or COCO's run lengths, or None.
    outlines: Sequence[Any]
    values: np.ndarray  # what each box's pixels get
    relative: bool
    # For some samples: the outline and value of each region that has a class but no box.
    crowds: Mapping[int, Sequence[tuple[Any, int]]]

    def make(self, index: int, height: int, width: int, stored: np.ndarray) -> np.ndarray:
        rows, shapes = range(self.offsets[index], self.offsets[index + 1]), []
        own = [(self.outlines[row], self.values[row]) for row in rows]
        for number, (outline, value) in enumerate([*own, *self.crowds.get(index, ())], 1):
            try:
                if (runs := self._runs(outline, height, width)) is not None:
                    shapes.append((runs, value))
            except (ValueError, TypeError, LookupError, OverflowError) as error:
                raise ValueError(f"the segmentation of its object {number}: {error}") from error
        tools = coco_tools()
        mask: np.ndarray = np.zeros((height, width), self.dtype, order="F")  # as pycocotools's
        for runs, value in sorted(shapes, key=lambda shape: -int(tools.area(shape[0]))):
            np.copyto(mask, self.dtype(value), where=tools.decode(runs).view(bool))
        return np.ascontiguousarray(mask)

    def _runs(self, outline: Any, height: int, width: int) -> dict[str, Any] | None:
        tools = coco_tools()
        if isinstance(outline, dict):
            counts, size = outline.get("counts", []), outline.get("size")
            if size != [height, width]:
                raise ValueError(f"its size is {size!r:.40}, not the image's {[height, width]}")
            # pycocotools would leave the pixels beyond the last run as it finds them in memory.
            lengths = _unpacked(counts) if isinstance(counts, str) else counts
            if sum(lengths) != height * width or min(lengths) < 0:
                raise ValueError("its run lengths don't add up to the image's size")
            return tools.frPyObjects({"size": size, "counts": lengths}, height, width)
        polygons = []
        for numbers in polygons_of(outline):
            points = numbers * ((width, height) if self.relative else 1)
            if not (np.abs(points) <= _FARTHEST * max(height, width)).all():
                raise ValueError("a point lies far outside the image")
            if len(points) > 2:  # pycocotools would take two points for a box
                polygons.append(points.ravel().tolist())
        if not polygons:
            return None
        return tools.merge(tools.frPyObjects(polygons, height, width))

    def digest(self) -> str:
        texts = (each if isinstance(each, str) else json.dumps(each) for each in self.outlines)
        return storage.digest(self.values.tobytes(), (text.encode() for text in texts))


def _unpacked(counts: str) -> list[int]:
    """COCO's text for run lengths: five bits in each letter, lowest first, and a bit for "more"."""
    lengths: list[int] = []
    for letters in re.findall("[P-o]{0,7}[0-O]", counts):
        value = sum(((ord(letter) - 48) & 31) << 5 * place for place, letter in enumerate(letters))
        value -= (letters[-1] >= "@") << 5 * len(letters)  # the last letter's top bit is the sign
        # From the fourth on, each is stored as its difference from the one before the last.
        lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
    return lengths


def polygons_of(outline: Any) -> list[np.ndarray]:
    """Each polygon's points, `[points, 2]`. Some tools leave out the list around a single one."""
    listed = json.loads(outline) if isinstance(outline, str) else outline or []
    listed = [listed] if listed and not isinstance(listed[0], list) else listed
    polygons = [np.array(polygon, np.float64) for polygon in listed]
    if any(polygon.size % 2 for polygon in polygons):
        raise ValueError("a polygon must be x, y for each point")
    return [polygon.reshape(-1, 2) for polygon in polygons]


@dataclass(frozen=True, eq=False)
class NumberedObjects(MaskMaker):
    """VOC's PNGs number every object of the XML file, also those whose boxes are left out."""

    rows: Sequence[list[int]]  # for each sample's objects: 1 + the row of its box, or 0

    def make(self, index: int, height: int, width: int, stored: np.ndarray) -> np.ndarray:
        rows = self.rows[index]
        numbers = np.where(stored == VOID, 0, stored) if len(rows) < VOID else stored
        if numbers.max() > len(rows):
            raise ValueError(f"it shows object {numbers.max()}, but the XML file has {len(rows)}")
        return np.array([0, *rows], self.dtype)[numbers]

    def digest(self) -> str:
        return storage.digest(json.dumps(self.rows))
