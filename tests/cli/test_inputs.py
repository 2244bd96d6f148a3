import gzip
import json

import numpy as np
import pytest

from gpupipe.cli.inputs import training_input
from gpupipe.cli.layout import Layout
from tests.sources.shard_helpers import tar_bytes, write_records
from tests.tools.pictures import picture, write_picture

REAL = {
    "flowers": ("folder", 400),
    "records/raccoon": ("tfrecord", 40),
    "records/cifar10/cifar10_{train,test}.tfrecord": ("tfrecord", 256),
    "tar/sample.tgz": ("tar", 90),
    "voc-cells": ("voc", 36),
    "coco-keypoints": ("coco", 4),
}


def read(gpupipe, *arguments):
    ran = gpupipe("check", *arguments, "--json")
    assert ran.code == 0, ran.out
    return ran.json | {"kind": ran.json["source"].split()[0]}


@pytest.mark.parametrize(("target", "expected"), REAL.items())
def test_real_data_is_recognised(gpupipe, real_data, target, expected):
    found = read(gpupipe, real_data / target)
    assert (found["kind"], found["samples"]) == expected


def test_shards_are_told_by_their_content(gpupipe, tmp_path):
    (tmp_path / "shards").mkdir()
    write_records(tmp_path / "shards" / "a", [{"pixels": picture(0), "kind": 0}], "GZIP")
    (tmp_path / "b").write_bytes(gzip.compress(tar_bytes([("0.jpg", picture(0))])))
    assert read(gpupipe, "b")["kind"] == "tar"
    assert read(gpupipe, "shards", "--image", "pixels", "--label", "kind")["classes"] == {"0": 1}


def test_an_archive_beside_class_folders_is_not_the_data(gpupipe, photos):
    (photos / "photos.tar").write_bytes(tar_bytes([("0.jpg", picture(0))]))
    assert read(gpupipe, photos)["classes"] == {"cat": 4, "dog": 4}


def test_a_manifest_takes_its_columns_from_options(gpupipe, photos, tmp_path):
    (tmp_path / "a.csv").write_text("file,pet\ncat/0.jpg,Tom\ndog/1.jpg,Rex\n")
    assert "image= is --image" in gpupipe("check", "a.csv").err
    where = "a.csv", "--image", "file", "--root", "photos"
    assert read(gpupipe, *where, "--label", "pet")["classes"] == {"Rex": 1, "Tom": 1}
    assert "no labels" in read(gpupipe, *where)["warnings"][0]
    assert gpupipe("check", *where, "--label", "label").code == 1


def test_ambiguous_labels_are_read_aloud(gpupipe, photos):
    (photos / "a.csv").write_text("path,age\ncat/0.jpg,31\ndog/1.jpg,57\n")
    found = read(gpupipe, "photos/a.csv", "--label", "age")
    assert found["classes"] == {} and 'labels("float")' in found["warnings"][0]


def test_masks_are_found_with_their_ending(gpupipe, tmp_path):
    for number in range(2):
        write_picture(tmp_path / "set" / "images" / f"{number}.jpg", number)
        mask = np.full((24, 32), 7 * number, np.uint8)
        write_picture(tmp_path / "set" / "masks" / f"{number}_mask.png", mask)
    assert read(gpupipe, "set")["mask_values"] == [0, 7]
    assert read(gpupipe, "set/images", "--masks", "set/masks")["mask_values"] == [0, 7]


def test_yolo_needs_label_files(gpupipe, photos, tmp_path):
    (photos / "classes.txt").write_text("cat\ndog\n")
    assert read(gpupipe, photos)["kind"] == "folder"
    write_picture(tmp_path / "set" / "images" / "a.jpg", 0)
    write_picture(tmp_path / "set" / "labels" / "a.txt", b"1 0.5 0.5 0.2 0.2\n")
    (tmp_path / "set" / "data.yaml").write_text("names: [ant, bee]\n")
    for target in ("set", "set/data.yaml"):
        assert read(gpupipe, target)["boxes"] == {"ant": 0, "bee": 1}


def test_coco_is_found_as_its_download_lies(gpupipe, tmp_path):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "category_id": 5, "bbox": [1, 1, 9, 9]}],
        "categories": [{"id": 5, "name": "ant"}],
    }
    write_picture(tmp_path / "coco" / "val2017" / "a.jpg", 0)
    file = tmp_path / "coco" / "annotations" / "instances_val2017.json"
    write_picture(file, json.dumps(document).encode())
    assert read(gpupipe, "coco")["boxes"] == read(gpupipe, file)["boxes"] == {"ant": 1}
    file.with_name("instances_train2017.json").write_bytes(file.read_bytes())
    assert "several COCO files" in gpupipe("check", "coco").err


CODE = """\
import argparse
import gpupipe as gp
from neighbour_of_the_target import FOLDER

argparse.ArgumentParser().parse_args()
data = gp.from_folder(FOLDER)
number = 3
def half():
    return data.split(0.5)[0].decode(16).batch(2)
def broken():
    return {}["key"]
def bad_map():
    return data.decode(16).map(lambda sample: sample["nothing"]).batch(2)
if __name__ == "__main__":
    raise SystemExit("training started")
"""


@pytest.fixture
def code(tmp_path, photos, monkeypatch):
    monkeypatch.syspath_prepend(photos)  # Has sys.path put back afterwards.
    (tmp_path / "neighbour_of_the_target.py").write_text("FOLDER = 'photos'")
    (tmp_path / "mine.py").write_text(CODE)


def test_a_python_file_gives_a_pipeline_or_a_function(gpupipe, code):
    assert [read(gpupipe, f"mine.py:{name}")["samples"] for name in ("data", "half")] == [8, 4]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("mine.py", "It has: data, half, broken, bad_map."),
        ("mine.py:train", "has no 'train'"),
        ("mine.py:number", "no tf.data.Dataset to look into: got int"),
        ("mine.py:broken", "mine.py, line 11: KeyError: 'key'"),
        ("mine.py:bad_map", "mine.py, line 13: ValueError: map's sample has no 'nothing'"),
        ("mine.py:half --size 8", "a recipe of its own"),
        ("absent.py:data", "a file that exists"),
    ],
)
def test_mistakes_in_a_python_file(gpupipe, code, arguments, expected):
    ran = gpupipe("bench", *arguments.split())
    assert ran.code == 2 and expected in ran.err


def test_only_bare_data_gets_the_typical_recipe(gpupipe, code):
    typical, bare = training_input("mine.py:data", Layout(), "20x30", 5)
    assert (typical._recipe.decode.size, typical._recipe.batch_size, bare) == ((20, 30), 5, True)
    own, bare = training_input("mine.py:half", Layout(), None, None)
    assert (own._recipe.augmentation.transforms, bare) == ((), False)
