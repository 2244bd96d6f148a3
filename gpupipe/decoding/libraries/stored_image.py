"""An image as its file holds it, before it is scaled or its channels are changed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpupipe.base import limits

NO_VOLUMES = ". Volumes and video aren't read, so save each slice or frame as a file of its own"


class UnreadableImage(Exception):
    """The bytes are no usable image. The text is the reason, without the file's name."""


class Window(NamedTuple):
    """A DICOM's, which says how its values are shown."""

    centre: float
    width: float
    function: str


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
    frames: int = 1  # the same in colour, where the file holds nothing else
    missing: np.ndarray | None = None  # bool [H, W, 1 or C]: what it declares as padding or no data
    ct_window: Window | None = None  # for a CT slice: what it is shown by

    @property
    def is_picture(self) -> bool:
        """Whether its type has a black and a white. Signed and float values are measurements."""
        return self.values.dtype in (np.uint8, np.uint16) or self.format == "DICOM"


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
