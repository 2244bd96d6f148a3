"""Choose samples from a source's table, before any is read. Rows are sorted int64 indices."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from gpupipe.sources import stratify, table
from gpupipe.sources.class_lists import ClassLists
from gpupipe.sources.source import Labels, Source


def filter_rows(
    source: Source, labels: Labels | None, rows: np.ndarray, fn: Callable[[dict[str, Any]], Any]
) -> np.ndarray:
    """The rows for which `fn` is true of the sample's fields, index, path and label."""
    _label_values(labels, "filter")
    keep = np.zeros(len(rows), bool)
    for position, row in enumerate(table.each_row(source, labels, rows)):
        answer = fn(row)
        keep[position] = bool(answer)
    if not keep.any():
        example = f" The last was {row!r}, and gave {answer!r}." if len(rows) else ""
        raise ValueError(f"filter kept none of {len(rows):,} samples.{example}")
    return rows[keep]


def take_rows(
    source: Source,
    labels: Labels | None,
    rows: np.ndarray,
    count: int | None,
    per_class: int | None,
    seed: int,
) -> np.ndarray:
    """At most `count` rows, and `per_class` of each class. Asking for more only adds to them."""
    if per_class and (labels.mode == "float" if labels else source.objects is None):
        raise ValueError(f"take(per_class=) needs classes, and {source.location} has none.")
    rows = shuffled(rows, checked_seed(seed, "take"))
    classes = stratify.by_rarest_class(strata_of(source, labels, rows), len(rows))
    classes = [samples[:per_class] for samples in classes]
    # Each class is spread evenly over one queue, so every start of it has the same mix.
    turns = np.concatenate([(np.arange(len(samples)) + 0.5) / len(samples) for samples in classes])
    samples = np.concatenate(classes)
    return np.sort(rows[samples[np.lexsort((samples, turns))[:count]]])


def balance_groups(source: Source, labels: Labels | None, rows: np.ndarray) -> list[np.ndarray]:
    """The rows of each class that has any.

    A sample with several classes is in each one's group, and those with none form a last group.
    """
    values = _label_values(labels, "balance")
    if labels is None or values is None:
        raise ValueError(f"balance needs a class for each sample, and {source.location} has none.")
    if labels.mode == "float":
        raise ValueError(
            'balance needs classes, and these labels are "float". If they are class numbers, '
            'say .labels("int").'
        )
    strata = strata_of(source, labels, rows)
    groups = [rows[members] for members in strata.members()]
    classless = np.delete(rows, strata.samples)
    return [*groups, classless] if len(classless) else groups


def checked_seed(seed: Any, action: str) -> int:
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"{action} needs an integer seed; got {seed!r}.")
    return int(seed)


def shuffled(rows: np.ndarray, seed: int) -> np.ndarray:
    """The rows in a random order, so that "the first few" is a fair draw."""
    return rows[np.argsort(stratify.scramble(rows, seed), kind="stable")]


def _label_values(labels: Labels | None, action: str) -> np.ndarray | ClassLists | None:
    if labels is not None and labels.values is None:
        raise ValueError(f"{action} needs the labels up front, and a stream's arrive with it.")
    return None if labels is None else labels.values


def strata_of(source: Source, labels: Labels | None, rows: np.ndarray) -> stratify.Strata:
    values, everyone = _label_values(labels, "split"), np.arange(len(rows))
    if values is None and source.objects is not None:
        offsets = source.objects.offsets
        position = np.full(len(offsets) - 1, -1)
        position[rows] = everyone
        owners = np.repeat(position, np.diff(offsets))
        width = int(source.objects.labels.max(initial=0)) + 1
        pairs = (owners * width + source.objects.labels)[owners >= 0]
        return stratify.Strata(*np.divmod(np.unique(pairs), width))
    if labels is None or values is None:
        return stratify.Strata(everyone, np.zeros(len(rows), np.int64))
    if isinstance(values, ClassLists):
        return stratify.Strata(*values.pairs(rows))
    values = values[rows]
    if values.ndim == 2 and ((values == 0) | (values == 1)).all():
        return stratify.Strata(*np.nonzero(values))
    if labels.mode == "float":
        values = stratify.quantiles(values if values.ndim == 1 else values[:, 0])
    return stratify.Strata(everyone, values)
