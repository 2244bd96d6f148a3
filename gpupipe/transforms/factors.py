"""Ranges of factors, which users give as such or as their distance from 1."""

from __future__ import annotations

from typing import Any, ClassVar

from gpupipe.base.arguments import Range, is_sequence, pair, span
from gpupipe.transforms.base import Transform


class ByFactor(Transform):
    """A transform with the fields `amount` and `factor`, of which the user gives one."""

    amount: Range | None
    factor: tuple[float, float] | None
    _least_factor: ClassVar[float] = 0.0
    _ways: ClassVar[tuple[str, ...]] = ("amount", "factor")

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(getattr(self, way) is not None for way in self._ways) != 1:
            raise TypeError(
                f"{self._name} takes one of {', '.join(self._ways)}, as in {self._name}(0.2) or "
                f"{self._name}(factor=(0.8, 1.2))."
            )
        if self.factor is not None:
            self._tidy("factor", _factor_range, self._least_factor)
        if self.amount is not None:
            self._tidy("amount", span, self._least_factor - 1)
            if looks_like_factors(self.amount):
                low, high = span("amount", self.amount)
                raise ValueError(
                    f"{self._name}(({low:g}, {high:g})) would add each draw to 1. For factors from "
                    f"{low:g} to {high:g}, write {self._name}(factor=({low:g}, {high:g})). For 1 "
                    f"more than that, write {self._name}(factor=({1 + low:g}, {1 + high:g}))."
                )

    @property
    def _amounts(self) -> tuple[float, float]:
        if self.factor is None:
            return span("amount", self.amount)
        return as_amounts(self.factor)


def as_amounts(factors: tuple[float, float]) -> tuple[float, float]:
    """Rounded, so that `factor=(0.8, 1.2)` draws exactly what an amount of 0.2 does."""
    return round(factors[0] - 1, 12), round(factors[1] - 1, 12)


def looks_like_factors(amount: Any) -> bool:
    """Whether it is a pair around 1, which is how other libraries write a range of factors."""
    low, high = span("amount", amount)
    return low < high and (0 < low <= 1 <= high or (low, high) == (0, 2))


def _factor_range(name: str, value: Any, least: float) -> tuple[float, float]:
    if isinstance(value, int | float) and not is_sequence(value):
        raise TypeError(
            f"{name} must be a pair: ({value:g}, {value:g}) for just that factor. For up to "
            f"{value:g} either side of 1, as in Keras, give it as the amount."
        )
    return pair(name, value, least)
