"""Finding the datasets in whatever the user's function returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from gpupipe.base.lanes import datasets
from gpupipe.tuning.handwritten import places


def called(function: Callable[..., Any]) -> Any:
    """What a function gives. If that only draws on a dataset, as an iterator does, the dataset."""
    require_no_arguments(function)
    with places.recording() as made:
        try:
            value = function()
        except RuntimeError as error:
            if not needs_graph(error):
                raise
            value = None
    if any(datasets_in(value)) or not made:
        return value
    is_drawn = isinstance(value, Iterator) or all(map(_is_tensor_or_none, tf.nest.flatten(value)))
    # Making an iterator may add steps of TensorFlow's own, which change no element.
    return made[-1] if is_drawn else value


def _is_tensor_or_none(value: Any) -> bool:
    return value is None or tf.is_tensor(value) or hasattr(value, "get_next")


def needs_graph(error: BaseException) -> bool:
    """Whether TensorFlow 1 code has refused to run eagerly."""
    return isinstance(error, RuntimeError) and "eager" in str(error).lower()


def require_no_arguments(function: Callable[..., Any]) -> None:
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise TypeError(
            f"{getattr(function, '__name__', 'The function')} needs arguments ({error}). Give "
            "them with functools.partial, or on the command line with --arg NAME=VALUE."
        ) from None


def datasets_in(value: Any) -> Iterator[tuple[str, tf.data.Dataset]]:
    """Each with how the user knows it, such as "[1]" or "['train']"."""
    if isinstance(value, tf.data.Dataset):
        yield "", value
    elif isinstance(value, Mapping | tuple | list):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(each, tf.data.Dataset | Mapping | tuple | list):
                yield from ((f"[{key!r}]{rest}", found) for rest, found in datasets_in(each))
    else:
        own = getattr(value, "__dict__", {}).items()
        yield from ((f".{key}", each) for key, each in own if isinstance(each, tf.data.Dataset))


def held_datasets(value: Any) -> dict[str, tf.data.Dataset]:
    """The one to train on comes first: the first with "train" in its name, or else the first."""
    found = sorted(datasets_in(value), key=lambda pair: "train" not in pair[0].lower())
    if not found:
        what = "TensorFlow 1 code with no dataset" if value is None else type(value).__name__
        raise TypeError(
            f"There is no Pipeline and no tf.data.Dataset to look into: got {what}. For an "
            "iterator, give its dataset or the function that makes it. Queue runners and a Keras "
            "Sequence have no stages to diagnose, but `compare` checks a port of them."
        )
    if not tf.executing_eagerly() or not all(datasets.is_eager(each) for _, each in found):
        raise TypeError(
            "The dataset belongs to a TensorFlow 1 graph, where it can't be timed. Give the "
            "function that makes it, in a program that leaves eager execution on."
        )
    return dict(found)
