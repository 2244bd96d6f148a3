"""Mixing each sample with a partner from its batch, and its label to match."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import tensorflow as tf

from gpupipe.base.arguments import number
from gpupipe.base.draws import Draws
from gpupipe.transforms.base import Batch, BatchTransform, Step, per_sample
from gpupipe.transforms.filters import in_rectangle
from gpupipe.transforms.keep_target import holds_classes, in_type


def symmetric_beta(draws: Draws, alpha: float) -> tf.Tensor:
    """float32 `[batch]` from Beta(alpha, alpha), exactly and with no rejection.

    With T from Student's t of n = 2 alpha degrees of freedom, 1/2 + T / (2 sqrt(n + T²)) has that
    distribution, and T has a polar form like the normal's.
    """
    q = tf.exp(tf.math.log(1 - draws.uniform()) / alpha)
    leg = tf.sqrt(1 - q) * tf.cos(draws.uniform(0, 2 * math.pi))
    return tf.minimum(tf.maximum(0.5 + 0.5 * leg / tf.sqrt(q + leg * leg), 0.0), 1.0)


def real_rows(batch: Batch) -> tf.Tensor:
    if "weight" not in batch:
        return tf.fill(tf.shape(batch["image"])[:1], True)
    if batch["weight"].shape.rank != 1:
        raise ValueError(f"Mixing needs one weight a sample, but got {batch['weight'].shape}.")
    return tf.not_equal(tf.cast(batch["weight"], tf.float32), 0.0)


def partners(real: tf.Tensor, draws: Draws, count: int = 1) -> tuple[list[tf.Tensor], tf.Tensor]:
    """For each row `count` other real ones, whatever the padding, and whether there are any.

    They differ from each other where the batch has enough. A row with none gets itself.
    """
    ones = tf.cast(real, tf.int64)
    so_far, total = tf.cumsum(ones), tf.reduce_sum(ones)
    first, paired = draws.integers(tf.maximum(total - 1, 0)), real & (total > 1)
    found = []
    for n in range(count):
        ahead = (first + n) % tf.maximum(total - 1, 1) if n else first
        place = (so_far + ahead) % tf.maximum(total, 1)
        rows = tf.reduce_sum(tf.cast(so_far <= place[:, None], tf.int64), axis=1)
        found.append(tf.where(paired, rows, tf.range(tf.shape(real, out_type=tf.int64)[0])))
    return found, paired


def joined_objects(
    own: Batch, others: Batch, rows: Sequence[tf.Tensor], chosen: tf.Tensor
) -> Batch:
    """Each sample's boxes and keypoints, followed by those of its `rows` in `others`.

    A sample that isn't `chosen` gets padding in their place.
    """
    joined = {}
    for name, padding in (("boxes", 0), ("box_labels", -1), ("keypoints", 0)):
        if name not in own:
            continue
        # A GPU keeps int32 in host memory.
        wide = tf.float64 if own[name].dtype == tf.float64 else tf.float32
        wide = tf.int64 if name == "box_labels" else wide
        theirs, keep = tf.cast(others[name], wide), per_sample(chosen, own[name].shape.rank)
        added = [tf.where(keep, tf.gather(theirs, r), tf.constant(padding, wide)) for r in rows]
        lists = tf.concat([tf.cast(own[name], wide), *added], axis=1)
        joined[name] = tf.cast(lists, own[name].dtype) if name == "box_labels" else lists
    return joined


def _soft_labels(name: str, batch: Batch, classes: int | None) -> tf.Tensor:
    """float32 `[batch, classes]`."""
    label = batch["label"]
    columns = label.shape[1] if label.shape.rank == 2 else None
    if columns is not None and (columns == classes or (classes is None and columns > 1)):
        return tf.cast(label, tf.float32)
    if not label.dtype.is_integer or not (label.shape.rank == 1 or columns == 1):
        raise ValueError(
            f"{name} mixes class labels: integers, or one-hot or multi-hot rows of "
            f"[batch, {classes or 'classes'}]. Got {label.shape} of {label.dtype.name}. "
            "Regression targets can't be mixed."
        )
    if classes is None:
        raise ValueError(
            f"{name} needs the number of classes to make integer labels soft. "
            "Give Augmenter(..., classes=n), a source that knows its classes, or one-hot labels."
        )
    index = tf.reshape(tf.cast(label, tf.int64), [-1, 1])
    one_hot = tf.cast(tf.equal(index, np.arange(classes, dtype=np.int64)), tf.float32)
    # A compiled step can't raise, and a row of zeros would train on in silence.
    unknown = ((index < 0) | (index >= classes)) & real_rows(batch)[:, None]
    return tf.where(unknown, math.nan, one_hot)


class _Mix(BatchTransform, abc.ABC):
    alpha: float
    _targets: ClassVar[tuple[str, ...]]  # what it can mix beside the image

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tidy("alpha", number, 1e-3, 1e3)

    @abc.abstractmethod
    def _combine(
        self, batch: Batch, unmixed: Batch, partner: tf.Tensor, share: tf.Tensor, draws: Draws
    ) -> tuple[Batch, tf.Tensor]:
        """The pixels with about `share` of each partner's, and the share that they really have."""

    def _mix(self, batch: Batch, unmixed: Batch, step: Step, classes: int | None) -> Batch:
        self._check_targets(batch)
        [partner], paired = partners(real_rows(batch), step.draws)
        share = symmetric_beta(step.draws, self.alpha)
        chosen = step.only_for(paired).chosen
        share = tf.where(chosen, share, 0.0)
        mixed, share = self._combine(batch, unmixed, partner, share, step.draws)
        mixed |= joined_objects(batch, unmixed, [partner], chosen)
        if "label" in batch:
            own, others = (_soft_labels(self._name, it, classes) for it in (batch, unmixed))
            blended = _towards(own, tf.gather(others, partner), share)
            mixed["label"] = tf.where(share[:, None] > 0, blended, own)
        if "weight" in batch and batch["weight"].dtype.is_floating:
            own, others = batch["weight"], tf.gather(unmixed["weight"], partner)
            mixed["weight"] = _towards(own, others, tf.cast(share, own.dtype))
        return mixed

    def _check_targets(self, batch: Batch) -> None:
        for target in ("mask", "boxes", "keypoints"):
            # One set of keypoints for a whole image has no room for a partner's.
            is_single = target == "keypoints" and target in batch and batch[target].shape.rank == 3
            if target in batch and (target not in self._targets or is_single):
                other = ", or use CutMix, which pastes masks too" if target == "mask" else ""
                raise ValueError(
                    f'{self._name} has no right answer for the "{target}" of this batch. '
                    f"Leave {self._name} out{other}."
                )
        if not any(target in batch for target in self._targets):
            wanted = " or a ".join(f'"{target}"' for target in self._targets)
            raise ValueError(f"{self._name} needs a {wanted} to mix, but the batch has none.")


def _towards(own: tf.Tensor, other: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    return own + (other - own) * per_sample(share, own.shape.rank)


@dataclass(frozen=True)
class MixUp(_Mix):
    """Blend each image, its label and its `target` with those of another sample of the batch.

    Labels become float32 `[batch, classes]`, so train with a categorical loss.

    Args:
        alpha: The partner's share is drawn from Beta(`alpha`, `alpha`). With boxes, use one such as
            32, so that both images show.
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.MixUp(0.2))

    Notes:
        - One-hot and multi-hot labels are mixed as they are. An `Augmenter` needs `classes` for
          integer labels, and one outside them becomes NaN. One float for each sample is refused,
          and so are masks.
        - The lists of boxes and keypoints double, with the partner's last. With those or with a
          `target`, no label is needed.
        - Rows with a `weight` of 0 are neither changed nor used. Float weights are mixed as the
          labels are.
    """

    alpha: float = 0.2
    p: float = 1.0
    _targets = ("label", "target", "boxes", "keypoints")

    def _combine(
        self, batch: Batch, unmixed: Batch, partner: tf.Tensor, share: tf.Tensor, draws: Draws
    ) -> tuple[Batch, tf.Tensor]:
        other = tf.gather(unmixed["image"], partner)
        mixed = {"image": _towards(batch["image"], other, share)}
        if "target" in batch:
            dtype = batch["target"].dtype
            if holds_classes(dtype):
                raise ValueError(
                    f'MixUp can\'t blend a "target" of {dtype.name}, which holds class numbers. '
                    "Use CutMix, or give the target as floats."
                )
            own, others = (tf.cast(it["target"], tf.float32) for it in (batch, unmixed))
            mixed["target"] = in_type(_towards(own, tf.gather(others, partner), share), dtype)
        return mixed, share


@dataclass(frozen=True)
class CutMix(_Mix):
    """Paste a rectangle from another sample of the batch into each image, mask and `target`.

    The rectangle is cut off at the frame. Labels become float32 `[batch, classes]`, and are mixed
    by the area really pasted. Labels and weights follow the rules of `MixUp`. Boxes, and keypoints
    for each object, are refused.

    Args:
        alpha: The rectangle's share of the area is drawn from Beta(`alpha`, `alpha`).
        p: The chance that a sample is changed.

    Example:
        train = pipeline.augment(gp.OneOf(gp.MixUp(), gp.CutMix()))
    """

    alpha: float = 1.0
    p: float = 1.0
    _targets = ("label", "mask", "target")

    def _combine(
        self, batch: Batch, unmixed: Batch, partner: tf.Tensor, share: tf.Tensor, draws: Draws
    ) -> tuple[Batch, tf.Tensor]:
        image = batch["image"]
        frame = np.array(image.shape[1:3], np.float32)
        centre, half = draws.uniform(shape=[2]) * frame, tf.sqrt(share)[:, None] * (frame / 2)
        corner = tf.maximum(tf.floor(centre - half + 0.5), 0.0)
        extent = tf.minimum(tf.floor(centre + half + 0.5), frame) - corner
        mixed = {}
        for name in sorted(batch.keys() & {"image", "mask", "target"}):
            planes = batch[name]
            scale = planes.shape[1] // image.shape[1]  # a target may be larger
            patch = in_rectangle(planes, corner * scale, extent * scale)
            patch = patch if planes.shape.rank == 4 else tf.squeeze(patch, -1)
            # A GPU gathers no narrow integers, and keeps int32 in host memory.
            wide = planes.dtype if planes.dtype.is_floating else tf.int64
            own, others = (tf.cast(it[name], wide) for it in (batch, unmixed))
            mixed[name] = tf.cast(tf.where(patch, tf.gather(others, partner), own), planes.dtype)
        return mixed, extent[:, 0] * extent[:, 1] / frame.prod()
