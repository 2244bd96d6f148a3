import logging
import sys
import threading
import types

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.loader import cursor_of
from gpupipe.training.keras import gpu_load, monitor
from tests.training.keras_models import LABELS, PIXELS, Recorder, classifier, keras, source


@pytest.fixture(scope="module")
def loader():
    return source().batch(2).build()


@pytest.fixture
def clock(monkeypatch):
    """The monitor's clock moves only when a test says so."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(monitor, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def taking(clock, seconds, batches):
    for batch in batches:
        clock.now += seconds
        yield batch


def test_a_custom_loops_wait_also_after_a_break_and_in_tensorboard(clock, tmp_path):
    watcher = gp.InputMonitor(tmp_path)
    assert list(taking(clock, 3, watcher.watch(taking(clock, 1, "abc")))) == ["a", "b", "c"]
    for _ in watcher.watch(taking(clock, 1, "abc")):
        clock.now += 1
        break
    assert watcher.epochs == [{"input_wait": 0.25}, {"input_wait": 0.5}]
    (path,) = tmp_path.glob("events*")
    events = tf.compat.v1.train.summary_iterator(str(path))
    logged = [(e.step, v.tag, v.simple_value) for e in events for v in e.summary.value]
    assert logged == [(0, "input_wait", 0.25), (1, "input_wait", 0.5)]


def test_fits_wait_covers_training_and_validation(clock, loader, monkeypatch, caplog):
    class Slow(Recorder):
        def train_step(self, data):
            clock.now += 5
            return super().train_step(data)

    cursor = cursor_of(loader)
    advance, one_epoch = cursor.batches, cursor.epoch
    monkeypatch.setattr(cursor, "batches", lambda *a: taking(clock, 1, advance(*a)))
    monkeypatch.setattr(cursor, "epoch", lambda *a: taking(clock, 2, one_epoch(*a)))
    given = {"validation_data": loader, "validation_freq": [2], "verbose": 0}
    with caplog.at_level(logging.WARNING):
        history = gp.fit(Slow(), loader, epochs=2, callbacks=[gp.InputMonitor()], **given)
    assert history.history["input_wait"] == [1 / 6, 3 / 8]
    assert "slow" not in caplog.text


def test_it_has_no_batch_hook_for_keras_to_time_or_wait_for():
    assert not [
        name for name in vars(gp.InputMonitor) if name.startswith("on_") and "batch" in name
    ]


def test_it_refuses_kerass_own_fit():
    with pytest.raises(TypeError, match=r"gp\.fit"):
        classifier().fit(PIXELS, LABELS, callbacks=[gp.InputMonitor()], verbose=0)


@pytest.fixture
def nvml(monkeypatch):
    """A machine whose second visible card, "GPU-b", is TensorFlow's GPU:0."""

    class NVMLError(Exception):
        pass

    fake = types.SimpleNamespace(NVMLError=NVMLError, calls=[], loads={2: 10, "GPU-b": 80})

    def rates(handle):
        if handle not in fake.loads:
            raise NVMLError("Not Supported")
        return types.SimpleNamespace(gpu=fake.loads[handle])

    fake.nvmlInit = lambda: fake.calls.append("init")
    fake.nvmlShutdown = lambda: fake.calls.append("shutdown")
    fake.nvmlDeviceGetHandleByIndex = fake.nvmlDeviceGetHandleByUUID = lambda name: name
    fake.nvmlDeviceGetUtilizationRates = rates
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    cards = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in (1, 0)]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: cards)
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda card: None)
    monkeypatch.setattr(monitor.placement, "find_device", lambda _: "/device:GPU:0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, GPU-b")
    return fake


def test_gpu_utilization_is_of_the_cards_in_use(nvml):
    watcher = gp.InputMonitor()
    list(watcher.watch("abc"))
    assert watcher.epochs[0]["gpu_utilization"] == 0.8
    both = gpu_load.GpuLoad(["/job:worker/task:1/device:GPU:0", "/device:GPU:1"])
    with both.sampling():
        assert "gpupipe-nvml" in [thread.name for thread in threading.enumerate()]
    assert both.mean() == 0.45
    assert nvml.calls == ["init", "shutdown"] * 2
    assert "gpupipe-nvml" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("why", ["Not Supported", r"nvml\]"])
def test_without_nvml_it_says_why_once_and_goes_on(why, nvml, monkeypatch):
    nvml.loads.clear()
    if "nvml" in why:
        monkeypatch.setitem(sys.modules, "pynvml", None)
    watcher = gp.InputMonitor()
    with pytest.warns(gp.PipelineWarning, match=why) as caught:
        for _ in range(2):
            list(watcher.watch("abc"))
    assert len(caught) == 1
    assert [list(figures) for figures in watcher.epochs] == [["input_wait"]] * 2


def test_a_nan_in_the_data_is_named_before_it_is_trained_on():
    targets = np.float32([0, 1, 2, 3, 4, 5, 6, np.inf, 8, 9, 10, 11, 12])
    loader = source(target=targets, unused=targets[::-1]).batch(5).build()
    model = Recorder()
    with pytest.raises(
        gp.DataError, match="'target' has a NaN or an infinity in the data"
    ) as error:
        gp.fit(model, loader, y="target", callbacks=[gp.InputMonitor(check_nan=True)], verbose=0)
    assert error.value.path == cursor_of(loader).built.plan.source.name(7)
    assert len(model.trained()) == 1


def test_a_nan_from_a_transform():
    images = np.ones([4, 2, 2, 1], np.uint8)
    images[2] = 0
    loader = gp.from_arrays(images).batch(4, "pad").augment(gp.Lambda(tf.math.log)).build()
    with pytest.raises(gp.DataError, match="look at the transforms") as error:
        list(gp.InputMonitor(check_nan=True).watch(loader))
    assert error.value.path == cursor_of(loader).built.plan.source.name(2)


def test_a_nan_from_the_model_is_raised_only_when_asked_for(loader):
    model = classifier(lambda y, guess: tf.math.log(-guess[:, 0]), keras.optimizers.SGD(0.0))
    assert np.isnan(gp.fit(model, loader, callbacks=[gp.InputMonitor()]).history["loss"][0])
    with pytest.raises(FloatingPointError, match="arose in the model"):
        gp.fit(model, loader, callbacks=[gp.InputMonitor(check_nan=True)], verbose=0)
