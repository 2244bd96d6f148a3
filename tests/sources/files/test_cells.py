"""Labels as spreadsheets and pandas hold them."""

import ntpath

import numpy as np
import pandas as pd
import pytest

import gpupipe as gp
from gpupipe.sources import listing
from gpupipe.sources.detection import yolo_config
from tests.sources.scratch_files import images, no_stray_warnings, write

pytestmark = no_stray_warnings
FLAGS = [[1, 1, 0], [0, 1, 0], [1, 0, 1]]
NAMES = [["a b", "it's"], ["it's"], ["z", "a b"]]


@pytest.fixture
def files(tmp_path):
    return [str(write(tmp_path, f"{n}.jpg")) for n in range(3)]


def labels(pipeline):
    return pipeline.table()["label"].tolist()


@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [
        ("950|1.200|2.500", "1,5|2|3", [950, 1200, 2500]),
        ("1.250|1.500|2.500", "1,5|2|3", [1250, 1500, 2500]),
        ("950|1.200|2.500", "x|y|z", None),
        ("950|1.200|2.000.000", "x|y|z", [950, 1200, 2e6]),
        ("950|1,200|2,500", "1.5|2|3", [950, 1200, 2500]),
        ("950|1 200|2'500", "x|y|z", [950, 1200, 2500]),
        ("1,250|1,500|2", "1,5|2|3", [1.25, 1.5, 2]),
        ("1.250|1.500|2.500", "x|y|z", [1.25, 1.5, 2.5]),
        ("0.250|1.500|2", "1,5|2|3", [0.25, 1.5, 2]),
    ],
)
def test_thousands_go_by_the_whole_file(tmp_path, files, own, other, expected):
    rows = map(";".join, zip(files, own.split("|"), other.split("|"), strict=True))
    manifest = write(tmp_path, "m.csv", "\n".join(["path;label;other", *rows]))
    if expected is None:
        with pytest.raises(gp.DataError, match=r"1\.200 may be 1\.2 or 1200"):
            gp.from_csv(manifest)
    else:
        assert labels(gp.from_csv(manifest).labels("float")) == expected


@pytest.mark.parametrize("separator", [None, ","])
@pytest.mark.parametrize(
    "cells",
    [
        NAMES,
        [*map(tuple, NAMES)],
        [*map(np.array, NAMES)],
        [[*np.array(row)] for row in NAMES],
        [NAMES[0], "it's", '{"choices":["z","a b"]}'],
        FLAGS,
        [*np.array(FLAGS)],
        [[0, 1], [1], [2, 0]],
    ],
)
def test_lists_come_back_from_a_csv(tmp_path, files, cells, separator):
    pd.DataFrame({"path": files, "label": cells}).to_csv(tmp_path / "m.csv", index=False)
    assert labels(gp.from_csv(tmp_path / "m.csv", label_sep=separator)) == FLAGS


def test_equally_long_lists_of_numbers_need_a_mode(files):
    cells = [[0, 2], [1, 2], [2, 0]]
    frame = gp.from_dataframe({0: files, 1: cells}, image=0, label=1)
    with pytest.raises(ValueError, match=r"multi_hot.*float"):
        frame.table()
    assert labels(frame.labels("multi_hot")) == [[1, 0, 1], [0, 1, 1], [1, 0, 1]]
    assert labels(frame.labels("float")) == cells


def test_a_categorical_keeps_its_codes(files):
    grades = pd.Series(pd.Categorical(["mild", "bad", "none"], ["none", "mild", "rare", "bad"]))
    for source in (
        gp.from_dataframe(pd.DataFrame({"path": files, "label": grades})),
        gp.from_files(files, grades),
        gp.from_arrays(np.zeros((3, 1)), grades),
    ):
        assert labels(source) == grades.cat.codes.tolist() == [1, 3, 0]
    halves = pd.Categorical([1, 0.5, 1.5], [1.5, 1, 0.5], ordered=True)
    assert labels(gp.from_dataframe({"path": files, "label": halves})) == [1, 2, 0]


def test_truth_values_are_numbers(files):
    frame = pd.DataFrame({"path": files, "label": [True, False, True]})
    assert labels(gp.from_dataframe(frame).labels("float")) == [1, 0, 1]


def test_paths_from_a_windows_drive_are_found_by_their_ending(tmp_path):
    images(tmp_path, "cat/1.jpg", "dog/1.jpg")
    manifest = write(tmp_path, "m.csv", "path\nC:\\data\\dog\\1.jpg\nC:\\data\\cat\\1.jpg")
    found = gp.from_csv(manifest, label=None).table()["path"].tolist()
    assert found == [f"{tmp_path}/dog/1.jpg", f"{tmp_path}/cat/1.jpg"]


def test_paths_on_windows_are_parted_by_slashes(monkeypatch):
    windows = type("os", (), {"path": ntpath, "PathLike": bytes, "fsdecode": str})
    for module in (listing, yolo_config):
        monkeypatch.setattr(module, "os", windows)
    assert listing.absolute(r"C:\data\images") == "C:/data/images"
    assert yolo_config._normal("C:/data/./images/train") == "C:/data/images/train"
