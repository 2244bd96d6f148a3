"""Run in a new install: TensorFlow starts, and each extra's compiled code works beside it."""

from __future__ import annotations

import tempfile
from pathlib import Path

import google_crc32c
import numpy as np
import pycocotools.mask
import pydicom
import pynvml  # noqa: F401
import tensorflow as tf
import tifffile

import gpupipe as gp


def first_image(path: Path, channels: int) -> np.ndarray:
    pipeline = gp.from_files([path]).decode(8, channels=channels).batch(1)
    return next(iter(pipeline.augment(gp.FlipLeftRight()).build()))["image"].numpy()[0]


def main() -> None:
    assert google_crc32c.implementation == "c", "google-crc32c has fallen back on Python"
    mask = np.asfortranarray(np.eye(4, dtype=np.uint8))
    assert pycocotools.mask.area(pycocotools.mask.encode(mask)) == 4

    samples = Path(pydicom.__file__).parent / "data" / "test_files"
    plain, jpeg_ls = samples / "MR_small.dcm", samples / "MR_small_jpeg_ls_lossless.dcm"
    np.testing.assert_array_equal(first_image(jpeg_ls, 1), first_image(plain, 1))
    with tempfile.TemporaryDirectory() as folder:
        bands, path = np.full((8, 8, 5), 255, np.uint8), Path(folder, "bands.tif")
        tifffile.imwrite(
            path, bands, photometric="minisblack", planarconfig="contig", compression="lzw"
        )
        np.testing.assert_allclose(first_image(path, 5), np.ones((8, 8, 5)), atol=1e-6)
    print(
        f"TensorFlow {tf.__version__} with NumPy {np.__version__} read JPEG-LS DICOM and LZW TIFF"
    )


if __name__ == "__main__":
    main()
