"""Finding an image among a source's fields, which geometry would leave behind."""

from __future__ import annotations

from collections.abc import Collection

from gpupipe.device.annotations import ANNOTATIONS
from gpupipe.errors import warn
from gpupipe.plan.plan import Plan
from gpupipe.sources.bands import image_like


def warn_of_unmoved_images(plan: Plan, delivered: Collection[str]) -> None:
    moved, decode = {*plan.pictures, *ANNOTATIONS}, plan.recipe.decode
    names = [name for name in image_like(plan.source) if name in delivered and name not in moved]
    if not names:
        return
    stored = plan.source.payload["image"].shape[:2]
    is_reframed = decode is not None and (decode.crop is not None or stored != decode.size)
    if is_reframed or plan.augmentation.warps() or plan.augmentation.mixes():
        warn(
            f"{names[0]!r} looks like an image, but it isn't cropped, resized, moved or mixed with "
            "its image, so the two won't line up. Give it as target= at the images' size (or with "
            "decode(target_scale=n) at n times that), or as mask= if it holds classes."
        )
