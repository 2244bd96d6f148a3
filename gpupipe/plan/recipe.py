"""What a pipeline was asked for, as one frozen value."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpupipe.base.arguments import Size
from gpupipe.decoding.options import DecodeOptions
from gpupipe.device.augmentation import Augmentation
from gpupipe.sources.reading import Sample
from gpupipe.sources.source import LabelMode, Labels, Source

Selection = Callable[[Labels | None, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Recipe:
    source: Source
    label_mode: LabelMode | None = None
    rows: np.ndarray | None = None  # None for all
    selections: tuple[Selection, ...] = ()  # those that wait for the labels' mode to be known
    shuffle: int | str | None = None  # "exact" (where possible), "auto", or a buffer's size
    balance: bool = False
    repeat: bool = False
    shard: tuple[int, int] = (0, 1)
    decode: DecodeOptions | None = None
    maps: tuple[Callable[[Sample], Any], ...] = ()
    cached_maps: int = 0  # how many of the first `maps` run before the cache
    cache: str | None = None  # "memory", "device", "auto" or a folder
    cache_side: Size | None = None
    cache_quality: int | None = None
    echo: int = 1
    batch_size: int = 0  # 0 until `batch` is called
    asked_batch_size: int = 0  # where that was far more than there are samples, and was cut
    remainder: str = "keep"
    augmentation: Augmentation = Augmentation()  # noqa: RUF009 (frozen)
    augment_arguments: Mapping[str, Any] = field(default_factory=dict)  # those that were given
    options: Mapping[str, Any] = field(default_factory=dict)
    vectors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # each one's columns

    def selected(self, labels: Labels | None) -> np.ndarray:
        assert self.source.size is not None
        rows = np.arange(self.source.size, dtype=np.int64) if self.rows is None else self.rows
        for select in self.selections:
            rows = select(labels, rows)
        return rows

    @property
    def service(self) -> str | None:
        return self.options.get("service")

    @property
    def _seeks(self) -> bool:
        return self.source.reader(in_sequence=self.service is not None).seeks

    @property
    def caches_at_build(self) -> bool:
        """`"auto"` fills as it goes, unless `balance` needs all of a stream from the start."""
        return self.cache is not None and (
            self.cache != "auto" or (self.balance and not self._seeks)
        )

    @property
    def can_shuffle_exactly(self) -> bool:
        return self._seeks or self.caches_at_build

    @property
    def whole_size(self) -> Size | None:
        """The size at which whole images are kept, where a cache or `echo` puts off their crop."""
        if self.decode is None or not self.decode.crop or (self.cache is None and self.echo == 1):
            return None
        height, width = self.decode.size
        return self.cache_side or (height + height // 2, width + width // 2)

    @property
    def draws_window(self) -> bool:
        return bool(self.decode and (self.decode.crop or self.decode.patch))

    @property
    def is_random(self) -> bool:
        """Whether a sample's pixels depend on draws."""
        return self.draws_window or not all(step.is_fixed for step in self.augmentation.outline())

    @property
    def may_cache_unasked(self) -> bool:
        """Whether keeping the decoded samples would save work and leave the batches as they are."""
        is_allowed = self.options.get("auto_cache", True) and not (self.cache or self.service)
        # Only local files can be watched for changes in every epoch.
        is_watchable = not self.source.is_anonymous and "://" not in self.source.location
        return bool(is_allowed and is_watchable and self.decode and not self.draws_window)

    @property
    def shuffle_kind(self) -> str | None:
        """`"exact"`, `"buffer"` or None."""
        if self.shuffle is None:
            return None
        return "exact" if self.shuffle == "exact" and self.can_shuffle_exactly else "buffer"
