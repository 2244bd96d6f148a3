"""Images that are stored as a file for each band."""

from __future__ import annotations

from collections.abc import Iterable


def band_entries(count: int) -> list[str]:
    return ["image", *(f"image band {number}" for number in range(2, count + 1))]


def bands_among(entries: Iterable[str]) -> list[str]:
    """The entries whose files together make the image, in order."""
    return band_entries(1 + sum(name.startswith("image band ") for name in entries))
