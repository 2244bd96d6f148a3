"""The first frame of a DICOM file, as a viewer would show it."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from gpupipe.decoding.libraries.stored_image import StoredImage, UnreadableImage, check_size
from gpupipe.errors import import_extra, install_command
from gpupipe.sources.listing import DICOM_SIGNATURE

_PIXEL_KEYS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def is_dicom(data: bytes) -> bool:
    """The first 128 bytes are free for any use, and often hold a TIFF header."""
    return DICOM_SIGNATURE.match(data) is not None


def read_dicom(data: bytes, max_pixels: int, *, windowed: bool) -> StoredImage:
    """With `windowed`, grey values are rescaled and windowed to 0..1; else they are as stored."""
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
    values = _first_frame(pydicom, header)
    bits = int(header.get("BitsStored") or header.BitsAllocated)
    white = 2**bits - 1
    interpretation = header.PhotometricInterpretation
    if windowed and interpretation == "PALETTE COLOR":
        values = pydicom.pixels.apply_color_lut(values, header)
        white = np.iinfo(values.dtype).max
    elif windowed and values.ndim == 2:
        values, white = _window(pydicom, values, header), 1
    return StoredImage(
        format="DICOM",
        values=np.atleast_3d(values),
        white=white,
        bits=bits,
        inverted=interpretation == "MONOCHROME1",
        lossy=header.get("LossyImageCompression") == "01",
    )


def _first_frame(pydicom: Any, header: Any) -> np.ndarray:
    syntax = header.file_meta.TransferSyntaxUID
    if not pydicom.pixels.get_decoder(syntax).is_available:
        raise UnreadableImage(
            f"DICOM compressed as {syntax.name} needs a decoder. In gpupipe's folder, run: "
            + install_command("dicom-codecs")
        )
    return pydicom.pixels.pixel_array(header, index=0)


def _window(pydicom: Any, stored: np.ndarray, header: Any) -> np.ndarray:
    rescale = _functional_group(header, "PixelValueTransformationSequence")
    values = pydicom.pixels.apply_modality_lut(stored, rescale)
    view = _functional_group(header, "FrameVOILUTSequence")
    centre, width = _first(view.get("WindowCenter")), _first(view.get("WindowWidth"))
    if centre is not None and width is not None and width > 0:
        values, function = values.astype(np.float32), view.get("VOILUTFunction")
        if function == "SIGMOID":
            return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
        if function != "LINEAR_EXACT":  # the standard's plain window counts whole values
            centre, width = centre - 0.5, width - 1
        if width <= 0:
            return (values > centre).astype(np.float32)
        return np.clip((values - centre) / width + 0.5, 0, 1)
    if header.get("VOILUTSequence"):
        looked_up = pydicom.pixels.apply_voi(np.rint(values).astype(np.int64), header)
        return np.clip(looked_up / (2 ** header.VOILUTSequence[0].LUTDescriptor[2] - 1), 0, 1)
    values = values.astype(np.float32)
    return (values - values.min()) / (np.ptp(values) or 1)


def _functional_group(header: Any, key: str) -> Any:
    """Where the first frame's settings are: enhanced files keep them apart from the header."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if header.get(groups) and header.get(groups)[0].get(key):
            return header.get(groups)[0].get(key)[0]
    return header


def _first(value: Any) -> float | None:
    return None if value is None or value == "" else float(np.ravel(value)[0])
