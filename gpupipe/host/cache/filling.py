"""One pass over a plan's samples, decoded and in source order, to fill a cache with."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from rich.console import Console
from rich.progress import Progress

from gpupipe.errors import DataError
from gpupipe.host.conveyor import deliveries, first_batch
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.stages import decoded_batches
from gpupipe.host.stages.bad_samples import SkippedSamples
from gpupipe.host.stages.compress import likely_bytes
from gpupipe.host.stages.user_map import CachedMap
from gpupipe.plan.caches import Arrays
from gpupipe.plan.plan import Plan, Position
from gpupipe.plan.settings import Speed

BATCH = 32


class Filling:
    def __init__(self, plan: Plan, skipped: SkippedSamples, speed: Speed) -> None:
        self.plan, self.skipped, self._speed = plan, skipped, speed
        size = 1 if plan.defers_patches else BATCH  # whole images are large
        self._host = HostDatasets(plan.in_source_order(size), skipped, decoded_batches)
        self.specs = {
            name: tf.TensorSpec(spec.shape[1:], spec.dtype)
            for name, spec in self._host.batch_spec(speed).items()
            if name != "key"
        }
        self.sample_bytes = sum(likely_bytes(*each) for each in self.specs.items())
        # For each function that runs before the cache, its digest, or None if it can't have one.
        self.functions = [each.digest for each in self._host.stages if isinstance(each, CachedMap)]

    def chunks(self) -> Iterator[Arrays]:
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Filling the cache", total=self.plan.size)
            for batch, _ in deliveries(self._host, Position(), 1, self._speed):
                if batch is not None:
                    bar.advance(task, len(batch["index"]))
                    yield {name: batch[name].numpy() for name in self.specs}

    def can_decode_any(self, rows: list[int]) -> bool:
        """Whether one of these samples, which an earlier pass skipped, is usable now."""
        rows = [row for row in rows if row not in self.plan.source.defects]
        if not rows:
            return False
        few = self._host.plan.changed(rows=np.array(rows, np.int64), batch_size=1)
        try:
            return bool(first_batch(HostDatasets(few, lister=decoded_batches), self._speed))
        except DataError:
            return False
