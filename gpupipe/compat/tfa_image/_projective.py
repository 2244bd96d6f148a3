"""Warps by a 3 × 3 matrix, all through the core op `ImageProjectiveTransformV3`."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from ._arguments import TensorLike, as_type, choice, ending_in, from_batch, of_rank, to_batch

_IMAGE_TYPES = (tf.uint8, tf.int32, tf.int64, tf.float16, tf.float32, tf.float64)


def transform(
    images: TensorLike,
    transforms: TensorLike,
    interpolation: str = "nearest",
    fill_mode: str = "constant",
    output_shape: TensorLike | None = None,
    name: str | None = None,
    fill_value: TensorLike = 0.0,
) -> tf.Tensor:
    """Warp images by projective matrices. Gradients reach the images only.

    Args:
        images: HW, HWC or NHWC; uint8, int32, int64, float16, float32 or float64.
        transforms: `[8]` for all images, or `[N, 8]`. A row holds a 3 × 3 matrix without its final
            1. The matrix takes an output pixel's `(x, y, 1)` to the place it is read from.
        interpolation: `"nearest"` or `"bilinear"`.
        fill_mode: What lies beyond the edge: `"constant"`, `"reflect"`, `"wrap"` or `"nearest"`.
        output_shape: `(height, width)` in pixels. By default, the input's.
        name: A name scope for the ops.
        fill_value: The scalar that `"constant"` fills with.

    Example:
        wider = tfa_image.transform(images, [0.5, 0, 0, 0, 1, 0, 0, 0], "bilinear")
    """
    with tf.name_scope(name or "transform"):
        images = tf.convert_to_tensor(images)
        if images.dtype not in _IMAGE_TYPES:
            allowed = ", ".join(dtype.name for dtype in _IMAGE_TYPES)
            raise TypeError(f"`images` is {images.dtype.name}. Cast it to one of {allowed}.")
        batch = to_batch(images, "images")
        if output_shape is None:
            known = batch.shape[1:3]
            output_shape = known if known.is_fully_defined() else tf.shape(batch)[1:3]
        output_shape = of_rank(as_type(output_shape, tf.int32), "output_shape", 1)
        warped = tf.raw_ops.ImageProjectiveTransformV3(
            images=batch,
            transforms=_rows(transforms, "transforms", 8),
            output_shape=ending_in(output_shape, "output_shape", 2),
            fill_value=of_rank(as_type(fill_value, tf.float32), "fill_value", 0),
            interpolation=choice(interpolation, "interpolation", ("nearest", "bilinear")),
            fill_mode=choice(fill_mode, "fill_mode", ("constant", "reflect", "wrap", "nearest")),
        )
        return from_batch(warped, images)


def rotate(
    images: TensorLike,
    angles: TensorLike,
    interpolation: str = "nearest",
    fill_mode: str = "constant",
    name: str | None = None,
    fill_value: TensorLike = 0.0,
) -> tf.Tensor:
    """Turn images counter-clockwise about their centres.

    Args:
        images, interpolation, fill_mode, name, fill_value: As in `transform`.
        angles: In radians: a scalar, or one for each image.

    Example:
        turned = tfa_image.rotate(images, 0.3, interpolation="bilinear")
    """
    with tf.name_scope(name or "rotate"):
        images = tf.convert_to_tensor(images)
        shape = tf.shape(to_batch(images, "images"))
        transforms = angles_to_projective_transforms(angles, shape[1], shape[2])
        return transform(images, transforms, interpolation, fill_mode, fill_value=fill_value)


def translate(
    images: TensorLike,
    translations: TensorLike,
    interpolation: str = "nearest",
    fill_mode: str = "constant",
    name: str | None = None,
    fill_value: TensorLike = 0.0,
) -> tf.Tensor:
    """Move images right by `dx` and down by `dy` pixels.

    Args:
        images, interpolation, fill_mode, name, fill_value: As in `transform`.
        translations: `[dx, dy]`, or one such row for each image.

    Example:
        moved = tfa_image.translate(images, [3, -6])
    """
    with tf.name_scope(name or "translate"):
        transforms = translations_to_projective_transforms(translations)
        return transform(images, transforms, interpolation, fill_mode, fill_value=fill_value)


def translate_xy(image: TensorLike, translate_to: TensorLike, replace: TensorLike) -> tf.Tensor:
    """Move one image, with nearest sampling.

    Args:
        image: HWC.
        translate_to: `[dx, dy]` in pixels.
        replace: What uncovered pixels become: a scalar, or a value for each channel.

    Example:
        moved = tfa_image.translate_xy(images[0], [3, 0], replace=0.5)
    """
    return _transform_over(image, translations_to_projective_transforms(translate_to), replace)


def shear_x(image: TensorLike, level: TensorLike, replace: TensorLike) -> tf.Tensor:
    """Slide row `y` of an HWC image left by `level * y` pixels, with nearest sampling.

    Args:
        image, replace: As in `translate_xy`.
        level: The slope.

    Example:
        slanted = tfa_image.shear_x(images[0], 0.2, replace=0.5)
    """
    return _transform_over(image, _affine(1, level, 0, 0, 1, 0), replace)


def shear_y(image: TensorLike, level: TensorLike, replace: TensorLike) -> tf.Tensor:
    """Slide column `x` of an HWC image up by `level * x` pixels, with nearest sampling.

    Args:
        image, replace: As in `translate_xy`.
        level: The slope.

    Example:
        slanted = tfa_image.shear_y(images[0], 0.2, replace=0.5)
    """
    return _transform_over(image, _affine(1, 0, 0, level, 1, 0), replace)


def angles_to_projective_transforms(
    angles: TensorLike, image_height: TensorLike, image_width: TensorLike, name: str | None = None
) -> tf.Tensor:
    """The `[N, 8]` float32 rows with which `transform` turns images.

    Args:
        angles: A scalar or `[N]`, in radians counter-clockwise about the centre.
        image_height, image_width: The images' size in pixels.
        name: A name scope for the ops.

    Example:
        turn = tfa_image.angles_to_projective_transforms(0.3, 32.0, 32.0)
    """
    with tf.name_scope(name or "angles_to_projective_transforms"):
        angles = of_rank(as_type(angles, tf.float32), "angles", 0, 1)
        cos, sin = tf.cos(angles), tf.sin(angles)
        right = as_type(image_width, tf.float32) - 1
        bottom = as_type(image_height, tf.float32) - 1
        # The shift that keeps the centre, (right / 2, bottom / 2), in its place.
        dx = (right - (cos * right - sin * bottom)) / 2
        dy = (bottom - (sin * right + cos * bottom)) / 2
        return _affine(cos, -sin, dx, sin, cos, dy)


def translations_to_projective_transforms(
    translations: TensorLike, name: str | None = None
) -> tf.Tensor:
    """The `[N, 8]` float32 rows with which `transform` moves images.

    Args:
        translations: `[dx, dy]` in pixels, or N such rows.
        name: A name scope for the ops.

    Example:
        shift = tfa_image.translations_to_projective_transforms([3.0, 0.0])
    """
    with tf.name_scope(name or "translations_to_projective_transforms"):
        dx, dy = tf.unstack(_rows(translations, "translations", 2), axis=1)
        return _affine(1, 0, -dx, 0, 1, -dy)


def compose_transforms(transforms: Sequence[TensorLike], name: str | None = None) -> tf.Tensor:
    """The `[N, 8]` float32 rows that do in one warp what `transforms` do from first to last.

    Args:
        transforms: A list whose items are `[8]` or `[N, 8]`, as for `transform`.
        name: A name scope for the ops.

    Example:
        shift = tfa_image.translations_to_projective_transforms([3.0, 0.0])
        twice = tfa_image.transform(images, tfa_image.compose_transforms([shift, shift]))
    """
    if len(transforms) == 0:
        raise ValueError("`transforms` is empty. Give at least one transform.")
    with tf.name_scope(name or "compose_transforms"):
        product = _matrices(transforms[0])
        for rows in transforms[1:]:
            # Not matmul, which recent GPUs round to TF32.
            terms = tf.expand_dims(product, 3) * tf.expand_dims(_matrices(rows), 1)
            product = tf.reduce_sum(terms, axis=2)
        entries = tf.reshape(product, [-1, 9])
        return entries[:, :8] / entries[:, 8:]


def _rows(value: TensorLike, argument: str, length: int) -> tf.Tensor:
    tensor = of_rank(as_type(value, tf.float32), argument, 1, 2)
    return tf.reshape(ending_in(tensor, argument, length), [-1, length])


def _matrices(transforms: TensorLike) -> tf.Tensor:
    entries = tf.pad(_rows(transforms, "transforms", 8), [[0, 0], [0, 1]], constant_values=1)
    return tf.reshape(entries, [-1, 3, 3])


def _affine(*entries: TensorLike) -> tf.Tensor:
    """`[N, 8]` rows from the top six entries of a matrix, each a scalar or `[N]`."""
    columns = [tf.reshape(as_type(entry, tf.float32), [-1]) for entry in entries]
    zeros = tf.zeros_like(sum(columns))
    return tf.stack([*(column + zeros for column in columns), zeros, zeros], axis=1)


def _transform_over(image: TensorLike, transforms: tf.Tensor, replace: TensorLike) -> tf.Tensor:
    """Warp onto a coloured background, which the op's scalar fill can't give."""
    image = of_rank(image, "image", 3)
    covered = transform(tf.ones(tf.shape(image)[:2]), transforms)
    warped = transform(image, transforms)
    result = tf.where(tf.expand_dims(covered > 0, -1), warped, as_type(replace, image.dtype))
    return tf.ensure_shape(result, image.shape)
