import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_equal

import gpupipe as gp
from gpupipe.loader import cursor_of
from tests.training import keras_models as tiny
from tests.training.keras_models import LABELS, SAMPLES, SIDE, classifier, keras, source

DEVICES = ["CPU:0", "CPU:1", "CPU:2"]


@pytest.fixture(scope="module")
def strategy():
    return tf.distribute.MirroredStrategy(DEVICES)


@tiny.mirrors
def test_replicas_augment_their_own_parts_and_train_as_one(strategy):
    loader = source().shuffle().batch(6, "drop").augment(gp.Rotate(30)).build()
    with strategy.scope():
        model = classifier()
    gp.fit(model, loader, epochs=2, verbose=0)
    alone = classifier()
    for n in range(2):
        for batch in loader.epoch(n):
            alone.train_on_batch(batch["image"], batch["label"])
    tiny.assert_same_weights(model, alone)

    (step,) = model.train_function._gpupipe_steps[cursor_of(loader).built.host].values()
    ((calls,),) = (each.values() for each in step.calls.values())
    operations = calls._traced[type(calls)._steps].graph.get_operations()
    stages = [op for op in operations if "augment" in str(op.node_def.attr["f"].func.name)]
    assert [op.device[-5:] for op in stages] == DEVICES


@tiny.mirrors
def test_a_last_batch_smaller_than_the_replicas_counts_once(strategy):
    loader = source().shuffle().batch(6, "pad").build()  # its last batch has one sample
    with strategy.scope():
        model = classifier(metrics=["sparse_categorical_accuracy"])
        normalized = classifier(first=[keras.layers.BatchNormalization()])
    expected = tiny.probabilities(model)
    figures = [tiny.losses(model).mean(), np.mean(expected.argmax(1) == LABELS)]
    assert_allclose(gp.evaluate(model, loader, verbose=0), figures, rtol=1e-5)
    assert_allclose(gp.predict(model, loader, verbose=0), expected, atol=1e-6)
    gp.fit(normalized, loader, verbose=0)
    assert all(np.isfinite(weight).all() for weight in normalized.get_weights())


def test_one_replica_compiles_and_builds_a_subclassed_model():
    class Unbuilt(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = keras.layers.Dense(3, "softmax")

        def call(self, x):
            return self.head(tf.reshape(x, [-1, SIDE * SIDE * 3]))

    with tf.distribute.MirroredStrategy(["CPU:1"]).scope():
        model = Unbuilt()
        model.compile("sgd", tiny.SPARSE, jit_compile=True)
    loader = source().batch(SAMPLES).options(device="CPU:0").build()
    history = gp.fit(model, loader, validation_data=loader, verbose=0).history
    assert_allclose(history["val_loss"], tiny.losses(model).mean(), rtol=1e-5)
    assert history["val_loss"] < history["loss"]


def free_ports(count):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports


@tiny.mirrors
def test_two_worker_processes(tmp_path):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.training.fit_worker", str(tmp_path)],
            cwd=Path(__file__).parents[2],
            env=os.environ
            | {
                "TF_CONFIG": json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": n}}
                )
            },
        )
        for n in range(2)
    ]
    try:
        assert [worker.wait(180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (json.loads((tmp_path / f"{n}.json").read_text()) for n in range(2))
    for own, other in zip(first.pop("seen"), second.pop("seen"), strict=True):
        assert sorted(own + other) == list(range(SAMPLES))
    assert_equal(first, second)
    model = classifier()
    assert not np.allclose(model.get_weights()[1], first["weights"][1])
    model.set_weights([np.array(weight) for weight in first["weights"]])
    assert_allclose(first["val_loss"], tiny.losses(model).mean(), rtol=1e-5)
    assert_allclose(first["predictions"], tiny.probabilities(model), atol=1e-6)
