"""`loader.jax()` gives the loader's own batches, and Keras trains on them under JAX."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from tests.transforms.running import pictures

jax = pytest.importorskip("jax")

COUNT = 22
IMAGES = pictures(COUNT, 12, 14)
SAMPLES = gp.from_arrays(
    IMAGES,
    np.arange(COUNT) % 3,
    mask=IMAGES[..., 0] // 64,
    boxes=np.tile([2.0, 3, 10, 9], (COUNT, 1, 1)),
    name=[f"sample {n}" for n in range(COUNT)],
    serial=np.arange(COUNT) + 2**40,
)


@pytest.fixture(scope="module")
def sharding():
    return jax.NamedSharding(jax.make_mesh((4,), ("batch",)), jax.sharding.PartitionSpec("batch"))


def assert_same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name, values in theirs.items():
            if values.dtype.is_floating:
                np.testing.assert_allclose(ours[name], values, atol=1e-4, err_msg=name)
            else:
                np.testing.assert_array_equal(ours[name], values, name)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_it_matches_the_loader_and_resumes_exactly(is_sharded, sharding):
    chain = gp.FlipLeftRight(), gp.Rotate(20), gp.Contrast(0.3), gp.Normalize()
    pipeline = SAMPLES.shuffle().batch(8).augment(*chain, views=1 + is_sharded)
    loader, sharding = (
        pipeline.options(engine="graph").build(seed=2**40),
        (is_sharded and sharding) or None,
    )
    batches = loader.jax(sharding)
    first = list(batches)
    assert_same(first, loader.epoch(0))
    assert not jax.config.jax_enable_x64 and isinstance(first[0]["image"], jax.Array)
    if is_sharded:
        assert first[0]["mask"].sharding == sharding
        assert [len(part.data) for part in first[0]["image"].addressable_shards] == [4] * 4
        assert first[-1]["image"].sharding.is_fully_replicated  # 6 rows don't divide by 4
    back = loader.source_boxes(first[0], first[0]["boxes"])
    assert (back[..., :2] <= [2.01, 3.01]).all() and (back[..., 2:] > [8, 7]).all()
    next(iter(batches))
    state, rest = loader.state(), list(loader.epoch(1))[1:]
    next(iter(loader))
    loader.restore(state)
    assert_same(list(batches), rest)


def test_each_device_gets_its_own_integers_and_mixes_only_those(sharding, monkeypatch):
    source = gp.from_arrays(IMAGES[:16], np.arange(16)).batch(16).augment(gp.MixUp(100.0))
    sent, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda *given: sent.append(put(*given)) or sent[-1])
    [batch] = source.options(engine="graph").build().jax(sharding)
    # An earlier test's loader may still be reading ahead, and sends its own batches too.
    ours = next(each for each in sent if np.array_equal(each.get("index"), range(16)))
    parts = ours["image"].addressable_shards
    assert [(len(part.data), part.data.dtype) for part in parts] == [(4, np.uint8)] * 4
    rows, partners = np.nonzero(np.asarray(batch["label"]) * (1 - np.eye(16)))
    assert len(rows) == 16 and (rows // 4 == partners // 4).all()


def test_what_it_cannot_do_is_said(sharding):
    def loader(source, size=4):
        return source.batch(size).options(engine="graph").build()

    with pytest.raises(ValueError, match="doesn't divide among the sharding's 4"):
        loader(SAMPLES, 6).jax(sharding)
    across = jax.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec(None, "batch"))
    with pytest.raises(ValueError, match="only the batch's axis"):
        loader(SAMPLES).jax(across)
    wide = gp.from_arrays(IMAGES).map(
        lambda s: {**s, "id": s["index"] + tf.constant(2**40, tf.int64)}
    )
    with pytest.raises(ValueError, match="'id' holds integers beyond 32 bits"):
        next(loader(wide).jax())


def test_keras_on_jax(tmp_path):
    command = [sys.executable, "-m", "tests.training.keras_on_jax", tmp_path]
    variables = os.environ | {"KERAS_BACKEND": "jax", "JAX_NUM_CPU_DEVICES": "2"}
    ran = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stderr[-3000:]


def test_another_backend_is_told_what_works(monkeypatch):
    monkeypatch.setattr("gpupipe.base.lanes.keras_lanes.BACKEND", "torch")
    with pytest.raises(ValueError, match=r"not torch.*loader\.dataset\(\)"):
        gp.predict(tf.keras.Sequential(), None)


def test_timestamps_keep_their_values():
    times = 1.7e9 + np.arange(4)
    source = gp.from_arrays(np.zeros((4, 8, 8, 3), np.uint8), time=times, small=times / 1e9)
    [batch] = source.batch(4).options(engine="graph").build().jax()
    assert batch["time"].tolist() == times.tolist() and isinstance(batch["small"], jax.Array)
