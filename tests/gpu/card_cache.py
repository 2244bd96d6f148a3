"""What `cache("auto")` takes of a small stand-in GPU. It prints JSON, for test_stand_in.py."""

import gc
import json
import os

import numpy as np
import tensorflow as tf

import gpupipe as gp
from gpupipe.base import lanes
from tests.gpu import events
from tests.gpu.measure import model_on

CARD, COUNT, SIDE = 500, 1024, 96  # 500 MiB; the images take 28 MB, and the masks 38
IMAGES, MASKS = np.zeros((COUNT, SIDE, SIDE, 3), np.uint8), np.zeros((COUNT, SIDE, SIDE), np.int32)


class Card:
    """A device for one story, so that no other has raised its peak."""

    def __init__(self, number):
        self.name = f"GPU:{number}"

    def loader(self, **fields):
        pipeline = gp.from_arrays(IMAGES, np.arange(COUNT) % 3, **fields).shuffle().cache("auto")
        return pipeline.batch(8).options(device=self.name, engine="graph").build()

    def taken(self, megabytes):
        with tf.device(self.name):
            return tf.zeros([megabytes * 250_000])

    def passed(self, loader, step_needs=0):
        """What the driver sees of a pass, in which each step needs this many MB for a moment."""
        with events.watching() as seen:
            for _ in loader.epoch(0):
                self.taken(step_needs)
        return seen

    def held(self):
        gc.collect()
        return tf.config.experimental.get_memory_info(self.name)["current"] // 10**6


def passes_before_the_model(card):
    loader = card.loader()
    for _ in range(3):
        card.passed(loader)
    before = card.held()
    weights = card.taken(30)  # a model that has yet to take a step
    for _ in range(2):
        card.passed(loader)
    return [before, card.held() - len(weights) // 250_000]


def two_loaders_beside_a_model(card):
    loader = card.loader()
    smaller = loader.resized(48)
    card.passed(loader, 30)
    before = card.held()
    for each in loader, smaller:
        card.passed(each, 30)
    sent = sum(card.passed(each).total("upload") for each in (loader, smaller))
    return [before, card.held(), sent // 10**6]


def a_model_that_may_grow(card):
    loader = card.loader()
    for _ in range(2):
        card.passed(loader, 120)
    return card.held()


def a_failed_upload(card):
    loader = card.loader()
    card.passed(loader, 30)
    real, others = lanes.memory_limit, [card.taken(5) for _ in range(CARD // 5 + 1)]
    lanes.memory_limit = lambda device: 10**12
    watch = loader._cursor.built.watch
    watch.has_seen_the_model = lambda: True
    try:
        return [len(list(map(len, loader.epoch(1)))), card.held() - 5 * len(others)]
    finally:
        lanes.memory_limit = real


def under_keras(card):
    loader, model = card.loader(mask=MASKS), model_on(tf.distribute.OneDeviceStrategy(card.name))
    held = {}
    for _ in range(2):
        gp.evaluate(model, loader, verbose=0)
    held["evaluated"] = card.held()
    gp.fit(model, loader, verbose=0)
    held["one epoch"] = card.held()
    gp.fit(model, loader, verbose=0)
    held["another"] = card.held()
    other = model_on(model.distribute_strategy)
    gp.fit(other, loader, steps_per_epoch=1, verbose=0)
    return held | {"a new model": card.held()}


STORIES = (
    *(passes_before_the_model, two_loaders_beside_a_model, a_model_that_may_grow),
    *(a_failed_upload, under_keras),
)

if __name__ == "__main__":
    parts = [tf.config.LogicalDeviceConfiguration(CARD)] * len(STORIES)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], parts)
    print(json.dumps({each.__name__: each(Card(n)) for n, each in enumerate(STORIES)}), flush=True)
    os._exit(0)
