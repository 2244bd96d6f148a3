"""Decoding each sample, and bringing it to one size."""

from __future__ import annotations

from dataclasses import replace

import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.decoding.codecs import Codecs
from gpupipe.decoding.decoder import Decoder
from gpupipe.decoding.graph import plain_jpeg
from gpupipe.decoding.options import DecodeOptions
from gpupipe.host.stages.base import Run, SampleStage, Setting
from gpupipe.plan import probe
from gpupipe.plan.identity import describe
from gpupipe.plan.plan import Plan
from gpupipe.sources.reading import Sample


class Decode(SampleStage):
    """A sample that can't be decoded goes on as a blank image, with the reason as its `PROBLEM`."""

    name = "decode"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert plan.decode is not None
        self._options = plan.decode
        codecs = (plan.decode, plan.source, probe.mask_type(plan), plan.recipe.service is None)
        quick = Codecs(*codecs, catches_errors=False)
        probe.first_sample(plan, quick.look_at)
        target = probe.target_decode(plan)
        self._decoders = {
            each.catches_errors: Decoder(
                each, plan.augmentation.fill.mask_value, plan.defers_crop, target
            )
            for each in (quick, replace(quick, catches_errors=True))
        }
        self._is_mostly_plain = _is_mostly_plain(plan, plan.decode)

    def threads(self, run: Run) -> tf.Tensor:
        return run.decoding_calls

    def work(self, sample: Sample, run: Run) -> Sample:
        decoder = self._decoders[run.catches_errors]
        if self._is_mostly_plain and not run.catches_errors:
            return plain_jpeg.decoded(self._options, sample, self.plan.defers_crop, decoder)
        return decoder(sample)

    def describe(self, setting: Setting) -> str:
        options = self._options
        if self.plan.defers_patches and self.recipe.decode:
            options = self.recipe.decode
        shape = "{} × {} × {} {}".format(*options.size, options.channels, options.dtype)
        shape += f", from a shorter side of {options.shorter}" * bool(options.shorter)
        shape += ", bicubic" * (options.interpolation == "bicubic")
        shape += ", antialiased" * options.antialias
        shape += f", white at {options.max_value:g}" if options.max_value else ""
        return f"{shape}, fit={describe(options.fit)}, on_error={options.on_error!r}"


def _is_mostly_plain(plan: Plan, decode: DecodeOptions) -> bool:
    source = plan.source
    has_targets = len(source.payload) > 1 or source.objects is not None or plan.crop_views > 1
    if has_targets or source.payload["image"].dtype != tf.string or not plain_jpeg.suits(decode):
        return False
    if not source.has_table:  # a look at the user's dataset might use up its first samples
        return False
    files = probe.payloads(plan, "image")
    return lanes.eagerly(lambda: plain_jpeg.takes_most(decode, files))
