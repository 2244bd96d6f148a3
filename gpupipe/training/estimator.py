"""The device stage inside an Estimator's `model_fn`, since its `input_fn` is pinned to the CPU."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gpupipe.base.lanes import plain_shapes
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.augmenter import CheckedAugmenter
from gpupipe.device.contract import check_examples
from gpupipe.device.float_scale import expecting_unit_range, is_third_scale
from gpupipe.host.built import Built
from gpupipe.loader import Loader
from gpupipe.pipeline import Pipeline, recipe_of
from gpupipe.plan.identity import describe
from gpupipe.plan.plan import Plan
from gpupipe.plan.recipe import Recipe
from gpupipe.training.distribute import TRAIN, WRAPPED, feeding_this_graph
from gpupipe.training.keras.layer import fixed_part
from gpupipe.transforms.base import Batch

_HOOKS = {"train": "training_hooks", "eval": "evaluation_hooks", "infer": "prediction_hooks"}


def wrap_model_fn(
    model_fn: Callable[..., Any],
    pipeline: Pipeline | Loader,
    *,
    x: str | None = None,
    y: str = "label",
) -> Callable[..., Any]:
    """A `model_fn` that first augments the batches of `gp.input_fn`, on the replica's device.

    Evaluation and prediction run the transforms of the pipeline that feeds them. Input from
    elsewhere, as in an exported model, gets the training pipeline's with nothing random.

    Args:
        model_fn: An Estimator's model function.
        pipeline: The training pipeline, or its loader.
        x: The entry of a batch to pass as `features`, such as `"image"`. By default, the dict.
        y: The entry to pass as `labels`.

    Example:
        def train(model_fn):  # tf.estimator exists only on the K80 lane
            estimator = tf.estimator.Estimator(gp.wrap_model_fn(model_fn, pipeline, x="image"))
            estimator.train(gp.input_fn(pipeline))

    Notes:
        - Training runs from the latest checkpoint's global step to the end of that epoch, or
          without end under `repeat()`. Feeding it a pipeline with other transforms is an error.
          Evaluation and prediction read epoch 0.
        - Input from elsewhere must be uint8 or floats from 0 to 1. Outside training, `RandomCrop`
          takes its middle, and `RandomResizedCrop` resizes it.
        - A replica whose part of a batch is empty trains on the sample before.
    """
    if not callable(model_fn):
        raise TypeError(f"wrap_model_fn takes a model_fn first, not {type(model_fn).__name__}.")
    if not isinstance(pipeline, Pipeline | Loader):
        raise TypeError(
            f"wrap_model_fn takes a Pipeline or a Loader, not {type(pipeline).__name__}."
        )
    recipe, taken = recipe_of(pipeline), inspect.signature(model_fn).parameters

    def augmenting(features: Any, labels: Any, mode: str, **rest: Any) -> Any:
        batch = dict(features) if isinstance(features, Mapping) else {"image": features}
        if labels is not None:
            batch[y] = labels
        built = feeding_this_graph()
        tf.compat.v1.add_to_collection(WRAPPED, True)
        with tf.name_scope("gpupipe"):
            if built is None:
                batch = _augment_foreign(recipe, batch, mode)
            else:
                if mode == TRAIN:
                    _require_same_transforms(recipe, built.recipe)
                    check_examples(built.host.augmentation, [x] if x else [], [y])
                batch = built.augmenter(batch)
        given = {
            "features": batch if x is None else _entry("x", x, batch),
            "labels": _labels(y, batch, mode),
            "mode": mode,
        }
        spec = model_fn(**{name: value for name, value in given.items() if name in taken}, **rest)
        return spec if built is None else _warning_of_skips(spec, mode, built)

    # An Estimator passes, and complains of, what it finds in the signature.
    names = ["features", "labels", "mode", *(n for n in ("params", "config") if n in taken)]
    augmenting.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    return augmenting


@plain_shapes()
def _augment_foreign(recipe: Recipe, batch: Batch, mode: str) -> Batch:
    augmentation, seed = Plan(recipe).augmentation, None
    if mode != TRAIN:
        augmentation = replace(augmentation, transforms=fixed_part(augmentation))
    elif "key" not in batch:
        replica = tf.distribute.get_replica_context()
        seed = tf.compat.v1.train.get_global_step() * replica.num_replicas_in_sync
        seed += tf.cast(replica.replica_id_in_sync_group, tf.int64)
    batch = _with_checked_scale(augmentation, batch)
    # An exported model may be served by a runtime that has no XLA.
    engine = recipe.options.get("engine", "auto") if mode == TRAIN else "graph"
    return CheckedAugmenter(augmentation, engine, recipe.options.get("device"))(batch, seed)


@tf.autograph.experimental.do_not_convert
def _with_checked_scale(augmentation: Augmentation, batch: Batch) -> Batch:
    """An `input_fn` from before the port has usually normalised its images itself."""
    first, image = expecting_unit_range(augmentation.outline()), batch.get("image")
    if first is None or image is None or not image.dtype.is_floating:
        return batch
    why = (
        f"wrap_model_fn runs {describe(first)} on these images, but they are neither from 0 to 1 "
        "nor from 0 to 255. If their input_fn normalises them, leave that out there, or feed the "
        "Estimator with gp.input_fn."
    )
    check = tf.debugging.Assert(~is_third_scale(first, tf.cast(image, tf.float32)), [why])
    with tf.control_dependencies([check]):
        return batch | {"image": tf.identity(image)}


@tf.autograph.experimental.do_not_convert
def _require_same_transforms(wrapped: Recipe, fed: Recipe) -> None:
    ours, theirs = (describe(each.augmentation, in_detail=True) for each in (wrapped, fed))
    if ours != theirs:
        raise ValueError(
            f"wrap_model_fn's pipeline augments with {ours}, but the one in "
            f"training's input_fn with {theirs}. Give both the same pipeline."
        )


def _entry(argument: str, name: str, batch: Batch) -> Any:
    if name not in batch:
        raise ValueError(f"{argument}={name!r}, but the batches hold only {sorted(batch)}.")
    return batch[name]


def _labels(y: str, batch: Batch, mode: str) -> Any:
    if mode == "infer":
        return None
    return batch.get(y) if y == "label" else _entry("y", y, batch)


def _warning_of_skips(spec: Any, mode: str, built: Built) -> Any:
    class WarnOfSkips(tf.compat.v1.train.SessionRunHook):
        def end(self, session: Any) -> None:
            built.host.skipped.warn_of_new()

    if not built.plan.skips:
        return spec
    return spec._replace(**{_HOOKS[mode]: (*(getattr(spec, _HOOKS[mode]) or ()), WarnOfSkips())})
