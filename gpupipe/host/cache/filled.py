"""Decoding every sample once, and reading from the result from then on."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes, machine, storage
from gpupipe.device import placement
from gpupipe.errors import gist, warn
from gpupipe.host.cache import disk
from gpupipe.host.cache.filling import Filling
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.stages.bad_samples import SkippedSamples
from gpupipe.plan.cache import Arrays, Cache, bytes_held
from gpupipe.plan.plan import Plan
from gpupipe.plan.settings import Speed

_SHARE_OF_FREE = 0.8


def with_filled_cache(plan: Plan, skipped: SkippedSamples, speed: Speed) -> HostDatasets:
    """Reads the cache that the recipe asks for. One on a disk is filled only if it isn't yet."""
    cache = _filled(Filling(plan, skipped, speed), speed)
    host = HostDatasets(replace(plan, cache=cache), skipped)
    if plan.recipe.cache != "device":
        return host
    if host.needs_pixels:
        warn(
            "cache(\"device\") stays in memory, because the device can't cut a crop with decode's "
            "antialias or interpolation. Leave those out to keep it on the device."
        )
        return host
    try:
        moved = move_to_device(host, cache.schema.pictures, speed)
    except tf.errors.OpError as error:  # a copy with no room is an internal error
        warn(f'cache("device") stays in memory, because its upload failed: {gist(error)}.')
        return host
    return HostDatasets(replace(plan, cache=moved), skipped)


def move_to_device(host: HostDatasets, pictures: Collection[str], speed: Speed) -> Cache:
    """The host half's cache with these pictures uploaded. The small entries stay in memory."""
    cache, pads = host.plan.cache, host.plan.recipe.remainder == "pad"
    assert cache is not None
    return cache.moved_to(placement.find_device(speed.device), host.schema, pictures, pads)


def _filled(filling: Filling, speed: Speed) -> Cache:
    where = filling.plan.recipe.cache
    assert where is not None
    if where == "auto":  # `balance` needs all of a stream, and a disk will do where memory won't
        with contextlib.suppress(MemoryError):
            return filling.finished(_in_memory(filling, where, speed))
        where = str(storage.cache_folder("decoded"))
    if where in ("memory", "device"):
        return filling.finished(_in_memory(filling, where, speed))
    return filling.finished(*disk.open_or_fill(where, filling))


def _in_memory(filling: Filling, where: str, speed: Speed) -> Arrays:
    rooms = {"memory": speed.ram_budget or int(machine.free_memory() * _SHARE_OF_FREE)}
    if where == "device":
        rooms["memory"] //= 2  # the upload goes through a second copy
        device = placement.find_device(speed.device)
        if not placement.is_cpu(device):
            free = lanes.memory_limit(device) - placement.memory_of(device)[0]
            rooms[f"memory on {device}"] = int(free * _SHARE_OF_FREE)

    def require_room(needed: int, count: int, qualifier: str = "") -> None:
        for kind, room in rooms.items():
            if needed > room:
                raise MemoryError(
                    f'cache("{where}") needs {qualifier}{machine.format_bytes(needed)} for '
                    f"{count:,} samples, but only {machine.format_bytes(room)} of {kind} may be "
                    'used. Use cache("auto"), which keeps what fits, or quality=90, or a folder.'
                )

    size = filling.plan.size
    if size is not None and filling.sample_bytes:
        require_room(size * filling.sample_bytes, size)
    arrays = {
        name: np.empty([size or 0, *spec.shape], spec.dtype.as_numpy_dtype)
        for name, spec in filling.specs.items()
    }
    held = done = 0
    for chunk in filling.chunks():
        held, count = held + bytes_held(chunk), done + len(chunk["index"])
        require_room(held, count, "at least ")
        for name, array in arrays.items():
            if count > len(array):  # in place, where joining the chunks would hold all twice
                array.resize((count, *array.shape[1:]), refcheck=False)
            array[done:count] = chunk[name]
        done = count
    return {name: array[:done] for name, array in arrays.items()}
