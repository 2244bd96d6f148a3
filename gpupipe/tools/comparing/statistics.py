"""Whether two sets of numbers differ by more than chance."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

SURE = 4.0  # standard errors, which chance passes once in 16,000 tests


@dataclass(frozen=True)
class Groups:
    """Each sample's class on either side. Classes look different, so each is judged by itself."""

    old: np.ndarray
    new: np.ndarray
    repeats: float = 1  # how often a sample is seen, which adds no evidence

    @property
    def shared(self) -> np.ndarray:
        return np.intersect1d(self.old, self.new)

    def scores(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """For each class, how far the new values rank above the old, and the variance of that."""
        found = np.zeros((len(self.shared), 2))
        for row, group in zip(found, self.shared, strict=True):
            ours, theirs = new[self.new == group], old[self.old == group]
            total = len(ours) + len(theirs)
            _, place, ties = np.unique([*ours, *theirs], return_inverse=True, return_counts=True)
            ranks = (np.cumsum(ties) - ties / 2)[place] / total - 0.5
            row[:] = ranks[: len(ours)].sum(), len(ours) * len(theirs) * ranks.var() / (total - 1)
        return found * [1, self.repeats]

    def lead(self, old: np.ndarray, new: np.ndarray) -> float:
        """In standard errors, by van Elteren's rank test."""
        total, variance = self.scores(old, new).sum(0)
        return total / math.sqrt(variance) if variance > 0 else 0

    def shift(self, old: np.ndarray, new: np.ndarray) -> float:
        """New less old, on average within a class."""
        pairs = [(old[self.old == group], new[self.new == group]) for group in self.shared]
        weights = [len(a) * len(b) / (len(a) + len(b)) for a, b in pairs]
        return np.average([b.mean() - a.mean() for a, b in pairs], weights=weights) if pairs else 0

    def differ(self, old: np.ndarray, new: np.ndarray, least: float) -> bool:
        return abs(self.lead(old, new)) > SURE and abs(self.shift(old, new)) > least


def share_lead(old: float, of_old: float, new: float, of_new: float) -> float:
    """How many standard errors lie between two shares, from the counts that they are of."""
    distance = 2 * abs(math.asin(math.sqrt(old)) - math.asin(math.sqrt(new)))
    return distance / math.sqrt(1 / of_old + 1 / of_new)
