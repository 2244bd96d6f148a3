import numpy as np
import pytest

import gpupipe as gp
from tests import numbered
from tests.numbered import plain_png  # noqa: F401

pytestmark = pytest.mark.one_lane


@pytest.fixture
def paths(tmp_path, monkeypatch):
    numbered.write("files", tmp_path, 6)
    monkeypatch.chdir(tmp_path)
    return sorted(tmp_path.iterdir())


def test_a_list_keeps_its_order_labels_and_fields(paths, plain_png):  # noqa: F811
    pipeline = gp.from_files(
        (path.name for path in paths[::-1]),
        ["b", "a"] * 3,
        classes=["b", "a"],
        age=range(6),
        site=np.array(["007", "8"] * 3),
        spot=np.arange(12.0).reshape(6, 2),
    ).filter(lambda row: row["spot"][0] > 0)
    table = pipeline.table()
    assert list(table) == ["index", "path", "label", "age", "site", "spot"]
    assert table["path"].tolist() == [str(path) for path in paths[4::-1]]
    assert table["site"].tolist() == ["8", "007", "8", "007", "8"]
    (batch,) = pipeline.vector("facts", "Age", "spot").decode(4).batch(8).build()
    assert np.rint(batch["image"][:, 0, 0, 0] * 255).tolist() == [4, 3, 2, 1, 0]
    assert batch["label"].numpy().tolist() == table["label"].tolist() == [1, 0, 1, 0, 1]
    expected = np.float32([[n, 2 * n, 2 * n + 1] for n in range(1, 6)])
    np.testing.assert_array_equal(batch["facts"], expected, strict=True)


def test_a_frame_reads_as_the_same_manifest_does(paths, tmp_path):
    frame = {"Path": [p.name for p in paths], "label": [1.0, 0.0] * 3, "weight": [70.5, None] * 3}
    rows = [
        ",".join(str(v or 0) for v in row[:2]) + f",{row[2] or ''}"
        for row in zip(*frame.values(), strict=True)
    ]
    (tmp_path / "m.csv").write_text("\n".join([",".join(frame), *rows]))
    table = gp.from_dataframe(frame).table()
    np.testing.assert_equal(table, gp.from_csv("m.csv").table())
    assert table["label"].dtype == np.int64 and "csv_weight" in table

    lists = [["b", "a"], [], None, ("b",), np.array(["a"]), "a"]
    flags = gp.from_dataframe({"path": paths, "label": lists}).table()["label"]
    assert flags.tolist() == [[1, 1], [0, 0], [0, 0], [0, 1], [1, 0], [1, 0]]


def test_pandas_rows_count_by_position(paths):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"path": paths, "label": pandas.Categorical(list("aabbcc"))})
    frame = frame.assign(age=pandas.array([1, None, 3, 4, 5, 6], "Int64")).iloc[[5, 1, 2]]
    for pipeline in gp.from_dataframe(frame), gp.from_files(frame.path, frame.label, age=frame.age):
        table = pipeline.table()
        assert table["path"].tolist() == [str(paths[n]) for n in (5, 1, 2)]
        np.testing.assert_equal([table["label"], table["age"]], [[2, 0, 1], [6, np.nan, 3]])
    with pytest.raises(gp.DataError, match="is missing"):
        gp.from_files(frame.path, pandas.array(["a", None, "b"], "string"))


def test_a_missing_file_is_a_bad_sample_with_no_row_when_skipped(paths):
    pipeline = gp.from_files([paths[0], "gone.png", None, paths[1]])
    assert pipeline.table()["index"].tolist() == [0, 1, 2, 3]
    assert pipeline.decode(4, on_error="skip").table()["index"].tolist() == [0, 3]


def test_mistakes_are_named(paths):
    ages = gp.from_files(paths, age=[1, np.nan, 3, 4, 5, 6], site=list("abcdef"))
    for message, call in {
        "must be a list of files": lambda: gp.from_files("*.png"),
        "matched no file": lambda: gp.from_files([]),
        "labels has 1 rows": lambda: gp.from_files(paths, [1]),
        "masks in masks=": lambda: gp.from_files(paths, mask=paths),
        "from_arrays": lambda: gp.from_files(np.zeros((2, 4, 4))),
        "nor does any other": lambda: gp.from_files(["gone.png"]),
        r"labels\[1\].*missing": lambda: gp.from_files(paths[:2], ["a", None]),
        "no column 'label'": lambda: gp.from_dataframe({"path": paths}),
        "their lengths": lambda: gp.from_dataframe({"path": paths, "label": [0]}),
        "dict of columns": lambda: gp.from_dataframe("m.csv"),
        "'site' is text": lambda: ages.vector("facts", "site"),
        "already have 'age'": lambda: ages.vector("age", "age"),
        "001.png: its age is missing": ages.vector("facts", "age").decode(4).batch(2).build,
        r"before shard\(\)": ages.shard(0, 2).table,
    }.items():
        with pytest.raises((TypeError, ValueError, gp.DataError), match=message):
            call()
