"""Some batches of one side, with their entries under gpupipe's names."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base.schema import looks_channels_first
from gpupipe.errors import DataError, gist
from gpupipe.tools.comparing.sides import Side
from gpupipe.tuning.handwritten.pixel_mistakes import MASK_NAMES
from gpupipe.tuning.running import Limits, OutOfTime

Arrays = dict[str, np.ndarray]

PICTURES = ("image", "mask", "target")
PATIENCE = 30  # seconds for one batch
_MOST_BYTES = 1 << 30
_REPEATED = 2  # batches of the second pass, which show what changes between epochs


@dataclass
class Samples:
    batches: list[Arrays] = field(default_factory=list)
    first_pass: int = 0  # how many of them it gave
    is_whole: bool = False  # whether that was all of an epoch
    again: list[Arrays] = field(default_factory=list)  # the start of the second pass
    has_epochs: bool = False
    steps: int | None = None
    is_batched: bool = True
    is_channels_first: bool = False  # as they came. They are kept with their channels last.
    others: tuple[str, ...] = ()  # entries that aren't compared

    def __contains__(self, name: str) -> bool:
        return name in self.batches[0]

    def rows(self, name: str) -> list[np.ndarray]:
        return [row for batch in self.batches for row in batch[name]]

    @property
    def distinct(self) -> int:
        """Samples in the first pass. Later ones repeat them."""
        return sum(len(batch["image"]) for batch in self.batches[: self.first_pass])

    def repeats(self, name: str) -> bool | None:
        """Whether the second pass starts as the first did, if that is known."""
        pairs = [*zip(self.batches, self.again, strict=False)]
        return all(np.array_equal(a[name], b[name]) for a, b in pairs) if pairs else None


def gather(side: Side, name: str, count: int, like: Samples | None = None) -> Samples:
    """`count` batches, over as many passes as that takes. `like` says what its entries mean."""
    found, size = Samples(has_epochs=side.has_epochs, steps=side.steps), 0
    for number in itertools.count():
        taken = []
        for element in _patiently(side, name):
            taken.append(_entries(element, name, like, found))
            size += sum(array.nbytes for array in taken[-1].values())
            has_enough = len(found.batches) + len(taken) >= count or size > _MOST_BYTES
            if has_enough and (number != 1 or len(taken) >= _REPEATED):
                break
        else:
            found.is_whole |= number == 0
        if number == 0 and not taken:
            raise DataError(name, "it gives no batches.")
        found.first_pass = found.first_pass or len(taken)
        found.again = taken[:_REPEATED] if number == 1 else found.again
        found.batches += taken[: count - len(found.batches)] if found.is_whole or not number else []
        if side.runs_once or not taken or (number and (has_enough or not found.is_whole)):
            break
    return found


def _patiently(side: Side, name: str) -> Iterator[Any]:
    stream = itertools.chain.from_iterable(start() for start in [side.next_pass])
    while True:
        try:
            taken = Limits(time.perf_counter() + PATIENCE).within(
                lambda: list(itertools.islice(stream, 1))
            )
        except OutOfTime:
            raise DataError(name, f"it gave no batch in {PATIENCE} seconds.") from None
        except tf.errors.OpError as error:
            raise DataError(name, f"it raised an error: {gist(error)}") from error
        if not taken:
            return
        yield taken[0]


def _entries(element: Any, side: str, like: Samples | None, found: Samples) -> Arrays:
    """By their names where those are gpupipe's, and otherwise by their order and rank."""
    leaves = [(name, np.asarray(value)) for name, value in _leaves(element, "")]
    leaves = [(name, array) for name, array in leaves if array.dtype.kind not in "OSU"]
    if not leaves:
        raise DataError(side, "its batches hold no numbers. Decode the images first.")
    if any(array.ndim == 4 and looks_channels_first(array.shape[1:]) for _, array in leaves):
        leaves = [(name, np.moveaxis(a, 1, -1) if a.ndim == 4 else a) for name, a in leaves]
        found.is_channels_first = True
    if like is None:
        own = dict(leaves)
        found.others = tuple(name for name in ("boxes", "keypoints", "weight") if name in own)
        return {name: own[name] for name in (*PICTURES, "label") if name in own}
    ranks = {name: array.ndim for name, array in like.batches[0].items()}
    entries = {name: array for name, array in leaves if name in ranks}
    if "label" in entries and entries["label"].ndim > 2:  # a mask, by another name
        del entries["label"]
    leaves.sort(key=lambda leaf: leaf[1].ndim > 2 and bool(MASK_NAMES.search(leaf[0])))
    rest = [array for name, array in leaves if name not in entries]
    if "image" not in entries:
        entries["image"] = rest.pop(int(np.argmax([min(array.ndim, 3) for array in rest])))
    image = entries["image"]
    found.is_batched = image.ndim != 3 or image.shape[1:] == like.batches[0]["image"].shape[1:3]
    second = next((name for name in PICTURES[1:] if name in ranks), "mask")
    for array in rest:
        is_picture = array.ndim + (not found.is_batched) >= 3
        entries.setdefault(second if is_picture else "label", array)
    return entries if found.is_batched else {name: each[None] for name, each in entries.items()}


def _leaves(element: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(element, Mapping):
        for key, value in element.items():
            yield from _leaves(value, str(key))
    elif isinstance(element, tuple | list) and not all(map(np.isscalar, element)):
        for value in element:
            yield from _leaves(value, name)
    elif element is not None and not isinstance(element, tf.RaggedTensor | tf.SparseTensor):
        yield name, element
