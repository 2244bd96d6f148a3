"""Getting Python's arrays and functions into a tf.data graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.lanes import HOST
from gpupipe.base.tracing import traced


def constant(values: np.ndarray | tf.Tensor) -> tf.Tensor:
    """`values` as a host tensor that traced functions refer to, instead of each copying it."""
    if tf.is_tensor(values):
        if not lanes.in_v1_graph():
            return values
        values = lanes.eagerly(values.numpy)  # type: ignore[union-attr]
    elif values.dtype.kind == "O":
        values = np.array([_as_bytes(text) for text in values], object)
    with tf.init_scope(), tf.device(HOST):
        return tf.constant(values)


def dataset(samples: tf.data.Dataset) -> tf.data.Dataset:
    """A dataset that the graph being built can use. A `Session` needs a copy of an eager one."""
    handle = tf.data.experimental.to_variant(samples)
    if not lanes.in_v1_graph() or tf.is_symbolic_tensor(handle):
        return samples
    definition = lanes.eagerly(
        lambda: tf.raw_ops.DatasetToGraphV2(input_dataset=handle, external_state_policy=1).numpy()
    )  # the policy lets a dataset's random ops through
    with tf.init_scope(), tf.device(HOST):
        # As a constant it would swell the graph, and be folded into something unreadable.
        fetched = tf.numpy_function(lambda: np.array(definition, object), [], tf.string)
        copy = tf.raw_ops.DatasetFromGraph(graph_def=fetched)
        return tf.data.experimental.from_variant(copy, samples.element_spec)


def _as_bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode("utf-8", "surrogateescape")


def call(
    method: Callable[..., Any], inputs: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec]
) -> list[tf.Tensor]:
    """Call a bound method from the graph, on copies of the inputs as NumPy values."""
    types = [spec.dtype for spec in specs]
    results = tf.numpy_function(_weakly(method), inputs, types, stateful=False)
    results = results if isinstance(results, list | tuple) else [results]
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    return list(results)


def visit(method: Callable[..., None], inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """An op that calls a bound method on the tensors themselves, so that none is copied."""
    return tf.py_function(_weakly(method), inputs, [])


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Older TensorFlow keeps callbacks for ever, so this one doesn't keep its object (and maybe
    gigabytes of pixels) alive. Whoever runs the graph must.
    """
    reference = weakref.WeakMethod(method)

    def forward(*values: Any) -> Any:
        alive = reference()
        if alive is None:
            # Usually only prefetching is left by now, and this error ends it without a log line.
            raise StopIteration("The gpupipe loader behind this dataset is gone. Keep a reference.")
        return alive(*values)

    return forward


def attempt(work: Callable[[Any], Any], value: Any, otherwise: Any) -> Any:
    """`work(value)`, or `otherwise` if one of its ops fails.

    Only a dataset can catch an error in a graph, which costs about a fifth of a JPEG's decoding.
    """
    tried = tf.data.Dataset.from_tensors(value).map(work).ignore_errors()
    return tried.concatenate(tf.data.Dataset.from_tensors(otherwise)).take(1).get_single_element()


def out_of_line(branch: Callable[[], Any]) -> Callable[[], Any]:
    """A branch of `tf.cond` that costs nothing until it is taken.

    Inline, the executor visits each op of an untaken branch for every sample, and every new
    iterator optimises them first.
    """
    return lambda: traced(branch, experimental_attributes={"_noinline": True})()


def blank(specs: Any) -> Any:
    """Zeros to match the specs, with nothing along the axes of unknown length."""
    return tf.nest.map_structure(lambda s: tf.zeros([n or 0 for n in s.shape], s.dtype), specs)


def without(entries: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if name not in names}
