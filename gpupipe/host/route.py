"""From the host half to augmented batches, in one call into TensorFlow for each."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Generator

from gpupipe.base.lanes import HOST
from gpupipe.device.augmenter import CheckedAugmenter
from gpupipe.host.cache.promotion import Wants
from gpupipe.host.conveyor import Conveyor
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.feeder import Feeder, Group
from gpupipe.host.route_calls import Inspect, RouteCalls
from gpupipe.plan.epoch import Position
from gpupipe.plan.settings import Speed


class Route:
    """The consumer behind a loader's own loop, `dataset()` and the tuner.

    Args:
        augmenter: The device stage.
        device: Where that runs.
        names: With these, a batch has only the named entries and no padding, and ends on the host.
        inspect: Looks at each whole host batch before it is delivered.
    """

    def __init__(
        self,
        augmenter: CheckedAugmenter,
        device: str,
        names: Collection[str] | None = None,
        inspect: Inspect | None = None,
    ) -> None:
        self._augmenter, self._device, self._names = augmenter, device, names
        self._inspect = inspect
        self.wants = Wants(None if inspect else device, names)
        self._calls: weakref.WeakKeyDictionary[HostDatasets, RouteCalls] = (
            weakref.WeakKeyDictionary()
        )

    def feed(self, host: HostDatasets, start: Position, stop: int, speed: Speed) -> Feeder:
        calls = self._calls_for
        # All of a block but its first batch is augmented on the consumer's thread. That is quick
        # only where it means no more than launching kernels.
        in_blocks = self._device != HOST and self._names is None and self._inspect is None
        conveyor = Conveyor(host, start, stop, speed, lambda h: calls(h).ending, in_blocks)

        def next_group() -> Group:
            taken = conveyor.fetch(lambda: calls(conveyor.host).take(conveyor))
            return calls(conveyor.host).deliver(conveyor, taken)

        def groups() -> Generator[Group, None, None]:
            try:
                while not conveyor.is_over:
                    yield next_group()
            finally:
                conveyor.close()

        return Feeder(groups(), start, 1 if conveyor.host.blocks else speed.device_prefetch)

    def _calls_for(self, host: HostDatasets) -> RouteCalls:
        if host not in self._calls:
            augmenter = self._augmenter.gathering_from(host.store)
            given = (augmenter, self._device, self._names, self._inspect)
            self._calls[host] = RouteCalls(host, *given)
        return self._calls[host]
