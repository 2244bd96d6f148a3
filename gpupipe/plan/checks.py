"""Refusing a recipe that can't work, or would give wrong data, before anything is read."""

from __future__ import annotations

import itertools
from dataclasses import replace

import tensorflow as tf

from gpupipe.base import graphs, lanes, limits
from gpupipe.plan.plan import Plan
from gpupipe.plan.recipe import Recipe
from gpupipe.sources.dataset import DatasetSource
from gpupipe.sources.table import require_finite

_EVEN_BATCH = 64  # a multiple of it divides among the usual numbers of replicas


def checked(plan: Plan) -> Plan:
    recipe, source = plan.recipe, plan.source
    if not recipe.batch_size:
        raise ValueError("The pipeline has no batch size. Add .batch(64), say, before build().")
    if recipe.decode is None and source.payload["image"].dtype == tf.string:
        raise ValueError("The images are encoded files. Add .decode(224), say, before batch().")
    image, decode = source.payload["image"], recipe.decode
    is_signed = (
        image.dtype.is_integer and not image.dtype.is_unsigned and (image.shape.rank or 0) > 1
    )
    is_scaled = (decode.value_range or decode.max_value) if decode else recipe.maps
    if is_signed and not is_scaled and source.has_table:
        raise ValueError(
            f"The images are {image.dtype.name}, whose white level is unknown. Say which values "
            "become 0 and 1 with decode(size, value_range=(low, high))."
        )
    if recipe.balance and (not recipe.can_shuffle_exactly or recipe.shuffle_kind == "buffer"):
        raise ValueError(
            "balance() draws samples from anywhere, which a stream or a shuffle buffer can't. "
            "Use shuffle() with no size, on files or uncompressed shards or with a cache()."
        )
    if recipe.cache is not None:
        _check_cache(recipe)
    elif recipe.service and (why := plan.reader.needs_python):
        raise ValueError(
            f"options(service=...) can't be used here: {why}. Leave it out, or keep the data "
            "as JPEG or PNG files or TFRecords."
        )
    if isinstance(source, DatasetSource):
        _check_dataset(recipe, source.samples)
    if plan.labels is None and recipe.label_mode is not None:
        raise ValueError(f"labels({recipe.label_mode!r}) was asked for, but the source has none.")
    if plan.labels is not None and plan.labels.mode == "float" and recipe.augmentation.mixes():
        raise ValueError(
            'MixUp and CutMix need classes, but these labels are "float". If they are '
            'classes, say .labels("one_hot") or .labels("multi_hot").'
        )
    if plan.size is not None and plan.epoch.steps == 0:
        raise ValueError(
            f'remainder="drop" leaves no batch of {recipe.batch_size} from the '
            f'{plan.size // recipe.shard[1]} samples. Use a smaller batch, or remainder="keep".'
        )
    if (
        source.size is None
        and isinstance(recipe.shuffle, int)
        and recipe.shuffle > limits.BUFFER_FOR_UNKNOWN_SIZE
    ):
        raise ValueError(
            f"shuffle's buffer can be at most {limits.BUFFER_FOR_UNKNOWN_SIZE:,} for a dataset of "
            'unknown size. Use shuffle("auto"), or tf.data.experimental.assert_cardinality.'
        )
    _check_mirrors(plan)
    if plan.rows is not None:
        require_finite(source, plan.rows, itertools.chain(*recipe.vectors.values()))
    _ = plan.groups  # raises for labels that can't be balanced
    return plan


def with_its_own_shuffle(recipe: Recipe) -> Recipe:
    """A cache would freeze the order of a dataset that shuffles itself, so it shuffles instead."""
    source = recipe.source
    if recipe.shuffle or not (isinstance(source, DatasetSource) and recipe.caches_at_build):
        return recipe
    return replace(recipe, shuffle="exact") if graphs.chance_in(source.samples).order else recipe


def with_fitting_batch(plan: Plan) -> Plan:
    """batch(50_000), meant as "all at once", must take no more memory than the data does."""
    recipe = plan.recipe
    size = plan.size or plan.source.size
    if size is None or recipe.remainder != "keep":
        return plan
    enough = (size // _EVEN_BATCH + 1) * _EVEN_BATCH
    if recipe.batch_size <= enough:
        return plan
    return plan.changed(batch_size=enough, asked_batch_size=recipe.batch_size)


def _check_mirrors(plan: Plan) -> None:
    objects, recipe = plan.source.objects, plan.recipe
    if objects is None or objects.keypoint_pairs is not None or recipe.decode is None:
        return
    frame = recipe.decode.size
    if "keypoint_pairs" not in recipe.augment_arguments and lanes.eagerly(
        lambda: recipe.augmentation.mirrors(frame)
    ):
        raise ValueError(
            f"A mirror must swap left and right keypoints, but {plan.source.location} doesn't say "
            "which those are, by their names or by flip_idx. Give augment(keypoint_pairs=[(left, "
            "right), ...]), or keypoint_pairs=[] if none has a side."
        )


def _check_cache(recipe: Recipe) -> None:
    decode = recipe.decode
    if decode and decode.patch and (recipe.cache == "device" or recipe.cache_quality):
        raise ValueError(
            "With Patch, a cache keeps whole images of any size on the host, as they are. Use "
            'cache("auto"), cache("memory") or a folder, and leave quality out.'
        )
    if recipe.cache_side is not None and not (decode and decode.crop):
        raise ValueError(
            "cache(side=...) is for decode(size, fit=gp.RandomResizedCrop()). Without that, the "
            "cache keeps the images at decode's size. Leave side out."
        )
    if recipe.source.endless:
        raise ValueError("An endless dataset can't be cached. Remove its own .repeat().")
    if recipe.cache == "device" and recipe.maps[recipe.cached_maps :]:
        raise ValueError(
            'map runs on the host, but cache("device") leaves no pixels there. Use '
            'cache("auto"), map(fn, cached=True), or gp.Lambda in augment.'
        )
    if recipe.service:
        raise ValueError("A cache is read in this process, so it leaves a service nothing to do.")


def _check_dataset(recipe: Recipe, dataset: tf.data.Dataset) -> None:
    """The user's dataset may differ from one pass to the next, and from one worker to another."""
    if not (recipe.caches_at_build or recipe.shard[1] > 1):
        return
    chance = graphs.chance_in(dataset)
    if recipe.shard[1] > 1 and (chance.order or chance.members):
        raise ValueError(
            f"The dataset shuffles itself ({chance.order or chance.members}), so each worker "
            "would get another order, and the shards would overlap and miss samples. Leave the "
            "shuffling to the pipeline's shuffle()."
        )
    frozen = chance.values or chance.members
    if recipe.caches_at_build and frozen:
        raise ValueError(
            f"The dataset draws random numbers ({frozen}), which cache({recipe.cache!r}) would "
            "freeze. Leave that to the pipeline's map or augment, or use "
            'cache("auto"), which reads the dataset in every epoch.'
        )
