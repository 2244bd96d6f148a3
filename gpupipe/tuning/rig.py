"""A built pipeline and its consumer, run with any speed settings."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gpupipe.device import placement
from gpupipe.device.augmenter import CheckedAugmenter
from gpupipe.host.built import Built, tried_augmenter
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.route import Route
from gpupipe.plan.cache import Cache
from gpupipe.plan.epoch import ECHO_WINDOW
from gpupipe.plan.plan import Plan
from gpupipe.plan.settings import Speed
from gpupipe.transforms.base import Batch
from gpupipe.tuning.consumers import Consume, consumed
from gpupipe.tuning.measure import rows_of, steady_rate
from gpupipe.tuning.running import Limits, running

# A buffer costs the same for each sample whatever its size, and a large one is slow to fill.
TIMED_BUFFER_BATCHES = 2
_FEWEST_KEPT_BATCHES, _FILLING_SECONDS = 8, 0.6  # for the part that a cache is tried on


class Rig:
    def __init__(self, built: Built, step: Consume | None = None, whole: int | None = None) -> None:
        """`whole` is the real number of samples, if `built` has only a part of them."""
        self._whole, self._first_rate = whole or built.plan.size, 0.0
        self.built, self.step, self.plan = built, step, built.plan
        self.limits = Limits()
        self._augmenters = {self._device_stage(built.speed): built.augmenter}
        self._routes: dict[tuple[str, str], Route] = {}

    def rate(self, speed: Speed, seconds: float) -> float:
        """Samples a second, from the source to the end of the consumer's step."""
        route = self.route(speed)
        with running(self.host(speed), self.timed(speed), self.limits, route) as batches:
            # An echo's batches come in bursts, so only whole windows show its rate.
            group = 1 if self.plan.recipe.echo == 1 else self.plan.recipe.echo * ECHO_WINDOW
            stream: Iterator[Any] = consumed(batches, self.step)
            if self.step is not None:  # a short last batch costs a whole step, by no fault of input
                full = range(self.plan.recipe.batch_size * self.plan.augmentation.views)
                stream = (full for _ in stream)
            rate = steady_rate(stream, seconds, group) / self.plan.augmentation.views
        self._first_rate = self._first_rate or rate
        return rate

    def keeps(self, speed: Speed) -> bool:
        return self.plan.filling is not None or speed.cache is not None

    def host(self, speed: Speed) -> HostDatasets:
        """With a cache that fills as it runs, the host half as it is after the first epoch."""
        return self._second_epoch if self.keeps(speed) else self.built.host

    def part(self) -> Plan:
        """The plan for as many samples as can be decoded in a moment."""
        plan, size = self.plan, self.plan.recipe.batch_size
        count = size * max(_FEWEST_KEPT_BATCHES, int(self._first_rate * _FILLING_SECONDS / size))
        if plan.rows is None or len(plan.rows) <= count:
            return plan
        return plan.changed(rows=plan.reader.spread(plan.rows, count), balance=False, shard=(0, 1))

    @property
    def kept_share(self) -> float:
        """How much of the data the pipeline's own `cache("auto")` has room for."""
        kept = self.plan.filling
        return 1 if kept is None else min(self._room / kept.sample_bytes / (self._whole or 1), 1)

    @functools.cached_property
    def _room(self) -> int:
        return self.plan.filling.room if self.plan.filling else 2**62

    @functools.cached_property
    def _second_epoch(self) -> HostDatasets:
        """A part of the data, of which the same share is kept as would be of the whole."""
        part, host, speed = self.part(), self.built.host, self.timed(self.built.speed)
        share = self.kept_share
        if part is not self.plan or part.filling is None:
            host = HostDatasets(replace(part, cache=Cache(part.size)))
            host.trace(speed)
        kept, batches = (
            host.plan.filling,
            _FEWEST_KEPT_BATCHES if part.rows is None else part.epoch.steps,
        )
        assert kept is not None
        kept.room = self._room if share == 1 else int(share * (part.size or 0) * kept.sample_bytes)
        with running(host, speed, self.limits) as first_epoch:
            for _ in itertools.islice(first_epoch, batches):
                pass
        return host

    def timed(self, speed: Speed) -> Speed:
        most = TIMED_BUFFER_BATCHES * self.plan.recipe.batch_size
        buffer = min(speed.shuffle_buffer, most) if speed.shuffle_buffer else None
        return replace(speed, shuffle_buffer=buffer)

    @functools.cached_property
    def host_batch(self) -> Batch:
        """A real batch, not yet augmented."""
        host = self.built.host if self.plan.filling is None else self._second_epoch
        with running(host, self.timed(self.built.speed), self.limits) as batches:
            return next(batch for batch in batches if rows_of(batch))

    def is_compiled(self, speed: Speed) -> bool:
        return self._device_stage(speed) in self._routes

    def augmenter(self, speed: Speed) -> CheckedAugmenter:
        key = self._device_stage(speed)
        if key not in self._augmenters:
            build = functools.partial(tried_augmenter, self.built.host, speed)
            self._augmenters[key] = self.limits.within(build)
        return self._augmenters[key]

    def route(self, speed: Speed) -> Route:
        """The way to the device for these settings, compiled for the full and the last batch."""
        key = self._device_stage(speed)
        if key not in self._routes:
            for _ in consumed((self.augmented(speed, b) for b in self._batch_shapes()), self.step):
                pass
            self._routes[key] = Route(self.augmenter(speed), key[1])
        return self._routes[key]

    def augmented(self, speed: Speed, batch: Batch) -> Batch:
        """One host batch as a loader would give it, though by plain copies."""
        device = placement.find_device(speed.device)
        augmented = self.augmenter(speed)(placement.copy_to(device, batch))
        return placement.copy_to(placement.end_for(device), augmented)

    def _batch_shapes(self) -> list[Batch]:
        plan, batch = self.plan, self.host_batch
        short = plan.epoch.share % plan.recipe.batch_size if plan.recipe.remainder == "keep" else 0
        if short in (0, rows_of(batch)):
            return [batch]
        with tf.device(placement.HOST):
            return [batch, {name: value[:short] for name, value in batch.items()}]

    @staticmethod
    def _device_stage(speed: Speed) -> tuple[str, str]:
        return speed.engine, placement.find_device(speed.device)
