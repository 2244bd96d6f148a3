"""`fit`: Keras's training loop over a loader.

The model's own `train_step` and Keras's callbacks do the work, and the model is never patched. The
loop is ours because `model.fit` reads ahead, brings batches back to the host, and takes every epoch
to be as long as the first.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any, Literal

from gpupipe.base import arguments
from gpupipe.base.lanes import keras_lanes
from gpupipe.base.lanes.keras_lanes import Model, keras
from gpupipe.errors import DataError
from gpupipe.host.cache.promotion import Promotion
from gpupipe.host.conveyor import first_batch
from gpupipe.host.cursor import Cursor
from gpupipe.host.datasets import HostDatasets
from gpupipe.loader import Loader, cursor_of
from gpupipe.plan.plan import Plan
from gpupipe.plan.settings import Speed
from gpupipe.training.keras import classes, loop, mistakes
from gpupipe.training.keras.backup import Backup
from gpupipe.training.keras.examples import Examples, Names, class_weights
from gpupipe.training.keras.feed import Turn, consumer_of
from gpupipe.training.keras.inference import Pass, held_out
from gpupipe.training.keras.label_range import require_labels_within_outputs
from gpupipe.training.keras.monitor import InputMonitor, attach, checking, timing
from gpupipe.training.keras.step import step_for
from gpupipe.training.keras.stream import Stream
from gpupipe.transforms.base import Batch

ByKeras = Callable[[Any], dict[str, Any]]  # validates with these callbacks


def fit(
    model: Model,
    loader: Loader,
    x: Names = "image",
    y: Names = "label",
    *,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_data: Any = None,
    class_weight: Mapping[int, float] | Literal["balanced"] | None = None,
    sample_weight: str | None = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Container[int] = 1,
    **unknown: Any,
) -> Any:
    """Keras's `model.fit`, with each replica augmenting inside its step. Returns the `History`.

    The loop is gpupipe's. It calls the model's own `train_step` and Keras's callbacks, so an
    override of `fit` or `make_train_function` isn't used. The model is never patched, and saves and
    loads without gpupipe.

    Args:
        model: A compiled Keras model.
        loader: The training data. It goes on from where it is, unless `initial_epoch` is given.
        x: The entry of a batch that the model takes, or a list or dict of entries.
        y: The same for the targets: `"mask"` trains a segmenter, and `"image"` an autoencoder. None
            gives a custom step only `x`.
        epochs, verbose, callbacks, validation_steps, validation_batch_size, validation_freq: As in
            Keras.
        validation_data: A loader, or anything that `model.evaluate` takes.
        class_weight: Keras's dict, or `"balanced"` as in scikit-learn. It weighs a mask's pixels,
            follows soft labels, and multiplies `sample_weight`.
        sample_weight: The entry that weighs each sample, in training and in validation loaders that
            have it. No entry is taken for that unless it is named here.
        initial_epoch: Above 0, it moves the loader to where a run from the start would be. At 0 the
            loader goes on, so a second `gp.fit` gets new orders and draws.
        steps_per_epoch: Cut the loader's stream of batches into epochs of this length. `repeat()`
            needs it.

    Example:
        history = gp.fit(model, loader, epochs=2, validation_data=loader)

    Notes:
        - It warns of data that is sorted by class and not shuffled, and of pixels from 0 to 1 for a
          model that starts by rescaling 0 to 255. A `preprocess_input` call inside a model isn't
          seen. It refuses a label beyond the model's outputs, and an `x` or `y` that `MixUp`,
          `CutMix` or `Mosaic` leaves unmixed.
        - `jit_compile=True` compiles the model's step, and the augmentations run just before it on
          their own engine. With `options(device="CPU:0")` they run on the host, beside the step.
          Under mixed precision the model gets float32 and casts it, as usual.
        - With `steps_per_execution=n`, callbacks run between calls of `n` steps. A short batch, an
          epoch's end, `run_eagerly`, `check_nan` and skipping on several workers end a call early.
          A `DataError` can then come one batch early, and `loader.state()` still names the last
          batch that was trained on.
        - A step waits for its batch inside TensorFlow, so Ctrl-C takes effect once that has come.
          `keras.config.max_epochs` and `max_steps_per_epoch` apply as in Keras.
    """
    mistakes.check_call("fit", model, loader, unknown)
    epochs = keras_lanes.capped("epochs", arguments.whole_number("epochs", epochs, 0))
    initial_epoch = arguments.whole_number("initial_epoch", initial_epoch, 0)
    if steps_per_epoch is not None:
        steps_per_epoch = arguments.whole_number("steps_per_epoch", steps_per_epoch)
    if not isinstance(validation_freq, list | tuple | set | frozenset | range):
        every = arguments.whole_number("validation_freq", validation_freq)
        validation_freq = range(every, epochs + 1, every)
    plan = cursor_of(loader).built.plan
    examples = replace(
        Examples(x, y, sample_weight),
        class_weights=class_weights(class_weight, y, plan),
        one_hot=mistakes.one_hot_width(model, y, plan, None),
    )
    mistakes.warn_if_class_sorted(plan)
    mistakes.warn_if_rescaled_twice(model, plan)
    require_labels_within_outputs(model, cursor_of(loader).built, examples)

    classes.note_training(model, plan)
    cursor = loop.own_shard(model, loader)
    run = _Run(model, cursor, examples, loop.capped_steps(steps_per_epoch, cursor))
    validate: Pass | ByKeras | None = None
    if isinstance(validation_data, Loader):
        validate = _on_loader(model, plan, validation_data, examples, validation_steps)
    elif validation_data is not None:
        validate = _by_keras(model, validation_data, validation_steps, validation_batch_size)

    with keras_lanes.strategy_of(model).scope(), keras_lanes.fitting(model):
        params = {"epochs": epochs, "steps": run.steps}
        callbacks = loop.callback_list(model, callbacks, verbose, True, **params)
        run.train(callbacks, range(initial_epoch, epochs), validate, validation_freq)
    return model.history


def _on_loader(
    model: Model, train: Plan, validation: Loader, examples: Examples, steps: int | None
) -> Pass:
    built = cursor_of(validation).built
    mistakes.warn_if_rescaled_twice(model, built.plan)
    weighted = examples.sample_weight in built.host.schema
    examples = replace(
        examples,
        sample_weight=examples.sample_weight if weighted else None,
        class_weights=(),
    )
    return Pass(model, "test", validation, held_out(examples, model, built, train), steps)


def _by_keras(model: Model, data: Any, steps: int | None, batch_size: int | None) -> ByKeras:
    mistakes.refuse_pipeline(data)
    x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
    given = {"sample_weight": weight, "steps": steps, "batch_size": batch_size}
    return lambda callbacks: model.evaluate(x, y, callbacks=callbacks, return_dict=True, **given)


class _Run:
    def __init__(self, model: Model, cursor: Cursor, examples: Examples, steps: int | None) -> None:
        self._model, self._cursor = model, cursor
        self._step = step_for(model, "train", cursor.built, examples)
        self._monitors: list[InputMonitor] = []
        self._steps_per_epoch = steps
        self.steps = steps or cursor.built.plan.epoch.steps
        self._epoch = self._done = 0  # where a backup made now would go on from

    def train(
        self,
        callbacks: Any,
        epochs: range,
        validate: Pass | ByKeras | None,
        validated: Container[int],
    ) -> None:
        model, cursor, step = self._model, self._cursor, self._step
        self._monitors = [each for each in callbacks.callbacks if isinstance(each, InputMonitor)]
        backups = [
            Backup(each, cursor, step.replicas.worker)
            for each in callbacks.callbacks
            if isinstance(each, keras.callbacks.BackupAndRestore)
        ]
        if not step.has_run:
            Promotion.give_all_back()
        inspect = checking(self._monitors, cursor.built, step.examples.names())
        stand_in = functools.partial(_first_batch, speed=cursor.built.speed)
        consumer = consumer_of(step, self._has_trained, inspect, stand_in)
        stream = Stream(cursor, consumer, self._steps_per_epoch)
        with contextlib.ExitStack() as stack:
            stack.callback(stream.close)
            for backup in backups:
                stack.enter_context(backup.following(lambda: (self._epoch, self._done)))
            attach(self._monitors, step.devices, stack)
            model.stop_training = False
            loop.reset_counter(model, "train")
            callbacks.on_train_begin()
            self._epoch, self._done = self._start(stream, backups, epochs.start)
            logs = None
            for epoch in range(self._epoch, epochs.stop):
                logs = self._one_epoch(
                    callbacks, stream, validate if epoch + 1 in validated else None
                )
                self._epoch, self._done = epoch + 1, 0
                callbacks.on_epoch_end(epoch, logs)
                if model.stop_training:
                    break
        if epochs.stop > 0 and hasattr(model.optimizer, "finalize_variable_values"):
            model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.on_train_end(logs)
        for backup in backups:
            backup.finish()

    def _start(self, stream: Stream, backups: list[Backup], initial_epoch: int) -> tuple[int, int]:
        by_keras = keras_lanes.restored_progress(self._model, stream.steps)
        if by_keras is None:
            return stream.start(initial_epoch)
        if backups and (exact := backups[-1].restore()) is not None:
            return stream.resume(*exact)
        stream.seek(*by_keras)
        return by_keras

    def _one_epoch(
        self, callbacks: Any, stream: Stream, validate: Pass | ByKeras | None
    ) -> dict[str, Any]:
        model, monitors = self._model, self._monitors
        if isinstance(validate, Pass):
            validate.read_ahead(monitors, self._has_trained)
            validate = functools.partial(validate.evaluate, monitors=monitors)
        model.reset_metrics()
        callbacks.on_epoch_begin(self._epoch)
        batches = timing(monitors, stream.epoch(self._done))
        bounds = self._done, self._steps_per_epoch
        last = loop.run_steps(model, "train", batches, self._checked_step, callbacks, *bounds)
        logs = loop.final_logs(model, last)
        results = {} if validate is None else validate(callbacks)
        return logs | {f"val_{name}": value for name, value in results.items()}

    def _has_trained(self) -> bool:
        return self._step.has_run

    def _checked_step(self, turn: Turn, most: int) -> Any:
        # After a callback has moved the loader, the batches behind this one are the wrong ones.
        logs = turn.run(1 if self._cursor.was_moved else most)
        self._done += 1
        for monitor in self._monitors:
            monitor.check(logs.get("loss", 0.0))
        return logs


def _first_batch(host: HostDatasets, speed: Speed) -> Batch:
    """A batch with a real sample, for a worker whose first step has none."""
    batch = first_batch(host, speed)
    if not (batch["index"].numpy() >= 0).any():
        raise DataError(host.plan.source.location, "there are fewer samples than workers")
    return batch
