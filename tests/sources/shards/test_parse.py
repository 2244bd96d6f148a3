"""`from_tfrecord(parse=...)` gives what mapping the parser over the records would."""

import random

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.pipeline import recipe_of
from gpupipe.sources.shards.parser import Parser
from tests.pictures import encode, joined, photo
from tests.sources.shard_helpers import write_records
from tests.sources.shards.test_record_forms import payloads

PHOTOS = np.stack([photo(8, 8, seed) for seed in range(6)])
FILES = [encode(each, "PNG") for each in PHOTOS]
FEATURES = {"png": tf.io.FixedLenFeature([], tf.string), "n": tf.io.FixedLenFeature([], tf.int64)}


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "a.tfrecord", [{"png": f, "n": n} for n, f in enumerate(FILES)])


def parsing(make):
    def parse(record):
        example = tf.io.parse_single_example(record, FEATURES)
        return make(example["png"], example["n"])

    return tf.autograph.experimental.do_not_convert(parse)


def test_files_are_read_by_offset_and_the_rest_is_a_table(path):
    parse = parsing(
        lambda png, n: {"picture": png, "label": n % 2, "patient": n // 2, "weight": 2.0}
    )
    source = gp.from_tfrecord(path, parse=parse, image="picture")
    assert payloads(source) == FILES and recipe_of(source).source.reader(False).unpacking is None
    table = source.table()
    assert (table["label"].tolist(), table["weight"].tolist()) == ([0, 1] * 3, [2] * 6)
    train, val = source.split(0.5, group="patient")
    assert set(train.table()["patient"]).isdisjoint(val.table()["patient"])


def test_files_that_the_parser_makes_and_records_that_are_no_examples(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [tf.io.encode_base64(f).numpy() for f in FILES])
    source = gp.from_tfrecord(path, parse=tf.io.decode_base64)
    assert payloads(source) == FILES
    assert recipe_of(source.decode(8)).decode.dtype == "uint8"


def test_pixels_are_shuffled_cached_and_resumed(path, tmp_path):
    def loader(invert):
        def make(png, n):
            image = tf.io.decode_image(png)
            return {
                "image": 255 - image if invert else image,
                "label": tf.one_hot(n, 9),
                "xy": [n, -n],
            }

        source = gp.from_tfrecord(path, parse=parsing(make)).shuffle().cache(tmp_path / "cache")
        return source.batch(2).options(engine="graph").build()

    first = loader(False)
    epoch = joined(first)
    assert sorted(epoch["index"]) == [*range(6)] != epoch["index"].tolist()
    np.testing.assert_allclose(epoch["image"] * 255, PHOTOS[epoch["index"]], atol=1e-3)
    np.testing.assert_array_equal(epoch["label"], np.eye(9)[epoch["index"]])
    assert epoch["xy"].tolist() == [[n, -n] for n in epoch["index"]] and len(first.classes) == 9
    next(iter(first))
    edited = loader(True)  # whose cache must not hold the older parser's pixels
    edited.restore(first.state())
    rest = joined(edited)
    assert rest["index"].tolist() == joined(first.epoch(1))["index"][2:].tolist()
    np.testing.assert_allclose(rest["image"] * 255, 255 - PHOTOS[rest["index"]], atol=1e-3)


def test_a_random_flip_in_python_is_refused(path):
    def flipped(png, n):
        flip = lambda a: a[:, :: np.random.choice([1, -1])]  # noqa: E731
        image = tf.numpy_function(flip, [tf.io.decode_png(png)], tf.uint8)
        return tf.ensure_shape(image, [None, None, 3]), n

    np.random.seed(0)
    with pytest.raises(ValueError, match="different results"):
        gp.from_tfrecord(path, parse=parsing(flipped))


def test_an_index_is_reused_only_by_the_same_parser(path, monkeypatch):
    def labels(shift):
        parse = parsing(lambda png, n: (png, shift(n)))
        return gp.from_tfrecord(path, parse=parse).table()["label"].tolist()

    looks, look_at, offset = [], Parser.look_at, [0]
    monkeypatch.setattr(Parser, "look_at", lambda *given: looks.append(1) or look_at(*given))
    assert labels(lambda n: n + 1) == labels(lambda n: n + 1) == [1, 2, 3, 4, 5, 6]
    assert len(looks) == 6
    assert labels(lambda n: n + 2)[0] == 2
    for offset[0] in (3, 4):
        assert (
            labels(lambda n: tf.numpy_function(lambda v: v + offset[0], [n], tf.int64))[0]
            == offset[0]
        )


@pytest.mark.parametrize(
    "draw",
    [
        lambda: tf.random.uniform([]),
        lambda: np.random.rand(),
        lambda: float(random.random() < 2),
        lambda: np.random.default_rng().random(),
        lambda: tf.numpy_function(lambda: np.float32(np.random.rand()), [], tf.float32),
    ],
)
def test_a_random_parser_is_refused_with_the_way_out(path, draw):
    with pytest.raises(ValueError, match=r"same draws.*augment"):
        gp.from_tfrecord(path, parse=parsing(lambda png, n: (png, draw())))


def test_a_record_that_fails_is_named_or_skipped(tmp_path):
    records = [{"png": FILES[0], "n": 0}, {"png": b"no image", "n": 1}, {"png": FILES[2]}]
    path = write_records(tmp_path / "a.tfrecord", [*records, {"png": FILES[3], "n": 3}], "GZIP")
    source = gp.from_tfrecord(path, parse=parsing(lambda png, n: (tf.io.decode_png(png, 3), n)))
    with pytest.raises(gp.DataError, match=r"a\.tfrecord, record 1: parse fails on it: .*format"):
        source.batch(2).build()
    with pytest.warns(gp.PipelineWarning, match="Skipped 2"):
        batches = joined(source.decode(8, on_error="skip").batch(2).options(engine="graph").build())
    assert batches["label"].tolist() == [0, 3]
    np.testing.assert_allclose(batches["image"] * 255, PHOTOS[[0, 3]], atol=1e-3)


def test_masks_and_boxes(path):
    parse = parsing(lambda png, n: (png, tf.io.decode_png(png, 3)[..., 0] // 128))
    with pytest.raises(ValueError, match='mask="label"'):
        gp.from_tfrecord(path, parse=parse)
    masks = payloads(gp.from_tfrecord(path, parse=parse, mask="label"), "mask")
    np.testing.assert_array_equal(masks, PHOTOS[..., 0] // 128)

    def boxed(scale):
        return parsing(
            lambda png, n: {"image": png, "boxes": tf.tile([[0, 0, scale, scale]], [n, 1])}
        )

    objects = recipe_of(gp.from_tfrecord(path, parse=boxed(6.0))).source.objects
    assert np.diff(objects.offsets).tolist() == [*range(6)] and not objects.relative
    with pytest.raises(ValueError, match="in pixels"):
        gp.from_tfrecord(path, parse=boxed(0.5))
