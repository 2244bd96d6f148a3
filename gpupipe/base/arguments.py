"""Checks of users' arguments, whose errors say what was expected and what came."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

from gpupipe.base.limits import SIDE

T = TypeVar("T")

Size = tuple[int, int]  # height, width
SizeLike = int | Sequence[int]
Range = float | tuple[float, float]


def whole_number(name: str, value: Any, least: float = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, but got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}.")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, but got {value:,}.")
    return int(value)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not (math.isfinite(value) and least <= float(value) <= most):
        limits = "finite" if -least == most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} must be {limits}, but got {value}.")
    return float(value)


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1


def numbers_of(name: str, value: Any) -> tuple[float, ...]:
    """One number, or one for each channel."""
    values = value if is_sequence(value) else [value]
    if len(values) == 0:
        raise ValueError(f"{name} must hold at least one number.")
    return tuple(number(name, item) for item in values)


def pair(
    name: str, value: Any, least: float = -math.inf, most: float = math.inf
) -> tuple[float, float]:
    if not is_sequence(value) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (low, high), but got {value!r}.")
    low, high = (number(name, end, least, most) for end in value)
    if low > high:
        raise ValueError(f"{name} must be (low, high) with low <= high, but got {value!r}.")
    return low, high


def span(
    name: str, value: Any, least: float = -math.inf, most: float = math.inf
) -> tuple[float, float]:
    """A range to draw from: `x` means `(-x, x)`."""
    if is_sequence(value):
        return pair(name, value, least, most)
    reach = number(name, value, 0, min(-least, most))
    return -reach, reach


def size_of(name: str, value: Any) -> Size:
    if not is_sequence(value):
        value = (value, value)
    if len(value) != 2:
        raise ValueError(f"{name} must be n or (height, width), but got {value!r}.")
    return whole_number(name, value[0], 1, SIDE), whole_number(name, value[1], 1, SIDE)


def one_of(name: str, value: T, choices: Sequence[Any]) -> T:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, but got {value!r}.")
    return value
