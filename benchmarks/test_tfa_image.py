"""`tfa_image` beside the real add-ons, where those have C++ ops or we take another route.

Run it on the K80 lane. Both sides are traced graphs with known shapes.
"""

import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

from gpupipe.compat import tfa_image

tfa = pytest.importorskip("tensorflow_addons")

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.random((8, 224, 224, 3), np.float32)
BLOBS = (ndimage.gaussian_filter(IMAGES[..., 0], (0, 6, 6)) > 0.5).astype("uint8")
POINTS = RANDOM.random((8, 224, 224, 2), np.float32) * 224
CALLS = {
    "adjust_hsv_in_yiq": ([IMAGES], [0.5]),
    "connected_components": ([BLOBS], []),
    "equalize": ([(IMAGES * 200).astype("uint8")], []),
    "euclidean_dist_transform": ([BLOBS[..., None]], []),
    "median_filter2d": ([IMAGES], []),
    "resampler": ([IMAGES, POINTS], []),
    "rotate": ([IMAGES], [0.5, "bilinear"]),
    "sparse_image_warp": ([IMAGES, POINTS[:, 0, :10], POINTS[:, 0, :10] + 3], []),
}


@pytest.mark.parametrize("module", [tfa_image, tfa.image], ids=["gpupipe", "addons"])
@pytest.mark.parametrize("function", CALLS)
def test_speed(benchmark, function, module):
    arrays, settings = CALLS[function]
    tensors = [tf.constant(array) for array in arrays]
    graph = tf.function(lambda *inputs: getattr(module, function)(*inputs, *settings))
    benchmark.group = function
    benchmark.pedantic(graph, tensors, rounds=7, warmup_rounds=2)
