"""What differs between the releases of Keras that are allowed."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import gpupipe as gp
from gpupipe.base import lanes
from gpupipe.base.lanes import keras_lanes
from tests.training import keras_models as tiny
from tests.training.keras_models import LABELS, PIXELS, SIDE, keras, source


def mirrored(devices):
    """Without collective ops, whose keys would clash with those of other tests' strategies."""
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


@pytest.fixture(scope="module")
def loader():
    return source(size=LABELS * 10.0).batch(6).options(engine="graph").build()  # 6, 6 and 1


@pytest.mark.parametrize(
    "devices",
    [[], pytest.param(["CPU:0", "CPU:1"], marks=tiny.mirrors)],
    ids=["alone", "mirrored"],
)
def test_each_outputs_loss_counts_each_sample_once(devices, loader):
    strategy = mirrored(devices) if devices else tf.distribute.get_strategy()
    with strategy.scope():
        image = keras.Input((SIDE, SIDE, 3))
        flat = keras.layers.Flatten()(image)
        model = keras.Model(image, [keras.layers.Dense(1, name=name)(flat) for name in "ab"])
        model.compile(keras.optimizers.SGD(0.0), ["mae", "mae"])
    outputs = [np.ravel(each) for each in model(PIXELS)]
    expected = [np.abs(each - LABELS * n).mean() for each, n in zip(outputs, (1, 10), strict=True)]
    history = gp.fit(model, loader, y=["label", "size"], validation_data=loader, verbose=0).history
    for prefix in "", "val_":
        assert_allclose(history[f"{prefix}loss"], sum(expected), rtol=1e-5)
        if "a_loss" in history:  # Keras 3.3 logs only the sum
            assert_allclose([history[f"{prefix}{n}_loss"][0] for n in "ab"], expected, rtol=1e-5)


@pytest.mark.skipif(
    not hasattr(getattr(keras, "config", None), "set_max_epochs"), reason="Keras is too old"
)
def test_the_limits_for_a_debugging_run(loader):
    model = tiny.Recorder()
    keras.config.set_max_epochs(2)
    keras.config.set_max_steps_per_epoch(1)
    try:
        with pytest.warns(gp.PipelineWarning, match="Limiting") as warned:
            tiny.record(loader, model, epochs=9, validation_data=loader)
    finally:
        keras.config.set_max_epochs(None)
        keras.config.set_max_steps_per_epoch(None)
    assert (len(model.trained()), len(model.tested())) == (2, 2)
    assert "epochs to 2" in str(warned[0].message)


def test_a_keras_that_cant_add_up_replicas_is_refused(loader, monkeypatch):
    monkeypatch.setattr(keras_lanes, "MIRRORS_WRONGLY", True)
    with mirrored(["CPU:0", "CPU:1"]).scope():
        model = tiny.classifier()
    with pytest.raises(RuntimeError, match=r"\.\[replicas\]"):
        gp.fit(model, loader, epochs=0)


def test_logs_are_read_only_for_a_callback_that_listens(loader, monkeypatch):
    ends, heard = [], []
    told = keras.callbacks.CallbackList.on_train_batch_end
    monkeypatch.setattr(
        keras.callbacks.CallbackList,
        "on_train_batch_end",
        lambda self, step, logs: (ends.append(step), told(self, step, logs)),
    )
    model = tiny.classifier()
    gp.fit(model, loader, verbose=0, callbacks=[keras.callbacks.EarlyStopping("loss")])
    assert ends == []
    gp.fit(model, loader, verbose=1)
    assert (ends[0], ends[-1]) == (0, 2)
    listener = keras.callbacks.LambdaCallback(on_train_batch_end=lambda n, logs: heard.append(n))
    gp.fit(model, loader, verbose=0, callbacks=[listener])
    assert heard == [0, 1, 2]


def test_a_release_without_a_private_name_gets_a_clear_message(loader, monkeypatch):
    for module in "tensorflow.python.gone", "tensorflow.python.eager.context":
        with pytest.raises(RuntimeError, match=f"needs {module}.name, .* Upgrade gpupipe"):
            lanes.private(module, "name")
    monkeypatch.setattr(keras_lanes, "BACK_UP", "_renamed")
    backup = keras.callbacks.BackupAndRestore("ram://never-written")
    with pytest.raises(RuntimeError, match=r"needs BackupAndRestore\._renamed"):
        gp.fit(tiny.classifier(), loader, verbose=0, callbacks=[backup])
