"""Pipelines that the first release could write. `identities_version_1.json` has its digests."""

import functools

import numpy as np
import tensorflow as tf

import gpupipe as gp

IMAGES = (np.arange(6 * 4 * 4 * 3) % 251).astype(np.uint8).reshape(6, 4, 4, 3)
TRANSFORMS = [
    *(gp.FlipLeftRight(0.3), gp.FlipUpDown(0.3), gp.Rotate90(p=0.3), gp.Rotate(15, p=0.3)),
    *(gp.Zoom(0.2), gp.Translate(0.1), gp.Shear(10), gp.Perspective(0.1), gp.Elastic(p=0.3)),
    *(gp.CenterCrop(3), gp.RandomCrop(3, 1, 0.3), gp.Resize((3, 5))),
    gp.RandomResizedCrop(3, (0.2, 0.9), (0.5, 2), 0.3),
    *(gp.Brightness(0.2), gp.Contrast(0.2), gp.Saturation(0.2), gp.Hue(0.05), gp.Gamma(0.2)),
    *(gp.Grayscale(0.3), gp.Solarize(0.4), gp.Posterize(3), gp.Equalize(0.3), gp.AutoContrast(0.3)),
    *(gp.Sharpness(0.5), gp.GaussianBlur(1.5), gp.GaussianNoise(0.03), gp.Erase(p=0.3)),
    *(gp.RandAugment(3, 7), gp.TrivialAugment(), gp.MixUp(0.4), gp.CutMix(0.7)),
    *(gp.Normalize(0.5, 0.2), gp.ToRange(-1, 1), gp.Cast("float16")),
    gp.Lambda(functools.partial(np.multiply, 2), 0.3),
    gp.Group(gp.OneOf(gp.Hue(0.1), gp.Erase(), weights=[1, 2], p=0.3), p=0.4),
]


def pipelines():
    arrays = gp.from_arrays(IMAGES, np.arange(6) % 3, mask=IMAGES[..., 0] % 2, age=np.arange(6.0))
    stream = gp.from_dataset(tf.data.Dataset.from_tensor_slices((IMAGES, np.arange(6))))
    decoding = {"antialias": True, "max_value": 200, "on_error": "skip", "max_pixels": 99}
    decoding |= {"mask_values": {0: 0, 1: 5}, "annotated": "upright"}
    filling = {"fill": "edge", "fill_value": (0.1, 0.2, 0.3), "mask_fill": 255, "views": 2}
    filling |= {"min_box_visibility": 0.5, "keypoint_pairs": [(0, 1)]}
    cases = {
        "plain": arrays,
        "decode": arrays.decode(3),
        "every argument of decode": arrays.decode((3, 2), 1, "uint16", "pad", **decoding),
        "crop": arrays.decode(3, fit=gp.RandomResizedCrop(scale=(0.5, 1))),
        "every argument of augment": arrays.augment(gp.Rotate(5), **filling),
        "order": arrays.split(0.7, stable=False)[0]
        .shuffle()
        .balance()
        .shard(1, 2)
        .labels("one_hot"),
        "buffer": arrays.shuffle(3).map(dict),
        "stream": stream.filter(bool).shuffle(),
        "cached stream": stream.shuffle().cache(),
        "lists": gp.from_arrays(IMAGES, [["a"], [], ["b", "a"], ["c"], ["a"], ["b"]]).split(
            0.5, stable=False
        )[0],
        "flags": gp.from_arrays(IMAGES, np.eye(6, dtype=int)),
        **{type(each).__name__: arrays.augment(each) for each in TRANSFORMS},
    }
    return {name: pipeline.batch(2, "pad") for name, pipeline in cases.items()}
