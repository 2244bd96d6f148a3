"""What takes the batches while they are timed: a simulated step, or the user's model."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from gpupipe.transforms.base import Batch

Consume = Callable[[Batch], object]


def consumed(batches: Iterable[Batch], step: Consume | None) -> Iterator[Batch]:
    for batch in batches:
        if step is not None:
            step(batch)
        yield batch


@contextlib.contextmanager
def consumer(model: Any, step_ms: float | None) -> Iterator[Consume | None]:
    if model is not None:
        with _model_step(model) as step:
            yield step
    else:
        yield (lambda _: time.sleep(step_ms / 1000)) if step_ms else None


def check_model(model: Any) -> None:
    from gpupipe.training.keras.mistakes import require_backend

    if not isinstance(model, tf.keras.Model):
        raise TypeError(
            f"model must be a Keras model, but got {type(model).__name__}. For a loop of your "
            "own, time one step and pass step_ms=..."
        )
    require_backend("Tuning beside a model")
    if model.distribute_strategy.num_replicas_in_sync > 1:
        raise ValueError("A model on several replicas can't be timed. Pass step_ms=... instead.")
    if not model.built and not model.weights:
        raise ValueError(
            "The model has no weights yet, and timing it would make them. Give it a keras.Input, "
            "or call it on one batch first."
        )


@contextlib.contextmanager
def _model_step(model: Any) -> Iterator[Consume]:
    """The model's own training step, with stand-ins for its optimisers and its state put back.

    A copy would fail on subclassed models, and double the memory that the weights take on a GPU.
    """
    state = [*model.variables, *(v for metric in model.metrics for v in metric.variables)]
    saved = [variable.numpy() for variable in state]
    attributes = vars(model)  # Keras would track what is assigned in the usual way
    optimizers = {name: each for name, each in attributes.items() if _is_optimizer(each)}
    trains = bool(optimizers)

    def run(image: tf.Tensor, target: tf.Tensor | None) -> Any:
        if not trains:
            return model(image, training=False)
        return model.train_step(image if target is None else (image, target))

    compiled = tf.function(run, jit_compile=getattr(model, "jit_compile", None) is True)

    def step(batch: Batch) -> None:
        results = compiled(batch["image"], batch.get("label", batch.get("mask")))
        for result in tf.nest.flatten(results)[:1]:
            result.numpy()  # as Keras's progress bar does, which keeps a GPU's queue short

    try:
        attributes.update({name: _stand_in(each) for name, each in optimizers.items()})
        yield step
    finally:
        attributes.update(optimizers)
        model.reset_metrics()  # also those that the first step made
        for variable, value in zip(state, saved, strict=True):
            variable.assign(value)


def _is_optimizer(value: Any) -> bool:
    return hasattr(value, "apply_gradients") and hasattr(value, "get_config")


def _stand_in(optimizer: Any) -> Any:
    if (inner := getattr(optimizer, "inner_optimizer", None)) is not None:
        return type(optimizer)(_stand_in(inner))
    try:
        return type(optimizer).from_config(optimizer.get_config())
    except (TypeError, ValueError, NotImplementedError):  # a learning rate of the user's own
        return type(optimizer)()
