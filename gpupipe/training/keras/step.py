"""Keras's step with the device stage in front of it, and the batches that it takes."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge, lanes
from gpupipe.base.lanes import keras_lanes
from gpupipe.base.lanes.keras_lanes import Model
from gpupipe.base.tracing import traced
from gpupipe.device import placement
from gpupipe.device.augmenter import ROW
from gpupipe.device.contract import warn_if_target_is_spoilt
from gpupipe.errors import warn
from gpupipe.host.built import Built
from gpupipe.training.keras.examples import Examples
from gpupipe.training.keras.replicas import Replicas
from gpupipe.transforms.base import Batch


@dataclass(frozen=True)
class Parts:
    """A batch without its padding, shared out among the replicas."""

    batches: tuple[Batch, ...]
    indices: list[np.ndarray]  # each replica's samples; one with none runs on a stand-in

    @property
    def idle(self) -> list[int]:
        return [replica for replica, index in enumerate(self.indices) if not len(index)]


def step_for(model: Model, kind: str, built: Built, examples: Examples) -> ModelStep:
    """A step that is traced once, and kept until the model is compiled again or the loader goes."""
    own = vars(keras_lanes.keras_function(model, kind))
    steps = own.setdefault("_gpupipe_steps", weakref.WeakKeyDictionary()).setdefault(built.host, {})
    key = (repr(examples), bool(model.jit_compile), bool(model.run_eagerly))
    if key not in steps:
        steps[key] = ModelStep(model, kind, built, examples)
    return steps[key]


class ModelStep:
    """One `"train"`, `"test"` or `"predict"` step. It doesn't keep its loader alive."""

    def __init__(self, model: Model, kind: str, built: Built, examples: Examples) -> None:
        self._model, self._kind, self.examples = model, kind, examples
        self.replicas = replicas = Replicas(model)
        self._augmenter = augmenter = built.augmenter
        self._on_host = built.speed.device is not None and built.device == placement.HOST
        default = placement.find_device(None) if self._on_host else built.device
        self.devices = replicas.devices or [default]

        specs = {name: s for name, s in built.batch_spec.items() if s.dtype != tf.string}
        augmented = lanes.eagerly(lambda: augmenter(bridge.blank(specs)))
        examples.check(augmented)
        warn_if_target_is_spoilt(built.plan.stage, tf.nest.flatten(examples.y))
        needed = {ROW, *built.plan.stage.inputs(specs), *examples.names()}
        self._host_specs = {name: spec for name, spec in specs.items() if name in needed}

        rows = _rows_of_each(built, replicas.count)
        self._size_is_traced = rows is not None or model.run_eagerly
        self._full = built.recipe.batch_size / replicas.count
        augmented_specs = _resized(
            {name: augmented[name] for name in examples.names()},
            rows and rows * built.plan.stage.views,
        )
        if keras_lanes.MIRRORS_WRONGLY and replicas.strategy.num_replicas_in_sync > 1:
            warn(
                "With several replicas, Keras 3.0 to 3.9 log wrong losses and metrics, and the "
                "earliest of them don't average the gradients. The same goes for model.fit. "
                'In gpupipe\'s folder, run: pip install ".[replicas]"'
            )
        if replicas.distributed:
            one_row = bridge.blank(_resized(augmented_specs, rows or 1))
            keras_lanes.build_for_replicas(model, examples(one_row))
        self.function = self._function(
            augmented_specs if self._on_host else _resized(self._host_specs, rows)
        )

    def __call__(self, parts: Parts) -> Any:
        """The logs, or for `"predict"` each replica's outputs."""
        if self._kind == "predict":
            return self.function(parts.batches)
        model, replicas = self._model, self.replicas
        shares = [] if self._size_is_traced else [len(own) / self._full for own in parts.indices]
        with replicas.uncounted(model, parts.idle), replicas.weighted(model, shares):
            return self.function(parts.batches)

    def preparer(self, stand_in: Callable[[], Batch] | None = None) -> Callable[[Batch], Any]:
        """What makes `Parts` of host batches, in the feeder's thread.

        A replica with no samples must still take the step. Many layers and losses turn an empty
        batch into NaN, so it repeats the latest sample; failing that `stand_in`'s, or zeros.
        """
        latest: Batch | None = None

        def prepare(whole: Batch) -> Parts:
            nonlocal latest
            index = whole["index"].numpy()
            indices = np.array_split(index[index >= 0], self.replicas.count)
            if len(indices[0]):
                latest = whole
            elif latest is None:
                latest = stand_in() if stand_in else bridge.blank(self._host_specs)
            batches, start = [], 0
            for own, device in zip(indices, self.devices, strict=True):
                rows = (whole, start, len(own)) if len(own) else (latest, 0, 1)
                batches.append(placement.upload(device, self._part(*rows)))
                start += len(own)
            return Parts(tuple(batches), indices)

        return prepare

    def _part(self, whole: Batch, start: int, count: int) -> Batch:
        part = {name: whole[name] for name in self._host_specs}
        if count < part["key"].shape[0]:
            part = placement.rows_of(part, start, start + count)
        with tf.device(placement.HOST):
            if self._on_host:
                augmented = self._augmenter(part)
                part = {name: augmented[name] for name in self.examples.names()}
            return {k: placement.as_type(v, placement.carrier(v.dtype)) for k, v in part.items()}

    def _function(self, specs: dict[str, tf.TensorSpec]) -> Callable[[tuple[Batch, ...]], Any]:
        model, kind, replicas = self._model, self._kind, self.replicas
        run, counter = replicas.strategy.run, keras_lanes.step_counter(model, kind)
        augmenter, examples = None if self._on_host else self._augmenter, self.examples

        @tf.autograph.experimental.do_not_convert
        def augment(carried: Batch) -> Any:
            batch = {name: placement.as_type(v, specs[name].dtype) for name, v in carried.items()}
            return examples(augmenter(batch) if augmenter else batch)

        def model_step(data: Any) -> Any:
            if counter is not None:
                counter.assign_add(1)
            return getattr(model, f"{kind}_step")(data)

        def on_replicas(data: Any) -> Any:
            return run(model_step, (data,))

        lone = len(replicas.devices) == 1
        # The stage stays outside the model's compiled part, and so on its own engine.
        if model.jit_compile and not model.run_eagerly:
            if replicas.strategy.num_replicas_in_sync > 1:
                model_step = _traced(model_step, jit_compile=True)
            else:
                on_replicas = _traced(on_replicas, jit_compile=True)

        def step(batches: tuple[Batch, ...]) -> Any:
            data = run(augment, (replicas.spread(batches),))
            # What is compiled around a lone replica must be on that replica's device.
            with tf.device(replicas.devices[0]) if lone else contextlib.nullcontext():
                result = on_replicas(data)
            if kind == "predict":
                return replicas.strategy.experimental_local_results(result)
            return replicas.average(result)

        if model.run_eagerly:
            return step
        # One signature for all sizes: workers that retraced apart would never meet again.
        taken = {k: tf.TensorSpec(s.shape, placement.carrier(s.dtype)) for k, s in specs.items()}
        return _traced(step, input_signature=[(taken,) * replicas.count])


def _traced(function: Callable[..., Any], **options: Any) -> Any:
    return traced(function, autograph=keras_lanes.AUTOGRAPH, **options)


def _resized(entries: dict[str, Any], rows: int | None) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec([rows, *e.shape[1:]], e.dtype) for name, e in entries.items()}


def _rows_of_each(built: Built, replicas: int) -> int | None:
    """How many samples a replica gets, if that is the same in every step."""
    plan = built.plan
    if built.recipe.remainder == "drop":
        full = not plan.skips or built.recipe.shard[1] == 1
    else:
        together = built.recipe.batch_size * built.recipe.shard[1]
        full = not plan.skips and plan.size is not None and plan.size % together == 0
    return (
        built.recipe.batch_size // replicas
        if full and built.recipe.batch_size % replicas == 0
        else None
    )
