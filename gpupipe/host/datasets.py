"""A list of stages as datasets of many epochs, traced once for all positions and settings."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge, lanes
from gpupipe.base.buffers import Buffers
from gpupipe.base.lanes.callers import keras_is_peeking
from gpupipe.base.schema import Schema
from gpupipe.device import placement
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.store import DeviceStore
from gpupipe.errors import printable
from gpupipe.host import threads
from gpupipe.host.ending import Ending, plain_ending
from gpupipe.host.stages import host_stages, in_blocks
from gpupipe.host.stages.bad_samples import SkippedSamples
from gpupipe.host.stages.base import (
    USED,
    Gathering,
    HostStage,
    Run,
    chain,
    output_of,
    pixel_writers,
    walk,
)
from gpupipe.host.stages.batch import empty_batch
from gpupipe.host.stages.blocks import Blocks
from gpupipe.plan.epoch import Position
from gpupipe.plan.plan import Plan
from gpupipe.plan.settings import AUTOTUNE, Speed
from gpupipe.sources.reading import Sample

FOREVER = 2**62
END = -1  # the `USED` of the empty batch that follows each epoch

Numbers = dict[str, tf.Tensor]
Lister = Callable[[Plan, SkippedSamples], Iterable[HostStage]]


class Passes:
    """Numbers the passes over a dataset, so that each can be another epoch."""

    def __init__(self, apart: int = 1) -> None:
        """`apart` is how many epochs lie between the starts of two passes."""
        self.coming, self._apart, self._lock = 0, apart, threading.Lock()

    def begin(self, _: np.ndarray) -> np.int64:
        if keras_is_peeking():
            return np.int64(self.coming)
        with self._lock:
            self.coming += self._apart
            return np.int64(self.coming - self._apart)


class HostDatasets:
    """Its datasets call back into its stages, so whoever runs one must keep it alive."""

    @lanes.plain_shapes()
    def __init__(
        self,
        plan: Plan,
        skipped: SkippedSamples | None = None,
        lister: Lister = host_stages,
        blocks: Blocks | None = None,
    ) -> None:
        self.plan, self.blocks = plan, blocks
        self.skipped = skipped or SkippedSamples(plan.source)
        self.stages = list(lister(plan, self.skipped))
        self.schema = output_of(self.stages)  # of a sample in its batches
        self._traced: dict[tuple[bool, ...], Callable[[Numbers], tf.data.Dataset]] = {}
        self._pinning: list[Gathering] = []
        if (lister is host_stages or blocks) and not placement.is_cpu(None):
            self._pinning = [s for s in pixel_writers(self.stages) if isinstance(s, Gathering)]
        for stage in self._pinning:
            stage.buffers = Buffers(is_locked=True)

    @property
    def batch_spec(self) -> dict[str, tf.TensorSpec]:
        """The entries of a full batch."""
        size, specs = self.plan.recipe.batch_size, self.schema.specs
        return {name: tf.TensorSpec([size, *s.shape], s.dtype) for name, s in specs.items()}

    @functools.cached_property
    def augmentation(self) -> Augmentation:
        """The plan's, told what these batches hold."""
        return replace(self.plan.augmentation, given=self.schema, window_size=self.schema.window)

    @property
    def store(self) -> DeviceStore | None:
        """What holds the pixels, if they are on the device."""
        return self.plan.cache.store if self.plan.cache else None

    @property
    def needs_pixels(self) -> bool:
        """Whether a stage after any cache computes with the pixels."""
        return any(stage.needs_pixels for stage in self.stages)

    def sample_bytes(self, name: str) -> tuple[int, int]:
        """Of a sample as it enters and leaves the first stage of that name. 0 if there is none."""
        return self._sample_bytes.get(name, (0, 0))

    @functools.cached_property
    def _sample_bytes(self) -> dict[str, tuple[int, int]]:
        stages = reversed([*walk(self.stages)])
        return {s.name: (given.sample_bytes, s.output(given).sample_bytes) for s, given in stages}

    @property
    def decoder_bytes(self) -> int:
        """What each call in the decoder's queue holds. 0 if nothing is decoded in this process."""
        return 0 if self.plan.recipe.service else max(self.sample_bytes("decode"))

    def trace(self, speed: Speed) -> None:
        """Do now what the first epoch would, which also finds what is wrong with the plan."""
        self.marked(Position(), 0, speed, catches_errors=False)

    @functools.cached_property
    def in_blocks(self) -> HostDatasets | None:
        """The same batches in blocks, where there can be any."""
        if (blocks := Blocks.of(self.stages, self.plan.epoch, self.schema)) is None:
            return None
        return HostDatasets(self.plan, self.skipped, functools.partial(in_blocks, blocks), blocks)

    def marked(
        self,
        start: Position,
        stop: int,
        speed: Speed,
        catches_errors: bool,
        ending: Ending | None = None,
    ) -> tf.data.Dataset:
        """Batches up to epoch `stop`, each with `USED`, and an empty one after each epoch.

        With an `ending`, they come as its `Load`s.
        """
        if self.blocks:
            ahead = min(abs(speed.prefetch), 1)  # each block is many batches already
            speed = replace(speed, prefetch=ahead, num_parallel_calls=1, read_threads=None)
        size = self.plan.recipe.batch_size if self.blocks else None

        def end(batches: tf.data.Dataset) -> tf.data.Dataset:
            return ending.apply(batches, self._pinned(), size) if ending else batches

        return self._dataset(start, stop, speed, catches_errors, True, end)

    def plain(
        self, start: Position, speed: Speed, catches_errors: bool, replicas: int = 1
    ) -> tf.data.Dataset:
        """Just the batches, for other people's code: one epoch, or with `repeat()` all after it.

        Each is cut into a part for each of `replicas`. The numbers in `start` may be tensors.
        """

        def end(batches: tf.data.Dataset) -> tf.data.Dataset:
            return plain_ending(batches, self._pinned(), replicas)

        stop = FOREVER if self.plan.recipe.repeat else start.epoch + 1
        return self._owning(self._dataset(start, stop, speed, catches_errors, False, end))

    def epoch_by_epoch(
        self, passes: Passes, start: Position, speed: Speed, catches_errors: bool, replicas: int = 1
    ) -> tf.data.Dataset:
        """As `plain`, but each pass is one epoch further. Only the first starts mid-epoch."""

        def begin(zero: tf.Tensor) -> tf.Tensor:
            return bridge.call(passes.begin, [zero], [tf.TensorSpec([], tf.int64)])[0]

        def one_pass(earlier: tf.Tensor) -> tf.data.Dataset:
            resumes = tf.cast(tf.equal(earlier, 0), tf.int64)
            place = Position(start.epoch + earlier, start.step * resumes, start.sample * resumes)
            return self.plain(place, speed, catches_errors, replicas)

        keep = tf.autograph.experimental.do_not_convert
        with tf.device(lanes.HOST):
            dataset = tf.data.Dataset.range(1).map(keep(begin)).flat_map(keep(one_pass))
            # Only the outermost dataset's options count.
            dataset = dataset.with_options(threads.options(self.decoder_bytes, speed))
        return self._owning(dataset, passes)

    def _owning(self, dataset: tf.data.Dataset, *more: object) -> tf.data.Dataset:
        """Make a dataset keep this object alive, since it may outlive its loader."""
        # Iterators and derived datasets refer to it, and a graph outlives the Python objects.
        dataset.gpupipe_host = self, more
        if not tf.executing_eagerly():
            tf.compat.v1.add_to_collection(HostDatasets, (self, more))
        return dataset

    @lanes.plain_shapes()
    def _dataset(
        self,
        start: Position,
        stop: int,
        speed: Speed,
        catches_errors: bool,
        marked: bool,
        end: Callable[[tf.data.Dataset], tf.data.Dataset],
    ) -> tf.data.Dataset:
        given = {
            "epoch": start.epoch,
            "step": start.step,
            "start": start.sample,
            "stop": stop,
            "calls": speed.num_parallel_calls,
            "decoding_calls": threads.decoding_calls(self.decoder_bytes, speed),
            "read_threads": speed.read_threads or AUTOTUNE,
            # Each slot takes memory, and those beyond the data change nothing in the order.
            "buffer": min(speed.shuffle_buffer or 1, (self.plan.source.size or 2**62) + 1),
        }
        build = self._builder(given, (speed.read_threads is not None, catches_errors, marked))
        with tf.device(lanes.HOST):
            tensors = {k: tf.convert_to_tensor(n, dtype_hint=tf.int64) for k, n in given.items()}
            dataset = build({name: tf.cast(n, tf.int64) for name, n in tensors.items()})
            # Page-locked memory is never given back, so tf.data may not grow a queue of it.
            is_capped = self._pinning and speed.prefetch == AUTOTUNE
            if speed.prefetch:
                dataset = dataset.prefetch(1 if is_capped else speed.prefetch)
            return end(dataset).with_options(threads.options(self.decoder_bytes, speed))

    def _pinned(self) -> set[str]:
        """The entries that a stage writes into page-locked memory."""
        return Gathering.gathered(self.schema) if self._pinning else set()

    def _builder(
        self, names: Iterable[str], variant: tuple[bool, bool, bool]
    ) -> Callable[[Numbers], tf.data.Dataset]:
        lanes.refuse_forked_child()
        # Autograph would only slow the tracing, and wrap our errors in its own.
        build = tf.autograph.experimental.do_not_convert(
            functools.partial(_epochs, self.plan, self.stages, *variant)
        )
        if lanes.in_v1_graph():
            return build
        if variant not in self._traced:
            trace = tf.function(build, autograph=False).get_concrete_function
            specs = dict.fromkeys(names, tf.TensorSpec([], tf.int64))
            self._traced[variant] = lanes.eagerly(lambda: trace(specs))
        return self._traced[variant]


def _epochs(
    plan: Plan,
    stages: Sequence[HostStage],
    reads_apart: bool,
    catches_errors: bool,
    marked: bool,
    numbers: Numbers,
) -> tf.data.Dataset:
    """One dataset for many epochs, so that prefetching runs on across their ends."""
    numbers = dict(numbers)
    first, stop, step, start = map(numbers.pop, ("epoch", "stop", "step", "start"))

    def batches(epoch: tf.Tensor) -> tf.data.Dataset:
        resumes = tf.cast(tf.equal(epoch, first), tf.int64)
        place = {"epoch": epoch, "step": step * resumes, "start": start * resumes}
        run = Run(**place, **numbers, reads_apart=reads_apart, catches_errors=catches_errors)
        dataset = chain(stages, None, Schema(), run)
        if marked:
            return _with_end(dataset)
        if plan.skips or plan.size is None:
            dataset = _never_empty(dataset, run.step, plan.source.location)
        return dataset.map(functools.partial(_unmarked, plan))

    with tf.device(lanes.HOST):
        return tf.data.Dataset.range(first, stop).flat_map(batches)


def _with_end(batches: tf.data.Dataset) -> tf.data.Dataset:
    return batches.concatenate(tf.data.Dataset.from_tensors(empty_batch(batches, END)))


def _never_empty(batches: tf.data.Dataset, step: tf.Tensor, where: str) -> tf.data.Dataset:
    """Fail an epoch that has no batch. Repeating it would spin for ever."""

    def is_batch(number: tf.Tensor, batch: Sample) -> tf.Tensor:
        more = tf.not_equal(batch[USED], END)
        why = f"{printable(where)}: too few samples are left for one batch. See loader.skipped."
        check = tf.raw_ops.Assert(condition=more | (number > 0), data=[why])
        with tf.control_dependencies([check]):
            return tf.identity(more)

    return _with_end(batches).enumerate(step).filter(is_batch).map(lambda _, batch: batch)


def _unmarked(plan: Plan, batch: Sample) -> Sample:
    recipe = plan.recipe
    may_be_empty = plan.skips and recipe.shard[1] > 1
    full = recipe.remainder == "pad" or (recipe.remainder == "drop" and not may_be_empty)
    return {
        name: tf.ensure_shape(value, [recipe.batch_size if full else None, *value.shape[1:]])
        for name, value in batch.items()
        if name != USED
    }
