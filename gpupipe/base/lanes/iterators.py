"""Stopping tf.data's background work, which TensorFlow has no call for."""

from __future__ import annotations

import gc
from typing import Any

import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.lanes import private

_OPS = "tensorflow.python.data.ops"


def end_all() -> None:
    """Point every live iterator at an empty dataset, which waits for its threads to end."""
    single = private(f"{_OPS}.iterator_ops", "OwnedIterator")
    shared = private(f"{_OPS}.multi_device_iterator_ops", "OwnedMultiDeviceIterator")
    names = {single: "_iterator_resource", shared: "_multi_device_iterator_resource"}
    for iterator in [each for each in gc.get_objects() if type(each) in names]:
        handle = getattr(iterator, names[type(iterator)], None)
        if handle is None or tf.is_symbolic_tensor(handle):
            continue
        with lanes.eager_mode(), tf.device(handle.device):
            if type(iterator) is shared:
                tf.raw_ops.MultiDeviceIteratorInit(
                    dataset=_empty(iterator), multi_device_iterator=handle, max_buffer_size=0
                )
            elif tf.DeviceSpec.from_string(handle.device).device_type == "CPU":
                tf.raw_ops.MakeIterator(dataset=_empty(iterator), iterator=handle)


def _empty(iterator: Any) -> tf.Tensor:
    dataset = tf.data.Dataset.from_generator(list, output_signature=iterator.element_spec)
    return tf.data.experimental.to_variant(dataset.take(0))
