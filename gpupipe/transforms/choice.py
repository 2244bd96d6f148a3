"""Transforms made of other transforms."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import numbers_of, one_of
from gpupipe.base.draws import Draws
from gpupipe.transforms.base import Step, Transform, check_transforms, is_fixed, steps_of, unfold

_MOST_SHUFFLED = 6  # n transforms take about n² steps


class _Composite(Transform):
    transforms: tuple[Transform, ...]
    p: float

    def __init__(self, *transforms: Transform, p: float = 1.0) -> None:
        if not transforms:
            raise ValueError(f"{self._name} needs at least one transform.")
        object.__setattr__(self, "transforms", check_transforms(self._name, transforms))
        object.__setattr__(self, "p", p)
        self.__post_init__()


@dataclass(frozen=True, init=False)
class Group(_Composite):
    """Apply all of `transforms`, or none of them.

    Groups and `OneOf`s nest, and a child's own `p` still applies.

    Args:
        *transforms: What to do, in order.
        p: The chance that a sample gets them.
        shuffle: Give each sample its own order, of up to 6 colour transforms. That costs
            `n² - n + 1` steps for `n` of them.

    Example:
        jitter = gp.Group(gp.Brightness(0.4), gp.Contrast(0.4), gp.Hue(0.1), p=0.8, shuffle=True)
        train = pipeline.augment(jitter)
    """

    transforms: tuple[Transform, ...]
    p: float
    shuffle: bool = False

    def __init__(self, *transforms: Transform, p: float = 1.0, shuffle: bool = False) -> None:
        super().__init__(*transforms, p=p)
        object.__setattr__(self, "shuffle", one_of("Group's shuffle", shuffle, (False, True)))
        if shuffle and len(transforms) > _MOST_SHUFFLED:
            raise ValueError(
                f"A Group shuffles at most {_MOST_SHUFFLED} transforms, but got {len(transforms)}. "
                "Put some of them in a Group of their own."
            )

    @property
    def _is_fixed(self) -> bool:
        return self.p == 1 and not self.shuffle and all(map(is_fixed, self.transforms))

    def _steps(self, draws: Draws) -> list[Step]:
        chosen = self._chosen(draws)
        steps = self._shuffled(draws) if self.shuffle else unfold(self.transforms, draws)
        return [step.only_for(chosen) for step in steps]

    def _shuffled(self, draws: Draws) -> list[Step]:
        """The batch goes through the list several times. A sample takes each transform once."""
        rounds = np.array([*map(_rounds, itertools.permutations(range(len(self.transforms))))])
        own = tf.unstack(tf.gather(np.float32(rounds), draws.integers(len(rounds))), axis=1)
        steps = [
            step.only_for(tf.equal(own[n], float(turn)))
            for turn in range(len(self.transforms))
            for n, each in enumerate(self.transforms)
            if turn in rounds[:, n]
            for step in steps_of(each, draws, n)
        ]
        if any(step.moves or step.mixes for step in steps):
            raise ValueError(
                "Group(shuffle=True) takes only colour transforms. Put geometry and policies "
                "before it, and mixing after it."
            )
        return steps


def _rounds(order: Sequence[int]) -> list[int]:
    """For each transform, in which pass through the list this order reaches it."""
    steps_back = np.cumsum([0, *(np.diff(order) < 0)])
    return steps_back[np.argsort(order)].tolist()


@dataclass(frozen=True, init=False)
class OneOf(_Composite):
    """Apply one of `transforms`, chosen for each sample.

    The geometry of the alternatives shares one resample. Every colour alternative is computed for
    the whole batch and then selected, so a low `p` or weight saves no time.

    Args:
        *transforms: The alternatives.
        weights: A number for each, in proportion to its chance. By default all are equal.
        p: The chance that a sample gets any.

    Example:
        train = pipeline.augment(gp.OneOf(gp.Rotate(30), gp.GaussianBlur(), weights=[2, 1]))
    """

    transforms: tuple[Transform, ...]
    weights: tuple[float, ...]
    p: float

    def __init__(
        self, *transforms: Transform, weights: Sequence[float] | None = None, p: float = 1.0
    ) -> None:
        super().__init__(*transforms, p=p)
        given = numbers_of("OneOf's weights", [1] * len(transforms) if weights is None else weights)
        if len(given) != len(transforms) or min(given) < 0 or not any(given):
            raise ValueError(
                f"OneOf's weights must be {len(transforms)} numbers from 0 up, one for each "
                f"transform and not all 0, but got {weights!r}."
            )
        object.__setattr__(self, "weights", given)

    def _steps(self, draws: Draws) -> list[Step]:
        # What is left between `p` and 1 chooses nothing.
        edges = (np.cumsum([0, *self.weights]) / sum(self.weights) * self.p).tolist()
        pick = draws.uniform()
        alternatives = []
        for n, each in enumerate(self.transforms):
            chosen = (pick >= edges[n]) & (pick < edges[n + 1])
            alternatives.append([step.only_for(chosen) for step in steps_of(each, draws, n)])
        return _interleave(alternatives)


def _interleave(alternatives: list[list[Step]]) -> list[Step]:
    """One order that keeps each alternative's own, with as much geometry together as can be.

    No sample takes two alternatives, so the order between them changes nothing.
    """

    def turn(step: Step) -> int:
        return 0 if step.moves else 2 if step.mixes else 1

    merged = []
    while any(alternatives):
        now = min(turn(steps[0]) for steps in alternatives if steps)
        for steps in alternatives:
            while steps and turn(steps[0]) == now:
                merged.append(steps.pop(0))
    return merged
