"""What happens to a sample on the host, in order.

This is the one place that turns a plan into stages. Each gets its own settings from here, and
learns what a sample holds from the schema that the stage before it leaves.

Labels and boxes are looked up as late as can be: for whole batches, unless one of the user's `map`
functions needs them before. So `Annotate` has three possible places.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpupipe.base import lanes
from gpupipe.base.schema import Schema
from gpupipe.decoding.codecs import Codecs
from gpupipe.decoding.decoder import scale_of_target
from gpupipe.decoding.graph import plain_jpeg
from gpupipe.decoding.options import WHOLE, DecodeOptions
from gpupipe.decoding.patches import Patch, Tiles
from gpupipe.host.stages import bad_samples, batch, crop, keep, patches, read, storage
from gpupipe.host.stages.annotate import Annotate, Columns
from gpupipe.host.stages.bad_samples import SkippedSamples
from gpupipe.host.stages.base import HostStage, SampleStage, Together, chunk_for, output_of
from gpupipe.host.stages.blocks import Blocks, InBlocks, VisitBlocks
from gpupipe.host.stages.decode import CheckSizes, Decode
from gpupipe.host.stages.echo import Echo
from gpupipe.host.stages.order import Order, ShuffleBuffer, SkipDelivered, Visit, WindowDraws
from gpupipe.host.stages.patch_places import PatchPlaces
from gpupipe.host.stages.service import OnService
from gpupipe.host.stages.user_map import CachedMap, Map
from gpupipe.plan import contents, probe
from gpupipe.plan.plan import Plan
from gpupipe.plan.recipe import Recipe
from gpupipe.sources.detection.masks import VOID
from gpupipe.sources.reading import DatasetStream


def host_stages(plan: Plan, skipped: SkippedSamples) -> list[HostStage]:
    """From the source to batches that are ready for the device."""
    recipe, augmentation = plan.recipe, plan.augmentation
    maps = [Map(fn, recipe.service is None) for fn in recipe.maps[recipe.cached_maps :]]
    maps_wait = recipe.echo > 1 or recipe.whole_size is not None  # for each use's own window
    annotate = [] if recipe.cached_maps and not recipe.draws_window else [_annotate(plan)]
    annotate = [Annotate(None, augmentation.rules)] if annotate and recipe.cached_maps else annotate

    each = list(_from_whole_images(plan))
    if maps and not maps_wait:
        each, annotate, maps = [*each, *annotate, *maps], [], []
    stages = decoded_batches(plan, skipped, each, recipe.batch_size)
    if recipe.shard[1] > 1 and (size := _size(plan)) is not None:
        stages.append(batch.EqualSteps(replace(plan.epoch, size=size)))
    if recipe.echo > 1:
        stages.append(Echo(recipe.echo))
    late: list[SampleStage] = [*maps]
    if recipe.decode and recipe.whole_size:
        # The device's resample is plain bilinear, and a map must see the window.
        if maps or recipe.decode.antialias or recipe.decode.interpolation != "bilinear":
            late.insert(0, crop.CutWindows(recipe.decode, augmentation.fill, augmentation.rules))
        stages.append(crop.DrawWindows(recipe.decode, augmentation.views, is_cut_here=bool(late)))
    stages += annotate + ([batch.EachInBatch(late)] if late else [])
    if batch.AddChannels.is_needed(output_of(stages), bool(augmentation.transforms)):
        stages.append(batch.AddChannels())
    if plan.filled and plan.filled.store:
        stages.append(read.DeviceRows(plan.filled.slots, plan.filled.count))
    if recipe.remainder == "pad":
        stages.append(batch.Pad(recipe.batch_size))
    return stages


def in_blocks(blocks: Blocks, plan: Plan, skipped: SkippedSamples) -> list[HostStage]:
    """The same batches as `host_stages` gives, with the full ones many to an element."""
    size = plan.recipe.batch_size
    large = plan.changed(batch_size=blocks.size * size)
    _, *rest = (s for s in host_stages(large, skipped) if not isinstance(s, batch.EqualSteps))
    whole = [VisitBlocks(_order(plan), blocks.size * size, blocks.batches * size), *rest]
    return [InBlocks(plan.epoch, blocks, whole, host_stages(plan, skipped))]


def decoded_batches(
    plan: Plan, skipped: SkippedSamples, each: list[HostStage] | None = None, size: int = 0
) -> list[HostStage]:
    """The first part of the list, with `each` done to every sample after any cache.

    With nothing more it is what fills a cache, in batches of a harmless size.
    """
    recipe, reader, order, each = plan.recipe, plan.reader, _order(plan), each or []
    payload = plan.filled.schema if plan.filled else probe.payload_schema(plan, _is_whole(recipe))
    once = [] if plan.filled else once_for_each_sample(plan, payload)
    if reader.unpacking:
        unpack = read.Unpack(reader.unpacking, payload)
        payload, once = unpack.stored, [unpack, *once]
    is_buffered = recipe.shuffle_kind == "buffer"
    reading = read.stage_for(reader, payload, order, plan.filled is not None)
    made = output_of([Visit(order, 1), reading, *once] if reader.seeks else [reading, *once])
    size = size or chunk_for(made.sample_bytes)

    # Where no stage needs the samples one by one, each chunk is a batch already.
    chunk = (
        chunk_for(made.sample_bytes) if each or is_buffered or (once and not plan.filling) else size
    )
    if isinstance(reading, read.ReadRows) and (each or once or is_buffered):
        most = chunk_for(payload.sample_bytes)
        reading.most = most if most < chunk else None
    stages: list[HostStage] = [Visit(order, chunk)] if reader.seeks else [reading]
    work = [reading] if reader.seeks else []  # what a cache saves, or a service takes over
    if is_buffered:
        stages, work = [*stages, *work, ShuffleBuffer(order)], []
    if not plan.reads_by_index:
        stages.append(SkipDelivered())
    work += once
    if plan.filling and work:
        decodes_more = recipe.whole_size is not None and recipe.echo == 1
        if plan.reads_by_index:
            assert plan.rows is not None
            work = [keep.KeepByIndex(plan.filling, work, decodes_more, plan.rows, chunk)]
        else:
            work = [keep.KeepFromStream(plan.filling, work, decodes_more)]
    work += each
    stages += [OnService(recipe.service, plan.epoch.share, work)] if recipe.service else work

    if plan.skips:
        stages.append(bad_samples.SkipBad(skipped))
    stages.append(batch.MakeBatches(size, recipe.remainder))
    if plan.source.shares_files and not reader.seeks:
        stages.append(bad_samples.RequireUnchanged(plan.source))
    if not plan.skips:
        stages.append(bad_samples.RefuseBad(reader, plan.source.location))
    if recipe.remainder == "drop":
        stages.append(batch.DropShort(size))
    return stages


def once_for_each_sample(plan: Plan, payload: Schema) -> list[HostStage]:
    """What a cache keeps the result of."""
    recipe, asked, views = plan.recipe, plan.recipe.decode, plan.augmentation.views
    functions = recipe.maps[: recipe.cached_maps]
    maps: list[SampleStage] = [CachedMap(fn, recipe.service is None) for fn in functions]
    maps = [_annotate(plan), *maps] if maps else []
    compress = [storage.Compress(recipe.cache_quality)] if recipe.cache_quality else []
    if asked is None:
        return [*maps, *compress]
    fitted = replace(asked, size=recipe.whole_size, fit="stretch") if recipe.whole_size else asked
    if not _is_whole(recipe):
        return [_decode(plan, fitted, payload), *maps, *compress]

    whole = [_decode(plan, replace(asked, fit=WHOLE), payload), *maps, CheckSizes(asked)]
    if asked.crop:
        whole.append(crop.FitWhole(fitted, views))
    else:
        whole.append(storage.Pack() if recipe.cache else _cut_patches(plan))
    return [Together("decode", whole), *compress]


def _from_whole_images(plan: Plan) -> Iterator[HostStage]:
    """What is left to do to each sample that comes out of a cache, or might have."""
    recipe = plan.recipe
    if recipe.cache_quality:
        yield storage.Expand()
    if recipe.decode and recipe.decode.patch:
        if recipe.cache:
            yield Together("patch", [storage.Expand(), _cut_patches(plan)])
        if isinstance(recipe.decode.patch, Tiles):
            yield patches.EachTile()


def _is_whole(recipe: Recipe) -> bool:
    """Whether images are decoded at their own size, since the decoder can't cut their windows."""
    patch = recipe.decode.patch if recipe.decode else None
    if patch is None or recipe.cached_maps:
        return recipe.draws_window and recipe.cached_maps > 0
    is_anywhere = patch == Patch(0, patch.background)
    uses = recipe.echo * recipe.augmentation.views
    return not is_anywhere or recipe.cache is not None or uses > 1


def _order(plan: Plan) -> Order:
    recipe, windows = plan.recipe, None
    is_cut_later = _is_whole(recipe) or recipe.whole_size
    if recipe.decode and recipe.draws_window and not is_cut_later:
        windows = WindowDraws(recipe.decode, plan.augmentation.views)
    shuffle = recipe.shuffle_kind
    return Order(plan.seed, plan.rows, plan.groups, shuffle, recipe.repeat, plan.epoch, windows)


def _decode(plan: Plan, options: DecodeOptions, payload: Schema) -> Decode:
    source, target = plan.source, None
    if payload.named("target"):
        scale = scale_of_target(payload, options)
        options = replace(options, has_target=True, target_scale=scale)
        target = probe.target_decode(plan, options) if payload["target"].becomes_unit else None
    has_python, views = plan.recipe.service is None, plan.augmentation.views if options.crop else 1
    some_masks = functools.partial(probe.payloads, plan, "mask")
    masks = contents.mask_format(source, options.mask_values, options.max_pixels, some_masks)
    codecs = Codecs(options, source, masks, has_python, False)
    probe.first_sample(plan, codecs.look_at)
    # A look at the user's own dataset might use up its first samples.
    is_bare = len(source.payload) == 1 and source.objects is None and source.has_table
    is_plain = is_bare and views == 1 and payload["image"].storage == "file"
    if is_plain := is_plain and plain_jpeg.suits(options):
        files = probe.payloads(plan, "image")
        is_plain = lanes.eagerly(lambda: plain_jpeg.takes_most(options, files))
    crops_later = bool(plan.recipe.decode and plan.recipe.decode.crop) and not options.crop
    return Decode(codecs, target, views, notes_frame=crops_later, is_mostly_plain=is_plain)


def _masks_have_a_void(plan: Plan, decode: DecodeOptions) -> bool:
    """The whole source decides, since a mask of only 0 and 255 doesn't tell."""
    patch, source = decode.patch, plan.source
    if decode.mask_values or plan.augmentation.rules.instances:
        return False
    is_asked = patch and (patch.positive is not None or patch.min_foreground)
    return "voc" in source.kind.split("+") or bool(
        is_asked and contents.has_small_mask_classes(source, decode.max_pixels)
    )


def _cut_patches(plan: Plan) -> patches.CutPatches:
    decode, objects = plan.recipe.decode, plan.source.objects
    assert decode is not None and decode.patch is not None
    ignored = (plan.augmentation.fill.mask_value, *[VOID] * _masks_have_a_void(plan, decode))
    places = PatchPlaces(decode, decode.patch, plan.seed, objects, ignored)
    return patches.CutPatches(places, plan.recipe.echo, plan.augmentation.views)


def _annotate(plan: Plan) -> Annotate:
    source, decode = plan.source, plan.recipe.decode
    framing = probe.per_pixel_columns(plan), decode is None or decode.fit == "stretch"
    columns = Columns(source.fields, plan.recipe.vectors, plan.labels, source.objects, *framing)
    return Annotate(columns, plan.augmentation.rules)


def _size(plan: Plan) -> int | None:
    """Samples in an epoch. A dataset that doesn't know is read through once."""
    stream = plan.reader
    if plan.size is not None or plan.source.endless or not isinstance(stream, DatasetStream):
        return plan.size
    if lanes.in_v1_graph():
        raise ValueError(
            "Shards of a dataset take equal steps only if its size is known, and a TensorFlow 1 "
            "graph can't be counted. Use a source of files or records, or shard the dataset itself."
        )
    return lanes.eagerly(lambda: int(stream.filtered().reduce(np.int64(0), lambda n, _: n + 1)))
