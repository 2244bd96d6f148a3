import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from tests.pictures import encode, joined, numbered, photo
from tests.sources.shard_helpers import write_records

WORD = 2**64


def splitmix(key, *values):
    for value in values:
        key = (key + (value + 1) * 0x9E3779B97F4A7C15) % WORD
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % WORD
        key = (key ^ key >> 27) * 0x94D049BB133111EB % WORD
        key ^= key >> 31
    return key - WORD * (key >= WORD // 2)


def features(count):
    return gp.from_arrays(np.zeros((count, 1), np.float32), np.arange(count) * 10 // count)


def test_the_order_and_keys_are_the_documented_hash():
    batch = joined(features(12).shuffle().batch(5).build(seed=7).host_dataset(3))
    keys = [splitmix(0, 7, 3, index, 0) for index in range(12)]
    order = sorted(range(12), key=lambda index: splitmix(keys[index], -1))
    assert batch["index"].tolist() == order
    assert batch["key"].tolist() == [keys[index] for index in order]


def test_class_sorted_data_loses_all_correlation_with_no_buffer():
    count = 20_000
    loader = features(count).shuffle().batch(1000).build()
    first, second = (joined(loader)["index"] for _ in range(2))
    assert sorted(first) == list(range(count))
    for other in (np.arange(count), second):
        assert abs(np.corrcoef(first, other)[0, 1]) < 4 / count**0.5
    assert first[:100].max() > 0.9 * count  # the very first batch reaches the end of the disk


def test_two_seeds_share_no_epoch():
    pipeline = features(50).shuffle().batch(50)
    loaders = [pipeline.build(seed) for seed in (0, 1)]
    orders = {tuple(joined(each.epoch(n))["index"]) for each in loaders for n in range(3)}
    assert len(orders) == 6


def test_a_buffer_moves_samples_only_so_far_and_ignores_the_global_seed():
    with pytest.warns(gp.PipelineWarning, match="buffer"):
        loader = features(400).shuffle(10).batch(64).build()
    order = joined(loader.epoch(0))["index"]
    assert sorted(order) == list(range(400)) != order.tolist()
    assert (order - np.arange(400)).max() == 9
    assert joined(loader.epoch(1))["index"].tolist() != order.tolist()
    tf.random.set_seed(5)
    try:
        with pytest.warns(gp.PipelineWarning):
            again = joined(features(400).shuffle(10).batch(7).build())["index"]
    finally:
        tf.random.set_seed(None)
    assert again.tolist() == order.tolist()


def test_draws_do_not_depend_on_batch_size_threads_or_workers():
    images = np.random.default_rng(0).integers(0, 256, (12, 9, 9, 3), np.uint8)
    base = gp.from_arrays(images).shuffle().decode(6, fit=gp.RandomResizedCrop())

    def by_index(*pipelines):
        parts = [p.augment(gp.Rotate(30)).options(engine="graph").build(3) for p in pipelines]
        batch = joined(b for loader in parts for b in loader)
        return batch["image"][np.argsort(batch["index"])]

    whole = by_index(base.batch(12).options(num_parallel_calls=1, prefetch=0))
    shards = by_index(*(base.shard(i, 2).batch(6).options(num_parallel_calls=5) for i in (0, 1)))
    np.testing.assert_array_equal(whole, shards)


def test_balance_draws_classes_equally_and_each_repeat_has_its_own_key():
    labels = np.repeat([0, 1, 2], [80, 8, 2])
    loader = gp.from_arrays(numbered(90)[0], labels).shuffle().balance().batch(32).build()
    epochs = [joined(loader.host_dataset(n)) for n in range(12)]
    batch = epochs[0]
    assert np.bincount(batch["label"]).tolist() == [30, 30, 30]
    assert len(set(batch["key"])) == 90
    np.testing.assert_array_equal(labels[batch["image"][:, 0, 0, 0]], batch["label"])
    assert len(set(batch["index"][batch["label"] == 0])) == 30
    assert len({index for epoch in epochs for index in epoch["index"]}) > 85


def test_compressed_shards_are_read_in_a_new_order_each_epoch(tmp_path):
    image = encode(photo(4, 4), "PNG")
    for shard in range(8):
        write_records(tmp_path / f"{shard}.tfrecord.gz", [{"image": image}] * 2, "GZIP")
    loader = gp.from_tfrecord(tmp_path).shuffle(1).decode(4).batch(16).build()
    orders = [next(loader.epoch(n))["index"].numpy().tolist() for n in range(3)]
    assert len({tuple(order) for order in orders}) == 3
    for order in orders:  # one sample from each shard in turn, since the buffer does nothing
        assert sorted(order[:8]) == list(range(0, 16, 2))
        assert order[8:] == [index + 1 for index in order[:8]]
