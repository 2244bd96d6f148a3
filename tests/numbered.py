"""Tiny sources of every kind, whose images carry their own index."""

import gzip
import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import gpupipe as gp
from gpupipe.host.stages.decode import Decode
from gpupipe.sources.reading import PROBLEM
from tests.sources.shard_helpers import tar_bytes, write_records

SIZE = 4
_CUT = 30  # bytes left of a bad file
KINDS = ("files", "arrays", "records", "gzip records", "tar", "gzip tar", "dataset")


def pixels(count):
    """Red is the index, and green rises from left to right, so that a flip shows."""
    images = np.zeros((count, SIZE, SIZE, 3), np.uint8)
    images[..., 0] = np.arange(count)[:, None, None]
    images[..., 1] = 40 + 30 * np.arange(SIZE)
    return images


def encoded(count, bad=()):
    def png(image):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "PNG")
        return file.getvalue()

    return [png(image)[: _CUT if i in bad else None] for i, image in enumerate(pixels(count))]


def write(kind, folder, count, bad=()):
    """Files, or three shards of unequal size. The `bad` images are cut short."""
    images = encoded(count, bad)
    if kind == "files":
        for i, data in enumerate(images):
            (folder / f"{i:03}.png").write_bytes(data)
        return
    for shard, part in enumerate(np.split(np.arange(count), [count // 6, count // 2])):
        if kind.endswith("records"):
            rows = [{"image": images[i], "label": i % 2} for i in part.tolist()]
            write_records(folder / f"{shard}.tfrecord", rows, "GZIP" * kind.startswith("gzip"))
        else:
            pairs = [[(f"{i}.png", images[i]), (f"{i}.cls", b"%d" % (i % 2))] for i in part]
            data = tar_bytes([member for pair in pairs for member in pair])
            (folder / f"{shard}.tar").write_bytes(data if kind == "tar" else gzip.compress(data))


def source(kind, folder, count, bad=()):
    """A pipeline over `count` samples, which are written unless `folder` holds them."""
    if kind == "arrays":
        images = pixels(count)
        if bad:
            images = images / np.float32(255)
            images[list(bad)] = np.nan
        return gp.from_arrays(images, np.arange(count) % 2)
    if kind == "dataset":
        pairs = (encoded(count, bad), np.arange(count) % 2)
        return gp.from_dataset(tf.data.Dataset.from_tensor_slices(pairs))
    if not any(folder.iterdir()):
        write(kind, folder, count, bad)
    read = {"files": gp.from_folder, "records": gp.from_tfrecord, "tar": gp.from_tar}
    return read[kind.split()[-1]](folder)


@pytest.fixture
def plain_png(monkeypatch):
    """Stands in for the decoder, which takes seconds to trace, where only the order is tested."""
    real = Decode.work

    def decode(stage, sample, schema, run):
        if sample["image"].dtype != tf.string:
            return real(stage, sample, schema, run)
        bad = tf.strings.length(sample["image"]) <= _CUT
        image = tf.io.decode_png(tf.where(bad, encoded(1)[0], sample["image"]), 3)
        problem = tf.where(bad, "it is cut short", "")
        return sample | {"image": tf.ensure_shape(image, [SIZE, SIZE, 3]), PROBLEM: problem}

    monkeypatch.setattr(Decode, "work", decode)


def arrays(count):
    return source("arrays", None, count)


def indices(batches):
    """The batches' samples in order, each seen to have its own pixels. Padding is left out."""
    found = []
    for batch in batches:
        index, red = np.asarray(batch["index"]), np.asarray(batch["image"])[:, 0, 0, 0]
        red = red if red.dtype == np.uint8 else np.rint(red * 255)
        assert red[index >= 0].tolist() == index[index >= 0].tolist()
        found += index[index >= 0].tolist()
    return found


def assert_same(batches, expected):
    """Bit for bit."""
    batches, expected = list(batches), list(expected)
    assert len(batches) == len(expected)
    for batch, other in zip(batches, expected, strict=True):
        assert batch.keys() == other.keys()
        for name in batch:
            np.testing.assert_array_equal(batch[name], other[name], name, strict=True)
