"""`gp.compare`, and its result."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from gpupipe.base import arguments
from gpupipe.tools.comparing.label_differences import of_labels, of_shapes
from gpupipe.tools.comparing.pair import Pair
from gpupipe.tools.comparing.picture import draw
from gpupipe.tools.comparing.picture_differences import of_pictures
from gpupipe.tools.comparing.samples import PATIENCE, gather
from gpupipe.tools.comparing.sides import Side, new_side, old_side
from gpupipe.tuning.measure import steady_rate
from gpupipe.tuning.running import Limits, OutOfTime

if TYPE_CHECKING:
    from PIL.Image import Image

_TURNS, _SECONDS_A_TURN = 2, 0.75
_SKIPPING = (
    "When it shrinks an image a lot, tf.image.resize skips pixels, and decode() doesn't. "
    'decode(size, like="tensorflow") gives the old pixels.'
)
_FEW = 200  # samples, below which only a large difference stands out from chance


class Comparison:
    """What `compare` found. Print it for a summary.

    Attributes:
        same: Whether no difference was found.
        differences: Each with its `text`, and its `kind`: `shape` (entries, shapes and the length
            of an epoch), `values` (range, channel order, mean and spread), `labels` (class numbers,
            their shares, and masks), `order` (mixing of classes, and reshuffling), `scale` (zoom,
            blur and padding) or `pixels` (over 2 levels of 255 on average or 12 in one sample, or
            only one side being random).
        notes: What couldn't be compared, and how the rest was.

    Example:
        for difference in comparison.differences:
            print(difference.kind, difference.text)
    """

    def __init__(self, sides: tuple[Side, Side], pair: Pair) -> None:
        self._sides, self._pair = sides, pair
        self.differences = [*of_shapes(pair), *of_labels(pair), *of_pictures(pair)]
        self.same = not self.differences
        self.notes = list(_notes(pair))
        if any("more blurred" in each.text for each in self.differences):
            self.notes.append(_SKIPPING)

    @functools.cached_property
    def speedup(self) -> float | None:
        """The new side's images a second over the old one's. They are timed when it is first read.

        That takes about 4 seconds, and `print` reads it. It is None if the old side is an iterator
        that has ended.

        Example:
            print(f"{comparison.speedup:.1f} times as fast")
        """
        rows = [len(samples.batches[0]["image"]) for samples in self._pair.sides]
        try:
            with self._sides[0].left_as_it_was():
                turns = [[*map(_rate, self._sides, rows)] for _ in range(_TURNS)]
        except (ValueError, OutOfTime):
            return None
        return statistics.geometric_mean(new / old for old, new in turns)

    def picture(self, samples: int = 6) -> Image:
        """The first samples of the old side above those of the new, as a Pillow image.

        Args:
            samples: How many of each side.

        Example:
            comparison.picture().save("both.png")
        """
        return draw(self._pair, arguments.whole_number("samples", samples))

    def as_json(self) -> dict[str, Any]:
        """All of it, as JSON-ready data.

        Example:
            print(comparison.as_json()["same"])
        """
        differences = [asdict(each) for each in self.differences]
        return {
            "same": self.same,
            "differences": differences,
            "speedup": self.speedup,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        verdict = "No difference was found." if self.same else "The data differs."
        speed = [f"The new side runs {self.speedup:.1f} times as fast."] if self.speedup else []
        return "\n".join(
            [verdict, *(f"  {each}" for each in self.differences), *speed, *self.notes]
        )

    __repr__ = __str__


def compare(old: Any, new: Any, batches: int = 20) -> Comparison:
    """Check that a port gives the same data as the code that it replaces.

    Where both sides are fixed and in one order, they are compared sample by sample. Otherwise their
    distributions are, and fewer than 1 in 100 faithful ports get a false alarm.

    Args:
        old: A `tf.data.Dataset`, a Keras `Sequence`, any iterable of batches, or a function that
            returns one of those or TensorFlow 1 tensors. Of several datasets, the one to train on.
        new: A pipeline or a loader. A loader's position doesn't move.
        batches: How many to take from each side. More show smaller differences.

    Example:
        comparison = gp.compare(input_fn, gp.from_folder("photos").decode(32).batch(8))
        print(comparison.same, comparison.differences)

    Notes:
        - The old side's entries are matched by gpupipe's names, and otherwise by order. The first
          picture that isn't named as a mask is the image, a second is the mask or target, and the
          first other array is the label. Boxes, keypoints and weights aren't compared.
        - For distributions, each picture is reduced to a few numbers, which are compared class by
          class with a rank test. A difference must reach 4 standard errors.
    """
    count = max(arguments.whole_number("batches", batches), 2)  # a loader takes one for a peek
    with tf.device("CPU:0"):
        was = old_side(old)
    now = new_side(new)
    ours = gather(now, "new", count)
    with was.left_as_it_was():
        theirs = gather(was, "old", count, like=ours)
    return Comparison((was, now), Pair(theirs, ours))


def _rate(side: Side, rows: int) -> float:
    def endless() -> Iterator[range]:
        while (stream := iter(side.next_pass())) and next(stream, None) is not None:
            yield range(rows)
            yield from (range(rows) for _ in stream)

    limits = Limits(time.perf_counter() + PATIENCE)
    return limits.within(lambda: steady_rate(endless(), _SECONDS_A_TURN))


def _notes(pair: Pair) -> Iterator[str]:
    count = min(pair.counts)
    if pair.paired:
        yield f"{count:,} samples were compared one by one."
    else:
        yield f"{count:,} samples were compared by their distributions, which can't show a mirror."
        if count < _FEW:
            yield "With so few samples, only a large difference shows."
    if pair.new.others:
        yield f"These weren't compared: {', '.join(pair.new.others)}."
