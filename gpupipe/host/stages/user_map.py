"""Running the function that was given to `Pipeline.map`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge, storage
from gpupipe.decoding.decoder import FRAME, join_views, split_views
from gpupipe.host.stages.base import Run, SampleStage, Setting
from gpupipe.plan.identity import describe
from gpupipe.plan.plan import Plan
from gpupipe.sources.labels import digest_column
from gpupipe.sources.reading import PROBLEM, Sample

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_RANDOM_OPS = re.compile(r"Random|TruncatedNormal|Multinomial|SampleDistortedBoundingBox")
_READING_OPS = re.compile(r"ReadFile|MatchingFiles|Restore|.*Dataset")


class Map(SampleStage):
    name = "map"
    _hidden: tuple[str, ...] = (PROBLEM, FRAME)  # from the function

    def __init__(self, plan: Plan, fn: Callable[[Sample], Any]) -> None:
        super().__init__(plan)
        self._fn = fn

    def work(self, sample: Sample, run: Run) -> Sample:
        has_target = self.plan.pair is not None
        views = split_views(bridge.without(sample, *self._hidden), self._views(), has_target)
        # Tracing with autograph lets users write `if` and `for` on tensors, as in `Dataset.map`.
        fn = self._fn
        function = tf.function(lambda view: _checked(fn(_Sample(view))))
        traced = function.get_concrete_function(
            tf.nest.map_structure(tf.TensorSpec.from_tensor, views[0])
        )
        self._inspect(traced.graph)

        def mapped() -> Sample:
            return join_views([traced(view) for view in views], has_target)

        kept = {name: sample[name] for name in ("index", "key", PROBLEM, FRAME) if name in sample}
        if PROBLEM not in sample:
            return mapped() | kept

        # The user's function must not meet the blank image that stands in for a bad sample.
        def blank() -> Sample:
            shapes = traced.structured_outputs
            zeros = {
                k: tf.zeros([n or 0 for n in v.shape or ()], v.dtype) for k, v in shapes.items()
            }
            return join_views([zeros] * len(views), has_target)

        return tf.cond(tf.equal(sample[PROBLEM], ""), mapped, blank) | kept

    def _views(self) -> int:
        """How many crops of the sample there are."""
        return (
            self.plan.augmentation.views
            if self.plan.defers_crop or self.plan.defers_patches
            else self.plan.crop_views
        )

    def _inspect(self, graph: tf.Graph) -> None:
        if self.recipe.service and calls_python(graph):
            raise ValueError(
                "options(service=...) can't be used here: map's function calls tf.py_function or "
                "tf.numpy_function, and a service's workers run no Python. Write it with "
                "TensorFlow ops, or leave the service out."
            )

    def describe(self, setting: Setting) -> str:
        return describe(self._fn)


class CachedMap(Map):
    """A function whose results are kept, and which therefore may draw nothing."""

    _hidden = (PROBLEM, FRAME, "key")
    # Once it is traced: a digest of all that it computes, or None if it reaches outside its graph.
    digest: str | None = None

    def _views(self) -> int:
        return self.plan.crop_views

    def _inspect(self, graph: tf.Graph) -> None:
        super()._inspect(graph)
        ops = {node.op for node in _nodes(graph)}
        # A generator or a Keras layer seeds a stateless op from a variable that it then advances.
        advances = ops & {"RngReadAndSkip", "AssignVariableOp", "AssignAddVariableOp"}
        seeded = {
            op for op in ops if advances and op.startswith("Stateless") and _RANDOM_OPS.search(op)
        }
        if draws := {*random_ops(graph), *seeded}:
            raise ValueError(
                f"map({describe(self._fn)}, cached=True) draws random numbers ({min(draws)}), "
                "which a cache would freeze. Leave cached out."
            )
        given, made = graph.structured_input_signature[0][0], graph.structured_outputs
        shape = made["image"].shape
        if self.plan.defers_crop and (shape.rank != 3 or shape[:2] != given["image"].shape[:2]):
            raise ValueError(
                f"map({describe(self._fn)}, cached=True) runs before the random crop, so it may "
                f"change only the channels, but it made {shape} of {given['image'].shape}."
            )
        self.digest = _digest(graph)

    def describe(self, setting: Setting) -> str:
        return f"{describe(self._fn)}, cached=True"


class _Sample(dict[str, tf.Tensor]):
    def __missing__(self, name: str) -> tf.Tensor:
        if name == "key":
            raise KeyError("A cached function gets no 'key': it would freeze one epoch's draws.")
        raise KeyError(name)


def calls_python(graph: tf.Graph) -> bool:
    return any(node.op in _PYTHON_OPS for node in _nodes(graph))


def random_ops(graph: tf.Graph) -> set[str]:
    return {node.op for node in _nodes(graph) if _RANDOM_OPS.match(node.op)}


def _nodes(graph: tf.Graph) -> Iterator[Any]:
    definition = graph.as_graph_def()
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def


def _digest(graph: tf.Graph) -> str | None:
    """Of the ops, their constants and the tensors that they capture."""
    plain = (tensor for tensor in graph.external_captures if tensor.dtype.is_numpy_compatible)
    values = [value for value in map(tf.get_static_value, plain) if value is not None]
    reaches_out = any(n.op in _PYTHON_OPS or _READING_OPS.match(n.op) for n in _nodes(graph))
    if reaches_out or len(values) < len(graph.external_captures):  # such as a variable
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


@tf.autograph.experimental.do_not_convert
def _checked(result: Any) -> Sample:
    if not isinstance(result, Mapping) or "image" not in result:
        got = f"the keys {sorted(result)}" if isinstance(result, Mapping) else type(result).__name__
        raise TypeError(
            f"map's function must return the sample's dict, with its image, but returned {got}. "
            'Write, for example: lambda s: {**s, "image": ...}'
        )
    return {name: tf.convert_to_tensor(value) for name, value in result.items()}
