"""Limits, and what is stored: who can read it, and when it is stale."""

import json
import os
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.host.cache import disk
from gpupipe.loader import cursor_of
from gpupipe.pipeline import recipe_of
from gpupipe.plan import profile
from tests.pictures import encode, joined, numbered
from tests.sources.shard_helpers import write_records

TEN = gp.from_arrays(*numbered(10)).options(engine="graph")


@pytest.mark.parametrize(
    "call",
    [
        lambda: TEN.decode(65_537),
        lambda: TEN.decode(30_000),
        lambda: TEN.decode(4096, channels=200),
        lambda: TEN.batch(10**9),
        lambda: TEN.augment(views=257),
        lambda: TEN.augment(gp.Resize(10**6)),
        lambda: TEN.echo(10**6),
        lambda: TEN.shuffle(10**12),
    ],
)
def test_a_number_past_its_limit_is_refused_at_once(call):
    with pytest.raises(ValueError, match=r"at most|over the limit"):
        call()


def test_what_no_memory_holds_is_refused():
    with pytest.raises(MemoryError, match="Batches of 16,000,000"):
        TEN.decode(512).batch(16_000_000, "pad").build()
    stream = tf.data.Dataset.from_tensor_slices(numbered(10)).filter(lambda *_: True)
    with pytest.raises(ValueError, match="unknown size"):
        gp.from_dataset(stream).shuffle(10**8).batch(2).build()


def test_a_batch_and_a_buffer_follow_the_data():
    vast = TEN.shuffle(2 * 10**9).batch(16_000_000).build()
    assert cursor_of(vast).built.host.batch_spec["image"].shape[0] <= 64
    assert [*joined(vast)["index"]] == [*joined(TEN.shuffle(10).batch(10).build())["index"]]
    with pytest.raises(ValueError, match="changed: batch"):
        TEN.shuffle(2 * 10**9).batch(64).build().restore(vast.state())


def test_one_long_label_takes_only_its_own_room():
    tracemalloc.start()
    gp.from_arrays(np.zeros((1000, 1)), ["x" * 100_000, *"y" * 999]).table()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def test_what_is_stored_is_private_until_it_is_shared(tmp_path, cache_dir, open_umask, monkeypatch):
    record = {"image": encode(numbered(1)[0][0], "PNG"), "label": 0}
    records = gp.from_tfrecord(write_records(tmp_path / "a.tfrecord", [record]))
    profile.save(recipe_of(records), {"prefetch": 1})
    cached = TEN.cache(tmp_path / "cache").batch(2)
    cached.build()
    [folder] = (tmp_path / "cache").iterdir()
    stored = [*cache_dir.glob("*/*"), folder, folder / "manifest.json", *folder.glob("*.bin")]
    assert len(stored) > 5 and not any(path.stat().st_mode & 0o077 for path in stored)

    folder.chmod(0o750)
    monkeypatch.setattr(disk, "_decoder", lambda: "a later release")
    cached.build()
    assert json.loads((folder / "manifest.json").read_text())["decoder"] == "a later release"
    assert {path.stat().st_mode & 0o777 for path in folder.glob("*.bin")} == {0o640}


def test_no_home_costs_only_the_profile_and_the_index(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPIPE_CACHE_DIR", "~nobody-of-this-name/cache")
    shard = write_records(
        tmp_path / "a.tfrecord", [{"image": encode(numbered(1)[0][0]), "label": 0}]
    )
    with pytest.warns(gp.PipelineWarning, match="no home folder"):
        records = gp.from_tfrecord(shard)
    assert len(records.decode(4).batch(1).options(engine="graph").build()) == 1
