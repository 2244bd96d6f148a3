"""Caches, echoes and the plain pipeline, from real photographs to batches of 64.

Each has a random resized crop, a flip and normalisation, and races hand-written tf.data.
"""

import os
import statistics
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import tensorflow as tf

import gpupipe as gp
from benchmarks.peers import others, tf_data
from gpupipe.loader import cursor_of

DATA = Path(__file__).parents[2] / "shared" / "data"
CROP, FINISH = gp.RandomResizedCrop(), (gp.FlipLeftRight(), gp.Normalize())
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")


def repeated(folder, times):
    for path in DATA.glob("flowers/*/*.jpg"):
        (folder / path.parent.name).mkdir(exist_ok=True)
        for number in range(times):
            (folder / path.parent.name / f"{number}-{path.name}").symlink_to(path)
    return folder


@pytest.fixture(scope="module")
def flowers(tmp_path_factory):
    """1,600 files, which is 25 whole batches."""
    return repeated(tmp_path_factory.mktemp("flowers"), 4)


@pytest.fixture(scope="module")
def cifar(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar")
    with tarfile.open(DATA / "cifar10" / "subset.tgz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def cropped(folder, size=224):
    return gp.from_folder(folder).shuffle().repeat().decode(size, fit=CROP)


def finished(pipeline, batch=64):
    return pipeline.batch(batch, "drop").augment(*FINISH).build()


def after_one_epoch(loader, kept_share=None):
    if kept_share is not None:
        kept = cursor_of(loader).built.plan.filling
        kept.room = int(kept_share * kept.size * kept.sample_bytes)
    for _ in loader.epoch(0):
        pass
    return lambda: loader


def test_against_the_peers(race, targets, report, flowers):
    plain, echoed = finished(cropped(flowers)), finished(cropped(flowers).echo(4))
    jpegs = finished(cropped(flowers).cache(quality=90))
    hand_written = tf_data.crop_flip_normalize(flowers, tf_data.decode_all)
    expert = tf_data.crop_flip_normalize(flowers, tf_data.decode_window)
    own_cache = tf_data.with_its_own_cache(flowers)
    contenders = {
        "hand-written": lambda: hand_written,
        "no cache": lambda: plain,
        'cache("auto")': after_one_epoch(finished(cropped(flowers).cache("auto"))),
        "cache(quality=90)": lambda: jpegs,
        "echo(4)": lambda: echoed,
        "expert's tf.data": lambda: expert,
        "tf.data with cache()": lambda: own_cache,
        "DALI": others.dali(flowers, rotate=False),
    }
    rates = race(others.installed(contenders), 2.5)
    smaller = 1600 * 336 * 336 * 3 / cursor_of(jpegs).built.plan.cache.used
    least = {'cache("auto")': 5, "cache(quality=90)": 2, "echo(4)": 3.5, "no cache": 1.8}
    ratios = {name: (rates[name] / rates["hand-written"], least[name]) for name in least}
    targets(ratios | {"raw bytes over the JPEGs'": (smaller, 6)})


def test_the_host_half(race, targets, flowers):
    limit, loader = tf_data.decoding_alone(flowers), finished(cropped(flowers))
    rates = race({"gpupipe": loader.host_dataset, "decoding alone": lambda: limit})
    targets({"decoding alone": (rates["gpupipe"] / rates["decoding alone"], 0.75)})


def test_room_for_half(race, targets, flowers):
    auto = cropped(flowers).cache("auto")
    rates = race({f"room for {n:.0%}": after_one_epoch(finished(auto), n) for n in (0, 0.5)})
    targets({"room for none": (rates["room for 50%"] / rates["room for 0%"], 1.4)})


def test_the_first_epoch(benchmark, targets, flowers):
    pipelines = {"plain": cropped(flowers), "auto": cropped(flowers).cache("auto")}
    seconds = {name: [] for name in pipelines}

    def one_round():
        for name, pipeline in pipelines.items():
            loader, start = finished(pipeline), time.perf_counter()
            for _ in loader.epoch(0):
                pass
            seconds[name].append(time.perf_counter() - start)

    benchmark.pedantic(one_round, rounds=3)
    plain, auto = map(statistics.median, seconds.values())
    targets({"an uncached first epoch": (plain / auto, 0.7)})


@pytest.mark.parametrize("batch", [64, 256])
def test_small_files(race, targets, cifar, tmp_path, monkeypatch, batch):
    monkeypatch.setattr(tf_data, "BATCH", batch)
    monkeypatch.setenv("GPUPIPE_CACHE_DIR", str(tmp_path))
    folder = cifar / "train"
    on_device = gp.from_folder(folder).shuffle().repeat().decode(32).batch(batch, "drop")
    script = on_device.augment(gp.RandomResizedCrop(32), *FINISH)
    untuned, in_decoder = script.build(), finished(cropped(folder, 32), batch)
    gp.autotune(script, budget=10)
    hand_written = tf_data.crop_flip_normalize(folder, tf_data.decode_all, 32)
    own_cache = tf_data.with_its_own_cache(folder, 32)
    contenders = {
        "hand-written": lambda: hand_written,
        "crop in decode": lambda: in_decoder,
        "crop in augment": lambda: untuned,
        "the same after autotune": after_one_epoch(script.build()),
        "tf.data with cache()": lambda: own_cache,
    }
    rates = race(contenders, 1.5)
    least = {"crop in decode": 1.2, "crop in augment": 1.2, "the same after autotune": 6}
    targets({name: (rates[name] / rates["hand-written"], least[name]) for name in least})


# A child's `ru_maxrss` starts at its parent's, so the peak comes from /proc.
GROWTH = """
import sys, psutil, gpupipe as gp
pipeline = gp.from_folder(sys.argv[1]).shuffle().decode(224, fit=gp.RandomResizedCrop())
pipeline = pipeline.cache("auto").batch(32).augment(gp.Normalize())
loader = pipeline.options(ram_budget="500MB").build()
before = psutil.Process().memory_info().rss
for batch in (batch for _ in range(2) for batch in loader):
    pass
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak.split()[1]) * 1024 - before)
"""


def test_memory_at_ten_times_the_data(benchmark, targets, report, tmp_path_factory):
    def growth(times):
        command = [sys.executable, "-c", GROWTH, repeated(tmp_path_factory.mktemp("data"), times)]
        return int(subprocess.run(command, env=os.environ, capture_output=True, check=True).stdout)

    once, tenfold = benchmark.pedantic(lambda: (growth(1), growth(10)), rounds=1)
    report(
        f"peak growth under a budget of 500 MB: {once / 1e6:.0f} MB, then {tenfold / 1e6:.0f} MB"
    )
    targets({"the budget over the growth": (500e6 / tenfold, 1)})


def test_accuracy_after_equal_steps(benchmark, report, cifar):
    """Both end far above chance. Which is ahead is reported, and not asserted."""
    layers, steps = tf.keras.layers, 600
    train = gp.from_folder(cifar / "train").shuffle().repeat().decode(32)
    test = gp.from_folder(cifar / "test").decode(32).batch(200).augment(gp.Normalize()).build()

    def trained(echo, seed):
        tf.keras.utils.set_random_seed(seed)
        convolutions = [layers.Conv2D(n, 3, 2, "same", activation="relu") for n in (24, 48, 64)]
        head = [layers.Flatten(), layers.Dense(10, "softmax")]
        model = tf.keras.Sequential([layers.Input((32, 32, 3)), *convolutions, *head])
        model.compile(
            tf.keras.optimizers.Adam(2e-3), "sparse_categorical_crossentropy", metrics=["acc"]
        )
        loader = (
            train.echo(echo).batch(64, "drop").augment(gp.RandomCrop(32, 4), *FINISH).build(seed)
        )
        start = time.perf_counter()
        gp.fit(model, loader, steps_per_epoch=steps, verbose=0)
        return time.perf_counter() - start, gp.evaluate(model, test, verbose=0)[1]

    runs = benchmark.pedantic(
        lambda: {n: [trained(n, s) for s in range(3)] for n in (1, 4)}, rounds=1
    )
    for echo, results in runs.items():
        listed = ", ".join(f"{accuracy:.1%} in {seconds:.1f} s" for seconds, accuracy in results)
        report(f"echo({echo}) after {steps} steps: {listed}")
        assert min(accuracy for _, accuracy in results) > 0.25
