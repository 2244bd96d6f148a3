"""Matching a held-out loader's classes, by name, to those that a model was trained on."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base.lanes.keras_lanes import Model
from gpupipe.plan.plan import Plan
from gpupipe.sources import listing, numbering
from gpupipe.training.keras.mistakes import names_of

_trained_on: weakref.WeakKeyDictionary[Model, list[str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Renumbering:
    entries: tuple[str, ...]  # those of a batch that hold classes
    numbers: tuple[int, ...]  # the model's number for each of the loader's classes, or -1
    width: int  # how many classes the model has

    def __call__(self, name: str, values: tf.Tensor) -> tf.Tensor:
        if name not in self.entries:
            return values
        if values.dtype.is_floating:  # a column for each class. The last is one of zeros.
            own = {number: column for column, number in enumerate(self.numbers)}
            columns = np.array([own.get(n, len(self.numbers)) for n in range(self.width)], np.int64)
            return tf.gather(tf.pad(values, [[0, 0], [0, 1]]), columns, axis=1)
        # A mask counts from 1. Its background and any padding stay as they are.
        given, first = tf.cast(values, tf.int64), int(name == "mask")
        place = tf.minimum(tf.maximum(given - first, 0), len(self.numbers) - 1)
        renumbered = tf.gather(np.array(self.numbers, np.int64), place) + first
        return tf.cast(tf.where(tf.equal(place, given - first), renumbered, given), values.dtype)


def note_training(model: Model, plan: Plan) -> None:
    _trained_on[model] = plan.classes or []


def known_to(model: Model, plan: Plan) -> list[str]:
    """The classes in the order of the model's outputs, as far as that can be known."""
    return _trained_on.get(model) or plan.classes or []


def renumbering(model: Model, plan: Plan, used: set[str]) -> Renumbering | None:
    """None if the loader's numbers are the model's, or are all that there is to go by."""
    own, trained, objects = plan.classes, _trained_on.get(model), plan.source.objects
    is_drawn = objects and objects.masks and not objects.masks.instances
    holding = ["label"] if plan.labels else ["box_labels", *["mask"] * bool(is_drawn)]
    if not (entries := tuple(name for name in holding if name in used)) or not own:
        return None
    if own == trained:
        return None
    unknown = [own[n] for n in _occurring(plan, len(own)) if own[n] not in (trained or ())]
    if _are_numbers(own) and (unknown or not trained):
        return None
    if not trained or (unknown and _are_numbers(trained)):
        _require_every_class(model, plan, own, entries)
        return None
    if unknown:
        raise ValueError(
            f"{plan.source.location} has classes that the model wasn't trained on: "
            f"{listing.some(unknown)}. The training classes are {listing.some(trained)}. Spell "
            "them alike, or give both sources the same classes=[...]."
        )
    number = {name: place for place, name in enumerate(trained)}
    return Renumbering(entries, tuple(number.get(name, -1) for name in own), len(trained))


def _occurring(plan: Plan, count: int) -> Iterable[int]:
    """Labels from 1 up leave class 0 empty, and so may an empty folder."""
    values = plan.labels and plan.labels.values
    return np.unique(values[plan.rows]).tolist() if isinstance(values, np.ndarray) else range(count)


def _are_numbers(classes: list[str]) -> bool:
    return all(name == str(number) for number, name in enumerate(classes))


def _require_every_class(
    model: Model, plan: Plan, own: list[str], entries: tuple[str, ...]
) -> None:
    """Of a model that was loaded, or trained in another way, the classes can't be known."""
    if other := numbering.in_another_order(plan.source, own):
        raise ValueError(
            f"{plan.source.location} and {other} number the same classes differently, and the "
            "model may have been trained on either. Give both the training order as classes=[...]."
        )
    outputs = getattr(model, "outputs", None) or []
    classifies = any("crossentropy" in name.lower() for name in names_of(model.loss))
    if classifies and entries == ("label",) and len(outputs) == 1 and len(outputs[0].shape) == 2:
        width = outputs[0].shape[1] or 0
        if width > len(own) or (width == len(own) == 1 and plan.recipe.label_mode is None):
            raise ValueError(
                f"The model tells {max(width, 2)} classes apart, but {plan.source.location} has "
                f"only {listing.some(own)}, so their numbers are unknown. Give that source all the "
                "training classes in their order, as in classes=train_loader.classes."
            )
