import io
import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from gpupipe.decoding.libraries.fallback import (
    Conversion,
    UnreadableImage,
    decode_image,
    decode_mask,
)

VALUES = np.random.default_rng(0).integers(0, 101, (21, 35, 64))


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def read(data, channels, max_value=None, dtype="uint8"):
    notes = []
    wanted = Conversion(channels, dtype, 10**6, max_value)
    pixels, _ = decode_image(data, wanted, notes.append)
    return pixels, notes


def kinds():
    """Each file holds `VALUES`, as (name, bands, bytes)."""
    for dtype, order, bands, planar, compression in itertools.product(
        ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"],
        "<>",
        [1, 2, 3, "rgb", "rgbx", "rgba", 5, 64],
        ["contig", "separate"],
        [None, "zlib", "lzw"],
    ):
        count = bands if isinstance(bands, int) else len(bands)
        values = VALUES[..., :count].astype(dtype)
        options = {"photometric": "minisblack" if bands == count else "rgb", "byteorder": order}
        if count > 1:
            values = np.moveaxis(values, 2, 0) if planar == "separate" else values
            options["planarconfig"] = planar
        if bands == "rgbx":
            options["extrasamples"] = ["unspecified"]
        options |= {"tile": (16, 16)} if order == ">" else {"predictor": compression == "lzw"}
        name = f"{order}{dtype}-{bands}-{planar}-{compression}"
        yield name, count, tiff(values.squeeze(), compression=compression, **options)


def test_every_kind_gives_its_true_values():
    for name, bands, data in kinds():
        pixels, notes = read(data, bands, max_value=255)
        np.testing.assert_array_equal(pixels, VALUES[..., :bands], name)
        assert not notes, name


WITHOUT_THE_EXTRA = """
import pickle, sys
sys.modules["imagecodecs"] = None
sys.modules["tensorflow"] = sys.modules["sys"]  # only imported, and slow
from gpupipe.decoding.libraries.fallback import Conversion, decode_image
results = {}
for name, bands, data in pickle.load(sys.stdin.buffer):
    try:
        options = dict(channels=bands, dtype="uint8", max_value=255, max_pixels=10**6)
        results[name] = decode_image(data, Conversion(**options))[0]
    except ImportError as error:
        results[name] = str(error)
pickle.dump(results, sys.stdout.buffer)
"""


def test_without_the_extra_values_are_true_or_the_extra_is_named():
    files = [each for each in kinds() if each[1] < 64]
    for codec, dtype in [("zstd", "u2"), ("lzma", "u2"), ("packbits", "u1"), ("zlib", "f4")]:
        options = {"compression": codec, "predictor": codec != "packbits"}
        files.append((f"{dtype}-{codec}", 1, tiff(VALUES[..., 0].astype(dtype), **options)))
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA]
    done = subprocess.run(command, input=pickle.dumps(files), stdout=subprocess.PIPE, check=True)
    results = pickle.loads(done.stdout)
    for name, bands, _ in files:
        if isinstance(results[name], str):
            assert name.endswith("lzw") and "tiff]" in results[name], name
        else:
            np.testing.assert_array_equal(results[name], VALUES[..., :bands], name)
    for kind in (
        "<u1-1",
        ">i1-1",
        "<u4-1",
        ">u2-1",
        "<i2-1",
        "<f4-1",
        "<u1-rgb",
        ">u2-rgb",
        "<u2-rgba",
    ):
        assert not isinstance(results[f"{kind}-contig-lzw"], str)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr"])
def test_pictures_look_as_in_pillow(mode):
    picture = Image.fromarray(VALUES[..., :4].astype("u1") * 2).convert("RGB").convert(mode)
    extra = {"1": ["group4"], "L": ["jpeg"], "RGB": ["jpeg"], "YCbCr": ["jpeg"]}.get(mode, [])
    for compression in ["tiff_lzw", "packbits", "tiff_adobe_deflate", *extra]:
        file = io.BytesIO()
        picture.save(file, "TIFF", compression=compression)
        pixels, notes = read(file.getvalue(), 4)
        np.testing.assert_array_equal(pixels, Image.open(file).convert("RGBA"), compression)
        assert not notes


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_pages_are_bands_when_that_many_are_asked_for(compression):
    values = VALUES[..., :5].astype("u1")
    data = tiff(np.moveaxis(values, 2, 0), photometric="minisblack", compression=compression)
    pixels, notes = read(data, 5)
    np.testing.assert_array_equal(pixels, values)
    assert not notes
    pixels, [note] = read(data, 3)
    np.testing.assert_array_equal(pixels, values[..., [0, 0, 0]])
    assert "1 of its 5 pages" in note and "channels=5" in note
    with pytest.raises(UnreadableImage, match="5 bands, but decode asks for 6"):
        read(data, 6)


def test_an_array_saved_with_no_options_and_a_pyramid():
    for bands in (2, 4, 5):
        pixels, notes = read(tiff(VALUES[..., :bands].astype("u2")), bands, max_value=255)
        np.testing.assert_array_equal(pixels, VALUES[..., :bands])
        assert not notes
    file, grey = io.BytesIO(), VALUES[..., 0].astype("u1")
    with tifffile.TiffWriter(file) as writer:
        writer.write(grey)
        writer.write(grey[::2, ::2], subfiletype=1)
    assert read(file.getvalue(), 1)[1] == []


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_dropped_bands_are_named(channels):
    values = VALUES[..., :5].astype("u1")
    pixels, [note] = read(tiff(values, photometric="minisblack", planarconfig="contig"), channels)
    np.testing.assert_array_equal(pixels, values[..., :channels])
    assert f"first {channels} of its 5 bands" in note


def test_masks_in_tiff():
    shape = VALUES[..., 0] > 50
    np.testing.assert_array_equal(decode_mask(tiff(shape), max_pixels=10**6), shape)
    planes = tiff(VALUES[..., :2].astype("u1"), photometric="minisblack", planarconfig="contig")
    with pytest.raises(UnreadableImage, match="2 different bands"):
        decode_mask(planes, max_pixels=10**6)
