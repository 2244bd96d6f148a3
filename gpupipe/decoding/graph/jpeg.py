"""What the graph can learn about a JPEG without decoding it, and decoding just a window."""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

from gpupipe.base.bridge import out_of_line
from gpupipe.decoding.libraries.integrity import JPEG_MAGIC
from gpupipe.decoding.options import DecodeOptions

_START_OF_SCAN, _END_OF_IMAGE, _EXIF = 0xDA, 0xD9, 0xE1
_ENDING = [_START_OF_SCAN, _END_OF_IMAGE]
_REDUCTIONS = (2, 4, 8)
_EXIF_NAME, _ORIENTATION_TAG = b"Exif\0\0", 0x0112

# In scan data, FF is followed by 00 or by a restart marker. Anything else ends the scan.
_ENDS_SCAN = np.array([code != 0 and not 0xD0 <= code <= 0xD7 for code in range(256)])
# Tables, comments and further scans may come between the scans of a progressive file.
_BETWEEN_SCANS = np.isin(np.arange(256), [0xC4, 0xDA, 0xDB, 0xDD, 0xFE])


def _markers(data: tf.Tensor) -> tf.Tensor:
    """The marker codes in order, without restarts. Splitting at FF is a fast way to find them."""
    pieces = tf.raw_ops.StringSplit(input=tf.reshape(data, [1]), delimiter=b"\xff").values
    codes = tf.cast(tf.io.decode_raw(pieces, tf.uint8, fixed_length=1), tf.int32)
    return tf.gather_nd(codes, tf.where(tf.gather(_ENDS_SCAN, codes)))


def is_plain(data: tf.Tensor) -> tf.Tensor:
    """Of any bytes: whether they are a whole JPEG with no EXIF and nothing after its end."""
    codes = _markers(data)
    ends_well = tf.raw_ops.Equal(x=codes[-2:], y=_ENDING, incompatible_shape_error=False)
    is_jpeg = tf.equal(tf.strings.substr(data, 0, 3), JPEG_MAGIC)
    return is_jpeg & tf.reduce_all(ends_well) & tf.reduce_all(tf.not_equal(codes, _EXIF))


def inspect(data: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The EXIF orientation, from 1 to 8, and the float32 height, width and channels.

    The orientation is 0 unless the last scan runs unbroken to the end marker. The decoder never
    looks below its window, so a truncated or overwritten file would fail only for some crops.
    """
    codes = _markers(data)
    ends_well = tf.reduce_all(tf.equal(codes[-2:], _ENDING))
    has_exif = tf.reduce_any(tf.equal(codes, _EXIF))

    def shape() -> tf.Tensor:
        return tf.cast(tf.image.extract_jpeg_shape(data), tf.float32)

    def with_exif_or_trailer() -> tuple[tf.Tensor, tf.Tensor]:
        before_trailer = out_of_line(lambda: _is_whole_before_trailer(data))
        return tf.cond(
            tf.cond(ends_well, lambda: ends_well, before_trailer),
            lambda: (exif_orientation(_own_exif(data)), shape()),
            lambda: (tf.constant(0), tf.zeros([3])),
        )

    return tf.cond(
        ends_well & ~has_exif, lambda: (tf.constant(1), shape()), out_of_line(with_exif_or_trailer)
    )


def _segment(data: tf.Tensor, with_exif: bool) -> tf.Tensor:
    """Where the first picture's scan starts or, `with_exif`, any EXIF segment before that."""
    length = tf.strings.length(data)

    def text(at: tf.Tensor, count: int) -> tf.Tensor:
        return tf.strings.substr(data, tf.minimum(at, length), count)

    def header(at: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.io.decode_raw(text(at, 4), tf.uint8, fixed_length=4), tf.int32)

    def goes_on(at: tf.Tensor) -> tf.Tensor:
        is_exif = tf.equal(header(at)[1], _EXIF) & tf.equal(text(at + 4, 6), _EXIF_NAME)
        is_wanted = tf.equal(header(at)[1], _START_OF_SCAN) | (is_exif & with_exif)
        return (at < length) & ~(tf.equal(header(at)[0], 0xFF) & is_wanted)

    def step(at: tf.Tensor) -> list[tf.Tensor]:
        first, code, high, low = tf.unstack(header(at), 4)
        # Decoders pass over fill bytes and stray ones between segments.
        is_marker = tf.equal(first, 0xFF) & (code > 0) & (code < 0xFF)
        return [at + tf.where(is_marker, 2 + high * 256 + low, 1)]

    return tf.minimum(tf.while_loop(goes_on, step, [2])[0], length)


def _is_whole_before_trailer(data: tf.Tensor) -> tf.Tensor:
    """Whether the scans reach an end marker, in a file with more data after it, as phones write.

    `checked_jpeg` is more thorough, but it is Python, which a tf.data service can't run.
    """
    codes = _markers(tf.strings.substr(data, _segment(data, with_exif=False), -1))
    others = tf.boolean_mask(codes, ~tf.gather(_BETWEEN_SCANS, codes))
    return tf.equal(tf.reduce_sum(others[:1]), _END_OF_IMAGE)


def _own_exif(data: tf.Tensor) -> tf.Tensor:
    """A thumbnail, or a second picture that follows in the file, may have another."""
    start = tf.minimum(_segment(data, with_exif=True) + 4, tf.strings.length(data))
    return tf.strings.substr(data, start, 1 << 16)


def exif_orientation(exif: tf.Tensor) -> tf.Tensor:
    """Of an EXIF block that begins with its name. Anything else gives 1."""
    is_exif = tf.equal(tf.strings.substr(exif, 0, len(_EXIF_NAME)), _EXIF_NAME)
    block = tf.strings.substr(tf.where(is_exif, exif, _EXIF_NAME), len(_EXIF_NAME), 1 << 16)
    length = tf.strings.length(block)
    byte_worth = tf.where(tf.equal(tf.strings.substr(block, 0, 2), "II"), [1, 256], [256, 1])

    def shorts(at: tf.Tensor | int, count: tf.Tensor | int) -> tf.Tensor:
        piece = tf.strings.substr(block, tf.minimum(at, length), 2 * count)
        pairs = tf.reshape(tf.io.decode_raw(piece, tf.uint8, fixed_length=2 * count), [-1, 2])
        return tf.reduce_sum(tf.cast(pairs, tf.int32) * byte_worth, axis=1)

    directory = tf.reduce_sum(shorts(4, 2))  # a 32-bit offset below 64 kB, so one half is 0
    count = tf.maximum(shorts(directory, 1)[0], 1)
    entries = tf.reshape(shorts(directory + 2, 6 * count), [-1, 6])
    values = entries[:, 4] + entries[:, 5]  # a short and its padding, or a long
    found = tf.reduce_max(tf.where(tf.equal(entries[:, 0], _ORIENTATION_TAG), values, 1))
    return tf.where((found >= 1) & (found <= 8), found, 1)


def cut_window(
    decode: DecodeOptions, data: tf.Tensor, start: tf.Tensor, size: tf.Tensor, reduction: int = 1
) -> tf.Tensor:
    channels = min(decode.channels, 3)
    pixels = tf.raw_ops.DecodeAndCropJpeg(
        contents=data,
        crop_window=tf.cast(tf.concat([start, size], 0), tf.int32),
        channels=channels,
        ratio=reduction,
        dct_method=decode.dct_method,
    )
    pixels.set_shape([None, None, channels])
    return pixels


def whole(decode: DecodeOptions, data: tf.Tensor) -> tf.Tensor:
    """A tenth faster than a window of it all."""
    channels = min(decode.channels, 3)
    return tf.raw_ops.DecodeJpeg(contents=data, channels=channels, dct_method=decode.dct_method)


def exact_window(
    decode: DecodeOptions, data: tf.Tensor, frame: tf.Tensor, corner: tf.Tensor, extent: tf.Tensor
) -> tf.Tensor:
    """The very pixels that the whole image has there.

    The decoder's colours at a window's edge differ for lack of neighbours, so it gets a margin.
    """
    start, stop = tf.maximum(corner - 4, 0), tf.minimum(corner + extent + 4, frame)
    (top, left), (rows, columns) = (
        tf.unstack(tf.cast(v, tf.int32)) for v in (corner - start, extent)
    )
    return cut_window(decode, data, start, stop - start)[top : top + rows, left : left + columns]


def decode_window(
    decode: DecodeOptions,
    data: tf.Tensor,
    frame: tf.Tensor,
    corner: tf.Tensor,
    extent: tf.Tensor,
    least: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Decode a window at 1, 1/2, 1/4 or 1/8 scale: the smallest that leaves `least` pixels.

    Sizes and positions are float32 `[y, x]`. Also returns the corner and extent that were really
    cut, which are rounded to whole pixels at that scale.
    """

    cut = functools.partial(cut_window, decode, data)

    def reduced() -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        factors = np.array(_REDUCTIONS, np.float32)
        way = tf.reduce_sum(tf.cast(spare >= factors[1:], tf.int32))
        reduction = tf.gather(factors, way)
        size = tf.round(extent / reduction)
        start = tf.minimum(tf.round(corner / reduction), tf.math.ceil(frame / reduction) - size)
        pixels = tf.switch_case(way, [functools.partial(cut, start, size, r) for r in _REDUCTIONS])
        return pixels, start * reduction, size * reduction

    spare = tf.reduce_min(extent / least)
    return tf.cond(
        spare < 2, lambda: (cut(corner, extent, 1), corner, extent), out_of_line(reduced)
    )
