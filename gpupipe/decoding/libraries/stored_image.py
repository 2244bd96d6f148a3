"""An image as its file holds it, before it is scaled or its channels are changed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpupipe.base import limits


class UnreadableImage(Exception):
    """The bytes are no usable image. The text is the reason, without the file's name."""


@dataclass(frozen=True, eq=False)
class StoredImage:
    format: str
    values: np.ndarray  # [H, W, C]: grey or RGB, then alpha if C is 2 or 4; or palette indices
    white: float  # the format's own white, which is also opaque
    bits: int
    orientation: int = 1
    palette: np.ndarray | None = None  # uint8 [256, 3 or 4]
    inverted: bool = False  # 0 is white
    # For an image of bands, none of which is alpha: how many make its picture, 1 or 3.
    colours: int | None = None
    lossy: bool = False
    unread: str = ""  # what else the file holds, in words for a warning
    planes: int = 1  # further grey pages like it, which may be bands or slices, and this one


def check_size(height: int, width: int, max_pixels: int, bands: int = 1) -> None:
    """Refuse an image by its header, before its pixels take any memory."""
    if height <= 0 or width <= 0:
        raise UnreadableImage(f"its header gives a size of {width} x {height}")
    if (count := limits.weighed(height, width, bands)) > max_pixels:
        how = f" (with its {bands} bands, every {limits.BANDS_TO_A_PIXEL} of which count once)"
        raise UnreadableImage(
            f"{count:,} pixels{how * (count > height * width)} is over the limit of "
            f"{max_pixels:,}; raise decode(max_pixels=...)"
        )
