"""What follows from a recipe and a seed: which samples there are, and what reads them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupipe.base.bridge import without
from gpupipe.device.augmentation import Augmentation
from gpupipe.plan.cache import Cache
from gpupipe.plan.epoch import Epoch
from gpupipe.plan.recipe import Recipe
from gpupipe.sources.reading import Reader
from gpupipe.sources.selection import balance_groups
from gpupipe.sources.source import Labels, Source


@dataclass(frozen=True, eq=False)
class Plan:
    recipe: Recipe
    seed: int = 0
    cache: Cache | None = None

    @property
    def source(self) -> Source:
        return self.recipe.source

    @property
    def filled(self) -> Cache | None:
        """The cache, if it is read in place of the source."""
        return self.cache if self.cache and self.cache.replaces_source else None

    @property
    def filling(self) -> Cache | None:
        """The cache, if it fills as the epochs run."""
        return None if self.filled else self.cache

    @functools.cached_property
    def labels(self) -> Labels | None:
        return self.source.labels(self.recipe.label_mode)

    @functools.cached_property
    def rows(self) -> np.ndarray | None:
        """The chosen indices, sorted. None for a stream with no table."""
        if self.filled is None:
            return self.recipe.selected(self.labels) if self.source.has_table else None
        skipped = np.array([*self.filled.skipped] if self.skips else [], np.int64)
        return np.union1d(self.filled.rows, skipped)

    @functools.cached_property
    def groups(self) -> list[np.ndarray]:
        """The rows of each class, where `balance` draws the classes equally often."""
        if not self.recipe.balance or self.rows is None:
            return []
        return balance_groups(self.source, self.labels, self.rows)

    @functools.cached_property
    def reader(self) -> Reader:
        if self.filled is not None:
            return self.filled.reader(self.skips)
        recipe = self.recipe
        return self.source.reader(recipe.service is not None or recipe.shuffle_kind == "buffer")

    @property
    def reads_by_index(self) -> bool:
        """Whether an epoch's order is known before anything is read."""
        return self.reader.seeks and self.recipe.shuffle_kind != "buffer"

    @property
    def reads_from_memory(self) -> bool:
        """Whether a cache spares every epoch the disk."""
        return self.filled is not None and not self.filled.is_on_disk

    @property
    def decodes(self) -> bool:
        """Whether an epoch may have to decode."""
        return self.recipe.decode is not None and self.filled is None

    @property
    def skips(self) -> bool:
        """Whether an epoch may meet bad samples and leave them out.

        A filled cache has left them out already. Its shards must count them all the same, since
        another worker may have been able to read them.
        """
        decode = self.recipe.decode
        is_asked = decode is not None and decode.on_error == "skip"
        return is_asked and (self.decodes or self.recipe.shard[1] > 1)

    @property
    def size(self) -> int | None:
        """Samples in an epoch, over all shards. None if unknown."""
        if self.rows is not None:
            return len(self.rows)
        return None if self.source.filters else self.source.size

    @functools.cached_property
    def epoch(self) -> Epoch:
        recipe = self.recipe
        return Epoch(self.size, recipe.batch_size, recipe.remainder, recipe.shard, recipe.echo)

    @property
    def classes(self) -> list[str] | None:
        table = self.labels or self.source.objects
        return list(table.classes) if table is not None and table.classes else None

    @functools.cached_property
    def augmentation(self) -> Augmentation:
        """The recipe's, told what the source knows of classes and keypoints."""
        asked, objects = self.recipe.augmentation, self.source.objects
        rules, classes = asked.rules, self.labels and self.labels.classes
        if objects is not None:
            pairs = rules.keypoint_pairs or objects.keypoint_pairs or ()
            instances = bool(objects.masks and objects.masks.instances)
            rules = replace(rules, keypoint_pairs=pairs, instances=instances)
        return replace(asked, rules=rules, classes=len(classes) if classes else None)

    def changed(self, **changes: Any) -> Plan:
        """The plan for the same samples, with these fields of the recipe changed."""
        chosen: dict[str, Any] = {} if self.filled else {"rows": self.rows, "selections": ()}
        return replace(self, recipe=replace(self.recipe, **chosen | changes))

    def keeping_nothing(self) -> Plan:
        """Without a cache that fills as it runs, so that every epoch is like the first."""
        return replace(self, cache=self.filled)

    def in_source_order(self, batch_size: int, **changes: Any) -> Plan:
        """Every sample once and in this process, as for filling a cache or drawing a preview."""
        return self.keeping_nothing().changed(
            shuffle=None,
            echo=1,
            balance=False,
            shard=(0, 1),
            batch_size=batch_size,
            remainder="keep",
            options=without(dict(self.recipe.options), "service"),
            **changes,
        )
