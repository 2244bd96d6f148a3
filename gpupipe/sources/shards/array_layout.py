"""Working out the type and shape of the arrays in records, or saying what is needed to tell."""

from __future__ import annotations

import io
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from gpupipe.base import arguments
from gpupipe.errors import DataError
from gpupipe.sources import listing
from gpupipe.sources.shards import binary
from gpupipe.sources.shards.record_values import BYTES, INTEGERS, Form
from gpupipe.sources.shards.stored_arrays import FLOAT_PNG, StoredArrays, is_channels_first

TYPES = (
    *("uint8", "uint16", "uint32", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "bool"),
)
_LOOKED_AT, _MOST_BYTES = 16, 1 << 26  # records that aren't blank, and what all may take
_LEAST_RAW_BYTES = 48
_PROPORTIONS = ((1, 1), (3, 4), (2, 3), (9, 16), (1, 2))


@dataclass(frozen=True)
class Told:
    """What the user or TFDS says of a picture's arrays."""

    shape: tuple[int, ...] = ()  # as stored
    dtype: str | None = None
    wrapping: str | None = None

    @classmethod
    def checked(cls, shape: Any, dtype: Any) -> Told:
        if shape is not None and not (arguments.is_sequence(shape) and len(shape) in (2, 3)):
            raise ValueError(
                f"shape must be (height, width, channels) or (height, width); got {shape!r}."
            )
        sides = [arguments.whole_number("shape", side) for side in (() if shape is None else shape)]
        name = dtype if dtype is None or isinstance(dtype, str) else tf.as_dtype(dtype).name
        return cls(
            (*sides, 1)[:3] if sides else (), name and arguments.one_of("dtype", name, TYPES)
        )


@dataclass(frozen=True, eq=False)
class Pictures:
    """One role's payloads, as the index knows them. Those that don't fit are added to `defects`."""

    role: str
    told: Told
    forms: Sequence[Form]
    lengths: np.ndarray
    fields: Mapping[str, np.ndarray]
    frames: np.ndarray | None  # for a mask: the heights and widths of images that are arrays
    peek: Callable[[], Iterator[tuple[int, bytes]]]
    name: Callable[[int], str]
    defects: dict[int, str]

    def arrays(self) -> StoredArrays | None:
        """None for encoded files."""
        if self._are_files():
            return None
        if self.told.wrapping == FLOAT_PNG and not self.told.shape:  # each file has its size
            sides, dtype = np.array([[0, 0, 1]], np.int32), self._read_as("float32")
            return StoredArrays(self.role, "float32", dtype, sides, (0, 1, 2), FLOAT_PNG)
        if not any(self._shapes[row] for row in self._rows):
            raise DataError(self.name(self._rows[0]), self._shape_advice())
        stored = self._stored_type()
        shapes, stated = self._fitted(stored), self.forms[self._rows[0]]
        is_planar = (self.told.shape or stated.is_own) and is_channels_first(tuple(shapes[0]))
        axes = (1, 2, 0) if is_planar else (0, 1, 2)
        if len(shapes) == 1 and not (self.told.shape or stated.is_own) and stored != INTEGERS:
            self._require_channels_last(tuple(shapes[0].tolist()), stored)
        depths = shapes[:, axes[2]]
        for row in np.flatnonzero((depths > 1) & (depths < depths.max())).tolist():
            reason = f"its {self.role} has {depths[row]} channels, and others {depths.max()}"
            self.defects.setdefault(row, reason)
        return StoredArrays(
            self.role, stored, self._read_as(stored), shapes, axes, self.told.wrapping
        )

    @cached_property
    def _rows(self) -> list[int]:
        return [row for row in range(len(self.forms)) if row not in self.defects]

    @cached_property
    def _kind(self) -> str:
        return Counter(self.forms[row].kind for row in self._rows).most_common(1)[0][0]

    @cached_property
    def _seen(self) -> dict[int, bytes]:
        """Some records' bytes. Blank ones, as most masks are, tell nothing of their type."""
        seen, telling, size = {}, 0, 0
        for row, data in self.peek():
            if row not in self.defects and self.forms[row].kind == self._kind:
                seen[row], telling, size = data, telling + bool(data.strip(b"\0")), size + len(data)
            if telling >= _LOOKED_AT or size > _MOST_BYTES:
                break
        return seen

    def _are_files(self) -> bool:
        if self._kind != BYTES or self.told.shape or self.told.dtype:
            return False
        lengths, shapes = self.lengths[self._rows], (self._shapes[row] for row in self._rows)
        areas = np.array([math.prod(shape) if shape else 2**62 for shape in shapes])
        is_one_size = (lengths == lengths[0]).all() and lengths[0] >= _LEAST_RAW_BYTES
        is_one_size &= len(lengths) > 2 or bool(_shapes_of(int(lengths[0])))
        if not is_one_size and (lengths % areas == 0).mean() < 0.5:
            return True
        return 2 * sum(map(_is_file, self._seen.values())) >= len(self._seen)

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        """Each one's, with or without its channels. Empty where nothing tells."""
        if self.told.shape:
            return [self.told.shape] * len(self.forms)
        shapes = [form.shape[len(form.shape) == 4 and form.shape[0] == 1 :] for form in self.forms]
        if self.frames is None:
            return shapes
        frames = np.broadcast_to(self.frames, (len(shapes), 2)).tolist()
        own = zip(self.forms, shapes, frames, strict=True)
        return [shape if form.is_own else tuple(frame) for form, shape, frame in own]

    def _stored_type(self) -> str:
        if self._kind != BYTES and self._kind not in (*TYPES, INTEGERS):
            reason = f"its {self.role} is a tensor of {self._kind}. Convert it in parse=."
            raise DataError(self.name(self._rows[0]), reason)
        if self._kind != BYTES or self.told.dtype:
            return self._kind if self._kind != BYTES else str(self.told.dtype)
        shaped = {row: self._shapes[row] for row in self._seen if self._shapes[row]}
        each = {row: len(self._seen[row]) / math.prod(shape) for row, shape in shaped.items()}
        usual = Counter(each.values()).most_common(1)[0][0] if each else 0
        data = b"".join(self._seen[row] for row in each if each[row] == usual)
        has_channels = all(len(shape) > 2 for shape in shaped.values())
        depths = (1,) if has_channels else (1, 3, 4) if self.role == "image" else (1, 3)
        sizes = [size for size in (8, 4, 2) if usual / size in depths]
        for size in (size for size in sizes if size > 2):
            found = binary.wide_type(data, size)
            if found and (has_channels or self.role == "mask" or not _may_be_rgba(data, found)):
                return found
        if 2 not in sizes or self.told.shape:  # a shape that is half as large would fit too
            return "uint8"
        if rival := binary.rival_of_uint16(data):
            raise DataError(
                self.name(next(iter(each))),
                f"its {self.role} has two bytes for each value, which may be {rival} or uint16. "
                f'Say which, as in dtype="{rival}".',
            )
        return "uint16"

    def _fitted(self, stored: str) -> np.ndarray:
        """int32 `[N, 3]`, or one row if all are alike."""
        shapes, fitting = np.zeros((len(self.forms), 3), np.int32), []
        contradicted = self._contradicted(stored)
        known: dict[Any, tuple[int, ...] | str] = {}
        for row in self._rows:
            case = self.forms[row], self._shapes[row], int(self.lengths[row])
            if case not in known:
                known[case] = self._fit(*case, stored)
            if isinstance(known[case], str) or row in contradicted:
                self.defects[row] = str(contradicted.get(row, known[case]))
            else:
                shapes[row] = known[case]
                fitting.append(row)
        if not fitting:
            raise DataError(
                self.name(self._rows[0]),
                f"{self.defects[self._rows[0]]}, and no other record fits either. Correct shape=, "
                f"give the pixels' dtype= ({', '.join(TYPES)}), or for encoded files neither.",
            )
        shapes[list(self.defects)] = shapes[fitting[0]]
        return shapes[:1] if (shapes == shapes[0]).all() else shapes

    def _contradicted(self, stored: str) -> dict[int, str]:
        """The records that state another height or width than the shape that was given."""
        shape, found = self.told.shape, dict[int, str]()
        sides = shape[1:] if shape and is_channels_first(shape) else shape
        for side, length in zip(("height", "width"), sides, strict=False):
            for key in self.fields.keys() & {side, f"image/{side}"} if self.role == "image" else ():
                stated = self.fields[key] if self.fields[key].dtype.kind == "i" else [length]
                for row in np.flatnonzero(np.not_equal(stated, length)).tolist():
                    why = f"its {key} is {stated[row]}, which shape={shape} of {stored} contradicts"
                    found.setdefault(row, why)
        return found

    def _fit(self, form: Form, shape: tuple[int, ...], length: int, stored: str) -> Any:
        """The shape with its channels, or why there is none."""
        if form.kind != self._kind:
            return f"its {self.role} is stored as {form.kind}, and the others as {self._kind}"
        if len(shape) not in (2, 3):
            return f"its {self.role} has the shape {list(shape)}, which is no picture's"
        if self.told.wrapping:
            return (*shape, 1)[:3]
        size = 1 if stored == INTEGERS else np.dtype(stored).itemsize
        count, unit = (form.size, "values") if stored == INTEGERS else (length, "bytes")
        needed, wanted = math.prod(shape) * size, f"shape={shape} of {stored}"
        if count != needed and (len(shape) == 3 or count % needed or not count):
            return f"its {self.role} has {count:,} {unit}, but {wanted} takes {needed:,}"
        return (*shape, count // needed)[:3]

    def _read_as(self, stored: str) -> str:
        """Images are uint8, uint16 or float32, and masks are integers."""
        if stored in ("uint8", "uint16"):
            return stored
        if self.role == "mask":
            return "uint8" if stored == "bool" else "int32"
        if stored == INTEGERS and self.told.dtype in ("uint8", "uint16", "float32"):
            return self.told.dtype
        if stored not in (INTEGERS, "int32", "uint32", "int64") or self.told.wrapping:
            return "float32"
        # Whole numbers are widened on their way into a record, so their values tell their depth.
        each = (_values(data, stored) for data in self._seen.values())
        ends = [end(values) for values in each if values.size for end in (np.min, np.max)]
        if min(ends, default=0) < 0 or max(ends, default=0) > 65535:
            return "float32"
        return "uint8" if max(ends, default=0) <= 255 else "uint16"

    def _require_channels_last(self, shape: tuple[int, ...], stored: str) -> None:
        """A picture is smoother both ways when it is read as it was written."""
        height, width, channels = shape
        if self.role != "image" or channels != 3 or min(height, width) < 8 or self.told.wrapping:
            return
        fitting = [
            _values(data, stored) for row, data in self._seen.items() if row not in self.defects
        ]
        values = np.array(fitting[:4], np.float32)
        last = values.reshape(-1, height, width, 3)
        first = np.moveaxis(values.reshape(-1, 3, height, width), 1, 3)
        steps = [[np.abs(np.diff(way, axis=n)).sum() for n in (1, 2)] for way in (first, last)]
        if np.less(steps[0], np.multiply(steps[1], 0.8)).all():
            raise DataError(
                self.name(self._rows[0]),
                f"its pixels seem to be stored a channel at a time. If so, give "
                f"shape=(3, {height}, {width}), and otherwise shape={shape}.",
            )

    def _shape_advice(self) -> str:
        row = self._rows[0]
        dtype = self.told.dtype if self._kind == BYTES else None
        count = self.forms[row].size or self.lengths[row] // np.dtype(dtype or "uint8").itemsize
        unit = "bytes in no known format" if self._kind == BYTES and not dtype else "values"
        start = f"its {self.role} has {count:,} {unit}, and the record doesn't state its size."
        if self.role == "mask":
            return f"{start} Give it its shape in parse=."
        ways = [f"shape={shape}" for shape in _shapes_of(count)]
        for size in (8, 4) if self._kind == BYTES and not dtype else ():
            data = b"".join(each for each in self._seen.values() if not len(each) % size)
            if data.strip(b"\0") and (found := binary.wide_type(data, size)):
                ways = [f'shape={each} with dtype="{found}"' for each in _shapes_of(count // size)]
                break
        if not ways and self._kind == BYTES and not dtype and not count % 2:
            ways = [f'shape={each} with dtype="uint16"' for each in _shapes_of(count // 2)]
        if not ways or len(set(self.lengths[self._rows].tolist())) > 1:
            return (
                f"{start} If these are raw pixels, give from_tfrecord their height, width and "
                "channels as shape=, or reshape each in parse=."
            )
        is_colour = any("=(3, " in way for way in ways)
        return (
            f"{start} If these are raw pixels, give from_tfrecord their shape. These fit: "
            + "; ".join(ways)
            + ". A shape that starts with 3 is for channels that are stored first" * is_colour
            + "."
        )


def _shapes_of(count: int) -> list[tuple[int, ...]]:
    """Pictures of the usual proportions that have so many values."""
    found: list[tuple[int, ...]] = []
    for (tall, wide), channels in itertools.product(_PROPORTIONS, (3, 1)):
        unit = math.isqrt(count // (channels * tall * wide))
        if unit and unit * unit * channels * tall * wide == count:
            size = unit * tall, unit * wide
            found += [(*size, channels), *[(3, *size)] * (channels == 3)]
    return found


def _may_be_rgba(data: bytes, found: str) -> bool:
    """Four bytes that end in an alpha of 0 or 255 are a small integer too, but rarely a level."""
    whole = np.frombuffer(data, "<i4")
    return found == "int32" and bool((whole < 0).all() or np.abs(whole).max() > 65535)


def _values(data: bytes, stored: str) -> np.ndarray:
    if stored == INTEGERS:
        return np.array(tf.train.Int64List.FromString(data).value)
    return np.frombuffer(data, stored, len(data) // np.dtype(stored).itemsize)


def _is_file(data: bytes) -> bool:
    if listing.SIGNATURE.match(data):
        return True
    try:  # Pillow knows further formats, and those of the user's plugins
        Image.open(io.BytesIO(data)).load()
    except Exception:  # which each plugin chooses for itself
        return False
    return True
