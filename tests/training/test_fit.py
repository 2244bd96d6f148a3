import gc
import threading
import warnings
import weakref

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_equal
from tensorflow.python.eager import context

import gpupipe as gp
from gpupipe.loader import cursor_of
from tests.training import keras_models as tiny
from tests.training.keras_models import (
    CLASSES,
    IMAGES,
    LABELS,
    PIXELS,
    SAMPLES,
    SIDE,
    SPARSE,
    Crash,
    Recorder,
    classifier,
    iterate,
    keras,
    record,
    source,
)

WEIGHTS = np.linspace(0.5, 2, SAMPLES, dtype=np.float32)


@pytest.fixture(scope="module")
def shuffled():
    names = np.array([f"n{n}" for n in range(SAMPLES)])
    pipeline = source(name=names, weight=WEIGHTS).shuffle().batch(5).augment(gp.Rotate(30))
    loader = pipeline.build()
    return loader, loader.state()


@pytest.fixture
def train(shuffled):
    return tiny.rewind(*shuffled)


@pytest.fixture(scope="module")
def padded():
    return source().batch(5, "pad").build()


def train_by_keras(model, loader, epochs, **arguments):
    for n in range(epochs):
        for batch in loader.epoch(n):
            model.train_on_batch(batch["image"].numpy(), batch["label"].numpy(), **arguments)
    return model


@pytest.fixture(scope="module")
def reference(shuffled):
    return train_by_keras(classifier(), shuffled[0], 2)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.body = classifier()

    def call(self, x):
        return self.body(x)


class OwnStep(Subclassed):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, self(x)))
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"own": loss}


def functional():
    image = keras.Input((SIDE, SIDE, 3))
    return keras.Model(image, classifier()(image))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("make", "options"),
    [(classifier, {}), (functional, {"steps_per_execution": 2}), (Subclassed, {}), (OwnStep, {})],
)
def test_trains_as_keras_does_on_the_same_batches(make, options, jit, train, reference):
    model = make()
    model.compile("sgd", SPARSE, jit_compile=jit, **options)
    history = gp.fit(model, train, epochs=2, verbose=0)
    tiny.assert_same_weights(model, reference)
    assert history.epoch == [0, 1]
    assert list(history.history) == ["own" if make is OwnStep else "loss"]


@pytest.mark.parametrize("jit", [False, True])
def test_mixed_precision(jit, train, reference):
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        optimizer = keras.mixed_precision.LossScaleOptimizer(
            keras.optimizers.SGD(), initial_scale=8
        )
        model = classifier(optimizer=optimizer, jit_compile=jit)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    gp.fit(model, train, epochs=2, verbose=0)
    assert model(PIXELS).dtype == tf.float16
    tiny.assert_same_weights(model, reference, atol=1e-3)


@pytest.mark.parametrize("jit", [False, True])
def test_class_weight_is_kerass_and_spares_validation(jit, train, padded):
    model, weights = classifier(jit_compile=jit), {0: 1.0, 1: 5.0, 2: 0.5}
    history = gp.fit(model, train, class_weight=weights, validation_data=padded, verbose=0)
    tiny.assert_same_weights(model, train_by_keras(classifier(), train, 1, class_weight=weights))
    assert_allclose(history.history["val_loss"], tiny.losses(model).mean(), rtol=1e-5)


def test_a_field_weighs_samples_only_when_named(train):
    model = Recorder()
    gp.fit(model, train, "index", verbose=0)
    assert {len(step) for step in model.trained()} == {2}
    model = Recorder()
    gp.fit(model, train, "index", sample_weight="weight", class_weight={1: 3}, verbose=0)
    index, _, weight = map(np.concatenate, zip(*model.trained(), strict=True))
    assert_allclose(weight, (WEIGHTS * np.where(LABELS == 1, 3, 1))[index], rtol=1e-6)


def test_x_and_y_may_be_nested_or_absent(padded):
    model = Recorder()
    gp.evaluate(model, padded, x={"a": "image", "b": "index"}, y=None, steps=1, verbose=0)
    gp.evaluate(model, padded, x="index", y=["label", "index"], steps=1, verbose=0)
    first, second = model.tested()
    first, no_target, _ = keras.utils.unpack_x_y_sample_weight(first)
    assert no_target is None
    assert_allclose(first["a"], PIXELS[:5], atol=1e-7)
    assert_equal(second, (first["b"], [LABELS[:5], np.arange(5)]))


def test_epochs_are_the_loaders_and_a_second_fit_goes_on(train):
    assert_equal(record(train, epochs=2), iterate(train, 0, 1))
    assert_equal(record(train), iterate(train, 2))
    assert_equal(record(train, initial_epoch=1, epochs=2), iterate(train, 1))


def test_steps_per_epoch_cuts_one_stream(train):
    stream = iterate(train, 0, 1, 2)
    model = Recorder(steps_per_execution=3)
    assert_equal(record(train, model, steps_per_epoch=4, epochs=2), stream[:8])
    assert model.history.history["steps"] == [4, 8]
    assert_equal(record(train, steps_per_epoch=2, initial_epoch=2, epochs=4), stream[4:8])


def test_a_state_taken_in_a_callback_is_of_the_batches_trained_on(train):
    states = []
    keep = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: states.append(train.state())
    )
    whole = record(train, epochs=2, callbacks=[keep])
    train.restore(states[3])
    assert_equal(record(train, initial_epoch=1, epochs=2), whole[4:])
    train.restore(states[2])
    assert_equal(record(train), whole[3:])


def test_a_stream_of_unknown_length_and_an_endless_one():
    dataset = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).filter(
        lambda _, label: label > 0
    )
    endless = gp.from_dataset(dataset).repeat().batch(5).build()
    assert [len(index) for index, _ in record(endless, steps_per_epoch=3)] == [5, 3, 5]
    with pytest.raises(ValueError, match="steps_per_epoch"):
        record(endless)
    assert len(gp.predict(classifier(), endless, verbose=0)) == 8


def test_callbacks_are_called_as_keras_calls_them(padded):
    class Log(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.calls = []

    def note(name):
        def hook(self, *args, **kwargs):
            given = [*args, *kwargs.values()]
            self.calls.append((name, [sorted(a) if isinstance(a, dict) else a for a in given if a]))

        return hook

    for stage in ("train", "test", "epoch", "train_batch", "test_batch"):
        for name in (f"on_{stage}_begin", f"on_{stage}_end"):
            setattr(Log, name, note(name))
    ours, theirs = Log(), Log()
    given = {"epochs": 3, "initial_epoch": 1, "validation_freq": 2, "verbose": 0}
    gp.fit(classifier(), padded, validation_data=padded, callbacks=[ours], **given)
    arrays = {"batch_size": 5, "validation_data": (PIXELS, LABELS)}
    classifier().fit(PIXELS, LABELS, callbacks=[theirs], **arrays, **given)
    assert ours.calls == theirs.calls
    assert ours.params == theirs.params


def test_kerass_own_callbacks_and_validation_arrays(train, tmp_path):
    model, path = classifier(), str(tmp_path / "best.keras")
    callbacks = [
        keras.callbacks.EarlyStopping(min_delta=9, patience=1),
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 * (epoch == 0)),
        keras.callbacks.ModelCheckpoint(path),
    ]
    history = gp.fit(model, train, epochs=9, callbacks=callbacks, validation_data=(PIXELS, LABELS))
    assert_allclose(history.history["val_loss"], [tiny.losses(model).mean()] * 2, rtol=1e-5)
    tiny.assert_same_weights(keras.models.load_model(path), model)


def test_kerass_tensorboard_callback(train, tmp_path):
    pytest.importorskip("tensorboard")
    callback = keras.callbacks.TensorBoard(str(tmp_path), update_freq=1)
    gp.fit(classifier(), train, callbacks=[callback], verbose=0)
    (path,) = (tmp_path / "train").glob("events*")
    events = tf.compat.v1.train.summary_iterator(str(path))
    assert "epoch_loss" in {value.tag for event in events for value in event.summary.value}


@pytest.mark.parametrize("jit", [False, True])
def test_evaluate_and_predict_take_each_sample_once_in_source_order(jit, padded):
    model = classifier(metrics=["accuracy"], jit_compile=jit)
    expected = tiny.probabilities(model)
    figures = [tiny.losses(model).mean(), np.mean(expected.argmax(1) == LABELS)]
    loader = source().shuffle().batch(4).build() if jit else padded
    assert_allclose(gp.evaluate(model, loader, verbose=0), figures, rtol=1e-5)
    assert_allclose(gp.predict(model, loader, verbose=0), expected, atol=1e-6)


def test_skipped_samples_shorten_an_epoch_and_are_named(tmp_path):
    (tmp_path / "a").mkdir()
    for n, image in enumerate(IMAGES[:5]):
        data = b"no image" if n == 2 else tf.io.encode_png(image).numpy()
        (tmp_path / "a" / f"{n}.png").write_bytes(data)
    skipping = gp.from_folder(tmp_path).decode(SIDE, on_error="skip").batch(2).build()
    with pytest.warns(gp.PipelineWarning, match="2.png"):
        assert [list(index) for index, _ in record(skipping, epochs=2)] == [[0, 1], [3, 4]] * 2


def test_after_an_exception_the_model_is_an_ordinary_one(train, tmp_path):
    model = classifier()
    with pytest.raises(KeyboardInterrupt):
        gp.fit(model, train, callbacks=[Crash(2)], verbose=0)
    assert train.state()["step"] == 3  # the third batch had been handed over
    model.save(tmp_path / "model.keras")
    assert b"gpupipe" not in (tmp_path / "model.keras").read_bytes()
    loaded = keras.models.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        each.fit(PIXELS, LABELS, shuffle=False, verbose=0)
    tiny.assert_same_weights(model, loaded)


def test_a_step_is_traced_again_only_after_compile(train):
    traces = []

    class Counted(Subclassed):
        def train_step(self, data):
            traces.append(1)
            return super().train_step(data)

    model = Counted()
    model.compile("sgd", SPARSE)
    gp.fit(model, train, verbose=0)
    first = len(traces)
    gp.fit(model, train, verbose=0)
    assert len(traces) == first
    model.compile(keras.optimizers.SGD(0.0), SPARSE)
    before = model.get_weights()
    gp.fit(model, train, verbose=0)
    assert_equal(model.get_weights(), before)


def test_300_epochs_add_no_trace_op_or_thread_and_the_loader_is_freed():
    loader, seen = source().shuffle().batch(8).augment(gp.FlipUpDown()).build(), {}
    model = classifier()

    def look(epoch, logs):
        if epoch in (4, 299):
            (step,) = model.train_function._gpupipe_steps[cursor_of(loader).built.host].values()
            seen[epoch] = {
                "traces": step.function.experimental_get_tracing_count(),
                "ops": len(step.function.get_concrete_function().graph.get_operations()),
                "functions": len(context.context().list_function_names()),
                "threads": threading.active_count(),
            }

    gc.collect()
    threads = set(threading.enumerate())
    callback = keras.callbacks.LambdaCallback(on_epoch_end=look)
    gp.fit(model, loader, epochs=300, callbacks=[callback], verbose=0)
    assert seen[299]["traces"] == seen[4]["traces"] <= 2
    assert all(seen[299][name] <= seen[4][name] for name in seen[4]), seen
    alive, loader = weakref.ref(loader), None
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("options", [{"device": "CPU:0"}, {"device": "CPU:1", "engine": "graph"}])
def test_any_device_and_engine_with_a_device_cache_and_a_compiled_step(options, reference):
    pipeline = source().shuffle().cache("device").batch(5).augment(gp.Rotate(30))
    model = classifier(jit_compile=True)
    gp.fit(model, pipeline.options(**options).build(), epochs=2, verbose=0)
    tiny.assert_same_weights(model, reference, atol=1e-5)


@pytest.fixture(scope="module")
def mixed():
    return source().shuffle().batch(5).augment(gp.OneOf(gp.MixUp(1), gp.CutMix())).build()


@pytest.mark.parametrize("jit", [False, True])
def test_soft_labels_train_and_integer_labels_validate_with_one_loss(jit, mixed, padded):
    options = {"loss": "categorical_crossentropy", "metrics": ["accuracy"]}
    model = classifier(jit_compile=jit, **options)
    history = gp.fit(model, mixed, validation_data=padded, initial_epoch=1, epochs=2, verbose=0)
    by_keras = classifier(**options)
    for batch in mixed.epoch(1):
        by_keras.train_on_batch(batch["image"], batch["label"])
    tiny.assert_same_weights(model, by_keras)
    assert_allclose(history.history["val_loss"], tiny.losses(model).mean(), rtol=1e-5)
    assert gp.evaluate(model, padded, verbose=0)[0] == history.history["val_loss"][0]


def test_class_weight_follows_soft_labels(mixed):
    model = Recorder()
    gp.fit(model, mixed, class_weight={1: 3}, verbose=0)
    _, label, weight = model.trained()[0]
    assert (label.max(1) < 1).any()
    assert_allclose(weight, 1 + 2 * label[:, 1], rtol=1e-6)


def test_what_cant_take_soft_labels_is_refused(mixed):
    sparse_metric = classifier("categorical_crossentropy", metrics=["sparse_categorical_accuracy"])
    for model in (classifier(keras.losses.SparseCategoricalCrossentropy()), sparse_metric):
        with pytest.raises(ValueError, match='Compile with "categorical_crossentropy"'):
            gp.fit(model, mixed)
    one_output = keras.Sequential([keras.Input((SIDE, SIDE, 3)), keras.layers.Dense(1)])
    one_output.compile("sgd", "binary_crossentropy")
    with pytest.raises(ValueError, match=rf"Dense\({CLASSES}\)"):
        gp.fit(one_output, mixed)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batch_size": 4}, TypeError, r"pipeline's batch\(size\)"),
        ({"epoch": 4}, TypeError, "no argument 'epoch'"),
        ({"y": "mask"}, ValueError, "image, index, label, weight"),
        ({"x": "name"}, ValueError, "numeric entries"),
        ({"y": LABELS}, TypeError, "name of an entry"),
        ({"steps_per_epoch": 0}, ValueError, "steps_per_epoch"),
        ({"validation_freq": 0}, ValueError, "validation_freq"),
        ({"class_weight": {3: 1.0}}, ValueError, "classes are 0 to 2"),
        ({"class_weight": [1, 2]}, TypeError, "dict"),
        ({"validation_data": source().batch(2)}, TypeError, "build"),
    ],
)
def test_bad_arguments(arguments, error, message, train):
    with pytest.raises(error, match=message):
        gp.fit(classifier(), train, **arguments)


def test_a_model_and_a_loader_are_needed(train):
    with pytest.raises(ValueError, match="compile"):
        gp.fit(functional(), train)
    with pytest.raises(TypeError, match="Keras model first"):
        gp.fit(train, classifier())
    with pytest.raises(TypeError, match="from_arrays"):
        gp.predict(classifier(), PIXELS)


def test_silent_mistakes_in_the_data():
    names = np.array(["cat"] * 6 + ["dog"] * 7)
    in_order = gp.from_arrays(IMAGES, names).batch(5, "drop").build()
    with pytest.warns(gp.PipelineWarning, match=r"Add \.shuffle\(\)"):
        record(in_order)
    with pytest.warns(gp.PipelineWarning, match="number 0"):
        no_cats = gp.from_arrays(IMAGES[6:], names[6:]).batch(5).build()
    with pytest.raises(ValueError, match="wasn't trained on: cat"):
        gp.fit(Recorder(), no_cats, validation_data=in_order)


def test_pixels_that_the_model_would_rescale_again(padded):
    def predict(layer, loader):
        return gp.predict(classifier(first=[keras.Sequential([layer])]), loader, verbose=0)

    normalization = keras.layers.Normalization(mean=[124.0, 116, 104], variance=[3400.0] * 3)
    for layer in (keras.layers.Rescaling(1 / 255), normalization):
        with pytest.warns(gp.PipelineWarning, match=r"ToRange\(0, 255\)"):
            predict(layer, padded)
    with warnings.catch_warnings():
        warnings.simplefilter("error", gp.PipelineWarning)
        predict(keras.layers.Rescaling(2, -1), padded)
        predict(
            keras.layers.Rescaling(1 / 255), source().batch(5).augment(gp.ToRange(0, 255)).build()
        )
