"""Where in the user's files a stage or an op was written."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import os
import sysconfig
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from gpupipe.base.lanes import datasets

_LIBRARIES = (
    str(Path(__file__).parents[2]) + os.sep,
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
)


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        # A notebook's cell is run from a file with a number for a name.
        name = "cell" if "ipykernel" in self.file else os.path.basename(self.file)
        return f"{name}:{self.line}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()


_made_at: weakref.WeakKeyDictionary[tf.data.Dataset, Place] = weakref.WeakKeyDictionary()


def is_users(file: str) -> bool:
    is_made_up = "__autograph_generated" in file or file.startswith("<frozen")
    return not (is_made_up or file.startswith(_LIBRARIES) or "site-packages" in file)


def innermost(frames: Iterable[tuple[str, int]]) -> Place | None:
    """Of frames from the outermost to the innermost."""
    return next((Place(*frame) for frame in reversed([*frames]) if is_users(frame[0])), None)


def of_op(op: tf.Operation) -> Place | None:
    return innermost((frame.filename, frame.lineno) for frame in op.traceback or ())


def caller() -> Place | None:
    frame = inspect.currentframe()
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else Place(frame.f_code.co_filename, frame.f_lineno)


@contextlib.contextmanager
def recording() -> Iterator[list[tf.data.Dataset]]:
    """Note the line of each dataset that is made in the block. The list has them in order."""
    made: list[tf.data.Dataset] = []

    def notice(dataset: tf.data.Dataset) -> None:
        if not tf.inside_function() and (place := caller()) is not None:
            _made_at[dataset] = place
            made.append(dataset)

    with datasets.noticing(notice):
        yield made


def of_dataset(dataset: tf.data.Dataset) -> Place | None:
    """A step that calls a function has its line in that function's graph. Others need a record."""
    graphs = (function.graph for function in datasets.functions_of(dataset))
    traced = (of_op(op) for graph in graphs for op in graph.get_operations()[:1])
    return _made_at.get(dataset) or next(traced, None)


def of_call(method: str, after: Place | None, before: Place | None) -> Place | None:
    """For a dataset made unobserved: the call of `method` next to its neighbours' lines."""
    for anchor, side in ((after, 1), (before, -1)):
        if anchor is None:
            continue
        try:
            tree = ast.parse("".join(linecache.getlines(anchor.file)))
        except SyntaxError:  # a notebook's cell with a magic command
            continue
        calls = [(line, scope) for name, line, scope in _calls(tree, tree) if name == method]
        near = [
            line
            for line, scope in calls
            if side * (line - anchor.line) >= 0 and scope is _scope_at(tree, anchor.line)
        ]
        if near:
            return Place(anchor.file, min(near, key=lambda line: abs(line - anchor.line)))
        if len(calls) == 1 and (side < 0 or before is None):
            return Place(anchor.file, calls[0][0])
    return None


def _calls(node: ast.AST, scope: ast.AST) -> Iterator[tuple[str, int, ast.AST]]:
    """Each method call's name and line, and the function that it stands in."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        yield node.func.attr, node.func.end_lineno or node.lineno, scope
    for child in ast.iter_child_nodes(node):
        yield from _calls(child, node if isinstance(node, ast.FunctionDef) else scope)


def _scope_at(tree: ast.AST, line: int) -> ast.AST:
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return [tree, *(f for f in functions if f.lineno <= line <= (f.end_lineno or 0))][-1]
