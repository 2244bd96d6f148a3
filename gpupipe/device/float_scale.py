"""Float pixels that run to 255, as Keras's own loaders give them, where 0 to 1 is expected."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from gpupipe.transforms.base import ColorTransform, Step, Transform
from gpupipe.transforms.output import Lambda, Normalize, Rescale, ToRange
from gpupipe.transforms.scans import Standardize

# A batch that is brighter than either can't be on a scale of 0 to 1, outliers and all.
_BRIGHTEST, _BRIGHTEST_MEAN = 16.0, 2.0


def clips(transform: Transform) -> bool:
    return getattr(transform, "_needs_unit_range", False)


def expecting_unit_range(steps: Sequence[Step]) -> Transform | None:
    """The first transform that takes white to be 1, unless an earlier one may rescale."""
    for each in (step.transform for step in steps):
        is_normalize = isinstance(each, Normalize) and 0 < np.max(each.mean) <= 1
        if clips(each) or is_normalize or (isinstance(each, ToRange) and each.high - each.low >= 1):
            return each
        if _may_rescale(each):
            break
    return None


def _may_rescale(transform: Transform) -> bool:
    is_users = not type(transform).__module__.startswith("gpupipe.")
    is_own_colour = is_users and isinstance(transform, ColorTransform)
    return is_own_colour or isinstance(transform, Lambda | Rescale | Standardize)


class FloatScale:
    """Lets a chain take floats up to 1 or up to 255, which keep their scale until a step sets one.

    It is arithmetic and not a check, so it never waits for the device, and XLA keeps it.
    """

    def __init__(self, steps: Sequence[Step], image: tf.Tensor, is_checked: bool) -> None:
        first, self._white = expecting_unit_range(steps), None
        if first is not None and image.dtype.is_floating and not is_checked:
            image = tf.cast(image, tf.float32)
            low, high, mean = (f(image) for f in (tf.reduce_min, tf.reduce_max, tf.reduce_mean))
            white = tf.where((high > _BRIGHTEST) | (mean > _BRIGHTEST_MEAN), 255.0, 1.0)
            # Nothing can raise here, and NaN is noticed where a clipped picture isn't.
            self._white = tf.where(_is_third_scale(first, low, high), np.float32("nan"), white)

    def around(self, step: Step, image: tf.Tensor, apply: Callable[..., tf.Tensor]) -> tf.Tensor:
        """`apply(image, step)`, for a colour step."""
        white = self._white
        if white is not None and _may_rescale(step.transform):
            self._white = None
        if white is None or expecting_unit_range([step]) is None:
            return apply(image, step)
        result = apply(image / white, step)
        return result * white if clips(step.transform) else result


def _is_third_scale(first: Transform, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    """A resize overshoots a little, at both ends."""
    return (high > 255 * 1.25) | ((low < -tf.maximum(high, 1.0) / 4) & clips(first))


def require_known_scale(steps: Sequence[Step], image: tf.Tensor) -> None:
    """For one eager batch. It says why floats on a third scale would give NaN."""
    first = expecting_unit_range(steps)
    if image.dtype.is_floating and first is not None and image.shape[0]:
        low, high = (float(pick(image)) for pick in (tf.reduce_min, tf.reduce_max))
        if _is_third_scale(first, tf.constant(low), tf.constant(high)):
            raise ValueError(
                f"{type(first).__name__} needs pixels from 0 to 1 or from 0 to 255, but these "
                f"floats run from {low:g} to {high:g}. Scale them first, and normalise afterwards."
            )
