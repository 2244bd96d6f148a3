"""`tfa_image` on harder input than the record holds, and where it departs from the add-ons."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps
from scipy import ndimage
from scipy.interpolate import RBFInterpolator

from gpupipe.compat import tfa_image as ti
from tests.compat.cases import FLOW, KNOWN, POINTS, SOURCE, SPLINE, TILT, VALUES, noise, picture

GREY, RGB, BATCH = picture(2), picture(3), picture(4)


def serpent():
    """One region that winds through every second column."""
    image = np.zeros((31, 111), bool)
    image[:, ::2] = image[0, 1::4] = image[-1, 3::4] = True
    return image


MASKS = {
    "near-percolation": noise(131, 111) < 0.59,
    "serpent": serpent(),
    "one-hole": np.arange(37 * 41).reshape(37, 41) > 0,
    "one-row": noise(1, 40) < 0.8,
    "one-column": noise(40, 1) < 0.8,
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_regions_are_scipys(mask):
    np.testing.assert_array_equal(ti.connected_components(mask), ndimage.label(mask)[0])
    distances = ti.euclidean_dist_transform(mask.astype("uint8"))
    np.testing.assert_allclose(distances, ndimage.distance_transform_edt(mask), rtol=1e-6)


def test_equalize_is_pillows():
    image = (noise(131, 111, 3, high=14) ** 2).astype("uint8")
    np.testing.assert_array_equal(ti.equalize(image), ImageOps.equalize(Image.fromarray(image)))


def test_order_two_is_scipys_thin_plate_spline():
    known, values, wanted = SPLINE
    expected = RBFInterpolator(known[0], values[0], kernel="thin_plate_spline")(wanted[0])
    np.testing.assert_allclose(ti.interpolate_spline(*SPLINE, 2)[0], expected, atol=1e-9)


def test_random_cutouts_stay_whole_and_move_in_a_dataset():
    batches = tf.data.Dataset.from_tensor_slices(tf.ones([300, 6, 9, 1])).batch(200)
    cut = np.concatenate(list(batches.map(lambda batch: ti.random_cutout(batch, (2, 4)))))
    assert ((cut == 0).sum(axis=(1, 2, 3)) == 8).all()
    corners = {tuple(np.argwhere(image[..., 0] == 0)[0]) for image in cut}
    assert corners == {(row, column) for row in range(4) for column in range(5)}


def test_an_even_median_of_bright_uint8_does_not_overflow():
    image = np.uint8([[200, 250]] * 2)
    assert (ti.median_filter2d(image, 2).numpy() == 225).all()


def test_a_sigma_of_zero_leaves_the_image_alone():
    np.testing.assert_array_equal(ti.gaussian_filter2d(RGB, 5, 0.0), RGB)


def test_settings_may_be_graph_tensors():
    def both(image, amount):
        return ti.gaussian_filter2d(image, sigma=amount), ti.sharpness(image, amount)

    image, graph = picture(3, "uint8"), tf.function(both, autograph=False)
    for amount in (0.0, 1.0, 1.6):
        np.testing.assert_array_equal(graph(image, tf.constant(amount)), both(image, amount))


def test_shears_take_any_number_of_channels():
    np.testing.assert_array_equal(
        ti.shear_x(RGB[..., :1], 0.4, 7), ti.shear_x(RGB, 0.4, 7)[..., :1]
    )


def test_a_cutout_outside_the_image_changes_nothing():
    np.testing.assert_array_equal(ti.cutout(BATCH, 2, (-5, 40)), BATCH)


def test_resampler_reads_zero_at_points_that_are_not_finite():
    points = np.float32([[[np.nan, 1], [1, np.inf], [1, 2]]])
    np.testing.assert_array_equal(
        ti.resampler(BATCH[:1], points)[0, :, 0], [0, 0, BATCH[0, 2, 1, 0]]
    )


BAD_CALLS = [
    (ValueError, "`images` must have rank", lambda: ti.rotate(GREY[0], 1)),
    (TypeError, "`images` is uint16", lambda: ti.rotate(picture(2, "uint16"), 1)),
    (ValueError, "`interpolation`.*cubic", lambda: ti.rotate(GREY, 1, "cubic")),
    (ValueError, "`fill_mode`.*edge", lambda: ti.translate(GREY, [1, 1], fill_mode="edge")),
    (ValueError, "`transforms`.*length 8", lambda: ti.transform(GREY, TILT[:6])),
    (ValueError, "`output_shape`", lambda: ti.transform(GREY, TILT, output_shape=[1, 2, 3])),
    (ValueError, "`transforms` is empty", lambda: ti.compose_transforms([])),
    (ValueError, "`image` must have rank 3", lambda: ti.shear_y(BATCH, 1, 0)),
    (ValueError, "`filter_shape`", lambda: ti.mean_filter2d(GREY, (3, 3, 3))),
    (ValueError, "`filter_shape`", lambda: ti.median_filter2d(GREY, 0)),
    (ValueError, "`padding`", lambda: ti.mean_filter2d(GREY, padding="same")),
    (ValueError, "`sigma` must be 0 or more", lambda: ti.gaussian_filter2d(GREY, sigma=-1)),
    (ValueError, "`sigma` must be one", lambda: ti.gaussian_filter2d(GREY, sigma=[1, 2, 3])),
    (ValueError, "3 × 3", lambda: ti.sharpness(GREY[:2], 2)),
    (ValueError, "outside 0..255", lambda: ti.equalize(GREY * 300)),
    (ValueError, "`bins`", lambda: ti.equalize(GREY, 1)),
    (ValueError, "`image`.*length 3", lambda: ti.adjust_hsv_in_yiq(RGB[..., :2])),
    (TypeError, "`image` is bool", lambda: ti.adjust_hsv_in_yiq(RGB > 0)),
    (ValueError, "`max_delta_hue`", lambda: ti.random_hsv_in_yiq(RGB, -1)),
    (ValueError, "`lower_value`", lambda: ti.random_hsv_in_yiq(RGB, lower_value=2)),
    (ValueError, "`mask_size` must be even", lambda: ti.random_cutout(BATCH, 3)),
    (ValueError, "`offset`", lambda: ti.cutout(BATCH[:1], 2, [[1, 1], [2, 2]])),
    (ValueError, "`indexing`", lambda: ti.interpolate_bilinear(BATCH, POINTS, "yx")),
    (ValueError, "`image`.*2 × 2", lambda: ti.dense_image_warp(BATCH[:, :1], FLOW[:, :1])),
    (TypeError, "`data` is uint8", lambda: ti.resampler(picture(4, "uint8"), POINTS)),
    (ValueError, "`warp`", lambda: ti.resampler(BATCH, [1, 2])),
    (ValueError, "`warp`.*each image", lambda: ti.resampler(BATCH, POINTS[:1])),
    (ValueError, "order", lambda: ti.interpolate_spline(KNOWN, VALUES, KNOWN, 0)),
    (ValueError, "`query_points`", lambda: ti.interpolate_spline(KNOWN, VALUES, POINTS, 2)),
    (ValueError, "`num_boundary", lambda: ti.sparse_image_warp(BATCH, SOURCE, SOURCE, 2, 0, -1)),
    (TypeError, "rank 2 or 3", lambda: ti.connected_components(BATCH)),
    (TypeError, "uint8", lambda: ti.euclidean_dist_transform(GREY)),
    (TypeError, "`dtype`", lambda: ti.euclidean_dist_transform(picture(2, "uint8"), tf.int32)),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD_CALLS, ids=[c[1] for c in BAD_CALLS])
def test_bad_arguments_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "value", "message"),
    [
        (ti.equalize, GREY * 300, "outside 0..255"),
        (ti.mean_filter2d, GREY[0], "must have rank"),
        (ti.connected_components, BATCH, "must have rank"),
        (lambda size: ti.cutout(BATCH, size), np.float32(3), "must be even"),
    ],
)
def test_what_only_the_running_graph_knows_is_checked_there(call, value, message):
    graph = tf.function(call, input_signature=[tf.TensorSpec(None)], autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        graph(value)
