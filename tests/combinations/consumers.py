"""The ways to take a loader's batches. Each gives a function from nothing to the next epoch."""

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.loader import cursor_of


def arrays(batches):
    return [{name: np.asarray(value) for name, value in batch.items()} for batch in batches]


def names_of(loader):
    entries = cursor_of(loader).built.augmented_spec
    return {name: name for name, spec in entries.items() if spec.dtype != tf.string}


def by_loader(loader):
    return lambda: arrays(loader)


def by_jax(loader):
    pytest.importorskip("jax")
    return lambda: arrays(loader.jax())


def by_host_dataset(loader):
    dataset = loader.host_dataset()
    return lambda: arrays(map(loader.augmenter, dataset))


def by_dataset(loader):
    dataset = loader.dataset(names_of(loader), None)
    return lambda: arrays(batch for (batch,) in dataset)


def by_input_fn(loader, step=None):
    """For two replicas, so each step is two parts."""
    dataset = gp.input_fn(loader, step=step)(tf.distribute.InputContext(num_replicas_in_sync=2))
    return lambda: arrays(map(loader.augmenter, dataset))


def by_fit(loader):
    names, seen = names_of(loader), []

    def note(*values):
        seen.append(dict(zip(names, map(np.array, values), strict=True)))
        return np.float32(0)

    class Recorder(tf.keras.Model):
        def train_step(self, data):
            batch = data[0] if isinstance(data, tuple) else data
            values = [batch[name] for name in names]
            return {"loss": tf.reshape(tf.numpy_function(note, values, tf.float32), [])}

    model = Recorder()
    model.compile("sgd")

    def epoch():
        seen.clear()
        gp.fit(model, loader, names, None, verbose=0)
        return list(seen)

    return epoch


def predicted(loader, function, x, tta=None):
    class Function(tf.keras.Model):
        def call(self, inputs):
            return function(inputs)

    return gp.predict(Function(), loader, x, tta=tta, verbose=0)


CONSUMERS = {
    "loader": by_loader,
    "host_dataset": by_host_dataset,
    "dataset": by_dataset,
    "input_fn": by_input_fn,
    "fit": by_fit,
    "jax": by_jax,
}
