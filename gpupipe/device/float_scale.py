"""Float pixels that run to 255, as Keras's own loaders give them, where 0 to 1 is expected."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from gpupipe.transforms.base import Batch, ColorTransform, Step, Transform
from gpupipe.transforms.keep_target import KeepTarget
from gpupipe.transforms.output import Lambda, Normalize, Rescale, ToRange
from gpupipe.transforms.scans import Standardize

# A batch that is brighter than this can't be on a scale of 0 to 1. Measurements that are only
# normalised may have outliers, which a colour transform would clip in any case.
_BRIGHTEST, _BRIGHTEST_UNCLIPPED = 2.0, 16.0


def clips(transform: Transform) -> bool:
    return getattr(transform, "_needs_unit_range", False)


def expecting_unit_range(steps: Sequence[Step]) -> Transform | None:
    """The first transform that takes white to be 1, unless an earlier one may rescale."""
    for each in (step.transform for step in steps):
        is_normalize = isinstance(each, Normalize) and 0 < np.max(each.mean) <= 1
        if clips(each) or is_normalize or (isinstance(each, ToRange) and each.high - each.low >= 1):
            return each
        is_users = not type(each).__module__.startswith("gpupipe.")
        if isinstance(each, Lambda | Rescale | Standardize) or (
            is_users and isinstance(each, ColorTransform)
        ):
            break
    return None


def on_either_scale(steps: Sequence[Step], batch: Batch, run: Callable[[Batch], Batch]) -> Batch:
    """`run(batch)` for floats up to 1 or up to 255. They keep their scale, unless a step sets one.

    It is arithmetic and not a check, so it never waits for the device, and XLA keeps it.
    """
    image = batch["image"]
    if not image.dtype.is_floating or (first := expecting_unit_range(steps)) is None:
        return run(batch)
    image = tf.cast(image, tf.float32)
    brightest = _BRIGHTEST if clips(first) else _BRIGHTEST_UNCLIPPED
    white = tf.where(tf.reduce_max(image) > brightest, 255.0, 1.0)
    result = run(batch | {"image": image / white})
    if any(isinstance(step.transform, Rescale | Standardize) for step in steps):
        return result
    kept = ["target"] * any(isinstance(step.transform, KeepTarget) for step in steps)
    return result | {k: result[k] * tf.cast(white, result[k].dtype) for k in ("image", *kept)}


def require_known_scale(steps: Sequence[Step], image: tf.Tensor) -> None:
    """For one eager batch. Floats on any third scale would be clipped."""
    first = expecting_unit_range(steps)
    if image.dtype.is_floating and first is not None and clips(first) and image.shape[0]:
        low, high = (float(pick(image)) for pick in (tf.reduce_min, tf.reduce_max))
        if low < -max(high, 1) / 4 or high > 255 * 1.25:
            raise ValueError(
                f"{type(first).__name__} needs pixels from 0 to 1 or from 0 to 255, but these "
                f"floats run from {low:g} to {high:g}. Scale them first, and normalise afterwards."
            )
