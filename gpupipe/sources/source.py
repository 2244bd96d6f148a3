"""What every source gives the host half.

A source has two parts. Its *table* (labels, `fields`, `objects`) is in memory, and known without
reading a pixel. Its *payload* is read on demand: `image`, maybe `mask`, maybe other large arrays.
A payload entry is either an encoded file (a scalar string) or an array.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import tensorflow as tf

LabelMode = Literal["int", "one_hot", "multi_hot", "float"]
Sample = dict[str, tf.Tensor]
# A stored column of such a name is renamed: a patient's weight must not weigh on the loss.
BATCH_ENTRIES = ("image", "index", "label", "mask", "boxes", "box_labels", "keypoints", "weight")


@dataclass(frozen=True, eq=False)
class Labels:
    """A source's labels under one mode."""

    mode: LabelMode
    classes: tuple[str, ...] | None
    # int64 [N] for "int" and "one_hot", uint8 [N, classes] for "multi_hot", float32 [N] or [N, K]
    # for "float". None where labels arrive with a stream, as its samples' `label`.
    values: np.ndarray | None

    def encode(self, stored: tf.Tensor) -> tf.Tensor:
        """Rows of `values` (or a stream's labels) as the model gets them."""
        if self.mode == "one_hot":
            return tf.one_hot(tf.cast(stored, tf.int64), len(self.classes or ()))
        return tf.cast(stored, tf.int64 if self.mode == "int" else tf.float32)


@dataclass(frozen=True, eq=False)
class Objects:
    """Every sample's boxes and keypoints, end to end, in the frame of the stored pixels."""

    offsets: np.ndarray  # int64 [N + 1]: sample i owns rows offsets[i] to offsets[i + 1]
    boxes: np.ndarray  # float32 [total, 4]: x0, y0, x1, y1
    labels: np.ndarray  # int64 [total]
    classes: tuple[str, ...] | None
    keypoints: np.ndarray | None = None  # float32 [total, K, 3]: x, y, visible
    keypoint_pairs: tuple[tuple[int, int], ...] = ()  # left and right, which a mirror swaps
    relative: bool = False  # coordinates are fractions of the width and height, not pixels


@dataclass(frozen=True, eq=False, kw_only=True)
class Source(abc.ABC):
    """The table, and the names of the samples. A subclass says how the payload is read."""

    kind: str  # "folder", "csv", "tfrecord", ...
    location: str  # the absolute path or pattern; for data in memory, its shapes and types
    size: int | None  # None only for a stream that can't tell
    payload: Mapping[str, tf.TensorSpec]  # one sample's
    # Further columns, each [N]: numbers, or text as an object array of str.
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)
    objects: Objects | None = None
    # Samples already known to be unusable, with the reason. Their payload reads as b"".
    defects: Mapping[int, str] = field(default_factory=dict)

    @abc.abstractmethod
    def labels(self, mode: LabelMode | None) -> Labels | None:
        """The labels, or None if there are none. With no `mode`, raises where it is ambiguous."""

    @abc.abstractmethod
    def name(self, index: int) -> str:
        """How an error names a sample: its file, with the record, member or row."""

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Changes with the list of samples or their labels, but not when the data is moved."""

    @abc.abstractmethod
    def content_stamp(self) -> str | None:
        """Changes whenever any payload does. May be slow. None if that can't be known."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FileSource(Source):
    """One file for each payload entry of each sample, which the graph reads itself."""

    # For each payload entry, a tf.string [N] of paths as bytes. Made once, then captured.
    @abc.abstractmethod
    def paths(self) -> Mapping[str, tf.Tensor]: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class ShardedSource(Source):
    """Samples packed in order into shard files, which can always be read in sequence."""

    shard_sizes: tuple[int, ...]
    # Why `stream` can't run in another process, such as a tf.data service worker; else None.
    needs_python: str | None = None

    @abc.abstractmethod
    def stream(self, shard: tf.Tensor) -> tf.data.Dataset:
        """Exactly `shard_sizes[shard]` payloads, in order. Called while tracing."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DatasetSource(Source):
    """The user's own dataset. It has no table: `payload` lists labels and fields too."""

    endless: bool

    @abc.abstractmethod
    def dataset(self) -> tf.data.Dataset:
        """Dicts that match `payload`."""


class RandomAccess(abc.ABC):
    """A mixin for sources whose payloads Python can fetch by index: arrays, indexed shards."""

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """The payloads, stacked; encoded files as an object array of bytes. Thread-safe."""
