import csv
import io
import shutil
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupipe.errors import DataError, PipelineWarning
from gpupipe.sources.files.csv import csv_source
from gpupipe.sources.files.delimited import read_table
from gpupipe.sources.selection import filter_rows
from gpupipe.sources.text import read_text
from tests.sources.scratch_files import dense, images, no_stray_warnings, read_back, write

pytestmark = no_stray_warnings

PLAIN = "path,label,patient,dose\nd/1.jpg,café,007,1.5\nd/2.jpg,bar,12,2\n"


@pytest.fixture
def manifest(tmp_path):
    images(tmp_path, "d/1.jpg", "d/2.jpg", "d/3.jpg")
    return lambda content, **options: csv_source(write(tmp_path, "m.csv", content), **options)


@pytest.mark.parametrize(
    "content",
    [
        *(PLAIN.encode(e) for e in ["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
        *(PLAIN.replace(",", separator) for separator in [";", "\t", "|", " , "]),
        *(PLAIN.replace("\n", end) for end in ["\r\n", "\r", "\n\n,,,\n", ",\n"]),
        PLAIN.replace(",", ";").replace("1.5", "1,5"),
        PLAIN.replace("path,label,patient", '"Path" , LABEL,Patient '),
        PLAIN.replace("d/", ".\\d\\"),
        PLAIN.replace(".jpg", ""),
        PLAIN.strip(),
        unicodedata.normalize("NFD", PLAIN),
        "sep=,\nImages, by path and label\n\n" + PLAIN,
        "# " + PLAIN,
        PLAIN.replace("d/2", "\ufeffpath,label,patient,dose\nd/2"),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(manifest, content):
    source = manifest(content)
    labels = source.labels(None)
    assert read_back(source) == ["d/1.jpg", "d/2.jpg"]
    assert (labels.classes, dense(labels).tolist()) == (("bar", "café"), [1, 0])
    fields = {name: column.tolist() for name, column in source.fields.items()}
    assert fields == {"patient": ["007", "12"], "dose": [1.5, 2]}


@pytest.mark.parametrize("text", ["°C", "£", "½", "aÉbÈ", "猫"])
def test_short_utf_8_is_not_taken_for_windows_1252(tmp_path, text):
    (tmp_path / "a").write_bytes(text.encode())
    assert read_text(str(tmp_path / "a")) == text


def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path):
    text = '<?xml version="1.0" encoding="gbk"?><name>猫</name>'
    (tmp_path / "a").write_bytes(text.encode("gbk"))
    assert read_text(str(tmp_path / "a")) == text


def test_a_legacy_encoding_is_read_with_a_warning(manifest):
    with pytest.warns(PipelineWarning, match="Windows-1252"):
        assert manifest(PLAIN.encode("cp1252")).labels(None).classes == ("bar", "café")


@given(
    st.lists(st.tuples(*[st.text('ab ,;|\t"\n猫', max_size=5)] * 2), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_python_writes_is_read_back(tmp_path_factory, rows, separator, quoting):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting)
    writer.writerows([("x", "path", "y"), *((x, "1.jpg", y) for x, y in rows)])
    path = write(tmp_path_factory.getbasetemp(), "round-trip.csv", text.getvalue())
    table = read_table(str(path), [("path", "")])
    assert [table.cells("x"), table.cells("y")] == [
        [c.strip() for c in each] for each in zip(*rows, strict=True)
    ]


def test_fields_are_typed_only_where_nothing_is_lost(manifest):
    source = manifest(
        ",path,n,gap,uid,Weight,n\n0,d/1.jpg,-3,,12345678901234567891,70,a\n1,d/2.jpg,4,2,1,80,b\n",
        label=None,
    )
    kinds = {name: column.dtype.kind for name, column in source.fields.items()}
    assert kinds == {
        "column_1": "i",
        "n": "i",
        "gap": "f",
        "uid": "O",
        "csv_weight": "i",
        "n_7": "O",
    }
    np.testing.assert_array_equal(source.fields["gap"], [np.nan, 2])
    assert source.labels(None) is None
    kept = filter_rows(source, None, np.arange(2), lambda row: row["path"].endswith("2.jpg"))
    assert kept.tolist() == [1]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("path,label\nd/1.jpg,b | a\nd/2.jpg,\nd/3.jpg,b", {"label_sep": "|"}),
        ("path,label\nd/1.jpg,b  a\nd/2.jpg\nd/3.jpg,b", {"label_sep": " "}),
        ("path,label\nd/1.jpg,\"['b', 'a']\"\nd/2.jpg,[]\nd/3.jpg,['b']", {"label_sep": ","}),
        ("path,B,A\nd/1.jpg,1,1.0\nd/2.jpg,0,FALSE\nd/3.jpg,yes,0", {"label": ["a", "b"]}),
        ("path,x,y\nd/1.jpg,b,a\nd/2.jpg,,\nd/3.jpg,b,", {"label": ["x", "y"]}),
    ],
)
def test_several_classes(manifest, content, options):
    labels = manifest(content, **options).labels(None)
    assert (labels.mode, labels.classes) == ("multi_hot", ("a", "b"))
    assert dense(labels).tolist() == [[1, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize(("column", "ages"), [("label", [34, 61, 20]), ("Age (years)", [1, 0, 2])])
def test_ages_do_not_become_classes(manifest, column, ages):
    rows = "".join(f"d/{i}.jpg,{age}\n" for i, age in enumerate(ages, 1))
    source = manifest(f"path,{column}\n{rows}", label=column)
    with pytest.raises(ValueError, match=r'\.labels\("float"\)'):
        source.labels(None)
    assert source.labels("float").values.tolist() == ages


@pytest.mark.parametrize(
    "cells",
    [("1,200.25", "−0.5"), ("1.200,25", "-0,5"), ("1\xa0200,25", "-5e-1"), ("１２００.25", "-.5")],
)
def test_numbers_as_spreadsheets_write_them(manifest, cells):
    source = manifest("path;label\nd/1.jpg;{}\nd/2.jpg;{}".format(*cells))
    assert source.labels(None).values.tolist() == [1200.25, -0.5]


def test_one_odd_cell_does_not_turn_numbers_into_text_unnoticed(manifest):
    with pytest.warns(PipelineWarning, match="row 3: '#DIV/0!'"):
        source = manifest("path,label,x\nd/1.jpg,1.5,1\nd/2.jpg,inf,#DIV/0!\nd/3.jpg,2,3")
    with pytest.raises(ValueError, match="'inf' is not one"):
        source.labels(None)


def test_a_comma_that_may_mark_thousands_is_not_guessed(manifest):
    with pytest.raises(ValueError, match="'1,500' is not one"):
        manifest("path;label\nd/1.jpg;1,500\nd/2.jpg;900").labels(None)


def test_missing_files_are_named_with_their_row(manifest, tmp_path):
    source = manifest(
        "Title\npath,seg\nd/1.jpg,d/3.jpg\n\nd/9.jpg,d/3.jpg\nd/2.jpg,d/8.png\nd/3.jpg,",
        label=None,
        mask="seg",
    )
    assert source.name(1) == f"{tmp_path}/d/9.jpg ({tmp_path}/m.csv, row 5)"
    assert "does not exist" in source.defects[1]
    assert "d/8.png" in source.defects[2]
    assert "blank" in source.defects[3]
    assert read_back(source, "mask") == ["d/3.jpg", "", "", ""]


def test_where_paths_start(manifest, tmp_path):
    odd = ["d/a\\b.jpg", unicodedata.normalize("NFD", "d/é.jpg"), "outside.jpg"]
    images(tmp_path, *odd)
    content = f"path label\na\\b.jpg x\né.jpg x\n{tmp_path}/outside.jpg x\n"
    assert read_back(manifest(content, root=tmp_path / "d")) == odd


def test_the_fingerprint_survives_a_move(manifest, tmp_path, tmp_path_factory):
    before = manifest(PLAIN).fingerprint()
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "data")
    assert csv_source(moved / "m.csv").fingerprint() == before
    assert manifest(PLAIN.replace("007", "008")).fingerprint() != before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no rows"),
        (b"PK\3\4\0\0", "not a text file"),
        (PLAIN.encode("utf-16-be"), "no byte order mark"),
        ("file;kind\nd/1.jpg;a", "no column 'path'. Its header has 'file', 'kind'.*image="),
        ("path\nd/1.jpg", "label=None"),
        ("path,label,Label\nd/1.jpg,a,b", "two columns"),
        ("path,label\nd/1.jpg,a\nd/2.jpg,a,b", "row 3: has more cells"),
        ('path,label\nd/1.jpg,"a\nd/2.jpg,b', "row 2: has a quote"),
        ("path,label\nd/1.jpg,a\n\nd/2.jpg, ", "row 4: the label is missing"),
        ("path,label\n1.jpg,a", "root="),
    ],
)
def test_a_broken_manifest_says_where_and_why(manifest, content, message):
    with pytest.raises(DataError, match=message):
        manifest(content)


def test_a_real_table_of_boxes(real_data, tmp_path):
    path = real_data / "records/raccoon/test_labels.csv"
    rows = list(csv.DictReader(path.read_text().splitlines()))
    images(tmp_path, *(row["filename"] for row in rows))
    with pytest.warns(PipelineWarning, match="more than once"):
        source = csv_source(path, image="filename", label="class", root=tmp_path)
    assert source.fields["xmin"].tolist() == [int(row["xmin"]) for row in rows]
