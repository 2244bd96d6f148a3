"""Who is asking for input: an Estimator, or Keras before it trains."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any

from gpupipe.base.lanes import private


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


def keras_is_peeking() -> bool:
    """Whether Keras 3 is waiting for a batch only to build its model, as it does under a strategy.

    It then drops that iterator. tf.data asks for the batch on a thread of its own, so every
    thread is looked at.
    """
    tops = sys._current_frames().values()  # noqa: SLF001
    frames = (frame for top in tops for frame, _ in traceback.walk_stack(top))
    return any(frame.f_code.co_name == "_maybe_symbolic_build" for frame in frames)
