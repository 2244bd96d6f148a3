"""How well an order mixes the classes."""

from __future__ import annotations

import heapq

import numpy as np

from gpupipe.errors import warn
from gpupipe.plan.plan import Plan
from gpupipe.sources.class_lists import ClassLists

WELL_MIXED = 0.9

_STRATA = 10  # the stand-ins for classes, where there are none
_MOST_SAMPLES, _FEWEST_SAMPLES = 100_000, 20_000  # simulated for one figure


def is_class_sorted(plan: Plan) -> bool:
    """Whether neighbours in the source share a class far more often than by chance."""
    labels = plan.labels
    if labels is None or labels.values is None or labels.mode not in ("int", "one_hot"):
        return False
    classes = np.asarray(labels.values)[plan.rows]
    chance = ((np.bincount(classes) / len(classes)) ** 2).sum()
    if plan.groups or chance == 1:
        return False
    return bool(np.mean(classes[1:] == classes[:-1]) > (1 + chance) / 2)


def warn_if_buffer_is_too_small(plan: Plan, buffer: int) -> None:
    if plan.size is None or buffer >= plan.epoch.share or not is_class_sorted(plan):
        return
    if (mixed := quality(arrivals(plan), buffer, plan.recipe.batch_size)) < WELL_MIXED:
        warn(
            f"The data is sorted by class, and a buffer of {buffer:,} mixes its {plan.size:,} "
            f"samples only {mixed:.0%} as well as a permutation. Use shuffle() with no size, "
            "or run `gpupipe autotune` to see what each size costs."
        )


def least_buffer(count: int) -> int:
    """Below this, even well-mixed data would bring much the same batches in every epoch."""
    return min(1024, count // 8)


def is_enough(plan: Plan, buffer: int) -> bool:
    classes = arrivals(plan)
    mixes_well = quality(classes, buffer, plan.recipe.batch_size) >= WELL_MIXED
    return mixes_well and buffer >= least_buffer(len(classes))


def as_classes(labels: np.ndarray | None, count: int) -> np.ndarray:
    """A class number for each sample. With no labels, it is the sample's tenth of the source."""
    if labels is None or (labels == labels[0]).all():
        return np.arange(count) * _STRATA // count
    columns = labels.reshape(count, -1)
    if labels.dtype.kind == "f" and not np.isin(labels, (0, 1)).all():
        edges = np.quantile(columns[:, 0], np.arange(1, _STRATA) / _STRATA)
        return np.searchsorted(edges, columns[:, 0])
    if columns.shape[1] > 1:
        samples, classes = np.nonzero(columns)
        labels = _rarest(samples, classes, count)
    return np.unique(labels, return_inverse=True)[1].ravel()


def _rarest(samples: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    """For each sample the rarest of the classes that it is paired with, or -1 if there is none."""
    commonest_first = np.argsort(-np.bincount(classes)[classes], kind="stable")
    rarest = np.full(count, -1)
    rarest[samples[commonest_first]] = classes[commonest_first]  # the last write stays
    return rarest


def arrivals(plan: Plan) -> np.ndarray:
    """This worker's classes, in the order in which they would reach a shuffle buffer."""
    assert plan.rows is not None
    values = None if plan.labels is None else plan.labels.values
    if isinstance(values, ClassLists):
        classes = as_classes(_rarest(*values.pairs(plan.rows), len(plan.rows)), len(plan.rows))
    else:
        classes = as_classes(None if values is None else values[plan.rows], len(plan.rows))
    index, workers = plan.recipe.shard
    reader = plan.source.reader(in_sequence=True)
    if not (sizes := reader.shard_sizes):
        return classes[index::workers]
    shards = np.split(classes, np.searchsorted(plan.rows, np.cumsum(sizes))[:-1])
    # The readers take turns, and each goes on to the next shard when its own has ended.
    lanes = [(0, lane) for lane in range(reader.cycle)]
    taken, turns, left = [], [], plan.epoch.share
    for number in np.random.default_rng(0).permutation(len(shards)):
        taken.append(shard := shards[number][:left])
        left -= len(shard)
        free, lane = lanes[0]
        heapq.heapreplace(lanes, (free + len(shard), lane))
        turns.append((free + np.arange(len(shard))) * reader.cycle + lane)
    return np.concatenate(taken)[np.argsort(np.concatenate(turns), kind="stable")]


def quality(classes: np.ndarray, buffer: int, batch_size: int) -> float:
    """The variety of classes in a stretch of the epoch: 0 for one class, 1 as in a permutation."""
    random = np.random.default_rng(0)
    if len(classes) > _MOST_SAMPLES:
        buffer = -(-buffer * _MOST_SAMPLES // len(classes))
        classes = classes[np.sort(random.choice(len(classes), _MOST_SAMPLES, replace=False))]
    count = len(classes)
    if buffer >= count:
        return 1.0
    # A stretch must be long enough to hold every class. Otherwise a buffer that mixes only 20 of
    # 1,000 classes would score as well as a permutation.
    stretch = max(2, min(max(batch_size, 32, 4 * len(np.unique(classes))), count // 16))
    epochs = range(min(-(-_FEWEST_SAMPLES // count), 100))
    got = sum(_variety(classes[through_buffer(count, buffer, random)], stretch) for _ in epochs)
    ideal = sum(_variety(random.permutation(classes), stretch) for _ in epochs)
    return min(got / ideal, 1.0) if ideal > 1e-9 else 1.0


def through_buffer(count: int, buffer: int, random: np.random.Generator) -> np.ndarray:
    """The order in which `Dataset.shuffle` might give out `count` samples."""
    # Each draw gives out a random slot's sample and refills the slot. At the end, all are emptied.
    slots = np.concatenate(
        [random.integers(buffer, size=count - buffer), random.permutation(buffer)]
    )
    draws = np.argsort(slots, kind="stable")
    is_first = np.diff(slots[draws], prepend=-1) != 0
    order = np.empty(count, np.int64)
    order[draws] = np.where(is_first, slots[draws], np.roll(draws, 1) + buffer)
    return order


def _variety(classes: np.ndarray, stretch: int) -> float:
    """How many classes beyond one a stretch holds in effect (from its entropy), on average."""
    stretches, kinds = len(classes) // stretch, int(classes.max()) + 1
    used = stretches * stretch
    cells, counts = np.unique(
        np.arange(used) // stretch * kinds + classes[:used], return_counts=True
    )
    shares = counts / stretch
    return float(np.expm1(np.bincount(cells // kinds, -shares * np.log(shares))).mean())
