"""What a sample holds: each entry's role, type, shape and storage.

A name gives a role once, where an entry comes in from a source, a `map` or the caller of an
`Augmenter`. From then on each stage reads the schema, and says what it leaves.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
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

# In pixels. Anything smaller is more likely a matrix, unless it has the image's very size.
LEAST_SIDE, _LEAST_SIDE_OF_ANY_MAP = 8, 32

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
        if spec.dtype == tf.string or len(shape) < 2:
            return Entry("label" if name == "label" else "field", spec.dtype, shape)
        is_target = name == "target" and len(shape) <= 3
        # A map may have resized the image alone, so that the two no longer look alike.
        was_pixels = before is not None and (
            before.role == "target" or (before.role, before.shape) == ("stray", shape)
        )
        scale = _multiple(shape[:2], frame)
        if frame and None in frame:  # a whole image of any size, so only a run can tell
            least = LEAST_SIDE if is_target else _LEAST_SIDE_OF_ANY_MAP
            scale = int(was_pixels or all(side is None or side >= least for side in shape[:2]))
        if scale and is_target:
            unit = before is not None and before.becomes_unit
            return Entry("target", spec.dtype, shape, scale=scale, becomes_unit=unit)
        if scale or was_pixels or _covers(shape, frame, is_target):
            return Entry("stray", spec.dtype, shape)
        return Entry("label" if name == "label" else "field", spec.dtype, shape)

    def after_decoding(self, loose: list[str], is_stretched: bool) -> Schema:
        """The `loose` entries lie beside an image that was brought to its size without them.

        One that has a value for each pixel still lines up if the image was merely stretched, and
        to a size that fits it.
        """
        specs = {name: self[name].spec for name in loose}
        fresh = self.without(*loose).receiving(specs)
        pixels = [k for k in loose if {self[k].role, fresh[k].role} & {"target", "stray"}]
        fits = {k for k in pixels if is_stretched and _multiple(self[k].shape[:2], self.frame)}
        misfits = {name: replace(self[name], role="stray") for name in pixels if name not in fits}
        Schema(misfits).require_no_stray("decode's resize or crop")
        return fresh

    def require_no_stray(self, step: str) -> None:
        """Called by whatever moves or mixes pixels, which it names as `step`."""
        for name in self.named("stray"):
            raise ValueError(
                f"{name!r}, of shape {list(self[name].shape)}, seems to have a value for each "
                f"pixel, but can't follow its image through {step}. Only a source's or a map's "
                '"mask" can, with classes at the image\'s size, and its "target", with values that '
                "may be blended, at that size or a whole multiple. A map that resizes one must "
                "resize the other. Leave it out if it isn't needed, or flatten it if it is no "
                "picture."
            )


def _frame_of(image: tf.TensorShape) -> Shape | None:
    return tuple(image[:2]) if image.rank in (2, 3) else None


def _multiple(own: Shape, frame: Shape | None) -> int:
    """How many times as large as the frame these sides are. 0 if that is no whole number."""
    if not frame or None in frame or None in own:
        return 0
    (rows, columns), (height, width) = (tuple(n or 1 for n in each) for each in (own, frame))
    times = rows // height
    return times * ((rows, columns) == (times * height, times * width))


def _covers(shape: Shape, frame: Shape | None, is_target: bool) -> bool:
    """Whether it is a stack of planes, or a map that has the frame's proportions.

    A small matrix has a square image's proportions too, so size counts.
    """
    if not frame or None in frame:
        return False
    if None in shape[:2]:
        return is_target and shape[:2] == (None, None)
    rows, columns, height, width = (n or 1 for n in (*shape[:2], *frame))
    if (height, width) in itertools.pairwise(shape) and min(height, width) >= LEAST_SIDE:
        return True
    # A network's own maps halve the sides again and again, and round them either way.
    strides = [height / rows] * (height % rows == 0) + [2, 4, 8, 16, 32]
    if any(max(abs(rows - height / n), abs(columns - width / n)) < 1 for n in strides):
        return min(rows, columns) >= (5 if is_target else LEAST_SIDE)
    return rows * width == columns * height and min(rows, columns) >= _LEAST_SIDE_OF_ANY_MAP


def looks_channels_first(shape: Sequence[int | None]) -> bool:
    """Whether an image's first axis is more likely its channels than its height."""
    if len(shape) != 3 or not all(shape):
        return False
    first, middle, last = (side or 0 for side in shape)
    if first in (1, 3):
        return min(middle, last) > 4
    return first <= 16 and (first < middle == last >= 16 or min(middle, last) >= 8 * first)
