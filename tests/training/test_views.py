"""Test-time augmentation."""

import numpy as np
import pytest

import gpupipe as gp
from tests.pictures import photo
from tests.training import keras_models as models
from tests.training.keras_models import keras


def test_a_row_is_the_mean_of_its_sample_s_views():
    pipeline = models.source().shuffle().batch(5, "pad").options(engine="graph")
    loader, model = pipeline.augment(gp.Rotate90(), views=3).build(), models.classifier()
    expected = np.zeros((models.SAMPLES + 1, models.CLASSES))  # the padding goes to the last row
    for batch in loader.epoch(0):
        np.add.at(expected, batch["index"], models.probabilities(model, batch["image"].numpy()) / 3)
    np.testing.assert_allclose(gp.predict(model, loader, verbose=0), expected[:-1], atol=1e-6)
    with pytest.warns(gp.PipelineWarning, match="same draws on every call"):
        gp.predict(model, pipeline.augment(gp.Rotate90()).build(), verbose=0)


def test_maps_are_moved_back_into_the_frame_with_nothing_random():
    images = np.stack([photo(20, 28, n, blur=5) for n in range(3)])
    chain = gp.CenterCrop((16, 24)), gp.FlipLeftRight(), gp.Rotate(20)
    pipeline = gp.from_arrays(images).batch(3).augment(*chain, views=4, fill="edge")
    given = keras.Input((16, 24, 3))
    model = keras.Model(given, [given * 1, keras.layers.AveragePooling2D(2)(given)])
    whole, halved = gp.predict(model, pipeline.options(engine="graph").build(), verbose=0)
    plain = images[:, 2:-2, 2:-2] / 255
    assert np.abs(whole - plain).mean() < 0.003
    assert np.abs(halved - plain.reshape(3, 8, 2, 12, 2, 3).mean((2, 4))).mean() < 0.012
