"""Augmented batches on their way out of a traced function, to the device where they end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.lanes import HOST
from gpupipe.base.tracing import traced
from gpupipe.device import arrival, placement
from gpupipe.device.parcel import Layout
from gpupipe.transforms.base import Batch


class Results:
    """The entries in `spec`, which are made on `device` and wanted on `end`."""

    def __init__(self, spec: Mapping[str, tf.TensorSpec], device: str, end: str) -> None:
        self._spec, self._device, self.end = dict(sorted(spec.items())), device, end
        self._send = traced(_sent, Layout.of(spec, crosses=True), end)

    def returned(self, augmented: Batch) -> Batch:
        """What a function returns for them. Only XLA's can leave int32 on a GPU."""
        batch = {name: augmented[name] for name in self._spec}
        if self._device == HOST != self.end:
            return self._send(batch)
        with tf.device(self.end):
            if self.end == HOST:
                return {name: tf.identity(value) for name, value in batch.items()}
            return batch if lanes.inside_xla() else placement.carried(batch)

    def none(self) -> Batch:
        """The same types, with no values."""
        with tf.device(self.end):
            types = {name: spec.dtype for name, spec in self._spec.items()}
            if self.end != HOST:
                types = {name: placement.carrier(dtype) for name, dtype in types.items()}
            return {name: tf.zeros([0], dtype) for name, dtype in types.items()}

    def as_batch(self, flat: Sequence[tf.Tensor]) -> Batch:
        batch = dict(zip(self._spec, flat, strict=True))
        for name, spec in self._spec.items():
            if batch[name].dtype != spec.dtype:
                with tf.device(self.end):
                    batch[name] = placement.as_type(batch[name], spec.dtype)
        return batch


def _sent(layout: Layout, device: str, batch: Batch) -> Batch:
    parcel = arrival.sent_from_host(layout, batch, device)
    with tf.device(device):
        arrived = placement.carried(layout.unpack(parcel))
    return lanes.staying_put(arrived)
