"""Catching float pixels that run to 255, which transforms would silently ruin."""

from __future__ import annotations

import contextlib

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.device.augmentation import Augmentation
from gpupipe.errors import DataError, warn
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


def expecting_unit_range(augmentation: Augmentation) -> tuple[list[Transform], list[Transform]]:
    """The transforms that clip at 1, and each `Normalize` whose mean is for such pixels."""
    transforms = [step.transform for step in augmentation.outline()]
    clipping = [each for each in transforms if getattr(each, "_needs_unit_range", False)]
    return clipping, [t for t in transforms if isinstance(t, Normalize) and 0 < np.max(t.mean) <= 1]


def check_float_range(plan: Plan, dtype: tf.DType) -> None:
    """`dtype` is that of the images which reach the device."""
    clipping, normalizes = expecting_unit_range(plan.augmentation)
    if not dtype.is_floating or not (clipping or normalizes):
        return
    images = _mapped(plan) if plan.recipe.maps else probe.payloads(plan, "image")
    low, high = (pick([0, *map(pick, images)]) for pick in (np.min, np.max))
    found = f"pixels from 0 to 1, but these floats run from {low:g} to {high:g}. {_FIX}"
    if clipping and (low < -0.01 or high > 1.01):
        raise ValueError(f"{type(clipping[0]).__name__} needs {found}")
    if high > 16:
        warn(f"Normalize's mean is for {found}")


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
