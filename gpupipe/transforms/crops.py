"""Transforms that change the size of the frame."""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass, field
from typing import Literal

import tensorflow as tf

from gpupipe.base.arguments import Size, SizeLike, one_of, pair, size_of, whole_number
from gpupipe.base.draws import Draws
from gpupipe.transforms.base import GeometricTransform, Rows, Step

_TRIES = 10
_LONGEST = 2.0**20  # above any side, and low enough for float32 to count 11 of them exactly
_MIDDLE = 0.5 - 2**-22  # the place that leaves an odd pixel over at the far end


class _Reframe(GeometricTransform, abc.ABC):
    size: SizeLike | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is not None or not isinstance(self, RandomResizedCrop):
            self._tidy("size", size_of)

    def _steps(self, draws: Draws) -> list[Step]:
        # Every sample must get the new size, so `matrix` deals with `p` itself.
        return [Step(self, draws, None)]

    def _output_size(self, size: Size) -> Size:
        return size if self.size is None else size_of("size", self.size)

    def _shows_fill(self, size: Size) -> bool:
        return False

    def _slack(self, height: int, width: int, padding: int = 0) -> Size:
        """How many rows and columns the crop leaves out."""
        rows, columns = self._output_size((height, width))
        if rows > height + 2 * padding or columns > width + 2 * padding:
            padded = f" with {padding} of padding" if padding else ""
            raise ValueError(
                f"{type(self).__name__} of {rows} × {columns} is larger than its image of "
                f"{height} × {width}{padded}. Crop smaller, or decode to a larger size."
            )
        return height - rows, width - columns


@dataclass(frozen=True)
class CenterCrop(_Reframe):
    """Keep the middle of the image.

    Args:
        size: `n` or `(height, width)`, in pixels.

    Example:
        val = pipeline.augment(gp.CenterCrop(24))
    """

    size: SizeLike
    _exact = True
    _is_fixed = True

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        rows, columns = self._slack(height, width)
        return [[1, 0, -(columns // 2)], [0, 1, -(rows // 2)]]


@dataclass(frozen=True)
class RandomCrop(_Reframe):
    """Keep a window from anywhere in the image, without resizing it.

    Args:
        size: `n` or `(height, width)`, in pixels.
        padding: Pixels of fill to add on every side first.
        p: With probability `1 - p` the crop is central.

    Example:
        train = pipeline.augment(gp.RandomCrop(32, padding=4))
    """

    size: SizeLike
    padding: int = 0
    p: float = 1.0
    _exact = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("padding", whole_number, 0)

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        chosen = self._chosen(draws)

        def shift(slack: int) -> tf.Tensor:
            start = draws.integers(slack + 2 * self.padding + 1) - self.padding
            if chosen is not None:
                start = tf.where(chosen, start, tf.constant(slack // 2, tf.int64))
            return -tf.cast(start, tf.float64)

        rows, columns = self._slack(height, width, self.padding)
        return [[1, 0, shift(columns)], [0, 1, shift(rows)]]

    def _shows_fill(self, size: Size) -> bool:
        return self.padding > 0


@dataclass(frozen=True)
class Resize(_Reframe):
    """Stretch the image to another size, by bilinear interpolation.

    Args:
        size: `n` or `(height, width)`, in pixels.

    Example:
        val = pipeline.augment(gp.Resize((48, 64)))
    """

    size: SizeLike
    _is_fixed = True

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        rows, columns = self._output_size((height, width))
        return [[columns / width, 0, 0], [0, rows / height, 0]]


@dataclass(frozen=True)
class RandomResizedCrop(_Reframe):
    """Crop a random window and stretch it to `size`, as in Inception's training.

    Give it to `decode` as `fit`, and the rest of a JPEG is never decoded. It also works in
    `augment`.

    Args:
        size: `n` or `(height, width)`. None keeps the size, or takes `decode`'s.
        scale: The window's share of the image's area, as `(low, high)` within 0 to 1.
        ratio: The window's width over its height, as `(low, high)`, drawn on a log scale.
        p: With probability `1 - p` the window is the whole image.
        like: `"tensorflow"` draws as `tf.image.sample_distorted_bounding_box` does: the window's
            side evenly and not its area, so small windows come more often.

    Example:
        train = gp.from_folder("photos").decode(32, fit=gp.RandomResizedCrop(scale=(0.25, 1)))
    """

    size: SizeLike | None = None
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    p: float = 1.0
    like: Literal["tensorflow"] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("scale", pair, 1e-6, 1)
        self._tidy("ratio", pair, 1e-3, 1e3)
        one_of("RandomResizedCrop's like", self.like, (None, "tensorflow"))

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        frame = tf.constant([height, width], tf.float32)
        tries, place = _tries_and_place(self, draws)
        shapes = _in_pixels(tries, frame)
        fits = shapes <= frame
        if self.scale[0] * height * width * min(self.ratio[0], 1 / self.ratio[1]) < 1:
            fits &= shapes > 0  # in larger frames, no try rounds to nothing
        fits = tf.reduce_all(fits, axis=-1)
        corner, extent = _first_that_fits(shapes, fits, place, frame, _largest(self, frame))
        if (chosen := self._chosen(draws)) is not None:
            corner = tf.where(chosen[:, None], corner, 0.0)
            extent = tf.where(chosen[:, None], extent, frame)
        (top, left), (rows, columns) = (
            tf.unstack(tf.cast(v, tf.float64), axis=1) for v in (corner, extent)
        )
        size = self._output_size((height, width))
        tall, wide = size[0] / rows, size[1] / columns
        return [[wide, 0, -left * wide], [0, tall, -top * tall]]


def _tries_and_place(crop: RandomResizedCrop, draws: Draws) -> tuple[tf.Tensor, tf.Tensor]:
    if crop.like:
        side = draws.uniform(math.sqrt(crop.scale[0]), math.sqrt(crop.scale[1]), [_TRIES, 1])
        log_ratio = tf.math.log(draws.uniform(*crop.ratio, shape=[_TRIES, 1]))
    else:
        side = tf.sqrt(draws.uniform(*crop.scale, shape=[_TRIES, 1]))
        log_ratio = draws.uniform(math.log(crop.ratio[0]), math.log(crop.ratio[1]), [_TRIES, 1])
    return side * tf.exp(log_ratio * [-0.5, 0.5]), draws.uniform(shape=[1, 2])


def draw_tries(crop: RandomResizedCrop, draws: Draws) -> tf.Tensor:
    """All that is random in a crop, before any image's size is known: `[batch, tries + 1, 2]`.

    A try is a height and a width, over the root of the image's area. The last row is the window's
    place. All are negative where the window is the whole image.
    """
    tries = tf.concat(_tries_and_place(crop, draws), 1)
    chosen = crop._chosen(draws)  # noqa: SLF001
    return tries if chosen is None else tf.where(chosen[:, None, None], tries, -1.0)


def _in_pixels(tries: tf.Tensor, frame: tf.Tensor) -> tf.Tensor:
    return tf.floor(tries * tf.sqrt(tf.reduce_prod(frame, axis=-1, keepdims=True)) + 0.5)


def tries_in_pixels(tries: tf.Tensor, frame: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The tries' shapes, whether each fits the frame, and the window's place."""
    shapes, place = tf.split(tries, [_TRIES, 1], axis=-2)
    shapes = _in_pixels(shapes, frame)
    return shapes, tf.reduce_all((shapes > 0) & (shapes <= frame), axis=-1), place


def corner_at(place: tf.Tensor, slack: tf.Tensor) -> tf.Tensor:
    return tf.minimum(tf.floor(place * (slack + 1)), slack)


def window(
    crop: RandomResizedCrop, tries: tf.Tensor, frame: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The first try that fits the frame: its corner and its extent.

    `frame` is `[height, width]` for all samples, or `[batch, 1, 2]` with one for each. The results
    are whole numbers in float32, `[..., 2]`, with y first.
    """
    shapes, fits, place = tries_in_pixels(tries, frame)
    otherwise = tf.where(place < 0, frame, _largest(crop, frame))
    return _first_that_fits(shapes, fits, place, frame, otherwise)


def _largest(crop: RandomResizedCrop, frame: tf.Tensor) -> tf.Tensor:
    """The largest window of an allowed shape."""
    swapped = tf.reverse(frame, [-1]) * [1 / crop.ratio[0], crop.ratio[1]]
    return tf.maximum(tf.minimum(frame, tf.floor(swapped + 0.5)), 1.0)


def _first_that_fits(
    shapes: tf.Tensor, fits: tf.Tensor, place: tf.Tensor, frame: tf.Tensor, otherwise: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """When no try fits, the window is `otherwise`, in the middle."""
    # With its turn as a leading digit, the first try that fits is the smallest.
    turns, last = [[n * _LONGEST] for n in range(_TRIES)], _TRIES * _LONGEST
    numbered = tf.where(tf.expand_dims(fits, -1), shapes + turns, otherwise + last)
    first = tf.reduce_min(numbered, axis=-2, keepdims=True)
    extent = first % _LONGEST
    corner = tf.floor(tf.where(first < last, place, _MIDDLE) * ((frame + 1) - extent))
    return tf.squeeze(corner, -2), tf.squeeze(extent, -2)
