"""Decoded samples, a row for each, wherever they lie: in memory, on a disk or on the device."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from gpupipe.base import machine
from gpupipe.base.buffers import Allocate, aligned, take_rows
from gpupipe.base.schema import Schema
from gpupipe.device.store import DeviceStore
from gpupipe.sources.reading import RowReader

Arrays = dict[str, np.ndarray]

_LOOK_EVERY = 32 << 20  # bytes kept between two looks at the free memory
_MOST_OF_A_STREAM = 1 << 21  # samples
_LEAVE_FREE = 1 / 8  # of the machine's memory


class Cache:
    """A new one keeps the first samples that it is offered, until its room is used up.

    It never evicts. Under a shuffle every sample is as likely to come next as any other, so
    replacing one would cost a copy and gain nothing.
    """

    # All in this process, so that each leaves the others the room that they have yet to fill.
    alive: weakref.WeakSet[Cache] = weakref.WeakSet()  # noqa: RUF012

    def __init__(self, size: int | None, by_profile: bool = False) -> None:
        self.size, self.by_profile = size, by_profile  # how many samples there are to keep
        self.schema = Schema()  # of a row. The stage that fills it says so.
        self.room = self.used = self.count = 0  # bytes of memory, and rows
        self.replaces_source = False  # whether it is read with no way back to the files
        self.skipped: Mapping[int, str] = {}  # the samples that it lacks for good, and why
        self.store: DeviceStore | None = None  # has the entries whose storage is "device"
        self._arrays: Arrays = {}
        self._slots = np.zeros(0, np.int64)  # for each index its row, or -1
        self._verify: Callable[[np.ndarray], None] | None = None
        self._lock = threading.Lock()
        self._next_look = 0
        self._stamp: tuple[Callable[[], str | None], str | None] | None = None
        self._is_outdated = False
        self.alive.add(self)

    @classmethod
    def filled(
        cls,
        schema: Schema,
        arrays: Arrays,
        skipped: Mapping[int, str],
        verify: Callable[[np.ndarray], None] | None = None,
    ) -> Cache:
        """All that there is to keep. `arrays` has `index`, and `verify` checks rows on a disk."""
        indices = np.array(arrays["index"])
        cache = cls(len(indices))
        cache._arrays = {name: arrays[name] for name in schema.specs}
        cache.schema, cache.skipped, cache._verify = schema, skipped, verify
        cache.used, cache.replaces_source = 0 if verify else bytes_held(cache._arrays), True
        cache._publish(indices)
        return cache

    def watch(self, stamp: Callable[[], str | None]) -> None:
        """Go out of use for good once `stamp` changes, as it does when a file is rewritten."""
        self._stamp = stamp, stamp()

    def is_outdated(self) -> bool:
        if self._stamp is not None and not self._is_outdated:
            look, first = self._stamp
            self._is_outdated = first is None or look() != first
        return self._is_outdated

    def moved_to(self, device: str, delivered: Schema, names: Collection[str], pads: bool) -> Cache:
        """The same rows with these pictures on the device, shaped as they are `delivered`.

        Other pictures are left out. With `pads`, a row of padding follows the last.
        """
        rows = {name: array[: self.count] for name, array in self._arrays.items()}
        pictures = {k: rows[k].reshape(self.count, *delivered[k].shape) for k in names}
        for name, array in pictures.items() if pads else ():
            pictures[name] = np.concatenate([array, np.full_like(array[:1], delivered[name].pad)])
        schema = self.schema.without(*self.schema.pictures)
        schema = schema.adding({k: replace(delivered[k], storage="device") for k in names})
        indices = self.rows[np.argsort(self._slots[self.rows])]
        moved = Cache.filled(schema, rows | {"index": indices}, self.skipped)
        moved.store = DeviceStore(pictures, device)
        return moved

    @property
    def sample_bytes(self) -> int:
        """An estimate, where samples are compressed or differ in size."""
        return max(self.schema.sample_bytes, 1)

    @property
    def capacity(self) -> int:
        """About how many samples it will hold in the end, if it fills as it runs."""
        return min(self.room // self.sample_bytes, self.size or _MOST_OF_A_STREAM)

    @property
    def is_on_disk(self) -> bool:
        return self._verify is not None

    @property
    def is_complete(self) -> bool:
        return self.count == self.size

    @property
    def rows(self) -> np.ndarray:
        """The indices that it holds, sorted."""
        return np.flatnonzero(self._slots >= 0)

    @property
    def slots(self) -> np.ndarray:
        """Each index's row. A skipped sample borrows the first, until it is dropped."""
        lacking = max(max(self.skipped, default=0) + 1 - len(self._slots), 0)
        return np.pad(self._slots.clip(0), (0, lacking))

    def reader(self, with_skipped: bool) -> RowReader:
        """`with_skipped` is for an order that visits those too, which then come as bad samples."""
        take = functools.partial(self._take, self.slots, self.schema.specs)
        defects = self.skipped if with_skipped else {}
        return RowReader(self.schema.specs, take, defects=defects, take_into=take)

    def holds(self, indices: np.ndarray) -> np.ndarray:
        slots = self._slots
        held = indices < len(slots)
        held[held] = slots[indices[held]] >= 0
        return held

    def take(self, indices: np.ndarray, names: Iterable[str], empty: Allocate = aligned) -> Arrays:
        return self._take(self._slots, names, indices, empty)

    def _take(
        self,
        slots: np.ndarray,
        names: Iterable[str],
        indices: np.ndarray,
        empty: Allocate = aligned,
    ) -> Arrays:
        rows = slots[indices]
        if self._verify is not None:
            self._verify(rows)
        return {name: take_rows(self._arrays[name], rows, empty) for name in names}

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
