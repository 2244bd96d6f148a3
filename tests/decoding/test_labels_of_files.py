"""Annotation files through a loader: the frame of their labels, their masks, and the way back."""

import json
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import gpupipe as gp
from gpupipe.host.cache import disk
from gpupipe.pipeline import recipe_of
from gpupipe.tools.check import check
from tests.sources.scratch_files import write

pytestmark = pytest.mark.slow

BOX = [8, 16, 32, 48]  # in an upright image of 80 x 160
OUTLINE = [[8, 16, 32, 16, 32, 48, 8, 48]]
UNDO = {1: None, 3: Image.ROTATE_180, 5: Image.TRANSPOSE, 6: Image.ROTATE_90, 8: Image.ROTATE_270}


def photo(path, turn=1, shrink=1):
    """Gives the shape's box in the stored pixels."""
    upright = Image.new("L", (80 // shrink, 160 // shrink))
    upright.paste(255, [edge // shrink for edge in BOX])
    stored, exif = upright if turn == 1 else upright.transpose(UNDO[turn]), Image.Exif()
    exif[274] = turn
    path.parent.mkdir(exist_ok=True)
    stored.save(path, exif=exif, quality=100)
    assert ImageOps.exif_transpose(Image.open(path)).size == upright.size
    return list(stored.getbbox())


def coco_file(root, samples):
    """Each sample is a file name, the stated width and height, and a box."""
    images, notes = [], []
    for n, (name, (width, height), (x0, y0, x1, y1)) in enumerate(samples):
        images.append({"id": n, "file_name": name, "width": width, "height": height})
        outline = [[x0, y0, x1, y0, x1, y1, x0, y1]]
        notes.append(
            {
                "image_id": n,
                "category_id": 1,
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "segmentation": outline,
            }
        )
    document = {"images": images, "annotations": notes, "categories": [{"id": 1, "name": "x"}]}
    return write(root, "c.json", json.dumps(document))


def built(pipeline, size=(80, 40), batch=8, **options):
    return pipeline.decode(size, 1, **options).batch(batch).options(engine="graph").build()


def ours(said):
    return [str(each.message) for each in said if each.category is gp.PipelineWarning]


def first(loader):
    return {name: np.asarray(value) for name, value in next(loader.epoch(0)).items()}


def assert_on_the_shape(batch):
    count = len(batch["image"])
    np.testing.assert_allclose(batch["boxes"][:, 0], [np.divide(BOX, 2)] * count, atol=1e-3)
    np.testing.assert_array_equal(batch["mask"] > 0, batch["image"][..., 0] > 0.5)


@pytest.fixture(scope="module")
def turned(tmp_path_factory):
    root, samples = tmp_path_factory.mktemp("turned"), []
    for turn, shrink in [(1, 1), (6, 1), (5, 1), (1, 2), (8, 2)]:
        photo(root / f"{turn}-{shrink}.jpg", turn, shrink)
        samples.append((f"{turn}-{shrink}.jpg", (80, 160), BOX))
    samples.append(("stored.jpg", (160, 80), photo(root / "stored.jpg", 6)))
    return gp.from_coco(coco_file(root, samples), root, masks="semantic"), [s[2] for s in samples]


def test_the_stated_size_tells_the_frame(turned):
    pipeline, boxes = turned
    with pytest.warns(gp.PipelineWarning) as said:
        loader = built(pipeline)
        batch = first(loader)
    assert_on_the_shape(batch)
    texts = sorted(text.rpartition("/")[2] for text in ours(said))
    assert len(texts) == 1 and "scaled to fit" in texts[0]
    np.testing.assert_allclose(loader.source_boxes(batch, batch["boxes"])[:, 0], boxes, atol=1e-3)


def test_check_names_every_image_with_a_doubtful_frame(turned):
    with pytest.warns(gp.PipelineWarning) as said:
        report = check(recipe_of(turned[0]), lambda *_: None)
    assert (report.bad, report.mask_values) == ([], {0, 1})
    assert [each["path"].rpartition("/")[2] for each in report.doubts] == [
        "1-2.jpg",
        "8-2.jpg",
    ]
    assert len(ours(said)) == 1


@pytest.mark.filterwarnings("ignore::gpupipe.errors.PipelineWarning")
def test_the_way_back_from_random_geometry(turned):
    pipeline, boxes = turned
    crop = gp.RandomResizedCrop(scale=(0.97, 1), ratio=(0.49, 0.51))
    pipeline = pipeline.decode(32, fit=crop).cache().batch(8, "pad").options(engine="graph")
    chain = gp.FlipLeftRight(), gp.Brightness(0.1), gp.Rotate90()
    loader = pipeline.augment(*chain, views=2).build()
    batch = next(loader.epoch(1))
    back = loader.source_boxes(batch, batch["boxes"])[:, 0]
    np.testing.assert_allclose(back, [*boxes, [0] * 4, [0] * 4] * 2, atol=1e-2)
    with pytest.raises(ValueError, match="the very batch"):
        loader.source_boxes({"index": np.asarray(batch["index"])}, batch["boxes"])


def test_yolo_is_upright_also_beside_a_cache_of_the_stored_frame(tmp_path, monkeypatch):
    for turn in (1, 3, 6):
        photo(tmp_path / f"images/{turn}.jpg", turn)
        outline = np.reshape(OUTLINE, (4, 2)) / [80, 160]
        write(tmp_path, f"labels/{turn}.txt", " ".join(map(str, [0, *outline.ravel()])))
    pipeline = gp.from_yolo(tmp_path, masks="instance").cache(tmp_path / ".cache")
    older = built(pipeline, annotated="stored")
    np.testing.assert_allclose(first(older)["boxes"][1, 0], [24, 56, 36, 72], atol=1e-3)
    with monkeypatch.context() as patch:
        patch.setattr(disk, "_fill", None)
        built(pipeline, annotated="stored")
    loader = built(pipeline)
    assert_on_the_shape(first(loader))


def test_vocs_pngs(tmp_path):
    photo(tmp_path / "JPEGImages/a.jpg")
    thing = (
        "<object><name>x</name><difficult>{}</difficult><bndbox><xmin>1</xmin><ymin>{}</ymin>"
        "<xmax>80</xmax><ymax>{}</ymax></bndbox></object>"
    )
    things = thing.format(1, 61, 70) + thing.format(0, 71, 80) + thing.format(0, 1, 42)
    write(tmp_path, "Annotations/a.xml", f"<annotation>{things}</annotation>")
    stored = np.zeros((160, 80), np.uint8)
    stored[60:70], stored[70:80], stored[:42], stored[90] = 1, 2, 3, 255
    for folder in ("SegmentationClass", "SegmentationObject"):
        (tmp_path / folder).mkdir()
        png = Image.fromarray(stored).convert("P")
        png.putpalette(np.random.default_rng(0).bytes(768))
        png.save(tmp_path / folder / "a.png")
    read = lambda kind: gp.from_voc(tmp_path, difficult=False, masks=kind)  # noqa: E731
    assert check(recipe_of(read("semantic")), lambda *_: None).mask_values == {0, 1, 2, 3, 255}
    # The first object is left out as difficult, and the crop leaves too little of the last.
    batch = first(built(read("instance"), 80, fit="crop"))
    np.testing.assert_array_equal(batch["mask"][0], stored[40:120] == 2)
    assert batch["box_labels"].tolist() == [[0, -1]]

    photo(tmp_path / "JPEGImages/b.jpg")
    write(tmp_path, "Annotations/b.xml", "<annotation/>")
    with pytest.raises(gp.DataError, match=r"b\.jpg: has no mask"):
        built(read("semantic"))


def test_run_lengths_and_outlines_that_cannot_be_drawn(tmp_path):
    for name in "abc":
        photo(tmp_path / f"{name}.jpg")
    path = coco_file(tmp_path, [(f"{name}.jpg", (80, 160), BOX) for name in "abc"])
    document = json.loads(path.read_text())
    counts = [8 * 160 + 16, *[32, 128] * 23, 32, 112 + 48 * 160]
    outlines = [
        {"size": [160, 80], "counts": counts},
        {"size": [80, 160], "counts": counts},
        [[0, 0, 9e8, 0, 5, 5]],
    ]
    for note, outline in zip(document["annotations"], outlines, strict=True):
        note["segmentation"] = outline
    path.write_text(json.dumps(document))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loader = built(gp.from_coco(path, tmp_path, masks="instance"), on_error="skip")
        assert_on_the_shape(first(loader))
    assert ["its size" in loader.skipped[0].reason, "far outside" in loader.skipped[1].reason] == [
        True
    ] * 2


def test_real_masks_are_pycocotools_and_the_true_boxes_score_one(real_data):
    folder = real_data / "coco-keypoints"
    truth = COCO(folder / "test_coco.json")
    loader = built(
        gp.from_coco(folder / "test_coco.json", folder, masks="instance"), 640, fit="pad"
    )
    batch, results = first(loader), []
    back = loader.source_boxes(batch, batch["boxes"])
    for row, image_id in enumerate(batch["image_id"].tolist()):
        info = truth.imgs[image_id]
        height, width = info["height"], info["width"]
        expected = np.zeros((height, width), np.uint16)
        shapes = enumerate(map(truth.annToMask, truth.imgToAnns[image_id]), 1)
        for number, shape in sorted(shapes, key=lambda pair: -int(pair[1].sum())):
            expected[shape > 0] = number
        made = recipe_of(
            gp.from_coco(folder / "test_coco.json", folder, masks="instance")
        ).source.objects.masks
        np.testing.assert_array_equal(made.make(row, height, width, None), expected)
        if width == 640:  # only padded, not resized
            top = (640 - height) // 2
            np.testing.assert_array_equal(batch["mask"][row, top : top + height], expected)
        for x0, y0, x1, y1 in back[row, batch["box_labels"][row] >= 0].tolist():
            results.append(
                {
                    "image_id": image_id,
                    "category_id": 1,
                    "score": 1,
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                }
            )
    truth.dataset.setdefault("info", {})
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    assert scoring.stats[0] == pytest.approx(1)
