"""Polyharmonic splines, and the warp that they give from a few control points."""

from __future__ import annotations

import tensorflow as tf

from ._arguments import TensorLike, as_type, ending_in, floats, shaped_like, sizes, to_batch
from ._sampling import dense_image_warp, pixel_grid

# Squared distances stay above this, so that logarithms and gradients are finite at a control point.
_LEAST_SQUARE = 1e-10


def interpolate_spline(
    train_points: TensorLike,
    train_values: TensorLike,
    query_points: TensorLike,
    order: int,
    regularization_weight: TensorLike = 0.0,
    name: str = "interpolate_spline",
) -> tf.Tensor:
    """Fit a polyharmonic spline with a linear term to scattered values, and evaluate it.

    Args:
        train_points: `[N, n, d]`, float32 or float64: where values are known.
        train_values: `[N, n, k]`: the values there.
        query_points: `[N, m, d]`: where values are wanted.
        order: From 1 up. The radial function is `r ** order`, times `log(r)` if the order is even,
            so 2 is the thin-plate spline.
        regularization_weight: At 0 the spline meets every known value. More makes it smoother.
        name: A name scope for the ops.

    Returns:
        `[N, m, k]`, in the type of `train_points`.

    Example:
        known, wanted = tf.random.uniform([1, 6, 2]), tf.random.uniform([1, 3, 2])
        values = tfa_image.interpolate_spline(known, known**2, wanted, order=2)
    """
    if order < 1:
        raise ValueError(f"The spline's order must be 1 or more, but is {order}.")
    with tf.name_scope(name or "interpolate_spline"):
        centres = floats(train_points, "train_points", 3)
        if centres.dtype not in (tf.float32, tf.float64):
            raise TypeError(f"`train_points` is {centres.dtype.name}. Cast it to float32.")
        values = floats(as_type(train_values, centres.dtype), "train_values", 3)
        queries = floats(as_type(query_points, centres.dtype), "query_points", 3)
        _, count, dimensions = sizes(centres)
        if centres.shape[2] is not None:
            queries = ending_in(queries, "query_points", dimensions)

        # The top rows ask for the known values. The bottom ones keep the radial weights from
        # doing any of the linear term's work.
        linear_rows = [[0, 0], [0, dimensions + 1], [0, 0]]
        smoothing = tf.eye(count, count + dimensions + 1, dtype=centres.dtype)
        top = _terms(centres, centres, order)
        top += as_type(regularization_weight, centres.dtype) * smoothing
        bottom = tf.linalg.matrix_transpose(top[:, :, count:])
        bottom = tf.pad(bottom, [[0, 0], [0, 0], [0, dimensions + 1]])
        weights = tf.linalg.solve(tf.concat([top, bottom], 1), tf.pad(values, linear_rows))

        # Large terms cancel here, and recent GPUs round a float32 matmul to TF32.
        terms = tf.cast(_terms(queries, centres, order), tf.float64)
        return tf.cast(tf.matmul(terms, tf.cast(weights, tf.float64)), centres.dtype)


def sparse_image_warp(
    image: TensorLike,
    source_control_point_locations: TensorLike,
    dest_control_point_locations: TensorLike,
    interpolation_order: int = 2,
    regularization_weight: TensorLike = 0.0,
    num_boundary_points: int = 0,
    name: str = "sparse_image_warp",
) -> tuple[tf.Tensor, tf.Tensor]:
    """Bend images smoothly so that each source point lands on its destination.

    Args:
        image: HW, HWC or NHWC floats.
        source_control_point_locations: `[N, points, 2]`, each `(row, column)` in pixels.
        dest_control_point_locations: Where those points go, in the same form.
        interpolation_order: The `order` of `interpolate_spline`.
        regularization_weight: As in `interpolate_spline`.
        num_boundary_points: How many evenly spaced points of each edge are pinned in place: 0 for
            none, 1 for the corners, 2 to add the midpoints, and so on.
        name: A name scope for the ops.

    Returns:
        The warped image, and the `[N, H, W, 2]` flow with which `dense_image_warp` made it.

    Example:
        here, there = tf.constant([[[12.0, 12.0]]]), tf.constant([[[16.0, 18.0]]])
        bent, flow = tfa_image.sparse_image_warp(images[:1], here, there, num_boundary_points=1)
    """
    if num_boundary_points < 0:
        raise ValueError(f"`num_boundary_points` must be 0 or more, but is {num_boundary_points}.")
    with tf.name_scope(name or "sparse_image_warp"):
        image = floats(image, "image", 2, 3, 4)
        batch = to_batch(image, "image")
        count, height, width, _ = sizes(batch)
        dtype = tf.float64 if image.dtype == tf.float64 else tf.float32
        source = _points(source_control_point_locations, "source_control_point_locations", dtype)
        dest = _points(dest_control_point_locations, "dest_control_point_locations", dtype)
        moves = dest - source
        if num_boundary_points:
            pins = _boundary(height, width, num_boundary_points, dtype)
            pins = tf.tile(tf.expand_dims(pins, 0), [sizes(dest)[0], 1, 1])
            dest = tf.concat([dest, pins], 1)
            moves = tf.concat([moves, tf.zeros_like(pins)], 1)
        pixels = tf.reshape(pixel_grid(height, width, dtype), [1, -1, 2])
        pixels = tf.tile(pixels, [sizes(dest)[0], 1, 1])
        flow = interpolate_spline(dest, moves, pixels, interpolation_order, regularization_weight)
        flow = tf.reshape(flow, [count, height, width, 2])
        return shaped_like(dense_image_warp(batch, flow), image), flow


def _terms(points: tf.Tensor, centres: tf.Tensor, order: int) -> tf.Tensor:
    """What the weights multiply at each point: a radial term a centre, its coordinates, and 1."""
    by_axis = tf.expand_dims(tf.linalg.matrix_transpose(centres), 1)
    squares = tf.reduce_sum(tf.math.squared_difference(tf.expand_dims(points, 3), by_axis), axis=2)
    positive = tf.maximum(squares, _LEAST_SQUARE)
    radial = tf.math.log(positive) / 2 * squares if order % 2 == 0 else tf.sqrt(positive)
    if order > 2:
        radial *= positive ** ((order - 1) // 2)
    return tf.concat([radial, points, tf.ones_like(points[:, :, :1])], axis=2)


def _points(value: TensorLike, argument: str, dtype: tf.DType) -> tf.Tensor:
    points = ending_in(floats(as_type(value, dtype), argument, 2, 3), argument, 2)
    if points.shape.rank == 2:
        return tf.expand_dims(points, 0)
    return tf.ensure_shape(points, [None, None, 2])


def _boundary(height: TensorLike, width: TensorLike, steps: int, dtype: tf.DType) -> tf.Tensor:
    marks = range(steps + 1)
    ring = [(y, x) for y in marks for x in marks if y in (0, steps) or x in (0, steps)]
    return tf.constant(ring, dtype) * tf.cast(tf.stack([height - 1, width - 1]), dtype) / steps
