"""A look at a few samples, for what a source's table doesn't say."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.schema import LEAST_SIDE, PICTURES, Schema
from gpupipe.decoding.libraries import fallback
from gpupipe.decoding.options import DecodeOptions
from gpupipe.errors import DataError
from gpupipe.plan.plan import Plan
from gpupipe.sources.bands import bands_among
from gpupipe.sources.reading import Fetch, FileReader

_COUNT = 16


def payload_schema(plan: Plan, is_decoded_whole: bool = False) -> Schema:
    """What the source's reader gives, with a guess at the size of what differs between samples."""
    source, decode = plan.source, plan.recipe.decode
    schema = Schema(mask_fill=plan.augmentation.fill.mask_value).receiving(source.payload)
    files = [*bands_among(source.payload), "mask", *["target"] * source.has_table]
    for name in (name for name in files if name in schema and schema[name].dtype == tf.string):
        role: Any = name if name in PICTURES else "internal"
        entry = replace(schema[name], role=role, storage="file", becomes_unit=role == "target")
        schema = schema.adding({name: entry})
    if decode is None or None not in (schema.frame or [None]):
        return schema

    # Only an image's size can tell whether another array has a value for each of its pixels.
    arrays = may_be_pictures(
        {k: schema[k].spec for k in schema.named("label", "field", "target", "stray")}
    )
    # A file that is read by its path is decoded at once, but other images wait in queues.
    waits = is_decoded_whole or not isinstance(plan.reader, FileReader)
    # A look at the user's own dataset might use up its first samples.
    if arrays or (waits and (source.has_table or "ram_budget" in plan.recipe.options)):
        seen = payloads(plan, "image", lambda image: (_frame(decode, image), len(image)))
        if frames := [frame for frame, _ in seen if frame]:
            frame, size = max(frames, key=math.prod), max(size for _, size in seen)
            schema = replace(
                schema.without(*arrays).receiving(arrays, statistics.mode(frames)),
                usual_frame=frame,
                usual_file=size,
            )
    return schema


def may_be_pictures(specs: Mapping[str, tf.TensorSpec]) -> dict[str, tf.TensorSpec]:
    sides = {name: [n or 0 for n in (*spec.shape, 0, 0)] for name, spec in specs.items()}
    return {name: spec for name, spec in specs.items() if sorted(sides[name])[-2] >= LEAST_SIDE}


def per_pixel_columns(plan: Plan) -> list[str]:
    """The fields of the source's table that have a value for each pixel of their files."""
    fields, decode = plan.source.fields, plan.recipe.decode
    specs = may_be_pictures({name: tf.TensorSpec(v.shape[1:]) for name, v in fields.items()})
    if not specs or decode is None:
        return []
    frames = payloads(replace(plan, cache=None), "image", functools.partial(_frame, decode))
    return Schema().receiving(specs, next(filter(None, frames), ())).named("target", "stray")


def _frame(decode: DecodeOptions, image: Any) -> tuple[int, int] | None:
    if not isinstance(image, bytes):
        return image.shape[:2] if image.ndim > 1 else None
    with contextlib.suppress(fallback.UnreadableImage, ImportError):
        info = fallback.describe_image(image, max_pixels=decode.max_pixels)
        return info.height, info.width
    return None


def payloads(plan: Plan, entry: str, look: Callable[[Any], Any] = lambda v: v) -> list[Any]:
    """Some samples' `entry`, as bytes or arrays, or what `look` makes of each.

    Those that can't be read are left out.
    """
    if plan.rows is None and lanes.in_v1_graph():
        return []

    def read() -> list[Any]:
        rows = plan.rows
        if rows is not None:
            rows = plan.reader.spread(rows, _COUNT) if plan.reader.seeks else rows[:_COUNT]
        found = []
        for _, fetch in itertools.islice(plan.reader.each(rows), _COUNT):
            with contextlib.suppress(DataError):
                if not isinstance(value := fetch(entry), bytes) or value:
                    found.append(look(value))
        return found

    return lanes.eagerly(read)


def first_sample(plan: Plan, look: Callable[[int, Fetch], None], count: int = 1) -> None:
    """Show `look` the first samples, where that needs no stream to be opened."""

    def read() -> None:
        if plan.rows is not None and plan.reader.seeks:
            with contextlib.suppress(DataError):
                for index, fetch in plan.reader.each(plan.rows[:count]):
                    look(index, fetch)

    lanes.eagerly(read)


def target_decode(plan: Plan, decode: DecodeOptions) -> DecodeOptions:
    """How a target's files are decoded: as their images, unless they are of another kind."""
    limit = decode.max_pixels
    kinds: list[list[fallback.ImageInfo]] = []

    def look(_: int, fetch: Fetch) -> None:
        if kinds and _bands(kinds[-1][0]) == _bands(kinds[-1][1]):
            return  # a stray grey file among colour ones must not decide
        with contextlib.suppress(fallback.UnreadableImage, ImportError):
            files = map(fetch, ("image", "target"))
            kinds.append([fallback.describe_image(f, max_pixels=limit) for f in files])

    first_sample(plan, look, 4)
    if not kinds:
        return decode
    image, target = kinds[-1]
    is_other = _bands(target) != _bands(image) or len(bands_among(plan.source.payload)) > 1
    if decode.value_range and (
        is_other or (target.bits, target.is_picture) != (image.bits, image.is_picture)
    ):
        decode, is_other = replace(decode, value_range=()), True
    if is_other:
        decode = replace(decode, channels=_bands(target))
    if not (target.is_picture or decode.value_range or decode.max_value):
        return replace(decode, dtype="float32", channels=_bands(target))
    return replace(decode, dtype="uint16") if target.bits > 8 >= image.bits else decode


def _bands(info: fallback.ImageInfo) -> int:
    """Without a picture's alpha."""
    return info.channels - (info.channels in (2, 4) and info.format != "TIFF")


def sample_bytes(plan: Plan) -> int:
    """About how much one sample takes before it is decoded, as in a shuffle buffer."""
    total = 1000  # the keys, and the tensors' own bookkeeping
    for entry in plan.source.payload.keys() & {*PICTURES, *bands_among(plan.source.payload)}:
        sizes = payloads(plan, entry, lambda v: len(v) if isinstance(v, bytes) else v.nbytes)
        total += int(np.mean(sizes)) if sizes else 200_000
    return total
