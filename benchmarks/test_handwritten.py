"""Tuning hand-written datasets against a grid, and how often `compare` cries wolf."""

import itertools
import statistics
import time

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import gpupipe as gp
from gpupipe.base import machine
from gpupipe.tuning.measure import steady_rate

AUTOTUNE, CORES = tf.data.AUTOTUNE, machine.cores()
CALLS = [None, AUTOTUNE, *(times * CORES for times in (1, 2, 4, 8, 16, 32))]
GRID = [*itertools.product(CALLS, [None, AUTOTUNE, CORES], [None, AUTOTUNE, 2, 8])]
CELL_SECONDS, FRESH_SECONDS, FRESH_ROUNDS = 0.5, 0.8, 6


def listing(photos):
    paths = sorted(photos.glob("*/*.jpg"))
    return [*map(str, paths)], np.unique([p.parent.name for p in paths], return_inverse=True)[1]


def decode(path):
    return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (128, 128))


def from_afar(path):
    """Each read holds its thread for 20 ms first, as a read from a distant server does."""

    def wait(name):
        time.sleep(0.02)
        return name

    return decode(tf.reshape(tf.numpy_function(wait, [path], tf.string), []))


def with_pillow(path):
    def load(name):
        return np.asarray(Image.open(name.decode()).convert("RGB").resize((128, 128)), np.float32)

    return tf.ensure_shape(tf.numpy_function(load, [path], tf.float32), [128, 128, 3])


WORKLOADS = {
    "serial decoding": (decode, (None, None, None)),
    "slow storage": (from_afar, (None, None, None)),
    "a Python map": (with_pillow, (None, None, None)),
    "already tuned": (decode, (AUTOTUNE, AUTOTUNE, AUTOTUNE)),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_tuned_dataset_matches_a_grid_in_a_tenth_of_its_time(benchmark, targets, photos, name):
    load, written = WORKLOADS[name]

    def dataset(loading, flipping, ahead):
        made = tf.data.Dataset.from_tensor_slices(listing(photos)[0]).shuffle(1000).repeat()
        made = made.map(load, loading).map(tf.image.random_flip_left_right, flipping).batch(8)
        return made if ahead is None else made.prefetch(ahead)

    def afresh(datasets, rounds):
        turns = [[steady_rate(each, FRESH_SECONDS) for each in datasets] for _ in range(rounds)]
        return [*map(statistics.geometric_mean, zip(*turns, strict=True))]

    start = time.perf_counter()
    rates = {cell: steady_rate(dataset(*cell), CELL_SECONDS) for cell in GRID}
    seconds = time.perf_counter() - start
    # One run may be luck, so the leaders race again. That is not counted against the grid.
    leaders = [dataset(*cell) for cell in sorted(GRID, key=rates.get)[-3:]]
    winner, original = leaders[np.argmax(afresh(leaders, 2))], dataset(*written)
    result = benchmark.pedantic(lambda: gp.autotune(original, budget=seconds / 10.5), rounds=1)
    tuned, best, plain = afresh([result.dataset, winner, original], FRESH_ROUNDS)
    targets(
        {
            f"{name}: of the grid's best": (tuned / best, 0.95),
            f"{name}: of the original": (tuned / plain, 0.95),
            f"{name}: the grid's time": (seconds / result.as_json()["seconds"], 10),
        }
    )


def test_a_faithful_random_port_raises_few_false_alarms(benchmark, report, photos):
    paths, labels = listing(photos)
    images = np.stack([Image.open(path).convert("RGB").resize((40, 40)) for path in paths])
    port = gp.from_arrays(images, labels).shuffle().batch(16).options(engine="graph")
    port = port.augment(gp.RandomCrop(32), gp.FlipLeftRight(), gp.Brightness(0.2))

    def augment(image, label):
        image = tf.image.random_flip_left_right(tf.image.random_crop(image, (32, 32, 3)))
        image = tf.cast(image, tf.float32) / 255 * tf.random.uniform([], 0.8, 1.2)
        return tf.clip_by_value(image, 0, 1), label

    def differences(seed):
        tf.random.set_seed(seed)
        old = tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(len(paths))
        return gp.compare(old.map(augment).batch(16), port.build(seed), 10 + seed % 30).differences

    alarms = benchmark.pedantic(lambda: [*filter(None, map(differences, range(100)))], rounds=1)
    report(f"false alarms in 100 seeds: {len(alarms)} {alarms}")
    assert len(alarms) <= 2
