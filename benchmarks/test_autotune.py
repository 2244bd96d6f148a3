"""The tuner against an exhaustive grid and against plain AUTOTUNE, on four workloads."""

import contextlib
import ctypes
import functools
import gc
import itertools
import os
import statistics
import time
from dataclasses import dataclass, replace

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.base import machine
from gpupipe.loader import cursor_of
from gpupipe.plan.settings import AUTOTUNE, Speed
from gpupipe.tools.sample import sample_folder
from gpupipe.tuning.consumers import consumed, consumer
from gpupipe.tuning.rig import Rig
from gpupipe.tuning.running import Limits, running

RUNS, COPIES, LATENCY = 5, 6, 0.02
CELL_SECONDS, FRESH_SECONDS, FRESH_ROUNDS = 0.25, 0.8, 12
GRID = {
    "prefetch": [AUTOTUNE, 1, 4],
    "device_prefetch": [2, 4],
    "num_parallel_calls": [AUTOTUNE, 1, machine.cores(), 2 * machine.cores()],
    "read_threads": [None, 16, 32 * machine.cores()],
    "engine": ["auto", "graph"],
}


@dataclass
class Workload:
    pipeline: gp.Pipeline
    bottleneck: str  # by construction, before tuning
    model: tf.keras.Model | None = None

    @contextlib.contextmanager
    def rig(self):
        with consumer(self.model, None) as step:
            yield Rig(cursor_of(self.pipeline.build()).built, step)


def training(source, size=128, batch=32):
    decoded = source.shuffle().decode(size, fit=gp.RandomResizedCrop())
    return decoded.batch(batch).augment(gp.FlipLeftRight(), gp.Brightness(0.2), gp.Normalize())


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUPIPE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        for path in sample_folder().glob("*/*.jpg"):
            (root / path.parent.name).mkdir(exist_ok=True)
            for copy in range(COPIES):
                os.link(path, root / path.parent.name / f"{copy}{path.name}")
        yield root


def decode_bound(photos, patch):
    return Workload(training(gp.from_folder(photos)), "decode")


def slow_storage(photos, patch):
    """Each read holds its thread for 20 ms first, as a read from a distant server does."""
    read_file = tf.io.read_file

    def wait(path):
        time.sleep(LATENCY)
        return path

    def slow_read(path):
        return read_file(tf.reshape(tf.numpy_function(wait, [path], tf.string), []))

    patch.setattr(tf.io, "read_file", slow_read)
    return Workload(training(gp.from_folder(photos), batch=16), "read")


def model_bound(photos, patch):
    layers = tf.keras.layers
    convolutions = [layers.Conv2D(n, 3, 2, activation="relu") for n in (32, 64, 64)]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(5, activation="softmax")]
    model = tf.keras.Sequential([tf.keras.Input((128, 128, 3)), *convolutions, *head])
    model.compile("adam", "sparse_categorical_crossentropy")
    return Workload(training(gp.from_folder(photos), batch=16), "model", model)


def sorted_records(photos, patch):
    shards = photos.with_name("records")
    if not shards.exists():
        shards.mkdir()
        with tf.io.TFRecordWriter(str(shards / "all.tfrecord.gz"), "GZIP") as writer:
            for label, folder in enumerate(sorted(photos.iterdir())):
                for path in sorted(folder.iterdir()):
                    record = tf.train.Example()
                    record.features.feature["image"].bytes_list.value.append(path.read_bytes())
                    record.features.feature["label"].int64_list.value.append(label)
                    writer.write(record.SerializeToString())
    source = gp.from_tfrecord(shards).shuffle().decode(128, antialias=True)
    source = source.options(auto_cache=False)  # the grid has no cache to compare it with
    return Workload(source.batch(32).augment(gp.FlipLeftRight(), gp.Normalize()), "decode")


@pytest.fixture(params=[decode_bound, slow_storage, model_bound, sorted_records])
def workload(request, photos, monkeypatch):
    return request.param(photos, monkeypatch)


def exhaustive_grid(rig):
    """The best cell, and the seconds that it took to measure each once."""
    values = itertools.product(*GRID.values())
    cells = [replace(rig.built.speed, **dict(zip(GRID, each, strict=True))) for each in values]
    for engine in GRID["engine"]:
        rig.route(replace(rig.built.speed, engine=engine))
    start = time.perf_counter()
    rates = {cell: rig.rate(cell, CELL_SECONDS) for cell in cells}
    seconds = time.perf_counter() - start
    # One run may be luck, so the leaders race again. That is not counted against the grid.
    rates, _ = measured_afresh(rig, sorted(cells, key=rates.get)[-4:], FRESH_ROUNDS // 3)
    return max(rates, key=rates.get), seconds


def measured_afresh(rig, speeds, rounds):
    """Each one's mean rate, and the relative standard error of a ratio of two of them."""
    rates = {speed: [] for speed in speeds}
    for turn in range(rounds):
        for speed in list(rates)[:: -1 if turn % 2 else 1]:
            rates[speed].append(rig.rate(speed, FRESH_SECONDS))
    means = {speed: statistics.geometric_mean(each) for speed, each in rates.items()}
    if len(rates) == 1:
        return means, 0.0
    logs = np.log(list(rates.values()))
    within_rounds = logs - logs.mean(axis=0)  # the machine's drift is the same for all
    variance = within_rounds.var(axis=1, ddof=1).sum() / (len(rates) - 1)
    return means, (2 * variance / rounds) ** 0.5


def test_tuned_settings_match_a_grid_in_a_tenth_of_its_time(benchmark, report, workload):
    with workload.rig() as rig:
        winner, grid_seconds = exhaustive_grid(rig)
    tune = functools.partial(
        gp.autotune, workload.pipeline, workload.model, budget=grid_seconds / 11, save=False
    )
    results = []
    benchmark.pedantic(lambda: results.append(tune().as_json()), rounds=RUNS)
    with workload.rig() as rig:
        plain = rig.timed(rig.built.speed)
        tuned = [replace(Speed(**r["best"]), shuffle_buffer=plain.shuffle_buffer) for r in results]
        winner = rig.timed(winner)
        rates, error = measured_afresh(rig, [plain, winner, *tuned], FRESH_ROUNDS)

    of_grid = [rates[speed] / rates[winner] for speed in tuned]
    of_plain = [rates[speed] / rates[plain] for speed in tuned]
    benchmark.extra_info.update(
        grid_seconds=grid_seconds,
        seconds=[result["seconds"] for result in results],
        startup_seconds=[result["startup_seconds"] for result in results],
        share_of_grid_best=of_grid,
        times_autotune=of_plain,
        standard_error=error,
        bottlenecks=[(result["bottleneck_before"], result["bottleneck"]) for result in results],
        autotune_rate=rates[plain],
        grid_best=str(winner),
        tuned=[result["best"] for result in results],
    )
    report(
        f"{benchmark.name}\n  {min(of_grid):.0%} to {max(of_grid):.0%} of the grid's best, "
        f"{min(of_plain):.2f} to {max(of_plain):.2f} times AUTOTUNE, standard error {error:.0%}"
    )
    assert {result["bottleneck_before"] for result in results} == {workload.bottleneck}
    assert max(result["seconds"] for result in results) <= grid_seconds / 10
    assert min(of_plain) >= 1 - 2 * error
    assert min(of_grid) >= 0.95


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{n}", ctypes.c_size_t) for n in range(10)]


def allocated_bytes():
    """What malloc has handed out. Resident size would also count what it keeps after a free."""
    try:
        mallinfo2 = ctypes.CDLL(None).mallinfo2
    except AttributeError:
        pytest.skip("needs glibc 2.33")
    mallinfo2.restype = MallocInfo
    info = mallinfo2()
    return info.field4 + info.field7  # mapped blocks, and those in the heaps


def held_when_full(rig, speed):
    """What a loader holds once its consumer has paused, and every buffer has filled."""
    route = rig.route(speed)
    rig.rate(speed, 0.05)  # traces the graph
    time.sleep(2)  # for earlier iterators to let go
    gc.collect()
    before = allocated_bytes()
    with running(rig.built.host, speed, Limits(), route) as batches:
        for _ in itertools.islice(consumed(batches, rig.step), 12):
            pass
        time.sleep(1.5)
        return allocated_bytes() - before


def test_predicted_memory_is_within_a_quarter_of_measured(benchmark, report, workload):
    result = gp.autotune(workload.pipeline, workload.model, budget=10, save=False).as_json()
    predicted = {Speed(**trial["settings"]): trial["memory_bytes"] for trial in result["trials"]}
    chosen, largest = Speed(**result["best"]), max(predicted, key=predicted.get)
    with workload.rig() as rig:
        ratios = benchmark.pedantic(
            lambda: [predicted[speed] / held_when_full(rig, speed) for speed in {chosen, largest}]
        )
    benchmark.extra_info.update(predicted_bytes=predicted[chosen], of_measured=ratios)
    report(f"{benchmark.name}\n  {min(ratios):.2f} to {max(ratios):.2f} of measured")
    assert all(0.75 <= ratio <= 1.25 for ratio in ratios)
