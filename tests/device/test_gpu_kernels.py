"""The graph walker catches what it should, and finds nothing in the graph engine."""

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.engines import compile_augmentation
from gpupipe.device.store import DeviceStore
from tests.device.gpu_kernels import gpu_problems


def problems_of(function, dtype, shape=(None, 6, 6, 3)):
    traced = tf.function(function, autograph=False)
    return gpu_problems(traced.get_concrete_function(tf.TensorSpec(shape, dtype)))


def antialias(x):
    return tf.image.resize(x, (6, 6), antialias=True)


def rows(x):
    return tf.shape(x)[0]


def late_in_a_loop(x):
    """The data reaches the int32 sum only in the second round."""

    def body(n, first, second):
        return n + 1, tf.cast(tf.reduce_sum(x), tf.int32), first + second

    return tf.while_loop(lambda n, *_: n < 3, body, (0, 0, 0))


@pytest.mark.parametrize(
    ("function", "dtype", "expected"),
    [
        (antialias, "float32", "ScaleAndTranslate has no GPU kernel"),
        (lambda x: tf.gather(x, [0]), "uint8", "GatherV2 has no GPU kernel for uint8"),
        (lambda x: x + x, "int32", "AddV2 keeps x, y, z in host memory"),
        (lambda x: tf.reshape(x, [-1]), "int32", "Reshape keeps output, tensor in host memory"),
        (lambda x: tf.range(rows(x)) * 2, "float32", "Mul keeps x, z in host memory"),
        (lambda x: tf.zeros(tf.cast(x[0, 0, 0], tf.int64)), "float32", "Fill keeps dims in host"),
        (lambda x: x @ np.eye(3, dtype="f4"), "float32", "rounds to TF32"),
        (lambda x: tf.einsum("bhwc,bhwd->bcd", x, x), "float32", "Einsum rounds to TF32"),
        (lambda x: tf.nn.conv2d(x, tf.ones([1, 1, 3, 3]), 1, "SAME"), "float32", "to TF32"),
        (lambda x: tf.function(antialias)(x), "float32", "ScaleAndTranslate has no"),
        (lambda x: tf.cond(rows(x) > 1, lambda: x, lambda: antialias(x)), "float32", "ScaleAnd"),
        (lambda x: tf.cond(x[0, 0, 0, 0] > 0, lambda: x, lambda: -x), "float32", "branches on"),
        (late_in_a_loop, "float32", "AddV2 keeps x, y, z in host memory"),
    ],
)
def test_each_kind_of_problem_is_caught(function, dtype, expected):
    assert any(expected in problem for problem in problems_of(function, dtype))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: x + x, "int64"),
        (lambda x: tf.gather(x, [0]), "float32"),
        (lambda x: tf.reshape(x, [rows(x) * 2, -1]), "float32"),
        (lambda x: x + tf.cast(tf.range(300)[:3] * 2, tf.float32), "float32"),
        (lambda x: x @ np.eye(3), "float64"),
        (lambda x: tf.function(tf.reshape)(x, [rows(x) * 2, -1]), "float32"),
        (lambda x: tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, -y), (0, x)), "float32"),
    ],
)
def test_shapes_constants_and_real_kernels_pass(function, dtype):
    assert problems_of(function, dtype) == []


EXACT = (gp.FlipLeftRight(), gp.FlipUpDown(), gp.Rotate90(), gp.RandomCrop(8, 2, p=0.5))
SMOOTH = (
    gp.CenterCrop(8),
    gp.RandomResizedCrop(7, p=0.5),
    gp.Resize((5, 6)),
    gp.Rotate(10, p=0.5),
    gp.Zoom(0.1),
    gp.Translate(0.1),
    gp.Shear(5, 5),
    gp.Perspective(p=0.5),
)


def stage_problems(transforms, count=None, image="uint8", targets=None, **options):
    specs = {"image": ([9, 11, 3], image), "key": ([], "int64"), **(targets or {})}
    batch = {name: tf.TensorSpec([count, *shape], dtype) for name, (shape, dtype) in specs.items()}
    run = compile_augmentation(Augmentation.checked(transforms, **options), "graph")
    return gpu_problems(run.get_concrete_function(batch))


@pytest.mark.parametrize(
    ("transforms", "count"), [(EXACT + SMOOTH, None), (EXACT, 64), ([gp.Elastic(p=0.5)], None)]
)
def test_all_geometry_and_targets_run_on_a_gpu(transforms, count):
    targets = {
        "mask": ([9, 11], "uint8"),
        "boxes": ([5, 4], "float32"),
        "box_labels": ([5], "int32"),
        "keypoints": ([5, 3], "float32"),
    }
    options = {"keypoint_pairs": [(0, 1)], "fill_value": (0, 0.5, 1)}
    assert stage_problems(transforms, count, targets=targets, **options) == []


@pytest.mark.parametrize("image", ["uint8", "uint16", "float16", "bfloat16", "float32", "float64"])
def test_every_type_of_image_runs_on_a_gpu(image):
    for transform in (gp.Zoom(0.1), gp.Perspective()):  # by the projective op, and by gathers
        assert stage_problems([transform], image=image, fill="edge") == []


MASK_TYPES = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64"]


@pytest.mark.parametrize("dtype", [*MASK_TYPES, "float16", "float32", "float64"])
@pytest.mark.parametrize(("channels", "fill"), [([], "constant"), ([2], "reflect")])
def test_every_type_of_mask_runs_on_a_gpu(dtype, channels, fill):
    targets = {"mask": ([9, 11, *channels], dtype)}
    assert stage_problems([gp.Zoom(0.1)], targets=targets, fill=fill) == []


@pytest.mark.parametrize(("coordinates", "labels"), [("float64", "int64"), ("int32", "int8")])
def test_other_types_of_coordinates_run_on_a_gpu(coordinates, labels):
    targets = {
        "boxes": ([5, 4], coordinates),
        "box_labels": ([5], labels),
        "keypoints": ([5, 2, 3], coordinates),
    }
    assert stage_problems([gp.FlipUpDown()], targets=targets, keypoint_pairs=[(0, 1)]) == []


def test_the_store_gathers_on_a_gpu():
    kinds = [*MASK_TYPES, "float32", "float64"]
    store = DeviceStore({kind: np.zeros((4, 3, 5), kind) for kind in kinds}, "/device:CPU:0")
    assert problems_of(store.gather, "int64", [None]) == []
