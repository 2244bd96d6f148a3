"""Matching a held-out loader's classes, by name, to those that a model was trained on."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base.lanes.keras_lanes import Model
from gpupipe.plan.plan import Plan
from gpupipe.sources import listing

_trained_on: weakref.WeakKeyDictionary[Model, list[str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Renumbering:
    entries: tuple[str, ...]  # those of a batch that hold classes
    numbers: tuple[int, ...]  # the model's number for each of the loader's classes
    width: int  # how many classes the model has

    def __call__(self, name: str, values: tf.Tensor) -> tf.Tensor:
        if name not in self.entries:
            return values
        if values.dtype.is_floating:  # a column for each class. The last is one of zeros.
            columns = np.full(self.width, len(self.numbers))
            columns[[*self.numbers]] = np.arange(len(self.numbers))
            return tf.gather(tf.pad(values, [[0, 0], [0, 1]]), columns, axis=1)
        # A mask counts from 1. Its background and any padding stay as they are.
        own, first = tf.cast(values, tf.int64), int(name == "mask")
        place = tf.minimum(tf.maximum(own - first, 0), len(self.numbers) - 1)
        renumbered = tf.gather(np.array(self.numbers, np.int64), place) + first
        return tf.cast(tf.where(tf.equal(place, own - first), renumbered, own), values.dtype)


def note_training(model: Model, plan: Plan) -> None:
    _trained_on[model] = plan.classes or []


def renumbering(model: Model, plan: Plan, used: set[str]) -> Renumbering | None:
    """None if the loader's numbers are the model's, or are all that there is to go by."""
    own, trained, objects = plan.classes, _trained_on.get(model), plan.source.objects
    is_drawn = objects and objects.masks and not objects.masks.instances
    holding = ["label"] if plan.labels else ["box_labels", *["mask"] * bool(is_drawn)]
    if not (entries := tuple(name for name in holding if name in used)) or not own:
        return None
    if _are_numbers(own):
        if not trained or not set(own) <= set(trained):
            return None
    elif not trained or (_are_numbers(trained) and not set(own) <= set(trained)):
        _require_every_class(model, plan, own, entries)
        return None
    if own == trained:
        return None
    if unknown := [name for name in own if name not in trained]:
        raise ValueError(
            f"{plan.source.location} has classes that the model wasn't trained on: "
            f"{listing.some(unknown)}. The training classes are {listing.some(trained)}. Spell "
            "them alike, or give both sources the same classes=[...]."
        )
    number = {name: place for place, name in enumerate(trained)}
    return Renumbering(entries, tuple(number[name] for name in own), len(trained))


def _are_numbers(classes: list[str]) -> bool:
    return all(name == str(number) for number, name in enumerate(classes))


def _require_every_class(
    model: Model, plan: Plan, own: list[str], entries: tuple[str, ...]
) -> None:
    """Of a model that was loaded, or trained in another way, only the outputs tell anything."""
    outputs = getattr(model, "outputs", None) or []
    if entries == ("label",) and len(outputs) == 1 and len(outputs[0].shape) == 2:
        width = outputs[0].shape[1] or 0
        if width > len(own) or (width == len(own) == 1 and plan.recipe.label_mode is None):
            raise ValueError(
                f"The model tells {max(width, 2)} classes apart, but {plan.source.location} has "
                f"only {listing.some(own)}, so their numbers are unknown. Give that source all the "
                "training classes in their order, as in classes=train_loader.classes."
            )
