"""What both shard formats share: patterns, the stored index, and streaming from a graph."""

import gc
import gzip
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.errors import DataError, PipelineWarning
from gpupipe.pipeline import recipe_of
from gpupipe.plan.plan import Plan
from gpupipe.sources.shards import shard_files
from gpupipe.sources.shards.tar import tar_source
from gpupipe.sources.shards.tfrecord import tfrecord_source
from gpupipe.sources.shards.tfrecord_scan import TFRecordFormat
from tests.sources.shard_helpers import pairs, payload, records, survivors, tar_bytes, write_records


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for i in range(3):
        write_records(tmp_path / "data" / f"s-{i + 8:03}.tfrecord", records([2 * i, 2 * i + 1]))
    return tmp_path / "data"


@pytest.fixture
def scans(monkeypatch):
    calls, scan = [], TFRecordFormat.scan
    monkeypatch.setattr(TFRecordFormat, "scan", lambda *given: calls.append(scan(*given)))
    return calls


def labels(pattern):
    return tfrecord_source(pattern).labels("int").values.tolist()


def test_patterns(folder):
    for name in ("dataset_info.json", "._s-008.tfrecord", "s-008.tfrecord.idx"):
        (folder / name).write_text("not a shard")
    before = sorted(folder.iterdir())
    for pattern in (folder, f"{folder}/*", f"{folder}/s-{{008..010}}.tfrecord"):
        assert labels(pattern) == [0, 1, 2, 3, 4, 5]
    assert labels(f"{folder}/s-0{{10,08}}.*") == [4, 5, 0, 1]
    assert labels([folder / "s-010.tfrecord", f"{folder}/s-00?.tfrecord"]) == [4, 5, 0, 1, 2, 3]
    assert sorted(folder.iterdir()) == before


def test_a_range_is_padded_like_its_first_number(tmp_path):
    for number in range(8, 101):
        write_records(tmp_path / f"{number:02}.tfrecord", records([number]))
    assert labels(f"{tmp_path}/{{08..100}}.tfrecord") == list(range(8, 101))


def test_any_legal_name(folder):
    odd = folder / os.fsdecode(b"[a]{1,2}\xff")
    (folder / "s-008.tfrecord").rename(odd)
    assert survivors(tfrecord_source(odd)) == [0, 1]


def test_bad_patterns(folder):
    with pytest.raises(DataError, match=r"s-011\.tfrecord: does not exist"):
        labels(f"{folder}/s-{{008..011}}.tfrecord")
    with pytest.raises(DataError, match="has no TFRecord files"):
        labels(f"{folder}/*.nothing")
    for pattern, error in [([], ValueError), (f"{folder}/{{9..1}}", ValueError), (3, TypeError)]:
        with pytest.raises(error):
            labels(pattern)


@pytest.mark.parametrize(("name", "warning"), [("x.bin", "Passed over"), ("x.tfrec", "no samples")])
def test_files_that_give_nothing_are_mentioned(folder, name, warning):
    (folder / name).touch()
    with pytest.warns(PipelineWarning, match=f"{warning}.*{name}"):
        assert survivors(tfrecord_source(folder)) == list(range(6))


def test_a_shard_is_scanned_once_until_it_changes(folder, scans):
    first, second = tfrecord_source(folder), tfrecord_source(folder)
    assert len(scans) == 3 and survivors(second) == list(range(6))
    stamps = first.fingerprint(), first.content_stamp()
    assert stamps == (second.fingerprint(), second.content_stamp())
    os.utime(write_records(folder / "s-008.tfrecord", records([1, 0])), (5, 5))
    changed = tfrecord_source(folder)
    assert len(scans) == 4 and survivors(changed) == [1, 0, 2, 3, 4, 5]
    assert changed.fingerprint() != stamps[0] and changed.content_stamp() != stamps[1]
    with pytest.raises(DataError, match="has changed"):
        first.take(np.array([0]))


def test_moving_keeps_the_fingerprint(folder):
    moved = shutil.copytree(folder, folder.with_name("moved"))
    assert tfrecord_source(moved).fingerprint() == tfrecord_source(folder).fingerprint()


def test_damaged_and_foreign_indexes_are_rebuilt(folder, scans, cache_dir):
    labels(folder)
    cut, flipped, newer = (cache_dir / "indexes").iterdir()
    cut.write_bytes(cut.read_bytes()[:-9])
    flipped.write_bytes(flipped.read_bytes()[:60] + b"??" + flipped.read_bytes()[62:])
    document = json.loads(gzip.decompress(newer.read_bytes()))
    newer.write_bytes(gzip.compress(json.dumps({**document, "version": 1}).encode()))
    assert labels(folder) == labels(folder) == list(range(6))
    assert len(scans) == 6


def test_an_unwritable_cache_only_warns(folder, cache_dir):
    (cache_dir / "indexes").touch()
    with pytest.warns(PipelineWarning, match="GPUPIPE_CACHE_DIR") as caught:
        assert labels(folder) == list(range(6))
    assert len(caught) == 1


def test_progress_shows_only_on_a_terminal_and_only_for_a_scan(folder, capsys, monkeypatch):
    labels(folder / "s-008.tfrecord")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    labels(folder / "s-008.tfrecord")
    assert capsys.readouterr() == ("", "")
    labels(folder)
    assert "Indexing TFRecord shards" in capsys.readouterr().err


def test_buckets():
    for numbers in ([0, 1], [1, 0]):  # this store keeps no times, so no index may be reused
        tf.io.gfile.makedirs("ram://shards")
        write_records("ram://shards/a.tfrecord", records(numbers))
        with tf.io.gfile.GFile("ram://shards/a.tar", "wb") as file:
            file.write(tar_bytes(pairs(numbers)))
        assert survivors(tfrecord_source("ram://shards/*.tfrecord")) == numbers
        assert survivors(tar_source("ram://shards/a.tar")) == numbers
        tf.io.gfile.rmtree("ram://shards")


def bytes_read():
    return psutil.Process().io_counters().read_chars


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes as Linux does")
@pytest.mark.parametrize("kind", ["tfrecord", "tar"])
def test_an_epoch_from_a_bucket_fetches_its_data_once_and_in_a_disks_order(kind, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (200, 80, 80, 3), np.uint8)
    files = [tf.io.encode_png(image).numpy() for image in noise]  # 20 kB each
    path = tmp_path / f"a.{kind}"
    if kind == "tar":
        path.write_bytes(tar_bytes((f"{i}.png", file) for i, file in enumerate(files)))
    else:
        write_records(path, [{"image": file} for file in files])
    read = gp.from_tar if kind == "tar" else gp.from_tfrecord
    source = recipe_of(read(path.as_uri())).source
    order, before = np.random.default_rng(0).permutation(200), bytes_read()
    taken = [file for part in order.reshape(-1, 8) for file in source.take(part)["image"]]
    assert bytes_read() - before < 1.1 * path.stat().st_size
    assert taken == [files[i] for i in order]
    assert source.take(np.array([3, 4, 4, 2]))["image"].tolist() == [files[i] for i in (3, 4, 4, 2)]
    assert source.fingerprint() == recipe_of(read(path)).source.fingerprint()

    pipeline = read(path.as_uri()).shuffle("auto").decode(8).batch(50).options(engine="graph")
    dataset = pipeline.build().host_dataset()
    before = bytes_read()
    assert sum(len(batch["index"]) for batch in dataset) == 200
    assert 1 <= (bytes_read() - before) / sum(map(len, files)) < 1.5


def test_a_store_that_fetches_blocks_is_warned_of_at_build(tmp_path, monkeypatch):
    assert shard_files.least_fetched("gs://bucket/a") == 64 << 20
    assert shard_files.least_fetched("s3://bucket/a") == 0
    monkeypatch.setenv("GCS_READ_CACHE_BLOCK_SIZE_MB", "0")
    assert shard_files.least_fetched("gs://bucket/a") == 0

    png = tf.io.encode_png(np.zeros((4, 4, 3), np.uint8)).numpy()
    path = write_records(tmp_path / "a.tfrecord", [{"image": png}] * 100)
    monkeypatch.setattr(shard_files, "least_fetched", lambda path: 30 * len(png))
    exact, buffered = (gp.from_tfrecord(path).shuffle(n).decode(4).batch(2) for n in (None, "auto"))
    with pytest.warns(PipelineWarning, match=r'up to 30 times the data.*shuffle\("auto"\)'):
        exact.options(engine="graph").build()
    assert Plan(recipe_of(buffered)).reader.warning is None


def test_take_from_many_threads(folder):
    source, draws = tfrecord_source(folder), np.random.default_rng(0).integers(0, 6, (40, 9))
    with ThreadPoolExecutor(4) as pool:
        for indices, taken in zip(draws, pool.map(source.take, draws), strict=True):
            assert taken["image"].tolist() == [payload(i) for i in indices]


@pytest.mark.parametrize("style", ["function", "graph"])
@pytest.mark.parametrize("kind", ["tfrecord", "damaged", "tar"])
def test_streams_interleave_wherever_they_are_traced(folder, kind, style):
    for i in range(3):
        (folder / f"{i}.tar").write_bytes(tar_bytes(pairs([2 * i, 2 * i + 1])))
    expected = [payload(i) for i in (0, 2, 4, 1, 3, 5)]
    if kind == "damaged":
        with open(folder / "s-009.tfrecord", "ab") as file:
            file.write(b"tail")
        expected.append(b"")
    source = tar_source(f"{folder}/*.tar") if kind == "tar" else tfrecord_source(f"{folder}/s-*")

    def make():
        return tf.data.Dataset.range(3).interleave(source.stream, 3, num_parallel_calls=2).batch(9)

    if style == "function":
        dataset = tf.function(make)()
        gc.collect()
        images = next(iter(dataset))["image"].numpy()
    else:
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            iterator = tf.compat.v1.data.make_initializable_iterator(make())
            session.run(iterator.initializer)
            images = session.run(iterator.get_next()["image"])
    assert images.tolist() == expected
    gc.collect()
    assert next(iter(make()))["image"].numpy().tolist() == expected
