"""Run with KERAS_BACKEND=jax, which a process can't change once it has imported Keras."""

import sys

import keras
import numpy as np
import pytest

import gpupipe as gp
from tests.transforms.running import pictures

IMAGES, LABELS = pictures(14, 8, 8), np.arange(14) % 3
DATA = gp.from_arrays(IMAGES, LABELS).options(engine="graph")


def new_model(**options):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.BatchNormalization(),
        keras.layers.Flatten(),
        keras.layers.Dense(3, "softmax"),
    ]
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers])
    model.compile(keras.optimizers.SGD(0.01, 0.9), "sparse_categorical_crossentropy", **options)
    return model


def training():
    return DATA.shuffle().batch(4, "pad").augment(gp.FlipLeftRight()).build()


def assert_same_weights(one, other):
    for ours, theirs in zip(one.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


class Crash(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == (1, 2):
            raise KeyboardInterrupt


def main(folder):
    plain, weights = DATA.batch(4, "pad").build(), {0: 1.0, 1: 3.0, 2: 1.0}
    by_keras, model = new_model(), new_model(steps_per_execution=2)
    by_keras.fit(training().dataset(initial_epoch=0), epochs=2, class_weight=weights, verbose=0)
    options = {"epochs": 2, "class_weight": weights, "verbose": 0}
    history = gp.fit(model, training(), validation_data=plain, **options).history
    assert_same_weights(model, by_keras)
    loss = by_keras.evaluate(IMAGES / 255, LABELS, verbose=0)
    np.testing.assert_allclose(
        [history["val_loss"][-1], gp.evaluate(model, plain, verbose=0)], loss, 1e-4
    )
    views = [by_keras.predict(each / 255, verbose=0) for each in (IMAGES, IMAGES[:, :, ::-1])]
    np.testing.assert_allclose(gp.predict(model, plain, verbose=0), views[0], atol=1e-5)
    got = gp.predict(model, plain, tta="mirror", verbose=0)
    np.testing.assert_allclose(got, np.mean(views, 0), atol=1e-5)
    with pytest.raises(ValueError, match="the label 3"):
        gp.fit(model, gp.from_arrays(IMAGES, LABELS + 1).options(engine="graph").batch(4).build())

    def backup():
        return keras.callbacks.BackupAndRestore(folder, save_freq=1)

    with pytest.raises(KeyboardInterrupt):
        gp.fit(new_model(), training(), callbacks=[backup(), Crash()], **options)
    gp.fit(resumed := new_model(), training(), callbacks=[backup()], **options)
    assert_same_weights(resumed, by_keras)

    pool = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.AveragePooling2D(2)])
    tiles = gp.predict_tiles(
        pool, DATA.decode(4, fit=gp.Patch()).batch(9).build(), 2, tta="dihedral"
    )
    expected = IMAGES.reshape(14, 4, 2, 4, 2, 3).mean((2, 4)) / 255
    np.testing.assert_allclose(list(tiles), expected, atol=1e-5)

    keras.distribution.set_distribution(keras.distribution.DataParallel())
    gp.fit(parallel := new_model(), training(), **options)
    assert_same_weights(parallel, by_keras)


if __name__ == "__main__":
    main(sys.argv[1])
