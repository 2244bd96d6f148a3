"""What the device does with a parcel: upload, unpack, gather from a cache, and augment.

It is plain tensor code that keeps no state, so every consumer traces it into its own one call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.tracing import traced
from gpupipe.device import placement
from gpupipe.device.augmenter import CheckedAugmenter
from gpupipe.device.parcel import Layout, Parcel
from gpupipe.transforms.base import Batch


def upload(parcels: Sequence[Parcel], devices: Sequence[str]) -> tuple[Parcel, ...]:
    """Each parcel on its own device."""
    sent = []
    for parcel, device in zip(parcels, devices, strict=True):
        with tf.device(device):
            sent.append({name: tf.identity(value) for name, value in parcel.items()})
    return tuple(sent)


def sent_from_host(layout: Layout, batch: Batch, device: str) -> Parcel:
    """A batch that was augmented on the host, and so didn't come through a host half's ending."""
    with tf.device(lanes.HOST):
        # TensorFlow page-locks the result of a plain op that a GPU reads in the same graph.
        parcel = {k: tf.raw_ops.DeepCopy(x=value) for k, value in layout.pack(batch).items()}
    return upload([parcel], [device])[0]


def with_rows(parcel: Parcel, rows: int) -> Parcel:
    """The same parcel, known while tracing to have this many rows."""
    known = {name: tf.identity(value) for name, value in parcel.items()}
    for value in known.values():
        value.set_shape([rows, *value.shape[1:]])
    return known


def rows_from(block: Parcel, start: tf.Tensor | int, count: tf.Tensor | int) -> Parcel:
    """One batch out of a block of several, which lies on the device already."""
    if lanes.inside_xla():  # which would compile a slice anew for each start
        return {
            k: tf.gather(value, start + tf.range(count, dtype=tf.int64))
            for k, value in block.items()
        }
    # Without XLA the bounds stay in the host's memory, so they aren't sent either.
    return {name: value[start : start + count] for name, value in block.items()}


@dataclass(frozen=True)
class Arrival:
    layout: Layout
    augmenter: CheckedAugmenter | None  # None where the host has augmented already

    def __call__(self, parcel: Parcel, rows: int | None = None) -> Batch:
        """The augmented batch. `rows` is how many the parcel has, where that is certain."""
        parcel = parcel if rows is None else with_rows(parcel, rows)
        if self.augmenter is None:
            return self.layout.unpack(parcel)
        if tf.executing_eagerly() or self.augmenter.engine_name == "xla":
            return self.augmenter(self.layout.unpack(parcel))
        return self._out_of_line(self.augmenter, parcel)

    def _out_of_line(self, augmenter: CheckedAugmenter, parcel: Parcel) -> Batch:
        """Inline, plain ops are optimised with what is around them, and may round otherwise."""
        device, types = tf.constant(0.0).device, {}

        def augment(parcel: Parcel) -> Batch:
            with tf.device(device):
                batch = augmenter(self.layout.unpack(parcel))
                types.update({name: value.dtype for name, value in batch.items()})
                batch = placement.carried(batch)
            return lanes.staying_put(batch)

        carried = traced(augment, experimental_attributes={"_noinline": True})(parcel)
        return {name: placement.as_type(value, types[name]) for name, value in carried.items()}
