"""`tta=`: a model's mean over exactly the mirror images and quarter turns of its input."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import tensorflow as tf

from gpupipe.base import arguments
from gpupipe.base.lanes import keras_lanes
from gpupipe.base.lanes.keras_lanes import Model, keras
from gpupipe.host.built import Built
from gpupipe.training.keras.views import Layout, has_channels_first, is_map, score_shapes

Tta = Literal["mirror", "flips", "dihedral"] | None

# Whether each view is transposed, flipped up and down, and flipped left and right.
_VIEWS = list(itertools.product((False, True), repeat=3))
_OPS = keras.ops if keras_lanes.BACKEND == "jax" else tf
_COUNTS = {"mirror": 2, "flips": 4, "dihedral": 8}


@dataclass(frozen=True)
class Symmetries:
    count: int
    layout: Layout
    moves: Any  # for each of the model's inputs, whether it is a picture
    score_shapes: tuple[tuple[int, ...], ...]  # not empty where others may be coordinates

    @classmethod
    def of(cls, tta: Tta, built: Built, x: Any = "image") -> Symmetries:
        count = _COUNTS[arguments.one_of("tta", str(tta), list(_COUNTS))]
        schema, layout = built.host.schema, Layout.of(built)
        for name in set(tf.nest.flatten(x)) & {*schema.named("boxes", "keypoints", "stray")}:
            raise ValueError(
                f"tta turns pictures, but the model also takes {name!r}. Leave tta out."
            )
        moves = tf.nest.map_structure(lambda name: name in (*schema.pictures, "target"), x)
        image = built.augmented_spec["image"].shape
        if image.rank < 3 or not any(tf.nest.flatten(moves)):
            raise ValueError(f"tta turns pictures, but x={x!r} names none.")
        height, width = image[2:] if layout.is_channels_first else image[1:3]
        if count == 8 and height != width:
            raise ValueError(
                f'tta="dihedral" needs square images, not {height} × {width}. Use "flips".'
            )
        return cls(count, layout, moves, score_shapes(built))

    def mean(self, model: Model, inputs: Any) -> Any:
        flat, moves = tf.nest.flatten(inputs), tf.nest.flatten(self.moves)
        picture = flat[moves.index(True)]
        frame = tuple(picture.shape[axis] for axis in self._axes(picture))
        total: list[tf.Tensor] = []
        for view in _VIEWS[: self.count]:
            # One view after another, so that the device never holds the activations of several.
            with tf.control_dependencies(total if _OPS is tf else []):
                turned = [
                    self._turned(each, view) if m else each
                    for each, m in zip(flat, moves, strict=True)
                ]
            outputs = model(tf.nest.pack_sequence_as(inputs, turned), training=False)
            parts = [self._turned_back(each, view, frame) for each in tf.nest.flatten(outputs)]
            total = [*map(_OPS.add, total, parts)] if total else parts
        types = (each.dtype for each in tf.nest.flatten(outputs))
        means = [
            _OPS.cast(each / self.count, dtype) for each, dtype in zip(total, types, strict=True)
        ]
        return tf.nest.pack_sequence_as(outputs, means)

    def _axes(self, planes: tf.Tensor) -> tuple[int, int]:
        return (2, 3) if self.layout.is_channels_first and len(planes.shape) == 4 else (1, 2)

    def _turned(self, planes: tf.Tensor, view: tuple[bool, ...]) -> tf.Tensor:
        planes, axes = tf.identity(planes) if _OPS is tf else planes, self._axes(planes)
        return _flipped(_transposed(planes, view, axes), view, axes)

    def _turned_back(self, output: tf.Tensor, view: tuple[bool, ...], frame: Any) -> tf.Tensor:
        if not tf.as_dtype(output.dtype).is_floating:
            raise ValueError(
                f"tta averages the views, but the model gives {output.dtype.name}. Let it give "
                "probabilities, and take their argmax afterwards."
            )
        output, shape = _OPS.cast(output, "float32"), tuple(output.shape[1:])
        axes = (2, 3) if has_channels_first(shape, frame, self.layout) else (1, 2)
        if axes == (2, 3) or (len(shape) > 1 and (None in shape[:2] or is_map(shape, frame))):
            return _transposed(_flipped(output, view, axes), view, axes)
        if self.score_shapes and shape not in self.score_shapes:
            raise ValueError(
                f"The model's output of {list(shape)} may hold boxes or keypoints, which differ "
                "from view to view and can't be averaged. Leave tta out."
            )
        return output


def _transposed(planes: tf.Tensor, view: tuple[bool, ...], axes: tuple[int, int]) -> tf.Tensor:
    order, (rows, columns) = [*range(len(planes.shape))], axes
    order[rows], order[columns] = columns, rows
    return _OPS.transpose(planes, order) if view[0] else planes


def _flipped(planes: tf.Tensor, view: tuple[bool, ...], axes: tuple[int, int]) -> tf.Tensor:
    chosen = list(itertools.compress(axes, view[1:]))
    return (tf.reverse if _OPS is tf else _OPS.flip)(planes, chosen) if chosen else planes


class _Averaged(keras.Model):
    def __init__(self, model: Model, symmetries: Symmetries) -> None:
        super().__init__(name="averaged", autocast=False)
        self.model, self._mean = model, symmetries.mean
        self.built = True
        self.jit_compile, self.run_eagerly = model.jit_compile, model.run_eagerly

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self._mean(self.model, inputs)


def averaged(model: Model, tta: Tta, built: Built, x: Any = "image") -> Model:
    """A model that gives the mean over the views. It is kept until `model` is compiled again."""
    if tta is None:
        return model
    symmetries = Symmetries.of(tta, built, x)
    kept = vars(keras_lanes.keras_function(model, "predict")).setdefault("_gpupipe_averaged", {})
    if (key := repr(symmetries)) not in kept:
        with keras_lanes.strategy_of(model).scope():
            kept[key] = _Averaged(model, symmetries)
    return kept[key]
