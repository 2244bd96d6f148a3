"""Running a host half for a while, within limits on time and memory."""

from __future__ import annotations

import contextlib
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from dataclasses import dataclass
from typing import TypeVar

import psutil

from gpupipe.base import machine
from gpupipe.host.conveyor import deliveries
from gpupipe.host.datasets import FOREVER, HostDatasets
from gpupipe.host.feeder import Feeder
from gpupipe.host.route import Route
from gpupipe.plan.epoch import Position
from gpupipe.plan.settings import Speed
from gpupipe.sources.reading import Sample

T = TypeVar("T")

_GLANCE = 0.05  # seconds between looks at the limits
_TENSORFLOW_BYTES = 256 << 20  # graphs and thread stacks, which no setting controls

# Each run reads another epoch, so that it doesn't find the last run's files in the page cache.
_epochs = itertools.count(0, 1000)


class OutOfTime(Exception):
    """The deadline came before the measurement was done."""


@dataclass(frozen=True)
class Limits:
    deadline: float = math.inf  # on the clock of `time.perf_counter`
    memory: float = math.inf  # bytes by which one run may grow the process

    def left(self) -> float:
        return self.deadline - time.perf_counter()

    def within(self, work: Callable[[], T]) -> T:
        """Wait for work that can't be cut short, such as a compile, until the deadline at most."""
        if self.deadline == math.inf:
            return work()
        outcome: futures.Future[T] = futures.Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        # A pool's thread would keep the process from ending until the work has.
        threading.Thread(target=run, name="gpupipe-timed", daemon=True).start()
        if not futures.wait([outcome], max(self.left(), 0)).done:
            raise OutOfTime
        return outcome.result()

    def watched(self, batches: Iterable[T]) -> Iterator[T]:
        for batch in batches:
            yield batch
            if self.left() <= 0:
                raise OutOfTime


@contextlib.contextmanager
def running(
    host: HostDatasets, speed: Speed, limits: Limits, route: Route | None = None
) -> Iterator[Iterator[Sample]]:
    """Endless batches, augmented if there is a route. They raise `OutOfTime` or `MemoryError`."""
    if limits.left() <= 0:
        raise OutOfTime
    process = psutil.Process()
    ceiling = process.memory_info().rss + limits.memory + _TENSORFLOW_BYTES
    start = Position(next(_epochs))
    if route is None:
        plain = deliveries(host, start, FOREVER, speed)
        singles = (after if batch is None else [(batch, after)] for batch, after in plain)
        feeder = Feeder(singles, start, speed.device_prefetch)
    else:
        feeder = route.feed(host, start, FOREVER, speed)

    def batches() -> Iterator[Sample]:
        glance = 0.0
        while (left := limits.left()) > 0:
            if (now := time.perf_counter()) > glance:
                glance = now + _GLANCE
                if process.memory_info().rss > ceiling:
                    raise MemoryError(f"it took more than {machine.format_bytes(limits.memory)}")
            with contextlib.suppress(queue.Empty):
                if (batch := feeder.next(min(left, _GLANCE))) is not None:
                    yield batch
        raise OutOfTime

    try:
        yield batches()
    finally:
        feeder.close()
    _let_settle(feeder, limits)


def _let_settle(feeder: Feeder, limits: Limits) -> None:
    """Wait until a closed feeder uses no CPU. Its thread can sleep on for seconds after that."""
    for _ in range(50):
        used = time.process_time()
        feeder.thread.join(0.02)
        if not feeder.thread.is_alive() or time.process_time() - used < 0.004 or limits.left() < 0:
            return
