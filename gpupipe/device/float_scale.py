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
_LEAST_MEAN_OF_PIXELS = 0.1
# The mean of what lies below 0, over white. Noise on black gives 0.03, normalising 0.1 or more.
_MOST_BELOW_BLACK = 0.05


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
        if not image.dtype.is_floating:
            require_fitting_means(steps, white=1.0)
        elif first is not None and not is_checked:
            image = tf.cast(image, tf.float32)
            high, mean = tf.reduce_max(image), tf.reduce_mean(image)
            white = tf.where((high > _BRIGHTEST) | (mean > _BRIGHTEST_MEAN), 255.0, 1.0)
            # Nothing can raise here, and NaN is noticed where a clipped picture isn't.
            self._white = tf.where(is_third_scale(first, image), np.float32("nan"), white)

    def around(self, step: Step, image: tf.Tensor, apply: Callable[..., tf.Tensor]) -> tf.Tensor:
        """`apply(image, step)`, for a colour step."""
        white = self._white
        if white is not None and _may_rescale(step.transform):
            self._white = None
        if white is None or expecting_unit_range([step]) is None:
            return apply(image, step)
        result = apply(image / white, step)
        return result * white if clips(step.transform) else result


def is_third_scale(first: Transform, image: tf.Tensor) -> tf.Tensor:
    """Whether these floats fit neither 0 to 1 nor 0 to 255. A resize overshoots a little."""
    low, high = tf.reduce_min(image), tf.maximum(tf.reduce_max(image), 1.0)
    is_signed = low < -high / 4 if clips(first) else is_normalised(first, image)
    return (high > 255 * 1.25) | is_signed


def is_normalised(first: Transform, image: tf.Tensor) -> tf.Tensor:
    """Whether much of it lies below 0, where `first` takes it for pixels that start there."""
    if isinstance(first, Normalize) and np.max(first.mean) < _LEAST_MEAN_OF_PIXELS:
        return tf.constant(False)  # these may be the signed data's own statistics
    white = tf.maximum(tf.reduce_max(image), 1.0)
    return tf.reduce_mean(tf.minimum(image, 0.0)) < -_MOST_BELOW_BLACK * white


def require_known_scale(steps: Sequence[Step], image: tf.Tensor) -> None:
    """For one eager batch. It says why floats on a third scale would give NaN."""
    if not (image.dtype.is_floating and image.shape[0]):
        return
    first, image = expecting_unit_range(steps), tf.cast(image, tf.float32)
    low, high = (float(pick(image)) for pick in (tf.reduce_min, tf.reduce_max))
    if first is not None and is_third_scale(first, image):
        raise ValueError(
            f"{type(first).__name__} needs pixels from 0 to 1 or from 0 to 255, but these "
            f"floats run from {low:g} to {high:g}. Scale them first, and normalise afterwards."
        )
    if first is not None or 0 <= low < high <= 1:
        require_fitting_means(steps, white=1.0)


def require_fitting_means(steps: Sequence[Step], white: float) -> None:
    """Refuse a `Normalize` whose numbers are for another scale than that of its pixels."""
    for each in (step.transform for step in steps):
        if isinstance(each, Normalize):
            mean, std = np.max(each.mean), np.max(each.std)
            if white <= 1 and (mean > _BRIGHTEST_MEAN or std > _BRIGHTEST):
                raise ValueError(
                    f"Normalize's mean of {mean:g} and std of {std:g} are for pixels up to 255 or "
                    f"more, but here white is {white:g}. Put gp.ToRange(0, 255) before it, or "
                    "divide both by 255."
                )
            if white > _BRIGHTEST and _LEAST_MEAN_OF_PIXELS <= mean <= 1 and std < 1:
                raise ValueError(
                    f"Normalize's mean of {mean:g} is for pixels from 0 to 1, but after ToRange "
                    f"white is {white:g}. Leave ToRange out."
                )
        if isinstance(each, ToRange):
            white = each.low + white * (each.high - each.low)
        elif _may_rescale(each):
            return
