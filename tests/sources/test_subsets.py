"""Stable splits, groups, folds and `take`."""

import hashlib
import shutil

import numpy as np
import pytest

import gpupipe as gp
from tests.pictures import write

pytestmark = pytest.mark.one_lane

LABELS = np.repeat([0, 1, 2], [60, 33, 7])
ARRAYS = gp.from_arrays(np.zeros((100, 2)), LABELS, patient=np.arange(100) * 7 % 23)


def names(pipeline):
    return {"/".join(path.split("/")[-2:]) for path in pipeline.table()["path"]}


def test_a_stable_split_survives_new_files_and_a_move(tmp_path):
    write(tmp_path / "a", {f"{name}/{n}.jpg": b"" for name in ("cat", "dog") for n in range(200)})
    before = names(gp.from_folder(tmp_path / "a").split(0.8, stable=True)[1])
    assert 60 < len(before) < 100
    assert before != names(gp.from_folder(tmp_path / "a").split(0.8, 1, stable=True)[1])
    shutil.move(tmp_path / "a", tmp_path / "b")
    added = {"cat/00.jpg", *(f"bird/{n}.jpg" for n in range(9))}
    write(tmp_path / "b", dict.fromkeys(added, b""))
    for grown in gp.from_folder(tmp_path / "b"), gp.from_files(tmp_path.glob("b/*/*")):
        assert names(grown.split(0.8, stable=True)[1]) - added == before


def test_stable_splits_never_change():
    high = [n for n in range(100) if hashlib.sha256(b"0 images[%d]" % n).hexdigest()[0] >= "c"]
    assert ARRAYS.split(0.75, stable=True)[1].table()["index"].tolist() == high


def test_a_stable_group_keeps_its_side_when_its_column_changes_type():
    def held_out(patients):
        pipeline = gp.from_arrays(np.zeros((len(patients), 2)), patient=patients)
        return pipeline.split(0.5, group="patient", stable=True)[1].table()["index"].tolist()

    patients = np.arange(200) // 2
    assert held_out(patients) == held_out(patients * 1.0) == held_out(patients.astype(str))
    assert held_out(patients)[1::2] == [n + 1 for n in held_out(patients)[::2]]


@pytest.mark.parametrize("group", [None, "path", lambda row: row["path"][-5]])
def test_repeated_images_stay_on_one_side(tmp_path, group):
    write(tmp_path, {f"{n}.jpg": b"" for n in range(20)})
    with pytest.warns(gp.PipelineWarning, match="more than once"):
        pipeline = gp.from_files([*tmp_path.iterdir()] * 3)
    for train, held_out in [pipeline.split(0.5, group=group), *pipeline.folds(2, group=group)]:
        assert len(names(train)) == len(names(held_out)) == 10
        assert names(train).isdisjoint(names(held_out))


@pytest.mark.parametrize("group", [None, "patient"])
def test_folds_hold_out_each_sample_once_with_the_same_mix(group):
    folds = [[side.table() for side in pair] for pair in ARRAYS.folds(5, group=group)]
    assert sorted(np.concatenate([held["index"] for _, held in folds])) == list(range(100))
    for train, held in folds:
        assert sorted([*train["index"], *held["index"]]) == list(range(100))
        error = np.abs(np.bincount(held["label"], minlength=3) - np.bincount(LABELS) / 5).max()
        assert error < (3 if group else 1)
        assert set(train["patient"]).isdisjoint(held["patient"]) == bool(group)
    other = ARRAYS.folds(5, 1, group)[0][1].table()["index"]
    assert other.tolist() != folds[0][1]["index"].tolist()


def test_as_many_folds_as_groups_leave_one_out():
    assert [len(set(v.table()["patient"])) for _, v in ARRAYS.folds(23, group="patient")] == [
        1
    ] * 23


def test_take_is_stratified_and_nested():
    def taken(*args, **kwargs):
        return ARRAYS.take(*args, **kwargs).table()["index"]

    assert np.bincount(LABELS[taken(30)]).tolist() == [18, 10, 2]
    assert np.bincount(LABELS[taken(per_class=10)]).tolist() == [10, 10, 7]
    assert np.bincount(LABELS[taken(9, 5)]).tolist() == [3, 3, 3]
    assert set(taken(11)) < set(taken(30)) < set(taken(1000)) == set(range(100))
    assert set(taken(30)) != set(taken(30, seed=1))


def test_mistakes_are_named():
    for message, call in {
        "24 groups": lambda: ARRAYS.folds(24, group="patient"),
        "that many samples": lambda: ARRAYS.folds(101),
        "at least 2": lambda: ARRAYS.folds(1),
        "has no group": lambda: ARRAYS.split(0.5, group=lambda row: None),
        "or a tuple": lambda: ARRAYS.split(0.5, group=lambda row: object()),
        "needs a count": ARRAYS.take,
        "Move take": lambda: ARRAYS.batch(2).take(3),
        "needs classes": lambda: ARRAYS.labels("float").take(per_class=2),
    }.items():
        with pytest.raises((TypeError, ValueError, gp.DataError), match=message):
            call()
