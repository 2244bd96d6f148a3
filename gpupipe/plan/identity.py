"""The text by which saved states, profiles and disk caches recognise their pipeline.

States and profiles hold digests of this text, so it must never change for a pipeline that could
already be written. A stricter comparison goes under a new key, as `details` does.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import storage
from gpupipe.decoding.options import WHOLE, DecodeOptions
from gpupipe.device.annotations import AnnotationRules
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.warp import Fill
from gpupipe.plan.plan import Plan
from gpupipe.plan.recipe import Recipe
from gpupipe.sources.source import Source
from gpupipe.transforms.base import Transform
from gpupipe.transforms.crops import RandomResizedCrop

# How our private classes and their fields are spelled, in order. The code may rename them, but
# these words stay. A new field goes at the end, and needs a default, which is left out of the text.
# Transforms need no entry: their names and fields are public, and so are fixed already.
SPELLINGS: dict[type, tuple[str, str]] = {
    DecodeOptions: (
        "Decode",
        "size channels dtype fit antialias max_value on_error max_pixels mask_values annotated"
        " target_scale has_target shorter interpolation unasked like central ignores_exif"
        " value_range ct_window",
    ),
    Augmentation: ("Stage", "transforms fill rules views classes window_size given"),
    Fill: ("Fill", "mode value mask_value"),
    AnnotationRules: ("TargetRules", "min_box_visibility keypoint_pairs instances"),
}


def describe(value: Any, in_detail: bool = False) -> str:
    """Like `repr`, but with no addresses and no defaults. A function is known by its name.

    `in_detail` also looks inside dicts, sets, partials and transforms that aren't dataclasses.
    """
    each = functools.partial(describe, in_detail=in_detail)
    if isinstance(value, DecodeOptions):  # "stored" is the default's first spelling
        value = dataclasses.replace(
            value, annotated=value.annotated or "stored", unasked=(), ct_window=None
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        own = type(value).__name__, " ".join(field.name for field in fields)
        name, words = SPELLINGS.get(type(value), own)
        given = (
            f"{word}={text}"
            for word, field in zip(words.split(), fields, strict=True)
            if (text := each(getattr(value, field.name))) != each(field.default)
        )
        return f"{name}({', '.join(given)})"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(each, value))})"
    if isinstance(value, np.ndarray | np.generic):
        return each(value.tolist())
    if value is None or isinstance(value, str | int | float):
        return repr(value + 0.0 if isinstance(value, float) else value)  # -0.0 is 0.0
    if isinstance(value, functools.partial):
        return each(value.func) + (each((value.args, value.keywords)) if in_detail else "")
    name = getattr(value, "__name__", type(value).__name__)
    return name + each(inside) if in_detail and (inside := _inside(value)) is not None else name


def _inside(value: Any) -> Any:
    """The plain data that an object holds. Variables change as training goes, so they have none."""
    if isinstance(value, Transform):
        return {name: held for name, held in vars(value).items() if not name.startswith("_")}
    if isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        return sorted(describe(item, in_detail=True) for item in items)
    if isinstance(value, bytes | range | slice | complex | enum.Enum | np.dtype | tf.DType):
        return repr(value)
    return tf.get_static_value(value) if isinstance(value, tf.Tensor) else None


def meaning(recipe: Recipe, in_detail: bool = False) -> dict[str, str]:
    """Each part of the recipe that shapes the batches."""
    parts: dict[str, Any] = {
        "shuffle": recipe.shuffle_kind,
        "balance": recipe.balance,
        "shard": recipe.shard,
        "decode": recipe.decode,
        "filter": recipe.source.filters,
        "map": recipe.maps,
        "batch": (recipe.asked_batch_size or recipe.batch_size or None, recipe.remainder),
        "augment": recipe.augmentation,
    }
    # These are spelled out only where they are used, which keeps the text of all other recipes.
    if recipe.echo > 1:
        parts["batch"] = (parts["batch"], "echo", recipe.echo)
    if recipe.whole_size or recipe.cache_quality:
        parts["decode"] = (
            recipe.decode,
            recipe.whole_size,
            recipe.cache_quality,
            recipe.cached_maps,
        )
    if recipe.vectors:
        parts["vector"] = tuple(recipe.vectors.items())
    return {name: describe(value, in_detail) for name, value in parts.items()}


def of_state(plan: Plan) -> dict[str, str]:
    """A short digest of each thing that a position depends on."""
    parts = {
        "seed": str(plan.seed),
        "labels": plan.labels.mode if plan.labels else "",
        **meaning(plan.recipe),
    }
    return {"data": of_data(plan.source, plan.rows), **_shortened(parts)}


def details(plan: Plan) -> dict[str, str]:
    """The same for what `of_state` overlooks. The first states were saved without these."""
    parts = meaning(plan.recipe, in_detail=True)
    closer = {name: parts[name] for name in ("filter", "map", "augment")}
    return _shortened({"data": plan.source.details(), **closer})


def of_profile(recipe: Recipe, bare: bool) -> str:
    """A `bare` profile is for any recipe over the same data at the same size."""
    data = (recipe.source.location, str(recipe.decode.size if recipe.decode else None))
    if bare:
        return storage.digest(*data)
    parts = (text for name, text in meaning(recipe).items() if name != "shard")
    return storage.digest(*data, str(recipe.cache), *parts)


def of_cache(plan: Plan) -> str:
    recipe, augmentation = plan.recipe, plan.augmentation
    # With Patch, whole images are kept, which suit any size and any way of placing the patch.
    decode = recipe.decode
    if decode and decode.patch:
        decode = dataclasses.replace(decode, size=(0, 0), fit=WHOLE)
    elif decode and recipe.whole_size:
        decode = dataclasses.replace(decode, size=recipe.whole_size, fit=RandomResizedCrop())
    framing: tuple[Any, ...] = (decode, augmentation.rules, augmentation.fill.mask_value)
    framing += (
        decode and (decode.annotated, decode.unasked, decode.ct_window),
    )  # which `describe` leaves out
    framing += (recipe.cache_quality, recipe.maps[: recipe.cached_maps])
    if recipe.cached_maps:  # their results hold the labels and the columns too
        framing += (recipe.label_mode, tuple(recipe.vectors.items()))
    return storage.digest(plan.source.location, _row_bytes(plan.rows), describe(framing))


def of_data(source: Source, rows: np.ndarray | None) -> str:
    return storage.digest(storage.digest(source.fingerprint(), _row_bytes(rows)))[:12]


def _row_bytes(rows: np.ndarray | None) -> bytes:
    return b"" if rows is None else rows.astype("<i8").tobytes()


def _shortened(parts: Mapping[str, str]) -> dict[str, str]:
    return {name: storage.digest(text)[:12] for name, text in parts.items()}
