"""Files and masks as people really save them."""

import io
import warnings

import numpy as np
import pytest
from PIL import Image

import gpupipe as gp
from gpupipe.decoding.libraries.fallback import UnreadableImage, decode_mask
from gpupipe.sources import listing
from gpupipe.sources.files.folder import folder_source
from gpupipe.sources.files.locate import locate
from gpupipe.sources.shards.tar import tar_source
from tests.sources.shard_helpers import tar_bytes

pytestmark = pytest.mark.one_lane
SHAPE = np.zeros((20, 40), np.uint8)
SHAPE[5:15, 11:29] = 255


def mask(pixels, format, listed=()):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return decode_mask(file.getvalue(), max_pixels=800, listed=listed)


@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
def test_a_lossy_mask_is_restored_or_refused(format):
    np.testing.assert_array_equal(mask(SHAPE, format), SHAPE)
    np.testing.assert_array_equal(mask(SHAPE // 2, format, [0, 127]), SHAPE // 2)
    with pytest.raises(UnreadableImage, match=f"{format}.*too close"):
        mask(SHAPE // 255, format, [0, 1])
    for faint in (SHAPE // 2, SHAPE // 30):
        with pytest.raises(UnreadableImage, match=rf"{format}.*more than the values \[0, 255\]"):
            mask(faint, format)


def test_a_mask_whose_shape_is_its_alpha():
    for colour in ([0], [255, 0, 0]):
        layer = np.dstack([np.full((20, 40, len(colour)), colour, "u1"), SHAPE])
        np.testing.assert_array_equal(mask(layer, "PNG"), SHAPE)
    np.testing.assert_array_equal(mask(np.dstack([SHAPE // 85, SHAPE]), "PNG"), SHAPE // 85)
    with pytest.raises(UnreadableImage, match="alpha"):
        mask(np.dstack([np.roll(SHAPE, 5, 1), SHAPE]), "PNG")


@pytest.mark.parametrize("implicit", [False, True])
def test_dicom_without_its_preamble(tmp_path, implicit):
    pydicom = pytest.importorskip("pydicom")
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    header.set_pixel_data(SHAPE, "MONOCHROME2", 8)
    header.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2" + ".1" * (not implicit)
    header.save_as(tmp_path / "IM1", enforce_file_format=True)
    data = (tmp_path / "IM1").read_bytes()
    for start in (128, 132, 144 + int.from_bytes(data[140:144], "little")):
        np.testing.assert_array_equal(decode_mask(data[start:], max_pixels=800), SHAPE)
        (tmp_path / "IM1").write_bytes(data[start:])
        assert listing.list_images(str(tmp_path)) == ["IM1"]


def test_names_in_another_letter_case(tmp_path):
    for name in (
        "Images/a.JPG",
        "Images/b.jpg",
        "Images/B.jpg",
        "masks/A_Mask.png",
        "masks/b_mask.png",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    paths, missing = locate(str(tmp_path), ["images/A.jpg", "IMAGES/a", "images/B.jpg", "no/a.jpg"])
    assert paths[:3] == [f"{tmp_path}/Images/{name}" for name in ("a.JPG", "a.JPG", "B.jpg")]
    assert missing == [3]
    with pytest.raises(gp.DataError, match="letter case"):
        locate(str(tmp_path), ["Images/b.JPG"])
    source = folder_source(tmp_path / "Images", masks=tmp_path / "masks", mask_suffix="_mask")
    assert source.file("mask", 1).endswith("A_Mask.png")
    assert list(source.defects) == [0]  # B.jpg doesn't get b.jpg's mask


def shard(folder, *names):
    (folder / "a.tar").write_bytes(tar_bytes([(name, b"\0") for name in names]))
    return folder / "a.tar"


@pytest.mark.parametrize("name", ["a.1.jpg", "IM0001", "a.npy"])
def test_no_member_of_a_tar_is_dropped_in_silence(tmp_path, name):
    path = shard(tmp_path, "a.jpg", name, "README", "b.jpg")
    for _ in range(2):  # from the scan, and from the stored index
        with pytest.warns(gp.PipelineWarning, match=f"such as {name} are not read"):
            tar_source(path)


def test_why_a_sample_has_no_image(tmp_path):
    with pytest.warns(gp.PipelineWarning):
        defects = tar_source(shard(tmp_path, "a.jpg", "b 2.0.jpg", "A.txt")).defects
    assert "first dot" in defects[1] and "letter case" in defects[2]
    with pytest.raises(ValueError, match="first dot"):
        tar_source(shard(tmp_path, "cat.0.jpg", "cat.1.jpg"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tar_source(shard(tmp_path, "a.left.jpg", "a.right.jpg"), image="left.jpg")
