"""What a source's files hold, where `decode` was not told: their depth, bands and mask colours.

It looks at the whole source and not at the chosen samples, so that both sides of a split agree.
A file that it didn't look at, and that holds more, is a bad sample when it is read.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from gpupipe.decoding.codecs import MaskFormat
from gpupipe.decoding.libraries import fallback, masks
from gpupipe.decoding.libraries.dicom import WHOLE_CT
from gpupipe.decoding.libraries.integrity import JPEG_MAGIC, PNG_MAGIC
from gpupipe.decoding.libraries.masks import BLACK, Colour, Key
from gpupipe.decoding.libraries.stored_image import Window
from gpupipe.decoding.positives import FEW_CLASSES, USUAL_VOID
from gpupipe.errors import DataError, warn
from gpupipe.sources import listing
from gpupipe.sources.bands import bands_among
from gpupipe.sources.reading import RowReader, all_over
from gpupipe.sources.source import Source

T = TypeVar("T")

# How much is looked at. They are counts and not times, so that every machine decides alike.
_MOST_HEADERS, _MOST_REMOTE_HEADERS, _MOST_DECODED, _MOST_PIXELS = 1024, 16, 64, 16_000_000
_PLAIN_MASKS, _DRAWN_MASKS, _MOST_MASKS = 4, 16, 256
_BAD_FILE = (DataError, fallback.UnreadableImage, ImportError)


def _once_for_each_source(find: Callable[..., T]) -> Callable[..., T]:
    known: weakref.WeakKeyDictionary[Source, dict[Any, T]] = weakref.WeakKeyDictionary()

    @functools.wraps(find)
    def remembered(source: Source, *given: Any, **passing: Any) -> T:
        if given not in known.setdefault(source, {}):
            known[source][given] = find(source, *given, **passing)
        return known[source][given]

    return remembered


def own_channels(source: Source, asked: int | None, max_pixels: int) -> int:
    """What `decode(channels=asked)` means for this source."""
    files, image = len(bands_among(source.payload)), source.payload["image"]
    if files > 1 and asked not in (None, files):
        raise ValueError(
            f"Each image is {files} files, one for each band, but decode asks for {asked} "
            "channels. Leave channels out."
        )
    if files > 1 or asked is not None:
        return files if asked is None else asked
    if image.dtype != tf.string:
        stored = image.shape[2] if image.shape.rank == 3 else None
        return stored if stored and stored > 1 and not (stored == 4 and _is_opaque(source)) else 3
    seen = _kinds(source, max_pixels)
    counts = Counter(kind.channels for kind in seen.values())
    usual = max(counts, key=lambda channels: (counts[channels], channels), default=3)
    for (index, _), kind in seen.items():
        if kind.doubt and kind.channels == usual:
            raise DataError(source.name(index), kind.doubt)
    return usual


def _is_opaque(source: Source) -> bool:
    """Whether the last channel of some arrays holds only white, and so is alpha and no band."""
    reader = source.reader(in_sequence=False)
    if not isinstance(reader, RowReader):
        return False
    rows = np.fromiter(all_over(source.size or 0, 16), np.int64)
    last = np.concatenate([fetch("image")[..., -1].ravel() for _, fetch in reader.each(rows)])
    return bool((last == (1 if last.dtype.kind == "f" else np.iinfo(last.dtype).max)).all())


def own_dtype(source: Source, max_pixels: int) -> str:
    """The narrowest that loses no level."""
    if (stored := source.payload["image"].dtype) != tf.string:
        return "uint8" if stored.size == 1 else "uint16"
    return (
        "uint16" if any(kind.is_deep for kind in _kinds(source, max_pixels).values()) else "uint8"
    )


def holds_only_pictures(source: Source, max_pixels: int) -> bool:
    """Whether a PNG could hold its values as they are."""
    if (stored := source.payload["image"].dtype) != tf.string:
        return stored in (tf.uint8, tf.uint16)
    return not any(kind.is_measured for kind in _kinds(source, max_pixels).values())


def own_ct_window(source: Source, max_pixels: int) -> Window | None:
    """One window for all CT slices, so that a tissue has the same value in each."""
    if source.payload["image"].dtype != tf.string:
        return None
    windows = {kind.ct_window for kind in _kinds(source, max_pixels).values()} - {None}
    if len(windows) < 2:
        return next(iter(windows), None)
    warn(
        f"The CT slices of {source.location} state different windows, so all are read from -1024 "
        "to 3071 HU. Give every loader of this job the same decode(value_range=(low, high))."
    )
    return WHOLE_CT


@_once_for_each_source
def _kinds(source: Source, max_pixels: int) -> dict[tuple[int, str], fallback.Kind]:
    """Of some files, by their sample and entry. A PNG's first bytes tell its depth."""
    kinds, decoded, pixels = {}, 0, 0
    is_slow = listing.is_remote(source.location) or source.shares_files
    for index, read in source.peek(_MOST_REMOTE_HEADERS if is_slow else _MOST_HEADERS, jpegs=False):
        for entry in bands_among(source.payload):
            with contextlib.suppress(*_BAD_FILE):
                head = read(entry, 32)
                if head.startswith((JPEG_MAGIC, PNG_MAGIC)):
                    is_deep = head.startswith(PNG_MAGIC) and head[24:25] == b"\x10"
                    kinds[index, entry] = fallback.Kind(3, is_deep)
                elif not decoded or (decoded < _MOST_DECODED and pixels < _MOST_PIXELS):
                    decoded += 1
                    kinds[index, entry] = fallback.kind_of(read(entry, -1), max_pixels=max_pixels)
                    pixels += kinds[index, entry].pixels
    return kinds


@_once_for_each_source
def has_small_mask_classes(source: Source, max_pixels: int) -> bool:
    """Whether the masks number their objects from 1, so that 255 is an ignore label, not white."""
    pixels = 0
    for mask in _some_masks(source, max_pixels):
        if highest := np.max(mask, where=mask != USUAL_VOID, initial=0):
            return bool(highest < FEW_CLASSES)
        if (pixels := pixels + mask.size) > 4 * _MOST_PIXELS:
            break
    return False


def _some_masks(source: Source, max_pixels: int) -> Iterator[np.ndarray]:
    spec = source.payload.get("mask")
    if spec is not None and spec.dtype == tf.string:
        for _, read in source.peek(_DRAWN_MASKS):
            with contextlib.suppress(*_BAD_FILE):
                image = fallback.stored_mask(read("mask", -1), max_pixels=max_pixels)
                if masks.is_plain(image):
                    yield masks.mask_of(image, ())
    elif spec is not None and isinstance(reader := source.reader(in_sequence=False), RowReader):
        rows = np.fromiter(all_over(source.size or 0, _DRAWN_MASKS), np.int64)
        yield from (fetch("mask") for _, fetch in reader.each(rows))


def mask_format(
    source: Source, values: Iterable[tuple[Key, int]] | None, max_pixels: int, files: Any
) -> MaskFormat:
    """`files` gives some of the masks of a source that has no table to peek by."""
    listed, spec = dict(values or ()), source.payload.get("mask")
    if masks.has_colours([*listed]):
        is_wide = max(len(listed) - 1, *listed.values()) > 255
        return MaskFormat(tf.uint16 if is_wide else tf.uint8, tuple(listed))
    if spec is None or spec.dtype != tf.string:
        return MaskFormat(tf.uint8)
    dtype, colours, are_greys = _drawn_masks(source, max_pixels, files=files)
    if listed or are_greys:
        return MaskFormat(dtype, tuple(listed or (colour[0] for colour in colours)))
    if len(drawn := sorted({*colours} - {BLACK})) > 1:
        raise ValueError(
            f"The masks of {source.location} are in several colours, whose order nothing tells. "
            f"{masks.how_to_list(sorted(colours))}."
        )
    return MaskFormat(tf.uint8, (BLACK, *drawn))


@_once_for_each_source
def _drawn_masks(
    source: Source, max_pixels: int, *, files: Any
) -> tuple[tf.DType, list[Colour], bool]:
    """Of some masks: their widest type, any colours, and whether those are plain values."""
    reads = [functools.partial(read, "mask", -1) for _, read in source.peek(_MOST_MASKS)]
    types, plain, drawn = [np.dtype(np.uint8)], 0, 0
    exact, blurred, numbered = Counter[Colour](), Counter[Colour](), set[tuple[Colour, int]]()
    for read in reads if source.has_table else [lambda data=data: data for data in files()]:
        with contextlib.suppress(*_BAD_FILE):
            image = fallback.stored_mask(read(), max_pixels=max_pixels)
            if masks.is_plain(image):
                types.append(masks.mask_of(image, ()).dtype)
                numbered |= masks.palette_in_use(image).items()
                plain += 1
            else:
                (blurred if image.lossy else exact).update(own := masks.colours_in(image))
                drawn += len(own) > 1 or image.lossy
        if (plain >= _PLAIN_MASKS and not (drawn or numbered)) or plain + drawn >= _DRAWN_MASKS:
            break
    dtype = tf.as_dtype(np.result_type(*types))
    if len(dict(numbered)) < len(
        numbered
    ):  # each file has its own palette, as an optimiser leaves it
        return dtype, [*{*dict(numbered), *exact}], False
    colours = masks.levels_of(exact + blurred) if blurred else [*exact]
    are_greys = all(len(set(colour)) == 1 for colour in colours)
    return dtype, colours if blurred or not are_greys else [], are_greys
