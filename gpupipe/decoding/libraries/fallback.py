"""The Python decoder: for the files that the graph doesn't take, and to say why one is bad.

Every function is thread-safe, and raises only `UnreadableImage` for bad bytes.
"""

from __future__ import annotations

import contextlib
import re
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpupipe.decoding.libraries import levels
from gpupipe.decoding.libraries.dicom import Reading, is_dicom, read_dicom
from gpupipe.decoding.libraries.masks import Key, mask_of
from gpupipe.decoding.libraries.pillow_reader import identify, pillow_frame, read_with_pillow
from gpupipe.decoding.libraries.stored_image import NO_VOLUMES, StoredImage, UnreadableImage, Window
from gpupipe.decoding.libraries.tiff import is_tiff, read_tiff, tiff_frame

_LUMA = (19595, 38470, 7471)  # ITU-R 601, in 65536ths
LOST = "it comes out all"
_HEAD_BYTES = 1 << 18
# The shares of the clearest pixels, and of the others, that have the ground's hidden colour.
PLAIN_GROUND, HIDDEN_INK = 0.9, 0.5
_READERS = re.compile(r"PIL\.\w+Plugin|pydicom\b|gpupipe\.decoding\.libraries")
_filter_lock = threading.Lock()


@dataclass(frozen=True)
class ImageInfo:
    """What a file holds. The size is that of the stored frame, and `bits` is for one channel."""

    format: str
    height: int
    width: int
    channels: int
    bits: int
    orientation: int = 1  # EXIF's
    is_picture: bool = True  # and not signed or float measurements


@dataclass(frozen=True)
class Kind:
    """What `decode` gives a file when it isn't told."""

    channels: int
    is_deep: bool
    pixels: int = 0
    doubt: str = ""  # why its channels must be given
    ct_window: Window | None = None
    is_measured: bool = False  # signed, float, or with a scale of its own


@dataclass(frozen=True)
class Conversion:
    """What to make of a file's values."""

    channels: int
    dtype: str  # "float32" keeps measurements as they are
    max_pixels: int
    max_value: float | None = None  # the stored value that becomes white, in place of the format's
    ranges: levels.Ranges = ()
    ct_window: Window | None = None
    unasked: Collection[str] = ()  # of "channels" and "dtype", to which nothing may then be lost


def kind_of(data: bytes, *, max_pixels: int) -> Kind:
    return _kind(_read(data, max_pixels, None, "stored"))


def _kind(image: StoredImage) -> Kind:
    height, width, count = image.values.shape
    doubt = (
        f"its {image.planes} pages may be bands or slices. Give decode(channels={image.planes}) to "
        "read them as bands, or channels=1 for the first page alone"
    )
    channels = image.planes if image.planes > 1 else count if image.colours else 3
    if image.planes == 1:
        doubt = (
            f"it holds {image.frames} slices or frames{NO_VOLUMES}, or give decode(channels=3) "
            "for the first alone"
        ) * (image.frames > 1)
    is_measured = image.format == "DICOM" or not image.is_picture
    return Kind(channels, image.bits > 8, height * width, doubt, image.ct_window, is_measured)


def frame_of(read: Callable[[int], bytes]) -> tuple[int, int, int]:
    """A file's stored height and width, and its orientation. `read` takes a limit, or -1."""
    _ignore_reader_warnings()
    with contextlib.suppress(Exception):  # the header may be longer
        if not is_tiff(head := read(_HEAD_BYTES)):
            return (0, 0, 1) if is_dicom(head) else pillow_frame(head)
    data = read(-1)
    with _explained("image"):
        return (
            (0, 0, 1) if is_dicom(data) else (tiff_frame if is_tiff(data) else pillow_frame)(data)
        )


def decode_image(
    data: bytes, conversion: Conversion, notify: Callable[[str], None] = lambda text: None
) -> tuple[np.ndarray, int]:
    """Pixels [H, W, channels] in the stored frame, and the EXIF orientation, 1 to 8."""
    image = read_for(data, conversion)
    return pixels_of(image, conversion, notify), image.orientation


def read_for(data: bytes, wanted: Conversion) -> StoredImage:
    reading: Reading = "measured" if wanted.ranges else "stored" if wanted.max_value else "shown"
    image = _read(data, wanted.max_pixels, wanted.channels, reading, wanted.ct_window)
    if len(wanted.ranges) > 1 and image.planes > 1:
        raise UnreadableImage(
            f"it has {image.planes} pages, but value_range lists {len(wanted.ranges)} ranges. If "
            f"they are bands, give a range for each{NO_VOLUMES}"
        )
    return image


def pixels_of(image: StoredImage, wanted: Conversion, notify: Callable[[str], None]) -> np.ndarray:
    """They span the whole range of an unsigned `dtype`. `notify` is told what is left out."""
    channels, dtype, unasked = wanted.channels, wanted.dtype, wanted.unasked
    _require_no_loss(_kind(image), channels, dtype, unasked)
    if image.unread:
        notify(image.unread)
    if len(wanted.ranges) > 1:
        colour, alpha = _bands_for_ranges(image, channels), None
    else:
        colour, alpha = _chosen_bands(image, channels, notify)
    if "channels" in unasked and channels == 4 > colour.shape[2] and alpha is None:
        raise UnreadableImage("it is a picture, where the other files have 4 bands")
    if alpha is not None and channels < 4:
        colour = _with_ink_shown(colour, alpha, image.white)
    if dtype == "float32":
        return np.broadcast_to(
            levels.own_values(image, colour), (*colour.shape[:2], channels)
        ).copy()
    pixels = levels.levels(image, colour, dtype, wanted.max_value, wanted.ranges)
    if wanted.max_value or wanted.ranges or pixels.itemsize < colour.itemsize:
        _notify_if_lost(image, colour, pixels, notify)
    if channels == 1 and pixels.shape[2] == 3:
        weighted = sum(pixels[..., [i]].astype(np.uint32) * np.uint32(_LUMA[i]) for i in range(3))
        pixels = np.right_shift(weighted + 0x8000, 16).astype(dtype)
    elif channels > 1 and pixels.shape[2] == 1:
        pixels = np.repeat(pixels, 3, axis=2)
    if pixels.shape[2] < channels:
        opaque = np.full(pixels.shape[:2], np.iinfo(dtype).max, dtype)
        cover = opaque if alpha is None else levels.scaled(alpha, (0, image.white), dtype)
        pixels = np.dstack([pixels, cover])
    return np.ascontiguousarray(pixels)


def _notify_if_lost(
    image: StoredImage, colour: np.ndarray, pixels: np.ndarray, notify: Callable[[str], None]
) -> None:
    """Where an image with several values has become nothing but black and white."""
    top = np.iinfo(pixels.dtype).max

    def has_greys(some: np.ndarray) -> bool:
        return bool(((some > top // 250) & (some < top)).any())

    if has_greys(pixels[::8, ::8]) or has_greys(pixels):
        return
    is_known = np.isfinite(colour)
    if image.missing is not None:
        is_known &= ~image.missing[..., : colour.shape[2]]
    if len(values := np.unique(colour[is_known])) > 2:
        shade = "white" if (pixels == top).mean() > 0.5 else "black"
        notify(
            f"{LOST} {shade}, since its values run from {values[0]:g} to {values[-1]:g}. Say "
            "which become 0 and 1 with decode(value_range=(low, high))"
        )


def _bands_for_ranges(image: StoredImage, count: int) -> np.ndarray:
    values = _colours(image)
    if values.shape[2] in (2, 4) and values.shape[2] != count and image.colours is None:
        values = values[..., :-1]  # alpha
    if values.shape[2] not in (1, count):
        raise UnreadableImage(
            f"it has {values.shape[2]} bands, but value_range lists {count} ranges; give one for "
            "each band, or a single pair for them all"
        )
    return values


def _require_no_loss(kind: Kind, channels: int, dtype: str, unasked: Collection[str]) -> None:
    if "dtype" in unasked and dtype == "uint8" and kind.is_deep:
        raise UnreadableImage(
            "it has more than 8 bits, unlike the files that were looked at. Give "
            'decode(dtype="uint16") to keep its levels, or dtype="uint8" to round them'
        )
    if "channels" in unasked and kind.doubt:
        raise UnreadableImage(kind.doubt)
    if "channels" in unasked and kind.channels not in (3, channels):
        raise UnreadableImage(
            f"it has {kind.channels} bands, where the other files give {channels}. To read only "
            "the first ones, say how many with decode(channels=...)"
        )


def _with_ink_shown(colour: np.ndarray, alpha: np.ndarray, white: float) -> np.ndarray:
    """`graph.pixels.with_ink_shown`, for the files that the graph doesn't take."""
    if (is_ground := alpha == alpha.min()).all():
        return colour
    ground = colour[np.unravel_index(alpha.argmin(), alpha.shape)]
    is_alike = (np.abs(colour.astype(np.float32) - ground) <= white / 32).all(axis=2)
    if is_alike[is_ground].mean() < PLAIN_GROUND or is_alike[~is_ground].mean() < HIDDEN_INK:
        return colour
    paper, cover = white * (ground.mean() < white / 2), alpha[..., None] / np.float32(white)
    shown = colour * cover + paper * (1 - cover)
    return (shown + 0.5 * (colour.dtype.kind != "f")).astype(colour.dtype)


def _chosen_bands(
    image: StoredImage, channels: int, notify: Callable[[str], None]
) -> tuple[np.ndarray, np.ndarray | None]:
    """`channels` bands, or else a grey or RGB picture to convert; and its alpha, if it has one."""
    values = _colours(image)
    count = values.shape[2]
    # tifffile marks the last of any four bands as alpha, so in a deep TIFF that means little.
    is_deep_tiff = image.format == "TIFF" and image.bits > 8
    if image.colours is None and channels in (1, 3, 4) and not (is_deep_tiff and count == channels):
        return (values[..., :-1], values[..., -1]) if count in (2, 4) else (values, None)
    kept = channels
    if image.colours and (channels == 1 or (count, channels) == (2, 3)):
        kept = image.colours
    if count < kept:
        raise UnreadableImage(
            f"it has {count} band{'s' * (count > 1)}, but decode asks for {channels} channels"
        )
    if count > kept:
        notify(
            f"only the first {kept} of its {count} bands {'is' if kept == 1 else 'are'} read "
            f"(decode(channels={count}) reads them all)"
        )
    return values[..., :kept], None


def decode_mask(
    data: bytes,
    *,
    max_pixels: int,
    listed: Sequence[Key] = (),
    notify: Callable[[str], None] = lambda text: None,
) -> np.ndarray:
    """A mask's stored values [H, W], unscaled: uint8, uint16 or, where those can't, int32.

    `listed` has the values that it should hold. If they are colours, it gives their places there.
    """
    image = stored_mask(data, max_pixels=max_pixels)
    if image.planes > 1:
        raise UnreadableImage(f"a mask of {image.planes} pages; save it as one of class numbers")
    if image.unread:
        notify(image.unread.partition(" (")[0])
    return mask_of(image, listed)


def stored_mask(data: bytes, *, max_pixels: int) -> StoredImage:
    image = _read(data, max_pixels, None, "stored")
    levels.require_finite(image.values)
    return image


def describe_image(data: bytes, *, max_pixels: int) -> ImageInfo:
    """Decode all of an image, and say what it is."""
    image = _read(data, max_pixels, None, "shown")
    height, width, channels = _colours(image).shape
    own = image.bits, image.orientation, image.is_picture
    return ImageInfo(image.format, height, width, channels, *own)


def _read(
    data: bytes,
    max_pixels: int,
    channels: int | None,
    reading: Reading,
    ct_window: Window | None = None,
) -> StoredImage:
    if not data:
        raise UnreadableImage("the file is empty")
    _ignore_reader_warnings()
    name = "DICOM" if is_dicom(data) else "TIFF" if is_tiff(data) else identify(data)
    with _explained(name):
        if name == "DICOM":
            return read_dicom(data, max_pixels, reading, ct_window)
        if name == "TIFF":
            return read_tiff(data, max_pixels, channels)
        return read_with_pillow(data, name, max_pixels)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (UnreadableImage, ImportError):
        raise
    except Exception as error:  # on bad bytes, the libraries raise exceptions of many types
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        if "truncated" in detail.lower():
            raise UnreadableImage(f"truncated {name}") from error
        raise UnreadableImage(f"corrupt or unsupported {name}: {detail}") from error


def _colours(image: StoredImage) -> np.ndarray:
    return image.values if image.palette is None else image.palette[image.values[..., 0]]


def _ignore_reader_warnings() -> None:
    """Hide warnings about damaged metadata, which name no file and don't affect the pixels.

    The filter stays in place, because `catch_warnings` is not thread-safe.
    """
    with _filter_lock:
        if not warnings.filters or warnings.filters[0][3] != _READERS:
            warnings.filterwarnings("ignore", module=_READERS.pattern)
