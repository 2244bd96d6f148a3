"""Dealing samples by a hash of their names, so that each keeps its side as the data grows.

What is dealt is a *unit*: one file's rows, or a whole group. A unit is ranked by its hash among
those of its rarest class. Nothing depends on its place in the list, or on a class's number.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gpupipe.sources.stratify import Strata


class Units(NamedTuple):
    """Sorted by class, and then by hash."""

    numbers: np.ndarray
    classes: np.ndarray  # the rarest of each. They are numbered from the rarest, and none is last.
    sizes: np.ndarray  # in samples
    turns: np.ndarray  # settles which class rounds up first: the least hash in each


def deal(strata: Strata, owners: np.ndarray, hashes: np.ndarray, shares: list[float]) -> np.ndarray:
    """Each sample's part. Part `n` takes `shares[n]` of what is left, and a last one the rest.

    `owners` has each sample's unit, numbered from 0, and `hashes` each unit's hash.
    """
    _, classes, counts = np.unique(strata.classes, return_inverse=True, return_counts=True)
    # By powers of two, or each added sample could change which of two classes is the rarer.
    classes = np.argsort(np.argsort(np.frexp(counts)[1], kind="stable"))[classes]
    holders, own = owners[strata.samples], np.full(len(hashes), len(counts))
    np.minimum.at(own, holders, classes)
    order = np.lexsort((hashes, own))
    turns = hashes[order][np.searchsorted(own[order], own[order])]
    left = Units(order, own[order], np.bincount(owners)[order], turns)
    members = Strata(holders, classes).members() if (own[holders] != classes).any() else None

    parts = np.full(len(hashes), len(shares))
    for part, share in enumerate(shares):
        spare = len(shares) - part
        taken = None if members is None else _from_each_in_turn(left, share, members, len(hashes))
        if taken is None or not 0 < taken.sum() <= len(taken) - spare:
            taken = _from_each(left, share, spare)
        parts[left.numbers[taken]] = part
        left = Units(*(column[~taken] for column in left))
    return parts[owners]


def _from_each(units: Units, share: float, spare: int) -> np.ndarray:
    """Mark the start of each class, at least one unit in all, and leave `spare` unmarked."""
    before = np.cumsum(units.sizes) - units.sizes
    before -= before[np.searchsorted(units.classes, units.classes)]
    owed = np.bincount(units.classes, units.sizes)[units.classes] * share
    # Up to 0, the unit lies wholly within its class's share, and from 1 wholly beyond it.
    beyond = np.round((before + units.sizes - owed) / units.sizes, 9)
    order = np.lexsort((units.turns, beyond))
    count = _nearest(units.sizes[order], math.floor(units.sizes.sum() * share + 0.5))
    taken = np.zeros(len(order), bool)
    taken[order[: min(max(count, 1), len(order) - spare)]] = True
    return taken


def _from_each_in_turn(
    units: Units, share: float, members: list[np.ndarray], count: int
) -> np.ndarray:
    """Where units have several classes: each makes up for what the rarer ones took of it.

    `members` has, for each class, the unit of each of its samples. There are `count` units in all.
    """
    places, taken = np.full(count, -1), np.zeros(len(units.numbers), bool)
    places[units.numbers] = np.arange(len(taken))
    edges = np.searchsorted(units.classes, np.arange(len(members) + 1))
    for holders, start, stop in zip(members, edges, edges[1:], strict=False):
        held = places[holders][places[holders] >= 0]
        amounts = np.bincount(held[held >= start] - start, minlength=stop - start)
        owed = len(held) * share - taken[held].sum()
        # A few units that made up for many would all change sides at the least addition.
        owed = owed if amounts.sum() >= len(held) / 10 else amounts.sum() * share
        taken[start : start + _nearest(amounts, owed)] = True
    owed = units.sizes.sum() * share - units.sizes[taken].sum()
    taken[edges[-1] : edges[-1] + _nearest(units.sizes[edges[-1] :], owed)] = True
    return taken


def _nearest(amounts: np.ndarray, wanted: float) -> int:
    """How many of the first `amounts` come closest to a sum."""
    return int(np.abs(np.append(0, np.cumsum(amounts)) - wanted).argmin())
