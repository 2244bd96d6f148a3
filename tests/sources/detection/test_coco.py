import json

import numpy as np
import pytest

from gpupipe.errors import DataError, PipelineWarning
from gpupipe.sources.detection.annotations import mirror_pairs
from gpupipe.sources.detection.coco import coco_source
from tests.sources.scratch_files import boxes_of, images, no_stray_warnings, read_back, write

pytestmark = no_stray_warnings


def note(**changes):
    return {"id": 5, "image_id": 7, "category_id": 10, "bbox": [1, 2, 3, 4.5], **changes}


@pytest.fixture
def coco(tmp_path):
    def read(*notes, sections=(), **options):
        document = {
            "images": [{"id": 9, "file_name": "b.jpg"}, {"id": 7, "file_name": "d\\a.jpg"}],
            "categories": [
                {"id": 10, "name": "ant", "keypoints": ["right_eye", "left_eye"]},
                {"id": 2, "name": "bee", "keypoints": ["sting", "left_eye"]},
            ],
            "annotations": notes,
            **dict(sections),
        }
        path = write(tmp_path, "c.json", json.dumps(document))
        return coco_source(path, images(tmp_path, "d/a.jpg", "b.jpg"), **options)

    return read


def test_boxes_and_classes(coco):
    source = coco(note(), note(image_id="7", category_id=2.0))
    assert read_back(source) == ["b.jpg", "d/a.jpg"]
    assert (source.objects.classes, source.objects.keypoints) == (("bee", "ant"), None)
    assert boxes_of(source, 0) == []
    assert boxes_of(source, 1) == [("ant", 1, 2, 4, 6.5), ("bee", 1, 2, 4, 6.5)]
    assert source.fields["image_id"].tolist() == [9, 7]
    assert coco(note(bbox=[1, 2, 3, 4])).fingerprint() != coco(note()).fingerprint()


def test_keypoints_share_a_slot_by_name(coco):
    found = coco(note(keypoints=[1, 2, 2, 3, 4, 1]), note(category_id=2)).objects
    assert found.keypoints.tolist() == [[[0, 0, 0], [3, 4, 1], [1, 2, 1]], [[0, 0, 0]] * 3]
    assert found.keypoint_pairs == ((1, 2),)


@pytest.mark.parametrize("pattern", ["{}_eye", "eye {}", "{}Eye"])
@pytest.mark.parametrize("sides", [("left", "right"), ("Left", "Right"), ("L", "R"), ("l", "r")])
def test_mirror_pairs(pattern, sides):
    assert mirror_pairs(["lump", "rump", *map(pattern.format, sides)]) == ((2, 3),)


def test_nothing_is_left_out_silently(coco):
    with pytest.warns(PipelineWarning, match="crowd=True"):
        assert boxes_of(coco(note(iscrowd=1)), 1) == []
    assert boxes_of(coco(note(iscrowd=1), crowd=False), 1) == []
    assert len(boxes_of(coco(note(iscrowd=1), crowd=True), 1)) == 1
    with pytest.warns(PipelineWarning, match=r"no area.*a\.jpg"):
        assert boxes_of(coco(note(bbox=[1, 1, 0, 5])), 1) == []
    with pytest.warns(PipelineWarning, match="left out: ant"):
        assert coco(note(), note(category_id=2), classes=["x", "bee"]).objects.labels.tolist() == [
            1
        ]


@pytest.mark.parametrize(
    ("changes", "index", "reason"),
    [
        ({"category_id": 3}, 1, "category_id 3"),
        ({"bbox": [1, 2, 3]}, 1, "bbox"),
        ({"bbox": [1, 2, 3, 4, 30]}, 1, "no angle"),
        ({"bbox": [1, 2, 3, float("nan")]}, 1, "nan"),
        ({"keypoints": [1, 2, 2]}, 1, "2 points"),
    ],
)
def test_a_bad_annotation_is_named(coco, changes, index, reason):
    defects = coco(note(**changes)).defects
    assert list(defects) == [index]
    assert reason in defects[index] and "annotations[0] (id 5)" in defects[index]


def test_bad_files(coco, tmp_path):
    listed = [{"id": 1, "file_name": "b.jpg"}, {"id": 2, "file_name": "gone.jpg"}]
    assert list(coco(note(image_id=1), sections={"images": listed}).defects) == [1]
    for entries, message in [
        (listed[1:], "nor does any other"),
        (listed * 2, "the id 1"),
        ([{"id": 1}], "file_name"),
        ([], "not a COCO"),
    ]:
        with pytest.raises(DataError, match=message):
            coco(sections={"images": entries})
    with pytest.raises(DataError, match="not valid JSON"):
        coco_source(write(tmp_path, "deep.json", "[" * 100_000), tmp_path)


def test_an_annotation_with_no_image_harms_no_sample(coco):
    with pytest.warns(PipelineWarning, match=r"annotations\[1\].*image_id 99"):
        source = coco(note(), note(image_id=99))
    assert (source.size, source.defects) == (2, {})
    with pytest.raises(DataError, match="no annotation has the id"):
        coco(note(image_id=99))


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("file_name", "/data/upload/1/a.jpg"),
        ("file_name", "..\\..\\ls\\media\\a.jpg"),
        ("file_name", "/data/local-files/?d=set%2Fd%2Fa.jpg"),
        ("coco_url", "http://images.example/train2017/a.jpg"),
    ],
)
def test_paths_from_another_machine(coco, tmp_path, key, name):
    images(tmp_path, "a.jpg")
    source = coco(note(), sections={"images": [{"id": 7, key: name}]})
    assert read_back(source) == ["d/a.jpg" if "?d=" in name else "a.jpg"]


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["train/a.jpg"], "unclear if it is d/a.jpg"),  # another folder's namesake
        (["a.jpg"], "does not exist"),  # b.jpg shows that the folder is right
        (["/x/d/a.jpg", "/y/d/a.jpg"], "another listed image"),
        (["/x/b.jpg"], "another listed image"),
        (["/x/c.jpg"], "nor is there a c.jpg anywhere"),
    ],
)
def test_no_other_file_stands_in(coco, names, reason):
    listed = [{"id": 7 + i, "file_name": name} for i, name in enumerate(["b.jpg", *names])]
    defects = coco(note(), sections={"images": listed}).defects
    assert len(defects) == len(names) and reason in defects[1]


def test_a_parent_category_with_a_real_name(coco):
    fish = {"categories": [{"id": 0, "name": "fish"}, {"id": 10, "name": "fish"}]}
    assert coco(note(), sections=fish).objects.classes == ("fish (0)", "fish (10)")
    for name in ("fish", "fish (10)"):
        assert boxes_of(coco(note(), sections=fish, classes=[name]), 1) == [(name, 1, 2, 4, 6.5)]


def test_boxes_that_are_turned_or_only_outlined(coco):
    turned = note(bbox=[10, 20, 8, 2], attributes={"rotation": 90.0})
    outlined = note(bbox=[], segmentation=[[1, 2, 5, 2, 3, 9]])
    assert boxes_of(coco(turned, outlined), 1) == [("ant", 13, 17, 15, 25), ("ant", 1, 2, 5, 9)]


def test_a_stated_size_is_held_against_the_boxes(coco):
    listed = {"images": [{"id": 7, "file_name": "b.jpg", "width": 40, "height": "20"}]}
    assert coco(note(), sections=listed).objects.sizes.tolist() == [[20, 40]]
    with pytest.warns(PipelineWarning, match=r"outside the size.*b\.jpg"):
        assert not coco(note(bbox=[5, 50, 4, 4]), sections=listed).objects.sizes.any()
    with pytest.raises(DataError, match="fractions"):
        coco(note(bbox=[0.1, 0.1, 0.5, 0.5]), sections=listed)


def test_other_kinds_of_file_are_refused_by_name(coco, tmp_path):
    for key, name in [("caption", "captions"), ("segments_info", "panoptic")]:
        with pytest.raises(DataError, match=name):
            coco({"image_id": 7, key: "x"})
    for document, name in [
        ([note(score=1)], "results"),
        ([{"data": {}, "annotations": []}], "Label Studio"),
        ({"shapes": []}, "LabelMe"),
    ]:
        with pytest.raises(DataError, match=name):
            coco_source(write(tmp_path, "other.json", json.dumps(document)), tmp_path)
    with pytest.warns(PipelineWarning, match='no "annotations"'):
        coco()


def test_real_keypoints(real_data):
    folder = real_data / "coco-keypoints"
    source = coco_source(folder / "test_coco.json", folder)
    assert np.diff(source.objects.offsets).tolist() == [1, 3, 5, 5]
    assert boxes_of(source, 0) == [("person", 280.79, 44.73, 499.49, 391.41)]
    assert source.objects.keypoint_pairs == tuple((i, i + 1) for i in range(1, 17, 2))
    notes = json.loads((folder / "test_coco.json").read_text())["annotations"]
    assert source.objects.keypoints[..., 2].sum(1).tolist() == [n["num_keypoints"] for n in notes]
