"""Working in a program that has called `tf.compat.v1.disable_v2_behavior()`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf


@contextlib.contextmanager
def plain_shapes() -> Iterator[None]:
    """While our graphs are built, a shape's lengths are `int` or None, and not `Dimension`."""
    if isinstance(tf.TensorShape([1])[0], int):
        yield
        return
    tf.compat.v1.enable_v2_tensorshape()
    try:
        yield
    finally:
        tf.compat.v1.disable_v2_tensorshape()
