"""Each pair on the guide to porting gives the same data, with the code as the page has it."""

import re
from pathlib import Path
from unittest import mock

import pytest
import tensorflow as tf
from tensorflow import keras

import gpupipe as gp
from tests.pictures import encode, photo, write

PAGE = (Path(__file__).parents[2] / "docs/guides/port.md").read_text("utf-8")
OLD = re.findall(r"^```py\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
NEW = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)[1:]
FEATURES = {
    "image": tf.io.FixedLenFeature([], tf.string),
    "label": tf.io.FixedLenFeature([], tf.int64),
}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = {f"{n % 2}/{n}.jpg": encode(photo(48, 64, n)) for n in range(64)}
    write(tmp_path / "photos", photos)
    (tmp_path / "records").mkdir()
    with tf.io.TFRecordWriter("records/train-0") as writer:
        for name, content in photos.items():
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(content)
            example.features.feature["label"].int64_list.value.append(int(name[0]))
            writer.write(example.SerializeToString())
    keras.utils.set_random_seed(0)
    yield
    tf.random.set_seed(None)


def parse_and_augment(record):
    example = tf.io.parse_single_example(record, FEATURES)
    image = tf.image.resize(tf.io.decode_jpeg(example["image"], 3), (32, 32)) / 255
    return tf.image.random_flip_left_right(image), example["label"]


def run(code, up_to, **more):
    """The names that a block defines before the line that starts to train."""
    script = Path(f"example_{len([*Path().glob('*.py')])}.py")
    script.write_text(code := code[: code.index(up_to)], "utf-8")
    names = {"gp": gp, "tf": tf, "keras": keras, "model": mock.Mock(), "FEATURES": FEATURES}
    names |= {"folder": "photos", **more}
    exec(compile(code, str(script.resolve()), "exec"), names)
    return names


def keras_layers():
    return run(OLD[0], "model.fit")["train"], run(NEW[0], "gp.fit")["train"]


def image_data_generator():
    generator = keras.preprocessing.image.ImageDataGenerator
    old = run(OLD[1], "model.fit", ImageDataGenerator=generator)["flow"]
    return old, run(NEW[1], "gp.fit")["train"]


def estimator():
    return run(OLD[2], "tf.estimator")["input_fn"], run(NEW[2], "def train")["records"]


def queue_runners():
    def input_fn():
        code = OLD[3].replace("20_000, 10_000", "200, 100")
        names = run(code, "with tf.Session", tf=tf.compat.v1, parse_and_augment=parse_and_augment)
        return names["images"], names["labels"]

    return input_fn, run(NEW[2], "def train")["records"]


PAIRS = [keras_layers, image_data_generator, estimator, queue_runners]


@pytest.mark.parametrize("pair", PAIRS)
def test_a_port_gives_the_same_data(pair):
    assert len(PAIRS) == len(OLD)
    old, new = pair()
    result = gp.compare(old, new.options(engine="graph"))
    assert result.same, result.differences
