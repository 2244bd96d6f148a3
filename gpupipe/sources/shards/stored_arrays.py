"""Pictures that records hold as arrays and not as files: from their bytes to pixels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge
from gpupipe.sources.reading import not_finite
from gpupipe.sources.shards.record_values import INTEGERS

ZLIB, FLOAT_PNG = "zlib", "float png"  # TFDS's ways to wrap an array's bytes


def is_channels_first(shape: tuple[int, ...]) -> bool:
    """CIFAR's own files, for one, store them first."""
    return shape[0] in (1, 3) and min(shape[1:]) > 4


@dataclass(frozen=True, eq=False)
class StoredArrays:
    role: str  # "image" or "mask"
    stored: str  # a type's name, or INTEGERS
    dtype: str  # what it is read as
    shapes: np.ndarray  # int32 [N, 3] as stored, or one row where all are alike. 0 is unknown.
    axes: tuple[int, ...]  # what brings the channels last
    wrapping: str | None = None

    @property
    def spec(self) -> tf.TensorSpec:
        height, width, channels = self.shapes.max(0)[list(self.axes)].tolist()
        sides = [height or None, width or None] if len(self.shapes) == 1 else [None, None]
        return tf.TensorSpec(
            sides + [channels] * (self.role == "image" or channels > 1), self.dtype
        )

    @property
    def is_plain(self) -> bool:
        """Whether all have one shape and need no check, so that NumPy reads many at once."""
        return len(self.shapes) == 1 and not (self.wrapping or self._may_not_fit)

    @property
    def _may_not_fit(self) -> bool:
        is_narrowed = self.stored == INTEGERS or not np.can_cast(self.stored, self.dtype)
        return is_narrowed and (self.stored == INTEGERS or self.dtype != "float32")

    @property
    def _bytes(self) -> int:
        return math.prod(self.shapes[0].tolist()) * np.dtype(self.stored).itemsize

    def arrays(self, payloads: np.ndarray) -> np.ndarray:
        """Of plain ones. A bad record has no bytes, and gives zeros."""
        data = b"".join(each or bytes(self._bytes) for each in payloads)
        stored = np.frombuffer(data, self.stored).reshape(-1, *self.shapes[0])
        pixels = stored.transpose(0, *(axis + 1 for axis in self.axes))
        return pixels.reshape(-1, *self.spec.shape).astype(self.dtype, copy=False)

    def tensor(self, data: tf.Tensor, index: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        """One sample's pixels, and what is wrong with them."""
        is_fixed, spec = len(self.shapes) == 1, self.spec
        shape = self.shapes[0] if is_fixed else tf.gather(bridge.constant(self.shapes), index)
        values = self._values(data)
        if self.wrapping != FLOAT_PNG:
            values = tf.transpose(tf.reshape(values, shape), self.axes)
        if spec.shape.rank == 2:
            values = tf.squeeze(values, 2)
        elif len(np.unique(self.shapes[:, self.axes[2]])) > 1:  # grey ones among colour
            values = tf.broadcast_to(values, [*tf.unstack(tf.shape(values)[:2], 2), spec.shape[2]])
        pixels = tf.ensure_shape(tf.cast(values, self.dtype), spec.shape)
        if pixels.dtype.is_floating:
            is_sound, why = tf.math.is_finite(pixels), not_finite(self.role)
        elif self._may_not_fit:
            is_sound, why = tf.equal(tf.cast(pixels, values.dtype), values), self._misfit()
        else:
            return pixels, tf.constant("")
        return pixels, tf.where(tf.reduce_all(is_sound), "", why)

    def _values(self, data: tf.Tensor) -> tf.Tensor:
        if self.stored == INTEGERS:
            return tf.io.decode_proto(data, "tensorflow.Int64List", ["value"], [tf.int64])[1][0]
        if self.wrapping == FLOAT_PNG:
            return tf.bitcast(tf.io.decode_png(data, 4), tf.float32)[..., None]
        if self.wrapping == ZLIB:
            data = tf.io.decode_compressed(data, "ZLIB")
        # The op lacks two of the types.
        dtype = {"bool": "uint8", "uint32": "int32"}.get(self.stored, self.stored)
        values = tf.io.decode_raw(data, dtype, fixed_length=self._bytes if self.is_plain else None)
        return tf.bitcast(values, tf.uint32) if self.stored == "uint32" else values

    def _misfit(self) -> str:
        if self.role == "mask":
            return "its mask holds values that are no class numbers; round them in parse="
        return (
            f"its pixels go beyond {self.dtype}, which the other records' fit; convert them all "
            "to one type in parse="
        )
