"""Each `tta` is the mean that NumPy's flips and turns give."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import gpupipe as gp
from tests.pictures import encode
from tests.transforms.running import pictures

IMAGES = pictures(3, 8, 8)
# Each view as quarter turns and then a mirror.
VIEWS = {
    "mirror": [(0, False), (0, True)],
    "flips": [(k, m) for k in (0, 2) for m in (False, True)],
    "dihedral": [(k, m) for k in range(4) for m in (False, True)],
}


@pytest.fixture(scope="module")
def model():
    image = keras.Input((8, 8, 3))
    fine = keras.layers.Conv2D(2, 3, padding="same", activation="tanh")(image)
    scores = keras.layers.Dense(4)(keras.layers.Flatten()(fine))
    return keras.Model(image, [fine, keras.layers.Conv2D(1, 2, 2)(fine), scores])


def by_hand(model, images, tta):
    def one(turns, mirrored):
        step = -1 if mirrored else 1
        *maps, scores = model(np.float32(np.rot90(images, turns, (1, 2))[:, :, ::step] / 255))
        return [*(np.rot90(each[:, :, ::step], -turns, (1, 2)) for each in maps), scores]

    return [np.mean(parts, 0) for parts in zip(*(one(*view) for view in VIEWS[tta]), strict=True)]


def assert_close(got, expected):
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


def built(pipeline):
    return pipeline.batch(2).options(engine="graph").build()


@pytest.mark.parametrize("tta", VIEWS)
def test_predict(model, tta):
    got = gp.predict(model, built(gp.from_arrays(IMAGES)), tta=tta, verbose=0)
    assert_close(got, by_hand(model, IMAGES, tta))


def test_the_exported_model(model, tmp_path):
    gp.export(model, built(gp.from_arrays(IMAGES, [*"bab"])), tmp_path, tta="dihedral")
    served = tf.saved_model.load(str(tmp_path))
    assert_close(
        served.serve([encode(it, "PNG") for it in IMAGES]), by_hand(model, IMAGES, "dihedral")
    )
    assert served.classes().numpy().tolist() == [b"a", b"b"]
    assert "images" in served.signatures["serving_default"].structured_input_signature[1]


def test_tiles_with_smaller_outputs_and_one_value_each(model):
    source = gp.from_arrays(np.hstack(IMAGES)[None]).decode(8, fit=gp.Patch())
    [got] = gp.predict_tiles(model, built(source), overlap=0, tta="flips")
    *maps, scores = by_hand(model, IMAGES, "flips")
    assert_close(got, [*map(np.hstack, maps), scores[None]])
    with pytest.raises(ValueError, match="tta="):
        gp.predict_tiles(model, built(source.augment(gp.FlipLeftRight(), views=2)), overlap=0)


def test_overlapping_tiles_start_on_a_small_outputs_cells():
    scan, pool = pictures(1, 20, 28), keras.layers.AveragePooling2D(4)
    model = keras.Sequential([keras.Input((8, 8, 3)), pool])
    [got] = gp.predict_tiles(model, built(gp.from_arrays(scan).decode(8, fit=gp.Patch())), 3)
    np.testing.assert_allclose(got, pool(np.float32(scan / 255))[0], atol=1e-5)


def test_channels_first_replicas_and_a_second_input():
    summed = tf.distribute.ReductionToOneDevice()
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], summed).scope():
        image, gain = keras.Input((3, 8, 8)), keras.Input((1, 1, 1))
        shifted = keras.layers.Lambda(lambda it: tf.roll(it[0], 1, 3) * it[1])([image, gain])
        model = keras.Model([image, gain], shifted)
    source = gp.from_arrays(IMAGES, gain=np.full((3, 1, 1, 1), 2.0)).augment(gp.ChannelsFirst())
    got = gp.predict(model, built(source), ["image", "gain"], tta="mirror", verbose=0)
    planes = IMAGES.transpose(0, 3, 1, 2) / 255
    np.testing.assert_allclose(got, np.roll(planes, 1, 3) + np.roll(planes, -1, 3), atol=1e-5)


def test_what_has_no_mean_is_refused(model):
    with pytest.raises(ValueError, match="square"):
        gp.predict(model, built(gp.from_arrays(IMAGES[:, :6])), tta="dihedral")
    with pytest.raises(ValueError, match="boxes or keypoints"):
        gp.predict(model, built(gp.from_arrays(IMAGES, boxes=np.ones((3, 1, 4)))), tta="mirror")
    flattened = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Reshape((64, 3))])
    with pytest.raises(ValueError, match="flattened map"):
        gp.predict(flattened, built(gp.from_arrays(IMAGES)), tta="mirror")


@pytest.mark.parametrize("is_first", [False, True])
def test_an_output_need_not_have_its_inputs_layout(is_first):
    shape, order = ((3, 8, 8), (2, 3, 1)) if is_first else ((8, 8, 3), (3, 1, 2))
    model = keras.Sequential([keras.Input(shape), keras.layers.Permute(order)])
    loader = built(gp.from_arrays(IMAGES).augment(*[gp.ChannelsFirst()] * is_first))
    expected = IMAGES if is_first else IMAGES.transpose(0, 3, 1, 2)
    got = gp.predict(model, loader, tta="dihedral", verbose=0)
    np.testing.assert_allclose(got, expected / 255, atol=1e-5)
