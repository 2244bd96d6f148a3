"""What every transform promises."""

import dataclasses
import functools
import re

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.transforms.base import BatchTransform, Transform
from tests.device.gpu_kernels import gpu_problems
from tests.transforms.running import copies, keys, pictures, run

COUNT, HEIGHT, WIDTH = 12, 27, 31
IMAGES = pictures(COUNT, HEIGHT, WIDTH)
RANDOM = [
    gp.FlipLeftRight(),
    gp.FlipUpDown(),
    gp.Rotate(30),
    gp.Rotate90(),
    gp.Zoom(0.3),
    gp.Translate(0.2),
    gp.Shear(10, 10),
    gp.RandomCrop((HEIGHT, WIDTH), padding=3),
    gp.RandomResizedCrop(),
    gp.RandomIoUCrop((HEIGHT, WIDTH)),
    gp.Mosaic(),
    gp.Perspective(),
    gp.Elastic(),
    gp.Brightness(0.9),
    gp.Contrast((0, 5)),
    gp.Saturation((0, 9)),
    gp.Hue(0.5),
    gp.Grayscale(p=0.5),
    gp.Gamma(0.5),
    gp.Solarize((0.3, 0.7)),
    gp.Posterize((1, 6)),
    gp.Equalize(p=0.5),
    gp.AutoContrast(p=0.5),
    gp.CLAHE(tiles=3, p=0.5),
    gp.Sharpness((0, 30)),
    gp.GaussianBlur((0.3, 1)),
    gp.GaussianNoise(0.3),
    gp.Erase(),
    gp.OneOf(gp.Hue(0.3), gp.Rotate(20)),
    gp.Group(gp.FlipUpDown(p=1), gp.Contrast(0.5), p=0.5),
    gp.RandAugment(),
    gp.TrivialAugment(),
    gp.AutoAugment("cifar10"),
    gp.Brightness(shift=0.3),
    gp.Group(
        gp.Contrast(0.8, like="tensorflow"), gp.Saturation(0.8, like="tensorflow"), shuffle=True
    ),
    gp.MixUp(1.0),
    gp.CutMix(),
    gp.Lambda(tf.square, p=0.5),
]
# Each with its size, type and range.
FIXED = {
    gp.CenterCrop((20, 22)): ((20, 22), "float32", 0, 1),
    gp.Resize((40, 20)): ((40, 20), "float32", 0, 1),
    gp.Normalize(0.5, 0.25): ((HEIGHT, WIDTH), "float32", -2, 2),
    gp.ToRange(-1, 1): ((HEIGHT, WIDTH), "float32", -1, 1),
    gp.Standardize(): ((HEIGHT, WIDTH), "float32", -6, 6),
    gp.KeepTarget(): ((HEIGHT, WIDTH), "float32", 0, 1),
    gp.Cast("float16"): ((HEIGHT, WIDTH), "float16", 0, 1),
    gp.ChannelsFirst(): ((HEIGHT, WIDTH), "float32", 0, 1),
}
ALL = [*RANDOM, *FIXED]
COLOUR_ONLY = gp.Saturation | gp.Hue | gp.Grayscale | gp.RandAugment | gp.TrivialAugment | gp.OneOf
COLOUR_ONLY |= gp.AutoAugment


def each(transforms):
    return pytest.mark.parametrize("transform", transforms, ids=lambda it: type(it).__name__)


def is_planar(transform):
    return isinstance(transform, gp.ChannelsFirst)


def batch_of(image):
    return {"image": image, "label": np.arange(len(image)) % 3, "key": keys(len(image))}


def with_boxes(transforms, batch):
    """Only for the transforms that need them, since `CutMix` refuses them."""
    if not any(isinstance(it, gp.RandomIoUCrop | gp.Mosaic) for it in transforms):
        return batch
    return batch | {"boxes": tf.tile([[[6.0, 5, 24, 22]]], [tf.shape(batch["image"])[0], 1, 1])}


def traced(transforms, engine, image=IMAGES):
    """In a caller's function that knows no batch size, and for XLA is compiled."""
    augmenter = gp.Augmenter(*transforms, engine=engine, classes=3)
    whole = tf.TensorSpec([None], tf.int64)
    spec = {"image": tf.TensorSpec([None, *image.shape[1:]], image.dtype), "label": whole}
    step = tf.function(
        lambda it: augmenter(with_boxes(transforms, it)),
        jit_compile=engine == "xla",
        autograph=False,
    )
    return step.get_concrete_function(spec | {"key": whole})


def call(function, batch):
    return function({name: tf.constant(value) for name, value in batch.items()})["image"].numpy()


@functools.cache
def graph_of(transform):
    return traced([transform], "graph")


@functools.cache
def result_of(transform):
    return call(graph_of(transform), batch_of(IMAGES))


def eagerly(transform, image):
    return run([transform], with_boxes([transform], batch_of(image)), classes=3)["image"]


def test_every_public_transform_is_listed():
    public = [getattr(gp, name) for name in gp.__all__ if name[0].isupper()]
    kinds = {kind for kind in public if isinstance(kind, type) and issubclass(kind, Transform)}
    assert {type(it) for it in ALL} == kinds - {gp.ColorTransform, gp.GeometricTransform}


@each(ALL)
def test_shape_type_and_range(transform):
    size, dtype, low, high = FIXED.get(transform, ((HEIGHT, WIDTH), "float32", 0, 1))
    result, shape = result_of(transform), [3, *size] if is_planar(transform) else [*size, 3]
    assert (result.shape, result.dtype) == ((COUNT, *shape), dtype)
    assert graph_of(transform).structured_outputs["image"].shape[1:].as_list() == shape
    assert low - 1e-6 <= result.min() < result.max() <= high + 1e-6


@each(ALL)
def test_every_op_runs_on_a_gpu(transform):
    assert gpu_problems(graph_of(transform)) == []


@each(ALL)
def test_no_op_is_one_that_a_gpu_rounds_to_tf32(transform):
    graph = graph_of(transform).graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    assert [node.name for node in nodes if re.search(r"MatMul|Einsum|Conv\d", node.op)] == []


@each(ALL)
def test_engines_agree(transform):
    compiled = call(traced([transform], "xla"), batch_of(IMAGES))
    np.testing.assert_allclose(compiled, result_of(transform), atol=2e-5)


@each(ALL)
def test_each_sample_has_its_own_draws(transform):
    batch = batch_of(copies(IMAGES, COUNT))
    if isinstance(transform, BatchTransform | gp.Mosaic):
        batch["image"][-3:] = 0  # or all partners would look alike
    result = call(graph_of(transform), batch)[:-3]
    assert (result == result[0]).all() == (transform in FIXED) == transform._is_fixed


@each([it for it in ALL if not isinstance(it, BatchTransform | gp.Mosaic)])
def test_a_sample_does_not_depend_on_its_batch(transform):
    for rows in ([7], [9, 2, 4]):
        part = {name: np.asarray(value)[rows] for name, value in batch_of(IMAGES).items()}
        result = call(graph_of(transform), part)
        np.testing.assert_allclose(result, result_of(transform)[rows], atol=1e-6)


@each(ALL)
def test_an_empty_batch(transform):
    assert call(graph_of(transform), batch_of(IMAGES[:0])).shape == result_of(transform)[:0].shape


@each(RANDOM)
def test_p_of_zero_changes_nothing(transform):
    if isinstance(transform, gp.OneOf | gp.Group):
        never = type(transform)(*transform.transforms, p=0)
    else:
        never = dataclasses.replace(transform, p=0)
    np.testing.assert_allclose(eagerly(never, IMAGES), IMAGES / 255, atol=1e-6)
    assert np.abs(result_of(transform) - IMAGES / 255).max() > 0.1


@each(ALL)
def test_uint16_and_float_give_what_uint8_gives(transform):
    tolerance = 1e-3 if isinstance(transform, gp.Cast) else 2e-5
    for image in (IMAGES.astype(np.uint16) * 257, IMAGES / 255):
        np.testing.assert_allclose(eagerly(transform, image), result_of(transform), atol=tolerance)


@each([it for it in ALL if not isinstance(it, gp.GaussianNoise | gp.ChannelsFirst)])
def test_one_channel_is_like_three_equal_ones(transform):
    grey = IMAGES[..., :1]
    expected = call(graph_of(transform), batch_of(np.repeat(grey, 3, axis=-1)))[..., :1]
    np.testing.assert_allclose(eagerly(transform, grey), expected, atol=2e-5)


@each([it for it in ALL if not isinstance(it, gp.GaussianNoise | gp.ChannelsFirst)])
def test_four_channels_are_bands_or_refused(transform):
    grey = IMAGES[..., :1]
    bands = np.repeat(grey, 4, axis=-1)
    if isinstance(transform, COLOUR_ONLY) or "Saturation" in repr(transform):
        with pytest.raises(ValueError, match="needs grey or RGB images, but these have 4"):
            eagerly(transform, bands)
    else:
        expected = np.repeat(eagerly(transform, grey), 4, axis=-1)
        np.testing.assert_allclose(eagerly(transform, bands), expected, atol=2e-5)


@each(ALL)
def test_transforms_are_frozen_values(transform):
    with pytest.raises(dataclasses.FrozenInstanceError):
        transform.p = 0
    assert " at 0x" not in repr(transform)


@pytest.mark.parametrize("count", [0, 3])
def test_a_long_compiled_chain_on_deep_grey_images(count):
    chain = [gp.Elastic(), gp.TrivialAugment(), gp.GaussianBlur(0.6), gp.GaussianNoise()]
    chain += [gp.Erase(value="noise"), gp.OneOf(gp.MixUp(), gp.CutMix())]
    image = IMAGES[:count, ..., :1].astype(np.uint16) * 250
    compiled = call(traced(chain, "xla", image), batch_of(image))
    assert compiled.shape == image.shape
    np.testing.assert_allclose(compiled, run(chain, batch_of(image), classes=3)["image"], atol=1e-4)
