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

from gpupipe.decoding.libraries.dicom import is_dicom, read_dicom
from gpupipe.decoding.libraries.masks import Key, mask_of
from gpupipe.decoding.libraries.pillow_reader import identify, pillow_frame, read_with_pillow
from gpupipe.decoding.libraries.stored_image import StoredImage, UnreadableImage
from gpupipe.decoding.libraries.tiff import is_tiff, read_tiff, tiff_frame

_LUMA = (19595, 38470, 7471)  # ITU-R 601, in 65536ths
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


@dataclass(frozen=True)
class Kind:
    """What `decode` gives a file when it isn't told."""

    channels: int
    is_deep: bool
    pixels: int = 0
    doubt: str = ""  # why its channels must be given


def kind_of(data: bytes, *, max_pixels: int) -> Kind:
    return _kind(_read(data, max_pixels, None, windowed=False))


def _kind(image: StoredImage) -> Kind:
    height, width, count = image.values.shape
    doubt = (
        f"its {image.planes} pages may be bands or slices. Give decode(channels={image.planes}) to "
        "read them as bands, or channels=1 for the first page alone"
    )
    channels = image.planes if image.planes > 1 else count if image.colours else 3
    return Kind(channels, image.bits > 8, height * width, doubt * (image.planes > 1))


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
    data: bytes,
    *,
    channels: int,
    dtype: str,
    max_value: float | None,
    max_pixels: int,
    unasked: Collection[str] = (),
    notify: Callable[[str], None] = lambda text: None,
) -> tuple[np.ndarray, int]:
    """Pixels [H, W, channels] in the stored frame, and the EXIF orientation, 1 to 8.

    `max_value` is the stored value that becomes white, in place of the format's own (and of a
    DICOM's window). Pixels span the whole range of `dtype`. `notify` is told what is left out.
    Nothing may be lost to a `channels` or `dtype` that is among the `unasked`.
    """
    image = _read(data, max_pixels, channels, windowed=max_value is None)
    _require_no_loss(_kind(image), channels, dtype, unasked)
    if image.unread:
        notify(image.unread)
    colour, alpha = _chosen_bands(image, channels, notify)
    if "channels" in unasked and channels == 4 > colour.shape[2] and alpha is None:
        raise UnreadableImage("it is a picture, where the other files have 4 bands")
    _require_finite(colour)
    if alpha is not None and channels < 4:
        colour = _with_ink_shown(colour, alpha, image.white)
    top = np.iinfo(dtype).max
    pixels = _scale(colour, _white(image, colour, max_value), dtype)
    if image.inverted:
        pixels = top - pixels
    if channels == 1 and pixels.shape[2] == 3:
        weighted = sum(pixels[..., [i]].astype(np.uint32) * np.uint32(_LUMA[i]) for i in range(3))
        pixels = np.right_shift(weighted + 0x8000, 16).astype(dtype)
    elif channels > 1 and pixels.shape[2] == 1:
        pixels = np.repeat(pixels, 3, axis=2)
    if pixels.shape[2] < channels:
        opaque = np.full(pixels.shape[:2], top, dtype)
        pixels = np.dstack([pixels, opaque if alpha is None else _scale(alpha, image.white, dtype)])
    return np.ascontiguousarray(pixels), image.orientation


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
    image = _read(data, max_pixels, None, windowed=False)
    _require_finite(image.values)
    return image


def describe_image(data: bytes, *, max_pixels: int) -> ImageInfo:
    """Decode all of an image, and say what it is."""
    image = _read(data, max_pixels, None, windowed=True)
    _require_finite(image.values)
    height, width, channels = _colours(image).shape
    return ImageInfo(image.format, height, width, channels, image.bits, image.orientation)


def _read(data: bytes, max_pixels: int, channels: int | None, *, windowed: bool) -> StoredImage:
    if not data:
        raise UnreadableImage("the file is empty")
    _ignore_reader_warnings()
    name = "DICOM" if is_dicom(data) else "TIFF" if is_tiff(data) else identify(data)
    with _explained(name):
        if name == "DICOM":
            return read_dicom(data, max_pixels, windowed=windowed)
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


def _require_finite(values: np.ndarray) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnreadableImage(f"contains {'NaN' if np.isnan(values).any() else 'infinity'}")


def _colours(image: StoredImage) -> np.ndarray:
    return image.values if image.palette is None else image.palette[image.values[..., 0]]


def _white(image: StoredImage, colour: np.ndarray, max_value: float | None) -> float:
    if max_value is not None:
        return min(image.white, max_value) if colour.dtype == np.uint8 else max_value
    if colour.dtype not in (np.uint8, np.uint16):
        low, high = colour.min(), colour.max()
        if low < 0 or high > image.white:
            raise UnreadableImage(
                f"its values run from {low:g} to {high:g}, outside 0 to {image.white:g}; "
                "say which is white with decode(max_value=...), and those under 0 become black"
            )
    return image.white


def _scale(values: np.ndarray, white: float, dtype: str) -> np.ndarray:
    top = np.iinfo(dtype).max
    if values.dtype == dtype and white == top:
        return values

    def scaled(numbers: np.ndarray) -> np.ndarray:
        exact = np.clip(numbers.astype(np.float64), 0, white) * top / white
        return (exact + 0.5).astype(dtype)

    if values.dtype in (np.uint8, np.uint16):  # a lookup table avoids a float copy of the image
        return scaled(np.arange(np.iinfo(values.dtype).max + 1))[values]
    return scaled(values)


def _ignore_reader_warnings() -> None:
    """Hide warnings about damaged metadata, which name no file and don't affect the pixels.

    The filter stays in place, because `catch_warnings` is not thread-safe.
    """
    with _filter_lock:
        if not warnings.filters or warnings.filters[0][3] != _READERS:
            warnings.filterwarnings("ignore", module=_READERS.pattern)
