"""The one call that a Keras step makes: it trains on the batch in hand, and brings the next.

The next batch is taken from the host first and uploaded while the model computes. So Python always
knows the coming batch's size and position, and a batch that fails does so before any training.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.bridge import blank
from gpupipe.base.lanes import HOST, keras_lanes
from gpupipe.base.tracing import traced
from gpupipe.device import arrival, placement
from gpupipe.device.parcel import Layout, Parcel
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.ending import Ending, Load, entries_for, next_load
from gpupipe.plan.settings import Speed
from gpupipe.transforms.base import Batch

if TYPE_CHECKING:
    from gpupipe.training.keras.step import ModelStep

Parcels = tuple[Parcel, ...]


class Steps(NamedTuple):
    """What a call did."""

    logs: Any  # the last step's
    following: Load  # on the devices, and not yet trained on
    progress: tf.Tensor  # int64: the steps taken, and the largest `USED` of the batches it brought
    waited: tf.Tensor  # seconds


class StepCalls:
    """A step's functions for one host half, which they don't keep alive."""

    def __init__(self, step: ModelStep, host: HostDatasets, speed: Speed, keeps_all: bool) -> None:
        self._step, plan, whole = step, host.plan, host.batch_spec(speed)
        self._size, self._views = plan.recipe.batch_size, plan.stage.views
        self._loops = keras_lanes.steps_per_execution(step.model) > 1 and step.kind != "predict"
        layout = Layout.of(entries_for(step.inputs, plan.stage, whole), crosses=not step.on_host)
        self._host_arrival = arrival.Arrival(layout, step.augmenter.gathering_from(plan.store))
        self._arrival, self._rows = self._host_arrival, step.rows
        if step.on_host:
            self._arrival = arrival.Arrival(Layout.of(step.inputs, crosses=True), None)
            self._rows = step.rows and step.rows * plan.stage.views
        staying = list(whole) if keeps_all else ["index", "key"] * (step.kind == "predict")
        devices = [HOST] * len(step.devices) if step.on_host else step.devices
        self.ending = Ending(layout, staying, devices, True, max(speed.device_prefetch - 1, 1))
        # While a call waits for a batch, this holds its `Steps.progress` so far. Else it holds -1.
        self._waiting = lanes.eagerly(_host_variable)
        self._traced: dict[Callable[..., Any], Any] = {}

    def fetch(self, iterator: tf.data.Iterator) -> Load:
        """The next load on its devices, with no step. A pass begins with this."""
        return self._call(StepCalls._fetch, iterator)

    def step(self, parcels: Parcels) -> Any:
        """A step that brings no batch."""
        return self._call(StepCalls._one, parcels)

    def steps(self, iterator: tf.data.Iterator, parcels: Parcels, most: int) -> Steps:
        """Up to `most` steps. It stops early at a batch that isn't full, or at an epoch's end."""
        return self._call(StepCalls._steps, iterator, parcels, *self._numbers(most)[: self._loops])

    def steps_in_block(self, block: Parcels, size: int, first: int, count: int) -> Any:
        """Steps on a block of `size` batches that lies on the devices, so that nothing is sent."""
        return self._call(StepCalls._in_block, block, *self._numbers(size, first, count))

    def progress_if_waiting(self) -> list[int] | None:
        """After a failed call: its `Steps.progress`, or None if it was the model that failed."""
        progress = self._waiting.numpy().tolist()
        self._waiting.assign([-1, -1])
        return None if progress[0] < 0 else progress

    def parcel_of(self, batch: Batch) -> Parcel:
        """A host batch, as the first replica would get it."""
        with tf.device(HOST):
            return self._sent((self.ending.layout.pack(batch),), tf.constant(True))[0]

    def first_sample_for_all(self, parcel: Parcel) -> Parcels:
        rows = len(next(iter(parcel.values())))
        step = rows // self._views if self._step.on_host else rows  # each view has a row for it
        first = {name: values[::step] for name, values in parcel.items()}
        return arrival.upload([first] * len(self._step.devices), self._step.devices)

    def blank(self) -> Batch:
        """One sample of zeros."""
        layout = self.ending.layout
        return layout.unpack(blank(layout.spec(1)))

    def _call(self, method: Callable[..., Any], *given: Any) -> Any:
        if self._step.is_eager:
            return method(self, *given)
        if method not in self._traced:
            if method is not StepCalls._fetch:
                self._step.function.get_concrete_function()  # which makes the optimiser's variables
            specs = tf.nest.map_structure(_any_rows, given)
            self._traced[method] = traced(self._staying_put, method).get_concrete_function(*specs)
        return lanes.call_unchecked(self._traced[method], given)

    def _staying_put(self, method: Callable[..., Any], *given: Any) -> Any:
        return lanes.staying_put(method(self, *given))

    @staticmethod
    @functools.lru_cache(4)
    def _numbers(*values: int) -> tuple[tf.Tensor]:
        with tf.device(HOST):
            return (tf.constant(values, tf.int32),)

    def _fetch(self, iterator: tf.data.Iterator) -> Load:
        with tf.device(HOST):
            return self._uploaded(next_load(iterator))

    def _uploaded(self, load: Load) -> Load:
        with tf.device(HOST):
            return load._replace(parcels=self._sent(load.parcels, load.mark[1] > 0))

    def _sent(self, parcels: Parcels, has_samples: tf.Tensor) -> Parcels:
        step, layout = self._step, self._arrival.layout
        if not step.on_host:
            return arrival.upload(parcels, step.devices[: len(parcels)])

        def augmented(parcel: Parcel, device: str) -> Parcel:
            with tf.device(HOST):
                batch = tf.cond(
                    has_samples,
                    lambda: _only(step.inputs, self._host_arrival(parcel, step.rows)),
                    lambda: layout.unpack(blank(layout.spec())),
                )
            return arrival.sent_from_host(layout, batch, device)

        return tuple(map(augmented, parcels, step.devices))

    def _one(self, parcels: Parcels) -> Any:
        step, replicas = self._step, self._step.replicas

        @tf.autograph.experimental.do_not_convert
        def inputs(parcel: Parcel) -> Batch:
            with placement.scope(step.devices[0]):
                return placement.carried(_only(step.inputs, self._arrival(parcel, self._rows)))

        batches = replicas.strategy.run(inputs, (replicas.spread(parcels),))
        return step.function(replicas.strategy.experimental_local_results(batches))

    def _steps(self, iterator: tf.data.Iterator, parcels: Parcels, *most: tf.Tensor) -> Steps:
        def one(parcels: Parcels, progress: tf.Tensor, waited: tf.Tensor) -> Steps:
            with tf.device(HOST):
                with tf.control_dependencies([self._waiting.assign(progress, read_value=False)]):
                    asked = tf.timestamp()
                with tf.control_dependencies([asked]):
                    load = next_load(iterator)
                with tf.control_dependencies([load.mark]):
                    waited += tf.timestamp() - asked
                    has_it = self._waiting.assign(tf.constant([-1, -1], tf.int64), read_value=False)
                progress += [1, 0]
            following = self._uploaded(load)
            with tf.control_dependencies([has_it]):
                return Steps(self._one(parcels), following, progress, waited)

        with tf.device(HOST):
            start = tf.zeros([2], tf.int64), tf.zeros([], tf.float64)
        if not most:
            return one(parcels, *start)

        def goes_on(logs: Any, load: Load, progress: tf.Tensor, waited: tf.Tensor) -> tf.Tensor:
            with tf.device(HOST):
                has_room = progress[0] < tf.cast(most[0][0], tf.int64)
                return has_room & tf.equal(load.mark[1], self._size)

        def body(logs: Any, load: Load, progress: tf.Tensor, waited: tf.Tensor) -> Steps:
            with tf.device(HOST):
                progress = tf.maximum(progress, load.mark[0] * tf.constant([0, 1], tf.int64))
            return one(load.parcels, progress, waited)

        with tf.device(HOST):
            stays = blank(iterator.element_spec.stays)
            mark = tf.constant([0, self._size], tf.int64)
        state = Steps(
            self._no_logs(), Load(mark, arrival.upload(parcels, self._step.devices), stays), *start
        )
        shapes = tf.nest.map_structure(lambda value: _any_rows(value).shape, state)
        shapes = shapes._replace(logs=tf.nest.map_structure(_any_shape, state.logs))
        return tf.while_loop(goes_on, body, state, shapes, parallel_iterations=1)

    def _in_block(self, block: Parcels, numbers: tf.Tensor) -> Any:
        with tf.device(HOST):
            size, first, count = tf.unstack(numbers, 3)

        def one(place: tf.Tensor) -> Any:
            parcels = []
            for parcel, device in zip(block, self._step.devices, strict=True):
                with tf.device(device):
                    rows = tf.shape(next(iter(parcel.values())))[0] // size
                    parcels.append(arrival.rows_from(parcel, place * rows, rows))
            return self._one(tuple(parcels))

        if not self._loops or self._step.is_eager:
            return one(first)
        logs = self._no_logs()
        return tf.while_loop(
            lambda place, _: place < first + count,
            lambda place, _: (place + 1, one(place)),
            (first, logs),
            (first.shape, tf.nest.map_structure(_any_shape, logs)),
            parallel_iterations=1,
        )[1]

    def _no_logs(self) -> Any:
        """What stands for the logs before a loop's first step."""
        logs = self._step.function.get_concrete_function().structured_outputs
        return tf.nest.map_structure(lambda value: tf.zeros([], value.dtype), logs)


def _only(names: Any, batch: Batch) -> Batch:
    return {name: batch[name] for name in names}


def _any_rows(value: Any) -> tf.TypeSpec:
    if not tf.is_tensor(value) or isinstance(value, tf.data.Iterator):
        return tf.type_spec_from_value(value)
    return tf.TensorSpec([None, *value.shape[1:]] if value.shape.rank else [], value.dtype)


def _any_shape(_: tf.Tensor) -> tf.TensorShape:
    return tf.TensorShape(None)


def _host_variable() -> tf.Variable:
    with tf.device(HOST):
        return tf.Variable([-1, -1], dtype=tf.int64, trainable=False)
