import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.transforms import histograms
from tests.transforms.running import change, pictures


@pytest.mark.parametrize(
    ("frame", "clip", "tiles"),
    [
        ((131, 97), 2, 8),
        ((64, 201), 4, (3, 5)),
        ((256, 256), 2, 8),
        ((37, 41), 0, 2),
        ((5, 7), 40, 8),
    ],
)
def test_clahe_matches_opencv(frame, clip, tiles):
    cv2 = pytest.importorskip("cv2")
    images = pictures(2, *frame, channels=2)
    images[1, : frame[0] // 2] = 0  # a scan's background
    ours = change(images, gp.CLAHE(clip, tiles)) * 255
    theirs = cv2.createCLAHE(clip, np.broadcast_to(tiles, 2)[::-1].tolist())
    for sample, channel in np.ndindex(2, 2):
        gap = np.abs(ours[sample, ..., channel] - theirs.apply(images[sample, ..., channel].copy()))
        assert gap.max() <= 1.01 and gap.mean() < 0.4


def test_clahe_keeps_sixteen_bits():
    ramp = np.arange(20_000, 24_096, dtype=np.uint16).reshape(1, 64, 64, 1)
    result = change(ramp, gp.CLAHE(tiles=1)).ravel()
    assert (np.diff(result) > 0).all() and np.ptp(result) > 2 * 4096 / 65535


def test_both_ways_of_counting_are_right():
    levels = pictures(2, 9, 11)
    expected = [[np.bincount(plane.ravel(), minlength=256) for plane in it.T] for it in levels]
    for way in (histograms.by_comparing, histograms.by_scattering):
        np.testing.assert_array_equal(way(tf.constant(levels, tf.float32), [1, 2]), expected)


def test_standardize_also_faint_and_flat_images():
    images = pictures(3).astype(np.uint16) * 257
    images[1] = 60_000 + images[1] % 5
    images[2] = 12_345
    exact = images[:2].astype(np.float64)
    exact = (exact - exact.mean((1, 2, 3), keepdims=True)) / exact.std((1, 2, 3), keepdims=True)
    result = change(images, gp.Standardize())
    np.testing.assert_allclose(result[:2], exact, atol=5e-3)
    assert not result[2].any()
    with pytest.raises(ValueError, match=r"CLAHE works on pixels from 0 to 1.*after Standardize"):
        change(images, gp.Standardize(), gp.CLAHE())


def test_a_lambda_that_would_be_clipped_is_named():
    def run(*transforms):
        gp.Augmenter(*transforms, engine="graph")({"image": pictures(1)}, seed=0)

    standardise = gp.Lambda(tf.image.per_image_standardization)
    with pytest.raises(ValueError, match=r"per_image_standardization.*Brightness.*clips"):
        run(standardise, gp.FlipUpDown(), gp.Brightness(0.1))
    run(gp.Lambda(tf.sqrt), gp.Brightness(0.1), standardise)


@pytest.mark.parametrize("last", [gp.Standardize(), gp.Lambda(tf.image.per_image_standardization)])
def test_a_standardised_image_previews_like_its_original(last):
    ramp = np.broadcast_to(np.linspace(0, 255, 160).astype(np.uint8)[:, None], (1, 160, 160, 1))
    sheet = np.asarray(
        gp.from_arrays(ramp)
        .batch(1)
        .augment(last)
        .options(engine="graph")
        .build()
        .preview(samples=1, variations=1),
        int,
    )
    assert np.abs(sheet[100, 8:168] - sheet[100, 176:336]).max() <= 1
