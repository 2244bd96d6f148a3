"""What every source gives the host half.

A source has two parts. Its *table* (labels, `fields`, `objects`) is in memory, and known without
reading a pixel. Its *payload* is read on demand: `image`, maybe `mask`, maybe other large arrays.
A payload entry is either an encoded file (a scalar string) or an array.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge
from gpupipe.sources import listing
from gpupipe.sources.class_lists import ClassLists
from gpupipe.sources.reading import Reader, Sample

LabelMode = Literal["int", "one_hot", "multi_hot", "float"]
Peek = Callable[[str, int], bytes]  # an entry's file, or at least so many bytes of it. -1 for all.
# A stored column with one of these names is renamed, or a patient's weight would become the
# sample's weight in the loss.
BATCH_ENTRIES = ("image", "index", "label", "mask", "boxes", "box_labels", "keypoints", "weight")


@dataclass(frozen=True, eq=False)
class Labels:
    """A source's labels under one mode."""

    mode: LabelMode
    classes: tuple[str, ...] | None
    # int64 [N] for "int" and "one_hot", lists for "multi_hot", float32 [N] or [N, K] for "float".
    # None where labels arrive with a stream, as its samples' `label`.
    values: np.ndarray | ClassLists | None

    def spec(self, stored: tf.TensorShape) -> tf.TensorSpec:
        """What `encode` gives for one sample. `stored` is the shape of a stream's label."""
        if self.mode == "one_hot" or isinstance(self.values, ClassLists):
            return tf.TensorSpec([len(self.classes or ())])
        shape = stored if self.values is None else self.values.shape[1:]
        return tf.TensorSpec(shape, tf.int64 if self.mode == "int" else tf.float32)

    def encode(self, samples: Sample) -> tf.Tensor:
        """The labels of one sample or of a batch, as the model gets them."""
        if isinstance(self.values, ClassLists):
            return self.values.gather(samples["index"])
        if self.values is None:
            stored = samples["label"]
        else:
            stored = tf.gather(bridge.constant(self.values), samples["index"])
        if self.mode == "one_hot":
            return tf.one_hot(tf.cast(stored, tf.int64), len(self.classes or ()))
        return tf.cast(stored, tf.int64 if self.mode == "int" else tf.float32)


@dataclass(frozen=True, eq=False)
class MaskMaker(abc.ABC):
    """Gives a sample's mask when the sample is read."""

    dtype: type
    instances: bool  # whether it holds 1 + the row of each pixel's box, and not 1 + the class

    @abc.abstractmethod
    def make(self, index: int, height: int, width: int, stored: np.ndarray) -> np.ndarray:
        """From the size that the labels refer to, and any mask file. Raises `ValueError`."""

    @abc.abstractmethod
    def digest(self) -> str:
        """Changes with any mask."""


@dataclass(frozen=True, eq=False)
class Objects:
    """Every sample's boxes and keypoints, end to end, as they were annotated."""

    offsets: np.ndarray  # int64 [N + 1]: sample i owns rows offsets[i] to offsets[i + 1]
    boxes: np.ndarray  # float32 [total, 4]: x0, y0, x1, y1
    labels: np.ndarray  # int64 [total]
    classes: tuple[str, ...] | None
    keypoints: np.ndarray | None = None  # float32 [total, K, 3]: x, y, visible
    # Left and right, which a mirror swaps. None if the data doesn't tell whether it has any.
    keypoint_pairs: tuple[tuple[int, int], ...] | None = ()
    relative: bool = False  # coordinates are fractions of the width and height, not pixels
    upright: np.ndarray | None = None  # bool [N]: made by a tool that shows images EXIF-turned
    sizes: np.ndarray | None = None  # float32 [N, 2]: the stated height and width, or 0 for none
    masks: MaskMaker | None = None
    as_written: Objects | None = None  # before the reader corrected any, as old states know them

    @property
    def owners(self) -> np.ndarray:
        """Each box's sample."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    @functools.cached_property
    def reach(self) -> np.ndarray:
        """float32 [N, 2]: how far down and across each sample's boxes go."""
        reach = np.zeros((len(self.offsets) - 1, 2), np.float32)
        np.maximum.at(reach, self.owners, self.boxes[:, :1:-1])
        return reach


@dataclass(frozen=True, eq=False, kw_only=True)
class Source(abc.ABC):
    """The table, the names of the samples, and a way to read their payloads."""

    # False for the user's own dataset, whose labels and fields are part of its payload.
    has_table: ClassVar[bool] = True
    # Whether samples are known by their place in a shared file, so that rewriting it would pair
    # images with other samples' labels.
    shares_files: ClassVar[bool] = False

    kind: str  # "folder", "csv", "tfrecord", ...
    location: str  # the absolute path or pattern; for data in memory, its shapes and types
    size: int | None  # None only for a stream that can't tell
    payload: Mapping[str, tf.TensorSpec]  # one sample's
    # Further columns, each [N]: numbers, or text as an object array of str.
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)
    objects: Objects | None = None
    # Samples already known to be unusable, with the reason. Their payload reads as b"".
    defects: Mapping[int, str] = field(default_factory=dict)
    # Only for a source with no table: what `Pipeline.filter` was given, and whether it ever ends.
    filters: tuple[Callable[[Sample], Any], ...] = ()
    endless: bool = False

    @property
    def is_anonymous(self) -> bool:
        """Whether `location` has only shapes and types, which other data may share."""
        return self.kind in ("arrays", "dataset", "sequence")

    @property
    def has_masks(self) -> bool:
        return "mask" in self.payload or bool(self.objects and self.objects.masks)

    @abc.abstractmethod
    def reader(self, in_sequence: bool) -> Reader:
        """A reader that seeks, if there is one. `in_sequence` prefers one that streams."""

    @abc.abstractmethod
    def labels(self, mode: LabelMode | None) -> Labels | None:
        """The labels, or None if there are none. With no `mode`, raises where it is ambiguous."""

    @abc.abstractmethod
    def counted_from(self, first: int) -> Source:
        """The same source, in which the stored label `first` is class 0."""

    @abc.abstractmethod
    def name(self, index: int) -> str:
        """How an error names a sample: its file, with the record, member or row."""

    def file(self, entry: str, index: int) -> str | None:
        """The path of a sample's "image" or "mask", if that is a file of its own."""
        return None

    def why_empty(self, index: int) -> str | None:
        """Why a sample was read as no bytes, if the source knows."""
        return self.defects.get(index)

    def path_column(self, rows: np.ndarray) -> np.ndarray:
        """What users know these samples by: each one's file, or else its name."""
        paths = (self.file("image", index) or self.name(index) for index in map(int, rows))
        return np.fromiter(paths, object, len(rows))

    def peek(self, most: int | None, jpegs: bool = True) -> Iterator[tuple[int, Peek]]:
        """Up to `most` samples from all over the source, for a look at their encoded files.

        It starts no TensorFlow, and gives nothing where a look might use samples up. Without
        `jpegs`, it may pass over the files that are named as such.
        """
        return iter(())

    def portable_names(self, rows: np.ndarray) -> list[str]:
        """Names that stay when the data is moved or grows. Splits hash them, so keep them."""
        return [self.name(index) for index in rows.tolist()]

    def origins(self, rows: np.ndarray) -> list[Hashable]:
        """Equal for rows that are one stored image, by whatever name, in this source or another."""
        return [*listing.real_paths(self.path_column(rows).tolist())]

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Changes with the list of samples or their labels, but not when the data is moved.

        Saved states and caches hold it, so what goes into it can never change.
        """

    def details(self) -> str:
        """A digest of what `fingerprint` overlooks and can be had without reading image files."""
        return ""

    @abc.abstractmethod
    def content_stamp(self) -> str | None:
        """Changes whenever any payload does. May be slow. None if that can't be known."""

    def require_unchanged(self, indices: np.ndarray) -> None:  # noqa: B027
        """Raise `DataError` if the table may no longer describe what was read for these samples.

        Only a source with `shares_files` has anything to check.
        """
