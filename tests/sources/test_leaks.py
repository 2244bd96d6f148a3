"""Held-out samples stay held out: as data grows, under a second name, and where it has splits."""

import os

import numpy as np
import pytest

import gpupipe as gp
from tests.sources.scratch_files import images, write
from tests.sources.shard_helpers import write_records

pytestmark = pytest.mark.filterwarnings("ignore:.*more than once")


def paths(pipeline):
    return set(pipeline.table()["path"])


def parts(pipeline):
    """The sides of a split, and then of each fold."""
    return [pipeline.split(0.8), *pipeline.folds(4)]


def test_one_more_file_moves_at_most_one_to_each_side(tmp_path):
    images(tmp_path, *(f"{'bcd'[n % 3]}/{n}.jpg" for n in range(100)))
    train, val = map(paths, gp.from_folder(tmp_path).split(0.8))
    for n in range(30):  # the last ones make a class that takes the first number
        images(tmp_path, f"{'bcd'[n % 2] if n < 25 else 'a'}/0{n}.jpg")
        before, (train, val) = (train, val), map(paths, gp.from_folder(tmp_path).split(0.8))
        assert len(before[0] & val) <= 1 and len(before[1] & train) <= 1
        assert len(train) == int(0.8 * (101 + n) + 0.5)


@pytest.mark.parametrize("kind", ["classes", "floats", "flags", "groups"])
def test_a_hundredth_more_moves_under_a_hundredth(kind):
    draw = np.random.default_rng(0)
    labels = {"floats": draw.random(10_100), "flags": (draw.random((10_100, 6)) < 0.2).astype(int)}
    labels, who = labels.get(kind, draw.integers(50, size=10_100)), draw.integers(3000, size=10_100)

    def held_out(count):
        data = gp.from_arrays(np.zeros((count, 1)), labels[:count], who=who[:count])
        group = "who" if kind == "groups" else None
        sides = data.split(0.8, group=group)[1], data.folds(5, group=group)[2][1]
        return [np.isin(np.arange(10_000), side.table()["index"]) for side in sides]

    # A fold in the middle has a boundary on each side.
    for before, after, most in zip(held_out(10_000), held_out(10_100), (0.01, 0.02), strict=True):
        assert abs(before.mean() - 0.2) < 0.01
        assert (before != after).mean() < most


@pytest.mark.parametrize("stable", [None, True])
def test_folds_hold_each_sample_out_once(stable):
    labels = np.random.default_rng(0).integers(7, size=203)
    folds = gp.from_arrays(np.zeros((203, 1)), labels).folds(5, stable=stable)
    held = [val.table() for _, val in folds]
    assert sorted(np.concatenate([each["index"] for each in held])) == [*range(203)]
    if stable is None:
        assert np.ptp([np.bincount(each["label"], minlength=7) for each in held], axis=0).max() <= 1
        assert np.ptp([len(each["index"]) for each in held]) <= 1


def test_a_file_stays_on_one_side_under_any_name(tmp_path):
    names = [f"{n}.jpg" for n in range(24)]
    files = [images(tmp_path / "real", *names) / name for name in names]
    (tmp_path / "folder").symlink_to("real")
    (tmp_path / "links").mkdir()
    for name in names:
        (tmp_path / "links" / f"x{name}").symlink_to(f"../real/{name}")
    others = [gp.from_folder(tmp_path / name) for name in ("folder", "links")]
    joined = gp.concat(gp.from_files(files), gp.from_files(files[::-1]), *others)
    for sides in [*parts(joined), joined.split(0.5, stable=True)]:
        train, val = ({*map(os.path.realpath, paths(side))} for side in sides)
        assert train.isdisjoint(val) and len(train | val) == 24


def test_overlapping_slices_and_groups_that_share_a_file_stay_together(tmp_path):
    rows = np.zeros((60, 1))
    joined = gp.concat(gp.from_arrays(rows[:40], n=range(40)), gp.from_arrays(rows, n=range(60)))
    for train, val in parts(joined):
        assert set(train.table()["n"]).isdisjoint(val.table()["n"])
    files = [images(tmp_path, f"{n // 2}.jpg") / f"{n // 2}.jpg" for n in range(40)]
    train, val = gp.from_files(files, who=range(40)).split(0.5, group="who")
    assert paths(train).isdisjoint(paths(val))


def test_files_with_one_name_are_told_apart(tmp_path):
    names = [f"{n:03}/scan/{side}.jpg" for n in range(100) for side in ("left", "right")]
    val = gp.from_files([*map(images(tmp_path, *names).joinpath, names)]).split(0.8)[1].table()
    assert 10 < sum(path.endswith("left.jpg") for path in val["path"]) < 30
    assert 70 < val["index"].mean() < 130


@pytest.mark.parametrize(
    "layout",
    [
        ("train/cat", "test/cat"),
        ("seg_train/cat", "seg_test/cat", "seg_pred"),
        ("Training/cat", "Validation/cat"),
        ("Train/cat", "Test_Images/cat"),
        ("train_set/cat", "holdout/cat"),
        ("cat/train", "cat/test", "dog/train"),
    ],
)
def test_a_folder_of_splits_is_refused(tmp_path, layout):
    images(tmp_path, *(f"{folder}/1.jpg" for folder in layout))
    with pytest.raises(ValueError, match="holds the splits"):
        gp.from_folder(tmp_path)
    assert len(paths(gp.from_folder(tmp_path, classes=[]))) == len(layout)


def test_classes_may_be_called_train_or_test(tmp_path):
    images(tmp_path, "train/1.jpg", "test tube/1.jpg", "bus/1.jpg")
    assert gp.from_folder(tmp_path).table()["label"].tolist() == [0, 1, 2]
    images(tmp_path, "test/1.jpg")
    assert len(paths(gp.from_folder(tmp_path, ["bus", "test", "test tube", "train"]))) == 4


def test_a_held_out_folder_is_numbered_as_its_training_folder(tmp_path):
    images(tmp_path, "train/ant/1.jpg", "train/bee/1.jpg", "train/cat/1.jpg", "test/cat/1.jpg")
    assert gp.from_folder(tmp_path / "test").table()["label"].tolist() == [2]


def test_shards_of_several_splits_need_a_pattern(tmp_path):
    for split in ("train", "test"):
        write_records(
            tmp_path / f"x-{split}.tfrecord-00000-of-00001", [{"image": b"BM", "label": 0}]
        )
    with pytest.raises(ValueError, match=r"splits test, train.*\*train\*"):
        gp.from_tfrecord(tmp_path)
    assert len(paths(gp.from_tfrecord(tmp_path / "*"))) == 2


def test_voc_lists_must_be_chosen(tmp_path):
    for name in ("train", "val", "test"):
        write(
            images(tmp_path, f"JPEGImages/{name}.jpg"), f"Annotations/{name}.xml", "<annotation/>"
        )
        write(tmp_path, f"ImageSets/Main/{name}.txt", name)
    with pytest.raises(ValueError, match="splits test, train, val"):
        gp.from_voc(tmp_path)
    sizes = [len(paths(gp.from_voc(tmp_path, split=s))) for s in ("val", ["train", "val"], "all")]
    assert sizes == [1, 2, 3]


def test_splits_may_lie_deeper_or_in_lists(tmp_path):
    for name in ("train", "val"):
        write(images(tmp_path, f"voc/set/{name}/a.jpg"), f"voc/set/{name}/a.xml", "<annotation/>")
        images(tmp_path, f"deep/train_data/images/{name}/a.jpg", f"auto/images/{name[0]}.jpg")
        write(tmp_path, f"deep/train_data/labels/{name}/a.txt", "")
        write(tmp_path, f"auto/labels/{name[0]}.txt", "")
        write(tmp_path, f"auto/autosplit_{name}.txt", f"./images/{name[0]}.jpg")
    for name, reader in {"voc": gp.from_voc, "deep": gp.from_yolo, "auto": gp.from_yolo}.items():
        with pytest.raises(ValueError, match="has the splits"):
            reader(tmp_path / name)
        assert len(paths(reader(tmp_path / name, split="train"))) == 1
