"""One pass over a plan's samples, decoded and in source order, to fill a cache with."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from rich.console import Console
from rich.progress import Progress

from gpupipe.errors import DataError
from gpupipe.host.conveyor import deliveries, first_batch
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.stages import decoded_batches
from gpupipe.host.stages.bad_samples import SkippedSamples
from gpupipe.host.stages.base import walk
from gpupipe.host.stages.keep import row_schema
from gpupipe.host.stages.user_map import CachedMap
from gpupipe.plan.cache import Arrays, Cache
from gpupipe.plan.epoch import Position
from gpupipe.plan.plan import Plan
from gpupipe.plan.settings import Speed


class Filling:
    def __init__(self, plan: Plan, skipped: SkippedSamples, speed: Speed) -> None:
        self.plan, self.skipped, self._speed = plan, skipped, speed
        self._host = HostDatasets(plan.in_source_order(1), skipped, decoded_batches)
        stored = self._host.schema.without("key")
        self.specs = stored.specs
        is_exact = all(stored[name].storage == "raw" for name in stored)
        self.sample_bytes = stored.sample_bytes * is_exact  # 0 if only filling it can tell
        # For each function that runs before the cache, its digest, or None if it can't have one.
        self.functions = [s.digest for s, _ in walk(self._host.stages) if isinstance(s, CachedMap)]

    def chunks(self) -> Iterator[Arrays]:
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Filling the cache", total=self.plan.size)
            for batch, _ in deliveries(self._host, Position(), 1, self._speed):
                if batch is not None:
                    bar.advance(task, len(batch["index"]))
                    yield {name: batch[name].numpy() for name in self.specs}

    def finished(self, arrays: Arrays, verify: Callable[[np.ndarray], None] | None = None) -> Cache:
        skipped = {each.index: each.reason for each in self.skipped.listed()}
        return Cache.filled(row_schema(self._host.schema), arrays, skipped, verify)

    def can_decode_any(self, rows: list[int]) -> bool:
        """Whether one of these samples, which an earlier pass skipped, is usable now."""
        rows = [row for row in rows if row not in self.plan.source.defects]
        if not rows:
            return False
        few = self._host.plan.changed(rows=np.array(rows, np.int64))
        try:
            return bool(first_batch(HostDatasets(few, lister=decoded_batches), self._speed))
        except DataError:
            return False
