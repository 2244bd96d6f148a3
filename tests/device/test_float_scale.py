"""Floats up to 255 and channels-first images, at the doors that no pipeline guards."""

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp

BYTES = np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype=np.uint8)


def augmented(images, *chain, compiled=False):
    augmenter = gp.Augmenter(*chain, engine="graph")
    call = tf.function(augmenter, jit_compile=True) if compiled else augmenter
    return np.asarray(call({"image": tf.constant(images)}, 0)["image"])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("white", [1, 255])
def test_floats_keep_their_scale_until_a_transform_sets_one(white, compiled):
    floats = (BYTES / 255 * white).astype(np.float32)
    brighter = augmented(floats, gp.Brightness((0.5, 0.5)), compiled=compiled)
    np.testing.assert_allclose(brighter, np.minimum(floats * 1.5, white), rtol=1e-5)
    centred = augmented(floats, gp.Normalize(0.5, 0.5), compiled=compiled)
    np.testing.assert_allclose(centred, BYTES / 127.5 - 1, atol=1e-5)


def test_any_other_scale_is_refused_or_left_to_a_lambda():
    centred = (BYTES / 127.5 - 1).astype(np.float32)
    with pytest.raises(ValueError, match="run from -1 to 1"):
        augmented(centred, gp.Brightness(0.1))
    assert np.isnan(augmented(centred, gp.Brightness(0.1), compiled=True)).all()
    later = augmented(BYTES.astype(np.float32), gp.Brightness((0, 0)), gp.Lambda(lambda x: x - 128))
    np.testing.assert_allclose(later, BYTES - 128.0, atol=1e-3)
    chain = gp.Lambda(lambda x: x / 255), gp.Brightness((0.5, 0.5))
    expected = np.minimum(BYTES / 255 * 1.5, 1)
    np.testing.assert_allclose(augmented(BYTES.astype(np.float32), *chain), expected, rtol=1e-5)


@pytest.mark.parametrize("channels", [1, 3, 4, 13])
def test_channels_first_is_refused_at_every_door(channels):
    images = np.zeros((2, channels, 32, 32), np.uint8)
    for door in (
        lambda: gp.from_arrays(images),
        lambda: augmented(images, gp.FlipLeftRight()),
        lambda: gp.AugmentLayer(gp.FlipLeftRight())(images, training=True),
    ):
        with pytest.raises(ValueError, match="channels-first"):
            door()
