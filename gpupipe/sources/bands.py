"""Which entries of a source's payload are further images: a `target`, or a file for each band."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from gpupipe.device.target import Pair
from gpupipe.sources.source import Source


def band_entries(count: int) -> list[str]:
    return ["image", *(f"image band {number}" for number in range(2, count + 1))]


def bands_among(entries: Iterable[str]) -> list[str]:
    """The entries whose files together make the image, in order."""
    return band_entries(1 + sum(name.startswith("image band ") for name in entries))


class _NotGiven(int):
    """A default that can be told from the same number given by the caller."""


DEFAULT_CHANNELS = _NotGiven(3)


def channels_for(source: Source, asked: int) -> int:
    """What `decode(channels=asked)` means for this source."""
    files = len(bands_among(source.payload))
    if asked is DEFAULT_CHANNELS:
        return files if files > 1 else int(asked)
    if files > 1 and asked != files:
        raise ValueError(
            f"Each image is {files} files, one for each band, but decode asks for {asked} "
            "channels. Leave channels out."
        )
    return asked


def pair_of(source: Source, scale: int) -> Pair | None:
    """None unless `target` is a second image. It is also a common name for a label."""
    image, target = source.payload["image"], source.payload.get("target")
    if target is None:
        return None
    if target.dtype == tf.string:
        return Pair(scale, from_files=True) if source.has_table else None
    if image.shape.rank not in (2, 3) or target.shape.rank not in (2, 3):
        return None
    frames = ([n and n * times for n in image.shape[:2]] for times in (1, scale))
    return Pair(scale) if target.shape[:2].as_list() in frames else None


def image_like(source: Source) -> list[str]:
    """The payload's entries that have the images' size, or a multiple or fraction of it."""
    image = source.payload["image"].shape
    if image.rank not in (2, 3) or not image[:2].is_fully_defined():
        return []
    shapes = {name: spec.shape for name, spec in source.payload.items()}
    return [
        name
        for name, shape in shapes.items()
        if shape.rank in (2, 3) and shape[:2].is_fully_defined()
        if shape[:2] == image[:2] or (shape[0] * image[1] == shape[1] * image[0] and shape[0] >= 8)
    ]
