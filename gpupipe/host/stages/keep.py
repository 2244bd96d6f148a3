"""The cache that fills as it runs: a kept sample skips the stages inside, and others go through.

Both ways give the same bytes, so the batches don't depend on which samples were kept.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge, machine
from gpupipe.base.bridge import without
from gpupipe.base.buffers import Allocate, aligned, page_locked
from gpupipe.base.schema import Entry, Schema
from gpupipe.base.tracing import traced
from gpupipe.host.stages.base import (
    Gathering,
    HostStage,
    Run,
    SampleStage,
    Setting,
    chain,
    one_by_one,
    output_of,
    through,
)
from gpupipe.host.stages.batch import require_fixed_shapes
from gpupipe.plan.cache import Cache
from gpupipe.sources.reading import PROBLEM, Sample

_DIGEST = "_digest"  # a stream's kept entry: a hash of the payload that the sample was made from
# With no cache only a crop's window is decoded, which takes about 0.6 of the whole image's time.
_LEAST_SHARE_UNDER_A_CROP = 0.4
# Until all are kept, samples go in and out in small pieces. Whole batches would fall out of the
# processor's cache, and leave more free memory with the allocator.
_PIECE_BYTES = 2 << 20


class _Keep(HostStage):
    name = "cache"

    def __init__(self, cache: Cache, stages: Sequence[HostStage], decodes_more: bool) -> None:
        """`decodes_more` says that with no cache only a window of each image would be decoded."""
        self.inner, self._cache, self._decodes_more = stages, cache, decodes_more

    def output(self, schema: Schema) -> Schema:
        made = output_of(self.inner, schema)
        require_fixed_shapes(made)
        self._cache.schema = row_schema(made).adding(self._own_entries(schema))
        return made

    def _own_entries(self, schema: Schema) -> dict[str, Entry]:
        return {}

    def _taken(self, indices: tf.Tensor, take: Callable[[np.ndarray], Any] | None = None) -> Sample:
        kept = self._cache.schema.specs
        specs = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in kept.values()]
        return dict(zip(kept, bridge.call(take or self._take, [indices], specs), strict=True))

    def _take(self, indices: np.ndarray, empty: Allocate = aligned) -> list[np.ndarray]:
        return list(self._cache.take(indices, self._cache.schema.specs, empty).values())

    def _offered(self, samples: Sample) -> Sample:
        """The samples, once the cache has seen them. A bad one is tried again in each epoch."""
        index = samples["index"]
        usable = tf.equal(samples[PROBLEM], "") if PROBLEM in samples else index >= 0
        inputs = [index, usable, *(samples[name] for name in self._cache.schema.specs)]

        def offer() -> tf.Tensor:
            return bridge.call(self._add, inputs, [tf.TensorSpec([None], tf.int64)])[0]

        # Handing pixels to Python copies them, which is wasted on a cache that is full.
        (has_room,) = bridge.call(self._has_room, [index], [tf.TensorSpec([], tf.bool)])
        return samples | {"index": tf.cond(has_room, offer, lambda: index)}

    def _has_room(self, _: np.ndarray) -> bool:
        return self._cache.room - self._cache.used >= self._cache.sample_bytes

    def _add(self, indices: np.ndarray, usable: np.ndarray, *values: np.ndarray) -> np.ndarray:
        self._cache.add(indices, dict(zip(self._cache.schema.specs, values, strict=True)), usable)
        return indices

    def describe(self, setting: Setting) -> str:
        kept, count = self._cache, self._cache.capacity
        which = f"all {count:,}" if count == kept.size else f"up to {count:,}"
        held = f"{which} samples in memory ({machine.format_bytes(count * kept.sample_bytes)})"
        origin = setting("cache") if kept.by_profile else "auto"
        line = f"{origin}: {held}, kept as the stages below first make them"
        if self._decodes_more and count < _LEAST_SHARE_UNDER_A_CROP * (kept.size or 0):
            line += (
                ". So few may be slower than no cache, since the others are decoded whole: "
                "give quality= or a smaller side=, or leave the cache out"
            )
        return line


class KeepByIndex(_Keep, Gathering):
    """Takes chunks of indices, and gives chunks of samples. A kept sample isn't even read."""

    def __init__(
        self,
        cache: Cache,
        stages: Sequence[HostStage],
        decodes_more: bool,
        rows: np.ndarray,
        chunk: int,
    ) -> None:
        super().__init__(cache, stages, decodes_more)
        self._rows, self._chunk = rows, chunk

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        # The branches below must agree, so they all go by what was kept when the epoch began.
        specs = [tf.TensorSpec([None], tf.bool), *[tf.TensorSpec([], tf.bool)] * 2]
        was_kept, has_all, has_room = bridge.call(self._look, [run.epoch], specs)
        size = self._chunk

        def only(kept: bool, chunk: Sample) -> Sample:
            wanted = tf.equal(tf.gather(was_kept, chunk["index"]), kept)
            return {name: tf.boolean_mask(value, wanted) for name, value in chunk.items()}

        missing = dataset.map(functools.partial(only, False))
        made = one_by_one(chain(self.inner, missing, schema, run))
        piece = int(np.clip(_PIECE_BYTES // self._cache.sample_bytes, 1, size))
        offered = made.batch(piece).map(self._offered).prefetch(1).unbatch()
        misses = _only_if(has_room, offered).concatenate(_only_if(~has_room, made))

        def from_memory(chunk: Sample, take: Callable[[np.ndarray], Any] | None = None) -> Sample:
            blank = tf.fill(tf.shape(chunk["index"]), "")
            sound = {PROBLEM: blank} if PROBLEM in made.element_spec else {}
            return chunk | self._taken(chunk["index"], take) | sound

        hits = dataset.map(functools.partial(only, True)).unbatch().batch(piece)
        # For each sample in order, the way that it comes by: 0 if it is made, 1 if it was kept.
        choices = dataset.map(lambda chunk: tf.cast(tf.gather(was_kept, chunk["index"]), tf.int64))
        ways = [misses, hits.map(from_memory).unbatch()]
        mixed = tf.data.Dataset.choose_from_datasets(ways, choices.unbatch()).batch(size)
        # Mixing goes sample by sample, and costs two more copies than taking whole batches.
        take = self._take_batch if self.buffers.is_locked else None
        whole = dataset.map(lambda chunk: from_memory(chunk, take), run.calls)
        mixed = page_locked(mixed) if self.buffers.is_locked else mixed
        return _only_if(has_all, whole).concatenate(_only_if(~has_all, mixed))

    def _take_batch(self, indices: np.ndarray) -> list[np.ndarray]:
        return self._take(indices, self.buffers.empty)

    def _look(self, epoch: np.ndarray) -> tuple[np.ndarray, bool, bool]:
        held = self._cache.holds(np.arange(self._rows.max() + 1))
        if self._cache.is_outdated():
            return np.zeros_like(held), False, False
        return held, bool(held[self._rows].all()), self._has_room(epoch)


class KeepFromStream(_Keep, SampleStage):
    """A stream must be read in any case, so this saves the decoding, one sample at a time.

    A dataset may give other contents under the same index, so a kept sample is known by its hash.
    """

    def _own_entries(self, schema: Schema) -> dict[str, Entry]:
        return {_DIGEST: Entry("internal", tf.uint8, (8 * len(row_schema(schema).specs),))}

    def threads(self, run: Run) -> tf.Tensor:
        return run.decoding_calls

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        make = traced(lambda given: through(self.inner, given, schema, run))
        payload = [sample[name] for name in row_schema(schema).specs]
        digest = tf.concat([tf.fingerprint(value[None])[0] for value in payload], 0)
        own = {name: sample[name] for name in ("index", "key")}

        def from_memory() -> Sample:
            taken = {name: rows[0] for name, rows in self._taken(sample["index"][None]).items()}
            sound = {PROBLEM: tf.constant("")} if PROBLEM in self.output(schema) else {}
            return without(taken, _DIGEST) | own | sound

        def made() -> Sample:
            rows = {name: value[None] for name, value in (make(sample) | {_DIGEST: digest}).items()}
            return {name: value[0] for name, value in without(self._offered(rows), _DIGEST).items()}

        spec = tf.TensorSpec([], tf.bool)
        (is_kept,) = bridge.call(self._holds, [sample["index"][None], digest], [spec])
        return tf.cond(is_kept, from_memory, made)

    def _holds(self, index: np.ndarray, digest: np.ndarray) -> bool:
        is_held = self._cache.holds(index)[0]
        return bool(is_held and (self._cache.take(index, (_DIGEST,))[_DIGEST] == digest).all())


def row_schema(made: Schema) -> Schema:
    """What a cache holds of such a sample: all that doesn't change with the epoch."""
    return made.without("index", "key", PROBLEM)


def _only_if(condition: tf.Tensor, dataset: tf.data.Dataset) -> tf.data.Dataset:
    return dataset.take(-tf.cast(condition, tf.int64))  # -1 takes all
