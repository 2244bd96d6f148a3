"""The end of the host half, for every consumer: choose entries, share among replicas, and pin."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from gpupipe.base import buffers
from gpupipe.base.lanes import HOST
from gpupipe.base.tracing import traced
from gpupipe.device import placement
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.augmenter import ROW
from gpupipe.device.parcel import Layout, Parcel
from gpupipe.host.stages.base import USED
from gpupipe.transforms.base import Batch

_keep = tf.autograph.experimental.do_not_convert


class Load(NamedTuple):
    """An element of an ending's dataset: one batch, or a block of several."""

    mark: tf.Tensor  # int64: its `USED`, and how many samples it has
    parcels: tuple[Parcel, ...]  # one for each replica
    stays: Batch  # what the consumer reads on the host


def next_load(iterator: tf.data.Iterator) -> Load:
    """An iterator's op names no device, so what is only passed on from it would go to a GPU."""
    with tf.device(HOST):
        return tf.nest.map_structure(tf.identity, iterator.get_next())


@dataclass(eq=False)
class Ending:
    """From marked host batches to `Load`s, for the consumers that upload for themselves."""

    layout: Layout
    staying: Sequence[str]
    devices: Sequence[str]  # where each replica's parcel goes
    drops_padding: bool = False
    ahead: int = 0  # loads that tf.data keeps ready, for a consumer with no thread of its own
    _traced: Any = None

    def apply(
        self, batches: tf.data.Dataset, pinned: Collection[str], size: int | None
    ) -> tf.data.Dataset:
        """`pinned` names the entries that lie in page-locked memory already. Where elements are
        blocks, `size` is that of the batches in them.
        """
        if self._traced is None:  # an ending is made for one host half
            trace = traced(self._applied, pinned, size).get_concrete_function
            self._traced = trace(tf.data.DatasetSpec(batches.element_spec))
        loads = self._traced(batches)
        return loads.prefetch(self.ahead) if self.ahead else loads

    def _applied(
        self, pinned: Collection[str], size: int | None, batches: tf.data.Dataset
    ) -> tf.data.Dataset:
        with tf.device(HOST):
            return self._pinned(batches.map(_keep(functools.partial(self._load, size))), pinned)

    def _pinned(self, loads: tf.data.Dataset, pinned: Collection[str]) -> tf.data.Dataset:
        if all(map(placement.is_cpu, self.devices)):
            return loads
        _, parcels, stays = loads.element_spec
        passes = tuple({name: name in pinned for name in parcel} for parcel in parcels)
        return _page_locked_except(loads, Load(False, passes, dict.fromkeys(stays, True)))

    def _load(self, size: int | None, batch: Batch) -> Load:
        batch = dict(batch)
        used, count = batch.pop(USED), tf.size(batch["index"])
        if self.drops_padding:
            count = tf.math.count_nonzero(batch["index"] >= 0, dtype=tf.int32)
            batch = rows_of(batch, 0, count)
        parcel, replicas = self.layout.pack(batch), len(self.devices)
        return Load(
            tf.stack([used, tf.cast(count, tf.int64)]),
            tuple(_share(parcel, count, size, each, replicas) for each in range(replicas)),
            {name: batch[name] for name in self.staying},
        )


def plain_ending(
    batches: tf.data.Dataset, pinned: Collection[str], replicas: int
) -> tf.data.Dataset:
    """The ending for code that lets TensorFlow upload, and so needs each entry by its name.

    Each batch becomes `replicas` nearly equal parts, so that it stays one step.
    """
    if replicas > 1:
        batches = _one_after_another(batches, replicas)
    if placement.is_cpu(None):
        return batches
    return _page_locked_except(batches, {name: name in pinned for name in batches.element_spec})


def entries_for(
    names: Collection[str], augmentation: Augmentation, batch: Mapping[str, tf.TensorSpec]
) -> dict[str, tf.TensorSpec]:
    """The entries of a host batch that it takes to make these of an augmented one."""
    needed = {ROW, *augmentation.inputs(augmentation.given)}
    if not augmentation.joins():  # mixing is refused without something to mix beside the image
        needed -= {*augmentation.given.pictures} - {"image"}
    return {name: spec for name, spec in batch.items() if name in needed or name in names}


def shares(count: int, replicas: int) -> list[int]:
    """How many of a batch's samples are each replica's."""
    return [count // replicas + (replica < count % replicas) for replica in range(replicas)]


def _share(
    parcel: Parcel, count: tf.Tensor, in_block: int | None, replica: int, replicas: int
) -> Parcel:
    """A replica's rows of each batch in a parcel, as `shares` counts them.

    One with no samples must still take the step, and many layers and losses turn an empty batch
    into NaN. So it gets the batch's first sample.
    """
    if replicas == 1:
        return parcel
    batches = tf.maximum(count // in_block, 1) if in_block else 1
    size = count // batches
    each, extra = size // replicas, size % replicas
    own = each + tf.cast(replica < extra, tf.int32)
    start = tf.where(own > 0, replica * each + tf.minimum(replica, extra), 0)
    own = tf.minimum(tf.maximum(own, 1), count)
    if not in_block:
        return rows_of(parcel, start, start + own)
    rows = tf.reshape(tf.range(batches)[:, None] * size + start + tf.range(own), [-1])
    return {name: tf.gather(value, rows) for name, value in parcel.items()}


def rows_of(batch: Mapping[str, tf.Tensor], start: Any, stop: Any) -> Batch:
    """These rows. A slice shares the batch's memory, so it costs nothing and stays pinned."""
    return {name: value[start:stop] for name, value in batch.items()}


def _one_after_another(batches: tf.data.Dataset, replicas: int) -> tf.data.Dataset:
    size = batches.element_spec["index"].shape[0]
    rows = size // replicas if size and size % replicas == 0 else None

    def part(number: tf.Tensor, batch: Batch) -> Batch:
        count, replica = tf.size(batch["index"], tf.int64), number % replicas
        start, stop = (-(-count * edge // replicas) for edge in (replica, replica + 1))
        own = rows_of(batch, start, stop)
        return {k: tf.ensure_shape(v, [rows, *v.shape[1:]]) for k, v in own.items()}

    def copies(batch: Batch) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors(batch).repeat(replicas)

    return batches.flat_map(_keep(copies)).enumerate().map(_keep(part))


def _page_locked_except(dataset: tf.data.Dataset, passes: Any) -> tf.data.Dataset:
    """`passes` has an element's structure, and is true for the tensors that needn't be copied."""
    structure = dataset.element_spec
    specs, passes = tf.nest.flatten(structure), tf.nest.flatten(passes)

    # Only the wrapper of an optional is copied, and not the tensor inside.
    def wrapped(*element: Any) -> dict[str, Any]:
        values = zip(tf.nest.flatten(element), passes, strict=True)
        wrap = tf.raw_ops.OptionalFromValue
        return {"all": tuple(wrap(components=[v]) if inside else v for v, inside in values)}

    def opened(value: tf.Tensor, spec: tf.TensorSpec, inside: bool) -> tf.Tensor:
        kind = {"output_types": [spec.dtype], "output_shapes": [spec.shape]}
        return tf.raw_ops.OptionalGetValue(optional=value, **kind)[0] if inside else value

    def unwrapped(element: dict[str, Any]) -> Any:
        return tf.nest.pack_sequence_as(structure, [*map(opened, element["all"], specs, passes)])

    return buffers.page_locked(dataset.map(_keep(wrapped))).map(_keep(unwrapped))
