import csv
import gzip
import struct
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings

from gpupipe.errors import DataError, PipelineWarning
from gpupipe.sources.shards.tfrecord import tfrecord_source
from gpupipe.sources.shards.tfrecord_scan import _checksum
from tests.damage import damaged, edits
from tests.sources.scratch_files import dense
from tests.sources.shard_helpers import (
    all_shards,
    example,
    payload,
    read,
    records,
    survivors,
    write_records,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tfrecord"


def offset_of(number):
    return sum(16 + len(example(record)) for record in records(range(number)))


def uses_python(source):
    graph = tf.function(lambda: source.stream(tf.constant(0, tf.int64))).get_concrete_function()
    return "PyFunc" in str(graph.graph.as_graph_def())


def test_real_tfds_records(real_data):
    folder = real_data / "records" / "cifar10"
    source = tfrecord_source(folder / "*", classes=(folder / "labels.txt").read_text().split())
    stored = tf.data.TFRecordDataset(sorted(map(str, folder.glob("*.tfrecord"))))
    features = [tf.train.Example.FromString(r.numpy()).features.feature for r in stored]
    assert source.shard_sizes == (128, 128)
    assert read(source) == [f["image"].bytes_list.value[0] for f in features]
    labels = source.labels(None)
    assert dense(labels).tolist() == [f["label"].int64_list.value[0] for f in features]
    assert (labels.classes[7], source.fields["id"][0]) == ("horse", "test_09933")


def test_real_detection_records(real_data):
    folder = real_data / "records" / "raccoon"
    source = tfrecord_source(folder)
    objects = source.objects
    assert (source.size, objects.classes) == (40, ("background", "raccoon"))
    assert objects.relative and set(objects.labels) == {1} and source.labels(None) is None
    rows = list(csv.DictReader((folder / "test_labels.csv").read_text().splitlines()))
    assert len(rows) == len(objects.boxes)
    for i, name in enumerate(source.fields["image/filename"]):
        size = [source.fields["image/width"][i], source.fields["image/height"][i]] * 2
        mine = [row for row in rows if row["filename"] == name]
        expected = [[int(row[key]) for key in ("xmin", "ymin", "xmax", "ymax")] for row in mine]
        boxes = objects.boxes[objects.offsets[i] : objects.offsets[i + 1]]
        np.testing.assert_allclose(boxes * size, expected, atol=0.01)


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_compression_is_told_from_content(tmp_path, compression):
    write_records(tmp_path / "a", records(range(5)))
    write_records(tmp_path / "b", records(range(5, 9)), compression)
    source = tfrecord_source(tmp_path)
    assert survivors(source) == list(range(9))
    assert source.reader(in_sequence=False).seeks == (not compression)
    assert source.needs_python is None and not uses_python(source)
    assert source.name(6) == f"{tmp_path}/b, record 1"


def test_gzip_files_end_to_end(path):
    parts = [write_records(path, records(r), "GZIP").read_bytes() for r in ([0, 1], [2])]
    path.write_bytes(b"".join(parts))
    assert survivors(tfrecord_source(path)) == [0, 1, 2]


def test_imagenet_labels_keep_their_numbers_and_its_boxes_are_no_targets(path):
    common = {"image/encoded": b"x", "image/object/bbox/xmin": [0.1], "image/class/text": b"cat"}
    write_records(path, [{**common, "image/class/label": n} for n in (1000, 1)])
    source = tfrecord_source(path)
    labels = source.labels(None)
    assert (dense(labels).tolist(), len(labels.classes)) == ([1000, 1], 1001)
    assert source.objects is None and list(source.fields) == ["image/class/text"]


def test_tfds_class_names_and_unlabelled_test_splits(path):
    (path.parent / "label.labels.txt").write_text("ant\nbee\ncat\n")
    labels = tfrecord_source(write_records(path, records([1]))).labels(None)
    assert labels.classes == ("ant", "bee", "cat")
    with pytest.warns(PipelineWarning, match="is -1"):
        assert tfrecord_source(write_records(path, records([-1, -1]))).labels(None) is None


def test_other_layouts_need_their_keys(path):
    write_records(path, [{"img": payload(i), "y": i, "seg": b"mask %d" % i} for i in range(3)])
    for arguments in ({}, {"image": "y"}, {"image": "img", "label": "z"}):
        with pytest.raises(ValueError, match=r"\['img', 'seg', 'y'\]"):
            tfrecord_source(path, **arguments)
    source = tfrecord_source(path, "img", "y", mask="seg")
    assert survivors(source) == [0, 1, 2]
    assert read(source, "mask") == [b"mask 0", b"mask 1", b"mask 2"]
    with pytest.warns(PipelineWarning, match="target"):
        tfrecord_source(write_records(path, [{"image": b"x", "target": 1}]))


def test_shards_must_share_a_layout(tmp_path):
    write_records(tmp_path / "a", records([0]))
    write_records(tmp_path / "b", [{"image/encoded": b"x", "label": 1}])
    with pytest.raises(DataError, match="earlier shards"):
        tfrecord_source(tmp_path)


@pytest.mark.parametrize(
    ("stored", "mode", "values"),
    [
        ([b"dog", b"cat"], "int", [1, 0]),
        ([0.5, 2.0], "float", [0.5, 2.0]),
        ([[0.5, 1.0], [2.0, 3.0]], "float", [[0.5, 1], [2, 3]]),
        ([[0, 2], [], [1]], "multi_hot", [[1, 0, 1], [0, 0, 0], [0, 1, 0]]),
        ([[0, 1, 1], [1, 0, 0]], "multi_hot", [[0, 1, 1], [1, 0, 0]]),
    ],
)
def test_kinds_of_label(path, stored, mode, values):
    write_records(path, [{"image": b"x", "label": label} for label in stored])
    labels = tfrecord_source(path).labels(None)
    assert (labels.mode, dense(labels).tolist()) == (mode, values)


def test_ages_do_not_become_classes(path):
    write_records(path, [{"image": b"x", "age": age} for age in (31, 58)])
    with pytest.raises(ValueError, match="classes or measurements"):
        tfrecord_source(path, label="age").labels(None)


def test_fields_are_the_small_scalars(path):
    first = {"patient": b"p1", "n": 2**60 + 1, "index": 5, "list": [1, 2], "big": b"x" * 5000}
    second = {"n": 4, "index": 6, "list": 1, "big": b"x", "score": 0.5}
    write_records(path, [{"image": b"x", "label": 0, **extra} for extra in (first, second)])
    np.testing.assert_equal(
        {key: values.tolist() for key, values in tfrecord_source(path).fields.items()},
        {
            "patient": ["p1", ""],
            "n": [2**60 + 1, 4],
            "stored_index": [5, 6],
            "score": [np.nan, 0.5],
        },
    )


def boxed(corners, **classes):
    keys = (f"image/object/bbox/{key}" for key in ("xmin", "ymin", "xmax", "ymax"))
    return {
        "image/encoded": b"x",
        **{key: [float(box[i]) for box in corners] for i, key in enumerate(keys)},
        **{f"image/object/class/{key}": values for key, values in classes.items()},
    }


def test_boxes(path):
    box = [0.125, 0.25, 0.5, 1]
    good = boxed([box, box], label=[3, 1], text=[b"dog", b"cat"])
    bad = [boxed([b], label=[1]) for b in ([5, 5, 90, 90], [np.nan] * 4, box[::-1])]
    write_records(path, [boxed([]), good, *bad, boxed([box], label=[1, 2])])
    source = tfrecord_source(path)
    assert source.objects.offsets.tolist() == [0, 0, 2, 2, 2, 2, 2]
    assert source.objects.boxes.tolist() == [box, box]
    assert source.objects.labels.tolist() == [3, 1]
    assert source.objects.classes == ("background", "cat", "2", "dog")
    assert list(source.defects) == [2, 3, 4, 5]
    assert tfrecord_source(path, classes=["dog", "cat"]).objects.labels.tolist() == [0, 1]
    with pytest.raises(DataError, match="record 1: the box class 'dog'"):
        tfrecord_source(path, classes=["cat"])


def test_tfds_boxes(path):
    record = {"image": b"x", "objects/bbox": [0.25, 0.125, 1.0, 0.5], "objects/label": [2]}
    objects = tfrecord_source(write_records(path, [record])).objects
    assert (objects.boxes.tolist(), objects.labels.tolist()) == ([[0.125, 0.25, 0.5, 1]], [2])


def test_odd_records_are_defects_that_the_graph_gets_past(path):
    odd = [b"\xff no example", {"image": 7, "label": 9}, {"image": b"x"}, {"label": 9}]
    source = tfrecord_source(write_records(path, [*records([0]), *odd, *records([1])]))
    assert survivors(source) == [0, 1] and not uses_python(source)
    assert list(source.defects.values()) == [
        "it is not a tf.train.Example",
        "it has no image",
        "it has no label ('label')",
        "it has no image",
    ]
    assert source.labels(None).classes == ("0", "1")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("at", "reason"), [(30, "record fails"), (2, "length field fails")])
def test_the_scan_goes_on_after_damage(path, pack, at, reason):
    data = bytearray(write_records(path, records(range(5))).read_bytes())
    data[offset_of(2) + at] ^= 1
    path.write_bytes(pack(data))
    source = tfrecord_source([path, write_records(path.with_name("b"), records([5]))])
    assert survivors(source) == [0, 1, 3, 4, 5]
    assert reason in source.defects[2] and source.name(2) == f"{path}, record 2"
    assert str(path) in source.needs_python and uses_python(source)


@pytest.mark.parametrize("kept", [5, 14, 40])
def test_a_truncated_tail(path, kept):
    data = write_records(path, records(range(5))).read_bytes()
    path.write_bytes(data[: offset_of(3) + kept])
    source = tfrecord_source(path)
    assert survivors(source) == [0, 1, 2]
    assert source.defects == {3: "the file is truncated; the rest is lost"}


def test_truncated_gzip(path):
    path.write_bytes(write_records(path, records(range(50)), "GZIP").read_bytes()[:-200])
    source = tfrecord_source(path)
    assert survivors(source) == list(range(source.size - 1))
    assert "gzip file is truncated" in source.defects[source.size - 1]


@pytest.mark.parametrize(("pack", "length"), [(bytes, 2**29), (gzip.compress, 2**62)])
def test_an_absurd_length_takes_no_memory(path, pack, length):
    data, field = write_records(path, records(range(3))).read_bytes(), struct.pack("<Q", length)
    header = field + struct.pack("<I", _checksum(field))
    path.write_bytes(pack(data[: offset_of(1)] + header + data[offset_of(1) + 12 :]))
    tracemalloc.start()
    source = tfrecord_source(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24 and f"{length:,} bytes" in source.defects[1]
    assert survivors(source) == [0, 2]


@pytest.mark.parametrize(("data", "reason"), [(b"", "no samples"), (b"x" * 99, "not a TFRecord")])
def test_nothing_usable(path, data, reason):
    path.write_bytes(data)
    with pytest.raises(DataError, match=reason):
        tfrecord_source(path)


@pytest.mark.parametrize("compression", ["", "ZLIB"])
@settings(max_examples=6)
@given(changes=edits)
def test_damage_is_never_silent_and_never_mislabels(tmp_path_factory, compression, changes):
    folder = tmp_path_factory.mktemp("shards")
    write_records(folder / "a.tfrecord", records([0]))
    path = write_records(folder / "b.tfrecord", records(range(1, 9)), compression)
    path.write_bytes(damaged(path.read_bytes(), changes))
    source = tfrecord_source(folder)
    assert survivors(source) == list(range(9)) or source.defects


def test_a_shard_that_shrinks_fails_the_stream(path):
    source = tfrecord_source(write_records(path, records(range(3))))
    write_records(path, records(range(2)))
    with pytest.raises(tf.errors.FailedPreconditionError):
        list(all_shards(source))
