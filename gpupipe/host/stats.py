"""The mean and the standard deviation of a pipeline's pixels."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpupipe.device.augmentation import Augmentation
from gpupipe.device.warp import white_of
from gpupipe.host.conveyor import deliveries
from gpupipe.host.datasets import HostDatasets
from gpupipe.plan import settings
from gpupipe.plan.checks import checked
from gpupipe.plan.epoch import Position
from gpupipe.plan.plan import Plan
from gpupipe.plan.recipe import Recipe

Stats = tuple[tuple[float, ...], tuple[float, ...]]


def pixel_stats(recipe: Recipe) -> Stats:
    """Over each chosen sample once, as it reaches the first transform."""
    if recipe.source.endless:
        raise ValueError("stats() reads every sample, so remove the dataset's own .repeat().")
    uncached = replace(recipe, cache=None, cache_side=None, cache_quality=None)
    once = Plan(replace(uncached, augmentation=Augmentation()))
    once = checked(once.in_source_order(min(recipe.batch_size or 32, 32)))
    host, (speed, _) = HostDatasets(once), settings.resolve(once, once.recipe.options, {})
    image = host.schema["image"]
    channels, white = 1 if len(image.shape) == 2 else image.shape[-1], white_of(image.dtype)
    count, (origin, sums, squares) = 0, np.zeros((3, 1))
    for batch, _ in deliveries(host, Position(), 1, speed):
        if batch is None:
            continue
        pixels = batch["image"].numpy().reshape(-1, channels)
        # Measured from a value among them, the squares stay small and lose no digits.
        origin = origin if count else pixels[0].astype(np.float64)
        for start in range(0, len(pixels), 1 << 16):
            offsets = np.ascontiguousarray(pixels[start : start + (1 << 16)].T) - origin[:, None]
            sums, squares = sums + offsets.sum(axis=1), squares + np.square(offsets).sum(axis=1)
        count += len(pixels)
    host.skipped.warn_of_new()
    mean = (origin + sums / count) / white
    std = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0)) / white
    return tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist())
