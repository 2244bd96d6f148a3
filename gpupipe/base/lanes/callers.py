"""Reaching the Estimator that is calling an `input_fn`."""

from __future__ import annotations

import inspect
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
