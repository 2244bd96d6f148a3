"""Shuffle buffers that mix too little or hold too much, told from a look at the data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import machine
from gpupipe.plan.shuffle_quality import WELL_MIXED, quality
from gpupipe.tuning.handwritten.flow import DECODING, ancestors
from gpupipe.tuning.handwritten.order_mistakes import is_implicit, shuffles_of
from gpupipe.tuning.handwritten.pixel_mistakes import Flow
from gpupipe.tuning.handwritten.running import bytes_of, first_elements, quick
from gpupipe.tuning.handwritten.stages import BATCHING, KEEPING, Dataset, Stage, untouching
from gpupipe.tuning.result import Mistake
from gpupipe.tuning.running import Limits

_BADLY_MIXED = 0.75  # well short of good, since the figure comes from a sample
_FEWEST_BYTES = 1 << 20
_MOST_LABELS, _MOST_DECODED = 50_000, 400
_ONE_FOR_ONE = (
    "map",
    "shuffle",
    "repeat",
    "prefetch",
    "with_options",
    "assert_cardinality",
    *KEEPING,
)


def decoded_buffers(last: Stage, flow: Flow, limits: Limits) -> Iterator[Mistake]:
    for shuffle in shuffles_of(last):
        # After a cache, the buffer only points at pixels that are in memory anyway.
        held = ancestors(flow[shuffle], lambda value: value.stage.kind not in KEEPING)
        decoder = next((value.stage for value in held if DECODING.match(value.kind)), None)
        if decoder is None or is_implicit(shuffle, last) or _is_a_librarys(decoder):
            continue
        count = _capacity(shuffle)
        now, moved = (count * _element_bytes(s.inputs[0], limits) for s in (shuffle, decoder))
        rows = (shuffle.batch_size or 1) // (decoder.batch_size or 1)
        if now >= _FEWEST_BYTES and now > 2 * moved * rows:
            yield Mistake(
                "decoded-buffer",
                shuffle.where,
                f"The buffer holds decoded pixels: {machine.format_bytes(now)}, which must be "
                f"decoded before the first batch. Before the {decoder.name} it would hold "
                f"{machine.format_bytes(moved * rows)}.",
                f"Shuffle first: `.shuffle({shuffle['buffer_size'] * rows}).map(decode)`.",
            )


def _is_a_librarys(stage: Stage) -> bool:
    """Whether it is inside a call such as `tfds.load`, where no shuffle can be put before it."""
    return stage.place is not None and stage.place.code != "" and "map" not in stage.place.code


def _capacity(shuffle: Stage) -> int:
    sizes = (shuffle["buffer_size"], int(shuffle.dataset.cardinality()))
    return min((size for size in sizes if size > 0), default=0)


def _element_bytes(stage: Stage, limits: Limits) -> int:
    sizes = [*map(bytes_of, first_elements(stage, 16, limits, 0.1))]
    return sum(sizes) // max(len(sizes), 1)


def small_buffer(last: Stage, limits: Limits) -> Iterator[Mistake]:
    samples = next((s.inputs[0] for s in last.upstream[::-1] if s.kind in BATCHING), last)
    run = [samples]  # back to where the samples first come one by one
    while run[-1].kind in _ONE_FOR_ONE:
        run.append(run[-1].inputs[0])
    shuffles = [stage for stage in run if stage.kind == "shuffle" and not stage.is_batched]
    if not shuffles or _label_at(samples) is None:
        return
    shuffle = max(shuffles, key=lambda stage: stage["buffer_size"])
    size = shuffle["buffer_size"]
    if any(s["buffer_size"] < 0 for s in shuffles) or 0 <= run[-1].dataset.cardinality() <= size:
        return
    classes, count = limits.within(lambda: _arriving_classes(run))
    if size >= count or len(classes) - np.bincount(classes).max() < 10:
        return

    def mixing(buffer: int) -> float:
        return quality(classes, math.ceil(buffer * len(classes) / count), last.batch_size or 32)

    if (mixed := mixing(size)) < _BADLY_MIXED:
        sizes = (math.ceil(count * share) for share in (0.125, 0.25, 0.5, 0.75, 1))
        enough = next(each for each in sizes if each > size and mixing(each) >= WELL_MIXED)
        memory = machine.format_bytes(enough * _element_bytes(shuffle.inputs[0], limits))
        yield Mistake(
            "small-buffer",
            shuffle.where,
            f"The {count:,} samples come sorted by label, and a buffer of {size:,} mixes them "
            f"only {mixed:.0%} as well as a permutation.",
            f"Use `.shuffle({enough})`, which holds {memory}.",
        )


def _label_at(stage: Stage) -> int | None:
    """Which of an element's tensors is its class: named so, or the only one that can be."""
    spec = stage.dataset.element_spec
    specs = tf.nest.flatten(spec)
    if isinstance(spec, dict) and isinstance(spec.get("label"), tf.TensorSpec):
        specs = [each if each is spec["label"] else None for each in specs]
    fitting = [
        number
        for number, each in enumerate(specs)
        if isinstance(each, tf.TensorSpec) and each.dtype != tf.string and each.shape.rank in (0, 1)
    ]
    return fitting[0] if len(fitting) == 1 and len(specs) > 1 else None


def _arriving_classes(run: list[Stage]) -> tuple[np.ndarray, int]:
    """A sample of the classes in the order in which they reach the buffers, and their number."""
    start = run[-1]
    labelled = next((stage for stage in reversed(run) if _label_at(stage) is not None), run[0])
    column = _label_at(labelled) or 0
    if labelled is start and start.kind == "zip" and len(start.inputs) == 2:
        start = labelled = start.inputs[column]  # so that the images beside it aren't decoded
        column = 0
    source = start.copy(_one_epoch)
    if (count := int(source.cardinality())) < 0:
        count = int(source.map(lambda *_: 1).batch(1024).reduce(0, lambda n, b: n + tf.size(b)))
    most = _MOST_LABELS if labelled is start else _MOST_DECODED
    wanted = tf.constant(np.random.default_rng(0).permutation(count) < most)
    chosen = source.enumerate().filter(lambda number, _: tf.gather(wanted, number % count))
    chosen = chosen.map(lambda _, element: element)

    def sampled(stage: Stage, inputs: list[Dataset]) -> Dataset | None:
        if stage is start:
            return chosen
        if stage not in run or not inputs:
            return quick(stage, inputs)
        return None if stage.kind == "map" else inputs[0]

    def label(*element: Any) -> tf.Tensor:
        value = tf.cast(tf.nest.flatten(element)[column], tf.float32)
        is_one_hot = value.shape.rank == 1 and value.shape[0] != 1
        return tf.cast(tf.argmax(value), tf.float32) if is_one_hot else tf.reshape(value, [])

    batches = labelled.copy(sampled).map(label).batch(1024)
    labels = np.concatenate([np.zeros(0), *batches.as_numpy_iterator()])
    classes = np.unique(labels, return_inverse=True)[1]
    # With hardly two alike, they are numbers or names, and not classes.
    return (classes if classes.max(initial=0) < len(classes) / 2 else np.zeros(1, int)), count


def _one_epoch(stage: Stage, inputs: list[Dataset]) -> Dataset | None:
    if stage.kind in ("repeat", "assert_cardinality") or stage.kind in KEEPING:
        return inputs[0]
    return untouching(stage, inputs)
