"""Making a `tf.function` for each stage."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def traced(function: Callable[..., Any], *bound: Any, compiled: bool) -> Any:
    # TensorFlow counts traces by code object, and would warn that many stages are one function
    # being retraced. A partial has no code object.
    augment: Any = functools.partial(function, *bound)
    augment.__name__ = "augment"
    return tf.function(augment, jit_compile=compiled, autograph=False)
