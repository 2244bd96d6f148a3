"""How each tensor of a dataset's elements is computed, through all stages and nested functions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from gpupipe.base import graphs, lanes
from gpupipe.base.lanes import datasets
from gpupipe.tuning.handwritten import places
from gpupipe.tuning.handwritten.stages import Stage

DECODING = re.compile(r"Decode(Jpeg|AndCropJpeg|Png|Image|Bmp|Gif|WebP)")
_OTHER_ORIGINS = {"DecodeRaw", "DecodePaddedRaw", "ParseTensor"}
_GIVES_ANYTHING = {"Source", "ParseExampleV2", "ParseSingleExample", *graphs.PYTHON_OPS}
_OF_SHAPE_ONLY = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
DRAWING = re.compile(
    r"(Stateless)?(Random(?!Get|Dataset)|TruncatedNormal|Multinomial|SampleDistortedBoundingBox)"
)
_STATE = {"RngReadAndSkip", "ReadVariableOp"}  # what seeds a generator's or a Keras layer's draws
_FEWEST_PIXELS = 64


@dataclass(eq=False)
class Value:
    """One tensor. Its flags follow from its inputs', so no walk is needed to read them."""

    kind: str  # the op's type, or "Source", "Passed" between stages, or "Merge" after a branch
    inputs: Sequence[Value]
    dtype: tf.DType
    shape: tf.TensorShape
    stage: Stage
    op: tf.Operation | None = None
    outer: tf.Operation | None = None  # the op in the stage's own function that it is, or is in
    in_loop: bool = False
    depth: int = field(init=False)  # more than any input's
    has_pixels: bool = field(init=False)
    is_random: bool = field(init=False)
    is_draw: bool = field(init=False)
    has_state: bool = field(init=False)

    def __post_init__(self) -> None:
        self.depth = 1 + max((each.depth for each in self.inputs), default=0)
        inputs = self.inputs if self.kind not in _OF_SHAPE_ONLY else ()
        self.has_state = self.kind in _STATE or any(each.has_state for each in inputs)
        self.is_random = any(each.is_random for each in inputs)
        self.is_draw = self.kind == "RandomSource" or bool(
            DRAWING.match(self.kind)
            and (not self.kind.startswith("Stateless") or self.is_random or self.has_state)
        )
        self.is_random |= self.is_draw
        self.has_pixels = self._is_origin() or any(each.has_pixels for each in inputs)

    def _is_origin(self) -> bool:
        if DECODING.match(self.kind) or self.kind in _OTHER_ORIGINS:
            return True
        if self.kind not in _GIVES_ANYTHING or self.dtype in (tf.string, tf.variant, tf.resource):
            return False
        own = self.shape[int(self.stage.is_batched) :] if self.shape.rank else self.shape
        return own.rank is None or own.rank >= 2 or (own.num_elements() or 0) >= _FEWEST_PIXELS

    @property
    def is_picture(self) -> bool:
        rank = self.shape.rank
        return self.has_pixels and (rank is None or rank - self.stage.is_batched >= 2)

    @property
    def where(self) -> str:
        found = (places.of_op(op) for op in (self.op, self.outer) if op is not None)
        return str(next(filter(None, found), None) or self.stage.where)


def ancestors(
    values: Iterable[Value], through: Callable[[Value], bool] = lambda _: True
) -> list[Value]:
    """The values and all that they come from, but for what lies behind one not gone `through`."""
    seen: dict[Value, None] = {}
    waiting = list(values)
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen[value] = None
            waiting += value.inputs if through(value) and value.kind not in _OF_SHAPE_ONLY else ()
    return list(seen)


def flow_of(last: Stage) -> dict[Stage, list[Value]]:
    """The tensors of each stage's elements, in the order of `tf.nest.flatten`."""
    flow: dict[Stage, list[Value]] = {}
    for stage in last.upstream:
        specs = datasets.components(stage.dataset.element_spec)
        given = [value for each in stage.inputs for value in flow[each]]
        if stage.kind in ("map", "map_and_batch"):
            given = _through(stage.functions[0].graph, given, stage)
        elif stage.kind in ("concatenate", "directed_interleave"):
            given = flow[stage.inputs[-1]]
        if len(given) == len(specs) and "interleave" not in stage.call and stage.kind != "flat_map":
            made = [("Passed", [value]) for value in given]
        else:
            is_random = stage.kind == "random" and lanes.step_of(stage.dataset).is_random
            made = [("RandomSource" if is_random else "Source", [])] * len(specs)
        flow[stage] = [
            Value(kind, inputs, spec.dtype, spec.shape, stage)
            for (kind, inputs), spec in zip(made, specs, strict=True)
        ]
    return flow


def _through(
    graph: tf.Graph,
    arguments: Sequence[Value],
    stage: Stage,
    outer: tf.Operation | None = None,
    in_loop: bool = False,
) -> list[Value]:
    values = {own.name: given for own, given in zip(graph.inputs, arguments, strict=False)}
    for op in graph.get_operations():
        if not op.outputs or op.outputs[0].name in values:
            continue
        inputs = [values[tensor.name] for tensor in op.inputs]
        kind, sources = op.type, [inputs] * len(op.outputs)
        is_loop = kind.endswith("While")
        if names := _called(kind):
            skipped = int(kind.endswith("If"))  # its first input chooses the branch
            results = [
                _through(
                    datasets.called_graph(op, name, op.inputs[skipped:]),
                    inputs[skipped:],
                    stage,
                    outer or op,
                    in_loop or is_loop,
                )
                for name in names
            ]
            if all(len(each) >= len(op.outputs) for each in results):
                kind = "Merge"
                sources = [[*inputs[:skipped], *each] for each in zip(*results, strict=False)]
        for tensor, own in zip(op.outputs, sources, strict=False):
            values[tensor.name] = Value(
                kind, own, tensor.dtype, tensor.shape, stage, op, outer or op, in_loop
            )
    return [values[tensor.name] for tensor in graph.outputs]


def _called(kind: str) -> tuple[str, ...]:
    """The attributes in which an op names the functions that it calls."""
    return {
        "PartitionedCall": ("f",),
        "If": ("then_branch", "else_branch"),
        "While": ("body",),
    }.get(kind.removeprefix("Stateful").removeprefix("Stateless"), ())
