"""The kinds of transform, and the steps that a chain of them unfolds into."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import tensorflow as tf

from gpupipe.base.arguments import Size, is_sequence, number, pair
from gpupipe.base.draws import Draws, branch

Batch = dict[str, tf.Tensor]
Rows = Sequence[Sequence[float | tf.Tensor]]


@dataclass(frozen=True)
class Step:
    """One transform with its draws, and the samples that it applies to."""

    transform: Transform
    draws: Draws
    chosen: tf.Tensor | None  # bool [batch]; None for all

    @property
    def is_fixed(self) -> bool:
        return self.chosen is None and is_fixed(self.transform)

    @property
    def moves(self) -> bool:
        return isinstance(self.transform, GeometricTransform | FieldTransform)

    @property
    def averages(self) -> bool:
        """Whether its resample reads every pixel, however much it shrinks."""
        return getattr(self.transform, "_averages", False)

    @property
    def mixes(self) -> bool:
        return isinstance(self.transform, BatchTransform)

    def only_for(self, chosen: tf.Tensor | None) -> Step:
        if chosen is None:
            return self
        return replace(self, chosen=chosen if self.chosen is None else self.chosen & chosen)


class Transform:
    """What `augment` takes. Subclass `ColorTransform` or `GeometricTransform`, not this."""

    @property
    def _is_fixed(self) -> bool:
        """Whether it draws nothing, and so also belongs in validation and inference."""
        return False

    @property
    def _name(self) -> str:
        """What the user called it."""
        return type(self).__name__

    def __post_init__(self) -> None:
        if hasattr(self, "p"):
            self._tidy("p", number, 0, 1)

    def _tidy(self, name: str, check: Callable[..., Any], *limits: float) -> None:
        """Check a field, and store it in the one form that the maths expects."""
        value = check(f"{self._name}'s {name}", getattr(self, name), *limits)
        object.__setattr__(self, name, value)

    def _chosen(self, draws: Draws) -> tf.Tensor | None:
        p = getattr(self, "p", 1.0)
        return None if p >= 1 else branch(draws, -1).chance(p)

    def _steps(self, draws: Draws) -> list[Step]:
        """A transform made of others gives their steps, each with its own branch of `draws`."""
        return [Step(self, draws, self._chosen(draws))]


class ColorTransform(Transform, abc.ABC):
    """A transform that changes pixel values and moves nothing.

    Subclass it as a frozen dataclass. A field named `p` is the chance that a sample is changed.

    Example:
        from dataclasses import dataclass

        @dataclass(frozen=True)
        class Tint(gp.ColorTransform):
            amount: float
            p: float = 1.0

            def apply(self, image, draws):
                shift = draws.uniform(-self.amount, self.amount, shape=[1, 1, image.shape[-1]])
                return tf.clip_by_value(image + shift, 0, 1)

        train = pipeline.augment(Tint(0.1, p=0.5))
    """

    # Whether it is only right on pixels from 0 to 1, and so can't follow `Normalize`.
    _needs_unit_range: ClassVar[bool] = False
    # Whether each result reads just the value that it replaces, and so fuses with earlier steps.
    _pointwise: ClassVar[bool] = False

    @abc.abstractmethod
    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        """Change a float32 batch `[batch, height, width, channels]`, keeping its shape.

        Args:
            image: The batch, from 0 to 1.
            draws: Its random numbers, which are the same on both engines.

        Example:
            def apply(self, image, draws):
                return 1 - image
        """


class PlainColorTransform(ColorTransform, abc.ABC):
    """One that draws nothing but whether it applies."""

    p: float

    @property
    def _is_fixed(self) -> bool:
        return self.p == 1


class GeometricTransform(Transform, abc.ABC):
    """A transform that moves pixels, and masks, boxes and keypoints with them.

    Subclass it as a frozen dataclass. A field named `p` is the chance that a sample is moved. It
    joins the one resample of the transforms beside it.

    Example:
        from dataclasses import dataclass

        @dataclass(frozen=True)
        class Widen(gp.GeometricTransform):
            most: float

            def matrix(self, draws, height, width):
                factor = draws.uniform(1, self.most)
                return [[factor, 0, (1 - factor) * width / 2], [0, 1, 0]]

        train = pipeline.augment(Widen(1.5))
    """

    # Whether pixels land exactly on pixels, so that they are copied and not interpolated.
    _exact: ClassVar[bool] = False

    @abc.abstractmethod
    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        """Two or three rows of three that take a point `(x, y, 1)` to its new place.

        Each entry is a number, or a `[batch]` tensor. Pixel `i` covers `[i, i + 1)`, and y points
        down.

        Args:
            draws: The random numbers, which are the same on both engines.
            height, width: The size of the frame that comes in.

        Example:
            def matrix(self, draws, height, width):
                return [[1, 0, draws.uniform(0, width / 4)], [0, 1, 0]]  # to the right
        """

    def _output_size(self, size: Size) -> Size:
        return size

    def _shows_fill(self, size: Size) -> bool:
        return True


class FieldTransform(Transform, abc.ABC):
    """Geometry that no matrix describes. It still shares the chain's one resample."""

    @abc.abstractmethod
    def _field(
        self, draws: Draws, size: Size
    ) -> Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
        """A function from points `x, y` of the result to the offsets `dx, dy` that they show.

        The points are float32 of rank 3, and broadcast to `[batch, rows, columns]`.
        """


class BatchTransform(Transform, abc.ABC):
    """A transform that needs more than one sample's image, such as its label or a partner."""

    @abc.abstractmethod
    def _mix(self, batch: Batch, unmixed: Batch, step: Step, classes: int | None) -> Batch:
        """The changed entries. Partners come from `unmixed`, the batch before any mixing.

        Rows that are padding have a `weight` of 0, if there is one.
        """


def is_fixed(transform: Transform) -> bool:
    return transform._is_fixed  # noqa: SLF001


def steps_of(transform: Transform, draws: Draws, place: int) -> list[Step]:
    """The steps of the transform that stands at `place` in a chain."""
    return transform._steps(branch(draws, place))  # noqa: SLF001


def unfold(transforms: Sequence[Transform], draws: Draws) -> list[Step]:
    """The steps of a chain, in the order of effect."""
    return [step for n, each in enumerate(transforms) for step in steps_of(each, draws, n)]


def check_transforms(where: str, transforms: Sequence[Any]) -> tuple[Transform, ...]:
    for each in transforms:
        if isinstance(each, Transform):
            continue
        if isinstance(each, type) and issubclass(each, Transform):
            fix = f"Call it: gp.{each.__name__}(...)."
        elif isinstance(each, list | tuple):
            fix = "Pass them one by one, or unpack the list with *."
        else:
            fix = "Wrap a function of a batch of images in gp.Lambda."
        raise TypeError(f"{where} takes transforms, but got {each!r}. {fix}")
    return tuple(transforms)


def fixed_or_pair(name: str, value: Any, least: float, most: float) -> tuple[float, float]:
    """A range of something that has no sign, so that one number means just that number."""
    return pair(name, value if is_sequence(value) else (value, value), least, most)


def per_sample(values: tf.Tensor, rank: int = 4) -> tf.Tensor:
    """Shape `[batch]` values to broadcast over a batch of that rank."""
    return tf.reshape(values, [-1] + [1] * (rank - 1))


def per_channel(name: str, values: Sequence[float], image: tf.Tensor) -> Sequence[float]:
    """Refuse numbers for three channels on grey images, which would silently broadcast."""
    channels = image.shape[-1]
    if len(values) not in (1, channels):
        raise ValueError(
            f"{name} has {len(values)} values, but the images have {channels} "
            f"channel{'s' * (channels != 1)}. Give one value or {channels}, "
            f"or use decode(channels={len(values)})."
        )
    return values
