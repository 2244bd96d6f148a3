"""Decoding one sample: its image and mask at the wanted size, and where its boxes belong."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge
from gpupipe.base.schema import COORDINATES, Axis, Entry, Schema, axes_of
from gpupipe.decoding import resize
from gpupipe.decoding.codecs import Codecs
from gpupipe.decoding.graph import pixels
from gpupipe.decoding.label_frame import LabelFrame, LabelFrames
from gpupipe.decoding.libraries.masks import has_colours, packed
from gpupipe.decoding.options import WHOLE, DecodeOptions
from gpupipe.decoding.renumbering import renumber
from gpupipe.decoding.resize import Cut
from gpupipe.decoding.target import ONLY_ENLARGED, fit_target
from gpupipe.sources.bands import bands_among
from gpupipe.sources.reading import PROBLEM, Sample, not_finite

TRIES = "_tries"  # a sample's entry: the draws of its random crops
# A sample's entry: the matrix that takes its boxes and keypoints into the decoded frame. They are
# moved later, for a whole batch at once, so that no cache has to hold their padding.
PLACEMENT = "_placement"
FRAME = "_frame"  # a sample's entry: its `upright_frame`, for a crop that is drawn later

_PLACEMENT = Entry("internal", tf.float32, (2, 3))


def join_views(views: Sequence[Sample], names: Iterable[str]) -> Sample:
    """One sample, in which the named entries have an axis of views in front."""
    if len(views) == 1:
        return views[0]
    return views[0] | {name: tf.stack([view[name] for view in views]) for name in names}


def framed(schema: Schema, decode: DecodeOptions | None, axes: tuple[Axis, ...] = ()) -> Schema:
    """After its pictures are cut to `decode`'s size, once for each place on `axes`.

    With no `decode` they stay whole. Either way, boxes and keypoints wait for their `PLACEMENT`.
    """
    if PLACEMENT in schema or schema.named(*COORDINATES):
        schema = schema.adding({PLACEMENT: replace(_PLACEMENT, axes=axes)})
    if decode is None:
        size: Any = schema.frame
        own = {name: schema[name] for name in schema.pictures}
        if None not in size:
            return schema.adding({name: entry.resized(size, ()) for name, entry in own.items()})
        return schema.adding(
            {k: replace(e, shape=(None, None, *e.shape[2:])) for k, e in own.items()}
        )
    schema = schema.changing(schema.named("target"), scale=scale_of_target(schema, decode))
    return schema.adding({k: schema[k].resized(decode.size, axes) for k in schema.pictures})


def scale_of_target(schema: Schema, decode: DecodeOptions) -> int:
    """How many times as large as the image the target becomes. By default, as it is stored."""
    asked, stored = decode.target_scale, [schema[name].scale for name in schema.named("target")]
    if asked > 1 and not {1, asked}.issuperset(stored or [0]):
        raise ValueError(
            f"target_scale needs a target of the images' size or {asked} times that, but the "
            "source has none. Give it one with targets= or target=."
        )
    is_known = stored and schema["target"].storage == "raw" and None not in schema["target"].shape
    if decode.patch and is_known and stored[0] < asked:
        raise ValueError(
            f"The targets have their images' size, but target_scale is {asked}{ONLY_ENLARGED}."
        )
    return max([asked, *stored])


def _check_arrays(decode: DecodeOptions, given: Schema) -> None:
    image = given["image"]
    if image.storage == "file":
        return
    is_pixels = image.dtype in (tf.uint8, tf.uint16) or image.dtype.is_floating
    is_pixels |= image.dtype.is_integer and bool(decode.value_range or decode.max_value)
    channels = (*image.shape, 1)[2] if given.frame else None
    if channels is None or not is_pixels:
        raise ValueError(
            "decode needs encoded files, or uint8, uint16 or float images with a known count "
            f"of channels, but each sample is {image.shape} of {image.dtype.name}. "
            "For features, leave decode out."
        )
    if len(ranges := decode.value_range) > 1:
        if channels not in (1, len(ranges)):
            raise ValueError(
                f"The images have {channels} bands, but value_range lists {len(ranges)} ranges. "
                "Give one for each band, or a single pair for them all."
            )
    elif channels not in ((1, 2, 3, 4) if decode.is_picture else (decode.channels,)):
        raise ValueError(
            f"The images have {channels} channels, but decode asks for {decode.channels}. "
            f"Give decode(channels={channels})."
        )


def _first(*problems: tf.Tensor | None) -> tf.Tensor:
    first, *rest = (problem for problem in problems if problem is not None)
    return tf.where(tf.equal(first, ""), _first(*rest), first) if rest else first


class Decoder:
    """`target` says how to decode the second image's files, if the source has any."""

    def __init__(
        self, codecs: Codecs, notes_frame: bool, target: DecodeOptions | None = None
    ) -> None:
        self._notes_frame, self._target = notes_frame, target
        self._codecs, self._decode = codecs, codecs.decode
        self._frames = LabelFrames(codecs.source, codecs.decode.annotated, codecs.has_python)
        self._further: list[Codecs] = []

    def output(self, given: Schema, views: int) -> Schema:
        """What `__call__` makes of such samples, when their `TRIES` are for so many views."""
        decode, objects = self._decode, self._codecs.source.objects
        _check_arrays(decode, given)
        bands = bands_among(given)[1:] if given["image"].storage == "file" else []
        schema, frame = given.without(TRIES, *bands), given.frame or (None, None)
        made = {"image": Entry("image", tf.as_dtype(decode.dtype), (*frame, decode.channels))}
        if objects is not None and objects.masks:
            made["mask"] = Entry(
                "mask", tf.as_dtype(objects.masks.dtype), frame, pad=given.mask_fill
            )
        elif "mask" in given and given["mask"].storage == "file":
            made["mask"] = Entry("mask", self._codecs.masks.dtype, frame, pad=given.mask_fill)
        elif "mask" in given and has_colours(self._codecs.masks.listed):
            if given["mask"].shape[2:] != (3,):
                raise ValueError(
                    "mask_values has colours, so the masks must be [height, width, 3], but they "
                    f"are {list(given['mask'].shape)}."
                )
            made["mask"] = Entry("mask", self._codecs.masks.dtype, frame, pad=given.mask_fill)
        if self._target is not None:
            dtype, shape = tf.as_dtype(self._target.dtype), (None, None, self._target.channels)
            made["target"] = Entry("target", dtype, shape, becomes_unit=True)
        schema = schema.adding(made | {PROBLEM: Entry("internal", tf.string)})
        if self._notes_frame:
            schema = schema.adding({FRAME: Entry("internal", tf.float32, (4,))})
        if objects is not None:
            schema = schema.adding({PLACEMENT: _PLACEMENT})
        if decode.fit == WHOLE:
            return framed(schema, None)
        is_untouched = frame == decode.size and not (decode.crop or decode.patch or decode.shorter)
        schema = framed(schema, decode, axes_of(view=views))
        if is_untouched:
            return schema
        loose = schema.named("label", "field", "stray")
        return schema.after_decoding(loose, decode.fit == "stretch")

    def __call__(self, sample: Sample, mask_fill: int) -> Sample:
        """The decoded sample, with its `PROBLEM`."""
        sample, turn = dict(sample), None
        if self._decode.value_range and PROBLEM in sample:  # under which NaN means no data
            is_nan = tf.equal(sample[PROBLEM], not_finite("image"))
            sample[PROBLEM] = tf.where(is_nan, "", sample[PROBLEM])
        tries = tf.unstack(sample.pop(TRIES)) if TRIES in sample else [None]
        if "mask" in sample and sample["mask"].dtype == tf.string:
            mask, turn, problem = self._codecs.mask(sample["mask"], sample["index"])
            sample |= {"mask": mask[..., 0], PROBLEM: _first(sample.get(PROBLEM), problem)}
        views = [self._view(sample, view_tries, mask_fill, turn) for view_tries in tries]
        own = ("image", "mask", PLACEMENT, *["target"] * self._decode.has_target)
        return join_views(views, views[0].keys() & own)

    def _view(
        self, sample: Sample, tries: tf.Tensor | None, mask_fill: int, mask_turn: tf.Tensor | None
    ) -> Sample:
        decode, objects = self._decode, self._codecs.source.objects
        bands = bands_among(sample) if sample["image"].dtype == tf.string else []
        if len(bands) > 1:
            cut, problem = self._cut_bands(sample, bands, tries)
            sample = bridge.without(sample, *bands[1:])
        else:
            cut, problem = self._cut(sample["image"], sample["index"], tries)
        frame = self._frames.of(sample["index"], cut.frame, cut.orientation)
        if objects is not None and objects.masks:
            inputs = [sample["index"], frame.size, sample.get("mask", tf.zeros([0]))]
            specs = [tf.TensorSpec([None, None], objects.masks.dtype), tf.TensorSpec([], tf.string)]
            mask, fault = bridge.call(self._made_mask, inputs, specs)
            sample = sample | {"mask": mask, PROBLEM: _first(sample.get(PROBLEM), fault)}
        result = sample | {"image": resize.fit_image(decode, cut)}
        result[PROBLEM] = _first(problem, objects and frame.problem, sample.get(PROBLEM))
        if "mask" in sample:
            own = frame if objects else self._picture_frame("mask", sample["mask"], mask_turn, cut)
            result["mask"], problem = self._mask(sample["mask"], cut, own, mask_fill)
            result[PROBLEM] = _first(result[PROBLEM], own.problem, problem)
        if decode.has_target:
            result["target"], problem = self._fit_target(sample, cut)
            result[PROBLEM] = _first(result[PROBLEM], problem)
        if self._notes_frame:
            result[FRAME] = resize.upright_frame(cut)
        if objects is not None or sample.keys() & COORDINATES:
            is_relative = objects is not None and objects.relative
            result[PLACEMENT] = self._placement(cut, frame, 1.0 if is_relative else frame.size)
        return result

    def locate(
        self, image: tf.Tensor, index: tf.Tensor, tries: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The matrix from the pixels that labels refer to into the result, and their size."""
        cut, _ = self._cut(image, index, tries)
        if self._notes_frame:  # a window that is cut later isn't moved onto a JPEG's reduced grid
            corner, extent = resize.window(self._decode, cut.frame, cut.orientation, tries)
            cut = cut._replace(corner=corner, extent=extent)
        frame = self._frames.of(index, cut.frame, cut.orientation)
        return self._placement(cut, frame, frame.size), frame.size

    def _placement(self, cut: Cut, frame: LabelFrame, whole: tf.Tensor | float) -> tf.Tensor:
        """For coordinates in which the image measures `whole`."""
        tall, wide = tf.unstack(frame.own / whole)
        return resize.placement(self._decode, cut, frame.turn) * [wide, tall, 1.0]

    def _picture_frame(
        self, entry: str, planes: tf.Tensor, own_turn: tf.Tensor | None, cut: Cut
    ) -> LabelFrame:
        """A mask's or a target's. `own_turn` is the orientation of its file, if it has one."""
        if self._codecs.source.payload["image"].dtype != tf.string:
            return LabelFrame(tf.constant(1), cut.frame, cut.frame, tf.constant(""))
        is_tagged = tf.constant(False) if own_turn is None else own_turn > 1
        untagged = tf.where(is_tagged, 1, cut.orientation)
        frame = self._frames.of_picture(entry, tf.shape(planes)[:2], cut.frame, untagged)
        if own_turn is None:
            return frame
        is_crossed = tf.not_equal(own_turn > 4, cut.orientation > 4)
        own = tf.where(is_tagged, tf.where(is_crossed, cut.frame[::-1], cut.frame), frame.own)
        return LabelFrame(tf.where(is_tagged, own_turn, frame.turn), own, own, frame.problem)

    def _made_mask(
        self, index: int, size: np.ndarray, stored: np.ndarray
    ) -> tuple[np.ndarray, bytes]:
        objects, (height, width) = self._codecs.source.objects, map(int, size)
        assert objects is not None and objects.masks is not None
        try:
            if height * width > self._decode.max_pixels:
                raise ValueError(f"its stated size, {width} x {height}, is over max_pixels")
            return objects.masks.make(int(index), height, width, stored), b""
        except ValueError as error:
            return np.zeros((1, 1), objects.masks.dtype), f"its mask: {error}".encode(
                errors="replace"
            )

    def _cut(
        self, image: tf.Tensor, index: tf.Tensor, tries: tf.Tensor | None
    ) -> tuple[Cut, tf.Tensor]:
        if image.dtype == tf.string:
            return self._codecs.image(image, index, tries)
        return self._cut_array(image, tries)

    def _whole(self, sample: Sample, entry: str, decode: DecodeOptions) -> tuple[Cut, tf.Tensor]:
        plain = replace(decode, fit=WHOLE)
        codecs = replace(self._codecs, decode=plain, entry=entry)
        self._further.append(codecs)  # the graph's calls to Python don't keep it alive
        return codecs.image(sample[entry], sample["index"], None)

    def _cut_bands(
        self, sample: Sample, entries: list[str], tries: tf.Tensor | None
    ) -> tuple[Cut, tf.Tensor]:
        bands = (
            self._whole(sample, each, self._decode.of_band(n)) for n, each in enumerate(entries)
        )
        cuts, problems = zip(*bands, strict=True)
        shapes = tf.stack([[*tf.unstack(tf.shape(c.pixels)[:2]), c.orientation] for c in cuts])
        agree = tf.reduce_all(tf.equal(shapes, shapes[0]))
        pixels = tf.cond(
            agree,
            lambda: tf.concat([cut.pixels for cut in cuts], 2),
            lambda: tf.concat([cuts[0].pixels] * len(cuts), 2),
        )
        pixels.set_shape([None, None, len(cuts)])
        differ = tf.where(agree, "", "the files of its bands differ in size or orientation")
        cut = resize.cut_from(self._decode, pixels, cuts[0].orientation, tries)
        return cut, _first(*problems, differ)

    def _fit_target(self, sample: Sample, cut: Cut) -> tuple[tf.Tensor, tf.Tensor]:
        planes, turn, problem = sample["target"], None, None
        if self._target is not None:
            whole, problem = self._whole(sample, "target", self._target)
            planes, turn = whole.pixels, whole.orientation
            planes.set_shape([None, None, self._target.channels])
        frame = self._picture_frame("target", planes, turn, cut)
        target, mismatch = fit_target(self._decode, cut, planes, frame.turn)
        return target, _first(problem, frame.problem, mismatch)

    def _cut_array(self, image: tf.Tensor, tries: tf.Tensor | None) -> tuple[Cut, tf.Tensor]:
        decode = self._decode
        image = image[..., None] if image.shape.rank == 2 else image
        if image.shape[2] == 4 > decode.channels and image.dtype.is_unsigned:
            image = pixels.with_ink_shown(image)
        cut = resize.cut_from(decode, image, tf.constant(1), tries)
        converted = pixels.convert(decode, cut.pixels, image.shape[2] == decode.channels)
        return cut._replace(pixels=converted), pixels.range_problem(decode, image)

    def _mask(
        self, mask: tf.Tensor, cut: Cut, labelled: LabelFrame, fill: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        decode = self._decode
        frame, stated = (tf.cast(each, tf.int32) for each in (labelled.own, labelled.size))
        size = tf.shape(mask)[:2]

        def mismatch() -> tf.Tensor:
            sides = [size[1], size[0], frame[1], frame[0]]
            return tf.strings.format("its mask is {} x {}, but the image is {} x {}", sides)

        fits = tf.reduce_all(tf.equal(size, frame)) | tf.reduce_all(tf.equal(size, stated))
        problem = tf.cond(fits, lambda: tf.constant(""), mismatch)
        if decode.mask_values is not None:
            mask, stray = self._renumbered(mask)
            problem = _first(problem, stray)
        planes = resize.fit_mask(
            decode, cut, mask if mask.shape.rank == 3 else mask[..., None], fill, labelled.turn
        )
        return planes if mask.shape.rank == 3 else planes[..., 0], problem

    def _renumbered(self, mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        keys, classes = zip(*self._decode.mask_values or (), strict=True)
        if not has_colours(keys):
            return renumber(mask, np.array(keys), np.array(classes), mask.dtype)
        dtype = self._codecs.masks.dtype
        if mask.shape.rank == 2:  # a file's colours were read as their places in the list
            return renumber(mask, np.arange(len(keys)), np.array(classes), dtype)
        colours = tf.reduce_sum(tf.cast(mask, tf.int32) * [1 << 16, 1 << 8, 1], 2)
        return renumber(colours, packed(keys), np.array(classes), dtype, shown=mask)
