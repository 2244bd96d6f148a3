"""Decoding each sample, and bringing it to one size."""

from __future__ import annotations

from dataclasses import replace

import tensorflow as tf

from gpupipe.base.schema import Schema
from gpupipe.decoding.codecs import Codecs
from gpupipe.decoding.decoder import Decoder, scale_of_target
from gpupipe.decoding.graph import plain_jpeg
from gpupipe.decoding.options import WHOLE, DecodeOptions
from gpupipe.decoding.target import ONLY_ENLARGED
from gpupipe.host.stages.base import Run, SampleStage, Setting
from gpupipe.plan.identity import describe
from gpupipe.sources.reading import PROBLEM, Sample


class Decode(SampleStage):
    """A sample that can't be decoded goes on as a blank image, with the reason as its `PROBLEM`."""

    name = "decode"

    def __init__(
        self,
        codecs: Codecs,
        target: DecodeOptions | None,
        views: int,
        notes_frame: bool,
        is_mostly_plain: bool,
    ) -> None:
        self._options, self._views = codecs.decode, views
        self._notes_frame, self._is_mostly_plain = notes_frame, is_mostly_plain
        self._decoders = {
            catches: Decoder(replace(codecs, catches_errors=catches), notes_frame, target)
            for catches in (False, True)
        }

    def output(self, schema: Schema) -> Schema:
        return self._decoders[False].output(schema, self._views)

    def threads(self, run: Run) -> tf.Tensor:
        return run.decoding_calls

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        def fully(sample: Sample) -> Sample:
            return self._decoders[run.catches_errors](sample, schema.mask_fill)

        if self._is_mostly_plain and not run.catches_errors:
            return plain_jpeg.decoded(self._options, sample, self._notes_frame, fully)
        decoded, made = fully(sample), self.output(schema)
        for name in made.pictures:  # a whole array has a size that the decoder loses sight of
            decoded[name].set_shape(made[name].spec.shape)
        return decoded

    def describe(self, setting: Setting) -> str:
        options = self._options
        size = "height × width" if options.fit == WHOLE else "{} × {}".format(*options.size)
        shape = f"{size} × {options.channels} {options.dtype}"
        shape += f", from a shorter side of {options.shorter}" * bool(options.shorter)
        shape += f", {options.interpolation}" * (options.interpolation != "bilinear")
        shape += f", from the middle {options.central:g}" if options.central else ""
        shape += ", as TensorFlow decodes and resizes" * bool(options.like)
        shape += ", antialiased" * options.antialias
        shape += f", white at {options.max_value:g}" if options.max_value else ""
        shape += "".join(f", from {low:g} to {high:g}" for low, high in options.value_range)
        if window := options.ct_window:
            shape += f", CT at a centre of {window.centre:g} and a width of {window.width:g}"
        return f"{shape}, fit={describe(options.fit)}, on_error={options.on_error!r}"


class CheckSizes(SampleStage):
    """Before a window is cut from whole pictures: they must cover the same frame."""

    name = "check"

    def __init__(self, options: DecodeOptions) -> None:
        self._options = options

    def output(self, schema: Schema) -> Schema:
        schema.require_no_stray(f"decode's {describe(self._options.fit)}")
        for name in schema.pictures:
            entry = schema[name]
            if len(entry.shape) not in (2, 3) or None in entry.shape[2:]:
                raise ValueError(
                    f"A window is cut from {name!r} after map(cached=True), so it must be [height, "
                    f"width] or have known channels, but it is {list(entry.shape)}. Use "
                    "tf.ensure_shape in map's function."
                )
        scale_of_target(schema, self._options)
        return schema

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        frame, problem = tf.shape(sample["image"])[:2], sample[PROBLEM]
        scale = scale_of_target(schema, self._options)
        for name in schema.named("mask", "target"):
            own, times = tf.shape(sample[name])[:2], scale if name == "target" else 1
            fits = tf.reduce_all(tf.equal(own, frame * times))
            hint = f" and target_scale is {times}{ONLY_ENLARGED}" if times > 1 else ""
            if self._options.crop:  # which resizes both
                fits, hint = fits | tf.reduce_all(tf.equal(own, frame)), ""
            sides = [own[1], own[0], frame[1], frame[0]]
            why = tf.strings.format(
                f"its {name} is {{}} x {{}}, but the image is {{}} x {{}}", sides
            )
            problem = tf.where(fits | tf.not_equal(problem, ""), problem, why + hint)
        return sample | {PROBLEM: problem}

    def describe(self, setting: Setting) -> str:
        return "masks and targets have their image's size"
