"""Telling whether a user's function still computes the same, so that its results may be reused."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import graphs, storage
from gpupipe.sources.labels import digest_column


def digest_of(graph: tf.Graph) -> str | None:
    """Of the ops, their constants and the tensors that they capture. None if that isn't all."""
    plain = (tensor for tensor in graph.external_captures if tensor.dtype.is_numpy_compatible)
    values = [value for value in map(tf.get_static_value, plain) if value is not None]
    if graphs.reaches_outside(graph) or len(values) < len(
        graph.external_captures
    ):  # such as a variable
        return None
    definition = graph.as_graph_def()
    functions = {function.signature.name: function for function in definition.library.function}

    def of_nodes(nodes: Any, outputs: Any) -> str:
        # An inner function's name counts the process's traces, so its contents stand in for it.
        for value in (value for node in nodes for value in node.attr.values()):
            for call in (value.func, *value.list.func):
                if (inner := functions.get(call.name)) is not None:
                    arguments = [each.name for each in inner.signature.input_arg]
                    call.name = of_nodes(inner.node_def, (arguments, sorted(inner.ret.items())))
        ops = [(n.name, n.op, [*n.input], sorted(map(_attribute, n.attr.items()))) for n in nodes]
        return storage.digest(repr((ops, outputs)))

    outputs = {name: tensor.name for name, tensor in graph.structured_outputs.items()}
    captured = (digest_column(np.atleast_1d(value)) for value in values)
    return storage.digest(of_nodes(definition.node, outputs), *captured)


def _attribute(item: tuple[str, Any]) -> bytes:
    name, value = item
    return (
        b"" if name.startswith("_") else name.encode() + value.SerializeToString(deterministic=True)
    )
