"""What a sample holds: each entry's role, type, shape and storage.

A name gives a role once, where an entry comes in from a source, a `map` or the caller of an
`Augmenter`. From then on each stage reads the schema, and says what it leaves.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from gpupipe.base.arguments import Size

# A "stray" has a value for each pixel, under a name that doesn't say how those values move.
Role = Literal[
    "image", "target", "mask", "boxes", "box_labels", "keypoints", "label", "field", "stray",
    "internal",
]  # fmt: skip
# A "file" is still encoded. "jpeg", "png" and "packed" are strings that a cache holds.
Storage = Literal["raw", "file", "jpeg", "png", "packed", "device"]
Shape = tuple[int | None, ...]

PICTURES: tuple[str, ...] = ("image", "mask", "target")
COORDINATES: tuple[str, ...] = ("boxes", "box_labels", "keypoints")

_USUAL_TEXT = 32  # bytes
_USUAL_RATIO = 8  # of a photograph's raw bytes to its JPEG's, at a quality of 90


class Axis(NamedTuple):
    """An axis in front of an entry's own, along which one sample has several values."""

    name: Literal["use", "view", "tile"]
    length: int | None


def axes_of(**lengths: int) -> tuple[Axis, ...]:
    """An axis for each length above 1."""
    return tuple(Axis(name, n) for name, n in lengths.items() if n > 1)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Entry:
    role: Role
    dtype: tf.DType
    shape: Shape = ()  # of one value, as it is once unpacked
    axes: tuple[Axis, ...] = ()
    scale: int = 1  # a target's sides over its image's
    pad: int = 0  # what the padding of a short batch holds
    storage: Storage = "raw"
    becomes_unit: bool = False  # whether a target ends as floats from 0 to 1, as the image does

    @property
    def spec(self) -> tf.TensorSpec:
        """The tensor that one sample has for it."""
        lead = [axis.length for axis in self.axes]
        if self.storage in ("raw", "device"):
            return tf.TensorSpec([*lead, *self.shape], self.dtype)
        return tf.TensorSpec(lead, tf.string)

    def has_axis(self, name: str) -> bool:
        return any(axis.name == name for axis in self.axes)

    def resized(self, size: Size, axes: tuple[Axis, ...]) -> Entry:
        """A picture in a frame of this size."""
        return replace(self, shape=(*(n * self.scale for n in size), *self.shape[2:]), axes=axes)


@dataclass(frozen=True, eq=False)
class Schema:
    entries: Mapping[str, Entry] = field(default_factory=dict)
    window: Size | None = None  # the size of a random crop that is drawn, but not yet cut
    mask_fill: int = 0
    usual_frame: Size = (1024, 1024)  # a guess at a whole image, where their sizes differ
    usual_file: int = 100_000  # and at the bytes of its file

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __getitem__(self, name: str) -> Entry:
        return self.entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def named(self, *roles: str) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.role in roles]

    def along(self, axis: str) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.has_axis(axis)]

    @property
    def pictures(self) -> list[str]:
        """The entries with a value for each pixel, which all geometry moves together."""
        return self.named(*PICTURES)

    @property
    def frame(self) -> Shape | None:
        """The image's height and width. None for a file, or for features."""
        image = self.entries.get("image")
        return image.shape[:2] if image and len(image.shape) in (2, 3) else None

    @functools.cached_property
    def specs(self) -> dict[str, tf.TensorSpec]:
        """One sample's tensors on the host."""
        return {k: e.spec for k, e in sorted(self.entries.items()) if e.storage != "device"}

    @functools.cached_property
    def sample_bytes(self) -> int:
        """About what one sample takes on the host."""
        return sum(self._bytes(self[name]) for name in self.specs)

    def _bytes(self, entry: Entry) -> int:
        if entry.storage == "file":
            return self.usual_file
        sides = [*(n * entry.scale for n in self.usual_frame), *[1] * len(entry.shape)]
        count = math.prod(sides[at] if n is None else n for at, n in enumerate(entry.shape))
        count *= math.prod(axis.length or 1 for axis in entry.axes)
        if entry.storage in ("jpeg", "png"):
            return count // _USUAL_RATIO
        return count * (_USUAL_TEXT if entry.dtype == tf.string else entry.dtype.size)

    def adding(self, entries: Mapping[str, Entry]) -> Schema:
        return replace(self, entries={**self.entries, **entries})

    def changing(self, names: list[str], **changes: Any) -> Schema:
        return self.adding({name: replace(self[name], **changes) for name in names})

    def without(self, *names: str) -> Schema:
        return replace(self, entries={k: e for k, e in self.entries.items() if k not in names})

    def without_axis(self, axis: str) -> Schema:
        """After the stage that deals out the values along the first axis."""
        return self.adding({k: replace(self[k], axes=self[k].axes[1:]) for k in self.along(axis)})

    def receiving(self, specs: Mapping[str, tf.TensorSpec], frame: Shape | None = None) -> Schema:
        """With these entries from outside, each given its role.

        `frame` is the size of an image, where its own entry doesn't tell.
        """
        if frame is None:
            image = specs.get("image")
            frame = self.frame if image is None else _frame_of(image.shape)
        return self.adding({name: self._received(name, s, frame) for name, s in specs.items()})

    def _received(self, name: str, spec: tf.TensorSpec, frame: Shape | None) -> Entry:
        shape, before = tuple(spec.shape), self.entries.get(name)
        if name in ("image", "mask", *COORDINATES):
            pad = {"mask": self.mask_fill, "box_labels": -1}.get(name, 0)
            return Entry(name, spec.dtype, shape, pad=pad)  # type: ignore[arg-type]
        if spec.dtype != tf.string and len(shape) >= 2:
            was_pixels = before is not None and before.role in ("target", "stray")
            scale = _multiple(shape[:2], frame) or (was_pixels and None in (*shape, *(frame or ())))
            if scale and name == "target" and len(shape) <= 3:
                unit = before is not None and before.becomes_unit
                return Entry("target", spec.dtype, shape, scale=int(scale), becomes_unit=unit)
            if scale or was_pixels or _covers(shape, frame):
                return Entry("stray", spec.dtype, shape)
        return Entry("label" if name == "label" else "field", spec.dtype, shape)

    def require_no_stray(self, step: str) -> None:
        """Called by whatever moves or mixes pixels, which it names as `step`."""
        for name in self.named("stray"):
            raise ValueError(
                f"{name!r}, of shape {list(self[name].shape)}, seems to have a value for each "
                f'pixel, but can\'t follow its image through {step}. Name it "mask" if it holds '
                'classes, at the image\'s size, or "target" if its values may be blended, at that '
                "size or a whole multiple. A map that resizes one must resize the other. If it is "
                "no picture, flatten it."
            )


def _frame_of(image: tf.TensorShape) -> Shape | None:
    return tuple(image[:2]) if image.rank in (2, 3) else None


def _multiple(own: Shape, frame: Shape | None) -> int:
    """How many times as large as the frame these sides are. 0 if that is no whole number."""
    if not frame or None in frame or None in own:
        return int(own == frame)
    (rows, columns), (height, width) = (tuple(n or 1 for n in each) for each in (own, frame))
    return rows // height * ((rows, columns) == (rows // height * height, rows // height * width))


def _covers(shape: Shape, frame: Shape | None) -> bool:
    """Whether it is a stack of planes, or a map that has the frame's proportions.

    A small matrix has a square image's proportions too, so size counts.
    """
    if not frame or None in frame or None in shape:
        return False
    rows, columns, height, width = (n or 1 for n in (*shape[:2], *frame))
    if shape[-2:] == frame and min(height, width) >= 8:
        return True
    least = 8 if height % rows == 0 else 32
    return rows * width == columns * height and min(rows, columns) >= least
