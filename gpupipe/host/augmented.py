"""A loader's augmented batches as a `tf.data.Dataset`, for code that takes nothing else.

A dataset's elements live on the host, and `Dataset.map` runs there. So the loader's own thread
augments on the device and copies the result back, while the model is busy with the batch before.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.lanes.callers import keras_is_peeking
from gpupipe.device.contract import check_examples
from gpupipe.errors import warn
from gpupipe.host.cursor import Cursor
from gpupipe.host.feeder import Closed
from gpupipe.host.route import Route
from gpupipe.plan.epoch import Position
from gpupipe.plan.plan import Plan
from gpupipe.transforms.base import Batch


def augmented_dataset(
    cursor: Cursor, x: Any, y: Any, weight: str | None, initial_epoch: int | None
) -> tf.data.Dataset:
    """Each pass moves the cursor as a `for` over the loader does."""
    built, plan = cursor.built, cursor.built.plan
    if y is None and weight is not None:
        raise ValueError("Keras takes a sample_weight only beside a y. Name one, or leave it out.")
    names: Any = (x, y, weight)[: 1 + (y is not None) + (weight is not None)]
    names = names[0] if y is None and not tf.nest.is_nested(x) else _as_tuples(names)
    entries = built.augmented_spec
    for name in tf.nest.flatten(names):
        if not isinstance(name, str) or name not in entries:
            raise ValueError(
                f"dataset() takes the names of a batch's entries ({', '.join(sorted(entries))}), "
                f"but got {name!r:.60}. With no labels, give y=None."
            )
    predicted = [] if y is None else tf.nest.flatten(y)
    check_examples(built.host.augmentation, tf.nest.flatten(x), predicted)
    is_full = plan.recipe.remainder == "drop"
    rows = plan.recipe.batch_size * plan.augmentation.views if is_full else None
    specs = {
        name: tf.TensorSpec(
            [rows, *entries[name].shape[1:]], tf.float32 if name == weight else entries[name].dtype
        )
        for name in tf.nest.flatten(names)
    }
    # Keras's metrics ignore weights, so they would count the padding. This route leaves it out.
    route, length = Route(built.augmenter, built.device, list(specs)), _length(plan)

    def element(batch: Batch) -> Any:
        with tf.device(lanes.HOST):
            values = {name: tf.cast(batch[name], spec.dtype) for name, spec in specs.items()}
        return tf.nest.map_structure(values.get, names)

    starts = [] if initial_epoch is None else [Position(initial_epoch)]

    def coming() -> Iterator[Any]:
        if keras_is_peeking():
            return cursor.moved_to(cursor.built).batches(route)
        if starts:
            cursor.seek(starts.pop())
        if length and not plan.recipe.repeat:
            _start_at_first_batch(cursor, length)
        return cursor.batches(route)

    def one_pass() -> Iterator[Any]:
        batches = coming()
        with contextlib.suppress(Closed):  # at exit, where TensorFlow would print it
            for number, batch in enumerate(batches, 1):
                if number == length:
                    next(batches, None)  # Keras never asks beyond the length, so end the epoch now
                if len(next(iter(batch.values()))):
                    yield element(batch)

    options = tf.data.Options()
    options.autotune.enabled = False  # it would read ahead, and so move the loader's position
    options.threading.private_threadpool_size = 1  # a wait must not hold up the augmentation's ops
    if plan.recipe.shard[1] > 1:
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    with tf.device(lanes.HOST):
        signature = tf.nest.map_structure(specs.get, names)
        dataset = tf.data.Dataset.from_generator(one_pass, output_signature=signature)
        if known := tf.data.INFINITE_CARDINALITY if plan.recipe.repeat else length:
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(known))
        return dataset.with_options(options)


def _as_tuples(names: Any) -> Any:
    """A dataset would stack a list into one tensor."""
    if isinstance(names, dict):
        return {key: _as_tuples(each) for key, each in names.items()}
    return tuple(map(_as_tuples, names)) if isinstance(names, list | tuple) else names


def _length(plan: Plan) -> int | None:
    """Batches in an epoch, if that is certain."""
    recipe = plan.recipe
    if recipe.repeat or plan.skips or recipe.service:
        return None
    has_fillers = recipe.remainder == "pad" or (recipe.remainder, recipe.batch_size) == ("keep", 1)
    is_uneven = plan.size is not None and plan.size % recipe.shard[1]
    return None if has_fillers and is_uneven else plan.epoch.steps


def _start_at_first_batch(cursor: Cursor, length: int) -> None:
    """Keras would take a shorter pass for the end of the data, and stop training."""
    start = cursor.next_start
    if 0 < start.step < length:
        warn(
            f"Each pass over loader.dataset() is a whole epoch, so epoch {start.epoch} starts "
            "over. gp.fit goes on in the middle of one."
        )
    if start.step:
        cursor.seek(Position(start.epoch + (start.step >= length)))
