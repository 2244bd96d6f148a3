"""How much host memory a loader holds with every buffer full, and keeping that within budget."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from gpupipe.base import machine
from gpupipe.device import placement
from gpupipe.host import threads
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.stages.base import chunk_for
from gpupipe.plan import probe
from gpupipe.plan.cache import Cache
from gpupipe.plan.epoch import ECHO_WINDOW
from gpupipe.plan.plan import Plan
from gpupipe.plan.settings import AUTOTUNE, Speed
from gpupipe.sources.reading import RowReader

_SAMPLE_BOOKKEEPING = 1000  # bytes: a sample's keys, and its tensors' own records
_DECODER_BYTES = 7_000_000  # each iterator's own copy of the decoding graph
_THREAD_BYTES = 150_000
_USUAL_PREFETCH = 2  # batches
# Each thread's heap holds on to the large blocks that it has freed. Measured with glibc on 2 cores,
# that came to between 60 and 200 MB for batches of 5 to 43 MB.
_REUSED_AT_ONCE, _MOST_KEPT_BY_MALLOC = 128 << 10, 250_000_000
# The most that caches may take of the memory. Those that only a profile asked for stay small
# together, since the program ran well without them.
_SHARE_FOR_AUTO, _SHARE_FOR_PROFILES = 0.75, 0.25


@dataclass(frozen=True)
class Footprint:
    host: HostDatasets
    payload: float  # bytes of one sample as it is read
    host_batch: int
    augmented_batch: int

    @classmethod
    def estimated(cls, host: HostDatasets) -> Footprint:
        plan, schema, image = host.plan, host.schema, host.schema["image"]
        image = image.resized(schema.window, ()) if schema.window else image
        floats = 4 * tf.TensorShape(image.shape).num_elements() * plan.augmentation.views
        payload = probe.sample_bytes(plan) if plan.decodes else host.sample_bytes("read")[1]
        return cls(host, payload, bytes_of(host.batch_spec), floats * plan.recipe.batch_size)

    @property
    def plan(self) -> Plan:
        return self.host.plan

    @property
    def buffered_sample(self) -> int:
        return round(self.payload) + _SAMPLE_BOOKKEEPING

    @property
    def all_decoded(self) -> int:
        return self.host_batch * (self.plan.size or 0) // self.plan.recipe.batch_size

    def parts(self, speed: Speed) -> dict[str, int]:
        host, plan, recipe = self.host, self.plan, self.plan.recipe
        calls, pool = _threads(speed.num_parallel_calls), max(speed.read_threads or 0, 0)
        takes_batches = plan.filling or speed.cache or any(host.sample_bytes("samples"))
        batching = calls * self.host_batch * bool(takes_batches)
        # A thread that decodes or unpacks a whole image has two copies of it for a moment.
        working = 2 * calls * max(host.sample_bytes("patch")[0], host.sample_bytes("check")[0])
        if speed.num_parallel_calls == AUTOTUNE:
            calls += pool  # tf.data may use every thread of the pool
        prefetch = _USUAL_PREFETCH if speed.prefetch == AUTOTUNE else speed.prefetch
        decoding = max(calls, threads.decoding_calls(host.decoder_bytes, speed))
        in_flight = decoding * host.sample_bytes("decode")[1] + working
        in_flight += calls * len(recipe.maps) * host.sample_bytes("map")[1]
        reads = _threads(speed.read_threads or speed.num_parallel_calls)
        if isinstance(plan.reader, RowReader):
            is_cut_up = host.needs_pixels or plan.decodes
            reads *= chunk_for(self.buffered_sample) if is_cut_up else recipe.batch_size
        buffered = min(speed.shuffle_buffer or 0, plan.epoch.share or 2**62)
        on_host = placement.find_device(None) == placement.HOST
        return {
            "cache": plan.filled.used if plan.filled else self.all_decoded * bool(speed.cache),
            "reading": reads * self.buffered_sample + pool * _THREAD_BYTES,
            "shuffle_buffer": buffered * self.buffered_sample * (recipe.shuffle_kind == "buffer"),
            "decoding": in_flight,
            "decoder": _DECODER_BYTES * plan.decodes,
            "batching": batching,
            # One window is dealt, the next waits, and that is copied together from its batches.
            "echo": 3 * ECHO_WINDOW * recipe.batch_size * host.sample_bytes("echo")[0],
            "prefetch": (prefetch + 1) * self.host_batch,  # one more waits for room on the device
            "device_prefetch": (speed.device_prefetch + 1) * self.augmented_batch * on_host,
        }

    def buffers(self, speed: Speed) -> int:
        """All but the decoder's graph, and a profile's cache, which gets what is left."""
        parts = self.parts(speed)
        return sum(parts.values()) - parts["decoder"] - parts["cache"] * bool(speed.cache)

    def beside_cache(self, speed: Speed) -> int:
        """What a cache must leave of the budget: the buffers, and what malloc keeps once freed."""
        block = max(self.host_batch, self.host.decoder_bytes)
        is_large = block > _REUSED_AT_ONCE
        return self.buffers(speed) + is_large * min(32 * block, _MOST_KEPT_BY_MALLOC)

    def cost(self, speed: Speed) -> tuple[int, int]:
        """Bytes and threads."""
        count = _threads(speed.num_parallel_calls) + _threads(speed.read_threads or 0)
        return sum(self.parts(speed).values()), count


def require_room_for_a_batch(host: HostDatasets) -> None:
    """Before the trial run, which would get the process killed."""
    recipe, image = host.plan.recipe, host.schema["image"]
    floats = 4 * (tf.TensorShape(image.shape).num_elements() or 0) * host.plan.augmentation.views
    echoed = ECHO_WINDOW * host.sample_bytes("echo")[0]
    on_host = placement.find_device(None) == placement.HOST
    needed = recipe.batch_size * (host.schema.sample_bytes + echoed + floats * on_host)
    if needed > machine.total_memory():
        raise MemoryError(
            f"Batches of {recipe.batch_size:,} need {machine.format_bytes(needed)} at a time, but "
            f"there is {machine.format_bytes(machine.total_memory())} of memory. Use a smaller "
            "batch or size, or fewer views or echoes."
        )


def within_budget(
    footprint: Footprint, speed: Speed, origins: Mapping[str, str]
) -> tuple[Speed, dict[str, str]]:
    """Halve the settings that the user didn't give, until the buffers fit."""
    kept, budget, origins = footprint.plan.filling, speed.ram_budget, dict(origins)
    if budget and (window := footprint.parts(speed)["echo"]) > budget:
        raise MemoryError(
            f"echo() holds {machine.format_bytes(window)} of decoded batches, but ram_budget is "
            f"{machine.format_bytes(budget)}. Raise it, or use smaller batches."
        )
    if budget and speed.prefetch == AUTOTUNE and origins["prefetch"] != "given":
        # tf.data would let this one buffer grow to the whole budget.
        speed, origins["prefetch"] = replace(speed, prefetch=_USUAL_PREFETCH), "ram_budget"
    held = footprint.plan.filled.used if footprint.plan.filled else 0
    room = budget or held + machine.free_memory() // 2
    if kept is not None and budget:  # a byte does more in the cache than in a longer queue
        room = max(budget - (kept.size or budget) * kept.sample_bytes, budget // 8)
    may_shrink = ("default", "profile", "ram_budget") if budget else ("profile", "ram_budget")
    for name in ("prefetch", "device_prefetch", "read_threads", "num_parallel_calls"):
        least = 1 if "prefetch" in name else min(machine.cores(), 4)
        while footprint.buffers(speed) > room and origins[name] in may_shrink:
            if (count := _threads(getattr(speed, name) or 0)) <= least:
                break
            speed = replace(speed, **{name: max(count // 2, least)})  # type: ignore[arg-type]
            origins[name] = "ram_budget"
    return speed, origins


def room_to_keep(kept: Cache, buffers: int, ram_budget: int | None) -> int:
    """The bytes that a cache which fills as it runs may take."""
    others = [each for each in list(Cache.alive) if each is not kept]
    unfilled = sum(max(each.capacity * each.sample_bytes - each.used, 0) for each in others)
    free = machine.free_memory()
    room = min(ram_budget or math.inf, _SHARE_FOR_AUTO * free - unfilled) - buffers
    if kept.by_profile:
        taken = sum(each.capacity * each.sample_bytes for each in others if each.by_profile)
        room = min(room, _SHARE_FOR_PROFILES * machine.total_memory() - taken, free / 2 - unfilled)
    return max(int(room), 0)


def _threads(setting: int) -> int:
    return machine.cores() if setting == AUTOTUNE else setting


def bytes_of(batch: Mapping[str, tf.Tensor | tf.TensorSpec]) -> int:
    numbers = (value for value in batch.values() if value.dtype != tf.string)
    return sum(value.shape.num_elements() * value.dtype.size for value in numbers)
