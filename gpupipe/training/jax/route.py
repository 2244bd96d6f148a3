"""A loader's batches on their way to JAX's devices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Generator
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from jax.sharding import NamedSharding

from gpupipe.base.bridge import without
from gpupipe.base.cuda import sharing
from gpupipe.host.built import Built
from gpupipe.host.cache.promotion import Wants
from gpupipe.host.conveyor import deliveries
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.feeder import Feeder, Group
from gpupipe.host.source_boxes import DRAWN
from gpupipe.plan.epoch import Position
from gpupipe.plan.settings import Speed
from gpupipe.training.jax.stage import JaxStage
from gpupipe.transforms.base import Batch


class JaxRoute:
    """The consumer behind `loader.jax()`. `names` are what `finish` reads, if not all."""

    wants = Wants(None)  # a cache stays on the host, since the card's memory is JAX's

    def __init__(
        self,
        built: Built,
        sharding: Any,
        finish: Callable[[Batch], Any] = dict,
        names: Collection[str] | None = None,
    ) -> None:
        _check(built, sharding)
        sharing.warn_if_tensorflow_took_the_card()
        host, specs = built.host, built.host.batch_spec
        if names is not None:
            read = {*names, "index", *host.augmentation.inputs(host.schema)}
            specs = {name: spec for name, spec in specs.items() if name in read}
        self._views, self._schema = host.augmentation.views, host.schema
        fields = built.plan.source.fields
        self._on_host = [
            k for k, s in specs.items() if s.dtype == tf.string or _is_wide(fields.get(k))
        ]
        if names is None:  # a model takes its inputs as float32 in any case
            self._on_host += [k for k in specs if _is_too_large_for_its_float(fields.get(k))]
        self._specs = without(specs, *self._on_host)
        self._stage = JaxStage(host.augmentation, self._specs, sharding, finish)
        if (size := built.recipe.asked_batch_size or built.recipe.batch_size) % self._stage.count:
            raise ValueError(
                f"A batch of {size} doesn't divide among the sharding's {self._stage.count} "
                "devices. Choose a multiple of that."
            )

    def feed(self, host: HostDatasets, start: Position, stop: int, speed: Speed) -> Feeder:
        def groups() -> Generator[Group, None, None]:
            batches: Any = deliveries(host, start, stop, speed)
            with contextlib.closing(batches):
                for batch, after in batches:
                    yield (
                        after if batch is None else [(each, after) for each in self.made_of(batch)]
                    )

        return Feeder(groups(), start, speed.device_prefetch)

    def made_of(self, batch: Batch) -> list[Any]:
        """What is delivered for a host batch."""
        augmented = self.augmented(batch)
        for name in self._on_host:
            values = batch[name].numpy()
            each = np.swapaxes(values, 0, 1) if self._schema[name].axes else [values] * self._views
            augmented[name] = np.concatenate(each)
        return [DRAWN.noting(augmented, batch["key"])]

    def augmented(self, batch: Batch, rows: Any = slice(None)) -> Any:
        arrays = {name: np.asarray(batch[name])[rows] for name in self._specs}
        for name in (name for name in arrays if name != "key" and _is_wide(arrays[name])):
            raise ValueError(
                f"The batch's {name!r} holds integers beyond 32 bits, which JAX would cut short. "
                'Leave it out in map, or call jax.config.update("jax_enable_x64", True).'
            )
        return self._stage(arrays)


def _is_wide(values: np.ndarray | None) -> bool:
    if values is None or values.dtype.kind not in "iu" or not values.size:
        return False
    narrow = jax.dtypes.canonicalize_dtype(values.dtype)
    return bool(narrow != values.dtype and (values.astype(narrow) != values).any())


def _is_too_large_for_its_float(values: np.ndarray | None) -> bool:
    """Whether float32 would lose even whole numbers, as it does of a timestamp."""
    if values is None or values.dtype != np.float64:
        return False
    is_narrowed = jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype
    return bool(is_narrowed and (np.abs(values[np.isfinite(values)]) > 2**24).any())


def _check(built: Built, sharding: Any) -> None:
    if built.recipe.cache == "device":
        raise ValueError(
            "cache(\"device\") keeps the pixels in TensorFlow's memory, where JAX can't read them. "
            'Use cache("memory") or cache("auto").'
        )
    if sharding is None:
        return
    if not isinstance(sharding, NamedSharding) or any(sharding.spec[1:]):
        raise ValueError(
            "sharding must split only the batch's axis, as NamedSharding(mesh, PartitionSpec("
            f'"batch")) does, but got {sharding!r:.200}.'
        )
    if not sharding.is_fully_addressable:
        raise ValueError(
            "The sharding has devices of other processes. Give each process a mesh of its own "
            "devices, and a loader with shard(jax.process_index(), jax.process_count())."
        )
