"""RandAugment beside Keras's layer: 64 uint8 images of 224², two ops at 30% strength."""

import timeit

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp

keras = pytest.importorskip("keras", minversion="3.8")


def keras_rand_augment(images):
    # jit_compile=True is not an option: XLA has no kernel for the layer's geometry.
    layer = keras.layers.RandAugment(value_range=(0, 255), num_ops=2, factor=0.3, seed=0)
    layer.build(images.shape)
    graph = tf.function(lambda batch: layer(batch, training=True))
    return lambda: graph(images)


@pytest.mark.parametrize("engine", ["xla", "graph"])
def test_rand_augment_is_three_times_keras(benchmark, engine, images, keras_seconds):
    augmenter = gp.Augmenter(gp.RandAugment(num_ops=2, magnitude=9), engine=engine)
    benchmark.pedantic(augmenter, [{"image": images}, 0], rounds=5, warmup_rounds=1)
    ratio = keras_seconds / benchmark.stats["min"]
    benchmark.extra_info.update(keras_seconds=keras_seconds, times_keras=ratio)
    assert ratio >= 3


@pytest.fixture(scope="module")
def images():
    return tf.constant(np.random.default_rng(0).integers(0, 256, (64, 224, 224, 3), np.uint8))


@pytest.fixture(scope="module")
def keras_seconds(images):
    return min(timeit.repeat(keras_rand_augment(images), number=1, repeat=3))
