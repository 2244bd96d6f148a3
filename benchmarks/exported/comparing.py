"""Whether a program's result is the expected one. Needs only NumPy."""

from __future__ import annotations

import math

import numpy as np

from benchmarks.exported.folder import Arrays

# Where a place lies between two pixels to within float32's rounding, either is the nearest. So this
# share of a mask's pixels, rounded up, may hold the value of a neighbour. Nothing else may differ.
TIES = 1e-4


def repeated(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.arange(count) % len(rows)]


def faults(result: Arrays, expected: Arrays, tolerance: float) -> list[str]:
    """What is wrong with `result`, in words."""
    if result.keys() != expected.keys():
        return [f"gives {sorted(result)}, not {sorted(expected)}"]
    found = {name: _fault(name, result[name], expected[name], tolerance) for name in expected}
    return [f"{name} {fault}" for name, fault in found.items() if fault]


def largest_error(result: Arrays, expected: Arrays) -> float:
    """Of the floats, in a result that has no faults."""
    floats = [name for name, value in expected.items() if value.dtype.kind == "f"]
    return max((float(_errors(result[name], expected[name]).max()) for name in floats), default=0)


def tied_pixels(result: Arrays, expected: Arrays) -> int:
    """In a result that has no faults."""
    return int((result["mask"] != expected["mask"]).sum()) if "mask" in expected else 0


def _errors(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.abs(got.astype(np.float64) - wanted)


def _fault(name: str, got: np.ndarray, wanted: np.ndarray, tolerance: float) -> str | None:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"is {got.shape} of {got.dtype}, not {wanted.shape} of {wanted.dtype}"
    if wanted.dtype.kind == "f":
        errors = _errors(got, wanted)
        wrong = ~(errors <= tolerance)  # so that NaN is wrong
        how = f"by up to {errors.max():.2g}, where {tolerance:g} is allowed"
        return f"is wrong in {wrong.sum()} of {wrong.size} values, {how}" if wrong.any() else None
    wrong = got != wanted
    if not wrong.any() or (name == "mask" and tolerance and _are_ties(got, wanted, wrong)):
        return None
    return f"is wrong in {wrong.sum()} of {wrong.size} values"


def _are_ties(got: np.ndarray, wanted: np.ndarray, wrong: np.ndarray) -> bool:
    return wrong.sum() <= math.ceil(TIES * wrong.size) and all(
        got[row, y, x] in wanted[row, max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2]
        for row, y, x in np.argwhere(wrong)
    )
