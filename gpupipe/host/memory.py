"""How much host memory a loader holds with every buffer full, and keeping that within budget."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from gpupipe.base import machine
from gpupipe.device import placement
from gpupipe.host import threads
from gpupipe.host.stages.base import CHUNK
from gpupipe.plan import probe
from gpupipe.plan.caches import KeptSamples
from gpupipe.plan.plan import ECHO_WINDOW, Plan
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
    plan: Plan
    payload: float  # bytes of one sample as it is read
    host_batch: int
    augmented_batch: int

    @classmethod
    def estimated(cls, plan: Plan, spec: Mapping[str, tf.TensorSpec]) -> Footprint:
        image = spec["image"].shape if "image" in spec else tf.TensorShape([0])
        if plan.augmentation.window_size and image.rank == 4:
            image = tf.TensorShape([image[0], *plan.augmentation.window_size, image[3]])
        floats = (
            4
            * image.num_elements()
            * plan.augmentation.views
            // (image[1] if image.rank == 5 else 1)
        )
        return cls(plan, probe.sample_bytes(plan) if plan.decode else 0, bytes_of(spec), floats)

    @property
    def buffered_sample(self) -> int:
        each = self.payload or self.host_batch / self.plan.recipe.batch_size
        return round(each) + _SAMPLE_BOOKKEEPING

    @property
    def all_decoded(self) -> int:
        return self.host_batch * (self.plan.size or 0) // self.plan.recipe.batch_size

    def parts(self, speed: Speed) -> dict[str, int]:
        plan, recipe, calls = self.plan, self.plan.recipe, _threads(speed.num_parallel_calls)
        pool = max(speed.read_threads or 0, 0)
        takes_batches = plan.kept is not None or speed.cache is not None or bool(plan.late_maps)
        batching = calls * self.host_batch * takes_batches
        if speed.num_parallel_calls == AUTOTUNE:
            calls += pool  # tf.data may use every thread of the pool
        prefetch = _USUAL_PREFETCH if speed.prefetch == AUTOTUNE else speed.prefetch
        decoding = max(calls, threads.decoding_calls(plan, speed))
        in_flight = decoding * bool(plan.decode) + calls * len(recipe.maps)
        reads = _threads(speed.read_threads or speed.num_parallel_calls)
        if isinstance(plan.reader, RowReader):
            reads *= 1 if plan.defers_patches else CHUNK if plan.decode else recipe.batch_size
        buffered = min(speed.shuffle_buffer or 0, plan.share(plan.size or 2**62))
        on_host = placement.find_device(None) == placement.HOST
        uses = (
            recipe.echo if plan.defers_patches else 1
        )  # all of a sample's patches are cut at once
        return {
            "cache": plan.cache.memory_bytes
            if plan.cache
            else self.all_decoded * bool(speed.cache),
            "reading": reads * self.buffered_sample + pool * _THREAD_BYTES,
            "shuffle_buffer": buffered * self.buffered_sample * (recipe.shuffle_kind == "buffer"),
            "decoding": in_flight * uses * self.host_batch // recipe.batch_size,
            "decoder": _DECODER_BYTES * bool(plan.decode),
            "batching": batching,
            # One window is dealt, the next waits, and that is copied together from its batches.
            "echo": 3 * ECHO_WINDOW * self.host_batch * uses * (recipe.echo > 1),
            "prefetch": (prefetch + 1) * self.host_batch,  # one more waits for room on the device
            "device_prefetch": (speed.device_prefetch + 1) * self.augmented_batch * on_host,
        }

    def buffers(self, speed: Speed) -> int:
        """All but the decoder's graph, and a profile's cache, which gets what is left."""
        parts = self.parts(speed)
        return sum(parts.values()) - parts["decoder"] - parts["cache"] * bool(speed.cache)

    def beside_cache(self, speed: Speed) -> int:
        """What a cache must leave of the budget: the buffers, and what malloc keeps once freed."""
        is_large = self.host_batch > _REUSED_AT_ONCE
        return self.buffers(speed) + is_large * min(32 * self.host_batch, _MOST_KEPT_BY_MALLOC)

    def cost(self, speed: Speed) -> tuple[int, int]:
        """Bytes and threads."""
        count = _threads(speed.num_parallel_calls) + _threads(speed.read_threads or 0)
        return sum(self.parts(speed).values()), count


def within_budget(
    footprint: Footprint, speed: Speed, origins: Mapping[str, str]
) -> tuple[Speed, dict[str, str]]:
    """Halve the settings that the user didn't give, until the buffers fit."""
    kept, budget, origins = footprint.plan.kept, speed.ram_budget, dict(origins)
    if budget and (window := footprint.parts(speed)["echo"]) > budget:
        raise MemoryError(
            f"echo() holds {machine.format_bytes(window)} of decoded batches, but ram_budget is "
            f"{machine.format_bytes(budget)}. Raise it, or use smaller batches."
        )
    if budget and speed.prefetch == AUTOTUNE and origins["prefetch"] != "given":
        # tf.data would let this one buffer grow to the whole budget.
        speed, origins["prefetch"] = replace(speed, prefetch=_USUAL_PREFETCH), "ram_budget"
    held = footprint.plan.cache.memory_bytes if footprint.plan.cache else 0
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


def room_to_keep(kept: KeptSamples, buffers: int, ram_budget: int | None) -> int:
    """The bytes that a cache which fills as it runs may take."""
    others = [each for each in list(KeptSamples.alive) if each is not kept]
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
