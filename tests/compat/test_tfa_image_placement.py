"""What docs/tfa-image.md says about the host, read from TensorFlow's kernel registrations."""

import pytest
import tensorflow as tf

from gpupipe.compat import tfa_image
from tests.compat.cases import FIRST_CASES
from tests.device.gpu_kernels import gpu_kernel

CASE_OF = {case.function: case for case in FIRST_CASES}


def runs_on_gpu(op):
    kernel = gpu_kernel(op)
    if kernel is None:
        return False
    on_host = [arg.name in kernel.host_memory_arg for arg in op.op_def.output_arg]
    return not (on_host and all(on_host))


def is_bookkeeping(tensor):
    """A shape, a counter or a flag, which TensorFlow keeps on the host on purpose."""
    size = tensor.shape.num_elements()
    return not tensor.dtype.is_floating and size is not None and size <= 8


def host_ops(graph):
    found = set()
    for op in graph.get_operations():
        if op.type.endswith("While"):
            for part in ("cond", "body"):
                found |= host_ops(graph._get_function(op.get_attr(part).name).graph)
        elif op.type == "Const" or all(map(is_bookkeeping, op.outputs)):
            continue
        elif not runs_on_gpu(op):
            found.add(f"{op.type} {op.outputs[0].dtype.name}")
    return found


def traced(case, dtype):
    arrays = case.arrays
    arrays[:1] = [tf.cast(array, dtype) for array in arrays[:1]]
    return tf.function(case.bind(tfa_image), autograph=False).get_concrete_function(*arrays).graph


def usual_types(function):
    if function == "euclidean_dist_transform":
        return ["uint8"]
    takes_integers = not any(
        word in function for word in ("interpolate", "warp", "resampler", "transforms")
    )
    return ["float32", "uint8"] if takes_integers else ["float32"]


@pytest.mark.parametrize(
    ("function", "dtype"), [(name, dtype) for name in CASE_OF for dtype in usual_types(name)]
)
def test_no_pixel_is_computed_on_the_host(function, dtype):
    the_int32_result = {"Reshape int32", "Identity int32"}
    expected = the_int32_result if function == "connected_components" else set()
    assert host_ops(traced(CASE_OF[function], dtype)) == expected


@pytest.mark.parametrize(
    ("function", "dtype", "op"),
    [
        ("median_filter2d", "int32", "MirrorPad int32"),
        ("median_filter2d", "int64", "MirrorPad int64"),
        ("connected_components", "int32", "Equal bool"),
    ],
)
def test_the_documented_exceptions_are_real(function, dtype, op):
    assert op in host_ops(traced(CASE_OF[function], dtype))
