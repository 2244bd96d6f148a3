"""A shard that is rewritten must never lend its images to the old labels."""

import gzip
import os

import pytest

import gpupipe as gp
from tests import numbered
from tests.pictures import joined
from tests.sources.shard_helpers import tar_bytes, write_records

plain_png = numbered.plain_png
IMAGES = numbered.encoded(12)


def write(path, kind, order):
    """Each image is labelled with its own number. The file's time is the same every time."""
    if "records" in kind:
        rows = [{"image": IMAGES[n], "label": n} for n in order]
        write_records(path, rows, "GZIP" * ("gzip" in kind))
    else:
        pairs = [[(f"{i}.png", IMAGES[n]), (f"{i}.cls", b"%02d" % n)] for i, n in enumerate(order)]
        data = tar_bytes([member for pair in pairs for member in pair])
        path.write_bytes(gzip.compress(data) if "gzip" in kind else data)
    os.utime(path, (10**9, 10**9))
    return lambda: (gp.from_tfrecord if "records" in kind else gp.from_tar)(path).labels("int")


@pytest.mark.usefixtures("plain_png")
@pytest.mark.parametrize(
    ("kind", "buffer"),
    [("records", None), ("records", 4), ("gzip records", None), ("tar", None), ("gzip tar", None)],
)
def test_a_live_loader_notices_new_contents_but_not_a_new_owner(kind, buffer, tmp_path):
    path = tmp_path / "shard"
    source = write(path, kind, range(8))()
    loader = source.shuffle(buffer).decode(numbered.SIZE).batch(4).options(engine="graph").build()
    path.chmod(0o600)
    assert sorted(joined(loader.epoch(0))["label"]) == [*range(8)]
    for order in (range(7, -1, -1), range(1, 6), range(11, -1, -1)):
        write(path, kind, order)
        with pytest.raises(gp.DataError, match="has changed"):
            next(loader.epoch(1))


def labels_of(source):
    return source()._recipe.source.labels("int").values.tolist()


def test_an_index_is_kept_until_its_shard_changes(tmp_path, cache_dir):
    source = write(tmp_path / "shard", "tar", [0, 1, 2])
    labels_of(source)
    (index,) = cache_dir.glob("indexes/*")
    stored = index.read_bytes()
    assert labels_of(source) == [0, 1, 2] and index.read_bytes() == stored
    while (tmp_path / "shard").stat().st_ctime_ns <= index.stat().st_mtime_ns:  # a coarse clock
        write(tmp_path / "shard", "tar", [2, 1, 0])
    assert labels_of(source) == [2, 1, 0]
