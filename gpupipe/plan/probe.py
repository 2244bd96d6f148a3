"""A look at a few samples, for what a source's table doesn't say."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.decoding.libraries import fallback
from gpupipe.decoding.options import DecodeOptions
from gpupipe.errors import DataError
from gpupipe.plan.plan import Plan
from gpupipe.sources.bands import bands_among
from gpupipe.sources.reading import Fetch

_COUNT = 16


def payloads(plan: Plan, entry: str) -> list[Any]:
    """Some samples' `entry`, as bytes or arrays. Those that can't be read are left out."""
    if plan.rows is None and lanes.in_v1_graph():
        return []

    def read() -> list[Any]:
        rows = plan.rows
        if rows is not None:
            rows = plan.reader.spread(rows, _COUNT) if plan.reader.seeks else rows[:_COUNT]
        found = []
        for _, fetch in itertools.islice(plan.reader.each(rows), _COUNT):
            with contextlib.suppress(DataError):
                found.append(fetch(entry))
        return [value for value in found if len(value)]

    return lanes.eagerly(read)


def first_sample(plan: Plan, look: Callable[[int, Fetch], None], count: int = 1) -> None:
    """Show `look` the first samples, where that needs no stream to be opened."""

    def read() -> None:
        if plan.rows is not None and plan.reader.seeks:
            with contextlib.suppress(DataError):
                for index, fetch in plan.reader.each(plan.rows[:count]):
                    look(index, fetch)

    lanes.eagerly(read)


def mask_type(plan: Plan) -> tf.DType:
    """The widest type among some mask files."""
    types = [np.dtype(np.uint8)]
    spec = plan.source.payload.get("mask")
    if spec is not None and spec.dtype == tf.string and plan.decode is not None:
        for data in payloads(plan, "mask")[:4]:
            with contextlib.suppress(fallback.UnreadableImage):
                types.append(fallback.decode_mask(data, max_pixels=plan.decode.max_pixels).dtype)
    return tf.as_dtype(np.result_type(*types))


def target_decode(plan: Plan) -> DecodeOptions | None:
    """How a pair's target files are decoded: as their images, unless they are of another kind."""
    decode = plan.decode
    if decode is None or plan.pair is None or not plan.pair.from_files:
        return None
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
    if _bands(target) != _bands(image) or len(bands_among(plan.source.payload)) > 1:
        decode = replace(decode, channels=_bands(target))
    return replace(decode, dtype="uint16") if target.bits > 8 >= image.bits else decode


def _bands(info: fallback.ImageInfo) -> int:
    """Without a picture's alpha."""
    return info.channels - (info.channels in (2, 4) and info.format != "TIFF")


def whole_bytes(plan: Plan) -> int:
    """About how much one image takes when it is decoded at its own size, going by the first."""
    decode, areas = plan.recipe.decode, [0]
    assert decode is not None
    limit = decode.max_pixels

    def look(_: int, fetch: Fetch) -> None:
        with contextlib.suppress(fallback.UnreadableImage, ImportError):
            image = fetch("image")
            if isinstance(image, bytes):
                info = fallback.describe_image(image, max_pixels=limit)
                areas.append(info.height * info.width)
            else:
                areas.append(image.shape[0] * image.shape[1])

    first_sample(plan, look)
    return areas[-1] * decode.channels * np.dtype(decode.dtype).itemsize


def sample_bytes(plan: Plan) -> int:
    """About how much one sample takes before it is decoded, as in a shuffle buffer."""
    total = 1000  # the keys, and the tensors' own bookkeeping
    for entry in plan.source.payload.keys() & {*plan.pictures, *bands_among(plan.source.payload)}:
        sizes = [len(v) if isinstance(v, bytes) else v.nbytes for v in payloads(plan, entry)]
        total += int(np.mean(sizes)) if sizes else 200_000
    return total
