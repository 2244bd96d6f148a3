import json
from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import gpupipe as gp
from tests.training.keras_models import IMAGES, LABELS, PIXELS, SIDE, classifier, keras


@dataclass(frozen=True)
class Dim(gp.ColorTransform):
    factor: float

    def apply(self, image, draws):
        return image * self.factor


def is_flipped(images):
    """For each image; it must be the original or its mirror."""
    flipped = np.isclose(images, PIXELS[:, :, ::-1], atol=1e-6).all((1, 2, 3))
    assert_allclose(np.asarray(images)[~flipped], PIXELS[~flipped], atol=1e-6)
    return flipped


@pytest.mark.parametrize("jit", [False, True])
def test_training_draws_anew_for_each_sample_and_call(jit):
    layer = gp.AugmentLayer(gp.FlipLeftRight())
    call = tf.function(lambda: layer(tf.constant(IMAGES), training=True), jit_compile=jit)
    flips = np.array([is_flipped(call()) for _ in range(40)])
    assert flips.any(0).all() and not flips.all(0).any()
    assert (flips.any(1) & ~flips.all(1)).sum() > 30


def test_inference_keeps_only_what_is_fixed():
    layer = gp.AugmentLayer(
        gp.RandomCrop(2), gp.Group(gp.Brightness(0.9), gp.FlipUpDown()), gp.ToRange(-1, 1)
    )
    assert_allclose(layer(PIXELS), PIXELS[:, 1:3, 1:3] * 2 - 1, atol=1e-6)
    resized = gp.AugmentLayer(gp.RandomResizedCrop(8))(PIXELS, training=False)
    assert_allclose(resized, tf.image.resize(PIXELS, (8, 8)), atol=1e-5)


@pytest.mark.parametrize("jit", [False, True])
def test_a_model_with_it_trains_saves_and_loads(jit, tmp_path):
    layer = gp.AugmentLayer(gp.Rotate(30), Dim(0.5), gp.Normalize(), fill="reflect")
    model = classifier(first=[layer], jit_compile=jit)
    model.fit(PIXELS, LABELS, verbose=0)
    model.save(tmp_path / "model.keras")
    with pytest.raises((ValueError, TypeError), match="uses 'Dim'"):
        keras.models.load_model(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", custom_objects={"Dim": Dim})
    assert loaded.layers[0]._augmentation == layer._augmentation
    assert_allclose(loaded(PIXELS), model(PIXELS))


def test_replicas_draw_differently():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    layer = gp.AugmentLayer(gp.Brightness(0.5))
    run = tf.function(lambda x: strategy.run(layer, (x,), {"training": True}))
    assert not np.allclose(*strategy.experimental_local_results(run(PIXELS)))


def test_every_kind_of_argument_survives_json():
    choice = gp.OneOf(gp.Zoom(0.2), gp.Group(gp.Erase(), p=0.5), weights=[1, 3], p=0.9)
    layer = gp.AugmentLayer(
        gp.RandomResizedCrop(SIDE), choice, gp.RandAugment(), gp.Cast("float16"), fill_value=0.5
    )
    config = json.loads(json.dumps(layer.get_config()))
    assert gp.AugmentLayer.from_config(config)._augmentation == layer._augmentation
    with pytest.raises(ValueError, match="version 2"):
        gp.AugmentLayer.from_config(config | {"version": 2})
    with pytest.raises(ValueError, match="not a transform"):
        gp.AugmentLayer.from_config(config | {"transforms": [{"transform": "gp.Loader"}]})


def test_what_a_layer_cant_do_or_save():
    with pytest.raises(ValueError, match="no labels"):
        gp.AugmentLayer(gp.MixUp())
    with pytest.raises(ValueError, match="made with def"):
        gp.AugmentLayer(gp.Lambda(lambda image: image)).get_config()


def test_kerass_seed_holds_when_compiled():
    def drawn(seed):
        keras.utils.set_random_seed(seed)
        layer = gp.AugmentLayer(gp.Brightness(0.5))
        return tf.function(lambda x: layer(x, training=True), jit_compile=True)(PIXELS).numpy()

    first = drawn(1)
    assert (drawn(1) == first).all() and (drawn(2) != first).any()
