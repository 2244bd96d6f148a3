"""Memory for batches of pixels, which NumPy fills and TensorFlow then takes over without a copy."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]  # as `np.empty`

_ALIGNMENT = 64  # bytes. TensorFlow copies an array that starts anywhere else.
_LARGE = 1024  # bytes of one sample's entry
_MOST_SPARE = 4  # unused blocks of one size that are kept
_keep = tf.autograph.experimental.do_not_convert


def is_large(shape: Any, dtype: Any) -> bool:
    """Whether a batch's entry is worth saving a copy of. The first axis counts the samples."""
    dtype = np.dtype(dtype.as_numpy_dtype if isinstance(dtype, tf.DType) else dtype)
    return not dtype.hasobject and math.prod(shape[1:]) * dtype.itemsize >= _LARGE


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def take_rows(array: np.ndarray, rows: np.ndarray, empty: Allocate = aligned) -> np.ndarray:
    """`array[rows]`, written straight into memory from `empty`."""
    if array.dtype == object:
        return array.take(rows, axis=0)
    taken = empty((len(rows), *array.shape[1:]), array.dtype)
    if array.flags.c_contiguous and array.flags.aligned:
        return array.take(rows, axis=0, out=taken, mode="clip")  # other modes go through a buffer
    taken[...] = array[rows]  # `take` would first copy the whole array
    return taken


def bytes_in(tensor: tf.Tensor) -> np.ndarray:
    """A host tensor's own memory, with a row for each of its rows. The tensor must outlive it."""
    return np.frombuffer(_memory_of(tensor), np.uint8).reshape(tensor.shape[0], -1)


def page_locked(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Each element copied to page-locked memory, from which a GPU reads while it computes."""

    def alone(one: tf.Tensor) -> tf.Tensor:
        return tf.reshape(one, []) if one.dtype == tf.variant else tf.squeeze(one, 0)

    with tf.device(lanes.HOST):
        # This op asks for such memory for its results, which `map` and `batch` don't.
        ones = lanes.map_and_batch(dataset, _keep(lambda element: element), 1)
        return ones.map(_keep(lambda element: tf.nest.map_structure(alone, element)))


class Buffers:
    """Lends blocks of memory for large entries, and takes each back once nothing refers to it."""

    def __init__(self, is_locked: bool) -> None:
        self.is_locked = is_locked
        self._spare: dict[int, list[Any]] = {}  # by size
        self._lent: set[int] = set()  # addresses

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        if not (shape[0] and is_large(shape, dtype)):
            return aligned(shape, dtype)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        block = self._block(size)
        memory = _memory_of(block)
        self._lent.add(address := ctypes.addressof(memory))
        weakref.finalize(memory, self._take_back, address, size, block).atexit = False
        return np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape)

    def holding(self, values: np.ndarray) -> np.ndarray:
        """`values`, copied into one of these blocks if they are large and lie elsewhere."""
        if values.ctypes.data in self._lent or not is_large(values.shape, values.dtype):
            return values
        moved = self.empty(values.shape, values.dtype)
        moved[...] = values
        return moved

    def _block(self, size: int) -> Any:
        with contextlib.suppress(IndexError):
            return self._spare.setdefault(size, []).pop()
        if not self.is_locked:
            return aligned((size,), np.uint8)
        with lanes.eager_mode(), tf.device(lanes.HOST):
            return next(iter(_locked_zeros(size)))

    def _take_back(self, address: int, size: int, block: Any) -> None:
        self._lent.remove(address)
        if len(self._spare[size]) < _MOST_SPARE:
            self._spare[size].append(block)


def _memory_of(block: Any) -> Any:
    values = np.asarray(memoryview(block))
    return (ctypes.c_uint8 * values.nbytes).from_address(values.ctypes.data)


@functools.lru_cache(8)
def _locked_zeros(size: int, pieces: int = 64) -> tf.data.Dataset:
    """One element of at least `size` bytes, in new page-locked memory for each pass."""
    zeros = tf.data.Dataset.from_tensors(np.zeros(-(-size // pieces), np.uint8)).repeat(pieces)
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    # Whoever asks runs on one of tf.data's threads, and all the shared ones may be asking.
    options.threading.private_threadpool_size = 1
    return lanes.map_and_batch(zeros, _keep(lambda piece: piece), pieces).with_options(options)
