"""Colour and tone against Pillow and tf.image. Tolerances are in 8-bit levels."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageEnhance, ImageOps
from scipy import stats

import gpupipe as gp
from tests.transforms.running import change, copies, pictures

ENHANCERS = {
    gp.Brightness: ImageEnhance.Brightness,
    gp.Contrast: ImageEnhance.Contrast,
    gp.Saturation: ImageEnhance.Color,
    gp.Sharpness: ImageEnhance.Sharpness,
}
EXACT = 1e-3


def assert_like_pillow(transform, reference, levels):
    for mode in ("RGB", "L"):
        images = pictures(channels=len(mode))
        images[1, :20], images[2, ..., 0], images[3, 0, :2] = 255, 77, [[0], [128]]
        expected = [reference(Image.fromarray(image.squeeze())).convert(mode) for image in images]
        expected = np.reshape([np.asarray(image) for image in expected], images.shape)
        np.testing.assert_allclose(change(images, transform) * 255, expected, atol=levels)


@pytest.mark.parametrize("amount", [-1, -0.4, 0.9])
@pytest.mark.parametrize("kind", ENHANCERS)
def test_enhancers(kind, amount):
    # Pillow rounds the image that it blends with, and truncates the blend.
    enhance = ENHANCERS[kind]
    assert_like_pillow(kind((amount, amount)), lambda it: enhance(it).enhance(1 + amount), 1.5)


@pytest.mark.parametrize(
    ("transform", "reference", "levels"),
    [
        (gp.Grayscale(), ImageOps.grayscale, 0.51),
        (gp.AutoContrast(), ImageOps.autocontrast, 1.001),
        (gp.Equalize(), ImageOps.equalize, EXACT),
        (gp.Solarize(), ImageOps.solarize, EXACT),
        *[
            (gp.Solarize(n / 255), lambda it, n=n: ImageOps.solarize(it, n), EXACT)
            for n in (0, 77, 255)
        ],
        *[(gp.Posterize(n), lambda it, n=n: ImageOps.posterize(it, n), EXACT) for n in (1, 4, 8)],
    ],
    ids=lambda it: repr(it) if hasattr(it, "p") else "",
)
def test_curves(transform, reference, levels):
    assert_like_pillow(transform, reference, levels)


@pytest.mark.parametrize("turn", [-0.5, -0.13, 0.0, 1 / 3])
def test_hue(turn):
    images = np.random.default_rng(0).choice([0, 1, 90, 91, 200, 255], (2, 30, 30, 3))
    expected = tf.image.adjust_hue(np.float32(images / 255), turn)
    result = change(np.uint8(images), gp.Hue((turn, turn)))
    np.testing.assert_allclose(result, expected, atol=EXACT / 255)


@pytest.mark.parametrize("amount", [-0.7, 1.2])
def test_gamma(amount):
    ramp = np.linspace(0, 1, 256, dtype=np.float32).reshape(1, 16, 16, 1)
    expected = tf.image.adjust_gamma(ramp, 1 + amount)
    np.testing.assert_allclose(change(ramp, gp.Gamma((amount, amount))), expected, atol=EXACT / 255)


def test_equalize_keeps_the_depth_of_16_bit_images():
    image = np.random.default_rng(0).integers(5000, 9000, (1, 64, 64, 1), np.uint16)
    result = change(image, gp.Equalize()).ravel()[np.argsort(image, axis=None)]
    assert len(np.unique(result)) > 2000
    assert np.diff(result).min() >= 0 and np.ptp(result) > 0.9


def test_auto_contrast_leaves_a_flat_image_flat_after_a_warp():
    flat = np.full((2, 20, 20, 3), 77, np.uint8)
    result = change(flat, gp.Rotate(30), gp.AutoContrast(), fill="edge")
    np.testing.assert_allclose(result, 77 / 255, atol=1e-6)


def test_amounts_are_uniform_and_p_is_a_share():
    half = np.full((4000, 1, 1, 1), 0.5, np.float32)
    factors = change(half, gp.Brightness((0.2, 0.6), p=0.25)).ravel() * 2
    assert np.mean(factors != 1) == pytest.approx(0.25, abs=0.02)
    assert stats.kstest(factors[factors != 1], "uniform", (1.2, 0.4)).pvalue > 0.01


def test_posterize_draws_both_ends():
    white = copies(np.full((1, 1, 1, 1), 255, np.uint8), 100)
    assert set(np.rint(change(white, gp.Posterize((1, 3))) * 255).ravel()) == {128, 192, 224}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: gp.Hue(30), ValueError, "fraction of a turn"),
        (lambda: gp.Saturation(1.5), ValueError, "Saturation's amount must be from 0 to 1"),
        (lambda: gp.Gamma((-1, 0)), ValueError, "Gamma's amount"),
        (lambda: gp.Solarize(128), ValueError, "threshold must be from 0 to 1"),
        (lambda: gp.Posterize(0), ValueError, "bits must be from 1 to 8"),
        (lambda: gp.Posterize(2.5), TypeError, "whole number"),
        (lambda: gp.Equalize(p=2), ValueError, "Equalize's p"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
