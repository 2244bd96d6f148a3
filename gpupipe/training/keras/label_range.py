"""Finding labels beyond a model's outputs before training. Under XLA they only give NaN."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base.lanes.keras_lanes import Model, keras
from gpupipe.errors import DataError
from gpupipe.host.built import Built
from gpupipe.host.conveyor import first_batch
from gpupipe.training.keras.examples import Examples
from gpupipe.training.keras.mistakes import names_of


def require_labels_within_outputs(model: Model, built: Built, examples: Examples) -> None:
    for name, loss, width in _heads(model, examples.y):
        kind = names_of(loss)[0].lower().replace("_", "")
        is_binary = kind.startswith("binarycrossentropy") and width == 1 and name == "label"
        is_class_number = is_binary or kind.startswith("sparsecategorical")
        if not (is_class_number and width) or getattr(loss, "axis", -1) != -1:
            continue
        values = _values(built, name)
        if examples.renumbering and name in examples.renumbering.entries:
            values = examples.renumbering(name, tf.constant(values, tf.int64)).numpy()
        values = values[values != _ignored(loss)]
        count = 2 if is_binary else width
        if len(beyond := values[values >= count]):
            raise ValueError(
                f"{built.plan.source.location} has the {name} {beyond.max():g}, but the model "
                f"tells only the classes 0 to {count - 1} apart, so its loss would be NaN or "
                f"wrong. {_fix(name, values, count)}"
            )


def _heads(model: Model, y: Any) -> Iterator[tuple[str, Any, int | None]]:
    """Each target's name, with its loss and the width of its output, where those can be paired."""
    outputs = getattr(model, "outputs", None) or []
    widths, losses = [each.shape[-1] for each in outputs], tf.nest.flatten(model.loss)
    if not outputs and isinstance(model, keras.Sequential) and model.layers:
        widths = [getattr(model.layers[-1], "units", None)]
    if isinstance(y, Mapping) or isinstance(model.loss, Mapping):
        names = getattr(model, "output_names", None) or []
        if not (isinstance(y, Mapping) and y.keys() == set(names)):
            return
        y = [y[name] for name in names]
        losses = [model.loss.get(n) for n in names] if isinstance(model.loss, Mapping) else losses
    targets = tf.nest.flatten(y)
    losses *= len(targets) if len(losses) == 1 else 1
    if y is not None and len(targets) == len(losses) == len(widths):
        heads = zip(targets, losses, widths, strict=True)
        yield from (head for head in heads if head[1] is not None)


def _ignored(loss: Any) -> Any:
    return loss.get_config().get("ignore_class") if isinstance(loss, keras.losses.Loss) else None


def _values(built: Built, name: str) -> np.ndarray:
    """All that the table holds, or else those of the first batch."""
    plan = built.plan
    if plan.rows is None:  # a look at the user's own dataset might use up its first samples
        is_known = name == "label" and not (plan.recipe.maps or plan.source.filters)
        return np.arange(len(plan.classes or ()) * is_known)
    column = plan.labels.values if name == "label" and plan.labels else plan.source.fields.get(name)
    if isinstance(column, np.ndarray) and column.dtype.kind in "iuf" and not plan.recipe.maps:
        return np.unique(column[np.setdiff1d(plan.rows, list(plan.source.defects))])
    with contextlib.suppress(DataError):  # the first epoch will raise it again
        if name in built.host.schema.specs:
            batch = first_batch(built.host, built.speed)
            return np.unique(batch[name].numpy()[batch["index"].numpy() >= 0])
    return np.zeros(0)


def _fix(name: str, values: np.ndarray, count: int) -> str:
    wider = f"give the model {int(values.max()) + 1} outputs"
    if name == "mask":
        return (
            "Number the classes with decode(mask_values={...}), leave a value out with the "
            f"loss's ignore_class=, or {wider}."
        )
    if name == "label" and values.min() >= 1 and values.max() == count:
        return f'If the labels count from 1, say .labels("int", first=1). Otherwise {wider}.'
    return f"Correct the labels, or {wider}."
