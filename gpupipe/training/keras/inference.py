"""`evaluate` and `predict`: one pass over a loader, the same every time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import arguments
from gpupipe.base.lanes import keras_lanes
from gpupipe.base.lanes.keras_lanes import Model
from gpupipe.errors import warn
from gpupipe.host.ending import shares
from gpupipe.loader import Loader, cursor_of
from gpupipe.training.keras import loop, mistakes
from gpupipe.training.keras.examples import Examples, Names
from gpupipe.training.keras.feed import StepConsumer, Turn
from gpupipe.training.keras.monitor import InputMonitor, checking, timing
from gpupipe.training.keras.step import step_for
from gpupipe.training.keras.views import ViewMean


def evaluate(
    model: Model,
    loader: Loader,
    x: Names = "image",
    y: Names = "label",
    *,
    sample_weight: str | None = None,
    steps: int | None = None,
    verbose: int | str = "auto",
    callbacks: Any = None,
    return_dict: bool = False,
    **unknown: Any,
) -> Any:
    """Keras's `model.evaluate` over the loader's epoch 0, with every sample counted once.

    `x`, `y` and `sample_weight` name entries of a batch, as in `fit`. The rest are Keras's.
    """
    mistakes.check_call("evaluate", model, loader, unknown)
    plan = cursor_of(loader).built.plan
    mistakes.warn_if_rescaled_twice(model, plan)
    examples = Examples(x, y, sample_weight)
    examples = replace(examples, one_hot=mistakes.one_hot_width(model, y, plan, None))
    test = Pass(model, "test", loader, examples, steps)
    with model.distribute_strategy.scope():
        callbacks = loop.callback_list(model, callbacks, verbose, False, epochs=1, steps=test.steps)
        logs = test.evaluate(callbacks)
    return logs if return_dict else keras_lanes.as_list(model, logs)


def predict(
    model: Model,
    loader: Loader,
    x: Names = "image",
    *,
    steps: int | None = None,
    verbose: int | str = "auto",
    callbacks: Any = None,
    **unknown: Any,
) -> Any:
    """Keras's `model.predict`: NumPy arrays with a row for each sample, in the source's order.

    With `augment(views=n)` a row is the mean over its views, and outputs that are maps, such as a
    segmentation's, are first moved back. `x` names entries of a batch, as in `fit`. The rest are
    Keras's.
    """
    mistakes.check_call("predict", model, loader, unknown)
    plan = cursor_of(loader).built.plan
    if plan.recipe.is_random and plan.augmentation.views == 1:
        warn(
            "The loader augments at random, but gp.predict makes the same draws on every call. To "
            "average several, use augment(..., views=8). For none, use the validation loader."
        )
    mistakes.warn_if_rescaled_twice(model, plan)
    run = Pass(model, "predict", loader, Examples(x), steps)
    with model.distribute_strategy.scope():
        callbacks = loop.callback_list(model, callbacks, verbose, False, epochs=1, steps=run.steps)
        return run.predict(callbacks)


class Pass:
    def __init__(
        self, model: Model, kind: str, loader: Loader, examples: Examples, steps: int | None
    ) -> None:
        self._model = model
        self._cursor = loop.own_shard(model, loader)
        built = self._cursor.built
        asked = None if steps is None else arguments.whole_number("steps", steps)
        self._limit = loop.capped_steps(asked, self._cursor)
        self._repeats = built.recipe.repeat and steps is not None
        limits = (self._limit, None if self._repeats else built.plan.epoch.steps)
        self.steps = min(filter(None, limits), default=None)
        if steps is None:
            mistakes.warn_if_not_each_once(
                built.plan, "evaluation" if kind == "test" else "prediction"
            )
        self._step = step_for(model, kind, built, examples)
        self._ahead: Iterator[Any] | None = None
        self._has_trained: Callable[[], bool] = lambda: False

    def read_ahead(self, monitors: Sequence[InputMonitor], has_trained: Callable[[], bool]) -> None:
        """Have the first batches ready, so that validation doesn't begin with a wait."""
        self._has_trained = has_trained
        self._ahead = self._epoch(0, monitors)

    def evaluate(self, callbacks: Any, monitors: Sequence[InputMonitor] = ()) -> dict[str, Any]:
        model = self._model
        model.stop_evaluating = False
        loop.reset_counter(model, "test")
        callbacks.on_test_begin()
        model.reset_metrics()
        with contextlib.closing(self._batches(monitors)) as batches:
            turns = timing(monitors, batches)
            last = loop.run_steps(model, "test", turns, Turn.run, callbacks, 0, self._limit)
        logs = loop.final_logs(model, last)
        callbacks.on_test_end(logs)
        return logs

    def predict(self, callbacks: Any) -> Any:
        model, indices, outputs = self._model, [], []
        views = self._cursor.built.plan.augmentation.views
        mean = ViewMean(self._cursor.built) if views > 1 else lambda output, keys: output[0]

        def step(turn: Turn, most: int) -> dict[str, Any]:
            index, keys = turn.on_host("index"), turn.on_host("key")
            counts = shares(len(index), self._step.replicas.count)

            def joined(*results: Any) -> np.ndarray:
                pairs = zip(results, counts, strict=True)
                rows = [_real_rows(result, count, views) for result, count in pairs]
                return mean(np.concatenate(rows, axis=1), keys)

            indices.append(index)
            outputs.append(tf.nest.map_structure(joined, *turn.run()))
            return {"outputs": outputs[-1]}

        model.stop_predicting = False
        loop.reset_counter(model, "predict")
        callbacks.on_predict_begin()
        with contextlib.closing(self._batches(())) as batches:
            loop.run_steps(model, "predict", batches, step, callbacks)
        callbacks.on_predict_end()
        if skipped := len(self._cursor.built.host.skipped.listed()):
            warn(
                f"The predictions have no row for {skipped:,} skipped sample{'s' * (skipped > 1)}, "
                "so later rows have moved up. `loader.skipped` has each one's index."
            )
        gather = self._step.replicas.from_all_workers
        index = gather(np.concatenate(indices))
        order = np.argsort(index, kind="stable")
        if self._cursor.built.recipe.echo > 1:
            order = np.unique(index, return_index=True)[1]  # each sample's first use
        return tf.nest.map_structure(lambda *rows: gather(np.concatenate(rows))[order], *outputs)

    def _epoch(self, n: int, monitors: Sequence[InputMonitor]) -> Iterator[Turn]:
        inspect = checking(monitors, self._cursor.built, self._step.examples.names())
        return self._cursor.epoch(n, StepConsumer(self._step, self._has_trained, inspect))

    def _batches(self, monitors: Sequence[InputMonitor]) -> Generator[Any, None, None]:
        first, self._ahead = self._ahead or self._epoch(0, monitors), None
        later = (self._epoch(n, monitors) for n in (itertools.count(1) if self._repeats else ()))
        epochs = itertools.chain([first], later)
        yield from itertools.islice(itertools.chain.from_iterable(epochs), self._limit)


def _real_rows(output: Any, count: int, views: int) -> np.ndarray:
    """A replica's output as `[views, count, ...]`. With a `count` of 0 it ran on a stand-in."""
    rows = (count or 1) * views
    if not isinstance(output, tf.Tensor) or output.shape[:1] != [rows]:
        raise ValueError(
            f"gp.predict needs dense outputs with a row for each sample, but got {output.shape} "
            f"for {rows}. Call the model on each batch of the loader instead."
        )
    return output.numpy().reshape(views, count or 1, *output.shape[1:])[:, :count]
