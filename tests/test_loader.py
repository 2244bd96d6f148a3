import functools
import gc
import itertools
import multiprocessing
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.base import lanes
from gpupipe.errors import warn
from gpupipe.loader import cursor_of
from gpupipe.plan.checks import checked
from tests.pictures import encode, graph_nodes, joined, numbered, photo, planned, write

IMAGES, LABELS = numbered(10)
SHUFFLED = gp.from_arrays(IMAGES, LABELS).shuffle()


def order(batches):
    return joined(batches)["index"].tolist()


def feeders():
    return {thread for thread in threading.enumerate() if thread.name == "gpupipe-feeder"}


def test_the_opening_example_runs_on_real_photographs(real_data):
    train, _ = gp.from_folder(real_data / "flowers").split(0.8)
    train = train.shuffle().decode(224, fit=gp.RandomResizedCrop()).batch(64)
    loader = train.augment(gp.FlipLeftRight(), gp.Rotate(15), gp.Normalize()).build(seed=0)
    batch = joined(loader)
    assert batch["image"].shape == (320, 224, 224, 3) and batch["image"].dtype == np.float32
    assert abs(batch["image"].mean()) < 0.6 and 0.8 < batch["image"].std() < 1.6
    assert np.bincount(batch["label"]).tolist() == [64] * 5
    np.testing.assert_array_equal(batch["label"], batch["index"] // 80)
    assert loader.classes[0] == "daisy" and len(loader) == 5
    assert 'engine "xla"' in loader.explain()


def test_each_for_is_the_next_epoch_also_after_a_break():
    loader = SHUFFLED.batch(4).build()
    expected = [order(loader.epoch(n)) for n in range(4)]
    assert order(loader) == expected[0]
    assert order(itertools.islice(loader, 1)) == expected[1][:4]
    assert order(loader) == expected[2]
    assert order(loader) == expected[3] != expected[2]


def test_repeat_runs_the_epochs_together():
    loader = SHUFFLED.repeat().batch(4).build()
    expected = [index for n in range(3) for index in order(loader.epoch(n))]
    assert order(itertools.islice(loader, 9)) == expected == order(loader.host_dataset().take(9))
    with pytest.raises(TypeError, match="endless"):
        len(loader)


@pytest.mark.parametrize("by_sample", [False, True])
@pytest.mark.parametrize(
    ("remainder", "sizes"), [("keep", [4, 4, 2]), ("drop", [4, 4]), ("pad", [4, 4, 4])]
)
def test_remainders(remainder, sizes, by_sample):
    pipeline = SHUFFLED.map(lambda sample: sample) if by_sample else SHUFFLED
    loader = pipeline.batch(4, remainder).build()
    batches = list(loader)
    assert [len(batch["image"]) for batch in batches] == sizes
    assert len(loader) == len(loader.host_dataset()) == len(sizes)
    assert loader.host_dataset().element_spec["image"].shape[0] == (
        None if remainder == "keep" else 4
    )
    if remainder == "pad":
        assert batches[-1]["weight"].numpy().tolist() == [1, 1, 0, 0]
        assert order(batches)[-2:] == [-1, -1]


def test_the_two_halves_make_the_whole():
    loader = SHUFFLED.batch(5).augment(gp.Brightness(0.5)).build()
    halves = joined(map(tf.function(loader.augmenter), loader.host_dataset(2)))
    np.testing.assert_equal(halves, joined(loader.epoch(2)))


def test_a_loader_still_iterates_after_a_step_has_traced_its_augmenter():
    loader = SHUFFLED.batch(4).augment(gp.Normalize()).build()
    tf.function(loader.augmenter).get_concrete_function(loader.host_dataset().element_spec)
    assert sorted(order(loader)) == [*range(10)]


def test_at_most_two_shapes_are_compiled():
    loader = SHUFFLED.batch(4).augment(gp.FlipLeftRight()).build()
    for _ in range(5):
        list(loader)
    assert loader.augmenter._engine.call._run.experimental_get_tracing_count() <= 2


def test_arrays_are_not_baked_into_the_graph():
    images = np.random.default_rng(0).integers(0, 256, (50, 100, 100, 3), np.uint8)
    dataset = gp.from_arrays(images).shuffle().batch(4).build().host_dataset()
    assert sum(node.ByteSize() for node in graph_nodes(dataset)) < images.nbytes / 20


def test_decoding_is_on_the_host_and_augmentation_on_the_chosen_device(tmp_path):
    pipeline = gp.from_folder(write(tmp_path, {"a.jpg": encode(photo(16, 16))})).decode(8).batch(1)
    loader = pipeline.augment(gp.Rotate(9)).options(device="CPU:2", engine="graph").build()

    @tf.function
    def step():
        with tf.device("CPU:1"):
            return loader.augmenter(next(iter(loader.host_dataset())))

    graph = step.get_concrete_function().graph.as_graph_def()
    functions = {f.signature.name: f.node_def for f in graph.library.function}

    def devices(nodes, wanted, inherited=""):
        for node in nodes:
            device = node.device or inherited
            if node.op == wanted:
                yield device
            for value in node.attr.values():
                for function in (value.func, *value.list.func):
                    yield from devices(functions.get(function.name, ()), wanted, device)

    assert set(devices(graph.node, "DecodeAndCropJpeg")) == {"/device:CPU:0"}
    assert set(devices(graph.node, "ImageProjectiveTransformV3")) == {"/device:CPU:2"}
    assert "augment  CPU:2" in loader.explain()


def test_leaving_early_and_dropping_a_loader_leak_nothing():
    before, images = feeders(), IMAGES.copy()
    loader = gp.from_arrays(images).batch(2).build()
    for _ in range(3):
        next(iter(loader))
    list(loader)
    started, pixels = feeders() - before, weakref.ref(images)
    del loader, images
    gc.collect()
    for thread in started:
        thread.join(timeout=60)
    gc.collect()
    assert started and not feeders() - before and pixels() is None


def test_a_host_dataset_outlives_its_loader():
    def in_python(sample):
        image = tf.numpy_function(lambda pixels: pixels + 1, [sample["image"]], tf.uint8)
        return {"image": tf.ensure_shape(image, [4, 4, 3])}

    batches = iter(gp.from_arrays(IMAGES).map(in_python).batch(4).build().host_dataset())
    gc.collect()
    assert joined(batches)["image"][:, 0, 0, 0].tolist() == [*range(1, 11)]


def test_explain_says_where_each_setting_came_from():
    pipeline = SHUFFLED.batch(4).augment(gp.Rotate(5), gp.Brightness(0.1), gp.Zoom(0.1))
    text = pipeline.options(prefetch=3, engine="graph").build().explain()
    for part in ("prefetch=3 (given)", "num_parallel_calls=AUTOTUNE (default)", "2 resamples"):
        assert part in text


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["memory", "device"])
def test_batches_arrive_on_the_gpu_with_the_cpus_values(where):
    pipeline = SHUFFLED.cache(where).batch(5).augment(gp.Rotate(20))
    batches = list(pipeline.build())
    assert all("GPU" in batch["image"].backing_device for batch in batches)
    on_cpu = joined(pipeline.options(device="CPU:0").build())
    np.testing.assert_allclose(joined(batches)["image"], on_cpu["image"], atol=1e-4)


def test_a_dropped_host_dataset_frees_its_cache():
    loader = gp.from_arrays(IMAGES.copy()).cache().batch(4).build()
    cache, dataset = weakref.ref(cursor_of(loader).built.plan.cache), loader.host_dataset()
    del loader
    gc.collect()
    assert order(dataset) == [*range(10)]
    del dataset
    gc.collect()
    assert cache() is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_use_spawn():
    loader, fork = SHUFFLED.batch(4).build(), multiprocessing.get_context("fork")
    uses = [SHUFFLED.batch(4).build, lambda: list(loader), loader.host_dataset, loader.preview]

    def child():
        for use in uses:
            with pytest.raises(RuntimeError, match="spawn"):
                use()

    process = fork.Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_warnings_point_at_the_users_line():
    shrink = gp.Augmenter(gp.Resize(2), engine="graph")
    with pytest.warns(gp.PipelineWarning) as caught:
        tf.function(lambda: lanes.eagerly(functools.partial(warn, "on a thread")))()
        tf.function(shrink)({"image": tf.zeros([1, 16, 16, 3], tf.uint8)})
    ours = [each.filename for each in caught if each.category is gp.PipelineWarning]
    assert ours == [__file__] * 2


def test_explain_prints_the_stages_that_run(tmp_path):
    files = gp.from_folder(write(tmp_path, {"a.jpg": encode(photo(16, 16))}))
    loader = files.shuffle(2).decode(8).map(dict).batch(1, "pad").build()
    names = [line.split()[0] for line in loader.explain().splitlines() if line[0] != " "]
    assert " ".join(names[1:11]) == "order read shuffle resume decode annotate map batch check pad"


def test_many_classes_stay_lists_until_the_batch():
    lists = [{n, 49_999 - n} for n in range(2000)]
    pipeline = gp.from_arrays(np.zeros((2000, 2), np.float32), lists).split(0.5)[0].balance()
    tracemalloc.start()
    try:
        checked(planned(pipeline.batch(3)))
        assert tracemalloc.get_traced_memory()[1] < 2000 * 50_000 / 10
    finally:
        tracemalloc.stop()
    for each in (pipeline, pipeline.map(dict)):
        batch = next(iter(each.batch(3).build()))
        found = [set(np.flatnonzero(row)) for row in batch["label"]]
        assert found == [lists[index] for index in batch["index"].numpy()]


@pytest.mark.parametrize(("classes", "workers"), [(2, 2), (4, 2), (2, 4), (3, 2)])
def test_every_worker_of_an_unshuffled_balance_gets_every_class(classes, workers):
    labels = np.minimum(np.arange(48) // 4, classes - 1)
    pipeline = gp.from_arrays(np.zeros((48, 2), np.float32), labels).balance().batch(12)
    for worker in range(workers):
        batch = next(iter(pipeline.shard(worker, workers).build()))
        assert np.bincount(batch["label"]).tolist() == [12 // classes] * classes
