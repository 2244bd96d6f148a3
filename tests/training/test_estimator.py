import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from tests import numbered
from tests.numbered import SIZE, assert_same, indices

pytestmark = pytest.mark.k80
v1 = tf.compat.v1
plain_png = numbered.plain_png


class Model:
    """A linear model of the mean colour, which notes the features of each step."""

    def __init__(self):
        self.seen, self.graphs = [], []

    def model_fn(self, features, labels, mode):
        self.graphs.append((v1.get_default_graph(), features))
        colour = tf.reduce_mean(features["image"], [1, 2])
        weights = v1.get_variable("weights", [3, 2], initializer=v1.zeros_initializer())
        logits = colour @ weights
        if mode == "infer":
            assert labels is None
            return tf.estimator.EstimatorSpec(mode, predictions=features)
        loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
        step = v1.train.GradientDescentOptimizer(1.0).minimize(loss, v1.train.get_global_step())
        accuracy = {"accuracy": v1.metrics.accuracy(labels, tf.argmax(logits, 1))}
        hooks = [Note(features, self.seen)]
        return tf.estimator.EstimatorSpec(
            mode, None, loss, step, accuracy, training_hooks=hooks, evaluation_hooks=hooks
        )

    def estimator(self, pipeline, folder, **config):
        devices = v1.ConfigProto(device_count={"CPU": 3})
        config = tf.estimator.RunConfig(str(folder / "model"), session_config=devices, **config)
        return tf.estimator.Estimator(gp.wrap_model_fn(self.model_fn, pipeline), config=config)

    def taken(self):
        batches, self.seen[:] = list(self.seen), []
        return batches


class Note(v1.train.SessionRunHook):
    def __init__(self, tensors, notes):
        self._tensors, self._notes = tensors, notes

    def before_run(self, context):
        return v1.train.SessionRunArgs(self._tensors)

    def after_run(self, context, values):
        self._notes.append(values.results)


def augmented(source):
    pipeline = source.shuffle().batch(4).augment(gp.FlipLeftRight(), gp.Brightness(0.001))
    return pipeline.options(engine="graph")


def test_it_learns_and_each_mode_runs_its_own_pipelines_transforms(tmp_path):
    images, labels = numbered.pixels(10), np.arange(10) % 2
    images[..., 2] = 255 * labels[:, None, None]
    source, model = gp.from_arrays(images, labels), Model()
    train = source.shuffle().repeat().batch(5).augment(gp.FlipLeftRight(), gp.ToRange(-1, 1))
    val = source.batch(4).augment(gp.FlipUpDown(1), gp.ToRange(-2, 2))
    estimator = model.estimator(train, tmp_path)

    estimator.train(gp.input_fn(train), steps=20)
    assert len(model.taken()) == 20
    result = estimator.evaluate(gp.input_fn(val))
    assert result["accuracy"] == 1 and result["loss"] < 0.2
    assert_same(model.taken(), val.build())
    assert [row["index"] for row in estimator.predict(gp.input_fn(val))] == list(range(10))

    def receiver():
        raw = {"image": v1.placeholder(tf.uint8, [None, SIZE, SIZE, 3])}
        return tf.estimator.export.ServingInputReceiver(raw, raw)

    exported = tf.saved_model.load(estimator.export_saved_model(str(tmp_path / "out"), receiver))
    served = exported.signatures["serving_default"](image=tf.constant(images))["image"]
    np.testing.assert_allclose(served, images / 127.5 - 1, atol=1e-6)


@pytest.mark.usefixtures("plain_png")
def test_a_restart_goes_on_from_the_global_step_and_fills_no_cache_again(tmp_path):
    (data := tmp_path / "data").mkdir()
    pipeline = augmented(numbered.source("records", data, 10).decode(SIZE).cache())
    loader, model = pipeline.build(7), Model()
    model.estimator(pipeline, tmp_path).train(gp.input_fn(pipeline, 7), steps=2)
    for shard in data.iterdir():
        shard.unlink()
    for _ in range(2):  # the rest of the first epoch, then the second
        model.estimator(pipeline, tmp_path).train(gp.input_fn(pipeline, 7))
    assert_same(model.taken(), [*loader, *loader])


@pytest.mark.usefixtures("plain_png")
def test_with_skipping_each_call_is_a_new_whole_epoch_and_tells_of_the_loss(tmp_path):
    source = numbered.source("dataset", None, 9, bad=[2])
    pipeline, model = augmented(source.decode(SIZE, on_error="skip")), Model()
    estimator = model.estimator(pipeline, tmp_path)
    with pytest.warns(gp.PipelineWarning, match="Skipped 1 bad sample.*element 2"):
        estimator.train(gp.input_fn(pipeline))
    first = indices(model.taken())
    estimator.train(gp.input_fn(pipeline))
    second = indices(model.taken())
    assert sorted(first) == sorted(second) == [0, 1, 3, 4, 5, 6, 7, 8]
    assert first != second


def test_the_device_stage_is_outside_the_input_fns_pin(tmp_path):
    pipeline, model = augmented(numbered.arrays(4)), Model()
    model.estimator(pipeline, tmp_path, device_fn=lambda op: op.device or "/device:CPU:2").train(
        gp.input_fn(pipeline)
    )
    ((_, features),) = model.graphs
    between, pending = {}, [features["image"].op]
    while pending:
        op = pending.pop()
        between[op] = op.device
        if op.type != "IteratorGetNext":
            pending += [tensor.op for tensor in op.inputs]
    (fetch,) = [op for op in between if op.type == "IteratorGetNext"]
    assert between.pop(fetch).endswith("CPU:0")
    assert [out.dtype for out in fetch.outputs if out.shape.rank == 4] == [tf.uint8]
    assert any(op.type.endswith("PartitionedCall") for op in between)  # the stage
    assert set(between.values()) == {"/device:CPU:2"}


def test_each_replica_augments_its_own_part_and_a_restart_goes_on(tmp_path):
    pipeline, model = augmented(numbered.arrays(8)).repeat(), Model()
    for _ in range(2):
        strategy = tf.distribute.MirroredStrategy(["CPU:1", "CPU:2"])
        estimator = model.estimator(pipeline, tmp_path, train_distribute=strategy)
        estimator.train(gp.input_fn(pipeline), steps=1)
    devices = [features["image"].device[-5:] for _, features in model.graphs]
    assert devices == ["CPU:1", "CPU:2"] * 2
    first_halves = [{k: v[:2] for k, v in batch.items()} for batch in pipeline.build().epoch(0)]
    assert_same(model.taken(), first_halves)  # only the first replica's hooks run


def test_no_replica_trains_on_an_empty_batch(tmp_path):
    pipeline, model = numbered.arrays(9).batch(4).options(engine="graph"), Model()

    def with_a_mean(features, labels, mode):
        spec = model.model_fn(features, labels, mode)
        return spec._replace(loss=spec.loss + tf.reduce_mean(features["image"]))

    config = tf.estimator.RunConfig(
        str(tmp_path),
        session_config=v1.ConfigProto(device_count={"CPU": 3}),
        train_distribute=tf.distribute.MirroredStrategy(["CPU:1", "CPU:2"]),
    )
    estimator = tf.estimator.Estimator(gp.wrap_model_fn(with_a_mean, pipeline), config=config)
    assert estimator.train(gp.input_fn(pipeline)).get_variable_value("global_step") == 3


def test_replicas_fed_by_hand_draw_their_own_augmentations(tmp_path):
    pipeline = numbered.arrays(2).batch(2).augment(gp.Brightness(0.5)).options(engine="graph")
    model, images = Model(), []

    def both_replicas(features, labels, mode):
        spec = model.model_fn(features, labels, mode)
        images.append(features["image"])
        return spec._replace(training_hooks=[Note(images, model.seen)])

    config = tf.estimator.RunConfig(
        str(tmp_path),
        session_config=v1.ConfigProto(device_count={"CPU": 3}),
        train_distribute=tf.distribute.MirroredStrategy(["CPU:1", "CPU:2"]),
    )
    tf.estimator.Estimator(gp.wrap_model_fn(both_replicas, pipeline), config=config).train(
        lambda: tf.data.Dataset.from_tensors((numbered.pixels(2), [0, 1])).repeat(), steps=1
    )
    [(first, second)] = model.taken()
    assert np.abs(first - second).max() > 0.01


def test_a_hand_written_input_fn_is_augmented_anew_in_each_step(tmp_path):
    pipeline = numbered.arrays(2).batch(2).augment(gp.Brightness(0.5)).options(engine="graph")
    seen = []

    def model_fn(features, labels, params):
        step = v1.train.get_global_step().assign_add(params["stride"])
        hooks = [Note((features, labels), seen)]
        return tf.estimator.EstimatorSpec("train", None, tf.zeros([]), step, training_hooks=hooks)

    wrapped = gp.wrap_model_fn(model_fn, pipeline, x="image")
    tf.estimator.Estimator(wrapped, str(tmp_path), params={"stride": 1}).train(
        lambda: tf.data.Dataset.from_tensors((numbered.pixels(2), [5, 6])).repeat(2)
    )
    (first, labels), (second, _) = seen
    assert labels.tolist() == [5, 6] and first.dtype == np.float32
    assert np.abs(first - second).max() > 0.01


def test_mistakes_are_named(tmp_path):
    source, model = numbered.arrays(4), Model()
    pipeline = augmented(source)
    with pytest.raises(ValueError, match="Give both the same pipeline"):
        model.estimator(pipeline, tmp_path).train(gp.input_fn(source.batch(4)))
    wrong = tf.estimator.Estimator(gp.wrap_model_fn(model.model_fn, pipeline, y="mask"), tmp_path)
    with (
        pytest.warns(gp.PipelineWarning, match="starts at the first batch after every restart"),
        pytest.raises(ValueError, match="y='mask', but the batches hold only"),
    ):
        wrong.train(lambda: gp.input_fn(pipeline)())
    with pytest.raises(TypeError, match="model_fn first"):
        gp.wrap_model_fn(pipeline, model.model_fn)
