"""One worker of a cluster on loopback, which `TF_CONFIG` describes."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from tests.training.keras_models import SAMPLES, Crash, classifier, keras, source


class Seen(keras.metrics.Metric):
    """How often this worker has trained on each sample, which its weight gives away."""

    def __init__(self):
        super().__init__(name="seen")
        self.counts = self.add_weight(name="counts", shape=[SAMPLES], initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        if sample_weight is not None:
            index = tf.cast(tf.round((tf.reshape(sample_weight, [-1]) - 1) * 100), tf.int32)
            self.counts.assign_add(tf.reduce_sum(tf.one_hot(index, SAMPLES), 0))

    def reset_state(self):
        self.counts.assign(tf.zeros([SAMPLES]))

    def result(self):
        return tf.constant(0.0)


def main(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    worker = strategy.cluster_resolver.task_id
    with strategy.scope():
        metric = Seen()
        model = classifier(weighted_metrics=[metric])
    # With batches of 1, the second worker has no sample for the last step.
    marked = source(mark=1 + np.arange(SAMPLES) / 100)
    train = marked.shuffle().batch(1).augment(gp.FlipLeftRight()).build()
    validation = source().shuffle().batch(3).build()
    seen = []

    def look(logs):
        variable = metric.counts.value if hasattr(keras, "ops") else metric.counts
        seen.append(np.repeat(np.arange(SAMPLES), variable.values[0].numpy().astype(int)).tolist())

    def fit(*callbacks):
        backup = keras.callbacks.BackupAndRestore(
            str(folder / (f"backup-{worker}" if hasattr(keras, "ops") else "backup"))
        )
        callbacks = [backup, *callbacks]
        given = {"validation_data": validation, "sample_weight": "mark", "verbose": 0}
        return gp.fit(model, train, epochs=2, callbacks=callbacks, **given)

    watch = keras.callbacks.Callback()
    watch.on_test_begin = look
    with pytest.raises(KeyboardInterrupt):
        fit(watch, Crash(9))
    history = fit(watch)
    assert history.epoch == [1]
    with pytest.raises(ValueError, match=f"worker {worker} of 2"):
        gp.predict(model, source().shard(1 - worker, 2).batch(3).build())
    result = {
        "seen": seen,
        "loss": history.history["loss"],
        "val_loss": history.history["val_loss"][-1],
        "weights": [weight.tolist() for weight in model.get_weights()],
        "predictions": gp.predict(model, validation, verbose=0).tolist(),
    }
    (folder / f"{worker}.json").write_text(json.dumps(result))
    strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), None).numpy()  # leave together


if __name__ == "__main__":
    main(Path(sys.argv[1]))
