"""Many batches in one element, where they are so small that handling them costs more than their
bytes. With the pixels on the device, a block is usually the whole epoch's order and labels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from gpupipe.host.stages.base import HostStage, Run, Setting, chain, pixel_writers
from gpupipe.host.stages.order import Order
from gpupipe.plan.plan import Plan

_MOST_BYTES = 2 << 20
_FEWEST_BATCHES = 4
# The user may change their arrays between epochs, so reading must not run far into the next.
_LEAST_BLOCKS_OF_PIXELS = 8


@dataclass(frozen=True)
class Blocks:
    """An epoch's first `batches` come `size` to a block. Any after them come one by one."""

    size: int
    batches: int

    @classmethod
    def of(cls, plan: Plan, batch_bytes: int) -> Blocks | None:
        """None unless arithmetic alone says which samples each batch has."""
        recipe, cache = plan.recipe, plan.cache
        works_on_samples = plan.decode or recipe.cache_quality or plan.defers_patches
        if works_on_samples or recipe.maps[recipe.cached_maps if cache else 0 :] or plan.kept:
            return None
        if plan.size is None or not plan.reads_by_index or recipe.echo > 1 or recipe.service:
            return None
        full = min(plan.share(plan.size) // recipe.batch_size, plan.steps_for(plan.size))
        full -= plan.halves_last_batch(plan.size)
        most = min(_MOST_BYTES // batch_bytes, full)
        if plan.store is None:
            most = min(most // 2, full // _LEAST_BLOCKS_OF_PIXELS)
            most *= most >= _FEWEST_BATCHES
        if most < 2:
            return None
        return cls(-(-full // -(-full // most)), full)  # as even as can be


class VisitBlocks(HostStage):
    """The last block is filled up with repeats, so that all have one shape and one compile."""

    name = "order"

    def __init__(self, plan: Plan, samples: int) -> None:
        super().__init__(plan)
        self._samples = samples

    def apply(self, dataset: None, run: Run) -> tf.data.Dataset:
        visits, size = Order(self.plan, run.epoch).visits(), self.recipe.batch_size

        def block(start: tf.Tensor) -> dict[str, tf.Tensor]:
            places = tf.minimum(start + tf.range(size, dtype=tf.int64), self._samples - 1)
            return {name: tf.gather(values, places) for name, values in visits.items()}

        first = tf.where(run.start < self._samples, run.start // size * size, run.start)
        return tf.data.Dataset.range(first, self._samples, size).map(block)

    def describe(self, setting: Setting) -> str:
        return f"{self.recipe.batch_size:,} samples at a time"


class InBlocks(HostStage):
    """The blocks, and then the usual stages, resumed where the blocks end."""

    name = "blocks"

    def __init__(
        self, plan: Plan, blocks: Blocks, whole: Sequence[HostStage], usual: Sequence[HostStage]
    ) -> None:
        super().__init__(plan)
        self._blocks, self.inner, self._usual = blocks, whole, usual

    def apply(self, dataset: None, run: Run) -> tf.data.Dataset:
        blocks, done = chain(self.inner, None, run), self._blocks.batches
        if done == self.plan.steps:
            return blocks
        step, start = (
            tf.maximum(run.step, done),
            tf.maximum(run.start, done * self.recipe.batch_size),
        )
        return blocks.concatenate(chain(self._usual, None, replace(run, step=step, start=start)))

    def pixel_writers(self) -> list[HostStage]:
        return [*pixel_writers(self.inner), *pixel_writers(self._usual)]

    def describe(self, setting: Setting) -> str:
        return f"of {self._blocks.size:,} batches"
