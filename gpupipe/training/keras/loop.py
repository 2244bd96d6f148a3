"""What `fit`, `evaluate` and `predict` share: callbacks around steps over a worker's batches."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from gpupipe.base.lanes import keras_lanes
from gpupipe.base.lanes.keras_lanes import Model, keras
from gpupipe.host.cursor import Cursor
from gpupipe.loader import Loader, cursor_of
from gpupipe.training.keras.feed import Turn
from gpupipe.training.keras.replicas import Replicas

_REDRAW_SECONDS = 0.2


def own_shard(model: Model, loader: Loader) -> Cursor:
    """The cursor for this worker's part of the data."""
    replicas = Replicas(model)
    return cursor_of(loader).for_worker(replicas.worker, replicas.workers)


def capped_steps(given: int | None, cursor: Cursor) -> int | None:
    """The steps that were asked for, or `keras.config`'s limit if an epoch would be longer."""
    wanted = given or cursor.built.plan.epoch.steps
    allowed = keras_lanes.capped("steps_per_epoch", wanted)
    return given if allowed == wanted else allowed


def callback_list(model: Model, given: Any, verbose: Any, history: bool, **params: Any) -> Any:
    if isinstance(given, keras.callbacks.CallbackList):
        return given
    if verbose == "auto":
        verbose = 1 if keras.utils.is_interactive_logging_enabled() else 2
    return keras.callbacks.CallbackList(
        [each for each in tf.nest.flatten(given) if each is not None],
        add_history=history,
        add_progbar=verbose != 0,
        model=model,
        verbose=verbose,
        **params,
    )


def reset_counter(model: Model, kind: str) -> None:
    if (counter := keras_lanes.step_counter(model, kind)) is not None:
        counter.assign(0)


def run_steps(
    model: Model,
    kind: str,
    batches: Iterable[Turn],
    step: Callable[[Turn, int], Any],
    callbacks: Any,
    first_step: int = 0,
    last_step: int | None = None,
) -> Any:
    """Run the steps between their callbacks, and give the last one's logs.

    `step` is told how many steps may run before the next callback. `last_step` is where `batches`
    is cut off, if it is.
    """
    try:
        return _run_steps(model, kind, batches, step, callbacks, first_step, last_step)
    finally:
        keras_lanes.write_back(model)


def _run_steps(
    model: Model,
    kind: str,
    batches: Iterable[Turn],
    step: Callable[[Turn, int], Any],
    callbacks: Any,
    first_step: int,
    last_step: int | None,
) -> Any:
    begin, end = (getattr(callbacks, f"on_{kind}_batch_{when}") for when in ("begin", "end"))
    stop = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}[kind]
    logs: Any = {}
    batches, done = iter(batches), first_step
    together = keras_lanes.steps_per_execution(model)
    # Keras reads a step's logs for its callbacks, which waits for the GPU to finish that step.
    # So they get them only if one of them listens, or when the progress bar is due.
    listeners = [each for each in callbacks.callbacks if _hears_step_ends(each, kind)]
    always = any(type(each) is not keras.callbacks.ProgbarLogger for each in listeners)
    always |= type(callbacks) is not keras.callbacks.CallbackList
    told, due = done, 0.0
    for first in batches:
        begin(done)
        count = together if last_step is None else min(together, last_step - done)
        for left, turn in zip(range(count, 0, -1), itertools.chain([first], batches), strict=False):
            logs = step(turn, left)
            done += 1
        if always or (listeners and time.monotonic() >= due):
            end(done - 1, logs)
            told, due = done, time.monotonic() + _REDRAW_SECONDS
        if getattr(model, stop, False):
            break
    if listeners and told < done:
        end(done - 1, logs)
    return logs


def _hears_step_ends(callback: Any, kind: str) -> bool:
    names = [f"on_{kind}_batch_end", *["on_batch_end"] * (kind == "train")]
    return any(
        getattr(getattr(callback, name, None), "__func__", None)
        is not getattr(keras.callbacks.Callback, name)
        for name in names
    )


def final_logs(model: Model, last: Any) -> dict[str, Any]:
    """As in Keras: the metrics over all replicas, unless the step logs other things."""
    if not isinstance(last, dict):
        raise TypeError(f"The model's step must return a dict of logs, but returned {last!r:.80}.")
    results = model.get_metrics_result() if last else {}
    return tf.nest.map_structure(_plain, results if set(results) == set(last) else last)


def _plain(value: Any) -> Any:
    value = value.numpy() if hasattr(value, "numpy") else value
    return value.item() if getattr(value, "ndim", None) == 0 else value
