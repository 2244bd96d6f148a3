"""Keras's step for a loader's batches: the consumer behind `fit`, `evaluate` and `predict`."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gpupipe.base import bridge, lanes
from gpupipe.base.lanes import keras_lanes
from gpupipe.base.lanes.keras_lanes import Model
from gpupipe.base.tracing import traced
from gpupipe.device import placement
from gpupipe.host.built import Built
from gpupipe.host.datasets import HostDatasets
from gpupipe.training.keras.examples import Examples
from gpupipe.training.keras.replicas import Replicas
from gpupipe.transforms.base import Batch


def step_for(model: Model, kind: str, built: Built, examples: Examples) -> Any:
    """A step that is traced once, and kept until the model is compiled again or the loader goes."""
    own = vars(keras_lanes.keras_function(model, kind))
    steps = own.setdefault("_gpupipe_steps", weakref.WeakKeyDictionary()).setdefault(built.host, {})
    key = (repr(examples), bool(model.jit_compile), _runs_eagerly(model), lanes.wants_determinism())
    if key not in steps and keras_lanes.BACKEND == "jax":
        from gpupipe.training.jax.keras_step import JaxStep  # JAX is an extra

        steps[key] = JaxStep(model, kind, built, examples)
    elif key not in steps:
        steps[key] = ModelStep(model, kind, built, examples)
    return steps[key]


class ModelStep:
    """One `"train"`, `"test"` or `"predict"` step. It doesn't keep its loader alive."""

    def __init__(self, model: Model, kind: str, built: Built, examples: Examples) -> None:
        self.model, self.kind, self.examples = model, kind, examples
        self.replicas = replicas = Replicas(model)
        self.augmenter, self.is_eager = built.augmenter, _runs_eagerly(model)
        self.on_host = built.speed.device is not None and built.device == placement.HOST
        default = placement.find_device(None) if self.on_host else built.device
        self.devices = [placement.find_device(each) for each in replicas.devices] or [default]
        self.has_run = False

        examples.require_among(built)
        augmented = built.augmented_spec
        self.rows = _rows_of_each(built, replicas.count)
        self._full = built.recipe.batch_size / replicas.count
        rows = self.rows and self.rows * built.plan.augmentation.views
        self.inputs = {name: _resized(augmented[name], rows) for name in sorted(examples.names())}
        if (
            keras_lanes.MIRRORS_WRONGLY
            and replicas.strategy.num_replicas_in_sync > 1
            and kind != "predict"
        ):
            raise RuntimeError(
                "With several replicas, Keras 3.0 to 3.9 log wrong losses and metrics, and the "
                "earliest of them don't average the gradients. The same goes for model.fit. "
                'In gpupipe\'s folder, run: pip install ".[replicas]"'
            )
        if replicas.distributed:
            one_row = {name: _resized(spec, rows or 1) for name, spec in self.inputs.items()}
            keras_lanes.build_for_replicas(model, examples(bridge.blank(one_row)))
        self.function = self._function()
        self.calls: weakref.WeakKeyDictionary[HostDatasets, Any] = weakref.WeakKeyDictionary()

    def is_plain(self, counts: list[int]) -> bool:
        """Whether a step with these samples on each replica needs no correction by Python."""
        is_even = all(count == self._full for count in counts)
        return self.kind != "predict" and all(counts) and (is_even or self._knows_size)

    def counting(self, counts: list[int]) -> contextlib.AbstractContextManager[Any]:
        """Around a step: makes its metrics count each replica for the samples that it has."""
        stack = contextlib.ExitStack()
        if self.kind != "predict" and not self.is_plain(counts):
            idle = [replica for replica, count in enumerate(counts) if not count]
            shares = [] if self._knows_size else [count / self._full for count in counts]
            stack.enter_context(self.replicas.uncounted(self.model, idle))
            stack.enter_context(self.replicas.weighted(self.model, shares))
        return stack

    @functools.cached_property
    def has_seeded_ops(self) -> bool:
        """Whether the model draws from a seed inside its ops, as Keras 2's `Dropout` can."""
        if self.is_eager:
            return False
        graph = self.function.get_concrete_function().graph.as_graph_def()
        nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
        return any("seed2" in n.attr and (n.attr["seed"].i or n.attr["seed2"].i) for n in nodes)

    @property
    def _knows_size(self) -> bool:
        return self.rows is not None or self.is_eager

    def _function(self) -> Any:
        """From each replica's augmented entries to the logs, or for `"predict"` their outputs."""
        model, kind, replicas, examples = self.model, self.kind, self.replicas, self.examples
        run, counter = replicas.strategy.run, keras_lanes.step_counter(model, kind)
        inputs = self.inputs

        @tf.autograph.experimental.do_not_convert
        def as_data(carried: Batch) -> Any:
            return examples({k: placement.as_type(v, inputs[k].dtype) for k, v in carried.items()})

        def model_step(data: Any) -> Any:
            if counter is not None:
                counter.assign_add(1)
            return getattr(model, f"{kind}_step")(data)

        def on_replicas(data: Any) -> Any:
            return run(model_step, (data,))

        lone = len(replicas.devices) == 1
        # The stage stays outside the model's compiled part, and so on its own engine.
        if model.jit_compile and not self.is_eager:
            if replicas.strategy.num_replicas_in_sync > 1:
                model_step = _traced(model_step, jit_compile=True)
            else:
                on_replicas = _traced(on_replicas, jit_compile=True)

        def step(batches: tuple[Batch, ...]) -> Any:
            data = run(as_data, (replicas.spread(batches),))
            # What is compiled around a lone replica must be on that replica's device.
            with tf.device(replicas.devices[0]) if lone else contextlib.nullcontext():
                result = on_replicas(data)
            if kind == "predict":
                return replicas.strategy.experimental_local_results(result)
            return replicas.average(result)

        if self.is_eager:
            return step
        # One signature for all sizes: workers that retraced apart would never meet again.
        taken = {k: tf.TensorSpec(s.shape, placement.carrier(s.dtype)) for k, s in inputs.items()}
        return _traced(step, input_signature=[(taken,) * replicas.count])


def _runs_eagerly(model: Model) -> bool:
    return bool(model.run_eagerly or tf.config.functions_run_eagerly())


def _traced(function: Callable[..., Any], **options: Any) -> Any:
    return traced(function, autograph=keras_lanes.AUTOGRAPH, **options)


def _resized(spec: tf.TensorSpec, rows: int | None) -> tf.TensorSpec:
    return tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype)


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
