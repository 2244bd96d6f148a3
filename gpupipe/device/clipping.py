"""Finding a `Lambda` whose result a later transform would clip."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.device import placement
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.float_scale import clips
from gpupipe.transforms.base import Step
from gpupipe.transforms.output import Lambda


def refuse_clipped_lambda(augmentation: Augmentation, shape: Sequence[int]) -> None:
    """Try each `Lambda` before a colour transform on one made-up image of this shape."""
    steps = augmentation.outline()
    while steps and not clips(steps[-1].transform):
        steps.pop()
    if any(isinstance(step.transform, Lambda) for step in steps):
        problem = None
        # A function that can't run alone on the host is for the real run to judge.
        with contextlib.suppress(TypeError, ValueError, tf.errors.OpError):
            problem = lanes.eagerly(lambda: _try(steps, shape))
        if problem:
            raise ValueError(problem)


def _try(steps: Sequence[Step], shape: Sequence[int]) -> str | None:
    image, last = np.random.default_rng(0).uniform(0.1, 0.9, [1, *shape]).astype("float32"), None
    for step in steps:
        each = step.transform
        if isinstance(each, Lambda):
            with tf.device(placement.HOST):
                image, last = np.asarray(each.fn(tf.constant(image)), "float32"), each
        elif clips(each) and np.mean(abs(image - 0.5) > 0.6) > 0.02:
            return (
                f"{last} gives values from {image.min():.3g} to {image.max():.3g} on a test image, "
                f"but {type(each).__name__}, which comes after it, clips them to 0 to 1. Move the "
                "Lambda after the colour transforms, or if that is meant, clip inside it. To "
                "standardise, end with gp.Standardize()."
            )
    return None
