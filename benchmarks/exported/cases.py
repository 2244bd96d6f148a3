"""What is exported: every transform, and then each other path through the device stage."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

import gpupipe as gp
from benchmarks.exported.folder import LARGE_STORE, STANDARD, Arrays
from gpupipe.base.schema import Entry, Schema
from gpupipe.device.annotations import AnnotationRules
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.warp import FILLS
from gpupipe.device.window import WINDOW
from gpupipe.transforms.base import Transform
from tests.transforms.running import keys, pictures
from tests.transforms.test_contract import ALL, COUNT, HEIGHT, IMAGES, WIDTH

BATCH, SIDE, CLASSES = 64, 224, 3
# TF32 rounds a value between 0.5 and 1 by up to 2.4e-4.
TOLERANCE = 2e-5
# A prime, so that an address that wraps around lands on other values when the rows are repeated.
STORED_ROWS = 101
POLICY_ROWS = 64  # enough for each of a policy's ops to be drawn


@dataclass(frozen=True)
class Case:
    name: str
    stage: Augmentation | None  # None for a gather alone
    batch: Arrays
    stored: Arrays | None = None  # what the batch's "rows" are gathered from
    rows: int | None = None  # the program's batch size, where `batch` is repeated to fill it
    tolerance: float | None = TOLERANCE  # None for a program that is only timed
    deterministic: bool = False  # as after `enable_op_determinism`


def checked_cases() -> list[Case]:
    return [*_each_transform(), *_geometry(), *_colour(), *_stores(), _standard()]


def timed_cases() -> list[Case]:
    """At a training batch's size, where the results would be too large to carry."""
    return [
        replace(case, name=f"timed {case.name}", rows=BATCH, tolerance=None)
        for case in (*_each_at_full_size(), *_standard_with_more())
    ]


_FROM_FILES = Schema({"target": Entry("target", tf.uint8, becomes_unit=True)})


def _stage(*transforms: Transform, **options: Any) -> Augmentation:
    stage = Augmentation.checked(transforms, keypoint_pairs=[(0, 1)], **options)
    return replace(stage, classes=CLASSES, given=_FROM_FILES)


def _floats(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)


def _plain(image: np.ndarray = IMAGES) -> Arrays:
    return {"image": image, "key": keys(len(image)).numpy()}


def _labels(count: int = COUNT) -> Arrays:
    return {"label": np.arange(count) % CLASSES}


def _objects(count: int = COUNT) -> Arrays:
    random, frame = np.random.default_rng(1), np.array([WIDTH, HEIGHT])
    corner = random.uniform(0, 0.5, (count, 4, 2)) * frame
    boxes = np.concatenate([corner, corner + random.uniform(0.2, 0.5, corner.shape) * frame], -1)
    labels = random.integers(0, CLASSES, (count, 4))
    boxes[::2, -1], labels[::2, -1] = 0, -1  # padding
    points = random.uniform(0, 1, (count, 5, 3)) * [*frame, 0] + [0, 0, 1]
    return {"boxes": _floats(boxes), "box_labels": labels, "keypoints": _floats(points)}


def _mask(dtype: str = "uint8", count: int = COUNT) -> Arrays:
    blocks = np.random.default_rng(2).integers(0, 5, (count, HEIGHT, WIDTH))
    return {"mask": blocks[:, np.arange(HEIGHT) // 3][:, :, np.arange(WIDTH) // 3].astype(dtype)}


def _target(scale: int = 1) -> Arrays:
    return {"target": pictures(COUNT, HEIGHT * scale, WIDTH * scale, 1)}


def _annotated() -> Arrays:
    return _plain() | _mask() | _objects() | _target()


def _named() -> Iterator[tuple[str, Any]]:
    seen: collections.Counter[str] = collections.Counter()
    for transform in ALL:
        name = type(transform).__name__
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} {seen[name]}", transform


def _each_transform() -> Iterator[Case]:
    for name, transform in _named():
        stage = _stage(transform)
        batch = _annotated() if stage.warps() else _plain()
        yield Case(name, stage, batch | (_labels() if stage.mixes() else {}))


def _geometry() -> Iterator[Case]:
    turns = (gp.FlipLeftRight(), gp.Rotate(40), gp.Zoom(0.4))
    random = np.random.default_rng(3)
    windows = _floats(random.uniform([0, 0, 0.4, 0.4], [0.3, 0.3, 0.7, 0.7], (COUNT, 2, 4)))
    for mode in FILLS:
        fill = {"fill": mode, "fill_value": (0.2, 0.5, 0.9), "mask_fill": 255}
        stage = _stage(*turns, **fill)
        yield Case(f"fill {mode}", stage, _annotated())
        shifted = _stage(gp.RandomCrop(24, padding=6), **fill)
        yield Case(f"fill {mode}, whole pixels", shifted, _plain() | _mask())
        cropped = replace(stage, window_size=(20, 22))
        yield Case(f"fill {mode}, window", cropped, _annotated() | {WINDOW: windows[:, 0]})
    stage = _stage(*turns)
    alone = replace(_stage(), window_size=(20, 22))
    yield Case("window alone", alone, _annotated() | {WINDOW: windows[:, 0]})
    views = _stage(*turns, gp.Brightness(0.3), views=2)
    yield Case("views", views, _annotated())
    yield Case("views, window", replace(views, window_size=(20, 22)), _plain() | {WINDOW: windows})
    deep = IMAGES.astype(np.uint16) * 256 + random.integers(0, 256, IMAGES.shape, np.uint16)
    yield Case("uint16, int32 mask", stage, _plain(deep) | _mask("int32"))
    yield Case("uint16, CLAHE", _stage(gp.CLAHE(tiles=3)), _plain(deep[..., :1]))
    yield Case("float32, bool mask", stage, _plain(_floats(IMAGES / 255)) | _mask("bool"))
    yield Case("larger target", stage, _plain() | _target(2))
    detection = _stage(gp.Mosaic(), gp.RandomIoUCrop(24), gp.FlipLeftRight())
    numbered = replace(detection, rules=AnnotationRules(instances=True))
    yield Case("instance masks", numbered, _plain() | _mask() | _objects())


def _colour() -> Iterator[Case]:
    labelled = _plain() | _labels() | {"weight": _floats(np.arange(COUNT) < COUNT - 2)}
    objects = _objects() | {"keypoints": _objects()["keypoints"][:, None]}  # of one object each
    yield Case("MixUp, boxes, target", _stage(gp.MixUp(8.0)), labelled | objects | _target())
    yield Case("CutMix, mask, target", _stage(gp.CutMix()), labelled | _mask() | _target())
    yield Case("MixUp or CutMix", _stage(gp.OneOf(gp.MixUp(1.0), gp.CutMix())), labelled)
    yield Case("Erase with noise", _stage(gp.Erase(value="noise")), _plain())
    yield Case("Cast to uint8", _stage(gp.ToRange(0, 255), gp.Cast("uint8")), _plain())
    many = _plain(pictures(POLICY_ROWS, HEIGHT, WIDTH))
    for policy in (gp.RandAugment(1, 20), gp.TrivialAugment()):
        yield Case(f"{type(policy).__name__}, every op", _stage(policy), many)
    for transform in (gp.Equalize(), gp.CLAHE(tiles=3)):
        name = f"{type(transform).__name__}, deterministic"
        yield Case(name, _stage(transform), _plain(), deterministic=True)


def _stores() -> Iterator[Case]:
    random, count = np.random.default_rng(4), STORED_ROWS
    rows = {"rows": np.r_[count - 1, 0, random.integers(0, count, COUNT - 2)]}
    image = {"image": pictures(count, HEIGHT, WIDTH)}
    stored = image | _mask(count=count) | _objects(count)
    others = {
        dtype: random.integers(0, 2 if dtype == "bool" else 60_000, (count, 5, 3)).astype(dtype)
        for dtype in ("bool", "uint16", "int32", "float16")
    }
    yield Case("store", None, rows, stored | others | _labels(count), tolerance=0)
    stage = _stage(gp.RandomResizedCrop(24), gp.Rotate(15))
    yield Case("store, augmented", stage, rows | {"key": keys(COUNT).numpy()}, stored)
    yield Case(LARGE_STORE, None, rows, image, tolerance=0)


def _standard() -> Case:
    geometry = (gp.RandomResizedCrop(SIDE), gp.FlipLeftRight(), gp.Rotate(15))
    stage = Augmentation((*geometry, gp.Brightness(0.2), gp.Normalize()))
    # 64 results would take 38 MB. The tolerance is wider because float32 places a pixel less
    # finely in a larger image, and Normalize magnifies that. TF32 would round these by 1e-3.
    return Case(STANDARD, stage, _plain(pictures(3, 256, 256)), rows=BATCH, tolerance=4e-4)


def _each_at_full_size() -> Iterator[Case]:
    image = np.zeros((1, SIDE, SIDE, 3), np.uint8)  # only its shape is exported
    for name, transform in _named():
        if getattr(transform, "size", None):
            transform = replace(transform, size=SIDE)
        stage = _stage(transform)
        batch = _plain(image) | (_labels(1) if stage.mixes() else {})
        if isinstance(transform, gp.RandomIoUCrop):
            batch["boxes"] = _objects(1)["boxes"]
        yield Case(name, stage, batch)


def _standard_with_more() -> Iterator[Case]:
    standard = _standard()
    image, key = standard.batch["image"], standard.batch["key"]
    targets = {"mask": image[..., 0], "boxes": _objects(len(key))["boxes"]}
    yield Case(f"{STANDARD}, mask and boxes", standard.stage, standard.batch | targets)
    stored = {"image": np.zeros((BATCH, *image.shape[1:]), image.dtype)}
    rows = {"rows": np.arange(len(key)), "key": key}
    yield Case(f"{STANDARD}, from a store", standard.stage, rows, stored)
