"""Which samples an epoch visits, in what order, and with which keys."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge
from gpupipe.base.draws import Draws, fold
from gpupipe.base.schema import Entry, Schema
from gpupipe.decoding.decoder import TRIES
from gpupipe.decoding.options import DecodeOptions
from gpupipe.decoding.patches import draw_places
from gpupipe.host.stages.base import HostStage, Run, Setting, one_by_one
from gpupipe.plan.epoch import Epoch
from gpupipe.sources.reading import Sample
from gpupipe.transforms.crops import RandomResizedCrop, draw_tries

# What a hash is for. Views use the numbers from 0 up.
_ORDER, _CROP, _SHARDS, _BUFFER, _BALANCE, _ECHO = range(-1, -7, -1)


class Visit(HostStage):
    """Gives each sample's `index` and `key`, in chunks of `size`. Nothing is read yet."""

    name = "order"
    takes_blocks = True

    def __init__(self, order: Order, size: int) -> None:
        self._order, self._size = order, size

    def output(self, schema: Schema) -> Schema:
        return self._order.schema

    def apply(self, dataset: None, schema: Schema, run: Run) -> tf.data.Dataset:
        order, size = self._order, self._size
        first = tf.zeros_like(run.start) if order.shuffle == "buffer" else run.start
        visits = order.visits(run.epoch)
        return tf.data.Dataset.range(first, tf.size(visits["index"], tf.int64), size).map(
            lambda at: order.with_windows({k: v[at : at + size] for k, v in visits.items()})
        )

    def describe(self, setting: Setting) -> str:
        return self._order.describe()


class ShuffleBuffer(HostStage):
    name = "shuffle"

    def __init__(self, order: Order) -> None:
        self._order = order

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        return self._order.through_buffer(one_by_one(dataset), run.buffer, run.epoch)

    def describe(self, setting: Setting) -> str:
        return f"through a buffer, {setting('shuffle_buffer')}"


class SkipDelivered(HostStage):
    """Resumes an order that can't be sought in, by reading up to the position."""

    name = "resume"

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        return dataset.skip(run.start)

    def describe(self, setting: Setting) -> str:
        return "after restore(), reads up to the position without decoding"


def crop_tries(crop: RandomResizedCrop, keys: tf.Tensor, views: int) -> list[tf.Tensor]:
    return [draw_tries(crop, Draws(fold(keys, _CROP, view))) for view in range(views)]


def patch_places(keys: tf.Tensor, view: int) -> tf.Tensor:
    return draw_places(fold(keys, _CROP, view))


def echoed(keys: tf.Tensor, use: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The keys for one use of some samples, and the order in which that use visits them."""
    keys = fold(keys, _ECHO, use)
    return keys, _ascending(fold(keys, _ORDER))


def _ascending(keys: tf.Tensor) -> tf.Tensor:
    return tf.math.top_k(tf.bitwise.invert(keys), tf.size(keys)).indices


@dataclass(frozen=True)
class WindowDraws:
    """For a decoder that cuts the windows. Drawing them one sample at a time would slow it."""

    options: DecodeOptions
    views: int

    def __call__(self, keys: tf.Tensor) -> tf.Tensor:
        if self.options.crop is None:
            return patch_places(keys, 0)[:, :1]
        return tf.stack(crop_tries(self.options.crop, keys, self.views), 1)

    @functools.cached_property
    def entry(self) -> Entry:
        with tf.Graph().as_default():
            tries = self(tf.zeros([1], tf.int64))
        return Entry("internal", tries.dtype, tuple(tries.shape[1:]))


@dataclass(frozen=True, eq=False)
class Order:
    """A pure function of the seed and the epoch's number. Its methods run while tracing."""

    seed: int
    rows: np.ndarray | None  # the chosen indices. None for a stream with no table.
    groups: list[np.ndarray]  # the rows of each class, if the classes are drawn equally often
    shuffle: str | None  # "exact" or "buffer"
    repeats: bool
    epoch: Epoch
    windows: WindowDraws | None

    @property
    def schema(self) -> Schema:
        """Of a sample that is yet to be read."""
        own = {"index": Entry("internal", tf.int64, pad=-1), "key": Entry("internal", tf.int64)}
        return Schema(own | {TRIES: self.windows.entry} if self.windows else own)

    def describe(self) -> str:
        exact = self.shuffle == "exact"
        parts = ["an exact permutation each epoch, with no buffer" if exact else "as in the source"]
        parts += ["classes balanced"] * bool(self.groups) + ["repeated"] * self.repeats
        parts += ["shard {} of {}".format(*self.epoch.shard)] * (self.epoch.shard[1] > 1)
        return ", ".join([*parts, f"seed {self.seed}"])

    def visits(self, number: tf.Tensor) -> Sample:
        """The `index` and `key` of each sample that this shard visits, in order."""
        assert self.rows is not None
        rows, repeats = self._balanced(number) if self.groups else (bridge.constant(self.rows), 0)
        keys = self.keys(number, rows, repeats)
        index, count = self.epoch.shard
        if self.shuffle == "exact":
            places = _ascending(fold(keys, _ORDER))[index::count]
            return {"index": tf.gather(rows, places), "key": tf.gather(keys, places)}
        own = slice(index, None, count)
        if self.groups and math.gcd(count, len(self.groups)) > 1:
            # The classes take turns, so every `count`th sample would leave some of them out.
            own = slice(*self.epoch.stretch)
        return {"index": rows[own], "key": keys[own]}

    def keys(self, number: tf.Tensor, indices: tf.Tensor, repeats: Any = 0) -> tf.Tensor:
        return fold(self._key(number), indices, repeats)

    def with_windows(self, visits: Sample) -> Sample:
        return visits | {TRIES: self.windows(visits["key"])} if self.windows else visits

    def shards(self, number: tf.Tensor, count: int) -> tf.Tensor:
        files = tf.range(count, dtype=tf.int64)
        if self.shuffle is None:
            return files
        return tf.gather(files, _ascending(fold(self._key(number), _SHARDS, files)))

    def through_buffer(
        self, samples: tf.data.Dataset, size: tf.Tensor, number: tf.Tensor
    ) -> tf.data.Dataset:
        # `Dataset.shuffle` would mix in `tf.random.set_seed`, and a resumed run could differ.
        specs = tf.nest.flatten(samples.element_spec)
        shuffled = tf.raw_ops.ShuffleDataset(
            input_dataset=tf.data.experimental.to_variant(samples),
            buffer_size=size,
            seed=fold(self._key(number), _BUFFER, self.epoch.shard[0]),
            seed2=1,
            reshuffle_each_iteration=False,
            output_types=[spec.dtype for spec in specs],
            output_shapes=[spec.shape for spec in specs],
        )
        return tf.data.experimental.from_variant(shuffled, samples.element_spec)

    def _key(self, number: tf.Tensor) -> tf.Tensor:
        return fold(0, self.seed, number)

    def _balanced(self, number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each draw's row, and a number that tells apart the draws of one row.

        The classes take turns, and each goes round its own samples in this epoch's random order.
        """
        groups = self.groups
        sizes = np.array([len(group) for group in groups], np.int64)
        members = bridge.constant(np.concatenate(groups))
        owners = bridge.constant(np.repeat(np.arange(len(groups), dtype=np.int64), sizes))
        noise = tf.bitwise.bitwise_and(fold(self._key(number), _BALANCE, members), 2**40 - 1)
        members = tf.gather(members, _ascending(owners * 2**40 + noise))
        draws = tf.range(self.epoch.size, dtype=tf.int64)
        group, turn = (draws + number) % len(groups), draws // len(groups)
        size, start = tf.gather(sizes, group), tf.gather(np.cumsum(sizes) - sizes, group)
        # A sample of several classes is drawn for each, and must differ each time.
        return tf.gather(members, start + turn % size), turn // size * len(groups) + group
