import numpy as np
import pytest

from gpupipe.errors import DataError, PipelineWarning
from gpupipe.sources.detection.yolo import yolo_source
from tests.sources.scratch_files import boxes_of, images, no_stray_warnings, read_back, write

pytestmark = no_stray_warnings

LINE = "1 0.5 0.25 0.2 0.1\n"
CORNERS = (0.4, 0.2, 0.6, 0.3)


def dataset(root, labels=LINE, config="names: [no, 007]"):
    write(images(root, "images/a.jpg", "images/b.jpg"), "labels/a.txt", labels)
    write(root, "data.yaml", config)
    return root


@pytest.mark.parametrize(
    "line",
    [
        LINE,
        "\ufeff\r\n1.0\t.5  2.5e-1 0.2 0.1 \r\n\r\n",
        LINE.encode("utf-16"),
        LINE.replace(".", ","),
        LINE.replace(" ", ","),
        LINE.replace(" ", ", "),
    ],
)
def test_a_box_however_it_was_saved(tmp_path, line):
    source = yolo_source(dataset(tmp_path, line))
    assert (source.objects.relative, source.objects.classes) == (True, ("no", "007"))
    assert (boxes_of(source, 0), boxes_of(source, 1)) == ([("007", *CORNERS)], [])


@pytest.mark.parametrize(
    ("image", "label", "extras"),
    [
        ("images/val/a.jpg", "labels/val/a.txt", {"labels/classes.txt": "x\ny\n"}),
        ("val/a.jpg", "val/a.TXT", {"obj.names": "x\ny", "val/notes.txt": "2 people took these"}),
        (
            "valid/images/a.jpg",
            "valid/labels/a.txt",
            {"data.yaml": "val: ../valid/images\nnames: [x, y]"},
        ),
        (
            "images/v7/a.jpg",
            "labels/v7/a.txt",
            {"my.yml": "path: /gone\nval: images/v7\nnames: {1: y, 0: x}"},
        ),
        (
            "images/a.jpg",
            "labels/a.txt",
            {
                "data.yaml": "val: v.txt\nnames: [x, y]",
                "v.txt": "./images/a.jpg",
                "labels/b.txt": LINE,
            },
        ),
    ],
)
def test_layouts(tmp_path, image, label, extras):
    images(
        tmp_path, image, image.replace("a.jpg", "z.jpg").replace("val", "train").replace("v7", "t7")
    )
    for name, content in {label: LINE, **extras}.items():
        write(tmp_path, name, content)
    source = yolo_source(tmp_path, split="val")
    assert (read_back(source), boxes_of(source, 0)) == ([image], [("y", *CORNERS)])


def test_splits_are_read_as_one_only_when_asked(tmp_path):
    images(tmp_path, "images/train/a.jpg", "images/val/a.jpg", "runs/plot.png")
    write(tmp_path, "labels/val/a.txt", LINE)
    write(tmp_path, "labels/train/a.txt", "")
    with pytest.raises(ValueError, match=r'splits train, val.*split="train"'):
        yolo_source(tmp_path)
    assert read_back(yolo_source(tmp_path, split=["val", "train"]))[0] == "images/val/a.jpg"
    source = yolo_source(tmp_path, split="all")
    assert source.fields["split"].tolist() == ["train", "val"]
    assert source.objects.classes == ("0", "1")


@pytest.mark.parametrize(("size", "points"), [(3, ".5 .25 2 0 0 0 1 1 1"), (2, ".5 .25 0 0 1 1")])
def test_keypoints(tmp_path, size, points):
    config = f"kpt_shape: [3, {size}]\nflip_idx: [2, 1, 0]"
    found = yolo_source(dataset(tmp_path, f"0 .5 .5 1 1 {points}", config) / "data.yaml").objects
    np.testing.assert_array_equal(found.keypoints, [[[0.5, 0.25, 1], [0, 0, 0], [1, 1, 1]]])
    assert found.keypoint_pairs == ((0, 2),)


def test_an_outline_gives_the_box_around_it(tmp_path):
    with pytest.warns(PipelineWarning, match="outlines"):
        source = yolo_source(dataset(tmp_path, "0 .4 .3 .5 .2 .6 .25"))
    assert boxes_of(source, 0) == [("no", *CORNERS)]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("1 .5 .5 .2", "4 numbers"),
        ("1 .5 .5 .2 .2 .9", "6 numbers"),
        ("2 .5 .5 .2 .2", "from 0 to 1"),
        ("cat .5 .5 .2 .2", "'cat'"),
        ("1 320 240 20 20", "not pixels"),
        ("1 .5 nan .2 .2", "'nan'"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, reason):
    defects = yolo_source(dataset(tmp_path, LINE + line)).defects
    assert "a.txt, line 2" in defects[0] and reason in defects[0]


def test_files_with_no_partner_are_named(tmp_path):
    with pytest.raises(DataError, match=r"needs .*labels/a\.txt"):
        yolo_source(images(tmp_path, "images/a.jpg"))
    write(dataset(tmp_path), "labels/b.jpg.txt", LINE)
    with pytest.warns(PipelineWarning, match=r"no image.*b\.jpg\.txt.*no label file.*b\.jpg"):
        source = yolo_source(tmp_path)
    assert source.size == 2 and "b.jpg.txt seems to hold its objects" in source.defects[1]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("images/more/c.jpg", None, "nor has any image of its folder"),
        ("labels/b.xml", "<annotation><object></object></annotation>", "b.xml seems to hold"),
        ("other/B.json", '{"shapes": [{"label": "x"}]}', "B.json seems to hold"),
        ("images/a.png", None, "a.txt, with another image"),
        ("images/backgrounds/c.jpg", None, ""),
        ("labels/b.xml", "<annotation></annotation>", ""),
    ],
)
def test_an_image_is_background_only_if_nothing_says_otherwise(tmp_path, name, content, said):
    write(dataset(tmp_path), name, content)
    write(images(tmp_path, "images/z.jpg"), "labels/z.txt", LINE)
    reasons = [*yolo_source(tmp_path).defects.values()]
    assert bool(reasons) == bool(said) and all(said in reason for reason in reasons)


@pytest.mark.parametrize("extra", ["0.91", "17", "0.91 1", "0.91 17"])
def test_a_confidence_or_a_track_id_is_no_outline(tmp_path, extra):
    with pytest.warns(PipelineWarning, match="confidence or a track id"):
        source = yolo_source(dataset(tmp_path, f"{LINE.strip()} {extra}"))
    assert boxes_of(source, 0) == [("007", *CORNERS)]


def test_a_triangle_on_the_edge_is_no_track(tmp_path):
    write(dataset(tmp_path, "0 .4 .3 .5 .2 .6 1"), "labels/b.txt", "0 0 0 1 0 1 1 0 1")
    with pytest.warns(PipelineWarning, match="outlines"):
        assert boxes_of(yolo_source(tmp_path), 0) == [("no", 0.4, 0.2, 0.6, 1)]


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        ({"data.yaml": "names: {1: cat, 3: dog}"}, ("0", "cat", "2", "dog")),
        ({"data.yaml": "nc: 3"}, ("0", "1", "2")),
        ({"data.yaml": "nc: 2", "labels/x/classes.txt": "cat\ndog"}, ("cat", "dog")),
        ({"data.yaml": "names: my.names", "my.names": "cat\r\r\ndog\r\r\n"}, ("cat", "dog")),
    ],
)
def test_class_lists(tmp_path, files, classes):
    for name, content in {"images/x/a.jpg": None, "labels/x/a.txt": LINE, **files}.items():
        write(tmp_path, name, content)
    assert yolo_source(tmp_path).objects.classes == classes


def test_class_lists_that_disagree(tmp_path):
    for folder, names in {"x": "cat\ndog", "y": "dog\ncat"}.items():
        write(images(tmp_path, f"{folder}/a.jpg"), f"{folder}/a.txt", LINE)
        write(tmp_path, f"{folder}/classes.txt", names)
    with pytest.raises(DataError, match="numbers the classes unlike"):
        yolo_source(tmp_path)


def three_splits(root, config):
    for split in ("train", "val", "test"):
        write(images(root, f"images/{split}/a.jpg"), f"labels/{split}/a.txt", LINE)
    return write(root, "data.yaml", config)


@pytest.mark.parametrize("written", ["/content/ds/images/test", "D:\\ds\\images\\test"])
def test_a_split_that_was_moved_is_found_by_its_ending(tmp_path, written):
    with pytest.warns(PipelineWarning, match="does not exist, so .*images/test is read"):
        source = yolo_source(three_splits(tmp_path, f"val: {written}"), split="val")
    assert read_back(source) == ["images/test/a.jpg"]


@pytest.mark.parametrize(
    "config",
    [
        "val: [images/val, images/extra]",
        "val: /content/extra",
        "val: /extra/valid/images",
        "train: images/train\nval: /extra/images/train",
    ],
)
def test_no_other_folder_stands_in_for_a_split(tmp_path, config):
    with pytest.raises(DataError, match=r"extra.*can't be found"):
        yolo_source(three_splits(tmp_path, config), split="val")


def test_splits_outside_the_folder_of_the_yaml_file(tmp_path):
    three_splits(tmp_path / "data", "")
    config = write(images(tmp_path, "cfg/plot.png"), "cfg/my.yaml", "val: ../data/images/val")
    assert read_back(yolo_source(config)) == ["images/val/a.jpg"]


def test_darknet_as_cvat_exports_it(tmp_path):
    write(images(tmp_path, "obj_train_data/a.jpg", "obj_x/b.jpg"), "obj_train_data/a.txt", LINE)
    write(tmp_path, "train.txt", "data/obj_train_data/a.jpg\n")
    assert read_back(yolo_source(tmp_path, split="train")) == ["obj_train_data/a.jpg"]


@pytest.mark.parametrize(
    "config",
    [
        "names: [a",
        "names: {a: 0}",
        "names:\n  0:cat\n  1:dog",
        "names: [[a]]",
        "kpt_shape: [3]",
        "kpt_shape: [3, 3]\nflip_idx: [1, 2, 0]",
    ],
)
def test_a_bad_yaml_file_is_named(tmp_path, config):
    with pytest.raises(DataError, match=r"data\.yaml"):
        yolo_source(dataset(tmp_path, config=config))


def test_classes_name_the_numbers_but_cannot_reorder_them(tmp_path):
    assert boxes_of(yolo_source(dataset(tmp_path), classes=["a", "b"]), 0)[0][0] == "b"
    with pytest.raises(ValueError, match="reorder"):
        yolo_source(tmp_path, classes=["007", "no"])
