"""`loader.dataset()`, balanced class weights, and the traps around plain Keras."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from tests.training import keras_models as models
from tests.training.keras_models import IMAGES, LABELS, PIXELS, keras

JAX = Path(os.environ.get("GPUPIPE_JAX_PYTHON", "none/bin/python")).parents[1]
JAX_PACKAGES = [*JAX.glob("lib/python{}.{}/site-packages".format(*sys.version_info))]
ON_JAX = """
import sys
sys.path.append(sys.argv[1])
import keras, numpy as np, tensorflow as tf, gpupipe as gp
tf.config.threading.set_inter_op_parallelism_threads(1)  # no wait may need a second one
labels = np.arange(10) % 2
images = np.broadcast_to(np.uint8(255 * labels)[:, None, None, None], (10, 2, 2, 1))
pipeline = gp.from_arrays(images, labels).batch(4).augment(gp.ToRange(-1, 1))
data = pipeline.options(engine="graph").build().dataset()
model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.SGD(2.0), "binary_crossentropy")
history = model.fit(data, epochs=3, verbose=0).history
print(keras.backend.backend(), int(model.optimizer.iterations), history["loss"][-1] < 0.1)
"""


def shuffled(remainder="keep", **fields):
    pipeline = gp.from_arrays(IMAGES, LABELS, **fields).shuffle().batch(5, remainder)
    return pipeline.augment(gp.FlipLeftRight(), gp.Brightness(0.2)).options(engine="graph")


@pytest.fixture(scope="module")
def loader():
    loader = shuffled("pad", share=np.arange(13) % 4, name=list("abcdefghijklm")).build()
    return loader, loader.state()


def test_model_fit_reaches_the_weights_of_gp_fit(loader):
    plain, ours = models.classifier(), models.classifier()
    val = models.source().batch(8, "pad").options(engine="graph").build()
    data = models.rewind(*loader).dataset(sample_weight="share")
    assert len(data) == 3
    history = plain.fit(data, validation_data=val.dataset(), epochs=3, verbose=0).history
    assert (loader[0].state()["epoch"], loader[0].state()["step"]) == (3, 0)
    gp.fit(ours, models.rewind(*loader), sample_weight="share", epochs=3, verbose=0)
    models.assert_same_weights(plain, ours, atol=0)
    assert history["val_loss"][-1] == pytest.approx(models.losses(plain).mean(), rel=1e-5)


def test_each_pass_is_a_whole_new_epoch(loader):
    data, (loader, start) = loader[0].dataset(["index", {"text": "name"}], None), loader
    orders = [np.concatenate([b["index"] for b in loader.epoch(n)])[:13].tolist() for n in (0, 1)]

    def one_pass():
        return [n for ((index, _),) in data for n in index.numpy().tolist()]

    loader.restore(start)
    assert [one_pass(), one_pass()] == orders and orders[0] != orders[1]
    loader.restore(start)
    next(iter(data))
    loader.restore(loader.state())
    with pytest.warns(gp.PipelineWarning, match="starts over"):
        assert one_pass() == orders[0]
    with pytest.raises(ValueError, match="but got 'mask'"):
        loader.dataset(y="mask")


def test_an_endless_loader_says_so():
    data = shuffled("drop").repeat().build().dataset(y=None)
    assert data.cardinality() == tf.data.INFINITE_CARDINALITY
    assert data.element_spec.shape == (5, 4, 4, 3) and len(list(data.take(5))) == 5


@pytest.mark.skipif(not JAX_PACKAGES, reason="GPUPIPE_JAX_PYTHON has no JAX for this Python")
@pytest.mark.skipif(not hasattr(keras, "ops"), reason="needs Keras 3")
def test_keras_on_jax_learns_from_it_in_a_new_process():
    command, env = [sys.executable, "-c", ON_JAX, *JAX_PACKAGES], {"KERAS_BACKEND": "jax"}
    done = subprocess.run(command, env=os.environ | env, capture_output=True, timeout=300)
    assert done.stdout.split() == [b"jax", b"9", b"True"], done.stderr.decode()


def test_the_wrong_way_names_the_right_one(loader):
    with pytest.raises(ValueError, match=r"model\.fit\(loader\.dataset\(\)\)"):
        models.classifier().fit(loader[0], verbose=0)


def test_balanced_weights_are_scikit_learn_s():
    labels = np.repeat([0, 1, 3], [9, 3, 1])
    source = gp.from_arrays(IMAGES, labels).filter(lambda row: row["index"] > 0)
    model = models.Recorder()
    gp.fit(model, source.batch(16).build(), x="index", class_weight="balanced", verbose=0)
    np.testing.assert_allclose(model.trained()[0][2], [12 / 24] * 8 + [12 / 9] * 3 + [12 / 3])


def test_the_layer_takes_floats_that_run_to_255():
    model = models.classifier(first=[gp.AugmentLayer(gp.Normalize(0.5, 0.25))])
    expected = models.probabilities(model, (PIXELS - 0.5) / 0.25)
    np.testing.assert_allclose(model.predict(PIXELS * 255, verbose=0), expected, atol=1e-5)


@pytest.mark.k80
def test_an_estimator_without_the_wrapper_is_told_of_it(tmp_path):
    def model_fn(features, labels, mode):
        return tf.nn.conv2d(features["image"], tf.ones([1, 1, 3, 1]), 1, "SAME")

    with pytest.raises(TypeError, match=r"(?s)uint8.*gp\.wrap_model_fn"):
        tf.estimator.Estimator(model_fn, str(tmp_path)).train(gp.input_fn(shuffled()), steps=1)
