"""Samples that live on the device, so that a step copies only their row numbers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.device import placement, words
from gpupipe.transforms.base import Batch


class DeviceStore:
    """Arrays of `[samples, ...]`, uploaded once to each device that asks for them."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: str) -> None:
        self.specs = {
            k: tf.TensorSpec(v.shape[1:], tf.as_dtype(v.dtype)) for k, v in arrays.items()
        }
        self._home = device
        with tf.device(placement.HOST):
            held = {name: tf.constant(words.of_array(array)) for name, array in arrays.items()}
        self._copies = {device: _variables(device, held)}

    def gather(self, rows: tf.Tensor) -> Batch:
        if lanes.in_v1_graph():
            raise ValueError(
                'cache("device") would be baked into a TensorFlow 1 graph. Use cache("memory").'
            )
        gathered = {
            name: tf.gather(held.value(), rows) for name, held in self._local_copy().items()
        }
        return {name: words.as_rows(each, self.specs[name]) for name, each in gathered.items()}

    def _local_copy(self) -> dict[str, tf.Variable]:
        scoped = tf.constant(0.0).device if tf.distribute.has_strategy() else ""
        device = placement.find_device(scoped) if scoped else self._home
        if device not in self._copies:
            home = self._copies[self._home]
            self._copies[device] = lanes.eagerly(lambda: _variables(device, home))
        return self._copies[device]


def _variables(device: str, values: Mapping[str, Any]) -> dict[str, tf.Variable]:
    """A graph's loop would copy a plain tensor to the first GPU, but leaves a variable in place."""
    with tf.device(device):
        return {
            name: tf.Variable(tf.identity(each), trainable=False) for name, each in values.items()
        }
