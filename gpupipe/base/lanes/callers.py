"""Which of TensorFlow's or Keras's loops is calling, so that a message can name the mistake."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from gpupipe.base.lanes import private

# Keras 2's, Keras 3's and our own. None of them is ever saved.
_STEPS = re.compile("(train|test|predict)_function|(one|multi)_step_on_.*|step")


def _functions() -> Iterator[str]:
    """The names of the functions that are being traced, from the innermost."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        yield graph.name
        graph = graph.outer_graph


def in_keras_step() -> bool:
    return not tf.executing_eagerly() and any(map(_STEPS.fullmatch, _functions()))


def around_next_model_fn(around: Callable[[Callable[[], Any]], Any]) -> None:
    """From an `input_fn`: make its Estimator, if it has one, call `around(its model_fn)` once."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_call_input_fn":
        frame = frame.f_back
    if frame is None or (estimator := frame.f_locals.get("self")) is None:
        return
    original = private(type(estimator), "_call_model_fn")

    def once(*arguments: Any) -> Any:
        vars(estimator).pop("_call_model_fn", None)
        return around(lambda: original(estimator, *arguments))

    vars(estimator)["_call_model_fn"] = once
