"""The one call that a loader makes for a batch: take it, upload it, and augment it.

In a block, that call gives the first batch, and each later one is cut out on the device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.lanes import HOST
from gpupipe.base.tracing import traced
from gpupipe.device import arrival, placement
from gpupipe.device.augmenter import CheckedAugmenter
from gpupipe.device.parcel import Layout, Parcel
from gpupipe.device.results import Results
from gpupipe.host.conveyor import Conveyor, Delivery, Span
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.ending import Ending, Load, entries_for, next_load
from gpupipe.host.feeder import Group
from gpupipe.host.source_boxes import DRAWN
from gpupipe.transforms.base import Batch

Inspect = Callable[[Batch], None]
Flat = list[tf.Tensor]


class RouteCalls:
    """A `Route`'s functions for one host half, which they don't keep alive."""

    def __init__(
        self,
        host: HostDatasets,
        augmenter: CheckedAugmenter,
        device: str,
        names: Collection[str] | None,
        inspect: Inspect | None,
    ) -> None:
        plan, spec = host.plan, host.batch_spec
        self._device, self._inspect = device, inspect
        self._size, self._views = plan.recipe.batch_size, plan.augmentation.views
        self._rows = self._size * (host.blocks.size if host.blocks else 1)  # of a full element
        self._is_compiled = host.blocks is not None and augmenter.engine_name == "xla"

        spec = spec if names is None else entries_for(names, host.augmentation, spec)
        numbers = {name: each for name, each in spec.items() if each.dtype != tf.string}
        layout = Layout.of(numbers, crosses=device != HOST)
        self._text = sorted(spec.keys() - numbers.keys())
        self._per_view = host.schema.along("view")
        self._parcel_names = list(layout.spec())
        self._arrival = arrival.Arrival(layout, augmenter)
        staying = list(spec) if inspect else [*self._text, "key"]
        self.ending = Ending(layout, staying, [device], drops_padding=names is not None)

        made = augmenter.result_spec(numbers)
        wanted = {name: each for name, each in made.items() if names is None or name in names}
        self._results = Results(wanted, device, HOST if names else placement.end_for(device))
        self._reuses_memory = host.blocks is None and augmenter.recycles(made["image"])
        self._starts: dict[int, tf.Tensor] = {}
        self._first: Callable[..., Flat] | None = None

    def take(self, conveyor: Conveyor) -> Flat:
        """The call itself, which may fail and be made again."""
        iterator = conveyor.iterator
        self._first = self._first or self._traced_first(iterator.element_spec)
        handle = tf.nest.flatten(iterator, expand_composites=True)
        return self._first(*handle, self._start(conveyor.place))

    def deliver(self, conveyor: Conveyor, taken: Flat) -> Group:
        """The batches of the element that `take` gave."""
        values = iter(taken)
        span = conveyor.advance(*next(values).numpy().tolist())
        if not span.places:
            return span.after
        parcel = {name: next(values) for name in self._parcel_names}
        stays = {name: next(values) for name in self.ending.staying}
        first = list(values)
        if self._inspect:
            self._inspect(stays)
        if span.in_block:
            on_host = {name: each.numpy() for name, each in stays.items()}
            second = self._start(span.places[0] + 1)
            return self._block(span, list(parcel.values()), on_host, first, second)
        if span.samples != self._rows or self._reuses_memory:
            # Another size needs a compile of its own or padding, which the augmenter sees to.
            with tf.device(self._device):
                first = list(self._results.returned(self._arrival(parcel)).values())
        return [(self._batch(first, stays), span.after)]

    def _block(
        self, span: Span, block: Flat, stays: Mapping[str, Any], results: Flat, start: tf.Tensor
    ) -> Iterator[Delivery]:
        """Each later batch is made only when it is asked for, and nothing is sent for it."""
        for place in span.places:
            if place > span.places[0]:
                with tf.device(self._device):
                    start, *results = self._later(start, *block)
            rows = slice(place * self._size, (place + 1) * self._size)
            own = {name: values[rows] for name, values in stays.items()}
            yield self._batch(results, own), span.position(place)

    def _batch(self, results: Sequence[tf.Tensor], stays: Mapping[str, Any]) -> Batch:
        batch = self._results.as_batch(results)
        for name in self._text:
            batch[name] = text = stays[name]
            if self._views > 1 or not tf.is_tensor(text):
                views = np.swapaxes(text, 0, 1) if name in self._per_view else [text] * self._views
                with tf.device(HOST):
                    batch[name] = tf.constant(np.concatenate(views), tf.string)
        return DRAWN.noting(batch, stays["key"])

    def _start(self, place: int) -> tf.Tensor:
        """A batch's first row in a block, where the function that cuts it out reads that."""
        if place not in self._starts:
            device, dtype = (self._device, tf.int64) if self._is_compiled else (HOST, tf.int32)
            with tf.device(device):
                self._starts[place] = tf.identity(tf.constant(place * self._size, dtype))
        return self._starts[place]

    @functools.cached_property
    def _from_block(self) -> Any:
        """From a batch's first row and the block, to the next one's and the results."""

        def from_block(start: tf.Tensor, *block: tf.Tensor) -> tuple[tf.Tensor, Batch]:
            with tf.device(self._device):
                whole = dict(zip(self._parcel_names, block, strict=True))
                parcel = arrival.rows_from(whole, start, self._size)
                results = self._results.returned(self._arrival(parcel, self._size))
            with tf.device(self._device if self._is_compiled else HOST):
                following = start + self._size
            return lanes.staying_put((following, results))

        specs = self._arrival.layout.spec(self._rows).values()
        trace = traced(from_block, jit_compile=self._is_compiled).get_concrete_function
        return trace(tf.TensorSpec([], self._start(0).dtype), *specs)

    @functools.cached_property
    def _later(self) -> Callable[..., Flat]:
        return lanes.as_an_op(self._from_block)

    def _traced_first(self, element: Load) -> Callable[..., Flat]:
        from_block = self._from_block if self._rows > self._size else None

        def augmented(parcel: Parcel, start: tf.Tensor) -> Batch:
            with tf.device(self._device):
                if from_block is None:
                    return self._results.returned(self._arrival(parcel, self._rows))
                block = arrival.with_rows(parcel, self._rows)
                return placement.carried(from_block(start, *map(block.get, self._parcel_names))[1])

        def first(iterator: tf.data.Iterator, start: tf.Tensor) -> Flat:
            with tf.device(HOST):
                load = next_load(iterator)
                is_full = tf.equal(load.mark[1], self._rows)
            (parcel,) = arrival.upload(load.parcels, [self._device])
            flat = [load.mark, *map(parcel.get, self._parcel_names)]
            flat += map(load.stays.get, self.ending.staying)
            if not self._reuses_memory:
                with tf.device(self._results.end):
                    made = tf.cond(is_full, lambda: augmented(parcel, start), self._results.none)
                flat += tf.nest.flatten(made)
            return lanes.staying_put(flat)

        specs = tf.data.IteratorSpec(element), tf.TensorSpec([], self._start(0).dtype)
        return lanes.as_an_op(traced(first).get_concrete_function(*specs))
