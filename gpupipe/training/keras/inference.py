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
from gpupipe.host.built import Built
from gpupipe.host.ending import shares
from gpupipe.loader import Loader, cursor_of
from gpupipe.plan.plan import Plan
from gpupipe.training.keras import classes, loop, mistakes
from gpupipe.training.keras.examples import Examples, Names
from gpupipe.training.keras.feed import Turn, consumer_of
from gpupipe.training.keras.label_range import require_labels_within_outputs
from gpupipe.training.keras.monitor import InputMonitor, checking, timing
from gpupipe.training.keras.step import step_for
from gpupipe.training.keras.symmetries import Tta, averaged
from gpupipe.training.keras.views import ViewMean, without_views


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

    That holds whatever `balance`, `echo` and `remainder` say. The loader's position doesn't move,
    so the same weights give the same figures.

    Args:
        model: A compiled Keras model.
        loader: Usually one with nothing random.
        x, y, sample_weight: Entries of a batch, as in `fit`.
        steps, verbose, callbacks, return_dict: As in Keras.

    Example:
        loss, accuracy = gp.evaluate(model, loader)

    Notes:
        - Classes are matched by name to those that `gp.fit` last trained the model on, and an
          unknown one is refused. A model that was loaded or trained in another way is refused if it
          has more outputs than the loader has classes, or if another loader has them in another
          order. Otherwise the loader's order is taken for the model's, so give its source the
          training classes as `classes=`.
        - Labels are made one-hot if the loss's name starts with "categorical". For any other loss
          that wants them, give the pipeline `labels("one_hot")`.
    """
    mistakes.check_call("evaluate", model, loader, unknown)
    plan = cursor_of(loader).built.plan
    mistakes.warn_if_rescaled_twice(model, plan)
    examples = held_out(Examples(x, y, sample_weight), model, cursor_of(loader).built, None)
    test = Pass(model, "test", loader, examples, steps)
    with keras_lanes.strategy_of(model).scope():
        callbacks = loop.callback_list(model, callbacks, verbose, False, epochs=1, steps=test.steps)
        logs = test.evaluate(callbacks)
    return logs if return_dict else keras_lanes.as_list(model, logs)


def predict(
    model: Model,
    loader: Loader,
    x: Names = "image",
    *,
    tta: Tta = None,
    steps: int | None = None,
    verbose: int | str = "auto",
    callbacks: Any = None,
    **unknown: Any,
) -> Any:
    """Keras's `model.predict`: NumPy arrays with a row for each row of `table()`.

    That holds for a shuffled loader too. A sample that turns out bad, and is skipped, has a row of
    NaN, so integer outputs then become floats.

    With `tta` or `augment(views=n)` a row is the mean over its views, and outputs that are maps,
    such as a segmentation's, are first moved back.

    Args:
        model: A Keras model whose outputs are dense tensors with a row for each sample.
        loader: Usually one with nothing random.
        x: The entries of a batch that the model takes, as in `fit`.
        tta: `"mirror"` (left and right), `"flips"` (up and down too) or `"dihedral"` (quarter turns
            too, for square images): exactly those 2, 4 or 8 views.
        steps, verbose, callbacks: As in Keras.

    Example:
        scores = gp.predict(model, loader, tta="mirror")

    Notes:
        - `views` are random draws, the same on every call. `build(seed=...)` chooses others.
        - A map is `[batch, height, width, channels]` in the image's proportions, or
          `[batch, height, width]` at its size. It is moved into the frame that the loader would
          give with nothing random. Each of its pixels is the mean of the views that show it, and if
          none does, one more pass with nothing random predicts it.
        - A map can't be moved back out of a random crop or a patch in `decode`. Put the crop in
          `augment`, or use `gp.predict_tiles`.
        - Integer outputs and flattened maps aren't averaged, but refused. So are outputs that may
          hold coordinates, where the data has boxes or keypoints. The direction of a vector is not
          turned back.
    """
    mistakes.check_call("predict", model, loader, unknown)
    plan = cursor_of(loader).built.plan
    if plan.recipe.is_random and plan.augmentation.views == 1:
        warn(
            "The loader augments at random, but gp.predict makes the same draws on every call. To "
            "average several, use augment(..., views=8). Otherwise use the validation loader, and "
            'tta="mirror" for exact views.'
        )
    mistakes.warn_if_rescaled_twice(model, plan)
    model = averaged(model, tta, cursor_of(loader).built, x)
    run = Pass(model, "predict", loader, Examples(x), steps)
    with keras_lanes.strategy_of(model).scope():
        callbacks = loop.callback_list(model, callbacks, verbose, False, epochs=1, steps=run.steps)
        outputs = run.predict(callbacks)
        if not run.has_gaps(outputs):
            return outputs
        plain = Pass(model, "predict", without_views(loader), Examples(x), steps)
        filling = plain.predict(loop.callback_list(model, None, 0, False))
    return tf.nest.map_structure(lambda a, b: np.where(np.isnan(a), b, a), outputs, filling)


def held_out(examples: Examples, model: Model, built: Built, train: Plan | None) -> Examples:
    """With the labels of `built` as the model knows them."""
    plan = built.plan
    renumbering = classes.renumbering(model, plan, examples.names())
    width = mistakes.one_hot_width(model, examples.y, plan, train)
    width = renumbering.width if width and renumbering else width
    examples = replace(examples, renumbering=renumbering, one_hot=width)
    require_labels_within_outputs(model, built, examples)
    return examples


class Pass:
    def __init__(
        self, model: Model, kind: str, loader: Loader, examples: Examples, steps: int | None
    ) -> None:
        self._model = model
        self._cursor = loop.own_shard(model, loader).each_once()
        built = self._cursor.built
        asked = None if steps is None else arguments.whole_number("steps", steps)
        self._limit = loop.capped_steps(asked, self._cursor)
        self._repeats = built.recipe.repeat and steps is not None
        limits = (self._limit, None if self._repeats else built.plan.epoch.steps)
        self.steps = min(filter(None, limits), default=None)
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
            step = lambda turn, most: turn.run(most)  # noqa: E731
            last = loop.run_steps(model, "test", turns, step, callbacks, 0, self._limit)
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
        gather = self._step.replicas.from_all_workers
        index = gather(np.concatenate(indices))
        skipped = np.setdiff1d(gather(self._skipped()), index)
        if self._limit is not None and len(index) + len(skipped) < (
            self._cursor.built.plan.size or 0
        ):
            skipped = skipped[skipped < index.max()]  # the reader may have got further
        order = np.argsort(np.concatenate([index, skipped]), kind="stable")

        def in_order(*batches: np.ndarray) -> np.ndarray:
            rows = gather(np.concatenate(batches))
            if len(skipped):
                rows = rows.astype(np.float64) if rows.dtype.kind in "biu" else rows
                rows = np.concatenate(
                    [rows, np.full((len(skipped), *rows.shape[1:]), np.nan, rows.dtype)]
                )
            return rows[order]

        return tf.nest.map_structure(in_order, *outputs)

    def has_gaps(self, outputs: Any) -> bool:
        """Whether some pixels of the averaged maps were in none of their views."""
        maps = (each for each in tf.nest.flatten(outputs) if each.ndim > 2)
        unseen = (np.isnan(each).reshape(len(each), -1) for each in maps)
        is_averaged = self._cursor.built.plan.augmentation.views > 1
        return is_averaged and any((each.any(1) & ~each.all(1)).any() for each in unseen)

    def _skipped(self) -> np.ndarray:
        """Those of this worker's samples that `table()` has, and that have turned out bad."""
        built = self._cursor.built
        found = np.array([each.index for each in built.host.skipped.listed()], np.int64)
        (index, count), rows = built.recipe.shard, built.plan.rows
        if count > self._step.replicas.workers and rows is not None and not built.recipe.shuffle:
            found = np.intersect1d(found, rows[index::count])
        return np.setdiff1d(found, np.array([*built.plan.source.defects], np.int64))

    def _epoch(self, n: int, monitors: Sequence[InputMonitor]) -> Iterator[Turn]:
        inspect = checking(monitors, self._cursor.built, self._step.examples.names())
        return self._cursor.epoch(n, consumer_of(self._step, self._has_trained, inspect))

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
