import os

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from tests.pictures import encode, joined, photo, write

JPEG, PNG = encode(photo(96, 96, blur=1)), encode(photo(96, 96), "PNG")
BAD = {
    "empty": (b"", "empty"),
    "truncated JPEG": (JPEG[: len(JPEG) * 6 // 10], "truncated"),
    "overwritten JPEG": (JPEG[:-300] + b"\xff\x42" * 20 + JPEG[-260:], "JPEG"),
    "JPEG header": (JPEG[:160] + b"\0" * 12 + JPEG[172:], "JPEG|size"),
    "truncated PNG": (PNG[:-400], "truncated"),
    "overwritten PNG": (PNG[:200] + b"x" * 50 + PNG[250:], "PNG"),
    "page": (b"<html>Not found</html>", "not an image"),
    "huge JPEG": (encode(photo(200, 200)), "over the limit"),
    "huge PNG": (encode(photo(200, 200), "PNG"), "over the limit"),
    "missing": (None, "missing"),
}
SMALL_CROP = {"size": 4, "fit": gp.RandomResizedCrop(scale=(0.01, 0.02)), "max_pixels": 20_000}


def plain(value):
    return encode(np.full((16, 16, 3), value, np.uint8), "PNG")


def spoil(path, data):
    path.unlink() if data is None else path.write_bytes(data)


def test_the_error_names_the_file_whichever_crop_is_drawn(tmp_path):
    name = os.fsdecode(b"b ]\xe9[.jpg")
    write(tmp_path, {"a.jpg": JPEG, name: JPEG})
    loader = gp.from_folder(tmp_path).decode(**SMALL_CROP).batch(2).build()
    for kind, (data, reason) in BAD.items():
        spoil(tmp_path / name, data)
        with pytest.raises(gp.DataError, match=reason) as caught:
            list(loader)
        assert caught.value.path == str(tmp_path / name), kind
    spoil(tmp_path / name, BAD["truncated JPEG"][0])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\.jpg.*truncated"):
        list(loader.host_dataset())


def test_skipping_keeps_labels_with_their_images_and_lists_the_losses(tmp_path):
    good = {f"{c}/{n}.png": plain(40 * c) for c in range(3) for n in range(5)}
    bad = {f"{n % 3}/{kind}.jpg": data for n, (kind, (data, _)) in enumerate(BAD.items())}
    write(tmp_path, good | dict.fromkeys(bad, JPEG))
    pipeline = gp.from_folder(tmp_path).shuffle().decode(**SMALL_CROP, on_error="skip")
    loader = pipeline.map(lambda s: {**s, "twice": 2 * s["label"]}).batch(4).build()
    for name, data in bad.items():
        spoil(tmp_path / name, data)
    with pytest.warns(gp.PipelineWarning, match=f"Skipped {len(bad)} bad samples"):
        batches = list(loader)
    assert [len(batch["index"]) for batch in batches] == [4, 4, 4, 3]
    batch = joined(batches)
    np.testing.assert_allclose(batch["image"][:, 0, 0, 0] * 255, 40 * batch["label"], atol=1e-3)
    np.testing.assert_array_equal(batch["twice"], 2 * batch["label"])
    assert {each.path for each in loader.skipped} == {str(tmp_path / name) for name in bad}
    assert all(each.reason for each in loader.skipped)
    assert joined(loader.host_dataset(0))["index"].tolist() == batch["index"].tolist()


def test_an_endless_loader_with_nothing_left_does_not_hang():
    pipeline = gp.from_arrays(np.full((3, 4, 4, 3), np.nan)).decode(4, on_error="skip")
    loader = pipeline.repeat().batch(2).build()
    with pytest.raises(gp.DataError, match="3 were skipped"):
        next(iter(loader))
    with pytest.raises(tf.errors.InvalidArgumentError, match="too few samples"):
        next(iter(loader.host_dataset()))


def test_a_dataset_that_shuffles_itself_loses_only_its_bad_sample():
    files = [BAD["overwritten PNG"][0] if n == 7 else plain(n) for n in range(40)]
    stream = tf.data.Dataset.from_tensor_slices((files, range(40))).shuffle(40, seed=1)
    with pytest.warns(gp.PipelineWarning, match="Skipped 1 bad"):
        batch = joined(gp.from_dataset(stream).decode(4, on_error="skip").batch(2).build())
    assert sorted(batch["label"]) == [n for n in range(40) if n != 7]


@pytest.mark.parametrize("kind", ["arrays", "dataset"])
def test_nan_is_named(kind):
    features = np.zeros((10, 5), np.float32)
    features[7, 2] = np.nan
    source = gp.from_arrays(features)
    if kind == "dataset":
        source = gp.from_dataset(tf.data.Dataset.from_tensor_slices(features))
    with pytest.raises(gp.DataError, match=r"\b7\b.*NaN"):
        list(source.batch(4).build())


def test_a_damaged_record_is_named_or_skipped(tmp_path):
    path = str(tmp_path / "shard.tfrecord")
    with tf.io.TFRecordWriter(path) as writer:
        for n in range(6):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(
                b"junk" if n == 1 else plain(n)
            )
            example.features.feature["label"].int64_list.value.append(n)
            writer.write(example.SerializeToString())
    with open(path, "r+b") as file:
        file.seek(-20, os.SEEK_END)
        file.write(b"xx")
    with pytest.raises(gp.DataError, match=r"shard\.tfrecord, record 5"):
        gp.from_tfrecord(path).decode(4).batch(3).build()
    loader = gp.from_tfrecord(path).shuffle(6).decode(4, on_error="skip").batch(3).build()
    with pytest.warns(gp.PipelineWarning, match="Skipped 2"):
        batch = joined(loader)
    assert sorted(batch["label"]) == [0, 2, 3, 4]
    np.testing.assert_allclose(batch["image"][:, 0, 0, 0] * 255, batch["label"], atol=1e-3)
    assert [each.index for each in loader.skipped] == [1, 5]
