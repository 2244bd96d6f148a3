"""`file.py:name`: a pipeline, hand-written input or a model from the user's own file."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from gpupipe.errors import DataError


def is_reference(target: str) -> bool:
    return not os.path.isdir(target) and (
        target.endswith(".py") or target.rpartition(":")[0].endswith(".py")
    )


def input_of(reference: str, arguments: Sequence[str] | None) -> Any:
    """A `Pipeline`, or else hand-written datasets by their names."""
    from gpupipe.loader import Loader
    from gpupipe.pipeline import Pipeline, recipe_of
    from gpupipe.tuning.handwritten import holders

    (found,) = with_arguments([reference], arguments)
    found = holders.called(found) if callable(found) else found
    if isinstance(found, Pipeline | Loader):
        return Pipeline(recipe_of(found)) if isinstance(found, Loader) else found
    try:
        return holders.held_datasets(found)
    except TypeError as error:
        raise TypeError(f"{reference}: {error}") from None


def model(reference: str) -> Any:
    import tensorflow as tf

    path, found = _named(reference, "a Keras model")
    if callable(found) and not isinstance(found, tf.keras.Model):
        with _blaming(path):
            found = found()
    if not isinstance(found, tf.keras.Model):
        raise TypeError(f"{reference} must give a Keras model, but gave {type(found).__name__}.")
    return found


def with_arguments(references: Sequence[str], texts: Sequence[str] | None) -> list[Any]:
    """Each named value. A function is given those of the `--arg`s that it takes."""
    given, used, values = dict(map(_argument, texts or ())), set[str](), []
    for reference in references:
        path, value = _named(reference, "a Pipeline or a dataset")
        if callable(value):
            own = _taken(value, given)
            used |= own.keys()
            value = _bound(reference, path, functools.partial(value, **own))
        values.append(value)
    if unused := sorted(given.keys() - used):
        raise ValueError(
            f"{' and '.join(references)} takes no argument {unused[0]!r}. Check --arg."
        )
    return values


def _argument(text: str) -> tuple[str, Any]:
    """A value is read as Python's literal where it is one, and otherwise as text."""
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise ValueError(f"--arg must be like batch_size=32, but got {text!r}.")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _taken(function: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in given.items() if takes_any or name in parameters}


def _bound(reference: str, path: str, function: Callable[[], Any]) -> Callable[[], Any]:
    from gpupipe.tuning.handwritten.holders import needs_graph

    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise ValueError(f"{reference} is {error}. Give it with --arg NAME=VALUE.") from None

    def call() -> Any:
        with _blaming(path, passing=needs_graph):
            return function()

    return call


def _named(reference: str, wanted: str) -> tuple[str, Any]:
    import tensorflow as tf

    from gpupipe.loader import Loader
    from gpupipe.pipeline import Pipeline

    file, _, name = (reference + ":" * reference.endswith(".py")).rpartition(":")
    path = os.path.abspath(os.path.expanduser(file))
    if not file.endswith(".py") or not os.path.isfile(path):
        raise ValueError(f"{reference} must be file.py:name, with a file that exists.")
    names = vars(_module(path))
    if name not in names:
        types = tf.keras.Model if "model" in wanted else (Pipeline, Loader, tf.data.Dataset)
        offered = [
            key
            for key, value in names.items()
            if isinstance(value, types) or getattr(value, "__globals__", None) is names
        ]
        raise ValueError(
            f"{file} has no {name!r}. " * bool(name)
            + f"Give {file}:NAME, where NAME is {wanted} or a function that returns one. "
            + f"It has: {', '.join(offered) or 'neither'}."
        )
    return path, names[name]


@functools.cache
def _module(path: str) -> ModuleType:
    """Run the file as an import would: its `__main__` block stays off, its neighbours import."""
    from gpupipe.tuning.handwritten.places import recording

    spec = importlib.util.spec_from_file_location(f"_gpupipe_target_{len(sys.modules)}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, os.path.dirname(path))
    with _blaming(path), recording():
        spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _blaming(path: str, passing: Callable[[Any], bool] = lambda _: False) -> Iterator[None]:
    """Report a failure in the user's file with its line."""
    arguments, sys.argv = sys.argv, [path]  # Its own argument parser must not see our options.
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, DataError) or passing(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == path]
        raise ValueError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
    finally:
        sys.argv = arguments
