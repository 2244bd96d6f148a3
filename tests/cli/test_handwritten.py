import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import gpupipe as gp

CODE = """
import numpy as np, tensorflow as tf, gpupipe as gp
IMAGES = np.random.default_rng(0).integers(0, 255, (24, 8, 8, 3), np.uint8)
def input_fn(batch_size, mode="eval"):
    dataset = tf.data.Dataset.from_tensor_slices((IMAGES / 255, np.arange(24) % 3))
    dataset = dataset.batch(batch_size)
    return dataset.shuffle(9) if mode == "train" else dataset
def port(batch_size):
    return gp.from_arrays(IMAGES, np.arange(24) % 3).batch(batch_size).options(engine="graph")
other = port(6)
streamed = gp.from_dataset(tf.data.Dataset.from_tensor_slices(IMAGES)).batch(4)
"""


@pytest.fixture(autouse=True)
def code(tmp_path):
    (tmp_path / "train.py").write_text(CODE)


def test_check_takes_arguments_and_exits_1_for_a_mistake_in_the_data(gpupipe):
    check = ("check", "train.py:input_fn", "--arg", "batch_size=4")
    assert gpupipe(*check).code == 0
    wrong = gpupipe(*check, "--arg", "mode=train", "--json")
    assert wrong.code == 1
    assert [(m["kind"], m["where"]) for m in wrong.json["mistakes"]] == [
        ("fixed-batches", "train.py:7")
    ]
    assert "'batch_size'. Give it with --arg" in gpupipe(*check[:2]).err
    assert "takes no argument 'size'" in gpupipe(*check, "--arg", "size=1").err


def test_bench_times_a_datasets_own_stages(gpupipe):
    ran = gpupipe("bench", "train.py:input_fn", "--arg", "batch_size=4", "--seconds", 0.1, "--json")
    assert ran.json["bottleneck"] == "batch at train.py:6"


def test_compare_exits_1_for_a_difference_and_draws(gpupipe, monkeypatch):
    monkeypatch.setattr("gpupipe.tools.comparing.compare._SECONDS_A_TURN", 0.02)
    old, size = "train.py:input_fn", ("--arg", "batch_size=4")
    same = gpupipe("compare", old, "train.py:port", *size, "--out", "a.png", "--json")
    assert (same.code, same.json["same"], Image.open("a.png").format) == (0, True, "PNG")
    assert same.json["speedup"] > 0
    other = gpupipe("compare", old, "train.py:other", *size)
    assert other.code == 1
    assert "shape: A batch had 4 samples, and now has 6." in other.out


def test_raw_records_take_a_shape_stay_small_and_race_hand_written_code(gpupipe):
    with tf.io.TFRecordWriter("raw.tfrecord") as writer:
        for number in range(16):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(bytes([number]) * 144)
            writer.write(example.SerializeToString())
    checked = gpupipe("check", "raw.tfrecord")
    assert "--shape" in checked.out + checked.err
    assert len((checked.out + checked.err).splitlines()) < 8
    options = ("--shape", "12x12x1", "--batch", 8, "--seconds", 0.1, "--compare")
    ran = gpupipe("bench", "raw.tfrecord", *options)
    assert "typical recipe, at 12 × 12 in batches of 8" in ran.out
    assert "the hand-written pipeline's speed" in ran.out


def test_the_hand_written_peer_reads_arrays_and_datasets():
    from gpupipe.pipeline import recipe_of
    from gpupipe.plan.plan import Plan
    from gpupipe.tools.bench.compare import hand_written

    images = np.full((6, 9, 9), 124, np.uint8)
    for source in (
        gp.from_arrays(images),
        gp.from_dataset(tf.data.Dataset.from_tensor_slices(images)),
    ):
        batches = hand_written(Plan(recipe_of(source.decode(8).batch(4))), "/device:CPU:0")()
        pixels, _ = next(iter(batches))
        assert pixels.shape == (4, 8, 8, 3)
        assert float(pixels[0, 4, 4, 0]) == pytest.approx((124 / 255 - 0.485) / 0.229, abs=1e-3)
