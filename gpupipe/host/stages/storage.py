"""The forms in which a cache keeps pictures, other than as they are."""

from __future__ import annotations

import tensorflow as tf

from gpupipe.base.schema import Schema
from gpupipe.host.stages.base import Run, SampleStage, Setting
from gpupipe.sources.reading import Sample


class Compress(SampleStage):
    """Images become JPEGs, and masks PNGs, which lose nothing."""

    name = "compress"

    def __init__(self, quality: int) -> None:
        self._quality = quality

    def output(self, schema: Schema) -> Schema:
        image = schema["image"]
        is_photo = schema.frame and None not in image.shape and image.shape[2:] in ((), (1,), (3,))
        if image.dtype != tf.uint8 or not is_photo:
            raise ValueError(
                "cache(quality=...) keeps JPEGs, which hold uint8 with 1 or 3 channels, but these "
                f"images are {image.shape} of {image.dtype.name}. Leave quality out, or give "
                'decode() dtype="uint8" and channels=3.'
            )
        masks = [k for k in schema.named("mask") if schema[k].dtype in (tf.uint8, tf.uint16)]
        return schema.changing(["image"], storage="jpeg").changing(masks, storage="png")

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        sample, stored = dict(sample), self.output(schema)
        for name in stored.pictures:
            shape = stored[name].shape
            if stored[name].storage == "jpeg":
                pixels = tf.reshape(sample[name], [*shape[:2], -1])
                sample[name] = tf.io.encode_jpeg(pixels, quality=self._quality)
            elif stored[name].storage == "png":
                plane = tf.reshape(sample[name], [shape[0], -1, 1])
                sample[name] = tf.io.encode_png(plane, compression=1)
        return sample

    def describe(self, setting: Setting) -> str:
        return f"to JPEG, quality={self._quality}"


class Pack(SampleStage):
    """Whole images that differ in shape each become one string of bytes."""

    name = "pack"

    def output(self, schema: Schema) -> Schema:
        return schema.changing(_uneven(schema), storage="packed")

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        return sample | {name: tf.io.serialize_tensor(sample[name]) for name in _uneven(schema)}

    def describe(self, setting: Setting) -> str:
        return "at its own size, for the cache"


class Expand(SampleStage):
    """Undoes both."""

    name = "expand"

    def threads(self, run: Run) -> tf.Tensor:
        return run.decoding_calls  # the decoder's long queue is faster here too, and steadier

    def output(self, schema: Schema) -> Schema:
        return schema.changing(schema.pictures, storage="raw")

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        sample = dict(sample)
        for name in schema.pictures:
            entry, data = schema[name], sample[name]
            if entry.storage == "jpeg":
                pixels = tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE")
                sample[name] = tf.reshape(pixels, entry.shape)
            elif entry.storage == "png":
                sample[name] = tf.reshape(tf.io.decode_png(data, 1, entry.dtype), entry.shape)
            elif entry.storage == "packed":
                sample[name] = tf.io.parse_tensor(data, entry.dtype)
                sample[name].set_shape(entry.shape)
        return sample

    def describe(self, setting: Setting) -> str:
        return "what the cache holds"


def _uneven(schema: Schema) -> list[str]:
    return [name for name in schema.pictures if None in schema[name].shape]
