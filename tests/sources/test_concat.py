import numpy as np
import pytest

import gpupipe as gp
from tests import numbered
from tests.numbered import plain_png  # noqa: F401
from tests.pictures import write


def arrays(labels, **fields):
    return gp.from_arrays(numbered.pixels(len(labels)), labels, **fields)


@pytest.mark.parametrize(
    "kinds", [("files", "files"), ("files", "tar"), ("records", "gzip tar"), ("arrays", "arrays")]
)
def test_each_sample_has_its_own_pixels_and_label(kinds, tmp_path, plain_png):  # noqa: F811
    parts = []
    for number, kind in enumerate(kinds):
        (folder := tmp_path / str(number)).mkdir()
        parts.append(numbered.source(kind, folder, 6))
        if kind == "files":
            parts[-1] = gp.from_files(sorted(folder.iterdir()), np.arange(6) % 2)
    joined = gp.concat(parts[0].filter(lambda row: row["index"] > 1), parts[1])
    (batch,) = joined.shuffle().decode(4).batch(16).options(engine="graph").build()
    index, red = batch["index"].numpy(), np.rint(batch["image"][:, 0, 0, 0] * 255)
    assert sorted(index) == joined.table()["index"].tolist() == list(range(2, 12))
    assert red.tolist() == (index % 6).tolist()
    assert batch["label"].numpy().tolist() == (index % 2).tolist()


@pytest.mark.one_lane
def test_classes_and_fields_are_matched_by_name():
    first, second = arrays(["dog", "cat"], age=[1, 2]), arrays(["dog", "bird"], weight=[2.0, 3.0])
    table = gp.concat(first, second).table()
    np.testing.assert_equal(
        [table["label"], table["age"], table["weight"]],
        [[2, 1, 2, 0], [1, 2, np.nan, np.nan], [1, 1, 2, 3]],
    )
    flags = gp.concat(first, arrays([["bird", "dog"], []])).table()["label"]
    assert flags.tolist() == [[0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 0, 0]]


def test_boxes_and_their_masks_are_renumbered(tmp_path):
    for name, classes in {"a": "[cat, dog]", "b": "[dog, bird]"}.items():
        square = b"1 0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75"
        files = {"images/0.png": numbered.encoded(1)[0], "labels/0.txt": square}
        write(tmp_path / name, files | {"data.yaml": f"train: images\nnames: {classes}".encode()})
    parts = (gp.from_yolo(tmp_path / name, masks="semantic") for name in "ab")
    loader = gp.concat(*parts).decode(4).batch(2).options(engine="graph").build()
    (batch,) = loader
    assert [loader.classes[n] for n in batch["box_labels"][:, 0]] == ["dog", "bird"]
    assert batch["boxes"].numpy().tolist() == [[[1, 1, 3, 3]]] * 2
    assert batch["mask"][:, 1, :2].numpy().tolist() == [[0, 2], [0, 3]]  # after cat comes dog


@pytest.mark.one_lane
def test_mistakes_are_named(tmp_path):
    named, files = arrays(["cat", "dog"]), numbered.source("files", tmp_path, 2)
    for message, parts in {
        "only numbers": (named, arrays([0, 1])),
        "has no labels": (named, gp.from_arrays(numbered.pixels(2))),
        "Say which": (named, arrays([0.5, 1.5])),
        "of one kind": (named, files),
        r"decode\(\) of one": (named, named.decode(4)),
        r"augment\(\) of one": (named, named.augment(gp.Normalize())),
        "takes pipelines": ([named, named],),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            gp.concat(*parts).table()
