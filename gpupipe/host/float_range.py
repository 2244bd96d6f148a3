"""Catching float pixels that run to 255, which transforms would silently ruin."""

from __future__ import annotations

import contextlib

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.device.float_scale import clips, expecting_unit_range
from gpupipe.errors import DataError
from gpupipe.host.conveyor import first_batch
from gpupipe.host.datasets import HostDatasets
from gpupipe.plan import probe
from gpupipe.plan.plan import Plan
from gpupipe.plan.settings import Speed

_FIX = (
    "Scale them first, keep them uint8, or say which value is white with "
    "decode(size, max_value=...). After tf.image.resize in map, divide by 255."
)


def check_float_range(plan: Plan, dtype: tf.DType) -> None:
    """`dtype` is that of the images which reach the device."""
    steps = plan.augmentation.outline()
    if not dtype.is_floating or (first := expecting_unit_range(steps)) is None:
        return
    images = _mapped(plan) if plan.recipe.maps else probe.payloads(plan, "image")
    low, high, mean = (pick([*map(pick, images)] or [0]) for pick in (np.min, np.max, np.mean))
    # Where nothing is clipped, a few outliers do no harm.
    if (
        (low < -0.01 or high > 1.01)
        if clips(first)
        else (high > 16 and (mean > 2 or 250 < high <= 255))
    ):
        raise ValueError(
            f"{type(first).__name__} needs pixels from 0 to 1, but these floats run from "
            f"{low:g} to {high:g}. {_FIX}"
        )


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
