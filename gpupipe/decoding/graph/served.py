"""Decoding inside a SavedModel, where no Python stands by for the files that the graph declines."""

from __future__ import annotations

import tensorflow as tf

from gpupipe.decoding import resize
from gpupipe.decoding.graph import graph_codecs, jpeg, png
from gpupipe.decoding.options import DecodeOptions
from gpupipe.decoding.resize import Cut


def served_image(decode: DecodeOptions, data: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
    """One file as `decode` asks for it. An error names it by its `number` in the request."""
    is_png = tf.equal(tf.strings.substr(data, 0, len(png.SIGNATURE)), png.SIGNATURE)
    cut = tf.cond(
        is_png, lambda: _png(decode, data), lambda: graph_codecs.decoder(decode)(data, None)
    )
    why = f"is not a whole JPEG or PNG file of at most {decode.max_pixels:,} pixels."
    check = tf.debugging.Assert(cut.orientation > 0, ["Image", number, why])
    with tf.control_dependencies([check]):
        return resize.fit_image(decode, tf.nest.map_structure(tf.identity, cut))


def _png(decode: DecodeOptions, data: tf.Tensor) -> Cut:
    """Walk the chunks, for the EXIF block and for an end that other data may follow."""
    length = tf.strings.length(data)

    def text(at: tf.Tensor, count: tf.Tensor | int) -> tf.Tensor:
        return tf.strings.substr(data, tf.minimum(at, length), count)

    def goes_on(at: tf.Tensor, exif: tf.Tensor) -> tf.Tensor:
        return (at < length) & tf.not_equal(text(at + 4, 4), "IEND")

    def step(at: tf.Tensor, exif: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        size = tf.io.decode_raw(text(at, 4), tf.uint8, fixed_length=4)
        size = tf.reduce_sum(tf.cast(size, tf.int64) * [1 << 24, 1 << 16, 1 << 8, 1])
        size = tf.cast(tf.minimum(size, tf.cast(length - at, tf.int64)), tf.int32)
        is_exif = tf.equal(text(at + 4, 4), "eXIf")
        return at + 12 + size, tf.where(is_exif, text(at + 8, size), exif)

    end, exif = tf.while_loop(goes_on, step, (tf.constant(8), tf.constant("")))
    header = png.header(text(tf.constant(0), end + 12))

    def whole() -> Cut:
        block = tf.where(tf.equal(tf.strings.substr(exif, 0, 4), "Exif"), exif, "Exif\0\0" + exif)
        pixels = graph_codecs.png_pixels(decode, data, header)
        return resize.cut_from(decode, pixels, jpeg.exif_orientation(block), None)

    possible = header.is_whole & (header.pixels <= decode.max_pixels)
    if decode.channels == 4:
        possible &= header.bits >= 8  # as in `graph_codecs`
    return tf.cond(possible, whole, lambda: graph_codecs.declined(decode))
