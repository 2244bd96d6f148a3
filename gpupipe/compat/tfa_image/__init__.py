"""The functions of `tensorflow_addons.image`, for any TensorFlow from 2.14 on.

    from gpupipe.compat import tfa_image   # in place of tfa.image

They take the add-ons' arguments and defaults and give their results, using core TensorFlow ops
only. docs/tfa-image.md lists the few differences, and what runs on the host.
"""

from ._color import adjust_hsv_in_yiq, blend, equalize, random_hsv_in_yiq, sharpness
from ._cutout import cutout, random_cutout
from ._filters import gaussian_filter2d, mean_filter2d, median_filter2d
from ._projective import (
    angles_to_projective_transforms,
    compose_transforms,
    rotate,
    shear_x,
    shear_y,
    transform,
    translate,
    translate_xy,
    translations_to_projective_transforms,
)
from ._regions import connected_components, euclidean_dist_transform
from ._sampling import dense_image_warp, interpolate_bilinear, resampler
from ._splines import interpolate_spline, sparse_image_warp

__all__ = [
    "adjust_hsv_in_yiq",
    "angles_to_projective_transforms",
    "blend",
    "compose_transforms",
    "connected_components",
    "cutout",
    "dense_image_warp",
    "equalize",
    "euclidean_dist_transform",
    "gaussian_filter2d",
    "interpolate_bilinear",
    "interpolate_spline",
    "mean_filter2d",
    "median_filter2d",
    "random_cutout",
    "random_hsv_in_yiq",
    "resampler",
    "rotate",
    "sharpness",
    "shear_x",
    "shear_y",
    "sparse_image_warp",
    "transform",
    "translate",
    "translate_xy",
    "translations_to_projective_transforms",
]
