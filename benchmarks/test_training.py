"""Whether a model waits for its input, and whether a long run stays as it began."""

import gc
import statistics
import time

import numpy as np
import psutil
import pytest
import tensorflow as tf

import gpupipe as gp

keras = tf.keras


class Sleeper(keras.Model):
    """Its step takes time but no CPU, like one on a GPU."""

    def __init__(self, seconds, is_eager):
        super().__init__()
        self.seconds = seconds
        self.compile("sgd", run_eagerly=is_eager, jit_compile=False)

    def train_step(self, data):
        if tf.executing_eagerly():
            time.sleep(self.seconds)
        else:
            tf.numpy_function(lambda _: time.sleep(self.seconds), [data[0][0, 0, 0, 0]], [])
        return {}


def seconds_of(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@pytest.fixture(scope="module")
def photo_loader(photos):
    """On the host, all of its work is in the feeder, and none hides in the step."""
    pipeline = gp.from_folder(photos).shuffle().decode(224, fit=gp.RandomResizedCrop()).batch(32)
    pipeline = pipeline.augment(gp.FlipLeftRight(), gp.Rotate(15), gp.Normalize())
    return pipeline.options(device="CPU:0").build()


@pytest.mark.parametrize("loop", ["fit", "eager fit", "custom"])
def test_a_step_of_1_25_times_the_pipeline_waits_under_2_percent(
    benchmark, report, photo_loader, loop
):
    steps = len(photo_loader)
    passes = [seconds_of(lambda: sum(1 for _ in photo_loader)) for _ in range(2 + 50 // steps)]
    step = 1.25 * statistics.median(passes[1:]) / steps
    epochs, monitor = max(3, round(8 / (step * steps))), gp.InputMonitor()
    model = Sleeper(step, loop == "eager fit")

    def run():
        if loop != "custom":
            return gp.fit(model, photo_loader, epochs=epochs, callbacks=[monitor], verbose=0)
        for _ in range(epochs):
            for _ in monitor.watch(photo_loader):
                time.sleep(step)

    gp.fit(model, photo_loader, steps_per_epoch=1, verbose=0)  # and leaves the buffers empty
    benchmark.pedantic(run)
    shares = np.array([each["input_wait"] for each in monitor.epochs])
    lengths = steps * step / (1 - shares)
    # The first epoch also starts the pipeline, once: its share only says how short this run is.
    running, whole = (np.average(shares[n:], weights=lengths[n:]) for n in (1, 0))
    start = shares[0] * lengths[0]
    benchmark.extra_info.update(waited=running, with_start=whole, start_seconds=start)
    report(
        f"{loop}: {epochs} epochs of {steps} steps of {step * 1e3:.0f} ms waited {running:.2%}, "
        f"or {whole:.2%} with the first epoch's {start:.2f} s. "
        f"The run took {benchmark.stats['max'] / (epochs * steps * step):.2f} times its steps"
    )
    assert running < 0.02


@pytest.fixture
def tiny():
    rng = np.random.default_rng(0)
    source = gp.from_arrays(rng.integers(0, 256, (320, 32, 32, 3), np.uint8), np.arange(320) % 4)
    train = source.shuffle().batch(48).augment(gp.FlipLeftRight(), gp.Rotate(15)).build()
    layers = [
        keras.layers.Conv2D(8, 3, 2),
        keras.layers.Flatten(),
        keras.layers.Dense(4, "softmax"),
    ]
    model = keras.Sequential([keras.Input((32, 32, 3)), *layers])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model, train, source.batch(128).build()


def test_300_epochs_keep_their_time_memory_and_threads(benchmark, report, tiny):
    model, train, validation = tiny
    process, marks = psutil.Process(), []

    def mark(epoch, logs):
        marks.append((time.perf_counter(), process.memory_info().rss / 1e6, process.num_threads()))

    given = {"callbacks": [keras.callbacks.LambdaCallback(on_epoch_end=mark)], "verbose": 0}
    gc.collect()
    benchmark.pedantic(
        lambda: gp.fit(model, train, epochs=300, validation_data=validation, **given)
    )
    ends, *rest = np.array(marks).T
    columns = (np.diff(ends) * 1e3, *rest)
    early, late = ([statistics.median(c[part]) for c in columns] for part in np.s_[30:80, -50:])
    for unit, first, last in zip(("ms an epoch", "MB", "threads"), early, late, strict=True):
        report(f"300 epochs: {first:.0f} then {last:.0f} {unit}")
    assert late[0] < 1.2 * early[0]
    assert late[1] < early[1] + 20
    assert late[2] <= early[2] + 1  # the validation's feeder may or may not have ended yet


def test_the_monitor_costs_under_1_percent_of_a_tiny_models_epoch(benchmark, report, tiny):
    """Timed apart, since two runs of the same training differ by more than 1%."""
    model, train, _ = tiny
    gp.fit(model, train, verbose=0)
    epoch = seconds_of(lambda: gp.fit(model, train, epochs=20, verbose=0)) / 20
    monitor = gp.InputMonitor()
    benchmark(lambda: list(monitor.watch(range(len(train)))))
    share = benchmark.stats["median"] / epoch
    report(f"the monitor: {share:.2%} of an epoch of {len(train)} steps and {epoch * 1e3:.0f} ms")
    assert share < 0.01
