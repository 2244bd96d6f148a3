"""The device stage as plain tensor code, the same for both engines."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from collections.abc import Mapping as Entries
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import arguments, limits
from gpupipe.base.draws import Draws, fold
from gpupipe.base.schema import COORDINATES, PICTURES, Schema, axes_of
from gpupipe.device.annotations import ANNOTATIONS, AnnotationRules, move_coordinates
from gpupipe.device.detection import objects
from gpupipe.device.float_scale import FloatScale
from gpupipe.device.mapping import Mapping
from gpupipe.device.order import check_order, not_for_some
from gpupipe.device.rehearsal import pooled_draws
from gpupipe.device.sampling import Backend
from gpupipe.device.target import warp_target
from gpupipe.device.warp import FILLS, Fill, to_unit, white_of
from gpupipe.device.window import WINDOW, warp_pixels, window_mapping
from gpupipe.transforms import base
from gpupipe.transforms.base import Batch, Step, Transform
from gpupipe.transforms.detection import Mosaic
from gpupipe.transforms.fusion import computed_once, tracing_for
from gpupipe.transforms.keep_target import KeepTarget, holds_classes
from gpupipe.transforms.output import Cast, ChannelsFirst, scales_target


@dataclass(frozen=True)
class Augmentation:
    """What the device is asked to do."""

    transforms: tuple[Transform, ...] = ()
    fill: Fill = Fill()  # noqa: RUF009 (frozen)
    rules: AnnotationRules = AnnotationRules()  # noqa: RUF009
    views: int = 1
    classes: int | None = None  # how many, for mixing integer labels
    window_size: arguments.Size | None = None  # what a batch's `WINDOW` is stretched to
    given: Schema = Schema()  # noqa: RUF009 (what a pipeline's host half delivers)

    @classmethod
    def checked(
        cls,
        transforms: Sequence[Any],
        *,
        fill: str = "constant",
        fill_value: float | Sequence[float] = 0,
        mask_fill: int = 0,
        views: int = 1,
        min_box_visibility: float = AnnotationRules.min_box_visibility,
        keypoint_pairs: Iterable[Sequence[int]] = (),
    ) -> Augmentation:
        """From the arguments of `augment` and `Augmenter`."""
        return cls(
            base.check_transforms("augment", transforms),
            Fill(
                arguments.one_of("fill", fill, list(FILLS)),
                arguments.numbers_of("fill_value", fill_value),
                arguments.whole_number("mask_fill", mask_fill, -(2**63)),
            ),
            AnnotationRules(
                arguments.number("min_box_visibility", min_box_visibility, 0, 1),
                _checked_pairs(keypoint_pairs),
            ),
            arguments.whole_number("views", views, 1, limits.VIEWS),
        )

    def outline(self) -> list[Step]:
        """The steps, to be looked at and not run."""
        with tf.Graph().as_default():
            return base.unfold(self.transforms, Draws(tf.zeros([1], tf.int64)))

    def warps(self) -> int:
        """How many times pixels are moved: once, unless colour comes between geometry."""
        steps = self.outline()
        moves = sum(group[0].moves for group in _passes(steps))
        return moves + (self.window_size is not None and not _takes_window(steps))

    def mirrors(self, frame: arguments.Size) -> bool:
        """Whether any of many samples comes out as a mirror image. It runs eagerly."""
        steps = base.unfold(self.transforms, Draws(fold(0, tf.range(4096, dtype=tf.int64))))
        moving = (step for step in steps if step.moves and not _is_mosaic(step))
        return bool(
            np.any(functools.reduce(Mapping.then, moving, Mapping(frame, frame)).handedness() < 0)
        )

    def mixes(self) -> bool:
        """Whether samples are mixed, which makes their labels soft."""
        return any(step.mixes for step in self.outline())

    def is_channels_first(self) -> bool:
        return any(isinstance(step.transform, ChannelsFirst) for step in self.outline())

    def joins(self) -> bool:
        """Whether a result shows other samples too, mixed in or as a mosaic's tiles."""
        return any(step.mixes or _is_mosaic(step) for step in self.outline())

    def inputs(self, schema: Schema) -> tuple[str, ...]:
        """The entries that `run` reads, where a batch has them. The rest pass by."""
        window = (WINDOW,) if self.window_size else ()
        mixed = ("label", "weight") if self.joins() else ()
        return ("image", "key", *window, *ANNOTATIONS, *schema.named("target"), *mixed)

    def schema_of(self, batch: Entries[str, Any]) -> Schema:
        """What a batch's arrays are. Those that aren't as `given` get their roles now."""
        arrays = {name: spec for name, value in batch.items() if (spec := _spec_of(value))}
        rows = arrays["image"].shape[:1] if "image" in arrays else [None]
        specs = {
            name: tf.TensorSpec(spec.shape[1:], spec.dtype)
            for name, spec in arrays.items()
            if spec.shape[:1].is_compatible_with(rows)
        }
        known = [
            k for k, s in specs.items() if k in self.given and s.shape == self.given[k].spec.shape
        ]
        new = {k: s for k, s in specs.items() if k not in known or "image" not in known}
        schema = self.given.without(*(name for name in self.given if name not in specs))
        if not new:
            return schema
        if not (self.views > 1 and "image" in specs and specs["image"].shape.rank == 4):
            return schema.receiving(new)
        # Each view brings its own image, and so also all that moves with the image.
        inner = {k: tf.TensorSpec(s.shape[1:], s.dtype) for k, s in new.items() if s.shape.rank}
        framed = schema.receiving(inner)
        views = [k for k in framed.named(*PICTURES, *COORDINATES, "stray") if k in new]
        axes = axes_of(view=self.views)
        return schema.receiving(new, ()).adding({k: replace(framed[k], axes=axes) for k in views})

    def run(self, batch: Batch, fused: bool, cpu: bool = False) -> Batch:
        """Augment a batch of `inputs`. `fused` says that XLA will compile it, for a `cpu` or not.

        With several views the results lie one after another.
        """
        with tracing_for(gpu=not cpu):
            return self._run_views(batch, Backend(fused, cpu))

    def _run_views(self, batch: Batch, backend: Backend) -> Batch:
        schema = self.schema_of(batch)
        if "target" in schema and schema["target"].becomes_unit:
            batch = batch | {"target": to_unit(batch["target"], white_of(batch["target"].dtype))}
        if self.views == 1:
            return self._run_view(batch, backend)
        views = []
        for view in range(self.views):
            own = {k: batch[k][:, view] for k in (*schema.along("view"), WINDOW) if k in batch}
            own["key"] = fold(batch["key"], view)
            views.append(self._run_view(batch | own, backend))
        return {name: tf.concat([view[name] for view in views], 0) for name in views[0]}

    def _run_view(self, batch: Batch, backend: Backend) -> Batch:
        batch = dict(batch)
        keys = batch.pop("key")
        if backend.counts_launches:
            size = self.window_size if WINDOW in batch else None
            draws = pooled_draws(self.transforms, keys, size or tuple(batch["image"].shape[1:3]))
        else:
            draws = Draws(keys)
        steps = base.unfold(self.transforms, draws)
        check_order(steps)
        # A pipeline has looked at its floats already.
        is_checked = "image" in self.given
        scale, target_scale = FloatScale(steps, batch["image"], is_checked), None
        is_channels_first = any(isinstance(step.transform, ChannelsFirst) for step in steps)
        steps = [step for step in steps if not isinstance(step.transform, ChannelsFirst)]
        if WINDOW in batch and not _takes_window(steps):
            batch = self._warp(batch, [], backend)
            if steps and steps[0].moves:
                batch["image"] = computed_once(batch["image"])
        if not steps or not steps[0].moves:
            batch["image"] = to_unit(batch["image"], white_of(batch["image"].dtype))
        for place, group in enumerate(_passes(steps)):
            if place and not getattr(group[0].transform, "_pointwise", False):
                batch["image"] = computed_once(batch["image"])
            if group[0].moves:
                batch = self._warp(batch, group, backend)
            elif group[0].mixes:
                batch |= self._mix(batch, group)
            elif isinstance(group[0].transform, KeepTarget):
                batch["target"] = batch["image"]
            else:
                batch["image"] = scale.around(group[0], batch["image"], _recolor)
            if scales_target(group[0].transform) and "target" in batch:
                if target_scale is None:
                    own = [step for step in steps if scales_target(step.transform)]
                    target_scale = FloatScale(own, batch["target"], is_checked)
                batch["target"] = target_scale.around(group[0], _unit(batch["target"]), _rescale)
        if objects.has_instances(batch, self.rules):
            batch["mask"] = objects.without_dropped_instances(batch, self.fill.mask_value)
        return _channels_first(batch) if is_channels_first else batch

    def _mix(self, unmixed: Batch, steps: Iterable[Step]) -> Batch:
        batch = dict(unmixed)
        for step in steps:
            assert isinstance(step.transform, base.BatchTransform)
            batch |= step.transform._mix(batch, unmixed, step, self.classes)  # noqa: SLF001
        return batch

    def _warp(self, batch: Batch, steps: Sequence[Step], backend: Backend) -> Batch:
        batch, image, window = dict(batch), batch["image"], None
        base.per_channel("fill_value", self.fill.value, image)
        size = (image.shape[1], image.shape[2])
        if WINDOW in batch and self.window_size:
            window = window_mapping(batch.pop(WINDOW), size, self.window_size)
            batch |= move_coordinates(batch, window, self.rules)
            size = window.size
        batch, mapping = objects.gather_geometry(batch, Mapping(size, size), steps, self.rules)
        batch |= move_coordinates(batch, mapping, self.rules)
        # Bilinear sampling reads two pixels each way, so a stronger reduction needs more samples.
        reduced = mapping.size if any(step.averages for step in steps) else size
        fineness = math.ceil(max(np.divide(image.shape[1:3], reduced)) / 2)
        way = window, mapping, self.fill, backend, fineness
        if "target" in batch:
            batch["target"] = warp_target(batch["target"], *way)
        return batch | warp_pixels(batch, *way)


def _spec_of(value: Any) -> tf.TensorSpec | None:
    """None for what isn't a dense array of numbers or text with an axis."""
    if isinstance(value, list | tuple) and value and (row := _spec_of(value[0])):
        return tf.TensorSpec([len(value), *row.shape], row.dtype)
    if isinstance(value, np.ndarray) and value.ndim:
        is_number = value.dtype.kind in "biuf" and value.itemsize <= 8
        return tf.TensorSpec(value.shape, value.dtype.name if is_number else tf.string)
    if isinstance(value, tf.Tensor | tf.Variable | tf.TensorSpec) and value.shape.rank:
        return tf.TensorSpec(value.shape, value.dtype)
    return None


def _passes(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Adjacent geometry is done together, and so is adjacent mixing. Colour goes step by step."""
    for together, group in itertools.groupby(steps, lambda step: (step.moves, step.mixes)):
        run = list(group)
        # A mosaic is made of finished images, so it starts a resample.
        starts = [n for n, step in enumerate(run) if not n or not any(together) or _is_mosaic(step)]
        yield from (run[start:end] for start, end in itertools.pairwise([*starts, len(run)]))


def _is_mosaic(step: Step) -> bool:
    return isinstance(step.transform, Mosaic)


def _takes_window(steps: Sequence[Step]) -> bool:
    """Whether the chain starts with a resample that can also cut a crop's window."""
    return bool(steps) and steps[0].moves and not _is_mosaic(steps[0])


def _recolor(image: tf.Tensor, step: Step) -> tf.Tensor:
    if not isinstance(step.transform, base.ColorTransform):
        raise TypeError(
            f"{step.transform!r} must subclass gp.ColorTransform or gp.GeometricTransform."
        )
    changed = step.transform.apply(image, step.draws)
    if not isinstance(step.transform, Cast):
        changed = _checked_result(step.transform, changed, image.shape)
    if step.chosen is None:
        return changed
    if changed.shape[1:] != image.shape[1:]:
        raise not_for_some(step.transform)
    return tf.where(base.per_sample(step.chosen), changed, image)


def _unit(target: tf.Tensor) -> tf.Tensor:
    if holds_classes(target.dtype):
        raise ValueError(
            f'target=True scales pixels, but the "target" is {target.dtype.name}, which holds '
            "class numbers. Leave it out, or give the target as uint8, uint16 or floats."
        )
    return to_unit(target, white_of(target.dtype))


def _rescale(target: tf.Tensor, step: Step) -> tf.Tensor:
    if target.shape.rank == 4:
        return _recolor(target, step)
    return tf.squeeze(_recolor(tf.expand_dims(target, -1), step), -1)


def _channels_first(batch: Batch) -> Batch:
    planar = (name for name in PICTURES if name in batch and batch[name].shape.rank == 4)
    return batch | {name: tf.transpose(batch[name], [0, 3, 1, 2]) for name in planar}


def _checked_result(transform: Transform, result: Any, shape: tf.TensorShape) -> tf.Tensor:
    """What a user's code returned, as float32 of a known shape."""
    if not tf.is_tensor(result) or not result.dtype.is_floating:
        got = result.dtype.name if tf.is_tensor(result) else type(result).__name__
        raise TypeError(
            f"{transform} must return a tensor of floats, but returned {got}. "
            "To change the type, end the chain with gp.Cast."
        )
    frame = shape[:3].concatenate([None])
    if not frame.is_compatible_with(result.shape):
        raise ValueError(
            f"{transform} turned images of {shape} into {result.shape}, but may change only the "
            "channels. Change the size with gp.Resize or a crop, which masks and boxes can follow."
        )
    channels = frame.merge_with(result.shape)[3] or shape[3]
    return tf.cast(tf.ensure_shape(result, [*shape[:3], channels]), tf.float32)


def _checked_pairs(pairs: Iterable[Sequence[int]]) -> tuple[tuple[int, int], ...]:
    listed = list(pairs)
    if not all(arguments.is_sequence(pair) and len(pair) == 2 for pair in listed):
        raise ValueError(f"keypoint_pairs must be like [(1, 2), (3, 4)], but got {pairs!r}.")
    points = [arguments.whole_number("keypoint_pairs", n, 0) for pair in listed for n in pair]
    if len(set(points)) != len(points):
        raise ValueError(f"keypoint_pairs must name each point once, but got {pairs!r}.")
    return tuple(zip(points[::2], points[1::2], strict=True))
