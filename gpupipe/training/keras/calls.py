"""The one call that a Keras step makes: it trains on the batch in hand, and brings the next.

The next batch is taken from the host first and uploaded while the model computes. So Python always
knows the coming batch's size and position, and a batch that fails does so before any training.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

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
from gpupipe.training.keras.slots import Slots
from gpupipe.training.keras.step import ModelStep
from gpupipe.transforms.base import Batch

Parcels = tuple[Parcel, ...]


class Steps(NamedTuple):
    """What a call did."""

    logs: Any  # the last step's
    following: Load  # on the devices, and not yet trained on
    progress: tf.Tensor  # int64: the steps taken, and the largest `USED` of their batches
    waited: tf.Tensor  # seconds


def calls_for(step: ModelStep, host: HostDatasets, speed: Speed, keeps_all: bool) -> StepCalls:
    """Made once, and kept on the step. With `keeps_all`, each whole host batch can be looked at."""
    own = step.calls.setdefault(host, {})
    if keeps_all not in own:
        own[keeps_all] = StepCalls(step, host, speed, keeps_all)
    return own[keeps_all]


class StepCalls:
    """A step's functions for one host half, which they don't keep alive."""

    def __init__(self, step: ModelStep, host: HostDatasets, speed: Speed, keeps_all: bool) -> None:
        self._step, plan, whole = step, host.plan, host.batch_spec
        self._size, self._views = plan.recipe.batch_size, plan.augmentation.views
        # Whether a call can take several steps. Python must see each prediction or inspected batch.
        self.loops = keras_lanes.steps_per_execution(step.model) > 1
        self.loops &= not (step.kind == "predict" or step.is_eager or keeps_all)
        layout = Layout.of(
            entries_for(step.inputs, host.augmentation, whole), crosses=not step.on_host
        )
        self._host_arrival = arrival.Arrival(layout, step.augmenter.gathering_from(host.store))
        self._arrival, self._rows = self._host_arrival, step.rows
        if step.on_host:
            self._arrival = arrival.Arrival(Layout.of(step.inputs, crosses=True), None)
            self._rows = step.rows and step.rows * plan.augmentation.views
        staying = list(whole) if keeps_all else ["index", "key"] * (step.kind == "predict")
        devices = [HOST] * len(step.devices) if step.on_host else step.devices
        self.ending = Ending(layout, staying, devices, True, max(speed.device_prefetch - 1, 1))
        # While a call waits for a batch, this holds its `Steps.progress` so far. Else it holds -1.
        self._waiting = lanes.eagerly(_host_variable)
        self._slots: list[Slots] = []  # a traced function doesn't keep its variables alive
        self._traced: dict[Callable[..., Any], Any] = {}

    def fetch(self, iterator: tf.data.Iterator) -> Load:
        """The next load on its devices, with no step. A pass begins with this."""
        return self._call(StepCalls._fetch, iterator)

    def step(self, parcels: Parcels) -> Any:
        """A step that brings no batch."""
        return self._call(StepCalls._one, parcels)

    def steps(self, iterator: tf.data.Iterator, parcels: Parcels, most: int) -> Steps:
        """Up to `most` steps. It stops early at a batch that isn't full, or at an epoch's end."""
        limit = [_on_host(most)] if self.loops else []
        return self._call(StepCalls._steps, iterator, parcels, *limit)

    def steps_in_block(self, block: Parcels, size: int, first: int, count: int) -> Any:
        """Steps on a block of `size` batches that lies on the devices, so that nothing is sent."""
        return self._call(StepCalls._in_block, block, _on_host(size, first, count))

    def progress_if_waiting(self) -> list[int] | None:
        """After a failed call: its `Steps.progress`, or None if it was the model that failed."""
        progress = self._waiting.numpy().tolist()
        self._waiting.assign([-1, -1])
        return None if progress[0] < 0 else progress

    def parcel_of(self, batch: Batch) -> Parcel:
        """A host batch, as the first replica would get it."""
        with tf.device(HOST):
            return self._sent((self.ending.layout.pack(batch),), tf.constant(True))[0]

    def one_sample_for_all(self, parcel: Parcel, row: int) -> Parcels:
        rows = len(next(iter(parcel.values())))
        apart = rows // self._views if self._step.on_host else rows  # each view has a row for it
        first = {name: values[row::apart] for name, values in parcel.items()}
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
            specs = _any_rows(given)
            self._traced[method] = traced(self._staying_put, method).get_concrete_function(*specs)
        return lanes.call_unchecked(self._traced[method], given)

    def _staying_put(self, method: Callable[..., Any], *given: Any) -> Any:
        return lanes.staying_put(method(self, *given))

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
        with tf.device(HOST):
            mark, stays = tf.constant([0, self._size], tf.int64), blank(iterator.element_spec.stays)
            start = Load(mark, parcels, stays), tf.zeros([2], tf.int64), tf.zeros([], tf.float64)
        if not self.loops:
            return self._step_and_fetch(iterator, *start)
        on_host = tf.nest.map_structure(lambda _: HOST, start)
        slots = Slots(_any_rows(start), (on_host[0]._replace(parcels=self._places), *on_host[1:]))
        self._slots.append(slots)
        slots.put(start)

        def goes_on(_: Any) -> tf.Tensor:
            load, progress, _ = slots.get()
            with tf.device(HOST):
                has_room = progress[0] < tf.cast(most[0][0], tf.int64)
                return has_room & tf.equal(load.mark[1], self._size)

        def one(_: Any) -> Any:
            logs, *state = self._step_and_fetch(iterator, *slots.get())
            slots.put(tuple(state))
            return logs

        return Steps(self._last_logs(goes_on, one), *slots.take())

    def _step_and_fetch(
        self, iterator: tf.data.Iterator, load: Load, progress: tf.Tensor, waited: tf.Tensor
    ) -> Steps:
        following, seconds, has_it = self._waited_for(iterator, progress)
        with tf.device(HOST):
            progress = tf.stack([progress[0] + 1, tf.maximum(progress[1], load.mark[0])])
            waited += seconds
        with tf.control_dependencies([has_it]):
            logs = self._one(load.parcels)
        return Steps(logs, self._uploaded(following), progress, waited)

    def _waited_for(
        self, iterator: tf.data.Iterator, progress: tf.Tensor
    ) -> tuple[Load, tf.Tensor, tf.Operation]:
        """The next load, the seconds that it took, and an op that runs only if it came."""
        with tf.device(HOST):
            with tf.control_dependencies([self._waiting.assign(progress, read_value=False)]):
                asked = _seconds()
            with tf.control_dependencies([asked]):
                load = next_load(iterator)
            with tf.control_dependencies([load.mark]):
                has_it = self._waiting.assign(tf.constant([-1, -1], tf.int64), read_value=False)
                return load, _seconds() - asked, has_it

    def _in_block(self, block: Parcels, numbers: tf.Tensor) -> Any:
        with tf.device(HOST):
            size, first, count = tf.unstack(numbers, 3)

        def one(block: Parcels, place: tf.Tensor) -> Any:
            parcels = []
            for parcel, device in zip(block, self._step.devices, strict=True):
                with tf.device(device):
                    rows = tf.shape(next(iter(parcel.values())))[0] // size
                    parcels.append(arrival.rows_from(parcel, place * rows, rows))
            return self._one(tuple(parcels))

        if not self.loops:
            return one(block, first)
        slots = Slots(_any_rows(block), self._places)
        self._slots.append(slots)
        slots.put(block)
        logs = self._last_logs(lambda n: n < count, lambda n: one(slots.get(), first + n))
        slots.take()
        return logs

    @property
    def _places(self) -> tuple[dict[str, str], ...]:
        """The device of each tensor of the replicas' parcels."""
        names = self._arrival.layout.spec()
        return tuple(dict.fromkeys(names, device) for device in self._step.devices)

    def _last_logs(
        self, goes_on: Callable[[tf.Tensor], tf.Tensor], step: Callable[[tf.Tensor], Any]
    ) -> Any:
        """Loops over steps. Both functions are told how many have been taken."""
        logs = self._step.function.get_concrete_function().structured_outputs
        return tf.while_loop(
            lambda taken, _: goes_on(taken),
            lambda taken, _: (taken + 1, step(taken)),
            (0, tf.nest.map_structure(lambda value: tf.zeros([], value.dtype), logs)),
            (tf.TensorShape([]), tf.nest.map_structure(lambda _: tf.TensorShape(None), logs)),
            parallel_iterations=1,
        )[1]


def _only(names: Any, batch: Batch) -> Batch:
    return {name: batch[name] for name in names}


def _any_rows(values: Any) -> Any:
    def spec(value: Any) -> tf.TypeSpec:
        if isinstance(value, tf.data.Iterator) or not value.shape.rank:
            return tf.type_spec_from_value(value)
        return tf.TensorSpec([None, *value.shape[1:]], value.dtype)

    return tf.nest.map_structure(spec, values)


def _seconds() -> tf.Tensor:
    if lanes.wants_determinism():  # under which TensorFlow's own clock refuses to run
        return tf.reshape(tf.numpy_function(time.time, [], tf.float64), [])
    return tf.timestamp()


def _on_host(*numbers: int) -> tf.Tensor:
    with tf.device(HOST):
        return tf.constant(numbers, tf.int32)


def _host_variable() -> tf.Variable:
    with tf.device(HOST):
        return tf.Variable([-1, -1], dtype=tf.int64, trainable=False)
