"""Changes to pixel values: blending, sharpening, equalising, and hue in YIQ."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from ._arguments import (
    TensorLike,
    as_type,
    at_least,
    checked,
    ending_in,
    of_rank,
    shaped_like,
    sizes,
    to_batch,
)
from ._filters import correlate

# NTSC's coefficients to three places. Those of tf.image.rgb_to_yiq give other results.
_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
# Pillow's ImageFilter.SMOOTH.
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def blend(image1: TensorLike, image2: TensorLike, factor: TensorLike) -> tf.Tensor:
    """`image1 + factor * (image2 - image1)`, for images on a scale of 0 to 255.

    The result is float32, rounded to whole numbers, which ruins images on a scale of 0 to 1.

    Args:
        image1, image2: Images of one shape.
        factor: A scalar. Outside 0 to 1, the result is clipped to 0 to 255. Exactly 0 or 1 returns
            that image unrounded, and in its own type unless the factor is known only when the graph
            runs.

    Example:
        halfway = tfa_image.blend(images[0] * 255, images[1] * 255, 0.5)
    """
    with tf.name_scope("blend"):
        image1, image2 = tf.convert_to_tensor(image1), tf.convert_to_tensor(image2)
        factor = of_rank(as_type(factor, tf.float32), "factor", 0)
        known = tf.get_static_value(factor)
        if known is not None and known in (0, 1):
            return image2 if known else image1
        start, end = tf.cast(image1, tf.float32), tf.cast(image2, tf.float32)
        mixed = tf.round(start + factor * (end - start))
        mixed = tf.where((factor < 0) | (factor > 1), tf.clip_by_value(mixed, 0, 255), mixed)
        if known is None:
            return tf.where(tf.equal(factor, 0), start, tf.where(tf.equal(factor, 1), end, mixed))
        return mixed


def sharpness(image: TensorLike, factor: TensorLike, name: str | None = None) -> tf.Tensor:
    """Smooth or sharpen, by a `blend` of a smoothed copy and the image.

    The outermost pixels are not smoothed. The result has the image's shape and type.

    Args:
        image: HW, HWC or NHWC, at least 3 × 3, on a scale of 0 to 255 whatever its type.
        factor: 0 gives the smoothed copy, 1 the image, and more a sharper one.
        name: A name scope for the ops.

    Example:
        sharper = tfa_image.sharpness(images * 255, 2.0)
    """
    with tf.name_scope(name or "sharpness"):
        image = tf.convert_to_tensor(image)
        batch = at_least(tf.cast(to_batch(image, "image"), tf.float32), "image", 3)
        inner = correlate(batch, tf.constant(_SMOOTH))
        if not image.dtype.is_floating:
            inner = tf.cast(tf.cast(inner, image.dtype), tf.float32)
        border = [[0, 0], [1, 1], [1, 1], [0, 0]]
        is_inner = tf.pad(tf.ones_like(inner, tf.bool), border)
        smoothed = tf.where(is_inner, tf.pad(inner, border), batch)
        return shaped_like(tf.cast(blend(smoothed, batch, factor), image.dtype), image)


def equalize(image: TensorLike, bins: int = 256, name: str | None = None) -> tf.Tensor:
    """Flatten the histogram of each channel of each image, as Pillow's `ImageOps.equalize` does.

    The result has the image's shape and type.

    Args:
        image: HW, HWC or NHWC, with values from 0 to `bins - 1`. Fractions are cut off.
        bins: How many levels there are.
        name: A name scope for the ops.

    Example:
        flat = tfa_image.equalize(tf.cast(images * 255, tf.uint8))
    """
    with tf.name_scope(name or "equalize"):
        image = tf.convert_to_tensor(image)
        if bins < 2:
            raise ValueError(f"`bins` must be 2 or more, but is {bins}.")
        levels = tf.cast(to_batch(image, "image"), tf.int64)
        if image.dtype != tf.uint8 or bins < 256:
            levels = checked(
                levels,
                tf.reduce_all((levels >= 0) & (levels < bins)),
                f"`image` has values outside 0..{bins - 1}. Rescale it, or raise `bins`.",
            )
        # One histogram for each channel of each image, laid end to end.
        count, _, _, channels = sizes(levels)
        planes = tf.range(tf.cast(count * channels, tf.int64))
        slots = levels + bins * tf.reshape(planes, [count, 1, 1, channels])
        ones = tf.ones_like(slots, tf.float64)  # a GPU can't sum segments of int64
        histograms = tf.math.unsorted_segment_sum(ones, slots, count * channels * bins)
        tables = _equalizing_tables(tf.reshape(histograms, [-1, bins]), bins)
        return shaped_like(tf.cast(tf.gather(tf.reshape(tables, [-1]), slots), image.dtype), image)


def adjust_hsv_in_yiq(
    image: TensorLike,
    delta_hue: TensorLike = 0,
    scale_saturation: TensorLike = 1,
    scale_value: TensorLike = 1,
    name: str | None = None,
) -> tf.Tensor:
    """Change hue, saturation and value with one linear map, by way of YIQ.

    Args:
        image: RGB in the last axis. The result has its shape and type and is not clipped, so
            integers that leave their range wrap around.
        delta_hue: Radians by which to turn the I and Q axes.
        scale_saturation: A factor for I and Q.
        scale_value: A factor for Y, I and Q.
        name: A name scope for the ops.

    Example:
        vivid = tfa_image.adjust_hsv_in_yiq(images, scale_saturation=1.5)
    """
    with tf.name_scope(name or "adjust_hsv_in_yiq"):
        image = ending_in(tf.convert_to_tensor(image), "image", 3)
        if not (image.dtype.is_floating or image.dtype.is_integer):
            raise TypeError(f"`image` is {image.dtype.name}. Cast it to integers or floats.")
        dtype = tf.float64 if image.dtype == tf.float64 else tf.float32
        hue = of_rank(as_type(delta_hue, dtype), "delta_hue", 0)
        saturation = of_rank(as_type(scale_saturation, dtype), "scale_saturation", 0)
        value = of_rank(as_type(scale_value, dtype), "scale_value", 0)

        def in_rgb(yiq_matrix: TensorLike) -> tf.Tensor:
            return tf.constant(np.linalg.inv(_RGB_TO_YIQ) @ yiq_matrix @ _RGB_TO_YIQ, dtype)

        luma, chroma = in_rgb(np.diag([1, 0, 0])), in_rgb(np.diag([0, 1, 1]))
        quarter_turn = in_rgb([[0, 0, 0], [0, 0, -1], [0, 1, 0]])
        matrix = value * (luma + saturation * (tf.cos(hue) * chroma + tf.sin(hue) * quarter_turn))
        rgb = tf.image.convert_image_dtype(image, dtype)
        # Not matmul, which recent GPUs round to TF32.
        red, green, blue = tf.unstack(rgb, num=3, axis=-1)
        mixed = [red * matrix[i, 0] + green * matrix[i, 1] + blue * matrix[i, 2] for i in range(3)]
        return tf.image.convert_image_dtype(tf.stack(mixed, axis=-1), image.dtype)


def random_hsv_in_yiq(
    image: TensorLike,
    max_delta_hue: float = 0,
    lower_saturation: float = 1,
    upper_saturation: float = 1,
    lower_value: float = 1,
    upper_value: float = 1,
    seed: int | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """`adjust_hsv_in_yiq` with settings drawn uniformly, once for the whole of `image`.

    Args:
        image: RGB in the last axis.
        max_delta_hue: The hue turns by up to so many radians either way.
        lower_saturation, upper_saturation, lower_value, upper_value: The bounds of the two factors,
            from 0 up.
        seed: An op-level seed, as in `tf.random.uniform`.
        name: A name scope for the ops.

    Example:
        tinted = tfa_image.random_hsv_in_yiq(images, max_delta_hue=0.2)
    """
    if max_delta_hue < 0:
        raise ValueError(f"`max_delta_hue` must be 0 or more, but is {max_delta_hue}.")
    factors = {
        "saturation": (lower_saturation, upper_saturation),
        "value": (lower_value, upper_value),
    }
    for kind, (low, high) in factors.items():
        if not 0 <= low <= high:
            raise ValueError(
                f"Expected 0 <= `lower_{kind}` <= `upper_{kind}`, but they are {low} and {high}."
            )
    with tf.name_scope(name or "random_hsv_in_yiq"):
        hue, saturation, value = (
            low if low == high else tf.random.uniform([], low, high, seed=seed)
            for low, high in [(-max_delta_hue, max_delta_hue), *factors.values()]
        )
        return adjust_hsv_in_yiq(image, hue, saturation, value)


def _equalizing_tables(histograms: tf.Tensor, bins: int) -> tf.Tensor:
    """For each row of counts, the new level of every old level."""
    darker = tf.cumsum(histograms, axis=1, exclusive=True)
    below_brightest = tf.reduce_max(darker * tf.sign(histograms), axis=1, keepdims=True)
    per_level = tf.floor(below_brightest / (bins - 1))
    spread = tf.floor((darker + tf.floor(per_level / 2)) / tf.maximum(per_level, 1))
    unchanged = tf.range(bins, dtype=histograms.dtype)
    return tf.where(per_level > 0, tf.minimum(spread, bins - 1), unchanged)
