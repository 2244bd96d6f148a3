"""Patches that are placed by their labels. A scan's pixels say where they are."""

import json

import numpy as np
import pytest

import gpupipe as gp
from tests.pictures import encode, joined, write

SIDE, PATCH = 96, 16
ROWS, COLUMNS = np.indices((SIDE, SIDE), np.uint8)
TISSUE = COLUMNS < 64
SCAN = np.dstack([ROWS + 100, COLUMNS + 100, ROWS * 0 + 100]) * TISSUE[..., None]
LESIONS = np.zeros((SIDE, SIDE), np.uint8)
LESIONS[20:24, 30:36] = LESIONS[70:73, 12:15] = 1


def patches(source, echo=1, augment=None, **patch):
    made = source.decode(PATCH, fit=gp.Patch(**patch)).echo(echo).batch(50)
    return joined(made.augment(**augment or {}).options(engine="graph").build())


def scans(count, mask=LESIONS):
    return gp.from_arrays(np.stack([SCAN] * count), mask=np.stack([mask] * count))


@pytest.mark.parametrize("count, echo", [(1000, 1), (100, 10)])
def test_an_exact_share_is_centred_and_the_rest_is_clear_tissue(count, echo):
    void = np.where(ROWS > 85, 255, LESIONS).astype(np.uint8)
    got = patches(scans(count, void), echo, {"mask_fill": 255}, positive=0.3, min_foreground=0.9)
    centred, shown = got["mask"][:, PATCH // 2, PATCH // 2] == 1, (got["mask"] == 1).any((1, 2))
    assert abs(centred.mean() - 0.3) < 0.005 and (centred == shown).all()
    assert echo == 1 or set(np.bincount(got["index"], centred)) == {3}
    assert (got["image"][~centred, ..., 2] > 0).mean((1, 2)).min() >= 0.9
    centres = np.round(got["image"][centred, PATCH // 2, PATCH // 2, :2] * 255) - 100
    assert np.unique(centres, axis=0).tolist() == np.argwhere(LESIONS).tolist()


def test_boxes_serve_where_there_is_no_mask(tmp_path):
    document = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in (0, 1)],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [30, 20, 6, 4]}],
        "categories": [{"id": 1, "name": "lesion"}],
    }
    write(tmp_path, {f"{n}.png": encode(SCAN, "PNG") for n in (0, 1)})
    (tmp_path / "a.json").write_text(json.dumps(document))
    got = patches(gp.from_coco(tmp_path / "a.json", tmp_path), 20, positive=0.25)
    assert got["boxes"][got["box_labels"] == 0].tolist() == [[5, 6, 11, 10]] * 5
    with pytest.raises(ValueError, match="no masks or boxes"):
        patches(gp.from_folder(tmp_path), positive=0.5)


def test_an_ignore_label_is_no_foreground_and_an_empty_mask_gives_tissue():
    void = np.where(TISSUE, LESIONS, 255).astype(np.uint8)
    noisy = SCAN + np.random.default_rng(0).integers(0, 6, SCAN.shape, np.uint8)
    source = gp.from_arrays(np.stack([noisy] * 2), mask=np.stack([void, void * ~TISSUE]))
    got = patches(source, 40, {"mask_fill": 255}, min_foreground=0.02)
    assert (got["mask"][got["index"] == 0] == 1).any((1, 2)).all()
    assert (got["image"][got["index"] == 1, ..., 2] > 0.2).mean((1, 2)).min() >= 0.5


@pytest.mark.parametrize(
    "mask, patch",
    [
        (np.eye(2, dtype=np.uint8)[LESIONS], {}),
        (np.where(ROWS > 85, 255, LESIONS).astype(np.uint8), {}),
        (LESIONS * 255, {}),
        (LESIONS + 1, {"background": 1}),
    ],
    ids=["one-hot", "ignore label", "white", "from 1"],
)
def test_masks_as_people_draw_them(mask, patch):
    got = patches(scans(5, mask), 10, positive=1.0, **patch)
    rows, columns = np.int32(np.round(got["image"][:, 8, 8, :2] * 255) - 100).T
    assert LESIONS[rows, columns].all()


@pytest.mark.parametrize("in_files", [False, True])
def test_an_ignore_label_is_no_object_in_a_mask_that_has_nothing_else(in_files, tmp_path):
    void = np.uint8(ROWS > 85) * 255
    masks = [void, void + LESIONS]
    source = gp.from_arrays(np.stack([SCAN] * 2), mask=np.stack(masks))
    if in_files:
        write(tmp_path / "scans", {f"{n}.png": encode(SCAN, "PNG") for n in (0, 1)})
        write(tmp_path / "masks", {f"{n}.png": encode(masks[n], "PNG") for n in (0, 1)})
        source = gp.from_folder(tmp_path / "scans", masks=tmp_path / "masks")
    got = patches(source, 20, positive=1.0)
    assert (got["mask"][got["index"] == 0, 8, 8] == 255).mean() < 0.2
    assert (got["mask"][got["index"] == 1, 8, 8] == 1).all()
