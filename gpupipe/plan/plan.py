"""What follows from a recipe and a seed: the samples, their reader, and the shape of an epoch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base.bridge import without
from gpupipe.decoding.options import WHOLE, DecodeOptions
from gpupipe.decoding.patches import Patch
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.store import DeviceStore
from gpupipe.device.target import Pair
from gpupipe.plan.caches import FilledCache, KeptSamples
from gpupipe.plan.recipe import Recipe
from gpupipe.sources.bands import pair_of
from gpupipe.sources.reading import Reader, Sample
from gpupipe.sources.selection import balance_groups
from gpupipe.sources.source import Labels, Source
from gpupipe.sources.table import require_finite

# Shard files read at a time. It shapes the order, so it is fixed and not tuned.
CYCLE = 16
# Decoded batches that `echo` mixes at a time. It shapes the order too.
ECHO_WINDOW = 4


@dataclass(frozen=True)
class Position:
    """A place between two batches."""

    epoch: int = 0
    step: int = 0  # batches delivered in this epoch
    sample: int = 0  # samples of this shard's epoch used up, skipped ones too


@dataclass(frozen=True, eq=False)
class Plan:
    recipe: Recipe
    seed: int = 0
    cache: FilledCache | None = None
    kept: KeptSamples | None = None

    @property
    def source(self) -> Source:
        return self.recipe.source

    @functools.cached_property
    def labels(self) -> Labels | None:
        return self.source.labels(self.recipe.label_mode)

    @functools.cached_property
    def rows(self) -> np.ndarray | None:
        """The chosen indices, sorted. None for a stream with no table."""
        if self.cache is not None:
            return self.cache.rows
        return self.recipe.selected(self.labels) if self.source.has_table else None

    @functools.cached_property
    def groups(self) -> list[np.ndarray]:
        """The rows of each class, where `balance` draws the classes equally often."""
        if not self.recipe.balance or self.rows is None:
            return []
        return balance_groups(self.source, self.labels, self.rows)

    @functools.cached_property
    def reader(self) -> Reader:
        if self.cache is not None:
            return self.cache.reader
        recipe = self.recipe
        return self.source.reader(recipe.service is not None or recipe.shuffle_kind == "buffer")

    @property
    def store(self) -> DeviceStore | None:
        """What holds the pixels, if they are on the device."""
        return self.cache.store if self.cache else None

    @functools.cached_property
    def augmentation(self) -> Augmentation:
        """The recipe's device stage, told what the source knows of classes and keypoints."""
        augmentation, objects = self.recipe.augmentation, self.source.objects
        if self.labels is not None and self.labels.classes:
            augmentation = replace(augmentation, classes=len(self.labels.classes))
        if objects is not None and not augmentation.rules.keypoint_pairs:
            rules = replace(augmentation.rules, keypoint_pairs=objects.keypoint_pairs)
            augmentation = replace(augmentation, rules=rules)
        if objects is not None and objects.masks and objects.masks.instances:
            augmentation = replace(augmentation, rules=replace(augmentation.rules, instances=True))
        if self.defers_crop and not self.late_maps and self.recipe.decode:
            augmentation = replace(augmentation, window_size=self.recipe.decode.size)
        return replace(augmentation, pair=self.pair)

    @property
    def decode(self) -> DecodeOptions | None:
        """How each epoch decodes. None if there is nothing to decode, or a cache has done it."""
        return self.first_decode if self.cache is None else None

    @property
    def first_decode(self) -> DecodeOptions | None:
        decode, whole = self.recipe.decode, self.recipe.whole_size
        if decode and self.pair:
            decode = replace(decode, has_target=True)
        if decode and self.defers_patches:
            return replace(decode, fit=WHOLE)
        return replace(decode, size=whole, fit="stretch") if decode and whole else decode

    @property
    def reads_by_index(self) -> bool:
        """Whether an epoch's order is known before anything is read."""
        return self.reader.seeks and self.recipe.shuffle_kind != "buffer"

    @property
    def defers_crop(self) -> bool:
        """Whether whole images are decoded, so that each use of one can get its own window."""
        return self.recipe.whole_size is not None

    @property
    def defers_patches(self) -> bool:
        """Whether patches are cut from whole images, where the decoder can't just cut one."""
        recipe = self.recipe
        if recipe.decode is None or recipe.decode.patch is None:
            return False
        is_anywhere = recipe.decode.patch == Patch(0, recipe.decode.patch.background)
        return (
            not is_anywhere
            or recipe.cache is not None
            or recipe.echo * recipe.augmentation.views > 1
        )

    @functools.cached_property
    def pair(self) -> Pair | None:
        """What `target` is, if it is a second image."""
        return pair_of(self.source, self.recipe.decode.target_scale if self.recipe.decode else 1)

    @property
    def pictures(self) -> tuple[str, ...]:
        """The entries that hold a value for each pixel, where a sample has them."""
        return ("image", "mask", "target") if self.pair else ("image", "mask")

    @property
    def late_maps(self) -> tuple[Callable[[Sample], Any], ...]:
        """The user's functions that must wait until a sample has been echoed or cropped."""
        recipe = self.recipe
        return recipe.maps[recipe.cached_maps :] if recipe.echo > 1 or self.defers_crop else ()

    @property
    def may_cache_unasked(self) -> bool:
        """Whether keeping the decoded samples would save work and leave the batches as they are."""
        recipe = self.recipe
        is_allowed = recipe.options.get("auto_cache", True) and not (recipe.cache or recipe.service)
        is_fixed = self.decode is not None and not (self.decode.crop or self.decode.patch)
        is_fixed &= not self.defers_patches
        return bool(is_allowed and is_fixed and self.source.has_table)

    @property
    def is_random(self) -> bool:
        """Whether a sample's pixels depend on draws."""
        return self.draws_window or not all(step.is_fixed for step in self.augmentation.outline())

    @property
    def draws_window(self) -> bool:
        decode = self.recipe.decode
        return bool(decode and (decode.crop or decode.patch))

    @property
    def skips(self) -> bool:
        return self.decode is not None and self.decode.on_error == "skip"

    @property
    def crop_views(self) -> int:
        """How many crops the decoder cuts from each sample."""
        return self.augmentation.views if self.decode and self.decode.crop else 1

    @property
    def classes(self) -> list[str] | None:
        table = self.labels or self.source.objects
        return list(table.classes) if table is not None and table.classes else None

    @property
    def size(self) -> int | None:
        """Samples in an epoch, over all shards. None if unknown."""
        if self.rows is not None:
            return len(self.rows)
        return None if self.source.filters else self.source.size

    @property
    def steps(self) -> int | None:
        """Batches in an epoch: at most, when samples are skipped. None if unknown."""
        return None if self.size is None else self.steps_for(self.size) * self.recipe.echo

    def steps_for(self, size: int) -> int:
        """Batches that `size` samples make, before any echo: the same for every shard."""
        together = self.recipe.batch_size * self.recipe.shard[1]
        return size // together if self.recipe.remainder == "drop" else -(-size // together)

    def before_echo(self, step: Any) -> Any:
        """How many decoded batches are done with, after `step` delivered ones."""
        echo = self.recipe.echo
        return step if echo == 1 else step // (echo * ECHO_WINDOW) * ECHO_WINDOW

    def share(self, size: int) -> int:
        """How many of an epoch's `size` samples are this shard's."""
        index, count = self.recipe.shard
        return len(range(index, size, count))

    def stretch(self, size: int) -> tuple[int, int]:
        """Where this shard's samples start and stop, if each shard takes one unbroken part."""
        index, count = self.recipe.shard
        start = sum(len(range(earlier, size, count)) for earlier in range(index))
        return start, start + self.share(size)

    def halves_last_batch(self, size: int) -> bool:
        """Whether this shard, one sample short of needing another batch, cuts its last in two."""
        batch_size = self.recipe.batch_size
        is_short = self.share(size) == (self.steps_for(size) - 1) * batch_size
        return is_short and self.recipe.remainder == "keep" and batch_size > 1

    def position(self, epoch: int, step: int) -> Position:
        """Where an epoch stands after `step` batches, if no sample is skipped."""
        if self.size is None or self.recipe.service:
            return Position(epoch)
        done = self.before_echo(step)
        sample = done * self.recipe.batch_size
        if done > 0 and done == self.steps_for(self.size) - 1 and self.halves_last_batch(self.size):
            sample -= (self.recipe.batch_size + 1) // 2
        return Position(epoch, step, sample)

    def changed(self, **changes: Any) -> Plan:
        """The plan for the same samples, with these fields of the recipe changed."""
        chosen: dict[str, Any] = {} if self.cache else {"rows": self.rows, "selections": ()}
        return replace(self, recipe=replace(self.recipe, **chosen | changes))

    def in_source_order(self, batch_size: int, **changes: Any) -> Plan:
        """Every sample once and in this process, as for filling a cache or drawing a preview."""
        return replace(self, kept=None).changed(
            shuffle=None,
            echo=1,
            balance=False,
            shard=(0, 1),
            batch_size=batch_size,
            remainder="keep",
            options=without(dict(self.recipe.options), "service"),
            **changes,
        )

    def checked(self) -> Plan:
        """Raise if the recipe can't work."""
        recipe, source = self.recipe, self.source
        if not recipe.batch_size:
            raise ValueError("The pipeline has no batch size. Add .batch(64), say, before build().")
        if recipe.decode is None and source.payload["image"].dtype == tf.string:
            raise ValueError("The images are encoded files. Add .decode(224), say, before batch().")
        if recipe.balance and (not recipe.can_shuffle_exactly or recipe.shuffle_kind == "buffer"):
            raise ValueError(
                "balance() draws samples from anywhere, which a stream or a shuffle buffer can't. "
                "Use shuffle() with no size, on files or uncompressed shards or with a cache()."
            )
        if recipe.decode and recipe.decode.patch:
            _check_patches(recipe)
        if recipe.cache is not None:
            _check_cache(recipe)
        elif recipe.service and (why := self.reader.needs_python):
            raise ValueError(
                f"options(service=...) can't be used here: {why}. Leave it out, or keep the data "
                "as JPEG or PNG files or TFRecords."
            )
        if self.labels is None and recipe.label_mode is not None:
            raise ValueError(
                f"labels({recipe.label_mode!r}) was asked for, but the source has none."
            )
        if self.labels is not None and self.labels.mode == "float" and self.augmentation.mixes():
            raise ValueError(
                'MixUp and CutMix need classes, but these labels are "float". If they are '
                'classes, say .labels("one_hot") or .labels("multi_hot").'
            )
        if self.size is not None and self.steps == 0:
            raise ValueError(
                f'remainder="drop" leaves no batch of {recipe.batch_size} from the '
                f'{self.size // recipe.shard[1]} samples. Use a smaller batch, or remainder="keep".'
            )
        if self.rows is not None:
            require_finite(source, self.rows, itertools.chain(*recipe.vectors.values()))
        _ = self.groups  # raises for labels that can't be balanced
        return self


def _check_patches(recipe: Recipe) -> None:
    if recipe.cached_maps:
        raise ValueError("map(cached=True) would freeze Patch's windows. Leave cached out.")
    if recipe.cache == "device" or recipe.cache_quality:
        raise ValueError(
            "With Patch, a cache keeps whole images of any size on the host, as they are. Use "
            'cache("auto"), cache("memory") or a folder, and leave quality out.'
        )


def _check_cache(recipe: Recipe) -> None:
    if recipe.cache_side is not None and not (recipe.decode and recipe.decode.crop):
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
