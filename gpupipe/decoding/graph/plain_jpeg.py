"""A short way through the decoder for the commonest file: a whole JPEG with no EXIF.

Each op and branch of a graph costs about a microsecond, so for a small image the full decoder's
bookkeeping takes longer than the decoding. This gives the same pixels with far fewer ops.
"""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Sequence
from dataclasses import fields

import tensorflow as tf
from PIL import Image

from gpupipe.base import bridge, lanes
from gpupipe.base.draws import Draws, fold
from gpupipe.decoding import resize
from gpupipe.decoding.decoder import FRAME, TRIES
from gpupipe.decoding.graph import jpeg
from gpupipe.decoding.options import DecodeOptions
from gpupipe.sources.reading import PROBLEM, Sample
from gpupipe.transforms import crops

_HANDLED = ("size", "fit", "on_error", "max_pixels", "annotated", "unasked", "like", "ignores_exif")
_USUAL = {
    "channels": 3,
    "dtype": "uint8",
    "antialias": False,
    "max_value": None,
    "mask_values": None,
}


def suits(decode: DecodeOptions) -> bool:
    """Whether every option that this way doesn't handle is at its default."""
    others = (field for field in fields(decode) if field.name not in _HANDLED)
    is_usual = all(getattr(decode, f.name) == _USUAL.get(f.name, f.default) for f in others)
    fits = ("stretch",) if decode.like else ("stretch", "crop")
    return is_usual and (decode.crop is not None or decode.fit in fits)


def takes_most(decode: DecodeOptions, files: Sequence[bytes]) -> bool:
    """Whether it pays for files like these. Each one that it passes on is looked through twice."""
    taken = 0
    with tf.device(lanes.HOST):  # eager ops would otherwise go to a GPU
        draws = Draws(fold(0, tf.range(len(files))))
        tries = crops.draw_tries(decode.crop, draws) if decode.crop else None
        for number, data in enumerate(files):
            with contextlib.suppress(tf.errors.InvalidArgumentError):  # a damaged header
                taken += bool(_inspect(decode, data, None if tries is None else tries[number])[0])
    return taken > 0.6 * len(files)


def _inspect(
    decode: DecodeOptions, data: tf.Tensor, tries: tf.Tensor | None
) -> tuple[tf.Tensor, ...]:
    """Whether the file can go this way, and if so its size, and the window's corner and extent."""
    is_plain = jpeg.is_plain(data)
    # Reading the size of anything else would raise, and a branch costs more than a stand-in.
    shape = tf.image.extract_jpeg_shape(tf.where(is_plain, data, _tiny_jpeg()))
    frame = tf.cast(shape[:2], tf.float32)
    if decode.crop:
        shapes, fits, place = crops.tries_in_pixels(tries, frame)
        first = tf.argmax(fits)
        extent, is_plain = tf.gather(shapes, first), is_plain & tf.gather(fits, first)
        corner = crops.corner_at(tf.squeeze(place, 0), frame - extent)
    else:
        corner, extent = resize.window(decode, frame, tf.constant(1), None)
    if not decode.like:  # from twice the size on, the full decoder reduces in steps
        is_plain &= tf.reduce_all(extent < tf.constant(decode.size, tf.float32) * 2)
    is_plain &= tf.reduce_prod(frame) <= decode.max_pixels
    return is_plain, frame, corner, extent


def decoded(
    decode: DecodeOptions, sample: Sample, notes_frame: bool, otherwise: Callable[[Sample], Sample]
) -> Sample:
    """What the full decoder, `otherwise`, makes of a sample that has nothing but an image."""
    tries = tf.squeeze(sample[TRIES], 0) if TRIES in sample else None
    is_plain, frame, corner, extent = _inspect(decode, sample["image"], tries)
    names = ["image", PROBLEM, *[FRAME] * notes_frame]

    def plainly() -> list[tf.Tensor]:
        if decode.fit == "stretch":
            pixels = jpeg.whole(decode, sample["image"])
        else:
            pixels = jpeg.cut_window(decode, sample["image"], corner, extent)
        if decode.crop:
            image = resize.bilinear(pixels, decode.size)
        else:
            is_sized = tf.reduce_all(tf.equal(extent, decode.size))
            image = tf.cond(is_sized, lambda: pixels, lambda: resize.bilinear(pixels, decode.size))
        image.set_shape([*decode.size, 3])
        return [image, tf.constant(""), tf.pad(frame, [[0, 2]])][: len(names)]

    fully = bridge.out_of_line(lambda: [*map(otherwise(sample).get, names)])
    results = dict(zip(names, tf.cond(is_plain, plainly, fully), strict=True))
    return bridge.without(sample, TRIES) | results


@functools.cache
def _tiny_jpeg() -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG")
    return file.getvalue()
