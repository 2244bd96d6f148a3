"""Parquet files, sequences and frames that hold the images themselves."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import gpupipe as gp
from gpupipe.pipeline import recipe_of
from gpupipe.sources.tables import parquet
from tests.pictures import encode, joined, photo, write
from tests.sources.shard_helpers import example

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

PHOTOS = np.stack([photo(8, 8, n) for n in range(12)])
FILES, LABELS = [encode(each, "PNG") for each in PHOTOS], [n // 6 for n in range(12)]
CELLS = [{"bytes": each, "path": f"{n}.png"} for n, each in enumerate(FILES)]


def saved(path, names=None, **columns):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=3)
    return path


def built(source, **decode):
    return source.decode(8, **decode).batch(4).options(engine="graph").build()


def pixels(source, entry="image"):
    rows = recipe_of(source).source.reader(False).each(source.table()["index"])
    return [np.asarray(Image.open(io.BytesIO(fetch(entry)))) for _, fetch in rows]


def test_parquet_gives_the_batches_of_the_same_files_in_a_folder(tmp_path):
    write(
        tmp_path / "photos",
        {f"{['cat', 'dog'][n // 6]}/{n:02}.png": f for n, f in enumerate(FILES)},
    )
    for n in (0, 1):
        own = slice(7 * n, 7 * n + 7)
        saved(
            tmp_path / f"train-0000{n}-of-00002.parquet",
            ["cat", "dog"],
            image=CELLS[own],
            label=LABELS[own],
        )
    sources = gp.from_parquet(tmp_path), gp.from_folder(tmp_path / "photos")
    ours, theirs = (built(each.shuffle().augment(gp.FlipLeftRight())) for each in sources)
    assert ours.classes == theirs.classes
    np.testing.assert_equal(joined(ours), joined(theirs))
    saved(tmp_path / "test.parquet", image=CELLS, label=LABELS)
    with pytest.raises(ValueError, match="holds the splits test, train"):
        gp.from_parquet(tmp_path)


def test_listing_reads_no_image_and_other_columns_are_fields(tmp_path, monkeypatch):
    masks = [encode(each[..., 0] // 128, "PNG") for each in PHOTOS]
    (tmp_path / "outside.png").write_bytes(FILES[0])
    cells = [{"bytes": None, "path": "outside.png"}, *CELLS[1:]]
    columns = {"kind": [*"ab"] * 6, "age": [None, *range(11)], "xy": [[1.0, 2]] * 12, "raw": FILES}
    path = saved(tmp_path / "a.parquet", img=cells, seg=masks, **columns)
    asked, read = [], pq.ParquetFile.read
    monkeypatch.setattr(
        pq.ParquetFile, "read", lambda f, names: asked.extend(names) or read(f, names)
    )
    source = gp.from_parquet(path, "img", "kind", mask="seg")
    table = source.table()
    assert asked == ["kind", "age", "xy"] and not recipe_of(source).source.held
    assert table["label"].tolist() == [0, 1] * 6 and table["xy"].shape == (12, 2)
    np.testing.assert_equal(table["age"], [np.nan, *range(11)])
    np.testing.assert_array_equal(pixels(source), PHOTOS)
    np.testing.assert_array_equal(pixels(source, "mask"), PHOTOS[..., 0] // 128)
    with pytest.raises(
        gp.DataError, match=r"a\.parquet, row 0: it has no column 'image', but \['img'"
    ):
        gp.from_parquet(path)


def test_large_files_stream_through_a_buffer_and_each_group_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MOST_HELD", 100)
    reads, read = [], parquet.ParquetSource._read
    monkeypatch.setattr(parquet.ParquetSource, "_read", lambda s, g: reads.append(g) or read(s, g))
    source = gp.from_parquet(saved(tmp_path / "a.parquet", image=FILES, label=LABELS))
    loader = built(source.shuffle())
    assert "buffer" in loader.explain() and "many times over" in loader.explain()
    reads.clear()
    epoch = joined(loader.epoch(0))
    assert len(reads) == 4 and not recipe_of(source).source.held
    assert sorted(epoch["index"]) == [*range(12)] != epoch["index"].tolist()
    np.testing.assert_allclose(epoch["image"] * 255, PHOTOS[epoch["index"]], atol=1e-3)
    saved(tmp_path / "a.parquet", image=FILES[::-1] + FILES, label=LABELS * 2)
    with pytest.raises(gp.DataError, match="has changed"):
        joined(loader.epoch(1))


@pytest.mark.parametrize("held", [2**30, 0])
def test_bad_rows_are_named_and_can_be_skipped(tmp_path, monkeypatch, held):
    monkeypatch.setattr(parquet, "_MOST_HELD", held)
    labels, cells = [None, *LABELS[1:]], [*CELLS[:4], None, *CELLS[5:]]
    data = bytearray(saved(tmp_path / "a.parquet", image=cells, label=labels).read_bytes())
    start = pq.read_metadata(tmp_path / "a.parquet").row_group(2).column(0).dictionary_page_offset
    data[start : start + 30] = b"\xff" * 30
    write(tmp_path, {"a.parquet": data, "b.parquet": data[:-9]})
    saved(tmp_path / "c.parquet", image=CELLS[:1])
    source = gp.from_parquet(tmp_path)
    with pytest.raises(gp.DataError, match=r"a\.parquet, row 0: it has no label"):
        built(source)
    with pytest.warns(gp.PipelineWarning, match="Skipped"):
        loader = built(source, on_error="skip")
        assert joined(loader)["index"].tolist() == [1, 2, 3, 5, 9, 10, 11]
    said = {each.path.rpartition("/")[2]: each.reason for each in loader.skipped}
    assert said["a.parquet, row 4"] == "its image is null" and "damaged" in said["a.parquet, row 7"]
    assert "damaged" in said["b.parquet, row 0"] and "no column 'label'" in said["c.parquet, row 0"]


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"image": FILES[n], "label": LABELS[n]},
        lambda n: (CELLS[n], np.int32(LABELS[n])),
        lambda n: (Image.fromarray(PHOTOS[n]), "ab"[LABELS[n]]),
        lambda n: {"image": PHOTOS[n], "label": np.array(LABELS[n])},
        lambda n: example({"image": FILES[n], "label": LABELS[n]}),
    ],
)
def test_a_sequences_rows_in_any_form(row):
    source = gp.from_sequence([*map(row, range(12))])
    assert source.table()["label"].tolist() == LABELS
    np.testing.assert_array_equal(pixels(source), PHOTOS)


class Rows:
    def __init__(self):
        self.read = set()

    def __len__(self):
        return 12

    def __getitem__(self, n):
        self.read.add(n)
        return {"image": FILES[n], "label": LABELS[n], "ratio": 1 / (n - 5)}


def test_given_labels_spare_the_scan_and_a_row_that_raises_is_named():
    source = gp.from_sequence(rows := Rows(), label=LABELS)
    assert rows.read == {0}
    with pytest.raises(gp.DataError, match=r"rows\[5\]: reading it raised ZeroDivisionError"):
        joined(built(source))
    scanned = gp.from_sequence(rows).decode(8, on_error="skip").table()
    assert 5 not in scanned["index"] and scanned["ratio"][0] == -0.2


@pytest.mark.parametrize("cells", [FILES, CELLS])
def test_a_frame_of_bytes(cells):
    frame = {"image": cells, "label": LABELS, "thumbnail": cells, "patient": range(12)}
    source = gp.from_dataframe(frame, image="image")
    assert source.table().keys() == {"index", "path", "label", "patient"}
    np.testing.assert_array_equal(pixels(source), PHOTOS)


def test_classes_reorder_the_datas_own_names(tmp_path):
    saved(tmp_path / "a.parquet", ["dog", "cat"], image=CELLS[:2], label=[0, 1])
    saved(tmp_path / "b.parquet", ["cat", "dog"], image=CELLS[:2], label=[0, 1])
    source = gp.from_parquet(tmp_path, classes=["cat", "dog"])
    assert source.table()["label"].tolist() == [1, 0, 0, 1]
    renamed = gp.from_parquet(tmp_path / "a.parquet", classes=["Hund", "Katze"])
    assert renamed.table()["label"].tolist() == [0, 1]
    with pytest.raises(ValueError, match="lacks 'dog'"):
        gp.from_parquet(tmp_path, classes=["cat", "Hund"])


def test_a_pairs_second_item_may_be_a_mask_or_a_dict():
    mask = np.eye(8, dtype=np.uint8)
    with pytest.raises(gp.DataError, match='mask="mask"'):
        gp.from_sequence([(FILES[0], mask)])
    got = joined(built(gp.from_sequence([(FILES[0], mask)], mask="mask")))
    np.testing.assert_array_equal(got["mask"], [mask])
    rows = [(FILES[0], {"label": n, "v": [n, 2.0], "id": 2**60 + 1 if n else None}) for n in (1, 0)]
    table = gp.from_sequence(rows).table()
    assert table["label"].tolist() == [1, 0] and table["v"].tolist() == [[1, 2], [0, 2]]
    assert table["id"].tolist() == [str(2**60 + 1), ""]


def test_integers_with_no_scale_are_refused():
    with pytest.raises(gp.DataError, match=r"rows\[0\].*uint8"):
        joined(built(gp.from_sequence([PHOTOS[0].astype(np.int64)])))


def test_a_state_is_refused_on_rows_in_another_order():
    rows = [encode(photo(8, 8, n)) for n in range(4)]

    def loader(rows):
        return gp.from_sequence(rows).decode(8).batch(2).options(engine="graph").build()

    state = loader(rows).state()
    loader([*rows]).restore(state)
    with pytest.raises(ValueError, match="data"):
        loader(rows[::-1]).restore(state)
