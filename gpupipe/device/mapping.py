"""A chain of geometry, gathered into one map between a source frame and a result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from gpupipe.base.arguments import Size
from gpupipe.device.detection.tiles import MosaicTiles
from gpupipe.device.matrix import Entry, Matrix, times
from gpupipe.device.sampling import Backend
from gpupipe.transforms.base import FieldTransform, GeometricTransform, Step, per_sample

Points = tuple[tf.Tensor, tf.Tensor]
Field = Callable[[tf.Tensor, tf.Tensor], Points]

_INVERSION_ROUNDS, _INVERSION_STEP = 24, 0.75


@dataclass(frozen=True)
class Mapping:
    """Matrices, with a displacement field between each two where the chain has any."""

    source: Size
    size: Size
    matrices: tuple[Matrix, ...] = (Matrix(),)
    fields: tuple[Field, ...] = ()
    exact: bool = True
    shows_fill: bool = False
    tiles: MosaicTiles | None = None  # where the source is a mosaic of several samples

    def then(self, step: Step) -> Mapping:
        transform, chosen = step.transform, step.chosen
        if isinstance(transform, FieldTransform):
            return replace(
                self,
                matrices=(*self.matrices, Matrix()),
                fields=(*self.fields, _only_for(transform._field(step.draws, self.size), chosen)),  # noqa: SLF001
                exact=False,
                shows_fill=True,
            )
        assert isinstance(transform, GeometricTransform)
        matrix = Matrix.of(transform.matrix(step.draws, *self.size))
        size = transform._output_size(self.size)  # noqa: SLF001
        if chosen is not None:
            if size != self.size:
                raise ValueError(
                    f"{transform} changes the size, so it can't apply to only some samples of a "
                    "batch. Move it out of its OneOf or Group."
                )
            matrix = matrix.only_for(chosen)
        return replace(
            self,
            size=size,
            matrices=(*self.matrices[:-1], self.matrices[-1].then(matrix)),
            exact=self.exact and transform._exact,  # noqa: SLF001
            shows_fill=self.shows_fill or transform._shows_fill(self.size),  # noqa: SLF001
        )

    def finer(self, times: int) -> Mapping:
        """The same map, onto a result with `times` as many pixels each way."""
        last = self.matrices[-1].then(Matrix.of([[times, 0, 0], [0, times, 0]]))
        size = (self.size[0] * times, self.size[1] * times)
        return replace(self, size=size, matrices=(*self.matrices[:-1], last), exact=False)

    def pixel_matrix(self) -> Matrix:
        """From a result pixel's number to the source pixel's, where there is no field."""
        return Matrix.shift(0.5).then(self.matrices[0].inverse()).then(Matrix.shift(-0.5))

    def source_pixels(self) -> Points:
        """Where each result pixel lies in the source, in pixel numbers.

        Both broadcast to `[batch, height, width]`.
        """
        y = tf.reshape(tf.range(self.size[0], dtype=tf.float32), [1, -1, 1])
        x = tf.reshape(tf.range(self.size[1], dtype=tf.float32), [1, 1, -1])
        if not self.fields:
            return self.pixel_matrix().settled().apply(x, y)
        x, y = self.backward(x + 0.5, y + 0.5)
        return x - 0.5, y - 0.5

    def read(
        self,
        sampler: Callable[..., tf.Tensor],
        image: tf.Tensor,
        fill: str,
        value: Sequence[float],
        backend: Backend,
        is_mask: bool = False,
    ) -> tf.Tensor:
        """The result's pixels, by one of the functions in `sampling`."""
        if self.tiles is None:
            return sampler(image, *self.source_pixels(), fill, value, backend)
        return self.tiles.read(sampler, image, self.source_pixels(), fill, value, backend, is_mask)

    def backward(self, x: tf.Tensor, y: tf.Tensor) -> Points:
        """Where points of the result, float32 of rank 3, come from."""
        x, y = self.matrices[-1].inverse().apply(x, y)
        for field, matrix in zip(self.fields[::-1], self.matrices[-2::-1], strict=True):
            dx, dy = field(x, y)
            x, y = matrix.inverse().apply(x + dx, y + dy)
        return x, y

    def forward(self, x: tf.Tensor, y: tf.Tensor) -> Points:
        """Where points of the source, of rank 3, go."""
        x, y = self.matrices[0].apply(x, y)
        for field, matrix in zip(self.fields, self.matrices[1:], strict=True):
            x, y = matrix.apply(*_invert(field, x, y))
        return x, y

    def handedness(self) -> Entry:
        """Negative for the samples that are mirrored."""
        product: Entry = 1.0
        for matrix in self.matrices:
            product = times(product, matrix.determinant())
        return product


def _only_for(field: Field, chosen: tf.Tensor | None) -> Field:
    if chosen is None:
        return field
    strength = per_sample(tf.cast(chosen, tf.float32), 3)

    def gated(x: tf.Tensor, y: tf.Tensor) -> Points:
        dx, dy = field(x, y)
        return dx * strength, dy * strength

    return gated


def _invert(field: Field, x: tf.Tensor, y: tf.Tensor) -> Points:
    """The points that show `x, y`. This converges for any field that doesn't fold the image."""

    def closer(done: tf.Tensor, u: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, ...]:
        dx, dy = (tf.cast(d, x.dtype) for d in field(*(tf.cast(w, tf.float32) for w in (u, v))))
        # Whole steps would overshoot for ever where the field stretches by more than 2.
        u, v = u + (x - dx - u) * _INVERSION_STEP, v + (y - dy - v) * _INVERSION_STEP
        u.set_shape(x.shape)
        v.set_shape(y.shape)
        return done + 1, u, v

    # Written out round by round, XLA takes minutes to compile this.
    _, u, v = tf.while_loop(lambda done, *_: done < _INVERSION_ROUNDS, closer, (0, x, y))
    return u, v
