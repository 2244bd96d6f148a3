"""The samples of two sides, and what can be set against what."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from gpupipe.tools.comparing.looks import Looks, as_pixels
from gpupipe.tools.comparing.samples import Samples
from gpupipe.tools.comparing.statistics import SURE, Groups


@dataclass(frozen=True)
class Difference:
    kind: str
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


class Pair:
    def __init__(self, old: Samples, new: Samples) -> None:
        self.old, self.new = old, new
        self.sides = (old, new)

    def has(self, name: str) -> bool:
        return name in self.old and name in self.new

    def are_alike(self, name: str) -> bool:
        shapes = [np.atleast_3d(side.batches[0][name][0]).shape for side in self.sides]
        return all(side.batches[0][name].ndim >= 3 for side in self.sides) and (
            shapes[0][2:] == shapes[1][2:]
        )

    @functools.cached_property
    def labels_as_rows(self) -> list[np.ndarray]:
        return [
            np.array([np.ravel(row) for row in side.rows("label")], float) for side in self.sides
        ]

    @functools.cached_property
    def classes(self) -> list[np.ndarray] | None:
        """Each sample's, if the labels are classes."""
        if not self.has("label"):
            return None
        found = [r.argmax(1) if r.shape[1] > 1 else r[:, 0] for r in self.labels_as_rows]
        are_shares = (
            r.shape[1] == 1 or np.allclose(r.sum(1), 1, atol=1e-3) for r in self.labels_as_rows
        )
        return found if all(are_shares) and all((each % 1 == 0).all() for each in found) else None

    @functools.cached_property
    def counts(self) -> list[int]:
        """How many different samples each side can have shown."""
        epoch = min((side.distinct for side in self.sides if side.is_whole), default=10**9)
        return [min(side.distinct, epoch) for side in self.sides]

    @functools.cached_property
    def ungrouped(self) -> Groups:
        seen = [len(side.rows("image")) for side in self.sides]
        repeats = max(a / b for a, b in zip(seen, self.counts, strict=True))
        return Groups(np.zeros(seen[0]), np.zeros(seen[1]), repeats)

    @functools.cached_property
    def groups(self) -> Groups:
        if self.classes is None or len(np.unique(self.classes[1])) > self.counts[1] / 4:
            return self.ungrouped
        return Groups(self.classes[0], self.classes[1], self.ungrouped.repeats)

    @functools.cache  # noqa: B019
    def looks(self, name: str) -> tuple[Looks, Looks]:
        return Looks.of(self.old.rows(name)), Looks.of(self.new.rows(name))

    @functools.cached_property
    def paired(self) -> int:
        """How many samples can be compared one by one: 0 unless both are fixed and in one order."""
        if not self.new.repeats("image") or self.old.repeats("image") is False:
            return 0
        return self.in_one_order

    @functools.cached_property
    def in_one_order(self) -> int:
        if not self.are_alike("image"):
            return 0
        count = min(self.counts)
        old, new = (looks.signature[:count] for looks in self.looks("image"))
        shifted = np.random.default_rng(0).permutation(new)
        own, other = (np.median(np.abs(old - each).sum(1)) for each in (new, shifted))
        # Neighbours in sorted data are alike too, so a sample must be nearer to its own.
        beside = np.median(np.abs(old - np.roll(new, 1, 0)).sum(1))
        return count if own <= 0.6 * min(other, beside) or count == 1 else 0

    @functools.cached_property
    def are_renumbered(self) -> bool:
        """Some classes have changed one way and some the other, which no transform would do."""
        if self.groups is self.ungrouped or not self.are_alike("image"):
            return False
        old, new = self.looks("image")
        for was, now in zip(
            *(
                [looks.tint, *looks.signature.T, looks.coarse, *_hues(looks)]
                for looks in (old, new)
            ),
            strict=True,
        ):
            # Each side is centred, so that a change to all images doesn't count.
            totals, variances = self.groups.scores(was - np.median(was), now - np.median(now)).T
            leads = totals / np.sqrt(np.maximum(variances, 1e-12))
            if (
                len(leads) > 1
                and min(leads.max(), -leads.min()) > SURE - 0.75
                and np.ptp(leads) > 2 * SURE - 0.5
            ):
                return not self.is_reversed(old, new)
        return False

    def is_reversed(self, old: Looks, new: Looks) -> bool:
        if old.colours.shape[1] != 3:
            return False
        if count := self.paired:
            straight, turned = (
                np.abs(each.tint[:count] - new.tint[:count]).mean() for each in (old, old.reversed)
            )
            return turned < straight / 3 and straight > 0.02
        straight, turned = (
            np.abs(self.groups.scores(each.tint, new.tint)) for each in (old, old.reversed)
        )
        chi = [float((s[:, 0] ** 2 / np.maximum(s[:, 1], 1e-12)).sum()) for s in (straight, turned)]
        by_chance = len(straight) + SURE * (2 * len(straight)) ** 0.5 + 12
        overall = abs(self.ungrouped.lead(old.tint, new.tint)) > SURE
        return overall and chi[0] > by_chance and chi[1] < chi[0] / 3

    def differ(self, *sides: np.ndarray, by: float) -> bool:
        """Whether a number for each sample surely differs, and by more than `by`."""
        old, new = sides
        if count := self.paired:
            return abs(float(np.median(new[:count] - old[:count]))) > by
        return (self.ungrouped if self.are_renumbered else self.groups).differ(old, new, by)

    def pairs(self, name: str) -> list[tuple[np.ndarray, np.ndarray]]:
        rows = (map(as_pixels, side.rows(name)[: self.paired]) for side in self.sides)
        return [(old, new) for old, new in zip(*rows, strict=True) if old.shape == new.shape]


def _hues(looks: Looks) -> np.ndarray:
    return (looks.colours - looks.colours.mean(1, keepdims=True)).T / (looks.spreads.mean() + 1e-6)


def listed(values: np.ndarray) -> str:
    shown = ", ".join(f"{value:.3g}" for value in values[:6])
    return shown + f" and {len(values) - 6:,} more" * (len(values) > 6)
