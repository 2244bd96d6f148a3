"""Sleeping stands for work here, so that the gains are many times any machine's noise."""

import json
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.tuning.handwritten.stages import stages_of

Dataset = tf.data.Dataset


def slowly(number):
    time.sleep(0.01)
    return np.full((4, 4, 3), number, np.float32)


def read(number):
    return tf.ensure_shape(tf.numpy_function(slowly, [number], tf.float32), [4, 4, 3]), number


def flat(dataset):
    return [part.tolist() for each in dataset.as_numpy_iterator() for part in tf.nest.flatten(each)]


def test_a_slow_map_is_named_and_tuned_and_all_else_stays_as_it_was(tmp_path):
    def input_fn():
        return Dataset.range(40).shuffle(40, seed=3).map(read).batch(4)

    dataset, twin = input_fn(), input_fn()
    result = gp.autotune(dataset, budget=10, report=tmp_path / "report.html")
    where = f"test_dataset_tuning.py:{input_fn.__code__.co_firstlineno + 1}"
    assert ("serial-map", where) in [(m.kind, m.where) for m in result.mistakes]
    assert result.bottleneck == f"map at {where}"
    assert f"{where}: .map(..., num_parallel_calls=" in str(result)
    epochs = [flat(twin), flat(twin)]
    assert epochs[0] != epochs[1]
    assert [flat(result.dataset), flat(result.dataset)] == epochs
    assert flat(dataset) == epochs[0]
    assert json.loads(json.dumps(result.as_json()))["mistakes"][0]["where"] == where
    assert where in (tmp_path / "report.html").read_text()


def test_a_map_with_state_stays_serial_and_a_cache_on_disk_is_not_touched(tmp_path):
    draws = np.random.default_rng(0)

    def noisy(number):
        return tf.numpy_function(lambda n: slowly(n + draws.random()), [number], tf.float32)

    dataset = Dataset.range(12).map(noisy).cache(str(tmp_path / "cache")).batch(4)
    result = gp.autotune(dataset, budget=4)
    assert not any(name.startswith("map") for name in result.best)
    assert not [*tmp_path.iterdir()]


def test_a_dataset_that_hangs_is_given_up_on():
    release = threading.Event()
    stuck = Dataset.range(4).map(lambda n: tf.numpy_function(lambda: release.wait(), [], tf.bool))
    with pytest.raises(gp.DataError, match="the map gave no element in time"):
        gp.autotune(stuck.batch(2), budget=2)
    release.set()


def test_every_kind_of_stage_is_made_again_with_the_same_elements():
    def make():
        numbers = Dataset.range(30).shuffle(7, seed=1).filter(lambda n: n != 4).skip(1).take(25)
        both = Dataset.zip({"a": numbers, "b": Dataset.range(99).shard(2, 1)})
        rows = both.interleave(lambda x: Dataset.from_tensors(x["a"] + x["b"]).repeat(2), 3, 2)
        rows = rows.flat_map(lambda n: Dataset.from_tensors(tf.range(n % 3 + 1))).cache()
        rows = rows.padded_batch(4, padding_values=np.int64(9)).unbatch().map(tf.reduce_sum, 2)
        rows = rows.ignore_errors().concatenate(Dataset.range(2)).with_options(tf.data.Options())
        return (
            rows.apply(tf.data.experimental.assert_cardinality(52)).batch(5).repeat(2).prefetch(1)
        )

    last = stages_of(make())
    copy = last.copy(lambda stage, inputs: stage.over(inputs) if inputs else None)
    assert copy is not last.dataset
    assert flat(copy) == flat(make())
