"""Records as people write them give the very arrays and labels that went in."""

import json
import zlib

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.pipeline import recipe_of
from tests.pictures import encode, joined, photo
from tests.sources.shard_helpers import write_records

PHOTOS = [photo(12, 10, seed, blur=1.5) for seed in range(4)]
UNEVEN = [each[: 8 + n] for n, each in enumerate(PHOTOS)]
MASKS = [np.uint8(each[..., 0] > 150) * (n > 0) for n, each in enumerate(PHOTOS)]
FILE = encode(PHOTOS[0], "PNG")


def tensor(value):
    return tf.io.serialize_tensor(value).numpy()


def sized(array, keys=("height", "width", "depth")):
    return dict(zip(keys, array.shape, strict=False))


def opened(folder, records, compression="", **given):
    return gp.from_tfrecord(write_records(folder / "a.tfrecord", records, compression), **given)


def payloads(pipeline, entry="image"):
    """Once seeking and streaming are seen to agree."""
    source = recipe_of(pipeline).source
    rows = np.setdiff1d(np.arange(source.size), list(source.defects))
    ways = [[f(entry) for _, f in source.reader(way).each(rows)] for way in (False, True)]
    np.testing.assert_equal(*ways)
    return ways[0]


def assert_arrays(got, expected):
    assert [each.dtype for each in got] == [each.dtype for each in expected]
    np.testing.assert_equal(got, expected)


def as_type(dtype, scale=1, images=PHOTOS):
    return [(each.astype(np.float64) * scale).astype(dtype) for each in images]


UNIT = as_type("float32", 1 / 255)
GREY = [each[..., :1] for each in PHOTOS]
WAYS = {
    "tensor": lambda a: {"image": tensor(a)},
    "tensor with a batch axis": lambda a: {"image": tensor(a[None])},
    "tensor with channels first": lambda a: {"image": tensor(a.transpose(2, 0, 1))},
    "flat tensor": lambda a: {"image": tensor(a.ravel()), **sized(a)},
    "bytes": lambda a: {"image_raw": a.tobytes(), **sized(a)},
    "bytes, no depth": lambda a: {
        "image": a.tobytes(),
        **sized(a, ("image/height", "image/width")),
    },
    "bytes and a shape": lambda a: {"image": a.tobytes(), "shape": list(a.shape)},
    "list": lambda a: {"image": a.ravel().tolist(), **sized(a)},
}


@pytest.mark.parametrize(
    "way, stored, read",
    [
        *[(way, PHOTOS, PHOTOS) for way in WAYS],
        *[(way, UNEVEN, UNEVEN) for way in ("tensor", "bytes", "list")],
        *[(way, UNIT, UNIT) for way in ("tensor", "bytes", "bytes, no depth", "list")],
        ("bytes", as_type("float64", 1 / 255), UNIT),
        ("bytes", as_type("int64"), PHOTOS),
        ("bytes, no depth", as_type("int32", 1, GREY), GREY),
        ("bytes, no depth", *[as_type("uint16", 257)] * 2),
        ("bytes, no depth", *[[np.dstack([each, each[..., :1] | 255]) for each in PHOTOS]] * 2),
        ("list", *[as_type("uint16", 16)] * 2),
        ("tensor", as_type("int16", -4), as_type("float32", -4)),
        ("bytes", [GREY[0], *PHOTOS], [GREY[0].repeat(3, 2), *PHOTOS]),
    ],
    ids=lambda it: it if isinstance(it, str) else it[0].dtype.name,
)
def test_pixels_need_no_argument(tmp_path, way, stored, read):
    assert_arrays(payloads(opened(tmp_path, [WAYS[way](a) | {"label": 0} for a in stored])), read)


def test_a_file_inside_a_tensor_and_one_beside_its_size(tmp_path):
    assert payloads(opened(tmp_path, [{"image": tensor(FILE), "label": 0}] * 2)) == [FILE] * 2
    stated = {"image": FILE, "label": 0, "height": len(FILE), "width": 1}
    assert payloads(opened(tmp_path, [stated] * 2)) == [FILE] * 2


@pytest.mark.parametrize(
    "written, dtype",
    [
        (np.ndarray.tobytes, "uint8"),
        (lambda mask: np.float32(mask).tobytes(), "int32"),
        (lambda mask: np.int64(mask).tobytes(), "int32"),
        (lambda mask: mask.ravel().tolist(), "int32"),
        (lambda mask: tensor(mask > 0), "uint8"),
    ],
)
def test_a_raw_mask_takes_its_images_size_and_is_never_a_class(tmp_path, written, dtype):
    for image in (FILE, tensor(PHOTOS[0])):
        records = [{"image": image, "label": written(mask)} for mask in MASKS]
        source = opened(tmp_path, records, mask="label")
        assert_arrays(payloads(source, "mask"), [mask.astype(dtype) for mask in MASKS])
        assert "label" not in source.table()
    with pytest.raises(gp.DataError, match=r"record 0: its label .* mask='label'"):
        opened(tmp_path, records)


@pytest.mark.parametrize(
    "written",
    [
        *(lambda n, t=t: np.array(n, t).tobytes() for t in ("u1", "i2", "i4", "i8", "f4", "f8")),
        *(lambda n, t=t: np.eye(70, dtype=t)[n].tobytes() for t in ("u1", "i8", "f4")),
        lambda n: np.eye(70)[n].tolist(),
        lambda n: tensor(n),
        lambda n: tensor(np.eye(70)[n]),
        lambda n: b"%d" % n,
    ],
)
def test_a_class_number_in_any_form(tmp_path, written):
    numbers = [0, 10, 32, 65, 9, 1, 69]  # as bytes, several of these are text
    source = opened(tmp_path, [{"image": FILE, "label": written(n)} for n in numbers])
    assert source.labels("int").table()["label"].tolist() == numbers


def test_a_label_for_each_head(tmp_path):
    def labelled(rows):
        return opened(tmp_path, [{"image": FILE, "label": row} for row in rows])

    assert labelled([[1, 2, 2], [3, 0, 1]]).table()["label"].tolist() == [[1, 2, 2], [3, 0, 1]]
    assert labelled([[0, 2], [1, 2]]).table()["label"].tolist() == [[1, 0, 1], [0, 1, 1]]
    either = labelled([[2, 0], [1, 2]])
    with pytest.raises(ValueError, match=r"multi_hot.*float"):
        either.table()
    assert either.labels("float").table()["label"].tolist() == [[2, 0], [1, 2]]
    keyed = opened(tmp_path, [{"image": FILE, "a": n, "b": 5} for n in (2, 3)], label=["b", "a"])
    assert keyed.labels("float").table()["label"].tolist() == [[5, 2], [5, 3]]


@pytest.mark.parametrize(
    "image, stated, advice",
    [
        (photo(29, 29)[..., 0], {}, r"fit: shape=\(29, 29, 1\)\.$"),
        (photo(32, 32), {}, r"shape=\(32, 32, 3\); shape=\(3, 32, 32\).* stored first"),
        (photo(30, 40), {}, r"shape=\(30, 40, 3\)"),
        (np.float32(photo(9, 9) / 255), {}, r'shape=\(9, 9, 3\) with dtype="float32"'),
        (photo(32, 32).transpose(2, 0, 1), sized(photo(32, 32)), r"give shape=\(3, 32, 32\)"),
        (np.int16(PHOTOS[0]) - 100, sized(PHOTOS[0]), 'dtype="int16"'),
        (np.float16(UNIT[0]), sized(PHOTOS[0]), 'dtype="float16"'),
    ],
)
def test_what_the_record_does_not_tell_is_asked_for(tmp_path, image, stated, advice):
    with pytest.raises(gp.DataError, match=advice):
        opened(tmp_path, [{"image": image.tobytes(), "label": 0, **stated}] * 2)


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_uneven_arrays_reach_batches_and_a_misfit_is_named(tmp_path, compression):
    records = [
        {"image": a.tobytes(), "seg": a[..., 0].tobytes(), "label": n, **sized(a)}
        for n, a in enumerate(UNEVEN)
    ]
    records[1]["height"] += 1
    source = opened(tmp_path, records, compression, mask="seg")
    loader = source.shuffle().decode(8, fit=gp.Patch(), on_error="skip").batch(2)
    with pytest.warns(gp.PipelineWarning, match="record 1: its image has 270 bytes"):
        batches = joined(loader.options(engine="graph").build())
    assert sorted(batches["label"]) == [0, 2, 3]
    np.testing.assert_array_equal(np.round(batches["image"][..., 0] * 255), batches["mask"])
    for image, n in zip(batches["mask"], batches["label"], strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(UNEVEN[n][..., 0], (8, 8))
        assert (windows == image).all((2, 3)).any()


def feature(kind, **content):
    name = f"tensorflow_datasets.core.features.{kind}"
    return {"pythonClassName": name, kind[0].lower() + kind[1:]: content}


def described(folder, features, records, info=None):
    document = feature("FeaturesDict", features=features)
    (folder / "features.json").write_text(json.dumps(document))
    (folder / "dataset_info.json").write_text(json.dumps(info or {}))
    write_records(folder / "set-train.tfrecord-00000-of-00001", records)
    return gp.from_tfrecord(folder)


def shaped(kind, *sides, **content):
    return feature(kind, shape={"dimensions": [*map(str, sides)]}, **content)


def test_tfds_encodings(tmp_path):
    scan = np.int16(PHOTOS[0]) - 100
    stored = shaped("Tensor", -1, -1, 3, dtype="int16", encoding="zlib")
    records = [
        {"scan/value": zlib.compress(a.tobytes()), "scan/shape": [*a.shape]}
        for a in (scan, scan[1:])
    ]
    got = payloads(described(tmp_path, {"scan": stored}, records))
    assert_arrays(got, [np.float32(scan), np.float32(scan[1:])])

    listed = {"image": shaped("Tensor", 12, 10, 3, dtype="uint8", encoding="none")}
    got = payloads(described(tmp_path, listed, [{"image": a.ravel().tolist()} for a in PHOTOS]))
    assert_arrays(got, PHOTOS)

    depths = [np.ascontiguousarray(each[: 9 + n, :, :1]) for n, each in enumerate(UNIT)]
    records = [{"image": encode(each.view(np.uint8), "PNG")} for each in depths]
    got = payloads(
        described(tmp_path, {"image": shaped("Image", -1, -1, 1, dtype="float32")}, records)
    )
    assert_arrays(got, depths)


def test_tfds_says_which_keys_to_read_and_how_many_classes_and_records_there_are(tmp_path):
    features = {
        "img": shaped("Image", 12, 10, 3, dtype="uint8"),
        "coarse": feature("ClassLabel", numClasses="2"),
        "fine": feature("ClassLabel", numClasses="7"),
    }
    info = {"supervisedKeys": {"tuple": {"items": [{"featureKey": "img"}, {"featureKey": "fine"}]}}}
    records = [{"img": FILE, "coarse": 1, "fine": n} for n in (2, 4)]
    labels = recipe_of(described(tmp_path, features, records, info)).source.labels(None)
    assert (labels.values.tolist(), len(labels.classes)) == ([2, 4], 7)
    info["splits"] = [{"name": "train", "shardLengths": ["3"]}]
    with pytest.raises(gp.DataError, match=r"has 2 records, but dataset_info\.json says 3"):
        described(tmp_path, features, records, info)


def test_tfds_boxes_have_their_names_and_no_crowds(tmp_path):
    (tmp_path / "objects-label.labels.txt").write_text("person\nbicycle\ncar\n")
    boxes = {"objects/bbox": [0.0, 0, 1, 1, 0, 0, 0.5, 0.25], "objects/label": [0, 1]}
    records = [{"image": FILE, **boxes, "objects/is_crowd": each} for each in ([1, 0], [0, 0])]
    objects = recipe_of(opened(tmp_path, records)).source.objects
    assert objects.classes == ("person", "bicycle", "car")
    assert (objects.offsets.tolist(), objects.labels.tolist()) == ([0, 1, 3], [1, 0, 1])
    assert objects.boxes[0].tolist() == [0, 0, 0.25, 0.5]
    assert len(recipe_of(opened(tmp_path, records, crowd=True)).source.objects.boxes) == 4


def test_a_missing_shard_and_brackets_in_a_folders_name(tmp_path, monkeypatch):
    (folder := tmp_path / "run [2024] {a,b}").mkdir()
    monkeypatch.chdir(folder)
    for n in (1, 3):
        write_records(f"train-{n:05}-of-00003", [{"image": FILE, "label": n}])
    with pytest.raises(gp.DataError, match="lacks train-00002-of-00003"):
        gp.from_tfrecord(folder)
    with pytest.warns(gp.PipelineWarning, match="without train-00002-of-00003"):
        assert gp.from_tfrecord("train-*").table()["label"].tolist() == [1, 3]
    write_records("train-00002-of-00003", [{"image": FILE, "label": 2}])
    for pattern in (".", "train-{00001..00003}-*"):
        assert gp.from_tfrecord(pattern).table()["label"].tolist() == [1, 2, 3]
