"""Each transform against SciPy, Pillow and tensorflow-addons, from matrices written out here."""

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import gpupipe as gp
from tests.device.batches import (
    ENGINES,
    affine,
    augment,
    centred,
    corners_after,
    noise,
    scipy_warp,
    turn,
    unit,
)

H, W = 37, 53
IMAGES = noise(2, H, W)


def slope(degrees):
    return np.tan(np.radians(degrees))


ROTATE = gp.Rotate((25, 25)), centred(turn(25), H, W)
SHRINK = gp.Zoom((-0.3, -0.3)), centred(np.eye(2) * 0.7, H, W)
TRANSLATE = gp.Translate((0.21, 0.21), (-0.1, -0.1)), affine(shift=(0.21 * W, -0.1 * H))
MIRROR = gp.FlipLeftRight(1), centred([[-1, 0], [0, 1]], H, W)
SHEAR = (
    gp.Shear((20, 20), (-10, -10)),
    centred([[1, 0], [slope(10), 1]], H, W) @ centred([[1, slope(20)], [0, 1]], H, W),
)
CASES = {
    "rotate": ROTATE,
    "shrink": SHRINK,
    "magnify": (gp.Zoom((0.6, 0.6)), centred(np.eye(2) * 1.6, H, W)),
    "translate": TRANSLATE,
    "shear": SHEAR,
}


def assert_like_scipy(result, matrix, images=IMAGES, fill="constant", value=0.0):
    for got, image in zip(result["image"], images, strict=True):
        expected = scipy_warp(image, matrix, got.shape[:2], fill, value)
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", CASES)
def test_each_transform_agrees_with_scipy(case, engine):
    transform, matrix = CASES[case]
    assert_like_scipy(augment([transform], IMAGES, engine=engine), matrix)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("fill", "value"), [("constant", 0.4), ("constant", (1, 0, 0.3)), ("reflect", 0), ("edge", 0)]
)
def test_a_chain_is_one_resample_by_the_product_of_its_matrices(fill, value, engine):
    transforms, matrices = zip(ROTATE, MIRROR, TRANSLATE, SHEAR, SHRINK, strict=True)
    transforms += (gp.Translate((-0.2, -0.2)), gp.CenterCrop((31, 45)), gp.Resize((41, 49)))
    matrices += (affine(shift=(-0.2 * W, -0.2 * H)), affine(shift=(-4, -3)))
    matrix = np.linalg.multi_dot([affine(np.diag([49 / 45, 41 / 31])), *matrices[::-1]])
    result = augment(transforms, IMAGES, engine=engine, fill=fill, fill_value=value)
    assert result["image"].shape == (2, 41, 49, 3)
    assert_like_scipy(result, matrix, fill=fill, value=value)


@pytest.mark.parametrize("engine", ENGINES)
def test_reflections_repeat_far_from_the_image(engine):
    result = augment(
        [gp.Translate((1, 1), (-1, -1))] * 3 + [ROTATE[0]], IMAGES, 0, engine, fill="reflect"
    )
    assert_like_scipy(result, ROTATE[1] @ affine(shift=(3 * W, -3 * H)), fill="reflect")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 9, 1), "uint16"),
        ((9, 1, 4), "float32"),
        ((1, 1, 3), "float16"),
        ((1031, 777, 1), "uint8"),
    ],
)
def test_any_size_and_type_agrees_with_scipy(shape, dtype, engine):
    images = noise(1, *shape, dtype)
    result = augment([ROTATE[0]], images, engine=engine, fill_value=0.5)
    assert result["image"].dtype == np.float32
    assert_like_scipy(result, centred(turn(25), *shape[:2]), images, value=0.5)


def test_there_and_back_loses_nothing_to_blur_or_to_the_frame():
    there = [gp.Rotate((33, 33)), gp.Zoom((1, 1))]
    back = [gp.Zoom((-0.5, -0.5)), gp.Rotate((-33, -33))]
    np.testing.assert_allclose(augment(there + back, IMAGES)["image"], unit(IMAGES), atol=1e-4)
    apart = augment([*there, gp.Brightness(0), *back], IMAGES)["image"]
    assert np.abs(apart - unit(IMAGES)).mean() > 0.1


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_flips_and_quarter_turns_copy_pixels(dtype, engine):
    images = noise(24, 7, 7, dtype=dtype)
    plain = augment([], images)["image"]
    transforms = [gp.FlipLeftRight(1), gp.Rotate90(), gp.FlipUpDown(1)]
    turned = augment(transforms, images, engine=engine)["image"]
    quarters = [
        [n for n in range(4) if np.array_equal(got, np.rot90(image[:, ::-1], n)[::-1])]
        for got, image in zip(turned, plain, strict=True)
    ]
    assert {n for (n,) in quarters} == {0, 1, 2, 3}


@pytest.mark.parametrize(("flip", "axis"), [(gp.FlipLeftRight, 2), (gp.FlipUpDown, 1)])
def test_each_flip_has_its_own_axis(flip, axis):
    plain = augment([], IMAGES)["image"]
    np.testing.assert_array_equal(augment([flip(1)], IMAGES)["image"], np.flip(plain, axis))
    np.testing.assert_array_equal(augment([flip(0)], IMAGES)["image"], plain)


@pytest.mark.parametrize("engine", ENGINES)
def test_quarter_turns_of_an_oblong_keep_its_middle(engine):
    images, fill = noise(24, 4, 7, dtype="float32"), np.float32([0.1, 0.7, 0.3])
    turned = augment([gp.Rotate90()], images, engine=engine, fill_value=fill)["image"]

    def expected(image, quarters):
        if quarters % 2 == 0:
            return np.rot90(image, quarters)
        frame = np.tile(fill, (4, 7, 1))
        frame[:, 1:5] = np.rot90(image, quarters)[2:6]
        return frame

    quarters = [
        [n for n in range(4) if np.array_equal(got, expected(image, n))]
        for got, image in zip(turned, images, strict=True)
    ]
    assert {n for (n,) in quarters} == {0, 1, 2, 3}


def test_a_fixed_right_angle_lands_on_the_pixel_grid():
    images = noise(1, 201, 201)
    turned = augment([gp.Rotate((90, 90))], images)["image"]
    np.testing.assert_allclose(turned, np.rot90(unit(images), axes=(1, 2)), atol=1e-6)


def test_rotate_turns_as_pillow_does():
    image = noise(1, H, W, 1, "float32")
    expected = Image.fromarray(image[0, ..., 0]).rotate(25, Image.Resampling.BILINEAR)
    got = augment([ROTATE[0]], image)["image"][0, ..., 0]
    middle = np.s_[8:-8, 16:-16]  # Pillow cuts the border sharply
    np.testing.assert_allclose(got[middle], np.array(expected)[middle], atol=1e-4)


@pytest.mark.k80
@pytest.mark.parametrize(
    ("fill", "mode"), [("constant",) * 2, ("reflect",) * 2, ("edge", "nearest")]
)
def test_rotate_agrees_with_tensorflow_addons(fill, mode):
    import tensorflow_addons as tfa

    expected = tfa.image.rotate(np.float32(unit(IMAGES)), np.radians(25), "bilinear", mode)
    got = augment([ROTATE[0]], IMAGES, engine="xla", fill=fill)["image"]
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_shear_tilts_counter_clockwise():
    top_left, _, _, bottom_left = corners_after([gp.Shear((45, 45))], 1, 10, 20)[0]
    np.testing.assert_allclose(top_left - bottom_left, [-10, -10])
    top_left, top_right, _, _ = corners_after([gp.Shear(0, (45, 45))], 1, 10, 20)[0]
    np.testing.assert_allclose(top_right - top_left, [20, -20])


def top_edge(corners):
    across, down = (corners[:, 1] - corners[:, 0]).T
    return across - 1j * down


@pytest.mark.parametrize(
    ("transform", "measure", "low", "high"),
    [
        (gp.Rotate(40), lambda c: np.angle(top_edge(c), deg=True), -40, 40),
        (gp.Zoom((-0.2, 0.5)), lambda c: np.abs(top_edge(c)) / 8, 0.8, 1.5),
        (gp.Translate(0.25, 0), lambda c: c[:, 0, 0], -2, 2),
        (gp.Translate(0.25), lambda c: c[:, 0, 1], -1, 1),
        (gp.Shear(0, (5, 30)), lambda c: np.angle(top_edge(c), deg=True), 5, 30),
    ],
)
def test_each_sample_draws_evenly_from_the_range(transform, measure, low, high):
    drawn = measure(corners_after([transform], 2000, 4, 8))
    assert low - 1e-6 <= drawn.min() and drawn.max() <= high + 1e-6
    assert stats.kstest(drawn, stats.uniform(low, high - low).cdf).pvalue > 0.001


def test_draws_are_independent_between_axes_and_transforms():
    x, y = corners_after([gp.Translate(0.5)], 2000, 4, 4)[:, 0].T
    assert abs(np.corrcoef(x, y)[0, 1]) < 0.08
    twice = corners_after([gp.FlipLeftRight(), gp.FlipLeftRight()], 2000, 4, 4)
    assert np.mean(twice[:, 0, 0] == 4) == pytest.approx(0.5, abs=0.04)


def test_p_is_the_share_of_samples_that_move_and_leaves_the_range_alone():
    angles = np.angle(top_edge(corners_after([gp.Rotate((10, 30), p=0.3)], 2000, 4, 8)), deg=True)
    moved = angles[angles != 0]
    assert len(moved) / 2000 == pytest.approx(0.3, abs=0.04)
    assert stats.kstest(moved, stats.uniform(10, 20).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: gp.Rotate(-5), ValueError, "Rotate's degrees must be from 0"),
        (lambda: gp.Rotate((9, 1)), ValueError, "low <= high"),
        (lambda: gp.Rotate("15"), TypeError, "Rotate's degrees must be a number"),
        (lambda: gp.Rotate(float("nan")), ValueError, "Rotate's degrees"),
        (lambda: gp.FlipLeftRight(50), ValueError, "FlipLeftRight's p must be from 0 to 1"),
        (lambda: gp.Zoom(1), ValueError, "Zoom's amount must be from 0 to 0.99"),
        (lambda: gp.Translate(10), ValueError, "a fraction of the size"),
        (lambda: gp.Shear(0, 90), ValueError, "Shear's y must be from 0 to 89"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
