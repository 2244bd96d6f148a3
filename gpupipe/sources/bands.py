"""Images that are stored as a file for each band."""

from __future__ import annotations

from collections.abc import Iterable

from gpupipe.sources.source import Source


def band_entries(count: int) -> list[str]:
    return ["image", *(f"image band {number}" for number in range(2, count + 1))]


def bands_among(entries: Iterable[str]) -> list[str]:
    """The entries whose files together make the image, in order."""
    return band_entries(1 + sum(name.startswith("image band ") for name in entries))


def channels_for(source: Source, asked: int | None) -> int:
    """What `decode(channels=asked)` means for this source."""
    files = len(bands_among(source.payload))
    if files == 1:
        return 3 if asked is None else asked
    if asked not in (None, files):
        raise ValueError(
            f"Each image is {files} files, one for each band, but decode asks for {asked} "
            "channels. Leave channels out."
        )
    return files
