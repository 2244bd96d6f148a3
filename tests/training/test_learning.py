"""Whole runs, in which a model has to learn something."""

import numpy as np
from numpy.testing import assert_allclose

import gpupipe as gp
from tests.training.keras_models import SPARSE, keras

layers = keras.layers


def test_a_small_cnn_learns_flowers_and_survives_saving(real_data, tmp_path):
    keras.utils.set_random_seed(0)
    train, validation = (
        gp.from_folder(real_data / "flowers").decode(24, fit="crop").cache().split(0.75)
    )
    train = train.shuffle().batch(30).augment(gp.FlipLeftRight(), gp.Rotate(15), gp.Normalize())
    validation = validation.batch(32, "pad").augment(gp.Normalize()).build()
    model = keras.Sequential([keras.Input((24, 24, 3))])
    for filters in (16, 32):
        model.add(layers.Conv2D(filters, 3, 2, use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.8))
        model.add(layers.ReLU())
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(5, "softmax"))
    model.compile(keras.optimizers.Adam(0.01), SPARSE, metrics=["accuracy"])
    given = {"validation_data": validation, "validation_freq": 15, "verbose": 0}
    history = gp.fit(model, train.build(), epochs=15, **given).history
    print(history["val_loss"], history["val_accuracy"])
    assert history["val_accuracy"][0] > 0.4  # chance is 0.2, give or take 0.04
    assert np.isfinite(history["val_loss"][0])
    model.save(tmp_path / "flowers.keras")
    loaded = keras.models.load_model(tmp_path / "flowers.keras")
    assert_allclose(
        gp.evaluate(loaded, validation, verbose=0)[0], history["val_loss"][0], rtol=1e-6
    )


def test_a_u_net_learns_masks_that_move_with_their_images():
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    masks = np.zeros([32, 16, 16], np.uint8)
    for mask, (top, left) in zip(masks, rng.integers(0, 9, [32, 2]), strict=True):
        mask[top : top + 7, left : left + 7] = 1
    images = (masks[..., None] * 140 + rng.integers(0, 100, [32, 16, 16, 3])).astype(np.uint8)
    source = gp.from_arrays(images, mask=masks)
    train = source.shuffle().batch(8).augment(gp.FlipUpDown(), gp.Rotate(90), mask_fill=255)

    image = keras.Input((16, 16, 3))
    fine = layers.Conv2D(8, 3, padding="same", activation="relu")(image)
    coarse = layers.Conv2D(8, 3, padding="same", activation="relu")(layers.MaxPooling2D()(fine))
    joined = layers.Concatenate()([fine, layers.UpSampling2D()(coarse)])
    model = keras.Model(image, layers.Conv2D(2, 1)(joined))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)
    model.compile(keras.optimizers.Adam(0.02), loss)
    gp.fit(model, train.build(), y="mask", class_weight={1: 2}, epochs=20, verbose=0)

    found = gp.predict(model, source.batch(32).build(), verbose=0).argmax(-1)
    print((found & masks).sum() / (found | masks).sum())
    assert (found & masks).sum() / (found | masks).sum() > 0.85
