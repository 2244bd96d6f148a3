"""Refusing a scale under which the images would come out all black or all white."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpupipe.base import lanes
from gpupipe.decoding.libraries import fallback
from gpupipe.decoding.libraries.stored_image import StoredImage
from gpupipe.decoding.options import DecodeOptions
from gpupipe.errors import DataError, warn
from gpupipe.plan import contents
from gpupipe.plan.plan import Plan
from gpupipe.sources.bands import bands_among

_MOST_LOOKED_AT = 8


def require_levels(plan: Plan) -> None:
    """One blank slice is no mistake, so it looks on until an image keeps some of its levels."""
    decode = plan.recipe.decode
    if decode is None or (plan.rows is None and lanes.in_v1_graph()):
        return
    is_narrowed = decode.dtype == "uint8" and "dtype" not in decode.unasked
    is_narrowed = is_narrowed and contents.own_dtype(plan.source, decode.max_pixels) != "uint8"
    if decode.value_range or decode.max_value or is_narrowed:
        lanes.eagerly(lambda: _look(plan, decode))


def _look(plan: Plan, decode: DecodeOptions) -> None:
    lost: list[tuple[int, str]] = []
    for index, image in _images(plan, decode):
        own = decode.of_band(0) if len(bands_among(plan.source.payload)) > 1 else decode
        said: list[str] = []
        with contextlib.suppress(fallback.UnreadableImage):  # which its own reading will say
            fallback.pixels_of(image, replace(own, unasked=()).conversion, said.append)
            if reason := next((text for text in said if text.startswith(fallback.LOST)), None):
                lost.append((index, reason))
            elif np.ptp(image.values):
                break
    else:
        for index, reason in lost[:1]:
            raise DataError(plan.source.name(index), f"{reason}.")
    for index, reason in lost[:1]:
        warn(f"{plan.source.name(index)}: {reason}.")


def _images(plan: Plan, decode: DecodeOptions) -> Iterator[tuple[int, StoredImage]]:
    rows = plan.rows if plan.rows is None else plan.reader.spread(plan.rows, _MOST_LOOKED_AT)
    for index, fetch in itertools.islice(plan.reader.each(rows), _MOST_LOOKED_AT):
        with contextlib.suppress(DataError, fallback.UnreadableImage, ImportError):
            if isinstance(image := fetch("image"), bytes):
                yield index, fallback.read_for(image, decode.conversion)
            elif image.ndim > 1:
                white = np.iinfo(image.dtype).max if image.dtype.kind in "iu" else 1
                values = np.atleast_3d(image)
                colours = 1 if values.shape[2] == decode.channels else None
                yield index, StoredImage("array", values, white, 8, colours=colours)
