"""A few numbers for each picture, by which two random pipelines can be compared."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

_TINY = 1e-6


def as_pixels(picture: np.ndarray) -> np.ndarray:
    return np.atleast_3d(picture).astype(np.float32, copy=False)


@dataclass(frozen=True)
class Looks:
    low: float
    high: float
    colours: np.ndarray  # [samples, channels]: the means
    spreads: np.ndarray  # [samples, channels]
    colourful: np.ndarray  # how far the channels lie apart
    fine: np.ndarray  # the log of the change from pixel to pixel, over that across 4 pixels
    coarse: np.ndarray  # the log of the change across a sixteenth of the side, over the spread
    black: np.ndarray  # the share of pixels at the picture's darkest, as padding is

    @classmethod
    def of(cls, pictures: Sequence[np.ndarray]) -> Looks:
        columns = zip(*(_look(as_pixels(each)) for each in pictures), strict=True)
        low, high, *rest = map(np.array, columns)
        return cls(float(low.min()), float(high.max()), *rest)

    @property
    def span(self) -> float:
        return max(self.high - self.low, _TINY)

    @property
    def reversed(self) -> Looks:
        return replace(self, colours=self.colours[:, ::-1], spreads=self.spreads[:, ::-1])

    @property
    def tint(self) -> np.ndarray:
        """The first channel less the last, in a unit that rescaling doesn't change."""
        return (self.colours[:, 0] - self.colours[:, -1]) / (self.spreads.mean() + _TINY)

    @property
    def signature(self) -> np.ndarray:
        """What tells pictures apart, whatever their range, channel order and mirroring."""
        both = np.stack([self.colours.mean(1), self.spreads.mean(1)], 1)
        return (both - both.mean(0)) / (both.std(0) + _TINY)


def _look(pixels: np.ndarray) -> tuple[object, ...]:
    planes = np.ascontiguousarray(np.moveaxis(pixels, -1, 0))
    grey, each = planes.mean(0), planes.reshape(len(planes), -1)
    fine, four, coarse = (_change(grey, step) for step in (1, 4, max(min(grey.shape) // 16, 1)))
    floor = 1e-3 * grey.std() + _TINY
    return (
        pixels.min(),
        pixels.max(),
        each.mean(1),
        each.std(1),
        np.abs(planes - grey).mean(),
        np.log((fine + floor) / (four + floor)),
        np.log((coarse + floor) / (grey.std() + floor)),
        np.mean(grey <= grey.min() + 0.01 * np.ptp(grey)),
    )


def _change(grey: np.ndarray, step: int) -> float:
    views = (each for each in (grey, grey.T) if len(each) > step)
    return sum(float(np.abs(each[step:] - each[:-step]).mean()) for each in views) / 2


def border_contrast(image: np.ndarray, mask: np.ndarray) -> float:
    """How much more the image changes across the mask's borders than elsewhere."""
    grey, classes = as_pixels(image).mean(-1), np.atleast_3d(mask)[..., 0]
    if grey.shape != classes.shape or len(grey) < 3:
        return 0
    change, is_border = np.abs(grey[2:] - grey[:-2]), classes[2:] != classes[:-2]
    across, beside = np.abs(grey[:, 2:] - grey[:, :-2]), classes[:, 2:] != classes[:, :-2]
    at_borders = np.concatenate([change[is_border], across[beside]])
    return float(at_borders.mean() / (change.mean() + _TINY)) if len(at_borders) else 0
