"""All that `Pipeline.build` makes. It never changes; the position is a `Cursor`'s."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.cuda.guard import check_cuda
from gpupipe.base.cuda.sharing import leave_room_for_jax
from gpupipe.device import placement
from gpupipe.device.augmenter import ROW, CheckedAugmenter
from gpupipe.device.contract import require_all_to_follow, require_target
from gpupipe.errors import warn
from gpupipe.host import memory
from gpupipe.host.cache.filled import with_filled_cache
from gpupipe.host.cache.promotion import Promotion, Watch
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.float_range import check_float_range
from gpupipe.host.route import Route
from gpupipe.host.stages.bad_samples import SkippedSamples, report_known_faults
from gpupipe.plan import profile, settings, shuffle_quality
from gpupipe.plan.cache import Cache
from gpupipe.plan.checks import checked, with_fitting_batch, with_its_own_shuffle
from gpupipe.plan.lost_levels import require_levels
from gpupipe.plan.plan import Plan
from gpupipe.plan.profile import Profile
from gpupipe.plan.recipe import Recipe
from gpupipe.plan.settings import Speed
from gpupipe.sources.numbering import warn_if_numbered_differently


@dataclass(frozen=True, eq=False)
class Built:
    host: HostDatasets
    speed: Speed
    origins: Mapping[str, str]  # where each speed setting came from
    profile: Profile | None
    augmenter: CheckedAugmenter
    promotion: Promotion | None = None  # where `cache("auto")` may move to the device
    watch: Watch | None = None  # what tells when it may

    @functools.cached_property
    def route(self) -> Route:
        """The consumer behind a loader's own loop."""
        return Route(self.augmenter, self.device)

    @functools.cached_property
    def augmented_spec(self) -> dict[str, tf.TensorSpec]:
        """The entries of a full batch, once it is augmented."""
        return self.augmenter.result_spec(self.host.batch_spec)

    @property
    def plan(self) -> Plan:
        return self.host.plan

    @property
    def recipe(self) -> Recipe:
        return self.plan.recipe

    @property
    def device(self) -> str:
        return placement.find_device(self.speed.device)

    def watched(self) -> Built:
        """With a `watch`, if it needs one. Call it right after the augmenter's trial run."""
        if self.promotion is None:
            return self
        return replace(self, watch=Watch(self.device, self.augmented_spec, self.speed))

    def sharded(self, index: int, count: int) -> Built:
        """As if built with `shard(index, count)`, but with this one's cache and engine."""
        plan = checked(self.plan.changed(shard=(index, count)))
        return replace(self, host=HostDatasets(plan, self.host.skipped))

    @lanes.plain_shapes()
    def with_plan(self, plan: Plan) -> Built:
        """For other batches of the same samples, with this one's cache and list of skipped ones."""
        host = HostDatasets(plan, self.host.skipped)
        augmenter = tried_augmenter(host, self.speed)
        return replace(self, host=host, augmenter=augmenter, promotion=None, watch=None)

    def with_buffer(self, size: int | None) -> Built:
        """With the shuffle buffer that a saved state was reached with."""
        if size == self.speed.shuffle_buffer:
            return self
        if self.origins["shuffle_buffer"] == "given":
            raise ValueError(
                f"The state was saved with shuffle({size}), but this loader has "
                f"shuffle({self.speed.shuffle_buffer}). Build the loader as it was."
            )
        origins = {**self.origins, "shuffle_buffer": "restored state"}
        return replace(self, speed=replace(self.speed, shuffle_buffer=size), origins=origins)


@lanes.plain_shapes()
def build(recipe: Recipe, seed: int, use_profile: bool = True) -> Built:
    lanes.refuse_forked_child()
    leave_room_for_jax()
    check_cuda()
    recipe = with_its_own_shuffle(recipe)
    plan = with_fitting_batch(checked(Plan(recipe, seed)))
    warn_if_numbered_differently(plan.source, plan.labels)
    if plan.reader.warning:
        warn(plan.reader.warning)
    given = dict(recipe.options)
    if isinstance(recipe.shuffle, int):
        given["shuffle_buffer"] = recipe.shuffle
        shuffle_quality.warn_if_buffer_is_too_small(plan, recipe.shuffle)
    tuned = profile.find(recipe) if use_profile else None
    speed, origins = settings.resolve(plan, given, tuned.settings if tuned else {})
    device, skipped = placement.find_device(speed.device), SkippedSamples(plan.source)
    report_known_faults(plan.source, plan.rows, skipped if plan.skips else None)
    require_levels(plan)

    if recipe.caches_at_build:
        host = lanes.eagerly(lambda: with_filled_cache(plan, skipped, speed))
    else:
        fills = recipe.cache == "auto" or speed.cache
        cache = Cache(plan.size, by_profile=recipe.cache is None) if fills else None
        if cache and cache.by_profile:  # which nobody asked for, so it must hide no change
            cache.watch(plan.source.content_stamp)
        host = HostDatasets(replace(plan, cache=cache) if cache else plan, skipped)
    memory.require_room_for_a_batch(host)
    if speed.ram_budget or host.plan.filling or tuned:
        host, speed, origins = _within_memory(host, speed, origins)
    host.trace(speed)
    if recipe.maps or recipe.decode is None:
        check_float_range(host.plan if recipe.maps else plan, host.schema["image"].dtype)
    augmenter = tried_augmenter(host, speed)
    skipped.warn_of_new()
    promotion = Promotion(device) if Promotion.is_possible(host, device) else None
    return Built(host, speed, origins, tuned, augmenter, promotion).watched()


def _within_memory(
    host: HostDatasets, speed: Speed, origins: dict[str, str]
) -> tuple[HostDatasets, Speed, dict[str, str]]:
    """Share the memory between the buffers and a cache that fills as it runs."""
    footprint, kept = memory.Footprint.estimated(host), host.plan.filling
    lean, reasons = memory.within_budget(footprint, speed, origins)
    if kept is not None:
        kept.room = memory.room_to_keep(kept, footprint.beside_cache(lean), speed.ram_budget)
        if kept.by_profile and kept.capacity < (kept.size or 0):
            kept.room, uncached = 0, HostDatasets(replace(host.plan, cache=None), host.skipped)
            return _within_memory(uncached, replace(speed, cache=None), origins)
    return host, lean, reasons


def tried_augmenter(host: HostDatasets, speed: Speed) -> CheckedAugmenter:
    """An augmenter that has passed its trial run, on a batch like the real ones."""
    augmentation, size = host.augmentation, host.plan.recipe.batch_size
    require_all_to_follow(host.schema, augmentation)
    require_target(host.schema, augmentation)
    augmenter = CheckedAugmenter(augmentation, speed.engine, speed.device, size, host.store)
    read = (ROW, *augmentation.inputs(host.schema))
    inputs = {name: spec for name, spec in host.batch_spec.items() if name in read}
    lanes.eagerly(lambda: augmenter({k: tf.zeros(s.shape, s.dtype) for k, s in inputs.items()}))
    return augmenter
