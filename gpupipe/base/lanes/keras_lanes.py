"""What differs between Keras 2 and 3, and the few private parts of them that we need."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from gpupipe.base.lanes import private
from gpupipe.errors import warn

keras = tf.keras
KERAS_3 = hasattr(keras, "ops")
BACKEND = keras.backend.backend()

# Keras 2 lets a step use Python's `if` and `for` on tensors.
AUTOGRAPH = not KERAS_3
# The method by which `BackupAndRestore` writes a backup.
BACK_UP = "_save_model" if KERAS_3 else "_backup"
# Keras 3.0 to 3.9 add up the replicas' metrics wrongly, and the earliest also their gradients.
MIRRORS_WRONGLY = KERAS_3 and int(keras.version().split(".")[1]) < 10 and keras.version() < "4"

Model = Any  # a keras.Model, which mypy can't see


_RandomLayer: Any = keras.layers.Layer if KERAS_3 else keras.__internal__.layers.BaseRandomLayer


class SeededLayer(_RandomLayer):
    """A layer with a generator of Keras's own, which is seeded as it is made and is not saved."""

    def __init__(self, **kwargs: Any) -> None:
        if KERAS_3:
            super().__init__(**kwargs)
            self._seeds = keras.random.SeedGenerator()
        else:
            super().__init__(force_generator=True, **kwargs)

    def _next_seed(self) -> tf.Tensor:
        if KERAS_3:
            return tf.random.stateless_uniform(
                [], tf.cast(self._seeds.next(), tf.int32), 0, 2**62, tf.int64
            )
        return self._random_generator.random_uniform([], 0, 2**62, tf.int64)


def strategy_of(model: Model) -> tf.distribute.Strategy:
    """On another backend, a model has none."""
    return model.distribute_strategy if BACKEND == "tensorflow" else tf.distribute.get_strategy()


def require_compiled(model: Model) -> None:
    if not (model.compiled if KERAS_3 else private(model, "_is_compiled")):
        raise ValueError("The model has no loss or optimizer yet. Call model.compile(...) first.")


def steps_per_execution(model: Model) -> int:
    if KERAS_3:
        return model.steps_per_execution
    steps = private(model, "_steps_per_execution")
    return 1 if steps is None else int(steps.numpy())


def capped(name: str, wanted: Any) -> Any:
    """`epochs` or `steps_per_epoch`, held to `keras.config`'s limit for a debugging run.

    None stands for a number that is unknown or endless.
    """
    limit = getattr(keras.config, f"max_{name}", lambda: None)() if KERAS_3 else None
    if not limit or (wanted is not None and wanted <= limit):
        return wanted
    warn(f"Limiting {name} to {limit}, because keras.config.max_{name}() says so.")
    return limit


def given_metrics(model: Model) -> list[Any]:
    """What `compile` got as `metrics` and `weighted_metrics`."""
    holder = private(model, "_compile_metrics") if KERAS_3 else model.compiled_metrics
    return (
        []
        if holder is None
        else [private(holder, "_user_metrics"), private(holder, "_user_weighted_metrics")]
    )


def keras_function(model: Model, kind: str) -> Any:
    """Keras's own step, not yet traced. Compiling again replaces it, so ours is cached on it."""
    getattr(model, f"make_{kind}_function")()
    return getattr(model, f"{kind}_function")


def build_for_replicas(model: Model, data: Any) -> None:
    """Keras 3 can't make its variables inside a replica's step."""
    if KERAS_3:
        with strategy_of(model).scope():
            if model.compiled:
                private(model, "_symbolic_build")(data_batch=data)
            elif not model.built:  # Keras's own way needs an optimizer, even to predict
                model(keras.utils.unpack_x_y_sample_weight(data)[0])


def single_step_function(model: Model, kind: str) -> Any:
    """On JAX: Keras's compiled step for one batch, whatever its `steps_per_execution`."""
    if keras.distribution.distribution():  # it lists the variables, and the optimiser's may be new
        getattr(model, f"make_{kind}_function")(force=True)
    own, together = keras_function(model, kind), model.steps_per_execution
    if together == 1:
        return own
    try:
        model.steps_per_execution = 1
        getattr(model, f"make_{kind}_function")(force=True)
        return getattr(model, f"{kind}_function")
    finally:
        model.steps_per_execution = together
        setattr(model, f"{kind}_function", own)


def jax_step(model: Model, kind: str, function: Any, data: Any) -> Any:
    """Its logs or outputs. As in Keras's own loop, variables are written back only on demand."""
    names = ["trainable_variables", "non_trainable_variables"]
    names += ["optimizer_variables"] * (kind == "train")
    names += ["metrics_variables"] * (kind != "predict")
    held = None if private(model, "_jax_state_synced") else private(model, "_jax_state")
    if not held or list(held) != names:
        write_back(model)
        state = private(model, "_get_jax_state")(**dict.fromkeys(names, True))
    else:
        state = tuple(held.values())
    result, state = function(state, iter([data]))
    # Not by assignment, where Keras would wrap the lists in a type that JAX doesn't take.
    object.__setattr__(model, "_jax_state", dict(zip(names, state, strict=True)))
    object.__setattr__(model, "_jax_state_synced", False)
    return result


def write_back(model: Model) -> None:
    """Give the variables the values that `jax_step` has reached."""
    if BACKEND == "jax":
        model.jax_state_sync()


def step_counter(model: Model, kind: str) -> tf.Variable | None:
    """What Keras 2's `TensorBoard` and `BackupAndRestore` take for the number of steps."""
    return None if KERAS_3 else private(model, f"_{kind}_counter")


def metric_variables(model: Model) -> list[tf.Variable]:
    variables = [variable for metric in model.metrics for variable in metric.variables]
    return [variable.value for variable in variables] if KERAS_3 else variables


def unweighted_losses(model: Model) -> list[tuple[tf.Variable, tf.Variable]]:
    """The total and the count of each output's mean loss, where a short batch counts as a full one.

    Keras 3 weighs those means by the batch size at tracing, and so not at all if that is unknown.
    """
    means = getattr(private(model, "_compile_loss"), "metrics", ()) if KERAS_3 else ()
    return [(mean.total.value, mean.count.value) for mean in means]


def as_list(model: Model, logs: dict[str, Any]) -> Any:
    """What `evaluate` returns without `return_dict`."""
    if KERAS_3:
        return private(model, "_flatten_metrics_in_order")(logs)
    return _keras_2("training", "flatten_metrics_in_order")(logs, model.metrics_names)


@contextlib.contextmanager
def fitting(model: Model) -> Iterator[None]:
    """What Keras 2's `fit` sets up around its loop."""
    if KERAS_3:
        yield
        return
    # TensorBoard would draw this function, and fail because it was never traced.
    unused, model.train_tf_function = model.train_tf_function, None
    try:
        with _keras_2("training_utils", "RespectCompiledTrainableState")(model):
            yield
    finally:
        model.train_tf_function = model.train_tf_function or unused
        model._training_state = None  # left by a `BackupAndRestore` that was interrupted  # noqa: SLF001


def restored_progress(model: Model, steps: int | None) -> tuple[int, int] | None:
    """The epoch and step to go on from, if a callback has just restored a backup."""
    if KERAS_3:
        epoch = private(model, "_initial_epoch")
        model._initial_epoch = None  # noqa: SLF001
        return None if epoch is None else (epoch, 0)
    epoch, step = private(model, "_maybe_load_initial_counters_from_ckpt")(steps or 0, -1)
    return None if epoch < 0 else (int(epoch), int(step))


def backup_mark(callback: Any) -> list[int]:
    """The epoch and batch by which `BackupAndRestore` will know the backup that it writes now."""
    if KERAS_3:
        return [private(callback, "_current_epoch"), private(callback, "_last_batch_seen")]
    state = private(callback, "_training_state")
    return [
        int(private(state, "_ckpt_saved_epoch").numpy()),
        int(private(state, "_ckpt_saved_batch").numpy()),
    ]


def restored_mark(callback: Any) -> list[int]:
    """The `backup_mark` of the backup that was just restored."""
    if not KERAS_3:
        return backup_mark(callback)
    with tf.io.gfile.GFile(os.fspath(private(callback, "_training_metadata_path"))) as file:
        metadata = json.load(file)
    callback._current_epoch = metadata["epoch"]  # or it would mark the next backups as epoch 0  # noqa: SLF001
    return [metadata["epoch"], metadata["batch"]]


def _keras_2(module: str, name: str) -> Any:
    package = keras.Model.__module__.partition(".")[0]  # "keras", or "tf_keras"
    return private(f"{package}.src.engine.{module}", name)
