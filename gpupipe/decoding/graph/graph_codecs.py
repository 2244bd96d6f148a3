"""JPEG and PNG, which TensorFlow's own ops decode."""

from __future__ import annotations

import functools
from collections.abc import Callable

import tensorflow as tf

from gpupipe.base import bridge
from gpupipe.base.tracing import traced
from gpupipe.decoding import resize
from gpupipe.decoding.graph import jpeg, png
from gpupipe.decoding.graph.pixels import convert, with_ink_shown
from gpupipe.decoding.libraries.integrity import JPEG_MAGIC
from gpupipe.decoding.options import WHOLE, DecodeOptions
from gpupipe.decoding.resize import Cut

# An antialiased random crop is reduced in the decoder only while that leaves this factor.
_REDUCING_GAP = 3.0


@functools.lru_cache(16)
def decoder(decode: DecodeOptions) -> Callable[[tf.Tensor, tf.Tensor | None], Cut]:
    """From a file's bytes and its crop's tries to a cut, which is `declined` for other files.

    Tracing it takes most of a `build`, so loaders and their graphs share it.
    """
    return traced(_image, decode)


def _image(decode: DecodeOptions, data: tf.Tensor, tries: tf.Tensor | None) -> Cut:
    if not decode.suits_graph or (decode.channels == 4 and "channels" in decode.unasked):
        return declined(decode)
    is_jpeg = tf.equal(tf.strings.substr(data, 0, 3), JPEG_MAGIC)
    as_png = bridge.out_of_line(lambda: _png(decode, data, tries))
    return tf.cond(is_jpeg, lambda: _jpeg(decode, data, tries), as_png)


def declined(decode: DecodeOptions) -> Cut:
    pixels = tf.zeros([0, 0, decode.channels], decode.dtype)
    return Cut(pixels, tf.ones([2]), tf.ones([2]), tf.ones([2]), tf.constant(0))


def _jpeg(decode: DecodeOptions, data: tf.Tensor, tries: tf.Tensor | None) -> Cut:
    orientation, shape = jpeg.inspect(data)
    frame, orientation = shape[:2], decode.turn(orientation)

    def window() -> Cut:
        corner, extent = resize.window(decode, frame, orientation, tries)
        if decode.has_target or decode.patch or (decode.samples_once and not decode.crop):
            if decode.shorter or decode.fit in ("stretch", "pad", WHOLE):
                pixels = jpeg.whole(decode, data)
            else:
                pixels = jpeg.exact_window(decode, data, frame, corner, extent)
            return Cut(convert(decode, pixels), frame, corner, extent, orientation)
        least = resize.stored_size(decode, frame, orientation)
        if decode.samples_once:
            least = extent
        elif decode.antialias:
            # Reducing first moves real photographs by up to 17 levels from Pillow's resize.
            least = least * _REDUCING_GAP if decode.crop else extent
        cut = functools.partial(jpeg.decode_window, decode, data, frame)
        if decode.shorter:  # the filter reads beyond the window
            pixels = cut(tf.zeros([2]), frame, least * (frame / extent))[0]
        else:
            pixels, corner, extent = cut(corner, extent, least)
        return Cut(convert(decode, pixels), frame, corner, extent, orientation)

    possible = (orientation > 0) & (tf.reduce_prod(frame) <= decode.max_pixels)
    if decode.channels == 1:
        possible &= shape[2] < 4  # TensorFlow can't make CMYK grey
    return tf.cond(possible, window, lambda: declined(decode))


def png_pixels(decode: DecodeOptions, data: tf.Tensor, header: png.Header) -> tf.Tensor:
    def decoded(dtype: tf.DType, channels: int) -> tf.Tensor:
        pixels = tf.io.decode_png(data, channels, dtype)
        return convert(decode, with_ink_shown(pixels) if channels > colors else pixels)

    # libpng's own conversions use other weights for grey, and cut 16 bits without rounding.
    colors = max(decode.channels, 3)
    counts = sorted({1 if decode.channels == 1 else colors, colors, 4})
    if decode.like and decode.dtype == "uint8" and not (decode.max_value or decode.value_range):
        return tf.io.decode_png(data, decode.channels)
    types = [tf.uint8] if decode.refuses_deep_files else [tf.uint8, tf.uint16]
    ways = [functools.partial(decoded, dtype, count) for dtype in types for count in counts]
    is_grey = tf.equal(header.color_type, png.GREY)
    has_alpha = (header.color_type >= 4) | png.has_chunk(data, "tRNS")
    way = tf.where(has_alpha, len(counts) - 1, tf.where(is_grey, 0, counts.index(colors)))
    return tf.switch_case(len(counts) * tf.cast(header.bits > 8, tf.int32) + way, ways)


def _png(decode: DecodeOptions, data: tf.Tensor, tries: tf.Tensor | None) -> Cut:
    header = png.header(data)

    def whole() -> Cut:
        return resize.cut_from(decode, png_pixels(decode, data, header), tf.constant(1), tries)

    possible = header.is_whole & (header.pixels <= decode.max_pixels) & ~png.has_chunk(data, "eXIf")
    if decode.refuses_deep_files:
        possible &= header.bits <= 8
    if decode.channels == 4:
        possible &= header.bits >= 8  # for fewer, TensorFlow adds an alpha that is not opaque
    return tf.cond(possible, whole, lambda: declined(decode))
