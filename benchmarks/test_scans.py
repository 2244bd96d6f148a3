"""Patches from large 16-bit scans beside hand-written tf.data, and CLAHE beside OpenCV's."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tensorflow as tf
from PIL import Image

import gpupipe as gp
from gpupipe.base import machine

FRAME, PATCH, BATCH, ECHO = (3000, 4000), 256, 4, 16


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """Sixteen names for one scan: smooth 12-bit tissue with grain, beside a black background."""
    folder = tmp_path_factory.mktemp("scans")
    y, x = np.ogrid[: FRAME[0], : FRAME[1]]
    tissue = 1800 + 600 * np.sin(x / 90) * np.cos(y / 70)
    tissue = (tissue + np.random.default_rng(0).normal(0, 40, FRAME)) * (x < 0.7 * FRAME[1])
    Image.fromarray(tissue.astype(np.uint16)).save(folder / "0.png", compress_level=1)
    for number in range(1, 16):
        (folder / f"{number}.png").hardlink_to(folder / "0.png")
    return folder


def test_echoed_patches_are_eight_times_hand_written(race, targets, scans):
    def one_patch(path):
        image = tf.io.decode_png(tf.io.read_file(path), 1, tf.uint16)
        return {
            "image": tf.cast(tf.image.random_crop(image, [PATCH, PATCH, 1]), tf.float32) / 65535
        }

    paths = tf.data.Dataset.list_files(str(scans / "*.png")).repeat()
    by_hand = paths.map(one_patch, tf.data.AUTOTUNE).batch(BATCH).prefetch(tf.data.AUTOTUNE)
    patches = gp.from_folder(scans).shuffle().repeat().decode(PATCH, 1, "uint16", gp.Patch())
    loader = patches.echo(ECHO).batch(BATCH).build()

    def whole_windows():
        """Echoes come in bursts, so each is timed as one batch, with the decoding that it took."""
        batches = iter(loader)
        while True:
            burst = itertools.islice(batches, 16 * ECHO // BATCH)
            yield {"image": tf.concat([batch["image"][:, :1, :1] for batch in burst], 0)}

    rates = race(
        {"tf.data, a patch for each decode": by_hand.__iter__, "echo(16)": whole_windows}, 3
    )
    ratio = rates["echo(16)"] / rates["tf.data, a patch for each decode"]
    targets({"Patch with echo(16) over hand-written": (ratio, 8)})


def test_clahe_beside_opencv(race):
    cv2 = pytest.importorskip("cv2")
    images = (
        np.random.default_rng(0).normal(110, 25, (32, 511, 511, 1)).clip(0, 255).astype("uint8")
    )
    batch = {"image": tf.constant(images)}

    def ours(engine):
        augmenter = gp.Augmenter(gp.CLAHE(), engine=engine)
        augmenter(batch)
        return lambda: map(augmenter, itertools.repeat(batch))

    def opencv():
        cv2.setNumThreads(1)  # an image for each core is faster than all cores on each image
        with ThreadPoolExecutor(machine.cores()) as pool:
            while True:
                done = pool.map(lambda image: cv2.createCLAHE(2.0, (8, 8)).apply(image), images)
                yield {"image": np.stack(list(done))}

    race({"OpenCV, all cores": opencv, "xla": ours("xla"), "graph": ours("graph")}, 1)


def test_positive_patches_cost_little_more_than_plain_ones(race, targets, report, scans, tmp_path):
    y, x = np.ogrid[: FRAME[0], : FRAME[1]]
    Image.fromarray(np.uint8(np.hypot(x - 1500, y - 1200) < 195)).save(tmp_path / "mask.png")
    source = gp.from_files(sorted(scans.glob("*.png")), masks=[tmp_path / "mask.png"] * 16)
    process, grown = psutil.Process(), []
    before = process.memory_info().rss

    def bursts(patch):
        patches = source.shuffle().repeat().decode(PATCH, 1, "uint16", patch).echo(ECHO)
        loader = patches.batch(BATCH).options(ram_budget="1GB").build()

        def stream():
            batches = iter(loader)
            while True:
                burst = itertools.islice(batches, 16 * ECHO // BATCH)
                yield {"image": tf.concat([batch["image"][:, :1, :1] for batch in burst], 0)}
                grown.append(process.memory_info().rss - before)

        return stream

    rates = race({"plain": bursts(gp.Patch()), "positive": bursts(gp.Patch(positive=0.3))}, 6)
    report(f"  the process grew by at most {max(grown) / 1e6:,.0f} MB")
    ratios = {"positive over plain": (rates["positive"] / rates["plain"], 0.8)}
    targets(ratios | {"the budget over the growth": (1e9 / max(grown), 1)})
