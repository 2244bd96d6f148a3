"""The parts of the device stage that look at a batch's objects."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import tensorflow as tf

from gpupipe.device.annotations import AnnotationRules, whole_boxes
from gpupipe.device.detection.tiles import MosaicTiles
from gpupipe.device.mapping import Mapping
from gpupipe.device.matrix import Matrix
from gpupipe.transforms.base import Batch, Step, per_sample
from gpupipe.transforms.detection import Mosaic, RandomIoUCrop, iou_window


def gather_geometry(
    batch: Batch, mapping: Mapping, steps: Iterable[Step], rules: AnnotationRules
) -> tuple[Batch, Mapping]:
    """`mapping` followed by `steps`, and the batch with its coordinates in the source's frame.

    A `Mosaic` must be the first step. Its tiles then are the source.
    """
    for step in steps:
        if isinstance(step.transform, Mosaic):
            if "label" in batch and batch.keys().isdisjoint(
                {"boxes", "keypoints", "mask", "target"}
            ):
                raise ValueError(
                    'Mosaic shows four samples, but "label" would stay that of the top left one. '
                    "To mix classes, use CutMix. Otherwise leave the label out."
                )
            tiles = MosaicTiles.drawn(step, batch, mapping.size, has_instances(batch, rules))
            batch = batch | tiles.coordinates(batch, mapping.size)
            mapping = replace(mapping, tiles=tiles, exact=False)
        elif isinstance(step.transform, RandomIoUCrop):
            mapping = _zoomed_in(batch, mapping, step.transform, step, rules)
        mapping = mapping.then(step)
    return batch, mapping


def _zoomed_in(
    batch: Batch, mapping: Mapping, crop: RandomIoUCrop, step: Step, rules: AnnotationRules
) -> Mapping:
    """With the crop's window stretched over the frame."""
    if "boxes" not in batch:
        raise ValueError(
            'RandomIoUCrop chooses its window by the "boxes", but the batch has none. '
            "Use RandomResizedCrop."
        )
    boxes = whole_boxes(batch, mapping)
    window = iou_window(crop, step.draws, boxes, mapping.size, rules.min_box_visibility)
    (left, top), (across, down) = (tf.unstack(tf.cast(v, tf.float64), axis=1) for v in window)
    wide, tall = mapping.size[1] / across, mapping.size[0] / down
    zoom = Matrix.of([[wide, 0, -left * wide], [0, tall, -top * tall]])
    zoom = zoom if step.chosen is None else zoom.only_for(step.chosen)
    return replace(mapping, matrices=(*mapping.matrices[:-1], mapping.matrices[-1].then(zoom)))


def has_instances(batch: Batch, rules: AnnotationRules) -> bool:
    return rules.instances and all(name in batch for name in ("mask", "boxes", "box_labels"))


def without_dropped_instances(batch: Batch, fill: int) -> tf.Tensor:
    """What is left of an object whose box has become padding is background."""
    mask, box_labels = batch["mask"], batch["box_labels"]
    count = box_labels.shape[1]
    if 0 < fill <= count or count > mask.dtype.max:
        raise ValueError(
            f"The masks number up to {count:,} instances, which mask_fill={fill} must not be among "
            f"and {mask.dtype.name} must hold. Use mask_fill=0 or {mask.dtype.max}."
        )
    # Floats, because a GPU gathers no narrow integers.
    numbers = tf.cast(mask, tf.float32)
    rows = tf.cast(tf.minimum(tf.maximum(numbers - 1, 0.0), count - 1.0), tf.int64)
    samples = tf.range(tf.shape(mask, out_type=tf.int64)[0])
    rows += per_sample(samples * count, mask.shape.rank)
    labels = tf.gather(tf.reshape(tf.cast(box_labels, tf.float32), [-1]), rows)
    return tf.cast(tf.where((labels < 0) & (numbers <= count), 0.0, numbers), mask.dtype)
