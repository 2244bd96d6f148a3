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
from gpupipe.transforms.crops import RandomResizedCrop


def preview(plan: Plan, speed: Speed, samples: int, variations: int) -> Image:
    # The stages around a cache or an echo stay, so that what they do to the pixels shows.
    plan = replace(plan, cache=None).changed(
        cache="auto" if plan.recipe.whole_size else plan.recipe.cache
    )
    rows = None if plan.rows is None else plan.reader.spread(plan.rows, samples)
    few = plan.in_source_order(samples, rows=rows)
    plain = few.changed(cache=None, cache_side=None, cache_quality=None)
    plain = plain.changed(
        augmentation=Augmentation(fill=plan.augmentation.fill, rules=plan.augmentation.rules)
    )
    if (decode := plan.recipe.decode) and (decode.crop or decode.patch):
        # A cached map is owed the whole image, so its result is shown, through a crop of it all.
        whole = RandomResizedCrop(p=0) if plan.recipe.cached_maps else "pad"
        plain = plain.changed(decode=replace(decode, fit=whole))
    host = HostDatasets(few)
    if len(shape := host.schema["image"].shape) != 3:
        raise ValueError(f"preview needs images, but a sample is {shape}.")
    (originals,) = _first_batches(HostDatasets(plain), speed, 1)
    originals["image"] = originals["image"].reshape(*originals["image"].shape[:3], -1)
    source, objects = plan.source, plan.source.objects
    has_files = source.shares_files or source.file("image", 0) is not None
    return draw_preview(
        originals,
        _first_batches(host, speed, variations),
        augmentation=host.augmentation,
        classes=plan.labels.classes if plan.labels else None,
        box_classes=objects.classes if objects else None,
        files=source.portable_names(originals["index"]) if has_files else [],
    )


def _first_batches(host: HostDatasets, speed: Speed, epochs: int) -> list[dict[str, np.ndarray]]:
    augmenter = CheckedAugmenter(host.augmentation, "auto", speed.device)
    batches = (augmenter(first_batch(host, speed, epoch)) for epoch in range(epochs))
    return [{name: value.numpy() for name, value in batch.items()} for batch in batches]
