"""A Keras step brings its own batches, and takes several steps in a call."""

import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tensorflow.python.framework import config

import gpupipe as gp
from gpupipe.loader import cursor_of
from tests import calls, numbered
from tests.training import keras_models as tiny
from tests.training.keras_models import classifier, keras

IMAGES = np.random.default_rng(0).integers(0, 256, (46, 4, 4, 3), np.uint8)
LABELS = np.arange(46) % 3
pytestmark = pytest.mark.filterwarnings("ignore:The loader augments at random")


def loader_of(cache=None, remainder="keep", **options):
    pipeline = gp.from_arrays(IMAGES, LABELS).shuffle()
    pipeline = pipeline.cache(cache) if cache else pipeline
    flipped = pipeline.batch(4, remainder).augment(gp.FlipLeftRight())
    return flipped.options(engine="graph", **options).build()


def by_keras(loader, steps, model=None):
    model = model or classifier()
    batches = [batch for epoch in range(3) for batch in loader.epoch(epoch)]
    for batch in batches[:steps]:
        model.train_on_batch(batch["image"].numpy(), batch["label"].numpy())
    return model


@pytest.fixture(scope="module")
def two_epochs():
    return by_keras(loader_of(), 24)


def watching(loader, seen):
    callback = keras.callbacks.Callback()
    callback.on_train_batch_end = lambda batch, logs: seen.append(
        (batch, loader.state()["step"] or 12)
    )
    return callback


@pytest.mark.parametrize("cache", [None, "device", "auto"])
@pytest.mark.parametrize("together", [1, 5])
def test_it_trains_as_keras_does_from_every_cache(cache, together, two_epochs):
    loader, model, seen = (
        loader_of(cache, device="CPU:1"),
        classifier(steps_per_execution=together),
        [],
    )
    gp.fit(model, loader, epochs=2, verbose=0, callbacks=[watching(loader, seen)])
    tiny.assert_same_weights(model, two_epochs)
    ends = [*range(together, 12, together), 12]
    assert seen == [(end - 1, end) for end in ends] * 2
    if cache == "auto":
        assert cursor_of(loader).built.promotion._cache.store is not None
    plain = loader_of()
    assert_allclose(gp.evaluate(model, loader, verbose=0), gp.evaluate(model, plain, verbose=0))
    assert_allclose(gp.predict(model, loader, verbose=0), gp.predict(model, plain, verbose=0))


@pytest.mark.parametrize("cache", [None, "device"])
@pytest.mark.parametrize("together", [1, 3])
def test_a_call_takes_its_steps_and_there_is_no_other(cache, together):
    loader, model = (
        loader_of(cache, "drop", device="CPU:1"),
        classifier(steps_per_execution=together),
    )
    gp.fit(model, loader, verbose=0)
    marks = {}
    with calls.counted() as made:
        note = keras.callbacks.Callback()
        note.on_train_batch_begin = lambda batch, logs=None: marks.update({batch: len(made)})
        gp.fit(model, loader, verbose=0, callbacks=[note])
    assert len(made[marks[3] : marks[9]]) == 6 // together, made[marks[3] : marks[9]]


@pytest.mark.parametrize("cache", [None, "device"])
def test_a_call_stops_where_steps_per_epoch_says(cache):
    loader, model = loader_of(cache, device="CPU:1"), classifier(steps_per_execution=5)
    gp.fit(model, loader, epochs=2, steps_per_epoch=7, verbose=0)
    tiny.assert_same_weights(model, by_keras(loader, 14))
    assert (loader.state()["epoch"], loader.state()["step"]) == (1, 2)


@tiny.mirrors
@pytest.mark.parametrize("cache", [None, "device"])
def test_replicas_take_several_steps_in_a_call(cache):
    loader = loader_of(cache, "drop", device="CPU:1")
    # A process can have collective ops for only one group of devices, and other tests use three.
    summed = tf.distribute.ReductionToOneDevice()
    with tf.distribute.MirroredStrategy(["CPU:1", "CPU:2"], summed).scope():
        model = classifier(steps_per_execution=4)
    gp.fit(model, loader, epochs=2, verbose=0)
    tiny.assert_same_weights(model, by_keras(loader, 22))


@pytest.mark.parametrize(("together", "trained"), [(1, 6), (4, 5)])
def test_a_bad_sample_leaves_the_model_and_the_position_in_step(together, trained):
    images = IMAGES / np.float32(255)
    sound = gp.from_arrays(images.copy(), LABELS).batch(4).build()
    images[25] = np.nan
    loader, model = (
        gp.from_arrays(images, LABELS).batch(4).build(),
        classifier(steps_per_execution=together),
    )
    with pytest.raises(gp.DataError, match=r"images\[25\]"):
        gp.fit(model, loader, verbose=0)
    assert (loader.state()["step"], loader.state()["sample"]) == (trained, 4 * trained)
    tiny.assert_same_weights(model, by_keras(sound, trained))


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("together", [1, 4])
def test_a_file_that_fails_within_a_call_is_skipped_and_no_other(together, tmp_path):
    paths = [tmp_path / f"{n:03}.png" for n in range(23)]
    numbered.write("files", tmp_path, 23)
    pipeline = gp.from_files(paths, LABELS[:23]).decode(4, on_error="skip").batch(3)
    loader, model = pipeline.build(), classifier(steps_per_execution=together)
    paths[10].unlink()  # reading it fails the graph, and the careful one takes over
    gp.fit(model, loader, epochs=2, verbose=0)
    assert [each.index for each in loader.skipped] == [10]
    tiny.assert_same_weights(model, by_keras(loader, 16))


def test_the_models_own_error_is_not_taken_for_the_inputs():
    def loss(labels, probabilities):
        with tf.control_dependencies([tf.debugging.assert_less(tf.shape(labels)[0], 0, "mine")]):
            return tf.reduce_mean(probabilities)

    with pytest.raises(tf.errors.InvalidArgumentError, match="mine"):
        gp.fit(classifier(loss, jit_compile=False), loader_of(remainder="pad"), verbose=0)


def test_seeded_dropout_is_the_same_whether_or_not_the_cache_moves():
    def trained(cache):
        keras.utils.set_random_seed(0)
        model = classifier(first=[keras.layers.Dropout(0.5, seed=1)])
        gp.fit(model, loader_of(cache, device="CPU:1"), epochs=2, verbose=0)
        return model

    tiny.assert_same_weights(trained("auto"), trained(None), atol=0)


def test_waiting_is_still_timed_under_determinism():
    def slowly(sample):
        wait = tf.numpy_function(lambda n: time.sleep(0.002) or n, [sample["index"]], tf.int64)
        return sample | {"label": sample["label"] + 0 * tf.reshape(wait, [])}

    loader, monitor = gp.from_arrays(IMAGES, LABELS).map(slowly).batch(4).build(), gp.InputMonitor()
    tf.config.experimental.enable_op_determinism()
    try:
        gp.fit(classifier(), loader, epochs=2, verbose=0, callbacks=[monitor])
    finally:
        config.disable_op_determinism()
    assert 0 < monitor.epochs[1]["input_wait"] <= 1


def test_a_callback_that_moves_the_loader_adds_no_step():
    loader, model = loader_of(), classifier(steps_per_execution=4)
    start, rewind = loader.state(), keras.callbacks.Callback()
    rewind.on_train_batch_begin = lambda batch, logs=None: batch == 4 and loader.restore(start)
    gp.fit(model, loader, steps_per_epoch=8, verbose=0, callbacks=[rewind])
    assert int(model.optimizer.iterations.numpy()) == 8 and loader.state()["step"] == 3


@pytest.mark.parametrize(("cache", "together"), [(None, 5), ("device", 1), ("device", 5)])
def test_a_shard_with_no_sample_left_repeats_its_latest(cache, together):
    pipeline = gp.from_arrays(IMAGES[:33], LABELS[:33]).shard(1, 2)
    pipeline = (pipeline.cache(cache) if cache else pipeline).batch(4, "pad")
    model, expected = classifier(steps_per_execution=together), classifier()
    gp.fit(model, pipeline.options(device="CPU:1").build(), verbose=0)
    for rows in [*np.arange(1, 33, 2).reshape(4, 4), [25]]:
        expected.train_on_batch(IMAGES[rows] / np.float32(255), LABELS[rows])
    tiny.assert_same_weights(model, expected)


def test_an_eager_step_has_the_next_batch_augmented_meanwhile():
    augmented, overlapped = threading.Semaphore(0), []

    def noted(images):
        tf.numpy_function(augmented.release, [], [])
        return images

    class Waiter(tf.keras.Model):
        def train_step(self, data):
            overlapped.append(augmented.acquire(timeout=5))
            return {}

    pipeline = gp.from_arrays(np.zeros((4, 8, 8, 3), np.uint8), [0, 1, 0, 1]).batch(1)
    loader = pipeline.augment(gp.Lambda(noted)).options(engine="graph", device="CPU:0").build()
    model = Waiter()
    model.compile("sgd", run_eagerly=True)
    while augmented.acquire(blocking=False):  # any trial run's
        pass
    # The first batch's own turn is taken here, so each step waits for its successor's.
    first = tf.keras.callbacks.LambdaCallback()
    first.on_train_batch_begin = lambda step, logs=None: step or augmented.acquire(timeout=5)
    gp.fit(model, loader, steps_per_epoch=3, callbacks=[first], verbose=0)
    assert overlapped == [True] * 3
