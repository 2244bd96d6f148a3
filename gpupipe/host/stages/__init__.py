"""What happens to a sample on the host, in order.

To add a stage, subclass `HostStage` or `SampleStage` in a file of this folder, and yield it below
where it belongs. `explain()` prints this list, and the tuner times parts of it.

Labels and boxes are looked up as late as can be: for whole batches, unless one of the user's `map`
functions needs them before. So `Annotate` has three possible places, and takes one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpupipe.decoding.patches import Tiles
from gpupipe.host.stages import bad_samples, batch, compress, crop, keep, order, read, user_map
from gpupipe.host.stages.annotate import Annotate
from gpupipe.host.stages.bad_samples import SkippedSamples
from gpupipe.host.stages.base import HostStage
from gpupipe.host.stages.blocks import Blocks, InBlocks, VisitBlocks
from gpupipe.host.stages.decode import Decode
from gpupipe.host.stages.echo import Echo
from gpupipe.host.stages.patches import CutPatches, DecodePacked, DecodePatches, EachTile
from gpupipe.host.stages.service import OnService
from gpupipe.plan.plan import Plan


def host_stages(plan: Plan, skipped: SkippedSamples) -> Iterator[HostStage]:
    """From the source to batches that are ready for the device."""
    recipe, per_sample = plan.recipe, list(_in_every_epoch(plan))
    yield from decoded_batches(plan, skipped, per_sample)
    if recipe.shard[1] > 1:
        yield batch.EqualSteps(plan)
    if recipe.echo > 1:
        yield Echo(plan)
    if plan.defers_crop:
        yield crop.DrawWindows(plan)
    if recipe.maps == plan.late_maps:  # no function has needed the labels yet
        yield Annotate(plan)
    if plan.late_maps:  # those that had to wait for the echo or the crop
        cut = [crop.CutWindows(plan)] if plan.defers_crop else []
        yield batch.EachInBatch(plan, [*cut, *(user_map.Map(plan, fn) for fn in plan.late_maps)])
    if plan.store is not None:
        yield read.DeviceRows(plan)
    if recipe.remainder == "pad":
        yield batch.Pad(plan)


def in_blocks(blocks: Blocks, plan: Plan, skipped: SkippedSamples) -> Iterator[HostStage]:
    """The same batches as `host_stages` gives, with the full ones many to an element."""
    size = plan.recipe.batch_size
    large = plan.changed(batch_size=blocks.size * size)
    _, *rest = (s for s in host_stages(large, skipped) if not isinstance(s, batch.EqualSteps))
    whole = [VisitBlocks(large, blocks.batches * size), *rest]
    yield InBlocks(plan, blocks, whole, list(host_stages(plan, skipped)))


def decoded_batches(
    plan: Plan, skipped: SkippedSamples, every_epoch: Sequence[HostStage] = ()
) -> Iterator[HostStage]:
    """The first part of the list. With nothing for `every_epoch`, it is what fills a cache."""
    recipe, is_buffered = plan.recipe, plan.recipe.shuffle_kind == "buffer"
    work: list[HostStage] = []  # what a cache saves, and what a tf.data service can take over
    if plan.reader.seeks:
        yield order.Visit(plan)
        work.append(read.stage_for(plan))
    else:
        yield read.stage_for(plan)
    if is_buffered:
        yield from (*work, order.ShuffleBuffer(plan))
        work = []
    if not plan.reads_by_index:
        yield order.SkipDelivered(plan)

    if plan.cache is None:
        work += once_for_each_sample(plan)
    if plan.kept is not None and work:
        work = [keep.stage_for(plan, work)]
    work += every_epoch
    yield from [OnService(plan, work)] if recipe.service else work

    if plan.skips:
        yield bad_samples.SkipBad(plan, skipped)
    yield batch.MakeBatches(plan)
    if plan.source.shares_files and not plan.reader.seeks:
        yield bad_samples.RequireUnchanged(plan)
    if not plan.skips:
        yield bad_samples.RefuseBad(plan)
    if recipe.remainder == "drop":
        yield batch.DropShort(plan)


def once_for_each_sample(plan: Plan) -> Iterator[HostStage]:
    """What a cache keeps the result of."""
    recipe = plan.recipe
    if plan.decode and plan.defers_patches:
        yield DecodePacked(plan) if recipe.cache else DecodePatches(plan)
    elif plan.decode:
        yield Decode(plan)
    if recipe.cached_maps:
        yield Annotate(plan)
        yield from (user_map.CachedMap(plan, fn) for fn in recipe.maps[: recipe.cached_maps])
    if recipe.cache_quality:
        yield compress.Compress(plan)


def _in_every_epoch(plan: Plan) -> Iterator[HostStage]:
    """What is done to each sample after any cache, and before it joins a batch."""
    recipe = plan.recipe
    if recipe.cache_quality:
        yield compress.Expand(plan)
    if plan.defers_patches and recipe.cache:
        yield CutPatches(plan)
    if recipe.decode and isinstance(recipe.decode.fit, Tiles):
        yield EachTile(plan)
    maps = () if plan.late_maps else recipe.maps[recipe.cached_maps :]
    if maps and not recipe.cached_maps:
        yield Annotate(plan)
    yield from (user_map.Map(plan, fn) for fn in maps)
