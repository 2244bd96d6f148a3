import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.host.cache.filling import Filling
from tests.pictures import encode, joined, numbered, photo, write

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 5, 7, 3), np.uint8)


@pytest.fixture
def fills(monkeypatch):
    calls, real = [], Filling.chunks
    monkeypatch.setattr(Filling, "chunks", lambda self: calls.append(1) or real(self))
    return calls


def on_disk(folder, images=IMAGES):
    return gp.from_arrays(images).cache(folder).batch(4).build()


def pixels(loader):
    return joined(loader.host_dataset())["image"]


@pytest.mark.parametrize(
    ("where", "engine"),
    [("memory", "graph"), ("device", "graph"), ("device", "xla"), ("disk", "graph")],
)
def test_a_cache_changes_nothing_and_each_epoch_is_new(where, engine, tmp_path):
    def build(pipeline):
        pipeline = pipeline.batch(4).augment(gp.RandomCrop(4, padding=1))
        return pipeline.options(engine=engine, device="CPU:1").build(seed=1)

    pipeline = (
        gp.from_arrays(IMAGES, np.arange(10) % 2, mask=IMAGES[..., 0] > 99).split(0.8)[0].shuffle()
    )
    plain, cached = build(pipeline), build(pipeline.cache(tmp_path if where == "disk" else where))
    epochs = [joined(cached) for _ in range(2)]
    for epoch in epochs:
        np.testing.assert_equal(epoch, joined(plain))
    assert epochs[0]["index"].tolist() != epochs[1]["index"].tolist()
    assert ("image" in cached.host_dataset().element_spec) == (where != "device")


def test_padding_rows_from_the_device_hold_no_sample():
    boxes, labels = np.tile(np.float32([1, 1, 4, 4]), (10, 1, 1)), np.ones((10, 1), int)
    pipeline = gp.from_arrays(IMAGES, boxes=boxes, box_labels=labels)
    plain, cached = (
        joined(p.batch(4, "pad").build()) for p in (pipeline, pipeline.cache("device"))
    )
    np.testing.assert_equal(cached, plain)
    assert cached["box_labels"][-3:, 0].tolist() == [1, -1, -1]


def test_embeddings_and_a_stream_of_unknown_size_can_live_on_the_device():
    table = np.random.default_rng(0).normal(size=(40, 7)).astype(np.float32)
    stream = tf.data.Dataset.from_tensor_slices((table, np.arange(40))).filter(lambda x, y: y >= 5)
    loader = gp.from_dataset(stream).shuffle().cache("device").batch(8).build()
    batch = joined(loader)
    assert len(loader) == 5 and sorted(batch["label"]) == [*range(5, 40)]
    np.testing.assert_array_equal(batch["image"], table[batch["label"]])


def test_files_are_decoded_once_until_they_change(tmp_path, fills):
    data = write(tmp_path / "data", {"a.png": encode(photo(8, 8), "PNG"), "b.png": b"junk"})

    def build():
        with pytest.warns(gp.PipelineWarning, match="Skipped 1"):
            pipeline = gp.from_folder(data).decode(8, on_error="skip")
            return pipeline.cache(tmp_path / "cache").batch(2).build()

    first, second = build(), build()
    assert len(fills) == 1 and second.skipped == first.skipped != []
    write(data, {"a.png": encode(photo(8, 8, seed=1), "PNG")})
    np.testing.assert_array_equal(pixels(build())[0], photo(8, 8, seed=1))
    np.testing.assert_array_equal(pixels(second)[0], photo(8, 8))  # its files are still mapped
    assert len(list((tmp_path / "cache").iterdir())) == 1


def image_file(folder):
    return max(folder.glob("*/*.bin"), key=lambda path: path.stat().st_size)


def flip_a_byte(path, keep_time=False):
    before = path.stat()
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (not keep_time)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: os.truncate(image_file(folder), 100),
        lambda folder: image_file(folder).unlink(),
        lambda folder: flip_a_byte(image_file(folder)),
        lambda folder: flip_a_byte(next(folder.glob("*/manifest.json"))),
    ],
)
def test_a_damaged_store_is_filled_again(tmp_path, damage):
    on_disk(tmp_path)
    damage(tmp_path)
    with pytest.warns(gp.PipelineWarning, match="damaged"):
        np.testing.assert_array_equal(pixels(on_disk(tmp_path)), IMAGES)


def test_silent_rot_is_never_served(tmp_path):
    on_disk(tmp_path)
    flip_a_byte(image_file(tmp_path), keep_time=True)
    with pytest.raises(gp.DataError, match="gone bad"):
        list(on_disk(tmp_path))
    np.testing.assert_array_equal(pixels(on_disk(tmp_path)), IMAGES)


def test_a_fill_that_fails_or_is_killed_leaves_nothing_valid(tmp_path, monkeypatch):
    real, images = Filling.chunks, numbered(100)[0]

    def failing(self):
        yield next(real(self))
        shutil.copytree(tmp_path / "full", tmp_path / "killed")  # as a kill would leave it
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Filling, "chunks", failing)
        with pytest.raises(OSError, match="No space left"):
            on_disk(tmp_path / "full", images)
    assert not list(tmp_path.glob("full/*/*.bin"))
    np.testing.assert_array_equal(pixels(on_disk(tmp_path / "killed", images)), images)


def test_two_users_of_one_store_fill_it_once(tmp_path, fills):
    with ThreadPoolExecutor(2) as pool:
        loaders = list(pool.map(on_disk, [tmp_path] * 2))
    assert len(fills) == 1
    for loader in loaders:
        np.testing.assert_array_equal(pixels(loader), IMAGES)


def test_a_version_1_store_is_filled_again(tmp_path, fills):
    shutil.copytree(os.path.join(os.path.dirname(__file__), "stored", "cache-v1"), tmp_path / "c")
    images = numbered(3, size=2)[0]
    np.testing.assert_array_equal(pixels(on_disk(tmp_path / "c", images)), images)
    assert len(fills) == 1


def test_what_cannot_be_cached_says_so_before_any_work(tmp_path, fills, monkeypatch):
    arrays = gp.from_arrays(numbered(200, size=100)[0])
    with pytest.raises(MemoryError, match=r"needs 6 MB for 200 samples, but only 1 MB"):
        arrays.cache().batch(4).options(ram_budget="1MB").build()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 2000))
    with pytest.raises(MemoryError, match=r"needs 6 MB.*has 2 kB free"):
        arrays.cache(tmp_path).batch(4).build()
    with pytest.raises(ValueError, match="Leave side out"):
        arrays.decode(8).cache(side=12).batch(4).build()
    with pytest.raises(ValueError, match="Leave quality out"):
        arrays.decode(8, dtype="uint16").cache(quality=90).batch(4).build()
    stream = tf.data.Dataset.from_tensor_slices(IMAGES)
    with pytest.raises(ValueError, match="could never tell"):
        gp.from_dataset(stream).cache(tmp_path).batch(4).build()
    with pytest.raises(ValueError, match="endless"):
        gp.from_dataset(stream.repeat()).cache().batch(4).build()
    assert not fills


def test_a_file_that_was_away_during_the_fill_comes_back(tmp_path, monkeypatch):
    data = write(tmp_path / "data", {f"{c}/0.png": encode(photo(8, 8), "PNG") for c in "ab"})
    pipeline = gp.from_folder(data).decode(8, on_error="skip").cache(tmp_path / "c").batch(2)
    real = Filling.chunks

    def during_an_outage(self):
        (data / "b").rename(tmp_path / "away")
        yield from real(self)
        (tmp_path / "away").rename(data / "b")

    with monkeypatch.context() as patch, pytest.warns(gp.PipelineWarning, match="missing"):
        patch.setattr(Filling, "chunks", during_an_outage)
        pipeline.build()
    loader = pipeline.build()
    assert joined(loader)["index"].tolist() == [0, 1] and loader.skipped == []


def test_one_crowded_image_does_not_swell_every_cached_sample(tmp_path):
    write(tmp_path, {f"images/{n}.png": encode(photo(16, 32), "PNG") for n in range(4)})
    lines = [b"0 .5 .5 .5 .25%05d\n" % number for number in range(5000)]
    write(tmp_path, {f"labels/{n}.txt": b"".join(lines[: n or None]) for n in range(4)})
    pipeline = gp.from_yolo(tmp_path, classes=["a"]).decode(8).cache(tmp_path / "c").batch(4)
    (batch,) = pipeline.build()
    assert sum(path.stat().st_size for path in tmp_path.glob("c/*/*.bin")) < 4 * 300
    assert (batch["box_labels"].numpy() == 0).sum(axis=1).tolist() == [5000, 1, 2, 3]
    np.testing.assert_allclose(batch["boxes"][1, :2], [[2, 3, 6, 5], [0, 0, 0, 0]])
