"""Calling the device stage: draws, shapes, graphs of every kind, placement and errors."""

import inspect
import traceback
import warnings

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import gpupipe as gp
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.augmenter import ROW, CheckedAugmenter
from gpupipe.device.store import DeviceStore
from tests.device.batches import ENGINES, augment, noise

CHAIN = (gp.Rotate(30), gp.FlipLeftRight())
IMAGES = noise(5, 7, 9)


def with_targets(count, boxes=2):
    return {
        "image": IMAGES[:count],
        "mask": IMAGES[:count, ..., 0],
        "boxes": np.tile(np.float32([1, 1, 6, 5]), (count, boxes, 1)),
        "box_labels": np.ones((count, boxes), np.int32),
        "keypoints": np.full((count, boxes, 3), 3, np.float32),
    }


@pytest.fixture(scope="module")
def expected():
    return augment(CHAIN, with_targets(5), seed=3)


def assert_same(result, expected, rows=slice(None)):
    assert result.keys() == expected.keys()
    for name, value in expected.items():
        assert np.asarray(result[name]).dtype == value.dtype
        np.testing.assert_allclose(result[name], value[rows], atol=1e-4, err_msg=name)


def test_draws_follow_the_seed_and_the_index_but_not_the_row_or_the_batch():
    augmenter = gp.Augmenter(*CHAIN, engine="graph")

    def run(index, seed=0):
        return augmenter({"image": IMAGES[[0] * len(index)], "index": index}, seed)["image"].numpy()

    first = run([10, 11, 12])
    assert len(np.unique(first, axis=0)) == 3
    np.testing.assert_allclose(run([12, 10]), first[[2, 0]], atol=1e-5)
    for seed in (1, -1, 2**32):
        assert len(np.unique(np.concatenate([first, run([10, 11, 12], seed)]), axis=0)) == 6


@pytest.mark.parametrize("kind", [np.int32, tf.constant, tf.Variable])
def test_any_integer_is_a_seed(kind, expected):
    assert_same(augment(CHAIN, with_targets(5), seed=kind(3)), expected)


def test_a_key_needs_no_seed_and_other_entries_pass_by():
    batch = {"image": IMAGES[[0, 0, 0]], "key": [7, 8, 7], "path": ["a", "b", "c"]}
    result = gp.Augmenter(*CHAIN, engine="graph")(batch)
    assert result.keys() == {"image", "path"} and result["path"] is batch["path"]
    assert len(np.unique(result["image"].numpy().round(4), axis=0)) == 2


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_white_is_exactly_one(dtype):
    white = np.full((1, 2, 2, 1), np.iinfo(dtype).max, dtype)
    assert (augment([gp.CenterCrop(1)], white, seed=None)["image"] == 1).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_batches_may_have_no_samples_and_samples_no_objects(engine, expected):
    assert_same(augment(CHAIN, with_targets(0), 3, engine), expected, slice(0))
    result = augment(CHAIN, with_targets(5, boxes=0), 3, engine)
    assert result["boxes"].shape == (5, 0, 4) and result["keypoints"].shape == (5, 0, 3)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("engine", ENGINES)
def test_it_runs_in_a_step_whose_batch_size_is_unknown(engine, compiled, expected):
    augmenter = gp.Augmenter(*CHAIN, engine=engine)
    specs = {k: tf.TensorSpec([None, *v.shape[1:]], v.dtype) for k, v in with_targets(1).items()}
    step = tf.function(augmenter.__call__, jit_compile=compiled, autograph=False)
    step = step.get_concrete_function(specs, tf.TensorSpec([], tf.int64))
    assert all(
        step.structured_outputs[k].shape.as_list() == v.shape.as_list() for k, v in specs.items()
    )
    batch = {name: tf.constant(value) for name, value in with_targets(4).items()}
    assert_same(step(batch, tf.constant(3, tf.int64)), expected, slice(4))
    assert ("compiled step" if compiled else f'engine "{engine}" (passed') in augmenter.explain()


def test_autograph_leaves_the_library_alone():
    def step(image):
        return gp.Augmenter(Witness())({"image": image}, 0)

    class Witness(gp.ColorTransform):
        def apply(self, image, draws):
            files.update(frame.filename for frame in traceback.extract_stack())
            return image

    files = set()
    tf.function(step, jit_compile=True).get_concrete_function(IMAGES)
    assert inspect.getfile(gp.Augmenter) in files  # a rewritten call runs from a scratch file


def test_a_function_nested_in_a_compiled_step_is_compiled_too(expected):
    augmenter = gp.Augmenter(*CHAIN, engine="graph")
    inner = tf.function(lambda image: augmenter({"image": image}, seed=3)["image"])
    got = tf.function(lambda image: inner(image), jit_compile=True)(IMAGES)
    np.testing.assert_allclose(got, expected["image"], atol=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_it_runs_in_a_tensorflow_1_graph(engine, expected):
    augmenter = gp.Augmenter(*CHAIN, engine=engine)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        image = tf.compat.v1.placeholder(tf.uint8, [None, 7, 9, 3])
        got = session.run(augmenter({"image": image}, seed=3)["image"], {image: IMAGES})
    np.testing.assert_allclose(got, expected["image"], atol=1e-4)


def devices_that_ran(work):
    """A result's `.device` can't be trusted, so this reads the graphs as they were placed."""
    context.enable_run_metadata()
    try:
        work()
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    nodes = [node for each in functions for graph in each.partition_graphs for node in graph.node]
    stage = [n for n in nodes if "Projective" in n.op or "augment" in n.attr["f"].func.name]
    return {node.device.rpartition("device:")[2] for node in stage}


@pytest.mark.parametrize("device", ["CPU:1", pytest.param("GPU:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("engine", "in_step"), [("graph", False), ("graph", True), ("xla", True)])
def test_the_ops_run_on_the_chosen_device(engine, in_step, device):
    augmenter = gp.Augmenter(gp.FlipUpDown(), engine=engine, device=device.lower())
    step = tf.function(lambda batch: augmenter(batch, 0)) if in_step else lambda b: augmenter(b, 0)
    assert devices_that_ran(lambda: step({"image": tf.constant(IMAGES)})) == {device}


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ENGINES)
def test_a_gpu_agrees_with_the_cpu(engine):
    chain = (gp.RandomResizedCrop(8), *CHAIN, gp.Perspective(), gp.Contrast(0.2), gp.Normalize())
    on_cpu = augment(chain, with_targets(5), device="CPU:0")
    assert_same(augment(chain, with_targets(5), engine=engine, device="GPU:0"), on_cpu)


@pytest.mark.parametrize("device", ["CPU:1", pytest.param("GPU:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_store_gives_back_every_bit(device, compiled):
    kinds = ["uint8", "uint16", "int32", "int64", "float16", "float32"]
    random = np.random.default_rng(0)
    arrays = {
        kind: random.integers(256, size=(4, 3, 5 * np.dtype(kind).itemsize), dtype="u1").view(kind)
        for kind in kinds
    }
    arrays["float16"] = np.nan_to_num(arrays["float16"])
    arrays |= {"flag": np.array([True, False, False, True]), "none": np.zeros((4, 0, 4), "f4")}
    gather = tf.function(DeviceStore(arrays, f"/device:{device}").gather, jit_compile=compiled)
    with tf.device(device):
        got = gather(tf.constant([3, 1, 3], tf.int64))
    for name, array in arrays.items():
        assert got[name].shape == array[:3].shape and got[name].dtype == array.dtype
        assert got[name].numpy().tobytes() == array[[3, 1, 3]].tobytes()


def test_row_numbers_stand_for_the_stored_samples(expected):
    store = DeviceStore(with_targets(5), "/device:CPU:0")
    augmenter = CheckedAugmenter(Augmentation(CHAIN), "graph", None, store=store)
    rows = tf.constant([4, 0], tf.int64)
    result = augmenter({ROW: rows, "index": rows}, seed=3)
    del result["index"]
    assert_same(result, expected, [4, 0])


@pytest.mark.parametrize(
    "transforms",
    [
        [gp.Resize(20)],
        [gp.Resize((64, 20))],
        [gp.RandomResizedCrop(8, scale=(0.5, 1)), gp.Rotate(20)],
        [gp.Zoom((-0.8, -0.6))],
        [gp.Resize(20), gp.Brightness(0.1), gp.Resize(64)],
    ],
)
def test_a_chain_that_always_shrinks_a_lot_warns_once(transforms):
    augmenter = gp.Augmenter(*transforms, engine="graph")
    with pytest.warns(gp.PipelineWarning, match=r"64 × 64 .* decode\(\) to a smaller") as caught:
        for seed in range(2):
            augmenter({"image": noise(1, 64, 64)}, seed)
    assert [each.filename for each in caught if each.category is gp.PipelineWarning] == [__file__]


@pytest.mark.parametrize(
    "transforms",
    [
        [gp.Resize(32), gp.Rotate(30)],
        [gp.CenterCrop(16), gp.Resize(10)],
        [gp.RandomResizedCrop(20)],
        [gp.Zoom((-0.8, -0.6), p=0.9)],
        [gp.Resize(10), gp.Resize(64)],
    ],
)
def test_other_chains_do_not_warn(transforms):
    with warnings.catch_warnings():
        warnings.simplefilter("error", gp.PipelineWarning)
        augment(transforms, noise(1, 64, 64))


class Flatten(gp.GeometricTransform):
    def matrix(self, draws, height, width):
        return [[1, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"image": IMAGES[0]}, {}, r"\[batch, height, width, channels\]"),
        ({"image": IMAGES.astype("int64")}, {}, "uint8, uint16 or float, but got .* int64"),
        ({"image": IMAGES[:, :0]}, {}, "known and above 0"),
        ({"image": [IMAGES[0], IMAGES[0, :3]]}, {}, "Give images one size"),
        ({"image": np.stack([IMAGES] * 3, 1)}, {"views": 2}, "views=2 on their second axis"),
        ({"mask": IMAGES[:, :5]}, {}, r"must match the images' \(5, 7, 9\)"),
        ({"mask": IMAGES[..., None]}, {}, "with or without channels"),
        ({"boxes": np.zeros((1, 2, 4))}, {}, "boxes must have a row for each"),
        ({"boxes": np.zeros((5, 4))}, {}, r"\[batch, count, 4\]"),
        ({"boxes": tf.ragged.constant([[[0.0] * 4], []])}, {}, "pad boxes and keypoints"),
        ({"box_labels": np.zeros((5, 2), "uint8")}, {}, "signed integers"),
        ({"box_labels": np.zeros((5, 3), "int32")}, {}, r"of shape \(5, 2\)"),
        ({"keypoints": np.zeros((5, 2, 2))}, {}, "x, y, visible"),
        ({"index": ["a"] * 5}, {}, "rename it"),
        ({"index": [1]}, {}, "decides each sample's draws"),
        ({"epoch": 3}, {"views": 2}, '"epoch" has no row for each sample'),
        ({}, {"keypoint_pairs": [(1, 2)]}, "names point 2, but there are only 2"),
        ({}, {"mask_fill": -1}, "Choose a value from 0 to 255"),
        ({"mask": IMAGES > 9}, {"mask_fill": 255}, "Choose a value from 0 to 1"),
        ({}, {"fill_value": 128}, "Divide it by 255"),
        ({}, {"fill_value": (0, 1)}, "fill_value has 2 values, but the images have 3"),
        ({}, {"fill": "wrap"}, "one of 'constant', 'reflect', 'edge'"),
        ({}, {"engine": "fast"}, "one of 'auto', 'xla', 'graph'"),
        ({}, {"device": "GPU:9"}, "isn't among this process's devices: /device:CPU:0"),
        ({}, {"seed": None}, "seed=step"),
    ],
)
def test_a_bad_batch_or_option_is_named(changes, options, message):
    with pytest.raises(ValueError, match=message):
        augment([gp.FlipUpDown()], with_targets(5) | changes, **options)


def test_other_mistakes_are_named():
    augmenter = gp.Augmenter(gp.FlipUpDown())
    with pytest.raises(TypeError, match="takes a dict"):
        augmenter(IMAGES)
    with pytest.raises(ValueError, match=r'needs an "image", but has only \[.images.\]'):
        augmenter({"images": IMAGES})
    for seed in (0.5, tf.constant(0.5), tf.constant([1, 2])):
        with pytest.raises(TypeError, match="seed must be"):
            augmenter({"image": IMAGES}, seed)
    with pytest.raises(ValueError, match="ensure_shape"):
        unknown = tf.TensorSpec([2, None, None, 3])
        tf.function(lambda image: augmenter({"image": image}, 0)).get_concrete_function(unknown)
    with pytest.raises(ValueError, match="determinant is 0"):
        augment([Flatten()], IMAGES)
