"""Small pictures, and a way to run transforms on them that compiles nothing."""

import dataclasses

import numpy as np
import tensorflow as tf
from scipy import ndimage

from gpupipe.base.draws import fold
from gpupipe.device.augmentation import Augmentation


def pictures(count=4, height=37, width=41, channels=3):
    """uint8, with shapes and grain, and a different range of values in each channel."""
    random = np.random.default_rng(0)
    shape = (count, height, width, channels)
    shapes = ndimage.gaussian_filter(random.normal(size=shape), (0, 3, 3, 0)) * 300
    middle = random.uniform(90, 160, (count, 1, 1, channels))
    return np.clip(middle + shapes + random.normal(0, 8, shape), 0, 255).astype(np.uint8)


def copies(image, count):
    return np.repeat(image[:1], count, axis=0)


def keys(count, seed=0):
    return fold(seed, tf.range(count, dtype=tf.int64))


def run(transforms, batch, classes=None, **settings):
    """The graph engine's ops, one by one. The contract test ties the engines to each other."""
    stage = dataclasses.replace(Augmentation.checked(transforms, **settings), classes=classes)
    tensors = {name: tf.constant(value) for name, value in batch.items()}
    result = stage.run({"key": keys(len(batch["image"]))} | tensors, fused=False)
    return {name: value.numpy() for name, value in result.items()}


def change(image, *transforms, **settings):
    return run(transforms, {"image": image}, **settings)["image"]
