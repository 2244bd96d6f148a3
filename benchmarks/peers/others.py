"""Peers outside TensorFlow. Each is None where it is not installed."""

import importlib.util
import os

import numpy as np
import tensorflow as tf

from benchmarks.peers.tf_data import BATCH, BRIGHTNESS, DEGREES, MEAN, SIZE, STD
from gpupipe import machine


def albumentations(images):
    """On one core. Its users run a process for each, so the caller multiplies by the cores."""
    if not importlib.util.find_spec("albumentations"):
        return None
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as a
    import cv2

    cv2.setNumThreads(0)
    chain = a.Compose(
        [
            a.RandomResizedCrop((SIZE, SIZE)),
            a.HorizontalFlip(),
            a.Rotate(DEGREES, p=1),
            a.RandomBrightnessContrast(BRIGHTNESS, 0, brightness_by_max=False, p=1),
            a.Normalize(),
        ]
    )
    batch = np.empty((len(images), SIZE, SIZE, 3), np.float32)

    def stream():
        while True:
            for row, image in enumerate(images):
                batch[row] = chain(image=image)["image"]
            yield batch

    return stream


def dali(folder, rotate):
    """On the GPU where there is one, with its hybrid decoder."""
    if not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")):
        return None
    from nvidia.dali import fn, pipeline_def

    gpu = bool(tf.config.list_physical_devices("GPU"))

    @pipeline_def(batch_size=BATCH, num_threads=machine.cores(), device_id=0 if gpu else None)
    def graph():
        data, labels = fn.readers.file(file_root=str(folder), random_shuffle=True)
        images = fn.decoders.image_random_crop(data, device="mixed" if gpu else "cpu")
        images = fn.resize(images, size=[SIZE, SIZE], antialias=False)
        if rotate:
            angle = fn.random.uniform(range=[-DEGREES, DEGREES])
            images = fn.rotate(images, angle=angle, keep_size=True, fill_value=0)
            factor = fn.random.uniform(range=[1 - BRIGHTNESS, 1 + BRIGHTNESS])
            images = fn.brightness(images, brightness=factor)
        return fn.crop_mirror_normalize(
            images,
            mirror=fn.random.coin_flip(),
            mean=(MEAN * 255).tolist(),
            std=(STD * 255).tolist(),
            output_layout="HWC",
        ), labels

    def stream():
        pipeline = graph()
        pipeline.build()
        while True:
            yield pipeline.run()[0]  # returns once the batch is complete

    return stream


def installed(contenders):
    return {name: stream for name, stream in contenders.items() if stream is not None}
