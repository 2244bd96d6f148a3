"""Decoding every sample once, and reading from the result from then on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes, machine, storage
from gpupipe.base.buffers import Allocate, aligned, take_rows
from gpupipe.device import placement
from gpupipe.device.engines import gist
from gpupipe.device.store import DeviceStore
from gpupipe.errors import warn
from gpupipe.host.cache import disk
from gpupipe.host.cache.filling import Filling
from gpupipe.host.stages.bad_samples import SkippedSamples
from gpupipe.host.stages.batch import padding_values
from gpupipe.plan.caches import Arrays, FilledCache, bytes_held
from gpupipe.plan.plan import Plan
from gpupipe.plan.settings import Speed
from gpupipe.sources.reading import RowReader

_SHARE_OF_FREE = 0.8


def fill_cache(plan: Plan, skipped: SkippedSamples, speed: Speed) -> FilledCache:
    """The cache that the recipe asks for. One on a disk is filled only if it isn't yet."""
    where, filling = plan.recipe.cache, Filling(plan, skipped, speed)
    assert where is not None
    if where == "auto":  # `balance` needs all of a stream, and a disk will do where memory won't
        with contextlib.suppress(MemoryError):
            return _holding(_in_memory(filling, where, speed))
        where = str(storage.cache_folder("decoded"))
    if where not in ("memory", "device"):
        return _holding(*disk.open_or_fill(where, filling))
    arrays = _in_memory(filling, where, speed)
    if where == "device":
        try:
            return on_device(plan, dict(arrays), speed)
        except tf.errors.OpError as error:  # a copy with no room is an internal error
            warn(f'cache("device") stays in memory, because its upload failed: {gist(error)}.')
    return _holding(arrays)


def on_device(plan: Plan, arrays: Arrays, speed: Speed) -> FilledCache:
    """Upload the images and masks. The small entries stay on the host."""
    framed: Arrays = {name: arrays.pop(name) for name in plan.pictures if name in arrays}
    if plan.recipe.remainder == "pad":
        for name, array in framed.items():
            padding = np.full_like(array[:1], padding_values(plan).get(name, 0))
            framed[name] = np.concatenate([array, padding])
    return replace(_holding(arrays), store=DeviceStore(framed, placement.find_device(speed.device)))


def _holding(arrays: Arrays, verify: Callable[[np.ndarray], None] | None = None) -> FilledCache:
    """`verify` checks rows that lie on a disk."""
    indices = np.array(arrays.pop("index"))

    def take(wanted: np.ndarray, empty: Allocate = aligned) -> Arrays:
        rows = np.searchsorted(indices, wanted)
        if verify is not None:
            verify(rows)
        return {name: take_rows(array, rows, empty) for name, array in arrays.items()}

    specs = {
        name: tf.TensorSpec(array.shape[1:], tf.string if array.dtype == object else array.dtype)
        for name, array in arrays.items()
    }
    reader = RowReader(specs, take, take_into=take)
    return FilledCache(indices, reader, 0 if verify else bytes_held(arrays))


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

    if (
        filling.plan.size is None
        or filling.plan.recipe.cache_quality
        or filling.plan.defers_patches
    ):
        chunks, held, count = [], 0, 0
        for chunk in filling.chunks():
            chunks.append(chunk)
            held, count = held + bytes_held(chunk), count + len(chunk["index"])
            require_room(held, count, "at least ")
        return {name: np.concatenate([c.pop(name) for c in chunks]) for name in filling.specs}
    require_room(filling.plan.size * filling.sample_bytes, filling.plan.size)
    arrays = {
        name: np.empty([filling.plan.size, *spec.shape], spec.dtype.as_numpy_dtype)
        for name, spec in filling.specs.items()
    }
    done = 0
    for chunk in filling.chunks():
        for name, values in chunk.items():
            arrays[name][done : done + len(values)] = values
        done += len(chunk["index"])
    return {name: array[:done] for name, array in arrays.items()}
