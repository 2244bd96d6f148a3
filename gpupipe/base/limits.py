"""The largest numbers that are taken, which lie well above real use. See docs/limits.md."""

from __future__ import annotations

PIXELS = 500_000_000  # of one file, unless `max_pixels` says otherwise
BANDS_TO_A_PIXEL = 4  # further bands count as further pixels
BANDS = 65_535
SIDE = 65_536
BATCH = 2**24
VIEWS = 256
ECHO = 65_536
BUFFER = 2**31 - 1
# TensorFlow takes 24 bytes for each slot of a buffer up front, so it is cut to the data's size.
BUFFER_FOR_UNKNOWN_SIZE = 10_000_000


def weighed(height: int, width: int, bands: int) -> int:
    """What an image counts for, against a limit on pixels."""
    return height * width * max(bands, BANDS_TO_A_PIXEL) // BANDS_TO_A_PIXEL


def check_size(name: str, size: tuple[int, int], bands: int) -> None:
    if weighed(*size, bands) > PIXELS:
        raise ValueError(
            f"{name} gives {size[0]:,} × {size[1]:,} × {bands} values for each image, which is "
            f"over the limit of {PIXELS:,} pixels of {BANDS_TO_A_PIXEL} bands. Use less."
        )
