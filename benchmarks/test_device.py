"""The device stage alone: 64 uint8 images, from 256² to 224²."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from benchmarks.peers import others, tf_data

CROP = (gp.RandomResizedCrop(224), gp.FlipLeftRight())
COLOR = (gp.Brightness(0.2), gp.Normalize())
TURN = gp.Rotate(15)
K80_LANE = tf.__version__.startswith("2.14.")


@pytest.fixture(scope="module")
def images(photos):
    loader = gp.from_folder(photos).shuffle().decode(256).batch(64).build()
    return tf.identity(next(iter(loader.host_dataset()))["image"])  # on the GPU, if there is one


def ours(batch, *transforms, engine="xla"):
    augmenter = gp.Augmenter(*transforms, engine=engine)
    return lambda: (augmenter(batch, seed=step) for step in itertools.count())


def peer(stage, images):
    return lambda: map(stage, itertools.repeat(images))


@pytest.mark.skipif(K80_LANE, reason="the targets are the current lane's")
def test_against_peers(race, targets, images):
    contenders = {
        "gpupipe": ours({"image": images}, *CROP, TURN, *COLOR),
        "gpupipe, graph engine": ours({"image": images}, *CROP, TURN, *COLOR, engine="graph"),
        "one projective op": peer(tf_data.projective_op(crop=True), images),
        "Keras layers": peer(tf_data.keras_layers(crop=True), images),
        "Albumentations": others.albumentations(images.numpy()),
        "limit: crop, cast, scale": peer(tf_data.crop_cast_scale, images),
    }
    rates = race(others.installed(contenders), 1.5)
    least = {"one projective op": 7, "Keras layers": 10, "Albumentations": 2.5}
    targets({n: (rates["gpupipe"] / rates[n], least[n]) for n in least if n in rates})


@pytest.mark.skipif(not K80_LANE, reason="needs tensorflow-addons")
def test_against_addons(race, targets, images):
    engines = {e: ours({"image": images}, *CROP, TURN, *COLOR, engine=e) for e in ("xla", "graph")}
    rates = race(engines | {"tensorflow-addons": peer(tf_data.addons_chain(), images)})
    least = {"xla": 4, "graph": 1.7}
    targets({n: (rates[n] / rates["tensorflow-addons"], least[n]) for n in least})


@pytest.mark.skipif(K80_LANE, reason="the targets are the current lane's")
def test_against_ourselves(race, targets, images):
    batch, more = {"image": images}, (gp.Zoom(0.1), gp.Shear(5), gp.Translate(0.1))
    rates = race(
        {
            "general": ours(batch, *CROP, TURN, *COLOR),
            "no rotation": ours(batch, *CROP, *COLOR),
            "with a mask": ours(batch | {"mask": images[..., 0] // 64}, *CROP, TURN, *COLOR),
            "one transform": ours(batch, TURN),
            "six transforms": ours(batch, gp.RandomResizedCrop(), CROP[1], TURN, *more),
        },
        seconds=1.0,
    )
    targets(
        {
            "no rotation, against general": (rates["no rotation"] / rates["general"], 2),
            "six transforms, against one": (rates["six transforms"] / rates["one transform"], 0.9),
            "with a mask, against without": (rates["with a mask"] / rates["general"], 0.67),
        }
    )


def test_small_images_on_the_device(race, targets):
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 256, (50_000, 32, 32, 3), np.uint8), np.arange(50_000) % 10
    pipeline = gp.from_arrays(images, labels).shuffle().repeat().cache("device").batch(512)
    loader = pipeline.augment(gp.RandomCrop(32, padding=4), gp.FlipLeftRight()).build()
    dataset = tf_data.cached_small_images(images, labels, 512)
    rates = race({"gpupipe": lambda: loader, "tf.data": lambda: dataset})
    targets({"tf.data": (rates["gpupipe"] / rates["tf.data"], 10)})
