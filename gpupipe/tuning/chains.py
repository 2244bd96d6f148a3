"""Lists of transforms, timed on one real batch that is already on the device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpupipe.device import placement
from gpupipe.device.augmenter import CheckedAugmenter
from gpupipe.transforms.base import Transform
from gpupipe.tuning.measure import steady_rate
from gpupipe.tuning.rig import Rig


def chain_timer(rig: Rig, transforms: Sequence[Transform]) -> Callable[[float], float]:
    """Compiles `transforms` in place of the pipeline's. Gives a function from seconds to a rate."""
    host, speed = rig.built.host, rig.built.speed
    augmentation = replace(host.augmentation, transforms=tuple(transforms))
    augmenter = CheckedAugmenter(augmentation, speed.engine, speed.device, store=host.store)
    batch = placement.copy_to(rig.built.device, rig.host_batch)
    rig.limits.within(lambda: augmenter(batch))

    def rate(seconds: float) -> float:
        batches = rig.limits.watched(map(augmenter, itertools.repeat(batch)))
        return steady_rate(batches, seconds) / augmentation.views

    return rate
