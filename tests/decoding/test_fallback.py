import io
import json
import struct
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from gpupipe.decoding.libraries.fallback import (
    Conversion,
    ImageInfo,
    UnreadableImage,
    decode_image,
    decode_mask,
    describe_image,
)
from tests.damage import damaged, edits

LIMIT = 10**7
RGB = np.random.default_rng(0).integers(0, 256, (37, 45, 3), np.uint8)
DEEP = np.random.default_rng(1).integers(0, 65536, (5, 7, 4), np.uint16)


def decode(data, channels=3, dtype="uint8", max_value=None, max_pixels=LIMIT):
    return decode_image(data, Conversion(channels, dtype, max_pixels, max_value))[0]


def saved(pixels, format, **options):
    file = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file, format, **options)
    return file.getvalue()


def png(width, height, depth, colour, rows):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def tiff16(pixels, order, deflate, photometric=2):
    height, width, channels = pixels.shape
    body = pixels.astype(order + "u2").tobytes()
    body = zlib.compress(body) if deflate else body
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: photometric}
    tags |= {273: 8, 277: channels, 278: height, 279: len(body)}
    entries = b"".join(struct.pack(order + "HHII", tag, 4, 1, n) for tag, n in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(body))
    return head + body + struct.pack(order + "H", len(tags)) + entries + bytes(4)


FILES = {
    **{name: saved(RGB, name) for name in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")},
    "progressive": saved(RGB, "JPEG", progressive=True),
    "restarts": saved(RGB, "JPEG", restart_marker_blocks=1),
}


def test_pngsuite_gives_its_published_values(real_data):
    files = sorted((real_data / "pngsuite" / "png").glob("*.png"))
    assert len(files) > 150
    for file in files:
        if file.name.startswith("x"):
            with pytest.raises(UnreadableImage):
                decode(file.read_bytes())
            continue
        published = json.loads((real_data / "pngsuite" / "json" / f"{file.stem}.json").read_text())
        pixels = decode(file.read_bytes(), 4, "uint16" if file.stem.endswith("16") else "uint8")
        np.testing.assert_array_equal(pixels.ravel(), published, file.name)


def test_real_files_look_as_in_pillow(real_data):
    files = [*(real_data / "formats").glob("*.*"), *(real_data / "exif").glob("*.jpg")]
    assert len(files) > 20
    for file in files:
        with Image.open(file) as image:
            if image.mode.startswith("I"):
                expected, pixels = np.asarray(image), decode(file.read_bytes(), 1, "uint16")[..., 0]
            else:
                expected, pixels = np.asarray(image.convert("RGBA")), decode(file.read_bytes(), 4)
        np.testing.assert_array_equal(pixels, expected, file.name)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_is_reported_and_not_applied(format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    pixels, found = decode_image(saved(RGB, format, exif=exif), Conversion(3, "uint8", LIMIT))
    assert found == (orientation if 1 <= orientation <= 8 else 1)
    np.testing.assert_array_equal(pixels, Image.open(io.BytesIO(FILES[format])))


def test_channels():
    rgba = np.dstack([RGB, RGB[::-1, :, 0]])
    data = saved(rgba, "PNG")
    np.testing.assert_array_equal(decode(data, 4), rgba)
    np.testing.assert_array_equal(decode(data, 3), RGB)
    np.testing.assert_array_equal(decode(data, 1)[..., 0], ImageOps.grayscale(Image.fromarray(RGB)))
    grey = decode(saved(RGB[..., 0], "BMP"), 4, "uint16")
    np.testing.assert_array_equal(grey[..., :3], RGB[..., [0, 0, 0]].astype(int) * 257)
    assert (grey[..., 3] == 65535).all()


@pytest.mark.parametrize("channels", [3, 4])
def test_deep_colour_png_keeps_its_bits(channels):
    data = tf.io.encode_png(DEEP[..., :channels]).numpy()
    np.testing.assert_array_equal(decode(data, channels, "uint16"), DEEP[..., :channels])
    np.testing.assert_array_equal(decode(data, channels), np.rint(DEEP[..., :channels] / 257))


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
def test_deep_colour_tiff_keeps_its_bits(order, deflate):
    data = tiff16(DEEP[..., :3], order, deflate)
    np.testing.assert_array_equal(decode(data, 3, "uint16"), DEEP[..., :3])


def test_deep_tiff_where_zero_is_white():
    data = tiff16(DEEP[..., :1], "<", False, photometric=0)
    np.testing.assert_array_equal(decode(data, 1, "uint16"), 65535 - DEEP[..., :1])


def test_max_value():
    scan = saved(np.array([[0, 1000, 4095, 5000]], np.uint16), "PNG")
    assert decode(scan, 1, max_value=4095).ravel().tolist() == [0, 62, 255, 255]
    assert decode(scan, 1, "uint16", 4095).ravel().tolist() == [0, 16004, 65535, 65535]
    np.testing.assert_array_equal(decode(FILES["PNG"], max_value=4095), RGB)
    np.testing.assert_array_equal(decode(FILES["PNG"], max_value=85), np.minimum(RGB, 85) * 3)


@pytest.mark.parametrize(
    "data", [b"P5 3 1 1000\n" + struct.pack(">3H", 0, 200, 1000), b"P2 3 1 1000\n0 200 #x\n1000"]
)
def test_netpbm_has_its_own_white(data):
    assert decode(data, 1).ravel().tolist() == [0, 51, 255]
    assert decode_mask(data, max_pixels=LIMIT).tolist() == [[0, 200, 1000]]


def test_float_tiff():
    def tiff(*values):
        return saved(np.array([values], np.float32), "TIFF")

    assert decode(tiff(0, 0.2, 1), 1).ravel().tolist() == [0, 51, 255]
    assert decode(tiff(-1, 2, 11), 1, max_value=10).ravel().tolist() == [0, 51, 255]
    for values, reason in [(2, "max_value"), (-1, "max_value"), (np.nan, "contains NaN")]:
        with pytest.raises(UnreadableImage, match=reason):
            decode(tiff(0, values))


def test_masks_keep_their_stored_values():
    classes = RGB[..., 0] % 4
    palette = Image.fromarray(classes)
    palette.putpalette([9, 9, 9, 255, 0, 0, 0, 255, 0, 0, 0, 255])
    for data, expected in [
        (saved(palette, "PNG"), classes),
        (saved(classes > 1, "PNG"), classes > 1),
        (saved(DEEP[..., 0], "PNG"), DEEP[..., 0]),
        (saved(np.dstack([classes] * 3), "BMP"), classes),
        (saved(classes.astype(np.float32), "TIFF"), classes),
        (png(4, 1, 2, 0, [bytes([0b00011011])]), [[0, 1, 2, 3]]),
    ]:
        mask = decode_mask(data, max_pixels=LIMIT)
        assert mask.dtype.kind in "ui"
        np.testing.assert_array_equal(mask, expected)
    with pytest.raises(UnreadableImage, match=r"in colour.*mask_values"):
        decode_mask(FILES["PNG"], max_pixels=LIMIT)


def test_describe():
    assert describe_image(FILES["GIF"], max_pixels=LIMIT) == ImageInfo("GIF", 37, 45, 3, 8)
    deep = saved(DEEP[..., 0], "TIFF")
    assert describe_image(deep, max_pixels=LIMIT) == ImageInfo("TIFF", 5, 7, 1, 16)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "the file is empty"),
        (b"<html>Not found</html>", "not an image"),
        (FILES["JPEG"][:-2], "truncated JPEG"),
        (png(2, 3, 8, 0, [b"ab"] * 2), "too little image data"),
        (png(10**6, 10**6, 8, 0, []), "1,000,000,000,000 pixels is over the limit"),
    ],
    ids=range(5),
)
def test_reasons(data, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(data)


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_truncated_files_are_refused(name, lenient, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = FILES[name]
    assert decode(data).shape == RGB.shape
    for length in range(1, len(data) - 20, 53):
        with pytest.raises(UnreadableImage):
            decode(data[:length])


@pytest.mark.parametrize("name", ["JPEG", "progressive", "restarts"])
@pytest.mark.parametrize("marker", [0x01, 0xC4, 0xD7, 0xD8, 0xD9, 0xDA, 0xE3, 0xFE])
def test_stray_markers_are_refused(name, marker):
    data = FILES[name]
    for at in (data.index(b"\xff\xda") + 24, len(data) - 90):
        with pytest.raises(UnreadableImage):
            decode(data[:at] + bytes([0xFF, marker]) + data[at:])


@pytest.mark.parametrize("name", ["JPEG", "progressive", "restarts"])
def test_bytes_after_a_complete_jpeg_are_fine(name):
    data = FILES[name]
    expected = Image.open(io.BytesIO(data))
    np.testing.assert_array_equal(decode(data + b"\xff\xd8 a phone's video"), expected)
    np.testing.assert_array_equal(decode(data[:-2] + b"\xff\xfe\x00\x04hi\xff\xd9"), expected)


@pytest.mark.parametrize("name", FILES)
def test_pixel_limit(name):
    assert decode(FILES[name], max_pixels=37 * 45).shape == RGB.shape
    with pytest.raises(UnreadableImage, match=r"1,665 pixels is over the limit of 1,664; raise"):
        decode(FILES[name], max_pixels=37 * 45 - 1)


@pytest.mark.parametrize("name", ["JPEG", "PNG", "BMP", "TIFF", "PPM"])
def test_pillows_own_limit_does_not_apply(name, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 300)
    assert decode(FILES[name]).shape == RGB.shape
    assert Image.MAX_IMAGE_PIXELS == 300


def test_warnings_about_metadata_are_silenced_and_the_users_own_are_not():
    data = saved(RGB, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0abc")
    with pytest.warns(UserWarning):
        Image.open(io.BytesIO(data)).getexif()
    with warnings.catch_warnings(record=True) as seen, ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        for _ in pool.map(decode, [data] * 40):
            warnings.warn("the user's own", stacklevel=1)
    assert [str(warning.message) for warning in seen] == ["the user's own"] * 40


def test_dicom_is_windowed_as_by_pydicom(real_data):
    pydicom = pytest.importorskip("pydicom")
    header = pydicom.dcmread(real_data / "dicom" / "MR_small.dcm")
    expected = pydicom.pixels.apply_windowing(header.pixel_array, header) + 32768
    for name in ("MR_small", "MR_small_RLE", "MR_small_bigendian"):
        pixels = decode((real_data / "dicom" / f"{name}.dcm").read_bytes(), 1, "uint16")
        np.testing.assert_allclose(pixels[..., 0], expected, atol=0.51)
    with pytest.raises(UnreadableImage, match="DICOM without pixel data"):
        decode((real_data / "dicom" / "rtplan.dcm").read_bytes())


def dicom(frames, interpretation="MONOCHROME2", **tags):
    pydicom = pytest.importorskip("pydicom")
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    header.set_pixel_data(np.array(frames, np.uint16), interpretation, 12)
    header.update(tags)
    header.preamble = b"II*\0".ljust(128, b"\0")
    file = io.BytesIO()
    header.save_as(file, enforce_file_format=True)
    return file.getvalue()


def test_dicom_rules():
    frames = [[[100, 120, 200, 600]]]
    window = {"WindowCenter": [-749.5, 0], "WindowWidth": [101, 9]}
    rescale = {"RescaleSlope": 2, "RescaleIntercept": -1000}
    for data, max_value, expected in [
        (dicom(frames), None, [0, 10, 51, 255]),
        (dicom(frames, **window, **rescale), None, [0, 102, 255, 255]),
        (dicom(frames, "MONOCHROME1", **window, **rescale), None, [255, 153, 0, 0]),
        (dicom(frames, **window, **rescale), 510, [50, 60, 100, 255]),
    ]:
        assert decode(data, 1, max_value=max_value).ravel().tolist() == expected
    assert describe_image(dicom(frames), max_pixels=4) == ImageInfo("DICOM", 1, 4, 1, 12)
    with pytest.raises(UnreadableImage, match="over the limit"):
        decode(dicom(frames), max_pixels=3)


def test_dicom_without_pydicom_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(ImportError, match=r"dicom\]"):
        decode(bytes(128) + b"DICM")


@pytest.mark.parametrize("name", FILES)
@given(changes=edits, channels=st.sampled_from([1, 3, 4]))
def test_damage_gives_pixels_or_a_reason(name, changes, channels):
    try:
        pixels = decode(damaged(FILES[name], changes), channels, max_pixels=10**5)
    except UnreadableImage as error:
        assert str(error)
    else:
        assert (pixels.ndim, pixels.shape[2], pixels.dtype) == (3, channels, np.uint8)
