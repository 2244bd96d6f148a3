import numpy as np
import pytest
import tensorflow as tf

from gpupipe.tuning.consumers import check_model, consumer

IMAGES = np.random.default_rng(0).random((4, 6), np.float32)
BATCH = {"image": tf.constant(IMAGES), "label": tf.constant([0, 1, 1, 0])}


class Subclassed(tf.keras.Model):
    def __init__(self):
        super().__init__()
        layers = tf.keras.layers
        self.parts = [layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(2)]

    def call(self, x, training=False):
        normalise, drop, dense = self.parts
        return dense(drop(normalise(x, training=training), training=training))


class OwnSchedule(tf.keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1


def compiled(learning_rate=0.1):
    model = Subclassed()
    model(IMAGES)
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.Adam(learning_rate), loss, metrics=["accuracy"])
    return model


def state(model):
    metrics = [variable for metric in model.metrics for variable in metric.variables]
    return [v.numpy().tolist() for v in (*model.variables, *model.optimizer.variables, *metrics)]


def test_a_model_really_trains_and_is_put_back_even_after_ctrl_c():
    model = compiled()
    model.train_on_batch(BATCH["image"], BATCH["label"])
    before, optimizer = state(model), model.optimizer
    kernel = model.parts[-1].kernel.numpy()
    with pytest.raises(KeyboardInterrupt), consumer(model, None) as step:
        step(BATCH)
        assert (model.parts[-1].kernel.numpy() != kernel).any()
        raise KeyboardInterrupt
    assert model.optimizer is optimizer and state(model) == before


def test_a_fresh_optimizer_stays_fresh_and_the_model_still_fits():
    model = compiled(OwnSchedule())
    count, weights = len(model.optimizer.variables), model.get_weights()
    with consumer(model, None) as step:
        step(BATCH)
    np.testing.assert_equal(model.get_weights(), weights)
    assert len(model.optimizer.variables) == count
    history = model.fit(IMAGES, BATCH["label"].numpy(), verbose=0).history
    assert history.keys() == {"loss", "accuracy"} and int(model.optimizer.iterations.numpy()) == 1


def test_a_model_that_is_not_compiled_only_predicts():
    model = Subclassed()
    with pytest.raises(ValueError, match="no weights yet"):
        check_model(model)
    model(IMAGES)
    check_model(model)
    weights = model.get_weights()
    with consumer(model, None) as step:
        step({"image": BATCH["image"]})
        np.testing.assert_equal(model.get_weights(), weights)
