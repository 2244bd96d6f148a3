"""Catching float pixels on another scale than 0 to 1, which transforms would silently ruin."""

from __future__ import annotations

import contextlib

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.device.float_scale import (
    clips,
    expecting_unit_range,
    is_normalised,
    require_fitting_means,
)
from gpupipe.errors import DataError
from gpupipe.host.conveyor import first_batch
from gpupipe.host.datasets import HostDatasets
from gpupipe.plan import probe
from gpupipe.plan.plan import Plan
from gpupipe.plan.settings import Speed
from gpupipe.transforms.base import Transform
from gpupipe.transforms.output import Normalize

_FIX = (
    "Scale them first, keep them uint8, or say which value is white with "
    "decode(size, max_value=...). After tf.image.resize in map, divide by 255."
)
_NORMALISED = (
    "If they are normalised already, leave that step to augment(...). Else scale them first."
)


def check_float_range(plan: Plan, dtype: tf.DType) -> None:
    """`dtype` is that of the images which reach the device."""
    steps = plan.augmentation.outline()
    first = expecting_unit_range(steps)
    normalises = any(isinstance(step.transform, Normalize) for step in steps)
    if not dtype.is_floating or (first is None and not normalises):
        return
    images = _mapped(plan) if plan.recipe.maps else probe.payloads(plan, "image")
    values = np.concatenate([np.ravel(each) for each in images] or [np.zeros(1)], dtype=np.float32)
    low, high = values.min(), values.max()
    if first is not None and not _suit(first, values):
        fix = _NORMALISED if low < -0.01 else _FIX
        raise ValueError(
            f"{type(first).__name__} needs pixels from 0 to 1, but these floats run from "
            f"{low:g} to {high:g}. {fix}"
        )
    if first is not None or 0 <= low < high <= 1:
        require_fitting_means(steps, white=1.0)


def _suit(first: Transform, values: np.ndarray) -> bool:
    low, high = values.min(), values.max()
    if clips(first):
        return bool(low >= -0.01 and high <= 1.01)
    # Where nothing is clipped, a few outliers do no harm.
    if high > 16 and (values.mean() > 2 or 250 < high <= 255):
        return False
    with tf.device(lanes.HOST):
        return not lanes.eagerly(lambda: bool(is_normalised(first, values)))


def _mapped(plan: Plan) -> list[np.ndarray]:
    """A few images as the user's functions return them."""
    if plan.rows is None and lanes.in_v1_graph():
        return []

    def first() -> list[np.ndarray]:
        with contextlib.suppress(DataError):  # the first epoch will raise it again
            host = HostDatasets(plan.in_source_order(batch_size=4))
            return [first_batch(host, Speed(prefetch=0))["image"].numpy()]
        return []

    return lanes.eagerly(first)
