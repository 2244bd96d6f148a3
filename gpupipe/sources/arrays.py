"""NumPy arrays and memory maps, which are read a batch at a time and never copied whole."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import storage
from gpupipe.base.buffers import Allocate, aligned, take_rows
from gpupipe.base.schema import looks_channels_first
from gpupipe.sources import listing
from gpupipe.sources.labels import LabelColumn, categories_of, digest_column
from gpupipe.sources.reading import RowReader, floats_of
from gpupipe.sources.source import LabelMode, Labels, Source

_RESERVED = ("image", "label", "index")
_CHUNK_BYTES = 1 << 24
_MOST_HASHED_BYTES = 1 << 30  # of each array, for a saved state: about a second


@dataclass(frozen=True, eq=False, kw_only=True)
class ArraySource(Source):
    """Samples that are rows of the user's own arrays."""

    arrays: Mapping[str, np.ndarray]
    column: LabelColumn | None

    def labels(self, mode: LabelMode | None) -> Labels | None:
        return self.column.resolve(mode) if self.column else None

    def counted_from(self, first: int) -> Source:
        return replace(self, column=self.column and self.column.counted_from(first))

    def name(self, index: int) -> str:
        return f"images[{index}]"

    def origins(self, rows: np.ndarray) -> list[Hashable]:
        """Their addresses, which overlapping slices of one array share."""
        images = self.arrays["image"]
        step = images.strides[0] or 1  # a broadcast array has one row for all
        return (images.ctypes.data + rows * step).tolist()

    def reader(self, in_sequence: bool) -> RowReader:
        why = "the samples of from_arrays live in this process"
        return RowReader(self.payload, self.take, floats_of(self.payload), why, take_into=self.take)

    def take(self, indices: np.ndarray, empty: Allocate = aligned) -> dict[str, np.ndarray]:
        types = {entry: spec.dtype.as_numpy_dtype for entry, spec in self.payload.items()}
        return {
            entry: take_rows(array, indices, empty).astype(types[entry], copy=False)
            for entry, array in self.arrays.items()
        }

    def fingerprint(self) -> str:
        # A few rows tell apart sets of one shape without reading a memory map through.
        probes = np.arange(8) * (len(self.arrays["image"]) - 1) // 7
        parts = [entry + digest_column(rows) for entry, rows in sorted(self.take(probes).items())]
        parts += [name + digest_column(values) for name, values in sorted(self.fields.items())]
        return storage.digest(self.location, self.column.digest() if self.column else "", *parts)

    def details(self) -> str:
        arrays = (array for _, array in sorted(self.arrays.items()))
        rows = (array[:: max(-(-array.nbytes // _MOST_HASHED_BYTES), 1)] for array in arrays)
        return storage.digest(*map(_pieces, rows))

    def content_stamp(self) -> str | None:
        stamps = [_stamp(array) for _, array in sorted(self.arrays.items())]
        return None if None in stamps else storage.digest(self.location, *map(str, stamps))


def array_source(images: Any, labels: Any = None, **fields: Any) -> ArraySource:
    """Rows of `images`. Fields of one value a sample join the table; larger ones are payload."""
    arrays = {"image": _as_array(images, "images")}
    _check_images(arrays["image"])
    size = len(arrays["image"])
    table = {}
    for name, value in fields.items():
        if name in _RESERVED:
            raise ValueError(f"A batch has its own {name!r}: give that field another name.")
        array = _as_array(value, name, size)
        if array.ndim == 1:
            table[name] = as_field(array)
        elif array.dtype.kind in "biuf":
            arrays[name] = array
        else:
            raise TypeError(f"{name} must be numbers, or one text a sample; got {_summary(array)}.")
    _check_targets({**table, **arrays})
    return ArraySource(
        kind="arrays",
        location=", ".join(f"{entry} {_summary(array)}" for entry, array in sorted(arrays.items())),
        size=size,
        payload={
            entry: tf.TensorSpec(array.shape[1:], _payload_type(entry, array.dtype))
            for entry, array in arrays.items()
        },
        fields=table,
        arrays=arrays,
        column=None if labels is None else label_column(labels, size),
    )


def _summary(array: np.ndarray) -> str:
    return f"{array.dtype.name} {list(array.shape)}"


def _as_array(value: Any, name: str, size: int | None = None) -> np.ndarray:
    if isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f'{name} must be an array. Open a file with np.load(path, mmap_mode="r").')
    # NumPy would give every text the room of the longest.
    has_text = isinstance(value, list | tuple) and any(isinstance(v, str | bytes) for v in value)
    try:
        array = np.asarray(value, object if has_text else None)
    except ValueError as error:
        raise ValueError(
            f"The samples of {name} differ in shape. Resize or pad them to one shape; "
            "a padding box has box_labels of -1."
        ) from error
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array with a row a sample; got {type(value).__name__}.")
    if size is not None and len(array) != size:
        raise ValueError(f"{name} has {len(array):,} rows, but images has {size:,}.")
    return array


def as_field(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "O" and all(isinstance(v, int | float | np.number) for v in array):
        array = np.array(array.tolist())
    if array.dtype.kind in "biuf":
        return array.astype(array.dtype.newbyteorder("="))
    return np.array([os.fsdecode(v) if isinstance(v, bytes) else str(v) for v in array], object)


def _check_images(images: np.ndarray) -> None:
    if images.dtype.kind not in "biuf":
        raise TypeError(
            f"images must be numbers of one shape; got {_summary(images)}. "
            "For paths, use from_files."
        )
    if images.ndim < 2 or images.size == 0:
        raise ValueError(
            "images must be [samples, height, width, channels], [samples, height, width] or "
            f"[samples, features], and not empty; got {_summary(images)}."
        )
    is_known = images.dtype.kind == "f" or images.dtype.name in ("uint8", "uint16", "int16")
    # Signed measurements wait for the `value_range` that `build` asks for.
    if images.ndim > 2 and not is_known and images[:: len(images) // 8 + 1].min() >= 0:
        raise TypeError(
            f"images is {images.dtype.name}, whose white level is unknown. Convert it with "
            '.astype("uint8") for 0 to 255, "uint16" for 0 to 65535, or "float32" for 0 to 1.'
        )
    if looks_channels_first(images.shape[1:]):
        raise ValueError(
            f"images is {_summary(images)}, which looks channels-first. "
            "Pass images.transpose(0, 2, 3, 1), which copies nothing."
        )


def _check_targets(arrays: Mapping[str, np.ndarray]) -> None:
    images = arrays["image"]
    mask, boxes, box_labels, keypoints = map(
        arrays.get, ("mask", "boxes", "box_labels", "keypoints")
    )
    if mask is not None:
        if mask.ndim not in (3, 4) or mask.shape[:3] != images.shape[:3]:
            raise ValueError(
                f"mask must have the images' height and width: got {_summary(mask)} "
                f"for images of {_summary(images)}."
            )
        if mask.dtype.kind == "f":
            raise TypeError('mask must hold whole class numbers: convert it with .astype("uint8").')
    if boxes is not None and (boxes.ndim != 3 or boxes.shape[2] != 4):
        raise ValueError(
            f"boxes must be [samples, boxes, 4]: x0, y0, x1, y1; got {_summary(boxes)}."
        )
    if box_labels is not None and (
        boxes is None or box_labels.shape != boxes.shape[:2] or box_labels.dtype.kind not in "iu"
    ):
        raise ValueError(
            "box_labels must be integers of shape [samples, boxes], beside boxes=; "
            f"got {_summary(box_labels)}."
        )
    if keypoints is not None and (keypoints.ndim not in (3, 4) or keypoints.shape[-1] != 3):
        raise ValueError(
            "keypoints must be [samples, points, 3] or [samples, boxes, points, 3]: x, y, visible; "
            f"got {_summary(keypoints)}."
        )


def _payload_type(entry: str, stored: np.dtype) -> np.dtype:
    if entry in ("boxes", "keypoints") or (stored.kind == "f" and stored.itemsize > 4):
        return np.dtype(np.float32)
    if entry == "box_labels":
        return np.dtype(np.int64)
    if stored.kind == "b" and entry in ("image", "mask"):
        return np.dtype(np.uint8)
    return np.dtype(stored.name)  # in this machine's byte order


def label_column(labels: Any, size: int, classes: tuple[str, ...] | None = None) -> LabelColumn:
    nested = isinstance(labels, list | tuple) and all(
        isinstance(r, list | tuple | set) for r in labels
    )
    if nested and len(labels) == size:
        return LabelColumn.of_rows(labels, "labels", classes)
    classes = classes or categories_of(labels)
    values = _as_array(labels, "labels", size).copy()
    if values.dtype.kind != "f" and values.shape[1:] == (1,):
        values = values[:, 0]  # as Keras's own datasets have them
    numbered = values.ndim == 1 and values.dtype.kind in "biu"
    return LabelColumn.of_values(values, "labels", classes, default="int" if numbered else None)


def _stamp(array: np.ndarray) -> str | None:
    """A memory map is known by its file and its place there, and other arrays by their bytes."""
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if isinstance(owner.base, mmap.mmap):
        # Copy-on-write changes never reach the file.
        if not getattr(owner, "filename", None) or owner.mode == "c":
            return None
        owner.flush()
        if _maps_its_name(owner):
            file = listing.stamp_text(os.fspath(owner.filename))
            start = owner.offset + array.ctypes.data - owner.ctypes.data
            return f"{owner.filename} {file} {start} {array.strides}"
    total = hashlib.sha256()
    for piece in _pieces(array):
        total.update(piece)
    return total.hexdigest()


def _maps_its_name(array: np.memmap) -> bool:
    """False if another file has taken the name since it was opened, or only Linux could tell."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as regions:
        for span, _, _, _, inode, *_ in map(bytes.split, regions):
            start, stop = (int(edge, 16) for edge in span.split(b"-"))
            if start <= array.ctypes.data < stop:
                return int(inode) == os.stat(array.filename or "").st_ino
    return False


def _pieces(array: np.ndarray) -> Iterator[bytes]:
    step = max(1, _CHUNK_BYTES // max(1, array[0].nbytes))
    return (array[start : start + step].tobytes() for start in range(0, len(array), step))
