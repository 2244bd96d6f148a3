"""Mistakes in how a dataset augments and resizes, told from the flow of its tensors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import graphs
from gpupipe.tuning.handwritten.flow import DRAWING, Value, ancestors
from gpupipe.tuning.handwritten.running import first_elements, quick
from gpupipe.tuning.handwritten.stages import BATCHING, KEEPING, Stage
from gpupipe.tuning.result import Mistake
from gpupipe.tuning.running import Limits

Flow = Mapping[Stage, list[Value]]

_ALWAYS_BLENDING = {"ResizeBilinear", "ResizeBicubic", "ResizeArea", "ScaleAndTranslate"}
MASK_NAMES = re.compile(r"mask|seg|label|annot", re.IGNORECASE)
_FLAT_IN_A_MASK = 0.6  # the share of pixels that equal their neighbour


def augmentations(values: list[Value]) -> list[Value]:
    """The ops at which a random number first meets pixels, or meets them again."""
    return [
        value
        for value in ancestors(values)
        if any(each.has_pixels for each in value.inputs)
        and value.has_pixels
        and any(each.is_random and not each.has_pixels for each in value.inputs)
    ]


def frozen_by_a_cache(last: Stage, flow: Flow, limits: Limits) -> Iterator[Mistake]:
    for keeper in (stage for stage in last.upstream if stage.kind in KEEPING):
        met = augmentations([value for value in flow[keeper] if value.is_picture])
        draws = [value for value in ancestors(met) if value.is_draw]
        # Noise with fixed seeds is a sound way to make validation data, which isn't shuffled.
        if not draws and any(stage.kind == "shuffle" for stage in last.upstream):
            pixels = ancestors(value for value in flow[keeper] if value.is_picture)
            draws = [value for value in pixels if DRAWING.match(value.kind)]
        where = draws[0].where if draws else None
        for stage in keeper.upstream if where is None else ():
            if stage.kind == "map" and stage.ops & graphs.PYTHON_OPS and varies(stage, limits):
                where = stage.where
        if where is not None:
            yield Mistake(
                "frozen-augmentation",
                keeper.where,
                f"The {keeper.call} keeps the result of the random draw at {where}, so every "
                "epoch sees the first one's augmentation.",
                f"Keep only what is fixed: `.map(decode).{keeper.call}().map(augment)`.",
            )


def varies(stage: Stage, limits: Limits) -> bool:
    """Whether a map gives other pictures each time for one input."""
    same = stage.inputs[0].copy(quick).take(1).cache().repeat(6)
    results = limits.within(lambda: [tf.nest.flatten(each) for each in stage.over([same])])
    pictures = [[t for t in each if isinstance(t, tf.Tensor) and t.ndim > 1] for each in results]
    return not all(all(map(np.array_equal, each, pictures[0])) for each in pictures[1:])


def one_draw_for_a_batch(last: Stage, flow: Flow) -> Iterator[Mistake]:
    for stage in last.upstream:
        if stage.kind != "map" or not stage.inputs[0].is_batched or stage.batch_size == 1:
            continue
        # What is batched again is a clip or a group of views, which should share its draws.
        if any(each.kind in BATCHING and stage in each.upstream for each in last.upstream):
            continue

        def is_own(value: Value, stage: Stage = stage) -> bool:
            """A draw behind another only seeds it. A random size is meant for the whole batch."""
            is_any_size = value.kind.startswith("Resize") and None in value.shape[1:3]
            return value.stage is stage and not value.is_draw and not is_any_size

        pictures = [value for value in flow[stage] if value.is_picture]
        others = [value for value in flow[stage] if not value.is_picture]
        mixing = set(ancestors(others, is_own))  # MixUp and CutMix draw once, and mix the labels
        for draw in ancestors(pictures, is_own):
            is_shared = draw.is_draw and draw.stage is stage and _is_one_for_all(draw)
            if is_shared and draw not in mixing:
                yield Mistake(
                    "one-draw-for-a-batch",
                    draw.where,
                    f"The {stage.name} comes after batch, and draws once here, so all samples of "
                    "a batch get the same augmentation.",
                    f"Augment each sample: `.map(augment).batch({stage.batch_size or 'size'})`.",
                )
                break


def _is_one_for_all(draw: Value) -> bool:
    if draw.in_loop or draw.kind == "RandomShuffle" or not draw.shape.is_fully_defined():
        return False
    rows = draw.stage.batch_size
    return draw.shape.num_elements() == 1 if rows is None else rows not in draw.shape


def blended_masks(last: Stage, flow: Flow, limits: Limits) -> Iterator[Mistake]:
    values = flow[last]
    pictures = [value for value in values if value.is_picture]
    names = [*_names(last.dataset.element_spec)]
    if len(pictures) < 2 or len(names) != len(values):
        return
    for number, (name, value) in enumerate(zip(names, values, strict=True)):
        is_named = bool(MASK_NAMES.search(name))
        if not value.is_picture or (value is pictures[0] and not is_named):
            continue
        blend = _blend_made_integer(value)
        if blend is None:
            continue
        is_one_hot = any(each.kind == "OneHot" for each in ancestors([value]))
        if (
            is_named
            or is_one_hot
            or _looks_like_a_mask(first_elements(last, 4, limits), number, last.is_batched)
        ):
            is_resize = "Transform" not in blend.kind
            yield Mistake(
                "blended-mask",
                blend.where,
                "A mask is interpolated here and then made integer, so the border between two "
                "classes gets other classes' numbers.",
                'Use the nearest pixel: `tf.image.resize(mask, size, method="nearest")`.'
                if is_resize
                else 'Warp the mask with `interpolation="nearest"`.',
            )


def _names(spec: Any, name: str = "") -> Iterator[str]:
    if isinstance(spec, Mapping):
        for key in sorted(spec):
            yield from _names(spec[key], str(key))
    elif isinstance(spec, tuple):
        for each in spec:
            yield from _names(each, name)
    else:
        yield name


def _blend_made_integer(result: Value) -> Value | None:
    blends: dict[Value, Value | None] = {}
    sources = ancestors([result], lambda each: each.has_pixels)
    for value in sorted(sources, key=lambda each: each.depth):
        found = [blends.get(each) for each in value.inputs if each.has_pixels]
        if _blends(value):
            blends[value] = value
        elif value.dtype != tf.bool and value.kind != "ArgMax":  # which choose a class properly
            # A mask that was joined to a blended image, to crop both, is itself untouched.
            is_blended = any(found) if value.kind == "Merge" else all(found)
            blends[value] = next(filter(None, found), None) if is_blended else None
        if value.kind == "Cast" and value.dtype.is_integer and blends.get(value):
            return blends[value]
    return None


def _blends(value: Value) -> bool:
    if value.kind in _ALWAYS_BLENDING:
        sizes = (each.shape[1:3] for each in (value, value.inputs[0]))
        return not (value.shape[1:3].is_fully_defined() and next(sizes) == next(sizes))
    if value.op is None or not value.kind.startswith(("CropAndResize", "ImageProjectiveTransform")):
        return False
    method = value.op.get_attr("method" if value.kind == "CropAndResize" else "interpolation")
    return method.lower() != b"nearest"


def _looks_like_a_mask(elements: list[Any], number: int, is_batched: bool) -> bool:
    """The other half of a pair may be a photograph, which is right to interpolate."""
    tensors = [tf.nest.flatten(element)[number] for element in elements]
    masks = [np.asarray(row) for each in tensors for row in (each if is_batched else [each])]
    if not masks or masks[0].shape[2:] == (3,):
        return False
    has_few_values = max(mask.max() for mask in masks) < 64
    return has_few_values or np.mean([np.mean(m[1:] == m[:-1]) for m in masks]) > _FLAT_IN_A_MASK
