"""Masks, boxes and keypoints stay on their pixels through `fit` and EXIF orientation."""

import json

import numpy as np
import pytest
from PIL import Image

import gpupipe as gp
from tests.pictures import encode, exif, joined, stored_as, write

SHAPE = np.zeros((160, 240), np.uint8)
SHAPE[48:112, 96:144] = 255
SHAPE[48:64, 144:176] = 255


def bounds(shape):
    rows, columns = np.nonzero(shape)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def turned_files(folder, annotated):
    """The shape in all eight orientations, and as the annotator saw each."""
    seen = {}
    for turn in range(1, 9):
        stored = stored_as(SHAPE, turn)
        write(folder, {f"images/{turn}.jpg": encode(stored, exif=exif(turn), quality=98)})
        seen[turn] = np.array(stored) if annotated == "stored" else SHAPE
    return seen


CASES = [
    ("pad", "stored"),
    (gp.RandomResizedCrop(scale=(0.7, 1)), "stored"),
    ("crop", "upright"),
]


@pytest.mark.parametrize(("fit", "annotated"), CASES)
def test_masks_follow(tmp_path, fit, annotated):
    for turn, shape in turned_files(tmp_path, annotated).items():
        mask = Image.fromarray(shape)
        if turn % 2:  # a palette whose colours are not its indices
            mask.putpalette(bytes(range(255, -1, -1)) * 3)
        write(tmp_path, {f"masks/{turn}.png": encode(mask, "PNG")})
    pipeline = gp.from_folder(tmp_path / "images", masks=tmp_path / "masks")
    pipeline = pipeline.decode(
        (40, 48), 1, fit=fit, annotated=annotated, mask_values={0: 0, 255: 1}
    )
    batch = joined(pipeline.batch(8).augment(mask_fill=9).build().host_dataset())
    assert batch["mask"].dtype == np.uint8 and batch["mask"].shape == (8, 40, 48)
    assert set(np.unique(batch["mask"])) == ({0, 1, 9} if fit == "pad" else {0, 1})
    pixels = batch["image"][..., 0]
    assert pixels[batch["mask"] == 1].min() > 50 and pixels[batch["mask"] != 1].max() < 190
    assert (batch["mask"] == 1).sum(axis=(1, 2)).min() > 100


@pytest.mark.parametrize(("fit", "annotated"), CASES)
def test_boxes_and_keypoints_follow_in_each_view(tmp_path, fit, annotated):
    images, annotations = [], []
    for turn, shape in turned_files(tmp_path, annotated).items():
        x0, y0, x1, y1 = map(int, bounds(shape))
        y, x = np.mean(np.nonzero(shape), axis=1) + 0.5
        images.append({"id": turn, "file_name": f"{turn}.jpg"})
        box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "keypoints": [x, y, 2]}
        annotations.append({"id": turn, "image_id": turn, "category_id": 1, **box})
    categories = [{"id": 1, "name": "shape", "keypoints": ["centre"]}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (tmp_path / "coco.json").write_text(json.dumps(document))
    pipeline = gp.from_coco(tmp_path / "coco.json", tmp_path / "images")
    pipeline = pipeline.decode((40, 48), 1, fit=fit, annotated=annotated).batch(8)
    batch = joined(pipeline.augment(views=2).options(engine="graph").build())
    assert batch["index"].tolist() == [*range(8)] * 2
    for image, box, point in zip(
        batch["image"][..., 0], batch["boxes"], batch["keypoints"], strict=True
    ):
        np.testing.assert_allclose(box[0], bounds(image > 0.5), atol=0.8)
        centre = [(image * (axis + 0.5)).sum() / image.sum() for axis in np.indices(image.shape)]
        np.testing.assert_allclose(point[0, 0], [centre[1], centre[0], 1], atol=0.25)
    own_crops = not np.allclose(*np.split(batch["boxes"], 2))
    assert own_crops == isinstance(fit, gp.RandomResizedCrop)


def test_bad_masks_are_named(tmp_path):
    masks = {
        "fine": encode(SHAPE, "PNG"),
        "small": encode(SHAPE[:50], "PNG"),
        "stray": encode(SHAPE // 2, "PNG"),
        "broken": b"junk",
    }
    write(tmp_path, {f"masks/{name}.png": data for name, data in masks.items()})
    write(tmp_path, {f"images/{name}.jpg": encode(SHAPE) for name in masks})
    pipeline = gp.from_folder(tmp_path / "images", masks=tmp_path / "masks")
    loader = pipeline.decode(8, mask_values={0: 0, 255: 1}, on_error="skip").batch(4).build()
    assert len(joined(loader.host_dataset())["index"]) == 1
    broken, small, stray = (each.reason for each in loader.skipped)
    assert "masks/broken.png" in broken
    assert small == "its mask is 240 x 50, but the image is 240 x 160"
    assert "holds 127" in stray


def test_real_records_and_shards_give_their_known_answers(real_data):
    raccoons = gp.from_tfrecord(real_data / "records/raccoon/test.record")
    batch = joined(raccoons.shuffle().decode(100).batch(16).build().host_dataset())
    rows = (real_data / "records/raccoon/test_labels.csv").read_text().split()[1:]
    assert len(batch["index"]) == 40 and (batch["box_labels"] >= 0).sum() == len(rows)
    for name, width, height, _, *box in (row.split(",") for row in rows):
        ours = batch["boxes"][batch["image/filename"] == name.encode()][0]
        expected = np.float32(box) * 100 / np.float32([width, height] * 2)
        assert np.abs(ours - expected).max(axis=1).min() < 1.5, name
    digits = gp.from_tar(real_data / "tar/sample.tgz").shuffle().decode(28, channels=1)
    batch = joined(digits.batch(32).build().host_dataset())
    assert sorted(batch["index"]) == [*range(90)] != batch["index"].tolist()


def test_padding_rows_hold_no_objects_and_only_the_ignored_mask_value():
    sample = {
        "images": np.zeros((1, 4, 4, 3), np.uint8),
        "mask": np.ones((1, 4, 4), np.uint8),
        "boxes": np.float32([[[0, 0, 2, 2]]]),
        "box_labels": np.int64([[0]]),
    }
    pipeline = gp.from_arrays(**sample).batch(2, "pad").augment(mask_fill=255)
    [batch] = pipeline.build().host_dataset().as_numpy_iterator()
    assert batch["box_labels"].tolist() == [[0], [-1]]
    assert batch["mask"].reshape(2, -1).tolist() == [[1] * 16, [255] * 16]
