"""Bringing one image, of any size and orientation, into the frame that `decode` asks for.

Sizes and places are float32 `[y, x]`. The pixels are cut and resized as they are stored, and only
the small result is turned upright.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import Size
from gpupipe.base.bridge import out_of_line
from gpupipe.base.tracing import traced
from gpupipe.decoding import filters, patches
from gpupipe.decoding.options import WHOLE, DecodeOptions
from gpupipe.transforms import crops
from gpupipe.transforms.crops import RandomResizedCrop
from gpupipe.transforms.keep_target import in_type

# What brings each EXIF orientation upright: transpose, then mirror y, then mirror x.
_TURNS = np.array([[n > 4, n in (3, 4, 7, 8), n in (2, 3, 6, 7)] for n in range(9)])
_AXES = np.where(_TURNS[:, :1], [1, 0], [0, 1])


class Cut(NamedTuple):
    """The window of an image that is kept, all in the stored frame."""

    pixels: tf.Tensor  # with `shorter`, those of the whole image
    frame: tf.Tensor
    corner: tf.Tensor
    extent: tf.Tensor
    orientation: tf.Tensor


def _swap(pair: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """A size between the stored and the upright frame, either way."""
    return tf.gather(pair, tf.gather(_AXES, orientation))


def _wanted_size(decode: DecodeOptions, orientation: tf.Tensor) -> tf.Tensor:
    size = tf.constant(decode.size, tf.float32)
    return size if decode.size[0] == decode.size[1] else _swap(size, orientation)


def _random_window(
    crop: RandomResizedCrop, tries: tf.Tensor, frame: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """`crops.window` for one image, in half as many ops when one of its tries fits."""
    shapes, fits, place = crops.tries_in_pixels(tries, frame)

    def first() -> tuple[tf.Tensor, tf.Tensor]:
        extent = tf.gather(shapes, tf.argmax(fits))
        return crops.corner_at(tf.squeeze(place, 0), frame - extent), extent

    return tf.cond(
        tf.reduce_any(fits), first, out_of_line(lambda: crops.window(crop, tries, frame))
    )


@functools.lru_cache(16)
def _traced_window(crop: RandomResizedCrop) -> Callable[..., tuple[tf.Tensor, tf.Tensor]]:
    """Shared by every branch of the decoder, since a larger graph takes longer to start."""
    return traced(_random_window, crop)


def window(
    decode: DecodeOptions, frame: tf.Tensor, orientation: tf.Tensor, tries: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """The corner and extent to keep."""
    if decode.crop:
        corner, extent = _traced_window(decode.crop)(tries, _swap(frame, orientation))
        return _swap(corner, orientation), _swap(extent, orientation)
    if decode.patch:
        whole = _swap(frame, orientation)
        corner = tf.cast(patches.corners_at(tries, whole, decode.size), tf.float32)
        extent, mirrored = tf.minimum(whole, decode.size), tf.gather(_TURNS[:, 1:], orientation)
        corner = tf.where(mirrored, whole - corner - extent, corner)
        return _swap(corner, orientation), _swap(extent, orientation)
    if decode.fit != "crop":
        return tf.zeros([2]), frame
    if decode.shorter:
        upright_size = _swap(frame, orientation)
        corner, extent = filters.middle(decode, upright_size)
        mirrored = tf.gather(_TURNS[:, 1:], orientation)
        corner = tf.where(mirrored, upright_size - corner - extent, corner)
        return _swap(corner, orientation), _swap(extent, orientation)
    corner, extent = filters.central(decode, frame, _wanted_size(decode, orientation))
    return corner, extent


def stored_size(decode: DecodeOptions, frame: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """What the window is resized to, before it is turned and padded."""
    size = _wanted_size(decode, orientation)
    if decode.fit == WHOLE:
        return frame
    if decode.patch:
        return tf.minimum(frame, size)
    if decode.fit != "pad":
        return size
    if decode.like:
        return tf.maximum(tf.floor(_fitted(frame, size)), 1.0)
    return tf.clip_by_value(tf.round(frame * tf.reduce_min(size / frame)), 1.0, size)


def _fitted(frame: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """The largest `frame` within `size`, by the very arithmetic of `tf.image.resize_with_pad`."""
    return frame / tf.reduce_max(frame / size)


def cut_from(
    decode: DecodeOptions, pixels: tf.Tensor, orientation: tf.Tensor, tries: tf.Tensor | None
) -> Cut:
    frame, orientation = tf.cast(tf.shape(pixels)[:2], tf.float32), decode.turn(orientation)
    corner, extent = window(decode, frame, orientation, tries)
    return Cut(sliced(decode, pixels, corner, extent), frame, corner, extent, orientation)


def sliced(
    decode: DecodeOptions, pixels: tf.Tensor, corner: tf.Tensor, extent: tf.Tensor
) -> tf.Tensor:
    if decode.fit not in ("stretch", "pad", WHOLE) and not decode.shorter:
        (top, left), (rows, columns) = (tf.unstack(tf.cast(v, tf.int32)) for v in (corner, extent))
        pixels = pixels[top : top + rows, left : left + columns]
    return pixels


def fit_image(decode: DecodeOptions, cut: Cut, scale: int = 1) -> tf.Tensor:
    """`scale` enlarges the result, as for a target."""
    size = tf.cast(stored_size(decode, cut.frame, cut.orientation), tf.int32) * scale
    is_resized = not (decode.fit == WHOLE or decode.patch)
    if decode.like and is_resized and decode.interpolation != "nearest" and not decode.antialias:
        image = filters.as_tf_image(decode, cut.pixels, *_within_pixels(decode, cut), size)
    elif decode.shorter or decode.interpolation != "bilinear":
        image = filters.resample(decode, cut.pixels, *_within_pixels(decode, cut), size)
    else:
        image = _resize(cut.pixels, size, decode.antialias)
    image = upright(image, cut.orientation)
    return _framed(decode, cut, image, 0, scale, cut.pixels.shape[2] or decode.channels)


def _within_pixels(decode: DecodeOptions, cut: Cut) -> tuple[tf.Tensor, tf.Tensor]:
    """The window's corner and extent in `cut.pixels`, which a JPEG's decoder may have reduced."""
    shape = tf.cast(tf.shape(cut.pixels)[:2], tf.float32)
    if not decode.shorter:
        return tf.zeros([2]), shape
    ratio = tf.reduce_max(cut.frame) / tf.reduce_max(shape)
    # A pair is never reduced, but its target may be larger.
    reduction = ratio if decode.has_target else 2 ** tf.round(tf.math.log(ratio) / np.log(2))
    return cut.corner / reduction, cut.extent / reduction


def bilinear(pixels: tf.Tensor, size: tf.Tensor | Size) -> tf.Tensor:
    """One step of plain bilinear sampling, for unsigned pixels."""
    return tf.cast(
        tf.squeeze(_interpolated(tf.expand_dims(pixels, 0), size), 0) + 0.5, pixels.dtype
    )


def _interpolated(images: tf.Tensor, size: tf.Tensor | Size) -> tf.Tensor:
    # The op converts each value anew for each of its four reads. Casting first gives the same
    # result in little more than half the time.
    floats = tf.cast(images, tf.float32)
    return tf.raw_ops.ResizeBilinear(images=floats, size=size, half_pixel_centers=True)


def _resize(pixels: tf.Tensor, size: tf.Tensor, antialias: bool) -> tf.Tensor:
    shape, batch = tf.shape(pixels)[:2], tf.expand_dims(pixels, 0)

    def rounded(values: tf.Tensor) -> tf.Tensor:
        if not pixels.dtype.is_unsigned:
            return in_type(tf.squeeze(values, 0), pixels.dtype)
        return tf.cast(tf.squeeze(values, 0) + 0.5, pixels.dtype)

    def in_two_steps() -> tf.Tensor:
        middle = tf.where(shape > 2 * size, 2 * size, size)
        return rounded(_interpolated(_interpolated(batch, middle), size))

    def filtered() -> tf.Tensor:
        scale = tf.cast(size, tf.float32) / tf.cast(shape, tf.float32)
        return rounded(
            tf.raw_ops.ScaleAndTranslate(
                images=batch, size=size, scale=scale, translation=[0.0, 0.0], kernel_type="triangle"
            )
        )

    def shrunk() -> tf.Tensor:
        if antialias:
            return filtered()
        # Ending in an exact halving averages much as the filter does, in a third of its time.
        return tf.cond(tf.reduce_any(shape > 4 * size), filtered, in_two_steps)

    # Beyond a factor of 2, plain bilinear sampling would leave pixels unread.
    too_large = tf.cast(shape > (size if antialias else size + size), tf.int32)
    way = tf.reduce_max(tf.cast(tf.not_equal(shape, size), tf.int32) + too_large)
    ways = [lambda: pixels, lambda: rounded(_interpolated(batch, size)), out_of_line(shrunk)]
    return tf.switch_case(way, ways)


def upright(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def turned() -> tf.Tensor:
        turn = tf.gather(_TURNS, orientation)
        axes = tf.where(turn[0], [1, 0, 2], [0, 1, 2])
        return tf.reverse(tf.transpose(pixels, axes), tf.where(turn[1:])[:, 0])

    result = tf.cond(orientation > 1, out_of_line(turned), lambda: pixels)
    result.set_shape([None, None, pixels.shape[2]])
    return result


def _margin(decode: DecodeOptions, cut: Cut) -> tf.Tensor:
    """The padding above and left of the upright result."""
    if decode.fit == WHOLE:
        return tf.zeros([2])
    size = tf.constant(decode.size, tf.float32)
    if decode.like and decode.fit == "pad":
        return tf.maximum((size - _fitted(_swap(cut.frame, cut.orientation), size)) // 2, 0.0)
    return (size - _swap(stored_size(decode, cut.frame, cut.orientation), cut.orientation)) // 2


def _framed(
    decode: DecodeOptions, cut: Cut, pixels: tf.Tensor, value: int, scale: int, channels: int
) -> tf.Tensor:
    if decode.fit == WHOLE:
        return tf.ensure_shape(pixels, [None, None, channels])
    if decode.fit == "pad" or decode.patch:
        before = tf.cast(_margin(decode, cut), tf.int32) * scale
        pixels = _padded(pixels, decode.size, value, scale, before)
    return tf.reshape(pixels, [decode.size[0] * scale, decode.size[1] * scale, channels])


def centred(pixels: tf.Tensor, size: Size, value: int, scale: int) -> tf.Tensor:
    """Padded to `scale` times `size`, with margins that are `scale` times their image's."""
    spare = [side * scale for side in size] - tf.shape(pixels)[:2]
    return _padded(pixels, size, value, scale, spare // (2 * scale) * scale)


def _padded(pixels: tf.Tensor, size: Size, value: int, scale: int, before: tf.Tensor) -> tf.Tensor:
    inner, outer = tf.shape(pixels)[:2], [side * scale for side in size]
    margins = tf.stack([before, outer - inner - before], 1)
    margins = tf.concat([margins, [[0, 0]]], 0) if pixels.shape.rank == 3 else margins
    padded = tf.pad(pixels, margins, constant_values=tf.cast(value, pixels.dtype))
    return tf.ensure_shape(padded, [*outer, *pixels.shape[2:]])


def upright_frame(cut: Cut) -> tf.Tensor:
    """The upright image's height and width, and whether turning it upright mirrored y and x."""
    mirrored = tf.cast(tf.gather(_TURNS[:, 1:], cut.orientation), tf.float32)
    return tf.concat([_swap(cut.frame, cut.orientation), mirrored], 0)


def _upright_window(decode: DecodeOptions, cut: Cut) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The window's corner and extent in the upright image, and the size that it takes."""
    size = stored_size(decode, cut.frame, cut.orientation)
    frame, corner, extent, size = (
        _swap(pair, cut.orientation) for pair in (cut.frame, cut.corner, cut.extent, size)
    )
    mirrored = tf.gather(_TURNS[:, 1:], cut.orientation)
    return tf.where(mirrored, frame - corner - extent, corner), extent, size


def fit_mask(
    decode: DecodeOptions, cut: Cut, mask: tf.Tensor, fill: int, turn: tf.Tensor, scale: int = 1
) -> tf.Tensor:
    """The mask pixel under the centre of each result pixel.

    `mask` has channels, and covers the image at any size. The orientation `turn` brings it upright.
    """
    mask = upright(mask, turn)
    if decode.fit != WHOLE:
        return _framed(decode, cut, _sampled(decode, cut, mask, scale), fill, scale, mask.shape[2])
    is_full_size = tf.equal(
        tf.cast(tf.shape(mask)[:2], tf.float32), _swap(cut.frame, cut.orientation)
    )
    return tf.cond(
        tf.reduce_all(is_full_size), lambda: mask, lambda: _sampled(decode, cut, mask, 1)
    )


def _sampled(decode: DecodeOptions, cut: Cut, mask: tf.Tensor, scale: int) -> tf.Tensor:
    times = tf.cast(tf.shape(mask)[:2], tf.float32) / _swap(cut.frame, cut.orientation)
    corner, extent, size = _upright_window(decode, cut)
    return filters.under_centres(decode, mask, corner, extent, size * scale, times)


def placement(decode: DecodeOptions, cut: Cut, orientation: tf.Tensor) -> tf.Tensor:
    """The `[2, 3]` matrix that takes points `(x, y, 1)` with that `orientation` into the result."""
    corner, extent, size = _upright_window(decode, cut)
    turn = tf.gather(_TURNS, orientation)
    swapped, mirrored = tf.cast(turn[0], tf.float32), tf.cast(turn[1:], tf.float32)
    scale = size / extent
    slope = (1 - 2 * mirrored) * scale
    shift = (mirrored * _swap(cut.frame, cut.orientation) - corner) * scale + _margin(decode, cut)
    return tf.stack(
        [
            [slope[1] * (1 - swapped), slope[1] * swapped, shift[1]],
            [slope[0] * swapped, slope[0] * (1 - swapped), shift[0]],
        ]
    )
