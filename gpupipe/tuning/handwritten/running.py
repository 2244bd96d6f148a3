"""Running parts of the user's dataset for a moment, without waiting for one that hangs."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.errors import DataError, gist
from gpupipe.tuning.handwritten.stages import KEEPING, Dataset, Stage
from gpupipe.tuning.running import Limits, OutOfTime

# A buffer costs the same for each element whatever its size, and a large one is slow to fill.
_BUFFER = 16


def quick(stage: Stage, inputs: list[Dataset]) -> Dataset | None:
    """An edit for a copy that starts at once, does a first epoch's work, and keeps nothing."""
    if stage.kind in KEEPING and (stage.writes_files or not stage["filename"]):
        return inputs[0]
    if stage.kind == "assert_cardinality":
        return inputs[0]
    if stage.kind == "shuffle":
        most = 2 if stage.is_batched else _BUFFER
        size = stage["buffer_size"]
        return stage.over(inputs, buffer_size=size if 0 < size < most else most)
    return None


def first_elements(stage: Stage, count: int, limits: Limits, seconds: float = 0.3) -> list[Any]:
    """At least one if there is any, and no more than come in `seconds` after that."""
    copy = stage.copy(quick)
    return limits.within(lambda: list(itertools.islice(until(iter(copy), seconds), count)))


def require_an_element(last: Stage, limits: Limits) -> None:
    """Raise a `DataError` that names the first stage that fails, hangs or gives nothing."""
    patience = limits.left()
    # Most of the time goes to the whole, and the rest to finding out which stage is at fault.
    if (fault := _fault(last, Limits(limits.deadline - 0.3 * patience))) is None:
        return
    culprit = last
    for stage in last.upstream[:-1]:
        if limits.left() > 0 and (own := _fault(stage, limits)) is not None:
            culprit, fault = stage, own
            break
    raise DataError(culprit.where, f"the {culprit.call} {fault}")


def _fault(stage: Stage, limits: Limits) -> str | None:
    try:
        if first_elements(stage, 1, limits):
            return None
    except OutOfTime:
        return "gave no element in time. If it is only slow to start, allow a longer budget."
    except tf.errors.OpError as error:
        return f"raised an error: {gist(error)}"
    hint = " There are fewer samples than one batch." * bool(stage["drop_remainder"])
    return f"gives no elements, so the dataset is empty.{hint}"


def bytes_of(element: Any) -> int:
    tensors = tf.nest.flatten(element, expand_composites=True)
    arrays = [np.asarray(each, object if each.dtype == tf.string else None) for each in tensors]
    return sum(sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in arrays)


def rows_in(element: Any, is_batched: bool) -> int:
    """How many samples an element holds."""
    shapes = (each.shape for each in tf.nest.flatten(element) if each is not None)
    return next((shape[0] for shape in shapes if len(shape)), 1) if is_batched else 1


def until(stream: Iterator[Any], seconds: float) -> Iterator[Any]:
    """The first element whenever it comes, and those of the `seconds` after it."""
    end = None
    for element in stream:
        yield element
        end = end or time.perf_counter() + seconds
        if time.perf_counter() > end:
            return
