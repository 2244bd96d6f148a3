import numpy as np
import pytest
from scipy import ndimage, stats

import gpupipe as gp
from tests.transforms.running import change, pictures, run


@pytest.mark.parametrize(("sigma", "size"), [(0, 9), (0.7, 21), (2, 21), (3, 2)])
def test_blur_is_scipys(sigma, size):
    images = pictures(2, size, size + 3) / 255
    radius = int(np.ceil(3 * sigma))
    expected = ndimage.gaussian_filter(images, sigma, radius=radius, axes=(1, 2))
    np.testing.assert_allclose(change(images, gp.GaussianBlur(sigma)), expected, atol=1e-6)


def test_blur_draws_sigma_from_its_range():
    dots = np.zeros((300, 1, 21, 1), np.float32)
    dots[:, :, 10] = 1
    spread = change(dots, gp.GaussianBlur((1, 2)))[:, 0, :, 0] @ np.arange(-10, 11) ** 2
    assert stats.kstest(np.sqrt(spread), "uniform", (1, 1)).pvalue > 0.01


def test_sharpness_leaves_images_with_no_inside_alone():
    images = pictures(2, 2, 5)
    np.testing.assert_allclose(change(images, gp.Sharpness(1)), images / 255, atol=1e-6)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_noise_is_normal_and_white(channels):
    noise = change(np.full((2, 64, 64, channels), 0.5), gp.GaussianNoise(0.05)) - 0.5
    assert stats.kstest(noise.ravel(), stats.norm(0, 0.05).cdf).pvalue > 0.01
    for axis in range(4 if channels > 1 else 3):
        assert abs(np.corrcoef(noise.ravel(), np.roll(noise, 1, axis).ravel())[0, 1]) < 0.04


def erased(transform, height=60, width=80):
    holes = change(np.ones((300, height, width, 1), np.float32), transform)[..., 0] == 0
    tall, wide = holes.any(axis=2).sum(axis=1), holes.any(axis=1).sum(axis=1)
    assert (holes.sum(axis=(1, 2)) == tall * wide).all()
    return holes, tall, wide


def test_erase_follows_scale_and_ratio_and_reaches_every_edge():
    holes, tall, wide = erased(gp.Erase(scale=(0.1, 0.2), ratio=(0.5, 4)))
    assert stats.kstest(tall * wide / (60 * 80), "uniform", (0.1, 0.1)).pvalue > 0.01
    assert stats.kstest(np.log2(wide / tall), "uniform", (-1, 3)).pvalue > 0.01
    assert all(np.take(holes, end, axis).any() for end in (0, -1) for axis in (1, 2))


@pytest.mark.parametrize("size", [(20, 200), (200, 20)])
def test_erase_keeps_its_area_in_a_narrow_frame(size):
    _, tall, wide = erased(gp.Erase(scale=0.5), *size)
    np.testing.assert_allclose(tall * wide, 2000, rtol=0.03)


def test_erase_paints_its_value_and_spares_the_mask():
    batch = {"image": pictures(), "mask": np.ones((4, 37, 41), np.uint8)}
    result = run([gp.Erase(scale=1, value=(0.25, 0.5, 1))], batch)
    assert (result["image"] == [0.25, 0.5, 1]).all() and result["mask"].all()
    noise = change(pictures(), gp.Normalize(), gp.Erase(scale=1, value="noise"))
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gp.GaussianBlur(-1), "sigma must be from 0 to 16"),
        (lambda: gp.GaussianNoise(10), "sigma must be from 0 to 1"),
        (lambda: gp.Erase(scale=(0.5, 0.1)), "low <= high"),
        (lambda: gp.Erase(value="random"), "'noise'"),
        (lambda: change(pictures(channels=1), gp.Erase(value=(0, 0, 0))), "has 3 values"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
