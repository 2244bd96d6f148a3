"""Moving `cache("auto")` to the device, once it is complete and the model's needs are known."""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from gpupipe.base import lanes, machine
from gpupipe.device import placement
from gpupipe.host.cache.filled import move_to_device
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.ending import entries_for
from gpupipe.host.memory import bytes_of
from gpupipe.plan.cache import Cache
from gpupipe.plan.settings import Speed

_SHARE_OF_SPARE = 0.5  # of what the device has free at its fullest moment
# What ran beside a plain loop may have been a forward pass, and training may need this many times
# as much.
_GROWTH = 4
_SLACK = 8 << 20  # bytes, for blocks of batches and the allocator's rounding


@dataclass(frozen=True)
class Wants:
    """What a consumer would read from a cache on a device."""

    device: str | None  # None if it would read nothing there
    names: Collection[str] | None = None  # the entries that it ends up with, if not all
    # Whether the model has taken a training step. With None, the device's memory must show it.
    has_trained: Callable[[], bool] | None = None


class Watch:
    """Tells from a GPU's memory whether a model ran during a pass over one loader."""

    def __init__(self, device: str, augmented: Mapping[str, tf.TensorSpec], speed: Speed) -> None:
        """Made right after the stage's trial run, whose peak shows what one batch takes."""
        self._device = device
        now, peak = placement.memory_of(device)
        self._own = peak - now + (speed.device_prefetch + 2) * bytes_of(augmented) + _SLACK
        self._at_start = 0  # bytes in use
        self._with_model: int | None = None  # the same, after a pass that a model ran beside

    def begin(self) -> None:
        self._at_start = placement.memory_of(self._device)[0]

    def end(self) -> None:
        now, peak = placement.memory_of(self._device)
        if peak > self._at_start + self._own:
            self._with_model = now

    def has_seen_the_model(self) -> bool:
        """False again if another model has come since."""
        if placement.is_cpu(self._device):
            return True
        now = placement.memory_of(self._device)[0]
        return self._with_model is not None and now <= self._with_model + self._own


class Promotion:
    """The device's one copy of a `cache("auto")`, for all the loaders that share that cache."""

    _moved: weakref.WeakSet[Promotion] = weakref.WeakSet()  # noqa: RUF012

    def __init__(self, device: str) -> None:
        self.device, self.size, self._has_failed = device, 0, False  # its size is in bytes
        self._cache: Cache | None = None
        self._hosts: weakref.WeakKeyDictionary[HostDatasets, HostDatasets]
        self._hosts = weakref.WeakKeyDictionary()
        self._readers: set[weakref.WeakMethod[Callable[[], None]]] = set()

    @staticmethod
    def is_possible(host: HostDatasets, device: str) -> bool:
        plan = host.plan
        is_asked = plan.recipe.cache == "auto" and plan.filling is not None
        return (
            is_asked and device != placement.HOST and plan.reads_by_index and not host.needs_pixels
        )

    def host_for(
        self,
        host: HostDatasets,
        speed: Speed,
        wants: Wants,
        watch: Watch,
        stop_reading: Callable[[], None],
    ) -> HostDatasets:
        """`host`, or the same batches with `ROW` in place of their pixels."""
        plan, kept = host.plan, host.plan.filling
        if kept is None or not kept.is_complete or wants.device != self.device:
            return host
        read = host.batch_spec
        read = read if wants.names is None else entries_for(wants.names, host.augmentation, read)
        pictures = {name for name in kept.schema.pictures if name in read}
        size = kept.count * bytes_of({name: host.schema[name].spec for name in pictures})
        if self._cache is None and self._has_room(size, kept.used, speed, wants, watch):
            self._move(host, pictures, size, speed)
        if self._cache is None or not pictures <= {*self._cache.schema.pictures}:
            return host
        if host not in self._hosts:
            moved = replace(plan, cache=self._cache)
            self._hosts[host] = HostDatasets(moved, host.skipped)
        self._readers.add(weakref.WeakMethod(stop_reading))
        return self._hosts[host]

    @classmethod
    def give_all_back(cls) -> None:
        """Before a new model's first step, whose needs are unknown. They may move again later."""
        if moved := list(cls._moved):
            for each in moved:
                each.give_back()
            gc.collect()  # the traced functions that read them refer to themselves

    def give_back(self) -> None:
        for reader in self._readers:
            if stop_reading := reader():
                stop_reading()
        self._cache, self._hosts, self._readers = None, weakref.WeakKeyDictionary(), set()
        self._moved.discard(self)

    def _has_room(self, size: int, held: int, speed: Speed, wants: Wants, watch: Watch) -> bool:
        """For `size` bytes on the device, of a cache that holds `held` in memory."""
        if self._has_failed or not (wants.has_trained or watch.has_seen_the_model)():
            return False
        # On its way up, the data passes through two more copies on the host.
        if 2 * size > min(machine.free_memory() / 2, (speed.ram_budget or math.inf) - held):
            return False
        if placement.is_cpu(self.device):
            return True
        needed = placement.memory_of(self.device)[1] * (1 if wants.has_trained else _GROWTH)
        # The peak may be from before the others moved, when no step has run since.
        needed += sum(each.size for each in self._moved if each.device == self.device)
        return size <= _SHARE_OF_SPARE * (lanes.memory_limit(self.device) - needed)

    def _move(self, host: HostDatasets, pictures: Collection[str], size: int, speed: Speed) -> None:
        try:
            self._cache = lanes.eagerly(lambda: move_to_device(host, pictures, speed))
            self.size = size
            self._moved.add(self)
        except (MemoryError, tf.errors.OpError):  # a copy with no room is an internal error
            self._has_failed = True
