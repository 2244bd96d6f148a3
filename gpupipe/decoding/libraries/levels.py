"""From a file's stored values to levels that span an unsigned type."""

from __future__ import annotations

import numpy as np

from gpupipe.decoding.libraries.stored_image import StoredImage, UnreadableImage

Ranges = tuple[tuple[float, float], ...]

HOW_TO_SCALE = (
    "say which values become 0 and 1 with decode(value_range=(low, high)), or which is white with "
    "decode(max_value=...)"
)


def levels(
    image: StoredImage, colour: np.ndarray, dtype: str, max_value: float | None, ranges: Ranges
) -> np.ndarray:
    """With several `ranges`, each takes its own band, or else all take the only one."""
    missing = None if image.missing is None else image.missing[..., : colour.shape[2]]
    if colour.dtype.kind == "f" and ranges:
        missing = np.isnan(colour) if missing is None else missing | np.isnan(colour)
    if missing is not None:
        colour = np.where(missing, colour.dtype.type(0), colour)
    if not ranges:
        require_finite(colour)
        ranges = ((0, _white(image, colour, max_value)),)
    if len(ranges) == 1:
        pixels = scaled(colour, ranges[0], dtype)
    else:
        bands = np.broadcast_to(colour, (*colour.shape[:2], len(ranges)))
        pixels = np.dstack([scaled(bands[..., n], ends, dtype) for n, ends in enumerate(ranges)])
    pixels = np.iinfo(dtype).max - pixels if image.inverted else pixels
    return pixels if missing is None else np.where(missing, pixels.dtype.type(0), pixels)


def own_values(image: StoredImage, colour: np.ndarray) -> np.ndarray:
    """float32, for a target of measurements. An 8-bit or 16-bit picture still runs from 0 to 1."""
    values = colour.astype(np.float32) / (image.white if image.is_picture else 1)
    if image.missing is not None:
        values[np.broadcast_to(image.missing[..., : colour.shape[2]], values.shape)] = 0
    require_finite(values)
    return values


def require_finite(values: np.ndarray) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnreadableImage(f"contains {'NaN' if np.isnan(values).any() else 'infinity'}")


def _white(image: StoredImage, colour: np.ndarray, max_value: float | None) -> float:
    if max_value is not None:
        return min(image.white, max_value) if colour.dtype == np.uint8 else max_value
    if colour.dtype not in (np.uint8, np.uint16):
        low, high = colour.min(), colour.max()
        if low < 0 or high > image.white:
            raise UnreadableImage(
                f"its values run from {low:g} to {high:g}, outside 0 to {image.white:g}; "
                + HOW_TO_SCALE
            )
    return image.white


def scaled(values: np.ndarray, ends: tuple[float, float], dtype: str) -> np.ndarray:
    (black, white), top = ends, np.iinfo(dtype).max
    if values.dtype == dtype and (black, white) == (0, top):
        return values

    def of(numbers: np.ndarray) -> np.ndarray:
        exact = (np.clip(numbers.astype(np.float64), black, white) - black) * top / (white - black)
        return (exact + 0.5).astype(dtype)

    if values.dtype in (np.uint8, np.uint16):  # a lookup table avoids a float copy of the image
        return of(np.arange(np.iinfo(values.dtype).max + 1))[values]
    return of(values)
