"""A built pipeline with another output size, for progressive resizing."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gpupipe.base import lanes
from gpupipe.base.arguments import Size
from gpupipe.base.draws import Draws
from gpupipe.decoding.options import DecodeOptions
from gpupipe.device.augmentation import Augmentation
from gpupipe.host.built import Built, tried_augmenter
from gpupipe.host.datasets import HostDatasets
from gpupipe.transforms.base import Step, Transform
from gpupipe.transforms.crops import Resize


@dataclass(frozen=True)
class AveragingResize(Resize):
    """It stands in for decoding at a smaller size, and so like that it skips no pixel."""

    _averages = True


@dataclass(frozen=True, repr=False)
class WithResize(Transform):
    """A resize that shares a place in the chain. One of its own would change the later draws."""

    before: tuple[Transform, ...]
    size: Size
    after: tuple[Transform, ...]

    def _parts(self) -> tuple[Transform, ...]:
        return (*self.before, AveragingResize(self.size), *self.after)

    def _steps(self, draws: Draws) -> list[Step]:
        return [step for each in self._parts() for step in each._steps(draws)]  # noqa: SLF001

    def __repr__(self) -> str:
        return ", ".join(map(repr, self._parts()))


@lanes.plain_shapes()
def resized(built: Built, size: Size) -> Built:
    """It decodes at the new size where it can. Otherwise the device's warp ends in a resize."""
    plan, recipe, speed = built.plan, built.recipe, built.speed
    sets_size = any(
        step.moves and _has_size(step.transform) for step in recipe.augmentation.outline()
    )
    # With patches, a cache and its functions have whole images, which suit any size.
    is_whole = recipe.decode is not None and recipe.decode.patch is not None
    is_fixed = recipe.maps[recipe.cached_maps :] if is_whole else recipe.maps or recipe.cache
    if recipe.decode is None or is_fixed or sets_size:
        plan = plan.changed(augmentation=_ending_at(recipe.augmentation, size))
    else:
        # A cache that a tuned profile turned on holds the old size.
        plan = replace(plan, cache=plan.cache if recipe.cache else None)
        plan, speed = plan.changed(decode=_at(recipe.decode, size)), replace(speed, cache=None)
    host = HostDatasets(plan, built.host.skipped)
    return replace(built, host=host, speed=speed, augmenter=tried_augmenter(host, speed)).watched()


def _has_size(transform: Transform) -> bool:
    return getattr(transform, "size", None) is not None


def _at(decode: DecodeOptions, size: Size) -> DecodeOptions:
    return replace(
        decode,
        size=size,
        fit=replace(decode.crop, size=None) if decode.crop else decode.fit,
        shorter=decode.shorter and round(decode.shorter * max(size) / max(decode.size)),
    )


def _ending_at(augmentation: Augmentation, size: Size) -> Augmentation:
    """The resize joins the last geometry, and so costs no second resample."""
    chain = list(augmentation.transforms)
    moving = [place for place, each in enumerate(chain) if Augmentation((each,)).warps()]
    if not moving:
        chain[:1] = [WithResize((), size, tuple(chain[:1]))]
    elif isinstance(last := chain[moving[-1]], WithResize):
        chain[moving[-1]] = replace(last, size=size)
    else:
        chain[moving[-1]] = WithResize((last,), size, ())
    return replace(augmentation, transforms=tuple(chain))
