"""What people write when they come from tf.data is right, or is told its counterpart."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import gpupipe as gp
from gpupipe.plan import identity, migrations
from tests.pictures import joined, numbered, planned
from tests.transforms.running import change, pictures

IMAGES, LABELS = numbered(8)
DATA = gp.from_arrays(IMAGES, LABELS)
BY_FACTOR = [gp.Brightness, gp.Contrast, gp.Saturation, gp.Sharpness, gp.Gamma, gp.Zoom]


@pytest.mark.parametrize(
    "call, counterpart",
    [
        (lambda: DATA.map(lambda image, label: image), r"takes \(image, label\).*lambda s:"),
        (lambda: DATA.filter(lambda image, label: True), r"filter\(lambda s:"),
        (lambda: DATA.map(dict, num_parallel_calls=4), r"options\(num_parallel_calls"),
        (lambda: DATA.map(dict, tf.data.AUTOTUNE), r"options\(num_parallel_calls"),
        (lambda: DATA.batch(4, drop_remainder=True), 'remainder="drop"'),
        (lambda: DATA.batch(4, True), 'remainder="drop"'),
        (lambda: DATA.repeat(3), "epochs=n"),
        (lambda: DATA.shuffle(100, seed=1), r"build\(seed=n\)"),
        (lambda: DATA.shuffle(buffer_size=100), r"shuffle\(\) for an exact"),
        (lambda: DATA.shard(4, 0), r"shard\(index, count\)"),
        (lambda: DATA.ignore_errors(), 'on_error="skip"'),
        (lambda: gp.from_tfrecord("a", compression_type="GZIP"), "told from the files"),
    ],
)
def test_a_habit_is_told_its_counterpart(call, counterpart):
    with pytest.raises((TypeError, ValueError, AttributeError), match=counterpart):
        call()


@pytest.mark.parametrize("kind", BY_FACTOR)
def test_a_pair_around_1_must_be_called_a_factor(kind):
    for pair in [(0.8, 1.2), (1, 1.5), (0.5, 1)]:
        with pytest.raises(ValueError, match=rf"factor=\({pair[0]}, {pair[1]}\).*factor="):
            kind(pair)
    image = pictures()
    np.testing.assert_array_equal(change(image, kind(factor=(0.8, 1.2))), change(image, kind(0.2)))
    for unclear in ({}, {"amount": 0.2, "factor": (1, 2)}, {"factor": 0.2}):
        with pytest.raises(TypeError, match="amount"):
            kind(**unclear)


def test_what_was_saved_with_such_an_amount_keeps_its_effect():
    config = gp.AugmentLayer(gp.Brightness(0.2)).get_config()
    config["transforms"] = [
        {"transform": "gp.Brightness", "fields": {"amount": [0.8, 1.2], "p": 1}}
    ]
    result = gp.AugmentLayer.from_config(config)(
        np.full((32, 2, 2, 3), 100, np.uint8), training=True
    )
    assert 180 <= np.min(result) * 255 < np.max(result) * 255 <= 220

    plan = planned(DATA.batch(2).augment(gp.Group(gp.Brightness(factor=(1.8, 2.2)))))
    today = {"identity": identity.of_state(plan), "details": identity.details(plan)}
    written = "Stage(transforms=(Group(transforms=(Brightness(amount=(0.8, 1.2))), p=1.0)))"
    old = identity._shortened({"augment": written})
    saved = {name: digests | old for name, digests in today.items()}
    assert migrations.upgraded_state(saved, plan, today) == today


@pytest.mark.parametrize(
    "images, chain, fix",
    [
        (IMAGES, [gp.Normalize((123.7, 116.8, 103.9), 1)], r"ToRange\(0, 255\) before"),
        (IMAGES, [gp.ToRange(-1, 1), gp.Normalize(0, 255)], r"ToRange\(0, 255\) before"),
        (pictures() / np.float32(255), [gp.Normalize(127.5, 127.5)], r"ToRange\(0, 255\) before"),
        (IMAGES, [gp.ToRange(0, 255), gp.Normalize()], "Leave ToRange out"),
        (pictures() / np.float32(60) - 2, [gp.Normalize()], "normalise"),
        (pictures() / np.float32(127) - 1, [gp.ToRange(-1, 1)], "normalise"),
    ],
)
def test_numbers_for_another_scale_are_refused_at_both_doors(images, chain, fix):
    with pytest.raises(ValueError, match=fix):
        gp.Augmenter(*chain, engine="graph")({"image": images})
    with pytest.raises(ValueError, match=fix):
        gp.from_arrays(images).batch(2).augment(*chain).options(engine="graph").build()


def test_measured_floats_may_be_normalised_by_their_own_statistics():
    for images in (pictures() * np.float32(9) - 1000, pictures() / np.float32(60) - 2):
        chain = gp.Normalize(float(images.mean()), float(images.std()))
        result = gp.Augmenter(chain, engine="graph")({"image": images})["image"]
        assert abs(np.std(result) - 1) < 1e-3


@pytest.mark.k80
def test_an_old_input_fn_is_not_normalised_again(tmp_path):
    def model_fn(features, mode):
        return tf.estimator.EstimatorSpec(mode, predictions=tf.reduce_mean(features, [1, 2, 3]))

    def predicted(value):
        return next(
            estimator.predict(lambda: tf.data.Dataset.from_tensors(tf.fill([1, 4, 4, 3], value)))
        )

    ported = DATA.batch(2).augment(gp.ToRange(0, 255), gp.Normalize(100, 1))
    estimator = tf.estimator.Estimator(gp.wrap_model_fn(model_fn, ported, x="image"), tmp_path)
    assert predicted(150.0) == pytest.approx(50)
    with pytest.raises(tf.errors.InvalidArgumentError, match="input_fn normalises"):
        predicted(-50.0)


def test_labels_that_count_from_1(tmp_path):
    def numbers(source):
        return source.labels("int", first=1).table()["label"].tolist()

    paths = [tmp_path / f"{n}.png" for n in range(3)]
    for path in paths:
        path.touch()
    named = gp.from_files(paths, [1, 3, 2], classes=["a", "b", "c"])
    with pytest.raises(gp.DataError, match="first=1"):
        named.table()
    assert numbers(named) == [0, 2, 1]
    plain = gp.from_arrays(IMAGES, LABELS + 1)
    assert numbers(gp.concat(plain.labels("int", first=1), plain)) == [*LABELS, *LABELS]
    both = gp.concat(plain.labels("int", first=1), gp.from_arrays(IMAGES, LABELS).labels("int"))
    assert both.table()["label"].tolist() == [*LABELS, *LABELS]
    assert planned(plain.labels("one_hot", first=1)).classes == ["0", "1", "2", "3"]
    sets = gp.from_files(paths, [[1], [2, 3], []]).labels("multi_hot", first=1)
    assert sets.table()["label"].tolist() == [[1, 0, 0], [0, 1, 1], [0, 0, 0]]
    stream = gp.from_dataset(
        tf.data.Dataset.from_tensor_slices((IMAGES, LABELS + 1)), classes=[*"abcd"]
    )
    loader = stream.labels("int", first=1).batch(8).options(engine="graph").build()
    assert joined(loader)["label"].tolist() == LABELS.tolist()
    with pytest.raises(gp.DataError, match=r"labels\[0\].* from 1 to"):
        numbers(DATA)
    with pytest.raises(ValueError, match="names or columns"):
        numbers(gp.from_files(paths, [*"abc"]))


def classifier(outputs, loss="sparse_categorical_crossentropy", pooled=True):
    layers = [keras.layers.GlobalAveragePooling2D()] * pooled + [keras.layers.Dense(outputs)]
    model = keras.Sequential([keras.Input((4, 4, 3)), *layers])
    model.compile("sgd", loss)
    return model


def test_a_label_beyond_the_outputs_is_said_before_training():
    masks = np.where(IMAGES[..., 0] % 2, 255, 0).astype(np.uint8)
    loader = gp.from_arrays(IMAGES, LABELS + 1, mask=masks).batch(8).options(engine="graph").build()
    for call in (gp.fit, gp.evaluate):
        with pytest.raises(ValueError, match=r"the label 4, .* 0 to 3 apart.*first=1"):
            call(classifier(4), loader)
    with pytest.raises(ValueError, match="0 to 1 apart"):
        gp.fit(classifier(1, "binary_crossentropy"), loader)
    with pytest.raises(ValueError, match=r"the mask 255, .*mask_values"):
        gp.fit(classifier(2, pooled=False), loader, y="mask")
    ignoring = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=255)
    assert np.isfinite(gp.evaluate(classifier(2, ignoring, False), loader, y="mask", verbose=0))


@pytest.mark.parametrize("way", ["dataset", "host_dataset"])
def test_a_peek_by_keras_uses_up_no_epoch(way):
    loader = DATA.shuffle().batch(4).options(engine="graph").build()
    # No collective, since a process can't have groups of two sizes.
    summed = tf.distribute.ReductionToOneDevice()
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], summed).scope():
        model = classifier(4)
    if way == "dataset":
        model.fit(loader.dataset(initial_epoch=3), initial_epoch=3, epochs=5, verbose=0)
        assert loader.state()["epoch"] == 5
    else:
        host = loader.host_dataset()
        model.fit(host.map(lambda b: (tf.cast(b["image"], tf.float32), b["label"])), verbose=0)
        assert joined(host)["index"].tolist() == joined(loader.epoch(1))["index"].tolist()
