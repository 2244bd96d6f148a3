"""The last steps, which put pixels in the range and type that a model wants."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.arguments import number, numbers_of, one_of
from gpupipe.base.draws import Draws
from gpupipe.transforms.base import ColorTransform, PlainColorTransform, Transform, per_channel

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Rescale(ColorTransform, abc.ABC):
    """A fixed `image * scale + offset`, after which pixels are no longer from 0 to 1."""

    target: bool
    _is_fixed = True
    _pointwise = True

    def __post_init__(self) -> None:
        one_of(f"{self._name}'s target", self.target, (False, True))

    @abc.abstractmethod
    def _scale_and_offset(self) -> tuple[np.ndarray, np.ndarray]:
        """Each holds one value, or one for each channel."""

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        scale, offset = (part.astype(np.float32) for part in self._scale_and_offset())
        if not lanes.inside_xla():
            # A plain op broadcasts a whole row several times as fast as it does three channels.
            scale, offset = (np.broadcast_to(part, image.shape[-2:]) for part in (scale, offset))
        return image * scale + offset


def scale_and_offset(rescale: Rescale) -> tuple[np.ndarray, np.ndarray]:
    return rescale._scale_and_offset()  # noqa: SLF001


@dataclass(frozen=True)
class Normalize(Rescale):
    """Subtract `mean` and divide by `std`, by default ImageNet's.

    Grey images need numbers of their own, which `Pipeline.stats` gives.

    Args:
        mean: One number or one for each channel, for pixels from 0 to 1. For numbers on a scale of
            0 to 255, put `ToRange(0, 255)` first.
        std: The same.
        target: Scale a pair's `target` as well.

    Example:
        train = pipeline.augment(gp.Normalize())
        resnet = pipeline.augment(gp.ToRange(0, 255), gp.Normalize((123.68, 116.78, 103.94), 1))
    """

    mean: float | Sequence[float] = IMAGENET_MEAN
    std: float | Sequence[float] = IMAGENET_STD
    target: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("mean", numbers_of)
        self._tidy("std", numbers_of)
        if np.min(self.std) <= 0:
            raise ValueError(f"Normalize's std must be above 0, but got {self.std}.")

    def _scale_and_offset(self) -> tuple[np.ndarray, np.ndarray]:
        return 1 / np.array(self.std), -np.array(self.mean) / self.std

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        for name in ("mean", "std"):
            per_channel(f"Normalize's {name}", getattr(self, name), image)
        return super().apply(image, draws)


@dataclass(frozen=True)
class ToRange(Rescale):
    """Map 0 to `low` and 1 to `high`. Keras's EfficientNet wants `ToRange(0, 255)`.

    Args:
        low: What black becomes.
        high: What white becomes.
        target: Scale a pair's `target` as well.

    Example:
        train = pipeline.augment(gp.ToRange(-1, 1))
    """

    low: float
    high: float
    target: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("low", number)
        self._tidy("high", number)
        if self.low >= self.high:
            raise ValueError(f"ToRange needs low < high, but got {self.low} and {self.high}.")

    def _scale_and_offset(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([self.high - self.low]), np.array([self.low])


@dataclass(frozen=True)
class Cast(ColorTransform):
    """Change the image's type, as the last transform.

    Args:
        dtype: A float type, or `"uint8"` or `"uint16"`. Those round and saturate but don't scale,
            so put `ToRange` first.

    Example:
        train = pipeline.augment(gp.Normalize(), gp.Cast("float16"))
    """

    dtype: Any
    _is_fixed = True
    _pointwise = True

    def __post_init__(self) -> None:
        try:
            name = tf.as_dtype(self.dtype).name
        except TypeError:
            name = self.dtype
        kinds = ("float16", "bfloat16", "float32", "float64", "uint8", "uint16")
        object.__setattr__(self, "dtype", one_of("Cast's dtype", name, kinds))

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        dtype = tf.as_dtype(self.dtype)
        if dtype.is_integer:
            image = tf.minimum(tf.maximum(image + 0.5, 0.0), float(dtype.max))
        return tf.cast(image, dtype)


@dataclass(frozen=True)
class ChannelsFirst(Transform):
    """Give `[batch, channels, height, width]`, as the last transform.

    A `target` or a `mask` that has channels gets the same layout.

    Example:
        train = pipeline.augment(gp.Normalize(), gp.ChannelsFirst())
    """

    _is_fixed = True


def scales_target(transform: Transform) -> bool:
    return isinstance(transform, Rescale) and transform.target


@dataclass(frozen=True)
class Lambda(PlainColorTransform):
    """Call your own function on the batch of images, on the device.

    Args:
        fn: From float32 `[batch, height, width, channels]` to floats. It may change the number of
            channels. Any other change of shape is an error, because masks and boxes couldn't
            follow.
        p: The chance that a sample is changed.

    Example:
        bgr = pipeline.augment(gp.Lambda(lambda images: images[..., ::-1]))

    Notes:
        - TensorFlow's random ops in `fn` ignore the seed, so write a `ColorTransform` for anything
          random.
        - It is refused if it leaves 0 to 1 on a test image and a colour transform after it would
          clip that.
        - If XLA can't compile `fn`, `engine="auto"` runs the whole stage on the graph engine, and
          `explain()` says why. With `engine="xla"`, or inside a `jit_compile=True` step, it raises.
    """

    fn: Callable[[tf.Tensor], tf.Tensor]
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.fn):
            raise TypeError(f"Lambda takes a function of a batch of images, but got {self.fn!r}.")

    def __repr__(self) -> str:
        # A function's own repr holds its address, which differs in every run.
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        return f"Lambda(fn={name}, p={self.p})"

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        return self.fn(image)
