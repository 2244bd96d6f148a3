"""What holds decoded samples: a cache that `build` filled, or one that fills as it runs."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base import machine
from gpupipe.base.buffers import Allocate, aligned, take_rows
from gpupipe.device.store import DeviceStore
from gpupipe.sources.reading import RowReader

Arrays = dict[str, np.ndarray]

_LOOK_EVERY = 32 << 20  # bytes kept between two looks at the free memory
_MOST_OF_A_STREAM = 1 << 21  # samples
_LEAVE_FREE = 1 / 8  # of the machine's memory


@dataclass(frozen=True, eq=False)
class FilledCache:
    """Decoded samples, which are read in place of the source's."""

    rows: np.ndarray  # the indices that it holds, sorted
    reader: RowReader
    memory_bytes: int  # 0 on a disk
    store: DeviceStore | None = None  # has the pixels, if they are on the device


class KeptSamples:
    """Keeps the first decoded samples that it is offered, until its room is used up.

    It never evicts. Under a shuffle every sample is as likely to come next as any other, so
    replacing one would cost a copy and gain nothing.
    """

    # All in this process, so that each leaves the others the room that they have yet to fill.
    alive: weakref.WeakSet[KeptSamples] = weakref.WeakSet()  # noqa: RUF012

    def __init__(self, size: int | None, by_profile: bool = False) -> None:
        self.size, self.by_profile = size, by_profile  # how many samples there are to keep
        self.specs: Mapping[str, tf.TensorSpec] = {}  # one sample's, known once it is traced
        self.sample_bytes = 1  # an estimate, where samples are compressed
        self.room = self.used = self.count = 0
        self._arrays: Arrays = {}
        self._slots = np.zeros(0, np.int64)  # for each index its row in the arrays, or -1
        self._lock = threading.Lock()
        self._next_look = 0
        self.alive.add(self)

    @property
    def capacity(self) -> int:
        """About how many samples it will hold in the end."""
        return min(self.room // self.sample_bytes, self.size or _MOST_OF_A_STREAM)

    @property
    def is_complete(self) -> bool:
        return self.count == self.size

    def holds(self, indices: np.ndarray) -> np.ndarray:
        slots = self._slots
        held = indices < len(slots)
        held[held] = slots[indices[held]] >= 0
        return held

    def take(
        self, indices: np.ndarray, names: Iterable[str] | None = None, empty: Allocate = aligned
    ) -> Arrays:
        rows = self._slots[indices]
        return {k: take_rows(self._arrays[k], rows, empty) for k in names or self.specs}

    def add(
        self, indices: np.ndarray, samples: Mapping[str, np.ndarray], usable: np.ndarray
    ) -> None:
        if not len(indices):
            return
        with self._lock:
            places = np.flatnonzero(usable & ~self.holds(indices))
            places = places[np.unique(indices[places], return_index=True)[1]]
            sizes = np.cumsum(_row_bytes(samples, len(indices))[places])
            if not len(places) or sizes[0] > self.room - self.used or not self._is_ready(samples):
                return
            free_rows = len(next(iter(self._arrays.values()))) - self.count
            places = places[sizes <= self.room - self.used][:free_rows]
            for row, place in enumerate(places.tolist(), self.count):
                for name, array in self._arrays.items():
                    array[row] = samples[name][place]
            if len(places):
                self._publish(indices[places])
                self.used += int(sizes[len(places) - 1])
            if len(places) == free_rows and not self.is_complete:
                self.room = self.used

    def _publish(self, indices: np.ndarray) -> None:
        """Last of all, since other threads look at the slots without the lock."""
        if (missing := int(indices.max()) + 1 - len(self._slots)) > 0:
            self._slots = np.append(self._slots, np.full(max(missing, len(self._slots)), -1))
        self._slots[indices] = np.arange(self.count, self.count + len(indices))
        self.count += len(indices)

    def _is_ready(self, samples: Mapping[str, np.ndarray]) -> bool:
        """Whether there is memory for more. The model or another process may have taken it."""
        if self.used >= self._next_look:
            self._next_look = self.used + _LOOK_EVERY
            if machine.free_memory() < _LEAVE_FREE * machine.total_memory():
                self.room = self.used
        # Compressed samples may turn out smaller than the estimate. An unused row costs nothing,
        # unless it is for text, which is why a stream of unknown size gets a limit.
        rows = min(self.size or _MOST_OF_A_STREAM, 4 * self.capacity)
        while rows and not self._arrays:
            try:
                self._arrays = {
                    k: np.empty((rows, *v.shape[1:]), v.dtype) for k, v in samples.items()
                }
            except MemoryError:  # such as under `ulimit -v`
                rows //= 4
        return bool(self._arrays) and self.room > self.used


def _row_bytes(samples: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    sizes = np.zeros(count, np.int64)
    for values in samples.values():
        rows = values.reshape(count, -1)
        sizes += [sum(map(len, row)) for row in rows] if rows.dtype == object else rows[0].nbytes
    return sizes


def bytes_held(samples: Mapping[str, np.ndarray]) -> int:
    return sum(sum(map(len, v.flat)) if v.dtype == object else v.nbytes for v in samples.values())
