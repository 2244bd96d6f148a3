"""What a GPU would make of a graph, read from TensorFlow's kernel registry. It needs no GPU."""

import functools

import tensorflow as tf
from tensorflow.python.framework import kernels

# Where a tensor's values come from. Constants are folded before a graph runs.
CONSTANT, SHAPE, DATA = range(3)

_READS_SHAPE = {"Shape", "ShapeN", "Size", "Rank"}
_LARGEST_SHAPE = 16
_ROUNDS_TO_TF32 = ("MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv2dNative")


def gpu_problems(concrete_function):
    """A line for each op that a GPU can't run, runs in host memory, or rounds to TF32.

    The function's arguments and captures count as per-sample data. Arithmetic on shapes and
    constants may stay on the host.
    """
    graph = concrete_function.graph
    problems = {}
    _walk(graph, [DATA] * len(graph.inputs), problems)
    return list(problems)


def gpu_kernel(op):
    """The kernel that a GPU would run for the op and its types, or None."""
    return next((each for each in _gpu_kernels(op.type) if _fits(each, op)), None)


def _walk(graph, input_kinds, problems):
    """Add the graph's problems, and give the kinds of its results."""
    kinds = {tensor.name: kind for tensor, kind in zip(graph.inputs, input_kinds, strict=True)}
    # tf.function passes each result through an Identity, which is no work of the function's.
    results = {tensor.op.name for tensor in graph.outputs if tensor.op.type == "Identity"}
    for op in graph.get_operations():
        if op.type == "Placeholder":
            continue
        given = [kinds[tensor.name] for tensor in op.inputs]
        if _functions(op):
            made = _walk_call(op, given, problems)
        else:
            made = [_kind_of(tensor, given) for tensor in op.outputs]
            if DATA in given + made and op.name not in results:
                for problem in _op_problems(op, given, made):
                    problems[f"{op.type} {problem}: {op.name} in {graph.name}"] = None
        kinds |= {tensor.name: kind for tensor, kind in zip(op.outputs, made, strict=True)}
    return [kinds[tensor.name] for tensor in graph.outputs]


def _kind_of(tensor, given):
    if tensor.op.type in _READS_SHAPE:
        return SHAPE
    if tensor.op.op_def.is_stateful:
        return DATA
    kind, size = max(given, default=CONSTANT), tensor.shape.num_elements()
    return DATA if kind == SHAPE and (size is None or size > _LARGEST_SHAPE) else kind


def _functions(op):
    """The graphs that the op calls, by the name of their attribute."""
    return {
        name: [op.graph._get_function(function.name).graph for function in functions]
        for name, attr in op.node_def.attr.items()
        if (functions := [attr.func] if attr.HasField("func") else attr.list.func)
    }


def _walk_call(op, given, problems):
    called = _functions(op)
    if op.type.endswith("PartitionedCall"):
        return _walk(called["f"][0], given, problems)
    if op.type.endswith("While"):
        made = None
        while made != given:  # data spreads through the loop's variables, a round at a time
            made, given = given, list(map(max, given, _walk(called["body"][0], given, problems)))
        [choice] = _walk(called["cond"][0], given, problems)
    elif op.type.endswith(("If", "Case")):
        choice = given[0]
        branches = [_walk(each, given[1:], problems) for part in called.values() for each in part]
        made = [max(choice, *kinds) for kinds in zip(*branches, strict=True)]
    else:
        problems[f"{op.type} has no GPU kernel: {op.name} in {op.graph.name}"] = None
        return [DATA] * len(op.outputs)
    if choice == DATA:
        problems[f"{op.type} branches on data in host memory: {op.name} in {op.graph.name}"] = None
    return made


def _op_problems(op, given, made):
    types = ", ".join(dict.fromkeys(t.dtype.name for t in (*op.inputs, *op.outputs)))
    kernel = gpu_kernel(op)
    if kernel is None:
        yield f"has no GPU kernel for {types}"
        return
    names = _argument_names(op, op.op_def.input_arg) + _argument_names(op, op.op_def.output_arg)
    on_host = {
        name
        for name, kind, tensor in zip(names, given + made, (*op.inputs, *op.outputs), strict=True)
        # A variable's handle is always on the host, and says where its values are.
        if kind == DATA and name in kernel.host_memory_arg and tensor.dtype != tf.resource
    }
    if on_host:
        yield f"keeps {', '.join(sorted(on_host))} in host memory for {types}"
    if op.type.startswith(_ROUNDS_TO_TF32) and op.outputs[0].dtype in (tf.float32, tf.complex64):
        yield "rounds to TF32"


@functools.cache
def _gpu_kernels(op_type):
    """In the order of TensorFlow's preference. DEFAULT serves any device that has no better."""
    usable = [
        kernel
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
        if kernel.device_type in ("GPU", "DEFAULT") and kernel.label in ("", "JITCompiledKernel")
    ]
    return sorted(usable, key=lambda kernel: (kernel.device_type != "GPU", -kernel.priority))


def _fits(kernel, op):
    def allows(constraint):
        attr = op.node_def.attr[constraint.name]
        return set(attr.list.type or [attr.type]) <= set(constraint.allowed_values.list.type)

    return all(map(allows, kernel.constraint))


def _argument_names(op, arguments):
    """A name for each tensor: one argument may be a list of them."""

    def count(argument):
        if argument.number_attr:
            return op.get_attr(argument.number_attr)
        return len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else 1

    return [argument.name for argument in arguments for _ in range(count(argument))]
