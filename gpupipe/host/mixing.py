"""How well an order mixes the classes."""

from __future__ import annotations

import numpy as np

from gpupipe.errors import warn
from gpupipe.host.plan import Plan


def is_class_sorted(plan: Plan) -> bool:
    """Whether neighbours in the source share a class far more often than by chance."""
    labels = plan.labels
    if labels is None or labels.values is None or labels.mode not in ("int", "one_hot"):
        return False
    classes = labels.values[plan.rows]
    chance = ((np.bincount(classes) / len(classes)) ** 2).sum()
    if plan.groups or chance == 1:
        return False
    return bool(np.mean(classes[1:] == classes[:-1]) > (1 + chance) / 2)


def warn_if_buffer_is_too_small(plan: Plan, buffer: int) -> None:
    if plan.size is not None and buffer < plan.size / 2 and is_class_sorted(plan):
        warn(
            f"The data is sorted by class, and a buffer of {buffer:,} can't mix its "
            f"{plan.size:,} samples. Use shuffle() with no size."
        )
