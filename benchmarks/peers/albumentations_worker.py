"""One process's share of Albumentations. It imports no TensorFlow."""

import os

import numpy as np

_state = {}


def start(images):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as a
    import cv2

    cv2.setNumThreads(0)  # as its guide advises with several workers
    steps = [
        a.RandomResizedCrop((224, 224)),
        a.HorizontalFlip(),
        a.Rotate(15, p=1),
        a.RandomBrightnessContrast(0.2, 0, brightness_by_max=False, p=1),
        a.Normalize(),
    ]
    batch = np.empty((len(images), 224, 224, 3), np.float32)
    _state.update(images=images, chain=a.Compose(steps), batch=batch)


def augment(_=None):
    for row, image in enumerate(_state["images"]):
        _state["batch"][row] = _state["chain"](image=image)["image"]
