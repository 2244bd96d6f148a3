"""A model's replicas in this process, and each one's part of a batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base.lanes import keras_lanes
from gpupipe.base.lanes.keras_lanes import Model

_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


class Replicas:
    def __init__(self, model: Model) -> None:
        self.strategy = strategy = keras_lanes.strategy_of(model)
        with strategy.scope():
            self.distributed = tf.distribute.has_strategy()
        if self.distributed and not isinstance(strategy, _STRATEGIES):
            raise ValueError(
                f"gpupipe doesn't train under {type(strategy).__name__}. Use "
                f"{', '.join(kind.__name__ for kind in _STRATEGIES)} or no strategy."
            )
        self.devices: Sequence[str] = strategy.extended.worker_devices if self.distributed else ()
        self.count = len(self.devices) or 1
        self.workers = strategy.num_replicas_in_sync // self.count
        self.worker = self._first_id() // self.count if self.workers > 1 else 0

    def _first_id(self) -> int:
        ids = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        return int(self.strategy.experimental_local_results(ids)[0])

    def spread(self, parts: Sequence[Any]) -> Any:
        """One value, of which each replica sees its own part."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: parts[context.replica_id_in_sync_group % self.count]
        )

    def average(self, logs: Any) -> Any:
        """A step's logs over all replicas, so that every worker's callbacks decide alike."""
        if self.strategy.num_replicas_in_sync == 1:
            return self.strategy.experimental_local_results(logs)[0]

        def mean(value: Any) -> Any:
            first = self.strategy.experimental_local_results(value)[0]
            if tf.is_tensor(first) and first.dtype.is_floating:
                return self.strategy.reduce("MEAN", value, axis=None)
            return first

        return tf.nest.map_structure(mean, logs)

    def from_all_workers(self, rows: np.ndarray) -> np.ndarray:
        """Every worker's rows, one after another. All workers must call it."""
        if self.workers == 1:
            return rows
        # As int64 with a spare row: not every type has a collective, nor has an empty tensor.
        width = rows[:1].itemsize * int(np.prod(rows.shape[1:]))
        words = np.zeros([len(rows) + 1, -(-width // 8) + 1], np.int64)
        words[1:, 0] = 1
        words[1:, 1:].view(np.uint8)[:, :width] = (
            np.ascontiguousarray(rows).view(np.uint8).reshape(len(rows), width)
        )
        parts = [tf.constant(words), *[tf.constant(words[:1])] * (self.count - 1)]
        words = self.strategy.gather(self.spread(parts), axis=0).numpy()
        data = words[words[:, 0] == 1, 1:].view(np.uint8)[:, :width]
        return np.ascontiguousarray(data).view(rows.dtype).reshape(-1, *rows.shape[1:])

    @contextlib.contextmanager
    def uncounted(self, model: Model, idle: Sequence[int]) -> Iterator[None]:
        """Undo what the `idle` replicas add to the metrics. Each has its own copy of them."""
        before = {id(copy): copy.read_value() for copy in self._metric_copies(model, idle)}
        yield
        for copy in self._metric_copies(model, idle):
            copy.assign(before.get(id(copy), tf.zeros_like(copy)))

    @contextlib.contextmanager
    def weighted(self, model: Model, shares: Sequence[float]) -> Iterator[None]:
        """Make each output's loss count for each replica's share of a full batch."""
        short = {replica: share for replica, share in enumerate(shares) if share not in (0, 1)}

        def sums() -> Iterator[tuple[tf.Variable, tf.Variable, float]]:
            for total, count in keras_lanes.unweighted_losses(model) if short else ():
                for replica, share in short.items():
                    yield _copy_on(replica, total), _copy_on(replica, count), share

        before = {id(each): each.read_value() for *pair, _ in sums() for each in pair}
        yield
        for total, count, share in sums():
            with tf.device(total.device):
                # A Keras that does weigh by the batch has added more than 1.
                added_one = count - before.get(id(count), 0.0) < 1.5
                for each in total, count:
                    start = before.get(id(each), 0.0)
                    each.assign(tf.where(added_one, start + (each - start) * share, each))

    def _metric_copies(self, model: Model, replicas: Sequence[int]) -> list[tf.Variable]:
        variables = keras_lanes.metric_variables(model) if replicas else []
        return [_copy_on(replica, each) for each in variables for replica in replicas]


def _copy_on(replica: int, variable: Any) -> tf.Variable:
    return getattr(variable, "values", [variable])[replica]
