"""Host batches for code that wants a dataset function: `tf.distribute` and Estimator."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gpupipe.base import arguments, bridge, lanes
from gpupipe.base.lanes import HOST, callers
from gpupipe.errors import warn
from gpupipe.host.built import Built
from gpupipe.host.datasets import Passes
from gpupipe.loader import Loader, cursor_of
from gpupipe.pipeline import Pipeline, built_once
from gpupipe.plan.epoch import Position
from gpupipe.plan.plan import Plan
from gpupipe.transforms.base import Batch

TRAIN = "train"  # tf.estimator.ModeKeys.TRAIN
WRAPPED = ("gpupipe", "wrapped")  # a collection in the graphs that `wrap_model_fn` augments in


def input_fn(
    pipeline: Pipeline | Loader, seed: int | None = None, *, step: int | tf.Tensor | None = None
) -> Callable[..., tf.data.Dataset]:
    """A function for `strategy.distribute_datasets_from_function` or an Estimator.

    Its dataset holds host batches, not yet augmented: this worker's shard, with each batch cut into
    a part for each of the worker's replicas. A pass over it is one epoch, or endless with
    `repeat()`, and in eager code the next pass is the next epoch.

    Args:
        pipeline: A pipeline, which is built once, or a loader.
        seed: The seed to build a pipeline with, 0 by default. All workers need the same.
        step: Training steps already taken, from 0, such as a restored `optimizer.iterations`. An
            Estimator's training reads it from the latest checkpoint.

    Example:
        strategy = tf.distribute.OneDeviceStrategy("CPU:0")
        for host_batch in strategy.distribute_datasets_from_function(gp.input_fn(loader)):
            batch = strategy.run(loader.augmenter, [host_batch])

    Notes:
        - `step` gives exactly the next batch if the epochs have a known length. With
          `on_error="skip"` and no cache, a dataset of unknown size or a service, it gives the start
          of a fresh epoch whose number is the count, so that no order or draw is repeated.
        - It decodes each file in a way that can name it if TensorFlow's decoder fails, which is
          slower than iterating a loader.
    """
    whole = _loader_of(pipeline, seed)
    if tf.is_tensor(step) or hasattr(step, "numpy"):
        step = step.numpy().item()  # type: ignore[union-attr]
    given = None if step is None else arguments.whole_number("step", step, 0)

    @functools.cache
    def worker(index: int, count: int) -> tuple[Built, Passes]:
        return cursor_of(whole).for_worker(index, count).built, Passes()

    def host_batches(
        input_context: tf.distribute.InputContext | None = None,
        mode: str | None = None,
        config: Any = None,
    ) -> tf.data.Dataset:
        context = input_context or tf.distribute.InputContext()
        built, passes = worker(context.input_pipeline_id, context.num_input_pipelines)
        start = _position(built.plan, _steps_taken(mode, config) if given is None else given)
        replicas = context.num_replicas_in_sync // context.num_input_pipelines
        # No feeder stands by to retry a file on which the decoder fails, so the graph catches that.
        if lanes.in_v1_graph():
            tf.compat.v1.add_to_collection(Built, built)
            callers.around_next_model_fn(_naming_the_wrapper)
            batches = built.host.plain(start, built.speed, True, replicas)
            if mode == TRAIN and context.num_replicas_in_sync > 1:
                batches = _never_empty(batches)
        else:
            # A strategy calls a dataset function once, so the dataset itself must move on.
            batches = built.host.epoch_by_epoch(passes, start, built.speed, True, replicas)
        if not built.recipe.repeat:
            return batches
        # Knowing that, a strategy doesn't ask all workers in every step whether their data ended.
        return batches.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))

    return host_batches


def feeding_this_graph() -> Built | None:
    """What `input_fn` has put into the TensorFlow 1 graph that is being built."""
    return next(reversed(tf.compat.v1.get_collection(Built)), None)


def _naming_the_wrapper(model_fn: Callable[[], Any]) -> Any:
    try:
        return model_fn()
    except (TypeError, ValueError) as error:
        if not re.search("uint(8|16)", str(error)) or tf.compat.v1.get_collection(WRAPPED):
            raise
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"{error}\n\ngp.input_fn's pixels are integers until they are augmented. Make the "
            "Estimator with gp.wrap_model_fn(model_fn, pipeline)."
        ) from error


def _loader_of(pipeline: Pipeline | Loader, seed: int | None) -> Loader:
    if isinstance(pipeline, Loader):
        if seed not in (None, own := cursor_of(pipeline).built.plan.seed):
            raise ValueError(
                f"seed={seed!r} can't change a loader built with seed={own}. "
                "Leave it out, or pass the pipeline."
            )
        return pipeline
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"input_fn takes a Pipeline or a Loader, not {type(pipeline).__name__}.")
    # An Estimator's `train(gp.input_fn(pipeline))` is often called in a loop.
    return built_once(
        pipeline, 0 if seed is None else arguments.whole_number("seed", seed, -(2**63))
    )


def _steps_taken(mode: str | None, config: Any) -> int:
    """From the checkpoint, since under a strategy the input is built before the global step."""
    if mode == TRAIN and config is not None:
        latest = tf.train.latest_checkpoint(config.model_dir)
        name = tf.compat.v1.GraphKeys.GLOBAL_STEP
        return 0 if latest is None else int(tf.train.load_variable(latest, name))
    counts_steps = lanes.in_v1_graph() and tf.compat.v1.train.get_global_step() is not None
    if mode in (None, TRAIN) and counts_steps:
        warn(
            "gp.input_fn's function got no `mode` and `config`, so training starts at the first "
            "batch after every restart. Hand it to the Estimator unwrapped, or give step=."
        )
    return 0


def _position(plan: Plan, step: int) -> Position:
    if plan.epoch.steps is None or plan.skips or plan.recipe.service:
        # The place can't be worked out. Epoch number `step` is at least one that no run has seen.
        return Position(step)
    return plan.epoch.position(*divmod(step, plan.epoch.steps))


def _never_empty(parts: tf.data.Dataset) -> tf.data.Dataset:
    """A replica with no sample of its own gets the one before. A model_fn's loss would be NaN."""

    @tf.autograph.experimental.do_not_convert
    def filled(spare: Batch, part: Batch) -> tuple[Batch, Batch]:
        part = tf.cond(tf.size(part["index"]) > 0, lambda: part, lambda: spare)
        return {name: values[-1:] for name, values in part.items()}, part

    if parts.element_spec["index"].shape[0] is not None:
        return parts
    with tf.device(HOST):
        return parts.scan(bridge.blank(parts.element_spec), filled)
