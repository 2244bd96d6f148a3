import itertools
import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.host.datasets import HostDatasets
from gpupipe.plan.epoch import Position
from gpupipe.plan.settings import Speed
from tests import numbered
from tests.numbered import KINDS, SIZE, assert_same, indices
from tests.pictures import planned

plain_png = numbered.plain_png

# Every other case skips, so each kind and each remainder is met with and without.
CASES = [
    (*pair, number % 2 == 1)
    for number, pair in enumerate(itertools.product(KINDS, ["keep", "drop", "pad"]))
]


def shards_of(pipeline, count, step=None):
    """One epoch of each worker's host batches."""
    function = gp.input_fn(pipeline, step=step)
    return [list(function(tf.distribute.InputContext(count, i, count))) for i in range(count)]


def assert_in_step(shards, samples, remainder, batch):
    assert len({len(shard) for shard in shards}) == 1
    found = [index for shard in shards for index in indices(shard)]
    assert len(found) == len(set(found)) and set(found) <= set(samples)
    sizes = {len(each["index"]) for shard in shards for each in shard}
    if remainder == "drop":
        assert len(found) > len(samples) - batch * len(shards)
        assert sizes <= {batch, 0}
    else:
        assert len(found) == len(samples)
        assert remainder == "keep" or sizes == {batch}


@pytest.mark.usefixtures("plain_png")
@pytest.mark.parametrize(("kind", "remainder", "skips"), CASES)
def test_shards_are_disjoint_complete_and_in_step(kind, remainder, skips, tmp_path):
    """13 samples in batches of 3 leave one worker a batch short. The bad ones are the other's."""
    bad = (0, 2, 4, 6) if skips else ()
    pipeline = numbered.source(kind, tmp_path, 13, bad).batch(3, remainder)
    if bad:
        pipeline = pipeline.decode(SIZE, dtype="uint8", on_error="skip")
    elif kind != "arrays":
        pipeline = pipeline.decode(SIZE)
    plan = planned(pipeline).changed(shuffle=None if bad else "exact")
    hosts = (HostDatasets(plan.changed(shard=(index, 2))) for index in range(2))
    shards = [list(host.plain(Position(1), Speed(shuffle_buffer=5), False)) for host in hosts]
    assert_in_step(shards, [i for i in range(13) if i not in bad], remainder, 3)
    assert len(shards[0]) == (2 if remainder == "drop" else 3)
    assert bad or all(len(batch["index"]) for shard in shards for batch in shard)


def test_shards_of_a_dataset_of_unknown_size():
    rows = tf.data.Dataset.from_tensor_slices(numbered.pixels(13)).filter(lambda _: True)
    pipeline = gp.from_dataset(rows).filter(lambda sample: sample["index"] != 4).batch(3)
    assert_in_step(shards_of(pipeline, 3), [i for i in range(13) if i != 4], "keep", 3)


def test_a_step_count_resumes_a_shard_that_is_a_batch_short():
    loader = numbered.arrays(13).shuffle().shard(1, 2).batch(3).options(engine="graph").build()
    for step in (1, 2, 4):
        rest = gp.input_fn(loader, step=tf.Variable(step))(tf.distribute.InputContext(2, 1, 2))
        assert_same(rest, loader.host_dataset(step // 3).skip(step % 3))


def test_each_pass_is_the_next_epoch_and_repeat_is_known_to_be_endless():
    pipeline = numbered.arrays(6).shuffle().batch(2).options(engine="graph", ram_budget="1GB")
    loader, dataset = pipeline.build(5), gp.input_fn(pipeline, 5, step=2)()
    assert_same(dataset, loader.host_dataset(0).skip(2))
    assert_same(dataset, loader.host_dataset(1))
    assert dataset.options().autotune.ram_budget >= 10**9
    endless = gp.input_fn(pipeline.repeat(), 5)()
    assert endless.cardinality() == tf.data.INFINITE_CARDINALITY
    assert_same(endless.take(6), [*loader.host_dataset(0), *loader.host_dataset(1)])


@pytest.mark.parametrize(("remainder", "engine"), [("keep", "xla"), ("pad", "graph")])
def test_mirrored_replicas_augment_their_parts_of_the_same_batches(remainder, engine):
    """The last batch has one sample, which leaves a replica none."""
    pipeline = numbered.arrays(9).shuffle().batch(4, remainder).augment(gp.Brightness(0.5))
    loader = pipeline.options(engine=engine).build()
    strategy = tf.distribute.MirroredStrategy(["CPU:1", "CPU:2"])
    with strategy.scope():
        dataset = strategy.distribute_datasets_from_function(gp.input_fn(loader))
    devices = []

    def on_replica(host_batch):
        batch = loader.augmenter(host_batch)
        devices.append(batch["image"].op.device[-5:])
        return batch

    @tf.function(input_signature=[dataset.element_spec])
    def step(host_batch):
        return strategy.run(on_replica, [host_batch])

    for _ in range(2):
        steps = [strategy.experimental_local_results(step(batch)) for batch in dataset]
        sizes = [[len(part["index"]) for part in parts] for parts in steps]
        assert sizes == [[2, 2], [2, 2], [1, 0] if remainder == "keep" else [2, 2]]
        whole = [{k: tf.concat([a[k], b[k]], 0) for k in a} for a, b in steps]
        assert_same(whole, loader)
    assert devices == ["CPU:1", "CPU:2"]


WORKER = """
import json
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()

import gpupipe as gp
from tests import numbered

source = numbered.source("arrays", None, 13, bad=[0, 2, 4, 6])
pipeline = source.decode(numbered.SIZE, on_error="skip").batch(3).augment(gp.Brightness(0.5))
loader = pipeline.options(engine="graph").build()
dataset = strategy.distribute_datasets_from_function(gp.input_fn(loader))

def on_replica(host_batch):
    batch = loader.augmenter(host_batch)
    count = tf.size(batch["index"], tf.int64)
    total = tf.distribute.get_replica_context().all_reduce("sum", count)
    return batch["index"], batch["image"][:, 0, 0, 1], total

step = tf.function(lambda batch: strategy.run(on_replica, [batch]), reduce_retracing=True)
epochs = [[[part.numpy().tolist() for part in step(batch)] for batch in dataset] for _ in range(2)]
print(json.dumps(epochs), flush=True)
strategy.reduce("sum", strategy.run(lambda: tf.ones([])), None)  # neither leaves early
"""


def test_two_worker_processes_share_the_epochs_and_neither_hangs(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}
    workers = []
    try:
        for index in range(2):
            task = {"type": "worker", "index": index}
            monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
            command, root = [sys.executable, "-c", WORKER], Path(__file__).parents[2]
            workers.append(subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root))
        results = [json.loads(worker.communicate(timeout=150)[0]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    draws = []
    for first, second in zip(*results, strict=True):
        assert [total for *_, total in first] == [total for *_, total in second] == [6, 1, 2]
        seen = [index for step in first + second for index in step[0]]
        assert sorted(seen) == [1, 3, 5, 7, 8, 9, 10, 11, 12]
        draws += [green for step in first + second for green in step[1]]
    assert len(np.unique(draws)) == 18


def test_a_decoders_failure_names_its_file(tmp_path):
    pipeline = numbered.source("files", tmp_path, 3).decode(SIZE).batch(3)
    data = bytearray((tmp_path / "001.png").read_bytes())
    data[45:55] = bytes(10)  # whole, so that only the decoder can tell
    (tmp_path / "001.png").write_bytes(data)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"001\.png"):
        list(gp.input_fn(pipeline)())


def test_bad_arguments():
    pipeline = numbered.arrays(4).batch(2).options(engine="graph")
    with pytest.raises(TypeError, match="Pipeline or a Loader"):
        gp.input_fn(tf.data.Dataset.range(2))
    with pytest.raises(ValueError, match="step"):
        gp.input_fn(pipeline, step=-1)
    with pytest.raises(ValueError, match="built with seed=0"):
        gp.input_fn(pipeline.build(), 1)
    with pytest.raises(ValueError, match=r"worker 1 of 2, but its pipeline has shard\(0, 2\)"):
        gp.input_fn(pipeline.shard(0, 2))(tf.distribute.InputContext(2, 1, 2))
