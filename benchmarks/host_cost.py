"""What one way of loading costs the host, beside a stand-in GPU that takes no time.

    STAND_IN_FREE_COPIES=1 python -m tests.gpu.stand_in benchmarks/host_cost.py FOLDER WAY

It prints JSON. These are times of the host, and say nothing of a GPU's.
"""

import itertools
import json
import os
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf

import gpupipe as gp

BATCH, FILES, SMALL = 64, 1984, 19840
MEAN, DEVIATION = 0.45, 0.225
AUTOTUNE = tf.data.AUTOTUNE
model_memory = []


def paths():
    found = sorted(map(str, Path(sys.argv[1]).rglob("*.jpg")))
    return list(itertools.islice(itertools.cycle(found), FILES))


def small_images():
    return np.random.default_rng(0).integers(0, 256, (SMALL, 32, 32, 3), np.uint8)


def on_the_card(dataset):
    return iter(dataset.apply(tf.data.experimental.prefetch_to_device("/GPU:0", 2)))


def bare():
    """What any tf.data loop pays for a batch, here one that holds next to nothing."""
    with tf.device("CPU:0"):
        return on_the_card(tf.data.Dataset.from_tensors((np.zeros(BATCH, np.int64),) * 2).repeat())


def hand_written():
    def load(path):
        image = tf.io.decode_jpeg(tf.io.read_file(path), 3)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.shape(image),
            tf.zeros([0, 0, 4]),
            min_object_covered=0.0,
            area_range=(0.08, 1.0),
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.image.resize(tf.slice(image, corner, size), [224, 224])
        image = tf.image.random_flip_left_right(tf.ensure_shape(image, [224, 224, 3]))
        return (image / 255 - MEAN) / DEVIATION

    files = tf.data.Dataset.from_tensor_slices(paths()).shuffle(FILES).repeat()
    return on_the_card(files.map(load, AUTOTUNE).batch(BATCH))


def small_hand_written():
    def augment(image, label):
        image = tf.image.random_crop(tf.pad(image, [[4, 4], [4, 4], [0, 0]]), [32, 32, 3])
        image = tf.cast(tf.image.random_flip_left_right(image), tf.float32)
        return (image / 255 - MEAN) / DEVIATION, label

    with tf.device("CPU:0"):
        rows = tf.data.Dataset.from_tensor_slices((small_images(), np.arange(SMALL) % 10))
    return on_the_card(rows.shuffle(SMALL).repeat().map(augment, AUTOTUNE).batch(BATCH))


def photos(way):
    source = gp.from_files(paths(), np.arange(FILES) % 5).shuffle()
    pipeline = way(source.decode(224, fit=gp.RandomResizedCrop())).batch(BATCH)
    return pipeline.augment(gp.FlipLeftRight(), gp.Normalize()).build()


def small(way):
    pipeline = way(gp.from_arrays(small_images(), np.arange(SMALL) % 10).shuffle()).batch(BATCH)
    return pipeline.augment(gp.RandomCrop(32, 4), gp.FlipLeftRight(), gp.Normalize()).build()


def endless(loader):
    for step, _ in enumerate(loader):
        if step == 1:  # a cache moves to the card only once a model has taken its share
            model_memory.append(tf.zeros([50_000_000]))
    return itertools.chain.from_iterable(itertools.repeat(loader))


def clocks():
    """Seconds by the wall, in all threads, and in those that Python started."""
    own = (each for each in threading.enumerate() if not isinstance(each, threading._DummyThread))
    python = sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in own)
    return np.array([time.perf_counter(), time.process_time(), python])


def iterated(stream, steps):
    for _ in range(3):
        for _ in range(max(steps // 3, 16)):  # what was waiting in buffers
            next(stream)
        before = clocks()
        for _ in range(steps):
            next(stream)
        yield (clocks() - before) / steps
    for _ in range(20):  # beside a slow model every buffer fills, which shows the peak of memory
        held = next(stream)
        time.sleep(0.15)
    del held


def fitted(fit, together=1):
    """With a model that needs neither cuBLAS nor cuDNN, which the stand-in lacks."""

    class Gain(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.gain = self.add_weight(name="gain", shape=[3], initializer="ones")

        def call(self, image):
            return tf.reduce_mean(image * self.gain, [1, 2, 3])

    marks, model = [], Gain()
    model.compile("sgd", lambda y, x: x - tf.cast(y, tf.float32), steps_per_execution=together)
    note = tf.keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: marks.append(clocks()))
    fit(model, epochs=4, verbose=0, callbacks=[note])
    return np.diff(marks, axis=0) / (SMALL // BATCH)


def by_keras(model, **arguments):
    """Batches that are augmented already, so Keras has nothing to do but take them."""
    batch = np.zeros((BATCH, 32, 32, 3), np.float32), np.zeros(BATCH, np.int64)
    with tf.device("CPU:0"):
        dataset = tf.data.Dataset.from_tensors(batch).repeat().prefetch(AUTOTUNE)
    model.fit(dataset, steps_per_epoch=SMALL // BATCH, shuffle=False, **arguments)


def by_gpupipe(way):
    return lambda model, **arguments: gp.fit(model, small(way), **arguments)


def as_it_is(pipeline):
    return pipeline


def cached(where, **settings):
    return lambda pipeline: pipeline.cache(where, **settings)


WAYS = {
    "bare": lambda: iterated(bare(), 2000),
    "hand-written": lambda: iterated(hand_written(), 20),
    "no cache": lambda: iterated(endless(photos(as_it_is)), 31),
    "echo(4)": lambda: iterated(endless(photos(lambda pipeline: pipeline.echo(4))), 64),
    "quality=90": lambda: iterated(endless(photos(cached("memory", quality=90))), 31),
    "memory": lambda: iterated(endless(photos(cached("memory"))), 124),
    "device": lambda: iterated(endless(photos(cached("device"))), 310),
    "auto": lambda: iterated(endless(photos(cached("auto"))), 310),
    "small hand-written": lambda: iterated(small_hand_written(), 300),
    "small arrays": lambda: iterated(endless(small(as_it_is)), 620),
    "small on the device": lambda: iterated(endless(small(cached("device"))), 620),
    "model.fit": lambda: fitted(by_keras),
    "gp.fit": lambda: fitted(by_gpupipe(as_it_is)),
    "gp.fit on the device": lambda: fitted(by_gpupipe(cached("device"))),
    "model.fit, 10 steps a call": lambda: fitted(by_keras, 10),
    "gp.fit, 10 steps a call": lambda: fitted(by_gpupipe(as_it_is), 10),
}


def peak_host_bytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "paths lists some images more than once")
    wall, processor, python = np.median(list(WAYS[sys.argv[2]]()), axis=0) * 1e3
    peak = tf.config.experimental.get_memory_info("GPU:0")["peak"]
    figures = {
        "ms": wall,
        "processor ms": processor,
        "Python ms": python,
        "host MB": peak_host_bytes() / 1e6,
        "device MB": (peak - sum(4 * len(each) for each in model_memory)) / 1e6,
    }
    print(json.dumps(figures), flush=True)
    os._exit(0)  # an endless iterator can take seconds to drop
