import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from tests.transforms.running import change, pictures, run

IMAGES = pictures(2, 8, 10)


def test_normalize_uses_imagenets_numbers():
    expected = (IMAGES / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(change(IMAGES, gp.Normalize()), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_every_integer_survives_a_round_trip(dtype):
    white = np.iinfo(dtype).max
    image = np.arange(white + 1, dtype=dtype).reshape(1, 16, -1, 1)
    result = change(image, gp.ToRange(0, white), gp.Cast(dtype))
    assert result.dtype == dtype and (result == image).all()


def test_cast_saturates():
    result = change(np.float32([[[[0], [1]]]]), gp.ToRange(-9, 300), gp.Cast("uint8"))
    assert result.ravel().tolist() == [0, 255]


def test_lambda_may_change_the_channels():
    result = change(IMAGES, gp.Lambda(lambda it: tf.cast(it[..., :1], tf.float64)), gp.Equalize())
    assert (result.shape, result.dtype) == ((2, 8, 10, 1), np.float32)


def test_a_lambda_that_xla_cannot_compile_moves_to_the_graph_engine():
    root = gp.Lambda(lambda it: tf.numpy_function(np.sqrt, [it], tf.float32))
    augmenter = gp.Augmenter(root, gp.Sharpness(0))
    result = augmenter({"image": IMAGES}, seed=0)["image"]
    np.testing.assert_allclose(result, np.sqrt(IMAGES / 255), atol=1e-6)
    assert 'engine "graph"' in augmenter.explain() and "PyFunc" in augmenter.explain()
    with pytest.raises(RuntimeError, match="PyFunc"):
        gp.Augmenter(root, engine="xla")({"image": IMAGES})


def test_gradients_pass_through_a_compiled_chain():
    augmenter = gp.Augmenter(gp.Brightness((-0.5, -0.5)), gp.Lambda(tf.square))

    @tf.function(jit_compile=True)
    def slope(image):
        return tf.gradients(augmenter({"image": image}, seed=0)["image"], image)[0]

    np.testing.assert_allclose(slope(np.float32(IMAGES / 255)), IMAGES / 255 / 2, atol=1e-6)


@pytest.mark.parametrize(
    ("chain", "error", "message"),
    [
        ([gp.Lambda(lambda it: it[:, :4])], ValueError, "may change only the channels"),
        ([gp.Lambda(lambda it: it[:1])], ValueError, "may change only the channels"),
        ([gp.Lambda(lambda it: it[..., 0])], ValueError, "may change only the channels"),
        ([gp.Lambda(lambda it: it[..., :1], p=0.5)], ValueError, "only some samples"),
        ([gp.Lambda(lambda it: None)], TypeError, "returned NoneType"),
        ([gp.Lambda(lambda it: it > 0)], TypeError, "returned bool"),
        ([gp.Normalize(), gp.Hue(0.1)], ValueError, "Move Normalize after it"),
        ([gp.Cast("float16"), gp.Normalize()], ValueError, "must be the last"),
        ([gp.Cast("uint8")], ValueError, r"Put gp.ToRange\(0, 255\) before it"),
        ([gp.Normalize((0, 0), 1)], ValueError, "has 2 values, but the images have 3"),
    ],
)
def test_bad_chains(chain, error, message):
    with pytest.raises(error, match=message):
        change(IMAGES, *chain)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: gp.Lambda(3), TypeError, "takes a function"),
        (lambda: gp.Normalize(std=0), ValueError, "above 0"),
        (lambda: gp.ToRange(1, 1), ValueError, "low < high"),
        (lambda: gp.Cast("int32"), ValueError, "must be one of"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_target_is_scaled_only_when_asked_and_then_laid_out_like_its_image():
    image = pictures()
    batch = {"image": image, "target": 255 - image, "mask": image[..., 0]}
    assert run([gp.ToRange(-1, 1)], batch)["target"].dtype == np.uint8
    chain = [gp.ToRange(0, 255, target=True), gp.Normalize(127.5, 127.5, target=True)]
    result = run([*chain, gp.ChannelsFirst(), gp.Cast("float32")], batch)
    np.testing.assert_allclose(result["image"], image.transpose(0, 3, 1, 2) / 127.5 - 1, atol=1e-6)
    np.testing.assert_allclose(result["target"], -result["image"], atol=1e-6)
    np.testing.assert_array_equal(result["mask"], batch["mask"])
    with pytest.raises(ValueError, match="must be the last"):
        run([gp.ChannelsFirst(), gp.Normalize()], batch)
    with pytest.raises(ValueError, match="there is none here"):
        gp.from_arrays(image).batch(2).augment(*chain).build()
