"""Reusing the memory of large results on a CPU.

The C library hands blocks over 32 MB straight back to the system, so each new batch that large
pays a page fault for every 4 kB, which can take longer than its augmentation. XLA overwrites a
variable in place when nothing else refers to its memory, and allocates when something still does.
The same goes for the values that XLA stores on the way, which it allocates as one block.
"""

from __future__ import annotations

import collections
import threading
from typing import Any

import tensorflow as tf

from gpupipe.base.tracing import traced
from gpupipe.transforms.base import Batch
from gpupipe.transforms.fusion import noting_stored

_LARGE = 32 << 20
_SLOTS = 5  # enough for a batch in use, the one before, two that wait and one being made
_SCRATCH = 3  # the most memory kept for stored values, in results


class Recycling:
    """Runs a compiled stage as it is, but puts the first large shape's images in old memory."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._outputs: dict[tuple[Any, ...], tf.TensorSpec] = {}
        self._slots: collections.deque[tf.Variable] = collections.deque()
        self._lock = threading.Lock()
        self._into = traced(_into, run, [], jit_compile=True)

    def __call__(self, batch: Batch) -> Batch:
        # No gradient flows through a variable, and only float images can be asked for one.
        differentiable = batch["image"].dtype.is_floating
        if differentiable or not tf.executing_eagerly() or tf.distribute.has_strategy():
            return self._run(batch)
        spec = self._output(batch)
        with self._lock:
            # The size is unknown where a training step has traced the stage for any batch size.
            large = _bytes(spec) > _LARGE
            if large and (not self._slots or spec.shape == self._slots[0].shape):
                if len(self._slots) < _SLOTS:
                    self._slots.append(
                        tf.Variable(tf.zeros(spec.shape, spec.dtype), trainable=False)
                    )
                else:
                    self._slots.rotate(-1)
                return self._into(self._slots[-1], batch) | {"image": self._slots[-1].value()}
        return self._run(batch)

    def _output(self, batch: Batch) -> tf.TensorSpec:
        image = batch["image"]
        kind = (*image.shape, image.dtype)
        if kind not in self._outputs:
            result = self._run.get_concrete_function(batch).structured_outputs["image"]
            self._outputs[kind] = tf.TensorSpec(result.shape, result.dtype)
        return self._outputs[kind]


def recycles(run: Any, image: tf.TensorSpec) -> bool:
    return isinstance(run, Recycling) and _bytes(image) > _LARGE


def _into(run: Any, scratch: list[tf.Variable], slot: tf.Variable, batch: Batch) -> Batch:
    with noting_stored() as stored:
        result = dict(run.python_function(batch))
    image = result.pop("image")
    slot.assign(image)
    graph = tf.compat.v1.get_default_graph()  # a value from inside a loop is out of reach
    large = [v for v in stored if v.graph is graph and 16 * _bytes(v) >= _bytes(image)]
    if _LARGE < sum(map(_bytes, large)) <= _SCRATCH * _bytes(image):
        if not scratch:
            with tf.init_scope(), tf.device(slot.device):
                scratch += [tf.Variable(tf.zeros(v.shape, v.dtype), trainable=False) for v in large]
        for variable, values in zip(scratch, large, strict=False):
            if (variable.shape, variable.dtype) == (values.shape, values.dtype):
                variable.assign(values)
    return result


def _bytes(values: Any) -> int:
    return (values.shape.num_elements() or 0) * values.dtype.size
