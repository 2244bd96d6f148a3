"""The shuffle buffer's trade: what each size costs, and how well it mixes this data."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from gpupipe.base import machine
from gpupipe.plan import shuffle_quality
from gpupipe.plan.plan import Plan
from gpupipe.tuning.stages import ReadLog


@dataclass(frozen=True)
class Buffer:
    size: int
    memory_bytes: int
    mixing: float | None  # None where the labels are unknown
    fits: bool
    stall_seconds: float = 0.0
    stall_is_measured: bool = False  # or else worked out from the rate of a shorter read

    @property
    def mixes_well(self) -> bool:
        return self.mixing is not None and self.mixing >= shuffle_quality.WELL_MIXED


@dataclass(frozen=True)
class BufferStudy:
    buffers: tuple[Buffer, ...]
    chosen: Buffer
    exact_is_possible: bool
    exact_is_used: bool
    verdict: str

    def with_stalls(self, reads: ReadLog) -> BufferStudy:
        def timed(buffer: Buffer) -> Buffer:
            seconds, measured = reads.seconds_for(buffer.size), buffer.size <= reads.count
            return replace(buffer, stall_seconds=seconds, stall_is_measured=measured)

        return replace(self, buffers=tuple(map(timed, self.buffers)), chosen=timed(self.chosen))


def arriving_classes(plan: Plan, reads: ReadLog) -> np.ndarray | None:
    """None for a stream whose end wasn't reached."""
    if plan.rows is not None:
        return shuffle_quality.arrivals(plan)
    restarts = np.flatnonzero(np.diff(np.concatenate(reads.indices)) <= 0)
    if not len(restarts):
        return None
    count = int(restarts[0]) + 1
    return shuffle_quality.as_classes(
        np.concatenate(reads.labels)[:count] if reads.labels else None, count
    )


def study_buffers(
    plan: Plan,
    classes: np.ndarray | None,
    *,
    sample_bytes: int,
    room: int,
    seeks: bool,
    given: int | None,
    default: int,
) -> BufferStudy:
    """Choose the smallest that mixes well within `room` bytes, unless one was `given`."""
    most = max(room // sample_bytes, 1)
    count = len(classes) if classes is not None else plan.epoch.share or default

    def judged(size: int) -> Buffer:
        mixed = (
            None
            if classes is None
            else shuffle_quality.quality(classes, size, plan.recipe.batch_size)
        )
        return Buffer(size, min(size, count) * sample_bytes, mixed, min(size, count) <= most)

    sizes = {*_ladder(count, plan.recipe.batch_size), min(most, count), given or count}
    if classes is None:
        sizes.add(min(default, most, count))
    buffers = tuple(map(judged, sorted(sizes)))
    chosen = _choose(buffers, given, default if classes is None else math.inf)
    verdict = _verdict(plan, buffers, chosen, seeks, given is not None)
    return BufferStudy(buffers, chosen, seeks, plan.recipe.shuffle_kind == "exact", verdict)


def _ladder(count: int, batch_size: int) -> list[int]:
    least = max(shuffle_quality.least_buffer(count), batch_size)
    sizes = [count * 3 // 4, *(count >> halvings for halvings in range(1, 40))]
    return [count, *(size for size in sizes if size >= least)]


def _choose(buffers: tuple[Buffer, ...], given: int | None, at_most: float) -> Buffer:
    if given is not None:
        return next(buffer for buffer in buffers if buffer.size == given)
    fitting = [buffer for buffer in buffers if buffer.fits and buffer.size <= at_most]
    return next((buffer for buffer in fitting if buffer.mixes_well), fitting[-1])


def _verdict(
    plan: Plan, buffers: tuple[Buffer, ...], chosen: Buffer, seeks: bool, given: bool
) -> str:
    if plan.recipe.shuffle_kind == "exact":
        return "The shuffle is exact: it mixes fully, with no buffer to fill or hold."
    if chosen.mixing is None:
        return (
            "The stream's end wasn't reached, so its mixing is unknown, and the buffer stays at "
            f"{chosen.size:,}. A longer budget would measure it."
        )
    mixes = f"mixes {chosen.mixing:.0%} as well as a permutation"
    exact = "shuffle() with no size is exact, and needs no buffer."
    if chosen.mixes_well:
        which = "The given buffer" if given else "The smallest buffer that mixes well"
        return f"{which}, {chosen.size:,}, {mixes}. {exact * seeks}".strip()
    enough = next(buffer for buffer in buffers if buffer.mixes_well)
    which = "The given buffer" if given else "No buffer that fits mixes well. The largest"
    remedy = exact if seeks else _remedy_for_streams(plan)
    return (
        f"{which}, {chosen.size:,}, {mixes}; it would take {enough.size:,} samples and "
        f"{machine.format_bytes(enough.memory_bytes)}. {remedy}"
    )


def _remedy_for_streams(plan: Plan) -> str:
    if not plan.source.has_table:
        return "Shuffle the dataset's own list of files, or cache() it, which shuffles exactly."
    return (
        "Write the shards in random order; or store them uncompressed, or cache() them under a "
        "path, either of which lets shuffle() be exact."
    )
