"""RandAugment, TrivialAugment and AutoAugment: the same 14 ops, chosen for each sample."""

from __future__ import annotations

import abc
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import number, one_of, whole_number
from gpupipe.base.draws import Draws
from gpupipe.transforms import color, filters, subpolicies, tone
from gpupipe.transforms.base import (
    ColorTransform,
    GeometricTransform,
    Rows,
    Step,
    Transform,
    per_sample,
)
from gpupipe.transforms.fusion import computed_once
from gpupipe.transforms.geometry import about_centre

OPS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"),
    *("Brightness", "Saturation", "Contrast", "Sharpness"),
    *("Posterize", "Solarize", "AutoContrast", "Equalize"),
)
_TOP_MAGNITUDE = 30


@dataclass(frozen=True)
class _Reach:
    """What each op does at the top magnitude."""

    shear: float  # a slope
    degrees: float
    enhance: float  # the factor's distance from 1
    bits: int  # how many are dropped
    shift_share: float = 0.0  # of the side
    shift_pixels: float = 0.0


_USUAL_REACH = _Reach(shear=0.3, degrees=30, enhance=0.9, bits=4, shift_share=150 / 331)


@dataclass(frozen=True, eq=False)
class _Choice:
    """An op for each sample, and how strong it is."""

    policy: str
    reach: _Reach
    op: tf.Tensor  # int64 places in OPS
    strength: tf.Tensor  # float64 from -1 to 1
    possible: Collection[str] = OPS  # the others needn't be computed

    def takes(self, op: str) -> tf.Tensor:
        return tf.equal(self.op, OPS.index(op))

    def amount(self, op: str, most: float) -> tf.Tensor:
        """0 for the samples that take another op."""
        return self.strength * tf.cast(self.takes(op), tf.float64) * most


@dataclass(frozen=True, eq=False)
class _Geometry(GeometricTransform):
    choice: _Choice

    def matrix(self, draws: Draws, height: int, width: int) -> Rows:
        amount, reach = self.choice.amount, self.choice.reach

        def shift(op: str, side: int) -> tf.Tensor:
            pixels = amount(op, reach.shift_share * side + reach.shift_pixels)
            return tf.sign(pixels) * tf.floor(tf.abs(pixels) + 1e-6)

        angle = amount("Rotate", math.radians(reach.degrees))
        cos, sin = tf.cos(angle), tf.sin(angle)
        (a, b, right), (c, d, down) = about_centre([[cos, sin], [-sin, cos]], height, width)
        # A sample has just one of these, so they add. Shears hold the top left corner still.
        return [
            [a, b + amount("ShearX", reach.shear), right + shift("TranslateX", width)],
            [c + amount("ShearY", reach.shear), d, down + shift("TranslateY", height)],
        ]


@dataclass(frozen=True, eq=False)
class _Color(ColorTransform):
    choice: _Choice
    _needs_unit_range = True

    @property
    def _name(self) -> str:
        return self.choice.policy

    def apply(self, image: tf.Tensor, draws: Draws) -> tf.Tensor:
        choice, reach = self.choice, self.choice.reach

        def for_pixels(values: tf.Tensor) -> tf.Tensor:
            return per_sample(computed_once(values))

        def amount(op: str) -> tf.Tensor:
            return for_pixels(tf.cast(choice.amount(op, reach.enhance), tf.float32))

        result = image * (1 + amount("Brightness")) if "Brightness" in choice.possible else image
        starts = {"Contrast": color.mean_grey, "Sharpness": filters.smooth}
        if not color.is_grey(choice.policy, image):
            starts["Saturation"] = color.luma
        for op in (op for op in starts if op in choice.possible):
            result += (image - starts[op](image)) * amount(op)
        level = tf.abs(choice.strength)
        bits = 8 - tf.cast(tf.round(level * reach.bits), tf.int64)
        curves = {
            "Posterize": lambda: tone.posterize(image, per_sample(bits)),
            "Solarize": lambda: tone.solarize(image, for_pixels(tf.cast(1 - level, tf.float32))),
            "AutoContrast": lambda: tone.auto_contrast(image),
            "Equalize": lambda: tone.equalize(image),
        }
        for op in (op for op in curves if op in choice.possible):
            result = tf.where(for_pixels(choice.takes(op)), curves[op](), result)
        return color.clip(result)


class _Policy(Transform, abc.ABC):
    _reach: ClassVar[_Reach]

    @abc.abstractmethod
    def _magnitudes(self, draws: Draws) -> list[float | tf.Tensor]:
        """One for each op that a sample gets, from 0 to 30."""

    def _choices(self, draws: Draws) -> list[_Choice]:
        chosen, choices = self._chosen(draws), []
        for magnitude in self._magnitudes(draws):
            op = draws.integers(len(OPS))
            if chosen is not None:
                op *= tf.cast(chosen, tf.int64)  # Identity is op 0
            sign = tf.cast(2 * draws.integers(2) - 1, tf.float64)
            strength = sign * magnitude / _TOP_MAGNITUDE
            choices.append(_Choice(self._name, self._reach, op, strength))
        return choices

    def _steps(self, draws: Draws) -> list[Step]:
        choices = self._choices(draws)
        return [Step(part(each), draws, None) for part in (_Geometry, _Color) for each in choices]


@dataclass(frozen=True)
class RandAugment(_Policy):
    """Give each sample some of 14 ops, all at one magnitude.

    This is the policy of Cubuk et al. (2020), with torchvision's magnitudes.

    Args:
        num_ops: How many ops a sample gets, drawn with replacement.
        magnitude: From 0 to 30. The ops grow linearly with it, and their signs are random.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.RandAugment(2, 9))

    Notes:
        - At 30, a shear about the top left corner has a slope of 0.3, a shift is 150/331 of the
          side in whole pixels, and a turn is 30°. Brightness, saturation, contrast and sharpness
          have a factor of 1 ± 0.9. Posterize leaves 4 bits, and solarize has a threshold of 0.
          Identity, auto-contrast and equalize have no magnitude.
        - Unlike in torchvision, the resample is bilinear, and a sample's geometric ops come before
          its colour ops. They so join the resample of the transforms before the policy, and the
          colour ops act on the fill too.
    """

    num_ops: int = 2
    magnitude: float = 9
    p: float = 1.0
    _reach = _USUAL_REACH

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("num_ops", whole_number)
        self._tidy("magnitude", number, 0, _TOP_MAGNITUDE)

    def _magnitudes(self, draws: Draws) -> list[float | tf.Tensor]:
        return [self.magnitude] * self.num_ops


@dataclass(frozen=True)
class TrivialAugment(_Policy):
    """Give each sample one of 14 ops, at one of 31 magnitudes.

    This is the wide policy of Müller and Hutter (2021), with torchvision's magnitudes. The ops are
    `RandAugment`'s, but they reach a slope of 0.99, a shift of 32 pixels, a turn of 135°, factors
    of 1 ± 0.99, and 2 bits.

    Args:
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.TrivialAugment())
    """

    p: float = 1.0
    _reach = _Reach(shear=0.99, degrees=135, enhance=0.99, bits=6, shift_pixels=32)

    def _magnitudes(self, draws: Draws) -> list[float | tf.Tensor]:
        return [tf.cast(draws.integers(_TOP_MAGNITUDE + 1), tf.float64)]


@dataclass(frozen=True)
class AutoAugment(Transform):
    """Give each sample one of 25 learned pairs of ops, in the pair's own order.

    These are the policies of Cubuk et al. (2019), whose magnitude 9 is `RandAugment`'s 30. Colour
    may come before geometry in a pair, so geometry before the policy is a resample of its own.

    Args:
        policy: The data that it was learned on: `"imagenet"`, `"cifar10"` or `"svhn"`.
        p: The chance that a sample gets a pair. Each op of it has a chance of its own too.

    Example:
        train = pipeline.augment(gp.FlipLeftRight(), gp.AutoAugment("cifar10"), fill_value=0.5)
    """

    policy: Literal["imagenet", "cifar10", "svhn"] = "imagenet"
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("AutoAugment's policy", self.policy, list(subpolicies.POLICIES))

    def _steps(self, draws: Draws) -> list[Step]:
        pairs = subpolicies.POLICIES[self.policy]
        pick, chosen = draws.integers(len(pairs)), self._chosen(draws)
        first, second = (self._choice(ops, pick, chosen, draws) for ops in zip(*pairs, strict=True))
        # A sample takes each op in only one of its two forms, so this keeps every pair's order.
        parts = _Color(first), _Geometry(first), _Geometry(second), _Color(second)
        return [Step(part, draws, None) for part in parts]

    def _choice(
        self,
        ops: tuple[subpolicies.Op, ...],
        pick: tf.Tensor,
        chosen: tf.Tensor | None,
        draws: Draws,
    ) -> _Choice:
        table = np.array([(OPS.index(op.name), op.chance, op.magnitude) for op in ops])
        place, chance, magnitude = tf.unstack(tf.gather(table, pick), axis=1)
        applies = tf.cast(draws.uniform(), tf.float64) < chance
        applies = applies if chosen is None else applies & chosen
        op = tf.cast(place, tf.int64) * tf.cast(applies, tf.int64)  # Identity is op 0
        sign = tf.cast(2 * draws.integers(2) - 1, tf.float64)
        strength = sign * magnitude / subpolicies.TOP_MAGNITUDE
        return _Choice(self._name, _USUAL_REACH, op, strength, {op.name for op in ops})
