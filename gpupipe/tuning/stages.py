"""Each stage timed apart from the others."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import psutil
import tensorflow as tf

from gpupipe.base import arguments
from gpupipe.base.bridge import without
from gpupipe.base.tracing import traced
from gpupipe.device import placement
from gpupipe.device.arrival import sent_from_host
from gpupipe.device.parcel import Layout
from gpupipe.host.built import Built
from gpupipe.plan.settings import Speed
from gpupipe.transforms.base import Batch
from gpupipe.tuning.consumers import consumed
from gpupipe.tuning.measure import steady_rate
from gpupipe.tuning.probes import BYTES, stage_hosts
from gpupipe.tuning.rig import Rig
from gpupipe.tuning.running import running

# The settings that change each stage's speed when it runs alone.
SETTINGS_OF = {
    "read": ("read_threads", "num_parallel_calls"),
    "decode": ("num_parallel_calls",),
    "map": ("num_parallel_calls",),
    "transfer": ("device",),
    "augment": ("engine", "device"),
    "model": (),
}


@dataclass(frozen=True)
class StageRates:
    device: str
    images_per_second: float  # of the whole
    stages: dict[str, float]  # images a second of each stage alone, in the order that they run

    @property
    def bottleneck(self) -> str:
        return slowest(self.stages)

    def as_json(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "images_per_second": self.images_per_second,
            "stages": dict(self.stages),
            "bottleneck": self.bottleneck,
        }


def slowest(stages: Mapping[str, float]) -> str:
    return min(stages, key=stages.__getitem__)


def measure_stages(built: Built, seconds: float) -> StageRates:
    """Time the whole and each stage that it has, for about `seconds` in all, start-up aside."""
    rig, speed = Rig(built), built.speed
    timer = StageTimer(rig)
    share = arguments.number("seconds", seconds, 1e-3) / (len(timer.names) + 2)
    stages = {name: timer.rate(name, speed, share) for name in timer.names}
    stages = timer.once_cached(stages, speed, share) if rig.keeps(speed) else stages
    return StageRates(device_name(speed), rig.rate(speed, 2 * share), stages)


def device_name(speed: Speed) -> str:
    return placement.find_device(speed.device).removeprefix("/device:")


@dataclass
class ReadLog:
    """One run of the read stage, batch by batch."""

    arrived: list[float] = field(default_factory=list)
    sizes: list[np.ndarray] = field(default_factory=list)  # each sample's bytes
    indices: list[np.ndarray] = field(default_factory=list)
    labels: list[np.ndarray] = field(default_factory=list)  # those that come with a stream
    rate: float = 0.0
    disk_bytes: int | None = None  # what really came from a disk, where the system tells

    def recorded(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self.arrived.append(time.perf_counter())
            self.sizes.append(batch[BYTES].numpy())
            self.indices.append(batch["index"].numpy())
            if "label" in batch:
                self.labels.append(batch["label"].numpy())
            yield batch

    @property
    def count(self) -> int:
        return sum(map(len, self.sizes))

    @property
    def sample_bytes(self) -> float:
        return float(np.concatenate(self.sizes).mean())

    def seconds_for(self, count: int) -> float:
        """How long the first `count` samples took; beyond the run's end, at its steady rate."""
        counts = np.cumsum([0, *map(len, self.sizes)])
        # The first batch's own time can't be told from the iterator's start-up.
        times = [0, *(np.array(self.arrived) - self.arrived[0] + counts[1] / self.rate)]
        return float(np.interp(count, counts, times) + max(count - counts[-1], 0) / self.rate)


class StageTimer:
    """Making one traces the stages' graphs."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._hosts = stage_hosts(rig.plan)
        self.reads = ReadLog()  # the latest
        for host in self._hosts.values():
            host.trace(rig.built.speed)
        copies = placement.find_device(None) != placement.HOST
        self.names = [*self._hosts, *["transfer"] * copies, "augment", *["model"] * bool(rig.step)]

    def rate(self, stage: str, speed: Speed, seconds: float) -> float:
        """Samples a second through `stage`, which never waits for another."""
        if stage not in self._hosts:
            return self._device_rate(stage, speed, seconds)
        # Nothing may run ahead and hide the stage's cost, or hold samples back in a buffer.
        speed = replace(speed, prefetch=1, device_prefetch=1, shuffle_buffer=1)
        if stage != "read":
            with running(
                self._hosts[stage], replace(speed, read_threads=None), self._rig.limits
            ) as batches:
                return steady_rate(batches, seconds)
        log, before = ReadLog(), _disk_bytes()
        with running(self._hosts[stage], speed, self._rig.limits) as batches:
            log.rate = steady_rate(log.recorded(batches), seconds)
        if before is not None:
            log.disk_bytes = (_disk_bytes() or 0) - before
        self.reads = log
        return log.rate

    def once_cached(
        self, stages: Mapping[str, float], speed: Speed, seconds: float
    ) -> dict[str, float]:
        """The rates from the second epoch on, when a cache stands in for reading and decoding."""
        rig = self._rig
        with running(rig.host(speed), rig.timed(speed), rig.limits) as batches:
            rate = steady_rate(batches, seconds)
        decodes = rig.kept_share < 1 or rig.plan.recipe.cache_quality
        others = without(dict(stages), "read", "decode")
        if not rig.plan.recipe.maps[rig.plan.recipe.cached_maps :]:
            others.pop("map", None)
        elif rate > others["map"] / 2:  # the user's function is most of what was just timed
            return others
        return {"decode" if decodes else "read": rate, **others}

    def _device_rate(self, stage: str, speed: Speed, seconds: float) -> float:
        rig = self._rig
        rig.route(speed)  # which compiles
        batch, views = rig.host_batch, rig.plan.augmentation.views
        device, gpu = placement.find_device(speed.device), placement.find_device(None)
        if stage == "model":
            batches = consumed(itertools.repeat(rig.augmented(speed, batch)), rig.step)
        elif stage == "augment":
            augmenter = rig.augmenter(speed)
            batches = map(augmenter, itertools.repeat(placement.copy_to(device, batch)))
        elif device == placement.HOST:  # what crosses is the augmented batch
            batches = _sent_again_and_again(rig.augmenter(speed)(batch), gpu)
        else:
            batches, views = _sent_again_and_again(batch, device), 1
        return steady_rate(rig.limits.watched(batches), seconds) / views


def _sent_again_and_again(batch: Batch, device: str) -> Iterator[Batch]:
    numbers = {name: value for name, value in batch.items() if value.dtype != tf.string}
    layout = Layout.of(numbers, crosses=True)
    send = traced(lambda entries: sent_from_host(layout, entries, device))
    while True:
        send(numbers)
        yield batch


def _disk_bytes() -> int | None:
    try:
        return psutil.Process().io_counters().read_bytes
    except (AttributeError, NotImplementedError, OSError, psutil.Error):
        return None
