"""A TIFF's bands and pages, by tifffile.

Pillow still decodes two kinds: colour models that need converting, such as CMYK, and the
compressions for which tifffile needs imagecodecs, where that is not installed.
"""

from __future__ import annotations

import importlib.util
import io
import itertools
import logging
import struct
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from gpupipe.decoding.libraries.pillow_reader import read_first_page
from gpupipe.decoding.libraries.stored_image import StoredImage, UnreadableImage, check_size
from gpupipe.decoding.libraries.tiff_axes import layout_of
from gpupipe.errors import import_extra

_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"II\0*", b"MM*\0")
_PLAIN_MODELS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
_SENSOR_MODELS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
_JPEGS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
_OWN_COMPRESSIONS = (1, 8, 32773, 32946, 34925)  # tifffile's: none, Deflate, PackBits and LZMA
# Fax, LZW, JPEG, Deflate, PackBits, ThunderScan, LZMA and Zstandard.
_PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32771, 32773, 32809, 32946, 34925, 50000)

# tifffile logs damaged metadata without the file's name. With no handler, Python would print it.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def is_tiff(data: bytes) -> bool:
    return data.startswith(_MAGICS)


def read_tiff(data: bytes, max_pixels: int, channels: int | None) -> StoredImage:
    """The first page, or all those of its size if the file or `channels` makes them one image."""
    # An OME file may name others, which are no part of this sample.
    with tifffile.TiffFile(io.BytesIO(data), _multifile=False) as file:
        if not file.pages:
            raise UnreadableImage("truncated TIFF: it has no pages")
        first = _picture(file)
        others = [page.aspage() for page in file.pages if page.offset != first.offset]
        check_size(first.imagelength, first.imagewidth, max_pixels, first.samplesperpixel)
        if first.is_tiled:  # a tile is decoded whole, however little of it lies in the image
            check_size(
                first.tilelength, first.tilewidth, max(max_pixels, 2**24), first.samplesperpixel
            )
        # Thumbnails, the levels of a pyramid and transparency masks repeat the picture.
        pages = [first, *(page for page in others if not (page.is_reduced or page.is_mask))]
        alike = [page for page in pages if (page.shaped, page.dtype) == (first.shaped, first.dtype)]
        bands = len(alike) * first.samplesperpixel
        layout = layout_of(file, len(alike), channels)
        asked = bands == channels or (channels not in (None, 1, 3, 4) and bands > 1)
        used = alike if layout or asked else [first]
        if layout == "rows":
            check_size(len(used), first.imagelength, max_pixels, first.imagewidth)
        else:
            rows = first.imagelength * len(used)
            check_size(rows, first.imagewidth, max_pixels, first.samplesperpixel)
        planes = [_values(page, data) for page in used]
        values = np.stack(planes)[..., 0] if layout == "rows" else np.dstack(planes)
        return _described(file, first, values, len(used), len(pages), len(alike))


def tiff_frame(data: bytes) -> tuple[int, int, int]:
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = _picture(file)
        return page.imagelength, page.imagewidth, _orientation(file, page)


def _picture(file: Any) -> Any:
    """The first page, unless that is a thumbnail, as in a camera's files."""
    first = file.pages[0].aspage()
    inner = [page.aspage() for page in first.pages or ()]
    if any(page.photometric in _SENSOR_MODELS for page in (first, *inner)):
        raise UnreadableImage(
            "a camera's raw file, of which only a preview could be read; develop it to JPEG or TIFF"
        )
    whole = (page.aspage() for page in file.pages) if first.is_reduced else ()
    later = itertools.islice((page for page in whole if not (page.is_reduced or page.is_mask)), 1)
    pages = (first, *(page for page in inner if not page.is_mask), *later)
    return max(pages, key=lambda page: page.imagelength * page.imagewidth)


def _orientation(file: Any, page: Any) -> int:
    """A camera notes it beside the thumbnail."""
    found = page.tags.valueof("Orientation") or file.pages[0].aspage().tags.valueof("Orientation")
    return int(found) if found in range(1, 9) else 1


def _described(
    file: Any, page: Any, values: np.ndarray, used: int, pages: int, alike: int
) -> StoredImage:
    bits = int(np.max(page.bitspersample))
    white = 1 if values.dtype.kind == "f" else 2 ** min(bits, 16) - 1
    palette, inverted = None, page.photometric == PHOTOMETRIC.MINISWHITE
    if page.photometric == PHOTOMETRIC.PALETTE and values.shape[2] == 1:
        palette, white = (page.colormap.T >> 8).astype(np.uint8), 255
    elif inverted and bits <= 8 and not file.is_shaped:
        # As a mask, a drawn picture means what it shows, and a saved array what it holds.
        values, inverted = white - values, False
    colours = 1 if palette is not None or page.photometric in _PLAIN_MODELS[:2] else 3
    extras = values.shape[2] - colours
    is_alpha = extras == 1 and EXTRASAMPLE.UNSPECIFIED not in page.extrasamples
    is_alpha &= colours == 3 or bool(page.extrasamples)
    if is_alpha and EXTRASAMPLE.ASSOCALPHA not in page.extrasamples:
        # Many programs mark any fourth band so. Real alpha is mostly clear or opaque.
        is_alpha = np.mean((values[..., -1] != 0) & (values[..., -1] != white)) <= 0.5
    hint = f" (decode(channels={alike * page.samplesperpixel}) reads them as bands)"
    lost = f"only {used} of its {pages} pages {'is' if used == 1 else 'are'} read"
    return StoredImage(
        format="TIFF",
        values=values,
        white=white,
        bits=bits,
        orientation=_orientation(file, page),
        palette=palette,
        inverted=inverted,
        colours=colours if used > 1 or (extras and not is_alpha) else None,
        lossy=page.compression in _JPEGS,
        unread=lost + hint * (alike > used) if used < pages else "",
        planes=alike if values.shape[2] == 1 and bits > 1 else 1,
        frames=alike if used == 1 and alike == pages else 1,
        missing=_no_data(page, values),
    )


def _no_data(page: Any, values: np.ndarray) -> np.ndarray | None:
    """Where the values are what GDAL's tag declares as no data."""
    try:
        declared = float(page.tags.valueof("GDAL_NODATA").replace(",", "."))
    except (AttributeError, ValueError):
        return None
    if values.dtype.kind != "f":
        return values == declared
    with np.errstate(over="ignore"):  # the lowest float32 is often written with too few digits
        return np.isnan(values) | np.isclose(values, values.dtype.type(declared), 1e-6, 0)


def _values(page: Any, data: bytes) -> np.ndarray:
    """[H, W, bands] as stored, but with other colour models turned into RGB."""
    if page.imagedepth > 1:
        raise UnreadableImage("a TIFF volume; save each slice as a page or a file")
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    if max(ends, default=np.inf) > len(data):
        raise UnreadableImage("truncated TIFF")
    has_codecs = page.compression in _OWN_COMPRESSIONS and page.predictor in (1, 2)
    has_codecs = has_codecs or importlib.util.find_spec("imagecodecs") is not None
    # Two JPEG decoders may differ by a level, and installing an extra must not change the data.
    is_plain = page.photometric in _PLAIN_MODELS and page.compression not in _JPEGS
    is_plain &= EXTRASAMPLE.ASSOCALPHA not in page.extrasamples
    if not (has_codecs and is_plain and page.bitspersample in (8, 16, 32, 64)):
        if _suits_pillow(page):
            values = read_first_page(_as_first_page(page, _with_extra_as_alpha(page, data)))
            if page.dtype.char in "bI":  # Pillow ignores the sign of these
                values = values.view(page.dtype)
            turned = page.photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample <= 8
            return 2**page.bitspersample - 1 - values if turned else values
        if page.photometric not in (*_PLAIN_MODELS, PHOTOMETRIC.PALETTE):
            model = getattr(page.photometric, "name", page.photometric)
            raise UnreadableImage(f"a TIFF in the colour model {model}; save it as grey or RGB")
        if not has_codecs or page.bitspersample not in (1, 8, 16, 32, 64):
            name = getattr(page.compression, "name", page.compression)
            kind = f"{page.samplesperpixel} × {page.bitspersample} bits, compression {name}"
            import_extra("imagecodecs", "tiff", f"This kind of TIFF ({kind})")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, H, W, bands]
    if planes.dtype.kind not in "buif":
        raise UnreadableImage(f"a TIFF of {planes.dtype} values; save real numbers")
    values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
    return values.astype(np.uint8) if values.dtype == bool else values


def _as_first_page(page: Any, data: bytes) -> bytes:
    """Pillow can't reach a page that lies inside another."""
    layout = page.parent.tiff
    at, pointer = layout.offsetsize, struct.pack(layout.offsetformat, page.offset)
    return data if data.startswith(pointer, at) else data[:at] + pointer + data[2 * at :]


def _with_extra_as_alpha(page: Any, data: bytes) -> bytes:
    """Pillow drops a band such as near infrared, unless it is marked as alpha."""
    if tuple(page.extrasamples) != (EXTRASAMPLE.UNSPECIFIED,) or page.samplesperpixel > 4:
        return data
    at = page.tags["ExtraSamples"].valueoffset
    return (
        data[:at]
        + struct.pack(page.parent.byteorder + "H", EXTRASAMPLE.UNASSALPHA)
        + data[at + 2 :]
    )


def _suits_pillow(page: Any) -> bool:
    """Whether Pillow gives its true values. It takes some other kinds too, and gets them wrong."""
    if page.compression not in _PILLOW_COMPRESSIONS or page.dtype is None:
        return False
    bands, kind = page.samplesperpixel, page.dtype.char
    if page.photometric not in _PLAIN_MODELS:
        return kind in "?B" or page.photometric == PHOTOMETRIC.SEPARATED
    if bands == 1:
        return kind in "?bBH" or (kind in "hiIf" and page.parent.byteorder == "<")
    is_planar = page.planarconfig == PLANARCONFIG.SEPARATE
    if page.photometric == PHOTOMETRIC.RGB:
        return bands <= 4 and (kind == "B" or (kind == "H" and not is_planar))
    return kind == "B" and bands == 2 and len(page.extrasamples) == 1 and not is_planar
