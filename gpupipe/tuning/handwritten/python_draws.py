"""Random numbers that Python drew once, while a map was traced."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import random
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np

from gpupipe.base import graphs
from gpupipe.base.lanes import datasets
from gpupipe.tuning.handwritten.places import Place, is_users
from gpupipe.tuning.handwritten.stages import Stage
from gpupipe.tuning.result import Mistake

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_TRACES = 12  # a coin comes up the same way this often once in 4,000 times


def frozen_by_tracing(last: Stage) -> Iterator[Mistake]:
    for stage in (each for each in last.upstream if each.kind == "map"):
        function = datasets.python_of(stage.dataset)
        function = getattr(function, "python_function", function)
        # A draw inside `numpy_function` is sound, so the code alone doesn't prove a mistake.
        place = next(_draws_in(function, set()), None)
        if place is not None and _traces_differ(stage, function):
            yield Mistake(
                "frozen-augmentation",
                str(place),
                f"Python draws this number once, when the {stage.name} is traced, so every "
                "sample of every epoch gets the same one.",
                "Draw in the graph: `tf.random.uniform([], low, high)`, and for a coin "
                "`tf.cond(tf.random.uniform([]) < 0.5, changed, unchanged)`.",
            )


def _draws_in(function: Any, seen: set[CodeType]) -> Iterator[Place]:
    """The lines that name a generator, in a function of the user's and those that it names."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "python_function", function)
    if callable(function) and not inspect.isroutine(function) and not inspect.isclass(function):
        function = getattr(function, "call", function.__call__)
    owner, function = getattr(function, "__self__", None), getattr(function, "__func__", function)
    function = inspect.unwrap(function) if inspect.isfunction(function) else function
    if inspect.isfunction(function) and is_users(function.__code__.co_filename):
        names = {**function.__globals__, "self": owner}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # a variable that isn't set yet
                names[name] = cell.cell_contents
        yield from _draws_in_code(function.__code__, names, seen)


def _draws_in_code(code: CodeType, names: dict[str, Any], seen: set[CodeType]) -> Iterator[Place]:
    if code in seen:
        return
    seen.add(code)
    lines = dict(dis.findlinestarts(code))
    line, named = code.co_firstlineno, None
    for step in dis.get_instructions(code):
        line = lines.get(step.offset) or line
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            is_plain = inspect.ismodule(named) or step.argval in getattr(named, "__dict__", ())
            is_method = inspect.isfunction(getattr(type(named), step.argval, None))
            named = getattr(named, step.argval, None) if is_plain or is_method else None
        else:
            is_name = step.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"))
            named = names.get(step.argval) if is_name else None
        is_bound = inspect.isroutine(named) and isinstance(
            getattr(named, "__self__", 0), _GENERATORS
        )
        if named is random or named is np.random or isinstance(named, _GENERATORS) or is_bound:
            yield Place(code.co_filename, line)
        elif callable(named):
            yield from _draws_in(named, seen)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _draws_in_code(inner, names, seen)


def _traces_differ(stage: Stage, function: Any) -> bool:
    states = random.getstate(), np.random.get_state()
    try:
        traces = (_contents(stage.inputs[0].dataset.map(function)) for _ in range(_TRACES + 1))
        first = next(traces)
        return any(each != first for each in traces)
    except (ValueError, TypeError, NameError, LookupError, AttributeError):
        return False  # what it needed to be traced has changed since
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _contents(dataset: Any) -> Counter[tuple[str, bytes]]:
    """The ops and their numeric constants. Names differ from one trace to the next."""
    nodes = graphs.nodes(datasets.functions_of(dataset)[0].graph)
    return Counter(
        (node.op, node.attr["value"].SerializeToString() if _is_number(node) else b"")
        for node in nodes
    )


def _is_number(node: Any) -> bool:
    return node.op == "Const" and not node.attr["value"].tensor.string_val
