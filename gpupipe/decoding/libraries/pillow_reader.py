"""Reads a file's stored values with Pillow, keeping the bits that Pillow would drop.

`Image.open` is not enough. It cuts 16-bit colour to 8 bits, rescales Netpbm values, and obeys the
global `MAX_IMAGE_PIXELS` and `LOAD_TRUNCATED_IMAGES`. So this module uses the interface of Pillow's
format plugins: `Image.OPEN`, `tile`, `load_read` and `im`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import re
import sys
from typing import Any

import numpy as np
from PIL import Image

from gpupipe.decoding.libraries.integrity import JPEG_MAGIC, PNG_MAGIC, checked_jpeg, checked_png
from gpupipe.decoding.libraries.stored_image import StoredImage, UnreadableImage, check_size
from gpupipe.sources.listing import plugin_formats

# Pillow's own other readers are left out, because some start programs or accept any bytes.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF", "DIB")
# TGA has no signature, so this is a kind of image that it has, and a depth.
_TGA = re.compile(rb".[\0\1][\1\2\3\x09-\x0b].{13}[\1\x08\x10\x18\x20]", re.DOTALL)
_HEIF = re.compile(rb".{4}ftyp(hei[cxms]|hev[cx]|mif1|msf1)", re.DOTALL)
_WIDTH, _HEIGHT, _ORIENTATION = 256, 257, 274
_UNDO_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}

Image.init()


def identify(data: bytes) -> str:
    """Pillow's name for the format of `data`, told from its first bytes."""
    for name in (*_FORMATS, *plugin_formats()):
        accepts = Image.OPEN[name][1] if name in Image.OPEN else None
        if accepts is not None and len(data) >= 4 and accepts(data[:16]) in (True, 1):
            return name
    if _HEIF.match(data):
        raise UnreadableImage(
            "HEIC needs a plugin for Pillow. Install the package pillow-heif, and call "
            "pillow_heif.register_heif_opener() before the pipeline is made"
        )
    if _TGA.match(data):
        return "TGA"
    for name in (name for name in plugin_formats() if Image.OPEN[name][1] is None):
        with contextlib.suppress(Exception):  # such a plugin tells only by failing to open it
            Image.OPEN[name][0](io.BytesIO(data), "")
            return name
    raise UnreadableImage(f"not an image in a known format: it begins with {data[:12]!r}")


def read_with_pillow(data: bytes, name: str, max_pixels: int) -> StoredImage:
    """The first frame of a file in the format `name`."""
    if data.startswith(PNG_MAGIC):
        data, chunks = checked_png(data, max_pixels)
        return _with_colour_key(_read(data, name, max_pixels), chunks.get(b"tRNS"))
    data, padded = checked_jpeg(data) if data.startswith(JPEG_MAGIC) else (data, None)
    image = _read(data, name, max_pixels)
    if padded and not np.array_equal(image.values, _read(padded, name, max_pixels).values):
        raise UnreadableImage("truncated JPEG: its last scan ends early")
    return dataclasses.replace(image, lossy=_is_lossy(data, name))


def _is_lossy(data: bytes, name: str) -> bool:
    if name == "WEBP":
        return b"VP8L" not in data[:4096]
    return name in ("JPEG", "AVIF", "HEIF")


def pillow_frame(head: bytes) -> tuple[int, int, int]:
    image = Image.OPEN[identify(head)][0](io.BytesIO(head), "")
    return image.height, image.width, _orientation(image)


def read_first_page(data: bytes) -> np.ndarray:
    """The values of a TIFF whose size has been checked."""
    return _read(data, "TIFF", sys.maxsize).values


def _read(data: bytes, name: str, max_pixels: int) -> StoredImage:
    image = _open(data, name, max_pixels)
    if name == "PPM" and data[1:2] in b"2356":
        return _read_netpbm(data, image)
    layout = _layout(image)
    is_deep_colour = re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", layout) is not None
    if layout == "LA;16B":
        _set_layout(image, "RGBA")  # gives each pixel's four bytes unchanged
    image, orientation = _load(image)

    palette, bits = None, 8
    if image.mode == "P":
        palette, values = _palette(image), np.asarray(image)
    elif image.mode == "1":
        values, bits = np.asarray(image.convert("L")) // 255, 1
    elif packed := re.fullmatch(r"L;([24])I?R?", layout):
        bits = int(packed[1])
        values = np.asarray(image) // (255 // (2**bits - 1))
    elif layout == "LA;16B":
        values, bits = np.asarray(image).view(">u2").astype(np.uint16), 16
    elif is_deep_colour:
        values, bits = _with_low_bytes(image, _open(data, name, max_pixels), layout), 16
    elif image.mode.startswith("I;16"):
        values, bits = np.asarray(image).astype(np.uint16), 16
    elif image.mode in ("I", "F"):
        values, bits = np.asarray(image), 16 if ";16" in layout else 32
        if bits == 16 and name == "PNG":
            values = values.astype(np.uint16)
    elif image.mode in ("L", "LA", "RGB", "RGBA"):
        values = np.asarray(image)
    else:
        values = np.asarray(image.convert("RGBA" if image.mode == "PA" else "RGB"))
    return StoredImage(
        format=name,
        values=np.atleast_3d(values),
        white=1 if image.mode == "F" else 2 ** min(bits, 16) - 1,
        bits=bits,
        orientation=orientation,
        palette=palette,
    )


def _open(data: bytes, name: str, max_pixels: int) -> Any:
    # `Image.open` would apply Pillow's own pixel limit, which is global.
    image: Any = Image.OPEN[name][0](io.BytesIO(data), "")
    check_size(image.height, image.width, max_pixels)
    if name == "TIFF":  # loading checks that limit too, unless the pixels are already allocated
        image.im = Image.new(image.mode, (image.tag_v2[_WIDTH], image.tag_v2[_HEIGHT]), None).im
    read = image.fp.read if name == "JPEG" else getattr(image, "load_read", None)

    def read_or_refuse(size: int) -> bytes:
        # Many programs set `LOAD_TRUNCATED_IMAGES`, under which Pillow would return a part.
        if block := (read or image.fp.read)(size):
            return block
        raise UnreadableImage(f"truncated {name}")

    image.load_read = read_or_refuse
    return image


def _load(image: Any) -> tuple[Any, int]:
    """The pixels in the stored frame, and their orientation."""
    is_tiff = image.format == "TIFF"
    orientation = _orientation(image) if is_tiff else 1
    try:
        image.load()
    finally:
        del image.load_read  # a reference cycle, which would delay freeing the pixels
    if not is_tiff:
        return image, _orientation(image)
    # Pillow turns a TIFF upright as it loads.
    undo = _UNDO_ORIENTATION.get(orientation)
    return image if undo is None else image.transpose(undo), orientation


def _orientation(image: Any) -> int:
    with contextlib.suppress(Exception):  # damaged EXIF doesn't spoil the pixels
        if image.format == "TIFF":
            exif = image.getexif()
        else:  # `getexif` would also use an orientation in XMP, which viewers ignore
            exif = Image.Exif()
            exif.load(image.info.get("exif", b""))
        if exif.get(_ORIENTATION) in _UNDO_ORIENTATION:
            return int(exif[_ORIENTATION])
    return 1


def _layout(image: Any) -> str:
    """Pillow's "raw mode": how the file lays out a pixel."""
    arguments = image.tile[0][3] if getattr(image, "tile", None) else ""
    first = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return first if isinstance(first, str) else ""


def _set_layout(image: Any, layout: str) -> None:
    def changed(tile: Any) -> Any:
        fields = (*tile[:3], layout if isinstance(tile[3], str) else (layout, *tile[3][1:]))
        return getattr(tile, "_make", tuple)(fields)

    image.tile = [changed(tile) for tile in image.tile]


def _with_low_bytes(loaded: Any, unread: Any, layout: str) -> np.ndarray:
    """16-bit colour. Pillow keeps only high bytes, so load again with the byte order swapped."""
    is_big_endian = layout[-1] == "B" or (layout[-1] == "N" and sys.byteorder == "big")
    _set_layout(unread, layout[:-1] + ("L" if is_big_endian else "B"))
    values = np.asarray(loaded).astype(np.uint16) << 8 | np.asarray(_load(unread)[0])
    return values if loaded.mode == "RGBA" else values[..., :3]


def _palette(image: Any) -> np.ndarray:
    swatch = image.crop((0, 0, 256, 1))
    swatch.frombytes(bytes(range(256)))
    return np.asarray(swatch.convert("RGBA" if image.has_transparency_data else "RGB"))[0]


def _with_colour_key(image: StoredImage, key: bytes | None) -> StoredImage:
    """Give alpha to a PNG that names one colour as transparent."""
    channels = image.values.shape[2]
    if image.palette is not None or channels in (2, 4) or not key or len(key) != 2 * channels:
        return image
    opaque = (image.values != np.frombuffer(key, ">u2")).any(axis=2)
    alpha = opaque * image.values.dtype.type(image.white)
    return dataclasses.replace(image, values=np.dstack([image.values, alpha]))


def _read_netpbm(data: bytes, image: Any) -> StoredImage:
    """Read PGM or PPM values directly. Pillow rescales them, which would change a mask."""
    del image.load_read
    _, _, start, arguments = image.tile[0]
    is_scaled = isinstance(arguments, tuple) and arguments[-1] > 0 and len(arguments) == 2
    white = arguments[1] if is_scaled else 65535 if image.mode == "I" else 255
    shape = (image.height, image.width, len(image.getbands()))
    count, dtype = int(np.prod(shape)), np.dtype(">u2" if white > 255 else "u1")
    if data[1:2] in b"23":
        numbers = re.sub(rb"#[^\r\n]*", b"", data[start:]).split()[:count]
        values = np.array([int(number) for number in numbers], np.int64)
    else:
        values = np.frombuffer(
            data, dtype, min(count, (len(data) - start) // dtype.itemsize), start
        )
    if len(values) < count:
        raise UnreadableImage("truncated PPM")
    if values.min() < 0 or values.max() > white:
        raise UnreadableImage(f"corrupt PPM: it has values outside 0 to {white}")
    values = values.astype(dtype.newbyteorder("=")).reshape(shape)
    return StoredImage(format="PPM", values=values, white=white, bits=white.bit_length())
