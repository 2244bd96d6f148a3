"""Many batches in one element, where they are so small that handling them costs more than their
bytes. With the pixels on the device, a block is usually the whole epoch's order and labels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from gpupipe.base.schema import Schema
from gpupipe.host.stages.base import HostStage, Run, Setting, chain, pixel_writers
from gpupipe.host.stages.order import Order
from gpupipe.plan.epoch import Epoch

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
    def of(cls, stages: Sequence[HostStage], epoch: Epoch, schema: Schema) -> Blocks | None:
        """None unless arithmetic alone says which samples each batch has."""
        if not all(stage.takes_blocks for stage in stages):
            return None
        full = min(epoch.share // epoch.batch_size, epoch.batches) - epoch.halves_last_batch
        most = min(_MOST_BYTES // (epoch.batch_size * schema.sample_bytes), full)
        if "image" in schema.specs:
            most = min(most // 2, full // _LEAST_BLOCKS_OF_PIXELS)
            most *= most >= _FEWEST_BATCHES
        if most < 2:
            return None
        return cls(-(-full // -(-full // most)), full)  # as even as can be


class VisitBlocks(HostStage):
    """The last block is filled up with repeats, so that all have one shape and one compile."""

    name = "order"

    def __init__(self, order: Order, size: int, samples: int) -> None:
        self._order, self._size, self._samples = order, size, samples

    def output(self, schema: Schema) -> Schema:
        return self._order.schema

    def apply(self, dataset: None, schema: Schema, run: Run) -> tf.data.Dataset:
        visits, size = self._order.visits(run.epoch), self._size

        def block(start: tf.Tensor) -> dict[str, tf.Tensor]:
            places = tf.minimum(start + tf.range(size, dtype=tf.int64), self._samples - 1)
            return {name: tf.gather(values, places) for name, values in visits.items()}

        first = tf.where(run.start < self._samples, run.start // size * size, run.start)
        return tf.data.Dataset.range(first, self._samples, size).map(block)

    def describe(self, setting: Setting) -> str:
        return f"{self._size:,} samples at a time"


class InBlocks(HostStage):
    """The blocks, and then the usual stages, resumed where the blocks end."""

    name = "blocks"

    def __init__(
        self, epoch: Epoch, blocks: Blocks, whole: Sequence[HostStage], usual: Sequence[HostStage]
    ) -> None:
        self._epoch, self._blocks, self.inner, self._usual = epoch, blocks, whole, usual

    def apply(self, dataset: None, schema: Schema, run: Run) -> tf.data.Dataset:
        blocks, done = chain(self.inner, None, schema, run), self._blocks.batches
        if done == self._epoch.steps:
            return blocks
        step, start = (
            tf.maximum(run.step, done),
            tf.maximum(run.start, done * self._epoch.batch_size),
        )
        rest = chain(self._usual, None, schema, replace(run, step=step, start=start))
        return blocks.concatenate(rest)

    def pixel_writers(self) -> list[HostStage]:
        return [*pixel_writers(self.inner), *pixel_writers(self._usual)]

    def describe(self, setting: Setting) -> str:
        return f"of {self._blocks.size:,} batches"
