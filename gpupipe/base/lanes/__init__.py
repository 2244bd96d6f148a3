"""What differs between TensorFlow versions, and every private name of TensorFlow's that we use.

`keras_lanes` does the same for Keras. It is a module apart because importing Keras takes a second.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

T = TypeVar("T")

HOST = "/device:CPU:0"

_CONTEXT = "tensorflow.python.eager.context"
_forked_after_start = False


def private(owner: Any, name: str) -> Any:
    """A private name of TensorFlow's or Keras's, which a new release is free to remove.

    `owner` is an object, or the name of a module.
    """
    try:
        return getattr(importlib.import_module(owner) if isinstance(owner, str) else owner, name)
    except (AttributeError, ImportError):
        where = owner if isinstance(owner, str) else type(owner).__name__
        raise RuntimeError(
            f"gpupipe needs {where}.{name}, which the installed TensorFlow "
            f"({tf.__version__}) or its Keras doesn't have. Upgrade gpupipe, or install the "
            "versions that docs/guides/setup.md lists as tested."
        ) from None


def eager_mode() -> contextlib.AbstractContextManager[None]:
    """A new thread needs this where `disable_eager_execution` was called."""
    return private(_CONTEXT, "eager_mode")()


def inside_xla() -> bool:
    """Whether the code being traced will be compiled, as in a `jit_compile=True` step."""
    if tf.executing_eagerly():
        return False
    is_compiled = private("tensorflow.python.ops.control_flow_util", "GraphOrParentsInXlaContext")
    return is_compiled(tf.compat.v1.get_default_graph())


def xla_barrier(values: tf.Tensor) -> tf.Tensor:
    """`values`, across which XLA fuses nothing."""
    return private("tensorflow.compiler.tf2xla.python.xla", "optimization_barrier")(values)[0]


def map_and_batch(dataset: tf.data.Dataset, function: Any, size: int) -> tf.data.Dataset:
    """The fused op, whose public name logs that it is deprecated. It drops a short last batch."""
    fused = private("tensorflow.python.data.experimental.ops.batching", "_MapAndBatchDataset")
    return fused(dataset, function, size, num_parallel_calls=1, drop_remainder=True)


def as_an_op(function: Any) -> Callable[..., list[tf.Tensor]]:
    """A concrete function from flat tensors to flat tensors, called as directly as an op is.

    Its own call spends longer on matching the arguments than a small batch takes to augment.
    """
    context = private(_CONTEXT, "context")()
    execute = private("tensorflow.python.eager", "execute")
    attributes = tuple(itertools.chain(*context.function_call_options.as_attrs().items()))
    captured, outputs = function.captured_inputs, len(function.outputs)

    def call(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return execute.execute(function.name, outputs, [*inputs, *captured], attributes, context)

    return call


def staying_put(results: T) -> T:
    """Return this from a traced function, and each result stays on the device of its last op.

    TensorFlow passes each through one more op, which it would put on the first GPU.
    """
    if not tf.executing_eagerly():
        add = private(tf.compat.v1.get_default_graph(), "_add_device_to_stack")
        add(lambda op: op.inputs[0].device if op.type == "Identity" else op.device)
    return results


def call_unchecked(function: Any, arguments: Any) -> Any:
    """Call a concrete function without matching the arguments against its signature.

    It is slower than `as_an_op`, but takes nested values, and an error names the user's line.
    """
    flat = tf.nest.flatten(arguments, expand_composites=True)
    return private(function, "_call_flat")(flat, function.captured_inputs)


def wants_determinism() -> bool:
    """Whether a GPU must give the same bits in every run."""
    asked = private("tensorflow.python.framework.config", "is_op_determinism_enabled")()
    return asked or "xla_gpu_deterministic_ops" in os.environ.get("XLA_FLAGS", "")


def read_exactly(path: str, offset: int, length: int) -> bytes:
    """Part of a file on any of TensorFlow's file systems. `GFile` would ask for 512 KiB."""
    opened = private("tensorflow.python.lib.io._pywrap_file_io", "BufferedInputStream")
    stream = opened(os.fsencode(path), max(length, 1))
    stream.seek(offset)
    return stream.read(length)


def in_v1_graph() -> bool:
    """Whether ops go to a graph for a `Session`, which can't capture eager tensors."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


@tf.autograph.experimental.do_not_convert
def eagerly(work: Callable[[], T]) -> T:
    """Run `work` now, even while a function or a TensorFlow 1 graph is being built."""
    refuse_forked_child()
    if tf.executing_eagerly() and not tf.distribute.has_strategy():
        return work()

    def outside_every_scope() -> T:
        with eager_mode():
            return work()

    # Graphs, strategies and device scopes are all thread-local.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(outside_every_scope).result()


@contextlib.contextmanager
def plain_shapes() -> Iterator[None]:
    """Make a shape's lengths `int` or None, also after `tf.compat.v1.disable_v2_behavior()`."""
    if isinstance(tf.TensorShape([1])[0], int):
        yield
        return
    tf.compat.v1.enable_v2_tensorshape()
    try:
        yield
    finally:
        tf.compat.v1.disable_v2_tensorshape()


class DatasetStep(NamedTuple):
    """The last step of a dataset."""

    kind: str  # such as "Shuffle" or "ParallelMap"
    inputs: list[tf.data.Dataset]
    graphs: list[tf.Graph]  # of the functions that it calls
    is_random: bool  # whether two passes, or two processes, may get something else from it


def step_of(dataset: tf.data.Dataset) -> DatasetStep:
    if type(dataset).__name__ == "DatasetV1Adapter":
        return step_of(private(dataset, "_dataset"))
    kind, own = type(dataset).__name__.strip("_").removesuffix("Dataset"), vars(dataset)
    is_random = own.get("_deterministic") == "false"
    if kind in ("Shuffle", "Random"):
        is_seeded = any(tf.get_static_value(private(dataset, n)) for n in ("_seed", "_seed2"))
        anew = own.get("_reshuffle_each_iteration" if kind == "Shuffle" else "_rerandomize")
        is_random = not is_seeded or bool(anew)
    graphs = [each.function.graph for each in private(dataset, "_functions")()]
    return DatasetStep(kind, private(dataset, "_inputs")(), graphs, is_random)


def memory_limit(device: str) -> int:
    """The bytes that TensorFlow may allocate on a device."""
    # Without the running configuration, this would open hidden cards and number all differently.
    running = private(_CONTEXT, "context")().config
    devices = private("tensorflow.python.client.device_lib", "list_local_devices")(running)
    return next(each.memory_limit for each in devices if each.name == device)


@contextlib.contextmanager
def graphs_that_ran() -> Iterator[list[Any]]:
    """At the block's end, the list holds the placed graphs of the functions that ran in it."""
    graphs: list[Any] = []
    private(_CONTEXT, "enable_graph_collection")()
    try:
        yield graphs
        functions = private(_CONTEXT, "export_run_metadata")().function_graphs
        graphs += [graph for function in functions for graph in function.partition_graphs]
    finally:
        private(_CONTEXT, "disable_graph_collection")()


def has_started() -> bool:
    """Whether TensorFlow has set up its devices and threads."""
    return getattr(private(_CONTEXT, "context_safe")(), "_context_handle", None) is not None


def is_forked_child() -> bool:
    return _forked_after_start


def refuse_forked_child() -> None:
    """A fork copies TensorFlow's thread pools without their threads, so any work would hang."""
    if _forked_after_start:
        raise RuntimeError(
            "This process was forked from one that had already used TensorFlow, which can't run "
            'here. Start it with multiprocessing.get_context("spawn") instead.'
        )


def _note_fork() -> None:
    global _forked_after_start
    _forked_after_start = has_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
