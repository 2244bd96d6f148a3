"""From a batch's dict to the `(x, y, sample_weight)` of a Keras step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import arguments
from gpupipe.base.lanes.keras_lanes import keras
from gpupipe.device.contract import check_examples
from gpupipe.host.built import Built
from gpupipe.plan.plan import Plan
from gpupipe.sources.source import Labels
from gpupipe.training.keras.classes import Renumbering
from gpupipe.transforms.base import Batch

Names = Any  # an entry's name, or a list, tuple or dict of them


@dataclass(frozen=True)
class Examples:
    x: Names
    y: Names = None
    sample_weight: str | None = None
    class_weights: tuple[float, ...] = ()  # by class number; later classes weigh 1
    one_hot: int | None = None  # make integer labels this wide
    renumbering: Renumbering | None = None

    def __post_init__(self) -> None:
        for argument, name in self._named():
            if not isinstance(name, str):
                raise TypeError(
                    f"{argument} takes the name of an entry of the loader's batches, but got "
                    f"{type(name).__name__}. Give arrays to gp.from_arrays."
                )

    def names(self) -> set[str]:
        return {name for _, name in self._named()}

    def require_among(self, built: Built) -> None:
        """Raise unless the loader's batches have these entries, and they go together."""
        available = [k for k, spec in built.augmented_spec.items() if spec.dtype != tf.string]
        for argument, name in self._named():
            if name not in available:
                spare = ", or y=None if the model needs no target" * (argument == "y")
                raise ValueError(
                    f"{argument}={name!r}, but the numeric entries of the loader's batches are "
                    f"{', '.join(sorted(available))}. Name one of those{spare}."
                )
        predicted = [] if self.y is None else tf.nest.flatten(self.y)
        check_examples(built.host.augmentation, tf.nest.flatten(self.x), predicted)

    def _named(self) -> Iterator[tuple[str, Any]]:
        yield from (("x", name) for name in tf.nest.flatten(self.x))
        if self.y is not None:
            yield from (("y", name) for name in tf.nest.flatten(self.y))
        if self.sample_weight is not None:
            yield "sample_weight", self.sample_weight

    def __call__(self, batch: Batch) -> Any:
        if self.renumbering:
            batch = {name: self.renumbering(name, values) for name, values in batch.items()}
        weight = None
        if self.sample_weight is not None:
            weight = tf.cast(batch[self.sample_weight], tf.float32)
        if self.class_weights:
            by_class = self._by_class(batch[self.y])
            weight = by_class if weight is None else _times(by_class, weight)
        x = tf.nest.map_structure(batch.get, self.x)
        if self.y is None:
            # Keras 2 would leave a list of inputs bare, and then take its second for y.
            is_list = weight is None and isinstance(x, list)
            return (x,) if is_list else keras.utils.pack_x_y_sample_weight(x, None, weight)
        y = tf.nest.map_structure(lambda name: self._target(name, batch[name]), self.y)
        return keras.utils.pack_x_y_sample_weight(x, y, weight)

    def _target(self, name: str, value: tf.Tensor) -> tf.Tensor:
        if name == "label" and self.one_hot and value.dtype.is_integer and value.shape.rank == 1:
            return tf.one_hot(value, self.one_hot)
        return value

    def _by_class(self, y: tf.Tensor) -> tf.Tensor:
        """A weight for each sample, or for each pixel of a mask."""
        known = len(self.class_weights)
        if y.shape.rank in (2, 4) and y.shape[-1] > 1:  # one-hot, or mixed
            table = np.array([*self.class_weights, *[1] * y.shape[-1]], np.float32)[: y.shape[-1]]
            return tf.reduce_sum(tf.cast(y, tf.float32) * table, -1)
        y = y[..., 0] if y.shape.rank in (2, 4) else y
        number = tf.cast(tf.round(y) if y.dtype.is_floating else y, tf.int64)
        number = tf.where((number >= 0) & (number < known), number, known)
        return tf.gather(np.array([*self.class_weights, 1], np.float32), number)


def _times(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The product, where one may have a value for each sample and the other for each pixel."""
    a, b = sorted((a, b), key=lambda each: each.shape.rank)
    return a[(..., *[None] * (b.shape.rank - a.shape.rank))] * b


def class_weights(given: Any, y: Names, plan: Plan) -> tuple[float, ...]:
    """Keras's `class_weight` as a table."""
    if given is None:
        return ()
    is_balanced = isinstance(given, str) and given == "balanced"
    if not (is_balanced or isinstance(given, Mapping)):
        raise TypeError(
            f'class_weight must be a dict like {{0: 1.0, 1: 4.0}} or "balanced", not {given!r}.'
        )
    labels = plan.labels if y == "label" else None
    if not isinstance(y, str) or (labels and labels.mode == "multi_hot"):
        raise ValueError(
            "class_weight needs one target with one class for each sample or pixel. Put a weight "
            "in a field of the source, and name that as sample_weight."
        )
    if is_balanced:
        return _balanced(labels, plan)
    weights = {
        arguments.whole_number("class_weight's key", key, 0): arguments.number(
            "class_weight's value", value, 0
        )
        for key, value in given.items()
    }
    last = max(weights, default=-1)
    if labels and labels.classes and last >= (classes := len(labels.classes)):
        raise ValueError(
            f"class_weight has the key {last}, but the classes are 0 to {classes - 1}."
        )
    return tuple(weights.get(number, 1.0) for number in range(last + 1))


def _balanced(labels: Labels | None, plan: Plan) -> tuple[float, ...]:
    """As in scikit-learn: the samples, over the number of classes times the class's samples."""
    if labels is None or labels.values is None or labels.mode == "float" or plan.rows is None:
        raise ValueError(
            'class_weight="balanced" counts the classes of y="label" up front, which needs a '
            "source of files, records or arrays with a class for each sample. Give a dict instead."
        )
    if plan.recipe.balance:
        raise ValueError('balance() has evened out the classes. Leave class_weight="balanced" out.')
    counts = np.bincount(labels.values[np.setdiff1d(plan.rows, list(plan.source.defects))])
    share = counts.sum() / np.count_nonzero(counts)
    return tuple(float(share / count) if count else 1.0 for count in counts)
