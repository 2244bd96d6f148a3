"""Which frame a sample's labels refer to: the stored pixels or the upright ones, at what size."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge, lanes
from gpupipe.decoding import which_way_up
from gpupipe.decoding.which_way_up import SAME_SHAPE, STORED, UNSURE, UPRIGHT, misfit
from gpupipe.errors import warn
from gpupipe.sources.source import Source

_SCALED, _MIXED_UP, _TURNED_OR_MIXED_UP, _CUT_OR_STRETCHED, _WHICH_WAY = range(1, 6)
FIRST_REFUSED = _TURNED_OR_MIXED_UP  # the doubts from here on make a sample bad
_SIZES = "it is {} x {}, but its annotation says {} x {}"
_DOUBTS = (
    "",
    ", so the labels are scaled to fit",
    ", and the two sides are taken to be mixed up",
    ". If the two sides are only mixed up, give decode(annotated='stored'). If the image was "
    "turned after labelling, turn it back",
    ". If the image was stretched after labelling, give decode(annotated='stored'). If it was "
    "cropped or padded, correct the annotation",
)
WHICH_WAY = (
    "EXIF turns it, and nothing in the data tells if it was labelled before or after that. Give "
    'decode(annotated="upright") if the labelling tool showed it upright, as most do, or "stored"'
)
_ENTRIES = ("boxes", "mask", "target")
_MOST_FOR_A_SERVICE = 256  # samples looked at in `build`, since its workers can't ask later


class LabelFrame(NamedTuple):
    turn: tf.Tensor  # the EXIF orientation that brings the labels upright: the image's, or 1
    own: tf.Tensor  # the image's height and width, in that orientation
    size: tf.Tensor  # the same in the labels' units, which differ if the image was resized
    problem: tf.Tensor


def describe_doubt(doubt: int, own: Any, stated: Any) -> str:
    if doubt in (0, _WHICH_WAY):
        return WHICH_WAY * bool(doubt)
    return _SIZES.format(*(f"{n:g}" for n in (*own[::-1], *stated[::-1]))) + _DOUBTS[doubt]


class LabelFrames:
    """Finds each sample's frame in the graph, and warns once of each kind of doubt."""

    def __init__(self, source: Source, annotated: str | None, has_python: bool) -> None:
        self._source, self._annotated, self._has_python = source, annotated, has_python
        self._said: set[int] = set()

    def of(self, index: tf.Tensor, stored: tf.Tensor, orientation: tf.Tensor) -> LabelFrame:
        """The frame of its boxes, and of any mask that comes with them."""
        objects = self._source.objects
        if objects is None or objects.sizes is None:
            is_drawn_so = objects is not None and objects.upright is not None
            is_upright = self._annotated == "upright" if self._annotated else is_drawn_so
            if is_drawn_so and not self._annotated:
                is_upright = tf.gather(bridge.constant(objects.upright), index)  # type: ignore
            return _plain_frame(is_upright, stored, orientation)
        stated = tf.gather(bridge.constant(objects.sizes), index)

        def unusual() -> LabelFrame:
            frame, doubt = self.with_doubt(index, stored, orientation)
            if not self._has_python:
                return frame
            inputs, specs = [doubt, index, frame.own, frame.size], [tf.TensorSpec([2])]
            is_said = (doubt > 0) & (doubt < FIRST_REFUSED)
            size = tf.cond(
                is_said, lambda: bridge.call(self._say, inputs, specs)[0], lambda: frame.size
            )
            return frame._replace(size=size)

        # An image that can't be decoded is a single pixel, and is reported for that.
        is_usual = (orientation <= 1) & tf.reduce_all(tf.equal(stated, stored) | (stated <= 0))
        is_usual |= tf.reduce_all(stored <= 1)
        usual = _plain_frame(False, stored, orientation)
        return tf.cond(is_usual, lambda: usual, bridge.out_of_line(unusual))

    def with_doubt(
        self, index: tf.Tensor, stored: tf.Tensor, orientation: tf.Tensor
    ) -> tuple[LabelFrame, tf.Tensor]:
        """For a source whose annotations state sizes."""
        objects, annotated = self._source.objects, self._annotated
        assert objects is not None and objects.sizes is not None and objects.upright is not None
        columns = (objects.sizes, objects.reach, objects.upright)
        stated, reach, is_drawn_so = (tf.gather(bridge.constant(c), index) for c in columns)
        way = tf.constant(int(annotated == "upright"))
        if annotated is None:
            evidence = which_way_up.by_boxes(stored, orientation, stated, reach)
            evidence = tf.where(is_drawn_so & tf.not_equal(evidence, STORED), UPRIGHT, evidence)
            way = self._way("boxes", evidence, orientation)
        turn, own, *_ = _plain_frame(tf.equal(way, UPRIGHT), stored, orientation)
        crossed = (misfit(stated[::-1], own) < SAME_SHAPE) & (misfit(stated, own) > SAME_SHAPE)
        size = tf.where(stated[0] > 0, tf.where(crossed, stated[::-1], stated), own)
        differs = tf.not_equal(size, own)
        doubt = tf.where(tf.reduce_any(differs), _SCALED, 0)
        doubt = tf.where(crossed & (orientation <= 4), _MIXED_UP, doubt)
        if annotated is None:
            has_labels = (reach[0] > 0) | ("mask" in self._source.payload)
            is_proven = is_drawn_so | self._mixes_up_sides
            unproven = tf.equal(doubt, _MIXED_UP) & ~is_proven
            one_side = ~tf.reduce_all(differs) & (misfit(size, own) > SAME_SHAPE)
            doubt = tf.where(has_labels & unproven, _TURNED_OR_MIXED_UP, doubt)
            doubt = tf.where(has_labels & one_side, _CUT_OR_STRETCHED, doubt)
            doubt = tf.where(has_labels & tf.equal(way, UNSURE), _WHICH_WAY, doubt)
        sides = tf.unstack(tf.cast(tf.concat([own[::-1], stated[::-1]], 0), tf.int32), 4)
        text = tf.strings.format(_SIZES, sides) + tf.gather([*_DOUBTS, ""], doubt)
        text = tf.where(tf.equal(doubt, _WHICH_WAY), WHICH_WAY, text)
        return LabelFrame(turn, own, size, tf.where(doubt < FIRST_REFUSED, "", text)), doubt

    def of_picture(
        self, entry: str, size: tf.Tensor, stored: tf.Tensor, orientation: tf.Tensor
    ) -> LabelFrame:
        """The frame of a mask or a target of this `size`, which has no EXIF of its own."""
        if self._annotated:
            return _plain_frame(self._annotated == "upright", stored, orientation)

        def turned() -> LabelFrame:
            evidence = which_way_up.by_size(stored, orientation, tf.cast(size, tf.float32))
            way = self._way(entry, evidence, orientation)
            frame = _plain_frame(tf.equal(way, UPRIGHT), stored, orientation)
            return frame._replace(problem=tf.where(tf.equal(way, UNSURE), WHICH_WAY, ""))

        usual = _plain_frame(False, stored, orientation)
        return tf.cond(orientation > 1, bridge.out_of_line(turned), lambda: usual)

    @functools.cached_property
    def _mixes_up_sides(self) -> bool:
        """Whether any sample's boxes fit its stated size only with the sides swapped."""
        objects: Any = self._source.objects
        fits = [
            (objects.reach <= size + 1).all(1) for size in (objects.sizes, objects.sizes[:, ::-1])
        ]
        return bool((fits[1] & ~fits[0]).any())

    def _way(self, entry: str, evidence: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
        def by_others() -> tf.Tensor:
            if self._has_python:
                specs = [tf.TensorSpec([None], tf.int32)]
                return bridge.call(self._ways, [_ENTRIES.index(entry)], specs)[0][evidence]
            survey = functools.partial(which_way_up.ways, self._source, entry, _MOST_FOR_A_SERVICE)
            return tf.gather(lanes.eagerly(survey), evidence)

        asks = (orientation > 1) & which_way_up.needs_others(evidence)
        return tf.cond(asks, by_others, lambda: which_way_up.on_its_own(evidence))

    def _ways(self, entry: int) -> np.ndarray:
        return which_way_up.ways(self._source, _ENTRIES[int(entry)])

    def _say(self, doubt: int, index: int, own: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Returns `size`, so that the graph has a use for the call."""
        if int(doubt) not in self._said:
            self._said.add(int(doubt))
            objects: Any = self._source.objects
            warn(
                f"{self._source.name(int(index))}: "
                f"{describe_doubt(int(doubt), own, objects.sizes[index])}. "
                "`gpupipe check` lists the other images like it."
            )
        return size


def _plain_frame(is_upright: Any, stored: tf.Tensor, orientation: tf.Tensor) -> LabelFrame:
    if is_upright is False:
        return LabelFrame(orientation, stored, stored, tf.constant(""))
    own = tf.where((orientation > 4) & is_upright, stored[::-1], stored)
    return LabelFrame(tf.where(is_upright, 1, orientation), own, own, tf.constant(""))
