"""The class numbers in a mask file, whichever way its maker saved them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gpupipe.decoding.libraries.stored_image import StoredImage, UnreadableImage

Colour = tuple[int, int, int]
Key = int | Colour  # of `mask_values`

BLACK, WHITE = (0, 0, 0), (255, 255, 255)
_FIX = "save it as a grey or palette PNG whose values are the class numbers"
# JPEG's ringing stays under half of this, so values so far apart can be told from each other.
_SAFE_GAP = 100
_BLOCK = 8  # a JPEG's. One that lies wholly inside a region comes back flat.
_MOST_COLOURS = 256


def has_colours(keys: Sequence[Key]) -> bool:
    return any(isinstance(key, tuple) for key in keys)


def packed(keys: Sequence[Key] | np.ndarray) -> np.ndarray:
    """One number for each colour. A plain number among keys is a grey."""
    if not isinstance(keys, np.ndarray):
        keys = np.array([np.broadcast_to(key, 3) for key in keys])
    red, green, blue = (keys[..., band].astype(np.int32) for band in range(3))
    return red << 16 | green << 8 | blue


def mask_of(image: StoredImage, listed: Sequence[Key]) -> np.ndarray:
    """Its stored values. If `listed` has colours, each pixel's place in that list."""
    values, in_colour = _drawn(image), has_colours(listed)
    if in_colour and image.palette is not None:
        values = image.palette[values[..., 0], :3]
    if values.shape[2] > 1 and not (in_colour and values.shape[2] == 3):
        if image.colours or values.shape[2] != 3:
            raise UnreadableImage(f"a mask of {values.shape[2]} different bands; {_FIX}")
        raise UnreadableImage(f"a mask in colour. {how_to_list(sorted(colours_in(image)))}")
    if image.lossy:
        keys = np.array([np.broadcast_to(key, 3) for key in listed or (0, 255)])
        places = _nearest(values, keys, image.format)
        values = (places if in_colour else keys[places, 0].astype(values.dtype))[..., None]
    elif in_colour:
        values = _places(np.broadcast_to(values, (*values.shape[:2], 3)), listed)[..., None]
    mask = np.ascontiguousarray(values[..., 0])
    if mask.dtype in (np.uint8, np.uint16):
        return mask
    if (mask != np.rint(mask)).any() or np.abs(mask.astype(np.float64)).max() >= 2**31:
        raise UnreadableImage("a mask whose values aren't whole numbers; save it as a grey PNG")
    return mask.astype(np.int32)


def how_to_list(colours: Sequence[Colour]) -> str:
    numbered = {colour: number for number, colour in enumerate(colours[:32])}
    text = str(numbered)[:-1] + ", ..." * (len(colours) > 32) + "}"
    return f"Say which class each colour is, as in decode(mask_values={text})"


def is_plain(image: StoredImage) -> bool:
    """Whether it shows that its set stores class numbers. An empty RGB file doesn't."""
    values = _drawn(image)
    is_telling = image.values.shape[2] == 1 or values.any()
    return not image.lossy and values.shape[2] != 3 and bool(is_telling)


def palette_in_use(image: StoredImage) -> dict[Colour, int]:
    """Each colour's number. Nothing if there is no palette, or its colours aren't all different."""
    if image.palette is None:
        return {}
    used = np.flatnonzero(np.bincount(image.values.ravel())).tolist()
    numbers = {tuple(image.palette[number, :3].tolist()): number for number in used}
    return numbers if len(numbers) == len(used) else {}


def colours_in(image: StoredImage) -> Counter[Colour]:
    """The colours that were drawn, with how much of each. After loss, only whole regions count."""
    values = _drawn(image)
    pixels = _flat_blocks(values, 2) if image.lossy else values.reshape(-1, values.shape[2])
    numbers = packed(np.broadcast_to(pixels, (len(pixels), 3)))
    starts = np.flatnonzero(np.diff(numbers, prepend=-1))  # a run's first pixel stands for it
    found, counts = np.unique(numbers if image.lossy else numbers[starts], return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_COLOURS]
    pairs = zip(found[commonest].tolist(), counts[commonest].tolist(), strict=True)
    return Counter({(n >> 16, n >> 8 & 255, n & 255): count for n, count in pairs})


def levels_of(seen: Counter[Colour]) -> list[Colour]:
    """The colours that lossy masks were drawn in. Loss moves a whole region by a few levels."""
    levels: list[Colour] = []
    for colour, _ in seen.most_common():
        colour = next((pure for pure in (BLACK, WHITE) if _gap(pure, colour) < 8), colour)
        levels += [colour] * all(_gap(colour, level) > _SAFE_GAP / 4 for level in levels)
    # Thin lines fill no block.
    is_grey = all(len(set(level)) == 1 for level in levels)
    for pure in (BLACK, WHITE) if is_grey else (BLACK,):
        levels += [pure] * all(_gap(pure, level) >= _SAFE_GAP for level in levels)
    return sorted(levels)


def _gap(one: Sequence[int], other: Sequence[int]) -> int:
    return max(abs(int(a) - int(b)) for a, b in zip(one, other, strict=True))


def _drawn(image: StoredImage) -> np.ndarray:
    """Without alpha, and with one channel if it is grey."""
    values = image.values
    if image.colours is None and values.shape[2] in (2, 4):
        values = _without_alpha(values[..., :-1], values[..., -1:], image.white)
    if image.lossy and values.shape[2] == 3 and np.ptp(values, axis=2).max() <= 8:
        return values[..., 1:2]
    return values if (values[..., 1:] != values[..., :1]).any() else values[..., :1]


def _without_alpha(colour: np.ndarray, alpha: np.ndarray, opaque: float) -> np.ndarray:
    """Drawing programs save a layer's shape as its alpha."""
    if (alpha == opaque).all() or not (colour.any() or alpha.any()):
        return colour
    if (colour == colour[0, 0]).all():
        return alpha
    clear = alpha[..., 0] == 0
    if clear.any() and not clear.all():
        ground = colour[clear][0]
        is_shown = ground.any() and (colour[~clear] == ground).all(axis=1).any()
        if is_shown or (colour[clear] != ground).any():
            raise UnreadableImage(
                f"its alpha channel and its colours show different shapes; {_FIX}"
            )
    return colour


def _places(colours: np.ndarray, listed: Sequence[Key]) -> np.ndarray:
    keys, numbers = packed(listed), packed(colours)
    order = np.argsort(keys)
    places = order[np.searchsorted(keys, numbers, sorter=order).clip(max=len(keys) - 1)]
    if (strays := keys[places] != numbers).any():
        found = tuple(colours[strays][0].tolist())
        raise UnreadableImage(
            f"it has the colour {found}, beside {listed!s:.100}. Give each colour its class with "
            "decode(mask_values=...)"
        )
    return places.astype(np.uint16)


def _flat_blocks(values: np.ndarray, tolerance: int, size: int = _BLOCK) -> np.ndarray:
    """The value of each block that has only one: `[blocks, channels]`."""
    rows, columns = (side // size for side in values.shape[:2])
    shape = (rows, size, columns, size, values.shape[2])
    blocks = values[: rows * size, : columns * size].reshape(shape)
    low, high = blocks.min(1).min(2), blocks.max(1).max(2)
    return blocks[:, size // 2, :, size // 2][(high - low <= tolerance).all(axis=2)]


def _nearest(values: np.ndarray, keys: np.ndarray, format: str) -> np.ndarray:
    """Lossy compression scatters values around each edge. Each goes to the nearest of `keys`."""
    cause = f"it was saved with loss ({format}), which changes the values near each edge"
    if any(_gap(a, b) < _SAFE_GAP for n, a in enumerate(keys) for b in keys[:n]):
        raise UnreadableImage(f"{cause}, and its classes are too close to tell apart; {_FIX}")
    places, errors = _closest(values, keys)
    if values.shape[2] == 3:
        # Where two colours meet, their blend may look like a third, though never quite.
        shown = (
            np.unique(places[errors < _SAFE_GAP / 8])
            if errors.min() < _SAFE_GAP / 8
            else places[0, :1]
        )
        among_shown, errors = _closest(values, keys[shown])
        places = shown[among_shown]
    if _has_unlisted(values, keys, places, errors, values.shape[2] == 1 and format == "JPEG"):
        raise UnreadableImage(
            f"{cause}, and it shows more than the values {[*map(_spelled, keys)]}. List all that "
            f"were drawn in decode(mask_values=...), at least {_SAFE_GAP} apart, or {_FIX}"
        )
    return places


def _closest(values: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel the place of its nearest key, and how far off that is."""
    is_grey = values.shape[-1] == 1
    # For grey, each of the few possible values is looked at once.
    pixels = np.arange(int(values.max(initial=0)) + 1)[:, None] if is_grey else values
    places, least = np.zeros(pixels.shape[:-1], np.uint16), np.full(pixels.shape[:-1], np.inf, "f4")
    for place, key in enumerate(keys.astype(np.float32)):
        distance = np.sqrt(np.square(pixels - key).mean(axis=-1))
        places[distance < least] = place
        least = np.minimum(least, distance)
    return (places[values[..., 0]], least[values[..., 0]]) if is_grey else (places, least)


def _spelled(colour: np.ndarray) -> Key:
    return int(colour[0]) if np.ptp(colour) == 0 else tuple(colour.tolist())


def _has_unlisted(
    values: np.ndarray, keys: np.ndarray, places: np.ndarray, errors: np.ndarray, is_exact: bool
) -> bool:
    """Whether something was drawn that is no key. With `is_exact`, flat blocks are unharmed."""
    drawn = places.size - np.bincount(places.ravel()).max()
    if not drawn:
        varies = np.ptp(values, axis=(0, 1)).max() > (0 if is_exact else 4)
        return bool(varies or errors.max() > _SAFE_GAP / 3)
    # Ringing and blurred edges are never flat.
    regions = _closest(_flat_blocks(values, 16, size=4), keys)[1]
    if (regions > _SAFE_GAP / 3).any() or (errors > _SAFE_GAP).sum() > drawn / 4:
        return True
    flat, counts = np.unique(_flat_blocks(values, 0), return_counts=True)
    return is_exact and bool((np.diff(flat[counts >= 4]) < _SAFE_GAP / 2).any())
