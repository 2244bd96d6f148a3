"""The samples of a preview: a few originals, and the same ones as several epochs show them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from PIL.Image import Image

from gpupipe.device.augmentation import Augmentation
from gpupipe.device.augmenter import CheckedAugmenter
from gpupipe.host.conveyor import first_batch
from gpupipe.host.datasets import HostDatasets
from gpupipe.plan.plan import Plan
from gpupipe.plan.settings import Speed
from gpupipe.show.drawing import draw_preview


def preview(plan: Plan, speed: Speed, samples: int, variations: int) -> Image:
    plan = replace(plan, cache=None).changed(cache=None, cache_quality=None, echo=1)
    rows = None if plan.rows is None else plan.reader.spread(plan.rows, samples)
    few = plan.in_source_order(samples, rows=rows)
    plain = few.changed(
        augmentation=Augmentation(fill=plan.augmentation.fill, rules=plan.augmentation.rules)
    )
    if (decode := plan.recipe.decode) and (decode.crop or decode.patch):
        plain = plain.changed(decode=replace(decode, fit="pad"))
    (originals,) = _first_batches(plain, speed, 1)
    if originals["image"].ndim == 3 and plan.augmentation.transforms:
        originals["image"] = originals["image"][..., None]
    if originals["image"].ndim != 4:
        raise ValueError(f"preview needs images, but a sample is {originals['image'].shape[1:]}.")
    source, objects = plan.source, plan.source.objects
    has_files = source.shares_files or source.file("image", 0) is not None
    return draw_preview(
        originals,
        _first_batches(few, speed, variations),
        augmentation=plan.augmentation,
        classes=plan.labels.classes if plan.labels else None,
        box_classes=objects.classes if objects else None,
        files=[source.portable_name(i) for i in originals["index"].tolist() if has_files],
    )


def _first_batches(plan: Plan, speed: Speed, epochs: int) -> list[dict[str, np.ndarray]]:
    host, augmenter = HostDatasets(plan), CheckedAugmenter(plan.augmentation, "auto", speed.device)
    batches = (augmenter(first_batch(host, speed, epoch)) for epoch in range(epochs))
    return [{name: value.numpy() for name, value in batch.items()} for batch in batches]
