"""Refusing the orders of transforms that would give wrong pixels or labels."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from gpupipe.transforms.base import Step, Transform
from gpupipe.transforms.keep_target import KeepTarget
from gpupipe.transforms.mixing import CutMix
from gpupipe.transforms.output import Cast, ChannelsFirst, Rescale
from gpupipe.transforms.scans import Standardize

_LAST = Cast | ChannelsFirst  # in either order
_FOR_ALL = Rescale | Standardize | KeepTarget | _LAST  # since a batch has one range and one layout


def check_order(steps: Sequence[Step]) -> None:
    rescale, pasted = None, False
    for place, step in enumerate(steps):
        each = step.transform
        if step.chosen is not None and isinstance(each, _FOR_ALL):
            raise not_for_some(each)
        if pasted and step.moves:
            raise ValueError(
                "Geometry after CutMix would change how much of the patch is in view, and the "
                "labels would be wrong. Move CutMix after all geometry."
            )
        if pasted and isinstance(each, CutMix):
            raise ValueError(
                "A chain takes only one CutMix: a second patch could hide the first, and the "
                "labels would be wrong."
            )
        pasted |= isinstance(each, CutMix)
        if isinstance(each, _LAST):
            kinds = [type(later.transform) for later in steps[place:]]
            if len(set(kinds) & {Cast, ChannelsFirst}) < len(kinds):
                raise ValueError(f"{each} must be the last transform. Move it to the end.")
        if isinstance(each, Cast) and rescale is None and tf.as_dtype(each.dtype).is_integer:
            raise ValueError(
                f"{each} would round pixels from 0 to 1 to just black and white. "
                f"Put gp.ToRange(0, {tf.as_dtype(each.dtype).max}) before it."
            )
        if rescale is not None and getattr(each, "_needs_unit_range", False):
            name, earlier = (one._name for one in (each, rescale))  # noqa: SLF001
            raise ValueError(
                f"{name} works on pixels from 0 to 1, but comes after {earlier}. "
                f"Move {earlier} after it."
            )
        if isinstance(each, Rescale | Standardize):
            rescale = each


def not_for_some(transform: Transform) -> ValueError:
    return ValueError(
        f"{transform} can't apply to only some samples of a batch. "
        "Move it out of its OneOf or Group, and leave any p at 1."
    )
