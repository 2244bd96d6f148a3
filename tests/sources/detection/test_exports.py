"""What labelling tools really write, and data that version 0.1.0 saved states for."""

import json

import pytest

from gpupipe.errors import DataError, PipelineWarning
from gpupipe.plan import migrations
from gpupipe.plan.epoch import Position
from gpupipe.plan.plan import Plan
from gpupipe.plan.recipe import Recipe
from gpupipe.plan.state import StateFormat
from gpupipe.sources.detection.coco import coco_source
from gpupipe.sources.detection.voc import voc_source
from gpupipe.sources.detection.yolo import yolo_source
from tests.sources.scratch_files import boxes_of, images, no_stray_warnings, write

pytestmark = no_stray_warnings

BOX = "1 0.5 0.25 0.2 0.1"
CVAT = "<database>Unknown</database><annotation>Unknown</annotation><image>Unknown</image>"


def coco(root, name="cat", crowd=None, **changes):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": name}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [4, 4, 8, 2], **changes}],
    }
    path = write(root, "c.json", json.dumps(document))
    return coco_source(path, images(root, "a.jpg"), crowd=crowd)


def voc(root, name="cat", header=""):
    box = "<bndbox><xmin>4</xmin><ymin>4</ymin><xmax>12</xmax><ymax>6</ymax></bndbox>"
    thing = f"<object><name>{name}</name>{box}</object>"
    write(images(root, "a.jpg"), "a.xml", f"<annotation>{header}{thing}</annotation>")
    return voc_source(root)


def yolo(root, files):
    for name, content in {"images/x/a.jpg": None, "labels/x/a.txt": BOX, **files}.items():
        write(root, name, content)
    return yolo_source(root)


@pytest.mark.parametrize(
    ("header", "start"),
    [
        (f"<source>{CVAT}</source>", 4),
        ("<owner><name>Label Studio</name></owner>", 4),
        ("<source><database>Unknown</database></source>", 3),  # labelImg
    ],
)
def test_voc_from_tools_that_count_from_zero(tmp_path, header, start):
    assert boxes_of(voc(tmp_path, header=header), 0) == [("cat", start, start, 12, 6)]


def test_cvats_painted_shapes_are_no_crowds(tmp_path):
    extras = {"rotation": 90, "occluded": False}
    painted = {"iscrowd": 1, "segmentation": {"counts": []}, "attributes": extras}
    assert boxes_of(coco(tmp_path, **painted), 0) == [("cat", 4, 4, 12, 6)]
    assert boxes_of(coco(tmp_path, crowd=False, **painted), 0) == []


def test_roboflow_adds_one_to_all_four_numbers(tmp_path):
    header = "<source><database>roboflow.ai</database></source>"
    assert boxes_of(voc(tmp_path, header=header), 0) == [("cat", 3, 3, 11, 5)]


@pytest.mark.parametrize(
    ("document", "name"),
    [
        ([{"image": "a.jpg", "annotations": []}], "Create ML"),
        ([{"image": "a.jpg", "annotation_id": 1}], "Label Studio"),
        ({"categories": {}, "items": []}, "Datumaro"),
    ],
)
def test_a_tools_other_json_is_named(tmp_path, document, name):
    with pytest.raises(DataError, match=name):
        coco_source(write(tmp_path, "c.json", json.dumps(document)), tmp_path)


def test_a_track_id_on_some_lines(tmp_path):
    with pytest.warns(PipelineWarning, match="track id"):
        source = yolo(tmp_path, {"labels/x/a.txt": f"{BOX} 7\n0{BOX[1:]}"})
    assert boxes_of(source, 0) == [(name, 0.4, 0.2, 0.6, 0.3) for name in "10"]


@pytest.mark.parametrize("folder", ["{}", "obj_{}_data"])
def test_cvats_subsets_must_be_chosen(tmp_path, folder):
    for name in map(folder.format, ["Train", "Validation"]):
        write(images(tmp_path, f"{name}/a.jpg"), f"{name}/a.txt", BOX)
    with pytest.raises(ValueError, match="splits train, val"):
        yolo_source(tmp_path)
    assert yolo_source(tmp_path, split="val").file("image", 0).endswith(f"{name}/a.jpg")


@pytest.mark.parametrize(
    ("listed", "classes"), [("dog\ncat\n", ("0", "cat", "dog")), ("a\nb\n", ("a", "b"))]
)
def test_label_studios_own_class_numbers(tmp_path, listed, classes):
    notes = {"categories": [{"id": "2", "name": "dog"}, {"id": "1", "name": "cat"}]}
    source = yolo(tmp_path, {"classes.txt": listed, "notes.json": json.dumps(notes)})
    assert source.objects.classes == classes


# The fingerprints are those that version 0.1.0 gave.
@pytest.mark.parametrize(
    ("read", "given", "fingerprint"),
    [
        (coco, "big  cat ", "7784b100db85"),
        (voc, "big  cat", "10e5d07c594e"),
        (yolo, {"labels/x/classes.txt": "cat\ndog"}, "8ce85887c07f"),
        (yolo, {"data.yaml": "nc: 3"}, "8ce85887c07f"),
        (yolo, {"data.yaml": "names: [a  b, c]"}, "aab110323e91"),
        (yolo, {"classes.txt": "a  b\nc"}, "aab110323e91"),
    ],
)
def test_better_class_names_keep_old_states(tmp_path, read, given, fingerprint):
    source = read(tmp_path, given)
    old = {each.fingerprint()[:12]: each for each in migrations.as_first_named(source)}[fingerprint]
    states = (StateFormat(Plan(Recipe(each, batch_size=1))) for each in (old, source))
    saved = next(states).encode(Position(3, 1, 1), None)
    assert next(states).decode(saved) == (Position(3, 1, 1), None)


def test_new_states_notice_other_class_names(tmp_path):
    first, second = (yolo(tmp_path, {"labels/x/classes.txt": text}) for text in ("a\nb", "b\na"))
    assert first.fingerprint() != second.fingerprint()
