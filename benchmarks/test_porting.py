"""What it costs to keep the old data: a parser, TensorFlow's pixels, and AutoAugment."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from tests.sources.shard_helpers import write_records

AUTOTUNE, BATCH = tf.data.AUTOTUNE, 64
FEATURES = {
    "image": tf.io.FixedLenFeature([], tf.string),
    "label": tf.io.FixedLenFeature([], tf.int64),
}
SCAN = """
import re, sys, gpupipe as gp
from benchmarks.test_porting import pixels
gp.from_tfrecord(sys.argv[1], parse=pixels)
# Not getrusage, whose peak a child inherits.
print(int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) // 1024)
"""


def encoded(record):
    example = tf.io.parse_single_example(record, FEATURES)
    return example["image"], example["label"]


def pixels(record):
    image, label = encoded(record)
    return tf.io.decode_jpeg(image, 3), label


@pytest.fixture(scope="module")
def examples(photos):
    files = sorted(photos.glob("*/*.jpg"))[:1000]
    return [{"image": file.read_bytes(), "label": n % 5} for n, file in enumerate(files)]


@pytest.fixture(scope="module")
def shard(examples, tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("porting") / "a.tfrecord", examples)


def stream(pipeline):
    return pipeline.repeat().build().__iter__


def test_a_parser_costs_little(shard, race, targets):
    def batches(**given):
        decoded = gp.from_tfrecord(shard, **given).shuffle().decode(224, like="tensorflow")
        return stream(decoded.batch(BATCH))

    rates = race(
        {"built in": batches(), "files": batches(parse=encoded), "pixels": batches(parse=pixels)}
    )
    targets({f"a parser of {k}": (rates[k] / rates["built in"], 0.9) for k in ("files", "pixels")})


def test_a_scans_memory_does_not_grow_with_the_pixels(examples, tmp_path, targets, report):
    paths = [write_records(tmp_path / f"{n}.tfrecord", examples * n) for n in (1, 10)]
    small, large = (int(subprocess.check_output([sys.executable, "-c", SCAN, p])) for p in paths)
    report(f"  {small} MB for {len(examples):,} records, and {large} MB for ten times as many")
    targets({"the smaller scan's memory over the larger's": (small / large, 0.95)})


@pytest.mark.parametrize("fit", ["stretch", "shorter"])
def test_tensorflows_pixels_are_no_slower_than_by_hand(shard, fit, race, targets):
    def prepare(record):
        image, label = pixels(record)
        if fit == "stretch":
            return tf.image.resize(image, [224, 224]) / 255, label
        sides = tf.shape(image)[:2] * 256 // tf.reduce_min(tf.shape(image)[:2])
        return tf.image.resize_with_crop_or_pad(
            tf.image.resize(image, sides), 224, 224
        ) / 255, label

    by_hand = tf.data.TFRecordDataset(str(shard)).repeat().map(prepare, AUTOTUNE).batch(BATCH)
    options = {"fit": "crop", "shorter": 256} if fit == "shorter" else {}
    ours = gp.from_tfrecord(shard).decode(224, like="tensorflow", **options).batch(BATCH)
    host = ours.repeat().build().host_dataset(0).__iter__  # all that is left to do beside a GPU
    rates = race(
        {
            "tf.data": by_hand.prefetch(AUTOTUNE).__iter__,
            "gpupipe": stream(ours),
            "its host half": host,
        }
    )
    targets({"like tensorflow": (rates["gpupipe"] / rates["tf.data"], 1)})


@pytest.mark.parametrize("engine", ["xla", "graph"])
def test_auto_augment_beside_rand_augment(engine, race, targets):
    batch = {
        "image": tf.constant(np.random.default_rng(0).integers(0, 256, (BATCH, 224, 224, 3), "u1"))
    }

    def calls(policy):
        augmenter = gp.Augmenter(gp.FlipLeftRight(), policy, engine=engine)
        return lambda: (augmenter(batch, seed) for seed in range(2**30))

    policies = {name: gp.AutoAugment(name) for name in ("imagenet", "cifar10", "svhn")}
    rates = race(
        {name: calls(each) for name, each in {"rand": gp.RandAugment(), **policies}.items()}
    )
    targets({name: (rates[name] / rates["rand"], 0.67) for name in policies})
