"""One recipe for the samples of several."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from gpupipe.plan.recipe import Recipe
from gpupipe.sources.concat import joined_source

_CARRIED = ("source", "label_mode", "rows", "selections", "augment_arguments")
_CALLS = {"maps": "map", "batch_size": "batch", "augmentation": "augment", "vectors": "vector"}


def joined_recipe(recipes: Sequence[Recipe]) -> Recipe:
    for recipe in recipes:
        if not recipe.source.has_table:
            raise ValueError(
                "concat needs every label up front, but a dataset gives them as it is read. Join "
                "datasets with their own concatenate()."
            )
        bare = Recipe(recipe.source)
        for name in (each.name for each in fields(Recipe) if each.name not in _CARRIED):
            if getattr(recipe, name) != getattr(bare, name):
                raise ValueError(
                    f"concat joins samples before they are read, so the {_CALLS.get(name, name)}() "
                    "of one pipeline would be lost. Call it after concat."
                )
    modes = {recipe.label_mode for recipe in recipes if recipe.label_mode}
    if len(modes) > 1:
        raise ValueError(f"concat's pipelines have different labels(): {sorted(modes)}.")
    mode, source = next(iter(modes), None), joined_source([recipe.source for recipe in recipes])
    rows = [
        start + recipe.selected(recipe.source.labels(mode) if recipe.selections else None)
        for recipe, start in zip(recipes, source.starts, strict=False)
    ]
    return Recipe(source, mode, np.concatenate(rows))
