"""Reading and remaking the steps of someone else's dataset, which TensorFlow keeps private."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from gpupipe.base.lanes import private

Dataset: TypeAlias = tf.data.Dataset

_STRUCTURE = "tensorflow.python.data.util.structure"
# The classes whose steps can be made again, by the name of the method that makes them.
_METHODS = {
    "_MapDataset": "map",
    "_ParallelMapDataset": "map",
    "_FlatMapDataset": "flat_map",
    "_InterleaveDataset": "interleave",
    "_ParallelInterleaveDataset": "interleave",
    "_FilterDataset": "filter",
    "_ShuffleDataset": "shuffle",
    "_BatchDataset": "batch",
    "_ParallelBatchDataset": "batch",
    "_PaddedBatchDataset": "padded_batch",
    "_UnbatchDataset": "unbatch",
    "CacheDataset": "cache",
    "_RepeatDataset": "repeat",
    "_TakeDataset": "take",
    "_SkipDataset": "skip",
    "_ShardDataset": "shard",
    "_PrefetchDataset": "prefetch",
    "_ZipDataset": "zip",
    "_ConcatenateDataset": "concatenate",
    "_OptionsDataset": "with_options",
    "_IgnoreErrorsDataset": "ignore_errors",
    "_AssertCardinalityDataset": "assert_cardinality",
    "_RestructuredDataset": "restructure",
}


def unwrapped(dataset: Dataset) -> Dataset:
    """The dataset that does the work behind a file reader or TensorFlow 1's interface."""
    own = vars(dataset)
    if any(each.__name__ == "DatasetV1Adapter" for each in type(dataset).__mro__):
        return unwrapped(private(dataset, "_dataset"))
    return unwrapped(own["_impl"]) if "_impl" in own else dataset


def method_of(dataset: Dataset) -> str | None:
    """The method that made the last step, if `remade` can make it again."""
    return _METHODS.get(type(dataset).__name__)


def inputs_of(dataset: Dataset) -> list[Dataset]:
    return list(private(dataset, "_inputs")())


def functions_of(dataset: Dataset) -> list[Any]:
    """The concrete functions that the last step calls."""
    return [each.function for each in private(dataset, "_functions")()]


def python_of(dataset: Dataset) -> Callable[..., Any]:
    """The function that was given to `map`."""
    return private(private(dataset, "_map_func"), "_func")


def setting_of(dataset: Dataset, name: str) -> Any:
    """An argument of the last step, such as "buffer_size", or None if it has none."""
    value = vars(dataset).get(f"_{name}")
    value = tf.get_static_value(value) if tf.is_tensor(value) else value
    return value.item() if hasattr(value, "item") else value


def lists_files(dataset: Dataset) -> bool:
    """Whether it is the list of names inside `Dataset.list_files`."""
    if inputs_of(dataset) or dataset.element_spec != tf.TensorSpec([], tf.string):
        return False
    graph = tf.compat.v1.GraphDef.FromString(private(dataset, "_as_serialized_graph")().numpy())
    return any("is_files" in node.attr and node.attr["is_files"].b for node in graph.node)


def remade(dataset: Dataset, inputs: Sequence[Dataset], **changes: int) -> Dataset:
    """The last step over other inputs, with other settings. No function is traced again."""
    own = {name.lstrip("_"): value for name, value in vars(dataset).items()}
    own |= {name: tf.constant(value, tf.int64) for name, value in changes.items()}
    method, first = method_of(dataset), inputs[0]
    if method in ("map", "flat_map", "interleave", "filter", "shuffle"):
        copy = object.__new__(type(dataset))
        vars(copy).update(vars(dataset), _input_dataset=first)
        vars(copy).update({f"_{name}": own[name] for name in changes})
        Dataset.__init__(copy, _step(dataset, method, first, own))
        return copy
    if method == "batch":
        calls = own.get("num_parallel_calls")
        ordered = {"true": True, "false": False}.get(own.get("deterministic", ""))
        return first.batch(own["batch_size"], own["drop_remainder"], calls, ordered)
    if method == "zip":
        return Dataset.zip(tf.nest.pack_sequence_as(own["datasets"], list(inputs)))
    if method == "padded_batch":
        shapes = tf.nest.map_structure(
            lambda spec: spec.shape[1:], dataset.element_spec, expand_composites=False
        )
        return first.padded_batch(
            own["batch_size"], shapes, own["padding_values"], own["drop_remainder"]
        )
    ways: dict[str | None, Callable[[], Dataset]] = {
        "cache": lambda: first.cache(own["filename"]),
        "repeat": lambda: first.repeat(own["count"]),
        "take": lambda: first.take(own["count"]),
        "skip": lambda: first.skip(own["count"]),
        "shard": lambda: first.shard(own["num_shards"], own["index"]),
        "prefetch": lambda: first.prefetch(own["buffer_size"]),
        "concatenate": lambda: first.concatenate(inputs[1]),
        "with_options": lambda: first.with_options(dataset.options()),
        "ignore_errors": lambda: first.ignore_errors(),
        "unbatch": lambda: type(dataset)(first),
        "restructure": lambda: type(dataset)(first, dataset.element_spec),
        "assert_cardinality": lambda: type(dataset)(first, own["expected_cardinality"]),
    }
    return ways[method]()


def _step(dataset: Dataset, method: str, first: Dataset, own: Mapping[str, Any]) -> tf.Tensor:
    ops = tf.raw_ops
    given = {"input_dataset": private(first, "_variant_tensor"), **private(dataset, "_common_args")}
    if method == "shuffle":
        names = ("buffer_size", "seed", "seed2", "reshuffle_each_iteration")
        given |= {name: own[name] for name in names}
        return ops.ShuffleDatasetV3(**given, seed_generator=ops.DummySeedGenerator())
    (function,) = functions_of(dataset)
    given["other_arguments"] = function.captured_inputs
    if method == "filter":
        return ops.FilterDataset(**given, predicate=function)
    given["f"] = function
    if (calls := own.get("num_parallel_calls")) is not None:
        order = own.get("deterministic")
        given |= {"num_parallel_calls": calls, "deterministic": order or "true"}
    if method == "map":
        given |= {name: own[name] for name in ("use_inter_op_parallelism", "preserve_cardinality")}
        return (ops.MapDataset if calls is None else ops.ParallelMapDatasetV2)(**given)
    if "cycle_length" not in own:
        return ops.FlatMapDataset(**given)
    given |= {"cycle_length": own["cycle_length"], "block_length": own.get("block_length", 1)}
    if calls is None:
        return ops.InterleaveDataset(**given)
    ahead = ("buffer_output_elements", "prefetch_input_elements")
    given |= {name: own.get(name, tf.data.AUTOTUNE) for name in ahead}
    return ops.ParallelInterleaveDatasetV4(**given)


def mapped_up_to(dataset: Dataset, function: Any, tensors: Sequence[tf.Tensor]) -> Dataset:
    """Run only as much of a step's concrete `function` as gives these tensors of its graph."""
    needed, waiting = set(), [tensor.op for tensor in tensors]
    while waiting:
        if (op := waiting.pop()) not in needed:
            needed.add(op)
            waiting += [tensor.op for tensor in op.inputs]

    def part(*element: Any) -> tuple[tf.Tensor, ...]:
        graph = tf.compat.v1.get_default_graph()
        function.add_to_graph(graph)
        flat = tf.nest.flatten(element, expand_composites=True)
        given = [*flat, *function.captured_inputs]
        copies = {own.name: each for own, each in zip(function.inputs, given, strict=True)}
        for op in function.graph.get_operations():
            if op in needed and op.type != "Placeholder":
                inputs = [graph.capture(copies[tensor.name]) for tensor in op.inputs]
                dtypes = [tensor.dtype for tensor in op.outputs]
                made = graph.create_op(op.type, inputs, dtypes, attrs=dict(op.node_def.attr))
                copies |= {a.name: b for a, b in zip(op.outputs, made.outputs, strict=True)}
        return tuple(copies[tensor.name] for tensor in tensors)

    return dataset.map(tf.autograph.experimental.do_not_convert(part))


def called_graph(op: tf.Operation, attribute: str, inputs: Sequence[tf.Tensor]) -> tf.Graph:
    """The graph of a function that an op calls with these inputs, such as a branch of a `cond`."""
    # The graph as it was traced knows the user's lines, which one made from its definition doesn't.
    gradients = getattr(getattr(op, "_gradient_function", None), "__self__", None)
    kept = {
        "f": getattr(gradients, "_func_graph", None),
        "then_branch": getattr(op, "_true_graph", None),
        "else_branch": getattr(op, "_false_graph", None),
    }
    if kept.get(attribute) is not None:
        return kept[attribute]
    graph_of = private("tensorflow.python.ops.control_flow_util_v2", "get_func_graph")
    return graph_of(op, [tensor.shape for tensor in inputs], op.get_attr(attribute).name)


def components(spec: Any) -> list[Any]:
    """The spec of each tensor that a step's function takes or gives for an element."""
    return private(_STRUCTURE, "get_flat_tensor_specs")(spec)


@contextlib.contextmanager
def noticing(notice: Callable[[Dataset], None]) -> Iterator[None]:
    """Call `notice` for each dataset that is made in the block, from the frame that makes it."""
    original = Dataset.__init__

    def noticed(self: Dataset, *arguments: Any, **more: Any) -> None:
        original(self, *arguments, **more)
        notice(self)

    Dataset.__init__ = noticed
    try:
        yield
    finally:
        Dataset.__init__ = original


def is_eager(dataset: Dataset) -> bool:
    return hasattr(private(dataset, "_variant_tensor"), "numpy")
