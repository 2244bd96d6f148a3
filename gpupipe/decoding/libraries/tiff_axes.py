"""What a TIFF's pages are: bands, the rows of a cube, or slices and frames."""

from __future__ import annotations

from typing import Any, Literal

from gpupipe.decoding.libraries.stored_image import NO_VOLUMES, UnreadableImage

Layout = Literal["bands", "rows"]

_WITHIN_A_PICTURE, _UNNAMED = "YXSCE", "IQ"  # tifffile's letters. E is a wavelength.
_NAMES = {"Z": "slices", "T": "frames", "C": "channels"}
_FEW_BANDS = 64


def layout_of(file: Any, pages: int, channels: int | None) -> Layout | None:
    """None where nothing but `channels` can tell. `pages` counts those like the first."""
    if pages < 2 and not file.is_imagej:  # which lists only the first page of a large stack
        return None
    if not (file.is_ome or file.is_imagej or file.is_shaped or file.is_lsm):
        return None
    axes = [(a, n) for a, n in zip(file.series[0].axes, file.series[0].shape, strict=True) if n > 1]
    letters, sides = "".join(letter for letter, _ in axes), [n for _, n in axes]
    if set(letters) - {*_WITHIN_A_PICTURE, *_UNNAMED} or sum(a not in "YXS" for a in letters) > 1:
        held = ", ".join(f"{n} {_NAMES.get(a, f'along {a}')}" for a, n in axes if a not in "YXS")
        raise UnreadableImage(f"a TIFF with the axes {letters}, which holds {held}{NO_VOLUMES}")
    if letters in ("YXC", "YXE", "YXS"):
        return "rows" if pages == sides[0] else None
    if {"C", "E"} & {*letters}:
        return "bands"
    return _of_array(sides, channels) if file.is_shaped and letters == "QYX" else None


def _of_array(sides: list[int], channels: int | None) -> Layout | None:
    """tifffile saves any array of three axes as pages, so a cube's become its rows."""
    first, middle, last = sides
    if channels == first == last:
        raise UnreadableImage(
            f"an array of {first} x {middle} x {last}, whose bands may be its first axis or its "
            'last. Save it with metadata={"axes": "YXC"} or "CYX" in tifffile.imwrite'
        )
    if channels in (first, last):
        return "rows" if channels == last else None
    is_narrow = last < min(first, middle) and (last <= _FEW_BANDS or 2 * last < min(first, middle))
    return "rows" if is_narrow or first == middle != last else None
