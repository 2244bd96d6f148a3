"""The form in which a batch crosses to a device: large entries alone, and the rest together.

Each copy has a fixed cost, which for a label or a key is far more than that of its bytes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import tensorflow as tf

from gpupipe.base import buffers
from gpupipe.device import placement, words
from gpupipe.transforms.base import Batch

Parcel = dict[str, tf.Tensor]  # like a batch, each of its tensors has a row for each sample

_SMALL = "_small"


@dataclass(frozen=True)
class Layout:
    """How batches with these numeric entries become parcels, and batches again."""

    alone: Mapping[str, tf.TensorSpec]  # each for one sample
    together: Mapping[str, tf.TensorSpec]

    @classmethod
    def of(cls, batch: Mapping[str, tf.TensorSpec], crosses: bool) -> Layout:
        """With `crosses` false the batch stays on the host, where packing would gain nothing."""
        alone: dict[str, tf.TensorSpec] = {}
        together: dict[str, tf.TensorSpec] = {}
        for name, spec in sorted(batch.items()):
            is_small = spec.shape[1:].num_elements() and not buffers.is_large(
                spec.shape, spec.dtype
            )
            group = together if crosses and is_small and spec.dtype.size <= 8 else alone
            group[name] = tf.TensorSpec(spec.shape[1:], spec.dtype)
        return cls(alone, together)

    def spec(self, rows: int | None = None) -> dict[str, tf.TensorSpec]:
        """A parcel's."""
        specs = {
            name: tf.TensorSpec([rows, *row.shape], placement.carrier(row.dtype))
            for name, row in self.alone.items()
        }
        small = tf.TensorSpec([rows, sum(map(words.width, self.together.values()))], tf.int64)
        return specs | {_SMALL: small} if self.together else specs

    def pack(self, batch: Batch) -> Parcel:
        parcel = placement.carried({name: batch[name] for name in self.alone})
        if self.together:
            parcel[_SMALL] = tf.concat([words.of_tensor(batch[name]) for name in self.together], 1)
        return parcel

    def unpack(self, parcel: Parcel) -> Batch:
        batch = {k: placement.as_type(parcel[k], row.dtype) for k, row in self.alone.items()}
        start = 0
        for name, row in self.together.items():
            stop = start + words.width(row)
            batch[name], start = words.as_rows(parcel[_SMALL][:, start:stop], row), stop
        return batch
