"""A DICOM file's one frame: as it is stored, in its own units, or as a viewer would show it."""

from __future__ import annotations

import io
from typing import Any, Literal

import numpy as np

from gpupipe.decoding.libraries.stored_image import (
    NO_VOLUMES,
    StoredImage,
    UnreadableImage,
    Window,
    check_size,
)
from gpupipe.errors import import_extra, install_command
from gpupipe.sources.listing import DICOM_SIGNATURE

Reading = Literal["stored", "measured", "shown"]

WHOLE_CT = Window(1023.5, 4095, "LINEAR_EXACT")  # -1024 to 3071 HU, which 12 bits hold
_PIXEL_KEYS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_PADDINGS = (
    ("PixelPaddingValue", "PixelPaddingRangeLimit"),
    ("FloatPixelPaddingValue", "FloatPixelPaddingRangeLimit"),
    ("DoubleFloatPixelPaddingValue", "DoubleFloatPixelPaddingRangeLimit"),
)


def is_dicom(data: bytes) -> bool:
    """The first 128 bytes are free for any use, and often hold a TIFF header."""
    return DICOM_SIGNATURE.match(data) is not None


def read_dicom(
    data: bytes, max_pixels: int, reading: Reading, ct_window: Window | None = None
) -> StoredImage:
    """Grey values that are `"shown"` run from 0 to 1. `ct_window` replaces a CT slice's own."""
    pydicom = import_extra("pydicom", "dicom", "Reading DICOM")
    header = pydicom.dcmread(
        io.BytesIO(data if data[128:132] == b"DICM" else data.removeprefix(b"DICM")), force=True
    )
    if "TransferSyntaxUID" not in header.file_meta:  # old files lack the whole file header
        is_implicit = header.original_encoding[0]
        header.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2" + ("" if is_implicit else ".1")
    if not any(key in header for key in _PIXEL_KEYS):
        raise UnreadableImage("DICOM without pixel data")
    check_size(
        int(header.Rows), int(header.Columns), max_pixels, int(header.get("SamplesPerPixel") or 1)
    )
    if (frames := int(header.get("NumberOfFrames") or 1)) > 1:
        size = f"{header.Columns} x {header.Rows}"
        raise UnreadableImage(f"a DICOM of {frames} frames of {size}{NO_VOLUMES}")
    values = _pixels(pydicom, header)
    bits = int(header.get("BitsStored") or header.BitsAllocated)
    white, padding = 2**bits - 1, _padding(values, header)
    interpretation = header.PhotometricInterpretation
    rescale = _settings(header, "PixelValueTransformationSequence")
    view = _settings(header, "FrameVOILUTSequence")
    window = _window_of(view)
    is_ct = header.get("Modality") == "CT" and "RescaleIntercept" in rescale and values.ndim == 2
    if is_ct and (ct_window or window or not view.get("VOILUTSequence")):
        window = ct_window or window or WHOLE_CT
    if reading == "shown" and interpretation == "PALETTE COLOR":
        values = pydicom.pixels.apply_color_lut(values, header)
        white = np.iinfo(values.dtype).max
    elif reading != "stored" and values.ndim == 2:
        values = pydicom.pixels.apply_modality_lut(values, rescale)
        if reading == "shown":
            values, white = _shown(values, window, view, padding), 1
    return StoredImage(
        format="DICOM",
        values=np.atleast_3d(values),
        white=white,
        bits=bits,
        inverted=interpretation == "MONOCHROME1",
        lossy=header.get("LossyImageCompression") == "01",
        missing=None if padding is None else padding[..., None],
        ct_window=window if is_ct else None,
    )


def _pixels(pydicom: Any, header: Any) -> np.ndarray:
    syntax = header.file_meta.TransferSyntaxUID
    decoder = pydicom.pixels.get_decoder(syntax)
    try:
        return pydicom.pixels.pixel_array(header, index=0)
    except RuntimeError as error:
        # Pillow takes some kinds of JPEG, and says so of the others only once it is asked.
        is_declined = "does not support" in str(error) or "not supported" in str(error)
        if decoder.is_available and not (is_declined and decoder.missing_dependencies):
            raise
        raise UnreadableImage(
            f"DICOM compressed as {syntax.name} needs a decoder. In gpupipe's folder, run: "
            + install_command("dicom-codecs")
        ) from error


def _padding(stored: np.ndarray, header: Any) -> np.ndarray | None:
    """Where the file says that nothing was measured, as outside a scanner's circle."""
    for value, limit in _PADDINGS if stored.ndim == 2 else ():
        if ends := [header[key].value for key in (value, limit) if header.get(key) is not None]:
            if stored.dtype.kind == "i":  # the tag is often written without its sign
                ends = [end - 65536 * (end > 32767) for end in ends]
            return np.isnan(stored) | ((stored >= min(ends)) & (stored <= max(ends)))
    return None


def _window_of(view: Any) -> Window | None:
    centre, width = _first(view.get("WindowCenter")), _first(view.get("WindowWidth"))
    if centre is None or width is None or width <= 0:
        return None
    return Window(centre, width, str(view.get("VOILUTFunction") or "LINEAR"))


def _shown(
    values: np.ndarray, window: Window | None, view: Any, padding: np.ndarray | None
) -> np.ndarray:
    if window is None and view.get("VOILUTSequence"):
        _, first, bits = view.VOILUTSequence[0].LUTDescriptor
        table = view.VOILUTSequence[0].LUTData
        if isinstance(table, bytes):
            order = ">" if view.original_encoding[1] is False else "<"
            table = np.frombuffer(table, f"{order}u2")
        places = np.clip(np.rint(values) - first, 0, np.size(table) - 1).astype(np.int64)
        return np.clip(np.ravel(table)[places] / (2**bits - 1), 0, 1)
    values = values.astype(np.float32)
    if window is None:
        measured = values if padding is None or padding.all() else values[~padding]
        return np.clip((values - measured.min()) / (np.ptp(measured) or 1), 0, 1)
    centre, width, function = window
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    if function != "LINEAR_EXACT":  # the standard's plain window counts whole values
        centre, width = centre - 0.5, width - 1
    if width <= 0:
        return (values > centre).astype(np.float32)
    return np.clip((values - centre) / width + 0.5, 0, 1)


def _settings(header: Any, key: str) -> Any:
    """Where the frame's settings are: enhanced files keep them apart from the header."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if header.get(groups) and header.get(groups)[0].get(key):
            return header.get(groups)[0].get(key)[0] or header
    return header


def _first(value: Any) -> float | None:
    return None if value is None or value == "" else float(np.ravel(value)[0])
