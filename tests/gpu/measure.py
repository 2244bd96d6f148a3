"""Uses gpupipe on five stand-in GPUs, and writes what the driver saw to a JSON file.

    python -m tests.gpu.stand_in --cards 5 tests/gpu/measure.py FILE [MEASUREMENT ...]

Starting TensorFlow is slow, so measurements share a process. test_stand_in.py judges them.
"""

import functools
import itertools
import json
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from tensorflow.python.eager import context

import gpupipe as gp
from gpupipe.loader import cursor_of
from tests import calls
from tests.gpu import events

BATCH, SIDE, STEPS, WARM_UP = 12, 32, 30, 3
SAMPLES = BATCH * (STEPS + 2 * WARM_UP)
PIXELS = BATCH * SIDE * SIDE * 3
IMAGES, LABELS = np.zeros((SAMPLES, SIDE, SIDE, 3), np.uint8), np.arange(SAMPLES) % 3
STANDARD = (
    *(gp.RandomResizedCrop(224), gp.FlipLeftRight(), gp.Rotate(15)),
    *(gp.Brightness(0.2), gp.Normalize()),
)
SCRATCH = tempfile.TemporaryDirectory()
MEASUREMENTS, CALLS = {}, []


def measurement(function):
    MEASUREMENTS[function.__name__] = function
    return function


class Steps:
    """Call it as each step begins. It sums up the steps between the warm-up and the epoch's end."""

    def __init__(self, reads_ahead=True):
        self._marks, self._reads_ahead, self._ahead = [], reads_ahead, None
        self._start = events.now()

    def __call__(self, *_):
        if self._reads_ahead and len(self._marks) == WARM_UP:
            self._ahead = self._uploads_come_early()
        self._marks.append((events.now(), len(CALLS)))

    def _uploads_come_early(self):
        """Whether this step's batch has gone up, although the step is held back."""
        for _ in range(400):
            sizes = [event.size for event in events.between(self._start).of("upload")]
            if sum(size for size in sizes if size >= PIXELS // 4) > WARM_UP * PIXELS:
                return True
            time.sleep(0.05)
        return False

    def summary(self, together=1):
        """Means for a step. `together` steps lay between two calls of this object."""
        first, last = (self._marks[step // together] for step in (WARM_UP, WARM_UP + STEPS))
        seen = events.between(first[0], last[0])
        # The smallest are the model's own, such as a step count or a gradient's shape.
        uploads = [event for event in seen.of("upload") if event.size > 16]
        large = [event for event in uploads if event.size >= PIXELS // 4]
        return {
            "calls": (last[1] - first[1]) / STEPS,
            "uploads": len(uploads) / STEPS,
            "bytes": sum(event.size for event in uploads) / STEPS,
            "bytes back": seen.total("download") / STEPS,
            "cards with pixels": sorted({event.card for event in large}),
            "pageable uploads": sum(event.detail == "pageable" for event in uploads),
            "uploads among kernels": len(
                {event.stream for event in uploads} & {event.stream for event in seen.of("kernel")}
            ),
            "ahead": self._ahead,
            "largest download": max((event.size for event in seen.of("download")), default=0),
            "syncs": len(seen.of("sync")),
            "largest peer copy": max((event.size for event in seen.of("peer")), default=0),
        }


def photos():
    folder = Path(SCRATCH.name, "photos")
    for number in range(SAMPLES):
        (folder / str(number % 3)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (48, 40), number).save(folder / str(number % 3) / f"{number}.jpg")
    return gp.from_folder(folder).shuffle()


@functools.cache
def readme_loader():
    pipeline = photos().decode(SIDE, fit=gp.RandomResizedCrop()).batch(BATCH)
    return pipeline.augment(gp.FlipLeftRight(), gp.Rotate(15), gp.Normalize()).build()


def small(pipeline, **options):
    return pipeline.batch(BATCH).options(**options)


def arrays(**entries):
    return gp.from_arrays(IMAGES, LABELS, **entries).shuffle()


def iterated(loader, reads_ahead=True):
    steps = Steps(reads_ahead)
    for batch in loader.epoch(0):
        steps()
        on_gpu = {name: "GPU" in value.backing_device for name, value in batch.items()}
    return steps.summary() | {"entries": on_gpu}


def model_on(strategy, **options):
    """With layers that need neither cuBLAS nor cuDNN, and variables that need no random draws."""

    class Model(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.gain = self.add_weight(name="gain", shape=[3], initializer="ones")

        def call(self, image):
            return image * self.gain

    def loss(target, scaled):
        return tf.reduce_mean(scaled, [1, 2, 3]) - tf.reduce_mean(tf.cast(target, tf.float32))

    with (strategy or tf.distribute.get_strategy()).scope():
        model = Model()
        model.compile("sgd", loss, **options)
    return model


def fitted(loader, strategy=None, callbacks=(), together=1, reads_ahead=True, epochs=1, **names):
    """What the last of the epochs does."""
    steps = Steps(reads_ahead and together == 1)

    class Marks(tf.keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.counts = epoch == epochs - 1

        def on_train_batch_begin(self, batch, logs=None):
            if self.counts:
                steps()

    model, callbacks = model_on(strategy, steps_per_execution=together), [Marks(), *callbacks]
    history = gp.fit(model, loader, epochs=epochs, verbose=0, callbacks=callbacks, **names).history
    return steps.summary(together) | {"logs": sorted(history)}


def as_a_dataset(loader, reads_ahead):
    steps = Steps(reads_ahead)
    for _ in loader.dataset():
        steps()
    return steps.summary()


def in_a_function(loader):
    """A custom loop over `host_dataset`, where TensorFlow uploads each entry that the step uses."""
    steps, batches = Steps(reads_ahead=False), iter(loader.host_dataset())

    @tf.function(autograph=False)
    def step():
        batch = loader.augmenter(next(batches))
        return batch["image"], batch["label"] + 1

    for _ in range(WARM_UP + STEPS + 1):
        steps()
        step()
    return steps.summary()


def distributed(loader, strategy):
    steps = Steps(reads_ahead=False)

    @tf.function(autograph=False)
    def step(batches):
        augment = lambda own: tf.reduce_mean(loader.augmenter(own)["image"])  # noqa: E731
        return strategy.run(augment, (next(batches),))

    batches = iter(strategy.distribute_datasets_from_function(gp.input_fn(loader)))
    for _ in range(WARM_UP + STEPS + 1):
        steps()
        step(batches)
    return steps.summary()


CACHES = {
    "arrays": arrays,
    "memory": lambda: arrays().cache("memory"),
    "disk": lambda: arrays().cache(Path(SCRATCH.name, "cache")),
    "jpegs": lambda: arrays().cache("memory", quality=90),
    "echo": lambda: arrays().echo(2),
    "device": lambda: arrays().cache("device"),
}
CONSUMERS = {
    "loader": lambda loader, kind: iterated(loader, kind != "device"),
    "fit": lambda loader, kind: fitted(loader, reads_ahead=kind != "device"),
    "dataset": lambda loader, kind: as_a_dataset(loader, kind != "device"),
    "host_dataset": lambda loader, kind: in_a_function(loader),
    "input_fn": lambda loader, kind: distributed(loader, tf.distribute.OneDeviceStrategy("GPU:0")),
}


@functools.cache
def cached_loader(kind):
    return CACHES[kind]().batch(BATCH, "pad").augment(gp.FlipLeftRight()).build()


def consumed(consumer, kind):
    return CONSUMERS[consumer](cached_loader(kind), kind)


for pair in itertools.product(CONSUMERS, CACHES):
    MEASUREMENTS[" from ".join(pair)] = functools.partial(consumed, *pair)


@measurement
def copied_once():
    """Whether the pixels that are sent lie in the very memory that they were gathered into."""
    found = {}
    for kind in ("arrays", "memory", "disk", "echo", "auto"):
        loader = with_an_auto_cache() if kind == "auto" else cached_loader(kind)
        list(map(len, loader.epoch(0)))
        (stage,) = cursor_of(loader).built.host._pinning
        image = next(iter(loader.host_dataset()))["image"]
        address = np.asarray(memoryview(image)).ctypes.data
        found[kind] = address in stage.buffers._lent
    return found


@measurement
def readme_iterated():
    return iterated(readme_loader())


@measurement
def readme_in_fit():
    return fitted(readme_loader(), callbacks=[gp.InputMonitor()])


@measurement
def readme_in_a_custom_loop():
    total, steps = tf.Variable(0.0), Steps()

    @tf.function(autograph=False)
    def step(batch):
        total.assign_add(tf.reduce_mean(batch["image"]) + tf.cast(batch["label"][0], tf.float32))

    for batch in gp.InputMonitor().watch(readme_loader().epoch(0)):
        steps()
        step(batch)
    return steps.summary()


@measurement
def readme_in_an_estimator():
    if not hasattr(tf, "estimator"):
        return None
    steps, v1 = Steps(reads_ahead=False), tf.compat.v1

    class Marks(tf.estimator.SessionRunHook):
        before_run = steps

    def model_fn(features, labels, mode):
        gain = v1.get_variable("gain", [], initializer=v1.ones_initializer())
        loss = tf.reduce_mean(features * gain) * tf.reduce_mean(tf.cast(labels, tf.float32))
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss, v1.train.get_global_step())
        # No kernel computes the real loss, and an Estimator stops if what it finds there is NaN.
        return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=train)

    session = v1.ConfigProto(allow_soft_placement=True)
    session.gpu_options.CopyFrom(context.context().config.gpu_options)  # the same cards
    config = tf.estimator.RunConfig(str(Path(SCRATCH.name, "estimator")), session_config=session)
    loader = readme_loader()
    estimator = tf.estimator.Estimator(gp.wrap_model_fn(model_fn, loader, x="image"), config=config)
    estimator.train(gp.input_fn(loader), hooks=[Marks()])
    return steps.summary()


@measurement
def augmented_on_the_host():
    return iterated(small(arrays(), device="CPU:0").build())


@measurement
def augmented_on_the_host_in_fit():
    return fitted(small(arrays(), device="CPU:0").build())


@functools.cache
def with_an_auto_cache():
    pipeline = arrays().decode(SIDE, fit=gp.RandomResizedCrop()).cache("auto", side=SIDE)
    return small(pipeline).build()


@measurement
def cache_auto_while_it_fills():
    return iterated(with_an_auto_cache())


@measurement
def cache_auto_once_on_the_device():
    return fitted(with_an_auto_cache(), reads_ahead=False, epochs=2)


@measurement
def three_steps_in_a_call():
    return fitted(cached_loader("arrays"), together=3)


@measurement
def three_steps_in_a_call_on_the_device():
    return fitted(cached_loader("device"), together=3)


@measurement
def cache_on_half_a_card():
    return iterated(small(arrays().cache("device"), device="GPU:4").build(), reads_ahead=False)


@functools.cache
def with_masks(cache=None, engine="graph"):
    """The graph engine's plain ops would keep int32 in the host's memory."""
    pipeline = arrays(mask=np.zeros((SAMPLES, SIDE, SIDE), np.int32))
    pipeline = pipeline.cache(cache) if cache else pipeline.echo(2)
    return small(pipeline, engine=engine).augment(gp.Rotate(15), fill_value=0.5).build()


@measurement
def masks_iterated():
    return iterated(with_masks())


@measurement
def masks_in_fit():
    return fitted(with_masks(), y="mask")


@measurement
def masks_that_fit_does_not_read():
    return fitted(with_masks())


@measurement
def masks_on_the_device():
    return iterated(with_masks("device", "xla"), reads_ahead=False)


@measurement
def masks_on_the_device_without_xla():
    return iterated(with_masks("device"), reads_ahead=False)


@measurement
def masks_on_the_device_in_fit():
    return fitted(with_masks("device", "xla"), reads_ahead=False, y="mask")


@functools.cache
def four_cards():
    devices = [f"GPU:{number}" for number in range(4)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


@measurement
def four_cards_in_fit():
    return fitted(small(arrays()).build(), four_cards())


@measurement
def four_cards_three_steps_in_a_call():
    return fitted(small(arrays()).build(), four_cards(), together=3)


@measurement
def four_cards_on_the_device():
    return fitted(small(arrays().cache("device")).build(), four_cards(), reads_ahead=False)


@measurement
def four_cards_three_steps_in_a_call_on_the_device():
    return fitted(small(arrays().cache("device")).build(), four_cards(), together=3)


@measurement
def four_cards_in_a_custom_loop():
    return distributed(small(arrays().repeat()).build(), four_cards())


def launches(augmenter, count, side):
    """What the first call compiles, and what the second does."""
    given = {"image": np.zeros((count, side, side, 3), np.uint8), "key": np.arange(count)}
    with tf.device("GPU:0"):
        batch = {k: tf.identity(v) for k, v in (given | {"label": LABELS[:count]}).items()}
    with events.watching() as first:
        augmenter(batch)
    tf.config.experimental.reset_memory_stats("GPU:0")
    with events.watching() as second:
        result = augmenter(batch)
        memory = tf.config.experimental.get_memory_info("GPU:0")
    del result
    return {
        "kernels": len(second.of("kernel")),
        "image-sized kernels": sum(e.size >= count * side**2 // 32 for e in second.of("kernel")),
        "copies": len(second.of("upload") + second.of("download")),
        "spare bytes": memory["peak"] - memory["current"],
        "modules": sorted({event.detail for event in first.of("module")}),
    }


@measurement
def standard_chain():
    return {
        engine: launches(gp.Augmenter(*STANDARD, engine=engine), 64, 256)
        for engine in ("xla", "graph")
    }


@measurement
def autotune():
    result = gp.autotune(small(arrays()), budget=2, save=False)
    return {"best": sorted(result.best)}


@measurement
def every_transform():
    from tests.transforms.test_contract import ALL, with_boxes

    augmenters = {each: gp.Augmenter(each, classes=3) for each in ALL}

    @tf.function(jit_compile=True, autograph=False)
    def all_of_them(batch):
        """Side by side in one program, which compiles sooner than one for each."""
        return [augmenters[each](with_boxes([each], batch))["image"] for each in ALL]

    return launches(all_of_them, 2, 32) | {"transforms": len(augmenters)}


@measurement
def under_determinism():
    """Last, because it can't be undone for what is already compiled."""
    tf.config.experimental.enable_op_determinism()
    return launches(gp.Augmenter(gp.Equalize(), gp.RandAugment(1), engine="xla"), 8, 64)


@measurement
def cards_with_a_context():
    return sorted({event.card for event in events.between(0).of("context")})


def main(path, *names):
    # The first card is hidden and the last is split, so GPU:0 is card 1, and GPU:4 half of card 4.
    cards = tf.config.list_physical_devices("GPU")
    tf.config.set_visible_devices(cards[1:], "GPU")
    for card in cards[1:]:
        parts = [tf.config.LogicalDeviceConfiguration(2048)] * (1 + (card == cards[-1]))
        tf.config.set_logical_device_configuration(card, parts)
    results = {}
    for name in names or MEASUREMENTS:
        began = sum(os.times()[:4])
        try:
            with calls.counted(CALLS):
                results[name] = MEASUREMENTS[name]()
        except Exception:
            results[name] = {"error": traceback.format_exc()}
        print(f"{name}, in {sum(os.times()[:4]) - began:.1f} s of CPU: {results[name]}", flush=True)
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
