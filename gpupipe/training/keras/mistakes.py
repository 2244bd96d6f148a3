"""Checks that a model and its loaders suit each other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base.lanes import keras_lanes
from gpupipe.base.lanes.keras_lanes import Model, keras
from gpupipe.errors import warn
from gpupipe.loader import Loader
from gpupipe.pipeline import Pipeline
from gpupipe.plan import shuffle_quality
from gpupipe.plan.plan import Plan
from gpupipe.transforms.output import Lambda, Rescale, scale_and_offset
from gpupipe.transforms.scans import Standardize

_PIPELINE_CALLS = {
    "batch_size": "batch(size)",
    "shuffle": "shuffle()",
    "validation_split": "split(fraction)",
    **dict.fromkeys(("workers", "use_multiprocessing", "max_queue_size"), "options(...)"),
}


def check_call(name: str, model: Any, loader: Any, unknown: Mapping[str, Any]) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"gp.{name} takes a Keras model first, but got {type(model).__name__}.")
    require_backend(f"gp.{name}", also_jax=name != "export")
    refuse_pipeline(loader)
    if not isinstance(loader, Loader):
        raise TypeError(
            f"gp.{name} takes a Loader, but got {type(loader).__name__}. Make one with "
            "gp.from_arrays(...) or gp.from_dataset(...), and .batch(size).build()."
        )
    for argument in unknown:
        call = _PIPELINE_CALLS.get(argument)
        fix = f" Use the pipeline's {call}." if call else ""
        raise TypeError(f"gp.{name} has no argument {argument!r}.{fix}")
    if not tf.executing_eagerly():
        raise TypeError(f"Call gp.{name} from eager code, not in a tf.function or a graph.")
    if name in ("fit", "evaluate"):
        keras_lanes.require_compiled(model)


def require_backend(what: str, also_jax: bool = False) -> None:
    if keras_lanes.BACKEND not in ("tensorflow", *["jax"] * also_jax):
        raise ValueError(
            f"{what} needs Keras's TensorFlow{' or JAX' * also_jax} backend, not "
            f"{keras_lanes.BACKEND}. On any backend, model.fit, model.evaluate and model.predict "
            "take loader.dataset(). On JAX, gp.fit, gp.evaluate and gp.predict work too."
        )


def refuse_pipeline(given: Any) -> None:
    if isinstance(given, Pipeline):
        raise TypeError("A Pipeline is only a recipe. Pass pipeline.build() instead.")


def warn_if_class_sorted(plan: Plan) -> None:
    several_batches = plan.size is None or plan.size > plan.recipe.batch_size
    if plan.recipe.shuffle is None and several_batches and shuffle_quality.is_class_sorted(plan):
        warn(
            "The training data is sorted by class and isn't shuffled, so the model will learn one "
            "class at a time. Add .shuffle() to the pipeline."
        )


def warn_if_rescaled_twice(model: Model, plan: Plan) -> None:
    layer = next(filter(_expects_bytes, _leading_layers(model)), None)
    if layer is None:
        return
    white = np.ones(1)
    for transform in (step.transform for step in plan.augmentation.outline()):
        if isinstance(transform, Rescale):
            scale, offset = scale_and_offset(transform)
            white = white * scale + offset
        elif isinstance(transform, Standardize):
            white = np.ones(1)
        elif isinstance(transform, Lambda) or not type(transform).__module__.startswith("gpupipe."):
            return  # the user's own code may have any range
    if white.max() < 16:
        warn(
            f"The model's layer {layer.name!r} rescales pixels from 0 to 255, but the loader's "
            f"white is {white.max():.3g}. End augment(...) with gp.ToRange(0, 255), and leave out "
            "any gp.Normalize."
        )


def _leading_layers(model: Model) -> Iterator[Any]:
    """The layers before the first that learns, those of nested models too."""
    waiting = list(model.layers)
    while waiting:
        layer = waiting.pop(0)
        if hasattr(layer, "kernel_initializer") or hasattr(layer, "depthwise_initializer"):
            return
        yield layer
        waiting[:0] = getattr(layer, "layers", [])


def _expects_bytes(layer: Any) -> bool:
    if isinstance(layer, keras.layers.Rescaling):
        return bool(np.all(np.abs(layer.scale) < 1 / 100))
    mean = layer.input_mean if isinstance(layer, keras.layers.Normalization) else None
    return mean is not None and bool(np.min(mean) > 16)


def one_hot_width(model: Model, y: Any, plan: Plan, train: Plan | None) -> int | None:
    """How wide `plan`'s integer labels must be made, for the loss that `train` trains with."""
    if "label" not in tf.nest.flatten(y):
        return None
    losses = names_of(model.loss)
    classes = (train or plan).classes or plan.classes
    if (train or plan).augmentation.mixes():
        if y == "label":
            _check_takes_soft_labels(model, losses, classes)
    elif not losses or not all(name.lower().startswith("categorical") for name in losses):
        return None
    return len(classes) if classes else None


def _check_takes_soft_labels(model: Model, losses: list[str], classes: list[str] | None) -> None:
    for name in losses + names_of(keras_lanes.given_metrics(model)):
        if name.lower().startswith("sparse"):
            raise ValueError(
                f"MixUp and CutMix make soft labels, which {name} can't take. Compile with "
                '"categorical_crossentropy" and metrics such as "accuracy". Integer labels for '
                "validation are made one-hot to match."
            )
    outputs = getattr(model, "outputs", None) or []
    if classes and len(outputs) == 1 and outputs[0].shape[-1] == 1:
        raise ValueError(
            f"MixUp and CutMix make labels with {len(classes)} columns, but the model has one "
            f'output. End it with Dense({len(classes)}), and use "categorical_crossentropy".'
        )


def names_of(given: Any) -> list[str]:
    """Of losses or metrics, each given as a string, a function or an object."""
    return [
        (each if isinstance(each, str) else getattr(each, "__name__", type(each).__name__))
        for each in tf.nest.flatten(given)
        if each is not None
    ]
