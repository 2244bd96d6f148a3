import numpy as np
import pytest

import gpupipe as gp
from tests.sources.shard_helpers import write_records

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 6, 8, 3), np.uint8)


def records(path, images, compression="", **extra):
    rows = [{"image": image.tobytes(), "label": n, **extra} for n, image in enumerate(images)]
    write_records(path / "raw.tfrecord", rows, compression)
    return path / "raw.tfrecord"


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_raw_pixels_are_read_and_a_short_record_is_named(tmp_path, compression):
    stored = [*IMAGES.transpose(0, 3, 1, 2), IMAGES[0, :2]]
    pipeline = gp.from_tfrecord(records(tmp_path, stored, compression), shape=(3, 6, 8))
    with pytest.raises(gp.DataError, match="record 5: its image has 48 bytes"):
        pipeline.batch(8).options(engine="graph").build()
    with pytest.warns(gp.PipelineWarning, match="record 5"):
        (batch,) = pipeline.decode((6, 8), on_error="skip").batch(8).options(engine="graph").build()
    np.testing.assert_allclose(batch["image"], IMAGES / 255, atol=1e-6)


def test_stats_are_numpy_s(tmp_path):
    images = np.float32(IMAGES / 255)
    images[..., 2] = 0.25
    pipeline = gp.from_tfrecord(records(tmp_path, images), shape=(6, 8, 3), dtype="float32")
    mean, std = pipeline.take(4).balance().repeat().augment(gp.Normalize()).stats()
    chosen = images[pipeline.take(4).table()["index"]].astype(float)
    np.testing.assert_allclose(mean, chosen.mean((0, 1, 2)))
    np.testing.assert_allclose(std, [*chosen.std((0, 1, 2))[:2], 1])
    grey = gp.from_arrays(IMAGES[..., 0]).stats()
    np.testing.assert_allclose(grey, [[IMAGES[..., 0].mean() / 255], [IMAGES[..., 0].std() / 255]])


@pytest.mark.one_lane
def test_a_missing_or_wrong_shape_is_said_at_once(tmp_path):
    path = records(tmp_path, IMAGES, height=6)
    with pytest.raises(gp.DataError, match=r"shape=\(6, 8, 3\)"):
        gp.from_tfrecord(path)
    with pytest.raises(gp.DataError, match=r"144 bytes, but shape=\(6, 8, 1\) of uint8 takes 48"):
        gp.from_tfrecord(path, shape=(6, 8))
    with pytest.raises(gp.DataError, match="its height is 6"):
        gp.from_tfrecord(path, shape=(8, 6, 3))
