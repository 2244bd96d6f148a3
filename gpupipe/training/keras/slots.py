"""Values that last from one turn of a graph's loop to the next, each on a device of its own.

A loop's own values all pass through the first GPU, and a copy back from there waits for its work.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from gpupipe.base import lanes


class Slots:
    def __init__(self, specs: Any, devices: Any) -> None:
        """Both have one structure, which the values will have too."""
        self._specs = specs
        self._variables = lanes.eagerly(lambda: tf.nest.map_structure(_variable, specs, devices))

    def put(self, values: Any) -> None:
        def put(variable: tf.Variable, value: tf.Tensor) -> None:
            with tf.device(variable.device):
                variable.assign(value, read_value=False)

        tf.nest.map_structure(put, self._variables, values)

    def get(self) -> Any:
        def get(variable: tf.Variable) -> tf.Tensor:
            with tf.device(variable.device):
                return variable.read_value()

        return tf.nest.map_structure(get, self._variables)

    def take(self) -> Any:
        """The values, whose memory is then held here no longer."""
        values = self.get()
        self.put(tf.nest.map_structure(_nothing, self._specs, self._variables))
        return values


def _nothing(spec: tf.TensorSpec, beside: tf.Variable) -> tf.Tensor:
    with tf.device(beside.device):
        return tf.zeros([n or 0 for n in spec.shape], spec.dtype)


def _variable(spec: tf.TensorSpec, device: str) -> tf.Variable:
    with tf.device(device):
        zeros = tf.zeros([n or 0 for n in spec.shape], spec.dtype)
        return tf.Variable(zeros, trainable=False, shape=spec.shape)
