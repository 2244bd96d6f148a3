"""Keras's step on its JAX backend: the consumer behind `fit`, `evaluate` and `predict` there."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from gpupipe.base.lanes import keras_lanes
from gpupipe.base.lanes.keras_lanes import Model, keras
from gpupipe.device import placement
from gpupipe.host.built import Built
from gpupipe.host.route_calls import Inspect
from gpupipe.training.jax.route import JaxRoute
from gpupipe.training.keras.examples import Examples
from gpupipe.training.keras.replicas import Replicas
from gpupipe.transforms.base import Batch


class JaxStep(JaxRoute):
    """As a `ModelStep` and its `StepConsumer` in one."""

    def __init__(self, model: Model, kind: str, built: Built, examples: Examples) -> None:
        examples.require_among(built)
        super().__init__(built, _sharding(), examples, examples.names())
        self.model, self.kind, self.examples = model, kind, examples
        self.replicas, self.devices = Replicas(model), [placement.find_device(None)]
        self.has_run = False
        self._inspect: Inspect | None = None

    def consumer(
        self, has_trained: Callable[[], bool], inspect: Inspect | None, stand_in: Any = None
    ) -> JaxStep:
        self._inspect = inspect
        return self

    def made_of(self, batch: Batch) -> list[Any]:
        """Keras's metrics would count padding, so that is left out."""
        is_real = np.asarray(batch["index"]) >= 0
        rows = slice(None) if is_real.all() else is_real
        if self._inspect:
            self._inspect(batch)
        own = {name: np.asarray(batch[name])[rows] for name in ("index", "key")}
        return [_Turn(self.run, self.augmented(batch, rows), own)] if is_real.any() else []

    def run(self, data: Any) -> Any:
        if not self.has_run:
            keras_lanes.build_for_replicas(self.model, data)
        self.has_run = True
        result = keras_lanes.jax_step(self.model, self.kind, self._function, data)
        if self.kind != "predict":
            return result
        with tf.device(placement.HOST):
            return (jax.tree.map(lambda each: tf.constant(np.asarray(each)), result),)

    @functools.cached_property
    def _function(self) -> Any:
        return keras_lanes.single_step_function(self.model, self.kind)


@dataclass(eq=False)
class _Turn:
    step: Callable[[Any], Any]
    data: Any
    own: dict[str, np.ndarray]

    def run(self, most: int = 1) -> Any:
        return self.step(self.data)

    def on_host(self, name: str) -> np.ndarray:
        return self.own[name]


def _sharding() -> Any:
    """That of `keras.distribution`, if one is set."""
    distribution = keras.distribution.distribution()
    return distribution and distribution.get_data_layout([None]).backend_layout
